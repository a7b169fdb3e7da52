"""Random bits without a key."""

import zlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 frac(phi)
# An odd multiplier spreads one hash into the bits of each stream. Those in every step's loop are
# chosen to be free, or as unlike each other as can be.
_CHOSEN = {"mu": np.uint32(1), "nu": np.uint32(0x6A09E667), "weight": _GOLDEN}


def _scramble(x: Array) -> Array:
    for multiplier in (0x7FEB352D, 0x846CA68B):
        x = (x ^ (x >> 16)) * np.uint32(multiplier)
    return x ^ (x >> 16)


def _word(x: Array) -> Array:
    x = x.real.astype(jnp.float32) if x.dtype.kind not in "iu" else x.astype(jnp.uint32) << 16
    return lax.bitcast_convert_type(x, jnp.uint32)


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


class Noise(NamedTuple):
    """Random bits for each element: a hash of the step, its place and its data.

    The data keep the bits fresh when the count starts again, and apart between runs. Only a
    step's inputs are hashed, since what it computes differs in its last bit between back ends.
    """

    hashed: Array

    def mixed(self, data: Array) -> "Noise":
        """Also hashes the value that is about to be replaced, so each value gets a new draw."""
        return Noise(self.hashed ^ _word(data))

    def scrambled(self) -> "Noise":
        """Returns bits that are unrelated to these."""
        return Noise(_scramble(self.hashed))

    def bits(self, stream: str, bits: int) -> Array:
        """Returns int32 values that are uniform on ``[0, 2^bits)``, and others for each name."""
        multiplier = _CHOSEN.get(stream, np.uint32(zlib.crc32(stream.encode()) | 1))
        return (self.hashed * multiplier >> (32 - bits)).astype(jnp.int32)


class Seeds(NamedTuple):
    """What the bits of one step start from, for each leaf or for one."""

    stride: Array
    offset: Array

    @classmethod
    def of(cls, count: Array, leaves: int, extra: ArrayLike = 0, first: ArrayLike = 0) -> "Seeds":
        """Returns those of the leaves from number ``first`` on.

        ``extra`` is any other integer of the state that changes, with an entry for each leaf.
        """
        step = _scramble(count.astype(jnp.uint32) + _GOLDEN) ^ jnp.asarray(extra).astype(jnp.uint32)
        numbers = jnp.arange(leaves, dtype=jnp.uint32) + jnp.asarray(first).astype(jnp.uint32)
        offset = _scramble(_scramble(step) + numbers * _GOLDEN)
        return cls(_scramble(~offset) | 1, offset)

    def at(self, leaf: int | Array) -> "Seeds":
        return Seeds(self.stride[leaf], self.offset[leaf])

    def skipping(self, positions: Array) -> "Seeds":
        """Returns the seeds for a part of each leaf that starts at this position."""
        return Seeds(self.stride, self.offset + positions * self.stride)

    def noise(self, data: Array, position: Array | None = None) -> Noise:
        """Returns one leaf's noise. Without ``position``, ``data`` is the whole array."""
        position = element_index(data) if position is None else position
        # With a random stride and offset, any two elements' top bits are independent. An odd
        # factor keeps that, and two different factors give unrelated bits.
        word = _word(data)
        return Noise((word ^ (word >> 15) | 1) * (position * self.stride + self.offset))
