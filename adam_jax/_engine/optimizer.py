"""An optimizer: split the state, walk the tree, advance the leaves, join the state."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from adam_jax._base import rows
from adam_jax._base.rule import Rule
from adam_jax._base.types import Tree
from adam_jax._engine import groups, watch
from adam_jax._engine.settings import Recipe, Settings
from adam_jax._engine.state import Form, Link, Parts
from adam_jax._engine.transform import Transform
from adam_jax._engine.walk import Walk
from adam_jax._leaf.records import Leaf
from adam_jax._numerics.tracing import is_traced
from adam_jax._storage.interface import Held
from adam_jax._weights.formats import OnlyUpdate


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer(Transform):
    recipe: Recipe
    settings: Settings
    links: tuple[Link, ...] = ()
    mask: Tree = None
    is_direction: bool = False  # It has no `rounding`, since other links are expected to follow.

    @property
    def rule(self) -> Rule:
        return self.recipe.program.rule

    @property
    def form(self) -> Form:
        return Form(self.recipe, self.settings, self.links)

    @property
    def rounds(self) -> bool:
        return not self.is_direction and bool(self.rule.slots)

    def schedulable(self) -> Iterable[Any]:
        return jax.tree.leaves(self.settings, is_leaf=callable)

    def chosen(self, weights: Tree) -> Tree:
        """Returns the mask as a tree, or None."""
        # An Equinox module of bools is callable too, so it is the leaves that decide.
        leaves = jax.tree.leaves(self.mask)
        return self.mask(weights) if leaves and all(map(callable, leaves)) else self.mask

    def init(self, params: Tree) -> Tree:
        if watch.locating.report(self):
            return self
        return self.form.init(params, is_masked=self.mask is not None)

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        program = self.recipe.program
        only_rounds = (
            not self.rule.hypers and self.settings.learning_rate is None and not self.is_direction
        )
        if params is None and (program.reads_weight or only_rounds or Link.RESIDUAL in self.links):
            raise ValueError(
                "params is None, but this optimizer reads the weights. "
                "Call update(grads, state, params)."
            )
        if not watch.deferred.value or self.is_direction:
            return self._run(grads, state, params)
        weights = OnlyUpdate() if program.weights.is_random else program.weights
        updates, state = self._run(grads, state, params, weights=weights)
        return checkpoint_name(updates, watch.TAG + program.weights.name), state

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        return self._run(grads, state, params, applies=True)

    def _run(self, grads: Tree, state: Tree, params: Tree, **changes: Any) -> tuple[Tree, Tree]:
        form, storage, applies = self.form, self.recipe.program.storage, "applies" in changes
        old = form.split(state)
        trees = Leaf(grads, params, old.held.trees, old.trace, old.residual)
        walk = Walk(trees, storage, self.chosen(grads if params is None else params))
        columns = walk.trained()
        for i, g in enumerate(columns.grad):
            if rows.is_rows(g):
                if not applies:
                    rows.refuse(g)
                name = functools.partial(walk.name, walk.layout.places[i])
                rows.check(g, jnp.shape(columns.weight[i]), name)
        eager = not any(map(is_traced, [*columns.grad[:1], *old.counts]))
        program = dataclasses.replace(self.recipe.program, eager=eager, **changes)
        columns, shared = groups.advance(
            dataclasses.replace(self.recipe, program=program),
            walk.layout,
            self.settings.at(self.rule.hypers, old.counts),
            groups.Shared(old.counts, old.log_products, old.held.tables),
            columns,
        )
        new = walk.rebuild(columns)
        held = Held(shared.counts.step, new.stored, shared.tables)
        parts = Parts(held, shared.counts, shared.log_products, new.trace, new.residual)
        return new.weight if applies else new.grad, form.join(parts, state)
