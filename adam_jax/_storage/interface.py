"""The interface of a storage: how a rule's slots are kept between steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax._base import fields, names
from adam_jax._base.numbers import Numbers, Value
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._base.types import Tree
from adam_jax._numerics.noise import Noise, Seeds

Arrays = tuple[Array, ...]
Shape = tuple[int, ...]


class SlotState(NamedTuple):
    """The state of a rule or a storage that has no class of its own."""

    count: Any  # type: ignore[assignment]
    stored: Any  # {the storage's name: {an array's name: a tree like the weights}}


class Held(NamedTuple):
    """What a storage keeps, without the class around it."""

    step: Array | None  # the count
    trees: tuple[Tree, ...]  # one for each of its `arrays`
    tables: Arrays = ()


class Dtypes(NamedTuple):
    """The options ``mu_dtype`` and ``nu_dtype``."""

    mu_dtype: np.dtype | None = None
    nu_dtype: np.dtype | None = None


class Prepared(NamedTuple):
    """A step's tables. Each has an entry for each leaf."""

    before: Arrays = ()  # to decode the old arrays with
    after: Arrays = ()  # to encode the new ones with; the state keeps these
    extras: Arrays = ()  # for `open_rows`
    clock: ArrayLike = 0  # integers that change from step to step, for the random bits


class Side(NamedTuple):
    """One leaf's seeds, and its entries of `Prepared`."""

    seeds: Seeds
    after: Arrays
    extras: Arrays


class OpenRows(NamedTuple):
    table: Arrays
    rows: Arrays
    close: Callable[[Arrays], Arrays]  # from the stepped rows to what is written back


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def not_differentiable(storage: str, *moments: Array) -> Arrays:
    return moments


@not_differentiable.defjvp
def _refuse(storage: str, primals: object, tangents: object) -> Any:
    raise TypeError(
        f'Cannot differentiate through storage="{storage}": its moments are integers, so their '
        'part of the derivative would be lost. Use storage="float", or stop_gradient.'
    )


@functools.lru_cache(64)
def _keys(tree: Any) -> list[str]:
    return list(map(names.key, names.leaves(tree.unflatten(range(tree.num_leaves)))))


