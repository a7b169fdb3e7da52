"""A formula as a function of single numbers, which XLA maps over a leaf.

XLA:GPU's time to fuse a leaf's step grows with the square of its operations, of which a step that
rounds has some 200. A map counts as one, and compiles to the same kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects.stablehlo import MapOp, return_
from jax.interpreters.batching import fancy_primitive_batchers
from jax.interpreters.mlir import lower_fun, register_lowering

from adam_jax._backends import late
from adam_jax._backends.prepared import WORD, as_dtype, unsigned
from adam_jax._leaf.formula import ELEMENT, Known, Node, Shape, evaluate, sources
from adam_jax._leaf.records import Leaf
from adam_jax._numerics.arrays import is_narrow


def _lower(ctx: Any, *operands: Any, function: Callable[..., Array]) -> Any:
    shape = ctx.avals_out[0].shape
    words = ir.RankedTensorType.get(shape, ir.IntegerType.get_unsigned(32))
    op = MapOp(words, operands, ir.DenseI64ArrayAttr.get(list(range(len(shape)))))
    types = (ir.RankedTensorType.get((), x.type.element_type) for x in operands)
    block = op.computation.blocks.append(*types)
    *given, made = (jax.typeof(np.zeros((), x.dtype)) for x in (*ctx.avals_in, *ctx.avals_out))
    with ir.InsertionPoint(block):
        inner = dataclasses.replace(ctx, avals_in=given, avals_out=[made])
        return_(lower_fun(function, multiple_results=False)(inner, *block.arguments))
    return op.results


def _batch(axis: object, operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> Any:
    return _map_p.bind(*late.batch_first(operands, dims), **params), 0


# The function returns a word. This is bound only while `late`'s primitive is lowered, and so needs
# no derivative.
_map_p = Primitive("adam_jax_map")
_map_p.def_abstract_eval(lambda *avals, function: avals[0].update(dtype=WORD, weak_type=False))
fancy_primitive_batchers[_map_p] = _batch
register_lowering(_map_p, _lower, cacheable=False)


def _words(results: Sequence[Node]) -> list[dict[Node, int]]:
    """Puts the results side by side in words, and gives each its first bit."""
    words: list[dict[Node, int]] = []
    used = 0
    for node in sorted(dict.fromkeys(results), key=lambda node: -node.dtype.itemsize):
        if not used:
            words.append({})
        words[-1][node], used = used, (used + 8 * node.dtype.itemsize) % 32
    return words


def _word(fields: dict[Node, int], needs: list[Node], *operands: Array) -> Array:
    known = {node: as_dtype(x, node.dtype) for node, x in zip(needs, operands, strict=True)}
    made = zip(evaluate(list(fields), known), fields.values(), strict=True)
    return functools.reduce(lax.bitwise_or, (unsigned(x).astype(WORD) << n for x, n in made))


def evaluated(wanted: Leaf, known: Known, shape: Shape) -> Leaf:
    """As `prepared.evaluated`. A map has one result, and LLVM finds what several have in common."""
    results = jax.tree.leaves(wanted)

    def operand(node: Node) -> Array:
        # A map's operands may not be floats of two widths.
        x = unsigned(known[node]) if is_narrow(known[node].dtype) else known[node]
        return x if node.level == ELEMENT else lax.broadcast(x, shape)

    # Each gets all operands: XLA writes a result in place only over an array that it reads.
    needs, made = sources(results), Known()
    for fields in _words(results):
        word = _map_p.bind(*map(operand, needs), function=functools.partial(_word, fields, needs))
        made |= {node: as_dtype(word >> n, node.dtype) for node, n in fields.items()}
    return wanted.each(made.get)
