"""Random bits without a key, and rounding to narrow floats with them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adam_jax._rules import clamp

_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 frac(phi)
# Odd multipliers that spread one hash into the bits for each thing that is rounded.
_STREAMS = {"mu": np.uint32(1), "nu": np.uint32(0x6A09E667), "weight": _GOLDEN}


def is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize <= 2


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.float32)


def scramble(x: Array) -> Array:
    for multiplier in (0x7FEB352D, 0x846CA68B):
        x = (x ^ (x >> 16)) * np.uint32(multiplier)
    return x ^ (x >> 16)


def leaf_seeds(count: Array, leaves: int, extra: Any = 0) -> dict[str, Array]:
    """Returns the numbers from which `Noise` makes each leaf's bits at this step.

    ``extra`` is any other integer of the state that changes from step to step, one for each leaf.
    """
    step = scramble(count.astype(jnp.uint32) + _GOLDEN) ^ jnp.asarray(extra).astype(jnp.uint32)
    offset = scramble(scramble(step) + jnp.arange(leaves, dtype=jnp.uint32) * _GOLDEN)
    return {"stride": scramble(~offset) | 1, "offset": offset}


def element_index(like: Array) -> Array:
    """Returns each element's row-major position, modulo 2^32.

    Inside ``shard_map`` this is the position in the shard, so that replicas round alike.
    """
    index, stride = jnp.zeros_like(like, jnp.uint32), jnp.uint32(1)
    for axis in reversed(range(like.ndim)):
        shape = [n if i == axis else 1 for i, n in enumerate(like.shape)]
        index += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
        stride *= jnp.asarray(like.shape[axis], jnp.uint32)
    return index


def _word(x: Array) -> Array:
    x = x.real.astype(jnp.float32) if x.dtype.kind not in "iu" else x.astype(jnp.uint32) << 16
    return lax.bitcast_convert_type(x, jnp.uint32)


class Noise(NamedTuple):
    """Random bits for each element: a hash of the step, its place and its data.

    The data keep the bits fresh when the count starts again, and apart between runs. Only a
    step's inputs are hashed, since what it computes differs in its last bit between back ends.
    """

    hashed: Array

    @classmethod
    def of(cls, position: Array, seeds: dict[str, Array], data: Array) -> "Noise":
        # With a random stride and offset, any two elements' top bits are independent. An odd
        # factor keeps that, and two different factors give unrelated bits.
        word = _word(data)
        return cls((word ^ (word >> 15) | 1) * (position * seeds["stride"] + seeds["offset"]))

    def mixed(self, data: Array) -> "Noise":
        """Also hashes the value that is about to be replaced, so each value gets a new draw."""
        return Noise(self.hashed ^ _word(data))

    def bits(self, stream: str, bits: int) -> Array:
        """Returns int32 values that are uniform on ``[0, 2^bits)``, for "mu", "nu" or "weight"."""
        return (self.hashed * _STREAMS[stream] >> (32 - bits)).astype(jnp.int32)


def noise_for(x: Array, seeds: dict[str, Array], leaf: Any) -> Noise:
    """Returns the noise that is made from the whole array ``x``, as leaf number ``leaf``."""
    return Noise.of(element_index(x), {name: seed[leaf] for name, seed in seeds.items()}, x)


def finite_part(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < jnp.inf, x, 0)


def spacing(x: Array, dtype: Any) -> Array:
    """Returns the gap between neighbouring values of ``dtype`` at the float32 ``x``."""
    info = jnp.finfo(dtype)
    power = from_bits(jnp.maximum(to_bits(x) & 0x7F800000, max(info.minexp + 127, 20) << 23))
    return power * 2.0**-info.nmant


def round_to_integer(x: Array, noise: Noise, stream: str) -> Array:
    low = jnp.floor(x)
    return jnp.where(noise.bits(stream, 24).astype(jnp.float32) < (x - low) * 2.0**24, low + 1, low)


@jax.custom_jvp
def _with_derivative_of(x: Array, value: Array) -> Array:
    return value


@_with_derivative_of.defjvp
def _straight_through(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    return _with_derivative_of(*primals), tangents[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def exact_cast(x: Array, dtype: Any) -> Array:
    """Casts a float32 that ``dtype`` holds exactly. XLA:CPU's own cast to bfloat16 is slow."""
    if dtype != jnp.bfloat16:
        return x.astype(dtype)
    high = lax.bitcast_convert_type(x, jnp.uint32) >> 16
    return lax.bitcast_convert_type(high.astype(jnp.uint16), dtype)


@exact_cast.defjvp
def _cast_tangent(dtype: Any, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    return exact_cast(primals[0], dtype), tangents[0].astype(dtype)


def _round(x: Array, dtype: Any, carry: Array, to_integer: Callable[[Array], Array]) -> Array:
    """Rounds without overflow, and with a derivative of 1.

    bfloat16 is a float32's top half, once ``carry`` is added to the bottom one.
    """
    largest = float(jnp.finfo(dtype).max)
    if dtype == jnp.bfloat16:
        rounded = from_bits(to_bits(x) + jnp.where(jnp.abs(x) < largest, carry, 0) & -0x10000)
    else:
        inside = clamp(x, largest)
        gap = spacing(inside, dtype)
        # 1 / gap from its bits, as XLA:CPU may keep a quotient in memory.
        rounded = to_integer(inside * from_bits(0x7F000000 - to_bits(gap))) * gap
        rounded = jnp.where(jnp.abs(x) < jnp.inf, rounded, x)
    return _with_derivative_of(x, rounded)


def round_stochastically(x: Array, dtype: Any, noise: Noise, stream: str) -> Array:
    """Rounds a float32 to one of its two neighbours in ``dtype``, and is right on average.

    The result is still a float32.
    """
    return _round(x, dtype, noise.bits(stream, 16), lambda y: round_to_integer(y, noise, stream))


def round_to_nearest(x: Array, dtype: Any) -> Array:
    """As `round_stochastically`, to nearest. XLA may drop a pair of casts, but not this."""
    return _round(x, dtype, 0x7FFF + (to_bits(x) >> 16 & 1), jnp.round) if is_narrow(dtype) else x
