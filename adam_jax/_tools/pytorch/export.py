"""Moving a run to PyTorch's Adam and AdamW, without importing torch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from adam_jax._base.types import Tree
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.state import ScheduledState
from adam_jax._rules.adam import Adam
from adam_jax._rules.amsgrad import AMSGrad
from adam_jax._storage import holds_moments, storage_of
from adam_jax._storage.floats import Floats
from adam_jax._tools import inspect, masks, neighbours
from adam_jax._tools.neighbours import Link, Place
from adam_jax._tools.pytorch.names import SLOTS, Entry, Names, Transposed, pair_up, refuse


def _check_has_twin(optimizer: Optimizer) -> None:
    rule, program, numbers = optimizer.rule, optimizer.recipe.program, vars(optimizer.settings.rule)
    name = type(rule).__name__ + " with Nesterov momentum" * getattr(rule, "nesterov", False)
    reasons = {
        f"is {name}": rule not in (Adam(), AMSGrad()),
        "has no learning rate": optimizer.settings.learning_rate is None,
        "has no bias correction": len(optimizer.recipe.corrected) < 2,
        "has eps_root": numbers.get("eps_root"),
        "has a trust ratio": program.trust,
        "is cautious": program.cautious,
        "schedules b1 or b2": any(map(callable, numbers.values())),
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise ValueError(
            f"The optimizer {found[0]}, which PyTorch's Adam cannot continue. Use adam, adamw or "
            'amsgrad(convention="pytorch").'
        )


def _untranslated(link: Link) -> ValueError:
    return ValueError(
        f"PyTorch's Adam has no setting for {link}. If your PyTorch loop does the same, pass "
        "tx=None, which keeps the hyperparameters of like."
    )


def _others(links: tuple[Link, ...]) -> list[Link]:
    """Leaves out the optimizers of other leaves."""
    return [x for x in links if not any(o.rule.slots for o in x.optimizers())]


def _later_factor(place: Place, weights: Tree) -> Any:
    """Returns what later links multiply the learning rate by."""
    factor = np.ones(len(jax.tree.leaves(weights)))
    for link in _others(place.after):
        effect = neighbours.effect(link, weights)
        if not effect.holds and link.tx is None:
            raise ValueError(f"{inspect.unreadable(link)} To keep like's rate, pass tx=None.")
        if not (effect.holds and effect.always) or np.any(effect.decay):
            raise _untranslated(link)
        factor *= np.asarray(effect.factor)
    return factor


def _gradient(place: Place, weights: Tree) -> list[dict[str, Any]]:
    """Returns what earlier links do to each leaf's gradient, as far as they can be seen."""
    sign = np.ones(len(jax.tree.leaves(weights)))
    penalty, hidden, culprit = 0 * sign, False, place.link
    for link in _others(place.before):
        effect = neighbours.effect(link, weights)
        if link.tx is None and not jax.tree.leaves(link.state):
            hidden = True
        elif not effect.holds or isinstance(link.state, optax.EmaState | optax.TraceState):
            raise _untranslated(link)
        else:
            # Clipping passes: in PyTorch it is the loop's work.
            factor = np.asarray(effect.factor)
            sign, penalty = sign * factor, penalty * factor + np.asarray(effect.decay)
            culprit = link if np.any(abs(factor) != 1) else culprit
    if np.any(abs(sign) != 1):
        raise _untranslated(culprit)
    return [
        {} if hidden else {"maximize": bool(s < 0), "penalty": float(d)}
        for s, d in zip(sign, penalty, strict=True)
    ]


def _settings(place: Place, params: Tree) -> dict[str, dict[str, Any]]:
    """Returns the hyperparameters of each weight that the optimizer at ``place`` trains."""
    optimizer, weights = place.link.outline, neighbours.weights_like(place.link.state)
    _check_has_twin(optimizer)
    if place.changed_by:
        raise _untranslated(place.changed_by[0])
    values = neighbours.numbers(place.link)
    lr, decay = float(values.learning_rate), float(values.weight_decay or 0)
    if optimizer.recipe.independent_decay and decay:
        if not lr:
            raise ValueError("PyTorch cannot decay at a learning rate of 0. Convert a step later.")
        decay /= lr
    common = {"betas": (values.rule.b1.value, values.rule.b2.value), "eps": values.rule.eps}
    common["amsgrad"] = isinstance(optimizer.rule, AMSGrad)
    mask = optimizer.chosen(params)
    decays = _by_path(jax.tree.broadcast(True if mask is None else mask, params))
    leaves = _by_path(weights), _later_factor(place, weights), _gradient(place, weights)
    return {
        path: common
        | {"lr": lr * float(factor), "weight_decay": decay * bool(decays.get(path))}
        | gradient
        for path, factor, gradient in zip(*leaves, strict=True)
    }


