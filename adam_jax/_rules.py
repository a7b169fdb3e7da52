"""The mathematics of each optimizer, on one array.

A rule has three parts. ``scalars`` runs once a step and turns the hyperparameters ``h`` into the
numbers ``k`` that the other two use. ``advance`` gives the new moments. ``direction`` gives the
step, before decay and learning rate, from the moments as they were stored.

``h`` holds each hyperparameter by name (b1 and b2 as `Rate`), the step ``t`` = 1, 2, ..., and the
corrections ``c1`` = 1 / (1 - b1^t), ``c1_next`` and ``c2``, which are 1 when switched off.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from adam_jax._rates import Rate, rectification

Scalars = dict[str, Any]
Moments = tuple[Array, ...]


def square(x: Array) -> Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def by_parts(fn: Callable[[Array], Array], x: Array) -> Array:
    return lax.complex(fn(x.real), fn(x.imag)) if jnp.iscomplexobj(x) else fn(x)


def at_least(x: Array, low: Any) -> Array:
    """A maximum that passes NaN on and is one instruction on a CPU."""
    return jnp.where(x < low, low, x)


def clamp(x: Array, limit: Any) -> Array:
    return by_parts(lambda x: at_least(jnp.where(x > limit, limit, x), -limit), x)


def positive(v: Array) -> Array:
    """Lifts a square that is zero or has underflowed, so that roots and quotients stay finite."""
    return at_least(v, float(jnp.finfo(v.dtype).tiny))


def root(k: Any, v: Array) -> Array:
    # The smallest normal number does `positive`'s work here, at no cost for each element.
    return jnp.sqrt(v * k.c2 + (k.eps_root + float(jnp.finfo(v.dtype).tiny) * k.c2)) + k.eps


@dataclass(frozen=True)
class Rule:
    """Passes the gradient through. Subclasses list their moments in ``slots``."""

    # Which layout of `_packed` holds the moments, if any does.
    packing: ClassVar[str | None] = None
    # Whether the gradient is squared, and so has to be kept from overflowing.
    squares: ClassVar[bool] = False

    @property
    def slots(self) -> tuple[str, ...]:
        return ()

    def scalars(self, h: Any) -> Scalars:
        return {}

    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        return ()

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        return g

    def nu_decay(self, k: Any) -> Any:
        """The factor by which nu shrinks at a zero gradient; packed storage applies it exactly."""
        return k.b2.value

    def mu_bound(self, k: Any) -> Any:
        """The largest ``|mu| / sqrt(nu)``, by Cauchy-Schwarz; it sets packed mu's range."""
        slack = 1 - k.b1.value**2 / jnp.maximum(k.b2.value, 1e-12)
        return k.b1.gain / jnp.sqrt(k.b2.gain * jnp.maximum(slack, 0))


class BiasCorrection(Rule):
    def scalars(self, h: Any) -> Scalars:
        return {"factor": h.c1 / jnp.sqrt(h.c2)}

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        return k.factor * g


@dataclass(frozen=True)
class Adam(Rule):
    nesterov: bool = False

    packing: ClassVar[str | None] = "adam"
    squares = True

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mu", "nu")

    def scalars(self, h: Any) -> Scalars:
        k = {"b1": h.b1, "b2": h.b2, "c1": h.c1, "c2": h.c2, "eps": h.eps, "eps_root": h.eps_root}
        if self.nesterov:
            k |= {"c1": h.b1_next.value * h.c1_next, "fresh": h.b1.gain * h.c1}
        return k

    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        return k.b1.average(old[0], g), k.b2.average(old[1], square(g))

    def mean(self, k: Any, g: Array, m: Array) -> Array:
        return k.c1 * m + k.fresh * g if self.nesterov else k.c1 * m

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        return self.mean(k, g, new[0]) / root(k, new[-1])


@dataclass(frozen=True)
class AMSGrad(Adam):
    correct_before_max: bool = True

    packing = None

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mu", "nu", "nu_max")

    def scalars(self, h: Any) -> Scalars:
        before, after = (h.c2, 1.0) if self.correct_before_max else (1.0, h.c2)
        return super().scalars(h) | {"c2": after, "c2_before": before}

    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        m, v = super().advance(k, g, *old)
        return m, v, jnp.maximum(old[2], v * k.c2_before)


class RAdam(Adam):
    def scalars(self, h: Any) -> Scalars:
        factor, active = rectification(h.b2, h.t, h.threshold)
        return super().scalars(h) | {"adaptive": factor, "plain": jnp.where(active, 0.0, 1.0)}

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        return self.mean(k, g, new[0]) * (k.adaptive / root(k, new[1]) + k.plain)


class AdamNC(Adam):
    def scalars(self, h: Any) -> Scalars:
        h.b2 = Rate.of(1 - 1 / h.t, 1 / h.t)
        return super().scalars(h)

    def mu_bound(self, k: Any) -> Any:
        # The bound grows with t. Only rare spikes come near it, and a wider range is coarser.
        return jnp.minimum(jnp.sqrt(k.b1.gain / (2 - k.b1.gain) / k.b2.gain), 100)


