"""Leaves whose gradient is None on some of the calls that `accumulate` averages.

The calls may be different programs and the state has no room for a flag, so the mean itself tells:
it is +0 until its leaf gets a gradient, and from then on each zero in it is -0.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._base import names
from adam_jax._base.rows import is_none_or_rows
from adam_jax._base.types import Tree
from adam_jax._engine.state import GroupedState
from adam_jax._numerics.arrays import is_gap, is_none, is_trained, on_device, placed_like, reshard
from adam_jax._storage import storage_of
from adam_jax._storage.interface import Held, Storage


@jax.custom_jvp
def marked(mean: jax.Array) -> jax.Array:
    return jnp.where(mean == 0, -0.0, mean)


marked.defjvps(lambda tangent, *_: tangent)


def is_marked(mean: jax.Array) -> jax.Array:
    return (mean != 0) | jnp.signbit(mean.real)


def rows_used(mean: jax.Array) -> jax.Array:
    """Tells by its first element whether each row has had a gradient."""
    sharding, mean = jax.typeof(mean).sharding, jnp.atleast_1d(mean)
    whole = sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
    # Indices that are arrays make a gather. An Explicit mesh refuses a slice of a split axis.
    first = mean.at[jnp.arange(len(mean)), *(np.zeros(1, int),) * (mean.ndim - 1)]
    return is_marked(first.get(out_sharding=whole))


def absent(grads: Tree, means: Tree, weights: Tree) -> Any:
    """Returns, for each float weight whose gradient is None, whether it has a mean to step on.

    Every other leaf is None.
    """

    def flag(mean: Tree, weight: Any) -> Any:
        has_mean = mean is not None and is_trained(weight) and mean.size
        return rows_used(mean).any() if has_mean else None

    def flags(grad: Any, mean: Tree, weight: Any) -> Any:
        if grad is not None or weight is None:
            return jax.tree.map(lambda _: None, mean)
        return jax.tree.map(flag, mean, weight, is_leaf=is_none)

    return jax.tree.map(flags, grads, means, weights, is_leaf=is_none_or_rows)


def filled(grads: Tree, means: Tree, used: Tree) -> Any:
    """Returns ``grads`` with its mean for each leaf that has a flag in ``used``."""

    def fill(grad: Any, mean: Tree, flags: Any) -> Any:
        if not jax.tree.leaves(flags):
            return grad
        return jax.tree.map(lambda u, x: None if u is None else x, flags, mean, is_leaf=is_none)

    return jax.tree.map(fill, grads, means, used, is_leaf=is_none_or_rows)


def _flags(used: Tree, node: Tree) -> list[Any] | None:
    """Returns the flag of each array in ``node``, if that is a tree like the weights."""

    tree: Any
    leaves, tree = jax.tree.flatten(node, is_leaf=is_gap)
    try:
        flags = [u for x, u in zip(leaves, tree.flatten_up_to(used), strict=True) if not is_gap(x)]
    except ValueError:
        return None
    return flags if jax.tree_util.all_leaves(flags, is_leaf=is_none) else None


def _one(flag: Any, stepped: Tree, idle: Tree) -> Any:
    if flag is None:
        return stepped
    stepped = reshard(on_device(stepped), idle).astype(jnp.result_type(idle))
    return placed_like(jnp.where(flag, stepped, on_device(idle)), idle)


def choose(used: Tree, stepped: Tree, idle: Tree) -> Any:
    """Returns the weights or updates ``stepped``, with each unused leaf from ``idle``."""
    return jax.tree.map(_one, used, stepped, idle, is_leaf=is_none)


def _keeping_more(node: Tree) -> Storage | None:
    """Returns the storage of this part of a state, if that has more than trees like the weights."""
    storage = storage_of(node)
    return storage if storage and (storage.tables or storage.scales) else None


def choose_state(used: Tree, stepped: Tree, idle: Tree) -> Any:
    """Returns the state ``stepped``, with what an unused leaf owns from ``idle``."""

    def is_whole(node: Tree) -> bool:
        return (
            isinstance(node, GroupedState)
            or _keeping_more(node) is not None
            or _flags(used, node) is not None
        )

    def pick(new: Tree, old: Tree) -> Any:
        if isinstance(new, GroupedState):
            own = {names.key(name): flag for name, flag in names.leaves(used).items()}
            counts = {
                key: jax.tree.map(functools.partial(_one, own.get(key)), clock, old.counts[key])
                for key, clock in new.counts.items()
            }
            return GroupedState(choose_state(used, new.storages, old.storages), counts)
        if storage := _keeping_more(new):
            held, was = storage.unwrap(new), storage.unwrap(old)
            given = _flags(used, held.trees[0]) or [None]
            flags = jnp.array([True if u is None else u for u in given])
            tables = (jnp.where(flags, *x) for x in zip(held.tables, was.tables, strict=True))
            return storage.wrap(
                Held(held.step, tuple(map(pick, held.trees, was.trees)), tuple(tables))
            )
        rest = iter(_flags(used, new) or [None])
        return jax.tree.map(lambda a, b: _one(next(rest), a, b), new, old)

    return jax.tree.map(pick, stepped, idle, is_leaf=is_whole)
