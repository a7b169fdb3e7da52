"""RMSProp: a second moment alone."""

from typing import Any, ClassVar, Unpack

import jax
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax._base.hyper import DECAY, EPS, Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._base.types import Number, Scalar, Transformation
from adam_jax._engine.build import DirectionOptions, Options, build, rate, scale_by, with_options
from adam_jax._engine.state import Link
from adam_jax._numerics.elementwise import at_least, root, square
from adam_jax._rules.adam import NU


def _states(scale_by: Any) -> tuple[type, ...]:
    # Optax does not export the classes that have a count.
    return tuple(type(jax.eval_shape(scale_by(bias_correction=x).init, {})) for x in (True, False))


class RMSProp(Rule):
    slots: ClassVar[tuple[Slot, ...]] = (NU,)
    hypers: tuple[Hyper, ...] = DECAY, EPS, Hyper("initial_scale", 0.0, schedulable=False)
    state, uncounted_state = _states(optax.scale_by_rms)
    elementwise = True

    def __init__(self, eps_in_sqrt: bool) -> None:
        self.eps_in_sqrt = bool(eps_in_sqrt)

    def first(self, h: Numbers, weight: Array) -> tuple[ArrayLike, ...]:
        return tuple(0 if slot.signed else h.initial_scale for slot in self.slots)

    def scalars(self, h: Numbers) -> Numbers:
        eps, eps_root = (0.0, h.eps) if self.eps_in_sqrt else (h.eps, 0.0)
        return Numbers(b2=h.b2, eps=eps, eps_root=eps_root)

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        return (k.b2.average(old.nu, square(g)),)

    def spread(self, k: Numbers, new: Moments) -> Array:
        return new.nu

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        return g / root(self.spread(k, new), k.b2.correction, k.eps, k.eps_root)


class CenteredRMSProp(RMSProp):
    slots = Slot("mu", corrected_by="b2"), NU
    state, uncounted_state = _states(optax.scale_by_stddev)

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        return k.b2.average(old.mu, g), *super().advance(k, g, old, weight)

    def spread(self, k: Numbers, new: Moments) -> Array:
        return at_least(new.nu - k.b2.correction * square(new.mu), 0)


@with_options
def rmsprop(
    learning_rate: Number = 1e-3,
    decay: Number = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """RMSProp, as ``optax.rmsprop``: the step is ``g / sqrt(v + eps)``.

    Args:
        decay: The decay rate of v, which is Adam's b2.
        centered: Subtract the square of the gradient's average from v.
        momentum: The decay rate of a running sum of the updates, which is then applied instead.

    >>> tx = adam_jax.rmsprop(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.3162
    """
    rule = (CenteredRMSProp if centered else RMSProp)(eps_in_sqrt)
    links = Link.LEARNING_RATE, Link.EMPTY if momentum is None else Link.TRACE
    return build(
        rule,
        links,
        learning_rate=rate(learning_rate),
        decay=decay,
        eps=eps,
        initial_scale=initial_scale,
        bias_correction=bias_correction,
        mu_dtype=mu_dtype,
        trace_decay=momentum,
        nesterov_trace=momentum is not None and bool(nesterov),
        **options,
    ).as_optax()


@with_options
def scale_by_rms(
    decay: Number = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of `rmsprop`.

    >>> tx = adam_jax.scale_by_rms()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    3.1623
    """
    hypers = dict(decay=decay, eps=eps, initial_scale=initial_scale)
    chosen = dict(bias_correction=bias_correction)
    return scale_by(RMSProp(eps_in_sqrt), **hypers, **chosen, **options)


@with_options
def scale_by_stddev(
    decay: Number = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[DirectionOptions],
) -> Transformation:
    """The direction of centered `rmsprop`.

    >>> tx = adam_jax.scale_by_stddev()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    3.3333
    """
    hypers = dict(decay=decay, eps=eps, initial_scale=initial_scale)
    chosen = dict(bias_correction=bias_correction, mu_dtype=mu_dtype)
    return scale_by(CenteredRMSProp(eps_in_sqrt), **hypers, **chosen, **options)
