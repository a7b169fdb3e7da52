"""One leaf's running mean over the calls of a window."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adam_jax._base.rows import Rows
from adam_jax._engine import rows
from adam_jax._numerics.arrays import is_narrow, reshard, wide_dtype
from adam_jax._numerics.noise import Seeds
from adam_jax._numerics.rounding import rounded
from adam_jax._wrappers import unused


class Call(NamedTuple):
    seen: Array  # this call's number in its window, from 1
    steps: Array  # the windows before
    share: Array | None  # its weight over the window's so far; None if all weigh the same
    factor: Array | None  # on its gradient

    def gain(self, dtype: Any) -> Array:
        return 1 / self.seen.astype(dtype) if self.share is None else self.share.astype(dtype)

    def scaled(self, grad: Any, dtype: Any) -> Array:
        grad = jnp.asarray(grad, dtype)
        grad = grad if self.factor is None else grad * self.factor.astype(dtype)
        # The mean gradient of no tokens is often 0 / 0.
        return grad if self.share is None else jnp.where(self.share == 0, 0, grad)


def _has_any(mean: Array, call: Call) -> Array:
    return (call.seen > 1) & unused.is_marked(mean)


def _stored(new: Array, old: Array, data: Array, call: Call, leaf: Any, start: Any = None) -> Array:
    if is_narrow(old.dtype):
        # With the complement, these are not the seeds of an optimizer.
        seeds = Seeds.of(call.steps, 1, extra=~call.seen.astype(jnp.int32), first=leaf).at(0)
        seeds = seeds if start is None else seeds.skipping(start)
        new = rounded(new, old.dtype, seeds.noise(data).mixed(old), "mu")
    return unused.marked(new)


@functools.partial(jax.jit, inline=True)
def with_dense(grad: Any, mean: Array, call: Call, leaf: int, start: Array | None = None) -> Array:
    """If these are pieces of a leaf, ``start`` is their position in it."""
    wide = mean.astype(wide_dtype(mean))
    grad = call.scaled(grad, wide.dtype)
    grad = reshard(grad, mean) if grad.ndim else jnp.full_like(wide, grad)
    new = _stored(wide + (grad - wide) * call.gain(wide.dtype), mean, grad, call, leaf, start)
    return (
        new if call.share is None else jnp.where((call.share != 0) | _has_any(mean, call), new, 0)
    )


@functools.partial(jax.jit, inline=True)
def without(mean: Array, call: Call, leaf: int) -> Array:
    return jnp.where(_has_any(mean, call), with_dense(0, mean, call, leaf), 0)


def _summed(grad: Rows, height: int, call: Call, dtype: Any) -> tuple[Array, Array]:
    """Returns the distinct indices, and what this call adds to their rows."""
    grad = rows.coalesce(grad, height)
    indices = (
        grad.indices if call.share is None else jnp.where(call.share == 0, height, grad.indices)
    )
    return indices, call.scaled(grad.values, dtype) * call.gain(dtype)


@functools.partial(jax.jit, inline=True)
def with_rows(grad: Rows, mean: Array, call: Call, leaf: int) -> Array:
    """Leaves the rows that no call has touched unmarked."""
    mean, (indices, added) = (
        without(mean, call, leaf),
        _summed(grad, len(mean), call, wide_dtype(mean)),
    )
    old = rows.gather(mean, indices)
    return rows.scatter(
        indices, _stored(old.astype(added.dtype) + added, old, added, call, leaf), mean
    )


def touched(mean: Array) -> Rows:
    """Returns the rows of a mean that any call has touched."""
    height = len(mean)
    indices = jnp.where(unused.rows_used(mean), jnp.arange(height, dtype=jnp.int32), height)
    return rows.Distinct(indices, rows.replicated(mean), height)


def empty_list(table: Any, length: int) -> dict[str, Array]:
    """Returns room for this many rows of a table. Its height marks a place as unused."""
    height, *rest = jnp.shape(table)
    values = jnp.zeros((length, *rest), wide_dtype(table))
    return {"indices": jnp.full(length, height, jnp.int32), "values": values}


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def listed(grad: Rows | None, kept: dict[str, Array], call: Call, height: int, room: int) -> Any:
    """Adds a call's rows to a list, in which each call of a window has this much ``room``."""
    dtype, start = kept["values"].dtype, (call.seen.astype(jnp.int32) - 1) * room
    new = {
        "indices": jnp.where(call.seen > 1, kept["indices"], height),
        "values": jnp.where(call.seen > 1, kept["values"] * (1 - call.gain(dtype)), 0),
    }
    made = zip(new, _summed(grad, height, call, dtype), strict=True) if grad else ()
    return new | {name: lax.dynamic_update_slice_in_dim(new[name], x, start, 0) for name, x in made}
