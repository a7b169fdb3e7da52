"""Compiles a handler and registers it with XLA, or says why this process cannot."""

import contextlib
import functools
import hashlib
import importlib.util
import platform
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from adam_jax._backends.cpu.codegen import IS_ARM
from adam_jax._backends.cpu.tasks import HANDLER
from adam_jax._backends.interface import describe

# The handler declares this version. Later minor versions only add to it, and XLA refuses to
# register a handler whose version it no longer serves.
_FFI = (0, 3)
_OLDEST_LLVMLITE = (0, 45)  # the first whose LLVM reads the generated code
_NEEDED_FEATURES = {"+avx2", "+fma", "+f16c"}


def ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def processor() -> tuple[str, str]:
    """Returns LLVM's name for this processor, and its features."""
    from llvmlite import binding

    # Every aarch64 has all that the kernel uses, and LLVM cannot list the features of each.
    if IS_ARM:
        return "generic", "+neon"
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _find_obstacle() -> str | None:
    if importlib.util.find_spec("llvmlite") is None:
        return "llvmlite is not installed; it comes with the extra adam-jax[cpu]"
    import llvmlite

    if tuple(map(int, re.findall(r"\d+", llvmlite.__version__))) < _OLDEST_LLVMLITE:
        return f"llvmlite {llvmlite.__version__} is too old; the extra adam-jax[cpu] upgrades it"
    if not _FFI <= ffi_version() < (_FFI[0] + 1,):
        return f"this jaxlib's FFI version, {ffi_version()}, is not one that it knows"
    is_x86 = platform.machine() == "x86_64" and set(processor()[1].split(",")) >= _NEEDED_FEATURES
    if sys.platform == "win32" or not (IS_ARM or is_x86):
        return "it needs Linux or macOS, on an aarch64 processor or an x86-64 with AVX2 and FMA"
    from llvmlite import binding

    binding.check_jit_execution()  # It raises where the system forbids executable memory.
    return None


@functools.cache
def obstacle() -> str | None:
    """Returns why no kernel can run in this process, or None."""
    try:
        return _find_obstacle()
    except Exception as error:
        return describe(error)


_lock = threading.Lock()
_engines: dict[str, Any] = {}  # They own the machine code, which XLA may call at any later time.


def _compile(text: str, cpu: str, features: str, keep: Callable[[Any], Any]) -> Any:
    """Returns an engine with the machine code. Each object of LLVM's goes through ``keep``."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple()
    machine = keep(target.create_target_machine(cpu, features, opt=2, jit=True))
    module = keep(binding.parse_assembly(text, keep(binding.create_context())))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    with binding.create_pass_builder(machine, binding.PipelineTuningOptions(1)) as passes:
        passes.getModulePassManager().run(module, passes)
    engine = keep(binding.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    return engine


def register(loop: str) -> str:
    """Compiles a handler for the IR ``loop``, and returns its FFI target's name."""
    text = HANDLER + loop
    # Named by content: a program from the compilation cache then calls the code it was made for.
    cpu, features = processor()
    name = "adam_jax_" + hashlib.sha256((cpu + text).encode()).hexdigest()[:20]
    # After a failure, the garbage collector could free LLVM's context before its module, and crash.
    with _lock, contextlib.ExitStack() as made:
        if name not in _engines:
            engine = _compile(text, cpu, features, made.enter_context)
            capsule = jax.ffi.pycapsule(engine.get_function_address("handler"))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
            _engines[name] = engine
            made.pop_all()
    return name
