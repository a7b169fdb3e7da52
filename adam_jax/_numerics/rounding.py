"""Rounding float32 to narrower types."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from adam_jax._numerics.arrays import is_narrow
from adam_jax._numerics.elementwise import at_least, clamp, from_bits, to_bits
from adam_jax._numerics.noise import Noise


def spacing(x: Array, dtype: DTypeLike, parts: int = 1) -> Array:
    """Returns the gap between neighbouring values of ``dtype`` at the float32 ``x``.

    It is divided by ``parts``, a power of two up to 256.
    """
    info = jnp.finfo(dtype)
    power = from_bits(jnp.maximum(to_bits(x) & 0x7F800000, max(info.minexp + 127, 20) << 23))
    return power * (2.0**-info.nmant / parts)


def inverse(power: Array) -> Array:
    """Returns one over a power of two. XLA:CPU may keep a quotient in memory."""
    return from_bits(0x7F000000 - to_bits(power))


def round_to_integer(x: Array, noise: Noise, stream: str) -> Array:
    low = jnp.floor(x)
    return jnp.where(noise.bits(stream, 24).astype(jnp.float32) < (x - low) * 2.0**24, low + 1, low)


@jax.custom_jvp
def _with_derivative_of(x: Array, value: Array) -> Array:
    return value


@_with_derivative_of.defjvp
def _straight_through(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _with_derivative_of(*primals), tangents[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def exact_cast(x: Array, dtype: DTypeLike) -> Array:
    """Casts a float32 that ``dtype`` holds exactly. XLA:CPU's own cast to bfloat16 is slow."""
    if dtype != jnp.bfloat16:
        return x.astype(dtype)
    high = lax.bitcast_convert_type(x, jnp.uint32) >> 16
    return lax.bitcast_convert_type(high.astype(jnp.uint16), dtype)


@exact_cast.defjvp
def _cast_tangent(
    dtype: DTypeLike, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return exact_cast(primals[0], dtype), tangents[0].astype(dtype)


def _to_float16(x: Array, dtype: DTypeLike, to_integer: Callable[[Array], Array]) -> Array:
    """Rounds without overflow."""
    inside = clamp(x, float(jnp.finfo(dtype).max))
    gap = spacing(inside, dtype)
    return jnp.where(jnp.abs(x) < jnp.inf, to_integer(inside * inverse(gap)) * gap, x)


def round_stochastically(x: Array, dtype: DTypeLike, noise: Noise, stream: str) -> Array:
    """Rounds a float32 to one of its two neighbours in ``dtype``, and is right on average.

    The result is still a float32. It does not overflow, and its derivative is 1.
    """
    if dtype != jnp.bfloat16:
        value = _to_float16(x, dtype, lambda y: round_to_integer(y, noise, stream))
        return _with_derivative_of(x, value)
    # bfloat16 is a float32's top half, once a carry is added to the bottom one.
    carry = jnp.where(jnp.abs(x) < float(jnp.finfo(dtype).max), noise.bits(stream, 16), 0)
    return _with_derivative_of(x, from_bits(to_bits(x) + carry & -0x10000))


def round_to_nearest(x: Array, dtype: DTypeLike) -> Array:
    """Returns the nearest value of ``dtype``, as a float32.

    XLA may drop a pair of casts, but not this.
    """
    if dtype != jnp.bfloat16:
        return _with_derivative_of(x, _to_float16(x, dtype, jnp.round)) if is_narrow(dtype) else x
    high = lax.bitcast_convert_type(x.astype(dtype), jnp.uint16)
    return _with_derivative_of(x, from_bits(high.astype(jnp.uint32) << 16))


def rounded(x: Array, dtype: DTypeLike, noise: Noise, stream: str) -> Array:
    """Returns ``x`` in ``dtype``, rounded at random so that it is right on average.

    ``dtype`` is a float, or an integer of up to 16 bits, in which NaN becomes 0. Values beyond its
    range end at the limit. Give each array that a step rounds a ``stream`` name of its own.
    """
    if jnp.shape(x) != noise.hashed.shape:
        raise ValueError(
            f"x has the shape {jnp.shape(x)}, but the weight's noise {noise.hashed.shape}. "
            "Round before you reshape, and keep a scale in float32."
        )
    if jnp.issubdtype(dtype, jnp.integer):
        whole, info = round_to_integer(x.astype(jnp.float32), noise, stream), jnp.iinfo(dtype)
        inside = at_least(-at_least(-whole, -float(info.max)), float(info.min))
        return jnp.where(inside == inside, inside, 0).astype(dtype)
    if not is_narrow(dtype):
        return x.astype(dtype)
    return exact_cast(round_stochastically(x.astype(jnp.float32), dtype, noise, stream), dtype)
