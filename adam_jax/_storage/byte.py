"""Format version 3: both moments of a weight in one byte, beside scales for its row and column.

Bit 7 is mu's sign, bits 6 to 3 are mu's size in units of the root of nu, and bits 2 to 0 are nu
as a power of two times a rank-1 estimate. See docs/format.md.
"""

import itertools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._numerics.arrays import filled_like
from adam_jax._numerics.elementwise import finite_part, from_bits, to_bits
from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rates import CoarseRate
from adam_jax._numerics.rounding import exact_cast, round_to_nearest
from adam_jax._storage.interface import Arrays, Dtypes, Shape, Storage, not_differentiable
from adam_jax._storage.packed.storage import Packed

_TWO, _NAN_CODE, _LARGEST_SIZE = 0x40000000, 255, 26
_LOWEST, _HIGHEST = -3, 4  # powers of two
_LEAST_ESTIMATE, _LEAST_UNIT, _HUGE = 2.0**-120, 2.0**-40, 2.0**100

_SHORTEST_SIDE, _TALLEST_STACK = 64, 256
_CHEAP = 1 / 200  # 1 / rows + 1 / columns at which the scales take 0.03 bytes a weight


def _layouts(shape: Shape) -> list[tuple[Shape, Shape]]:
    """Returns the scales' shapes for each way to read the axes as (stack, rows, stack, columns)."""
    found = []
    for a, b, c in itertools.combinations_with_replacement(range(len(shape)), 3):
        sides, stacks = (shape[a:b], shape[c:]), shape[:a] + shape[b:c]
        if min(map(math.prod, sides)) >= _SHORTEST_SIDE and max((1, *stacks)) <= _TALLEST_STACK:
            found.append((shape[:c] + (1,) * len(sides[1]), shape[:a] + (1,) * (b - a) + shape[b:]))
    return found if all(shape) else []


def _total(x: Array, other: Array) -> Array:
    """Sums a scale of the rows over each matrix, given one of the columns; or the reverse."""
    return x.sum([axis for axis, n in enumerate(other.shape) if n == 1], keepdims=True)


def _over(x: Array, y: Array) -> Array:
    return jnp.where(y > 0, jnp.minimum(x / jnp.where(y > 0, y, 1), _HUGE), 0)


def _belief(kept: Array, added: Array, other: Array, growth: Array, usual: Array) -> Array:
    """Returns the factor with which a gradient counts for the other side's scales.

    It is 1 unless the whole matrix grows much faster or slower than the typical entry of this side.
    Otherwise a spike in one row would replace the scales of all columns, and keep them for long.
    """
    logs, live = _total(jnp.log1p(_over(added, kept)), other), _total(jnp.sign(kept), other)
    typical = jnp.expm1(_over(logs, live))
    believed = jnp.clip(growth, typical / 2, 4 * typical + 8 * usual)
    return jnp.where(believed == growth, 1, jnp.minimum(_over(believed, growth), 2.0**40))


def _stored_unit(square: Array) -> Array:
    return exact_cast(round_to_nearest(jnp.sqrt(square) + _LEAST_UNIT, jnp.bfloat16), jnp.bfloat16)


def _estimate(scales: Arrays) -> Array:
    return to_bits(scales[0] * scales[1] + _LEAST_ESTIMATE)


def _unit(nu_bits: Array, scales: Arrays) -> Array:
    """About ``sqrt(nu)`` times the larger unit: halving takes a root, and adding multiplies."""
    larger = jnp.maximum(*(to_bits(x.astype(jnp.float32)) for x in scales[2:]))
    return (nu_bits >> 1) + (larger - (127 << 22))


