"""Gradient accumulation."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from adam_jax._base import hyper, masks, names, rows
from adam_jax._base.fields import CONVERT
from adam_jax._base.hyper import Hyper
from adam_jax._base.rows import Rows, is_none_or_rows, is_rows
from adam_jax._base.types import Number, Transformation, Tree
from adam_jax._engine import frozen
from adam_jax._engine.pending import Pending
from adam_jax._leaf.records import Leaf
from adam_jax._numerics.arrays import filled_like, is_narrow, is_trained, wide_dtype
from adam_jax._numerics.tracing import is_traced
from adam_jax._streams.backward import Backward
from adam_jax._streams.work import Leaves, Window, Work
from adam_jax._wrappers import checks, means
from adam_jax._wrappers.gate import Gate, Run

_WEIGHT = Hyper("weight", schedulable=False)
TOTAL, ROWS = "total_weight", "rows"  # the keys of what Optax's state has no field for


def own_fields(state: optax.MultiStepsState) -> dict[str, Any]:
    kept = state.skip_state if isinstance(state.skip_state, Mapping) else {}
    return {key: kept[key] for key in (TOTAL, ROWS) if key in kept}


def _length(every: Any, count: Any) -> Any:
    """Returns how many gradients the window after ``count`` steps has."""
    if not callable(every):
        return every
    length = hyper.scalar("every", every(count))
    if is_traced(length):
        return length
    return hyper.count(f"every({count})", np.ceil(float(length)))


@dataclass(frozen=True, eq=False)
class Accumulate(Gate):
    every: Any
    dtype: Any
    weighted: bool
    tables: tuple[tuple[str, int], ...]  # the option `rows`

    @property
    def needs_whole(self) -> str | None:
        return None

    def schedulable(self) -> list[Any]:
        return [self.every]

    def _zeros(self, weight: Any) -> jax.Array:
        if not is_trained(weight):
            return jnp.zeros(jnp.shape(weight), jnp.float32)
        is_wide = self.dtype is None or jnp.iscomplexobj(weight)
        return filled_like(weight, 0, wide_dtype(weight) if is_wide else self.dtype)

    def _rooms(self, params: Tree, left_out: frozenset[str]) -> dict[str, int]:
        """Returns, for each table whose rows are listed, how many a call may bring."""
        weights = names.leaves(params) if self.tables else {}
        rooms = {
            name: room
            for pattern, room in reversed(self.tables if weights else ())
            for name in masks.matching("A key of rows", [pattern], weights) - left_out
        }
        if flat := [name for name in rooms if not jnp.ndim(weights[name])]:
            raise ValueError(f"rows names {flat[0]}, which is one number. Name only tables.")
        return rooms

    def init(self, params: Tree) -> optax.MultiStepsState:
        inner, own = self.inner.init(params), dict[str, Any]()
        rooms = self._rooms(params, left_out := frozen.in_state(inner))
        if self.weighted:
            own[TOTAL] = jnp.zeros((), float)
        if self.tables:
            # As for `counts`, a number lets optax.tree_map_params pass the dict by.
            own[ROWS] = {
                names.key(name): means.empty_list(names.leaves(params)[name], self.every * room)
                for name, room in rooms.items()
            } or 0
        zeros = jax.tree.map(self._zeros, frozen.dropped(params, left_out | frozenset(rooms)))
        counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return optax.MultiStepsState(*counts, inner, zeros, own or ())

    def check(self, state: Tree) -> None:
        counters = dict.fromkeys(("mini_step", "gradient_step"), jnp.integer)
        checks.state(state, optax.MultiStepsState, **counters)
        own, wanted = own_fields(state), [TOTAL] * self.weighted + [ROWS] * bool(self.tables)
        if list(own) != wanted:
            raise ValueError(
                f"MultiStepsState.skip_state has {list(own)}, and this accumulate keeps {wanted} "
                f"there. {CONVERT}"
            )
        if self.weighted:
            checks.array(f"MultiStepsState.skip_state[{TOTAL!r}]", own[TOTAL], (), jnp.floating)

    def _weight(self, extra: dict[str, Any]) -> Any:
        if ((weight := extra.get("weight")) is not None) != self.weighted:
            raise TypeError(
                "accumulate has weighted=True, and got no weight. Pass one on each call."
                if self.weighted
                else "accumulate got a weight, and its state has no place for the window's total. "
                "Make it with weighted=True."
            )
        if weight is None:
            return None
        weight = jnp.asarray(_WEIGHT.check(weight), float)
        return jnp.where(weight >= 0, weight, jnp.nan)

    def _listed(self, grads: Tree, kept: Any, params: Tree, rooms: dict, call: means.Call) -> Any:
        """Returns the lists with this call's rows."""
        given, weights, lists = dict(names.listed(grads)), names.leaves(params), {}
        grad: Any
        for name, room in rooms.items():
            grad, key, table = given.get(name), names.key(name), weights[name]
            if is_rows(grad):
                rows.check(grad, jnp.shape(table), name.__str__)
            if grad is not None and not (is_rows(grad) and jnp.size(grad.indices) <= room):
                found = f"{jnp.size(grad.indices)} indices" if is_rows(grad) else "a dense gradient"
                raise ValueError(
                    f"accumulate has room for Rows of {room} indices for {name}, and got {found}. "
                    "Pass Rows to adam_jax.step, and their largest number in rows."
                )
            shape = (self.every * room, *jnp.shape(table)[1:])
            old: Any = kept.get(key, {}) if isinstance(kept, dict) else {}
            checks.array(f"{ROWS}[{key!r}]['indices']", old.get("indices"), shape[:1], jnp.integer)
            checks.array(f"{ROWS}[{key!r}]['values']", old.get("values"), shape, jnp.inexact)
            lists[key] = means.listed(grad, old, call, len(table), room)
        return lists

    def advance(self, run: Run, given: Pending, state: Tree, params: Tree, extra: Any) -> Any:
        seen, own, share = jnp.asarray(state.mini_step) + 1, own_fields(state), None
        ends = seen >= _length(self.every, state.gradient_step)
        due = ends = ends | _flag(extra["flush"]) if "flush" in extra else ends
        if (weight := self._weight(extra)) is not None:
            total = jnp.where(seen > 1, own[TOTAL], 0) + weight
            share, due = weight / jnp.where(total == 0, 1, total), ends & (total != 0)
            own[TOTAL], extra = jnp.where(ends, 0, total), extra | {"weight": total}
        call = means.Call(seen, jnp.asarray(state.gradient_step), share, given.factor)
        rooms = self._rooms(params, left_out := frozen.in_state(state))
        grads = frozen.dropped(given.grads, left_out | frozenset(rooms))
        checks.like_weights("MultiStepsState.acc_grads", state.acc_grads, grads, params, self.dtype)
        new = _added(grads, state.acc_grads, call, given.source)
        if rooms:
            own[ROWS] = lists = self._listed(given.grads, own[ROWS], params, rooms, call)

            tables = names.leaves(params)

            def as_rows(name: str, grad: Any) -> Any:
                if name not in rooms:
                    return grad
                return Rows(**lists[names.key(name)], padding_index=len(tables[name]))

            grads = names.mapped(as_rows, grads, gaps=True)
        window = Pending(grads, widens=self.dtype is not None)
        inner, new = run(due, state.inner_opt_state, window, new, extra)
        steps = jnp.where(due, optax.safe_increment(state.gradient_step), state.gradient_step)
        return optax.MultiStepsState(
            jnp.where(ends, 0, seen), steps, inner, new, own or state.skip_state
        )


