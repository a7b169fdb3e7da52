"""Which leaves share a loop."""

from collections.abc import Sequence
from typing import TypeVar

from adam_jax._leaf.records import Group

_T = TypeVar("_T")
LEAVES_PER_LOOP = 8  # A wider loop compiles slowly, and spills its registers.


def chunks(items: Sequence[_T], size: int) -> list[Sequence[_T]]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def bundles(group: Group, small: int) -> list[Sequence[int]]:
    """Returns the leaves' places. Those of one shape that are smaller than this stand together."""
    alike: dict[object, list[int]] = {}
    for i, leaf in enumerate(group.leaves):
        alike.setdefault(leaf.grad.shape if leaf.grad.size < small else i, []).append(i)
    return [bundle for places in alike.values() for bundle in chunks(places, LEAVES_PER_LOOP)]
