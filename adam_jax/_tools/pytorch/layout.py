"""How one PyTorch tensor lies in the leaves here: transposed, cut into pieces, and reshaped."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Piece(NamedTuple):
    """A leaf, or one layer of a stacked leaf."""

    path: str
    layer: int | None
    shape: Shape

    def of(self, leaf: Any) -> Any:
        return leaf if self.layer is None else leaf[self.layer]

    def part(self, numbers: Any) -> Any:
        """Returns its part of an array that broadcasts against the leaf."""
        is_layered = self.layer is not None and np.ndim(numbers) > len(self.shape)
        return numbers[min(self.layer, len(numbers) - 1)] if is_layered else numbers  # type: ignore[type-var]

    def __str__(self) -> str:
        return self.path if self.layer is None else f"{self.path}[{self.layer}]"


def _regroups(a: Shape, b: Shape) -> bool:
    """Whether the shapes are equal, or one of them only splits some of the other's axes."""
    one, other = ({1, *itertools.accumulate(x, operator.mul)} for x in (a, b))
    splits = len(a) != len(b) and math.prod(a) == math.prod(b) and (one <= other or other <= one)
    return a == b or splits


class Layout(NamedTuple):
    axes: Shape  # of np.transpose, from PyTorch's order to ours
    axis: int  # along which the transposed tensor is cut
    parts: tuple[Shape, ...]  # what that gives, before each is reshaped

    @classmethod
    def fitting(cls, shape: Shape, axes: Sequence[int], pieces: Sequence[Piece]) -> "Layout | None":
        whole, sizes = tuple(shape[i] for i in axes), [math.prod(x.shape) for x in pieces]
        if len(pieces) == 1:
            return cls(tuple(axes), 0, (whole,)) if _regroups(whole, pieces[0].shape) else None
        for axis in (len(whole) - 1, 0) if whole and sum(sizes) == math.prod(whole) > 0 else ():
            lengths = (whole[axis] * size // sum(sizes) for size in sizes)
            parts = tuple((*whole[:axis], n, *whole[axis + 1 :]) for n in lengths)
            if all(_regroups(a, b.shape) for a, b in zip(parts, pieces, strict=True)):
                return cls(tuple(axes), axis, parts)
        return None

    def _starts(self) -> list[int]:
        return list(itertools.accumulate(part[self.axis] for part in self.parts[:-1]))

    def cut(self, tensor: np.ndarray) -> list[np.ndarray]:
        whole = tensor.transpose(self.axes)
        return np.split(whole, self._starts(), self.axis) if self.parts[1:] else [whole]

    def joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        parts = list(map(np.reshape, pieces, self.parts))
        whole = np.concatenate(parts, self.axis) if parts[1:] else parts[0]
        return whole.transpose(np.argsort(self.axes).tolist())

    def corner(self, number: int, shape: Shape) -> tuple[np.ndarray, ...]:
        """Returns the tensor's indices of the first 4 entries on each axis of one piece."""
        grid = np.indices([min(n, 4) for n in shape])
        index = list(np.unravel_index(np.ravel_multi_index(tuple(grid), shape), self.parts[number]))
        index[self.axis] = index[self.axis] + [0, *self._starts()][number]
        return tuple(index[i] for i in np.argsort(self.axes))
