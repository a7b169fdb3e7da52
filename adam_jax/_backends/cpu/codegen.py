"""Turns the jaxpr of a function of scalars into LLVM instructions on vectors."""

import itertools
import platform
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from adam_jax._backends.interface import UnsupportedError

IS_ARM = platform.machine() in ("aarch64", "arm64")
# Several registers wide: one step is a long chain, and independent copies of it hide the latency.
# With NEON's narrow registers, more than 16 lanes would spill.
LANES = 16 if IS_ARM else 64

# LLVM would call a library for bfloat16, so it travels as its bits.
_TYPES = {
    "bool": "i1",
    "float16": "half",
    "bfloat16": "i16",
    "float32": "float",
    "float64": "double",
}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}
# By primitive: the instruction or @intrinsic for floats, signed and unsigned integers.
_OPERATIONS = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv", None, None),
    "neg": ("fneg", None, None),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shift_left": (None, "shl", "shl"),
    "shift_right_logical": (None, "lshr", "lshr"),
    "shift_right_arithmetic": (None, "ashr", "ashr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "max": ("@maximum", "@smax", "@umax"),
    "min": ("@minimum", "@smin", "@umin"),
    "abs": ("@fabs", None, None),
    "sqrt": ("@sqrt", None, None),
    "floor": ("@floor", None, None),
    "copysign": ("@copysign", None, None),
    "roundeven": ("@roundeven", None, None),
}


class Value(NamedTuple):
    text: str
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{vector(self.dtype)} {self.text}"


def element(dtype: np.dtype) -> str:
    if dtype.kind in "iu":
        return f"i{8 * dtype.itemsize}"
    if dtype.name not in _TYPES:
        raise UnsupportedError(dtype.name)
    return _TYPES[dtype.name]


def vector(dtype: np.dtype) -> str:
    return f"<{LANES} x {element(dtype)}>"


def suffix(dtype: np.dtype) -> str:
    return f"v{LANES}{_SUFFIXES.get(element(dtype), element(dtype))}"


def constant(value: Any, dtype: Any) -> Value:
    dtype = np.dtype(dtype)
    if dtype.name == "bfloat16":
        raise UnsupportedError("a bfloat16 constant")
    value = np.asarray(value).astype(dtype).item()
    text = f"0x{struct.pack('>d', value).hex()}" if dtype.kind == "f" else str(int(value))
    return Value(f"splat ({element(dtype)} {text})", dtype)


