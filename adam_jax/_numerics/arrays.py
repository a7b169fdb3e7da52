"""What kind of array a leaf is, and where it lives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax._numerics.tracing import is_traced


def is_narrow(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize <= 2


@functools.cache
def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_trained(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float | complex) if dtype is None else is_inexact(dtype)


def is_key(leaf: object) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def is_none(leaf: object) -> bool:
    return leaf is None


def is_gap(leaf: object) -> bool:
    """Return whether `leaf` marks a place with no array, as Equinox and `optax.masked` leave."""
    return leaf is None or isinstance(leaf, optax.MaskedNode)


def zero_update(like: Any) -> Array | None:
    """Returns the update that leaves a weight as it is. ``like`` is that weight or its gradient."""
    if is_key(like):
        return None  # Nothing can be added to a key.
    # Otherwise zeros, since optax.apply_updates cannot add None.
    is_float0 = getattr(like, "dtype", None) == jax.dtypes.float0
    return jnp.zeros(like.shape) if is_float0 else jnp.zeros_like(like)


def wide_dtype(x: ArrayLike) -> jnp.dtype:
    """Returns the dtype of ``x`` if that is float32 or better, and otherwise float32."""
    dtype = jax.dtypes.result_type(x)
    return dtype if is_inexact(dtype) and dtype.itemsize > 2 else jnp.dtype(jnp.float32)


def summed_axes(kept: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the axes to reduce, for a result of this shape."""
    return tuple(axis for axis, n in enumerate(kept) if n == 1)


def reshard(x: Array, like: Array) -> Array:
    """On an Explicit mesh, gives ``x`` the sharding type of ``like``."""
    have, want = jax.typeof(x).sharding, jax.typeof(like).sharding
    return jax.reshard(x, want) if have.spec != want.spec and want.mesh.explicit_axes else x


def is_on_host(x: object) -> bool:
    return isinstance(x, Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def on_device(x: Array) -> Array:
    """Brings an array from host memory: JAX does not mix the two in arithmetic."""
    return jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x


def on_host(x: Array) -> Array:
    return x if is_on_host(x) else jax.device_put(x, jax.memory.Space.Host)


def placed_like(x: Array, like: object) -> Array:
    """Sends ``x`` to host memory if ``like`` is there."""
    return on_host(x) if is_on_host(like) else x


def filled_like(weight: Array, value: ArrayLike, dtype: DTypeLike) -> Array:
    """Returns a new array on the device that is sharded like ``weight``, under ``jit`` too."""
    weight = on_device(weight)
    if getattr(value, "ndim", 0):
        return jnp.array(on_device(jnp.asarray(value)), dtype, copy=True)
    filled = jnp.full_like(weight, value, dtype)
    if is_traced(weight):
        # On an Auto mesh, sharding follows the flow of data. XLA drops this tie once it has.
        return jnp.where(weight == weight, filled, filled)
    return filled
