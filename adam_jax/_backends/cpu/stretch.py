"""The frame of ``@stretch``, which the handler calls for elements ``start`` to ``stop`` of a leaf.

``place`` counts leaves within the call. ``instance`` picks the scalars, and ``entry`` the per-leaf
numbers. Element ``i`` has the position ``i + shift``.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from adam_jax._backends.cpu.codegen import LANES, Emitter, Value, element, suffix, vector

_CACHE_LINE, _AHEAD = 64, 3072  # bytes
_U32, _MASK = np.dtype(np.uint32), vector(np.dtype(bool))
LANE_NUMBERS = Value("<" + ", ".join(f"i32 {i}" for i in range(LANES)) + ">", _U32)


class Stretch(Emitter):
    def data(self, buffers: str, first: int, per_leaf: int = 0) -> str:
        at = self.line(f"add i64 {self.line(f'mul i64 %place, {per_leaf}')}, {first}")
        return self.line(f"call ptr @data(ptr {buffers}, i64 {at})")

    def address(self, base: str, dtype: np.dtype, index: Any) -> str:
        return self.line(f"getelementptr {element(dtype)}, ptr {base}, i64 {index}")

    def number(self, base: str, dtype: np.dtype, index: Any) -> Value:
        at = self.address(base, dtype, index)
        return self.splat(self.line(f"load {element(dtype)}, ptr {at}"), dtype)

    def spread(self, integer: str) -> Value:
        return self.splat(self.line(f"trunc i64 {integer} to i32"), _U32)

    def grid(self) -> list[str]:
        """Returns this leaf's `Grid`, from the table of tasks."""
        table = self.data("%args", 0)

        def entry(row: Any, column: int) -> str:
            at = self.line(f"getelementptr %Row, ptr {table}, i64 {row}, i64 {column}")
            return self.line(f"load i64, ptr {at}")

        row = self.line(f"add i64 {entry(0, 4)}, %place")
        return [entry(row, column) for column in range(3)]

    # LLVM turns these into plain loads and stores where the mask is constant.
    def load(self, base: str, dtype: np.dtype, mask: str) -> Value:
        load = f"{vector(dtype)} @llvm.masked.load.{suffix(dtype)}.p0"
        self.declarations.add(f"declare {load}(ptr, i32, {_MASK}, {vector(dtype)})")
        rest = f"i32 1, {mask}, {vector(dtype)} zeroinitializer"
        return self.emit(f"call {load}(ptr {self.address(base, dtype, '%i')}, {rest})", dtype)

    def store(self, x: Value, base: str, mask: str) -> None:
        store, at = (
            f"void @llvm.masked.store.{suffix(x.dtype)}.p0",
            self.address(base, x.dtype, "%i"),
        )
        self.declarations.add(f"declare {store}({vector(x.dtype)}, ptr, i32, {_MASK})")
        self.lines.append(f"call {store}({x}, ptr {at}, i32 1, {mask})")

    @contextlib.contextmanager
    def rows(self, width: str | None) -> Iterator[str]:
        """Loops over the pieces ``%from`` to ``%to`` that lie in one row, and gives its number.

        Without a width, there is one piece.
        """
        self.lines += ["br label %row\nrow:", "%from = phi i64 [%start, %entry], [%to, %done]"]
        row, end = "0", "%stop"
        if width:
            row = self.line(f"udiv i64 %from, {width}")
            end = self.line(f"mul i64 {self.line(f'add i64 {row}, 1')}, {width}")
        is_last = self.line(f"icmp sge i64 {end}, %stop")
        self.lines.append(f"%to = select i1 {is_last}, i64 %stop, i64 {end}")
        yield row
        self.lines.append(f"br i1 {is_last}, label %out, label %row\nout:")

    def vectors(self, body: Callable[[str], None], prefetched: Sequence[tuple[str, Any]]) -> None:
        """Runs ``body(mask)`` on each vector of a piece, which starts at element ``%i``."""
        self.lines.append(f"""br label %test
test:
  %i = phi i64 [%from, %row], [%next, %full]
  %next = add i64 %i, {LANES}
  %fits = icmp sle i64 %next, %to
  br i1 %fits, label %full, label %rest
full:""")
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for base, dtype in prefetched:
            here = self.address(base, dtype, "%i")
            for offset in range(0, LANES * dtype.itemsize, _CACHE_LINE):
                ahead = self.line(f"getelementptr i8, ptr {here}, i64 {_AHEAD + offset}")
                self.lines.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")
        body(f"{_MASK} splat (i1 1)")
        self.lines.append("""br label %test
rest:
  %left = sub i64 %to, %i
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %partial, label %done
partial:""")
        body(str(self.op("lt", LANE_NUMBERS, self.spread("%left"))))
        self.lines.append("br label %done\ndone:")

    def function(self) -> str:
        head = (
            "define internal void @stretch(ptr %args, ptr %rets, i64 %place, i64 %instance, "
            "i64 %entry.at, i64 %start, i64 %stop, i64 %shift) noinline {\nentry:"
        )
        return "\n".join([*sorted(self.declarations), head, *self.lines, "ret void\n}"])
