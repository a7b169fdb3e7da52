"""Decay rates and bias corrections that keep their digits as a rate nears 1."""

from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Rate(NamedTuple):
    """A decay rate b as ``whole + rest``, with ``gain = 1 - b``.

    ``whole`` is 0 or 1, so ``rest`` is small and float32 holds it well even where b itself
    would round to 1. ``correction`` is ``1 / (1 - b^t)``, or 1 where there is no bias correction.
    """

    whole: Array
    rest: Array
    gain: Array
    correction: Array

    @classmethod
    def of(cls, b: ArrayLike, gain: ArrayLike) -> "Rate":
        b, gain = jnp.asarray(b), jnp.asarray(gain)
        whole, rest = jnp.where(b > 0.5, 1.0, 0.0), jnp.where(b > 0.5, -gain, b)
        return cls(whole, rest, gain, jnp.ones_like(gain))

    @property
    def value(self) -> Array:
        return self.whole + self.rest

    @property
    def log(self) -> Array:
        # The offset keeps the value and the derivative of b^t finite at b = 0.
        small = jnp.log(jnp.abs(self.rest) + 1e-20)
        return jnp.where(self.whole > 0, jnp.log1p(self.whole * self.rest), small)

    def __mul__(self, other: object) -> NoReturn:
        raise TypeError(
            "A Rate b is no number. Use b.average(old, new), b.value, or b.gain for 1 - b."
        )

    __rmul__ = __rsub__ = __pow__ = __mul__  # type: ignore[misc]

    def decay(self, old: Array) -> Array:
        return self.whole * old + self.rest * old

    def average(self, old: Array, new: Array) -> Array:
        """Returns ``b old + (1 - b) new``, summing the small terms first."""
        return self.whole * old + (self.rest * old + self.gain * new)


class CoarseRate(Rate):
    """Saves a multiplication where the moments are too coarse to show b's last digits."""

    def average(self, old: Array, new: Array) -> Array:
        return self.value * old + self.gain * new


def inverse_correction(log_product: Array) -> Array:
    """Returns ``1 / (1 - b_1 b_2 ... b_t)`` from the product's logarithm."""
    # expm1 has the digits near 0. Far from it, its derivative rounds to zero and exp's does not.
    return 1 / jnp.where(log_product > -1, -jnp.expm1(log_product), 1 - jnp.exp(log_product))


def add_compensated(total: Array, term: Array) -> Array:
    """Adds to a sum held as ``[value, lost digits]``, which does not drift over many steps."""
    term = term.astype(total.dtype) + total[1]
    value = total[0] + term
    return jnp.stack([value, jax.lax.stop_gradient(term - (value - total[0]))])
