"""Format version 3: both moments of a weight in one byte, beside scales for its row and column.

Bit 7 is mu's sign, bits 6 to 3 are mu's size in units of the root of nu, and bits 2 to 0 are nu
as a power of two times a rank-1 estimate. See docs/format.md.
"""

import itertools
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._numerics.arrays import filled_like, on_device, summed_axes
from adam_jax._numerics.elementwise import finite_part, from_bits, to_bits
from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rates import CoarseRate
from adam_jax._numerics.rounding import exact_cast, round_to_nearest
from adam_jax._numerics.tracing import is_traced
from adam_jax._storage.interface import (
    Arrays,
    Dtypes,
    Shape,
    Storage,
    has_adams_slots,
    not_differentiable,
)
from adam_jax._storage.packed.storage import Packed

_SIGN, _TWO, _SIZE, _LEVEL = -(1 << 31), 1 << 30, 15 << 21, 7 << 23
_ONE_AND_A_HALF, _NAN, _LARGEST_SIZE = 0x3FC00000, 255, 26
_LEAST_NU, _LEAST_UNIT, _HUGE = 2.0**-125, 2.0**-40, 2.0**100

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


def _totals(other: Array, *sides: Array) -> list[Array]:
    """Sums arrays for the rows over each matrix, given one for the columns; or the reverse."""
    axes = [1 + axis for axis in summed_axes(other.shape)]
    return list(jnp.stack(sides).sum(axes, keepdims=True))


def _over(x: Array, y: Array) -> Array:
    return jnp.where(y > 0, jnp.minimum(x / jnp.where(y > 0, y, 1), _HUGE), 0)


def _growths(kept: Array, added: Array) -> Arrays:
    """Returns the logarithm of each entry's growth, and 1 where there is one."""
    return jnp.log1p(_over(added, kept)), jnp.sign(kept)


def _belief(logs: Array, live: Array, growth: Array, usual: Array) -> Array:
    """Returns the factor with which a gradient counts for the other side's scales.

    It is 1 unless the whole matrix grows much faster or slower than the typical entry of this side.
    Otherwise a spike in one row would replace the scales of all columns, and keep them for long.
    """
    typical = jnp.expm1(_over(logs, live))
    believed = jnp.clip(growth, typical / 2, 2 * typical + usual)
    return jnp.where(believed == growth, 1, jnp.minimum(_over(believed, growth), 2.0**40))


def _stored_unit(square: Array) -> Array:
    return exact_cast(round_to_nearest(jnp.sqrt(square) + _LEAST_UNIT, jnp.bfloat16), jnp.bfloat16)


def _lowest(scales: Arrays) -> Array:
    """Returns nu at level 0, which is an eighth of the estimate."""
    return scales[0] * 0.125 * scales[1] + _LEAST_NU


def _unit(nu_bits: Array, scales: Arrays) -> Array:
    """About ``sqrt(nu)`` times the larger unit: halving takes a root, and adding multiplies."""
    larger = jnp.maximum(*(to_bits(x.astype(jnp.float32)) for x in scales[2:]))
    return (nu_bits >> 1) + (larger - (127 << 22))


