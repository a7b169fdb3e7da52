"""`step` and `chain`: updating and applying in one pass."""

import functools
from dataclasses import dataclass
from typing import Any

import optax

from adam_jax._base import rows
from adam_jax._base.types import Tree
from adam_jax._engine import transform
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.rows import as_dense
from adam_jax._engine.transform import Transform
from adam_jax._engine.watch import deferred
from adam_jax._wrappers import last


def step(
    tx: optax.GradientTransformation, params: Tree, grads: Tree, state: Tree, **extra: Any
) -> tuple[Tree, Tree]:
    """Returns the new weights and state.

    For this library's optimizers the update is applied in the same pass over memory that
    computes it, and a gradient may be `Rows`. For any other transformation this is ``tx.update``
    and ``optax.apply_updates``, with 16-bit weights rounded stochastically after the last link.
    Call it under ``jax.jit`` and donate weights and state.

    >>> tx = adam_jax.adam(0.1)
    >>> params = {"w": jnp.ones(2)}
    >>> params, state = adam_jax.step(tx, params, {"w": jnp.array([3.0, -3.0])}, tx.init(params))
    >>> print(params["w"].round(4))
    [0.9 1.1]
    """
    own = transform.own_transform(tx)
    cannot_round = isinstance(own, Optimizer) and own.is_direction
    if own and not (cannot_round and last.is_needed(params)):
        return own.step(params, grads, state, **extra)
    rows.refuse(grads)
    update = functools.partial(transform.update, tx, grads, state, params, **extra)
    if last.is_needed(params):
        return last.run(update, grads, state, params, applies=True)
    updates, state = update()
    return last.apply(params, updates), state


@dataclass(frozen=True, eq=False)
class Chain(Transform):
    links: tuple[Any, ...]

    @property
    def rounds(self) -> bool:
        return True

    def init(self, params: Tree) -> Tree:
        return tuple(link.init(params) for link in self.links)

    def _check(self, state: Tree) -> None:
        parts = len(state) if isinstance(state, tuple | list) else 1
        if parts != len(self.links) or not isinstance(state, tuple | list):
            raise ValueError(
                f"state is a {type(state).__name__} of {parts} parts, but the chain keeps a tuple "
                f"of {len(self.links)}. Make the state with this chain's init."
            )

    def _lead(self, grads: Tree, state: Tree, params: Tree, extra: Any) -> tuple[Any, tuple]:
        """Runs every link but the last."""
        states = []
        for link, part in zip(self.links[:-1], state, strict=False):
            grads, part = transform.update(link, grads, part, params, **extra)
            states.append(part)
        return grads, tuple(states)

    def _update(self, grads: Tree, state: Tree, params: Tree, extra: Any, waits: bool) -> Any:
        """Runs every link. If ``waits``, none but the last one rounds."""
        with deferred(deferred.value or waits):
            grads, states = self._lead(grads, state, params, extra)
        updates, end = transform.update(self.links[-1], grads, state[-1], params, **extra)
        return updates, (*states, end)

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        rows.refuse(grads)
        self._check(state)
        update = functools.partial(self._update, grads, state, params, extra)
        narrow = last.is_needed(params)
        if deferred.value or not narrow or transform.rounds(self.links[-1]):
            return update(narrow)
        return last.run(lambda: update(False), grads, state, params, applies=False)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        self._check(state)
        dense, weights, restore = as_dense(grads, params, state[:-1])
        narrow = last.is_needed(params)
        if dense is grads and narrow and not transform.rounds(self.links[-1]):
            update = functools.partial(self._update, grads, state, params, extra, False)
            return last.run(update, grads, state, params, applies=True)
        with deferred(deferred.value or narrow):
            dense, states = self._lead(dense, state, weights, extra)
        params, end = step(self.links[-1], params, restore(dense), state[-1], **extra)
        return params, (*states, end)


def chain(*links: Any) -> optax.GradientTransformationExtraArgs:
    """As ``optax.chain``, with the same state, but 16-bit weights are rounded after the last link.

    If the last link is an optimizer of this library, `step` keeps its single pass.

    >>> tx = adam_jax.chain(optax.clip_by_global_norm(1.0), adam_jax.adamw(1e-3))
    >>> len(tx.init(jnp.ones(2)))
    2
    """
    if not links:
        raise ValueError("chain got no transformations. Pass at least one.")
    return Chain(links).as_optax()
