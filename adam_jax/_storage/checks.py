"""The one check of what a storage holds: by itself, and then beside each weight."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._base import fields
from adam_jax._base.fields import RESTORE, refuse
from adam_jax._numerics.tracing import is_traced
from adam_jax._storage import trees
from adam_jax._storage.interface import Held, Storage


def opened(storage: Storage, state: tuple, batched: bool) -> Held:
    """Returns what ``state`` holds, checked. If ``batched``, it may come from ``vmap``."""
    held = storage.unwrap(state)
    runs: tuple[int, ...] = ()
    for name in getattr(state, "_fields", ()):
        if name not in (*storage.arrays, *storage.tables, "stored"):
            runs = fields.check_numbers(name, getattr(state, name), None if batched else ())
    for name, table in zip(storage.tables, held.tables, strict=True):
        size = (*runs, max(len(jax.tree.leaves(held.trees[0])), 1))
        wanted = (
            f"float32 of shape {size}, with an entry for each leaf of {next(iter(storage.arrays))}"
        )
        x = fields.only_array(name, table, wanted)
        if np.shape(x) != size or fields.dtype_of(x) != jnp.float32:
            refuse(name, x, wanted, f"{RESTORE} Add or remove leaves there too.")
    for name, tree in zip(storage.arrays, held.trees, strict=True):
        # Most states have one dtype, so this costs little where it runs at every step.
        dtypes = {getattr(x, "dtype", None) for x in jax.tree.leaves(tree)}
        if not all(dtype is not None and storage.accepts(name, dtype) for dtype in dtypes):
            for path, x in jax.tree.leaves_with_path(tree):
                _check_holder(storage, name, jax.tree_util.keystr(path), x)
    if batched and storage.elementwise:
        _check_alike(storage, held, len(runs))
    return held


def _check_holder(storage: Storage, name: str, path: str, x: Array) -> None:
    """A leaf holds moments, or whole-number zeros that stand for an untrained weight."""
    dtype = fields.dtype_of(fields.only_array(name + path, x, storage.describe(name)))
    if storage.accepts(name, dtype):
        return
    known = not (is_traced(x) or isinstance(x, jax.ShapeDtypeStruct))
    # Inside jit, an array with values would otherwise become a tracer.
    with jax.ensure_compile_time_eval():
        if dtype.kind not in "iub" or (known and jnp.any(x != 0)):
            refuse(name + path, x, storage.describe(name))


def _check_alike(storage: Storage, held: Held, axes: int) -> None:
    """A step compares each array with the gradient. A reader has only the other arrays."""
    names = list(storage.arrays)
    found = [
        {jax.tree_util.keystr(path): np.shape(x) for path, x in jax.tree.leaves_with_path(tree)}
        for tree in held.trees
    ]
    for place, (name, others) in enumerate(zip(names, found, strict=True)):
        for path in found[0] | others:
            wanted = first = found[0].get(path)
            if first and storage.takes(first[axes:]):
                wanted = first[:axes] + shapes(storage, first[axes:])[place]
            if wanted != others.get(path):
                raise ValueError(
                    f"The state's {names[0]}{path} has the shape {first}, and its "
                    f"{name}{path} has {others.get(path)}. {RESTORE}"
                )


def is_trained(
    storage: Storage, name: str, x: Array, float_gradient: bool, path: Callable[[], str]
) -> bool:
    """Tells from a leaf's first array whether its weight, which was not passed, is trained."""
    if not hasattr(x, "dtype") or storage.accepts(name, x.dtype):
        return True  # If this is no array, the leaf's check will say so.
    # Without their values, damaged codes look like the zeros of an integer weight.
    if float_gradient and is_traced(x) and x.dtype != bool and not storage.is_plain:
        remedy = f"{RESTORE} If this weight is no float, pass params."
        refuse(name + path(), x, storage.describe(name), remedy)
    return False


@functools.cache
def shapes(storage: Storage, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Returns the shape of each array that is kept for a weight of this shape."""
    if storage.elementwise:
        sides = storage.scale_shapes(shape) if storage.scales else ()
        return [shape] * len(storage.encoded) + [*sides] * (len(storage.scales) // 2)

    def init(weight: Array) -> Held:
        first, tables = (0,) * len(storage.slots), (jnp.ones(1, "float32"),) * len(storage.tables)
        return trees.init(storage, weight, lambda _: first, lambda _: tables)

    return [x.shape for x in jax.eval_shape(init, jax.ShapeDtypeStruct(shape, "float32")).trees]
