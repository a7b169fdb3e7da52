"""Step counts that a leaf keeps for itself, as one number or for each of its rows or columns.

A clock is a dict. It has the ``count``, in a shape that broadcasts against the leaf, and for each
scheduled rate the logarithm of its product over those steps, with a last axis of 2.
"""

import math
from typing import Any

import jax.numpy as jnp

from adam_jax._base import fields, names
from adam_jax._engine.settings import Recipe

Clock = dict[str, Any]
_AXES = {"leaf": (), "row": (0,), "column": (-1,)}


def checked(option: object) -> Any:
    """Returns the option ``counts``."""
    if isinstance(option, tuple) and all(type(axis) is int for axis in option):
        return option
    if not isinstance(option, str) or option not in ("shared", *_AXES):
        raise ValueError(
            f"counts={option!r} is not known. Pass one of {('shared', *_AXES)}, or a tuple of axes."
        )
    return option


def shape_for(kind: Any, leaf: tuple[int, ...]) -> tuple[int, ...]:
    axes = () if kind == "shared" else _AXES.get(kind, kind)
    shape = tuple(n if i in axes or i - len(leaf) in axes else 1 for i, n in enumerate(leaf))
    return shape if math.prod(shape) > 1 else ()


def first(recipe: Recipe, shape: tuple[int, ...]) -> Clock:
    products = {rate: jnp.zeros((*shape, 2), float) for rate in recipe.scheduled}
    return {"count": jnp.zeros(shape, jnp.int32), **products}


def fits(shape: tuple[int, ...], leaf: tuple[int, ...]) -> bool:
    """Whether an array broadcasts against a leaf without making it larger."""
    pairs = zip(shape[::-1], leaf[::-1], strict=False)
    return len(shape) <= len(leaf) and all(a in (1, b) for a, b in pairs)


def check(name: str, clock: Clock | None, recipe: Recipe, leaf: tuple[int, ...]) -> None:
    if clock is None and recipe.counts == "shared":
        return
    field, wanted = f"counts[{names.key(name)!r}]", sorted(("count", *recipe.scheduled))
    if not isinstance(clock, dict) or sorted(clock) != wanted:
        fields.refuse(field, clock, f"a dict with the keys {wanted}", fields.CONVERT)
    shape = fields.check_numbers(f"{field}['count']", clock["count"], None)
    least = shape_for(recipe.counts, leaf)
    if not (fits(shape, leaf) and len(shape) in (0, len(leaf)) and fits(least, shape)):
        want = f"of shape {least}, for {names.shown(name)} of shape {leaf}"
        fields.refuse(f"{field}['count']", clock["count"], want, fields.CONVERT)
    for rate in recipe.scheduled:
        fields.check_numbers(f"{field}[{rate!r}]", clock[rate], (*shape, 2), whole=False)
