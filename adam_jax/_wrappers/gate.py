"""Wrappers that run the optimizer inside them on some calls only."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from adam_jax._base import names, rows
from adam_jax._base.rows import is_none_or_rows, is_rows
from adam_jax._base.types import Tree
from adam_jax._engine import frozen, transform
from adam_jax._engine.pending import Pending
from adam_jax._engine.transform import Wrapper
from adam_jax._numerics.arrays import is_narrow, is_none, is_trained, reshard, zero_update
from adam_jax._numerics.tracing import is_traced
from adam_jax._wrappers import means, stepping, unused

# (whether to run, the inner state, gradients, a mean, extra arguments) -> (inner state, the mean).
# Where it is not None, the mean takes the gradients' place, and is cleared once it has been used.
Run = Callable[[Any, Any, Pending, Any, dict[str, Any]], tuple[Any, Any]]


def _like(x: Any, was: Any) -> Any:
    return reshard(jnp.asarray(x, jnp.result_type(was)), was) if is_trained(was) else x


def _when(due: Any, fn: Callable[[Any], Any], old: Tree, in_place: bool) -> Any:
    """Returns ``fn(old)`` in ``old``'s types if ``due``, and otherwise ``old`` itself."""
    tree: Any
    leaves, tree = jax.tree.flatten(old)
    moving = [isinstance(x, jax.Array | np.ndarray | np.generic) or is_trained(x) for x in leaves]

    def merge(arrays: list[Any]) -> Any:
        rest = iter(arrays)
        return tree.unflatten(next(rest) if m else x for m, x in zip(moving, leaves, strict=True))

    def run(arrays: list[Any]) -> list[Any]:
        new = [x for m, x in zip(moving, tree.flatten_up_to(fn(merge(arrays))), strict=True) if m]
        return [_like(x, was) for x, was in zip(new, arrays, strict=True)]

    arrays = [x for m, x in zip(moving, leaves, strict=True) if m]
    if not is_traced(due):
        return merge(run(arrays)) if due else old
    if not in_place:
        return merge(lax.cond(due, run, lambda x: x, arrays))
    # A loop's state stays where it is. Around a branch, XLA:CPU may copy it.
    start: Any = due, arrays
    return merge(lax.while_loop(lambda x: x[0], lambda x: (x[0] & False, run(x[1])), start)[1])


def _run(
    due: Any, call: Callable[..., Any], grads: Tree, old: tuple, in_place: bool
) -> tuple[Any, Any, Any]:
    """Runs ``call(grads, result, inner state)`` if ``due``. ``old`` is those two and the mean.

    The result is the weights if ``in_place``, and otherwise the updates.
    """

    def cleared(result: Tree, inner: Tree, mean: Tree) -> Any:
        if not in_place:
            return result, inner, optax.tree.zeros_like(mean)
        return result, inner, jax.tree.map(_cleared_after, mean, result, is_leaf=is_none)

    def keeping(grads: Tree, result: Tree, inner: Tree) -> Any:
        # Some of Optax's links erase the state of a leaf whose gradient is None.
        result, new = call(grads, result, inner)
        return result, jax.tree.map(lambda a, b: b if a is None else a, new, inner, is_leaf=is_none)

    def plain(old: Tree) -> Any:
        result, inner, mean = old
        result, inner = keeping(_given(grads, mean), result, inner)
        return cleared(result, inner, mean)

    used = None if old[2] is None else unused.absent(grads, old[2], old[0])
    if not (flags := jax.tree.leaves(used)):
        return _when(due, plain, old, in_place)

    def with_earlier_gradients(old: Tree) -> Any:
        # Which leaves were used is known only as the program runs, and None cannot wait for that.
        result, inner, mean = old
        given = _given(grads, mean)
        stepped = keeping(unused.filled(given, mean, used), result, inner)
        idle = keeping(given, result, inner)
        result = unused.choose(used, stepped[0], idle[0])
        return cleared(result, unused.choose_state(used, stepped[1], idle[1]), mean)

    late = jnp.stack(flags).any()
    old = _when(due & ~late, plain, old, in_place)
    return _when(due & late, with_earlier_gradients, old, in_place)