def _flag(flush: Any) -> Any:
    if jnp.shape(flush) or not (
        isinstance(flush, bool) or getattr(flush, "dtype", None) == np.bool_
    ):
        raise ValueError(f"flush={flush!r} is no bool. Pass True or False, which may be traced.")
    return flush


def _added(grads: Tree, kept: Tree, call: means.Call, source: Backward | None) -> Tree:
    numbers, waiting = itertools.count(), Leaves()

    def add(path: tuple, g: Any, mean: Tree) -> Any:
        name = f"leaf {jax.tree_util.keystr(path)}"
        if is_rows(g):
            rows.check(g, mean.shape, name.__str__)
            return means.with_rows(g, mean, call, next(numbers))
        if not is_trained(g):
            return jax.tree.map(lambda mean: means.without(mean, call, next(numbers)), mean)
        if jnp.shape(g) != jnp.shape(mean):
            raise ValueError(
                f"The gradient of {name} has shape {jnp.shape(g)}, but its mean in acc_grads has "
                f"shape {jnp.shape(mean)}. Pass gradients and state that are shaped like the "
                "weights."
            )
        if source is None:
            return means.with_dense(g, mean, call, next(numbers))
        waiting[number := next(numbers)] = Leaf(g, None, (mean,))
        return number

    def run(leaves: Leaves, window: Window | None) -> Leaves:
        def one(number: int, leaf: Leaf) -> Leaf:
            start = window.starts(leaf.grad.size) if window else None
            return Leaf(
                None, None, (means.with_dense(leaf.grad, *leaf.stored, call, number, start),)
            )

        return {number: one(number, leaf) for number, leaf in leaves.items()}

    new = jax.tree.map_with_path(add, grads, kept, is_leaf=is_none_or_rows)
    if source is None:
        return new
    made = source.run(Work(waiting, run, lambda *_: None))
    return jax.tree.map(lambda x: made[x].stored[0] if isinstance(x, int) else x, new)


