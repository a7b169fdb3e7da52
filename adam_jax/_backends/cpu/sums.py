"""A kernel that reads a gradient once, and sums its squares by row and by column.

XLA:CPU would keep all the squares in memory, and take several times as long as the whole step.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._backends.cpu import handler, tasks, trial
from adam_jax._backends.cpu.codegen import IS_ARM, LANES, constant, vector
from adam_jax._backends.cpu.loop import FLOATS
from adam_jax._backends.cpu.stretch import Stretch
from adam_jax._backends.interface import UnsupportedError
from adam_jax._leaf.squares import Grid, Sums, is_grid

_F32 = np.dtype(np.float32)
# Each task has column sums of its own, which XLA then adds up.
_MOST_TASKS, _FEWEST_ROWS = 16, 64


def source(limit: float, dtype: np.dtype, wide: np.dtype) -> str:
    """Returns ``@stretch`` for whole rows of one matrix. Its instance is its place in the columns.

    The operands are the table, the gradient and a factor for each row.
    """
    out = Stretch(guarded=False)
    square = jax.make_jaxpr(Sums((), (), limit).square)(np.zeros((), dtype), np.zeros((), wide))
    grad, factors, by_row = out.data("%args", 1), out.data("%args", 2), out.data("%rets", 0)
    width, _, period = out.grid()
    first = out.address(out.data("%rets", 1), _F32, out.line(f"mul i64 %instance, {period}"))
    out.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
    size = out.line(f"mul i64 {period}, 4")
    out.lines.append(f"call void @llvm.memset.p0.i64(ptr {first}, i8 0, i64 {size}, i1 0)")
    total = out.line(f"alloca {vector(_F32)}")
    with out.rows(width) as row:
        factor = out.number(factors, wide, row)
        shift = out.line(f"sub i64 {out.line(f'urem i64 %from, {period}')}, %from")
        by_column = out.address(first, _F32, shift)
        out.lines.append(f"store {constant(0, _F32)}, ptr {total}")

        def body(mask: str) -> None:
            (x,) = out.run(square, [out.load(grad, dtype, mask), factor])
            out.store(out.op("add", out.load(by_column, _F32, mask), x), by_column, mask)
            more = out.op("add", out.emit(f"load {vector(_F32)}, ptr {total}", _F32), x)
            out.lines.append(f"store {more}, ptr {total}")

        out.vectors(body, prefetched=[(grad, dtype)])
        add = f"float @llvm.vector.reduce.fadd.v{LANES}f32"
        out.declarations.add(f"declare {add}(float, {vector(_F32)})")
        lanes = out.emit(f"load {vector(_F32)}, ptr {total}", _F32)
        made = out.line(f"call reassoc {add}(float 0.0, {lanes})")
        out.lines.append(f"store float {made}, ptr {out.address(by_row, _F32, row)}")
    return out.function()


@functools.cache
def _target(limit: float, dtype: np.dtype, wide: np.dtype) -> str:
    target = handler.register(source(limit, dtype, wide))
    if IS_ARM and not trial.sums_pass(functools.partial(_call, target), limit, dtype, wide):
        raise RuntimeError("on this processor, its sums differ from those of plain XLA")
    return target


def run(wanted: Sums, g: Array, factor: Array) -> list[Array]:
    # The code checks nothing.
    if not ({g.dtype, factor.dtype} <= FLOATS and is_grid(g.shape, wanted.rows, wanted.columns)):
        raise UnsupportedError("a gradient that is no grid of floats")
    return _call(_target(wanted.limit, g.dtype, factor.dtype), wanted, g, factor)


def _call(target: str, wanted: Sums, g: Array, factor: Array) -> list[Array]:
    grid = Grid.of(g.shape, wanted.rows, wanted.columns)
    matrices = g.size // (grid.height * grid.period)
    parts = max(min(math.ceil(_MOST_TASKS / matrices), grid.height // _FEWEST_ROWS), 1)
    edges = [n * grid.height // parts * grid.period for n in range(matrices * parts + 1)]
    pieces = [(0, 0, edges[n], stop, stop - edges[n], n) for n, stop in enumerate(edges[1:])]
    table = tasks.table(pieces, g.size, 0, [], [grid]).view(np.uint32)
    types = [jax.ShapeDtypeStruct(x, _F32) for x in (wanted.rows, (matrices, parts, grid.period))]
    by_row, by_part = jax.ffi.ffi_call(target, types)(
        table, g, jnp.broadcast_to(factor, wanted.rows)
    )
    by_column = functools.reduce(jnp.add, jnp.unstack(by_part, axis=1))
    return [by_row, by_column.reshape(wanted.columns)]
