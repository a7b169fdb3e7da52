"""An optimizer's numbers: as they were given, at one step, and as that step's scalars."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax._base.hyper import LEARNING_RATE, WEIGHT_DECAY, Hyper
from adam_jax._base.numbers import Numbers
from adam_jax._base.types import Number, Scalar
from adam_jax._leaf.records import Program, Scalars
from adam_jax._numerics.rates import Rate, add_compensated, inverse_correction


@dataclasses.dataclass(frozen=True)
class Recipe:
    """An optimizer without its numbers."""

    program: Program
    corrected: tuple[str, ...] = ()  # the rates that get a bias correction
    independent_decay: bool = False
    backend: str = "auto"
    scheduled: tuple[str, ...] = ()  # those of the corrected rates that follow a schedule
    counts: str | tuple[int, ...] = "shared"
    scaled: str | None = None  # the rule's hyper that `lr_scale` multiplies, if not the rate


class Counts(NamedTuple):
    """The steps taken. In Optax's state, a schedule of the rate or the decay has its own count."""

    step: Array | None
    learning_rate: Array | None = None
    weight_decay: Array | None = None

    @property
    def any(self) -> Array | None:
        return next((count for count in self if count is not None), None)


class Pair(NamedTuple):
    """A rate b and ``1 - b``. For a Python float that is exact, and float32 keeps its digits."""

    value: Any
    gain: Any


class Settings(NamedTuple):
    """Floats, tracers and schedules. What an optimizer or a group does not set is None."""

    rule: Numbers
    learning_rate: Any = None
    weight_decay: Any = None
    momentum: Scalar | None = None
    lr_scale: Any = None
    factor: Any = None  # on this step's gradient

    def over(self, base: "Settings") -> "Settings":
        """Returns a group's settings, with ``base`` for those that it does not set."""
        own = vars(self.rule)
        kept = {n: x for n, x in vars(base.rule).items() if n.removesuffix("_next") not in own}
        rest = (b if a is None else a for a, b in zip(self[1:], base[1:], strict=True))
        return Settings(Numbers(**kept | own), *rest)

    def at(self, hypers: tuple[Hyper, ...], counts: Counts) -> "Settings":
        """Evaluates the schedules. This is outside `jit`, as one may be plain Python."""

        def value(hyper: Hyper, given: Number, count: Array | None) -> Any:
            x: Any = hyper.scalar(given(count)) if callable(given) else given
            return Pair(x, 1 - x) if hyper.is_rate else x

        given, values = vars(self.rule), {}
        for hyper in (x for x in hypers if x.name in given):
            values[hyper.name] = value(hyper, given[hyper.name], counts.step)
            if hyper.looks_ahead and callable(given[hyper.name]) and counts.step is not None:
                later = optax.safe_increment(counts.step)
                values[f"{hyper.name}_next"] = value(hyper, given[hyper.name], later)
        rate, decay = (counts.step if count is None else count for count in counts[1:])
        return self._replace(
            rule=Numbers(**values),
            learning_rate=value(LEARNING_RATE, self.learning_rate, rate),
            weight_decay=value(WEIGHT_DECAY, self.weight_decay, decay),
            lr_scale=self.lr_scale(rate) if callable(self.lr_scale) else self.lr_scale,
        )


def scalars(
    recipe: Recipe, values: Settings, count: Array | None, log_products: dict[str, Array]
) -> tuple[Scalars, dict[str, Array]]:
    """Returns the scalars of the step after ``count``, and the new ``log_products``."""
    program, log_products = recipe.program, dict(log_products)
    values = jax.tree.map(lambda x: jnp.asarray(x, float), values)
    h: dict[str, Any] = {
        name: Rate.of(*x) if isinstance(x, Pair) else x for name, x in vars(values.rule).items()
    }
    if count is not None:
        # From the new count, so that a GPU computes that and the scalars in one kernel.
        h["t"] = optax.safe_increment(count).astype(float)
    for hyper in program.rule.hypers:
        name, following = hyper.name, f"{hyper.name}_next"
        if hyper.looks_ahead:
            h.setdefault(following, h[name])
        if name not in recipe.corrected:
            continue
        if name in log_products:
            log_products[name] = add_compensated(log_products[name], h[name].log)
        log_product = log_products[name][0] if name in log_products else h["t"] * h[name].log
        h[name] = h[name]._replace(correction=inverse_correction(log_product))
        if hyper.looks_ahead:
            correction = inverse_correction(log_product + h[following].log)
            h[following] = h[following]._replace(correction=correction)

    step_size: Any = 1.0 if values.learning_rate is None else -values.learning_rate
    if values.lr_scale is not None and recipe.scaled:
        h[recipe.scaled] *= values.lr_scale
    elif values.lr_scale is not None:
        step_size *= values.lr_scale
    k = program.storage.scalars(program.rule, Numbers(**h))
    if not isinstance(k, Numbers) or any(map(jnp.ndim, jax.tree.leaves(k))):
        raise TypeError(
            f"{type(program.rule).__name__}.scalars returned {k!r}. Return Numbers that are "
            "scalars, such as h.replace(name=value)."
        )
    by = 1.0 if program.trust else -1.0 if recipe.independent_decay else step_size
    decay = by * values.weight_decay if program.decays else None
    return Scalars(k, step_size, decay, values.momentum, values.factor), log_products
