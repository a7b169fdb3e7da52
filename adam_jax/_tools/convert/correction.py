"""Keeping the bias correction right when a run's b1 or b2 changes.

A moment's weights sum to ``1 - product``, the product being that of all its past rates. A schedule
keeps the product's logarithm in the state. A constant b takes it to be ``b^t``, so the moment is
rescaled until that is true.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._base.types import Tree
from adam_jax._engine.optimizer import Optimizer
from adam_jax._numerics.arrays import is_narrow
from adam_jax._tools.convert.parts import Part, copy, known, schedules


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


def _log_product(rate: Any, count: int) -> float:
    return count * float(_logs(rate, count).mean())


@dataclass(frozen=True)
class Change:
    """What is known of the rates of one old part, besides what the new optimizer says."""

    old: Part
    given: dict[str, Any]  # the old rates, where the caller has told them
    old_injection: Any
    new_injection: Any

    def may_change(self, rate: str) -> bool:
        """Whether anything says that a rate which ends as a constant has had other values."""
        leaves = _name(self.old_injection, rate) and not _name(self.new_injection, rate)
        return rate in self.old.log_products or rate in self.given or bool(leaves)

    def new_rate(self, optimizer: Optimizer, rate: str) -> Any:
        name = _name(self.new_injection, rate)
        return (
            known(self.new_injection.hyperparams[name], rate)
            if name
            else getattr(optimizer.settings.rule, rate)
        )

    def past(self, rate: str, new: Tree, count: int) -> float:
        """Returns the logarithm of the product of the values that the rate has had."""
        if rate in self.old.log_products:
            return float(known(self.old.log_products[rate], "log_products")[0])
        if rate in self.given:
            return _log_product(self.given[rate], count)
        name = _name(self.old_injection, rate)
        if name in schedules(self.old_injection):
            is_same = callable(new)
        elif name and not is_narrow(jnp.result_type(self.old_injection.hyperparams[name])):
            return _log_product(known(self.old_injection.hyperparams[name], rate), count)
        else:
            is_same = np.ptp(_logs(new, count)) == 0
        if not is_same:
            raise ValueError(
                f"The bias correction needs the values that {rate} had in the {count} steps so "
                f"far, and state does not hold them. Pass convert_state old_{rate}, the number or "
                "schedule that the run has used."
            )
        return _log_product(new, count)


def _name(injection: Any, rate: str) -> str | None:
    """Returns the rate's name among the injected values, if it is there."""
    names = () if injection is None else injection.hyperparams
    name = "decay" if rate == "b2" and "b1" not in names and rate not in names else rate
    return name if name in names else None


def carry(
    changes: list[Change], new: Part, count: Any, find: Callable[[], Optimizer | None]
) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """Returns ``new``'s log_products, and for each old part the factors of its moments."""
    products = dict(new.log_products)
    factors: list[dict[str, float]] = [{} for _ in changes]
    first = changes[0]
    rates = {"b1", "b2", *products, *first.old.log_products, *first.given}
    if first.old_injection is not None and (ours := find()):
        rates |= set(ours.recipe.corrected)
    for rate in sorted(rates):
        stored = changes[0].old.log_products.get(rate)
        if rate in products and stored is not None:
            products[rate] = copy(stored, products[rate], f"log_products[{rate!r}]")
            if len(changes) == 1:
                continue
        if rate not in products and not any(x.may_change(rate) for x in changes):
            continue
        if (optimizer := find()) is None:
            if stored is not None or rate in changes[0].given:
                raise ValueError(
                    f"The bias correction needs tx's {rate}, which Optax's optimizers do not show. "
                    "Convert for the adam_jax optimizer with the same arguments, and use its state."
                )
            continue
        if rate not in optimizer.recipe.corrected or not (steps := int(known(count, "the count"))):
            continue
        value = changes[0].new_rate(optimizer, rate)
        pasts = [x.past(rate, value, steps) for x in changes]
        target = pasts[0] if rate in products else _log_product(value, steps)
        if rate in products and stored is None:
            products[rate] = jnp.array([target, 0], products[rate].dtype)
        for found, past in zip(factors, pasts, strict=True):
            if abs((factor := math.expm1(target) / math.expm1(past)) - 1) > 1e-6:
                found |= dict.fromkeys(_slots(optimizer, rate), factor)
    return products, factors


def _slots(optimizer: Optimizer, rate: str) -> tuple[str, ...]:
    """Returns the moments that are divided by this rate's correction."""
    slots = optimizer.rule.slots
    # A link without moments corrects those of another, which its caller refuses to rescale.
    return tuple(x.name for x in slots if x.corrected_by == rate) if slots else (rate,)