def _dtype(given: DTypeLike | None) -> Any:
    """Returns bfloat16, or None for the default."""
    for dtype in jnp.float32, jnp.bfloat16:
        if given is None or given in (dtype, np.dtype(dtype).name):
            return np.dtype(dtype) if is_narrow(dtype) else None
    raise ValueError(f"dtype={given!r} cannot hold a mean gradient. Pass 'bfloat16' or 'float32'.")


def accumulate(
    tx: optax.GradientTransformation,
    every: Number,
    *,
    weighted: bool = False,
    dtype: DTypeLike | None = None,
    rows: Mapping[str, int] | None = None,
) -> Transformation:
    """Averages ``every`` gradients, in float32 at least, and runs ``tx`` once on their mean.

    The other calls change neither the weights nor ``tx``'s state. A call with ``flush=True`` ends
    its window early. The state is that of ``optax.MultiSteps``; its ``mini_step`` is 0 after a
    window's last call. A gradient of None counts as zero, but ``tx`` gets None for a leaf that had
    no gradient in the whole window. From `Rows`, it gets the rows that any call touched.

    Args:
        every: A whole number, or a schedule of how many times ``tx`` has run.
        weighted: Each call then passes a ``weight``, such as its number of tokens, and the mean is
            weighted by those. A call of weight 0 adds nothing, and a window of them takes no step.
        dtype: "bfloat16" keeps the mean in 2 bytes a weight, rounded stochastically.
        rows: From patterns for tables that always get `Rows`, to the most indices in one call.
            These keep a list of rows, in place of a mean as large as the table.

    >>> tx = adam_jax.accumulate(optax.sgd(1.0), every=2, weighted=True)
    >>> w, state = adam_jax.step(tx, 0.0, 3.0, tx.init(0.0), weight=1)
    >>> print(w, f"{adam_jax.step(tx, w, -1.0, state, weight=9)[0]:.1f}")
    0.0 0.6
    """
    every = every if callable(every) else hyper.count("every", every)
    with jax.ensure_compile_time_eval():
        _length(every, jnp.zeros((), jnp.int32))  # Under jit, a schedule's values cannot be seen.
    if not isinstance(rows, Mapping | None) or (rows and not isinstance(every, int)):
        raise TypeError(
            f"rows={rows!r} has no fixed size with every={every!r}. Pass a dict such as "
            '{"embed": 4096}, and a whole number as every.'
        )
    masks.patterns("rows", list(rows or ()))
    tables = tuple((key, hyper.count(f"rows[{key!r}]", n)) for key, n in (rows or {}).items())
    return Accumulate(checks.transformation(tx), every, _dtype(dtype), weighted, tables).as_optax()
