"""Gradient accumulation."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax._base import hyper
from adam_jax._base.rows import is_rows
from adam_jax._base.types import Number, Transformation, Tree
from adam_jax._numerics.arrays import filled_like, is_none, is_trained, reshard, wide_dtype
from adam_jax._numerics.tracing import is_traced
from adam_jax._wrappers import checks, unused
from adam_jax._wrappers.gate import Gate, Run


def _zeros(weight: Any) -> jax.Array:
    if not is_trained(weight):
        return jnp.zeros(jnp.shape(weight), jnp.float32)
    return filled_like(weight, 0, wide_dtype(weight))


@functools.partial(jax.jit, inline=True)
def _mean_with(grad: Any, mean: jax.Array, seen: jax.Array) -> jax.Array:
    grad = jnp.asarray(grad, mean.dtype)
    grad = reshard(grad, mean) if grad.ndim else grad
    return unused.marked(mean + (grad - mean) * (1 / seen.astype(mean.dtype)))


@functools.partial(jax.jit, inline=True)
def _mean_without(mean: jax.Array, seen: jax.Array) -> jax.Array:
    return jnp.where((seen > 1) & unused.is_marked(mean), _mean_with(0, mean, seen), 0)


def _length(every: Any, count: Any) -> Any:
    """Returns how many gradients the window after ``count`` steps has."""
    if not callable(every):
        return every
    length = hyper.scalar("every", every(count))
    if is_traced(length):
        return length
    return hyper.count(f"every({count})", np.ceil(float(length)))


@dataclass(frozen=True, eq=False)
class Accumulate(Gate):
    every: Any

    def schedulable(self) -> list[Any]:
        return [self.every]

    def init(self, params: Tree) -> optax.MultiStepsState:
        counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return optax.MultiStepsState(*counts, self.inner.init(params), jax.tree.map(_zeros, params))

    def check(self, grads: Tree, state: Tree, params: Tree) -> None:
        counters = dict.fromkeys(("mini_step", "gradient_step"), jnp.integer)
        checks.state(state, optax.MultiStepsState, **counters)
        for path, g in jax.tree.leaves_with_path(grads, is_leaf=is_rows):
            if is_rows(g):
                raise TypeError(
                    f"accumulate got Rows for leaf {jax.tree_util.keystr(path)}, but it keeps a "
                    "dense mean. Stack the micro-batches' indices and values into one Rows instead."
                )
        checks.like_weights("MultiStepsState.acc_grads", state.acc_grads, grads, params)

    def advance(self, run: Run, grads: Tree, state: Tree, params: Tree) -> optax.MultiStepsState:
        seen = jnp.asarray(state.mini_step) + 1
        due = seen >= _length(self.every, state.gradient_step)

        def add(path: tuple, g: Any, mean: Tree) -> Any:
            if not is_trained(g):
                return jax.tree.map(lambda mean: _mean_without(mean, seen), mean)
            if jnp.shape(g) != jnp.shape(mean):
                raise ValueError(
                    f"The gradient of leaf {jax.tree_util.keystr(path)} has shape {jnp.shape(g)}, "
                    f"but its mean in acc_grads has shape {jnp.shape(mean)}. Pass gradients and "
                    "state that are shaped like the weights."
                )
            return _mean_with(g, mean, seen)

        means = jax.tree.map_with_path(add, grads, state.acc_grads, is_leaf=is_none)
        inner, means = run(due, state.inner_opt_state, means)
        return state._replace(
            mini_step=jnp.where(due, 0, seen),
            gradient_step=jnp.where(
                due, optax.safe_increment(state.gradient_step), state.gradient_step
            ),
            inner_opt_state=inner,
            acc_grads=means,
        )


def accumulate(tx: optax.GradientTransformation, every: Number) -> Transformation:
    """Averages ``every`` gradients, in float32 at least, and runs ``tx`` once on their mean.

    The other calls change neither the weights nor ``tx``'s state. The state is that of
    ``optax.MultiSteps``; its ``mini_step`` is 0 after a call that ran ``tx``. A gradient of None
    counts as zero, but ``tx`` gets None for a leaf that had no gradient in the whole window.

    Args:
        every: A whole number, or a schedule of how many times ``tx`` has run.

    >>> tx = adam_jax.accumulate(optax.sgd(1.0), every=2)
    >>> w, state = adam_jax.step(tx, 0.0, 1.0, tx.init(0.0))
    >>> print(w, adam_jax.step(tx, w, 3.0, state)[0])
    0.0 -2.0
    """
    every = every if callable(every) else hyper.count("every", every)
    with jax.ensure_compile_time_eval():
        _length(every, jnp.zeros((), jnp.int32))  # Under jit, a schedule's values cannot be seen.
    return Accumulate(checks.transformation(tx), every).as_optax()
