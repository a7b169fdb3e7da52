"""Moving a run to another storage, other schedules or other wrappers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax._base import hyper
from adam_jax._base.hyper import Hyper
from adam_jax._base.types import Number, Tree
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.state import ScheduledState
from adam_jax._engine.watch import locating
from adam_jax._numerics.arrays import is_key, is_narrow, is_trained
from adam_jax._rules.links import CountState
from adam_jax._storage import holds_moments
from adam_jax._tools.convert import correction, moments, parts
from adam_jax._tools.convert.moments import count_of
from adam_jax._tools.convert.parts import INJECTED, Part, arrays, copy, known
from adam_jax._weights.formats import CompensationState
from adam_jax._wrappers.average import AverageState
from adam_jax._wrappers.skip import SkipState


def convert_state(
    state: Tree,
    tx: optax.GradientTransformation,
    params: Tree,
    *,
    count: int | None = None,
    **old_rates: Number | None,
) -> Any:
    """Returns ``state`` as ``tx`` keeps it, sharing no memory with it.

    ``state`` comes from the same kind of optimizer, ours or Optax's, with any storage, rounding,
    schedules, chain and wrappers. A new schedule carries on from the step count, and any other new
    part starts as from ``init``. Counters, residuals, injected values and an average of the
    weights are dropped if ``tx`` keeps none, and so are the moments of a weight that it masks out.
    To lose anything else is an error. Each array is sharded like its source.

    Args:
        count: The steps taken so far, for a state that does not count them, as RMSProp's.
        old_rates: ``old_b1``, ``old_b2`` and so on: the number or schedule that a rate has been,
            if ``tx`` has another. The bias correction needs it, and the state does not hold it.

    >>> params = jnp.ones(3)
    >>> tx = adam_jax.adamw(storage="packed")
    >>> state = adam_jax.convert_state(optax.adamw(1e-3).init(params), tx, params)
    >>> type(state[0]).__name__
    'PackedState'
    """
    given = {name.removeprefix("old_"): x for name, x in old_rates.items() if x is not None}
    rates = {name: Hyper.rate(f"old_{name}").check(x) for name, x in given.items()}
    count = hyper.count("count", count) if count else count
    fresh = tx.init(params)
    conversion = _Conversion(parts.parts(state), parts.parts(fresh), tx, params, rates, count)
    if unknown := sorted(old_rates.keys() - {f"old_{name}" for name in conversion.rate_names}):
        raise TypeError(
            f"convert_state takes no {unknown[0]}. Pass old_ and the name of a rate of tx."
        )
    new = parts.map_parts(conversion.convert, fresh)
    conversion.check_nothing_is_lost()
    return new


def _is_counter(node: Tree) -> bool:
    return getattr(node, "_fields", None) == ("count",)


def _kind(part: Part) -> Any:
    if holds_moments(part.core):
        return frozenset(moments.weights(part))
    return INJECTED if isinstance(part.own, INJECTED) else type(part.core), part.labels


def _is_dispensable(old: Part) -> bool:
    """Whether leaving this part out of ``tx`` is all that it takes to drop it."""
    if isinstance(old.own, (*INJECTED, AverageState, CompensationState, SkipState)):
        return True
    leaves = jax.tree.leaves(old.core)
    return not any(jnp.ndim(x) or is_trained(x) or is_key(x) for x in leaves)


class _Conversion:
    """Fills each part of a fresh state from the old parts of its kind."""

    def __init__(
        self,
        olds: list[Part],
        news: list[Part],
        tx: optax.GradientTransformation,
        params: Tree,
        rates: dict,
        count: Any,
    ) -> None:
        self.olds, self.news, self.tx, self.params = olds, news, tx, params
        self.rates, self.given_count = rates, count
        self.done: list[Part] = []
        self.used: set[tuple] = set()

    def convert(self, new: Part) -> Any:
        old = self._twin(new)
        if holds_moments(new.core):
            own = self._moment_state(
                new, [old] if old else moments.sources(self.olds, self.news, new)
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
        masked_out = moments.masked_out(self.olds, self.news, self.params)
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
        counted = [x.core for x in olds if count_of(x.core) is not None]
        counts = [
            *(count_of(x) for x in counted if holds_moments(x)),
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
        if old and (count := count_of(old.core)) is not None:
            return copy(count, count_of(new.core), f"{old.name}.count")
        if isinstance(new.own, INJECTED):
            return self._count(new, needed=bool(parts.schedules(new.own)))
        optimizer = self._optimizer(new)
        # Without a correction or a schedule, it will only seed the rounding.
        seeds = optimizer is not None and not (
            optimizer.recipe.corrected or any(map(callable, optimizer.schedulable()))
        )
        return self._count(new, needed=not seeds)

    def _counter(self, new: Part, old: Part | None) -> Any:
        core = type(new.core)(self._own_count(new, old))
        if not isinstance(core, CountState):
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
        values, schedules = dict(new.own.hyperparams), dict(parts.schedules(new.own))
        had, followed = (old.own.hyperparams, parts.schedules(old.own)) if old else ({}, {})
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
        moments.check_same(olds, new)
        count = None if count_of(new.core) is None else self._own_count(new, olds[0])
        products, factors = self._corrected(new, olds, 0 if count is None else count)
        core = moments.convert(olds, factors, new.core, count)
        return ScheduledState(core, products) if products else core

    def _corrected(self, new: Part, olds: list[Part], count: Any) -> tuple[Any, list[Any]]:
        changes = [
            correction.Change(
                old, self.rates, parts.injected(self.olds, old), parts.injected(self.done, new)
            )
            for old in olds
        ]
        return correction.carry(changes, new, count, lambda: self._optimizer(new))

    @property
    def rate_names(self) -> set[str]:
        declared = (
            (x for part in self._optimizers for x in part.own.rule.hypers) if self.rates else ()
        )
        return {"b1", "b2", *(x.name for x in declared if x.is_rate)}

    def _optimizer(self, new: Part) -> Optimizer | None:
        return next((x.own for x in self._optimizers if x.holds(new)), None)

    @functools.cached_property
    def _optimizers(self) -> list[Part]:
        """Our optimizers in ``tx``, each with the place of its state."""
        with locating():
            outline = jax.tree.leaves_with_path(self.tx.init(self.params))
        return [Part(path, x) for path, x in outline if isinstance(x, Optimizer)]
