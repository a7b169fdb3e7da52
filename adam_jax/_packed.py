"""Format version 1: both moments of a weight in one uint16. See docs/format.md.

Bit 15 is mu's sign, bits 14 to 5 are nu, and bits 4 to 0 are mu's size. Both codes are slices of
a float32's bits, so adding random bits below the slice rounds them without bias.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from adam_jax._rounding import Noise, from_bits, to_bits
from adam_jax._rules import positive

# Nearer to 1, a step's share of nu is lost in the float32 arithmetic before it is rounded.
LARGEST_B2 = 0.99999
# Nearer to 1, mu's rounding noise outlives its signal, and the steps grow.
LARGEST_B1 = 0.98
LARGEST_BOUND = 400.0

_ONE, _TWO, _NAN = 0x3F800000, 0x40000000, 0x7FC00000
_SIGN, _NU, _MU = -(2**31), 1023 << 21, 31 << 21
_LARGEST_MU = 446.0
_MARGIN = 3.0  # room above the bound for both moments' rounding noise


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


STATES: dict[str, Any] = {
    "adam": PackedState,
    "adamax": PackedAdamaxState,
    "adopt": PackedAdoptState,
}
LAYOUTS = {state: layout for layout, state in STATES.items()}


def nu_decay(layout: str, decay: Any) -> Any:
    """Returns the factor by which the stored nu shrinks when the rule's shrinks by ``decay``."""
    return decay**2 if layout == "adamax" else decay


def next_nu_scale(nu_scale: Array, decay: Any) -> Array:
    """Returns nu's scale after one step: it takes the decay, and a power of two into [1, 2).

    A decayed nu thus stays on the grid, and only what the gradient adds is rounded.
    """
    return from_bits(to_bits((nu_scale * decay).astype(jnp.float32)) & 0x7FFFFF | _ONE)


def mu_scale_for(layout: str, bound: Any, nu_scale: Array) -> Array:
    """Returns the scale at which mu's codes reach ``bound``, the largest ``|mu| / sqrt(nu)``."""
    scale = ((bound + _MARGIN) / _LARGEST_MU).astype(jnp.float32)
    return scale * (jnp.ones_like(nu_scale) if layout == "adopt" else nu_scale**0.5)


def next_bound(layout: str, k: Any, lasting: Any, mu_scale: Array, nu_scale: Array) -> Array:
    """Returns the bound after one step, given the one that this step's rates keep for ever.

    Where they keep none, as early in a schedule of b2, the last bound grows as fast as it can. Once
    the codes would be too coarse, it is NaN.
    """
    last = mu_scale / mu_scale_for(layout, jnp.float32(1 - _MARGIN), nu_scale) - _MARGIN
    growth = k.b1.value / jnp.sqrt(jnp.maximum(nu_decay(layout, k.b2.value), 1e-12))
    grown = growth * jnp.where(last > 0.01, last, 0) + 1
    grown = jnp.where((grown < 64) & (layout != "adopt"), grown, jnp.nan)
    return jax.lax.stop_gradient(jnp.where(lasting <= LARGEST_BOUND, lasting, grown))


def nu_correction(gain: Any, t: Any) -> Any:
    """Returns the factor on nu that cancels the effect of its rounding noise on the mean step.

    A long average of small terms has a relative variance of 0.09, which makes ``1 / sqrt(nu)`` 3.5%
    too large. One of a few large terms has next to none, and this is half way between the two.
    """
    return 1 + 0.038 / (1 + 30 * jnp.maximum(gain, 1 / t))


def rewrite(
    layout: str, codes: Array, old: tuple[Any, Any], new: tuple[Any, Any], noise: Noise
) -> Array:
    """Returns the codes for the ``new`` scales that hold what these do under the ``old`` ones."""
    return encode(layout, *load(layout, codes, *old), *new, noise)


def _mu_unit(layout: str, nu_bits: Array, mu_scale: Array) -> Array:
    """About ``mu_scale sqrt(nu)``, as bits: halving them takes a root, and adding multiplies."""
    scale = to_bits(mu_scale)
    return scale if layout == "adopt" else (nu_bits >> 1) + (scale - (_ONE >> 1))


def load(layout: str, codes: Array, mu_scale: Array, nu_scale: Array) -> tuple[Array, Array]:
    """Returns ``(mu, nu)`` as a rule needs them: it will lift a zero nu, and divide by a NaN."""
    word = codes.astype(jnp.int32) << 16
    nu = from_bits(word & _NU) * nu_scale
    unit = from_bits(_mu_unit(layout, word & _NU, mu_scale) | word & _SIGN)
    mu = (from_bits((word << 5) & _MU | _TWO) - 2) * unit
    return mu + 0 * nu if layout == "adopt" else mu, jnp.sqrt(nu) if layout == "adamax" else nu


def decode(layout: str, codes: Array, mu_scale: Array, nu_scale: Array) -> tuple[Array, Array]:
    """Returns ``(mu, nu)`` for any reader: NaN is in both, and a nonzero mu has a nonzero nu."""
    mu, nu = load(layout, codes, mu_scale, nu_scale)
    return mu + 0 * nu, jnp.where(mu == 0, nu, positive(nu))


@jax.custom_jvp
def _not_differentiable(mu: Array, nu: Array) -> tuple[Array, Array]:
    return mu, nu


@_not_differentiable.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        'Cannot differentiate through storage="packed": its moments are integers, so their '
        'part of the derivative would be lost. Use storage="float", or stop_gradient.'
    )


def _at_most(bits: Array, limit: int) -> Array:
    # Unsigned, so that a NaN of either sign ends at the limit.
    return jnp.minimum(bits.astype(jnp.uint32), limit).astype(jnp.int32)


def encode(
    layout: str, mu: Array, nu: Array, mu_scale: Array, nu_scale: Array, noise: Noise
) -> Array:
    mu, nu = _not_differentiable(mu.astype(jnp.float32), nu.astype(jnp.float32))
    nu_bits = _at_most(to_bits((nu * nu if layout == "adamax" else nu) * (1 / nu_scale)), _NAN)
    # A running maximum would keep the upward roundings and creep, so it rounds to nearest.
    nu_bits = (nu_bits + (1 << 20 if layout == "adamax" else noise.bits("nu", 21))) & _NU
    size = to_bits(jnp.abs(mu) / from_bits(_mu_unit(layout, nu_bits, mu_scale)) + 2)
    mu_bits = _at_most(size + noise.bits("mu", 21), _TWO | _MU) & _MU
    word = to_bits(mu) & _SIGN | nu_bits | mu_bits >> 5
    return (word.astype(jnp.uint32) >> 16).astype(jnp.uint16)


def smallest_mu_scale(layout: str, mu: Array, nu: Array) -> Array:
    """Returns the ``mu_scale`` that just holds these moments, for a ``nu_scale`` of 1."""
    unit = 1 if layout == "adopt" else nu if layout == "adamax" else jnp.sqrt(nu)
    ratio = jnp.abs(mu) / unit
    return jnp.max(jnp.where(ratio < LARGEST_BOUND, ratio, 0), initial=0) * (1.25 / _LARGEST_MU)
