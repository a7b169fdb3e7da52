"""Moving a run from PyTorch's Adam and AdamW, without importing torch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax._base.types import Tree
from adam_jax._rules.adam import adam, adamw
from adam_jax._rules.amsgrad import amsgrad
from adam_jax._storage import holds_moments
from adam_jax._tools import masks
from adam_jax._tools.convert.state import convert_state
from adam_jax._tools.pytorch.names import SLOTS, Entry, Names, Transposed, pair_up
from adam_jax._wrappers.stepping import chain

_LAYOUT = ("storage", "mu_dtype", "nu_dtype")


def _is_decoupled(group: Mapping[str, Any], decoupled: bool | None) -> bool:
    decoupled = group.get("decoupled_weight_decay") if decoupled is None else decoupled
    if decoupled is None and group["weight_decay"]:
        raise ValueError(
            f"The state_dict has weight_decay={group['weight_decay']} and does not say of which "
            "kind. Pass decoupled=True if it is AdamW's, or decoupled=False if it is Adam's."
        )
    return bool(decoupled)


def _rates(groups: list[Any], entries: list[Entry], given: Any) -> list[Any]:
    """Returns each group's learning rate."""
    if given is None:
        return [float(group["lr"]) for group in groups]
    if isinstance(given, list | tuple):
        if len(given) != len(groups):
            raise ValueError(
                f"learning_rate has {len(given)} entries for {len(groups)} groups. Pass one for "
                "each, in the order of param_groups."
            )
        return list(given)
    for key in "initial_lr", "lr":
        found = {entry.group: float(groups[entry.group].get(key, 0)) for entry in entries}
        if len(set(found.values())) > 1:
            raise ValueError(
                f"learning_rate would give all groups one rate, but their {key} is "
                f"{masks.some(found.values())}. Pass a list, with a rate or schedule for each."
            )
    return [given] * len(groups)


def _build(settings: dict[str, Any], decay: float, mask: Tree, options: dict[str, Any]) -> Any:
    arguments = {name: settings[name] for name in ("b1", "b2", "eps")} | options
    arguments["learning_rate"] = settings["learning_rate"]
    links = [optax.scale(-1.0)] if settings["maximize"] else []
    if settings["decoupled"]:
        arguments = {"weight_decay": decay, "mask": mask} | arguments
    elif decay:
        links.append(optax.add_decayed_weights(decay, mask))
    if settings["amsgrad"]:
        arguments.setdefault("convention", "pytorch")
        tx = amsgrad(**arguments)
    else:
        tx = (adamw if settings["decoupled"] else adam)(**arguments)
    return chain(*links, tx) if links else tx


def _optimizer(
    groups: list[Any],
    entries: list[Entry],
    frozen: list[str],
    decoupled: bool | None,
    options: dict[str, Any],
) -> Any:
    """Returns one optimizer, or one for each set of groups that differ in more than no decay."""
    kinds: list[list[Any]] = []  # settings, decay
    labels, decays = dict.fromkeys(frozen, "frozen"), {}
    rates = _rates(groups, entries, options.get("learning_rate"))
    for entry in entries:
        group = groups[entry.group]
        settings = {
            "learning_rate": rates[entry.group],
            # Under a scheduler, rates that are equal now need not stay so.
            "initial_lr": float(group.get("initial_lr", 0)),
            "b1": float(group["betas"][0]),
            "b2": float(group["betas"][1]),
            "eps": float(group["eps"]),
            "amsgrad": bool(group["amsgrad"]),
            "maximize": bool(group.get("maximize")),
            "decoupled": _is_decoupled(group, decoupled),
        }
        decay = float(group["weight_decay"])
        same = (k for k in kinds if k[0] == settings and (decay == k[1] or not decay * k[1]))
        if (kind := next(same, None)) is None:
            kinds.append(kind := [settings, decay])
        kind[1] = kind[1] or decay
        labels[entry.path], decays[entry.path] = str(kinds.index(kind)), bool(decay)

    def by_path(values: dict[str, Any], default: Any) -> Callable[[Any], Any]:
        return lambda tree: jax.tree.map_with_path(
            lambda path, _: values.get(masks.path_name(path), default), tree
        )

    mask = by_path(decays, False) if len(set(decays.values())) > 1 else None
    parts = {str(i): _build(s, decay, mask, options) for i, (s, decay) in enumerate(kinds)}
    if frozen:
        parts["frozen"] = optax.set_to_zero()
    return parts["0"] if len(parts) == 1 else optax.partition(parts, by_path(labels, "0"))