@dataclass(frozen=True, eq=False)
class Gate(Wrapper):
    """A subclass writes `advance` once, and gets ``update`` and ``step`` from it."""

    def check(self, state: Tree) -> None:
        """Refuses a state whose own fields do not fit."""
        raise NotImplementedError

    def advance(self, run: Run, given: Pending, state: Tree, params: Tree, extra: Any) -> Any:
        """Calls ``run`` once, and returns the new state."""
        raise NotImplementedError

    def _handed(self, given: Pending, grads: Tree, inner: Tree, params: Tree) -> Pending:
        if transform.own_transform(self.inner) is None:
            grads = frozen.filled(grads, frozen.in_state(inner), params)
        return given.on(grads)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        self.check(state)

        def run(due: Any, inner: Tree, given: Pending, mean: Tree, extra: Any) -> tuple[Tree, Tree]:
            nonlocal params

            def step(grads: Tree, weights: Tree, inner: Tree) -> Any:
                grads = self._handed(given, grads, inner, weights).reading(params, weights)
                return stepping.run(self.inner, weights, grads, inner, **extra)

            params, inner, mean = _run(due, step, given.grads, (params, inner, mean), in_place=True)
            return inner, mean

        state = self.advance(run, _as_floats(Pending.of(grads), params), state, params, extra)
        return params, state

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        first, updates = _as_floats(Pending.of(grads), params), None
        rows.refuse(first.grads)
        self.check(state)

        def run(due: Any, inner: Tree, given: Pending, mean: Tree, extra: Any) -> tuple[Tree, Tree]:
            nonlocal updates

            def inner_update(grads: Tree, inner: Tree) -> Any:
                grads = self._handed(given, grads, inner, params)
                return transform.update(self.inner, grads, inner, params, **extra)

            def update(grads: Tree, zeros: Tree, inner: Tree) -> Any:
                new, inner = inner_update(grads, inner)
                return jax.tree.map(_trained_or, grads, new, zeros, is_leaf=is_none), inner

            grads = Pending(first.grads, widens=first.widens).settled()
            like = params
            if params is None:
                like = names.merged(grads, _stand_ins(inner_update, given.grads, inner, mean))
            zeros = jax.tree.map(_no_update, grads, like, is_leaf=is_none)
            # Unlike a loop, a branch can be differentiated in reverse.
            updates, inner, mean = _run(due, update, given.grads, (zeros, inner, mean), False)
            return inner, mean

        state = self.advance(run, first, state, params, extra)
        return updates, state


def _stand_ins(update: Callable[..., Any], grads: Tree, inner: Tree, mean: Tree) -> Any:
    """Stands in for the weights: the gradients, and the mean where a float weight has none."""
    if mean is None or not jax.tree.leaves(used := unused.absent(grads, mean, mean)):
        return grads
    # Every mean is a float. Only the inner optimizer knows which weights are.
    updates, _ = jax.eval_shape(update, unused.filled(_given(grads, mean), mean, used), inner)
    return unused.filled(grads, mean, unused.absent(grads, mean, updates))


def _as_floats(given: Pending, params: Tree) -> Pending:
    """An integer gradient of a float weight is a gradient like any other."""

    def convert(grad: Any, weight: Any) -> Any:
        whole = isinstance(grad, int) or jnp.issubdtype(getattr(grad, "dtype", float), jnp.integer)
        return jnp.asarray(grad, float) if whole and is_trained(weight) else grad

    if params is None:
        return given
    return given.on(jax.tree.map(convert, given.grads, params, is_leaf=is_none_or_rows))


def _given(grads: Tree, mean: Tree) -> Any:
    def given(grad: Any, mean: Any) -> Any:
        is_sparse = is_rows(grad) and mean is not None
        return means.touched(mean) if is_sparse else _trained_or(grad, mean, grad)

    return grads if mean is None else jax.tree.map(given, grads, mean, is_leaf=is_none_or_rows)


def _cleared_after(mean: Tree, weight: Any) -> Any:
    if mean is None or not is_trained(weight):
        return mean
    # Zeros that wait for the new weight. Until then XLA can use this memory, for clipping say.
    weight = reshard(lax.optimization_barrier(weight), mean)
    # A NaN weight picks the other zero, which is as good: a window's first call ignores the sign.
    return jnp.where(weight == weight, jnp.zeros_like(mean), -jnp.zeros_like(mean))


def _trained_or(grad: Any, trained: Any, other: Any) -> Any:
    return trained if is_trained(grad) else other


def _no_update(grad: Any, weight: Any) -> Any:
    def zero(x: Any) -> Any:
        return zero_update(x) if hasattr(x, "dtype") or is_trained(x) else None

    # A wide weight's update is not cut to a 16-bit gradient's dtype, which would lose its decay.
    like_grad = is_trained(grad) and not is_narrow(jnp.result_type(grad))
    return jax.tree.map(zero, grad if like_grad else weight)
