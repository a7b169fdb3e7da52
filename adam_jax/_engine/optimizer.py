"""An optimizer: split the state, walk the tree, advance the leaves, join the state."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from adam_jax._base import masks, names, rows
from adam_jax._base.rule import Rule
from adam_jax._base.types import Tree
from adam_jax._engine import walk, watch
from adam_jax._engine.advance import Shared, advance, advance_early
from adam_jax._engine.first import first_state
from adam_jax._engine.groups import ParamGroup
from adam_jax._engine.pending import Pending
from adam_jax._engine.settings import Counts, Recipe, Settings
from adam_jax._engine.state import Form, Link, Parts
from adam_jax._engine.tasks import REDUCES
from adam_jax._engine.transform import Transform
from adam_jax._leaf.records import Leaf
from adam_jax._numerics.tracing import is_traced
from adam_jax._storage.interface import Held
from adam_jax._weights.formats import Nearest, OnlyUpdate


@functools.lru_cache(256)
def _for_call(recipes: tuple[Any, ...], applies: bool, eager: bool, defers: bool) -> tuple:
    def fit(recipe: Recipe) -> Recipe:
        weights = recipe.program.weights
        weights = OnlyUpdate() if defers and weights.is_random else weights
        program = dataclasses.replace(recipe.program, applies=applies, eager=eager, weights=weights)
        return dataclasses.replace(recipe, program=program)

    return tuple(recipe and fit(recipe) for recipe in recipes)


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer(Transform):
    recipe: Recipe
    settings: Settings
    links: tuple[Link, ...] = ()
    mask: Tree = None
    is_direction: bool = False  # It has no `rounding`, since other links are expected to follow.
    groups: tuple[ParamGroup, ...] = ()
    takes_pending = True

    @property
    def rule(self) -> Rule:
        return self.recipe.program.rule

    @functools.cached_property
    def form(self) -> Form:
        return Form(self.recipe, self.settings, self.links, self.groups)

    @property
    def rounds(self) -> bool:
        return not self.is_direction and bool(self.rule.slots)

    @property
    def needs_whole(self) -> str | None:
        if all(x.program.reduces for x in self.form.recipes if x):
            return REDUCES
        return None if self.rounds else super().needs_whole

    def schedulable(self) -> Iterable[Any]:
        return jax.tree.leaves([self.settings, *(x.settings for x in self.groups)], callable)

    def decays(self, weights: Tree) -> Tree:
        """Returns the mask with a bool for each weight, or None."""
        return None if self.mask is None else masks.spread(self.mask, weights)

    def values(self, counts: Counts) -> list[Settings]:
        """Returns this step's numbers: the optimizer's own, and those that each group sets."""
        every = self.settings, *(group.settings for group in self.groups)
        return [settings.at(self.rule.hypers, counts) for settings in every]

    def init(self, params: Tree) -> Tree:
        if watch.locating.report(self):
            return self
        return first_state(self.form, params, is_masked=self.mask is not None)

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        only_rounds = (
            not self.rule.hypers and self.settings.learning_rate is None and not self.is_direction
        )
        if params is None and (
            only_rounds
            or Link.RESIDUAL in self.links
            or not all(masks.goes_by_path(group.key) for group in self.groups)
            or any(x.program.reads_weight for x in self.form.recipes if x)
        ):
            raise ValueError(
                "params is None, but this optimizer reads the weights. "
                "Call update(grads, state, params)."
            )
        given = Pending.of(grads)
        rows.refuse(given.grads)
        # An update has its gradient's dtype.
        given = Pending(given.settled()) if given.widens else given
        defers = bool(watch.deferred.value) and not self.is_direction
        updates, state = self._run(given, state, params, False, defers)
        return self._tagged(updates, params) if defers else updates, state

    def _tagged(self, updates: Tree, params: Tree) -> Tree:
        tags = [watch.TAG + (x.program.weights if x else Nearest).name for x in self.form.recipes]
        owners = self.form.owners(updates if params is None else params)
        if owners is None:
            return checkpoint_name(updates, tags[0])
        return jax.tree.map(
            lambda u, owner: u if u is None else checkpoint_name(u, tags[owner]),
            updates,
            owners,
            is_leaf=rows.is_none_or_rows,
        )

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        return self._run(Pending.of(grads), state, params, True, False)

    def _run(
        self, given: Pending, state: Tree, params: Tree, applies: bool, defers: bool
    ) -> tuple[Tree, Tree]:
        form, grads = self.form, given.grads
        old, like = form.split(state), grads if params is None else params
        trees = Leaf(grads, params, (), old.trace, old.residual)
        way = walk.Walk(trees, self.decays(like), form.owners(like))
        first = next((g for g in way.columns.grad if g is not None), None)
        eager = not any(map(is_traced, [first, *old.counts]))
        recipes, values = _for_call(form.recipes, applies, eager, defers), self.values(old.counts)
        values[0] = values[0]._replace(factor=given.factor)
        calls, clock_keys = [], []
        for storage, held in zip(form.storages, old.held, strict=True):
            layout, columns = way.enter(storage, held.trees, form.keeps[storage.name])
            for i, g in enumerate(columns.grad):
                if rows.is_rows(g):
                    name = functools.partial(way.name, layout.places[i])
                    rows.check(g, jnp.shape(columns.weight[i]), name)
            keys = _clock_keys(layout, old.clocks)
            shared = Shared(
                old.counts, old.log_products, held.tables, {i: old.clocks[keys[i]] for i in keys}
            )
            calls.append((layout, shared, columns))
            clock_keys.append(keys)
        if given.source:
            results = advance_early(recipes, values, calls, given.source)
        else:
            results = [advance(recipes, layout, values, *rest) for layout, *rest in calls]
        new_clocks, stored = dict(old.clocks), []
        for (layout, *_), keys, (columns, shared) in zip(calls, clock_keys, results, strict=True):
            stored.append(Held(shared.counts.step, way.leave(layout, columns), shared.tables))
            new_clocks |= {keys[i]: clock for i, clock in shared.clocks.items()}
        new = way.finish()
        parts = Parts(
            tuple(stored), shared.counts, shared.log_products, new_clocks, new.trace, new.residual
        )
        return new.weight if applies else new.grad, form.join(parts, state)


def _clock_keys(layout: walk.Layout, kept: dict[str, Any]) -> dict[int, str]:
    """Returns the key of each trained leaf that has a count of its own."""
    if not kept:
        return {}
    every = list(map(names.key, walk.names(layout.tree)))
    # A gradient of None may stand for several leaves.
    for key in kept.keys() - set(every):
        if not any(key.startswith(f"{part}.") for part in every):
            raise ValueError(
                f"The state has counts[{key!r}], which is no weight's path. To rename or drop "
                "leaves, use adam_jax.convert_state."
            )
    return {i: every[place] for i, place in enumerate(layout.places) if every[place] in kept}
