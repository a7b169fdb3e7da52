"""Kingma & Ba's bias-corrected average of the weights."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adam_jax._base import fields, hyper, names
from adam_jax._base.types import Number, Transformation, Tree
from adam_jax._engine import frozen, transform
from adam_jax._engine.pending import Pending
from adam_jax._engine.transform import Wrapper
from adam_jax._numerics.arrays import is_none, is_trained, on_device, reshard, wide_dtype
from adam_jax._numerics.rates import Rate, inverse_correction
from adam_jax._streams import host
from adam_jax._wrappers import checks, last, stepping


class AverageState(NamedTuple):
    """The state of `average_weights`. ``average`` already has its bias correction."""

    count: Any  # type: ignore[assignment]
    average: Any
    inner_state: Any


class ScheduledAverageState(NamedTuple):
    """As `AverageState`, where the decay is a schedule."""

    count: Any  # type: ignore[assignment]
    average: Any
    inner_state: Any
    total_gain: Any  # 1 less the product of the decays so far


UNKNOWN_GAIN = -1.0  # after a constant decay, which is then taken to be like the next
AVERAGES = AverageState, ScheduledAverageState


def _start(weight: Any) -> jax.Array:
    if not is_trained(weight):
        return jnp.zeros(jnp.shape(weight), jnp.float32)
    return jnp.array(on_device(weight), wide_dtype(weight), copy=True)


@functools.partial(jax.jit, inline=True)
def _add(count: Any, total: Any, average: Tree, params: Tree, decay: Any, gain: Any) -> Any:
    """Returns the total gain and the average after step ``count``."""
    # The corrected average follows the same rule as the plain one, with a corrected gain.
    correction = inverse_correction(count.astype(float) * Rate.of(decay, gain).log)
    share = gain * correction
    if total is not None:
        new = jnp.where(total < 0, 1 / correction, total + gain * (1 - total))
        # Until a decay is below 1, the average follows the weights.
        share, total = (
            jnp.where(new == 0, 1, gain / jnp.where(new == 0, 1, new)),
            new.astype(total.dtype),
        )
    rate = Rate.of(1 - share, share)

    def add(old: Tree, weight: Any) -> Any:
        if not is_trained(weight):
            return old
        weight = reshard(weight.astype(old.dtype), old)
        return Rate(*(x.astype(old.dtype) for x in rate)).average(old, weight)

    return total, jax.tree.map(add, average, params)


@dataclass(frozen=True, eq=False)
class Average(Wrapper):
    decay: Any

    def schedulable(self) -> list[Any]:
        return [self.decay]

    def init(self, params: Tree) -> Tree:
        count, inner = jnp.zeros((), jnp.int32), self.inner.init(params)
        average = jax.tree.map(_start, frozen.dropped(params, frozen.in_state(inner)))
        if callable(self.decay):
            return ScheduledAverageState(count, average, inner, jnp.zeros((), float))
        return AverageState(count, average, inner)

    def _check(self, grads: Tree, state: Tree, params: Tree) -> None:
        if callable(self.decay):
            checks.state(state, ScheduledAverageState, count=jnp.integer, total_gain=jnp.floating)
        else:
            checks.state(state, AverageState, count=jnp.integer)
        grads = frozen.dropped(Pending.of(grads).grads, frozen.in_state(state))
        checks.like_weights("AverageState.average", state.average, grads, params)

    def _after(self, state: Tree, params: Tree, inner: Tree) -> Tree:
        count, total = optax.safe_increment(state.count), getattr(state, "total_gain", None)
        decay = hyper.DECAY.scalar(self.decay(state.count)) if callable(self.decay) else self.decay
        params = jax.tree.map(
            lambda a, p: a if a is None else p, state.average, params, is_leaf=is_none
        )
        total, average = host.in_turn(
            lambda old: _add(count, total, old, params, decay, 1 - decay), state.average
        )
        state = state._replace(count=count, average=average, inner_state=inner)
        return state if total is None else state._replace(total_gain=total)

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        if params is None:
            raise ValueError(
                "params is None, but average_weights reads the weights. "
                "Call update(grads, state, params)."
            )
        self._check(grads, state, params)
        updates, inner = transform.update(self.inner, grads, state.inner_state, params, **extra)
        placed = jax.tree.map(
            lambda u, p: reshard(u, p) if is_trained(u) else u, updates, params, is_leaf=is_none
        )
        return updates, self._after(state, last.apply(params, placed), inner)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        self._check(grads, state, params)
        params, inner = stepping.run(self.inner, params, grads, state.inner_state, **extra)
        return params, self._after(state, params, inner)


def average_weights(tx: optax.GradientTransformation, decay: Number = 0.999) -> Transformation:
    """Runs ``tx`` and keeps an average of the weights after each step, in float32 at least.

    ::

        a = decay a + (1 - decay) w          averaged_weights = a / (1 - decay^t)

    ``decay`` may be a schedule, whose values' product then takes the place of ``decay^t``.

    >>> tx = adam_jax.average_weights(optax.sgd(1.0), decay=0.5)
    >>> w, state = adam_jax.step(tx, 0.0, -3.0, tx.init(0.0))
    >>> w, state = adam_jax.step(tx, w, -3.0, state)
    >>> print(f"{w} {adam_jax.averaged_weights(state, w):.4f}")
    6.0 5.0000
    """
    decay = hyper.DECAY.check(decay)
    return Average(checks.transformation(tx), decay).as_optax()


def averaged_weights(state: Tree, params: Tree) -> Any:
    """Returns ``params`` with each float leaf replaced by its average, in that leaf's dtype.

    >>> tx = adam_jax.average_weights(adam_jax.adam())
    >>> print(adam_jax.averaged_weights(tx.init(2.0), 2.0))
    2.0
    """
    remedy = "Wrap the optimizer in average_weights."
    found = fields.find_one(state, lambda x: isinstance(x, AVERAGES), "AverageState", remedy)
    averages = names.leaves(found.average)
    fields.check_belongs("average", found.average, params)

    def read(name: str, weight: Any) -> Any:
        if name not in averages or not is_trained(weight):
            return weight
        # A copy, so that it outlives a state that is donated.
        return reshard(
            jnp.array(on_device(averages[name]), jnp.result_type(weight), copy=True), weight
        )

    return names.mapped(read, params)
