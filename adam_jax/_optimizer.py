"""An optimizer: a rule, a storage and a few links, fused behind Optax's state."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adam_jax import _advance, _checks, _packed, _rows, _state, _tree, _validate
from adam_jax._protocol import Transform
from adam_jax._rounding import is_narrow
from adam_jax._state import CompensationState, ScheduledState, filled_like, is_trained
from adam_jax._tracing import is_traced

# While this is set, `init` returns the optimizer itself. That shows where in a state it stands.
locating = contextvars.ContextVar("locating", default=False)
# While this is set, `update` leaves 16-bit weights to its caller. jit's cache knows of it.
deferred = jax.make_user_context(default_value=False)
_asked: contextvars.ContextVar[list | None] = contextvars.ContextVar("asked", default=None)
# The links that keep an array for each weight.
_PER_WEIGHT = {optax.TraceState: "trace", CompensationState: "residual"}


@contextlib.contextmanager
def deferring() -> Iterator[list[tuple[str, Any]]]:
    """Sets `deferred`, and collects the rounding and the weights of each optimizer that runs."""
    asked: list[tuple[str, Any]] = []
    token = _asked.set(asked)
    try:
        with deferred(True):
            yield asked
    finally:
        _asked.reset(token)


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer(Transform):
    plan: _advance.Plan
    numbers: dict[str, Any]  # floats, tracers and schedules
    # The parts of the state, in the order of Optax's chain. A lone "moments" is not in a tuple.
    links: tuple[str, ...] = ("moments",)
    mask: Any = None
    mu_dtype: Any = None
    nu_dtype: Any = None
    is_direction: bool = False  # It has no `rounding`, since other links are expected to follow.

    @property
    def rounds(self) -> bool:
        return not self.is_direction and bool(self.plan.program.rule.slots)

    def schedulable(self) -> Iterable[Any]:
        return self.numbers.values()

    @property
    def _scheduled_rates(self) -> list[str]:
        return [name for name in self.plan.corrected if callable(self.numbers[name])]

    def values(self, counts: dict[str, Any]) -> dict[str, Any]:
        """Evaluates the schedules. This is outside `jit`, as one may be plain Python."""
        values = {}
        for name, value in self.numbers.items():
            if callable(value):
                count = counts.get(name, counts.get("moments"))
                if name == "b1" and getattr(self.plan.program.rule, "nesterov", False):
                    ahead = _checks.scalar(name, value(optax.safe_increment(count)))
                    values["b1_next"] = ahead, 1 - ahead
                value = _checks.scalar(name, value(count))
            # For a Python float this subtraction is exact, and float32 keeps its digits.
            values[name] = (value, 1 - value) if name in ("b1", "b2") else value
        return values

    def init(self, params: Any) -> Any:
        if locating.get():
            return self
        parts = [self._init_link(link, params) for link in self.links]
        return parts[0] if len(parts) == 1 else tuple(parts)

    def _init_link(self, link: str, params: Any) -> Any:
        if link == "moments":
            moments = self._init_moments(params)
            zeros = {name: jnp.zeros(2, float) for name in self._scheduled_rates}
            return ScheduledState(moments, zeros) if zeros else moments
        if link == "weight_decay":
            state = optax.add_decayed_weights(self.numbers.get(link, 0.0)).init(params)
            return state if self.mask is None else optax.MaskedState(state)
        if link == "learning_rate" and callable(self.numbers.get(link)):
            return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))
        if link == "trace":
            return optax.TraceState(self._init_slot("trace", params))
        if link == "residual":

            def residual(p: Any) -> Any:
                narrow = is_narrow(_dtype(p))
                return filled_like(p, 0, jnp.int8) if narrow else optax.MaskedNode()

            return CompensationState(jax.tree.map(residual, params))
        return optax.EmptyState()

    def _init_moments(self, params: Any) -> Any:
        program, count = self.plan.program, jnp.zeros((), jnp.int32)
        slots = {slot: self._init_slot(slot, params) for slot in program.stored}
        if program.packing:
            state = self._init_packed(slots["codes"], count)
            if "initial_scale" not in self.numbers:
                return state
            nu = self._init_slot("nu", params)
            return _state.pack(state, jax.tree.map(jnp.zeros_like, nu), nu)
        # Optax's RMSProp has a count only for its bias correction. We need one for more.
        held = [slots, params if program.rounding != "nearest" else None]
        counted = bool(self.plan.corrected) or callable(self.numbers.get("b2"))
        counted |= any(is_narrow(_dtype(x)) for x in jax.tree.leaves(held))
        counted |= any(d is not None and is_narrow(d) for d in (self.mu_dtype, self.nu_dtype))
        cls = _state.float_class(program.rule, counted)
        return cls(**slots, **({"count": count} if "count" in cls._fields else {}))

    def _init_packed(self, codes: Any, count: jax.Array) -> Any:
        size = max(len(jax.tree.leaves(codes)), 1)
        scales = _first_scales(self.plan, size, self.values({"moments": count}))
        return _packed.STATES[str(self.plan.program.packing)](count, codes, *scales)

    def _init_slot(self, slot: str, params: Any) -> Any:
        value = self.numbers.get("initial_scale", 0) if slot == "nu" else 0
        chosen = {"mu": self.mu_dtype, "trace": None, "codes": jnp.uint16}.get(slot, self.nu_dtype)

        def make(path: Any, p: Any) -> Any:
            if not (hasattr(p, "dtype") or isinstance(p, int | float | complex)):
                raise TypeError(
                    f"params{jax.tree_util.keystr(path)} is {p!r}, not an array. Leave it out, "
                    "as equinox.filter(model, equinox.is_array) does."
                )
            dtype = _dtype(p)
            if _state.is_key(p):
                return jnp.zeros(p.shape, jnp.int32)
            if not is_trained(p):
                return filled_like(p, 0, bool if slot == "codes" and dtype == chosen else dtype)
            real_only = chosen is not None and not jnp.issubdtype(chosen, jnp.complexfloating)
            if dtype.kind == "c" and real_only and slot in ("mu", "codes"):
                option = 'storage="packed"' if slot == "codes" else f"mu_dtype={chosen}"
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} is {dtype}, and {option} cannot hold its "
                    "imaginary part. Leave that option out."
                )
            return filled_like(p, value, _state.wide_dtype(p) if chosen is None else chosen)

        return jax.tree.map_with_path(make, params)

    def update(self, grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        program = self.plan.program
        only_rounds = not self.numbers
        if params is None and (
            program.decays or program.trust or only_rounds or "residual" in self.links
        ):
            raise ValueError(
                "params is None, but this optimizer reads the weights. "
                "Call update(grads, state, params)."
            )
        plan = self.plan
        if deferred.value and not self.is_direction:
            if (asked := _asked.get()) is not None:
                asked.append((program.rounding, params))
            if program.rounding != "nearest":
                plan = dataclasses.replace(
                    plan, program=dataclasses.replace(program, rounding="update")
                )
        return self._run(plan, grads, state, params)

    def step(self, params: Any, grads: Any, state: Any, **extra: Any) -> tuple[Any, Any]:
        program = dataclasses.replace(self.plan.program, applies=True)
        return self._run(dataclasses.replace(self.plan, program=program), grads, state, params)

    def split(self, state: Any, batched: bool = True) -> tuple[dict[str, Any], Any, dict[str, Any]]:
        """Returns the state's parts by link, its moments, and each count by its schedule."""
        program = self.plan.program
        listed = state if len(self.links) > 1 and isinstance(state, tuple | list) else [state]
        parts = dict(zip(self.links, listed, strict=False))
        moments: Any = parts.get("moments")
        scheduled = isinstance(moments, ScheduledState)
        moments = moments.moments if isinstance(moments, ScheduledState) else moments
        counts = {"moments": moments.count} if "count" in getattr(moments, "_fields", ()) else {}
        for name in ("weight_decay", "learning_rate"):
            if name in parts and (leaves := jax.tree.leaves(parts[name])):
                counts[name] = leaves[0]
        fitting = (
            _packed.STATES[program.packing]
            if program.packing
            else _state.float_class(program.rule, "moments" in counts)
        )
        needed = {n if n in parts else "moments" for n, x in self.numbers.items() if callable(x)}
        if (
            len(listed) != len(self.links)
            or type(moments) is not fitting
            or any(
                _PER_WEIGHT.get(type(part)) != (link if link in _PER_WEIGHT.values() else None)
                for link, part in parts.items()
            )
            or scheduled != bool(self._scheduled_rates)
            or not needed | ({"moments"} if self.plan.corrected else set()) <= counts.keys()
        ):
            found = jax.tree.map(lambda _: "...", state, is_leaf=_is_data)
            raise ValueError(
                f"state is {found}, which this optimizer's init did not make: it keeps "
                f"{fitting.__name__} and has the parts {self.links}. To change storage, "
                "rounding, schedules or wrappers during a run, use adam_jax.convert_state."
            )
        _validate.moments(moments, batched)
        runs = None if batched else ()
        for name in counts.keys() - {"moments"}:
            _validate.count(f"count for {name}", parts[name], runs)
        if scheduled and not batched:
            _validate.log_products(parts["moments"].log_products, self._scheduled_rates)
        return parts, moments, counts

    def _run(self, plan: _advance.Plan, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        program = plan.program
        parts, moments, counts = self.split(state, batched=False)
        fields = _state.fields(moments)
        trees = {slot: fields[slot] for slot in program.stored}
        trees |= {link: parts[link][0] for link in ("trace", "residual") if link in parts}
        weights = {} if params is None else {"param": params}
        walk = _tree.Walk(grads, trees | weights, program, self._mask(grads, params))
        columns = walk.trained()
        if not any(map(is_traced, [*columns["grad"][:1], *counts.values()])):
            plan = dataclasses.replace(plan, program=dataclasses.replace(program, eager=True))
        for place, g in zip(walk.layout.places, columns["grad"], strict=True):
            if _rows.is_rows(g):
                if not program.applies:
                    _rows.refuse(g)
                name = functools.partial(walk.layout.name, place)
                _rows.check(g, jnp.shape(walk.columns["param"][place]), name)

        shared = {name: x for name, x in fields.items() if name in ("mu_scale", "nu_scale")}
        logs = parts["moments"].log_products if self._scheduled_rates else {}
        shared |= {"counts": counts, "log_products": logs}
        columns, shared = _advance.advance(plan, walk.layout, self.values(counts), shared, columns)

        new = {name: walk.rebuild(name, column) for name, column in columns.items()}
        fields = shared | new | {"count": shared["counts"].get("moments")}
        moments = type(moments)(*(fields[name] for name in _state.fields(moments)))
        for link, part in parts.items():
            if link == "moments":
                parts[link] = ScheduledState(moments, shared["log_products"]) if logs else moments
            elif link in new:
                parts[link] = type(part)(new[link])
            elif link in counts:
                parts[link] = jax.tree.unflatten(jax.tree.structure(part), [shared["counts"][link]])
        state = parts["moments"] if len(parts) == 1 else tuple(parts.values())
        return new["param" if program.applies else "grad"], state

    def _mask(self, grads: Any, params: Any) -> Any:
        # An Equinox module of bools is callable too, so it is the leaves that decide.
        leaves = jax.tree.leaves(self.mask)
        if leaves and all(map(callable, leaves)):
            return self.mask(grads if params is None else params)
        return self.mask


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_scales(plan: _advance.Plan, size: int, values: dict[str, Any]) -> tuple[Any, Any]:
    """Returns ``(mu_scale, nu_scale)`` for ``size`` leaves, with a nu_scale of 1."""
    ones = jnp.ones(size, jnp.float32)
    k, _ = _advance.scalars(plan, values, jnp.zeros((), jnp.int32), {})
    return _advance.first_mu_scale(plan.program, k, ones), ones


def _dtype(leaf: Any) -> Any:
    return jax.dtypes.result_type(leaf)


def _is_data(node: Any) -> bool:
    return not isinstance(node, tuple)
