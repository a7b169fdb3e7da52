"""AdamNC: Adam whose second moment is the plain mean of all squares."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adam_jax._base.hyper import EPS, EPS_ROOT, Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Slot
from adam_jax._base.types import Number, Scalar, Transformation
from adam_jax._engine.build import Options, optimizer, with_options
from adam_jax._numerics.rates import Rate
from adam_jax._rules.adam import Adam


class AdamNC(Adam):
    hypers = Hyper.rate("b1", corrected=False), EPS, EPS_ROOT
    slots = Slot("mu"), Slot("nu", signed=False)

    def scalars(self, h: Numbers) -> Numbers:
        return super().scalars(h.replace(b2=Rate.of(1 - 1 / h.t, 1 / h.t)))

    def mu_bound(self, k: Numbers) -> Array:
        # The bound grows with t. Only rare spikes come near it, and a wider range is coarser.
        return jnp.minimum(jnp.sqrt(k.b1.gain / (2 - k.b1.gain) / k.b2.gain), 100)


@with_options
def adamnc(
    learning_rate: Number = 1e-3,
    b1: Number = 0.9,
    eps: Scalar = 1e-8,
    *,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """AdamNC (Reddi, Kale & Kumar): uncorrected `adam` with b2 = 1 - 1/t, so v is the mean of g^2.

    The paper's proof also wants a learning rate that falls as 1 / sqrt(t), and a decaying b1.

    >>> tx = adam_jax.adamnc(0.1, b1=lambda count: 0.9 / (count + 1))
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.0100
    """
    return optimizer(AdamNC(), learning_rate, b1=b1, eps=eps, mu_dtype=mu_dtype, **options)
