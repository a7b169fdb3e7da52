"""Reading a state: its moments, its step count, its learning rate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax import _neighbours, _packed, _state, _validate
from adam_jax._neighbours import Link, Place
from adam_jax._optimizer import Optimizer
from adam_jax._rounding import is_narrow


def _find(tree: Any, wanted: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
    return [(path, x) for path, x in jax.tree.leaves_with_path(tree, is_leaf=wanted) if wanted(x)]


def _only(found: list[tuple[Any, Any]], what: str, remedy: str) -> Any:
    if not found:
        raise ValueError(f"state holds no {what}. Pass the state of an adam_jax optimizer.")
    if len(found) > 1:
        places = ", ".join(f"state{jax.tree_util.keystr(path)}" for path, _ in found)
        raise ValueError(f"state holds more than one {what}: at {places}. {remedy}")
    return found[0][1]


def part_of(state: Any, cls: type, wrapper: str) -> Any:
    """Returns the one ``cls`` in ``state``, which the function named ``wrapper`` keeps."""
    found = _find(state, lambda x: isinstance(x, cls))
    if not found:
        raise ValueError(f"state holds no {cls.__name__}. Wrap the optimizer in {wrapper}.")
    return _only(found, cls.__name__, "Pass one of those.")


def _moment_state(state: Any) -> Any:
    found = _only(_find(state, _state.holds_moments), "set of moments", "Pass one of those.")
    _validate.moments(found, batched=True)
    return found


def moments(state: Any) -> tuple[Any, Any]:
    """Returns ``(mu, nu)`` as float trees, whatever the storage, without bias correction.

    The optimizer may be inside a chain or a wrapper. ``mu`` is None for plain RMSProp.

    >>> tx = adam_jax.adam(b1=0.5, b2=0.75)
    >>> _, state = tx.update(2.0, tx.init(0.0))
    >>> print(*adam_jax.moments(state))
    1.0 1.0
    """
    found = _moment_state(state)
    if type(found) in _packed.LAYOUTS:
        return _state.unpack(found)
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if is_narrow(x.dtype) else x,
        (getattr(found, "mu", None), found.nu),
    )


def step_count(state: Any) -> jax.Array:
    """Returns how many steps the optimizer in ``state`` has taken.

    >>> tx = optax.chain(optax.clip(1.0), adam_jax.adam())
    >>> print(adam_jax.step_count(tx.update(1.0, tx.init(0.0))[1]))
    1
    """
    found = _moment_state(state)
    if "count" not in found._fields:
        schedules = _find(state, lambda x: isinstance(x, optax.ScaleByScheduleState))
        if len(schedules) != 1:
            raise ValueError(
                f"state holds {type(found).__name__}, which, as in Optax, does not count steps. "
                "Give rmsprop its learning rate as optax.constant_schedule(...)."
            )
        found = schedules[0][1]
    return jax.tree.leaves(found.count)[0]


def learning_rate(tx: Any, state: Any) -> jax.Array:
    """Returns the learning rate that ``tx``'s next step will use.

    The optimizer may be inside a chain or a wrapper. Its rate is multiplied by the factors of later
    links, and it is an error (under ``jit``, NaN) if one cannot be read. Under
    ``inject_hyperparams`` the rate is the value in the state, which for a schedule is that of the
    latest step.

    >>> schedule = optax.scale_by_schedule(optax.linear_schedule(1.0, 0.0, 4))
    >>> tx = adam_jax.chain(optax.clip(1.0), adam_jax.adam(2.0), schedule)
    >>> print(adam_jax.learning_rate(tx, tx.update(1.0, tx.init(0.0))[1]))
    1.5
    """
    found = [
        place
        for place in _neighbours.places(tx, state)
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
    rates = [_own_rate(place.link) for place in found]
    return jnp.asarray(jnp.max(jnp.array(rates, float)) * factor, float)


def _has_rate(link: Link) -> bool:
    return isinstance(link.outline, Optimizer) and "learning_rate" in link.outline.numbers


def _is_factor(place: Place) -> bool:
    return not place.link.outline.plan.program.rule.slots


def _checked(value: Any, is_right: Any, message: str) -> Any:
    try:
        if is_right:
            return value
    except jax.errors.TracerBoolConversionError:
        return jnp.where(is_right, value, jnp.nan)
    raise ValueError(message)


def _own_rate(link: Link) -> Any:
    if link.injection is None:
        return _neighbours.numbers(link)["learning_rate"]
    first, now = link.injection.outline.hyperparams, link.injection.state.hyperparams
    name = "learning_rate" if "learning_rate" in now else "step_size"
    given = link.outline.numbers["learning_rate"]
    is_passed = name in now and not callable(given) and first[name] == given
    return _checked(
        jax.tree.leaves(now.get(name, 0.0))[0],
        is_passed,
        f"The optimizer is rebuilt at each step by inject_hyperparams, from {sorted(now)}. "
        "Name the argument learning_rate and pass it on unchanged, or read it there.",
    )


def _factors(place: Place) -> Any:
    """Returns what the other links multiply the rate by, for each leaf."""
    weights = _neighbours.weights_like([link.state for link in (*place.before, place.link)])
    factors: Any = 1.0
    for link in place.changed_by:
        if isinstance(link.outline, optax.contrib.MechanicState):
            raise ValueError(unreadable(link))
    for link in place.after:
        effect = _neighbours.effect(link, weights)
        factors *= _checked(effect.factor, effect.holds, unreadable(link))
    # Between the moments and a rate of its own, a link that is no factor shapes the direction.
    for link in reversed(place.before if _is_factor(place) else ()):
        if _find(link.state, _state.holds_moments):
            break
        effect = _neighbours.effect(link, weights)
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
