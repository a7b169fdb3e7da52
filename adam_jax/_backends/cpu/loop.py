"""The loop over a stretch of one leaf, made from the same `Step` that the plain path runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._backends.cpu.codegen import LANES, Emitter, Value, element, suffix, vector
from adam_jax._backends.interface import UnsupportedError
from adam_jax._leaf import probe
from adam_jax._leaf.formula import Formula
from adam_jax._leaf.probe import Signature
from adam_jax._leaf.records import Group

_CACHE_LINE, _AHEAD = 64, 3072  # bytes

# XLA lays these out as LLVM does, which is not so of bool or of types smaller than a byte.
_FLOATS = frozenset(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))
_NUMBERS = _FLOATS | {np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4)}


def fits(group: Group) -> bool:
    """Whether operands of these types hold just what the code reads and writes.

    The code itself checks nothing.
    """
    program, ids, first = group.program, group.ids, probe.dtypes(group.leaves[0])
    storage, own = program.storage, jax.tree.leaves(group.own)
    structure: Any
    (arrays, structure), dtypes = jax.tree.flatten(group.leaves), jax.tree.leaves(first)
    batch = group.scalars.shape[: group.axes]
    floats = jax.tree.leaves((group.scalars.dtype, first.grad, first.weight, first.trace))
    return (
        set(floats) <= _FLOATS
        and {*first.stored, *(x.dtype for x in own)} <= _NUMBERS
        and len(first.stored) == len(storage.arrays)
        and all(map(storage.accepts, storage.arrays, first.stored))
        and first.residual is program.weights.residual_dtype
        and group.scalars.shape == (*batch, program.scalars.num_leaves)
        and all(x.shape[:-1] == batch and x.shape == own[0].shape != batch for x in own)
        and all(0 <= min(ids) <= max(ids) < x.shape[-1] for x in own[:1])
        and all(x.shape[: group.axes] == batch for x in arrays)
        and structure == jax.tree.structure([first] * len(ids))
        and [x.dtype for x in arrays] == dtypes * len(ids)
        and [x.shape for x in arrays] == [x.grad.shape for x in group.leaves for _ in dtypes]
        # Positions are uint32.
        and all(isinstance(x.grad.size, int) and x.grad.size < 2**32 for x in group.leaves)
    )


def source(signature: Signature) -> str:
    """Returns LLVM IR for ``@stretch``, which steps elements ``start`` to ``stop`` of one leaf.

    The call's operands are a task table, the scalars, the per-leaf numbers, and each leaf's arrays.
    ``place`` counts leaves within the call. ``instance`` picks the scalars, and ``entry`` the
    per-leaf numbers. Element ``i`` has the position ``i + shift``.
    """
    program, whole, scalars, own, leaf = signature
    jaxpr, out = signature.trace(), Emitter(guarded=not program.is_trusted)
    if program.is_built_in:
        jaxpr = jax.make_jaxpr(Formula(signature))(*(np.zeros((), x.dtype) for x in jaxpr.in_avals))
    tables, arrays, written = map(jax.tree.leaves, (own, leaf, signature.results(leaf)))
    u32, mask_type = np.dtype(np.uint32), vector(np.dtype(bool))

    def data(buffers: str, first: int, per_leaf: int = 0) -> str:
        at = out.line(f"add i64 {out.line(f'mul i64 %place, {per_leaf}')}, {first}")
        return out.line(f"call ptr @data(ptr {buffers}, i64 {at})")

    def address(base: str, dtype: np.dtype, index: Any) -> str:
        return out.line(f"getelementptr {element(dtype)}, ptr {base}, i64 {index}")

    def number(base: str, dtype: np.dtype, index: Any) -> Value:
        return out.splat(
            out.line(f"load {element(dtype)}, ptr {address(base, dtype, index)}"), dtype
        )

    count = program.scalars.num_leaves
    vector_of_scalars = address(data("%args", 1), scalars, out.line(f"mul i64 %instance, {count}"))
    numbers = [number(vector_of_scalars, scalars, i) for i in range(count)]
    numbers += [number(data("%args", 2 + i), dtype, "%entry.at") for i, dtype in enumerate(tables)]
    inputs = [(data("%args", 2 + len(tables) + i, len(arrays)), x) for i, x in enumerate(arrays)]
    outputs = [data("%rets", i, len(written)) for i in range(len(written))]
    lanes = Value("<" + ", ".join(f"i32 {i}" for i in range(LANES)) + ">", u32)

    def spread(integer: str) -> Value:
        return out.splat(out.line(f"trunc i64 {integer} to i32"), u32)

    def body(mask: str) -> None:
        # LLVM turns these into plain loads and stores where the mask is constant.
        loaded: list[Value] = []
        # The order of the loads decides which products LLVM fuses, and so a step's last bits.
        for base, dtype in reversed(inputs):
            load = f"{vector(dtype)} @llvm.masked.load.{suffix(dtype)}.p0"
            out.declarations.add(f"declare {load}(ptr, i32, {mask_type}, {vector(dtype)})")
            rest = f"i32 1, {mask}, {vector(dtype)} zeroinitializer"
            loaded.append(out.emit(f"call {load}(ptr {address(base, dtype, '%i')}, {rest})", dtype))
        position = out.ramp(spread(out.line("add i64 %i, %shift")), lanes)
        results = out.run(jaxpr, [*numbers, position, *reversed(loaded)])
        for base, dtype, x in zip(outputs, written, results, strict=True):
            if x.dtype != dtype:
                raise UnsupportedError(f"a result of {x.dtype} for a buffer of {dtype}")
            store = f"void @llvm.masked.store.{suffix(x.dtype)}.p0"
            out.declarations.add(f"declare {store}({vector(x.dtype)}, ptr, i32, {mask_type})")
            out.lines.append(
                f"call {store}({x}, ptr {address(base, x.dtype, '%i')}, i32 1, {mask})"
            )

    out.lines.append(f"""br label %test
test:
  %i = phi i64 [%start, %entry], [%next, %full]
  %next = add i64 %i, {LANES}
  %fits = icmp sle i64 %next, %stop
  br i1 %fits, label %full, label %rest
full:""")
    # The processor's own prefetching falls behind a loop that rounds, and beats ours otherwise.
    out.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
    unread = None if whole or leaf.weight is None or program.rule.reads_weight else 1
    for i, (base, dtype) in enumerate(inputs):
        if not own or i == unread:
            continue
        here = address(base, dtype, "%i")
        for offset in range(0, LANES * dtype.itemsize, _CACHE_LINE):
            ahead = out.line(f"getelementptr i8, ptr {here}, i64 {_AHEAD + offset}")
            out.lines.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")
    body(f"{mask_type} splat (i1 1)")
    out.lines.append("""br label %test
rest:
  %left = sub i64 %stop, %i
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %partial, label %done
partial:""")
    body(str(out.op("lt", lanes, spread("%left"))))
    return "\n".join(
        [
            *sorted(out.declarations),
            "define internal void @stretch(ptr %args, ptr %rets, i64 %place, i64 %instance, "
            "i64 %entry.at, i64 %start, i64 %stop, i64 %shift) noinline {\nentry:",
            *out.lines,
            "br label %done\ndone:\nret void\n}",
        ]
    )
