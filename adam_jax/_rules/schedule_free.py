"""Schedule-free AdamW: it steps a copy z of the weights, and trains between z and z's average."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import ScheduleFreeState

from adam_jax._base import fields, names
from adam_jax._base.hyper import B2, EPS, LEARNING_RATE, WEIGHT_DECAY, Hyper, count
from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._base.types import Number, Scalar, Transformation, Tree
from adam_jax._engine.build import Backend, Counting, Rounding, build, rate
from adam_jax._engine.first import first_state
from adam_jax._engine.groups import Groups, listed
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.settings import Settings
from adam_jax._engine.state import Link
from adam_jax._engine.transform import Transform
from adam_jax._numerics.arrays import is_trained, on_device, reshard, wide_dtype
from adam_jax._numerics.elementwise import finite_part, root, square
from adam_jax._rules.adam import NU
from adam_jax._rules.rmsprop import RMSProp
from adam_jax._storage.floats import checked_dtypes

_B1 = Hyper("b1", positive=True, high=1, schedulable=False)
_POWER = Hyper("weight_lr_power", schedulable=False)

_SETTABLE = (
    *("frozen", "lr_scale", "learning_rate", "b2", "eps", "weight_decay"),
    *("state_dtype", "nu_dtype", "rounding", "backend", "counts"),
)


class _Base(RMSProp):
    hypers = B2, EPS

    def first(self, h: Numbers, weight: Array) -> tuple[ArrayLike, ...]:
        return (0,)


class _State(NamedTuple):
    count: Array  # type: ignore[assignment]
    nu: Tree
    z: Tree


class _Rule(Rule):
    """The weight is ``y = b1 x + (1 - b1) z``, and x moves ``share`` of the way to z."""

    slots = NU, Slot("z")
    hypers = _B1, B2, EPS, Hyper("rate", 0), Hyper("pull", 0), Hyper("share", 0)
    state, reads_weight, elementwise = _State, True, True

    def first(self, h: Numbers, weight: Array) -> tuple[ArrayLike, ...]:
        return 0, weight

    def _move(self, k: Numbers, g: Array, nu: Array, y: Array) -> Array:
        return -k.rate * (g / root(nu, k.b2.correction, k.eps) + k.pull * finite_part(y))

    def advance(self, k: Numbers, g: Array, old: Moments, weight: Array) -> tuple[Array, ...]:
        nu = k.b2.average(old.nu, square(g))
        return nu, old.z + self._move(k, g, nu, weight)

    def direction(self, k: Numbers, g: Array, old: Moments, new: Moments, weight: Array) -> Array:
        # In this form no two large numbers cancel, and x is never computed from a rounded y.
        own = (1 - k.b1) * (1 - k.share) * self._move(k, g, new.nu, weight)
        return k.share * finite_part(new.z - weight) + own


@jax.jit(inline=True)
def _weighed(state: ScheduleFreeState, lr: Scalar, power: Scalar) -> tuple[Array, Array, Array]:
    """Returns the largest rate so far, the sum of the steps' weights, and this step's share."""
    largest = jnp.maximum(state.max_lr, jnp.asarray(lr, jnp.result_type(state.max_lr)))
    weight = largest ** jnp.asarray(power, largest.dtype)
    total = state.weight_sum + weight
    return largest, total, weight / jnp.where(total == 0, 1, total)


def _with(settings: Settings, base: Settings, **more: Array) -> Settings:
    """Gives the rule this step's rate and decay, as far as ``base`` sets them."""
    given = {"rate": base.learning_rate, "pull": base.weight_decay}
    numbers = {name: x for name, x in given.items() if x is not None}
    return settings._replace(rule=settings.rule.replace(**numbers, **more))


def _renamed(groups: list[Any], dropped: tuple[str, ...], **new: str) -> Groups:
    return {
        key: {new.get(name, name): x for name, x in given.items() if name not in dropped}
        for key, given in groups
    }


@dataclasses.dataclass(frozen=True, eq=False)
class _ScheduleFree(Transform):
    base: Optimizer  # the RMSProp whose state Optax keeps inside its own
    fused: Optimizer
    power: Scalar
    takes_pending = True

    @property
    def rounds(self) -> bool:
        return True

    @property
    def needs_whole(self) -> str | None:
        return None

    def schedulable(self) -> Iterable[Any]:
        return self.base.schedulable()

    def init(self, params: Tree) -> ScheduleFreeState:
        z = self.fused.form.split(first_state(self.fused.form, params, False)).held[0].trees[1]
        b1, zero = jnp.array(self.fused.settings.rule.b1, float), jnp.zeros((), float)
        return ScheduleFreeState(
            b1, zero, jnp.ones((), "int32"), zero + 0, self.base.init(params), z
        )

    def _run(self, call: Any, state: ScheduleFreeState) -> tuple[Tree, ScheduleFreeState]:
        if not isinstance(state, ScheduleFreeState):
            raise ValueError(
                f"state is a {type(state).__name__}. Make it with this optimizer's init."
            )
        for name in "b1", "weight_sum", "step_count", "max_lr":
            fields.check_numbers(
                name, getattr(state, name), whole=name == "step_count", remedy=fields.CONVERT
            )
        base, old = self.base, self.base.form.split(state.base_optimizer_state)
        now, *own = base.values(old.counts)
        # As in Optax, a step is weighed by the rate of the next one.
        given = base.settings.learning_rate
        ahead = LEARNING_RATE.scalar(given(state.step_count)) if callable(given) else given
        largest, total, share = _weighed(
            state._replace(base_optimizer_state=None, z=None), ahead, self.power
        )
        settings = _with(self.fused.settings, now, share=share)
        groups = zip(self.fused.groups, own, strict=True)
        fused = dataclasses.replace(
            self.fused,
            settings=settings,
            groups=tuple(x._replace(settings=_with(x.settings, values)) for x, values in groups),
        )
        (held,) = old.held
        parts = old._replace(held=(held._replace(trees=(*held.trees, state.z)),))
        result, inner = call(fused, fused.form.join(parts, [None, *state.base_optimizer_state[3:]]))
        new = fused.form.split(inner)
        (held,), counts = new.held, jax.tree.map(optax.safe_increment, old.counts)
        parts = new._replace(held=(held._replace(trees=held.trees[:1]),), counts=counts)
        return result, ScheduleFreeState(
            jnp.asarray(settings.rule.b1, jnp.result_type(state.b1)),
            total,
            optax.safe_increment(state.step_count),
            largest,
            base.form.join(parts, state.base_optimizer_state),
            held.trees[1],
        )

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        return self._run(lambda fused, inner: fused.update(grads, inner, params), state)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        return self._run(lambda fused, inner: fused.step(params, grads, inner), state)


