"""Moving a run to PyTorch's Adam and AdamW, without importing torch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from adam_jax._base.fields import find
from adam_jax._base.names import key as key_of
from adam_jax._base.names import leaves
from adam_jax._base.types import Tree
from adam_jax._engine import frozen
from adam_jax._engine.settings import Recipe, Settings
from adam_jax._engine.state import ScheduledState, clocks_of, is_moments, storage_states
from adam_jax._rules.adam import Adam
from adam_jax._rules.amsgrad import AMSGrad
from adam_jax._storage import storage_of
from adam_jax._storage.floats import Floats
from adam_jax._tools import inspect, neighbours
from adam_jax._tools.neighbours import Link, Place
from adam_jax._tools.pytorch.layout import Piece
from adam_jax._tools.pytorch.names import SLOTS, Entry, Names, Transposed, pair_up, refuse

_RATES = "lr", "weight_decay"


def _check_has_twin(recipe: Recipe, settings: Settings) -> None:
    rule, program, numbers = recipe.program.rule, recipe.program, vars(settings.rule)
    name = type(rule).__name__ + " with Nesterov momentum" * getattr(rule, "nesterov", False)
    reasons = {
        f"is {name}": rule not in (Adam(), AMSGrad()),
        "has no learning rate": settings.learning_rate is None,
        "has no bias correction": len(recipe.corrected) < 2,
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
    if place.changed_by:
        raise _untranslated(place.changed_by[0])
    form, numbers, found = optimizer.form, neighbours.numbers(place.link), {}
    decays, owners = leaves(optimizer.decays(params)), leaves(form.owners(params))
    each = leaves(weights), _later_factor(place, weights), _gradient(place, weights)
    for path, factor, gradient in zip(*each, strict=True):
        owner = owners.get(path, 0)
        _check_has_twin(form.recipes[owner], form.settings_of(owner))
        values = numbers[owner].over(numbers[0])
        lr = np.asarray(values.learning_rate, float)
        lr = lr if values.lr_scale is None else lr * np.asarray(values.lr_scale, float)
        decay = float(values.weight_decay or 0) * decays.get(path, True)
        if form.recipes[owner].independent_decay and decay:
            if not np.all(lr):
                raise ValueError(
                    "PyTorch cannot decay at a learning rate of 0. Convert a step later."
                )
            decay = decay / lr
        found[path] = gradient | {
            "betas": (values.rule.b1.value, values.rule.b2.value),
            "eps": values.rule.eps,
            "amsgrad": isinstance(optimizer.rule, AMSGrad),
            "lr": lr * factor,
            "weight_decay": decay,
        }
    return found


def _single(what: str, pieces: Sequence[Piece], by_path: Callable[[str], Any]) -> float:
    """Returns the one number that a parameter's pieces have in arrays that broadcast."""
    values = np.unique(np.concatenate([np.ravel(x.part(by_path(x.path))) for x in pieces]))
    if len(values) > 1:
        raise ValueError(
            f"{' and '.join(map(str, pieces))} has a {what} from {values[0]:g} to {values[-1]:g}, "
            "and PyTorch has one for each parameter. Make them agree."
        )
    return float(values[0])


def _of_piece(piece: Piece, settings: dict[str, Any]) -> dict[str, Any]:
    own = settings[piece.path]
    return own | {n: _single(n, [piece], lambda _, n=n: own[n]) for n in _RATES}  # type: ignore[misc]