class Emitter:
    """Collects instructions. Each primitive outside `_OPERATIONS` is a method ``_<name>``."""

    def __init__(self, guarded: bool) -> None:
        self._guarded = guarded  # Out of range, XLA saturates where LLVM's result is undefined.
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._names = itertools.count()
        self._ramps: dict[str, tuple[Value, Value]] = {}
        self._origins: dict[str, tuple[str, Value]] = {}  # how a value was made, and from what

    def line(self, instruction: str) -> str:
        name = f"%v{next(self._names)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit(self, instruction: str, dtype: Any) -> Value:
        return Value(self.line(instruction), np.dtype(dtype))

    def splat(self, scalar: str, dtype: np.dtype) -> Value:
        kind = vector(dtype)
        first = self.line(f"insertelement {kind} poison, {element(dtype)} {scalar}, i32 0")
        zeros = f"<{LANES} x i32> zeroinitializer"
        return self.emit(f"shufflevector {kind} {first}, {kind} poison, {zeros}", dtype)

    def ramp(self, start: Value, lanes: Value) -> Value:
        """Returns ``start + lanes``, integers of which only ``start`` changes along the loop.

        Sums and products go to the two parts apart, so an element's hash costs it one addition.
        """
        # freeze stops LLVM from putting the products together again.
        result = self.op("add", start, self.emit(f"freeze {lanes}", lanes.dtype))
        self._ramps[result.text] = start, lanes
        return result

    def op(self, name: str, x: Value, *rest: Any) -> Value:
        others = [y if isinstance(y, Value) else constant(y, x.dtype) for y in rest]
        kind = x.dtype.kind.replace("b", "u")
        code = _OPERATIONS[name]["fiu".index(kind)] if kind in "fiu" else None
        if code is None:
            raise UnsupportedError(f"{name} of {x.dtype}")
        if (
            name == "shift_left"
            and others == [constant(16, x.dtype)]
            and (narrow := self._origin(x, "zext"))
            and (narrow.dtype.itemsize, x.dtype.itemsize) == (2, 4)
        ):
            return self._to_high_half(narrow, x.dtype)
        if name in ("add", "mul") and x.text in self._ramps:
            start, lanes = self._ramps[x.text]
            lanes = self.op(name, lanes, *others) if name == "mul" else lanes
            return self.ramp(self.op(name, start, *others), lanes)
        if code[0] == "@":
            function = f"{vector(x.dtype)} @llvm.{code[1:]}.{suffix(x.dtype)}"
            types = ", ".join([vector(x.dtype)] * (1 + len(others)))
            self.declarations.add(f"declare {function}({types})")
            return self.emit(f"call {function}({', '.join(map(str, [x, *others]))})", x.dtype)
        operands = ", ".join([str(x), *(y.text for y in others)])
        result = self.emit(f"{code} {operands}", bool if "cmp" in code else x.dtype)
        if code == "lshr" and x.dtype.itemsize == 4 and others == [constant(16, x.dtype)]:
            self._origins[result.text] = "down", x
        return result

    def cast(self, how: str, x: Value, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if how == "trunc" and dtype.itemsize == 2 and (wide := self._origin(x, "down")):
            return self._from_high_half(wide, dtype)
        result = self.emit(f"{how} {x} to {vector(dtype)}", dtype)
        self._origins[result.text] = how, x
        return result

    # Moving 16 bits to or from the top of 32 is one shuffle, where LLVM would spend two or three.
    def _origin(self, x: Value, how: str) -> Value | None:
        made, source = self._origins.get(x.text, ("", None))
        return source if made == how else None

    def _to_high_half(self, x: Value, dtype: np.dtype) -> Value:
        if wide := self._origin(x, "high"):
            return Value(self.op("and", wide, -0x10000).text, dtype)
        order = ", ".join(f"i32 {LANES}, i32 {i}" for i in range(LANES))
        zeros = constant(0, np.uint16)
        halves = self.line(f"shufflevector {x}, {zeros}, <{2 * LANES} x i32> <{order}>")
        return self.emit(f"bitcast <{2 * LANES} x i16> {halves} to {vector(dtype)}", dtype)

    def _from_high_half(self, x: Value, dtype: np.dtype) -> Value:
        pairs = f"<{2 * LANES} x i16>"
        halves = self.line(f"bitcast {x} to {pairs}")
        order = ", ".join(f"i32 {2 * i + 1}" for i in range(LANES))
        shuffle = f"shufflevector {pairs} {halves}, {pairs} poison, <{LANES} x i32> <{order}>"
        result = self.emit(shuffle, dtype)
        self._origins[result.text] = "high", x
        return result

    def run(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """Emits a closed jaxpr's equations, and returns its results."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[var] = constant(value, var.aval.dtype)

        def read(var: Any) -> Value:
            aval = var.aval
            return constant(var.val, aval.dtype) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            name, args = eqn.primitive.name, [read(var) for var in eqn.invars]
            if name in ("jit", "custom_jvp_call"):
                results = self.run(eqn.params["jaxpr" if name == "jit" else "call_jaxpr"], args)
            elif name.startswith("shift") and self._guarded:
                results = [self._guarded_shift(name, *args)]
            elif name in _OPERATIONS:
                results = [self.op(name, *args)]
            elif hasattr(self, f"_{name}"):
                results = [getattr(self, f"_{name}")(*args, **eqn.params)]
            else:
                raise UnsupportedError(name)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _guarded_shift(self, name: str, x: Value, by: Value) -> Value:
        unsigned, last = Value(by.text, np.dtype(f"u{by.dtype.itemsize}")), 8 * x.dtype.itemsize - 1
        shifted = self.op(name, x, Value(self.op("min", unsigned, last).text, x.dtype))
        if name == "shift_right_arithmetic":
            return shifted
        return self._select_n(self.op("gt", unsigned, last), shifted, constant(0, x.dtype))

    def _select_n(self, which: Value, no: Value, yes: Value) -> Value:
        return self.emit(f"select {which}, {yes}, {no}", yes.dtype)

    def _clamp(self, low: Value, x: Value, high: Value) -> Value:
        return self.op("min", self.op("max", x, low), high)

    def _sign(self, x: Value) -> Value:
        one = self.op("copysign", constant(1, x.dtype), x)
        return self._select_n(self.op("gt", self.op("abs", x), 0), x, one)

    def _round(self, x: Value, rounding_method: Any) -> Value:
        if rounding_method.name != "TO_NEAREST_EVEN":
            raise UnsupportedError(rounding_method.name)
        return self.op("roundeven", x)

    def _atan(self, x: Value) -> Value:
        """atan(x) = pi/2 - atan(1/x), and Gauss's continued fraction on [0, 1]."""
        size = self.op("abs", x)
        steep = self.op("gt", size, 1)
        y = self._select_n(steep, size, self.op("div", constant(1, x.dtype), size))
        # The convergents of y / (1 + y^2 / (3 + 4 y^2 / (5 + ...))), as polynomials in y^2.
        poly = np.polynomial.Polynomial
        before, now = (poly([0]), poly([1])), (poly([1]), poly([1]))
        for n in range(1, 11 if x.dtype.itemsize == 4 else 22):
            terms = zip(now, before, strict=True)
            following = [(2 * n + 1) * a + poly([0, n * n]) * b for a, b in terms]
            before, now = now, (following[0], following[1])
        square, sums = self.op("mul", y, y), []
        for part in now:
            highest, *lower = part.coef[::-1] / part.coef[0]
            total = constant(highest, x.dtype)
            for coefficient in lower:
                total = self.op("add", self.op("mul", total, square), coefficient)
            sums.append(total)
        angle = self.op("mul", y, self.op("div", *sums))
        flipped = self.op("sub", constant(np.pi / 2, x.dtype), angle)
        return self.op("copysign", self._select_n(steep, angle, flipped), x)

    def _bitcast_convert_type(self, x: Value, new_dtype: Any) -> Value:
        # Under the same name, it keeps what is known of its origin.
        same = element(x.dtype) == element(new_dtype)
        return Value(x.text, np.dtype(new_dtype)) if same else self.cast("bitcast", x, new_dtype)

    def _convert_element_type(self, x: Value, new_dtype: Any, **_: Any) -> Value:
        old, new = x.dtype, np.dtype(new_dtype)
        if old == new:
            return x
        if old.name == "bfloat16":
            bits = self.op("shift_left", self.cast("zext", x, np.uint32), 16)
            return self._convert_element_type(self.cast("bitcast", bits, np.float32), new)
        if new.name == "bfloat16":
            x = self._convert_element_type(x, np.float32)
            bits = self.cast("bitcast", x, np.uint32)
            odd = self.op("and", self.op("shift_right_logical", bits, 16), 1)
            rounded = self.op("add", self.op("add", bits, 0x7FFF), odd)
            rounded = self._select_n(self.op("ne", x, x), rounded, constant(0x7FC00000, np.uint32))
            return self.cast("trunc", self.op("shift_right_logical", rounded, 16), new)
        if new.kind == "b" or (old.name, new.name) == ("float64", "float16"):
            raise UnsupportedError(f"{old} to {new}")
        wider, signed = new.itemsize > old.itemsize or old.kind == "b", old.kind == "i"
        if old.kind == "f" == new.kind:
            return self.cast("fpext" if wider else "fptrunc", x, new)
        if old.kind == "f":
            how = "fptosi" if new.kind == "i" else "fptoui"
            if not self._guarded:
                return self.cast(how, x, new)
            function = f"{vector(new)} @llvm.{how}.sat.{suffix(new)}.{suffix(old)}"
            self.declarations.add(f"declare {function}({vector(old)})")
            return self.emit(f"call {function}({x})", new)
        if new.kind == "f":
            return self.cast("sitofp" if signed else "uitofp", x, new)
        if element(old) == element(new):
            return Value(x.text, new)
        return self.cast("trunc" if not wider else "sext" if signed else "zext", x, new)
