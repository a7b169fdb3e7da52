"""Moving moments to another storage, optimizer or model, a leaf at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._base import names
from adam_jax._base.types import Tree
from adam_jax._engine import clocks
from adam_jax._engine.clocks import Clock
from adam_jax._engine.state import GroupedState, clocks_of, is_moments, storage_states
from adam_jax._numerics.arrays import on_device, placed_like, wide_dtype
from adam_jax._numerics.tracing import is_traced
from adam_jax._storage import first_tree, storage_of, trees
from adam_jax._storage.interface import Arrays, Held, Storage
from adam_jax._tools.convert.correction import Change
from adam_jax._tools.convert.edits import Source
from adam_jax._tools.convert.parts import SAME, Part
from adam_jax._tools.inspect import opened


class Kept(NamedTuple):
    """One leaf's moments, where they are."""

    part: Part
    storage: Storage
    held: Held
    number: int  # among the storage's leaves
    stored: Arrays
    clock: Clock | None

    def read(self) -> dict[str, Array]:
        moments = trees.read_leaf(self.storage, self.stored, self.held.tables, self.number)
        return dict(zip((slot.name for slot in self.storage.slots), moments, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        is_alike = self.storage.elementwise
        return (
            np.shape(self.stored[0]) if is_alike else jax.eval_shape(self.read).popitem()[1].shape
        )

    @property
    def entries(self) -> list[Array]:
        return [on_device(table)[self.number] for table in self.held.tables]


def count_of(node: Tree) -> Any:
    """Returns the step count in a part's core, or None."""
    if is_moments(node):
        storage: Any = storage_of(first := storage_states(node)[0])
        return storage.unwrap(first).step
    return node.count if "count" in getattr(node, "_fields", ()) else None


def paths(part: Part) -> list[tuple[str, Any]]:
    """Returns the leaves and gaps of each storage in a part."""
    states = storage_states(part.core) if is_moments(part.core) else []
    return [x for state in states for x in names.listed(first_tree(state))]


def inventory(part: Part) -> dict[str, Kept]:
    """Returns the trained leaves whose moments this part holds."""
    found, own = {}, clocks_of(part.core)
    for storage, held in map(opened, storage_states(part.core)):
        rows = zip(names.leaves(held.trees[0]), trees.by_leaf(held.trees), strict=True)
        for number, (name, stored) in enumerate(rows):
            if trees.holds(storage, stored):
                found[name] = Kept(part, storage, held, number, stored, own.get(names.key(name)))
    if stray := own.keys() - set(map(names.key, found)):
        raise ValueError(f"{part.name} has counts[{min(stray)!r}], but no such moments. {SAME}")
    return found


def check_same(old: Kept, new: Kept) -> None:
    if not (old.storage.converts_from(new.storage) and new.storage.converts_from(old.storage)):
        have, want = (type(x.storage.wrap(x.held)).__name__ for x in (old, new))
        raise ValueError(f"{old.part.name} is {have}, where tx keeps {want}. {SAME}")


def _is_surely(a: Any, b: Any) -> bool:
    return a is b or not (is_traced(a) or is_traced(b) or np.any(np.asarray(a) != np.asarray(b)))


def _narrowed(counts: Array) -> Array:
    """Keeps one count on each axis along which all are equal."""
    for axis in range(counts.ndim):
        first = jax.lax.slice_in_dim(counts, 0, min(counts.shape[axis], 1), axis=axis)
        counts = first if _is_surely(first, counts) else counts
    return counts


def _scaled(x: Array, factor: Any) -> Array:
    if factor is None:
        return x
    dtype = wide_dtype(x)
    return placed_like(jnp.asarray(on_device(x), dtype) * jnp.asarray(factor, dtype), x)


class Filling:
    """Fills one fresh set of moments from old leaves."""

    def __init__(
        self,
        new: Part,
        olds: dict[str, Kept],
        sources: dict[str, Source],
        change: Callable[[str, str], Change],
        count: Any,
        products: dict[str, Array],
        first: Part | None,
    ) -> None:
        """``change`` takes an old name and a new one. ``products`` are from the part ``first``."""
        self.new, self.olds, self.sources, self.change = new, olds, sources, change
        self.count, self.products, self.first = count, products, first
        self.clocks = dict(clocks_of(new.core))

    def _steps(self, old: Kept) -> Any:
        own = old.clock["count"] if old.clock else old.held.step
        return self.count if own is None or (old.part is self.first and not old.clock) else own

    def _needs_clock(self, source: Source | None) -> bool:
        """Whether any part of the leaf has taken other steps than the optimizer."""
        if self.count is None:
            return False
        ages = [self._steps(self.olds[name]) for name in source.olds] if source else []
        ages += [0] if source is None or source.has_new else []
        return not all(_is_surely(age, self.count) for age in ages)

    def _clock(self, name: str, rank: int, pasts: dict[str, Clock]) -> Clock:
        source, change = self.sources.get(name), self.change("", name)
        if change.optimizer is None:
            raise ValueError(
                f"{names.shown(name)} has taken fewer steps than the rest, and Optax's optimizers "
                "keep one count, with which its steps would be too large. Put the adam_jax "
                "optimizer with the same arguments in that Adam's place."
            )
        declared = self.clocks.get(names.key(name), {"count": 0})
        recipe = change.optimizer.form.recipes[change.owner]
        fresh = clocks.first(recipe, np.shape(declared["count"]))
        if source is None:
            return fresh

        def carried(get: Callable[[str], Any], zeros: Array) -> Array:
            x, is_old = source.gathered(get, rank)
            x = jnp.where(is_old, x, 0).astype(zeros.dtype)
            # A count and its products have to keep one shape.
            x = (x if recipe.scheduled else _narrowed(x)) + zeros
            return x.reshape(()) if x.size == 1 and not zeros.ndim else x

        def product(rate: str) -> Array:
            halves = (lambda old, i=i: pasts[old][rate][..., i] for i in range(2))
            return jnp.stack([carried(get, fresh[rate][..., 0]) for get in halves], -1)

        count = carried(lambda old: pasts[old]["count"], fresh["count"])
        return {"count": count, **{rate: product(rate) for rate in fresh if rate != "count"}}

    def _factors(self, name: str, rank: int) -> dict[str, dict[str, Any]]:
        """Sets a leaf's clock if it needs one. Returns the factors of each old leaf's moments."""
        source, pasts, factors = self.sources.get(name), {}, {}
        has_clock = names.key(name) in self.clocks or self._needs_clock(source)
        for old_name in source.olds if source else ():
            old = self.olds[old_name]
            steps = self._steps(old)
            stored = {n: x for n, x in (old.clock or old.part.log_products).items() if n != "count"}
            is_source = (
                old.part is self.first and not old.clock and stored.keys() >= self.products.keys()
            )
            products, factors[old_name] = self.change(old_name, name).carry(
                0 if steps is None else steps,
                stored,
                None if has_clock or is_source else self.products,
            )
            pasts[old_name] = {"count": steps, **products}
        if has_clock:
            clock, key = self._clock(name, rank, pasts), names.key(name)
            if key in self.clocks or len(clock) > 1 or not _is_surely(clock["count"], self.count):
                self.clocks[key] = clock
        return factors

    def _leaf(self, name: str, new: Kept, tables: Arrays) -> tuple[Arrays, Arrays]:
        """Returns a leaf's arrays, and the tables with its entries."""
        factors, storage = self._factors(name, len(new.shape)), new.storage
        if (source := self.sources.get(name)) is None:
            return new.stored, tables
        olds = {old: self.olds[old] for old in source.olds}
        for old in olds.values():
            check_same(old, new)
        first, *others = olds.values()
        if (
            not (storage.is_plain or any(factors.values()))
            and (source.is_whole or (storage.elementwise and not storage.scales))
            and all(old.storage == storage for old in olds.values())
            and all(all(map(_is_surely, old.entries, first.entries)) for old in others)
        ):
            # To store them anew would round them again.
            arrays = (lambda old, i=i: olds[old].stored[i] for i in range(len(new.stored)))
            entries = zip(tables, first.entries, strict=True)
            return tuple(map(source.filled, arrays, new.stored)), tuple(
                table.at[new.number].set(x) for table, x in entries
            )
        read = {name: old.read() for name, old in olds.items()}

        def moment(slot: str, fresh: Array) -> Array:
            return source.filled(
                lambda old: _scaled(read[old][slot], factors[old].get(slot)), fresh
            )

        moments = tuple(moment(*x) for x in new.read().items())
        return trees.write_leaf(storage, moments, new.stored, tables, self.count, new.number)

    def state(self, frees: bool) -> Any:
        """If ``frees``, each fresh array is deleted once another has taken its place."""
        fresh, states = inventory(self.new), []
        for storage, held in map(opened, storage_states(self.new.core)):
            rows, tables = trees.by_leaf(held.trees), held.tables
            for name, new in fresh.items():
                if new.storage == storage:
                    made, tables = self._leaf(name, new, tables)
                    rows[new.number] = tuple(map(placed_like, made, new.stored))
                    if frees and name in self.sources and not is_traced(rows[new.number][0]):
                        jax.block_until_ready(rows[new.number])
                        for x in new.stored:
                            x.delete()
            count = jax.tree.map(jnp.copy, self.count)
            stored = trees.transposed(held.trees[0], rows, len(held.trees))
            states.append((storage.name, storage.wrap(Held(count, stored, tables))))
        is_grouped = self.clocks or isinstance(self.new.core, GroupedState)
        return GroupedState(dict(states), self.clocks) if is_grouped else states[0][1]
