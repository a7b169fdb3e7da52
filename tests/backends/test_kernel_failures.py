"""A kernel that cannot load, compile or register costs speed, and never stops training."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import KERNEL_MARKS, stepping

import adam_jax
from adam_jax._backends.cpu import handler, kernel, loop

pytestmark = [pytest.mark.slow, *KERNEL_MARKS]
x86 = pytest.mark.skipif(kernel.IS_ARM, reason="is no x86-64")


@pytest.fixture
def machine(monkeypatch):
    def forget():
        handler.obstacle.cache_clear()
        kernel._target.cache_clear()

    forget()
    yield monkeypatch
    monkeypatch.undo()
    forget()


def trains(backend="auto", size=1000):
    """Checks a `step` and an `update`, and returns the path that they took."""
    tx, w = adam_jax.adam(0.5, backend=backend), jnp.ones(size)
    paths = set()
    for f, want in [(stepping(tx), 0.5), (lambda w, g, s: tx.update(g, s, w), -0.5)]:
        f, state = jax.jit(f), tx.init(w)
        np.testing.assert_allclose(f(w, w, state)[0], want, rtol=1e-6)
        paths.add(adam_jax.which_backend(f, w, w, state))
    (path,) = paths
    return path


def edit_the_handler(machine, old, new):
    assert old in handler.HANDLER
    machine.setattr(handler, "HANDLER", handler.HANDLER.replace(old, new))


def broken(*args, **kwargs):
    raise OSError("out of order")


def test_the_kernel_is_on():
    assert handler.obstacle() is None
    assert trains() == "kernel"


def test_a_later_minor_version_of_the_ffi_runs_the_kernel(machine):
    machine.setattr(handler, "ffi_version", lambda: (0, 99))
    assert trains() == "kernel"


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("adam_jax._backends.cpu.handler.ffi_version", lambda: (1, 3), "FFI version"),
        ("adam_jax._backends.cpu.handler.ffi_version", lambda: (0, 2), "FFI version"),
        ("sys.platform", "win32", "Linux or macOS"),
        pytest.param(
            "adam_jax._backends.cpu.handler.processor",
            lambda: ("generic", ""),
            "processor",
            marks=x86,
        ),
        ("llvmlite.__version__", "0.44.0", r"0\.44\.0.*adam-jax\[cpu\]"),
        pytest.param("llvmlite.binding.get_host_cpu_features", broken, "out of order", marks=x86),
        ("llvmlite.binding.check_jit_execution", broken, "out of order"),
        ("jax.ffi.include_dir", broken, "out of order"),
    ],
)
def test_an_unfit_machine(machine, name, value, reason):
    machine.setattr(name, value)
    assert trains() == "xla"
    with pytest.raises(ValueError, match=reason):
        adam_jax.adam(backend="kernel")


@pytest.mark.parametrize(
    "name",
    [
        "adam_jax._backends.cpu.loop.source",
        "llvmlite.binding.parse_assembly",
        "llvmlite.binding.create_mcjit_compiler",
        "jax.ffi.register_ffi_target",
        "jax.ffi.ffi_call",
        "adam_jax._backends.surroundings.is_kept_by_caller",
    ],
)
def test_a_failure_while_lowering(machine, name):
    machine.setattr(name, broken)
    edit_the_handler(machine, "define ptr @handler", f"; {name}\ndefine ptr @handler")
    assert trains() == "xla"
    with pytest.raises(ValueError, match=r'OSError: out of order.*backend="auto"'):
        trains("kernel")


@pytest.mark.parametrize(
    "name", ["llvmlite.binding.create_mcjit_compiler", "jax.ffi.register_ffi_target"]
)
def test_a_failure_leaves_nothing_for_the_collector_to_free_out_of_order(machine, name):
    from llvmlite import binding

    contexts, create = [], binding.create_context
    machine.setattr(binding, "create_context", lambda: contexts.append(create()) or contexts[-1])
    machine.setattr(name, broken)
    edit_the_handler(machine, "define ptr @handler", f"; {name}\ndefine ptr @handler")
    assert trains() == "xla"
    assert contexts and all(context.closed for context in contexts)


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("adamw", {"storage": "packed"}, "bfloat16"),
        ("adam", {"rounding": "compensated"}, "float16"),
        ("rmsprop", {"centered": True, "momentum": 0.9}, "float32"),
        ("lamb", {}, "float32"),
    ],
)
def test_a_sound_kernel_passes_its_trial(machine, name, options, dtype):
    machine.setattr(kernel, "IS_ARM", True)
    tx, w = getattr(adam_jax, name)(backend="kernel", **options), jnp.ones(1000, dtype)
    assert adam_jax.which_backend(stepping(tx), w, w, tx.init(w)) == "kernel"


@pytest.mark.parametrize(
    ("old", "new"), [("fmul contract", "fadd"), ("sub i64 %to, %i", "add i64 0, 1")]
)
def test_a_kernel_with_wrong_results_fails_its_trial(machine, old, new):
    source = loop.source
    machine.setattr(kernel, "IS_ARM", True)
    machine.setattr(loop, "source", lambda signature: source(signature).replace(old, new))
    assert trains() == "xla"
    with pytest.raises(ValueError, match="results differ"):
        trains("kernel")


def test_a_handler_that_xla_refuses(machine):
    edit_the_handler(machine, "ptr null, i32 0, i32 3}", "ptr null, i32 7, i32 0}")
    assert trains() == "xla"
    with pytest.raises(ValueError, match="version"):
        trains("kernel")


def test_without_memory_the_calling_thread_does_the_work(machine):
    edit_the_handler(
        machine,
        "declare ptr @malloc(i64)\ndeclare void @free(ptr)",
        "define internal ptr @malloc(i64 %n) {\nret ptr null\n}\n"
        "define internal void @free(ptr %p) {\ncall void @llvm.trap()\nret void\n}",
    )
    assert trains(size=500_000) == "kernel"


SCRIPT = """
import sys, jax, jax.numpy as jnp, optax
{damage}
import adam_jax
tx, w = adam_jax.adam(0.5), jnp.ones(1000)
step, state = jax.jit(lambda w, s: adam_jax.step(tx, w, w, s)[0]), tx.init(w)
print(round(float(step(w, state)[0]), 3), round(float(tx.update(w, state)[0][0]), 3))
print(adam_jax.which_backend(step, w, state))
try:
    adam_jax.adam(backend="kernel")
