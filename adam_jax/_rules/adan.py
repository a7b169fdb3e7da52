"""Adan: Adam that also averages the gradient's change from step to step."""

from typing import Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.hyper import B1, B2, EPS, EPS_ROOT, Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._base.types import Number, Scalar, Transformation, Tree
from adam_jax._engine.build import Options, optimizer, with_options
from adam_jax._numerics.elementwise import root, squarable, square


class Adan(Rule):
    slots = (
        Slot("m", corrected_by="b1"),
        Slot("v", corrected_by="b2"),
        Slot("n", signed=False, corrected_by="b3"),
        Slot("g"),
    )
    hypers = B1, B2, Hyper.rate("b3"), EPS, EPS_ROOT
    state, elementwise = optax.ScaleByAdanState, True

    def scalars(self, h: Numbers) -> Numbers:
        return h.replace(has_past=jnp.where(h.t > 1, 1.0, 0.0))

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        change = k.has_past * (g - old.g)
        n = k.b3.average(old.n, square(squarable(g + k.b2.gain * change)))
        return k.b1.average(old.m, g), k.b2.average(old.v, change), n, g

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        ahead = k.b1.correction * new.m + k.b2.gain * k.b2.correction * new.v
        return ahead / root(new.n, k.b3.correction, k.eps, k.eps_root)


@with_options
def adan(
    learning_rate: Number = 1e-3,
    b1: Number = 0.98,
    b2: Number = 0.92,
    b3: Number = 0.99,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 1e-8,
    weight_decay: Number = 0.0,
    mask: Tree = None,
    *,
    bias_correction: bool = True,
    independent_decay: bool = False,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """Adan, as ``optax.adan``. With d the gradient's change since the last step::

        m = b1 m + (1 - b1) g          v = b2 v + (1 - b2) d
        n = b3 n + (1 - b3) |g + (1 - b2) d|^2

    The step is ``(m + (1 - b2) v) / (sqrt(n + eps_root) + eps)``, of the corrected averages.
    ``mu_dtype`` is that of m, v and the last gradient, and ``nu_dtype`` that of n.

    >>> tx = adam_jax.adan(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.1000
    """
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root, b3=b3)
    decays = dict(weight_decay=weight_decay, mask=mask, independent_decay=independent_decay)
    chosen = dict(mu_dtype=mu_dtype, bias_correction=bias_correction)
    return optimizer(Adan(), learning_rate, **hypers, **decays, **chosen, **options)
