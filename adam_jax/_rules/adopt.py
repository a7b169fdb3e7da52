"""ADOPT: it normalizes each gradient by the previous second moment, and then averages."""

import math
from typing import Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax._base.hyper import EPS, Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Slot
from adam_jax._base.types import Number, Scalar, Transformation
from adam_jax._engine.build import DirectionOptions, Options, optimizer, scale_by, with_options
from adam_jax._numerics.elementwise import at_least, clamp, positive, square
from adam_jax._numerics.rates import Rate
from adam_jax._rules.adam import Adam


class ADOPT(Adam):
    slots = Slot("mu", power=0), Slot("nu", signed=False)
    hypers = *(Hyper.rate(b, corrected=False) for b in ("b1", "b2")), EPS, Hyper("clip_value_fn")

    def __init__(self, nesterov: bool, clips: bool) -> None:
        self.nesterov, self.clips = bool(nesterov), bool(clips)

    def scalars(self, h: Numbers) -> Numbers:
        def after_first(rate: Rate, *first: float) -> Rate:
            return Rate(*(jnp.where(h.t > 1, a, b) for a, b in zip(rate, first, strict=True)))

        b1, b2 = after_first(h.b1, 1.0, 0.0, 0.0, 1.0), after_first(h.b2, 0.0, 0.0, 1.0, 1.0)
        return Numbers(b1=b1, b2=b2, eps=h.eps, clip=h.clip_value_fn if self.clips else math.inf)

    def normalized(self, k: Numbers, g: Array, v: Array) -> Array:
        return clamp(g / at_least(jnp.sqrt(positive(v * k.b2.correction)), k.eps), k.clip)

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        return k.b1.average(old.mu, self.normalized(k, g, old.nu)), k.b2.average(old.nu, square(g))

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        return k.b1.average(new.mu, self.normalized(k, g, old.nu)) if self.nesterov else new.mu

    def mu_bound(self, k: Numbers) -> Array:
        # mu is already normalized, and clipped. The default clip passes 16 at step 65,536.
        return jnp.maximum(k.clip, 16)

    def needs_precision(self, hypers: Numbers, largest_bound: float) -> str | None:
        if not self.clips:
            return "with use_clipping=False its mu has no bound"
        if isinstance(clip := hypers.clip_value_fn, float) and clip > largest_bound:
            return f"clip_value_fn={clip} lets its mu pass {largest_bound}"
        return None


def fourth_root(count: ArrayLike) -> Array:
    return jnp.asarray(count, float) ** 0.25


@with_options
def adopt(
    learning_rate: Number = 1e-3,
    b1: Number = 0.9,
    b2: Number = 0.9999,
    eps: Scalar = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Number = fourth_root,
    **options: Unpack[Options],
) -> Transformation:
    """ADOPT, as ``optax.contrib.adopt``: it normalizes by the previous v, then averages.

    The first step only sets ``v = |g|^2``. After it, ``z = g / max(sqrt(v), eps)`` is clipped to
    ``clip_value_fn(count)``, ``m = b1 m + (1 - b1) z`` is the step, and v is updated last.

    >>> tx = adam_jax.adopt(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.0000
    """
    given = dict(b1=b1, b2=b2, eps=eps, clip_value_fn=clip_value_fn, mu_dtype=mu_dtype)
    return optimizer(ADOPT(nesterov, use_clipping), learning_rate, **given, **options)


@with_options
def scale_by_adopt(
    b1: Number = 0.9,
    b2: Number = 0.9999,
    eps: Scalar = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Number = fourth_root,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of `adopt`.

    >>> tx = adam_jax.scale_by_adopt()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    0.0000
    """
    given = dict(b1=b1, b2=b2, eps=eps, clip_value_fn=clip_value_fn, mu_dtype=mu_dtype)
    return scale_by(ADOPT(nesterov, use_clipping), **given, **options)
