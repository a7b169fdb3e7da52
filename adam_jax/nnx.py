"""`adam_jax.step` for Flax NNX. Importing this module needs Flax."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import adam_jax
from adam_jax._numerics.jaxprs import passed_on

__all__ = ["Optimizer"]


class Optimizer(nnx.Optimizer):
    """``nnx.Optimizer`` with the same variables, whose ``update`` is `adam_jax.step`.

    Args:
        state: What to start from in place of ``tx.init``'s state, such as the result of
            `adam_jax.convert_state`, `adam_jax.cast_weights` or `adam_jax.from_pytorch`.
    """

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        wrt: Any = nnx.Param,
        state: Any = None,
        **options: Any,
    ) -> None:
        start = tx if state is None else optax.GradientTransformation(lambda _: state, tx.update)
        super().__init__(model, start, wrt=wrt, **options)
        self.tx = tx

    def update(self, model: Any, grads: Any, /, **extra: Any) -> None:
        """Changes the model and the state in place. It makes no updates, and so returns none."""
        params, grads = (nnx.state(x, self.wrt, graph=self.graph) for x in (model, grads))
        params, grads, state, extra = nnx.as_pure((params, grads, self.opt_state, extra))
        self._take(model, *adam_jax.step(self.tx, params, grads, state, **extra))

    def _take(self, model: Any, params: Any, state: Any) -> None:
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1

    def value_and_step(
        self,
        model: Any,
        loss_fn: Callable[..., Any],
        /,
        *args: Any,
        has_aux: bool = False,
        micro_batches: int = 1,
        extra: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Returns ``loss_fn(model, *args, **kwargs)``, and updates as `adam_jax.value_and_step`.

        Other variables change as under ``nnx.value_and_grad``, also in the modules and
        ``nnx.Rngs`` among the arguments. Over micro-batches, what is added to a metric or an
        integer is summed, and any other variable gets its mean.
        """
        call = _Call(model, self.wrt, loss_fn, args, kwargs)
        changing = call.changing()
        if written := changing & call.own:
            if micro_batches != 1:
                raise ValueError(
                    f"The loss writes to the weight {min(written)[1:]}, as WeightNorm does, so "
                    f"micro_batches={micro_batches} would each have their own. Leave that out."
                )
            by_weights = nnx.DiffState(0, self.wrt)
            bound = functools.partial(call.of_objects, call.plain)
            both = nnx.value_and_grad(bound, argnums=by_weights, has_aux=has_aux)
            result, grads = both(*call.objects)
            self.update(model, grads, **extra or {})
            return result

        def loss(params: Any, *args: Any, **named: Any) -> Any:
            result, new = call.run(params, named.pop(_KEYS), call.rest, args, named)
            value, aux = result if has_aux else (result, None)
            return value, (aux, {path: new[path] for path in changing})

        train = adam_jax.value_and_step(self.tx, loss, has_aux=True, micro_batches=micro_batches)
        state, extra = nnx.as_pure((self.opt_state, extra))
        args, kwargs = call.plain
        (value, (aux, new)), params, state = train(
            call.params, state, *args, extra=extra, **kwargs, **{_KEYS: call.keys}
        )
        if micro_batches != 1:
            old = _variables(call.objects)
            new = {
                k: _joined(x, old.get(k)) for k, x in new.items() if not isinstance(x, nnx.RngKey)
            }
        nnx.update(call.objects, nnx.from_flat_state(new))
        self._take(model, params, state)
        return (value, aux) if has_aux else value


_KEYS = "the random streams' keys"  # as a keyword, which no loss can have


def _is_object(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _variables(objects: Any) -> dict[tuple, Any]:
    return dict(nnx.to_flat_state(nnx.state(objects)))


class _Call:
    """A loss and its arguments, as a pure function of the variables of all objects among them."""

    def __init__(self, model: Any, wrt: Any, loss_fn: Callable, args: tuple, kwargs: dict) -> None:
        self.loss_fn, self.given = loss_fn, (args, kwargs)
        self.objects = model, *filter(_is_object, jax.tree.leaves(self.given, _is_object))
        self.plain = jax.tree.map(
            lambda x: None if _is_object(x) else x, self.given, is_leaf=_is_object
        )
        self.params = nnx.as_pure(nnx.state(model, wrt))
        self.own = {(0, *path) for path, _ in nnx.to_flat_state(self.params)}
        parts: Any = nnx.split(self.objects, lambda path, _: path in self.own, nnx.RngKey, ...)
        self.outline, _, self.keys, self.rest = parts

    def of_objects(self, plain: tuple, model: Any, *others: Any) -> Any:
        rest = iter(others)
        args, kwargs = jax.tree.map(
            lambda old, x: next(rest) if _is_object(old) else x,
            self.given,
            plain,
            is_leaf=_is_object,
        )
        return self.loss_fn(model, *args, **kwargs)

    def run(self, params: Any, keys: Any, rest: Any, *plain: Any) -> tuple[Any, dict[tuple, Any]]:
        copies = nnx.merge(self.outline, nnx.State({0: params}), keys, rest, copy=True)
        return self.of_objects(plain, *copies), _variables(copies)

    def changing(self) -> set[tuple]:
        """Returns the variables that get other values. NNX's transforms write to all of them."""
        states: Any = nnx.State({0: self.params}), self.keys, self.rest
        paths = [
            k for state in states for k, x in nnx.to_flat_state(state) for _ in jax.tree.leaves(x)
        ]
        made: list[tuple] = []

        def values(*given: Any) -> list[Any]:
            new = self.run(*given, *self.plain)[1].items()
            made.extend(path for path, x in new for _ in jax.tree.leaves(x))
            return jax.tree.leaves([x for _, x in new])

        sources = passed_on(jax.make_jaxpr(values)(self.params, self.keys, self.rest))
        return {k for k, i in zip(made, sources, strict=True) if i is None or paths[i] != k}


def _joined(new: Any, old: Any) -> Any:
    """Returns one variable from those of the micro-batches."""

    def one(each: jax.Array, start: jax.Array | None = None) -> jax.Array:
        is_float = jnp.issubdtype(each.dtype, jnp.inexact)
        is_sum = jnp.issubdtype(each.dtype, jnp.integer) or isinstance(new, nnx.metrics.MetricState)
        if is_sum and start is not None:
            return start + (each - start).sum(0, each.dtype)
        return each.mean(0) if is_float else each[-1]

    is_alike = len({jax.tree.structure(old), jax.tree.structure(new)}) == 1
    return jax.tree.map(one, new, *[old] * is_alike)
