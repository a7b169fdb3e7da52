"""What a transformation does with our optimizers' updates, read from a trace of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from adam_jax._base.types import Tree
from adam_jax._engine import watch
from adam_jax._numerics.arrays import is_narrow
from adam_jax._numerics.jaxprs import follow


class Origin(NamedTuple):
    """What is known of a value."""

    roundings: frozenset[str] = frozenset()  # of the last optimizers of ours that it comes from
    is_applied: bool = False  # On the way, such an update was added to a 16-bit weight.
    is_given: bool = False  # It is an input, such as a weight, and nothing was done to it.


class Route(NamedTuple):
    origins: dict[tuple, Origin]  # by the path of each update
    is_local: bool  # False if replicas with equal weights may have unequal gradients


def _constant(var: Any) -> Origin:
    return Origin(is_given=bool(var.aval.shape))


def _result(eqn: Any, operands: list[Origin], from_inside: bool) -> Origin:
    name, out = eqn.primitive.name, eqn.outvars[0].aval if eqn.outvars else None
    if not from_inside:
        if getattr(out, "dtype", None) in (None, np.dtype(bool)):
            return Origin()
        # A norm or a count says nothing about this leaf.
        shapes = (getattr(x.aval, "shape", ()) for x in eqn.invars)
        whole = not getattr(out, "shape", ())
        operands = [x for x, shape in zip(operands, shapes, strict=True) if shape or whole]
    roundings = frozenset().union(*(x.roundings for x in operands))
    is_applied = any(x.is_applied for x in operands)
    if name == "name" and eqn.params["name"].startswith(watch.TAG):
        return Origin(frozenset([eqn.params["name"].removeprefix(watch.TAG)]), is_applied)
    if name == "add" and roundings and is_narrow(eqn.outvars[0].aval.dtype):
        is_applied |= any(x.is_given for x in operands)
    return Origin(roundings, is_applied)


def route(update: Callable[[], tuple[Tree, Tree]]) -> Route:
    """``update`` returns the updates and a state."""
    try:
        with watch.deferred(True):
            jaxpr, updates = jax.make_jaxpr(lambda: update()[0], return_shape=True)()
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return Route({}, True)  # It reads values, so it runs outside jit, and on no replicas.
    paths = [path for path, _ in jax.tree.leaves_with_path(updates)]
    origins = dict(zip(paths, follow(jaxpr, [], _constant, _result), strict=True))
    # A collective, such as `pmean`, shows as an effect.
    return Route(origins, not jaxpr.effects)
