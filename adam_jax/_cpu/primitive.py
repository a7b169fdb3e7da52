"""A JAX primitive that is the kernel on one CPU, and the plain path everywhere else."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

# By name, so that the loss of any one shows when this module loads, and not in a step.
from jax.interpreters.ad import Zero, primitive_jvps
from jax.interpreters.batching import fancy_primitive_batchers
from jax.interpreters.mlir import lower_fun, register_lowering

from adam_jax import _xla
from adam_jax._cpu import handler, loop, surroundings, tasks
from adam_jax._cpu.codegen import UnsupportedError
from adam_jax._leaf import Arrays, Program

# XLA's compile time grows with the square of the number of aliased operands in one call.
_LEAVES_PER_CALL = 24
# A call needs all of its gradients at once. Kept small, XLA can free each as soon as it is made.
_WEIGHTS_PER_CALL = 1 << 18


class Call(NamedTuple):
    """The primitive's operands are k, the per-leaf numbers, and then each leaf's arrays."""

    signature: loop.Signature
    ids: tuple[int, ...]
    forced: bool  # use the kernel even where XLA is expected to be faster, and raise if it fails

    def split(self, operands: Sequence[Any]) -> tuple[Any, Arrays, list[Arrays]]:
        rest = iter(operands[1:])
        own = {name: next(rest) for name, _ in self.signature.own}
        leaves = [{name: next(rest) for name, _ in self.signature.arrays} for _ in self.ids]
        return operands[0], own, leaves

    def results(self, leaves: list[Arrays]) -> list[Any]:
        names = self.signature.results
        return [arrays[name] for arrays in leaves for name in names]

    def plain(self, *operands: Array) -> list[Array]:
        k, own, leaves = self.split(operands)
        run = _xla.run if self.signature.whole else _xla.advance
        return self.results(run(self.signature.program, k, own, self.ids, leaves))

    def in_two_passes(self, *operands: Array) -> list[Array]:
        """The kernel advances the moments, and XLA computes the update.

        XLA does that in the caller's loop that applies it, so the update is never in memory.
        """
        program, (k, own, leaves) = self.signature.program, self.split(operands)
        stored: list[Arrays] = [{}] * len(leaves)
        if program.stored:
            stored = bind(program, False, k, own, self.ids, leaves, forced=self.forced)
        rest = zip(self.ids, leaves, stored, strict=True)
        return self.results([_xla.finish(program, k, own, *x) for x in rest])


def bind(
    program: Program,
    whole: bool,
    k: Array,
    own: Arrays,
    ids: tuple[int, ...],
    leaves: list[Arrays],
    forced: bool,
) -> list[Arrays]:
    """Steps the leaves through the primitive, or plainly if the kernel's code does not fit them."""

    def types(arrays: Arrays) -> Arrays:
        return {name: jax.typeof(x) for name, x in arrays.items()}

    k_type, own_types, leaf_types = jax.typeof(k), types(own), list(map(types, leaves))
    signature = loop.Signature(
        program, whole, k_type.dtype, loop.typed(own_types), loop.typed(leaf_types[0])
    )
    if not signature.fits(k_type, own_types, ids, leaf_types):
        return (_xla.run if whole else _xla.advance)(program, k, own, ids, leaves)
    arrays = [x for leaf in leaves for x in leaf.values()]
    results = iter(_step_p.bind(k, *own.values(), *arrays, call=Call(signature, ids, forced)))
    names = signature.results
    return [{name: next(results) for name in names} for _ in leaves]


def _abstract(*avals: Any, call: Call) -> list[Any]:
    return [
        x.update(weak_type=False) if x.weak_type else x for x in call.results(call.split(avals)[2])
    ]


