"""Choosing leaves by their path and rank."""

import fnmatch
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax._base.types import Tree


def normal(name: str) -> str:
    return name.replace(".", "/")


def path_name(path: tuple) -> str:
    """Returns a leaf's keys, attributes and indices, joined by slashes."""
    return normal(jax.tree_util.keystr(path, simple=True, separator="/"))


def some(names: Iterable[Any]) -> str:
    names = list(map(str, names))
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


@dataclass(frozen=True)
class _Mask:
    include: tuple[str, ...] | None
    exclude: tuple[str, ...]
    min_rank: int

    def __call__(self, params: Tree) -> Any:
        # A leaf that optax.partition has given to another optimizer still counts as a match.
        every = jax.tree.leaves_with_path(params, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
        names = [path_name(path) for path, _ in every]

        def matching(argument: str, patterns: tuple[str, ...]) -> set[str]:
            found = set()
            for pattern in patterns:
                glob = f"*/{normal(pattern).strip('/')}/*"
                hits = {name for name in names if fnmatch.fnmatchcase(f"/{name}/", glob)}
                if not hits:
                    raise ValueError(
                        f"{argument}={pattern!r} matches no weight. Correct it or leave it out; a "
                        f"pattern matches whole parts of a path. The paths are: {some(names)}."
                    )
                found |= hits
            return found

        chosen = set(names) if self.include is None else matching("include", self.include)
        chosen -= matching("exclude", self.exclude)
        return jax.tree.map_with_path(
            lambda path, x: path_name(path) in chosen and jnp.ndim(x) >= self.min_rank, params
        )


def _patterns(argument: str, value: Any) -> tuple[str, ...]:
    patterns = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{argument}={value!r} is no pattern. Pass a string or a list of strings.")
    return patterns


def mask(
    *,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    min_rank: int = 0,
) -> Callable[[Any], Any]:
    """Returns a function from weights to bools, for the ``mask`` of `adamw` or ``optax.masked``.

    A leaf is True if it matches ``include`` (by default all do), does not match ``exclude``, and
    has at least ``min_rank`` axes. A pattern is a shell glob for one or more whole, consecutive
    parts of a path such as ``blocks/0/ln_1/bias``. One that matches no leaf is an error.

    >>> params = {"embed": jnp.ones((4, 2)), "out": {"b": jnp.ones(4), "w": jnp.ones((2, 4))}}
    >>> adam_jax.mask(exclude="emb*", min_rank=2)(params)
    {'embed': False, 'out': {'b': False, 'w': True}}
    """
    if not isinstance(min_rank, int) or min_rank < 0:
        raise ValueError(f"min_rank={min_rank!r} is not a rank. Pass a whole number from 0.")
    included = None if include is None else _patterns("include", include)
    return _Mask(included, _patterns("exclude", exclude), min_rank)
