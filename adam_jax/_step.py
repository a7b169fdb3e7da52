"""`step` and `chain`: updating and applying in one pass."""

from dataclasses import dataclass
from typing import Any

import optax

from adam_jax import _last, _protocol, _rows
from adam_jax._optimizer import Optimizer, deferred
from adam_jax._protocol import Transform


def step(tx: Any, params: Any, grads: Any, state: Any, **extra: Any) -> tuple[Any, Any]:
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
    transform = _protocol.own_transform(tx)
    cannot_round = isinstance(transform, Optimizer) and transform.is_direction
    if transform and not (cannot_round and _last.is_needed(params)):
        return transform.step(params, grads, state, **extra)
    _rows.refuse(grads)
    if _last.is_needed(params):
        return _last.run(tx, grads, state, params, extra, applies=True)
    updates, state = _protocol.update(tx, grads, state, params, **extra)
    return _last.apply(params, updates), state


@dataclass(frozen=True, eq=False)
class Chain(Transform):
    links: tuple[Any, ...]

    @property
    def rounds(self) -> bool:
        return True

    def init(self, params: Any) -> Any:
        return tuple(link.init(params) for link in self.links)

    def _check(self, state: Any) -> None:
        parts = len(state) if isinstance(state, tuple | list) else 1
        if parts != len(self.links) or not isinstance(state, tuple | list):
            raise ValueError(
                f"state is a {type(state).__name__} of {parts} parts, but the chain keeps a tuple "
                f"of {len(self.links)}. Make the state with this chain's init."
            )

    def _lead(self, grads: Any, state: Any, params: Any, extra: Any) -> tuple[Any, tuple]:
        """Runs every link but the last."""
        states = []
        with deferred(deferred.value or _last.is_needed(params)):
            for link, part in zip(self.links[:-1], state, strict=False):
                grads, part = _protocol.update(link, grads, part, params, **extra)
                states.append(part)
        return grads, tuple(states)

    def _ends_unrounded(self, params: Any) -> bool:
        return not _protocol.rounds(self.links[-1]) and _last.is_needed(params)

    def update(self, grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        _rows.refuse(grads)
        self._check(state)
        if not deferred.value and self._ends_unrounded(params):
            return _last.run(self.as_optax(), grads, state, params, extra, applies=False)
        grads, states = self._lead(grads, state, params, extra)
        updates, last = _protocol.update(self.links[-1], grads, state[-1], params, **extra)
        return updates, (*states, last)

    def step(self, params: Any, grads: Any, state: Any, **extra: Any) -> tuple[Any, Any]:
        self._check(state)
        dense, weights, restore = _rows.as_dense(grads, params, state[:-1])
        if dense is grads and self._ends_unrounded(params):
            return _last.run(self.as_optax(), grads, state, params, extra, applies=True)
        dense, states = self._lead(dense, state, weights, extra)
        params, last = step(self.links[-1], params, restore(dense), state[-1], **extra)
        return params, (*states, last)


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
