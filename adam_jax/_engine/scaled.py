"""Stepping leaves whose storage keeps scales for their rows and columns.

The scales go first, from the sums of the squared gradient. With the old and the new ones beside
it, the rest of a leaf's step treats each element by itself.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from adam_jax._backends import dispatch
from adam_jax._leaf.records import Group, Leaf, Own, Program
from adam_jax._leaf.squares import Sums
from adam_jax._leaf.step import unflattened
from adam_jax._numerics.arrays import reshard
from adam_jax._storage.interface import Arrays


def _split(program: Program, leaf: Leaf) -> tuple[Arrays, Arrays]:
    first = len(leaf.stored) - len(program.storage.scales)
    return leaf.stored[:first], leaf.stored[first:]


def opened(program: Program, leaf: Leaf, new: Arrays | None = None) -> Leaf:
    """Returns the leaf as a back end takes it. Without ``new``, only its types are right."""
    stored, old = _split(program, leaf)
    scales = tuple(x.astype(jnp.float32) for x in (*old, *(new or old)))
    return leaf._replace(stored=stored, scales=scales)


def obstacle(program: Program, leaf: Leaf, axis: int) -> str | None:
    """Returns why a leaf cannot be stepped in pieces of this axis, or None."""
    if all(x.shape[axis] == leaf.grad.shape[axis] for x in _split(program, leaf)[1]):
        return None
    return f'storage="{program.storage.name}" shares its scales along the axis of the layers'


# This is traced once for each shape, not once for each leaf.
@functools.partial(jax.jit, static_argnums=0)
def _rescaled(program: Program, scalars: Array, own: Own, i: Array, old: Arrays, sums: Any) -> Any:
    k = lax.stop_gradient(unflattened(program, list(scalars), own.at(i)).k)
    new = program.storage.rescaled(jax.tree.map(lambda x: x.astype(jnp.float32), k), old, *sums)
    return tuple(reshard(x.astype(was.dtype), was) for x, was in zip(new, old, strict=True))


def run(dense: Callable[[Group], list[Leaf]], backend: str, group: Group) -> list[Leaf]:
    program, scales = group.program, []
    factor = program.scalars.unflatten(list(group.scalars)).factor
    for i, leaf in zip(group.ids, group.leaves, strict=True):
        stored, old = _split(program, leaf)
        wanted = Sums(old[0].shape, old[1].shape, program.storage.largest_gradient)
        sums = dispatch.sums(backend, wanted, reshard(leaf.grad, stored[0]), factor)
        scales.append(_rescaled(program, group.scalars, group.own, i, old, sums))
    leaves = [opened(program, *x) for x in zip(group.leaves, scales, strict=True)]
    stepped = dense(dataclasses.replace(group, leaves=leaves))
    return [x._replace(stored=(*x.stored, *new)) for x, new in zip(stepped, scales, strict=True)]
