"""Packed moments of a table of which a step touches only some rows.

A dense leaf's nu decays exactly, through its scale. A table's scale has to stand still, and a decay
of 0.1% that is rounded at random to a grid of 20% would leave nu a random walk. So nu decays in
ticks of about one grid step, timed by a clock that each row keeps. The word has no spare bit: the
clock is the parity of mu's code in the row's first few words, which are rounded to suit it.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rounding import round_to_integer
from adam_jax._storage.interface import Arrays, OpenRows, Prepared, Side
from adam_jax._storage.packed.word import Layout

_CLOCK_BITS = 6
_TICKS_TO_HALVE = 4


def next_mu_scale(scale: Array, wanted: Array, settled: Array) -> Array:
    """Keeps the scale while it fits, and leaves room when it grows: a change rewrites the table."""
    fits = (wanted <= 1.001 * scale) & (2 * wanted > scale)
    return jnp.where(fits, scale, wanted * jnp.where(settled, 1.25, 1))


def prepare(dense: Prepared, decay: Array, sparse: np.ndarray) -> Prepared:
    (mu_old, nu_old), (mu_new, nu_new) = dense.before, dense.after
    # Below a half, nu forgets its rounding errors within a few steps.
    decay = jnp.maximum(jnp.full_like(nu_old, lax.stop_gradient(decay)), 0.5)
    # The rule will apply the decay that the ticks stand for, so it reads nu that much larger.
    before = jnp.where(sparse, mu_new, mu_old), jnp.where(sparse, nu_new / decay, nu_old)
    return dense._replace(before=before, extras=(mu_old, decay))


def _parity(words: Array) -> Array:
    # With the sign in it, a mu of zero has a code of either parity.
    return (words ^ words >> 15).astype(jnp.int32) & 1


def _with_clock(words: Array, clock: Array, noise: Noise) -> Array:
    """Moves mu to a neighbouring code where its parity is not the clock's, without bias."""
    size, column = words & 31, lax.broadcasted_iota(jnp.int32, (1, words.shape[1]), 1)
    # At a power of two, the gap above is twice the gap below.
    up = (noise.bits("weight", 16) < jnp.where(size % 4 == 0, 2**16 // 3, 2**15)) & (size < 31)
    moved = jnp.where(size == 0, words ^ np.uint16(1 << 15), jnp.where(up, words + 1, words - 1))
    is_wrong = _parity(words) != clock >> column % _CLOCK_BITS & 1
    return jnp.where(is_wrong & (column < _CLOCK_BITS), moved, words)


def _ticked(layout: Layout, words: Array, noise: Noise, side: Side) -> tuple[Array, Array]:
    """Returns the words after the ticks that fall in this step, and the rows' new clocks."""
    (mu_scale, nu_scale), decay = side.after, side.extras[1]
    bits = min(_CLOCK_BITS, words.shape[1])
    digits = _parity(words[:, :bits]) << np.arange(bits, dtype=np.int32)[None]
    clock = jnp.sum(digits, 1, "int32", keepdims=True)
    # Noise in nu makes the mean step larger as nu falls. Ticks that are a little rare cancel that.
    rarer = (0 if layout.maximum else 0.015) + 0.025 / 2**bits
    rate = -_TICKS_TO_HALVE * jnp.log2(decay) * (1 - rarer)
    advance = round_to_integer(rate * 2**bits, Noise(noise.hashed[:, :1]), "weight")
    later = clock + advance.astype(jnp.int32)
    # The words of a row take their ticks in turn.
    turn = lax.broadcasted_iota(jnp.int32, (1, words.shape[1]), 1) * 27
    ticks = (later + turn >> bits) - (clock + turn >> bits)
    decayed = nu_scale * jnp.exp2(ticks.astype(jnp.float32) / -_TICKS_TO_HALVE)
    ticked = layout.store(*layout.load(words, mu_scale, decayed), mu_scale, nu_scale, noise)
    return jnp.where(ticks > 0, ticked, words), later


def _rescaled(layout: Layout, codes: Array, side: Side) -> Array:
    """Rewrites the whole table, in the rare steps that change its mu_scale."""
    old, (new, nu_scale) = side.extras[0], side.after

    def rewrite(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        due, codes = carry
        moments = layout.load(codes, old, nu_scale)
        return due & False, layout.store(*moments, new, nu_scale, side.seeds.noise(codes))

    # A loop's state stays where it is. Around a branch, XLA:CPU may copy it.
    return lax.while_loop(lambda carry: carry[0], rewrite, (old != new, codes))[1]


def opened(
    layout: Layout, codes: Array, take: Callable[[Array], Array], grad: Array, side: Side
) -> OpenRows:
    codes, flat = _rescaled(layout, codes, side), (len(grad), math.prod(grad.shape[1:]))
    words, noise = take(codes).reshape(flat), side.seeds.noise(grad.reshape(flat))
    words, clock = _ticked(layout, words, noise.mixed(~words).scrambled(), side)

    def close(stepped: Arrays) -> Arrays:
        words = stepped[0].reshape(flat)
        return (_with_clock(words, clock, noise.mixed(words).scrambled()).reshape(grad.shape),)

    return OpenRows((codes,), (words.reshape(grad.shape),), close)
