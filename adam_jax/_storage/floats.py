"""Each slot as a float array, under its own name. With default dtypes this is Optax's state."""

import functools
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax._base import fields
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._numerics.arrays import filled_like, is_inexact, is_narrow, wide_dtype
from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rounding import exact_cast, round_to_nearest, rounded
from adam_jax._storage.interface import Arrays, Dtypes, SlotState, Storage

_DEFAULT = Dtypes()


def _too_narrow(signed: bool, dtype: np.dtype) -> str | None:
    if dtype.itemsize < 2:
        return "8 bits have too small a range and too few digits, and steps would explode"
    if not signed and jnp.finfo(dtype).nexp < 8:
        return "squared gradients would round to zero, and steps would explode"
    return None


def checked_dtypes(
    mu_dtype: DTypeLike | None, nu_dtype: DTypeLike | None, mu_name: str = "mu_dtype"
) -> Dtypes:
    def check(name: str, value: DTypeLike | None, signed: bool) -> np.dtype | None:
        if value is None:
            return None
        try:
            dtype = jax.dtypes.canonicalize_dtype(value)
        except TypeError as error:
            message = f"{name}={value!r} is not a dtype. Pass one such as 'bfloat16'."
            raise ValueError(message) from error
        if not is_inexact(dtype):
            raise ValueError(f"{name}={dtype} cannot hold a moment. Pass a float type, or None.")
        if why := _too_narrow(signed, dtype):
            raise ValueError(f"{name}={dtype} is too narrow: {why}. Pass 'bfloat16'.")
        return dtype

    return Dtypes(check(mu_name, mu_dtype, True), check("nu_dtype", nu_dtype, False))


class Floats(Storage):
    name, elementwise, is_plain = "float", True, True

    def __init__(
        self,
        slots: tuple[Slot, ...],
        state: type | None = None,
        uncounted_state: type | None = None,
        dtypes: Dtypes = _DEFAULT,
    ) -> None:
        self.slots, self.dtypes = slots, dtypes
        self.state, self.uncounted_state = state, uncounted_state

    @property
    def arrays(self) -> Mapping[str, np.dtype | None]:  # type: ignore[override]
        """None is the weight's dtype, but at least float32."""
        return {
            x.name: self.dtypes.mu_dtype if x.signed else self.dtypes.nu_dtype for x in self.slots
        }

    @classmethod
    def bind(cls, rule: Rule, hypers: Numbers, dtypes: Dtypes) -> Self:
        return cls(rule.slots, rule.state, rule.uncounted_state, dtypes)

    @classmethod
    def recognise(cls, node: tuple) -> Self | None:
        if not isinstance(node, SlotState):
            return cls._of_class(type(node), len(Rule.declared))
        names = node.stored.get(cls.name, ()) if isinstance(node.stored, Mapping) else ()
        for rule in reversed(Rule.declared):
            slots = rule.slots if isinstance(rule.slots, tuple) else ()
            if slots and {getattr(slot, "name", None) for slot in slots} == set(names):
                return cls(slots)
        return cls(tuple(map(Slot, names))) if names else None

    @classmethod
    @functools.cache
    def _of_class(cls, state: type, rules: int) -> Self | None:
        for rule in Rule.declared[:rules]:
            if rule.slots and state in (rule.state, rule.uncounted_state):
                return cls(rule.slots, rule.state, rule.uncounted_state)
        return None

    def owns(self, node: object) -> bool:
        return super().owns(node) or type(node) is self.uncounted_state

    def state_class(self, counted: bool) -> type | None:
        return self.state if counted else self.uncounted_state

    def converts_from(self, other: Storage) -> bool:
        same_rule = not isinstance(other, Floats) or self.state is other.state
        return same_rule and super().converts_from(other)

    def accepts(self, name: str, dtype: np.dtype) -> bool:
        return dtype is not None and is_inexact(dtype)

    def describe(self, name: str) -> str:
        return "floats"

    def check(self, name: str, path: str, x: Array, is_complex: bool) -> None:
        signed = next(slot.signed for slot in self.slots if slot.name == name)
        check_float(name + path, x, signed, is_complex)

    def is_random(self, stored: Arrays) -> bool:
        return any(is_narrow(x.dtype) for x in stored)

    def blank(self, path: str, weight: Array, first: tuple[ArrayLike, ...]) -> Arrays:
        chosen = self.dtypes.mu_dtype
        cut = chosen is not None and chosen.kind != "c" and any(x.signed for x in self.slots)
        if cut and jnp.iscomplexobj(weight):
            raise ValueError(
                f"params{path} is {jax.dtypes.result_type(weight)}, and mu_dtype={chosen} cannot "
                "hold its imaginary part. Leave that option out."
            )
        dtypes = (wide_dtype(weight) if x is None else x for x in self.arrays.values())
        return tuple(filled_like(weight, *x) for x in zip(first, dtypes, strict=True))

    def decode(self, stored: Arrays) -> Arrays:
        return stored

    def encode(self, moments: Moments, old: Arrays | None, noise: Noise) -> Arrays:
        def store(slot: Slot, x: Array, was: Array) -> Array:
            if not is_narrow(was.dtype):
                return x.astype(was.dtype)
            if slot.nearest:
                return exact_cast(round_to_nearest(x.astype(jnp.float32), was.dtype), was.dtype)
            return rounded(x, was.dtype, noise.mixed(was), slot.name)

        return tuple(map(store, self.slots, moments, old or ()))


def check_float(field: str, x: Array, signed: bool, is_complex: bool) -> None:
    if not is_inexact(x.dtype):
        fields.refuse(field, x, "floats")
    if x.dtype.kind == "c" and not is_complex:
        fields.refuse(field, x, "real, like its weight", "Pass params if that is complex.")
    if why := _too_narrow(signed, x.dtype):
        fields.refuse(field, x, f"wider, because {why}", fields.CONVERT)
