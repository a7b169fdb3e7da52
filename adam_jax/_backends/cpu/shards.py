"""Running the kernel on each device's part of the leaves."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adam_jax._backends.interface import UnsupportedError
from adam_jax._backends.surroundings import Spread
from adam_jax._leaf.probe import Signature
from adam_jax._leaf.records import Group, Leaf


def _first_position(spread: Spread, whole: tuple[int, ...], part: tuple[int, ...]) -> Array:
    """Returns where this device's part starts in a leaf of the shape ``whole``."""
    position = jnp.uint32(0)
    for axis in range(-len(whole), 0):
        if names := spread.spec[axis]:
            step = part[axis] * math.prod(whole[axis:][1:])
            position += lax.axis_index(names).astype(jnp.uint32) * np.uint32(step)
    return position


def run(
    local: Callable[[Group], list[Any]], signature: Signature, spreads: Sequence[Any], group: Group
) -> list[Any]:
    """Calls ``local`` on each device. The random bits are those of the whole leaves."""
    layouts = {x and (x.mesh, x.spec[: group.axes]) for x in spreads}
    if None in layouts or len(layouts) > 1:
        raise UnsupportedError("leaves that are spread in unknown ways, or over several meshes")
    ((mesh, batch),) = layouts
    for leaf, spread in zip(group.leaves, spreads, strict=True):
        parts = (math.prod(mesh.shape[name] for name in names or ()) for names in spread.spec)
        if any(size % n for size, n in zip(leaf.grad.shape, parts, strict=True)):
            raise UnsupportedError("a leaf whose parts differ in size")
    wholes = [leaf.grad.shape[group.axes :] for leaf in group.leaves]

    def on_device(part: Group) -> list[Any]:
        if own := part.own:
            shapes = (leaf.grad.shape for leaf in part.leaves)
            firsts = jnp.stack(list(map(_first_position, spreads, wholes, shapes)))
            first = jnp.zeros(own.seeds.stride.shape[-1], jnp.uint32).at[np.array(part.ids)]
            own = own._replace(seeds=own.seeds.skipping(first.set(firsts)))
        return local(dataclasses.replace(part, own=own))

    def specs_of(leaf: Leaf, spread: Spread) -> Leaf:
        return leaf.each(lambda x: spread.of(x.shape, leaf.grad.shape))

    specs = list(map(specs_of, group.leaves, spreads))
    given = dataclasses.replace(jax.tree.map(lambda _: jax.P(*batch), group), leaves=specs)
    made = list(map(signature.results, specs))
    return jax.shard_map(on_device, mesh=mesh, in_specs=(given,), out_specs=made, check_vma=False)(
        group
    )