def _steps(entries: Iterable[Entry]) -> int:
    counts = {int(float(entry.read("step"))): entry.name for entry in entries}
    if len(counts) > 1:
        found = masks.some(f"{name} is at step {n}" for n, name in counts.items())
        raise ValueError(
            f"One count serves all weights here, but {found}. Convert each set on its own."
        )
    return next(iter(counts))


def from_pytorch(
    state_dict: Any,
    params: Tree,
    names: Names,
    transposed: Transposed = (),
    *,
    decoupled: bool | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Returns ``(tx, state)`` that carry on from a PyTorch Adam's or AdamW's ``state_dict``.

    Args:
        state_dict: Or the optimizer itself, whose weights then serve to check the pairing.
        params: The weights, already converted.
        names: From each PyTorch parameter's name to its path in ``params``, such as
            ``"layer/kernel"``; or a list, if the two are the same. If the ``state_dict`` has no
            names, the order has to be the optimizer's, group after group.
        transposed: The names whose axes are reversed here; or from names to ``np.transpose``'s
            ``axes``, from PyTorch's layout to this one.
        decoupled: Whether the decay is AdamW's. Needed only if the ``state_dict`` does not say.
        options: Arguments of `adamw` to add or replace, such as ``storage`` or a schedule.
            ``learning_rate`` may be a list, with a rate or a schedule for each group.

    >>> group = dict(lr=0.1, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False)
    >>> moments = dict(step=5, exp_avg=[0.5], exp_avg_sq=[0.25])
    >>> saved = {"state": {0: moments}, "param_groups": [group | {"params": [0]}]}
    >>> tx, state = adam_jax.from_pytorch(saved, {"b": jnp.ones(1)}, {"fc.bias": "b"})
    >>> print(adam_jax.step_count(state), adam_jax.moments(state)[0]["b"])
    5 [0.5]
    """
    groups, entries, frozen = pair_up(state_dict, params, names, transposed)
    tx = _optimizer(groups, entries, frozen, decoupled, options)
    by_path = {entry.path: entry for entry in entries if entry.saved}
    if not by_path:
        return tx, tx.init(params)
    steps = _steps(by_path.values())
    for name in ("b1", "b2"):
        if callable(options.get(name)):
            raise ValueError(f"{name} is a schedule, whose past PyTorch lacks. Pass a number.")

    def moment(slot: str, zeros: Tree) -> Any:
        def load(path: tuple, zero: Any) -> Any:
            entry = by_path.get(masks.path_name(path))
            if entry is None:
                return zero
            array = entry.load(SLOTS[slot]).astype(zero.dtype)
            return jax.device_put(array, zero.sharding if zero.committed else None)

        return jax.tree.map_with_path(load, zeros)

    def fill(node: Tree) -> Any:
        if not holds_moments(node):
            return node
        return node._replace(**{s: moment(s, getattr(node, s)) for s in SLOTS if hasattr(node, s)})

    def advance(path: tuple, x: Any) -> Any:
        # A schedule has a count of its own.
        is_count = getattr(path[-1], "name", "") == "count" and x.dtype == jnp.int32
        return jnp.full_like(x, steps) if is_count else x

    plain = {name: x for name, x in options.items() if name not in _LAYOUT}
    state = _optimizer(groups, entries, frozen, decoupled, plain).init(params)
    state = jax.tree.map(fill, state, is_leaf=holds_moments)
    state = jax.tree.map_with_path(advance, state)
    return tx, state if plain == options else convert_state(state, tx, params)
