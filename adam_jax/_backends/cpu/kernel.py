"""The kernel as a back end: when it can run, when it pays, and the call to it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import register_lowering

from adam_jax._backends import late, surroundings, xla
from adam_jax._backends.cpu import handler, loop, tasks
from adam_jax._backends.cpu.loop import Signature
from adam_jax._backends.interface import Site
from adam_jax._leaf.probe import is_elementwise
from adam_jax._leaf.records import Group, Leaf

# Below this many weights XLA's own loops win: it can then compile a whole scan as one function.
_SMALLEST = 512
# XLA's compile time grows with the square of the number of aliased operands in one call.
_LEAVES_PER_CALL = 24
# A call needs all of its gradients at once. Kept small, XLA can free each as soon as it is made.
_WEIGHTS_PER_CALL = 1 << 18


def _only_advances(group: Group) -> bool:
    """Whether the kernel is to advance the moments, and XLA to compute the update.

    XLA does that in the caller's loop that applies it, so the update is never in memory. With a
    residual or a trace to write as well, it would keep more than the update there.
    """
    program, leaf = group.program, group.leaves[0]
    only_update = leaf.trace is None and leaf.residual is None
    return program.reduces or (only_update and not (program.applies or program.eager))


def _with_share(group: Group, i: int) -> Group:
    """Returns one leaf of a cautious group, after a pass that counts where its step agrees."""
    program, leaf = group.program, group.leaves[i]
    agrees = xla.agreement(program, group.scalars, group.own, group.ids[i], leaf).ravel()
    # XLA:CPU keeps what it sums in memory, so the first sums are of single bytes.
    rows = jnp.pad(agrees.astype(jnp.int8), (0, -agrees.size % 64)).reshape(-1, 64)
    share = rows.sum(1, jnp.int8).sum(dtype=jnp.uint32).astype(group.scalars.dtype) / max(
        agrees.size, 1
    )
    scalars = program.scalars.unflatten(list(group.scalars))._replace(share=share)
    numbers, structure = jax.tree.flatten(scalars)
    program = dataclasses.replace(program, knows_share=True, scalars=structure)
    vector = jnp.stack([x.astype(group.scalars.dtype) for x in numbers])
    return Group(program, group.ids[i : i + 1], vector, group.own, [leaf])


class Kernel:
    name = "kernel"

    def absence(self) -> str | None:
        return handler.obstacle()

    def obstacle(self, group: Group, site: Site | None) -> str | None:
        if site and not (site.is_alone and "cpu" in site.platforms):
            return "it runs on one CPU, and would gather what is spread over several devices"
        # This is asked again at lowering, because a jaxpr can be replayed on other types.
        if not loop.fits(group if site else jax.tree.map(jax.typeof, group)):
            return "its code does not fit the operands"
        if _only_advances(group) and not group.leaves[0].stored:
            return "there are no moments to advance"
        if site:
            return self.absence()
        return None if is_elementwise(group) else "the step needs more than one element at a time"

    def pays(self, group: Group, site: Site | None) -> bool:
        sizes = [leaf.grad.size for leaf in group.leaves]
        if not isinstance(sum(sizes), int) or sum(sizes) < _SMALLEST:
            return False
        # In a loop, a few float32 leaves stay in the cache, where two passes gain nothing.
        small = len(sizes) <= _LEAVES_PER_CALL and max(sizes) < _WEIGHTS_PER_CALL and not group.own
        return not (site and small and not site.is_outermost and _only_advances(group))

    def run(self, group: Group) -> list[Leaf]:
        if group.program.reduces and not group.program.trust:
            return [self.run(_with_share(group, i))[0] for i in range(len(group.ids))]
        signature = Signature.of(group, whole=not _only_advances(group))
        operands, tree = jax.tree.flatten(group)
        results = _kernel_p.bind(*operands, tree=tree, signature=signature)
        shaped = jax.tree.structure(list(map(signature.results, group.leaves)))
        new = jax.tree.unflatten(shaped, results)
        return new if signature.whole else xla.finish(group, new)


@functools.cache
def _target(signature: Signature) -> str:
    return handler.register(loop.source(signature))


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


def _lower(ctx: Any, *operands: Any, tree: Any, signature: Signature) -> list[Any]:
    target, numbered = _target(signature), tree.unflatten(range(len(operands)))
    shared, avals = jax.tree.leaves((numbered.scalars, numbered.own)), ctx.avals_in
    results: dict[int, Any] = {}  # by the operand that each replaces
    for batch in _batches([avals[leaf.grad].size for leaf in numbered.leaves]):
        leaves = [numbered.leaves[i] for i in batch]
        given = [*shared, *jax.tree.leaves(leaves)]
        sources = jax.tree.leaves(list(map(signature.results, leaves)))
        grads = [leaf.grad for leaf in leaves]
        aliases, fresh = {}, {}
        for result, source in enumerate(sources):
            if source in grads or surroundings.is_kept_by_caller(operands[source]):
                fresh[result] = avals[source].size * avals[source].dtype.itemsize
            else:
                aliases[1 + given.index(source)] = result
        ids = [numbered.ids[i] for i in batch]
        # As uint32 pairs, because JAX would narrow an int64 constant.
        table = tasks.task_table([avals[i].size for i in grads], ids, fresh).view(np.uint32)
        weights = [operands[leaf.weight] for leaf in leaves if leaf.weight is not None]
        # The kernel ignores these last operands: they only make it wait.
        after = [x for x in map(surroundings.last_product, weights) if x is not None]
        after_avals = [jax.typeof(np.empty(x.type.shape, np.uint32)) for x in after]
        context = dataclasses.replace(
            ctx,
            avals_in=[jax.typeof(table), *(avals[i] for i in given), *after_avals],
            avals_out=[avals[source] for source in sources],
        )
        lower = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
        constant = stablehlo.constant(ir.DenseElementsAttr.get(table.data, signless=False))
        made = lower(context, constant, *(operands[i] for i in given), *after)
        results |= zip(sources, made, strict=True)
    return [results[source] for source in sorted(results)]


def _abstract(*avals: Any, tree: Any, signature: Signature) -> list[Any]:
    return late.strong(jax.tree.leaves(list(map(signature.results, tree.unflatten(avals).leaves))))


# It is bound only while `late`'s primitive is lowered, and so needs no other rules.
_kernel_p = Primitive("adam_jax_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(_abstract)
register_lowering(_kernel_p, _lower, cacheable=False)
