"""The compiled part of an update: this step's numbers, and then the leaves, sorted into groups."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax._backends import dispatch
from adam_jax._base.rows import is_rows
from adam_jax._engine import checks, rows, walk
from adam_jax._engine.settings import Counts, Recipe, Settings, scalars
from adam_jax._leaf.probe import is_elementwise
from adam_jax._leaf.records import Group, Leaf, Own, Program
from adam_jax._leaf.step import compute_dtype
from adam_jax._numerics.arrays import is_narrow, is_trained
from adam_jax._numerics.noise import Seeds
from adam_jax._storage.interface import Arrays


class Shared(NamedTuple):
    """The state that no leaf owns."""

    counts: Counts
    log_products: dict[str, Array]
    tables: Arrays


def _fitted(program: Program, decays: bool, counted: bool, leaf: Leaf) -> tuple[Program, Leaf]:
    """Fits the program to one leaf, and drops the arrays that it will not read."""
    grad, decays = leaf.grad, decays and program.decays
    narrow_update = counted and not program.applies and is_narrow(grad.dtype)
    weights = program.weights.for_leaf(leaf.weight, narrow_update)
    if (weights, decays) != (program.weights, program.decays):
        program = dataclasses.replace(program, weights=weights, decays=decays)
    return program, leaf._replace(
        grad=grad if is_rows(grad) or is_trained(grad) else grad.astype(jnp.result_type(float)),
        weight=leaf.weight
        if program.applies or program.reads_weight or weights.is_random
        else None,
        residual=None if weights.residual_dtype is None else leaf.residual,
    )


def _sorted(
    program: Program, layout: walk.Layout, counted: bool, columns: Leaf
) -> dict[tuple[Program, Leaf, bool], dict[int, Leaf]]:
    """Checks the leaves, and sorts them by program, dtypes and whether they are Rows."""
    groups: dict[tuple[Program, Leaf, bool], dict[int, Leaf]] = {}
    paths = walk.paths(layout.tree)
    for i, place in enumerate(layout.places):
        leaf = columns.each(lambda column, i=i: column[i])
        checks.leaf(paths[place], program, leaf, columns.trace is not None)
        fitted, leaf = _fitted(program, layout.decays[i], counted, leaf)
        dtypes = leaf.each(lambda x: x.values.dtype if is_rows(x) else x.dtype)
        if not counted and (fitted.weights.is_random or fitted.storage.is_random(leaf.stored)):
            raise ValueError(
                f"Rounding {walk.leaf_name(paths[place])} to 16 bits needs a step count, and this "
                "state has none. Pass it through adam_jax.convert_state."
            )
        groups.setdefault((fitted, dtypes, is_rows(leaf.grad)), {})[i] = leaf
    return groups


def _check_takes_rows(group: Group) -> None:
    whole = [leaf._replace(grad=leaf.weight) for leaf in group.leaves]
    if not is_elementwise(dataclasses.replace(group, leaves=whole)):
        parts = group.program.rule, group.program.storage
        names = " or ".join(type(x).__name__ for x in parts if not x.elementwise)
        raise TypeError(
            f"{names} needs a whole leaf, so it cannot take Rows. Pass a dense gradient."
        )


# Inlined while tracing, or the kernel's lowering could not see the caller's program. Where JAX
# has `Inline`, True means after lowering.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


# Compiled as a whole, so that an update outside jit costs one dispatch.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=_INLINE)
def advance(
    recipe: Recipe, layout: walk.Layout, values: Settings, shared: Shared, columns: Leaf
) -> tuple[Leaf, Shared]:
    """Steps the trained leaves. They and their results have a list in each place of a `Leaf`."""
    program, count = recipe.program, shared.counts.any
    step, log_products = scalars(recipe, values, count, shared.log_products)
    dense, sparse = np.zeros((2, max(layout.size, 1)), bool)
    for i, g in zip(layout.ids, columns.grad, strict=True):
        (sparse if is_rows(g) else dense)[i] = True
    tables = program.storage.prepare(program.rule, step.k, shared.tables, dense, sparse)
    counts = jax.tree.map(optax.safe_increment, shared.counts)
    # From the new count, so that a GPU can write that over the old one in the same kernel.
    seeds = None if count is None else Seeds.of(counts.any - 1, len(dense), tables.clock)
    own = seeds and Own(seeds, tables.before, tables.after)

    numbers, structure = jax.tree.flatten(step)
    program = dataclasses.replace(program, scalars=structure)
    results = program.written(columns).each(list)
    run = functools.partial(dispatch.run, recipe.backend)
    for (fitted, dtypes, are_rows), members in _sorted(program, layout, bool(own), columns).items():
        leaves, types = list(members.values()), dtypes.each(lambda x: jax.ShapeDtypeStruct((), x))
        real = jnp.finfo(compute_dtype(types)).dtype
        vector = jnp.stack([jnp.asarray(x).astype(real) for x in numbers])
        is_random = fitted.weights.is_random or fitted.storage.is_random(leaves[0].stored)
        ids = tuple(layout.ids[i] for i in members)
        group = Group(fitted, ids, vector, own if is_random else None, leaves)
        if are_rows:
            _check_takes_rows(group)
        stepped = rows.run(run, group, tables.extras) if are_rows else run(group)
        for i, leaf in zip(members, stepped, strict=True):
            leaf.each(lambda x, column, i=i: column.__setitem__(i, x), results)
    return results, Shared(counts, log_products, tables.after)
