"""The sums of a gradient's squares over each row and each column. This is their definition."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from adam_jax._numerics.arrays import summed_axes
from adam_jax._storage.interface import Shape


class Grid(NamedTuple):
    """Where an element's row and column are among the scales, from its row-major position i.

    The row is ``i // width``, and the column ``i // (height * period) * period + i % period``.
    """

    width: int
    height: int
    period: int

    @classmethod
    def of(cls, shape: Shape, rows: Shape, columns: Shape) -> "Grid":
        size = math.prod(shape)
        last = max((i for i, n in enumerate(shape) if n != columns[i]), default=-1)
        return cls(
            size // math.prod(rows), size // math.prod(columns), math.prod(shape[last + 1 :])
        )


def is_grid(shape: Shape, rows: Shape, columns: Shape) -> bool:
    """Whether scales of these shapes lie as a `Grid` says."""
    if not (len(shape) == len(rows) == len(columns) and all(shape)):
        return False
    # Each axis is of a stack, of the rows, or of the columns.
    kinds = {(True, True): "s", (True, False): "r", (False, True): "c"}
    axes = [x for x in zip(shape, rows, columns, strict=True) if x != (1, 1, 1)]
    order = "".join(
        kinds.get((r == n, c == n), "?") if {r, c} <= {1, n} else "?" for n, r, c in axes
    )
    return not order.lstrip("s").lstrip("r").lstrip("s").lstrip("c")


class Sums(NamedTuple):
    rows: Shape
    columns: Shape
    limit: float  # of a gradient's size

    @property
    def row_axis(self) -> int:
        """The longest of the axes that the columns' sums run along."""
        return max(summed_axes(self.columns), key=self.rows.__getitem__)

    def square(self, g: Array, factor: Array) -> Array:
        """What is not finite counts as zero, so that it spoils only its own weight."""
        size = jnp.abs(g.astype(factor.dtype) * factor)
        cut = jnp.where(size > self.limit, self.limit, size).astype(jnp.float32)
        return jnp.where(size < jnp.inf, cut * cut, 0)

    def plain(self, g: Array, factor: Array) -> list[Array]:
        squares = self.square(g, factor)
        return [squares.sum(summed_axes(x), keepdims=True) for x in (self.rows, self.columns)]
