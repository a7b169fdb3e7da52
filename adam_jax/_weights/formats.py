"""How a weight takes a step that was computed in float32 or better."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.numbers import Value
from adam_jax._numerics.arrays import is_narrow
from adam_jax._numerics.elementwise import clamp, finite_part
from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rounding import (
    exact_cast,
    round_stochastically,
    round_to_integer,
    round_to_nearest,
    rounded,
    spacing,
)


class CompensationState(NamedTuple):
    """What each 16-bit weight lost to rounding, in 256ths of its spacing, as int8."""

    residual: Any


class Moved(NamedTuple):
    weight: Any
    update: Array  # what takes the old weight there
    residual: Array | None = None


class WeightFormat(Value):
    name: ClassVar[str]
    is_random: ClassVar[bool] = True
    residual_dtype: ClassVar[np.dtype | None] = None  # of an array that is kept for each weight

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: DTypeLike) -> Moved:
        """Moves ``weight`` by ``u``, and gives the update in ``dtype``. Infinity stays as it is."""
        raise NotImplementedError

    def for_leaf(self, weight: Array | None, narrow_update: bool) -> "WeightFormat":
        """Returns the format that one leaf needs: only 16 bits have anything to round."""
        if weight is None or not self.is_random:
            return Nearest()
        return self if is_narrow(weight.dtype) else OnlyUpdate().for_leaf(weight, narrow_update)


class Nearest(WeightFormat):
    name, is_random = "nearest", False

    def move(self, weight: Any, u: Array, residual: Any, noise: Noise, dtype: DTypeLike) -> Moved:
        update = u.astype(dtype)
        if weight is None:
            return Moved(weight, update)
        # A 16-bit weight gets the step as `update` would return it.
        step = update.astype(u.dtype) if is_narrow(weight.dtype) else u
        return Moved((weight.astype(u.dtype) + step).astype(weight.dtype), update)


class OnlyUpdate(WeightFormat):
    """Rounds a 16-bit update, in which the decay would be lost, and leaves the weight to others."""

    def for_leaf(self, weight: Array | None, narrow_update: bool) -> WeightFormat:
        return self if narrow_update and weight is not None else Nearest()

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: DTypeLike) -> Moved:
        return Moved(weight, rounded(u, dtype, noise, "weight"))


class Stochastic(WeightFormat):
    name = "stochastic"

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: DTypeLike) -> Moved:
        start = weight.astype(jnp.float32)
        aim = start + u.astype(jnp.float32)
        target = round_stochastically(aim, weight.dtype, noise.mixed(start), "weight")
        update = jnp.where(jnp.abs(start) < jnp.inf, round_to_nearest(target - start, dtype), 0)
        return Moved(exact_cast(target, weight.dtype), exact_cast(update, dtype))


class Compensated(WeightFormat):
    name, residual_dtype = "compensated", np.dtype(np.int8)

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: DTypeLike) -> Moved:
        start, narrow = weight.astype(jnp.float32), weight.dtype
        noise, finite = noise.mixed(start), finite_part(start)
        # The residual counts 256ths of the weight's spacing.
        unit = spacing(finite, narrow) / 256
        u = u.astype(jnp.float32) + residual.astype(jnp.float32) * unit
        # With the bits that will round the residual, the weight moves exactly when that would
        # leave int8's range. Otherwise an update below one unit would stall at the range's end.
        nudge = 1 - noise.bits("weight", 24).astype(jnp.float32) * 2.0**-24
        aim = round_to_nearest(finite + (u + jnp.where(u == 0, 0, nudge * unit)), narrow)
        update = round_to_nearest(aim - finite, dtype)
        target = round_to_nearest(start + update, narrow)
        missed = (u - (target - finite)) / (spacing(target, narrow) / 256)
        missed = clamp(round_to_integer(missed, noise, "weight") + 0.5, 127.5) - 0.5
        residual = jnp.where(missed == missed, missed, 0).astype(jnp.int8)
        return Moved(exact_cast(target, narrow), exact_cast(update, dtype), residual)
