"""Gradients that touch a few rows of a table."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._numerics.tracing import is_traced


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


def is_rows(x: object) -> bool:
    return isinstance(x, Rows)


def is_none_or_rows(x: object) -> bool:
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
