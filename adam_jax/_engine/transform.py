"""What makes an object of ours an Optax transformation with a `step` of its own."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar

import jax
import numpy as np
import optax

from adam_jax._base.types import Tree
from adam_jax._engine.pending import Pending
from adam_jax._numerics.tracing import is_traced
from adam_jax._streams import host


def _identity(value: Any) -> Hashable:
    if isinstance(value, dict):  # JAX would sort the keys, and the order of groups matters.
        return _identity(list(value.items()))
    leaves, structure = jax.tree.flatten(value, lambda x: isinstance(x, dict))
    parts = (_identity(x) if isinstance(x, dict) else x for x in leaves)
    return structure, tuple(x if _is_hashable(x) else id(x) for x in parts)


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return not isinstance(x, jax.Array)


def _behaviour(schedule: Any) -> Hashable:
    """What a schedule computes now. It may read a variable that is about to change."""
    try:
        # A new function each time, or JAX would answer from its cache.
        traced = jax.make_jaxpr(lambda count: schedule(count))(np.int32(0))
    except Exception:
        return None  # What cannot be traced has no compilation to share.
    values = (id(x) if is_traced(x) else np.asarray(x).tobytes() for x in traced.consts)
    return str(traced), *values


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """A dataclass with ``init``, ``update`` and ``step``. Equal fields make equal transforms."""

    behaviours: tuple = dataclasses.field(init=False, repr=False)
    takes_pending: ClassVar[bool] = False  # whether its gradients may come as a `Pending`
    has_step: ClassVar[bool] = True

    def __post_init__(self) -> None:
        schedules = filter(callable, self.schedulable())
        object.__setattr__(self, "behaviours", tuple(map(_behaviour, schedules)))

    def schedulable(self) -> Iterable[Any]:
        return ()

    @property
    def rounds(self) -> bool:
        """Whether ``update`` takes a gradient all the way to a rounded 16-bit weight."""
        return False

    @property
    def needs_whole(self) -> str | None:
        """Why ``step`` cannot take a gradient piece by piece, from a `Pending`'s source."""
        return "the last link is no whole optimizer"

    def init(self, params: Tree) -> Tree:
        raise NotImplementedError

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        raise NotImplementedError

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        raise NotImplementedError

    def as_optax(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(_Init(self), _Update(self))

    def _key(self) -> tuple:
        return type(self), _identity([getattr(self, f.name) for f in dataclasses.fields(self)])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Transform) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper(Transform):
    """Hands its gradients on to another transformation."""

    inner: Any
    takes_pending = True

    @property
    def rounds(self) -> bool:
        return rounds(self.inner)

    @property
    def needs_whole(self) -> str | None:
        return needs_whole(self.inner)


# Bound methods would do, were they not compared by their object's identity.
@dataclasses.dataclass(frozen=True)
class _Init:
    transform: Transform
    __name__ = "init"

    def __call__(self, params: Tree) -> Any:
        return self.transform.init(params)


@dataclasses.dataclass(frozen=True)
class _Update:
    transform: Transform
    __name__ = "update"

    def __call__(self, updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> Any:
        return self.transform.update(updates, state, params, **extra)


def update(
    tx: optax.GradientTransformation, grads: Tree, state: Tree, params: Tree, **extra: Any
) -> tuple[Tree, Tree]:
    """Calls ``tx.update``, with the extra arguments if it takes any."""
    grads = handed(tx, grads)
    if own_transform(tx):
        return tx.update(grads, state, params, **extra)
    if isinstance(tx, optax.GradientTransformation):
        tx = optax.with_extra_args_support(tx)
    return host.in_turn(lambda state: tx.update(grads, state, params, **extra), state)


def own_transform(tx: optax.GradientTransformation) -> Transform | None:
    return tx.update.transform if isinstance(tx.update, _Update) else None


def handed(tx: optax.GradientTransformation, grads: Any) -> Any:
    """Returns the gradients in a form that ``tx`` takes."""
    if isinstance(grads, Pending) and not getattr(own_transform(tx), "takes_pending", False):
        return grads.settled()
    return grads


def rounds(tx: optax.GradientTransformation) -> bool:
    return (transform := own_transform(tx)) is not None and transform.rounds


def needs_whole(tx: optax.GradientTransformation) -> str | None:
    if transform := own_transform(tx):
        return transform.needs_whole
    name = getattr(tx.update, "__qualname__", type(tx).__name__).partition(".")[0]
    name = "a transformation" if name == "with_extra_args_support" else name
    return f"{name} is not of this library, and takes whole gradients"
