"""Checks of the arguments that optimizers share."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from adam_jax._tracing import is_traced
from adam_jax._validate import too_narrow

_RATES = ("b1", "b2", "decay")
_POSITIVE = ("a", "b")
_SCHEDULABLE = ("learning_rate", "step_size", "weight_decay", "clip_value_fn", *_RATES)
_CHOICES = {
    "storage": ("float", "packed"),
    "rounding": ("stochastic", "compensated", "nearest"),
    "backend": ("auto", "kernel", "xla"),
    "convention": ("optax", "pytorch", "paper"),
}
_INJECTED = (
    "Pass a Python float or a float32. With optax.inject_hyperparams, set "
    "hyperparam_dtype=jnp.float32, or use adam_jax.inject_hyperparams."
)


def scalar(name: str, value: Any) -> Any:
    """Checks what can be known of a traced value: that it is one real number, precise enough."""
    if isinstance(value, int | float):
        return float(value)
    dtype: Any = getattr(value, "dtype", None)
    real = dtype is not None and any(jnp.issubdtype(dtype, t) for t in (jnp.floating, jnp.integer))
    if not real or value.shape:
        # Optax's wrapper gives each number the dtype of the weights.
        remedy = _INJECTED if getattr(dtype, "kind", None) == "c" else "Pass a scalar."
        raise ValueError(f"{name} must be one real number, got {value!r}. {remedy}")
    if name in _RATES and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"{name} arrived as {dtype}, which cannot hold a decay rate (0.999 rounds to 1 in "
            f"bfloat16). {_INJECTED}"
        )
    return value


def number(name: str, value: Any) -> Any:
    """Returns a schedule or a tracer as it is, and anything else as a Python float in range."""
    if callable(value) and name in _SCHEDULABLE:
        return value
    if value is None and name in ("learning_rate", "step_size"):
        raise ValueError(
            f"{name}=None would step uphill. Pass a number or a schedule. For the direction alone, "
            "use a link such as scale_by_adam."
        )
    value = scalar(name, value)
    if is_traced(value):
        return value
    value = float(value)
    if name in _RATES:
        valid, wanted = 0 <= value < 1, "at least 0 and below 1"
    elif name == "momentum":
        valid, wanted = 0 <= value <= 1, "from 0 to 1"
    elif name in _POSITIVE:
        valid, wanted = 0 < value < math.inf, "finite and above 0"
    else:
        valid, wanted = 0 <= value < math.inf, "finite and at least 0"
    if not valid:
        raise ValueError(f"{name}={value} is out of range. Pass a value that is {wanted}.")
    return value


def count(name: str, value: Any) -> Any:
    """Returns a whole number that an int32 counter can reach as an int, and a tracer as it is."""
    number = value if isinstance(value, int) else scalar(name, value)
    if is_traced(number):
        return number
    number = number if isinstance(number, int) else float(number)
    if not (1 <= number < 2**31 and number % 1 == 0):
        raise ValueError(f"{name}={value} is not a count. Pass a whole number from 1 to 2**31 - 1.")
    return int(number)


def choice(name: str, value: Any) -> str:
    if value not in _CHOICES[name]:
        raise ValueError(f"{name}={value!r} is not known. Pass one of {_CHOICES[name]}.")
    return value


def moment_dtype(name: str, value: Any) -> Any:
    if value is None:
        return None
    try:
        dtype = jax.dtypes.canonicalize_dtype(value)
    except TypeError as error:
        raise ValueError(
            f"{name}={value!r} is not a dtype. Pass one such as 'bfloat16'."
        ) from error
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"{name}={dtype} cannot hold a moment. Pass a float type, or None.")
    if why := too_narrow(name.removesuffix("_dtype"), dtype):
        raise ValueError(f"{name}={dtype} is too narrow: {why}. Pass 'bfloat16'.")
    return dtype
