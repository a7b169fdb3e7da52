"""A step on single numbers, rearranged so that each element costs as little as it can.

What is the same for all of a leaf's elements is told apart, and factors of that kind are
multiplied together first.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from adam_jax._leaf.probe import Signature
from adam_jax._numerics.jaxprs import follow

Shape = tuple[int, ...]
CONSTANT, STEP, LEAF, ELEMENT = range(4)  # what a value changes with


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A value: ``compute(*operands)``, or an input."""

    dtype: np.dtype
    level: int
    name: str = ""
    compute: Any = None
    operands: tuple["Node", ...] = ()
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)


Known = dict[Node, Any]


def _needed(wanted: Sequence[Node], is_source: Callable[[Node], bool]) -> list[Node]:
    """Returns all that these values come from, in the order of the step's own code."""
    found, pending = set(), list(wanted)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if is_source(node) else node.operands
    return sorted(found, key=lambda node: node.serial)


def evaluate(wanted: Sequence[Node], known: Known, shape: Shape = ()) -> list[Any]:
    """Computes only what these values need. Those of an element are arrays of this shape."""
    values = dict(known)

    @functools.cache
    def spread(node: Node) -> Any:
        is_number = shape and node.level < ELEMENT
        return lax.broadcast(values[node], shape) if is_number else values[node]

    for node in _needed(wanted, known.__contains__):
        if node not in known:
            get = spread if node.level == ELEMENT else values.__getitem__
            values[node] = node.compute(*map(get, node.operands))
    return list(map(spread, wanted))


def sources(wanted: Sequence[Node]) -> list[Node]:
    """Returns the element's inputs, and the numbers of a step or a leaf, that these values read."""

    def is_source(node: Node) -> bool:
        return node.level in (STEP, LEAF) or node.compute is None

    return list(filter(is_source, _needed(wanted, is_source)))


def _over_positive(x: Any, y: Any) -> Any:
    root = lax.rsqrt(y)
    return x * root * root


class Formula:
    """The `results` of a step from its `inputs`: the scalars, own, the position and the leaf.

    It is for a program that `is_built_in`. Those have no branches, loops or constant arrays, and
    with coarse moments they divide only by positive numbers.
    """

    def __init__(self, signature: Signature, by_roots: bool = False) -> None:
        """``by_roots`` suits a GPU, which takes an inverse root faster than a quotient."""
        self._made: dict[Any, Node] = {}
        # Only where the moments are coarse may the last bits differ this much.
        self._regroups = not signature.program.storage.is_plain
        self._by_roots = by_roots and self._regroups
        jaxpr, own = signature.trace(), jax.tree.leaves(signature.own)
        levels = [STEP] * signature.program.scalars.num_leaves + [LEAF] * len(own)
        levels += [ELEMENT] * (len(jaxpr.invars) - len(levels))
        self.inputs = [Node(x.dtype, n) for x, n in zip(jaxpr.in_avals, levels, strict=True)]
        self.results = follow(jaxpr, self.inputs, self._constant, self._operation)
        structure = jax.tree.structure(signature.results(signature.leaf))
        self.written = jax.tree.unflatten(structure, self.results)

    def __call__(self, *inputs: Any) -> list[Any]:
        return evaluate(self.results, dict(zip(self.inputs, inputs, strict=True)))

    def _constant(self, var: Any) -> Node:
        value = np.asarray(var.val, var.aval.dtype)
        node = Node(value.dtype, CONSTANT, compute=lambda: value)
        return self._made.setdefault((value.dtype, value.tobytes()), node)

    def _operation(self, eqn: Any, operands: list[Node], _: bool) -> Node:
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        if name == "mul" and dtype.kind == "f" and self._regroups:
            factor, x = sorted(operands, key=lambda node: node.level)
            if factor.level < x.level == ELEMENT:
                return self._absorbed(x, factor) or self._lax(lax.mul, x, factor)
        if name == "div" and self._by_roots and operands[1].level == ELEMENT:
            return self._lax(_over_positive, *operands)
        if name in ("bitcast_convert_type", "convert_element_type"):
            old = operands[0].dtype
            same_bits = {old.kind, dtype.kind} == set("iu") and old.itemsize == dtype.itemsize
            if name[0] == "b" or old == dtype or same_bits:
                return self._as(operands[0], dtype)
        compute = functools.partial(eqn.primitive.bind, **eqn.params)
        return self._node(name, compute, dtype, operands, str(eqn.params))

    def _node(self, name: str, compute: Any, dtype: Any, operands: Any, params: str = "") -> Node:
        level = max(x.level for x in operands)
        node = Node(dtype, level, name, compute, tuple(operands))
        return self._made.setdefault((name, params, *operands), node)

    def _lax(self, function: Any, *operands: Node) -> Node:
        return self._node(function.__name__, function, operands[0].dtype, operands)

    def _as(self, x: Node, dtype: np.dtype) -> Node:
        x = x.operands[0] if x.name == "bitcast" else x
        compute = functools.partial(lax.bitcast_convert_type, new_dtype=dtype)
        return x if x.dtype == dtype else self._node("bitcast", compute, dtype, [x], dtype.name)

    def _absorbed(self, x: Node, factor: Node) -> Node | None:
        """Returns ``x * factor`` if that takes an element no more operations than ``x``."""
        if x.level < ELEMENT:
            return None
        if x.name == "mul" and x.operands[1].level < ELEMENT:
            return self._lax(lax.mul, x.operands[0], self._lax(lax.mul, x.operands[1], factor))
        if x.name == "add":
            a, b = (self._absorbed(term, factor) for term in x.operands)
            return a and b and self._lax(lax.add, a, b)
        top = self._absorbed(x.operands[0], factor) if x.name in ("div", "_over_positive") else None
        if top and top.name == "mul":
            # The quotient comes first: it is near 1, where the small factor cannot underflow.
            quotient = self._node(x.name, x.compute, x.dtype, [top.operands[0], x.operands[1]])
            return self._lax(lax.mul, quotient, top.operands[1])
        return None


formula_of = functools.cache(Formula)
