"""Hyperparameters: how one is declared, and how its value is checked."""

import math
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from adam_jax._base.types import Scalar
from adam_jax._numerics.tracing import is_traced

_INJECTED = (
    "Pass a Python float or a float32. With optax.inject_hyperparams, set "
    "hyperparam_dtype=jnp.float32, or use adam_jax.inject_hyperparams."
)


@dataclass(frozen=True)
class Hyper:
    """A number that a rule takes. Its value may be a float, a tracer or a schedule.

    Args:
        default: Without one, the value has to be given.
        low: With ``high``, the range. A value is always finite.
        positive: Whether 0 is excluded.
        is_rate: Whether it is the decay rate of an average. It then lies in [0, 1), and the rule
            gets a `Rate`.
        corrected: Whether that `Rate` has a bias correction.
        looks_ahead: Whether the rule also gets the next step's `Rate`, as ``<name>_next``.
        schedulable: False refuses a schedule.
        argument: What the user calls it, if that is not ``name``.
    """

    name: str
    default: float | None = None
    _: KW_ONLY
    low: float = 0.0
    high: float = math.inf
    positive: bool = False
    is_rate: bool = False
    corrected: bool = False
    looks_ahead: bool = False
    schedulable: bool = True
    argument: str | None = None

    @classmethod
    def rate(cls, name: str, default: float | None = None, *, corrected: bool = True) -> "Hyper":
        return cls(name, default, is_rate=True, corrected=corrected)

    @property
    def keyword(self) -> str:
        return self.argument or self.name

    def scalar(self, value: object) -> Scalar:
        """Checks what can be known of a traced value: that it is one number, precise enough."""
        number = scalar(self.keyword, value)
        dtype = getattr(number, "dtype", jnp.dtype(float))
        if self.is_rate and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
            raise ValueError(
                f"{self.keyword} arrived as {dtype}, which cannot hold a decay rate (0.999 rounds "
                f"to 1 in bfloat16). {_INJECTED}"
            )
        return number

    def check(self, value: object) -> Any:
        """Returns a schedule or a tracer as it is, and anything else as a Python float in range."""
        if callable(value) and self.schedulable:
            return value
        given: Any = self.scalar(value)
        if is_traced(given):
            return given
        x = float(given)
        if self.is_rate:
            valid, wanted = 0 <= x < 1, "at least 0 and below 1"
        elif self.positive:
            valid, wanted = 0 < x <= self.high, "above 0"
        else:
            valid, wanted = self.low <= x <= self.high, f"at least {self.low:g}"
        if not (valid and math.isfinite(x)):
            wanted += "" if self.high == math.inf else f" and at most {self.high:g}"
            raise ValueError(f"{self.keyword}={x} is out of range. Pass a finite value {wanted}.")
        return x


B1, B2 = Hyper.rate("b1"), Hyper.rate("b2")
DECAY = Hyper("b2", is_rate=True, corrected=True, argument="decay")
EPS, EPS_ROOT = (Hyper(name, 0.0, schedulable=False) for name in ("eps", "eps_root"))
LEARNING_RATE, WEIGHT_DECAY = Hyper("learning_rate"), Hyper("weight_decay")
STEP_SIZE = Hyper("learning_rate", argument="step_size")
MOMENTUM = Hyper("momentum", high=1, schedulable=False)


def scalar(name: str, value: Any) -> Any:
    if isinstance(value, int | float):
        return float(value)
    dtype: Any = getattr(value, "dtype", None)
    real = dtype is not None and any(jnp.issubdtype(dtype, t) for t in (jnp.floating, jnp.integer))
    if not real or value.shape:
        # Optax's wrapper gives each number the dtype of the weights.
        remedy = _INJECTED if getattr(dtype, "kind", None) == "c" else "Pass a scalar."
        raise ValueError(f"{name} must be one real number, got {value!r}. {remedy}")
    return value


def factors(name: str, value: Any) -> Any:
    """Returns numbers that are not negative: one as a float, and several as a copy of them."""
    if is_traced(value):
        return value
    given = np.array(value)
    is_real = given.dtype.kind in "biu" or jnp.issubdtype(given.dtype, jnp.floating)
    if not (is_real and np.all((given >= 0) & (given < np.inf))):
        raise ValueError(f"{name}={value!r} is out of range. Pass finite values, at least 0.")
    return given.astype(float) if given.ndim else float(given)


def count(name: str, value: object) -> Any:
    """Returns a whole number that an int32 counter can reach as an int, and a tracer as it is."""
    number: Any = value if isinstance(value, int) else scalar(name, value)
    if is_traced(number):
        return number
    number = number if isinstance(number, int) else float(number)
    if not (1 <= number < 2**31 and number % 1 == 0):
        raise ValueError(f"{name}={value} is not a count. Pass a whole number from 1 to 2**31 - 1.")
    return int(number)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Pass one of {tuple(choices)}.")
    return value
