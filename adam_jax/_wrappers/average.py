"""Kingma & Ba's bias-corrected average of the weights."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adam_jax._base import hyper
from adam_jax._base.fields import part_of
from adam_jax._base.types import Scalar, Transformation, Tree
from adam_jax._engine import transform
from adam_jax._engine.transform import Transform
from adam_jax._numerics.arrays import is_none, is_trained, on_device, reshard, wide_dtype
from adam_jax._numerics.rates import Rate, inverse_correction
from adam_jax._wrappers import checks, last, stepping


class AverageState(NamedTuple):
    """The state of `average_weights`. ``average`` already has its bias correction."""

    count: Any  # type: ignore[assignment]
    average: Any
    inner_state: Any


def _start(weight: Any) -> jax.Array:
    if not is_trained(weight):
        return jnp.zeros(jnp.shape(weight), jnp.float32)
    return jnp.array(on_device(weight), wide_dtype(weight), copy=True)


@functools.partial(jax.jit, inline=True)
def _add(count: Any, average: Tree, params: Tree, decay: Any, gain: Any) -> Any:
    # The corrected average follows the same rule as the plain one, with a corrected gain.
    gain = gain * inverse_correction(count.astype(float) * Rate.of(decay, gain).log)
    rate = Rate.of(1 - gain, gain)

    def add(old: Tree, weight: Any) -> Any:
        if not is_trained(weight):
            return old
        weight = reshard(weight.astype(old.dtype), old)
        return Rate(*(x.astype(old.dtype) for x in rate)).average(old, weight)

    return jax.tree.map(add, average, params)


def _check_average(state: AverageState, grads: Tree, params: Tree) -> None:
    checks.like_weights("AverageState.average", state.average, grads, params)


@dataclass(frozen=True, eq=False)
class Average(Transform):
    inner: Any
    decay: Any

    @property
    def rounds(self) -> bool:
        return transform.rounds(self.inner)

    def init(self, params: Tree) -> AverageState:
        count = jnp.zeros((), jnp.int32)
        return AverageState(count, jax.tree.map(_start, params), self.inner.init(params))

    def _check(self, grads: Tree, state: Tree, params: Tree) -> None:
        checks.state(state, AverageState, count=jnp.integer)
        _check_average(state, grads, params)

    def _after(self, state: AverageState, params: Tree, inner: Tree) -> AverageState:
        count = optax.safe_increment(state.count)
        # An Equinox model has leaves that are no arrays, where the state has None.
        params = jax.tree.map(
            lambda a, p: a if a is None else p, state.average, params, is_leaf=is_none
        )
        average = _add(count, state.average, params, self.decay, 1 - self.decay)
        return AverageState(count, average, inner)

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
        params, inner = stepping.step(self.inner, params, grads, state.inner_state, **extra)
        return params, self._after(state, params, inner)


def average_weights(tx: optax.GradientTransformation, decay: Scalar = 0.999) -> Transformation:
    """Runs ``tx`` and keeps an average of the weights after each step, in float32 at least.

    ::

        a = decay a + (1 - decay) w          averaged_weights = a / (1 - decay^t)

    >>> tx = adam_jax.average_weights(optax.sgd(1.0), decay=0.5)
    >>> w, state = adam_jax.step(tx, 0.0, -3.0, tx.init(0.0))
    >>> w, state = adam_jax.step(tx, w, -3.0, state)
    >>> print(f"{w} {adam_jax.averaged_weights(state, w):.4f}")
    6.0 5.0000
    """
    decay = hyper.DECAY.check(hyper.DECAY.scalar(decay))
    return Average(checks.transformation(tx), decay).as_optax()


def averaged_weights(state: Tree, params: Tree) -> Any:
    """Returns ``params`` with each float leaf replaced by its average, in that leaf's dtype.

    >>> tx = adam_jax.average_weights(adam_jax.adam())
    >>> print(adam_jax.averaged_weights(tx.init(2.0), 2.0))
    2.0
    """

    def read(average: Tree, weight: Any) -> Any:
        if average is None or not is_trained(weight):
            return weight
        # A copy, so that it outlives a state that is donated.
        return reshard(jnp.array(average, jnp.result_type(weight), copy=True), weight)

    found = part_of(state, AverageState, "average_weights")
    _check_average(found, None, params)
    return jax.tree.map(read, found.average, params, is_leaf=is_none)
