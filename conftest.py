"""Settings for the tests and the docstring examples."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pytest

import adam_jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-torch", action="store_true", help="fail if PyTorch is missing")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--require-torch"):
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise pytest.UsageError(f"--require-torch: {error}. Run make test-torch.") from error


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(adam_jax=adam_jax, jax=jax, jnp=jnp, optax=optax)
