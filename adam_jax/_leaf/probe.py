"""Finding out whether a rule and a storage treat each element by itself."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from adam_jax._leaf.records import Group, Leaf, Own, Program
from adam_jax._leaf.step import Step
from adam_jax._numerics.jaxprs import follow

Type = jax.ShapeDtypeStruct


def trace(program: Program, whole: bool, dtype: np.dtype, own: Own | None, leaf: Leaf) -> Any:
    """Returns the jaxpr of a step, or of its `advance`. ``own`` has dtypes, and ``leaf`` types."""

    def step(*args: Any) -> Any:
        return Step(program, *args).run() if whole else Step(program, *args).advance()

    scalars = [Type((), dtype)] * program.scalars.num_leaves
    own = jax.tree.map(lambda dtype: Type((), dtype), own)
    return jax.make_jaxpr(step)(scalars, own, Type(leaf.grad.shape, np.uint32), leaf)


def dtypes(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.dtype, tree)


class Signature(NamedTuple):
    """What decides the code of a step on single numbers: a program and dtypes, but no shapes."""

    program: Program
    whole: bool  # False stops once the moments are stored
    scalars: np.dtype
    own: Own | None
    leaf: Leaf

    @classmethod
    def of(cls, group: Group, whole: bool = True) -> "Signature":
        return cls(group.program, whole, *dtypes((group.scalars, group.own, group.leaves[0])))

    def results(self, leaf: Leaf) -> Any:
        return self.program.written(leaf) if self.whole else leaf.stored

    def trace(self) -> Any:
        return trace(*self[:-1], self.leaf.each(lambda dtype: Type((), dtype)))


def _mixes(eqn: Any, shape: tuple[int, ...]) -> bool:
    """Whether an operation takes arrays, and changes their shape or works along their axes."""
    shapes = {x.aval.shape for x in eqn.invars} - {()}
    along = any(
        word in key for key in eqn.params for word in ("axes", "axis", "dimension", "permut")
    )
    return bool(shapes) and (along or shapes | {x.aval.shape for x in eqn.outvars} != {shape})


def _formulas(jaxpr: Any, shape: tuple[int, ...]) -> list[int]:
    """Returns a hash of how each result is computed, in which the arrays' shape has no part."""

    def constant(var: Any) -> int:
        is_number = isinstance(var, Literal) and not np.ndim(var.val)
        return hash(repr(complex(var.val)) if is_number else var.aval.shape)

    def result(eqn: Any, operands: list[int], from_inside: bool) -> int:
        name = eqn.primitive.name
        if name == "broadcast_in_dim" and not eqn.invars[0].aval.shape:
            return operands[0]
        settings = [str(x) for x in eqn.params.values() if isinstance(x, int | np.dtype)]
        return hash((name, not from_inside and _mixes(eqn, shape), *settings, *operands))

    return follow(jaxpr, range(len(jaxpr.invars)), constant, result)


@functools.cache
def _matches(program: Program, dtype: np.dtype, own: Own | None, leaf: Leaf) -> bool:
    on_arrays = _formulas(trace(program, True, dtype, own, leaf), leaf.grad.shape)
    try:
        one = trace(program, True, dtype, own, leaf.each(lambda x: Type((), x.dtype)))
    except (TypeError, ValueError, IndexError):
        return False  # It needs axes.
    return on_arrays == _formulas(one, ())


def is_elementwise(group: Group) -> bool:
    """Whether a step on these leaves does the same as one on each single number.

    The kernel and `Rows` need that. The sums that a program `reduces` by are left aside.
    """
    program = dataclasses.replace(group.program, trust=False, cautious=False)
    if program.is_trusted:
        return True
    own = dtypes(group.own)
    types = {leaf.each(lambda x: Type(x.shape, x.dtype)) for leaf in group.leaves}
    return all(_matches(program, group.scalars.dtype, own, leaf) for leaf in types)
