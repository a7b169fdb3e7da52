"""Finding a part of a state, and refusing a field that is damaged."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._base import names
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_trained

RESTORE = (
    "Do not cast, scale or average this part of a state. Restore it as init shapes it, or do the "
    "arithmetic on float storage, through adam_jax.convert_state."
)
CONVERT = "Pass the state through adam_jax.convert_state."


def find(state: Tree, wanted: Callable[[Any], object]) -> list[tuple[tuple, Any]]:
    """Returns each outermost node that is ``wanted``, with its path."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda x: bool(wanted(x)))
    return [(path, x) for path, x in nodes if wanted(x)]


def find_one(state: Tree, wanted: Callable[[Any], object], what: str, remedy: str) -> Any:
    found = find(state, wanted)
    if not found:
        raise ValueError(f"state holds no {what}. {remedy}")
    if len(found) > 1:
        places = ", ".join(f"state{jax.tree_util.keystr(path)}" for path, _ in found)
        raise ValueError(f"state holds more than one {what}: at {places}. Pass one of those.")
    return found[0][1]


def part_of(state: Tree, cls: type, wrapper: str) -> Any:
    """Returns the one ``cls`` in ``state``, which the function named ``wrapper`` keeps."""
    remedy = f"Wrap the optimizer in {wrapper}."
    return find_one(state, lambda x: isinstance(x, cls), cls.__name__, remedy)


def check_belongs(field: str, tree: Tree, params: Tree) -> None:
    """Checks a tree like the weights against ``params``, which may be a whole Flax NNX model."""
    weights, kept, known = names.leaves(params), names.leaves(tree), dict(names.listed(tree))
    gaps = tuple(f"{name}/" for name, x in known.items() if x is None)
    new = [
        n for n, x in weights.items() if is_trained(x) and n not in known and not n.startswith(gaps)
    ]
    if new and type(tree) is type(params):
        raise ValueError(
            f"The state's {field} has nothing for {new[0]}. Pass the weights that it belongs to."
        )
    for name, x in kept.items():
        if name not in weights or np.shape(weights[name]) != np.shape(x):
            found = f"has shape {np.shape(weights[name])}" if name in weights else "is missing"
            raise ValueError(
                f"The state's {field} has shape {np.shape(x)} for {names.shown(name)}, which in "
                f"params {found}. Pass the weights that the state belongs to."
            )


def dtype_of(x: Any) -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(x.dtype if hasattr(x, "dtype") else type(x))


def refuse(field: str, x: Any, wanted: str, remedy: str = RESTORE) -> NoReturn:
    found = f"{x.dtype} of shape {x.shape}" if hasattr(x, "dtype") else repr(x)
    raise ValueError(f"The state's {field} is {found}, and has to be {wanted}. {remedy}")


def only_array(field: str, value: Tree, wanted: str) -> Array:
    """Returns the field's one array. Flax NNX keeps each in a box, which is a tree of one leaf."""
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or not (hasattr(leaves[0], "dtype") or isinstance(leaves[0], int | float)):
        refuse(field, value, wanted)
    return leaves[0]


def check_numbers(
    field: str,
    value: Tree,
    shape: tuple[int, ...] | None = (),
    whole: bool = True,
    remedy: str = RESTORE,
) -> tuple[int, ...]:
    """Checks a count or a sum, and returns its shape, which is ``shape`` unless that is None."""
    if whole and isinstance(value, Array) and (value.dtype, value.shape) == (np.int32, shape):
        return value.shape  # This runs at every step.
    # Even a count may be a float: the mean of several states has one.
    wanted = f"{'numbers' if whole else 'floats'} of 32 bits or more, of shape {shape or ()}"
    x = only_array(field, value, wanted)
    dtype, found = dtype_of(x), np.shape(x)
    fits = jnp.issubdtype(dtype, jnp.floating) or (whole and jnp.issubdtype(dtype, jnp.integer))
    if not fits or dtype.itemsize < 4 or shape not in (None, found):
        refuse(field, x, wanted, remedy)
    return found
