"""XLA's own loops, from a program that is arranged to suit its GPU or its CPU compiler.

Both build equal loops only once. So a leaf's number is hidden from them until the step runs.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adam_jax._backends import mapped, prepared, xla
from adam_jax._backends.interface import Site
from adam_jax._backends.prepared import Prepared
from adam_jax._leaf.formula import Formula, evaluate
from adam_jax._leaf.probe import Signature
from adam_jax._leaf.records import Group, Leaf, Own, Program
from adam_jax._leaf.step import Step
from adam_jax._numerics.noise import element_index
from adam_jax._storage.interface import Arrays

_T = TypeVar("_T")
_LEAVES_PER_LOOP = 8  # A wider loop compiles slowly, and spills its registers.
_LOOPS_PER_FENCE = 24  # XLA's time grows with the square of a branch's operands.

_formula = functools.cache(Formula)


def _chunks(items: Sequence[_T], size: int) -> list[Sequence[_T]]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def _bundles(group: Group, small: int) -> list[Sequence[int]]:
    """Returns the places of the leaves that are to share a loop: small ones of one shape."""
    alike: dict[object, list[int]] = {}
    for i, leaf in enumerate(group.leaves):
        alike.setdefault(leaf.grad.shape if leaf.grad.size < small else i, []).append(i)
    return [bundle for places in alike.values() for bundle in _chunks(places, _LEAVES_PER_LOOP)]


class _Tuned:
    name = "xla"
    platforms: frozenset[str]

    def obstacle(self, group: Group, site: Site | None) -> str | None:
        if site and not self.platforms.issuperset(site.platforms):
            return "the program is for another platform"
        known = all(isinstance(leaf.grad.size, int) for leaf in group.leaves)
        return None if known else "the shapes are symbolic"


def _flat_index(like: Array) -> Array:
    # From an index for each axis, XLA would keep a vector of row numbers for all leaves to share.
    if like.size >= 2**31:
        return element_index(like)
    return lax.iota(np.uint32, like.size).reshape(like.shape)


# Each is traced once for each shape, not once for each leaf.
@functools.partial(jax.jit, static_argnums=0)
def _plain(program: Program, scalars: Array, own: Own | None, i: Array, leaf: Leaf) -> Leaf:
    return Step(program, list(scalars), own and own.at(i), _flat_index(leaf.grad), leaf).run()


@functools.partial(jax.jit, static_argnums=0)
def _mapped(formula: Formula, scalars: list[Array], table: Array, i: Array, leaf: Leaf) -> Leaf:
    known = Prepared(scalars, table).known(formula, i, _flat_index(leaf.grad), leaf)
    return formula.written.each(mapped.evaluate_on(formula.results, known, leaf.grad.shape).get)


class Gpu(_Tuned):
    """XLA merges the kernels of equal shapes that share an array, and a merged one is slow.

    So each large leaf reads the numbers through an alias of its own. Small leaves share one.
    """

    platforms = frozenset({"cuda", "rocm"})
    small = 1 << 16  # Below this many weights, starting a kernel takes longer than running it.

    def pays(self, group: Group, site: Site | None) -> bool:
        return bool(group.own) or len(_bundles(group, self.small)) < len(group.leaves)

    def run(self, group: Group, site: Site) -> list[Leaf]:
        return group.each_instance(self._run)

    def _run(self, group: Group) -> list[Leaf]:
        shared: list[Any]
        if prepared.suits(group):
            formula = _formula(Signature.of(group), by_roots=True)
            scalars, *shared = Prepared.of(formula, group)
            step = functools.partial(_mapped, formula, scalars)
        else:
            step, shared = functools.partial(_plain, group.program), [group.scalars, group.own]
        results = {}
        for places in _bundles(group, self.small):
            alias, ids = shared, [np.uint32(group.ids[i]) for i in places]
            if group.own or len(places) > 1:
                alias, ids = lax.optimization_barrier((alias, ids))
            for i, number in zip(places, ids, strict=True):
                results[i] = step(*alias, number, group.leaves[i])
        return [results[i] for i in range(len(results))]


_entry = functools.partial(lax.dynamic_index_in_dim, keepdims=False)


def _pair(i: int) -> np.ndarray:
    """Hides a number as entry 1. XLA:CPU drops barriers, but fuses no constant array."""
    return np.array([i + 1, i], np.uint32)


def _evaluated(
    formula: Formula, numbers: Prepared, i: Array, leaf: Leaf, wanted: _T, given: Arrays = ()
) -> _T:
    """Returns the values of a tree of nodes. ``given`` are the new moments, if they are known."""
    known = numbers.known(formula, i, element_index(leaf.grad), leaf)
    known = {node: prepared.as_dtype(x, node.dtype) for node, x in known.items()}
    known |= zip(formula.written.stored, given, strict=False)
    nodes, tree = jax.tree.flatten(wanted)
    return jax.tree.unflatten(tree, evaluate(nodes, known, leaf.grad.shape))


@functools.partial(jax.jit, static_argnums=0)
def _single(
    formula: Formula, numbers: Prepared, one: Array, pair: Array, leaf: Leaf, stored: Any = None
) -> Any:
    """Returns the new moments; or, given those, the leaf's results."""
    wanted = formula.written.stored if stored is None else formula.written
    return _evaluated(formula, numbers, _entry(pair, one), leaf, wanted, stored or ())


