"""How a model has changed: where each new leaf's part of a state comes from."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._base import masks, names
from adam_jax._base.types import Tree
from adam_jax._engine.rows import replicated
from adam_jax._numerics.arrays import is_gap, on_device, placed_like, reshard
from adam_jax._numerics.tracing import is_traced
from adam_jax._tools.convert.parts import SAME

Shape = tuple[int, ...]


def _placed(x: Array, like: Array) -> Array:
    if is_traced(x) or is_traced(like):
        return reshard(x, like)
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x


class Source(NamedTuple):
    olds: tuple[str, ...]
    stacks: bool = False
    layer: int | None = None  # of the old leaf
    picks: tuple[tuple[int, np.ndarray], ...] = ()  # on an axis, each entry's old index or -1

    @property
    def is_whole(self) -> bool:
        return not (self.stacks or self.picks) and self.layer is None

    @property
    def has_new(self) -> bool:
        return any((indices < 0).any() for _, indices in self.picks)

    def gathered(self, get: Callable[[str], Any], rank: int) -> tuple[Array, np.ndarray]:
        """Returns the new leaf's array, and where that is right. An axis of 1 stands for all."""
        old_rank = rank - self.stacks + (self.layer is not None)
        parts = [replicated(on_device(jnp.asarray(get(name)))) for name in self.olds]
        parts = [jnp.expand_dims(x, range(old_rank - x.ndim)) for x in parts]
        x = jnp.stack(jnp.broadcast_arrays(*parts)) if self.stacks else parts[0]
        x = x if self.layer is None else x[min(self.layer, len(x) - 1)]
        is_old = np.ones((1,) * rank, bool)
        for axis, indices in self.picks:
            x = jnp.take(x, indices, axis, mode="clip") if x.shape[axis] > 1 else x
            is_old = (
                np.take(is_old, indices, axis, mode="clip") if is_old.shape[axis] > 1 else is_old
            )
            if (indices < 0).any():
                is_old = is_old & np.expand_dims(
                    indices >= 0, [i for i in range(rank) if i != axis]
                )
        return x, is_old

    def filled(self, get: Callable[[str], Any], fresh: Array) -> Array:
        """Returns a new array like ``fresh``, which gives the entries that have no old one."""
        if self.is_whole:
            return placed_like(jnp.array(get(self.olds[0]), fresh.dtype, copy=True), fresh)
        (x, is_old), near = self.gathered(get, fresh.ndim), on_device(fresh)
        x = _placed(jnp.broadcast_to(x.astype(fresh.dtype), fresh.shape), near)
        return placed_like(jnp.where(is_old, x, near), fresh)


class _Move(NamedTuple):
    old: str
    new: str

    @classmethod
    def checked(cls, old: Any, new: Any) -> "_Move":
        if not all(isinstance(x, str) and x.count("*") < 2 for x in (old, new)):
            raise TypeError(
                f"moved has {old!r}: {new!r}. Give it parts of paths, each with at most one * for "
                'the number of a layer, as in {"dec": "decoder", "h/*": "blocks"}.'
            )
        return cls(*(names.normal(x).strip("/") for x in (old, new)))

    def match(self, name: str) -> re.Match | None:
        if self.old.partition("*")[0] not in name:
            return None  # This is quick, where each leaf has a key of its own.
        pattern = r"(\d+)".join(map(re.escape, self.old.split("*")))
        return re.search(f"/{pattern}/", f"/{name}/")

    def target(self, found: re.Match, number: object) -> str:
        parts = (
            found.string[: found.start()],
            self.new.replace("*", str(number)),
            found.string[found.end() :],
        )
        return "/".join(filter(None, (x.strip("/") for x in parts)))


def _indices(pattern: str, given: Any) -> np.ndarray:
    indices = np.asarray(given)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise TypeError(
            f"rows[{pattern!r}] is {given!r}. Pass whole numbers: the old index of each new row."
        )
    return indices.astype(np.int64)


