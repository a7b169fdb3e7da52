"""Optax's state, taken apart for a step and put together again."""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax._base import fields
from adam_jax._base.rule import Slot
from adam_jax._base.types import Tree
from adam_jax._engine.settings import Counts, Recipe, Settings, scalars
from adam_jax._numerics.arrays import filled_like, is_narrow
from adam_jax._storage import checks, trees
from adam_jax._storage.floats import Floats
from adam_jax._storage.interface import Arrays, Held
from adam_jax._weights.formats import CompensationState


class ScheduledState(NamedTuple):
    """Moments whose b1 or b2 follows a schedule, and the logarithm of each rate's product."""

    moments: Any
    log_products: Any


class Link(enum.Enum):
    """A part of the state after the moments, as Optax's chain of the same optimizer has one."""

    WEIGHT_DECAY = "weight decay"
    LEARNING_RATE = "learning rate"
    TRACE = "momentum"
    RESIDUAL = "residual"
    EMPTY = "nothing"


class Parts(NamedTuple):
    """A state without its classes."""

    held: Held
    counts: Counts
    log_products: dict[str, Array]
    trace: Tree = None
    residual: Tree = None


@functools.partial(jax.jit, static_argnums=(0, 2))
def _first_tables(recipe: Recipe, values: Settings, leaves: int) -> Arrays:
    k = scalars(recipe, values, jnp.zeros((), jnp.int32), {})[0].k
    return recipe.program.storage.first_tables(recipe.program.rule, k, leaves)


