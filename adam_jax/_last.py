"""Rounding 16-bit weights last, after a transformation that knows nothing of it.

The transformation is shown those weights, their gradients and its state for them as float32. No
link then rounds, or loses a small update. Afterwards the weights and the state are rounded once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax import _protocol, _rounding, _validate, _weights
from adam_jax._optimizer import roundings
from adam_jax._rounding import is_narrow
from adam_jax._state import CompensationState, is_trained, reshard
from adam_jax._tracing import is_traced

Seeds = dict[str, Array]


def _is_narrow(x: Any) -> bool:
    return hasattr(x, "dtype") and is_narrow(x.dtype)


def _is_residual(node: Any) -> bool:
    return isinstance(node, CompensationState)


def _by_path(tree: Any) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def _at(found: dict[Any, Any], path: Any) -> Any:
    """Looks up a weight's path. Under ``optax.lookahead`` it is one key longer than the rest."""
    return found.get(path, found.get(path[1:]))


def _widened(x: Any) -> Any:
    return x.astype(jnp.float32) if _is_narrow(x) else x


def is_needed(params: Any) -> bool:
    dtypes = {getattr(x, "dtype", None) for x in jax.tree.leaves(params)}
    return any(dtype is not None and is_narrow(dtype) for dtype in dtypes)


def survey(tx: Any, params: Any) -> tuple[set[Any], list[dict[Any, str]]]:
    """Runs ``tx.init`` on float32 outlines of the weights, to learn two things.

    Returns the paths at which the state is then float32, and for each optimizer of ours in ``tx``
    that rounds, its ``rounding`` at the path of each weight that it is given.
    """
    arrays = {path: x for path, x in _by_path(params).items() if hasattr(x, "dtype")}
    wide: set[Any] = set()
    chosen = []

    def init(*values: Any) -> None:
        given = dict(zip(arrays, map(_widened, values), strict=True))
        seen: list[tuple[str, Any]] = []
        token = roundings.set(seen)
        try:
            state = tx.init(jax.tree.map_with_path(given.get, params))
        finally:
            roundings.reset(token)
        wide.update(p for p, x in _by_path(state).items() if getattr(x, "dtype", 0) == jnp.float32)
        paths = {id(x): path for path, x in given.items()}
        for rounding, weights in seen:
            chosen.append({paths.get(id(x)): rounding for x in jax.tree.leaves(weights)})

    jax.eval_shape(init, *arrays.values())
    return wide, chosen


def _is_count(x: Any) -> bool:
    return getattr(x, "shape", None) == () and jnp.issubdtype(x.dtype, jnp.integer)


def _is_local(update: Any, grads: Any) -> bool:
    """Whether this keeps to one replica. If not, equal weights may get unequal gradients."""
    if not any(map(is_traced, jax.tree.leaves(grads))):
        return True
    # A collective, such as `pmean`, shows as an effect.
    return not jax.make_jaxpr(lambda: update() and None)().effects


@functools.partial(jax.jit, static_argnums=0)
def _narrowed(dtype: Any, x: Array, seeds: Seeds, leaf: Any) -> Array:
    x = x.astype(jnp.float32)
    rounded = _rounding.round_stochastically(x, dtype, _rounding.noise_for(x, seeds, leaf), "nu")
    return _rounding.exact_cast(rounded, dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _moved(
    rounding: str, applies: bool, dtype: Any, arrays: list[Any], seeds: Seeds, leaf: Any
) -> tuple[Array, Any]:
    placed: list[Any] = [x if x is None else reshard(x, arrays[0]) for x in arrays]
    weight, update, residual, data, *more = placed
    noise = _rounding.noise_for(data, seeds, leaf)
    for x in more:
        noise = _rounding.Noise(_rounding.scramble(noise.mixed(x).hashed))
    moved = _weights.move(rounding, weight, update, residual, noise, dtype)
    residual = None if residual is None else reshard(moved.residual, arrays[2])
    return moved.weight if applies else reshard(moved.update, arrays[1]), residual


def run(
    tx: Any, grads: Any, state: Any, params: Any, extra: dict[str, Any], applies: bool
) -> tuple[Any, Any]:
    """Returns the new weights if ``applies``, and otherwise the updates; and the new state."""
    weights, given, old = _by_path(params), _by_path(grads), _by_path(state)
    wide, surveyed = survey(tx, params)
    chosen = {path: rounding for each in surveyed for path, rounding in each.items()}
    held = {path: i for i, (path, x) in enumerate(old.items()) if path in wide and _is_narrow(x)}
    # Beside a wider weight, a 16-bit gradient stays: it names the dtype of the update.
    update = functools.partial(
        _protocol.update,
        tx,
        jax.tree.map_with_path(
            lambda p, g: _widened(g) if _is_narrow(weights.get(p, g)) else g, grads
        ),
        jax.tree.map_with_path(lambda p, x: _widened(x) if p in held else x, state),
        jax.tree.map(_widened, params),
        **jax.tree.map(_widened, extra),
    )
    (updates, new), is_local = update(), _is_local(update, grads)
    counts = [x for x in old.values() if _is_count(x)]
    clock = functools.reduce(lambda x, y: 31 * x + y.astype(jnp.int32), counts, jnp.int32(0))
    seeds = _rounding.leaf_seeds(clock, len(weights) + len(old))

    # Within its part of the state, a residual stands at its weight's own path.
    parts = [x for x in jax.tree.leaves_with_path(state, _is_residual) if _is_residual(x[1])]
    residuals = {p[1:]: (*at, *p) for at, part in parts for p in _by_path(part)}
    made, kept = {}, {}
    for leaf, (path, u) in enumerate(_by_path(updates).items()):
        weight: Any = weights.get(path)
        if not _is_narrow(weight):
            continue
        u, grad = jnp.broadcast_to(u, weight.shape), _at(given, path)
        grad = grad if is_trained(grad) and jnp.shape(grad) == weight.shape else None
        dtype = weight.dtype if grad is None else jnp.result_type(grad)
        rounding = chosen.get(path, "stochastic")
        home = _at(residuals, path) if rounding == "compensated" else None
        residual = old[home] if home else None
        if rounding == "compensated":
            _validate.leaf(jax.tree_util.keystr(path), u, weight, {"residual": residual})
        # Adam's first update is the same for any gradient, and momentum moves without one. Using
        # the update twice would make XLA:CPU keep it in memory, so a count stands in if it can.
        data = [grad] if is_local and grad is not None else []
        data += [] if data and counts else [u]
        arrays = [weight, u, residual, *data]
        made[path], kept[home] = _moved(rounding, applies, dtype, arrays, seeds, leaf)

    def stored(path: Any, x: Any) -> Any:
        if path in held:
            return _narrowed(old[path].dtype, x, seeds, len(weights) + held[path])
        return kept.get(path, x)

    new = jax.tree.map_with_path(stored, new)
    if applies:
        rest = jax.tree.map_with_path(lambda path, u: None if path in made else u, updates)
        updates = apply(params, rest)
    return jax.tree.map_with_path(made.get, updates), new


def apply(params: Any, updates: Any) -> Any:
    """As ``optax.apply_updates``, where None is no update."""
    return jax.tree.map(
        lambda u, p: p if u is None else optax.apply_updates(p, u),
        updates,
        params,
        is_leaf=lambda u: u is None,
    )
