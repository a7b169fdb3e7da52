"""AMSGrad: Adam that divides by the largest second moment so far."""

from typing import Literal, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.hyper import choice
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._base.types import Number, Scalar, Transformation, Tree
from adam_jax._engine.build import DirectionOptions, Options, optimizer, scale_by, with_options
from adam_jax._rules.adam import MU, NU, Adam

Convention = Literal["optax", "pytorch", "paper"]


class AMSGrad(Adam):
    """Corrects the bias after the maximum, as PyTorch does."""

    # A maximum would keep the upward roundings and creep. It never decays, so it cannot stall.
    slots = MU, NU, Slot("nu_max", signed=False, nearest=True, corrected_by="b2")
    state = optax.ScaleByAmsgradState

    def scalars(self, h: Numbers) -> Numbers:
        return super().scalars(h).replace(before=1.0)

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        m, v = super().advance(k, g, old, weight)
        return m, v, jnp.maximum(old.nu_max, v * k.before)


class CorrectedAMSGrad(AMSGrad):
    """Corrects it before the maximum, as Optax does."""

    slots = MU, NU, Slot("nu_max", signed=False, nearest=True)

    def scalars(self, h: Numbers) -> Numbers:
        return super().scalars(h).replace(b2=h.b2._replace(correction=1.0), before=h.b2.correction)


def _chosen(convention: str, both: bool, mu: bool, nu: bool) -> tuple[Rule, list[str]]:
    """Returns the rule, and the rates that are corrected."""
    convention = choice("convention", convention, ("optax", "pytorch", "paper"))
    corrected = [name for name, on in (("b1", mu), ("b2", nu)) if on and both]
    rule = CorrectedAMSGrad() if convention == "optax" else AMSGrad()
    return rule, [] if convention == "paper" else corrected


@with_options
def amsgrad(
    learning_rate: Number = 1e-3,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    convention: Convention = "optax",
    bias_correction: bool = True,
    weight_decay: Number | None = None,
    mask: Tree = None,
    **options: Unpack[Options],
) -> Transformation:
    """`adam` that divides by a running maximum w of v (Reddi, Kale & Kumar).

    Args:
        convention: With c = 1 - b2^t, "optax" keeps ``w = max(w, v / c)``; "pytorch" keeps
            ``w = max(w, v)`` and uses ``w / c``; "paper" corrects neither moment.
        weight_decay: With ``mask``, as in `adamw`.

    >>> tx = adam_jax.amsgrad(0.1, convention="paper")
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.3162
    """
    rule, corrected = _chosen(convention, bias_correction, bias_correction_mu, bias_correction_nu)
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    decays = dict(weight_decay=weight_decay, mask=mask)
    chosen = dict(mu_dtype=mu_dtype, bias_correction=corrected)
    return optimizer(rule, learning_rate, **hypers, **decays, **chosen, **options)


@with_options
def scale_by_amsgrad(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    convention: Convention = "optax",
    bias_correction: bool = True,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of `amsgrad`.

    >>> tx = adam_jax.scale_by_amsgrad()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    1.0000
    """
    rule, corrected = _chosen(convention, bias_correction, bias_correction_mu, bias_correction_nu)
    hypers = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    chosen = dict(mu_dtype=mu_dtype, bias_correction=corrected)
    return scale_by(rule, **hypers, **chosen, **options)
