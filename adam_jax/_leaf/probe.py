"""Finding out whether a rule and a storage treat each element by itself."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from adam_jax._leaf.records import Group, Leaf, Own, Program
from adam_jax._leaf.step import Step

Type = jax.ShapeDtypeStruct


def trace(program: Program, whole: bool, dtype: np.dtype, own: Own | None, leaf: Leaf) -> Any:
    """Returns the jaxpr of a step, or of its `advance`. ``own`` has dtypes, and ``leaf`` types."""

    def step(*args: Any) -> Any:
        return Step(program, *args).run() if whole else Step(program, *args).advance()

    scalars = [Type((), dtype)] * program.scalars.num_leaves
    own = jax.tree.map(lambda dtype: Type((), dtype), own)
    return jax.make_jaxpr(step)(scalars, own, Type(leaf.grad.shape, np.uint32), leaf)


def _mixes(eqn: Any, shape: tuple[int, ...]) -> bool:
    """Whether an operation takes arrays, and changes their shape or works along their axes."""
    shapes = {x.aval.shape for x in eqn.invars} - {()}
    along = any(
        word in key for key in eqn.params for word in ("axes", "axis", "dimension", "permut")
    )
    return bool(shapes) and (along or shapes | {x.aval.shape for x in eqn.outvars} != {shape})


def _contents(jaxpr: Any, shape: tuple[int, ...], found: Counter) -> Counter:
    """Counts the operations, and notes the constants."""
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        found |= {repr(float(np.real(x.val))): 1 for x in eqn.invars if isinstance(x, Literal)}
        if inner := eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")):
            _contents(inner, shape, found)
        elif _mixes(eqn, shape):
            found["mixes elements"] += 1
        elif name not in ("broadcast_in_dim", "convert_element_type"):
            found[name] += 1
    return found


@functools.cache
def _matches(program: Program, dtype: np.dtype, own: Own | None, leaf: Leaf) -> bool:
    on_arrays = _contents(trace(program, True, dtype, own, leaf), leaf.grad.shape, Counter())
    try:
        one = trace(program, True, dtype, own, leaf.each(lambda x: Type((), x.dtype)))
    except (TypeError, ValueError, IndexError):
        return False  # It needs axes.
    return on_arrays == _contents(one, (), Counter())


def is_elementwise(group: Group) -> bool:
    """Whether a step on these leaves does the same as one on each single number.

    The kernel and `Rows` need that. The sums that a program `reduces` by are left aside.
    """
    program = dataclasses.replace(group.program, trust=False, cautious=False)
    if program.rule.elementwise and program.storage.elementwise:
        return True
    own = jax.tree.map(lambda x: x.dtype, group.own)
    types = {leaf.each(lambda x: Type(x.shape, x.dtype)) for leaf in group.leaves}
    return all(_matches(program, group.scalars.dtype, own, leaf) for leaf in types)
