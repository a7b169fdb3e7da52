"""What a trace of ``value_and_grad`` shows: which gradients a scan makes a layer at a time."""

import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from adam_jax._streams.graph import Graph, Node, Value, size_of
from adam_jax._streams.scans import Cut, Scan, cut

UNSCANNED = "no scan takes its layers directly from it"
_SEVERAL = "its gradient has several parts, as it is read in a scan and somewhere else too"
_MIXED = "between it and its scan, the layers' axis is merged into another or split over devices"
_EFFECTS = "the backward pass has side effects, such as debug.print under checkpoint"


class Term(NamedTuple):
    """A part of a leaf's gradient: ``source``, after some views."""

    leaf: int
    source: Value
    way: tuple[Node, ...]


class Plan:
    """The graph's inputs are the weights and a micro-batch. Its last outputs are the gradients."""

    def __init__(self, graph: Graph, leaves: int, is_split: bool, is_early: bool) -> None:
        """Unless ``is_early``, every gradient is made whole."""
        self.graph, self.is_split = graph, is_split
        self.weights, self.batch = graph.inputs[:leaves], graph.inputs[leaves:]
        count = len(graph.outputs) - leaves
        self.results, self.grads = graph.outputs[:count], graph.outputs[count:]
        self.effects = [node for node in graph.nodes if node.has_effects]
        # Up to here, nothing may run twice.
        start = 1 + max([*map(graph.place, self.results), *(x.place for x in self.effects), -1])
        scans = {node: scan for node in graph.nodes if (scan := Scan.of(graph, node))}
        self.cuts: dict[int, tuple[Scan, Cut]] = {}
        self.reasons: dict[int, str] = {}
        for leaf in range(leaves):
            found = self._found(leaf, scans, start)
            if isinstance(found, str):
                self.reasons[leaf] = found
            elif is_early:
                self.cuts[leaf] = found
        self.scans = sorted({scan for scan, _ in self.cuts.values()}, key=lambda x: x.node.place)
        self.kept = self._kept()
        end = self.scans[0].node.place if self.scans else len(graph.nodes)
        self.pause = end if is_split or not is_early else self._narrowest(start, end)

    def _terms(self, leaf: int) -> list[Term]:
        terms, pending = [], [Term(leaf, self.grads[leaf], ())]
        while pending:
            _, value, after = pending.pop()
            source, way = self.graph.viewed(value)
            node = self.graph.makers.get(source)
            if node and node.name == "add_any":
                pending += [Term(leaf, x, way + after) for x in node.operands]
            else:
                terms.append(Term(leaf, source, way + after))
        return terms

    def terms(self, leaves: Iterable[int]) -> list[Term]:
        """Over micro-batches, each part of a gradient is summed where it is made."""
        if self.is_split:
            return [term for leaf in leaves for term in self._terms(leaf)]
        return [Term(leaf, self.grads[leaf], ()) for leaf in leaves]

    def parts_of_gradients(self) -> set[Value]:
        terms = [term for leaf in range(len(self.grads)) for term in self._terms(leaf)]
        views = (node.results[0] for term in terms for node in term.way)
        return {*self.grads, *views, *(term.source for term in terms)}

    def _found(self, leaf: int, scans: dict[Node, Scan], start: int) -> tuple[Scan, Cut] | str:
        terms = self._terms(leaf)
        makers = [self.graph.makers.get(term.source) for term in terms]
        if any(node and node.name == "scan" and node.place < start for node in makers):
            return _EFFECTS
        stacking = [
            scans[node]
            for term, node in zip(terms, makers, strict=True)
            if node in scans and term.source in scans[node].ys
        ]
        if not stacking or len(terms) > 1:
            return _SEVERAL if stacking else UNSCANNED
        found = cut(self.graph, self.grads[leaf], stacking[0].length, from_scan=True)
        return (stacking[0], found) if found else _MIXED

    def _kept(self) -> set[Value]:
        """Returns the values that pass from one stretch to the next. The rest are made again.

        Over micro-batches those are the ones that differ between them.
        """
        kept, loops = set(self.batch), {scan.node for scan in self.scans}
        for node in self.graph.nodes:
            is_cheap = self.graph.is_view(node) or node.name in ("broadcast_in_dim", "iota")
            is_costly = node.has_effects or node in loops or not (is_cheap or self.is_split)
            if is_costly or not kept.isdisjoint(node.operands):
                kept.update(node.results)
        return kept

    def live(self, nodes: Iterable[Node], end: int) -> list[Value]:
        """Returns the kept values from before ``end`` that these operations read from there on."""
        read = {x for node in nodes if node.place >= end for x in node.operands}
        return sorted(x for x in read & self.kept if self.graph.place(x) < end)

    def held(self, wanted: Collection[Value], ignored: Collection[Value] = ()) -> np.ndarray:
        """Returns the bytes that are alive before each operation, and after the last."""
        graph, end = self.graph, len(self.graph.nodes)
        uses = ((x, node.place) for node in graph.needed(wanted) for x in node.operands)
        last = dict(itertools.chain(uses, ((x, end) for x in wanted)))
        changes = np.zeros(end + 2, object)
        for x in (last.keys() & self.kept) - {*ignored, *self.batch}:
            changes[[graph.place(x) + 1, last[x] + 1]] += [(n := size_of(graph.types[x])), -n]
        return np.cumsum(changes)[:-1]

    def _narrowest(self, start: int, end: int) -> int:
        """Returns where the least is alive. What follows is run again if the norm is needed."""
        held = self.held(self.grads)
        return min(range(end, start - 1, -1), key=held.__getitem__)