class _Fields(NamedTuple):
    """The parts of a code, each where it stands in the bits of a float32."""

    sign: Array
    size: Array  # plus 2
    level: Array
    is_nan: Array

    @classmethod
    def of(cls, moments: Moments, scales: Arrays, noise: Noise) -> "_Fields":
        mu, nu = not_differentiable("byte", *(x.astype(jnp.float32) for x in moments))
        # Around 1.5, a float's bits are like a logarithm. Rounded as that, 1 / sqrt(nu) is about
        # right on average, and so is the step.
        level = to_bits(nu / _lowest(scales) * 1.5) - _ONE_AND_A_HALF + noise.bits("nu", 23)
        # The unit is that of the exact nu. So the step keeps Adam's bound, however nu is cut.
        size = to_bits(jnp.abs(mu) / from_bits(_unit(to_bits(nu), scales)) + 2)
        size = jnp.minimum(size + noise.bits("mu", 21), _TWO | _SIZE) & (_TWO | _SIZE)
        level = jnp.minimum(jnp.maximum(level, 0), _LEVEL) & _LEVEL
        return cls(to_bits(mu) & _SIGN, size, level, mu != mu)

    def code(self) -> Array:
        """Leaves NaN aside. Its code is not free for the fields, so they get the level below."""
        code = self.sign >> 24 & 128 | (self.size & _SIZE) >> 18 | self.level >> 23
        return jnp.minimum(code, _NAN - 1)

    def moments(self, scales: Arrays) -> Arrays:
        nu_bits = to_bits(_lowest(scales)) + self.level
        mu = (from_bits(self.size) - 2) * from_bits(_unit(nu_bits, scales) | self.sign)
        return jnp.where(self.is_nan, jnp.nan, mu), from_bits(nu_bits)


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
        return has_adams_slots(self, other)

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
        # Reduced, it shows how they are sharded. XLA would reduce a constant while it compiles.
        like = on_device(weight) if is_traced(weight) else codes
        sides = [like.max(summed_axes(x), keepdims=True) for x in self.scale_shapes(codes.shape)]
        pairs = zip(sides * 2, self.scales, strict=True)
        return codes, *(filled_like(x, 0, self.arrays[name]) for x, name in pairs)

    def decode(self, stored: Arrays) -> Arrays:
        code = stored[0].astype(jnp.int32)
        fields = code << 24 & _SIGN, code << 18 & _SIZE | _TWO, code << 23 & _LEVEL, code == _NAN
        return _Fields(*fields).moments(stored[1:])

    def read(self, stored: Arrays) -> Arrays:
        """NaN is in both moments, and nu is 0 in a row or a column that has had no gradient."""
        mu, nu = self.decode(stored)
        is_idle = (mu == 0) & ((stored[1] == 0) | (stored[2] == 0))
        return mu, jnp.where(is_idle, 0, nu) + 0 * mu

    def encode(self, moments: Moments, old: Any, noise: Noise) -> Arrays:
        fields = _Fields.of(moments, old[1:], noise)
        return (jnp.where(fields.is_nan, _NAN, fields.code()).astype(jnp.uint8),)

    def as_stored(self, moments: Moments, old: Any, noise: Noise) -> Arrays:
        fields = _Fields.of(moments, old[1:], noise)
        return fields._replace(level=fields.code() << 23 & _LEVEL).moments(old[1:])

    def scalars(self, rule: Rule, h: Numbers) -> Numbers:
        k = rule.scalars(h)
        # The sizes reach 9 times what pure noise gives mu, and 1.3 times a steady gradient's mu.
        steady = (1 + k.b1.value) / k.b1.gain
        reach = jnp.maximum(9.1**2, 1.3**2 * steady) / _LARGEST_SIZE**2
        # Rounding makes the steps 5% too small for noisy gradients, and not at all for steady ones.
        return k.replace(
            b1=CoarseRate(*k.b1),
            b2=CoarseRate(*k.b2._replace(correction=k.b2.correction / 1.03**2)),
            unit_gain=k.b1.gain**2 * reach,
            usual_growth=jnp.maximum(k.b2.gain, 1 / h.t),
        )

    def rescaled(self, k: Numbers, scales: Arrays, by_row: Array, by_column: Array) -> Arrays:
        """The estimate is each row's running sum of squares, times each column's share of those.

        A row's unit is what mu would be, over the root of nu, if its gradients were pure noise.
        """
        (rows, shares), decay, gain = scales[:2], k.b2.value, k.b2.gain
        total, squares, *of_rows = _totals(
            shares, rows, by_row, *_growths(decay * rows, gain * by_row)
        )
        columns = shares * total
        whole, *of_columns = _totals(rows, shares, *_growths(decay * columns, gain * by_column))
        kept, added = decay * total, gain * squares
        for_columns, for_rows = (
            _belief(logs, live, _over(added, kept), k.usual_growth)
            for logs, live in (of_rows, of_columns)
        )

        def advanced(old: Array, unit: Array, sums: Array) -> Arrays:
            new, before = k.b2.average(old, sums), k.b1.value * unit.astype(jnp.float32)
            return new, _stored_unit(_over(before**2 * old + k.unit_gain * sums, new))

        rows, row_units = advanced(rows, scales[2], for_rows * by_row)
        columns, column_units = advanced(columns, scales[3], for_columns * by_column)
        # The estimate is a row's sum times a column's, over the sum that both believe.
        rows *= _over(kept + for_columns * added, kept + for_rows * for_columns * added)
        shares = _over(columns, kept * whole + for_columns * added)
        return finite_part(rows), finite_part(shares), row_units, column_units

    def scales_for(self, moments: Moments) -> Arrays:
        nu = jnp.minimum(finite_part(moments.nu), self.largest_gradient**2)
        ratio = finite_part(_over(jnp.abs(moments.mu), jnp.sqrt(moments.nu)))
        axes = list(map(summed_axes, self.scale_shapes(nu.shape)))
        rows, columns = (nu.sum(x, keepdims=True) for x in axes)
        # No mu is cut, since one of the two units is that of the largest in its row or column.
        units = (ratio.max(x, keepdims=True) * (1.2 / _LARGEST_SIZE) for x in axes)
        return rows, _over(columns, *_totals(columns, rows)), *(_stored_unit(x * x) for x in units)
