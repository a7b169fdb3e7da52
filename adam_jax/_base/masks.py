"""Choosing leaves by their path and rank."""

import fnmatch
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import jax

from adam_jax._base import names
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_none


def hits(pattern: str, paths: Iterable[str]) -> set[str]:
    glob = f"*/{names.normal(pattern).strip('/')}/*"
    return {path for path in paths if fnmatch.fnmatchcase(f"/{path}/", glob)}


def matching(argument: str, wanted: Iterable[str], paths: Collection[str]) -> set[str]:
    """Returns the paths that match any of these patterns, each of which has to match one."""
    found = set()
    for pattern in wanted:
        if not (matches := hits(pattern, paths)):
            raise ValueError(
                f"{argument}={pattern!r} matches no weight. Correct it or leave it out; a "
                f"pattern matches whole parts of a path. The paths are: {names.some(paths)}."
            )
        found |= matches
    return found


@dataclass(frozen=True, repr=False)
class _Mask:
    include: tuple[str, ...] | None
    exclude: tuple[str, ...]
    min_rank: int

    def __call__(self, params: Tree) -> Any:
        # A leaf that optax.partition has given to another optimizer still counts as a match.
        paths = [name for name, _ in names.listed(params)]
        if not paths:
            return params  # Optax probes `init` with a tree that has no leaves.
        chosen = set(paths) if self.include is None else matching("include", self.include, paths)
        chosen -= matching("exclude", self.exclude, paths)
        return names.mapped(
            lambda name, x: name in chosen and getattr(x, "ndim", 0) >= self.min_rank, params
        )

    def __repr__(self) -> str:
        return f"mask({', '.join(f'{name}={x!r}' for name, x in vars(self).items() if x)})"


@dataclass(frozen=True, repr=False)
class Paths:
    """A mask of exactly these leaves."""

    paths: frozenset[str]

    def __call__(self, weights: Tree) -> Tree:
        return names.mapped(lambda name, _: name in self.paths, weights)

    def __repr__(self) -> str:
        return f"{min(self.paths)!r}" + f" and {len(self.paths) - 1} more" * (len(self.paths) > 1)


def goes_by_path(key: Any) -> bool:
    """Whether a group's key chooses the same leaves of the gradients as of the weights."""
    return isinstance(key, _Mask | Paths) or not callable(key)


def patterns(argument: str, value: Any) -> tuple[str, ...]:
    found = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"{argument}={value!r} is no pattern. Pass a string or a list of strings.")
    return found


def spread(given: Any, weights: Tree, argument: str = "mask") -> Tree:
    """Returns a bool for each weight, from a prefix of their tree or a function that makes one."""
    # An Equinox module of bools is callable too, so it is the leaves that decide.
    leaves = jax.tree.leaves(given)
    given = given(weights) if leaves and all(map(callable, leaves)) else given
    try:
        return jax.tree.map(
            lambda m, w: jax.tree.map(lambda _: bool(m), w, is_leaf=is_none),
            given,
            weights,
            is_leaf=is_none,
        )
    except ValueError as error:
        raise ValueError(
            f"{argument} does not fit the weights. Give it their tree, with one bool a leaf. "
            f"{error}"
        ) from error


def mask(
    *,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    min_rank: int = 0,
) -> Callable[[Any], Any]:
    """Returns a function from weights to bools, for `adamw`'s ``mask``, a group or Optax.

    A leaf is True if it matches ``include`` (by default all do), does not match ``exclude``, and
    has at least ``min_rank`` axes. A pattern is a shell glob for one or more whole, consecutive
    parts of a path such as ``blocks/0/ln_1/bias``. One that matches no leaf is an error.

    >>> params = {"embed": jnp.ones((4, 2)), "out": {"b": jnp.ones(4), "w": jnp.ones((2, 4))}}
    >>> adam_jax.mask(exclude="emb*", min_rank=2)(params)
    {'embed': False, 'out': {'b': False, 'w': True}}
    """
    if not isinstance(min_rank, int) or min_rank < 0:
        raise ValueError(f"min_rank={min_rank!r} is not a rank. Pass a whole number from 0.")
    included = None if include is None else patterns("include", include)
    return _Mask(included, patterns("exclude", exclude), min_rank)
