"""Frozen leaves. A state shows which they are, so that a wrapper needs nothing else to tell."""

import functools
from typing import Any

import jax
import optax

from adam_jax._base import names
from adam_jax._base.fields import find
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_trained, zero_update
from adam_jax._storage import first_tree, holds_moments


class FrozenState(optax.MaskedNode):
    """Stands where the moments of a frozen leaf would."""

    __slots__ = ()


def in_state(state: Tree) -> frozenset[str]:
    """Returns the names of the leaves that an optimizer in ``state`` has frozen."""
    return _in_structure(jax.tree.structure(state))


@functools.lru_cache(256)
def _in_structure(tree: Any) -> frozenset[str]:
    found: set[str] = set()
    for _, node in find(tree.unflatten(range(tree.num_leaves)), holds_moments):
        listed = names.listed(first_tree(node))
        found.update(name for name, x in listed if isinstance(x, FrozenState))
    return frozenset(found)


def dropped(tree: Tree, frozen: frozenset[str]) -> Tree:
    """Returns ``tree`` with None for these leaves."""
    return names.mapped(lambda name, x: None if name in frozen else x, tree) if frozen else tree


def filled(grads: Tree, frozen: frozenset[str], params: Tree) -> Tree:
    """Returns ``grads`` with zeros where these leaves have None, which Optax may not take."""
    weights = dict(names.listed(params)) if frozen else {}

    def fill(name: str, grad: Any) -> Any:
        is_missing = grad is None and name in frozen and is_trained(weights.get(name))
        return zero_update(weights[name]) if is_missing else grad

    return names.mapped(fill, grads, gaps=True) if frozen else grads


def zeroed(grads: Tree, frozen: frozenset[str], params: Tree) -> Tree:
    """Returns ``grads`` with zeros for these leaves, for links that know nothing of freezing."""

    def zero(name: str, grad: Any) -> Any:
        return zero_update(grad) if name in frozen and is_trained(grad) else grad

    return names.mapped(zero, filled(grads, frozen, params)) if frozen else grads


def restored(new: Tree, frozen: frozenset[str], old: Tree) -> Tree:
    """Returns the weights ``new`` with these leaves as they are in ``old``."""
    kept = dict(names.listed(old)) if frozen else {}

    def restore(name: str, x: Any) -> Any:
        return kept[name] if name in frozen else x

    return names.mapped(restore, new, gaps=True) if frozen else new