def _all_settings(
    tx: optax.GradientTransformation, state: Tree, params: Tree, entries: list[Entry]
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for place in neighbours.places(tx, state):
        if place.link.outline.rule.slots and not place.link.injection:
            settings |= _settings(place, params)
    refuse(
        [x.path for entry in entries for x in entry.pieces if x.path not in settings],
        "Cannot read the hyperparameters of {}: tx is no adam_jax optimizer there, or injects "
        "them. Pass tx=None, and set them on the PyTorch optimizer.",
    )
    return settings


def _write_settings(group: dict[str, Any], members: list[Entry], settings: dict[str, Any]) -> None:
    name, first = members[0].name, _of_piece(members[0].pieces[0], settings)
    for entry in members:
        for own in (_of_piece(piece, settings) for piece in entry.pieces):
            # A layer's rate is a product, which may differ in its last digits.
            close = {n: x for n in _RATES if np.isclose(own[n], x := first[n], 1e-6, 0)}
            if own | close != first:
                raise ValueError(
                    f"{name} and {entry.name} are in one PyTorch group, but have "
                    f"{first} and {own}. Give each a group of its own."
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
        return is_moments(x) or isinstance(x, ScheduledState)

    held: dict[str, dict[str, Any]] = {}
    for part in filter(is_part, jax.tree.leaves(state, is_part)):
        if not checked and not all(map(_shows_adam, storage_states(part))):
            raise ValueError(
                f"state holds {type(part).__name__}, which is not the state of PyTorch's Adam. "
                'Use adam or adamw, or pass amsgrad(convention="pytorch") as tx, with its state.'
            )
        trees = list(map(inspect.read_slots(part).get, SLOTS))
        step, own = inspect.step_count(part), clocks_of(getattr(part, "moments", part))
        refuse(
            held.keys() & leaves(trees[1]).keys(),
            "state has two sets of moments for {}. Pass one optimizer and its own state.",
        )
        for key, tree in zip(SLOTS.values(), trees, strict=True):
            for path, x in leaves(tree).items():
                count = own.get(key_of(path), {"count": step})["count"]
                held.setdefault(path, {"step": np.asarray(count)})[key] = x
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
    groups, entries, others = pair_up(like, params, names, transposed)
    groups, state = [dict(group) for group in groups], neighbours.optax_state(state)
    held, left_out = _moments(state, checked=tx is not None), frozen.in_state(state)
    entries = [entry for entry in entries if any(x.path not in left_out for x in entry.pieces)]
    windows = find(state, lambda x: isinstance(x, optax.MultiStepsState))
    refuse(
        [int(window.mini_step) for _, window in windows if window.mini_step],
        "state holds the mean of {} gradients, which PyTorch's has no place for. Convert when "
        "mini_step is 0, or set it to 0 to drop them.",
    )

    def has_moved(piece: Piece) -> bool:
        return piece.path in held and bool(np.any(piece.of(held[piece.path]["exp_avg_sq"])))

    refuse(
        [x.path for entry in entries for x in entry.pieces if x.path not in held],
        "state has no moments for {}. Pass their Adam state.",
    )
    if tx is not None:
        settings = _all_settings(tx, state, params, entries)
        # A layer of a stacked leaf is frozen by a rate of 0.
        others = [
            x
            for x in others
            if x.layer is None or np.any(x.part(settings.get(x.path, {}).get("lr", 1)))
        ]
        trained = [entry for entry in entries if not entry.is_frozen]
        for i, members in itertools.groupby(trained, lambda entry: entry.group):
            _write_settings(groups[i], list(members), settings)
    refuse(
        [e.name for e in entries if groups[e.group]["amsgrad"] and tx is None],
        "like has amsgrad=True for {}, but state has no maximum. Pass a like with amsgrad=False.",
    )
    refuse(
        list(filter(has_moved, others)),
        "like does not hold {}, whose moments would be lost. Give it to the PyTorch optimizer, or "
        "map its name to None and leave it out of params.",
    )
    # PyTorch loads any shape, and its fused step then writes out of bounds.
    refuse(
        [e.name for e in entries if e.model is None and any(map(has_moved, e.pieces))],
        "like has no state for {}, and so no shapes to check the moments against. Pass the "
        "PyTorch optimizer itself as like, not its state_dict().",
    )

    def dump(entry: Entry, key: str) -> np.ndarray:
        if key == "step":
            count = _single("step count", entry.pieces, lambda path: held[path][key])
            return np.array(count, np.float32)
        return entry.dump([piece.of(held[piece.path][key]) for piece in entry.pieces])

    saved = {
        entry.index: {key: tensor(dump(entry, key)) for key in held[entry.pieces[0].path]}
        for entry in entries
        if entry.model is not None
    }
    return {"state": saved, "param_groups": groups}
