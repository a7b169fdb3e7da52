"""A JAX primitive for a group's step, whose back end is chosen when it is lowered.

Its derivative and its batching are those of plain XLA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive

# By name, so that the loss of any one shows when this module loads, and not in a step.
from jax.interpreters.ad import Zero, primitive_jvps
from jax.interpreters.batching import fancy_primitive_batchers
from jax.interpreters.mlir import lower_fun, register_lowering

from adam_jax._backends import surroundings, xla
from adam_jax._backends.interface import Site
from adam_jax._leaf.records import Group, Leaf


class _Call(NamedTuple):
    tree: Any  # of the group
    choose: Callable[..., Any]
    option: str

    def flat(self, run: Callable[[Group], list[Leaf]], *operands: Array) -> list[Array]:
        return jax.tree.leaves(run(self.tree.unflatten(operands)))

    def plain(self, *operands: Array) -> list[Array]:
        return self.flat(xla.run, *operands)


def _written(group: Group) -> list[Leaf]:
    return list(map(group.program.written, group.leaves))


def strong(avals: Sequence[Any]) -> list[Any]:
    return [x.update(weak_type=False) if x.weak_type else x for x in avals]


def bind(group: Group, choose: Callable[..., Any], option: str) -> list[Leaf]:
    """``choose(option, the group's types, site, lower)`` calls ``lower`` on a back end's run."""
    operands, tree = jax.tree.flatten(group)
    results = _step_p.bind(*operands, call=_Call(tree, choose, option))
    return jax.tree.unflatten(jax.tree.structure(_written(group)), results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: _Call) -> Any:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, Zero)]

    def of_moving(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        return call.plain(*(given.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(axis: object, operands: Sequence[Array], dims: Sequence[Any], *, call: _Call) -> Any:
    if all(dim is None for dim in dims):
        results = _step_p.bind(*operands, call=call)
        return results, [None] * len(results)
    results = jax.vmap(call.plain, in_axes=tuple(dims))(*operands)
    return results, [0] * len(results)


def _lower(ctx: Any, *operands: Any, call: _Call) -> Any:
    def site() -> Site:
        # Only now is it known whether jit's in_shardings spread the work.
        module = ctx.module_context
        alone = getattr(module.axis_context, "num_devices", None) == 1
        alone &= not module.lowering_parameters.for_export
        return Site(tuple(module.platforms), alone, surroundings.is_outermost())

    def lower(run: Callable[[Group], list[Leaf]]) -> Any:
        return lower_fun(functools.partial(call.flat, run), multiple_results=True)(ctx, *operands)

    return call.choose(call.option, call.tree.unflatten(ctx.avals_in), site, lower)


_step_p = Primitive("adam_jax_step")
_step_p.multiple_results = True
_step_p.def_impl(lambda *operands, call: call.plain(*operands))
_step_p.def_abstract_eval(lambda *avals, call: strong(call.flat(_written, *avals)))
primitive_jvps[_step_p] = _jvp
fancy_primitive_batchers[_step_p] = _batch
# One rule serves all platforms: JAX 0.10 cannot export a choice between uncached rules.
register_lowering(_step_p, _lower, cacheable=False)
