"""A loss, its gradient and the step in one function, so that no whole gradient has to exist."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax._base import hyper, names
from adam_jax._base.types import Tree
from adam_jax._engine import frozen, transform, watch
from adam_jax._engine.pending import Pending
from adam_jax._numerics.arrays import is_trained
from adam_jax._numerics.tracing import is_traced
from adam_jax._streams import batches
from adam_jax._streams.backward import Backward
from adam_jax._streams.graph import Graph
from adam_jax._streams.plan import Plan
from adam_jax._wrappers import checks, stepping

FEWEST_WEIGHTS = 1 << 18  # Below this, a loop costs time and there is no memory to gain.


def is_setting(path: tuple, x: Any) -> bool:
    """Whether a leaf is a function, an option or a module's Python float, as Equinox has them."""
    in_module = any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
    return not hasattr(x, "dtype") and (in_module or not isinstance(x, int | float | complex))


def _trained(params: Tree, state: Tree) -> list[bool]:
    """Tells which leaves to differentiate by. That is a setting too, if the state has it."""
    left_out, weights = frozen.in_state(state), names.leaves(params)
    kept = functools.cache(lambda: {names.ending(name, weights) for name in names.leaves(state)})
    return [
        is_trained(x) and name not in left_out and (not is_setting(path, x) or name in kept())
        for name, (path, x) in zip(weights, jax.tree.leaves_with_path(params), strict=True)
    ]


def _too_small(weights: Iterable[Any]) -> str | None:
    is_small = sum(getattr(x, "size", 1) for x in weights) < FEWEST_WEIGHTS
    return "the model is so small that this is faster" if is_small else None


@dataclasses.dataclass(frozen=True, eq=False)
class ValueAndStep:
    tx: optax.GradientTransformation
    loss_fn: Callable[..., Any]
    has_aux: bool
    micro_batches: int
    __name__ = "value_and_step"

    def __call__(
        self,
        params: Tree,
        state: Tree,
        *args: Any,
        extra: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        if not isinstance(extra, Mapping | None):
            raise TypeError(
                f"extra={extra!r} is no dict. That keyword is for the optimizer's further "
                "arguments, so give the loss's argument another name."
            )
        count, leaves = self.micro_batches, jax.tree.leaves(params)
        weights = dict(itertools.compress(enumerate(leaves), _trained(params, state)))
        parts = batches.cut(args, kwargs, count) if count > 1 else {}
        others: dict[int, Any] = {}  # what the function returns that is no array

        def loss(weights: dict[int, Array], parts: dict[int, Array]) -> Any:
            given, named = names.replaced((args, kwargs), parts)
            result = self.loss_fn(names.replaced(params, weights), *given, **named)
            if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"With has_aux=True, loss_fn has to return a pair (loss, aux), and it returned "
                    f"{result!r}. Return a pair, or leave has_aux out."
                )
            value = result[0] if self.has_aux else result
            flat, others[-1] = jax.tree.flatten(result)
            others.update({i: x for i, x in enumerate(flat) if not isinstance(x, Array)})
            share = value / count if count > 1 and isinstance(value, Array) else value
            return share, {i: x for i, x in enumerate(flat) if i not in others}

        gradient = jax.grad(loss, has_aux=True)
        reason = transform.needs_whole(self.tx) or _too_small(weights.values())
        is_early = not reason and any(map(is_traced, weights.values()))
        source = None
        if is_early or parts or watch.planning.is_on:
            one = jax.eval_shape(lambda: {i: x[0] for i, x in parts.items()})
            graph = Graph(lambda *x: gradient(*x)[::-1], weights, one)
            plan = Plan(graph, len(weights), count > 1, is_early)
            source, results = Backward.start(plan, count, jax.tree.leaves((weights, parts)))
            arrays, grads = graph.tree.unflatten([*results, *source.grads])
            watch.planning.report((source, list(weights), reason))
        else:
            grads, arrays = gradient(weights, {})
        tree = others.pop(-1)
        result = tree.unflatten(x for _, x in sorted((others | arrays).items()))
        if count > 1:
            result = (jnp.mean(result[0]), result[1]) if self.has_aux else jnp.mean(result)
        given = Pending(
            names.replaced(params, grads, keeps=False), source=source if is_early else None
        )
        return result, *stepping.step(self.tx, params, given, state, **extra or {})


def value_and_step(
    tx: optax.GradientTransformation,
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    micro_batches: int = 1,
) -> Callable[..., tuple[Any, Any, Any]]:
    """Returns ``train(params, state, *args, **kwargs) -> (loss, params, state)``.

    That is ``jax.value_and_grad(loss_fn)(params, *args, **kwargs)`` and then `step`, but each layer
    of a ``lax.scan`` is stepped inside the backward pass. Compile it with ``jax.jit``, and donate
    the weights and the state. If ``tx`` needs the gradient's norm, the backward pass runs twice.
    `footprint` tells which leaves have a whole gradient all the same, and why. The optimizer's
    further arguments go in the keyword ``extra``, as a dict.

    Args:
        has_aux: ``loss_fn`` returns ``(loss, aux)``, and that pair takes the loss's place.
        micro_batches: Cuts the first of ``args`` into this many parts along its first axis, and
            steps on the mean of their gradients, which is summed a layer at a time. A PRNG key is
            split. The loss is the mean, and each array of ``aux`` gets a first axis for the parts.

    >>> def loss_fn(layers, x):
    ...     return jax.lax.scan(lambda x, w: (x * w, None), x, layers)[0]
    >>> tx, layers = adam_jax.adam(0.1), jnp.array([1.0, 2.0, 3.0])
    >>> train = jax.jit(adam_jax.value_and_step(tx, loss_fn), donate_argnums=(0, 1))
    >>> loss, layers, state = train(layers, tx.init(layers), 1.0)
    >>> print(loss, f"{layers[2]:.4f}")
    6.0 2.9000
    """
    tx = checks.transformation(tx)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn={loss_fn!r} cannot be called. Pass a function of the weights.")
    return ValueAndStep(tx, loss_fn, has_aux, hyper.count("micro_batches", micro_batches))
