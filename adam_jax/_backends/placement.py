"""Running a group where its moments are."""

import dataclasses
from collections.abc import Callable

import jax

from adam_jax._backends import xla
from adam_jax._leaf.records import Group, Leaf
from adam_jax._numerics.arrays import reshard


def meshes(group: Group) -> set[jax.sharding.AbstractMesh]:
    return {jax.typeof(x).sharding.mesh for x in jax.tree.leaves(group.leaves)}


def keeps_types(group: Group) -> bool:
    """Whether each result has its operand's type. In ``shard_map`` it may vary over more axes."""
    if not any(mesh.manual_axes for mesh in meshes(group)):
        return True
    given = map(jax.typeof, jax.tree.leaves(list(map(group.program.written, group.leaves))))
    return jax.make_jaxpr(xla.run)(group).out_avals == [x.update(weak_type=False) for x in given]


def _at_home(leaf: Leaf) -> Leaf:
    shape = leaf.grad.shape
    home = next(x for x in (*leaf.stored, leaf.grad) if x.shape == shape)
    return leaf.each(lambda x: reshard(x, home) if x.shape == shape else x)


def on_explicit_mesh(run: Callable[[Group], list[Leaf]], group: Group) -> list[Leaf]:
    """The work is done where the moments are, and each result goes back where its input was."""
    results = run(dataclasses.replace(group, leaves=list(map(_at_home, group.leaves))))
    return [new.each(reshard, old) for new, old in zip(results, group.leaves, strict=True)]
