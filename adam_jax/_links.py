"""Adam link by link, and the link that rounds 16-bit weights."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax import _checks, _rows, _rules
from adam_jax._build import build
from adam_jax._step import Chain
from adam_jax._types import Backend, Number, Optimizer, Rounding, Scalar, Storage


def scale_by_moments(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    *,
    mu_dtype: Any = None,
    nu_dtype: Any = None,
    storage: Storage = "float",
    backend: Backend = "auto",
) -> Optimizer:
    """Turns the gradient into ``m / (sqrt(v) + eps)``, with no bias correction.

    >>> tx = adam_jax.scale_by_moments(0.5, 0.75)
    >>> print(tx.update(2.0, tx.init(0.0))[0])
    1.0
    """
    return build(_rules.Adam(), locals())


def scale_by_bias_correction(b1: Number = 0.9, b2: Number = 0.999) -> Optimizer:
    """Multiplies by ``sqrt(1 - b2^t) / (1 - b1^t)``.

    After `scale_by_moments` this is Kingma & Ba's efficient form, whose eps is not corrected.

    >>> tx = adam_jax.scale_by_bias_correction(0.75, 0.75)
    >>> print(f"{tx.update(1.0, tx.init(0.0))[0]:.4f}")
    2.0000
    """
    return build(_rules.BiasCorrection(), locals() | {"bias_correction": True})


def scale_by_step_size(step_size: Number = 1e-3, *, rounding: Rounding = "stochastic") -> Optimizer:
    """Multiplies by ``-step_size``, and rounds the update of 16-bit weights as `adam` does.

    >>> tx = adam_jax.scale_by_step_size(0.5)
    >>> print(tx.update(1.0, tx.init(0.0))[0])
    -0.5
    """
    return build(_rules.Rule(), locals())


def _widened(x: Any) -> Any:
    if getattr(x, "dtype", None) != jnp.float16:
        return x
    is_outline = isinstance(x, jax.ShapeDtypeStruct)
    return x.update(dtype=jnp.float32) if is_outline else x.astype(jnp.float32)


class _Rounded(Chain):
    """A transformation, and then the link that rounds, which has a state of its own."""

    def init(self, params: Any) -> Any:
        return self.links[0].init(jax.tree.map(_widened, params)), self.links[1].init(params)

    def _lead(self, grads: Any, state: Any, params: Any, extra: Any) -> tuple[Any, tuple]:
        # A small update would underflow in float16 before it is rounded.
        grads, params = jax.tree.map(_widened, (grads, params))
        return super()._lead(grads, state, params, extra)

    def step(self, params: Any, grads: Any, state: Any, **extra: Any) -> tuple[Any, Any]:
        _rows.refuse(grads)
        return super().step(params, grads, state, **extra)


def round_weights(tx: Any, rounding: Rounding = "stochastic") -> Optimizer:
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
    return _Rounded((tx, build(_rules.Rule(), {"rounding": rounding}))).as_optax()


@dataclass(frozen=True)
class _InverseSqrt:
    step_size: Any
    steps_per_epoch: int

    def __call__(self, count: Any) -> Any:
        epoch = jnp.asarray(count // self.steps_per_epoch, float) + 1
        return self.step_size / jnp.sqrt(self.steps_per_epoch * epoch)


def inverse_sqrt_schedule(step_size: Scalar, steps_per_epoch: int = 1) -> optax.Schedule:
    """Returns ``step_size / sqrt(n k)`` throughout epoch k = 1, 2, ... of n steps.

    >>> schedule = adam_jax.inverse_sqrt_schedule(1.0, steps_per_epoch=4)
    >>> print(schedule(0), schedule(3), schedule(12))
    0.5 0.5 0.25
    """
    n = _checks.count("steps_per_epoch", steps_per_epoch)
    return _InverseSqrt(_checks.number("step_size", step_size), n)
