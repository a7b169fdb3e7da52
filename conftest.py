"""Settings for the tests and the docstring examples."""

import importlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pytest

import adam_jax

# The tests run on the default device. Several processes may share it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
# Most of their time is spent in compiling, which is quicker without tracebacks.
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-torch", action="store_true", help="fail if PyTorch is missing")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cpu: runs on the CPU, even beside an accelerator")
    config.addinivalue_line("markers", "slow: a long sweep, for make test-slow")
    if config.getoption("--require-torch"):
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise pytest.UsageError(f"--require-torch: {error}. Run make test-torch.") from error


@pytest.fixture(autouse=True)
def _device(request: pytest.FixtureRequest) -> Iterator[None]:
    on_cpu = request.node.get_closest_marker("cpu")
    with jax.default_device(jax.devices("cpu")[0] if on_cpu else None):
        yield


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(adam_jax=adam_jax, jax=jax, jnp=jnp, optax=optax)