def _has_narrow(tree: Tree) -> bool:
    return any(is_narrow(jax.dtypes.result_type(x)) for x in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Form:
    """The form of one optimizer's state. Without links, the moments are not in a tuple."""

    recipe: Recipe
    settings: Settings
    links: tuple[Link, ...]

    @property
    def _scheduled(self) -> list[str]:
        return [x for x in self.recipe.corrected if callable(getattr(self.settings.rule, x))]

    @property
    def _needs_count(self) -> bool:
        own_rate = Link.LEARNING_RATE not in self.links
        numbers = *vars(self.settings.rule).values(), own_rate and self.settings.learning_rate
        return bool(self.recipe.corrected) or any(map(callable, numbers))

    def init(self, params: Tree, is_masked: bool) -> Tree:
        moments = self._first_moments(params)
        zeros = {name: jnp.zeros(2, float) for name in self._scheduled}
        moments = ScheduledState(moments, zeros) if zeros else moments
        rest = [self._first(link, params, is_masked) for link in self.links]
        return (moments, *rest) if rest else moments

    def _first_moments(self, params: Tree) -> tuple:
        program, settings = self.recipe.program, self.settings

        def tables(leaves: int) -> Arrays:
            values = settings.at(program.rule.hypers, Counts(*[jnp.zeros((), jnp.int32)] * 3))
            return _first_tables(self.recipe, values, leaves)

        def first(weight: Array) -> tuple:
            values = program.rule.first(settings.rule, weight)
            names = [x.name for x in program.rule.slots]
            if not isinstance(values, tuple) or len(values) != len(names):
                raise TypeError(
                    f"{type(program.rule).__name__}.first returned {values!r}. Return a tuple with "
                    f"a value for each of {', '.join(names)}."
                )
            return values

        held = trees.init(program.storage, params, first, tables)
        # Optax's RMSProp has a count only for its bias correction. We need one for more.
        if program.storage.state_class(counted=False) not in (None, program.storage.state):
            chosen = [x for x in program.storage.arrays.values() if x is not None]
            rounds = any(map(is_narrow, chosen)) or (
                program.weights.is_random and _has_narrow(params)
            )
            held = held if rounds or self._needs_count else held._replace(step=None)
        return program.storage.wrap(held)

    def _first(self, link: Link, params: Tree, is_masked: bool) -> tuple:
        if link is Link.WEIGHT_DECAY:
            state = optax.add_decayed_weights(self.settings.weight_decay).init(params)
            return optax.MaskedState(state) if is_masked else state
        if link is Link.LEARNING_RATE and callable(self.settings.learning_rate):
            return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))
        if link is Link.TRACE:
            held = trees.init(Floats((Slot("trace"),)), params, lambda _: (0,), lambda _: ())
            return optax.TraceState(*held.trees)
        if link is Link.RESIDUAL:
            dtype: Any = self.recipe.program.weights.residual_dtype

            def residual(x: Array) -> Any:
                return filled_like(x, 0, dtype) if _has_narrow(x) else optax.MaskedNode()

            return CompensationState(jax.tree.map(residual, params))
        return optax.EmptyState()

    def split(self, state: Tree, batched: bool = False) -> Parts:
        """Returns the state's parts, checked. If ``batched``, it may come from ``vmap``."""
        storage = self.recipe.program.storage
        first, *rest = (
            state if self.links and isinstance(state, tuple | list) and state else [state]
        )
        by_link = dict(zip(self.links, rest, strict=False))
        is_scheduled = isinstance(first, ScheduledState)
        moments, logs = first if is_scheduled else (first, {})
        rate, decay = (by_link.get(x) for x in (Link.LEARNING_RATE, Link.WEIGHT_DECAY))
        per_weight = {optax.TraceState: Link.TRACE, CompensationState: Link.RESIDUAL}
        schedules = {
            Link.LEARNING_RATE: self.settings.learning_rate,
            Link.WEIGHT_DECAY: self.settings.weight_decay,
        }
        if (
            len(rest) != len(self.links)
            or not storage.owns(moments)
            or is_scheduled != bool(self._scheduled)
            or (self._needs_count and type(moments) is not (storage.state or type(moments)))
            or any(
                per_weight.get(type(part)) is not (link if link in per_weight.values() else None)
                or (callable(schedules.get(link)) and not jax.tree.leaves(part))
                for link, part in by_link.items()
            )
        ):
            found = jax.tree.map(lambda _: "...", state, is_leaf=lambda x: not isinstance(x, tuple))
            kept = [
                getattr(storage.state, "__name__", storage.name),
                *(x.value for x in self.links),
            ]
            raise ValueError(
                f"state is {found}, which this optimizer's init did not make: it has a part for "
                f"each of {kept}. To change storage, rounding, schedules or wrappers during a "
                "run, use adam_jax.convert_state."
            )
        held = checks.opened(storage, moments, batched)
        counts = Counts(held.step, *(next(iter(jax.tree.leaves(x)), None) for x in (rate, decay)))
        for name, part, count in zip(Counts._fields[1:], (rate, decay), counts[1:], strict=True):
            if count is not None:
                fields.check_numbers(f"count for {name}", part, None if batched else ())
        if is_scheduled and not batched:
            self._check_products(logs)
        trace, residual = (by_link[x][0] if x in by_link else None for x in per_weight.values())
        return Parts(held, counts, logs, trace, residual)

    def _check_products(self, logs: Tree) -> None:
        if not isinstance(logs, dict) or sorted(logs) != sorted(self._scheduled):
            wanted = f"a dict with the keys {self._scheduled}"
            fields.refuse("log_products", logs, wanted, fields.CONVERT)
        for name, value in logs.items():
            fields.check_numbers(f"log_products[{name!r}]", value, (2,), whole=False)

    def join(self, parts: Parts, like: Tree) -> Tree:
        """Returns the state that has these parts in place of those of ``like``."""

        def link_state(link: Link, old: Tree) -> Tree:
            if isinstance(old, optax.EmptyState):
                return old
            if link in (Link.TRACE, Link.RESIDUAL):
                return type(old)(parts.trace if link is Link.TRACE else parts.residual)
            count = parts.counts.learning_rate
            count = parts.counts.weight_decay if link is Link.WEIGHT_DECAY else count
            return old if link is Link.EMPTY else jax.tree.map(lambda _: count, old)

        moments = self.recipe.program.storage.wrap(parts.held)
        moments = ScheduledState(moments, parts.log_products) if parts.log_products else moments
        return (moments, *map(link_state, self.links, like[1:])) if self.links else moments
