"""The optimizer that does what a PyTorch optimizer's groups do."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from adam_jax._base import names
from adam_jax._base.masks import Paths
from adam_jax._base.types import Tree
from adam_jax._rules.adam import adam, adamw
from adam_jax._rules.amsgrad import amsgrad
from adam_jax._tools.pytorch.layout import Piece
from adam_jax._tools.pytorch.names import Entry
from adam_jax._wrappers.stepping import chain

# For each leaf, its pieces, each with its parameter if the optimizer holds that.
Leaves = dict[str, list[tuple[Piece, Entry | None]]]


class Rate(NamedTuple):
    base: Any  # a number or a schedule
    scale: float = 1.0


@dataclass(frozen=True)
class _Rates:
    """A schedule of one rate, or of an array with a rate for each layer."""

    rates: tuple[Rate, ...]
    shape: tuple[int, ...] = ()

    def __call__(self, count: Any) -> Any:
        now = [scale * (base(count) if callable(base) else base) for base, scale in self.rates]
        return jnp.array(now, float).reshape(self.shape)


def rates(groups: list[Any], entries: list[Entry], given: Any, factor: Any) -> list[Rate]:
    """Returns each group's learning rate."""
    if factor is not None:
        if given is not None or not callable(factor):
            raise ValueError(
                f"lr_factor={factor!r} takes a schedule, and no learning_rate with it."
            )
        first = [float(group.get("initial_lr", group["lr"])) for group in groups]
        largest = _Rates((Rate(factor, max(first)),))
        return [Rate(largest, x / (max(first) or 1)) for x in first]
    if given is None:
        return [Rate(float(group["lr"])) for group in groups]
    if isinstance(given, list | tuple):
        if len(given) != len(groups):
            raise ValueError(
                f"learning_rate has {len(given)} entries for {len(groups)} groups. Pass one for "
                "each, in the order of param_groups."
            )
        return list(map(Rate, given))
    for key in "initial_lr", "lr":
        found = {entry.group: float(groups[entry.group].get(key, 0)) for entry in entries}
        if len(set(found.values())) > 1:
            raise ValueError(
                f"learning_rate would give all groups one rate, but their {key} is "
                f"{names.some(found.values())}. Pass a list, with a rate or schedule for each, or "
                "lr_factor, a schedule that multiplies each of those."
            )
    return [Rate(given)] * len(groups)


class _Kind(NamedTuple):
    """What no parameter group here can set."""

    amsgrad: bool
    maximize: bool
    decoupled: bool


def _fixed(group: Mapping[str, Any], decoupled: bool | None) -> dict[str, Any]:
    decoupled = group.get("decoupled_weight_decay") if decoupled is None else decoupled
    if decoupled is None and group["weight_decay"]:
        raise ValueError(
            f"The state_dict has weight_decay={group['weight_decay']} and does not say of which "
            "kind. Pass decoupled=True if it is AdamW's, or decoupled=False if it is Adam's."
        )
    kind = _Kind(bool(group["amsgrad"]), bool(group.get("maximize")), bool(decoupled))
    numbers = *group["betas"], group["eps"], group["weight_decay"]
    return dict(
        zip(("b1", "b2", "eps", "weight_decay"), map(float, numbers), strict=True), kind=kind
    )


def _settings(
    pieces: list[tuple[Piece, Entry | None]], fixed: list[dict], each: list[Rate], steps: int
) -> dict[str, Any]:
    """Returns one leaf's settings. A layer that PyTorch does not train has a rate of 0."""
    first, *others = (entry for _, entry in pieces if entry)
    for entry in others:
        if (a := fixed[first.group]) != (b := fixed[entry.group]):
            raise ValueError(
                f"{first.name} and {entry.name} are layers of one leaf, which can differ only in "
                f"their rates, but they have {a} and {b}. Unstack them, or make those agree."
            )
    own, base = fixed[first.group] | {"counts": "shared"}, each[first.group].base
    if any(entry.steps != steps for entry in (first, *others)):
        own["counts"] = "row" if any(x.steps != first.steps for x in others) else "leaf"
    layers = tuple(each[e.group] if e and not e.is_frozen else Rate(base, 0.0) for _, e in pieces)
    bases, scales = (np.array(x, object) for x in zip(*layers, strict=True))
    shape = (len(layers), *[1] * len(pieces[0][0].shape))
    if any(x != base for x in bases):
        if any(map(callable, bases)):
            return own | {"learning_rate": 1.0, "lr_scale": _Rates(layers, shape)}
        base, scales = max(bases), scales * bases / max(bases)
    scale = scales[0] if len(set(scales)) == 1 else scales.astype(float).reshape(shape)
    return own | {"learning_rate": base, "lr_scale": scale}


