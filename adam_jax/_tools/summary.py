"""A table of an optimizer's parameter groups."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from adam_jax._base import names
from adam_jax._base.types import Tree
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.state import is_moments
from adam_jax._numerics.arrays import is_trained
from adam_jax._streams.graph import size_of
from adam_jax._tools.convert import moments, parts
from adam_jax._tools.convert.parts import Part
from adam_jax._tools.neighbours import outline_of


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def bytes_text(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.4g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _value(x: Any) -> str:
    if callable(x):
        return "schedule"
    return f"array{np.shape(x)}" if np.ndim(x) else f"{float(x):g}"


def _settings(optimizer: Optimizer, owner: int) -> str:
    if (recipe := optimizer.form.recipes[owner]) is None:
        return "frozen"
    settings, program = optimizer.form.settings_of(owner), recipe.program
    numbers = {"learning_rate": settings.learning_rate, "lr_scale": settings.lr_scale}
    numbers |= {x.keyword: getattr(settings.rule, x.name) for x in program.rule.hypers}
    numbers |= {"weight_decay": settings.weight_decay, "momentum": settings.momentum}
    options = {"storage": program.storage.name, "rounding": program.weights.name}
    options |= {
        name: str(x) for name, x in program.storage.dtypes._asdict().items() if x is not None
    }
    options |= {
        "counts": recipe.counts != "shared" and str(recipe.counts),
        "cautious": program.cautious,
    }
    options |= {"independent_decay": recipe.independent_decay}
    shown = {name: _value(x) for name, x in numbers.items() if x is not None}
    return ", ".join(f"{name}={x}" for name, x in (shown | options).items() if x)


def leaves_text(paths: list[str]) -> str:
    """Lists the layers of a model once, with a * for their numbers."""
    alike = collections.defaultdict(list)
    for path in paths:
        alike["/".join("*" if x.isdigit() else x for x in path.split("/"))].append(path)
    listed = [f"{key} ({len(x)})" if x[1:] else names.shown(x[0]) for key, x in alike.items()]
    return names.some(listed)


def _state_bytes(state: Tree) -> collections.Counter[str]:
    """Returns the bytes in each tree of a state, by the names of its leaves."""
    total: collections.Counter[str] = collections.Counter()
    for part in parts.parts(state):
        if is_moments(part.core):
            total.update(
                {n: sum(map(size_of, x.stored)) for n, x in moments.inventory(part).items()}
            )
        elif hasattr(part.own, "_fields"):
            for field in part.own:
                total.update(
                    {n: size_of(x) for n, x in names.leaves(field).items() if n or x.shape}
                )
    return total


def _groups(found: Part, state: Tree, params: Tree) -> Iterator[tuple[str, str, list[str]]]:
    optimizer = found.own
    owners = names.leaves(optimizer.form.owners(params))
    held = [x for x in parts.parts(state) if found.holds(x) and is_moments(x.core)]
    # Under optax.partition, the other optimizers' leaves are plain gaps.
    mine = {n for x in held for n, kept in moments.paths(x) if type(kept) is not optax.MaskedNode}
    members = collections.defaultdict(list)
    for name, weight in names.leaves(params).items():
        if name in mine and is_trained(weight):
            members[owners.get(name, 0)].append(name)
    chosen = {n: n if x.parent is None else x.parent for n, x in enumerate(optimizer.groups, 1)}
    for owner in sorted(members, key=lambda owner: (chosen.get(owner) or math.inf, owner)):
        number, rest = chosen.get(owner, 0), "the rest" if any(chosen.values()) else "all"
        key = repr(optimizer.groups[number - 1].key) if number else rest
        key += "" if number == owner else " (vectors and small leaves)"
        yield key, _settings(optimizer, owner), members[owner]


def summary(tx: optax.GradientTransformation, params: Tree) -> str:
    """Returns each group's leaves, settings and bytes of state, as text to print.

    It needs only the weights' shapes. A group's bytes include those that wrappers keep for it.

    >>> tx = adam_jax.adamnc(groups={"b": {"frozen": True}})
    >>> print(adam_jax.summary(tx, {"w": jnp.ones((10, 25)), "b": jnp.ones(25)}))
    'b': 1 leaf, 25 weights, 0 B of state
      frozen
      b
    the rest: 1 leaf, 250 weights, 2 kB of state
      learning_rate=0.001, b1=0.9, eps=1e-08, eps_root=0, storage=float, rounding=stochastic
      w
    in all: 275 weights in 1.1 kB, and 2.004 kB of state
    """
    # An Equinox model also has functions for leaves.
    params = jax.tree.map(lambda x: x if hasattr(x, "dtype") or is_trained(x) else None, params)
    params, state = jax.eval_shape(lambda params: (params, tx.init(params)), params)
    weights, used, lines = names.leaves(params), _state_bytes(state), []
    for found in parts.optimizers(outline_of(tx)):
        for key, settings, paths in _groups(found, state, params):
            leaves = f"{len(paths)} {'leaves' if paths[1:] else 'leaf'}"
            count, size = sum(weights[x].size for x in paths), sum(used[x] for x in paths)
            lines += [f"{key}: {leaves}, {count:,} weights, {bytes_text(size)} of state"]
            lines += [f"  {settings}", f"  {leaves_text(paths)}"]
    count = sum(x.size for x in weights.values())
    sizes = [bytes_text(sum(map(size_of, jax.tree.leaves(x)))) for x in (params, state)]
    lines += [f"in all: {count:,} weights in {sizes[0]}, and {sizes[1]} of state"]
    return _Text("\n".join(lines))
