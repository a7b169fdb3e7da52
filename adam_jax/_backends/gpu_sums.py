"""A gradient's `Sums` from one read of it, in XLA's own GPU kernels.

XLA has no kernel that sums along two axes. But one that sums 16 rows side by side can also add
them to each other, which leaves a sixteenth of the work for the columns. Left to itself, XLA
would keep all the squares in memory.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adam_jax._backends.interface import Site
from adam_jax._leaf.squares import Sums
from adam_jax._numerics.arrays import summed_axes

_FOLD = 16


def _add(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(map(lax.add, a, b))


def _folded(wanted: Sums, axis: int, fold: int, g: Array, factor: Array) -> list[Array]:
    squares = wanted.square(g, factor)
    folds = tuple(lax.slice_in_dim(squares, i, None, fold, axis) for i in range(fold))
    by_row = lax.reduce(folds, (np.float32(0),) * fold, _add, summed_axes(wanted.rows))
    kept = tuple(-1 if i == axis else n for i, n in enumerate(wanted.rows))
    by_row = jnp.stack([x.reshape(kept) for x in by_row], axis + 1).reshape(kept)
    # XLA would otherwise take each of these apart again, into a kernel for each fold.
    by_row, together = map(lax.optimization_barrier, (by_row, functools.reduce(lax.add, folds)))
    return [by_row, together.sum(summed_axes(wanted.columns), keepdims=True)]


def run(wanted: Sums, g: Array, factor: Array, site: Site) -> list[Array]:
    axis = wanted.row_axis
    height, fold = g.shape[axis], _FOLD
    if not site.is_local:
        # It is not known how a mesh splits the rows, and a fold across two devices would move them.
        is_even = site.is_partitioned and not height % site.devices
        fold = math.gcd(fold, height // site.devices) if is_even else 1
    if fold == 1 or height < fold:
        return wanted.plain(g, factor)
    if not height % fold:
        return _folded(wanted, axis, fold, g, factor)
    most, last = jnp.split(g, [height - height % fold], axis)
    parts = _folded(wanted, axis, fold, most, factor), wanted.plain(last, factor)
    rows, columns = zip(*parts, strict=True)
    return [jnp.concatenate(rows, axis), columns[0] + columns[1]]
