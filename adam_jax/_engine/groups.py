"""Parameter groups: which leaves get other settings than the optimizer's own."""

import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from adam_jax._base import masks, names
from adam_jax._base.types import Tree
from adam_jax._engine.settings import Recipe, Settings
from adam_jax._numerics.arrays import is_gap, is_trained

Groups = Mapping[Any, Mapping[str, Any]]


class ParamGroup(NamedTuple):
    key: Any  # a pattern, a tuple of them, or a mask
    recipe: Recipe | None  # None if it is frozen
    settings: Settings  # only those that it sets
    # With this, it has no leaves by its key, but those that the storage of that owner leaves over.
    parent: int | None = None


def listed(groups: object, settable: Collection[str]) -> list[tuple[Any, Mapping[str, Any]]]:
    """Returns the option ``groups`` in its order, once its form is checked."""
    example = 'a dict such as {"embed": {"lr_scale": 10}}'
    if not isinstance(groups, Mapping | None):
        raise TypeError(f"groups={groups!r} is not understood. Pass {example}.")
    for key, given in (groups or {}).items():
        if not callable(key):
            masks.patterns("The group's key", key)
        if not isinstance(given, Mapping):
            raise TypeError(f"The group {key!r} is given {given!r}. Make groups {example}.")
        if unknown := [name for name in given if name not in settable]:
            raise TypeError(
                f"The group {key!r} sets {unknown[0]!r}, which no group of this optimizer can. "
                f"Choose from {', '.join(settable)}, or use optax.partition."
            )
    return list((groups or {}).items())


def owners(groups: tuple[ParamGroup, ...], recipes: tuple[Any, ...], weights: Tree) -> Tree:
    """Returns each leaf's group, counted from 1. The leaves that none of them takes have 0."""
    leaves, tree = jax.tree.flatten(weights)
    types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", bool)) for x in leaves)
    keys = tuple(group.key for group in groups if group.parent is None)
    heirs = tuple(
        (group.parent, recipes[group.parent].program.storage, number)
        for number, group in enumerate(groups, 1)
        if group.parent is not None
    )
    return _owners(keys, heirs, tree, types)


def _chosen(key: Hashable, weights: Tree, every: Mapping[str, Any]) -> set[str]:
    """A gap counts too: under ``optax.partition``, it stands for another optimizer's leaf."""
    if isinstance(key, masks.Paths):
        return {name for name in key.paths if name in every}
    if not callable(key):
        return masks.matching("The group's key", masks.patterns("key", key), every)
    flags = names.listed(masks.spread(key, weights, f"The group's key {key!r}"))
    return {name for name, flag in flags if is_gap(flag) or flag}


@functools.lru_cache(256)
def _owners(keys: tuple[Hashable, ...], heirs: tuple, tree: Any, types: tuple) -> Tree:
    weights = tree.unflatten(
        jax.ShapeDtypeStruct(shape, np.dtype(bool) if dtype == jax.dtypes.float0 else dtype)
        for shape, dtype in types
    )
    every, found = dict(names.listed(weights)), dict[str, int]()
    # Optax probes `init` with a tree that has no leaves.
    for number, key in enumerate(keys if types else (), 1):
        chosen = _chosen(key, weights, every)
        if key != "*" and chosen <= found.keys():
            remedy = "The first match wins, so move it ahead" if chosen else "Correct it"
            raise ValueError(
                f"The group {key!r} gets no weight. {remedy}, or leave it out. The paths are: "
                f"{names.some(every)}."
            )
        found |= dict.fromkeys((name for name in chosen if name not in found), number)

    def owner(name: str, x: Any) -> int:
        chosen = found.get(name, 0)
        for parent, storage, heir in heirs:
            if parent == chosen and not (is_trained(x) and storage.takes(x.shape)):
                return heir
        return chosen

    return names.mapped(owner, weights)
