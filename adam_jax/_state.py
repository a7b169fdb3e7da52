"""The classes that hold moments, and how to make, take apart and find them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adam_jax import _packed, _rounding, _rules
from adam_jax._tracing import is_traced


class ScheduledState(NamedTuple):
    """Moments whose b1 or b2 follows a schedule, and the logarithm of each rate's product."""

    moments: Any
    log_products: Any


class CountState(NamedTuple):
    """The state of a link that keeps no moments."""

    count: Any  # type: ignore[assignment]


class CompensationState(NamedTuple):
    """What each 16-bit weight lost to rounding, in 256ths of its spacing, as int8."""

    residual: Any


@functools.cache
def _rms_class(centered: bool, counted: bool) -> Any:
    # Optax does not export the classes that have a count.
    scale = optax.scale_by_stddev if centered else optax.scale_by_rms
    return type(jax.eval_shape(scale(bias_correction=counted).init, {}))


def float_class(rule: _rules.Rule, counted: bool) -> Any:
    if isinstance(rule, _rules.RMSProp):
        return _rms_class(rule.centered, counted)
    if isinstance(rule, _rules.AMSGrad):
        return optax.ScaleByAmsgradState
    if isinstance(rule, _rules.AdaBelief):
        return optax.ScaleByBeliefState
    return optax.ScaleByAdamState if rule.slots else CountState


def same_moments(one: Any, other: Any) -> bool:
    """Whether two states hold the same quantities, as far as their classes tell."""
    classes = {type(one), type(other)}
    if classes <= _packed.LAYOUTS.keys():
        return len(classes) == 1
    families = [{_rms_class(c, False), _rms_class(c, True)} for c in (False, True)]
    families.append({optax.ScaleByAdamState, *_packed.LAYOUTS})
    return len(classes) == 1 or any(classes <= family for family in families)


def holds_moments(node: Any) -> bool:
    return type(node) in _packed.LAYOUTS or "nu" in getattr(type(node), "_fields", ())


def fields(state: Any) -> dict[str, Any]:
    """Returns a state's fields, with the codes of every packed layout under one name."""
    return {"codes" if "codes" in name else name: x for name, x in state._asdict().items()}


def is_trained(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float | complex) if dtype is None else _is_inexact(dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def zero_update(like: Any) -> Any:
    """Returns the update that leaves a weight as it is. ``like`` is that weight or its gradient."""
    if is_key(like):
        return None  # Nothing can be added to a key.
    # Otherwise zeros, since optax.apply_updates cannot add None.
    is_float0 = getattr(like, "dtype", None) == jax.dtypes.float0
    return jnp.zeros(like.shape) if is_float0 else jnp.zeros_like(like)


def wide_dtype(x: Any) -> Any:
    """Returns the dtype of ``x`` if that is float32 or better, and otherwise float32."""
    dtype = jax.dtypes.result_type(x)
    return dtype if _is_inexact(dtype) and dtype.itemsize > 2 else jnp.dtype(jnp.float32)


def reshard(x: jax.Array, like: jax.Array) -> jax.Array:
    """On an Explicit mesh, gives ``x`` the sharding type of ``like``."""
    have, want = jax.typeof(x).sharding, jax.typeof(like).sharding
    return jax.reshard(x, want) if have.spec != want.spec and want.mesh.explicit_axes else x


def on_device(x: Any) -> Any:
    """Brings an array from host memory: JAX does not mix the two in arithmetic."""
    on_host = isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if on_host else x


def filled_like(weight: Any, value: Any, dtype: Any) -> jax.Array:
    """Returns a constant array on the device that is sharded like ``weight``, under ``jit`` too."""
    weight = on_device(weight)
    filled = jnp.full_like(weight, value, dtype)
    if is_traced(weight):
        # On an Auto mesh, sharding follows the flow of data. XLA drops this tie once it has.
        return jnp.where(weight == weight, filled, filled)
    return filled


def unpack(state: Any) -> tuple[Any, Any]:
    """Decodes a packed state to float32 trees ``(mu, nu)``."""
    codes, tree = jax.tree.flatten(state[1])
    # Flax NNX keeps each array of a state in a box, which is a tree with one leaf.
    mu_scale, nu_scale = jax.tree.leaves([state.mu_scale, state.nu_scale])
    layout = _packed.LAYOUTS[type(state)]
    pairs = [_decode(layout, x, mu_scale, nu_scale, i) for i, x in enumerate(codes)]
    mu, nu = (jax.tree.unflatten(tree, [pair[i] for pair in pairs]) for i in (0, 1))
    return mu, nu


# Leaf by leaf, this and `_encode` compile once for each shape, however many leaves there are.
@functools.partial(jax.jit, static_argnums=0)
def _decode(layout: str, codes: Any, mu_scale: Any, nu_scale: Any, leaf: Any) -> tuple[Any, Any]:
    if codes.dtype != jnp.uint16:
        return codes, codes
    codes, mu_scale, nu_scale = map(on_device, (codes, mu_scale, nu_scale))
    # A state from vmap or pmap has leading axes on its scales as well.
    new_axes = range(nu_scale.ndim - 1, codes.ndim)
    scales = (jnp.expand_dims(scale[..., leaf], new_axes) for scale in (mu_scale, nu_scale))
    return _packed.decode(layout, codes, *scales)


def pack(fresh: Any, mu: Any, nu: Any) -> Any:
    """Returns the packed state ``fresh``, whose nu_scale is 1, holding these moments."""
    layout, mu_scale = _packed.LAYOUTS[type(fresh)], fresh.mu_scale
    codes, tree = jax.tree.flatten(fresh[1])
    for i, (m, v) in enumerate(zip(jax.tree.leaves(mu), jax.tree.leaves(nu), strict=True)):
        if codes[i].dtype == jnp.uint16:
            codes[i], mu_scale = _encode(layout, m, v, mu_scale, fresh.count, i)
    return type(fresh)(fresh.count, jax.tree.unflatten(tree, codes), mu_scale, fresh.nu_scale)


@functools.partial(jax.jit, static_argnums=0)
def _encode(layout: str, mu: Any, nu: Any, mu_scale: Any, count: Any, leaf: Any) -> tuple[Any, Any]:
    mu, nu, count = (
        on_device(mu).astype("float32"),
        on_device(nu).astype("float32"),
        on_device(count),
    )
    mu_scale = mu_scale.at[leaf].max(_packed.smallest_mu_scale(layout, mu, nu))
    noise = _rounding.noise_for(mu, _rounding.leaf_seeds(count, len(mu_scale)), leaf)
    return _packed.encode(layout, mu, nu, mu_scale[leaf], jnp.float32(1), noise), mu_scale
