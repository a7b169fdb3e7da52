"""Keeping the bias correction right when a run's b1 or b2 changes.

A moment's weights sum to ``1 - product``, the product being that of all its past rates. A schedule
keeps the product's logarithm in the state. A constant b takes it to be ``b^t``, so the moment is
rescaled until that is true.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._engine.optimizer import Optimizer
from adam_jax._numerics.arrays import is_narrow
from adam_jax._tools.convert.parts import copy, known, schedules


def _logs(rate: Any, count: int) -> np.ndarray:
    """Returns the logarithm of the rate at each step so far, or just one for a constant."""
    if not callable(rate):
        gains: Any = [1 - float(rate)]
    else:
        try:
            gains = jax.vmap(lambda t: 1 - rate(t))(jnp.arange(count))
        except jax.errors.JAXTypeError:  # It is plain Python.
            gains = [1 - rate(t) for t in range(count)]
    return np.log(np.maximum(1 - np.asarray(gains, float), 1e-20))


def _name(injection: Any, rate: str) -> str | None:
    """Returns the rate's name among the injected values, if it is there."""
    names = () if injection is None else injection.hyperparams
    name = "decay" if rate == "b2" and "b1" not in names and rate not in names else rate
    return name if name in names else None


@dataclass(frozen=True, eq=False)
class Change:
    """What is known of some leaves' rates, before and after."""

    given: dict[str, Any]  # the old rates, where the caller has told them
    old_injection: Any
    new_injection: Any
    optimizer: Optimizer | None  # None if the new one is Optax's
    owner: int  # the leaves' group in it
    count: Any  # the optimizer's

    @functools.cached_property
    def _known_logs(self) -> dict[int, tuple[Any, np.ndarray]]:
        return {}

    def _logs(self, rate: Any) -> np.ndarray:
        if id(rate) not in self._known_logs:
            self._known_logs[id(rate)] = rate, _logs(rate, int(known(self.count, "the count")))
        return self._known_logs[id(rate)][1]

    def _log_product(self, rate: Any, steps: np.ndarray) -> np.ndarray:
        """A leaf that has taken fewer steps is taken to have had the latest ones."""
        logs = self._logs(rate)
        if not callable(rate):
            return steps * logs[0]
        return np.append(0, np.cumsum(logs[::-1]))[np.minimum(steps, len(logs))]

    def _new_rate(self, optimizer: Optimizer, rate: str) -> Any:
        is_own = self.owner and rate in vars(optimizer.groups[self.owner - 1].settings.rule)
        if not is_own and (name := _name(self.new_injection, rate)):
            return known(self.new_injection.hyperparams[name], rate)
        return getattr(optimizer.form.settings_of(self.owner).rule, rate)

    def _past(self, rate: str, new: Any, steps: np.ndarray) -> np.ndarray:
        """Returns the logarithm of the product of the values that the rate has had."""
        if rate in self.given:
            return self._log_product(self.given[rate], steps)
        name = _name(self.old_injection, rate)
        if name in schedules(self.old_injection):
            is_same = callable(new)
        elif name and not is_narrow(jnp.result_type(self.old_injection.hyperparams[name])):
            return self._log_product(known(self.old_injection.hyperparams[name], rate), steps)
        else:
            is_same = np.ptp(self._logs(new)) == 0
        if not is_same:
            raise ValueError(
                f"The bias correction needs the values that {rate} had in the {self.count} steps "
                f"so far, and state does not hold them. Pass convert_state old_{rate}, the number "
                "or schedule that the run has used."
            )
        return self._log_product(new, steps)

    def carry(
        self, steps: Any, stored: dict[str, Any], shared: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the new log products of moments that are ``steps`` old, and their factors.

        ``stored`` are the old products. ``shared`` are the new ones, if those are already fixed.
        """
        if (optimizer := self.optimizer) is None:
            if rates := sorted(stored | self.given):
                raise ValueError(
                    f"The bias correction needs tx's {rates[0]}, which Optax's optimizers do not "
                    "show. Convert for the adam_jax optimizer with the same arguments, and use "
                    "its state."
                )
            return {}, {}
        recipe, products, factors = optimizer.form.recipes[self.owner], {}, dict[str, Any]()
        for rate in recipe.corrected:
            is_scheduled, shape = rate in recipe.scheduled, (*np.shape(steps), 2)
            if is_scheduled and rate in stored and shared is None:
                products[rate] = copy(stored[rate], jnp.zeros(shape), f"log_products[{rate!r}]")
                continue
            leaves = _name(self.old_injection, rate) and not _name(self.new_injection, rate)
            if not (is_scheduled or leaves or rate in stored or rate in self.given):
                continue
            value, taken = self._new_rate(optimizer, rate), known(steps, "the count").astype(int)
            if rate in stored:
                past = known(stored[rate], "log_products")[..., 0]
            else:
                past = self._past(rate, value, taken) if taken.any() else np.zeros(taken.shape)
            if not is_scheduled:
                target = self._log_product(value, taken)
            elif shared is None:
                target, products[rate] = past, jnp.array(np.stack([past, 0 * past], -1), float)
            else:
                target = known(shared[rate], "log_products")[0]
            factor = np.where(past == 0, 1, np.expm1(target) / np.expm1(np.where(past, past, 1)))
            if np.any(abs(factor - 1) > 1e-6):
                factors |= dict.fromkeys(_slots(optimizer, rate), factor)
        return products, factors


def _slots(optimizer: Optimizer, rate: str) -> tuple[str, ...]:
    """Returns the moments that are divided by this rate's correction."""
    slots = optimizer.rule.slots
    # A link without moments corrects those of another, which its caller refuses to rescale.
    return tuple(x.name for x in slots if x.corrected_by == rate) if slots else (rate,)