class AdaBelief(Adam):
    packing = None  # g - mu would be mostly mu's rounding error.

    def scalars(self, h: Any) -> Scalars:
        return super().scalars(h) | {"eps_root": 0.0, "floor": h.eps_root}

    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        m = k.b1.average(old[0], g)
        # g has been cut so that its own square fits, but g - m can be twice as large.
        surprise = clamp(g - m, 2.0 ** (jnp.finfo(g.dtype).maxexp // 2 - 1))
        return m, k.b2.average(old[1], square(surprise)) + k.floor


class Yogi(Adam):
    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        m, v = old
        return k.b1.average(m, g), v - k.b2.gain * jnp.sign(v - square(g)) * square(g)

    def nu_decay(self, k: Any) -> Any:
        return 1.0


class AdamAtan2(Adam):
    def scalars(self, h: Any) -> Scalars:
        return super().scalars(h) | {"a": h.a, "b": h.b}

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        run = k.b * root(k, new[1])
        return k.a * by_parts(lambda rise: jnp.arctan(rise / run), self.mean(k, g, new[0]))


class AdaMax(Adam):
    packing = "adamax"
    squares = False

    def scalars(self, h: Any) -> Scalars:
        # A decay of a few float32 spacings rounds the same way step after step. For such a b2,
        # nu is decayed once in `period` steps, and `lag` is the decay that it is still owed.
        period = jnp.maximum(1, jnp.floor(1e-4 / lax.stop_gradient(h.b2.gain)))
        phase = h.t % period
        lumped = jnp.where(phase == 0, jnp.expm1(period * h.b2.log), 0)
        b2 = h.b2._replace(rest=jnp.where(period > 1, lumped, h.b2.rest))
        lag = jnp.exp(-phase * h.b2.log)
        return {"b1": h.b1, "b2": b2, "c1": h.c1 * lag, "eps": h.eps, "lag": lag}

    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        m, u = old
        return k.b1.average(m, g), jnp.maximum(k.b2.decay(u), (jnp.abs(g) + k.eps) * k.lag)

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        m, u = new
        return k.c1 * (m / at_least(u, float(jnp.finfo(u.dtype).tiny) ** 0.5))

    def mu_bound(self, k: Any) -> Any:
        slack = 1 - k.b1.value / jnp.maximum(k.b2.value, 1e-12)
        return jnp.where(slack < -1e-6, jnp.inf, k.b1.gain / jnp.maximum(slack, k.b1.gain / 16))


class ADOPT(Adam):
    packing = "adopt"

    def scalars(self, h: Any) -> Scalars:
        def after_first(rate: Rate, first: Rate) -> Rate:
            return Rate(*(jnp.where(h.t > 1, a, b) for a, b in zip(rate, first, strict=True)))

        b1, b2 = after_first(h.b1, Rate(1.0, 0.0, 0.0)), after_first(h.b2, Rate(0.0, 0.0, 1.0))
        return {"b1": b1, "b2": b2, "c2": h.c2, "eps": h.eps, "clip": h.clip_value_fn}

    def normalized(self, k: Any, g: Array, v: Array) -> Array:
        return clamp(g / at_least(jnp.sqrt(positive(v * k.c2)), k.eps), k.clip)

    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        m, v = old
        return k.b1.average(m, self.normalized(k, g, v)), k.b2.average(v, square(g))

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        return k.b1.average(new[0], self.normalized(k, g, old[1])) if self.nesterov else new[0]

    def mu_bound(self, k: Any) -> Any:
        # mu is already normalized, and clipped. The default clip passes 16 at step 65,536.
        return jnp.maximum(k.clip, 16)


@dataclass(frozen=True)
class RMSProp(Rule):
    centered: bool = False
    eps_in_sqrt: bool = True

    squares = True

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mu", "nu") if self.centered else ("nu",)

    def scalars(self, h: Any) -> Scalars:
        eps, eps_root = (0.0, h.eps) if self.eps_in_sqrt else (h.eps, 0.0)
        return {"b2": h.b2, "c2": h.c2, "eps": eps, "eps_root": eps_root}

    def advance(self, k: Any, g: Array, *old: Array) -> Moments:
        v = k.b2.average(old[-1], square(g))
        return (k.b2.average(old[0], g), v) if self.centered else (v,)

    def direction(self, k: Any, g: Array, old: Moments, new: Moments) -> Array:
        return g / root(k, at_least(new[1] - k.c2 * square(new[0]), 0) if self.centered else new[0])


def trust_ratio(update: Array, weight: Array) -> Array:
    """LAMB's ``|weight| / |update|`` over a whole array, or 1 where either is zero."""
    w, u = jnp.sum(square(weight)), jnp.sum(square(update))
    return jnp.where((w == 0) | (u == 0), 1, jnp.sqrt(positive(w)) / jnp.sqrt(positive(u)))
