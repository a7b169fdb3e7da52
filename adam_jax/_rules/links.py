"""Adam link by link, and the schedule of its convergence proofs."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.hyper import B1, B2, STEP_SIZE, count
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule
from adam_jax._base.types import Number, Scalar, Transformation
from adam_jax._engine.build import DirectionOptions, Rounding, build, rate, scale_by, with_options
from adam_jax._rules.adam import Adam


class CountState(NamedTuple):
    """The state of a link that keeps no moments."""

    count: Any  # type: ignore[assignment]


class Identity(Rule):
    state, elementwise = CountState, True

    def scalars(self, h: Numbers) -> Numbers:
        return Numbers()

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        return g


class BiasCorrection(Identity):
    hypers = B1, B2

    def scalars(self, h: Numbers) -> Numbers:
        return Numbers(factor=h.b1.correction / jnp.sqrt(h.b2.correction))

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        return k.factor * g


@with_options
def scale_by_moments(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    *,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """Turns the gradient into ``m / (sqrt(v) + eps)``, with no bias correction.

    >>> tx = adam_jax.scale_by_moments(0.5, 0.75)
    >>> print(tx.update(2.0, tx.init(0.0))[0])
    1.0
    """
    given = dict(b1=b1, b2=b2, eps=eps, mu_dtype=mu_dtype, bias_correction=False)
    return scale_by(Adam(), **given, **options)


def scale_by_bias_correction(b1: Number = 0.9, b2: Number = 0.999) -> Transformation:
    """Multiplies by ``sqrt(1 - b2^t) / (1 - b1^t)``.

    After `scale_by_moments` this is Kingma & Ba's efficient form, whose eps is not corrected.

    >>> tx = adam_jax.scale_by_bias_correction(0.75, 0.75)
    >>> print(f"{tx.update(1.0, tx.init(0.0))[0]:.4f}")
    2.0000
    """
    return scale_by(BiasCorrection(), b1=b1, b2=b2)


def scale_by_step_size(
    step_size: Number = 1e-3, *, rounding: Rounding = "stochastic"
) -> Transformation:
    """Multiplies by ``-step_size``, and rounds the update of 16-bit weights as `adam` does.

    >>> tx = adam_jax.scale_by_step_size(0.5)
    >>> print(tx.update(1.0, tx.init(0.0))[0])
    -0.5
    """
    return build(Identity(), learning_rate=rate(step_size, STEP_SIZE), rounding=rounding).as_optax()


@dataclass(frozen=True)
class _InverseSqrt:
    step_size: Any
    steps_per_epoch: int

    def __call__(self, count: Any) -> Array:
        epoch = jnp.asarray(count // self.steps_per_epoch, float) + 1
        return self.step_size / jnp.sqrt(self.steps_per_epoch * epoch)


def inverse_sqrt_schedule(step_size: Scalar, steps_per_epoch: int = 1) -> optax.Schedule:
    """Returns ``step_size / sqrt(n k)`` throughout epoch k = 1, 2, ... of n steps.

    >>> schedule = adam_jax.inverse_sqrt_schedule(1.0, steps_per_epoch=4)
    >>> print(schedule(0), schedule(3), schedule(12))
    0.5 0.5 0.25
    """
    n = count("steps_per_epoch", steps_per_epoch)
    return _InverseSqrt(rate(step_size, STEP_SIZE), n)