@functools.partial(jax.jit, static_argnums=0)
def _stacked(formula: Formula, numbers: Prepared, ids: Array, leaves: Leaf) -> Leaf:
    step = functools.partial(_evaluated, formula, numbers, wanted=formula.written)
    return jax.vmap(step)(ids, leaves)


@jax.jit
def _unstacked(one: Array, pair: Array, stack: Leaf) -> Leaf:
    return stack.each(lambda x: _entry(x, _entry(pair, one)))


class Cpu(_Tuned):
    """XLA's time goes with the operations of all leaves, so small ones are stacked into one."""

    platforms = frozenset({"cpu"})
    small = 1 << 13  # A stack of these stays in the cache.

    def pays(self, group: Group, site: Site | None) -> bool:
        return prepared.suits(group) and not group.axes

    def run(self, group: Group, site: Site) -> list[Leaf]:
        formula = _formula(Signature.of(group))
        one = jax.tree.leaves(group.own)[0][0] & 1  # A stride is odd, which XLA does not know.
        made = Prepared.of(formula, group), one
        numbers, one = xla.fenced(one == 1, lambda: made, jax.tree.map(jnp.zeros_like, made))
        # Leaves that are spread over devices may be so in different ways.
        bundles = _bundles(group, self.small if site.is_local else 0)
        results: dict[int, Leaf] = {}
        for chunk in _chunks(bundles, _LOOPS_PER_FENCE):
            results |= self._behind_one_fence(formula, numbers, one, group, chunk)
        return [results[i] for i in range(len(results))]

    def _behind_one_fence(
        self, formula: Formula, numbers: Prepared, one: Array, group: Group, bundles: Sequence[Any]
    ) -> dict[int, Leaf]:
        single = functools.partial(_single, formula, numbers, one)
        singles = {
            i: (_pair(group.ids[i]), group.leaves[i]) for i, *others in bundles if not others
        }
        stacks = {
            tuple(places): (
                np.array([group.ids[i] for i in places], np.uint32),
                jax.tree.map(lambda *x: jnp.stack(x), *(group.leaves[i] for i in places)),
            )
            for places in bundles
            if len(places) > 1
        }
        stored, stepped = xla.fenced(
            one == 1,
            lambda: (
                {i: single(*x) for i, x in singles.items()},
                {places: _stacked(formula, numbers, *x) for places, x in stacks.items()},
            ),
            (
                {i: leaf.stored for i, (_, leaf) in singles.items()},
                {places: group.program.written(leaf) for places, (_, leaf) in stacks.items()},
            ),
        )
        results = {i: single(*x, stored[i]) for i, x in singles.items()}
        for places, stack in stepped.items():
            results |= {i: _unstacked(one, _pair(k), stack) for k, i in enumerate(places)}
        return results
