"""Moving a run to another storage, other schedules or other wrappers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax import _checks, _correction, _parts, _state
from adam_jax import _convert_moments as _moments
from adam_jax._average import AverageState
from adam_jax._optimizer import Optimizer, locating
from adam_jax._parts import INJECTED, Part, arrays, copy, known
from adam_jax._rounding import is_narrow
from adam_jax._skip import SkipState
from adam_jax._state import CompensationState, ScheduledState, holds_moments
from adam_jax._types import Number


def convert_state(
    state: Any,
    tx: Any,
    params: Any,
    *,
    old_b1: Number | None = None,
    old_b2: Number | None = None,
    count: int | None = None,
) -> Any:
    """Returns ``state`` as ``tx`` keeps it, sharing no memory with it.

    ``state`` comes from the same kind of optimizer, ours or Optax's, with any storage, rounding,
    schedules, chain and wrappers. A new schedule carries on from the step count, and any other new
    part starts as from ``init``. Counters, residuals, injected values and an average of the
    weights are dropped if ``tx`` keeps none, and so are the moments of a weight that it masks out.
    To lose anything else is an error. Each array is sharded like its source.

    Args:
        old_b1: The number or schedule that b1 has been, if ``tx`` has another. The bias correction
            needs it, and a state with a constant rate does not hold it. Likewise ``old_b2``.
        count: The steps taken so far, for a state that does not count them, as RMSProp's.

    >>> params = jnp.ones(3)
    >>> tx = adam_jax.adamw(storage="packed")
    >>> state = adam_jax.convert_state(optax.adamw(1e-3).init(params), tx, params)
    >>> type(state[0]).__name__
    'PackedState'
    """
    given = {"b1": old_b1, "b2": old_b2}
    rates = {name: _checks.number(name, x) for name, x in given.items() if x is not None}
    count = _checks.count("count", count) if count else count
    fresh = tx.init(params)
    conversion = _Conversion(_parts.parts(state), _parts.parts(fresh), tx, params, rates, count)
    new = _parts.map_parts(conversion.convert, fresh)
    conversion.check_nothing_is_lost()
    return new


def _is_counter(node: Any) -> bool:
    return getattr(node, "_fields", None) == ("count",)


def _kind(part: Part) -> Any:
    if holds_moments(part.core):
        return frozenset(_moments.weights(part))
    return INJECTED if isinstance(part.own, INJECTED) else type(part.core), part.labels


def _is_dispensable(old: Part) -> bool:
    """Whether leaving this part out of ``tx`` is all that it takes to drop it."""
    if isinstance(old.own, (*INJECTED, AverageState, CompensationState, SkipState)):
        return True
    leaves = jax.tree.leaves(old.core)
    return not any(jnp.ndim(x) or _state.is_trained(x) or _state.is_key(x) for x in leaves)


class _Conversion:
    """Fills each part of a fresh state from the old parts of its kind."""

    def __init__(
        self, olds: list[Part], news: list[Part], tx: Any, params: Any, rates: dict, count: Any
    ) -> None:
        self.olds, self.news, self.tx, self.params = olds, news, tx, params
        self.rates, self.given_count = rates, count
        self.done: list[Part] = []
        self.used: set[tuple] = set()

    def convert(self, new: Part) -> Any:
        old = self._twin(new)
        if holds_moments(new.core):
            own = self._moment_state(
                new, [old] if old else _moments.sources(self.olds, self.news, new)
            )
        elif isinstance(new.own, CompensationState):
            own = self._residual(new)
        elif isinstance(new.own, INJECTED):
            own = self._injected(new, old)
        elif _is_counter(new.core):
            own = self._counter(new, old)
        elif isinstance(new.own, optax.MultiStepsState):
            own = self._accumulator(new, old)
        else:
            own = copy(old.own, new.own, old.name) if old else new.own
        self.done.append(Part(new.path, own))
        return own

    def _twin(self, new: Part) -> Part | None:
        """Returns the old part in ``new``'s place among those of its kind, if as many are old."""
        kind = _kind(new)
        olds = [x for x in self.olds if _kind(x) == kind]
        paths = [x.path for x in self.news if _kind(x) == kind]
        if len(olds) != len(paths):
            return None
        self.used.add((old := olds[paths.index(new.path)]).path)
        return old

    def check_nothing_is_lost(self) -> None:
        masked_out = _moments.masked_out(self.olds, self.news, self.params)
        for old in self.olds:
            if old.path in self.used | masked_out:
                continue
            if isinstance(old.own, optax.MultiStepsState):
                if known(old.own.mini_step, "mini_step").any():
                    raise ValueError(
                        f"{old.name} holds the mean of {old.own.mini_step} gradients, which tx "
                        "would lose. Convert when mini_step is 0, or set it to 0 to drop them."
                    )
            elif not _is_dispensable(old):
                raise ValueError(
                    f"{old.name} is a {type(old.core).__name__}, which has no place of its own in "
                    "tx's state. Keep its link in tx or, to drop it, put None in its place."
                )

    def _count(self, near: Part, needed: bool) -> Any:
        """Returns the steps taken by the optimizer, in ``near``'s group if there are several."""
        olds = sorted(self.olds, key=lambda x: x.labels != near.labels)
        counted = [x.core for x in olds if "count" in getattr(x.core, "_fields", ())]
        counts = [
            *(x.count for x in counted if holds_moments(x)),
            *([] if self.given_count is None else [self.given_count]),
            *(x.count for x in counted if _is_counter(x)),
            *(x.own.gradient_step for x in olds if isinstance(x.own, optax.MultiStepsState)),
            *(x.count for x in counted if isinstance(x, INJECTED)),
        ]
        if needed and not counts:
            raise ValueError(
                f"tx needs the step count for its {near.name}, and the old state has none. "
                "Pass convert_state count, the number of steps taken so far."
            )
        return copy(counts[0] if counts else 0, np.int32(0), "The state's count")

    def _own_count(self, new: Part, old: Part | None) -> Any:
        if old and "count" in old.core._fields:
            return copy(old.core.count, new.core.count, f"{old.name}.count")
        if isinstance(new.own, INJECTED):
            return self._count(new, needed=bool(_parts.schedules(new.own)))
        optimizer = self._optimizer(new)
        # Without a correction or a schedule, it will only seed the rounding.
        seeds = optimizer is not None and not (
            optimizer.plan.corrected or any(map(callable, optimizer.schedulable()))
        )
        return self._count(new, needed=not seeds)

    def _counter(self, new: Part, old: Part | None) -> Any:
        core = type(new.core)(self._own_count(new, old))
        if not isinstance(core, _state.CountState):
            return core
        source = old or Part(new.path, core)
        products, factors = self._corrected(new, [source], core.count)
        if factors[0]:
            raise ValueError(
                f"{source.name} corrects moments that another link holds, so it cannot change to "
                "another constant rate. Pass the rate as optax.constant_schedule(...)."
            )
        return ScheduledState(core, products) if products else core

    def _accumulator(self, new: Part, old: Part | None) -> Any:
        if old is None:
            return new.own._replace(gradient_step=self._count(new, needed=False))
        # Optax's skip_state only tells about the latest call.
        return copy(old.own._replace(skip_state=new.own.skip_state), new.own, old.name)

    def _residual(self, new: Part) -> Any:
        # A weight that has changed its dtype gains or loses its residual.
        kept: dict[tuple, Any] = {}
        for old in self.olds:
            kept |= arrays(old.own) if isinstance(old.own, CompensationState) else {}
        return jax.tree.map_with_path(
            lambda path, x: copy(kept.get(path, x), x, f"state{jax.tree_util.keystr(path)}"),
            new.own,
        )

    def _injected(self, new: Part, old: Part | None) -> Any:
        count = self._own_count(new, old)
        values, schedules = dict(new.own.hyperparams), dict(_parts.schedules(new.own))
        had, followed = (old.own.hyperparams, _parts.schedules(old.own)) if old else ({}, {})
        for name in values.keys() & had.keys():
            # Optax's wrapper may have rounded it to the weights' dtype: b2 is then 1.
            is_rounded = is_narrow(jnp.result_type(had[name]))
            if not is_rounded and (name in schedules or name not in followed):
                values[name] = copy(had[name], values[name], f"hyperparams[{name!r}]")
        for name, fresh in schedules.items():
            if type(followed.get(name)) is type(fresh):
                schedules[name] = copy(followed[name], fresh, f"hyperparams_states[{name!r}]")
            elif _is_counter(fresh):
                schedules[name] = type(fresh)(jnp.copy(count))
        own = new.own._replace(count=count, hyperparams=values)
        return own._replace(hyperparams_states=schedules) if schedules else own

    def _moment_state(self, new: Part, olds: list[Part]) -> Any:
        if not olds:
            return new.own  # It has no weights.
        self.used |= {x.path for x in olds}
        _moments.check_same(olds, new)
        core = new.core
        if "count" in core._fields:
            core = core._replace(count=self._own_count(new, olds[0]))
        products, factors = self._corrected(new, olds, getattr(core, "count", 0))
        core = _moments.convert(olds, factors, core)
        return ScheduledState(core, products) if products else core

    def _corrected(self, new: Part, olds: list[Part], count: Any) -> tuple[Any, list[Any]]:
        changes = [
            _correction.Change(
                old, self.rates, _parts.injected(self.olds, old), _parts.injected(self.done, new)
            )
            for old in olds
        ]
        return _correction.carry(changes, new, count, lambda: self._optimizer(new))

    def _optimizer(self, new: Part) -> Optimizer | None:
        return next((x.own for x in self._optimizers if x.holds(new)), None)

    @functools.cached_property
    def _optimizers(self) -> list[Part]:
        """Our optimizers in ``tx``, each with the place of its state."""
        token = locating.set(True)
        try:
            outline = jax.tree.leaves_with_path(self.tx.init(self.params))
        finally:
            locating.reset(token)
        return [Part(path, x) for path, x in outline if isinstance(x, Optimizer)]
