"""Skipping gradients that are not finite or far too large."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adam_jax._base.fields import part_of
from adam_jax._base.types import Scalar, Transformation, Tree
from adam_jax._engine import frozen
from adam_jax._engine.pending import Pending
from adam_jax._engine.rows import as_dense
from adam_jax._numerics.rates import Rate
from adam_jax._wrappers import checks
from adam_jax._wrappers.gate import Gate, Run
from adam_jax._wrappers.scale_state import refuse_inside

_WARM_UP = 10  # gradients that are seen before any is called a spike
_MEMORY = 100  # gradients that the usual norm averages


class SkipState(NamedTuple):
    """The state of `skip_bad_steps`."""

    skipped: Any  # in all
    skipped_in_a_row: Any
    usual_norm: Any
    norms_seen: Any
    inner_state: Any


def measured(given: Pending, state: Tree, params: Tree) -> Pending:
    """Returns the gradients with their size, without the leaves that ``state`` has frozen."""
    if given.size is not None:
        return given
    return given.measured(as_dense(frozen.dropped(given.grads, frozen.in_state(state)), params)[0])


@dataclass(frozen=True, eq=False)
class Skip(Gate):
    max_norm: Any
    spike_ratio: Any

    def init(self, params: Tree) -> SkipState:
        zeros = [jnp.zeros((), dtype) for dtype in ("int32", "int32", "float32", "int32")]
        inner = self.inner.init(params)
        refuse_inside(inner, "inside skip_bad_steps", "and would never see an overflow")
        return SkipState._make([*zeros, inner])

    def check(self, state: Tree) -> None:
        counters = dict.fromkeys(("skipped", "skipped_in_a_row", "norms_seen"), jnp.integer)
        checks.state(state, SkipState, usual_norm=jnp.floating, **counters)

    def advance(self, run: Run, given: Pending, state: Tree, params: Tree, extra: Any) -> Any:
        given = measured(given, state, params)
        norm, good = given.size  # type: ignore[misc]
        if self.max_norm is not None:
            good &= norm <= self.max_norm
        if self.spike_ratio is not None:
            good, state = self._judge(norm, good & jnp.isfinite(norm), state)
        return state._replace(
            skipped=state.skipped + (~good).astype(jnp.int32),
            skipped_in_a_row=jnp.where(good, 0, state.skipped_in_a_row + 1),
            inner_state=run(good, state.inner_state, given, None, extra)[0],
        )

    def _judge(self, norm: Any, good: Any, state: SkipState) -> tuple[Any, SkipState]:
        limit = jnp.where(state.norms_seen < _WARM_UP, jnp.inf, self.spike_ratio * state.usual_norm)
        # A spike counts as the limit, so that a lasting rise is accepted in the end. Zeros do not
        # count, as they would bring the limit down to nothing.
        counts = good & (norm > 0)
        seen = jnp.minimum(state.norms_seen + counts.astype(jnp.int32), _MEMORY)
        gain = 1 / jnp.maximum(seen, 1).astype(jnp.float32)
        usual = Rate.of(1 - gain, gain).average(state.usual_norm, jnp.minimum(norm, limit))
        usual = jnp.where(counts, usual, state.usual_norm).astype(jnp.float32)
        return good & (norm <= limit), state._replace(usual_norm=usual, norms_seen=seen)


def skip_bad_steps(
    tx: optax.GradientTransformation,
    *,
    max_norm: Scalar | None = None,
    spike_ratio: Scalar | None = None,
) -> Transformation:
    """Runs ``tx`` unless the gradient holds a NaN or an infinity, or is too large.

    A skipped call changes neither the weights nor ``tx``'s state. `skip_count` counts them.

    Args:
        max_norm: Also skip a gradient whose global norm is above this.
        spike_ratio: Also skip one whose norm is above this many times the mean of about the last
            100. The first 10 are not judged. A spike enters the mean at the limit's size, so a
            lasting rise is accepted after some skips.

    >>> tx = adam_jax.skip_bad_steps(adam_jax.adamw(0.1))
    >>> w, state = adam_jax.step(tx, 1.0, jnp.nan, tx.init(1.0))
    >>> print(w, adam_jax.skip_count(state))
    1.0 1
    """
    given = ("max_norm", max_norm, 0), ("spike_ratio", spike_ratio, 1)
    limits = [None if x is None else checks.above(name, x, least) for name, x, least in given]
    return Skip(checks.transformation(tx), *limits).as_optax()


def skip_count(state: Tree) -> jax.Array:
    """Returns how many gradients `skip_bad_steps` has skipped, wherever it is in ``state``.

    >>> tx = adam_jax.accumulate(adam_jax.skip_bad_steps(adam_jax.adam()), 1)
    >>> print(adam_jax.skip_count(tx.update(jnp.inf, tx.init(0.0))[1]))
    1
    """
    return jax.tree.leaves(part_of(state, SkipState, "skip_bad_steps").skipped)[0]
