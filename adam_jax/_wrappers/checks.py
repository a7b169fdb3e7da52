"""Checks of what a wrapper is given: the transformation, and the wrapper's own part of a state."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax._base import hyper
from adam_jax._base.fields import CONVERT
from adam_jax._base.rows import is_none_or_rows, is_rows
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_trained
from adam_jax._numerics.tracing import is_traced

RESTORE = "Make the state with this optimizer's init, and restore checkpoints into that."


def transformation(tx: optax.GradientTransformation) -> Any:
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"tx={tx!r} has no init and update. Pass an optimizer, such as adam_jax.adam(1e-3)."
        )
    return tx


def above(name: str, value: Any, least: float) -> Any:
    """Returns a limit on a float32 norm, or on a ratio of two."""
    value = hyper.scalar(name, value)
    if is_traced(value):
        return value
    if not value > least:
        raise ValueError(f"{name}={value} is out of range. Pass a value above {least}.")
    return float(value) if value <= float(jnp.finfo(jnp.float32).max) else math.inf


def state(given: Any, cls: type, **scalars: Any) -> None:
    """Checks the class, and that each named field is one number of its kind, in 32 bits or more."""
    if not isinstance(given, cls):
        moved = " To carry a run over from other wrappers, use adam_jax.convert_state."
        raise ValueError(
            f"state is a {type(given).__name__}, where this wrapper keeps a {cls.__name__}. "
            + RESTORE
            + (moved if isinstance(given, tuple) else "")
        )
    for name, kind in scalars.items():
        array(f"{cls.__name__}.{name}", getattr(given, name), (), kind)


def array(name: str, value: Any, shape: tuple[int, ...], kind: Any, size: int = 4) -> None:
    if not (hasattr(value, "dtype") or isinstance(value, int | float | complex)):
        raise ValueError(f"{name} is a {type(value).__name__}, not an array. {RESTORE}")
    if jnp.shape(value) != shape:
        raise ValueError(f"{name} has shape {jnp.shape(value)}, not {shape}. {RESTORE}")
    dtype = jax.dtypes.result_type(value)
    # The mean of several states has floats for counts.
    is_mean = kind is jnp.integer and jnp.issubdtype(dtype, jnp.floating)
    if not (jnp.issubdtype(dtype, kind) or is_mean) or dtype.itemsize < size:
        raise ValueError(
            f"{name} is {dtype}, and has to be {kind.__name__}, in {8 * size} bits or more. "
            + CONVERT
        )


def like_weights(name: str, kept: Tree, grads: Tree, params: Tree, dtype: Any = None) -> None:
    """Checks a field that has an array, of wide floats or ``dtype``, for each trained weight."""

    def check(path: tuple, x: Any, shape: tuple[int, ...], kind: Any) -> None:
        size = 2 if dtype is not None and getattr(x, "dtype", None) == dtype else 4
        array(name + jax.tree_util.keystr(path), x, shape, kind, size)

    for path, x, weight in _pairs(name, kept, params):
        if x is not None and is_trained(weight):
            kind = jnp.complexfloating if jnp.iscomplexobj(weight) else jnp.floating
            check(path, x, jnp.shape(weight), kind)
    for path, grad, x in _pairs(name, grads, kept):
        if is_trained(grad) or is_rows(grad):
            check(path, x, getattr(x, "shape", ()), jnp.inexact)


def _pairs(name: str, prefix: Tree, tree: Tree) -> list[tuple[Any, Any, Any]]:
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(prefix, is_leaf=is_none_or_rows)
    try:
        parts = [None] * len(leaves) if tree is None else structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a tree like the weights and gradients. {RESTORE} {error}"
        ) from error
    return [(path, x, part) for (path, x), part in zip(leaves, parts, strict=True)]
