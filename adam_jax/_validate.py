"""The one check of a state: by itself, and then leaf by leaf beside the gradient and the weight."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax import _packed
from adam_jax._tracing import is_traced

_RESTORE = (
    "Do not cast, scale or average this part of a state. Restore it as init shapes it, or do the "
    "arithmetic on float storage, through adam_jax.convert_state."
)
_CONVERT = "Pass the state through adam_jax.convert_state."


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype if hasattr(x, "dtype") else type(x))


def _is(dtype: Any, *kinds: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in kinds)


def _refuse(field: str, x: Any, wanted: str, remedy: str = _RESTORE) -> NoReturn:
    found = f"{x.dtype} of shape {x.shape}" if hasattr(x, "dtype") else repr(x)
    raise ValueError(f"The state's {field} is {found}, and has to be {wanted}. {remedy}")


def _only(field: str, value: Any, wanted: str) -> Any:
    """Returns the field's one array. Flax NNX keeps each in a box, which is a tree of one leaf."""
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or not (hasattr(leaves[0], "dtype") or isinstance(leaves[0], int | float)):
        _refuse(field, value, wanted)
    return leaves[0]


def count(field: str, value: Any, runs: tuple[int, ...] | None = ()) -> tuple[int, ...]:
    """Checks a step count, and returns its shape, which is ``runs`` unless that is None."""
    # A float is what the mean of several states has.
    wanted = "one number of 32 bits or more"
    x = _only(field, value, wanted)
    dtype, shape = _dtype(x), np.shape(x)
    if not _is(dtype, jnp.integer, jnp.floating) or dtype.itemsize < 4 or runs not in (None, shape):
        _refuse(field, x, wanted)
    return shape


def log_products(logs: Any, rates: list[str]) -> None:
    if not isinstance(logs, dict) or sorted(logs) != sorted(rates):
        _refuse("log_products", logs, f"a dict with the keys {rates}", _CONVERT)
    for name, value in logs.items():
        field, wanted = f"log_products[{name!r}]", "two floats of 32 bits or more"
        x = _only(field, value, wanted)
        if np.shape(x) != (2,) or not _is(_dtype(x), jnp.floating) or _dtype(x).itemsize < 4:
            _refuse(field, x, wanted)


def moments(state: Any, batched: bool = False) -> None:
    """Checks a state that holds moments. If ``batched``, it may come from ``vmap`` or ``pmap``."""
    fields, packed = state._asdict(), type(state) in _packed.LAYOUTS
    runs: tuple[int, ...] = ()
    if "count" in fields:
        runs = count("count", fields.pop("count"), None if batched else ())
    if packed:
        size = (*runs, max(len(jax.tree.leaves(state[1])), 1))
        for name in ("mu_scale", "nu_scale"):
            wanted = f"float32 of shape {size}, with an entry for each leaf of {state._fields[1]}"
            x = _only(name, fields.pop(name), wanted)
            if np.shape(x) != size or _dtype(x) != jnp.float32:
                _refuse(name, x, wanted, f"{_RESTORE} Add or remove leaves there too.")
    fields = {name: x for name, x in fields.items() if packed or name in ("mu", "nu", "nu_max")}
    for name, tree in fields.items():
        # Most states have one dtype, so this costs little where it runs at every step.
        dtypes = {getattr(x, "dtype", None) for x in jax.tree.leaves(tree)}
        if not all(dtype is not None and _holds_moments(dtype, packed) for dtype in dtypes):
            for path, x in jax.tree.leaves_with_path(tree):
                _check_holder(name + jax.tree_util.keystr(path), x, packed)
    if batched and len(fields) > 1:
        _check_alike(fields)


def _holds_moments(dtype: Any, packed: bool) -> bool:
    return dtype == jnp.uint16 if packed else _is(dtype, jnp.inexact)


def _wanted(packed: bool) -> str:
    return "uint16 codes" if packed else "floats"