def schedule_free_adamw(
    learning_rate: Number = 0.0025,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    b2: Number = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Number = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DTypeLike | None = None,
    *,
    nu_dtype: DTypeLike | None = None,
    rounding: Rounding = "stochastic",
    backend: Backend = "auto",
    counts: Counting = "shared",
    groups: Groups | None = None,
) -> Transformation:
    """Schedule-free AdamW (Defazio et al.), as ``optax.contrib.schedule_free_adamw``.

    AdamW without momentum steps z. x is an average of the z's, weighed by the rate to the power
    ``weight_lr_power``. The weights that you train are ``b1 x + (1 - b1) z``. To evaluate the
    model, get x from `schedule_free_eval_params`.

    Args:
        state_dtype: The dtype of z. By default the weight's, but at least float32.
        groups: As in `adam`. They share b1, and the weights of the average, which come from the
            optimizer's own rate. ``warmup_steps`` applies to their rates too.

    >>> tx = adam_jax.schedule_free_adamw(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.4f}")
    -0.1000
    """

    def warmed(given: Number) -> Any:
        lr = rate(given)
        if warmup_steps is None:
            return lr
        if callable(lr):
            raise ValueError(
                "warmup_steps needs a number as learning_rate. Put it in the schedule."
            )
        return _WarmUp(lr, warmup_steps and count("warmup_steps", warmup_steps))

    lr = warmed(learning_rate)
    checked_dtypes(state_dtype, None, "state_dtype")
    own = [
        (key, {name: warmed(x) if name == "learning_rate" else x for name, x in given.items()})
        for key, given in listed(groups, _SETTABLE)
    ]
    shared: Any = {"eps": eps, "nu_dtype": nu_dtype, "rounding": rounding, "backend": backend}
    shared["counts"] = counts
    inner = _renamed(own, ("learning_rate", "weight_decay"), state_dtype="mu_dtype")
    fused = build(
        _Rule(), b1=b1, b2=b2, mu_dtype=state_dtype, scaled_hyper="rate", groups=inner, **shared
    )
    shared |= {"learning_rate": lr, "weight_decay": WEIGHT_DECAY.check(weight_decay), "b2": b2}
    outer = _renamed(own, ("state_dtype",))
    base = build(_Base(False), (Link.WEIGHT_DECAY, Link.LEARNING_RATE), groups=outer, **shared)
    power: Any = _POWER.check(weight_lr_power)
    return _ScheduleFree(base, fused, power).as_optax()


@dataclasses.dataclass(frozen=True)
class _WarmUp:
    peak: Any
    steps: int

    def __call__(self, step: ArrayLike) -> Array:
        done = jnp.minimum(step, self.steps).astype(float) / self.steps if self.steps else 1.0
        return self.peak * done


def schedule_free_eval_params(state: Tree, params: Tree) -> Tree:
    """Returns the weights to evaluate a schedule-free run with, in the dtypes of ``params``.

    The optimizer may be inside a chain or a wrapper. The arithmetic is float32 or better.

    >>> tx = adam_jax.schedule_free_adamw(0.5)
    >>> w, state = adam_jax.step(tx, 0.0, -1.0, tx.init(0.0))
    >>> w, state = adam_jax.step(tx, w, -1.0, state)
    >>> print(f"{w:.3f} {adam_jax.schedule_free_eval_params(state, w):.3f}")
    0.775 0.750
    """
    found = names.unboxed(fields.part_of(state, ScheduleFreeState, "schedule_free_adamw"))
    fields.check_numbers("b1", found.b1, whole=False, remedy=fields.CONVERT)

    copies = names.leaves(found.z)

    def average(name: str, y: Any) -> Any:
        if not (is_trained(copies.get(name)) and is_trained(y)):
            return y
        y, dtype = jnp.asarray(y), wide_dtype(y)
        wide, b1 = y.astype(dtype), jnp.asarray(found.b1, dtype)
        away = finite_part(wide - reshard(on_device(copies[name]), y).astype(dtype))
        return (wide + (1 - b1) / b1 * away).astype(y.dtype)

    fields.check_belongs("z", found.z, params)
    return names.mapped(average, params)