except ValueError as error:
    print(error)
"""
REMOVE = """
delattr(jax, "{0}")
sys.modules.update({{name: None for name in sys.modules if name.startswith("jax.{0}")}})
"""
# JAX itself still reads the attribute.
NO_INNER_JAXPR = """
closed = type(jax.make_jaxpr(lambda: 0)())
def inner(self, read=closed.jaxpr.fget):
    if sys._getframe(1).f_globals["__name__"].startswith("adam_jax"):
        raise AttributeError("jaxpr")
    return read(self)
closed.jaxpr = property(inner)
"""


def in_a_new_process(damage):
    command = [sys.executable, "-W", "error", "-c", SCRIPT.format(damage=damage)]
    printed = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, text=True)
    numbers, path, *refusal = printed.splitlines()
    assert numbers == "0.5 -0.5"
    return path, "".join(refusal)


def test_without_jax_interpreters():
    path, refusal = in_a_new_process(REMOVE.format("interpreters"))
    assert path == "xla" and "jax.interpreters" in refusal


def test_without_jax_core_and_the_inner_jaxpr():
    assert in_a_new_process(REMOVE.format("core") + NO_INNER_JAXPR) == ("kernel", "")


def test_a_broken_install_of_llvmlite(tmp_path):
    (tmp_path / "llvmlite").mkdir()
    (tmp_path / "llvmlite/__init__.py").write_text('__version__ = "0.50.0"')
    (tmp_path / "llvmlite/binding.py").write_text('raise OSError("no libllvmlite.so")')
    path, refusal = in_a_new_process(f"sys.path.insert(0, {str(tmp_path)!r})")
    assert path == "xla" and "no libllvmlite.so" in refusal
