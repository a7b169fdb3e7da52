"""XLA's own GPU kernels, from a program that gives it one for each large leaf.

XLA merges the kernels of equal shapes that share an array, and a merged one is slow. So each large
leaf gets its numbers in a row of its own. Equal leaves then also have equal kernels, which XLA
builds only once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from adam_jax._backends import mapped, prepared
from adam_jax._backends.bundles import LEAVES_PER_LOOP, bundles, chunks
from adam_jax._backends.interface import Site, platform_obstacle
from adam_jax._leaf.formula import Formula, formula_of
from adam_jax._leaf.probe import Signature
from adam_jax._leaf.records import Group, Leaf, Own, Program
from adam_jax._leaf.step import Step
from adam_jax._numerics.noise import element_index

_T = TypeVar("_T")
_ROWS_PER_KERNEL = 90  # XLA's limit is 96 operands and results.


def _position(like: Array) -> Array:
    # From an index for each axis, XLA would keep a vector of row numbers for all leaves to share.
    if like.size >= 2**31:
        return element_index(like)
    return lax.iota(np.uint32, like.size).reshape(like.shape)


# Each is traced once for each shape, not once for each leaf.
@functools.partial(jax.jit, static_argnums=0)
def _plain(program: Program, scalars: Array, own: Own | None, i: Array, leaf: Leaf) -> Leaf:
    return Step(program, list(scalars), own and own.at(i), _position(leaf.grad), leaf).run()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rounding(
    formula: Formula, evaluate: Callable, k: int, scalars: list[Array], rows: Any, leaf: Leaf
) -> Leaf:
    """``rows`` are a table, or a list of its columns."""
    row = [column[k] for column in rows] if isinstance(rows, list) else rows[k]
    known = prepared.known(formula, scalars, row, _position(leaf.grad), leaf)
    return evaluate(formula.written, known, leaf.grad.shape)


def _is_tiny(group: Group) -> bool:
    """Whether its time goes with the number of kernels, so that merged ones are welcome."""
    return len(group.leaves) <= 24 and sum(leaf.grad.size for leaf in group.leaves) < 1 << 22


def _bundles(group: Group, site: Site | None) -> list[Sequence[int]]:
    # Below 2^16 weights, starting a kernel takes longer than running it. But one that waits for
    # the gradients of several layers would keep their activations in memory.
    return bundles(group, 0 if site and not site.has_gradients else 1 << 16)


def _alias(arrays: _T, number: int) -> _T:
    """Returns the same memory as other arrays. The number keeps two aliases apart."""
    return lax.optimization_barrier((arrays, np.uint32(number)))[0]


def _rows(table: Array, wanted: list[list[int]]) -> list[Array]:
    """Returns these rows for each bundle, as arrays that XLA cannot trace back to the table."""
    rows = []
    for some in chunks(wanted, _ROWS_PER_KERNEL // len(wanted[0])):
        # XLA merges the kernels that pick rows by these, but not plain slices of the table.
        alias, ids = lax.optimization_barrier((table, np.array(some, np.uint32)))
        rows += lax.optimization_barrier([alias.at[x].get(mode="promise_in_bounds") for x in ids])
    return rows


def _run_formula(site: Site, group: Group) -> dict[int, Leaf]:
    formula = formula_of(Signature.of(group), by_roots=True)
    scalars, columns = prepared.numbers(formula, group)
    # Before jax 0.12, a sharding does not pass through a map, and its operands would be gathered.
    maps = site.is_local or jax.__version_info__ >= (0, 12)
    step = functools.partial(_rounding, formula, mapped.evaluated if maps else prepared.evaluated)
    if _is_tiny(group):
        # One kernel then makes the new tables over the old, and all that the leaves need of both.
        alias, leaves = _alias(columns, 0), enumerate(zip(group.ids, group.leaves, strict=True))
        return {i: step(k, scalars, alias, leaf) for i, (k, leaf) in leaves}
    table, found, results = prepared.table(columns), _bundles(group, site), {}
    for height in 1, LEAVES_PER_LOOP:
        alike = [places for places in found if (len(places) > 1) == (height > 1)]
        wanted = [[group.ids[i] for i in np.resize(places, height)] for places in alike]
        for places, rows in zip(alike, _rows(table, wanted) if alike else (), strict=True):
            for k, i in enumerate(places):
                results[i] = step(k, scalars, rows, group.leaves[i])
    return results


def _run_plain(site: Site, group: Group) -> dict[int, Leaf]:
    results = {}
    for places in _bundles(group, site):
        shared, ids = (group.scalars, group.own), [group.ids[i] for i in places]
        if group.own or len(places) > 1:
            shared = _alias(shared, ids[0])
        for i, number in zip(places, ids, strict=True):
            results[i] = _plain(group.program, *shared, number, group.leaves[i])
    return results


class Gpu:
    name = "xla"
    platforms = frozenset({"cuda", "rocm"})

    def obstacle(self, group: Group, site: Site | None) -> str | None:
        return platform_obstacle(self.platforms, group, site)

    def pays(self, group: Group, site: Site | None) -> bool:
        if self.obstacle(group, site):
            return False
        return bool(group.own) or len(_bundles(group, site)) < len(group.leaves)

    def run(self, group: Group, site: Site) -> list[Leaf]:
        run = _run_formula if prepared.suits(group) else _run_plain
        return group.each_instance(lambda one: [x for _, x in sorted(run(site, one).items())])
