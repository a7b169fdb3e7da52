"""Moving a run from PyTorch's Adam and AdamW, without importing torch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax._base import names as paths
from adam_jax._base.types import Tree
from adam_jax._engine.state import GroupedState
from adam_jax._storage import holds_moments
from adam_jax._tools.convert.state import convert_state
from adam_jax._tools.pytorch.names import SLOTS, Names, Transposed, pair_up
from adam_jax._tools.pytorch.optimizer import Leaves, optimizer, rates

_LAYOUT = ("storage", "mu_dtype", "nu_dtype", "groups")


def _moment(leaves: Leaves, slot: str, zeros: Tree) -> Tree:
    def load(name: str, zero: Any) -> Any:
        if not any(entry and entry.saved for _, entry in leaves.get(name, ())):
            return zero
        array = np.zeros(zero.shape, zero.dtype)
        for piece, entry in leaves[name]:
            if entry and entry.saved:
                array[... if piece.layer is None else piece.layer] = entry.load(SLOTS[slot], piece)
        return jax.device_put(array, zero.sharding if zero.committed else None)

    return paths.mapped(load, zeros)


def _filled(state: Tree, leaves: Leaves, steps: int) -> Tree:
    """Returns a fresh state in float storage with PyTorch's moments and counts."""

    def advance(path: tuple, x: Any) -> Any:
        # A schedule has a count of its own.
        is_count = getattr(path[-1], "name", "") == "count" and x.dtype == jnp.int32
        return jnp.full_like(x, steps) if is_count else x

    def clock(name: str, zeros: Any) -> Any:
        taken = [entry.steps if entry else 0 for _, entry in leaves[name]]
        own = np.reshape(taken, (-1, *[1] * (zeros.ndim - 1))) if zeros.ndim else max(taken)
        return {"count": zeros + jnp.asarray(own, zeros.dtype)}

    def fill(node: Any) -> Any:
        if isinstance(node, GroupedState):
            keys = {paths.key(name): name for name in leaves}
            own = {key: clock(keys[key], x["count"]) for key, x in node.counts.items()}
            return GroupedState({name: fill(x) for name, x in node.storages.items()}, own)
        if not holds_moments(node):
            return node
        slots = (slot for slot in SLOTS if hasattr(node, slot))
        return node._replace(**{slot: _moment(leaves, slot, getattr(node, slot)) for slot in slots})

    state = jax.tree.map_with_path(advance, state)
    return jax.tree.map(
        fill, state, is_leaf=lambda x: isinstance(x, GroupedState) or holds_moments(x)
    )


def from_pytorch(
    state_dict: Any,
    params: Tree,
    names: Names,
    transposed: Transposed = (),
    *,
    decoupled: bool | None = None,
    lr_factor: optax.Schedule | None = None,
    wrap: Callable[[Any], Any] | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Returns ``(tx, state)`` that carry on from a PyTorch Adam's or AdamW's ``state_dict``.

    Args:
        state_dict: Or the optimizer itself, whose weights then serve to check the pairing.
        params: The weights, already converted.
        names: From each PyTorch parameter's name to its path in ``params``, such as
            ``"layer/kernel"``; or a list, if the two are the same. If the ``state_dict`` has no
            names, the order has to be the optimizer's, group after group. ``"blocks/kernel[3]"`` is
            a layer of a stacked leaf, and a list of paths cuts a fused parameter into those.
        transposed: The names whose axes are reversed here; or from names to ``np.transpose``'s
            ``axes``, from PyTorch's layout to this one. An axis may then split, as into heads.
        decoupled: Whether the decay is AdamW's. Needed only if the ``state_dict`` does not say.
        lr_factor: The scheduler, as a schedule that multiplies each group's ``initial_lr``.
        wrap: From the optimizer to the whole transformation that the state is to be for.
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
    leaves: Leaves = {}
    # One that was trained before it was frozen keeps its moments, at a rate of 0.
    held = [(x, e if e.saved or not e.is_frozen else None) for e in entries for x in e.pieces]
    for piece, entry in (*held, *((piece, None) for piece in frozen)):
        leaves.setdefault(piece.path, []).append((piece, entry))
    for pieces in leaves.values():
        pieces.sort(key=lambda x: x[0].layer or 0)
    each = rates(groups, entries, options.pop("learning_rate", None), lr_factor)
    steps = max(entry.steps for entry in entries)
    tx = optimizer(groups, leaves, each, steps, decoupled, options)
    tx = wrap(tx) if wrap else tx
    if not steps:
        return tx, tx.init(params)
    for name in ("b1", "b2"):
        if callable(options.get(name)):
            raise ValueError(f"{name} is a schedule, whose past PyTorch lacks. Pass a number.")
    plain = {name: x for name, x in options.items() if name not in (*_LAYOUT, "counts")}
    state = optimizer(groups, leaves, each, steps, decoupled, plain).init(params)
    state = _filled(state, leaves, steps)
    return tx, convert_state(state, tx, params) if wrap or len(plain) < len(options) else state
