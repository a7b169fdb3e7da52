"""Reading a state: its moments, its step count, its learning rate."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax._base import names
from adam_jax._base.fields import find, find_one
from adam_jax._base.types import Tree
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.state import is_moments, storage_states
from adam_jax._numerics.arrays import is_gap, is_narrow, is_trained
from adam_jax._storage import checks, holds_moments, storage_of, trees
from adam_jax._storage.interface import Held, Storage
from adam_jax._tools import neighbours
from adam_jax._tools.neighbours import Link, Place


def _storage_states(state: Tree) -> list[Any]:
    remedy = "Pass the state of an adam_jax optimizer."
    return storage_states(find_one(state, is_moments, "set of moments", remedy))


def opened(node: Tree) -> tuple[Storage, Held]:
    """Returns the storage of a part of a state that holds moments, and what it holds, checked."""
    storage: Any = storage_of(node)
    return storage, checks.opened(storage, node, batched=True)


def read_slots(state: Tree) -> dict[str, Tree]:
    """Returns each slot of the optimizer in ``state`` as a tree of floats, whatever the storage.

    >>> sorted(adam_jax.extend.read_slots(adam_jax.amsgrad().init(0.0)))
    ['mu', 'nu', 'nu_max']
    """
    slots = names.merged(*(trees.read(*opened(part)) for part in _storage_states(state)))
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_narrow(x.dtype) else x, slots)


def write_slots(state: Tree, **slots: Tree) -> Tree:
    """Returns ``state`` with these slots, each a tree like the weights, in every optimizer in it.

    >>> state = adam_jax.extend.write_slots(adam_jax.adam(storage="packed").init(0.0), nu=4.0)
    >>> print(*adam_jax.moments(state))
    0.0 4.0
    """

    def replace(old: Tree, new: Tree) -> Any:
        if is_gap(old) or not is_trained(old):
            return old
        if jnp.shape(new) != old.shape:
            raise ValueError(
                f"A slot of shape {old.shape} got {jnp.shape(new)}. Pass the weights' shapes."
            )
        return jnp.array(new, old.dtype, copy=True)

    def has_them(node: object) -> bool:
        return slots.keys() <= {slot.name for slot in getattr(storage_of(node), "slots", ())}

    def write(node: Tree) -> Any:
        if not has_them(node):
            return node
        storage, held = opened(node)
        new = trees.read(storage, held)
        new |= {
            name: jax.tree.map(replace, new[name], x, is_leaf=is_gap) for name, x in slots.items()
        }
        return storage.wrap(trees.write(storage, held, new))

    if not (slots and find(state, has_them)):
        raise ValueError(f"state has no slots {sorted(slots)}. Pass names that read_slots shows.")
    return jax.tree.map(write, state, is_leaf=has_them)


def moments(state: Tree) -> tuple[Any, Any]:
    """Returns ``(mu, nu)`` as float trees, whatever the storage, without bias correction.

    The optimizer may be inside a chain or a wrapper. They are the first signed slot and the first
    unsigned one, or None, as ``mu`` is for plain RMSProp. A frozen leaf has a `FrozenState`.

    >>> tx = adam_jax.adam(b1=0.5, b2=0.75)
    >>> _, state = tx.update(2.0, tx.init(0.0))
    >>> print(*adam_jax.moments(state))
    1.0 1.0
    """
    values, storage = read_slots(state), opened(_storage_states(state)[0])[0]
    mu, nu = ([values[x.name] for x in storage.slots if x.signed is s] for s in (True, False))
    return next(iter(mu), None), next(iter(nu), None)


def step_count(state: Tree) -> jax.Array:
    """Returns how many steps the optimizer in ``state`` has taken.

    >>> tx = optax.chain(optax.clip(1.0), adam_jax.adam())
    >>> print(adam_jax.step_count(tx.update(1.0, tx.init(0.0))[1]))
    1
    """
    found = _storage_states(state)[0]
    if (count := opened(found)[1].step) is None:
        schedules = find(state, lambda x: isinstance(x, optax.ScaleByScheduleState))
        if len(schedules) != 1:
            raise ValueError(
                f"state holds {type(found).__name__}, which, as in Optax, does not count steps. "
                "Give rmsprop its learning rate as optax.constant_schedule(...)."
            )
        count = schedules[0][1]
    return jax.tree.leaves(count)[0]


def learning_rate(tx: optax.GradientTransformation, state: Tree, group: Any = None) -> jax.Array:
    """Returns the learning rate that ``tx``'s next step will use.

    The optimizer may be inside a chain or a wrapper. Its rate is multiplied by the factors of later
    links, and it is an error (under ``jit``, NaN) if one cannot be read. Under
    ``inject_hyperparams`` the rate is the value in the state, which for a schedule is that of the
    latest step.

    Args:
        group: A key of the optimizer's ``groups``, for that group's rate times its ``lr_scale``.

    >>> schedule = optax.scale_by_schedule(optax.linear_schedule(1.0, 0.0, 4))
    >>> tx = adam_jax.chain(optax.clip(1.0), adam_jax.adam(2.0), schedule)
    >>> print(adam_jax.learning_rate(tx, tx.update(1.0, tx.init(0.0))[1]))
    1.5
    """
    found = [
        place
        for place in neighbours.places(tx, state)
        if _has_rate(place.link)
        and not any(_has_rate(x) for x in place.before if _is_factor(place))
    ]
    if not found:
        raise ValueError(
            "tx holds no adam_jax learning rate, and Optax's links do not show theirs. "
            "Use an adam_jax optimizer, or end the chain with adam_jax.scale_by_step_size."
        )
    several = (
        f"state holds more than one learning rate: at {', '.join(p.link.where for p in found)}. "
        "Pass one optimizer and its own state."
    )
    # Optimizers under one inject_hyperparams can share its rate.
    if len({(place.link.injection or place.link).where for place in found}) > 1:
        raise ValueError(several)
    factors = jnp.concatenate([jnp.ravel(_factors(place)) for place in found])
    factor = factors[jnp.argmax(jnp.abs(factors))]
    # A leaf with a factor of 0 is frozen.
    alike = jnp.all((factors == factor) | (factors == 0))
    factor = _checked(factor, alike, f"The links scale the leaves differently, so {several}")
    if group is not None:
        return jnp.asarray(_group_rate([place.link for place in found], group) * factor, float)
    rates = [_own_rate(place.link) for place in found]
    return jnp.asarray(jnp.max(jnp.array(rates, float)) * factor, float)


def _group_rate(links: list[Link], key: Any) -> Any:
    for link in links:
        for number, group in enumerate(link.outline.groups, 1):
            if group.key == key and group.parent is None:
                own = neighbours.numbers(link)[number]
                rate = _own_rate(link) if own.learning_rate is None else own.learning_rate
                return rate * (1 if own.lr_scale is None else own.lr_scale) if group.recipe else 0
    keys = [x.key for link in links for x in link.outline.groups if x.parent is None]
    raise ValueError(f"group={key!r} is none of tx's. Pass one of {keys}, or leave it out.")


def _has_rate(link: Link) -> bool:
    return isinstance(link.outline, Optimizer) and link.outline.settings.learning_rate is not None


def _is_factor(place: Place) -> bool:
    return not place.link.outline.rule.slots


def _checked(value: Any, is_right: Any, message: str) -> Any:
    try:
        if is_right:
            return value
    except jax.errors.TracerBoolConversionError:
        return jnp.where(is_right, value, jnp.nan)
    raise ValueError(message)


def _own_rate(link: Link) -> Any:
    if link.injection is None:
        return neighbours.numbers(link)[0].learning_rate
    first, now = link.injection.outline.hyperparams, link.injection.state.hyperparams
    name = "learning_rate" if "learning_rate" in now else "step_size"
    given = link.outline.settings.learning_rate
    is_passed = name in now and not callable(given) and first[name] == given
    return _checked(
        jax.tree.leaves(now.get(name, 0.0))[0],
        is_passed,
        f"The optimizer is rebuilt at each step by inject_hyperparams, from {sorted(now)}. "
        "Name the argument learning_rate and pass it on unchanged, or read it there.",
    )


def _factors(place: Place) -> Any:
    """Returns what the other links multiply the rate by, for each leaf."""
    weights = neighbours.weights_like([link.state for link in (*place.before, place.link)])
    factors: Any = 1.0
    for link in place.changed_by:
        if isinstance(link.outline, optax.contrib.MechanicState):
            raise ValueError(unreadable(link))
    for link in place.after:
        effect = neighbours.effect(link, weights)
        factors *= _checked(effect.factor, effect.holds, unreadable(link))
    # Between the moments and a rate of its own, a link that is no factor shapes the direction.
    for link in reversed(place.before if _is_factor(place) else ()):
        if find(link.state, holds_moments):
            break
        effect = neighbours.effect(link, weights)
        if isinstance(link.outline, optax.ScaleByScheduleState):
            factors *= _checked(effect.factor, effect.holds, unreadable(link))
        else:
            factors *= jnp.where(effect.holds, effect.factor, 1)
    return factors


def unreadable(link: Link) -> str:
    show = "join the links with adam_jax.chain, outside Optax's wrappers and inject_hyperparams"
    return (
        f"Cannot tell by how much {link} scales the learning rate. Put its factor into the "
        f"optimizer's learning_rate, or {show if link.tx is None else 'leave it out'}."
    )
