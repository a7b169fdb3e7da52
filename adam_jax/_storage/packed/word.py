"""Format version 1: both moments of a weight in one uint16. See docs/format.md.

Bit 15 is mu's sign, bits 14 to 5 are nu, and bits 4 to 0 are mu's size. Both codes are slices of
a float32's bits, so adding random bits below the slice rounds them without bias.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._numerics.elementwise import from_bits, to_bits
from adam_jax._numerics.noise import Noise
from adam_jax._storage.interface import not_differentiable

ONE, _TWO, _NAN = 0x3F800000, 0x40000000, 0x7FC00000
_SIGN, _NU, _MU = np.uint32(1 << 31), 1023 << 21, 31 << 21
LARGEST_MU, NU_EXPONENT = 446.0, 255 << 7


class PackedState(NamedTuple):
    """Adam's moments in 2 bytes a weight. `adam_jax.moments` decodes them."""

    count: Any  # type: ignore[assignment]
    codes_v1: Any
    mu_scale: Any
    nu_scale: Any


# The layouts differ in their field's name, so that a checkpoint of one cannot load as another.
class PackedAdamaxState(NamedTuple):
    """As `PackedState`, with the square of AdaMax's nu."""

    count: Any  # type: ignore[assignment]
    adamax_codes_v1: Any
    mu_scale: Any
    nu_scale: Any


class PackedAdoptState(NamedTuple):
    """As `PackedState`, with a mu that does not depend on nu."""

    count: Any  # type: ignore[assignment]
    adopt_codes_v1: Any
    mu_scale: Any
    nu_scale: Any


def _bits(x: Array) -> Array:
    # Unsigned, so that a minimum also cuts a NaN of either sign down to its limit.
    return to_bits(x).astype(jnp.uint32)


class Layout(NamedTuple):
    state: Any
    normalized: bool = False  # mu does not grow with the gradient, so its unit is not sqrt(nu)
    maximum: bool = False  # nu is a maximum of sizes, and the word has its square

    def squared(self, nu: Array) -> Array:
        return nu * nu if self.maximum else nu

    def _mu_unit(self, nu_bits: Array, mu_scale: Array) -> Array:
        """About ``mu_scale sqrt(nu)``, as bits: halving takes a root, and adding multiplies."""
        scale = _bits(mu_scale)
        return scale if self.normalized else (nu_bits >> 1) + (scale - (ONE >> 1))

    def load(self, codes: Array, mu_scale: Array, nu_scale: Array) -> tuple[Array, Array]:
        """Returns ``(mu, nu)`` for a rule, which will lift a zero nu, and divide by a NaN."""
        word = codes.astype(jnp.uint32) << 16
        nu = from_bits(word & _NU) * nu_scale
        unit = from_bits(self._mu_unit(word & _NU, mu_scale) | word & _SIGN)
        mu = (from_bits((word << 5) & _MU | _TWO) - 2) * unit
        return mu + 0 * nu if self.normalized else mu, jnp.sqrt(nu) if self.maximum else nu

    def store(self, mu: Array, nu: Array, mu_scale: Array, nu_scale: Array, noise: Noise) -> Array:
        mu, nu = not_differentiable("packed", mu.astype(jnp.float32), nu.astype(jnp.float32))
        nu_bits = jnp.minimum(_bits(self.squared(nu) * (1 / nu_scale)), _NAN)
        # A running maximum would keep the upward roundings and creep, so it rounds to nearest.
        carry = 1 << 20 if self.maximum else noise.bits("nu", 21).astype(jnp.uint32)
        nu_bits = (nu_bits + carry) & _NU
        size = _bits(jnp.abs(mu) / from_bits(self._mu_unit(nu_bits, mu_scale)) + 2)
        mu_bits = jnp.minimum(size + noise.bits("mu", 21).astype(jnp.uint32), _TWO | _MU) & _MU
        return ((_bits(mu) & _SIGN | nu_bits | mu_bits >> 5) >> 16).astype(jnp.uint16)


# By the powers of the gradient that mu and nu grow with.
LAYOUTS = {
    (1, 2): Layout(PackedState),
    (1, 1): Layout(PackedAdamaxState, maximum=True),
    (0, 2): Layout(PackedAdoptState, normalized=True),
}
