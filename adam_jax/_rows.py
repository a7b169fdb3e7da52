"""Gradients that touch a few rows of a table."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adam_jax._leaf import Arrays
from adam_jax._state import wide_dtype
from adam_jax._tracing import is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The gradient of ``table[indices]``, to pass to `step` in the table's place.

    Only these rows and their moments change. Repeated indices are summed, and
    ``padding_index`` is skipped. ``values`` has the shape of ``table[indices]``.

    >>> tx, table = adam_jax.adam(0.5), jnp.zeros((3, 1))
    >>> grad = adam_jax.Rows(jnp.array([2, 2, -1]), jnp.ones((3, 1)))
    >>> print(adam_jax.step(tx, table, grad, tx.init(table))[0].ravel().round(4))
    [ 0.   0.  -0.5]
    """

    indices: Any
    values: Any
    padding_index: int | None = dataclasses.field(default=-1, metadata={"static": True})


def is_rows(x: Any) -> bool:
    return isinstance(x, Rows)


def is_none_or_rows(x: Any) -> bool:
    """Where a walk over gradients stops, though JAX would go on."""
    return x is None or is_rows(x)


def refuse(grads: Any) -> None:
    if any(map(is_rows, jax.tree.leaves(grads, is_leaf=is_rows))):
        raise TypeError(
            "A gradient is given as Rows, which only adam_jax.step can apply, and only with an "
            "adam_jax optimizer, alone or last in adam_jax.chain. Otherwise pass a dense gradient."
        )


def check(rows: Rows, shape: tuple[int, ...], name: Callable[[], str]) -> None:
    indices = rows.indices
    if not jnp.issubdtype(jnp.result_type(indices), jnp.integer):
        raise TypeError(f"Rows for {name()} has {jnp.result_type(indices)} indices. Use integers.")
    expected = jnp.shape(indices) + shape[1:]
    if not shape or jnp.shape(rows.values) != expected:
        raise ValueError(
            f"Rows for {name()} has values of shape {jnp.shape(rows.values)}, but these indices "
            f"into a table of shape {shape} need {expected}. Pass the gradient of table[indices]."
        )
    if not is_traced(indices):
        indices = np.asarray(indices)
        bad = indices[((indices < -shape[0]) | (indices >= shape[0]))]
        if (bad := bad[bad != rows.padding_index]).size:
            raise IndexError(
                f"Rows for {name()} has index {bad[0]}, but the table has {shape[0]} rows. "
                "If it marks padding, pass it as padding_index."
            )


def _replicated(x: Any) -> Array:
    """On an Explicit mesh, brings the whole batch to each device: any of them may repeat a row."""
    x = jnp.asarray(x)
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if sharding.mesh.explicit_axes else x


def _as_int32(indices: Array) -> Array:
    """A plain cast would wrap an index that is far outside the table around into it."""
    info, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
    low, high = (
        indices.dtype.type(x) for x in (max(info.min, wanted.min), min(info.max, wanted.max))
    )
    return jnp.clip(indices, low, high).astype(jnp.int32)


def coalesce(rows: Rows, height: int) -> Rows:
    """Returns sorted, distinct indices and their summed values. Unused places get ``height``."""
    given, values = _replicated(rows.indices), _replicated(rows.values)
    raw = _as_int32(given.ravel())
    values = values.reshape(raw.shape + values.shape[given.ndim :])
    indices = jnp.where(raw < 0, raw + height, raw)
    skipped = (indices < 0) | (indices >= height)
    if rows.padding_index is not None:
        skipped |= raw == np.clip(rows.padding_index, -(2**31), 2**31 - 1).item()
    indices = jnp.where(skipped, height, indices)
    ordered = lax.sort(indices, is_stable=False)
    # Each row's values gather at the first place where the row stands in the sorted order.
    place = jnp.searchsorted(ordered, indices).astype(jnp.int32)
    place = jnp.where(skipped, raw.size, place)
    wide = values.astype(wide_dtype(values))
    total = jnp.zeros_like(wide).at[place].add(wide, mode="drop")
    distinct = jnp.full_like(indices, height).at[place].set(indices, mode="drop")
    return Rows(distinct, total, height)


def _gather(table: Array, indices: Array) -> Array:
    """Returns these rows, with zeros for the unused places."""
    sharding = jax.typeof(table).sharding
    whole = sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
    rows = jnp.asarray(table).at[indices].get(mode="clip", out_sharding=whole)
    used = jnp.expand_dims(indices < len(table), range(1, rows.ndim))
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return jnp.where(used, rows, jnp.zeros((), rows.dtype))
    # On XLA:CPU a gather that ends in arithmetic is up to three times as fast as a plain one. A
    # quotient stays with the gather, where a product or a selection would move on to its users.
    return rows / jnp.where(used, 1, jnp.inf).astype(rows.dtype)


def _scatter(table: Array, indices: Array, rows: Array) -> Array:
    sharding = jax.typeof(table).sharding
    kept = sharding if sharding.mesh.explicit_axes else None
    return table.at[indices].set(rows, mode="drop", out_sharding=kept)


def as_dense(grads: Any, params: Any, state: Any = ()) -> tuple[Any, Any, Callable[[Any], Any]]:
    """Shows each `Rows` and its table as small dense arrays, to links whose state is ``state``.

    Returns those gradients and weights, and a function that turns such gradients back.
    """
    tree: Any
    named, tree = jax.tree.flatten_with_path(grads, is_leaf=is_none_or_rows)
    leaves = [g for _, g in named]
    if not any(map(is_rows, leaves)):
        return grads, params, lambda dense: dense
    weights, found = tree.flatten_up_to(params), {}
    kept = {getattr(x, "shape", None) for x in jax.tree.leaves(state)}
    for i, (path, rows) in enumerate(named):
        if is_rows(rows):
            name, shape = f"leaf {jax.tree_util.keystr(path)}".strip(), jnp.shape(weights[i])
            check(rows, shape, name.__str__)
            if shape in kept:
                raise TypeError(
                    f"The gradient of {name} is Rows, but a link before the last keeps state for "
                    "the whole table. Put the link with the moments last, or pass a dense gradient."
                )
            found[i] = coalesce(rows, shape[0])
            leaves[i], weights[i] = found[i].values, _gather(weights[i], found[i].indices)

    def restore(dense: Any) -> Any:
        leaves = tree.flatten_up_to(dense)
        for i, rows in found.items():
            leaves[i] = dataclasses.replace(rows, values=leaves[i])
        return tree.unflatten(leaves)

    return tree.unflatten(leaves), tree.unflatten(weights), restore


def run(dense: Callable[[list[Arrays]], list[Arrays]], leaves: list[Arrays]) -> list[Arrays]:
    """Steps each table's touched rows as a small ``dense`` leaf, and writes them back."""
    touched = [coalesce(arrays["grad"], len(arrays["param"])) for arrays in leaves]
    parts = [
        {n: rows.values if n == "grad" else _gather(x, rows.indices) for n, x in arrays.items()}
        for arrays, rows in zip(leaves, touched, strict=True)
    ]
    return [
        {name: _scatter(arrays[name], rows.indices, x) for name, x in new.items()}
        for arrays, rows, new in zip(leaves, touched, dense(parts), strict=True)
    ]
