"""Taking a model from float32 to 16 bits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike
from optax.contrib import ScheduleFreeState

from adam_jax._base import masks, names
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_narrow, is_trained, placed_like, reshard
from adam_jax._numerics.tracing import is_traced
from adam_jax._tools.convert.state import convert_state
from adam_jax._weights.formats import Compensated, CompensationState

_remainder = jax.jit(Compensated.remainder)


@functools.partial(jax.jit, static_argnums=1)
def _cast(weight: Array, dtype: Any) -> tuple[Array, Array]:
    narrow = jnp.asarray(weight).astype(dtype)
    return narrow, jnp.any((jnp.abs(weight) > float(jnp.finfo(dtype).max)) & jnp.isfinite(weight))


def _like(x: Array, old: Array) -> Array:
    return placed_like(reshard(x, old), old)


def cast_weights(
    tx: optax.GradientTransformation,
    params: Tree,
    state: Tree = None,
    dtype: DTypeLike = "bfloat16",
    *,
    mask: Tree = None,
) -> tuple[Tree, Tree]:
    """Returns the weights in 16 bits, and ``tx``'s state for them.

    With ``rounding="compensated"``, the residual starts at what the cast lost.

    Args:
        state: A run's state, which is carried over as by `convert_state`. Without it, a new one.
        mask: The weights to cast, if not all. Those that already have 16 bits stay as they are.

    >>> tx = adam_jax.adamw(rounding="compensated")
    >>> w, state = adam_jax.cast_weights(tx, jnp.float32([1 + 2**-9]))
    >>> print(w, state[-1].residual)
    [1] [64]
    """
    if not any(dtype in (x, jnp.dtype(x).name) for x in (jnp.bfloat16, jnp.float16)):
        raise ValueError(f"dtype={dtype!r} is no 16-bit float. Pass 'bfloat16' or 'float16'.")
    chosen = names.leaves(masks.spread(True if mask is None else mask, params))
    exact = {
        name: x
        for name, x in names.leaves(params).items()
        if chosen[name]
        and is_trained(x)
        and not (jnp.iscomplexobj(x) or is_narrow(jnp.result_type(x)))
    }

    def cast(name: str, weight: Any) -> Any:
        if name not in exact:
            return weight
        narrow, overflows = _cast(weight, jnp.dtype(dtype))
        if not is_traced(overflows) and overflows:
            raise ValueError(
                f"{names.shown(name)} has values beyond the range of {narrow.dtype}. Leave it out "
                "with mask."
            )
        return narrow

    weights = names.leaves(params := names.mapped(cast, params))

    def residual(name: str, zeros: Array) -> Array:
        return _like(_remainder(exact[name], weights[name]), zeros) if name in exact else zeros

    def copy(name: str, z: Array) -> Array:
        return _like(jnp.array(exact[name], z.dtype, copy=True), z) if name in exact else z

    def started(node: Any) -> Any:
        if isinstance(node, CompensationState):
            return CompensationState(names.mapped(residual, node.residual))
        if isinstance(node, ScheduleFreeState):
            z = names.mapped(copy, node.z) if state is None else node.z
            return node._replace(z=z, base_optimizer_state=started(node.base_optimizer_state))
        kinds = CompensationState, ScheduleFreeState
        return jax.tree.map(
            lambda x: started(x) if isinstance(x, kinds) else x,
            node,
            is_leaf=lambda x: isinstance(x, kinds),
        )

    return params, started(tx.init(params) if state is None else convert_state(state, tx, params))
