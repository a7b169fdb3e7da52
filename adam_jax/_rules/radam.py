"""RAdam: Adam that damps its early steps."""

from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.hyper import Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments
from adam_jax._base.types import Number, Scalar, Transformation
from adam_jax._engine.build import DirectionOptions, Options, optimizer, scale_by, with_options
from adam_jax._numerics.rates import Rate
from adam_jax._rules.adam import Adam


def _rectification(b2: Rate, t: Array, threshold: Array) -> tuple[Array, Array]:
    """Returns RAdam's factor r_t (0 while it is not in force), and whether it is in force.

    ``rho_t = rho_inf - 2 t b^t / (1 - b^t)`` cancels to nothing early on. With ``y = -log(b) / 2``
    and ``L(y) = coth(y) - 1 / y`` it equals ``t + L(y) - t L(t y)``, which does not.
    """

    def langevin(y: Array) -> Array:
        tail: Any = 17.0
        for odd in range(15, 1, -2):
            tail = odd + y * y / tail
        return y / tail

    y = -b2.log / 2
    limit = 2 / b2.gain - 1
    early = t * y < 1
    lead = langevin(y) - t * langevin(jnp.minimum(t * y, 1))
    power = jnp.exp(-2 * jnp.maximum(t * y, 1))
    rho = jnp.where(early, t + lead, limit - 2 * t * power / (1 - power))
    # t + lead can round up to the threshold while rho_t is still below it.
    active = jnp.where(early, lead >= threshold - t, rho >= threshold) & (rho > 4)
    rho, limit = jnp.where(active, rho, 5), jnp.where(active, limit, 5)
    factor = jnp.sqrt((rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho)
    return jnp.where(active, factor, 0), active


class RAdam(Adam):
    hypers = *Adam.hypers, Hyper("threshold", schedulable=False)

    def scalars(self, h: Numbers) -> Numbers:
        factor, active = _rectification(h.b2, h.t, h.threshold)
        return super().scalars(h).replace(adaptive=factor, plain=jnp.where(active, 0.0, 1.0))

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        return self.numerator(k, g, new.mu) * (k.adaptive / self.denominator(k, new.nu) + k.plain)


@with_options
def radam(
    learning_rate: Number = 1e-3,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """Rectified Adam, as ``optax.radam``.

    With ``rho = 2 / (1 - b2) - 1`` and ``rho_t = rho - 2 t b2^t / (1 - b2^t)``, the step is the
    corrected m while ``rho_t < threshold``. Then it is `adam`'s step times
    ``sqrt((rho_t - 4) (rho_t - 2) rho / ((rho - 4) (rho - 2) rho_t))``.

    >>> tx = adam_jax.radam(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.2000
    """
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root, threshold=threshold)
    chosen = dict(mu_dtype=mu_dtype, bias_correction=bias_correction)
    return optimizer(RAdam(nesterov), learning_rate, **hypers, **chosen, **options)


@with_options
def scale_by_radam(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of `radam`.

    >>> tx = adam_jax.scale_by_radam()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    2.0000
    """
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root, threshold=threshold)
    chosen = dict(mu_dtype=mu_dtype, bias_correction=bias_correction)
    return scale_by(RAdam(nesterov), **hypers, **chosen, **options)
