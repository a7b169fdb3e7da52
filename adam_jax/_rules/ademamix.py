"""AdEMAMix: Adam with a second, slow average of the gradients."""

from typing import Unpack

import optax
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.hyper import B1, B2, EPS, EPS_ROOT, Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._base.types import Number, Scalar, Transformation, Tree
from adam_jax._engine.build import Options, optimizer, with_options
from adam_jax._numerics.elementwise import root, square
from adam_jax._rules.adam import NU


class AdEMAMix(Rule):
    slots = Slot("m1", corrected_by="b1"), Slot("m2"), NU
    hypers = B1, B2, Hyper.rate("b3", corrected=False), Hyper("alpha"), EPS, EPS_ROOT
    state, elementwise = optax.contrib.ScaleByAdemamixState, True

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        return k.b1.average(old.m1, g), k.b3.average(old.m2, g), k.b2.average(old.nu, square(g))

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        mixed = k.b1.correction * new.m1 + k.alpha * new.m2
        return mixed / root(new.nu, k.b2.correction, k.eps, k.eps_root)


@with_options
def ademamix(
    learning_rate: Number = 1e-3,
    b1: Number = 0.9,
    b2: Number = 0.999,
    b3: Number = 0.9999,
    alpha: Number = 5.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Number = 0.0,
    mask: Tree = None,
    *,
    bias_correction: bool = True,
    independent_decay: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """`adamw` with ``alpha m2`` added to the numerator, as ``optax.contrib.ademamix``.

    ``m2 = b3 m2 + (1 - b3) g`` has no bias correction. ``mu_dtype`` is that of both averages of g.

    >>> tx = adam_jax.ademamix(0.1, b3=0.99)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.1050
    """
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root, b3=b3, alpha=alpha)
    decays = dict(weight_decay=weight_decay, mask=mask, independent_decay=independent_decay)
    chosen = dict(mu_dtype=mu_dtype, bias_correction=bias_correction)
    return optimizer(AdEMAMix(), learning_rate, **hypers, **decays, **chosen, **options)
