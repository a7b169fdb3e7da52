"""The loop over a stretch of one leaf, made from the same `Step` that the plain path runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._cpu.codegen import LANES, Emitter, UnsupportedError, Value, element, suffix, vector
from adam_jax._leaf import Arrays, Program, Step

_CACHE_LINE, _AHEAD = 64, 3072  # bytes

# XLA lays these out as LLVM does, which is not so of bool or of types smaller than a byte.
_FLOATS = frozenset(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))
_NUMBERS = _FLOATS | {np.dtype(np.uint32), np.dtype(np.int32)}
# A step writes these in one dtype, whatever it read.
_INTEGERS: dict[str, Any] = {"codes": {np.dtype(np.uint16)}, "residual": {np.dtype(np.int8)}}

Typed = tuple[tuple[str, np.dtype], ...]


def typed(arrays: Arrays) -> Typed:
    return tuple((name, x.dtype) for name, x in arrays.items())


class Signature(NamedTuple):
    """What decides a kernel's code. Shapes do not."""

    program: Program
    whole: bool  # False stops once the moments are stored
    k: np.dtype
    own: Typed
    arrays: Typed

    @property
    def results(self) -> tuple[str, ...]:
        if not self.whole:
            return self.program.stored
        return tuple(name for name, _ in self.arrays if name != self.program.read_only)

    def fits(self, k: Any, own: Arrays, ids: Sequence[int], leaves: list[Arrays]) -> bool:
        """Whether operands of these types hold just what the code reads and writes.

        The code itself checks nothing.
        """
        return (
            self.k in _FLOATS
            and all(dtype in _NUMBERS for _, dtype in self.own)
            and all(dtype in _INTEGERS.get(name, _FLOATS) for name, dtype in self.arrays)
            and (k.dtype, k.shape) == (self.k, (self.program.scalars.num_leaves,))
            and len(ids) == len(leaves)
            and typed(own) == self.own
            and all(x.ndim == 1 and 0 <= min(ids) <= max(ids) < x.size for x in own.values())
            and all(typed(arrays) == self.arrays for arrays in leaves)
            and all(len({x.shape for x in arrays.values()}) == 1 for arrays in leaves)
            and all(arrays["grad"].size < 2**32 for arrays in leaves)  # positions are uint32
        )


def _trace(signature: Signature) -> Any:
    program = signature.program

    def one_element(k: Any, own: Any, index: Any, arrays: Any) -> list[Any]:
        own = {name: x for (name, _), x in zip(signature.own, own, strict=True)}
        arrays = {name: x for (name, _), x in zip(signature.arrays, arrays, strict=True)}
        step = Step(program, k, own, index if own else None, arrays)
        results = step.run() if signature.whole else step.advance()
        return [results[name] for name in signature.results]

    def scalar(dtype: Any) -> Any:
        return jax.ShapeDtypeStruct((), dtype)

    return jax.make_jaxpr(one_element)(
        [scalar(signature.k)] * program.scalars.num_leaves,
        [scalar(dtype) for _, dtype in signature.own],
        scalar(np.uint32),
        [scalar(dtype) for _, dtype in signature.arrays],
    )


def source(signature: Signature) -> str:
    """Returns LLVM IR for ``@stretch``, which steps elements ``start`` to ``stop`` of one leaf.

    The call's operands are a task table, k, the per-leaf numbers, and then each leaf's arrays.
    ``place`` counts leaves within the call, and ``leaf`` within the whole state.
    """
    jaxpr, out = _trace(signature), Emitter(regroup=bool(signature.program.packing))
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

    k = data("%args", 1)
    numbers = [number(k, signature.k, i) for i in range(signature.program.scalars.num_leaves)]
    numbers += [number(data("%args", 2 + i), t, "%leaf") for i, (_, t) in enumerate(signature.own)]
    first, count = 2 + len(signature.own), len(signature.arrays)
    inputs = [(data("%args", first + i, count), t) for i, (_, t) in enumerate(signature.arrays)]
    outputs = [data("%rets", i, len(signature.results)) for i in range(len(signature.results))]
    lanes = Value("<" + ", ".join(f"i32 {i}" for i in range(LANES)) + ">", u32)

    def spread(integer: str) -> Value:
        return out.splat(out.line(f"trunc i64 {integer} to i32"), u32)

    def body(mask: str) -> None:
        # LLVM turns these into plain loads and stores where the mask is constant.
        loaded = []
        for base, dtype in inputs:
            load = f"{vector(dtype)} @llvm.masked.load.{suffix(dtype)}.p0"
            out.declarations.add(f"declare {load}(ptr, i32, {mask_type}, {vector(dtype)})")
            rest = f"i32 1, {mask}, {vector(dtype)} zeroinitializer"
            loaded.append(out.emit(f"call {load}(ptr {address(base, dtype, '%i')}, {rest})", dtype))
        results = out.run(jaxpr, [*numbers, out.ramp(spread("%i"), lanes), *loaded])
        for base, name, x in zip(outputs, signature.results, results, strict=True):
            if (name, x.dtype) not in signature.arrays:
                raise UnsupportedError(f"{name} comes out as {x.dtype}, unlike its buffer")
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
    for (base, dtype), (name, _) in zip(inputs, signature.arrays, strict=True):
        if not signature.own or (name == "param" and not signature.whole):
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
            "define internal void @stretch(ptr %args, ptr %rets, i64 %place, i64 %leaf, "
            "i64 %start, i64 %stop) noinline {\nentry:",
            *out.lines,
            "br label %done\ndone:\nret void\n}",
        ]
    )