def _by_key(tree: Tree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    if not (leaves or names.listed(tree)):
        return 0  # For optax.tree_map_params, which probes with such a tree, to pass a dict by.
    return dict(zip(_keys(structure), leaves, strict=True))


def _as_tree(name: str, by_key: Any, like: Tree) -> Tree:
    keys = _keys(structure := jax.tree.structure(like))
    found = by_key if isinstance(by_key, Mapping) else {}
    if odd := set(keys) ^ set(found):
        raise ValueError(
            f"The state's {name} and its codes differ in {min(odd)!r}. {fields.RESTORE} To rename "
            "or drop leaves, use adam_jax.convert_state."
        )
    return jax.tree.unflatten(
        structure, [fields.only_array(f"{name}[{x!r}]", found[x], "an array") for x in keys]
    )


class Storage(Value):
    """Subclass this with `name`, `slots`, `arrays`, `encode` and `decode`, and register it.

    The other methods have defaults that suit such a storage.
    """

    name: ClassVar[str]  # the value of the option `storage`
    slots: tuple[Slot, ...]  # those of the rules that it can hold
    arrays: Mapping[str, DTypeLike]  # what it keeps for each weight, in any shape
    # Names of float32 vectors with an entry for each leaf. `prepare` advances them all at once.
    tables: ClassVar[tuple[str, ...]] = ()
    # The last of the `arrays`, in pairs: one with an entry for each row, and one for each column.
    # `rescaled` advances them first, and `encode` returns the others. The state has them by key:
    # in a tree like the weights, Flax's metadata would give them their weight's sharding.
    scales: ClassVar[tuple[str, ...]] = ()
    # The storage of the leaves that this one does not take.
    fallback: ClassVar["type[Storage] | None"] = None
    # A NamedTuple with a field for each array and table. Any other field is a step count.
    state: type | None = None
    dtypes = Dtypes()
    largest_gradient: ClassVar[float] = np.inf
    elementwise: ClassVar[bool] = False  # as in `Rule`, once the `scales` are known
    is_plain: ClassVar[bool] = False  # whether the arrays are the slots themselves

    def encode(self, moments: Moments, old: Arrays | None, noise: Noise) -> Arrays:
        """Returns one leaf's `arrays`, in their order, for these float moments.

        ``old`` is what they replace, and then the leaf's new `scales` or entries of the `tables`.
        In ``init`` it is None.
        """
        raise NotImplementedError

    def decode(self, stored: Arrays) -> Arrays:
        """Returns a float array for each slot, from one leaf's `arrays` and entries of `tables`."""
        raise NotImplementedError

    @property
    def encoded(self) -> list[str]:
        """The `arrays` that `encode` returns."""
        return [name for name in self.arrays if name not in self.scales]

    @classmethod
    def bind(cls, rule: Rule, hypers: Numbers, dtypes: Dtypes) -> Self:
        """Returns the storage for this rule, or raises an error with a remedy."""
        storage = cls()
        held, kept = ([slot.kind for slot in x.slots] for x in (storage, rule))
        if held != kept:
            raise ValueError(
                f'storage="{cls.name}" holds {held}, and {type(rule).__name__} keeps {kept}, as '
                '(name, signed, power). Make them agree, or use storage="float".'
            )
        cls.refuse_dtypes(dtypes)
        return storage

    @classmethod
    def refuse_dtypes(cls, dtypes: Dtypes) -> None:
        for name, dtype in dtypes._asdict().items():
            if dtype is not None:
                raise ValueError(
                    f'{name}={dtype} has no effect on storage="{cls.name}". Pass only one.'
                )

    @classmethod
    def recognise(cls, node: tuple) -> Self | None:
        """Returns the storage whose state this NamedTuple is, if it is one of this class."""
        return storage if (storage := cls()).owns(node) else None

    def owns(self, node: object) -> bool:
        if self.state is not None:
            return type(node) is self.state
        stored = node.stored if isinstance(node, SlotState) else None
        return isinstance(stored, Mapping) and set(stored.get(self.name, ())) == set(self.arrays)

    def state_class(self, counted: bool) -> type | None:
        return self.state

    def unwrap(self, state: Any) -> Held:
        if isinstance(state, SlotState):
            parts = {**state.stored[self.name], "": state.count}
        else:
            parts = state._asdict()
        parts |= {x: _as_tree(x, parts[x], parts[next(iter(self.arrays))]) for x in self.scales}
        trees, tables = (tuple(map(parts.pop, x)) for x in (self.arrays, self.tables))
        return Held(next(iter(parts.values()), None), trees, tables)

    def wrap(self, held: Held) -> Any:
        parts = dict(zip((*self.arrays, *self.tables), (*held.trees, *held.tables), strict=True))
        parts |= {name: _by_key(parts[name]) for name in self.scales}
        cls: Any = self.state_class(held.step is not None)
        if cls is None:
            return SlotState(held.step, {self.name: parts})
        counts = [name for name in cls._fields if name not in parts]
        # A state can be donated only if no two of its fields share their memory.
        copies = {name: jax.tree.map(jnp.copy, held.step) for name in counts[1:]}
        return cls(**parts, **dict.fromkeys(counts[:1], held.step), **copies)

    def accepts(self, name: str, dtype: np.dtype) -> bool:
        """Whether an array of this dtype holds moments. An untrained weight's does not."""
        return dtype == self.arrays[name]

    def describe(self, name: str) -> str:
        return jnp.dtype(self.arrays[name]).name

    def check(self, name: str, path: str, x: Array, is_complex: bool) -> None:
        """Refuses an array that it `accepts`, but from which no step should be taken."""

    def is_random(self, stored: Arrays) -> bool:
        """Whether `encode` needs noise for these."""
        return True

    def converts_from(self, other: "Storage") -> bool:
        """Whether the other's slots mean the same, as far as a state can tell."""
        return {slot.name for slot in self.slots} == {slot.name for slot in other.slots}

    def blank(self, path: str, weight: Array, first: tuple[ArrayLike, ...]) -> Arrays | None:
        """Returns a leaf's first arrays if that needs no `encode`."""
        if jnp.iscomplexobj(weight):
            raise ValueError(
                f'params{path} is {jax.dtypes.result_type(weight)}, and storage="{self.name}" '
                "cannot hold its imaginary part. Leave that option out."
            )
        return None

    def read(self, stored: Arrays) -> Arrays:
        """As `decode`, for a reader that is no rule."""
        return self.decode(stored)

    def as_stored(self, moments: Moments, old: Arrays, noise: Noise) -> Arrays | None:
        """Returns what `decode` would make of `encode`'s result, if there is a shorter way."""
        return None

    def scalars(self, rule: Rule, h: Numbers) -> Numbers:
        return rule.scalars(h)

    def first_tables(self, rule: Rule, k: Numbers, leaves: int) -> Arrays:
        return ()

    def entries_for(self, moments: Moments, entries: Arrays) -> Arrays:
        """Returns a leaf's entries of the tables, changed so that these moments fit."""
        return entries

    def prepare(
        self, rule: Rule, k: Numbers, tables: Arrays, dense: np.ndarray, sparse: np.ndarray
    ) -> Prepared:
        """Runs once a step. The masks tell which leaves get a whole gradient, and which `Rows`."""
        return Prepared(tables, tables)

    def takes(self, shape: Shape) -> bool:
        """Whether a leaf of this shape is for this storage, and not for its `fallback`."""
        return True

    def scale_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        """Returns the shapes of a leaf's scales for rows and for columns. Both have its rank."""
        raise NotImplementedError

    def rescaled(self, k: Numbers, scales: Arrays, by_row: Array, by_column: Array) -> Arrays:
        """Returns a leaf's next `scales`, given the sums of its squared gradient."""
        raise NotImplementedError

    def scales_for(self, moments: Moments) -> Arrays:
        """Returns `scales` that fit these moments."""
        return ()

    def open_rows(
        self, table: Arrays, take: Callable[[Array], Array], grad: Array, side: Any
    ) -> OpenRows:
        """Returns the rows that ``take`` picks, ready for a dense step. ``side`` is a `Side`."""
        return OpenRows(table, tuple(map(take, table)), lambda rows: rows)


def has_adams_slots(storage: Storage, other: Storage) -> bool:
    """`Storage.converts_from` for a storage of Adam's moments. AdaBelief's have the same names."""
    if other.is_plain:
        return other.state is optax.ScaleByAdamState
    return [slot.kind for slot in storage.slots] == [slot.kind for slot in other.slots]
