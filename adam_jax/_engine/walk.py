"""The only walk over the weights' tree: it pairs up the leaves, and finds the trained ones."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adam_jax._base import fields
from adam_jax._base.names import listed, merged
from adam_jax._base.rows import is_none_or_rows
from adam_jax._base.types import Tree
from adam_jax._leaf.records import Leaf
from adam_jax._numerics.arrays import is_gap, is_trained, zero_update
from adam_jax._storage import checks
from adam_jax._storage.interface import Storage


@functools.lru_cache(64)
def paths(tree: Any) -> list[str]:
    numbered = tree.unflatten(range(tree.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered)]


@functools.lru_cache(64)
def names(tree: Any) -> list[str]:
    return [name for name, x in listed(tree.unflatten(range(tree.num_leaves))) if not is_gap(x)]


def leaf_name(path: str) -> str:
    return f"leaf {path}" if path else "the only leaf"


def field_names(storage: Storage | None = None) -> Leaf:
    return Leaf("gradient", "weight", tuple(storage.arrays) if storage else (), "trace", "residual")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a storage's trained leaves stand. It is static, so checks run only while tracing."""

    tree: Any
    places: tuple[int, ...]  # among the gradient's leaves
    ids: tuple[int, ...]  # among the storage's leaves
    size: int  # the number of those
    decays: tuple[bool, ...]
    owners: tuple[int, ...]  # their parameter groups
    has_trace: bool


class Walk:
    """The gradient's leaves, beside the matching parts of the weights and the state.

    `enter` and `leave` take each storage's leaves through their step, and `finish` ends the walk.
    """

    def __init__(self, trees: Leaf, decays: Tree, owners: Tree) -> None:
        """``trees`` has no stored arrays. The others are trees like the weights, or None."""
        self.tree: Any
        grads, self.tree = jax.tree.flatten(trees.grad, is_leaf=is_none_or_rows)
        self.columns = trees._replace(grad=None).each(self._match, field_names())
        self.columns = self.columns._replace(grad=grads)
        self.decays: list[Any] = (
            [True] * len(grads) if decays is None else self._match(decays, "weight")
        )
        self.owners: list[Any] = (
            [0] * len(grads) if owners is None else self._match(owners, "weight")
        )
        self._entered: list[tuple[Storage, tuple[list[Any], ...]]] = []
        self._left: list[tuple[Layout, Leaf]] = []

    def path(self, place: int) -> str:
        return paths(self.tree)[place]

    def name(self, place: int) -> str:
        return leaf_name(self.path(place))

    def _match(self, tree: Tree, name: str) -> list[Any]:
        try:
            return self.tree.flatten_up_to(tree)
        except ValueError as error:
            what = "params" if name == "weight" else f"the state's {name}"
            raise ValueError(
                f"The gradients and {what} are different trees. Pass the same tree to init and "
                f"update. {error}"
            ) from error

    def enter(
        self, storage: Storage, trees: tuple[Tree, ...], keeps: Sequence[bool]
    ) -> tuple[Layout, Leaf]:
        """Returns a storage's trained leaves, as a list in each place.

        ``keeps`` tells for each parameter group whether its leaves are in this storage.
        """
        # A stored tree may itself be None.
        stored = tuple(map(self._match, trees, storage.arrays))
        self._entered.append((storage, stored))
        grads, field = self.columns.grad, next(iter(storage.arrays), None)
        weights = grads if self.columns.weight is None else self.columns.weight
        places, ids, size = [], [], 0
        for i, (g, held) in enumerate(zip(grads, stored[0] if stored else grads, strict=True)):
            if g is None:
                size += len(jax.tree.leaves(held))
                continue
            if held is None or weights[i] is None:
                what = "weight" if weights[i] is None else f"state in {field}"
                raise ValueError(
                    f"There is a gradient for {self.name(i)}, but no {what}. "
                    "Pass the same tree to init and update."
                )
            if (is_kept := keeps[self.owners[i]]) == is_gap(held):
                raise ValueError(
                    f"The state has {'no ' * is_kept}{field} for {self.name(i)}, so it was made "
                    f"for other groups. {fields.CONVERT}"
                )
            if is_kept and self._is_trained(storage, i, g, held, weights[i]):
                places.append(i)
                ids.append(size)
            size += is_kept
        decays, owners = (tuple([x[i] for i in places]) for x in (self.decays, self.owners))
        has_trace = self.columns.trace is not None
        layout = Layout(self.tree, tuple(places), tuple(ids), size, decays, owners, has_trace)
        columns = self.columns._replace(stored=stored)
        return layout, columns.each(lambda column: [column[i] for i in places])

    def _is_trained(self, storage: Storage, place: int, g: Any, held: Any, weight: Any) -> bool:
        if getattr(g, "dtype", None) == jax.dtypes.float0:
            return False
        if self.columns.weight is not None or not storage.arrays:
            return is_trained(weight)
        path, field = functools.partial(self.path, place), next(iter(storage.arrays))
        return checks.is_trained(storage, field, held, is_trained(g), path)

    def _rebuilt(self, old: list[Any], changes: list[tuple[Layout, list[Any]]]) -> Tree:
        if len(changes[0][1]) == len(old):
            return self.tree.unflatten(changes[0][1])
        new = {i: x for layout, made in changes for i, x in zip(layout.places, made, strict=True)}
        rest = self._no_update if old is self.columns.grad else old.__getitem__
        return self.tree.unflatten(new[i] if i in new else rest(i) for i in range(len(old)))

    def leave(self, layout: Layout, new: Leaf) -> tuple[Tree, ...]:
        """Takes the results for the leaves of each `enter` in turn. Returns the stored trees."""
        pairs = zip(self._entered[len(self._left)][1], new.stored, strict=True)
        self._left.append((layout, new._replace(stored=())))
        return tuple(self._rebuilt(old, [(layout, made)]) for old, made in pairs)

    def finish(self) -> Leaf:
        """Returns the other trees with their trained leaves replaced. ``grad`` has the updates."""
        layouts, results = zip(*self._left, strict=True)

        def tree(_: object, old: list[Any], *made: list[Any]) -> Tree:
            return self._rebuilt(old, list(zip(layouts, made, strict=True)))

        return results[0].each(tree, self.columns, *results)

    def _no_update(self, i: int) -> Tree:
        grad = self.columns.grad[i]
        held = [(storage, stored[0][i] if stored else grad) for storage, stored in self._entered]
        if held[0][1] is not None and self.columns.weight is not None:
            return jax.tree.map(zero_update, self.columns.weight[i])
        zeros = merged(*(jax.tree.map(functools.partial(_zero, x), part) for x, part in held))
        if is_gap(zeros) and grad is not None:
            return zero_update(grad)  # It is frozen.
        return jax.tree.map(lambda x: None if is_gap(x) else x, zeros, is_leaf=is_gap)


def _zero(storage: Storage, x: Any) -> Any:
    """Returns no update for the weight that a storage's first array stands for."""
    encoded = not storage.is_plain and storage.accepts(next(iter(storage.arrays)), x.dtype)
    return jnp.zeros(x.shape) if encoded else zero_update(x)
