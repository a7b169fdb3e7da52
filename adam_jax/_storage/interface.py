"""The interface of a storage: how a rule's slots are kept between steps."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax._base.numbers import Numbers, Value
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._base.types import Tree
from adam_jax._numerics.noise import Noise, Seeds

Arrays = tuple[Array, ...]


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


class Storage(Value):
    """Subclass this with `name`, `slots`, `arrays`, `encode` and `decode`, and register it.

    The other methods have defaults that suit such a storage.
    """

    name: ClassVar[str]  # the value of the option `storage`
    slots: tuple[Slot, ...]  # those of the rules that it can hold
    arrays: Mapping[str, DTypeLike]  # what it keeps for each weight, in any shape
    # Names of float32 vectors with an entry for each leaf. `prepare` advances them all at once.
    tables: ClassVar[tuple[str, ...]] = ()
    # A NamedTuple with a field for each array and table. Any other field is a step count.
    state: type | None = None
    dtypes = Dtypes()
    largest_gradient: ClassVar[float] = np.inf
    elementwise: ClassVar[bool] = False  # as in `Rule`
    is_plain: ClassVar[bool] = False  # whether the arrays are the slots themselves

    def encode(self, moments: Moments, old: Arrays | None, noise: Noise) -> Arrays:
        """Returns one leaf's `arrays`, in their order, for these float moments.

        ``old`` is what they replace, and then the leaf's new entries of the `tables`. In ``init``
        it is None.
        """
        raise NotImplementedError

    def decode(self, stored: Arrays) -> Arrays:
        """Returns a float array for each slot, from one leaf's `arrays` and entries of `tables`."""
        raise NotImplementedError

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
            fields = {**state.stored[self.name], "": state.count}
        else:
            fields = state._asdict()
        trees, tables = (tuple(map(fields.pop, names)) for names in (self.arrays, self.tables))
        return Held(next(iter(fields.values()), None), trees, tables)

    def wrap(self, held: Held) -> Any:
        fields = dict(zip((*self.arrays, *self.tables), (*held.trees, *held.tables), strict=True))
        cls: Any = self.state_class(held.step is not None)
        if cls is None:
            return SlotState(held.step, {self.name: fields})
        counts = [name for name in cls._fields if name not in fields]
        # A state can be donated only if no two of its fields share their memory.
        copies = {name: jax.tree.map(jnp.copy, held.step) for name in counts[1:]}
        return cls(**fields, **dict.fromkeys(counts[:1], held.step), **copies)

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

    def open_rows(
        self, table: Arrays, take: Callable[[Array], Array], grad: Array, side: Any
    ) -> OpenRows:
        """Returns the rows that ``take`` picks, ready for a dense step. ``side`` is a `Side`."""
        return OpenRows(table, tuple(map(take, table)), lambda rows: rows)