class Byte(Storage):
    name, elementwise, largest_gradient, fallback = "byte", True, 2.0**40, Packed
    slots = Slot("mu"), Slot("nu", signed=False)
    scales = "nu_rows", "nu_columns", "mu_rows", "mu_columns"
    arrays = {"codes_v3": np.uint8} | dict(
        zip(scales, (np.float32, np.float32, jnp.bfloat16, jnp.bfloat16), strict=True)
    )

    @classmethod
    def bind(cls, rule: Rule, hypers: Numbers, dtypes: Dtypes) -> Self:
        if not getattr(rule, "has_adams_moments", False):
            raise ValueError(
                f'storage="byte" does not suit {type(rule).__name__}, whose moments are not '
                "Adam's. Use storage=\"packed\" where that is allowed, or nu_dtype='bfloat16'."
            )
        return super().bind(rule, hypers, dtypes)

    def converts_from(self, other: Storage) -> bool:
        return Packed(1, 2).converts_from(other)

    def takes(self, shape: Shape) -> bool:
        return bool(_layouts(shape))

    def scale_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        def merit(layout: tuple[Shape, Shape]) -> tuple[Any, ...]:
            cost = sum(map(math.prod, layout)) / math.prod(shape)
            matrices = math.prod(map(min, *layout))
            # A first axis that may be one of layers stays apart, so that a scan can slice it.
            return min(layout[1][0], 2), matrices * (cost <= _CHEAP), -cost

        return max(_layouts(shape), key=merit)

    def blank(self, path: str, weight: Array, first: tuple[ArrayLike, ...]) -> Arrays:
        super().blank(path, weight, first)
        codes = filled_like(weight, 0, jnp.uint8)
        # Reduced from the codes, they are sharded like them.
        sides = [_total(codes, np.broadcast_to(0, x)) for x in self.scale_shapes(codes.shape)]
        dtypes = (self.arrays[name] for name in self.scales)
        return codes, *(x.astype(dtype) for x, dtype in zip(sides * 2, dtypes, strict=True))

    def decode(self, stored: Arrays) -> Arrays:
        word, scales = stored[0].astype(jnp.int32), stored[1:]
        nu_bits = _estimate(scales) + (((word & 7) << 23) + (_LOWEST << 23))
        size = from_bits((word << 18) & (15 << 21) | _TWO) - 2
        mu = size * from_bits(_unit(nu_bits, scales) | (word << 24) & -(1 << 31))
        return jnp.where(word == _NAN_CODE, jnp.nan, mu), from_bits(nu_bits)

    def read(self, stored: Arrays) -> Arrays:
        """NaN is in both moments, and nu is 0 in a row or a column that has had no gradient."""
        mu, nu = self.decode(stored)
        is_idle = (mu == 0) & ((stored[1] == 0) | (stored[2] == 0))
        return mu, jnp.where(is_idle, 0, nu) + 0 * mu

    def encode(self, moments: Moments, old: Any, noise: Noise) -> Arrays:
        mu, nu = not_differentiable(self.name, *(x.astype(jnp.float32) for x in moments))
        scales, nu_bits = old[1:], to_bits(nu)
        # Rounded as a logarithm, 1 / sqrt(nu) is right on average, and so is the step.
        power = nu_bits - _estimate(scales) + noise.bits("nu", 23) >> 23
        level = jnp.minimum(jnp.maximum(power, _LOWEST), _HIGHEST) - _LOWEST
        # The unit is that of the exact nu. So the step keeps Adam's bound, however nu is cut.
        size = to_bits(jnp.abs(mu) / from_bits(_unit(nu_bits, scales)) + 2)
        size = jnp.minimum(size + noise.bits("mu", 21), _TWO | 15 << 21) >> 18 & (15 << 3)
        word = jnp.minimum(to_bits(mu) >> 24 & 128 | size | level, _NAN_CODE - 1)
        return (jnp.where(mu == mu, word, _NAN_CODE).astype(jnp.uint8),)

    def scalars(self, rule: Rule, h: Numbers) -> Numbers:
        k = rule.scalars(h)
        # The sizes reach 9 times what pure noise gives mu, and 1.3 times a steady gradient's mu.
        steady = (1 + k.b1.value) / k.b1.gain
        reach = jnp.maximum(9.1**2, 1.3**2 * steady) / _LARGEST_SIZE**2
        return k.replace(
            b1=CoarseRate(*k.b1),
            b2=CoarseRate(*k.b2),
            unit_gain=k.b1.gain**2 * reach,
            usual_growth=jnp.maximum(k.b2.gain, 1 / h.t),
        )

    def rescaled(self, k: Numbers, scales: Arrays, by_row: Array, by_column: Array) -> Arrays:
        """The estimate is each row's running sum of squares, times each column's share of those.

        A row's unit is what mu would be, over the root of nu, if its gradients were pure noise.
        """
        rows, shares = scales[:2]
        total = _total(rows, shares)
        olds, sums = (rows, shares * total), (by_row, by_column)
        kept, added = k.b2.value * total, k.b2.gain * _total(by_row, shares)
        for_columns, for_rows = (
            _belief(k.b2.value * old, k.b2.gain * x, other, _over(added, kept), k.usual_growth)
            for old, x, other in zip(olds, sums, olds[::-1], strict=True)
        )
        sums = for_rows * by_row, for_columns * by_column
        news = [k.b2.average(old, x) for old, x in zip(olds, sums, strict=True)]
        units = (
            _over((k.b1.value * unit.astype(jnp.float32)) ** 2 * old + k.unit_gain * x, new)
            for unit, old, x, new in zip(scales[2:], olds, sums, news, strict=True)
        )
        of_columns = k.b2.average(
            total * _total(shares, rows), for_columns * _total(by_row, shares)
        )
        of_both = kept + for_rows * for_columns * added
        rows, shares = (
            news[0] * _over(kept + for_columns * added, of_both),
            _over(news[1], of_columns),
        )
        return finite_part(rows), finite_part(shares), *map(_stored_unit, units)

    def scales_for(self, moments: Moments) -> Arrays:
        nu = jnp.minimum(finite_part(moments.nu), self.largest_gradient**2)
        ratio = finite_part(_over(jnp.abs(moments.mu), jnp.sqrt(moments.nu)))
        shapes = self.scale_shapes(nu.shape)
        axes = [[axis for axis, n in enumerate(shape) if n == 1] for shape in shapes]
        rows, columns = (nu.sum(x, keepdims=True) for x in axes)
        # No mu is cut, since one of the two units is that of the largest in its row or column.
        units = (ratio.max(x, keepdims=True) * (1.2 / _LARGEST_SIZE) for x in axes)
        return rows, _over(columns, _total(rows, columns)), *(_stored_unit(x * x) for x in units)