class Edits:
    """The arguments of `convert_state` that tell of a changed model."""

    def __init__(
        self, weights: Iterable[str], moved: Any, rows: Any, reset: Any, dropped: Any
    ) -> None:
        for argument, given in ("moved", moved), ("rows", rows):
            if not isinstance(given, Mapping | None):
                raise TypeError(f"{argument}={given!r} is not understood. Pass a dict.")
        self.weights, self.seen = dict.fromkeys(weights), dict[str, None]()
        self.lost: set[str] = set()
        self.moves = [_Move.checked(*x) for x in (moved or {}).items()]
        self.reset = masks.matching("reset", masks.patterns("reset", reset), self.weights)
        self.dropped = masks.patterns("dropped", dropped)
        self.rows = {
            name: _indices(pattern, rows[pattern])
            for pattern in reversed(masks.patterns("rows", list(rows or ())))
            for name in masks.matching("A key of rows", [pattern], self.weights)
        }

    def __bool__(self) -> bool:
        return bool(self.moves or self.reset or self.dropped or self.rows)

    def check_all_matched(self) -> None:
        for pattern in self.dropped:
            if not masks.matching("dropped", [pattern], self.seen) & self.lost:
                raise ValueError(
                    f"dropped={pattern!r} matches only leaves that params still has. To start "
                    "those anew, pass reset."
                )
        if idle := [move.old for move in self.moves if not any(map(move.match, self.seen))]:
            raise ValueError(
                f"moved has {idle[0]!r}, which matches no old path. Its keys are old, and its "
                f"values new. The old paths are: {names.some(self.seen)}."
            )

    def _may_go(self, name: str) -> bool:
        return any(masks.hits(pattern, [name]) for pattern in self.dropped)

    def _lose(self, why: str, name: str, *aliases: str) -> None:
        if not any(map(self._may_go, (name, *aliases))):
            raise _gone(name, why)
        self.seen |= dict.fromkeys(aliases)
        self.lost |= {name, *aliases}

    def _moved(self, name: str, shape: Shape) -> Iterable[tuple[str, int | None, int | None]]:
        """Yields an old leaf's new names, with its layer there and the layer of it that goes."""
        move, found = next(((x, m) for x in self.moves if (m := x.match(name))), (None, None))
        if not (move and found):
            yield name, None, None
        elif "*" in move.old:
            yield move.target(found, found[1]), None if "*" in move.new else int(found[1]), None
        elif "*" in move.new and shape:
            yield from ((move.target(found, i), None, i) for i in range(shape[0]))
        else:
            yield move.target(found, "*"), None, None

    def plan(self, old: Mapping[str, Shape | None], new: Mapping[str, Shape]) -> dict[str, Source]:
        """Returns the sources of the new leaves that have any. An old gap has None for a shape."""
        arrivals: dict[str, dict[int | None, tuple[str, int | None]]] = {}
        self.seen |= dict.fromkeys(old)
        self.lost |= old.keys() - self.weights.keys()
        # Where two leaves want one place, the one that may be dropped comes second.
        for name in sorted(old, key=self._may_go):
            for target, place, layer in (
                () if (shape := old[name]) is None else self._moved(name, shape)
            ):
                others, height = arrivals.get(target, {}), (*new.get(target, [math.inf]), 0)[0]
                if target not in self.weights:
                    self._lose(
                        f"params has no {names.shown(target)}",
                        name,
                        *[target] * (layer is not None),
                    )
                elif place in others or (others and None in (place, *others)):
                    self._lose(f"{next(iter(others.values()))[0]} also goes to {target}", name)
                elif place is not None and place >= height and target not in self.rows:
                    self._lose(f"{target} has only {height} layers, counted from 0", name)
                else:
                    arrivals[target] = others | {place: (name, layer)}
        wanted = arrivals.keys() & new.keys() - self.reset
        return {name: self._source(name, arrivals[name], old, new[name]) for name in wanted}

    def _source(self, name: str, arrivals: dict, old: Mapping[str, Any], wanted: Shape) -> Source:
        places = sorted(arrivals)
        olds, layer = tuple(arrivals[place][0] for place in places), arrivals[places[0]][1]
        source, shape = Source(olds, None not in arrivals, layer), old[olds[0]][layer is not None :]
        if source.stacks:
            if odd := [x for x in olds if old[x] != shape]:
                raise ValueError(f"{olds[0]} and {odd[0]} differ in shape, so they cannot stack.")
            order = np.full(max(*wanted[:1], 0, places[-1] + 1), -1)
            order[places] = range(len(places))
            source, shape = source._replace(picks=((0, order),)), (len(order), *shape)
        if name not in self.rows and shape == wanted:
            return source
        given = ""
        if (indices := self.rows.get(name)) is not None:
            given = f", and rows has {len(indices)} indices for it"
            for axis, size in enumerate(shape):
                if (*shape[:axis], len(indices), *shape[axis + 1 :]) == wanted:
                    inside = np.where((indices >= 0) & (indices < size), indices, -1)
                    return source._replace(picks=(*source.picks, (axis, inside)))
        raise ValueError(
            f"The state has the shape {shape} for {names.shown(name)}, which is now {wanted}"
            f"{given}. {SAME} Or give each row's old index in rows, or name the leaf in reset."
        )

    def carried(self, old: Mapping[str, Any], fresh: Tree) -> Tree:
        """Returns a tree like the weights, from an old one's leaves and gaps by name."""
        new = names.leaves(fresh)
        # A flag for each leaf, as optax.zero_nans keeps, tells only of the latest step.
        if all(jnp.result_type(x) == np.bool_ and not jnp.ndim(x) for x in new.values()) and self:
            return fresh
        shapes = {name: None if is_gap(x) else jnp.shape(x) for name, x in old.items()}
        sources = self.plan(shapes, {name: jnp.shape(x) for name, x in new.items()})

        def leaf(name: str, x: Any) -> Any:
            return sources[name].filled(old.__getitem__, jnp.asarray(x)) if name in sources else x

        return names.mapped(leaf, fresh)


def _gone(name: str, why: str) -> ValueError:
    return ValueError(
        f"The state has a part for {names.shown(name)}, which would be lost: {why}. {SAME} Or say "
        "where it went in moved, or name it in dropped."
    )
