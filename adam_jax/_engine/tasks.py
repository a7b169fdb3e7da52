"""Leaves whose numbers are ready, so that any of them, or a layer of them, can be stepped."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from adam_jax._backends import dispatch
from adam_jax._base.rows import is_rows
from adam_jax._engine import rows, scaled, varying
from adam_jax._leaf.probe import is_elementwise
from adam_jax._leaf.records import Group
from adam_jax._streams.work import Leaves, Window, Work

REDUCES = "lamb and cautious=True need a sum over the whole leaf"


def _needs_whole(group: Group) -> str | None:
    leaves = [scaled.opened(group.program, leaf) for leaf in group.leaves]
    if is_elementwise(dataclasses.replace(group, leaves=leaves)):
        return None
    parts = group.program.rule, group.program.storage
    return f"{' or '.join(type(x).__name__ for x in parts if not x.elementwise)} needs a whole leaf"


def check_takes_rows(group: Group) -> None:
    if (storage := group.program.storage).scales:
        raise TypeError(
            f'storage="{storage.name}" has scales for columns, which all rows share, so it cannot '
            'take Rows. Give the table a group with {"storage": "packed"}.'
        )
    whole = [leaf._replace(grad=leaf.weight) for leaf in group.leaves]
    if reason := _needs_whole(dataclasses.replace(group, leaves=whole)):
        raise TypeError(f"{reason}, so it cannot take Rows. Pass a dense gradient.")


def _piece(numbers: Array, rank: int, window: Window) -> Array:
    """Cuts an array that broadcasts against a leaf."""
    axis = window.axis - rank + numbers.ndim
    return (
        window._replace(axis=axis).take(numbers)
        if axis >= 0 and numbers.shape[axis] > 1
        else numbers
    )


class Task(NamedTuple):
    places: tuple[int, ...]  # of the group's leaves, among the gradient's
    group: Group
    backend: str
    varied: list[Array] | None  # the scalars, if they vary within a leaf
    extras: tuple[Array, ...]  # the storage's, for `Rows`

    def _only(self, leaves: Leaves) -> Group:
        numbers = dict(zip(self.places, self.group.ids, strict=True))
        ids = tuple(map(numbers.__getitem__, leaves))
        return dataclasses.replace(self.group, ids=ids, leaves=list(leaves.values()))

    def run(self, leaves: Leaves, window: Window | None) -> Leaves:
        group, varied = self._only(leaves), self.varied
        if window and (own := group.own):
            sizes = np.zeros(len(own.seeds.stride), np.int64)
            sizes[list(group.ids)] = [leaf.grad.size for leaf in group.leaves]
            own = own._replace(seeds=own.seeds.skipping(window.starts(sizes)))
            group = dataclasses.replace(group, own=own)
        if window and varied:
            varied = [_piece(x, group.leaves[0].grad.ndim, window) for x in varied]
        dense: Any = functools.partial(dispatch.run, self.backend)
        dense = functools.partial(varying.dense, dense, varied) if varied else dense
        if group.program.storage.scales:
            dense = functools.partial(scaled.run, dense, self.backend)
        are_rows = is_rows(group.leaves[0].grad)
        stepped = rows.run(dense, group, self.extras) if are_rows else dense(group)
        return dict(zip(leaves, stepped, strict=True))

    def obstacle(self, place: int, axis: int) -> str | None:
        program, leaf = self.group.program, self.group.leaves[self.places.index(place)]
        if program.reduces:
            return REDUCES
        return scaled.obstacle(program, leaf, axis) or _needs_whole(self._only({place: leaf}))


def as_work(tasks: list[Task]) -> Work:
    owners = {place: n for n, task in enumerate(tasks) for place in task.places}

    def run(leaves: Leaves, window: Window | None) -> Leaves:
        parts: dict[int, Leaves] = {}
        for place, leaf in leaves.items():
            parts.setdefault(owners[place], {})[place] = leaf
        return {k: x for n, part in parts.items() for k, x in tasks[n].run(part, window).items()}

    leaves = {k: x for task in tasks for k, x in zip(task.places, task.group.leaves, strict=True)}
    return Work(leaves, run, lambda place, axis: tasks[owners[place]].obstacle(place, axis))
