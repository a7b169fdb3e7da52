"""An optimizer's state before any step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax._base import names
from adam_jax._base.rule import Slot
from adam_jax._base.types import Tree
from adam_jax._engine import checks, clocks
from adam_jax._engine.frozen import FrozenState
from adam_jax._engine.settings import Counts, Recipe, Settings, scalars
from adam_jax._engine.state import Form, Link, ScheduledState
from adam_jax._numerics.arrays import filled_like, is_narrow, is_trained
from adam_jax._storage import trees
from adam_jax._storage.floats import Floats
from adam_jax._storage.interface import Arrays, Held, Storage
from adam_jax._weights.formats import CompensationState

_NO_STEPS = Counts(*[np.int32(0)] * 3)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(0, 2))
def _first_tables(recipe: Recipe, values: Settings, leaves: int) -> Arrays:
    k = scalars(recipe, values, jnp.zeros((), jnp.int32), {})[0].k
    return recipe.program.storage.first_tables(recipe.program.rule, k, leaves)


def _is_narrow(weight: Any) -> bool:
    return is_trained(weight) and is_narrow(jax.dtypes.result_type(weight))


def _held(recipe: Recipe, settings: Settings, params: Tree) -> Held:
    rule = recipe.program.rule

    def tables(leaves: int) -> Arrays:
        values = settings._replace(lr_scale=None).at(
            rule.hypers, jax.tree.map(jnp.asarray, _NO_STEPS)
        )
        return _first_tables(recipe, values, leaves)

    def first(weight: Array) -> tuple:
        values, slots = rule.first(settings.rule, weight), [x.name for x in rule.slots]
        if not isinstance(values, tuple) or len(values) != len(slots):
            raise TypeError(
                f"{type(rule).__name__}.first returned {values!r}. Return a tuple with "
                f"a value for each of {', '.join(slots)}."
            )
        return values

    return trees.init(recipe.program.storage, params, first, tables)


class _First:
    def __init__(self, form: Form, params: Tree) -> None:
        self.form, self.params, owners = form, params, form.owners(params)
        self.weights, self.tree = jax.tree.flatten(params)
        self.owners = jax.tree.leaves(owners) if form.groups else [0] * len(self.weights)
        self.recipes: list[Any] = [form.recipes[owner] for owner in self.owners]

    def _tree(self, leaf: Callable[[int], Any]) -> Tree:
        """Returns a tree like the weights, of ``leaf(place)`` where the weight is not frozen."""
        made = (leaf(i) if recipe else FrozenState() for i, recipe in enumerate(self.recipes))
        return jax.tree.unflatten(self.tree, made)

    def _only(self, is_wanted: Callable[[int], bool]) -> Tree:
        return self._tree(
            lambda i: self.weights[i] if is_wanted(self.owners[i]) else optax.MaskedNode()
        )

    def held(self, storage: Storage) -> Held:
        """Starts each group's leaves by its own settings, and puts them in the weights' order."""
        form, keeps = self.form, self.form.keeps[storage.name]
        if not form.groups:
            return _held(form.recipe, form.settings, self.params)
        order = [owner for owner in self.owners if keeps[owner]]
        parts = [
            _held(form.recipes[n], form.settings_of(n), self._only(n.__eq__))
            for n in sorted(set(order)) or [keeps.index(True)]
        ]
        place = np.argsort(np.argsort(order or [0], stable=True))
        structure = jax.tree.structure(self._only(keeps.__getitem__))
        stored = map(jax.tree.leaves, zip(*(part.trees for part in parts), strict=True))
        tables = zip(*(part.tables for part in parts), strict=True)
        return Held(
            parts[0].step,
            tuple(jax.tree.unflatten(structure, [x[i] for i in place[: len(x)]]) for x in stored),
            tuple(jnp.concatenate(x)[place] for x in tables),
        )

    def needs_count(self) -> bool:
        """Optax's RMSProp has a count only for its bias correction. We need one for more."""
        programs = [recipe.program for recipe in self.form.recipes if recipe]
        chosen = [
            x for program in programs for x in program.storage.arrays.values() if x is not None
        ]
        pairs = zip(self.recipes, self.weights, strict=True)
        rounds = any(x and x.program.weights.is_random and _is_narrow(w) for x, w in pairs)
        return self.form.needs_count or rounds or any(map(is_narrow, chosen))

    def clocks(self) -> Any:
        if not self.form.needs_clocks:
            return {}
        if not self.weights:
            return 0  # For optax.tree_map_params, which probes with such a tree, to pass a dict by.
        return {
            names.key(name): clocks.first(recipe, clocks.shape_for(recipe.counts, jnp.shape(x)))
            for (name, x), recipe in zip(
                names.leaves(self.params).items(), self.recipes, strict=True
            )
            if recipe and recipe.counts != "shared" and is_trained(x)
        }

    def check_scales(self) -> None:
        scales = [None, *(group.settings.lr_scale for group in self.form.groups)]
        for (path, x), owner in zip(
            jax.tree.leaves_with_path(self.params), self.owners, strict=True
        ):
            if is_trained(x) and not callable(scales[owner]):
                checks.scale(jax.tree_util.keystr(path), scales[owner], jnp.shape(x))

    def _residual(self, i: int) -> Any:
        weight, dtype = self.weights[i], self.recipes[i].program.weights.residual_dtype
        is_kept = dtype is not None and _is_narrow(weight)
        return filled_like(weight, 0, dtype) if is_kept else optax.MaskedNode()

    def link(self, link: Link, is_masked: bool) -> tuple:
        settings = self.form.settings
        if link is Link.WEIGHT_DECAY:
            state = optax.add_decayed_weights(settings.weight_decay).init(self.params)
            return optax.MaskedState(state) if is_masked else state
        if link is Link.LEARNING_RATE and callable(settings.learning_rate):
            return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))
        if link is Link.TRACE:
            trained = self._tree(self.weights.__getitem__)
            held = trees.init(Floats((Slot("trace"),)), trained, lambda _: (0,), lambda _: ())
            return optax.TraceState(*held.trees)
        if link is Link.RESIDUAL:
            return CompensationState(self._tree(self._residual))
        return optax.EmptyState()


def first_state(form: Form, params: Tree, is_masked: bool) -> Tree:
    first = _First(form, params)
    first.check_scales()
    held = tuple(map(first.held, form.storages))
    storage = form.storages[0]
    if storage.state_class(counted=False) not in (None, storage.state) and not first.needs_count():
        held = (held[0]._replace(step=None),)
    moments = form.wrap(held, first.clocks(), form.needs_clocks)
    zeros = {name: jnp.zeros(2, float) for name in form.recipe.scheduled}
    moments = ScheduledState(moments, zeros) if zeros else moments
    rest = [first.link(link, is_masked) for link in form.links]
    return (moments, *rest) if rest else moments
