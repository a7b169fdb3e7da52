"""Checks of what a wrapper is given: the transformation, and the wrapper's own part of a state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax._base.fields import CONVERT
from adam_jax._base.rows import is_none_or_rows
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_trained

RESTORE = "Make the state with this optimizer's init, and restore checkpoints into that."


def transformation(tx: optax.GradientTransformation) -> Any:
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"tx={tx!r} has no init and update. Pass an optimizer, such as adam_jax.adam(1e-3)."
        )
    return tx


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


def array(name: str, value: Any, shape: tuple[int, ...], kind: Any) -> None:
    if not (hasattr(value, "dtype") or isinstance(value, int | float | complex)):
        raise ValueError(f"{name} is a {type(value).__name__}, not an array. {RESTORE}")
    if jnp.shape(value) != shape:
        raise ValueError(f"{name} has shape {jnp.shape(value)}, not {shape}. {RESTORE}")
    dtype = jax.dtypes.result_type(value)
    # The mean of several states has floats for counts.
    is_mean = kind is jnp.integer and jnp.issubdtype(dtype, jnp.floating)
    if not (jnp.issubdtype(dtype, kind) or is_mean) or dtype.itemsize < 4:
        raise ValueError(
            f"{name} is {dtype}, and has to be {kind.__name__}, in 32 bits or more. {CONVERT}"
        )


def like_weights(name: str, kept: Tree, grads: Tree, params: Tree) -> None:
    """Checks a field that has a wide float array for each weight that was given to ``init``."""
    for path, x, weight in _pairs(name, kept, params):
        if x is not None and is_trained(weight):
            kind = jnp.complexfloating if jnp.iscomplexobj(weight) else jnp.floating
            array(name + jax.tree_util.keystr(path), x, jnp.shape(weight), kind)
    for path, grad, x in _pairs(name, grads, kept):
        if is_trained(grad):
            array(name + jax.tree_util.keystr(path), x, getattr(x, "shape", ()), jnp.inexact)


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