def _by_path(tree: Tree) -> dict[str, Any]:
    return {masks.path_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _all_settings(
    tx: optax.GradientTransformation, state: Tree, params: Tree, entries: list[Entry]
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for place in neighbours.places(tx, state):
        if place.link.outline.rule.slots and not place.link.injection:
            settings |= _settings(place, params)
    refuse(
        [entry.path for entry in entries if entry.path not in settings],
        "Cannot read the hyperparameters of {}: tx is no adam_jax optimizer there, or injects "
        "them. Pass tx=None, and set them on the PyTorch optimizer.",
    )
    return settings


def _write_settings(group: dict[str, Any], members: list[Entry], settings: dict[str, Any]) -> None:
    name, first = members[0].name, dict(settings[members[0].path])
    for entry in members:
        if settings[entry.path] != first:
            raise ValueError(
                f"{name} and {entry.name} are in one PyTorch group, but have "
                f"{first} and {settings[entry.path]}. Give each a group of its own."
            )
    if first["lr"] < 0:
        raise ValueError(f"tx gives {name} the learning rate {first['lr']}. Correct its sign.")
    decay = first["weight_decay"]
    is_penalty = not decay and not group.get("decoupled_weight_decay", True)
    theirs = {
        "maximize": group.get("maximize", False),
        "penalty": is_penalty and group["weight_decay"],
    }
    for key, words in ("maximize", "maximize"), ("penalty", "the L2 penalty"):
        # Neither is overwritten, since the loss on one side may do the same work.
        if key in first and not np.isclose(ours := first.pop(key), theirs[key], atol=0):
            raise ValueError(
                f"For {name}, {words} is {ours:g} in tx and {theirs[key]:g} in like. Make them "
                "agree; only torch.optim.Adam has a penalty, and then no decoupled decay. If a "
                "loss makes up the difference, pass tx=None."
            )
    if decay:
        first["decoupled_weight_decay"] = True
    elif is_penalty:
        del first["weight_decay"]
    group.update(first)


def _shows_adam(part: Any) -> bool:
    storage: Any = storage_of(part)
    kinds = [[slot.kind for slot in slots] for slots in (Adam.slots, getattr(storage, "slots", ()))]
    return kinds[0] == kinds[1] and Floats(Adam.slots, Adam.state).converts_from(storage)


def _moments(state: Tree, checked: bool) -> dict[str, dict[str, Any]]:
    """Returns PyTorch's entries for each path. Unless ``checked``, the state must show Adam."""

    def is_part(x: Any) -> bool:
        return holds_moments(x) or isinstance(x, ScheduledState)

    held: dict[str, dict[str, Any]] = {}
    for part in filter(is_part, jax.tree.leaves(state, is_part)):
        if not checked and not _shows_adam(part):
            raise ValueError(
                f"state holds {type(part).__name__}, which is not the state of PyTorch's Adam. "
                'Use adam or adamw, or pass amsgrad(convention="pytorch") as tx, with its state.'
            )
        trees = list(map(inspect.read_slots(part).get, SLOTS))
        step = inspect.step_count(part)
        refuse(
            held.keys() & _by_path(trees[1]).keys(),
            "state has two sets of moments for {}. Pass one optimizer and its own state.",
        )
        for key, tree in zip(SLOTS.values(), trees, strict=True):
            for path, x in _by_path(tree).items():
                held.setdefault(path, {"step": step})[key] = x
    return held


def to_pytorch(
    tx: optax.GradientTransformation,
    state: Tree,
    params: Tree,
    like: Any,
    names: Names,
    transposed: Transposed = (),
    *,
    tensor: Callable[[np.ndarray], Any] = np.asarray,
) -> dict[str, Any]:
    """Returns a ``state_dict`` for PyTorch's Adam or AdamW, with the next step's hyperparameters.

    Args:
        tx: The optimizer; or None, to keep the hyperparameters of ``like``.
        like: The PyTorch optimizer that will load the result, for its groups and shapes. Its
            ``state_dict`` will do once that has state.
        names: As in `from_pytorch`. So is ``transposed``.
        tensor: Applied to each array. For ``load_state_dict``, pass ``torch.from_numpy``.

    >>> tx, params = adam_jax.adam(0.5), {"b": jnp.ones(1)}
    >>> group = {"params": [0], "betas": None, "amsgrad": False}
    >>> like = {"state": {0: {"exp_avg": [0.0]}}, "param_groups": [group]}
    >>> saved = adam_jax.to_pytorch(tx, tx.init(params), params, like, {"fc.bias": "b"})
    >>> saved["param_groups"][0]["lr"], sorted(saved["state"][0])
    (0.5, ['exp_avg', 'exp_avg_sq', 'step'])
    """
    groups, entries, frozen = pair_up(like, params, names, transposed)
    groups = [dict(group) for group in groups]
    held = _moments(state, checked=tx is not None)

    def has_moved(path: str) -> bool:
        return path in held and bool(np.any(held[path]["exp_avg_sq"]))

    refuse(
        [entry.path for entry in entries if entry.path not in held],
        "state has no moments for {}. Pass their Adam state.",
    )
    if tx is not None:
        settings = _all_settings(tx, state, params, entries)
        for i in {entry.group for entry in entries}:
            _write_settings(groups[i], [entry for entry in entries if entry.group == i], settings)
    refuse(
        [e.name for e in entries if groups[e.group]["amsgrad"] and tx is None],
        "like has amsgrad=True for {}, but state has no maximum. Pass a like with amsgrad=False.",
    )
    refuse(
        list(filter(has_moved, frozen)),
        "like does not hold {}, whose moments would be lost. Give it to the PyTorch optimizer, or "
        "map its name to None and leave it out of params.",
    )
    # PyTorch loads any shape, and its fused step then writes out of bounds.
    refuse(
        [entry.name for entry in entries if entry.model is None and has_moved(entry.path)],
        "like has no state for {}, and so no shapes to check the moments against. Pass the "
        "PyTorch optimizer itself as like, not its state_dict().",
    )
    saved = {
        entry.index: {
            key: tensor(np.array(x, np.float32) if key == "step" else entry.dump(x))
            for key, x in held[entry.path].items()
        }
        for entry in entries
        if entry.model is not None
    }
    return {"state": saved, "param_groups": groups}
