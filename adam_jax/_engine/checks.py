"""Checks of one trained leaf: its gradient, its weight and its part of the state."""

from typing import Any

import jax
import numpy as np
from jax import Array

from adam_jax._base import fields
from adam_jax._base.rows import Rows
from adam_jax._engine import clocks
from adam_jax._engine.walk import field_names, leaf_name
from adam_jax._leaf.records import Leaf, Program
from adam_jax._numerics.arrays import is_narrow
from adam_jax._storage import checks
from adam_jax._storage.floats import check_float
from adam_jax._weights.formats import WeightFormat


def _check_shape(path: str, field: str, x: Array, gradient: tuple, wanted: tuple) -> None:
    if not hasattr(x, "dtype"):
        fields.refuse(field + path, x, "an array")
    if x.shape != wanted:
        what = field if field == "weight" else f"state's {field}"
        raise ValueError(
            f"The gradient of {leaf_name(path)} has shape {gradient}, but its {what} has shape "
            f"{x.shape}. Pass gradients and state that are shaped like the weights."
        )


def residual(path: str, weights: WeightFormat, x: Array, shape: tuple[int, ...]) -> None:
    if not hasattr(x, "dtype"):
        raise ValueError(
            f"The state has no residual for {leaf_name(path)}, which was wider when the state was "
            f"made. {fields.CONVERT}"
        )
    _check_shape(path, "residual", x, shape, shape)
    if x.dtype != weights.residual_dtype:
        fields.refuse("residual" + path, x, str(weights.residual_dtype))


def scale(path: str, given: Any, shape: tuple[int, ...]) -> None:
    if not clocks.fits(np.shape(given), shape):
        raise ValueError(
            f"lr_scale has shape {np.shape(given)}, which does not broadcast against "
            f"{leaf_name(path)} of shape {shape}. For stacked layers, give it a 1 for each axis "
            "after the first, and leaves of another rank a group of their own."
        )


def leaf(path: str, program: Program, given: Leaf, has_trace: bool) -> None:
    storage, grad, weight = program.storage, given.grad, given.weight
    if isinstance(grad, Rows):
        if program.reduces:
            what = "lamb" if program.trust else "cautious=True"
            raise TypeError(f"{what} needs the whole gradient of {leaf_name(path)}, not Rows.")
        grad = jax.ShapeDtypeStruct(weight.shape, grad.values.dtype)
    shape, is_complex = grad.shape, (grad if weight is None else weight).dtype.kind == "c"
    if weight is not None:
        _check_shape(path, "weight", weight, shape, shape)
    stored = zip(
        field_names(storage).stored, given.stored, checks.shapes(storage, shape), strict=True
    )
    for name, x, wanted in stored:
        _check_shape(path, name, x, shape, wanted)
        if not storage.accepts(name, x.dtype):
            fields.refuse(name + path, x, storage.describe(name))
        storage.check(name, path, x, is_complex)
    if has_trace:
        _check_shape(path, "trace", given.trace, shape, shape)
        check_float("trace" + path, given.trace, True, is_complex)
    if (
        program.weights.residual_dtype is not None
        and weight is not None
        and is_narrow(weight.dtype)
    ):
        residual(path, program.weights, given.residual, shape)
    if grad.dtype.kind == "c":
        signed = [x for x, slot in zip(given.stored, storage.slots, strict=False) if slot.signed]
        for what, x in ("weight", weight), ("state", given.trace), *(("state", x) for x in signed):
            if x is not None and x.dtype.kind != "c":
                raise TypeError(
                    f"The gradient of {leaf_name(path)} is {grad.dtype}, but its {what} is "
                    f"{x.dtype}. Make the weight complex, or pass the gradient's real part."
                )
