"""Stepping a leaf whose numbers vary within it: by a count for each row, or by ``lr_scale``."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax._backends import xla
from adam_jax._engine import rows
from adam_jax._engine.clocks import Clock
from adam_jax._engine.settings import Recipe, Settings, scalars
from adam_jax._leaf.probe import is_elementwise
from adam_jax._leaf.records import Group, Leaf
from adam_jax._numerics.arrays import reshard
from adam_jax._numerics.noise import element_index

Run = Callable[[Group], list[Leaf]]


@functools.partial(jax.jit, static_argnums=0)
def numbers(recipe: Recipe, values: Settings, clock: Clock) -> tuple[list[Array], Clock]:
    """Returns the `Scalars` as arrays, for the count and ``lr_scale``; and the clock a step on."""
    count, scale = clock["count"], values.lr_scale

    def one(count: Any, products: dict[str, Array], scale: Any) -> tuple[list[Array], Any]:
        step, products = scalars(recipe, values._replace(lr_scale=scale), count, products)
        return list(map(jnp.asarray, jax.tree.leaves(step))), products

    def at_each(scale: Any) -> tuple[list[Array], Any]:
        shape = jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves((count, scale))))
        counts, scales = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), (count, scale))
        products = {rate: jnp.broadcast_to(clock[rate], (*shape, 2)) for rate in recipe.scheduled}
        return functools.reduce(lambda fn, _: jax.vmap(fn), shape, one)(counts, products, scales)

    # The products keep the count's shape, whatever that of the scale.
    products = at_each(None)[1] if recipe.scheduled else {}
    return at_each(scale)[0], {"count": jax.tree.map(optax.safe_increment, count), **products}


def _leading(x: Array, lead: tuple[int, ...], like: Array) -> Array:
    """Gives a vector for each instance, which on an Explicit mesh lies where that instance does."""
    x, sharding = jnp.broadcast_to(x, (*lead, x.shape[-1])), jax.typeof(like).sharding
    spec = sharding.spec[: len(lead)]
    return jax.reshard(x, sharding.update(spec=jax.P(*spec))) if any(spec) else x


def dense(run: Run, made: list[Array], group: Group) -> list[Leaf]:
    """Steps a group with the scalars that `numbers` has ``made``."""
    first = group.leaves[0]
    shape, table = first.grad.shape, jnp.stack([x.astype(group.scalars.dtype) for x in made], -1)
    table = jnp.expand_dims(table, range(len(shape) + 1 - table.ndim))
    axes = max((i + 1 for i, n in enumerate(table.shape[:-1]) if n != 1), default=0)
    if axes and (axes == len(shape) or group.program.reduces or not is_elementwise(group)):
        stepped = xla.run(dataclasses.replace(group, scalars=jnp.moveaxis(table, -1, 0)))
        return [new.each(reshard, old) for new, old in zip(stepped, group.leaves, strict=True)]
    # Each layer or row is then an instance, as under vmap, which every back end can run.
    lead, home = shape[:axes], (*first.stored, first.grad)[0]
    if own := group.own and group.own.at(np.array(group.ids)):
        sizes = np.array([math.prod(x.grad.shape[axes:]) % 2**32 for x in group.leaves], np.uint32)
        starts = element_index(jnp.zeros((*lead, 1))) * jnp.expand_dims(sizes, range(axes))
        seeds = jax.tree.map(lambda x: jnp.broadcast_to(x, starts.shape), own.seeds)
        own = own._replace(seeds=seeds.skipping(starts))
    table = table.reshape(*table.shape[:axes], table.shape[-1])
    table, own = jax.tree.map(lambda x: _leading(x, lead, home), (table, own))
    return run(Group(group.program, tuple(range(len(group.ids))), table, own, group.leaves, axes))


def likeness(leaf: Leaf, scale: Array) -> Hashable:
    """Returns what the dense leaves of a group that has no clocks have in common."""
    home = (*leaf.stored, leaf.grad)[0]
    axes = leaf.grad.ndim - next((n for n, x in enumerate(scale.shape[::-1]) if x != 1), 0)
    return leaf.grad.ndim, leaf.grad.shape[:axes], tuple(jax.typeof(home).sharding.spec)[:axes]


def prepared(
    recipe: Recipe, values: Settings, clock: Clock, leaf: Leaf
) -> tuple[list[Array], Clock, Any]:
    """As `numbers`, and then the leaf's gradient. With `Rows`, only their rows' counts go on."""
    if not rows.is_rows(leaf.grad):
        return *numbers(recipe, values, clock), leaf.grad
    touched, rank = rows.coalesce(leaf.grad, len(leaf.weight)), leaf.weight.ndim

    def by_row(x: Any) -> bool:
        return getattr(x, "ndim", 0) == rank and len(x) == len(leaf.weight)

    take = functools.partial(rows.gather, indices=touched.indices)
    scale = take(values.lr_scale) if by_row(values.lr_scale) else values.lr_scale
    part = jax.tree.map(take, clock) if by_row(clock["count"]) else clock
    made, new = numbers(recipe, values._replace(lr_scale=scale), part)
    if by_row(clock["count"]):
        new = jax.tree.map(functools.partial(rows.scatter, touched.indices), new, clock)
    return made, new, touched
