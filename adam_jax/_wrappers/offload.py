"""Keeping an optimizer's state in host memory."""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from adam_jax._base import names
from adam_jax._base.fields import find
from adam_jax._base.types import Transformation, Tree
from adam_jax._engine import transform, watch
from adam_jax._engine.transform import Wrapper
from adam_jax._numerics.arrays import on_host
from adam_jax._streams.host import Queue
from adam_jax._wrappers import checks, stepping


def far(state: Tree, params: Tree) -> list[bool]:
    """Tells for each array of a state whether it belongs on the host.

    That is one with a number for each weight of a leaf, but not the mean of `accumulate`, which
    every call reads and writes.
    """
    sizes = {name: getattr(x, "size", 1) for name, x in names.listed(params)}
    windows = find(state, lambda x: isinstance(x, optax.MultiStepsState))
    near = {id(x) for _, window in windows for x in jax.tree.leaves(window.acc_grads)}

    def is_far(name: str, x: Any) -> bool:
        owner, size = names.ending(name, sizes), getattr(x, "size", 1)
        return owner is not None and 1 < size == sizes[owner] and id(x) not in near

    return [is_far(name, x) for name, x in names.leaves(state).items()]


def _sent(state: Tree, params: Tree, queue: Queue | None = None) -> Tree:
    def send(x: Any) -> Any:
        return queue.finished(on_host(queue.admitted(x))) if queue else on_host(x)

    leaves, tree = jax.tree.flatten(state)
    pairs = zip(leaves, far(state, params), strict=True)
    return jax.tree.unflatten(tree, [send(x) if is_far else x for x, is_far in pairs])


@dataclass(frozen=True, eq=False)
class Offload(Wrapper):
    """It only places the state. Whatever finds an array on the host moves it there and back."""

    def init(self, params: Tree) -> Tree:
        leaves = jax.tree.leaves(params)
        if watch.locating.is_on or all(getattr(x, "size", 1) < 2 for x in leaves):
            return self.inner.init(params)

        @jax.jit
        def start(arrays: dict[int, jax.Array]) -> Tree:
            traced = names.replaced(params, arrays)
            return _sent(self.inner.init(traced), traced, Queue())

        return start({i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)})

    def update(self, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        updates, state = transform.update(self.inner, grads, state, params, **extra)
        return updates, _sent(state, updates if params is None else params)

    def step(self, params: Tree, grads: Tree, state: Tree, **extra: Any) -> tuple[Tree, Tree]:
        params, state = stepping.run(self.inner, params, grads, state, **extra)
        return params, _sent(state, params)


def offload(tx: optax.GradientTransformation) -> Transformation:
    """Keeps the state of ``tx`` in ``pinned_host`` memory. The tree and the results are the same.

    Each array moves to the device and back for its step, a leaf or a layer at a time, and the next
    is fetched meanwhile. Counts, scales and the mean of `accumulate` stay on the device.

    >>> tx, w = adam_jax.offload(adam_jax.adam(0.1)), jnp.ones(4)
    >>> w, state = adam_jax.step(tx, w, w, tx.init(w))
    >>> print(w.round(4), state[0].mu.sharding.memory_kind)
    [0.9 0.9 0.9 0.9] pinned_host
    """
    return Offload(checks.transformation(tx)).as_optax()
