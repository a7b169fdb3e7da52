"""How a weight takes a step that was computed in float32 or better."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._base.numbers import Value
from adam_jax._numerics.arrays import is_narrow
from adam_jax._numerics.elementwise import at_least, finite_part, to_bits
from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rounding import (
    exact_cast,
    inverse,
    round_stochastically,
    round_to_nearest,
    rounded,
    spacing,
)


class CompensationState(NamedTuple):
    """What each 16-bit weight lost to rounding, in 256ths of its spacing, as int8."""

    residual: Any


class Moved(NamedTuple):
    weight: Any
    update: Any  # what takes the old weight there
    residual: Array | None = None


class WeightFormat(Value):
    name: ClassVar[str]
    is_random: ClassVar[bool] = True
    residual_dtype: ClassVar[np.dtype | None] = None  # of an array that is kept for each weight

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: Any) -> Moved:
        """Moves ``weight`` by ``u``, and gives the update in ``dtype``. Infinity stays as it is.

        A format with a residual gets None for ``dtype`` if no update is wanted.
        """
        raise NotImplementedError

    def for_leaf(self, weight: Array | None, narrow_update: bool) -> "WeightFormat":
        """Returns the format that one leaf needs: only 16 bits have anything to round."""
        if weight is None or not self.is_random:
            return Nearest()
        return self if is_narrow(weight.dtype) else OnlyUpdate().for_leaf(weight, narrow_update)


class Nearest(WeightFormat):
    name, is_random = "nearest", False

    def move(self, weight: Any, u: Array, residual: Any, noise: Noise, dtype: Any) -> Moved:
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

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: Any) -> Moved:
        return Moved(weight, rounded(u, dtype, noise, "weight"))


class Stochastic(WeightFormat):
    name = "stochastic"

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: Any) -> Moved:
        start = weight.astype(jnp.float32)
        aim = start + u.astype(jnp.float32)
        target = round_stochastically(aim, weight.dtype, noise.mixed(start), "weight")
        update = jnp.where(jnp.abs(start) < jnp.inf, round_to_nearest(target - start, dtype), 0)
        return Moved(exact_cast(target, weight.dtype), exact_cast(update, dtype))


class Compensated(WeightFormat):
    name, residual_dtype = "compensated", np.dtype(np.int8)

    @staticmethod
    def remainder(exact: Array, weight: Array) -> Array:
        """Returns the residual with which a 16-bit weight stands for the one it was cast from."""
        start = weight.astype(jnp.float32)
        lost = (exact - start).astype(jnp.float32)
        return _byte(lost * inverse(spacing(start, weight.dtype, 256)) + 0.5)

    def move(self, weight: Array, u: Array, residual: Any, noise: Noise, dtype: Any) -> Moved:
        start, narrow = weight.astype(jnp.float32), weight.dtype
        finite = finite_part(start)
        # The residual counts 256ths of the weight's spacing.
        unit = spacing(finite, narrow, 256)
        u = u.astype(jnp.float32) + residual.astype(jnp.float32) * unit
        # Between 0 and 1, in few enough bits that its sum with a residual is exact.
        chance = (noise.mixed(start).bits("weight", 16).astype(jnp.float32) + 0.5) * 2.0**-16
        # With the chance that will round the residual, the weight moves exactly when that would
        # leave int8's range. Otherwise an update below one unit would stall at the range's end.
        aim = round_to_nearest(finite + jnp.where(u == 0, 0, u + chance * unit), narrow)
        if dtype is None:
            update, target = None, jnp.where(finite == start, aim, start)
        else:
            update = round_to_nearest(aim - finite, dtype)
            update, target = exact_cast(update, dtype), round_to_nearest(start + update, narrow)
        missed = (u - (target - finite)) * inverse(spacing(target, narrow, 256))
        return Moved(exact_cast(target, narrow), update, _byte(missed + chance))


def _byte(x: Array) -> Array:
    """Rounds down into int8's range. What is not finite gives 0."""
    inside = at_least(jnp.where(x > 127, 127, x), -128)
    # This sum has the integer in its lowest bits.
    whole = to_bits(jnp.floor(inside) + 1.5 * 2**23)
    return jnp.where(jnp.abs(x) < jnp.inf, whole, 0).astype(jnp.int8)
