"""Hyperparameters that live in the state."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax._base import hyper
from adam_jax._base.hyper import Hyper
from adam_jax._base.types import Transformation, Tree
from adam_jax._engine import transform, watch
from adam_jax._engine.pending import Pending
from adam_jax._engine.transform import Transform
from adam_jax._numerics.arrays import is_narrow, is_trained
from adam_jax._wrappers import checks, stepping

# What an argument of these names is taken to be, where the factory's optimizers do not tell.
_USUAL = hyper.B1, hyper.B2, hyper.DECAY, hyper.EPS, hyper.EPS_ROOT, hyper.MOMENTUM
_SCALES = hyper.LEARNING_RATE, hyper.STEP_SIZE, hyper.WEIGHT_DECAY


@dataclass(frozen=True, eq=False)
class Injected(Transform):
    factory: Callable[..., Any]
    arguments: dict[str, Any]
    static: dict[str, Any]
    dtype: Any
    numbers: tuple[str, ...] = ()  # the arguments that are known to be hyperparameters
    takes_pending = True

    def schedulable(self) -> Iterable[Any]:
        groups = self.static.get("groups")
        groups = groups.values() if isinstance(groups, Mapping) else ()
        numbers = [x for given in groups for x in jax.tree.leaves(given) if not isinstance(x, type)]
        return [*self.arguments.values(), *map(self.static.get, self.numbers), *numbers]

    def _wrapped(self, run: Callable[..., Any] | None = None) -> Any:
        """Returns Optax's wrapper, whose update is ``run(the optimizer, its state)``."""

        def factory(**values: Any) -> Any:
            tx = self.factory(**values, **self.static)
            # Optax hands back whatever the inner update returns, so that can be the new weights.
            update: Any = run and (lambda _, state, params, **extra: run(tx, state))
            return optax.GradientTransformationExtraArgs(tx.init, update)

        keyword = inspect.Parameter.KEYWORD_ONLY
        signature = inspect.Signature([inspect.Parameter(name, keyword) for name in self.arguments])
        factory.__signature__ = signature  # type: ignore[attr-defined]
        inject = optax.inject_hyperparams(factory, hyperparam_dtype=_stored(self.dtype))
        return inject(**self.arguments)

    @property
    def rounds(self) -> bool:
        return transform.rounds(self.first())

    @property
    def needs_whole(self) -> str | None:
        return transform.needs_whole(self.first())

    def first(self) -> Any:
        """Shows the factory the first values. Under ``jit`` it sees tracers, and cannot check."""
        with jax.ensure_compile_time_eval():
            first = {name: _first(x) if callable(x) else x for name, x in self.arguments.items()}
            return self.factory(**first, **self.static)

    def _checked(self, state: Tree) -> Any:
        checks.state(state, optax.InjectStatefulHyperparamsState, count=jnp.integer)
        schedules = {name: x for name, x in self.arguments.items() if callable(x)}
        for field, names in ("hyperparams", self.arguments), ("hyperparams_states", schedules):
            if (found := sorted(getattr(state, field) or ())) != sorted(names):
                raise ValueError(
                    f"{field} has {found}, but this optimizer keeps {sorted(names)} there. Build "
                    "the optimizer that you want, and pass the state through "
                    "adam_jax.convert_state."
                )
        for name, x in self.arguments.items():
            if is_trained(x) and not is_narrow(jnp.result_type(x)):
                value = state.hyperparams[name]
                checks.array(f"hyperparams[{name!r}]", value, jnp.shape(x), jnp.number)
            elif name in schedules and not _is_stateful(x):
                count = getattr(state.hyperparams_states[name], "count", None)
                checks.array(f"hyperparams_states[{name!r}].count", count, (), jnp.integer)
        return state

    def init(self, params: Tree) -> Tree:
        return self._wrapped().init(params)

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        wrapped = self._wrapped(lambda tx, x: transform.update(tx, grads, x, params, **extra))
        return wrapped.update(Pending.of(grads).grads, self._checked(state), params, **extra)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        wrapped = self._wrapped(lambda tx, x: stepping.run(tx, params, grads, x, **extra))
        return wrapped.update(Pending.of(grads).grads, self._checked(state), params, **extra)


