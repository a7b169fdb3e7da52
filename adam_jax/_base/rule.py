"""The interface of a rule: an optimizer's mathematics, on one array."""

import collections
import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from jax import Array
from jax.typing import ArrayLike

from adam_jax._base.hyper import Hyper
from adam_jax._base.numbers import Numbers, Value

# One array for each slot, in their order. A rule's `old` and `new` also have them as attributes.
Moments = Any


@dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for each weight.

    Args:
        signed: False if it is real and never negative. ``nu_dtype`` then applies, not ``mu_dtype``.
        power: It grows as this power of the gradient: by default 1 if it is signed, and else 2.
        nearest: Round it to nearest in 16 bits. That suits a maximum which never decays.
        corrected_by: The rate whose bias correction it gets. `convert_state` rescales by it.
    """

    name: str
    _: KW_ONLY
    signed: bool = True
    power: int | None = None
    nearest: bool = False
    corrected_by: str | None = None

    @property
    def kind(self) -> tuple[str, bool, int]:
        """What a storage has to know: the name, the sign and the power."""
        return self.name, self.signed, (2 - self.signed) if self.power is None else self.power


class Rule(Value):
    """Subclass this with `slots`, `hypers`, `advance` and `direction`.

    The methods see arrays of float32 or better, and know nothing of trees, storage or devices.
    Attributes of an instance are static options, and have to be hashable.
    """

    slots: ClassVar[tuple[Slot, ...]] = ()
    hypers: tuple[Hyper, ...] = ()
    # Whether the methods are given the weight. Otherwise they get None.
    reads_weight: ClassVar[bool] = False
    # A NamedTuple for float storage, with a field for each slot. Any other field is a step count.
    state: ClassVar[type | None] = None
    # One without a count, for when nothing needs it.
    uncounted_state: ClassVar[type | None] = None
    # A promise that each element's result needs only that element, and that no cast or shift is
    # out of range. Without it, a trace finds out the first, and the kernel guards the rest.
    elementwise: ClassVar[bool] = False

    declared: ClassVar[list[type["Rule"]]] = []

    def __init_subclass__(cls) -> None:
        Rule.declared.append(cls)

    def first(self, h: Numbers, weight: Array) -> tuple[ArrayLike, ...]:
        """Returns each slot's first value. ``h`` has the hyperparameters as they were given."""
        return (0,) * len(self.slots)

    def scalars(self, h: Numbers) -> Numbers:
        """Runs once a step, and returns the ``k`` of the other methods.

        ``h`` has each hyperparameter's value at this step, and the step ``t`` = 1, 2, ...
        """
        return h

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        """Returns each slot's new value."""
        return ()

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        """Returns the step, before weight decay and ``-learning_rate``. ``new`` is as stored."""
        raise NotImplementedError


@functools.cache
def moments_type(slots: tuple[Slot, ...]) -> Any:
    return collections.namedtuple("Moments", [slot.name for slot in slots])


@functools.cache
def _fault(rule: Rule) -> str | None:
    for field, kind in ("slots", Slot), ("hypers", Hyper):
        given = getattr(rule, field)
        if not isinstance(given, tuple) or not all(isinstance(x, kind) for x in given):
            return f"{field} is {given!r}. Make it a tuple of {kind.__name__}"
        names = [x.name for x in given]
        for name in names:
            if not name.isidentifier() or name[0] == "_" or names.count(name) > 1 or name == "t":
                return f"{field} has the name {name!r}. Give each its own identifier, other than t"
    for method in ("advance",) * bool(rule.slots) + ("direction",):
        if getattr(type(rule), method) is getattr(Rule, method):
            return f"{method} is missing. Define it, with the arguments of Rule.{method}"
    rates = [hyper.name for hyper in rule.hypers if hyper.is_rate]
    for slot in rule.slots:
        if slot.corrected_by not in (None, *rates):
            return f"slot {slot.name} is corrected by {slot.corrected_by!r}. Name a rate of {rates}"
        if rule.state and slot.name not in getattr(rule.state, "_fields", ()):
            return f"state has no field {slot.name}. Make it a NamedTuple with one for each slot"
    if rule.state and len(getattr(rule.state, "_fields", ())) <= len(rule.slots):
        return "state has no field for the step count. Add one"
    return None


def check(rule: object) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule={rule!r} is no Rule. Pass an instance of a subclass of Rule.")
    try:
        fault = _fault(rule)
    except TypeError as error:
        fault = f"attributes have to be hashable ({error}). Pass numbers as hypers"
    if fault:
        raise TypeError(f"{type(rule).__name__}'s {fault}.")
