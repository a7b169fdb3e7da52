"""`step` and `chain`: updating and applying in one pass."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import optax

from adam_jax._base import names, rows
from adam_jax._base.fields import find
from adam_jax._base.types import Tree
from adam_jax._engine import frozen, transform
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.pending import Pending
from adam_jax._engine.rows import as_dense
from adam_jax._engine.transform import Transform
from adam_jax._engine.watch import deferred
from adam_jax._wrappers import last
from adam_jax._wrappers.clip import Clip
from adam_jax._wrappers.scale_state import refuse_inside


def step(
    tx: optax.GradientTransformation, params: Tree, grads: Tree, state: Tree, **extra: Any
) -> tuple[Tree, Tree]:
    """Returns the new weights and state.

    For this library's optimizers the update is applied in the same pass over memory that
    computes it, and a gradient may be `Rows`. For any other transformation this is ``tx.update``
    and ``optax.apply_updates``, with 16-bit weights rounded stochastically after the last link.
    Call it under ``jax.jit`` and donate weights and state. ``params`` may be a whole Equinox
    module, with gradients from ``equinox.filter_grad``.

    >>> tx = adam_jax.adam(0.1)
    >>> params = {"w": jnp.ones(2)}
    >>> params, state = adam_jax.step(tx, params, {"w": jnp.array([3.0, -3.0])}, tx.init(params))
    >>> print(params["w"].round(4))
    [0.9 1.1]
    """
    static = _static(params, Pending.of(grads).grads, state)
    params, state = run(tx, frozen.dropped(kept := params, static), grads, state, **extra)
    return frozen.restored(params, static, kept), state


def _static(params: Tree, grads: Tree, state: Tree) -> frozenset[str]:
    """Returns the leaves that are no weights, such as an Equinox module's functions and options."""
    if all(hasattr(x, "dtype") for x in jax.tree.leaves(params)):
        return frozenset()
    without = {name for name, grad in names.listed(grads) if grad is None}
    # A Python float may be a weight that had a gradient earlier in its window.
    for _, window in find(state, lambda x: isinstance(x, optax.MultiStepsState)):
        without -= names.leaves(window.acc_grads).keys()
    return frozenset(n for n, x in names.listed(params) if n in without and not hasattr(x, "dtype"))


def run(
    tx: optax.GradientTransformation, params: Tree, grads: Tree, state: Tree, **extra: Any
) -> tuple[Tree, Tree]:
    """As `step`, inside a wrapper. The gradients may be `Pending`."""
    own = transform.own_transform(tx)
    cannot_round = isinstance(own, Optimizer) and own.is_direction
    if own and own.has_step and not (cannot_round and last.is_needed(params)):
        return own.step(params, transform.handed(tx, grads), state, **extra)
    rows.refuse(plain := Pending.of(grads).grads)
    update = functools.partial(transform.update, tx, grads, state, params, **extra)
    if last.is_needed(params):
        return last.run(update, plain, state, params, applies=True)
    updates, state = update()
    return last.apply(params, updates), state


def _for_link(link: Any, state: Tree, given: Pending, left_out: frozenset, params: Tree) -> Pending:
    """A frozen leaf's gradient counts for nothing, also in a link that cannot tell."""
    if left_out and transform.own_transform(link):
        left_out -= frozen.in_state(state)
    return given.on(frozen.zeroed(given.grads, left_out, params))


@dataclass(frozen=True, eq=False)
class Chain(Transform):
    links: tuple[Any, ...]
    takes_pending = True

    @property
    def rounds(self) -> bool:
        return True

    @property
    def needs_whole(self) -> str | None:
        for link in self.links[:-1]:
            if (own := transform.own_transform(link)) is None:
                return transform.needs_whole(link)
            if not isinstance(own, Clip):
                return "a link before the last takes whole gradients"
        return transform.needs_whole(self.links[-1])

    def init(self, params: Tree) -> Tree:
        state = tuple(link.init(params) for link in self.links)
        refuse_inside(state[1:], "after another link", "which would get scaled gradients")
        return state

    def _check(self, state: Tree) -> None:
        parts = len(state) if isinstance(state, tuple | list) else 1
        if parts != len(self.links) or not isinstance(state, tuple | list):
            raise ValueError(
                f"state is a {type(state).__name__} of {parts} parts, but the chain keeps a tuple "
                f"of {len(self.links)}. Make the state with this chain's init."
            )

    def _lead(self, given: Pending, state: Tree, params: Tree, extra: Any) -> tuple[Pending, tuple]:
        """Runs every link but the last."""
        states, left_out = [], frozen.in_state(state)
        for link, part in zip(self.links[:-1], state, strict=False):
            if isinstance(own := transform.own_transform(link), Clip):
                given = own.clipped(given, left_out)
            else:
                given = _for_link(link, part, given, left_out, params)
                grads, part = transform.update(link, given, part, params, **extra)
                given = Pending(grads)
            states.append(part)
        return _for_link(self.links[-1], state[-1], given, left_out, params), tuple(states)

    def _update(self, given: Pending, state: Tree, params: Tree, extra: Any, waits: bool) -> Any:
        """Runs every link. If ``waits``, none but the last one rounds."""
        with deferred(deferred.value or waits):
            given, states = self._lead(given, state, params, extra)
        updates, end = transform.update(self.links[-1], given, state[-1], params, **extra)
        return frozen.zeroed(updates, frozen.in_state(state), None), (*states, end)

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        rows.refuse((given := Pending.of(grads)).grads)
        self._check(state)
        update = functools.partial(self._update, given, state, params, extra)
        narrow = last.is_needed(params)
        if deferred.value or not narrow or transform.rounds(self.links[-1]):
            return update(narrow)
        return last.run(lambda: update(False), given.grads, state, params, applies=False)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        self._check(state)
        given, narrow = Pending.of(grads), last.is_needed(params)
        dense, weights, restore = as_dense(given.grads, params, state[:-1])
        if dense is given.grads and narrow and not transform.rounds(self.links[-1]):
            update = functools.partial(self._update, given, state, params, extra, False)
            return last.run(update, dense, state, params, applies=True)
        with deferred(deferred.value or narrow):
            given, states = self._lead(given.on(dense), state, weights, extra)
        new, end = run(self.links[-1], params, given.on(restore(given.grads)), state[-1], **extra)
        return frozen.restored(new, frozen.in_state(state), params), (*states, end)


def chain(*links: Any) -> optax.GradientTransformationExtraArgs:
    """As ``optax.chain``, with the same state, but 16-bit weights are rounded after the last link.

    If the last link is an optimizer of this library, `step` keeps its single pass.

    >>> tx = adam_jax.chain(adam_jax.clip_by_global_norm(1.0), adam_jax.adamw(1e-3))
    >>> len(tx.init(jnp.ones(2)))
    2
    """
    if not links:
        raise ValueError("chain got no transformations. Pass at least one.")
    return Chain(links).as_optax()
