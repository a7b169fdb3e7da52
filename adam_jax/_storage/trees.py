"""A storage applied to whole trees: its first state, and reading and writing its moments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adam_jax._base.rule import moments_type
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import filled_like, is_key, is_trained, on_device
from adam_jax._numerics.noise import Noise, Seeds
from adam_jax._storage.interface import Arrays, Held, Storage


def encode(storage: Storage, moments: Sequence[Array], old: Arrays | None, noise: Noise) -> Arrays:
    """`Storage.encode`, with its result checked."""
    new = storage.encode(moments_type(storage.slots)(*moments), old, noise)
    dtypes: Any = [getattr(x, "dtype", None) for x in new] if isinstance(new, tuple | list) else []
    wanted = storage.encoded
    if len(dtypes) != len(wanted) or not all(map(storage.accepts, wanted, dtypes)):
        raise TypeError(
            f"{type(storage).__name__}.encode returned {new!r}. Return a tuple with an array for "
            f"each of {', '.join(f'{x} ({storage.describe(x)})' for x in wanted)}."
        )
    return tuple(new)


def transposed(tree: Tree, rows: list[Arrays], width: int) -> tuple[Tree, ...]:
    structure = jax.tree.structure(tree)
    return tuple(jax.tree.unflatten(structure, [row[i] for row in rows]) for i in range(width))


def holds(storage: Storage, stored: Arrays) -> bool:
    return storage.accepts(next(iter(storage.arrays)), jax.dtypes.result_type(stored[0]))


def by_leaf(trees: Sequence[Tree]) -> list[Arrays]:
    return list(zip(*map(jax.tree.leaves, trees), strict=True))


def _stand_in(storage: Storage, name: str, weight: Array) -> Array:
    """Zeros for a weight that is not trained, in a dtype that cannot be taken for moments."""
    if is_key(weight):
        return jnp.zeros(weight.shape, jnp.int32)
    dtype = jax.dtypes.result_type(weight)
    return filled_like(weight, 0, bool if storage.accepts(name, dtype) else dtype)


def init(
    storage: Storage,
    params: Tree,
    first: Callable[[Array], tuple[ArrayLike, ...]],
    first_tables: Callable[[int], Arrays],
) -> Held:
    """Returns the storage before any step. ``first`` gives a weight's moments."""
    named, count = jax.tree.leaves_with_path(params), jnp.zeros((), jnp.int32)
    tables, rows = first_tables(max(len(named), 1)) if storage.tables else (), []
    for leaf, (keys, weight) in enumerate(named if storage.arrays else ()):
        path = jax.tree_util.keystr(keys)
        if not (hasattr(weight, "dtype") or isinstance(weight, int | float | complex)):
            raise TypeError(
                f"params{path} is {weight!r}, not an array. Leave it out, "
                "as equinox.filter(model, equinox.is_array) does."
            )
        if not is_trained(weight):
            rows.append(tuple(_stand_in(storage, name, weight) for name in storage.arrays))
            continue
        values = first(weight)
        if (stored := storage.blank(path, weight, values)) is None:
            moments = [filled_like(weight, x, jnp.float32) for x in values]
            stored, tables = _encoded(storage, moments, None, tables, count, leaf)
        rows.append(stored)
    return Held(count, transposed(params, rows, len(storage.arrays)), tables)


# Leaf by leaf, this and `_decoded` compile once for each shape, however many leaves there are.
@functools.partial(jax.jit, static_argnums=0)
def _encoded(
    storage: Storage, moments: Arrays, old: Arrays | None, tables: Arrays, count: Array, leaf: int
) -> tuple[Arrays, Arrays]:
    moments, old, tables, count = jax.tree.map(on_device, (moments, old, tables, count))
    moments = moments_type(storage.slots)(*(x.astype(jnp.float32) for x in moments))
    entries = storage.entries_for(moments, tuple(table[leaf] for table in tables))
    noise = Seeds.of(count, 1, first=leaf).at(0).noise(moments[0])
    scales, width = storage.scales_for(moments), len(storage.encoded)
    sides = (*scales, *entries)
    old = (*(old or [None] * width)[:width], *sides) if old or sides else None
    tables = tuple(table.at[leaf].set(x) for table, x in zip(tables, entries, strict=True))
    return (*encode(storage, moments, old, noise), *scales), tables


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decoded(storage: Storage, axes: int, stored: Arrays, tables: Arrays, leaf: int) -> Arrays:
    """A state from ``vmap`` or ``pmap`` has this many leading ``axes``."""

    def one(stored: Arrays, tables: Arrays) -> Arrays:
        return tuple(storage.read((*stored, *(table[leaf] for table in tables))))

    read = functools.reduce(lambda fn, _: jax.vmap(fn), range(axes), one)
    return read(*jax.tree.map(on_device, (stored, tables)))


def read_leaf(storage: Storage, stored: Arrays, tables: Arrays, leaf: int) -> Arrays:
    return stored if storage.is_plain else _decoded(storage, 0, stored, tables, leaf)


def write_leaf(
    storage: Storage, moments: Arrays, old: Arrays, tables: Arrays, count: Any, leaf: int
) -> tuple[Arrays, Arrays]:
    """Returns a leaf's arrays for these moments, and the tables with its new entries."""
    if storage.is_plain:
        return moments, tables
    return _encoded(storage, moments, old, tables, count, leaf)


def read(storage: Storage, held: Held) -> dict[str, Tree]:
    """Returns each slot as a tree of floats. An untrained weight has its zeros there."""
    names, moments = [slot.name for slot in storage.slots], held.trees
    if not storage.is_plain:
        count, *tables = jax.tree.leaves((held.step, held.tables))  # Flax NNX has each in a box.
        decode = functools.partial(_decoded, storage, jnp.ndim(count))
        rows = [
            decode(x, tuple(tables), leaf) if holds(storage, x) else x[:1] * len(names)
            for leaf, x in enumerate(by_leaf(held.trees))
        ]
        moments = transposed(held.trees[0], rows, len(names))
    return dict(zip(names, moments, strict=True))


def write(storage: Storage, held: Held, moments: dict[str, Tree]) -> Held:
    """Returns ``held`` with these moments, shaped as `read` returns them, in place of its own."""
    given, tables, rows = [moments[slot.name] for slot in storage.slots], held.tables, []
    if storage.is_plain:
        return held._replace(trees=tuple(given))
    for leaf, (old, new) in enumerate(zip(by_leaf(held.trees), by_leaf(given), strict=True)):
        if holds(storage, old):
            old, tables = _encoded(storage, new, old, tables, held.step, leaf)
        rows.append(old)
    return Held(held.step, transposed(held.trees[0], rows, len(storage.arrays)), tables)
