"""How a 16-bit weight takes a float32 step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from adam_jax._rounding import (
    Noise,
    exact_cast,
    finite_part,
    round_stochastically,
    round_to_integer,
    round_to_nearest,
    spacing,
)
from adam_jax._rules import clamp


class Moved(NamedTuple):
    weight: Array
    update: Array  # what takes the old weight there
    residual: Any


def move(
    rounding: str, weight: Array, u: Array, residual: Any, noise: Noise, update_dtype: Any
) -> Moved:
    """Rounds the target ``weight + u``. An infinite weight stays as it is."""
    dtype, start, u = weight.dtype, weight.astype(jnp.float32), u.astype(jnp.float32)
    noise, finite = noise.mixed(start), finite_part(start)
    if rounding == "nearest":
        target, update = round_to_nearest(start + u, dtype), round_to_nearest(u, update_dtype)
    elif rounding == "stochastic":
        target = round_stochastically(start + u, dtype, noise, "weight")
        update = jnp.where(start == finite, round_to_nearest(target - start, update_dtype), 0)
    else:
        # The residual counts 256ths of the weight's spacing.
        unit = spacing(finite, dtype) / 256
        u += residual.astype(jnp.float32) * unit
        # With the bits that will round the residual, the weight moves exactly when that would
        # leave int8's range. Otherwise an update below one unit would stall at the range's end.
        nudge = 1 - noise.bits("weight", 24).astype(jnp.float32) * 2.0**-24
        aim = round_to_nearest(finite + (u + jnp.where(u == 0, 0, nudge * unit)), dtype)
        update = round_to_nearest(aim - finite, update_dtype)
        target = round_to_nearest(start + update, dtype)
        missed = (u - (target - finite)) / (spacing(target, dtype) / 256)
        missed = clamp(round_to_integer(missed, noise, "weight") + 0.5, 127.5) - 0.5
        residual = jnp.where(missed == missed, missed, 0).astype(jnp.int8)
    return Moved(exact_cast(target, dtype), exact_cast(update, update_dtype), residual)
