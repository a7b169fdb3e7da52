"""Clipping by the global norm, as a factor that the next link applies."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax

from adam_jax._base import rows
from adam_jax._base.types import Scalar, Transformation, Tree
from adam_jax._engine import frozen
from adam_jax._engine.pending import Pending
from adam_jax._engine.transform import Transform
from adam_jax._wrappers import checks


@dataclass(frozen=True, eq=False)
class Clip(Transform):
    max_norm: Any
    takes_pending, has_step = True, False

    def init(self, params: Tree) -> optax.EmptyState:
        return optax.EmptyState()

    def clipped(self, given: Pending, left_out: frozenset[str] = frozenset()) -> Pending:
        given = given.measured(frozen.dropped(given.grads, left_out))
        norm = given.size.norm  # type: ignore[union-attr]
        is_short = norm <= self.max_norm
        return given.times(jnp.where(is_short, 1, self.max_norm) / jnp.where(is_short, 1, norm))

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        given = Pending.of(grads)
        rows.refuse(given.grads)
        return self.clipped(given).settled(), state


def clip_by_global_norm(max_norm: Scalar) -> Transformation:
    """Scales the gradients down to a norm of ``max_norm``, with the state of Optax's.

    The norm is summed in float32 or better, and may be as large as a float32. In `chain`, before an
    optimizer of this library, the scaled gradient is never written, frozen leaves do not count,
    and `skip_bad_steps` and `scale_loss` share the one read that finds the norm.

    >>> tx = adam_jax.clip_by_global_norm(1.0)
    >>> print(tx.update(jnp.float16([300, 400]), tx.init(None))[0])
    [0.6 0.8]
    """
    return Clip(checks.above("max_norm", max_norm, 0)).as_optax()
