"""Dynamic loss scaling, for gradients in float16."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax._base import hyper
from adam_jax._base.fields import part_of
from adam_jax._base.hyper import Hyper
from adam_jax._base.types import Scalar, Transformation, Tree
from adam_jax._engine import transform
from adam_jax._engine.pending import Pending
from adam_jax._engine.transform import Wrapper
from adam_jax._wrappers import checks, stepping
from adam_jax._wrappers.scale_state import LossScaleState
from adam_jax._wrappers.skip import Skip, measured, skip_bad_steps

_INITIAL = Hyper("initial_scale", low=2.0**-16, high=2.0**32, schedulable=False)


@functools.partial(jax.jit, inline=True)
def _adapted(scale: Any, streak: Any, is_finite: Any, interval: Any, weight: Any) -> tuple:
    grows = streak + 1 >= interval
    moved = scale * jnp.where(is_finite, jnp.where(grows, 2, 1), 0.5)
    new = jnp.clip(moved, _INITIAL.low, _INITIAL.high), jnp.where(is_finite & ~grows, streak + 1, 0)
    # A micro-batch without tokens may have a gradient of 0 / 0, which is no overflow.
    return optax.tree.where(jnp.all(weight == 0), (scale, streak), new)


@dataclass(frozen=True, eq=False)
class ScaleLoss(Wrapper):
    """Its inner transformation skips."""

    initial_scale: Any
    growth_interval: Any

    def init(self, params: Tree) -> LossScaleState:
        scale = jnp.array(self.initial_scale, jnp.float32)
        return LossScaleState(scale, jnp.zeros((), jnp.int32), self.inner.init(params))

    def _unscaled(
        self, grads: Tree, state: Tree, params: Tree, extra: Any
    ) -> tuple[Pending, tuple]:
        checks.state(state, LossScaleState, scale=jnp.floating, finite_in_a_row=jnp.integer)
        given: Any = measured(Pending.of(grads), state, params)
        weight, finite = extra.get("weight", 1), given.size.is_finite
        own = _adapted(state.scale, state.finite_in_a_row, finite, self.growth_interval, weight)
        return given.times(1 / jnp.asarray(state.scale), widens=True), own

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        given, own = self._unscaled(grads, state, params, extra)
        updates, inner = transform.update(self.inner, given, state.inner_state, params, **extra)
        return updates, LossScaleState._make([*own, inner])

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        given, own = self._unscaled(grads, state, params, extra)
        params, inner = stepping.run(self.inner, params, given, state.inner_state, **extra)
        return params, LossScaleState._make([*own, inner])


def scale_loss(
    tx: optax.GradientTransformation, initial_scale: Scalar = 2.0**15, growth_interval: int = 2000
) -> Transformation:
    """Runs ``tx`` on gradients of the loss times `loss_scale`, divided by that scale in float32.

    A gradient that is not finite is skipped, as by `skip_bad_steps`, and halves the scale.
    ``growth_interval`` finite ones in a row double it. It stays between 2^-16 and 2^32.

    >>> tx = adam_jax.scale_loss(optax.sgd(1.0))
    >>> w, state = adam_jax.step(tx, 0.0, jnp.float16(jnp.inf), tx.init(0.0))
    >>> print(w, adam_jax.loss_scale(state), adam_jax.step(tx, w, jnp.float16(4096), state)[0])
    0.0 16384.0 -0.25
    """
    skips = isinstance(transform.own_transform(checks.transformation(tx)), Skip)
    numbers = _INITIAL.check(initial_scale), hyper.count("growth_interval", growth_interval)
    return ScaleLoss(tx if skips else skip_bad_steps(tx), *numbers).as_optax()


def loss_scale(state: Tree) -> jax.Array:
    """Returns what to multiply the next loss by, wherever `scale_loss` is in ``state``.

    >>> print(adam_jax.loss_scale(adam_jax.scale_loss(adam_jax.adam()).init(0.0)))
    32768.0
    """
    return jax.tree.leaves(part_of(state, LossScaleState, "scale_loss").scale)[0]