def _stored(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)


def _is_wide(dtype: Any) -> bool:
    try:
        return _stored(dtype) in (jnp.float32, jnp.float64)
    except TypeError:
        return False


def _is_stateful(schedule: Any) -> bool:
    return hasattr(schedule, "init") and hasattr(schedule, "update")


def _first(schedule: Any) -> Any:
    return schedule(schedule.init() if _is_stateful(schedule) else jnp.zeros((), jnp.int32))


def _is_schedule(value: Callable[..., Any]) -> bool:
    try:
        with jax.ensure_compile_time_eval():
            first = jnp.asarray(_first(value))
    except (TypeError, ValueError, AttributeError, LookupError):
        return False
    return first.shape == () and first.dtype != bool


def _is_static(name: str, value: Any, dtype: Any, known: Hyper | None) -> bool:
    if "mask" in name or name.endswith("_fn") or isinstance(value, type | bool):
        return True
    is_rate = known is not None and known.is_rate
    if callable(value):
        # Given only a rate's latest value, the optimizer could not correct by their product.
        return is_rate or not _is_schedule(value)
    if is_rate and isinstance(value, float):
        # So near 1, the state's dtype would change the average's memory by more than 1%.
        return abs(float(_stored(dtype).type(value)) - value) > 0.01 * (1 - value)
    return not isinstance(value, int | float | jax.Array | np.ndarray | np.number)


def _as_stored(value: Any, known: Hyper | None) -> Any:
    """Optax would keep a NumPy scalar out of the state, and ``weight_decay=0`` as an integer."""
    value = value.item() if isinstance(value, np.number) else value
    return float(value) if known and isinstance(value, int) else value


def inject_hyperparams(
    factory: Callable[..., Any], static_args: str | Iterable[str] = (), hyperparam_dtype: Any = None
) -> Callable[..., Transformation]:
    """As ``optax.inject_hyperparams``, with the same state, safe defaults and `step`'s one pass.

    Values are float32 (float64 with x64) whatever the weights are, unless ``hyperparam_dtype``
    names one of the two. Masks, dtypes, arguments named ``*_fn`` and callables that do not map a
    count to a number stay out of the state. So does a decay rate that is a schedule, or too near 1
    for the dtype, which in float32 takes more than 0.999997.

    >>> tx = adam_jax.inject_hyperparams(adam_jax.adamw)(1e-3, mask=adam_jax.mask(min_rank=2))
    >>> state = tx.init(1.0)
    >>> state.hyperparams["learning_rate"] = 0.5
    >>> print(f"{adam_jax.step(tx, 1.0, 1.0, state)[0]:.4f}")
    0.5000
    """
    named = {static_args} if isinstance(static_args, str) else set(static_args)
    signature = inspect.signature(factory)
    if unknown := named - set(signature.parameters):
        raise ValueError(
            f"static_args names {sorted(unknown)}, which the factory does not take. "
            f"Choose from {list(signature.parameters)}."
        )

    if not _is_wide(hyperparam_dtype):
        raise ValueError(
            f"hyperparam_dtype={hyperparam_dtype!r} cannot hold a decay rate such as 0.999. "
            "Pass jnp.float32 or jnp.float64, or leave it out."
        )

    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Transformation:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= given.pop(name)

        def split(hypers: Iterable[Hyper]) -> Injected:
            known = {x.keyword: x for x in hypers}
            static = {
                name: x
                for name, x in given.items()
                if name in named or _is_static(name, x, hyperparam_dtype, known.get(name))
            }
            rest = {n: _as_stored(x, known.get(n)) for n, x in given.items() if n not in static}
            return Injected(factory, rest, static, hyperparam_dtype, tuple(known))

        with watch.building() as declared:
            split((*_USUAL, *_SCALES)).first()
        tx = split((*_USUAL, *_SCALES, *declared))
        return tx.as_optax()

    return make
