"""One array's step: decode, rule, encode, decay, learning rate, rounding of the weight.

Every back end runs these two functions, so they are the definition of each result.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array

from adam_jax import _packed, _rounding, _rules, _weights
from adam_jax._rates import Rate
from adam_jax._rounding import (
    exact_cast,
    finite_part,
    is_narrow,
    round_stochastically,
    round_to_nearest,
)

# One leaf's arrays by role: "grad", "param", the stored moments, "trace" and "residual".
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Program:
    """What happens to an array. Every number is left out, so that changing one compiles nothing."""

    rule: _rules.Rule
    packing: str | None = None
    decays: bool = False
    trust: bool = False
    nesterov_trace: bool = False
    rounding: str = "nearest"  # of a 16-bit weight; or "update", of a wide one's 16-bit update
    applies: bool = False  # return the new weight, not the update
    eager: bool = False  # the update returns to Python, so it has to be written to memory
    scalars: Any = None  # the tree structure of k

    @property
    def stored(self) -> tuple[str, ...]:
        return ("codes",) if self.packing else self.rule.slots

    def field(self, role: str) -> str:
        """Returns the name that the state has for this one of a leaf's arrays."""
        return _packed.STATES[str(self.packing)]._fields[1] if role == "codes" else role

    @property
    def read_only(self) -> str:
        """The one array of a leaf that gets no new value."""
        return "grad" if self.applies else "param"


def compute_dtype(arrays: Arrays) -> Any:
    """At least float32; float64 and complex stay as they are."""
    wide = (x.dtype for x in arrays.values() if x.dtype.kind in "fc" and x.dtype.itemsize > 2)
    return jnp.result_type(jnp.float32, *wide)


def is_random(program: Program, arrays: Arrays) -> bool:
    weight = program.rounding != "nearest"
    return (
        weight or bool(program.packing) or any(is_narrow(arrays[s].dtype) for s in program.stored)
    )


class _CoarseRate(Rate):
    """Saves a multiplication where the moments are too coarse to show b's last digits."""

    def average(self, old: Array, new: Array) -> Array:
        return self.value * old + self.gain * new


class Step:
    """A program with its numbers: ``k`` for the whole tree and ``own`` for this leaf."""

    def __init__(self, program: Program, k: Any, own: Arrays, index: Any, arrays: Arrays) -> None:
        self.program, self.own, self.arrays = program, own, arrays
        named = program.scalars.unflatten(k)
        if program.packing:
            named = {n: _CoarseRate(*x) if isinstance(x, Rate) else x for n, x in named.items()}
        self.k = SimpleNamespace(**named)
        self.dtype = compute_dtype(arrays)
        if index is not None:
            self.noise = _rounding.Noise.of(index, own, arrays["grad"])

    def gradient(self) -> Array:
        g = self.arrays["grad"].astype(self.dtype)
        if not self.program.rule.slots:
            return g
        # A square that overflowed would stop this weight for ever. Infinity is not cut down
        # with the rest: it becomes NaN, which no rule can turn back into a finite step.
        info, squared = jnp.finfo(self.dtype), self.program.rule.squares or self.program.packing
        limit = 2.0 ** (info.maxexp // 2 - 1) if squared else float(info.max) / 2
        if self.program.packing:
            limit = min(limit, 2.0**63)
        return _rules.by_parts(lambda x: _rules.clamp(x, limit) + 0 * x, g)

    def load(self, stored: Arrays, when: str) -> _rules.Moments:
        real = jnp.finfo(self.dtype).dtype
        if self.program.packing:
            scales = self.own[f"mu_scale_{when}"], self.own[f"nu_scale_{when}"]
            moments = _packed.load(self.program.packing, stored["codes"], *scales)
            return tuple(x.astype(real) for x in moments)
        return tuple(
            stored[s].astype(self.dtype) if s == "mu" else stored[s].real.astype(real)
            for s in self.program.stored
        )

    def advance(self) -> Arrays:
        """Returns the new moments, as they are stored."""
        program = self.program
        new = program.rule.advance(self.k, self.gradient(), *self.load(self.arrays, "old"))
        if program.packing:
            scales = self.own["mu_scale_new"], self.own["nu_scale_new"]
            return {"codes": _packed.encode(program.packing, new[0], new[1], *scales, self.noise)}
        return {s: self._store(s, x) for s, x in zip(program.stored, new, strict=True)}

    def _store(self, slot: str, x: Array) -> Array:
        dtype = self.arrays[slot].dtype
        if not is_narrow(dtype):
            return x.astype(dtype)
        x = x.astype(jnp.float32)
        # A maximum would keep the upward roundings and creep. It never decays, so cannot stall.
        if slot == "nu_max":
            return exact_cast(round_to_nearest(x, dtype), dtype)
        noise = self.noise.mixed(self.arrays[slot])
        return exact_cast(round_stochastically(x, dtype, noise, slot), dtype)

    def finish(self, stored: Arrays) -> Arrays:
        """Returns the update (as "grad") or the new weight, given the moments from `advance`."""
        program, k, arrays, out = self.program, self.k, self.arrays, {}
        old, new = self.load(arrays, "old"), self.load(stored, "new")
        u = program.rule.direction(k, self.gradient(), old, new)
        weight: Any = arrays["param"].astype(self.dtype) if "param" in arrays else None
        # An infinite weight, as in a mask of logits, stays as it is: its decay would make it NaN.
        if program.trust:
            finite = finite_part(weight)
            u = u + k.decay * finite if program.decays else u
            u = k.step_size * _rules.trust_ratio(u, finite) * u
        elif program.decays:
            largest = float(jnp.finfo(arrays["param"].dtype).max)
            u = k.step_size * u + k.decay * _rules.clamp(weight, largest)
        else:
            u = k.step_size * u
        if "trace" in arrays:
            trace = u + k.momentum * arrays["trace"].astype(self.dtype)
            u = u + k.momentum * trace if program.nesterov_trace else trace
            out["trace"] = trace.astype(arrays["trace"].dtype)
        dtype = arrays["grad"].dtype
        if program.rounding == "update":
            u = round_stochastically(u.astype(jnp.float32), dtype, self.noise, "weight")
            return out | {"grad": exact_cast(u, dtype)}
        if program.rounding != "nearest":
            residual = arrays.get("residual")
            moved = _weights.move(program.rounding, arrays["param"], u, residual, self.noise, dtype)
            out |= {} if residual is None else {"residual": moved.residual}
            return out | ({"param": moved.weight} if program.applies else {"grad": moved.update})
        if not program.applies:
            return out | {"grad": u.astype(dtype)}
        if is_narrow(arrays["param"].dtype):
            u = u.astype(dtype).astype(self.dtype)  # as `update` would return it
        return out | {"param": (weight + u).astype(arrays["param"].dtype)}

    def run(self) -> Arrays:
        stored = self.advance()
        return stored | self.finish(stored)
