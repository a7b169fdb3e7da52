"""The only walk over the weights' tree: it pairs up the leaves, and finds the trained ones."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from adam_jax._base.rows import is_none_or_rows
from adam_jax._base.types import Tree
from adam_jax._leaf.records import Leaf
from adam_jax._numerics.arrays import is_none, is_trained, zero_update
from adam_jax._storage import checks
from adam_jax._storage.interface import Storage


def paths(tree: Any) -> list[str]:
    numbered = tree.unflatten(range(tree.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered)]


def leaf_name(path: str) -> str:
    return f"leaf {path}" if path else "the only leaf"


def field_names(storage: Storage) -> Leaf:
    return Leaf("gradient", "weight", tuple(storage.arrays), "trace", "residual")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the trained leaves stand. It is static, so the checks run only while tracing."""

    tree: Any
    places: tuple[int, ...]  # among the gradient's leaves
    ids: tuple[int, ...]  # among the state's leaves
    size: int  # the number of the state's leaves
    decays: tuple[bool, ...]


class Walk:
    """The gradient's leaves, beside the matching parts of the weights and the state."""

    def __init__(self, trees: Leaf, storage: Storage, mask: Tree) -> None:
        self.tree: Any
        self.storage, self.names = storage, field_names(storage)
        grads, self.tree = jax.tree.flatten(trees.grad, is_leaf=is_none_or_rows)
        # A stored tree may itself be None.
        stored = tuple(map(self._match, trees.stored, self.names.stored))
        rest = trees._replace(grad=None, stored=()).each(self._match, self.names)
        self.columns = rest._replace(grad=grads, stored=stored)
        self.held = self.columns.stored[0] if trees.stored else grads
        weights = grads if self.columns.weight is None else self.columns.weight
        places, ids, size = [], [], 0
        for i, (g, held, weight) in enumerate(zip(grads, self.held, weights, strict=True)):
            if g is None:
                size += len(jax.tree.leaves(held))
                continue
            if held is None or weight is None:
                what = "weight" if weight is None else f"state in {self.names.stored[0]}"
                raise ValueError(
                    f"There is a gradient for {self.name(i)}, but no {what}. "
                    "Pass the same tree to init and update."
                )
            if self._is_trained(i, g, held, weight):
                places.append(i)
                ids.append(size)
            size += 1
        decays = self._decays(mask) if mask is not None else [True] * len(grads)
        chosen = tuple(decays[i] for i in places)
        self.layout = Layout(self.tree, tuple(places), tuple(ids), size, chosen)

    def path(self, place: int) -> str:
        return paths(self.tree)[place]

    def name(self, place: int) -> str:
        return leaf_name(self.path(place))

    def _is_trained(self, place: int, g: Any, held: Any, weight: Any) -> bool:
        if getattr(g, "dtype", None) == jax.dtypes.float0:
            return False
        if self.columns.weight is not None or not self.names.stored:
            return is_trained(weight)
        path = functools.partial(self.path, place)
        return checks.is_trained(self.storage, self.names.stored[0], held, is_trained(g), path)

    def _match(self, tree: Tree, name: str) -> list[Any]:
        try:
            return self.tree.flatten_up_to(tree)
        except ValueError as error:
            what = "params" if name == self.names.weight else f"the state's {name}"
            raise ValueError(
                f"The gradients and {what} are different trees. Pass the same tree to init and "
                f"update. {error}"
            ) from error

    def _decays(self, mask: Tree) -> list[bool]:
        """Spreads a mask, which may be a prefix of the tree, over the leaves."""
        weights = self.tree.unflatten(self.columns.weight or self.held)
        try:
            spread = jax.tree.map(
                lambda m, w: jax.tree.map(lambda _: bool(m), w, is_leaf=is_none),
                mask,
                weights,
                is_leaf=is_none,
            )
        except ValueError as error:
            raise ValueError(
                f"mask does not fit the weights. Give it their tree, with one bool a leaf. {error}"
            ) from error
        return self.tree.flatten_up_to(spread)

    def trained(self) -> Leaf:
        """Returns the trained leaves, as a list in each place."""
        return self.columns.each(lambda column: [column[i] for i in self.layout.places])

    def rebuild(self, new: Leaf) -> Leaf:
        """Returns the trees with their trained leaves replaced. ``grad`` has the updates."""

        def tree(column: list[Any], old: list[Any]) -> Tree:
            if len(column) == len(old):
                return self.tree.unflatten(column)
            replaced = dict(zip(self.layout.places, column, strict=True))
            rest = self._no_update if old is self.columns.grad else old.__getitem__
            return self.tree.unflatten(
                replaced[i] if i in replaced else rest(i) for i in range(len(old))
            )

        return new.each(tree, self.columns)

    def _no_update(self, i: int) -> Tree:
        def from_state(x: Any) -> Any:
            encoded = not self.storage.is_plain and self.storage.accepts(
                self.names.stored[0], x.dtype
            )
            return jnp.zeros(x.shape) if encoded else zero_update(x)

        if self.held[i] is not None and self.columns.weight is not None:
            return jax.tree.map(zero_update, self.columns.weight[i])
        return jax.tree.map(from_state, self.held[i])
