"""The wrapper that chooses how 16-bit weights are rounded after any transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax._base import rows
from adam_jax._base.types import Transformation, Tree
from adam_jax._engine.build import Rounding, build
from adam_jax._engine.pending import Pending
from adam_jax._rules.links import Identity
from adam_jax._wrappers.stepping import Chain


def _widened(x: Any) -> Any:
    if getattr(x, "dtype", None) != jnp.float16:
        return x
    is_outline = isinstance(x, jax.ShapeDtypeStruct)
    return x.update(dtype=jnp.float32) if is_outline else x.astype(jnp.float32)


class _Rounded(Chain):
    """A transformation, and then the link that rounds, which has a state of its own."""

    def init(self, params: Tree) -> Tree:
        return self.links[0].init(jax.tree.map(_widened, params)), self.links[1].init(params)

    def _lead(self, given: Pending, state: Tree, params: Tree, extra: Any) -> tuple[Pending, tuple]:
        # A small update would underflow in float16 before it is rounded.
        grads, params = jax.tree.map(_widened, (given.grads, params))
        return super()._lead(given.on(grads), state, params, extra)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        rows.refuse(Pending.of(grads).grads)
        return super().step(params, grads, state, **extra)


def round_weights(
    tx: optax.GradientTransformation, rounding: Rounding = "stochastic"
) -> Transformation:
    """Wraps any transformation so that its ``update`` rounds 16-bit weights as you choose.

    `chain` and `step` already round stochastically. This adds the other kinds, and a count of its
    own for the random bits. ``tx`` is given float16 arrays as float32.
    The state is ``(tx's state, the rounding's state)``.

    >>> tx = adam_jax.round_weights(optax.sgd(1e-3))
    >>> w = jnp.ones(10_000, jnp.bfloat16)
    >>> w, _ = adam_jax.step(tx, w, w, tx.init(w))
    >>> print(f"{w.astype(float).mean():.3f}")
    0.999
    """
    return _Rounded((tx, build(Identity(), rounding=rounding).as_optax())).as_optax()
