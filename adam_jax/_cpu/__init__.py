"""The CPU back end: one pass over memory, in a kernel generated from `_leaf.Step`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from adam_jax import _xla
from adam_jax._cpu import handler
from adam_jax._leaf import Arrays, Program

# A primitive's rules can be registered only through jax.interpreters, which JAX may remove.
_unloaded: str | None = None
try:
    from adam_jax._cpu import primitive
except Exception as error:
    _unloaded = handler.describe(error)

# Below this many weights XLA's own loops win: it can then compile a whole scan as one function.
_SMALLEST = 512


def require() -> None:
    if reason := _unloaded or handler.obstacle():
        raise handler.refusal(reason)


def run(
    program: Program,
    backend: str,
    k: Array,
    own: Arrays,
    ids: tuple[int, ...],
    leaves: list[Arrays],
) -> list[Arrays]:
    """As `_xla.run`, but in the kernel where ``backend`` allows and the lowering finds it can."""
    size = sum(arrays["grad"].size for arrays in leaves)
    unsuited = not isinstance(size, int) or (backend == "auto" and size < _SMALLEST)
    if backend == "xla" or unsuited or _unloaded:
        return _xla.run(program, k, own, ids, leaves)
    return primitive.bind(program, True, k, own, ids, leaves, forced=backend == "kernel")


def which_backend(function: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Returns "kernel" if ``function(*args, **kwargs)`` calls the CPU kernel, and otherwise "xla".

    It reads the lowered program, so it sees sharding, ``vmap`` and ``grad``. Nothing is run.

    >>> tx, w = adam_jax.adam(backend="xla"), jnp.ones(1000)
    >>> adam_jax.which_backend(lambda w, s: adam_jax.step(tx, w, w, s), w, tx.init(w))
    'xla'
    """
    jitted: Any = function if hasattr(function, "lower") else jax.jit(function)
    return (
        "kernel" if "custom_call @adam_jax_" in jitted.lower(*args, **kwargs).as_text() else "xla"
    )
