"""Where our optimizers stand in a transformation, and what the links around them do.

Optax's chains and wrappers show their links' states, but not the links. Ours show both, and a link
that shows can be tried on a small update.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adam_jax._base import names
from adam_jax._base.types import Tree
from adam_jax._engine import transform
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.settings import Settings
from adam_jax._engine.state import is_moments, storage_states
from adam_jax._engine.watch import locating
from adam_jax._storage import first_tree

# Too small for any clipping, and a power of two, so that it adds no rounding.
_SMALL = 2.0**-30
# Where a wrapper that hands updates on as they are keeps the state of what it wraps.
_INNER = ("inner_state", "inner_states", "inner_opt_state")
# Stands in an outline for a tree with an array for each weight.
_PER_WEIGHT = object()


class Link(NamedTuple):
    tx: Any  # None where Optax hides it
    outline: Any  # its first state, with each of our optimizers in its own state's place
    state: Any
    where: str
    injection: "Link | None" = None  # the inject_hyperparams that it is inside

    def optimizers(self) -> list[Optimizer]:
        return [x for x in jax.tree.leaves(self.outline) if isinstance(x, Optimizer)]

    def can_be_tried(self) -> bool:
        per_weight = any(x is _PER_WEIGHT for x in jax.tree.leaves(self.outline))
        return self.tx is not None and not per_weight and not self.optimizers()

    def __str__(self) -> str:
        return f"the link at {self.where} ({type(self.state).__name__})"


class Place(NamedTuple):
    """One of our optimizers, and the links that run before and after it."""

    link: Link
    before: tuple[Link, ...] = ()
    after: tuple[Link, ...] = ()
    changed_by: tuple[Link, ...] = ()  # wrappers that do more than hand its updates on


class Effect(NamedTuple):
    """A link turns a small update u into ``factor * u + decay * weight``, leaf by leaf."""

    factor: Any = 1.0
    decay: Any = 0.0
    holds: Any = True  # False if that is not what it does, or if there is no telling
    always: Any = True  # False if it also clips, or averages over steps


def outline_of(tx: optax.GradientTransformation) -> Any:
    outlines = []

    def init(stand_in: Any) -> tuple:
        def is_weights(x: object) -> bool:
            return isinstance(x, type(stand_in))

        outlines.append((tx.init(stand_in), is_weights))
        return ()

    try:
        # This hands `init` the one stand-in for the weights that Optax's masks accept.
        with locating():
            optax.tree_map_params(init, lambda x: x, ())
    except Exception as error:
        raise ValueError(
            f"Cannot look inside tx, because its init needs the real weights ({error!r}). "
            "Pass the adam_jax optimizer itself, with its part of the state."
        ) from error
    outline, is_weights = outlines[0]
    return jax.tree.map(lambda x: _PER_WEIGHT if is_weights(x) else x, outline, is_leaf=is_weights)


def optax_state(state: Tree) -> Tree:
    """Returns plain arrays, also from an ``nnx.Optimizer`` or a ``TrainState``."""
    return names.unboxed(state if isinstance(state, tuple) else getattr(state, "opt_state", state))


def places(tx: optax.GradientTransformation, state: Tree) -> list[Place]:
    outline, state = outline_of(tx), optax_state(state)
    tree: Any = jax.tree.structure(outline)
    try:
        tree.flatten_up_to(state)
    except ValueError as error:
        raise ValueError(f"state does not belong to tx. Pass the state it made. {error}") from error
    return list(_places(Place(Link(tx, outline, state, "state"))))


def _places(around: Place) -> Iterator[Place]:
    links = _in_order(around.link)
    for i, link in enumerate(links):
        before, after = (*around.before, *links[:i]), (*links[i + 1 :], *around.after)
        place = Place(link, before, after, around.changed_by)
        if isinstance(link.outline, Optimizer):
            yield place
        elif link.optimizers():
            for name, part in _parts(link).items():
                changed_by = place.changed_by if name in _INNER else (*place.changed_by, link)
                branches = _parts(part).values() if name == "inner_states" else [part]
                for branch in branches:
                    yield from _places(Place(branch, before, after, changed_by))


def _own(link: Link) -> Any:
    return None if link.tx is None else transform.own_transform(link.tx)


def _parts(link: Link) -> dict[Any, Link]:
    """Returns what a chain or a wrapper holds, by index, key or field."""
    tree: Any
    outlines, tree = jax.tree.flatten_with_path(
        link.outline, is_leaf=lambda x: x is not link.outline
    )
    own = _own(link)
    txs = dict(enumerate(getattr(own, "links", ())))
    txs |= dict.fromkeys(_INNER, getattr(own, "inner", None))  # type: ignore[arg-type]
    injects = isinstance(link.outline, optax.InjectStatefulHyperparamsState)
    parts = {}
    for ((key,), outline), state in zip(outlines, tree.flatten_up_to(link.state), strict=True):
        name = getattr(key, "idx", getattr(key, "name", key))
        where = f"{link.where}{key}"
        parts[name] = Link(
            txs.get(name), outline, state, where, link if injects else link.injection
        )
    return parts


def _in_order(link: Link) -> list[Link]:
    """Returns the links of a chain, and of the chains in it."""
    is_chain = type(link.outline) is tuple or isinstance(link.outline, Mapping)
    if not is_chain or (link.can_be_tried() and _own(link) is None):
        return [link]
    return [inner for part in _parts(link).values() for inner in _in_order(part)]


def weights_like(state: Tree) -> Any:
    """Returns the last tree in ``state`` that has a moment for each weight, or else one weight."""
    if not (found := list(filter(is_moments, jax.tree.leaves(state, is_moments)))):
        return 0.0
    return names.merged(*map(first_tree, storage_states(found[-1])))


def numbers(link: Link) -> list[Settings]:
    """Returns the hyperparameters for the next step of the optimizer, and of its groups."""
    return link.outline.values(link.outline.form.split(link.state, batched=True).counts)


def effect(link: Link, weights: Tree) -> Effect:
    """Returns what ``link`` will do at the next step, for each leaf of ``weights``."""
    outline = link.outline
    if isinstance(outline, Optimizer):
        if outline.rule.slots or (link.injection and outline.settings.learning_rate is not None):
            return Effect(holds=False)
        rate = numbers(link)[0].learning_rate
        return Effect(1.0 if rate is None else -rate, always=not outline.recipe.corrected)
    if isinstance(outline, optax.contrib.ReduceLROnPlateauState):
        return Effect(jax.tree.leaves(link.state.scale)[0].astype(float))
    if isinstance(outline, optax.EmaState | optax.TraceState):
        return Effect(always=False)
    if isinstance(outline, optax.ZeroNansState):
        return Effect()
    if link.can_be_tried():
        try:
            return _tried(link, weights)
        except (TypeError, ValueError, AttributeError, LookupError):
            pass  # It needs further arguments, or the real weights.
    return Effect(holds=False)


def _tried(link: Link, weights: Tree) -> Effect:
    tree: Any
    # A leaf that a mask keeps from the optimizer is there for this link, but of no interest.
    leaves, tree = jax.tree.flatten(weights, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    ranks = [getattr(x, "ndim", 0) for x in leaves]
    wanted = [i for i, x in enumerate(leaves) if not isinstance(x, optax.MaskedNode)]

    def filled(value: Any) -> Any:
        arrays = {rank: jnp.full((1,) * rank, value, float) for rank in set(ranks)}
        return tree.unflatten(arrays[rank] for rank in ranks)

    def run(update: Any, weight: Any) -> jax.Array:
        new = transform.update(link.tx, filled(update), link.state, filled(weight))[0]
        new = tree.flatten_up_to(new)
        return jnp.array([new[i].reshape(()) for i in wanted], float)

    def is_factor(x: jax.Array) -> jax.Array:
        return jnp.allclose(x, factor, atol=0)

    factor, decay = run(_SMALL, 0.0) / _SMALL, run(0.0, _SMALL) / _SMALL
    _, slope = jax.jvp(lambda update: run(update, 2.0), [_SMALL], [1.0])
    return Effect(factor, decay, is_factor(slope), is_factor(run(-1 / _SMALL, 0.0) * -_SMALL))
