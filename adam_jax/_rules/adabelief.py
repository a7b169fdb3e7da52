"""AdaBelief: Adam whose second moment is that of the gradient's surprise."""

from typing import Unpack

import optax
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments
from adam_jax._base.types import Number, Scalar, Transformation, Tree
from adam_jax._engine.build import DirectionOptions, Options, optimizer, scale_by, with_options
from adam_jax._numerics.elementwise import squarable, square
from adam_jax._rules.adam import Adam


class AdaBelief(Adam):
    state = optax.ScaleByBeliefState

    def scalars(self, h: Numbers) -> Numbers:
        return super().scalars(h).replace(eps_root=0.0, floor=h.eps_root)

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        m = k.b1.average(old.mu, g)
        # g has been cut so that its own square fits, but g - m can be twice as large.
        return m, k.b2.average(old.nu, square(squarable(g - m))) + k.floor

    def needs_precision(self, hypers: Numbers, largest_bound: float) -> str | None:
        return "g - mu would be mostly mu's rounding error"


@with_options
def adabelief(
    learning_rate: Number = 1e-3,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: Number | None = None,
    weight_decay_mask: Tree = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    independent_decay: bool = False,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """`adam` with ``v = b2 v + (1 - b2) |g - m|^2 + eps_root``, as ``optax.adabelief``.

    >>> tx = adam_jax.adabelief(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.1111
    """
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    decays = dict(
        weight_decay=weight_decay, independent_decay=independent_decay, mask=weight_decay_mask
    )
    chosen = dict(mu_dtype=mu_dtype, bias_correction=bias_correction)
    return optimizer(AdaBelief(nesterov), learning_rate, **hypers, **decays, **chosen, **options)


@with_options
def scale_by_belief(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of `adabelief`.

    >>> tx = adam_jax.scale_by_belief()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    1.1111
    """
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    chosen = dict(mu_dtype=mu_dtype, bias_correction=bias_correction)
    return scale_by(AdaBelief(nesterov), **hypers, **chosen, **options)
