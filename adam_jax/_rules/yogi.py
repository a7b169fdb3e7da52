"""Yogi: Adam whose second moment changes by addition."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax._base.hyper import Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments
from adam_jax._base.types import Number, Scalar, Transformation
from adam_jax._engine.build import DirectionOptions, Options, optimizer, scale_by, with_options
from adam_jax._numerics.elementwise import square
from adam_jax._rules.adam import Adam

_FIRST = Hyper("initial_accumulator_value", 1e-6, schedulable=False)


class Yogi(Adam):
    hypers = *Adam.hypers, _FIRST

    def first(self, h: Numbers, weight: Array) -> tuple[ArrayLike, ...]:
        return 0, h.initial_accumulator_value

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        change = k.b2.gain * jnp.sign(old.nu - square(g)) * square(g)
        return k.b1.average(old.mu, g), old.nu - change

    def nu_decay(self, k: Numbers) -> ArrayLike:
        return 1.0


@with_options
def yogi(
    learning_rate: Number = 1e-3,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-3,
    *,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """`adam` with ``v -= (1 - b2) sign(v - |g|^2) |g|^2``, from v = 1e-6, as ``optax.yogi``.

    >>> tx = adam_jax.yogi(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.0999
    """
    given = dict(b1=b1, b2=b2, eps=eps, mu_dtype=mu_dtype, bias_correction=bias_correction)
    return optimizer(Yogi(), learning_rate, **given, **options)


@with_options
def scale_by_yogi(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-3,
    eps_root: Scalar = 0.0,
    initial_accumulator_value: Scalar = 1e-6,
    *,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of `yogi`.

    >>> tx = adam_jax.scale_by_yogi()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    0.9994
    """
    hypers = dict(
        b1=b1,
        b2=b2,
        eps=eps,
        eps_root=eps_root,
        initial_accumulator_value=initial_accumulator_value,
    )
    chosen = dict(mu_dtype=mu_dtype, bias_correction=bias_correction)
    return scale_by(Yogi(), **hypers, **chosen, **options)
