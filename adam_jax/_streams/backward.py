"""A backward pass that can be run again, and hands over each layer's gradient as it is made."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import wide_dtype
from adam_jax._streams import host
from adam_jax._streams.graph import Known, Value
from adam_jax._streams.plan import Plan, Term
from adam_jax._streams.scans import Cut, Scan
from adam_jax._streams.work import Body, Leaves, Window, Work, barrier, loop

Sums = dict[int, Array]
# Runs a scan's body, which makes the gradients of the leaves with these axes. Returns the last
# carry and what was stacked. The body is given those leaves' weights, if the loop rewrites them.
Loop = Callable[[Scan, dict[int, int], Body, Any], tuple[Any, Any]]


def _plain(scan: Scan, axes: dict[int, int], body: Body, carry: Any) -> tuple[Any, Any]:
    return scan.run(lambda carry, i: body(carry, i, {})[:2], carry)


def _plus(sums: Sums, key: int, x: Array) -> None:
    sums[key] = sums[key] + x if key in sums else x


@dataclasses.dataclass(frozen=True, eq=False)
class Backward:
    """The program of a `Plan`, stopped at its ``pause``."""

    plan: Plan
    count: int  # of micro-batches. If the plan `is_split`, kept values have an axis for those.
    known: Known
    sums: Sums  # the parts of the gradients so far
    grads: Sequence[Array] = ()  # whole. XLA drops those that nothing reads.
    norm: Array | None = None  # from an earlier run
    notes: dict[int, str | None] = dataclasses.field(default_factory=dict)  # why a leaf was whole

    @classmethod
    def start(cls, plan: Plan, count: int, inputs: Sequence[Array]) -> tuple["Backward", list[Any]]:
        """Runs up to the pause. Returns the function's own results too."""
        self = cls(plan, count, dict(zip(plan.graph.inputs, inputs, strict=True)), {})
        leaves = range(len(plan.grads))
        terms = plan.terms(leaves)
        wanted = plan.live(plan.graph.needed(term.source for term in terms), plan.pause)
        first = range(-1, plan.pause)
        made, sums = self._stretch(self.known, {}, wanted + plan.results, terms, first)
        # A result that reads a weight has to be computed before that is stepped.
        made = barrier(made) if plan.scans else made
        self = dataclasses.replace(self, known=self.known | {x: made[x] for x in wanted}, sums=sums)
        # Two leaves may have the same gradient, and each needs an array that stands for it alone.
        grads = [checkpoint_name(x, "gradient") for x in self._rest(leaves, (), _plain).values()]
        return dataclasses.replace(self, grads=grads), [made[x] for x in plan.results]

    def _each(
        self, fn: Callable[[Any, Sums], Any], shared: dict, own: dict, sums: Sums
    ) -> tuple[Any, Sums]:
        """Calls ``fn(values, sums)`` on each micro-batch. It returns what to stack, and sums."""
        if not self.plan.is_split:
            return fn(shared | own, dict(sums))
        first = jax.eval_shape(
            lambda own: fn(shared | {k: x[0] for k, x in own.items()}, {})[1], own
        )
        start = {k: sums[k] if k in sums else jnp.zeros_like(x) for k, x in first.items()}

        def one(sums: Sums, own: dict) -> tuple[Sums, Any]:
            return fn(shared | own, dict(sums))[::-1]

        new, stacked = lax.scan(one, start, own, length=self.count)
        return stacked, sums | new

    def _widened(self, leaf: int, x: Array) -> Array:
        """A sum over micro-batches is in float32 or better, and is not cast back."""
        weight = self.plan.graph.types[self.plan.weights[leaf]]
        return jnp.asarray(x, wide_dtype(weight.dtype) if self.plan.is_split else None)

    def _add(self, sums: Sums, term: Term, x: Array) -> None:
        x = self._widened(term.leaf, x)
        for node in term.way:
            x = x if node.name == "convert_element_type" else node.compute(x)[0]
        _plus(sums, term.leaf, x)

    def _stretch(
        self, known: Known, sums: Sums, wanted: list[Value], terms: list[Term], places: range
    ) -> tuple[Known, Sums]:
        """Computes these values, and adds the terms that are made in these places."""
        plan, graph = self.plan, self.plan.graph
        terms = [term for term in terms if graph.place(term.source) in places]
        effects = [node for node in plan.effects if node.place in places]
        sources = [*wanted, *(term.source for term in terms)]

        def run(values: Known, sums: Sums) -> tuple[Known, Sums]:
            values = graph.run(sources, values, effects)
            for term in terms:
                self._add(sums, term, values[term.source])
            return {x: values[x] for x in wanted}, sums

        own = {x: known[x] for x in known.keys() & plan.kept}
        return self._each(run, known, own, sums) if sources or effects else ({}, sums)

    def _body(
        self,
        scan: Scan,
        values: Known,
        cuts: dict[int, Cut],
        stacked: set[Value],
        summed: set[Value],
    ) -> Body:
        """Returns one layer's backward pass. It stacks some of the scan's results as they are, and
        others summed over the micro-batches. The ``cuts`` lead to its leaves' gradients."""
        plan, is_split = self.plan, self.plan.is_split

        def one(operands: dict[int, Array], sums: Sums) -> tuple[Any, Sums]:
            ends, made = scan.layer([x for _, x in sorted(operands.items())])
            ys = dict(zip(scan.ys, made, strict=True))
            for x in sorted({*summed, *(cut.source for cut in cuts.values())}):
                _plus(sums, x, ys[x].astype(wide_dtype(ys[x])) if is_split else ys[x])
            return (ends, {x: ys[x] for x in stacked}), sums

        def body(carry: Any, i: Array, pieces: Leaves) -> tuple[Any, Any, Sums]:
            weights = {(plan.weights[k], cuts[k].axes[-1]): x.weight for k, x in pieces.items()}
            operands = [*map(values.get, scan.constants), *carry]
            differ = [x in plan.kept for x in scan.constants] + [True] * len(carry)
            for x in scan.xs:
                differ.append(x.source in plan.kept)
                window = Window(i, scan.length, x.axes[0] + (is_split and differ[-1]))
                piece = weights.get((x.source, x.axes[0]))
                operands.append(window.take(values[x.source]) if piece is None else piece)
            own = {n: x for n, x in enumerate(operands) if differ[n]}
            (carry, ys), sums = self._each(one, dict(enumerate(operands)), own, {})
            grads = {
                leaf: self._widened(leaf, x.view(sums[x.source][None], scan.length, not is_split))
                for leaf, x in cuts.items()
            }
            return carry, (ys, {x: sums[x] for x in summed}), grads

        return body

    def _scan(
        self,
        scan: Scan,
        known: Known,
        sums: Sums,
        wanted: list[Value],
        terms: list[Term],
        early: Collection[int],
        loop: Loop,
    ) -> tuple[Known, Sums]:
        """As `_stretch`, for a scan. The ``early`` leaves' gradients go to ``loop``."""
        plan, is_split = self.plan, self.plan.is_split
        cuts = {k: x for k, (owner, x) in plan.cuts.items() if owner is scan and k in early}
        terms = [term for term in terms if term.source in scan.node.results]
        summed = {term.source for term in terms}.intersection(scan.ys)
        values, carry = plan.graph.run(scan.node.operands, known), []
        for x in scan.starts:
            is_shared = is_split and x not in plan.kept
            carry.append(lax.broadcast(values[x], [self.count]) if is_shared else values[x])
        body = self._body(scan, values, cuts, set(wanted).intersection(scan.ys), summed)
        ends, (ys, totals) = loop(scan, {k: x.axes[-1] for k, x in cuts.items()}, body, carry)
        made, sums = dict(zip(scan.ends, ends, strict=True)), dict(sums)
        for term in terms:
            x = totals[term.source] if term.source in totals else made[term.source]
            is_each = is_split and term.source in made
            self._add(sums, term, x.sum(0, wide_dtype(x)) if is_each else x)
        return made | {x: y.swapaxes(0, 1) if is_split else y for x, y in ys.items()}, sums

    def _rest(self, leaves: Collection[int], early: Collection[int], loop: Loop) -> Sums:
        """Runs from the pause to the end. Returns the gradients of those that are not early."""
        plan, graph = self.plan, self.plan.graph
        terms = plan.terms(leaf for leaf in leaves if leaf not in early)
        ends = [*(term.source for term in terms), *(plan.cuts[leaf][1].source for leaf in early)]
        nodes = graph.needed(ends)
        known, sums, start = self._resumed(plan.live(nodes, plan.pause)), self.sums, plan.pause
        for scan in (scan for scan in plan.scans if scan.node in nodes):
            place = scan.node.place
            wanted = [x for x in plan.live(nodes, place) if x not in known]
            made, sums = self._stretch(known, sums, wanted, terms, range(start, place))
            known, start = known | made, place + 1
            made, sums = self._scan(scan, known, sums, plan.live(nodes, start), terms, early, loop)
            known |= made
        _, sums = self._stretch(known, sums, [], terms, range(start, len(graph.nodes)))
        return {leaf: sums[leaf] for leaf in leaves if leaf not in early}

    def _resumed(self, live: list[Value]) -> Known:
        """A second run waits for the first, and XLA does not see that it computes the same."""
        if self.norm is None:
            return self.known
        held = {x: self.known[x] for x in live if x not in self.plan.batch}
        return self.known | barrier((held, self.norm))[0]

    @functools.cached_property
    def _leaves(self) -> dict[int, int]:
        return {id(grad): leaf for leaf, grad in enumerate(self.grads)}

    def after(self, norm: Array) -> "Backward":
        return dataclasses.replace(self, norm=norm)

    def reading(self, old: Tree, new: Tree) -> "Backward":
        """Returns this with the same weights under other names, such as a loop has for them."""
        names = dict(zip(map(id, jax.tree.leaves(old)), jax.tree.leaves(new), strict=True))
        return dataclasses.replace(
            self, known={k: names.get(id(x), x) for k, x in self.known.items()}
        )

    def measures(self, measure: Callable[[list[Array]], Any], grads: list[Array]) -> list[Any]:
        """Returns ``measure`` of each part of these gradients, and keeps none of those."""
        leaves = [self._leaves[id(g)] for g in grads if id(g) in self._leaves]
        found = [measure([g]) for g in grads if id(g) not in self._leaves]

        def measuring(scan: Scan, axes: dict[int, int], body: Body, carry: Any) -> Any:
            def layer(carry: Any, i: Array) -> Any:
                carry, ys, grads = body(carry, i, {})
                return carry, (ys, measure(list(grads.values())))

            carry, (ys, sizes) = scan.run(layer, carry)
            found.append(sizes)
            return carry, ys

        wholes = self._rest(leaves, self.plan.cuts.keys() & leaves, measuring)
        return found + [measure([g]) for g in wholes.values()]

    def run(self, work: Work) -> Leaves:
        """Does the work: inside the backward pass, for the leaves that allow it."""
        plan, results, early = self.plan, Leaves(), set()
        keys = {
            self._leaves[id(x.grad)]: k
            for k, x in work.leaves.items()
            if id(x.grad) in self._leaves
        }
        for leaf, key in keys.items():
            found = plan.cuts.get(leaf)
            self.notes[leaf] = (
                work.obstacle(key, found[1].axes[-1]) if found else plan.reasons[leaf]
            )
            early |= set() if self.notes[leaf] else {leaf}

        def renamed(pieces: Leaves, window: Window | None) -> Leaves:
            made = work.run({keys[leaf]: x for leaf, x in pieces.items()}, window)
            return {leaf: made[keys[leaf]] for leaf in pieces}

        def stepping(scan: Scan, axes: dict[int, int], body: Body, carry: Any) -> Any:
            leaves = {leaf: work.leaves[keys[leaf]]._replace(grad=None) for leaf in axes}
            inner = work._replace(leaves=leaves, run=renamed)
            carry, ys, made = loop(inner, axes, scan.length, body, carry, **scan.options)
            results.update({keys[leaf]: x for leaf, x in made.items()})
            return carry, ys

        grads = self._rest(keys, early, stepping)
        order = sorted(grads, key=lambda leaf: plan.graph.place(plan.grads[leaf]))
        rest = {keys[leaf]: work.leaves[keys[leaf]]._replace(grad=grads[leaf]) for leaf in order}
        rest |= {k: x for k, x in work.leaves.items() if k not in rest and k not in results}
        return results | host.run(work._replace(leaves=rest))
