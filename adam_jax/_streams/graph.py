"""A traced function as a flat list of operations, of which any part can be run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun, jaxprs_in_params

from adam_jax._streams.work import barrier

Value = int  # a place in `Graph.types`
Known = dict[Value, Any]
# These keep each element as it is, or at least apart from the other layers' elements.
VIEWS = frozenset(
    {"transpose", "reshape", "convert_element_type", "copy", "name"}
    | {"sharding_constraint", "reshard", "pvary", "psum", "psum_invariant"}
)


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    place: int
    compute: Callable[..., Sequence[Any]]
    operands: list[Value]
    results: list[Value]
    eqn: Any = None

    @property
    def has_effects(self) -> bool:
        """To name an axis of ``pmap`` or ``shard_map`` counts as an effect, and has none."""
        return any(type(x).__name__ != "NamedAxisEffect" for x in getattr(self.eqn, "effects", ()))


def size_of(x: Any) -> int:
    """Returns the bytes of an array or of its type."""
    return math.prod(getattr(x, "shape", (0,))) * getattr(getattr(x, "dtype", 0), "itemsize", 0)


def _run_alone(jaxpr: Any, eqn: Any, *operands: Any) -> Any:
    given = {v: x for v, x in zip(eqn.invars, operands, strict=True) if not isinstance(v, Literal)}
    part = jaxpr.replace(
        constvars=[], invars=list(given), outvars=eqn.outvars, eqns=[eqn], effects=eqn.effects
    )
    return jaxpr_as_fun(ClosedJaxpr(part, []))(*given.values())


def _has_scan(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name == "scan" or any(map(_has_scan, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _is_opened(eqn: Any, always: bool) -> bool:
    """Whether this is a plain call and, unless ``always``, one that hides a scan or only views."""
    if eqn.primitive.name not in ("jit", "closed_call", "remat2", "checkpoint"):
        return False
    kinds = ("in_shardings", "out_shardings")
    if any(isinstance(x, jax.sharding.Sharding) for k in kinds for x in eqn.params.get(k, ())):
        return False
    (jaxpr,) = jaxprs_in_params(eqn.params)
    return always or _has_scan(jaxpr) or all(x.primitive.name in VIEWS for x in jaxpr.eqns)


class Graph:
    """``function(*args)``, with ``outputs`` in its result's ``tree``."""

    def __init__(self, function: Callable[..., Any], *args: Any, opens_all: bool = False) -> None:
        self.opens_all = opens_all
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        self.tree: Any = jax.tree.structure(shapes)
        self.types: list[Any] = []
        self.nodes: list[Node] = []
        self.constants: Known = {}
        self.makers: dict[Value, Node] = {}
        self.inputs = list(map(self._value, traced.in_avals))
        self.outputs = self._read(traced, self.inputs)

    def _value(self, aval: Any, *constant: Any) -> Value:
        self.types.append(aval)
        self.constants.update(zip([len(self.types) - 1], constant, strict=False))
        return len(self.types) - 1

    def _add(self, name: str, compute: Any, operands: list[Value], types: list[Any]) -> Node:
        node = Node(name, len(self.nodes), compute, operands, list(map(self._value, types)))
        self.nodes.append(node)
        self.makers |= dict.fromkeys(node.results, node)
        return node

    def _read(self, traced: Any, inputs: list[Value]) -> list[Value]:
        jaxpr = getattr(traced, "jaxpr", traced)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, x in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            values[var] = self._value(var.aval, x)

        def value(var: Any) -> Value:
            return self._value(var.aval, var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            operands = list(map(value, eqn.invars))
            if _is_opened(eqn, self.opens_all):
                if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
                    operands = self._hidden(operands)
                (inner,) = (x for x in eqn.params.values() if hasattr(x, "eqns"))
                results = self._read(inner, operands)
            else:
                compute = functools.partial(_run_alone, jaxpr, eqn)
                node = self._add(
                    eqn.primitive.name, compute, operands, [x.aval for x in eqn.outvars]
                )
                node.eqn, results = eqn, node.results
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(value, jaxpr.outvars))

    def _hidden(self, operands: list[Value]) -> list[Value]:
        """Keeps XLA from reusing what ``jax.checkpoint`` is to compute again."""
        made = [x for x in operands if self.viewed(x)[0] in self.makers]
        types = [self.types[x] for x in made]
        node = self._add("barrier", lambda *x: barrier(x), made, types)
        hidden = dict(zip(made, node.results, strict=True))
        return [hidden.get(x, x) for x in operands]

    def is_view(self, node: Node) -> bool:
        if node.name not in VIEWS or len(node.operands) != 1:
            return False
        if any(isinstance(axis, int) for axis in node.eqn.params.get("axes", ())):
            return False  # a psum under vmap
        old, new = (self.types[x[0]].dtype for x in (node.operands, node.results))
        are_floats = all(jax.dtypes.issubdtype(x, jax.numpy.floating) for x in (old, new))
        return (old == new or are_floats) and node.eqn.params.get("dimensions") is None

    def viewed(self, value: Value) -> tuple[Value, tuple[Node, ...]]:
        """Returns what this is a view of, and the operations that lead from there."""
        way: tuple[Node, ...] = ()
        while (node := self.makers.get(value)) and self.is_view(node):
            value, way = node.operands[0], (node, *way)
        return value, way

    def place(self, value: Value) -> int:
        return self.makers[value].place if value in self.makers else -1

    def needed(self, wanted: Iterable[Value], known: Container[Value] = ()) -> list[Node]:
        """Returns the operations that lead from what is known to these values, in their order."""
        found, pending = set(), list(wanted)
        while pending:
            node = self.makers.get(value := pending.pop())
            if node and value not in known and node not in found:
                found.add(node)
                pending += node.operands
        return sorted(found, key=lambda node: node.place)

    def run(
        self, wanted: Sequence[Value], known: Mapping[Value, Any], effects: Sequence[Node] = ()
    ) -> Known:
        """Returns all that is known once these values are computed, and these effects have run."""
        values = self.constants | dict(known)
        nodes = self.needed([*wanted, *(x for node in effects for x in node.operands)], values)
        for node in sorted({*nodes, *effects}, key=lambda node: node.place):
            made = node.compute(*map(values.__getitem__, node.operands))
            values.update(zip(node.results, made, strict=True))
        return values
