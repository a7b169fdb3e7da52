"""Small functions of one array, in the forms that are right for complex numbers and fast."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def square(x: Array) -> Array:
    """Returns ``|x|^2``, which is real."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def by_parts(fn: Callable[[Array], Array], x: Array) -> Array:
    return lax.complex(fn(x.real), fn(x.imag)) if jnp.iscomplexobj(x) else fn(x)


def at_least(x: Array, low: ArrayLike) -> Array:
    """A maximum that passes NaN on and is one instruction on a CPU."""
    return jnp.where(x < low, low, x)


def clamp(x: Array, limit: float | Array) -> Array:
    return by_parts(lambda x: at_least(jnp.where(x > limit, limit, x), -limit), x)


def squarable(x: Array) -> Array:
    """Cuts ``x`` down to where its square is finite."""
    return clamp(x, 2.0 ** (jnp.finfo(x.dtype).maxexp // 2 - 1))


def positive(v: Array) -> Array:
    """Lifts a square that is zero or has underflowed, so that roots and quotients stay finite."""
    return at_least(v, float(jnp.finfo(v.dtype).tiny))


def root(v: Array, correction: Array, eps: ArrayLike, eps_root: ArrayLike = 0.0) -> Array:
    """Returns ``sqrt(correction v + eps_root) + eps``, which is never zero."""
    # The smallest normal number does `positive`'s work here, at no cost for each element.
    return jnp.sqrt(v * correction + (eps_root + float(jnp.finfo(v.dtype).tiny) * correction)) + eps


def finite_part(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < jnp.inf, x, 0)


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.float32)