def _jvp(primals: Any, tangents: Any, *, call: Call) -> Any:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, Zero)]

    def of_moving(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        return call.plain(*(given.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(axis: Any, operands: Any, dims: Any, *, call: Call) -> Any:
    if all(dim is None for dim in dims):
        results = _step_p.bind(*operands, call=call)
        return results, [None] * len(results)
    results = jax.vmap(call.plain, in_axes=tuple(dims))(*operands)
    return results, [0] * len(results)


@functools.cache
def _target(signature: loop.Signature) -> str | None:
    try:
        return handler.register(loop.source(signature))
    except UnsupportedError:
        return None


def _batches(sizes: list[int]) -> list[list[int]]:
    """Gives each large leaf a call of its own, and lets small ones share."""
    batches: list[list[int]] = [[]]
    total = 0
    for leaf in sorted(range(len(sizes)), key=lambda leaf: sizes[leaf] >= _WEIGHTS_PER_CALL):
        total += sizes[leaf]
        if batches[-1] and (total > _WEIGHTS_PER_CALL or len(batches[-1]) == _LEAVES_PER_CALL):
            batches.append([])
            total = sizes[leaf]
        batches[-1].append(leaf)
    return batches


def _needs_two_passes(signature: loop.Signature) -> bool:
    program = signature.program
    # With a residual or a trace to write as well, XLA would keep more than the update in memory.
    only_update = len(signature.results) == len(program.stored) + 1
    return program.trust or (only_update and not (program.applies or program.eager))


def _xla_alone_is_faster(call: Call, avals: Sequence[Any]) -> bool:
    """True of two passes in a loop over a few float32 leaves, which stay in the cache."""
    small = len(call.ids) <= _LEAVES_PER_CALL and max(x.size for x in avals) < _WEIGHTS_PER_CALL
    return small and not call.signature.own and not surroundings.is_outermost()


def _may_run(ctx: Any, call: Call) -> bool:
    # Only now is it known whether jit's in_shardings spread the work, which a kernel would gather.
    module = ctx.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1 and "cpu" in module.platforms
    if not alone or module.lowering_parameters.for_export or handler.obstacle():
        return False
    # Checked again, because a jaxpr can be replayed on operands of other types.
    k, own, leaves = call.split(ctx.avals_in)
    return call.signature.fits(k, own, call.ids, leaves)


def _lower(ctx: Any, *operands: Any, call: Call) -> Any:
    run, signature = call.plain, call.signature
    try:
        usable = _may_run(ctx, call)
        if usable and signature.whole and _needs_two_passes(signature):
            if call.forced or not _xla_alone_is_faster(call, ctx.avals_in):
                run = call.in_two_passes
        elif usable and (target := _target(signature)):
            return _call_kernel(ctx, operands, call, target)
    except Exception as error:
        if call.forced:
            raise handler.refusal(handler.describe(error)) from error
    return lower_fun(run, multiple_results=True)(ctx, *operands)


def _call_kernel(ctx: Any, operands: Sequence[Any], call: Call, target: str) -> list[Any]:
    signature = call.signature
    shared, width = 1 + len(signature.own), len(signature.arrays)
    names = [name for name, _ in signature.arrays]
    results: dict[int, list[Any]] = {}
    for batch in _batches([x.size for x in ctx.avals_in[shared::width]]):
        ids = [call.ids[leaf] for leaf in batch]
        part = [shared + leaf * width + i for leaf in batch for i in range(width)]
        values, avals = [operands[i] for i in part], [ctx.avals_in[i] for i in part]
        sources = [i * width + names.index(n) for i in range(len(ids)) for n in signature.results]
        aliases = {
            1 + shared + source: result
            for result, source in enumerate(sources)
            if names[source % width] != "grad"
            and not surroundings.is_kept_by_caller(values[source])
        }
        fresh = {
            result: avals[source].size * avals[source].dtype.itemsize
            for result, source in enumerate(sources)
            if 1 + shared + source not in aliases
        }
        # As uint32 pairs, because JAX would narrow an int64 constant.
        table = tasks.task_table([x.size for x in avals[::width]], ids, fresh).view(np.uint32)
        weights = values[names.index("param") :: width] if "param" in names else []
        # The kernel ignores these last operands: they only make it wait.
        after = [x for x in map(surroundings.last_product, weights) if x is not None]
        after_avals = [jax.typeof(np.empty(x.type.shape, np.uint32)) for x in after]
        context = dataclasses.replace(
            ctx,
            avals_in=[jax.typeof(table), *ctx.avals_in[:shared], *avals, *after_avals],
            avals_out=[avals[source] for source in sources],
        )
        lower = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
        constant = stablehlo.constant(ir.DenseElementsAttr.get(table.data, signless=False))
        made = iter(lower(context, constant, *operands[:shared], *values, *after))
        results |= {leaf: [next(made) for _ in signature.results] for leaf in batch}
    return [x for leaf in sorted(results) for x in results[leaf]]


_step_p = Primitive("adam_jax_step")
_step_p.multiple_results = True
_step_p.def_impl(lambda *operands, call: call.plain(*operands))
_step_p.def_abstract_eval(_abstract)
primitive_jvps[_step_p] = _jvp
fancy_primitive_batchers[_step_p] = _batch
# One rule serves all platforms: JAX 0.10 cannot export a choice between uncached rules.
register_lowering(_step_p, _lower, cacheable=False)