def _check_holder(field: str, x: Any, packed: bool) -> None:
    """A leaf holds moments, or whole-number zeros that stand for an untrained weight."""
    dtype = _dtype(_only(field, x, _wanted(packed)))
    if _holds_moments(dtype, packed):
        return
    known = not (is_traced(x) or isinstance(x, jax.ShapeDtypeStruct))
    if not _is(dtype, jnp.integer, jnp.bool_) or (known and np.any(_nonzero(x))):
        _refuse(field, x, _wanted(packed))


def _nonzero(x: Any) -> Any:
    # Inside jit, an array with values would otherwise become a tracer.
    with jax.ensure_compile_time_eval():
        return jnp.any(x != 0)


def _check_alike(fields: dict[str, Any]) -> None:
    """A step compares each moment with the gradient. A reader has only the other moments."""
    (first, shapes), *rest = (
        (name, {jax.tree_util.keystr(p): np.shape(x) for p, x in jax.tree.leaves_with_path(tree)})
        for name, tree in fields.items()
    )
    for name, others in rest:
        for path in shapes | others:
            if shapes.get(path) != others.get(path):
                raise ValueError(
                    f"The state's {first}{path} has the shape {shapes.get(path)}, and its "
                    f"{name}{path} has {others.get(path)}. {_RESTORE}"
                )


def untrained(field: Callable[[], str], x: Any) -> None:
    """Checks a packed leaf that has no codes, has a float gradient, and came without its weight."""
    if is_traced(x) and x.dtype != bool:
        _refuse(field(), x, "uint16 codes", f"{_RESTORE} If this weight is no float, pass params.")


def leaf(path: str, grad: Any, weight: Any, held: dict[str, Any]) -> None:
    """Checks one trained leaf. ``held`` has its part of each field of the state, by name."""
    name = f"leaf {path}" if path else "the only leaf"
    for field, x in {"weight": weight, **held}.items():
        if x is None and field == "weight":
            continue
        if not hasattr(x, "dtype"):
            if field == "residual":
                raise ValueError(
                    f"The state has no residual for {name}, which was wider when the state was "
                    f"made. {_CONVERT}"
                )
            _refuse(field + path, x, "an array")
        what = field if field == "weight" else f"state's {field}"
        if x.shape != grad.shape:
            raise ValueError(
                f"The gradient of {name} has shape {grad.shape}, but its {what} has shape "
                f"{x.shape}. Pass gradients and state that are shaped like the weights."
            )
        if field != "weight":
            _check_dtype(field, path, x, (grad if weight is None else weight).dtype.kind == "c")
        if grad.dtype.kind == "c" and x.dtype.kind != "c" and field not in ("nu", "nu_max"):
            raise TypeError(
                f"The gradient of {name} is {grad.dtype}, but its {what} is {x.dtype}. "
                "Make the weight complex, or pass the gradient's real part."
            )


def _check_dtype(field: str, path: str, x: Any, is_complex: bool) -> None:
    if field == "residual":
        if x.dtype != jnp.int8:
            _refuse(field + path, x, "int8")
    elif not _holds_moments(x.dtype, "codes" in field):
        _refuse(field + path, x, _wanted("codes" in field))
    elif x.dtype.kind == "c" and not is_complex:
        _refuse(field + path, x, "real, like its weight", "Pass params if that is complex.")
    elif "codes" not in field and (why := too_narrow(field, x.dtype)):
        _refuse(field + path, x, f"wider, because {why}", _CONVERT)


def too_narrow(field: str, dtype: Any) -> str | None:
    """Returns why a float ``dtype`` cannot hold this field, or None."""
    if dtype.itemsize < 2:
        return "8 bits have too small a range and too few digits, and steps would explode"
    if field in ("nu", "nu_max") and jnp.finfo(dtype).nexp < 8:
        return "squared gradients would round to zero, and steps would explode"
    return None
