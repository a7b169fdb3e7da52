"""Rounding 16-bit weights last, after a transformation that knows nothing of it.

While the transformation runs, our optimizers in it leave their updates unrounded. Its other links
see the dtypes that they always do, since a mask or a label may depend on them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from adam_jax._base.fields import find
from adam_jax._base.types import Tree
from adam_jax._engine import checks, frozen, watch
from adam_jax._numerics.arrays import (
    is_narrow,
    is_none,
    is_trained,
    on_device,
    placed_like,
    reshard,
    wide_dtype,
)
from adam_jax._numerics.noise import Noise, Seeds, element_index
from adam_jax._weights import FORMATS
from adam_jax._weights.formats import CompensationState, Stochastic, WeightFormat
from adam_jax._wrappers.route import Origin, route


def _is_narrow(x: Any) -> bool:
    return hasattr(x, "dtype") and is_narrow(x.dtype)


def _is_residual(node: object) -> bool:
    return isinstance(node, CompensationState)


def _is_count(x: Any) -> bool:
    return getattr(x, "shape", None) == () and jnp.issubdtype(x.dtype, jnp.integer)


def _by_path(tree: Tree) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def is_needed(params: Tree) -> bool:
    dtypes = {getattr(x, "dtype", None) for x in jax.tree.leaves(params)}
    return any(dtype is not None and is_narrow(dtype) for dtype in dtypes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _moved(
    rounding: WeightFormat, applies: bool, dtype: Any, arrays: list[Any], clock: Any, leaf: Any
) -> tuple[Array, Any]:
    placed: list[Any] = [x if x is None else reshard(on_device(x), arrays[0]) for x in arrays]
    weight, update, residual, grad = placed
    if not (counted := clock is not None):
        # A 16-bit gradient has few values. The whole leaf changes whenever any weight in it moves.
        words = lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
        clock = jnp.sum(Noise(words ^ element_index(weight)).scrambled().hashed, dtype="uint32")
    # The seeds are not those of an optimizer inside, which has rounded the update to its dtype.
    seeds = Seeds.of(clock, 1, extra=~leaf).at(0)
    # The gradient is the better data: Adam's first update is the same whatever its size.
    noise = seeds.noise(update if grad is None else grad)
    # Fully mixed bits make a step in which no weight moves, and the digest stands still, rare.
    noise = noise if counted else noise.scrambled()
    moved = rounding.move(weight, update.astype(wide_dtype(update)), residual, noise, dtype)
    residual = None if moved.residual is None else reshard(moved.residual, arrays[2])
    residual = None if residual is None else placed_like(residual, arrays[2])
    return moved.weight if applies else reshard(moved.update, arrays[1]), residual


def run(
    update: Callable[[], tuple[Tree, Tree]], grads: Tree, state: Tree, params: Tree, applies: bool
) -> tuple[Tree, Tree]:
    """Calls ``update``. Returns the new weights if ``applies``, else the updates; and the state."""
    grads = frozen.dropped(grads, frozen.in_state(state))  # so that XLA need not compute those
    weights, given, old = _by_path(params), _by_path(grads), _by_path(state)
    # Within its part of the state, a residual stands at its weight's own path.
    residuals = {p[1:]: (*at, *p) for at, part in find(state, _is_residual) for p in _by_path(part)}
    origins, is_local = route(update)
    # A wrapper that applies an update itself, as a projection does, needs it rounded. And only the
    # optimizer can use a residual that is not shaped like the weights.
    waits = residuals.keys() <= weights.keys() and not any(x.is_applied for x in origins.values())
    with watch.deferred(waits):
        updates, new = update()

    counts = [x.astype(jnp.int32) for x in old.values() if _is_count(x)]
    clock = functools.reduce(lambda x, y: 31 * x + y, counts) if counts else None
    made: dict[tuple, Array] = {}
    kept: dict[tuple, Array] = {}
    for leaf, (path, u) in enumerate(_by_path(updates).items()):
        weight: Any = weights.get(path)
        if not _is_narrow(weight):
            continue
        # Under optax.lookahead, a weight's path is one key longer than its gradient's.
        grad: Any = given.get(path, given.get(path[1:]))
        grad = grad if is_trained(grad) and jnp.shape(grad) == weight.shape else None
        dtype = weight.dtype if grad is None else jnp.result_type(grad)
        asked = [FORMATS[name] for name in origins.get(path, Origin()).roundings]
        is_ours = len(asked) == 1 and (waits or not asked[0].is_random)
        rounding = asked[0] if is_ours else Stochastic()
        residual: Any = None
        if rounding.residual_dtype is not None:
            residual = old.get(residuals.get(path))
            checks.residual(jax.tree_util.keystr(path), rounding, residual, weight.shape)
        arrays = [weight, jnp.broadcast_to(u, weight.shape), residual, grad if is_local else None]
        made[path], residual = _moved(rounding, applies, dtype, arrays, clock, leaf)
        kept |= {} if residual is None else {residuals[path]: residual}

    if applies:
        rest = jax.tree.map_with_path(lambda path, u: None if path in made else u, updates)
        updates = apply(params, rest)
    return jax.tree.map_with_path(made.get, updates), jax.tree.map_with_path(kept.get, new)


def apply(params: Tree, updates: Tree) -> Any:
    """As ``optax.apply_updates``, where None is no update."""
    return jax.tree.map(
        lambda u, p: p if u is None else optax.apply_updates(p, u),
        updates,
        params,
        is_leaf=is_none,
    )