def _one(kind: _Kind, leaves: dict[str, dict], frozen: set[str], options: dict[str, Any]) -> Any:
    """Returns the optimizer for leaves of one kind."""
    decays = {path: own["weight_decay"] for path, own in leaves.items() if own["weight_decay"]}
    mask = Paths(frozenset(decays)) if 0 < len(decays) < len(leaves) else None
    links = [optax.scale(-1.0)] if kind.maximize else []
    base = next(iter(leaves.values())) | {"weight_decay": next(iter(decays.values()), 0.0)}
    base |= {"lr_scale": 1.0, "counts": "shared"}
    for value in () if kind.decoupled else sorted(set(decays.values())):
        paths = frozenset(path for path in decays if decays[path] == value)
        links.append(
            optax.add_decayed_weights(value, None if paths == leaves.keys() else Paths(paths))
        )
    alike: dict[Any, tuple[dict, list[str]]] = {}
    for path, own in leaves.items():
        same = {*options, *["weight_decay"] * (path not in decays or not kind.decoupled)}
        if own := {n: x for n, x in own.items() if n not in same and (np.ndim(x) or x != base[n])}:
            key = tuple(
                (n, (x.shape, x.tobytes()) if np.ndim(x) else repr(x)) for n, x in own.items()
            )
            alike.setdefault(key, (own, []))[1].append(path)
    groups = {Paths(frozenset(paths)): own for own, paths in alike.values()}
    groups |= {Paths(frozenset(frozen)): {"frozen": True}} if frozen else {}
    if groups and options.get("groups"):
        raise ValueError(
            "groups would hide those that PyTorch's own settings need. Build the whole optimizer, "
            "and pass wrap=lambda _: tx."
        )
    arguments = {name: base[name] for name in ("learning_rate", "b1", "b2", "eps")}
    arguments |= {"weight_decay": base["weight_decay"], "mask": mask} if kind.decoupled else {}
    arguments |= {"convention": "pytorch"} if kind.amsgrad else {}
    make: Any = amsgrad if kind.amsgrad else adamw if kind.decoupled else adam
    tx = make(**arguments | options | ({"groups": groups} if groups else {}))
    return chain(*links, tx) if links else tx


def optimizer(
    groups: list[Any],
    leaves: Leaves,
    each: list[Rate],
    steps: int,
    decoupled: bool | None,
    options: dict[str, Any],
) -> Any:
    """Returns one optimizer with groups, or a partition where PyTorch's differ in their rule."""
    fixed = [_fixed(group, decoupled) for group in groups]
    kinds: dict[_Kind, dict[str, dict]] = collections.defaultdict(dict)
    frozen = {path for path, pieces in leaves.items() if not any(entry for _, entry in pieces)}
    for path in (path for path in leaves if path not in frozen):
        own = _settings(leaves[path], fixed, each, steps)
        kinds[own.pop("kind")][path] = own
    parts = {
        str(i): _one(kind, own, set() if i else frozen, options)
        for i, (kind, own) in enumerate(kinds.items())
    }
    labels = {path: str(i) for i, own in enumerate(kinds.values()) for path in own}

    def labelled(weights: Tree) -> Tree:
        return names.mapped(lambda name, _: labels.get(name, "0"), weights)

    return parts["0"] if len(parts) == 1 else optax.partition(parts, labelled)
