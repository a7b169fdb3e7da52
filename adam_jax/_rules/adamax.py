"""AdaMax: Adam that divides by a decaying maximum of the gradient's size."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Slot
from adam_jax._base.types import Number, Scalar, Transformation, Tree
from adam_jax._engine.build import DirectionOptions, Options, optimizer, scale_by, with_options
from adam_jax._numerics.elementwise import at_least
from adam_jax._rules.adam import MU, Adam


class AdaMax(Adam):
    slots = MU, Slot("nu", signed=False, power=1)

    def scalars(self, h: Numbers) -> Numbers:
        # A decay of a few float32 spacings rounds the same way step after step. For such a b2,
        # nu is decayed once in `period` steps, and `lag` is the decay that it is still owed.
        period = jnp.maximum(1, jnp.floor(1e-4 / lax.stop_gradient(h.b2.gain)))
        phase = h.t % period
        lumped = jnp.where(phase == 0, jnp.expm1(period * h.b2.log), 0)
        b2 = h.b2._replace(rest=jnp.where(period > 1, lumped, h.b2.rest))
        lag = jnp.exp(-phase * h.b2.log)
        return Numbers(
            b1=h.b1._replace(correction=h.b1.correction * lag), b2=b2, eps=h.eps, lag=lag
        )

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        return k.b1.average(old.mu, g), jnp.maximum(
            k.b2.decay(old.nu), (jnp.abs(g) + k.eps) * k.lag
        )

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        return k.b1.correction * (new.mu / at_least(new.nu, float(jnp.finfo(g.dtype).tiny) ** 0.5))

    def mu_bound(self, k: Numbers) -> Array:
        slack = 1 - k.b1.value / jnp.maximum(k.b2.value, 1e-12)
        return jnp.where(slack < -1e-6, jnp.inf, k.b1.gain / jnp.maximum(slack, k.b1.gain / 16))


@with_options
def adamax(
    learning_rate: Number = 2e-3,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    *,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """AdaMax (Kingma & Ba): ``u = max(b2 u, |g| + eps)``, and the step is ``m / (1 - b1^t) / u``.

    >>> tx = adam_jax.adamax()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.0020
    """
    given = dict(b1=b1, b2=b2, eps=eps, mu_dtype=mu_dtype, bias_correction=bias_correction)
    return optimizer(AdaMax(), learning_rate, **given, **options)


@with_options
def adamaxw(
    learning_rate: Number = 2e-3,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Number = 1e-4,
    mask: Tree = None,
    *,
    bias_correction: bool = True,
    independent_decay: bool = False,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """`adamax` with the weight decay of `adamw`.

    >>> tx = adam_jax.adamaxw(0.1, weight_decay=0.5)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.1500
    """
    given = dict(b1=b1, b2=b2, eps=eps, mu_dtype=mu_dtype, bias_correction=bias_correction)
    decays = dict(weight_decay=weight_decay, mask=mask, independent_decay=independent_decay)
    return optimizer(AdaMax(), learning_rate, **given, **decays, **options)


@with_options
def scale_by_adamax(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    *,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of `adamax`.

    >>> tx = adam_jax.scale_by_adamax()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    1.0000
    """
    given = dict(b1=b1, b2=b2, eps=eps, mu_dtype=mu_dtype, bias_correction=bias_correction)
    return scale_by(AdaMax(), **given, **options)
