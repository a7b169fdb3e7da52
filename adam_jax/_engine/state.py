"""Optax's state, taken apart for a step and put together again."""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from adam_jax._base import fields
from adam_jax._base.types import Tree
from adam_jax._engine import groups
from adam_jax._engine.clocks import Clock
from adam_jax._engine.groups import ParamGroup
from adam_jax._engine.settings import Counts, Recipe, Settings
from adam_jax._storage import checks, holds_moments
from adam_jax._storage.interface import Held, Storage
from adam_jax._weights.formats import CompensationState


class GroupedState(NamedTuple):
    """Moments in several storages, or with counts of their own. See docs/format.md."""

    storages: Any  # {a storage's name: its state}
    counts: Any  # {a leaf's path: its clock}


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

    held: tuple[Held, ...]  # for each of the form's storages
    counts: Counts
    log_products: dict[str, Array]
    clocks: dict[str, Clock]
    trace: Tree = None
    residual: Tree = None


@dataclasses.dataclass(frozen=True)
class Form:
    """The form of one optimizer's state. Without links, the moments are not in a tuple."""

    recipe: Recipe
    settings: Settings
    links: tuple[Link, ...]
    groups: tuple[ParamGroup, ...]

    @functools.cached_property
    def recipes(self) -> tuple[Any, ...]:
        """The optimizer's own, and then each group's, which is None if that is frozen."""
        return self.recipe, *(group.recipe for group in self.groups)

    def settings_of(self, owner: int) -> Settings:
        return self.groups[owner - 1].settings.over(self.settings) if owner else self.settings

    def owners(self, weights: Tree) -> Tree:
        """Returns each leaf's place in `recipes`, or None without groups."""
        return groups.owners(self.groups, self.recipes, weights) if self.groups else None

    @functools.cached_property
    def storages(self) -> list[Storage]:
        """One of each name. Those of a name differ only in the dtypes that they start with."""
        return list({x.program.storage.name: x.program.storage for x in self.recipes if x}.values())

    @functools.cached_property
    def keeps(self) -> dict[str, list[bool]]:
        """For each storage, which of the `recipes` keep their moments in it."""
        used = [recipe and recipe.program.storage.name for recipe in self.recipes]
        return {x.name: [name == x.name for name in used] for x in self.storages}

    @functools.cached_property
    def needs_clocks(self) -> bool:
        return any(recipe.counts != "shared" for recipe in self.recipes if recipe)

    @functools.cached_property
    def needs_count(self) -> bool:
        own_rate = Link.LEARNING_RATE not in self.links
        numbers = [*vars(self.settings.rule).values(), own_rate and self.settings.learning_rate]
        numbers += jax.tree.leaves([group.settings for group in self.groups], callable)
        corrects = any(recipe.corrected for recipe in self.recipes if recipe)
        is_grouped = self.needs_clocks or len(self.storages) > 1
        return corrects or is_grouped or any(map(callable, numbers))

    def wrap(self, held: tuple[Held, ...], clocks: Any, is_grouped: bool) -> tuple:
        states = {x.name: x.wrap(part) for x, part in zip(self.storages, held, strict=True)}
        if is_grouped or len(states) > 1:
            return GroupedState(states, clocks)
        return states[self.storages[0].name]

    def _unwrapped(self, moments: Any) -> list[Any] | None:
        """Returns each storage's state, or None if these are not the moments of this form."""
        is_grouped = isinstance(moments, GroupedState)
        states = moments.storages if is_grouped else {self.storages[0].name: moments}
        if not isinstance(states, dict) or states.keys() != self.keeps.keys():
            return None
        for storage in self.storages:
            state, is_counted = states[storage.name], is_grouped or self.needs_count
            if not storage.owns(state) or (is_counted and storage.state not in (None, type(state))):
                return None
        return [states[x.name] for x in self.storages] if is_grouped >= self.needs_clocks else None

    def split(self, state: Tree, batched: bool = False) -> Parts:
        """Returns the state's parts, checked. If ``batched``, it may come from ``vmap``."""
        first, *rest = (
            state if self.links and isinstance(state, tuple | list) and state else [state]
        )
        by_link = dict(zip(self.links, rest, strict=False))
        is_scheduled = isinstance(first, ScheduledState)
        moments, logs = first if is_scheduled else (first, {})
        states = self._unwrapped(moments)
        rate, decay = (by_link.get(x) for x in (Link.LEARNING_RATE, Link.WEIGHT_DECAY))
        per_weight = {optax.TraceState: Link.TRACE, CompensationState: Link.RESIDUAL}
        schedules = {
            Link.LEARNING_RATE: self.settings.learning_rate,
            Link.WEIGHT_DECAY: self.settings.weight_decay,
        }
        if (
            len(rest) != len(self.links)
            or states is None
            or is_scheduled != bool(self.recipe.scheduled)
            or any(
                per_weight.get(type(part)) is not (link if link in per_weight.values() else None)
                or (callable(schedules.get(link)) and not jax.tree.leaves(part))
                for link, part in by_link.items()
            )
        ):
            found = jax.tree.map(lambda _: "...", state, is_leaf=lambda x: not isinstance(x, tuple))
            kept = [getattr(x.state, "__name__", x.name) for x in self.storages]
            kept += ["counts"] * self.needs_clocks + [x.value for x in self.links]
            raise ValueError(
                f"state is {found}, which this optimizer's init did not make: it has a part for "
                f"each of {kept}. To change storage, rounding, schedules, groups or wrappers "
                "during a run, use adam_jax.convert_state."
            )
        held = tuple(map(checks.opened, self.storages, states, [batched] * len(states)))
        own = (next(iter(jax.tree.leaves(x)), None) for x in (rate, decay))
        counts = Counts(held[0].step, *own)
        for name, part, count in zip(Counts._fields[1:], (rate, decay), counts[1:], strict=True):
            if count is not None:
                fields.check_numbers(f"count for {name}", part, None if batched else ())
        if is_scheduled and not batched:
            self._check_products(logs)
        trace, residual = (by_link[x][0] if x in by_link else None for x in per_weight.values())
        return Parts(held, counts, logs, clocks_of(moments), trace, residual)

    def _check_products(self, logs: Tree) -> None:
        if not isinstance(logs, dict) or sorted(logs) != sorted(self.recipe.scheduled):
            wanted = f"a dict with the keys {list(self.recipe.scheduled)}"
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

        moments = self.wrap(parts.held, parts.clocks, self.needs_clocks or bool(parts.clocks))
        moments = ScheduledState(moments, parts.log_products) if parts.log_products else moments
        return (moments, *map(link_state, self.links, like[1:])) if self.links else moments


def is_moments(node: object) -> bool:
    """Whether this part of a state is one optimizer's moments, in all its storages."""
    return isinstance(node, GroupedState) or holds_moments(node)


def storage_states(moments: Any) -> list[Any]:
    if not isinstance(moments, GroupedState):
        return [moments]
    states = list(moments.storages.values()) if isinstance(moments.storages, dict) else []
    if not (states and all(map(holds_moments, states))):
        fields.refuse("storages", moments.storages, "a dict with the state of each storage")
    return states


def clocks_of(moments: Any) -> dict[str, Clock]:
    if not isinstance(moments, GroupedState) or isinstance(moments.counts, int):
        return {}
    if not isinstance(moments.counts, dict):
        fields.refuse("counts", moments.counts, "a dict with an entry for some of the leaves")
    return moments.counts
