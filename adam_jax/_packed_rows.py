"""Packed moments of a table of which a step touches only some rows.

A dense leaf's nu decays exactly, through its scale. A table's scale has to stand still, and a decay
of 0.1% that is rounded at random to a grid of 20% would leave nu a random walk. So nu decays in
ticks of about one grid step, timed by a clock that each row keeps. The word has no spare bit: the
clock is the parity of mu's code in the row's first few words, which are rounded to suit it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adam_jax import _packed, _rounding, _rows
from adam_jax._leaf import Arrays

_CLOCK_BITS = 6
_TICKS_TO_HALVE = 4


def next_mu_scale(scale: Array, wanted: Array, settled: Any) -> Array:
    """Keeps the scale while it fits, and leaves room when it grows: a change rewrites the table."""
    fits = (wanted <= 1.001 * scale) & (2 * wanted > scale)
    return jnp.where(fits, scale, wanted * jnp.where(settled, 1.25, 1))


def _parity(words: Array) -> Array:
    # With the sign in it, a mu of zero has a code of either parity.
    return (words ^ words >> 15).astype(jnp.int32) & 1


def _with_parity(words: Array, parity: Array, noise: _rounding.Noise) -> Array:
    """Moves mu to a neighbouring code where its parity is the other one, without bias."""
    size = words & 31
    # At a power of two, the gap above is twice the gap below.
    up = (noise.bits("weight", 16) < jnp.where(size % 4 == 0, 2**16 // 3, 2**15)) & (size < 31)
    moved = jnp.where(size == 0, words ^ np.uint16(1 << 15), jnp.where(up, words + 1, words - 1))
    return jnp.where(_parity(words) == parity, words, moved)


def _tick(layout: str, own: Arrays, leaf: int, part: Arrays) -> tuple[Array, Array]:
    """Returns the rows' codes after the ticks that fall in this step, and the rows' new clocks."""
    codes = part["codes"]
    words = codes.reshape(len(codes), np.prod(codes.shape[1:], dtype=int))
    noise = _rounding.noise_for(part["grad"].reshape(words.shape), own, leaf).mixed(~words)
    noise = _rounding.Noise(_rounding.scramble(noise.hashed))
    bits = min(_CLOCK_BITS, words.shape[1])
    clock = jnp.sum(
        _parity(words[:, :bits]) << np.arange(bits, dtype=np.int32)[None], 1, "int32", keepdims=True
    )
    # Noise in nu makes the mean step larger as nu falls. Ticks that are a little rare cancel that.
    rarer = (0 if layout == "adamax" else 0.015) + 0.025 / 2**bits
    rate = -_TICKS_TO_HALVE * jnp.log2(own["nu_decay"][leaf]) * (1 - rarer)
    first = _rounding.Noise(noise.hashed[:, :1])
    later = clock + _rounding.round_to_integer(rate * 2**bits, first, "weight").astype(jnp.int32)
    # The words of a row take their ticks in turn.
    turn = lax.broadcasted_iota(jnp.int32, (1, words.shape[1]), 1) * 27
    ticks = (later + turn >> bits) - (clock + turn >> bits)
    mu_scale, nu_scale = own["mu_scale_new"][leaf], own["nu_scale_new"][leaf]
    decayed = nu_scale * jnp.exp2(ticks.astype(jnp.float32) / -_TICKS_TO_HALVE)
    ticked = _packed.rewrite(layout, words, (mu_scale, decayed), (mu_scale, nu_scale), noise)
    return jnp.where(ticks > 0, ticked, words).reshape(codes.shape), later


def _set_clock(own: Arrays, leaf: int, codes: Array, clock: Array, grad: Array) -> Array:
    shape = len(codes), np.prod(codes.shape[1:], dtype=int)
    words, column = codes.reshape(shape), lax.broadcasted_iota(jnp.int32, (1, shape[1]), 1)
    noise = _rounding.noise_for(grad.reshape(shape), own, leaf).mixed(words)
    noise = _rounding.Noise(_rounding.scramble(noise.hashed))
    marked = _with_parity(words, clock >> column % _CLOCK_BITS & 1, noise)
    return jnp.where(column < _CLOCK_BITS, marked, words).reshape(codes.shape)


def _rescale(layout: str, own: Arrays, leaf: int, codes: Array) -> Array:
    """Rewrites the whole table, in the rare steps that change its mu_scale."""
    old, new = ((own[f"mu_scale_{t}"][leaf], own["nu_scale_new"][leaf]) for t in ("old", "new"))

    def rewrite(carry: Any) -> Any:
        noise = _rounding.noise_for(carry[1], own, leaf)
        return carry[0] & False, _packed.rewrite(layout, carry[1], old, new, noise)

    # A loop's state stays where it is. Around a branch, XLA:CPU may copy it.
    return lax.while_loop(lambda carry: carry[0], rewrite, (old[0] != new[0], codes))[1]


def run(
    layout: str,
    dense: Callable[[Arrays, list[Arrays]], list[Arrays]],
    own: Arrays,
    ids: tuple[int, ...],
    leaves: list[Arrays],
) -> list[Arrays]:
    """As `_rows.run`, for leaves whose moments are packed."""
    # Below this, nu forgets its rounding errors within a few steps.
    own = own | {"nu_decay": jnp.maximum(own["nu_decay"], 0.5)}
    # The rule will apply the decay that the ticks stand for, so it reads nu that much larger.
    undone = {
        "mu_scale_old": own["mu_scale_new"],
        "nu_scale_old": own["nu_scale_new"] / own["nu_decay"],
    }

    def step(parts: list[Arrays]) -> list[Arrays]:
        ticked = list(map(functools.partial(_tick, layout, own), ids, parts))
        given = [part | {"codes": codes} for part, (codes, _) in zip(parts, ticked, strict=True)]
        return [
            new | {"codes": _set_clock(own, leaf, new["codes"], clock, part["grad"])}
            for leaf, part, (_, clock), new in zip(
                ids, parts, ticked, dense(own | undone, given), strict=True
            )
        ]

    pairs = zip(ids, leaves, strict=True)
    return _rows.run(step, [x | {"codes": _rescale(layout, own, i, x["codes"])} for i, x in pairs])
