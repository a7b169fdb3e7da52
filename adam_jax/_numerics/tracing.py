"""Tells a tracer from an array with values. JAX's own class for it is not a supported name."""

from typing import Any

import jax

_TRACED: dict[type, bool] = {}  # by type, because a tracer's refusal is slow to build


def is_traced(x: Any) -> bool:
    """Whether ``x`` stands for an array under ``jit``, ``vmap``, ``grad`` or the like."""
    if not isinstance(x, jax.Array):
        return False
    kind = type(x)
    if kind not in _TRACED:
        try:
            x.is_deleted()  # a question about a buffer, which a tracer does not have
            _TRACED[kind] = False
        except (jax.errors.ConcretizationTypeError, AttributeError):
            _TRACED[kind] = True
    return _TRACED[kind]
