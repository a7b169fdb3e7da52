"""Packed storage: which rules it holds, and each leaf's scales from step to step."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Moments, Rule, Slot
from adam_jax._numerics.arrays import filled_like
from adam_jax._numerics.elementwise import from_bits, positive, to_bits
from adam_jax._numerics.noise import Noise
from adam_jax._numerics.rates import CoarseRate
from adam_jax._storage.interface import (
    Arrays,
    Dtypes,
    OpenRows,
    Prepared,
    Side,
    Storage,
    has_adams_slots,
)
from adam_jax._storage.packed import rows
from adam_jax._storage.packed.word import LARGEST_MU, LAYOUTS, NU_EXPONENT, ONE

# Nearer to 1, mu's rounding noise outlives its signal, and a step's share of nu is lost in the
# float32 arithmetic before it is rounded.
_LARGEST = {"b1": 0.98, "b2": 0.99999}
_LARGEST_BOUND = 400.0
_MARGIN = 3.0  # room above the bound for both moments' rounding noise
_REMEDY = "Use nu_dtype='bfloat16' instead, with mu_dtype='bfloat16' if there is a mu."


@runtime_checkable
class Bounded(Protocol):
    """A rule whose mu is bounded by its nu, as Adam's is."""

    def nu_decay(self, k: Numbers) -> Array:
        """The factor by which nu shrinks at a zero gradient."""

    def mu_bound(self, k: Numbers) -> Array:
        """The largest ``|mu| / sqrt(nu)`` if these rates last, which may be infinite."""

    def needs_precision(self, hypers: Numbers, largest_bound: float) -> str | None:
        """Returns why a coarse mu with such a bound would not do, or None."""


class Packed(Storage):
    name, tables, elementwise, largest_gradient = "packed", ("mu_scale", "nu_scale"), True, 2.0**63

    def __init__(self, mu_power: int, nu_power: int) -> None:
        self.slots = Slot("mu", power=mu_power), Slot("nu", signed=False, power=nu_power)
        self.layout = LAYOUTS[mu_power, nu_power]
        self.state = self.layout.state

    @property
    def arrays(self) -> Mapping[str, DTypeLike]:  # type: ignore[override]
        return {self.layout.state._fields[1]: np.dtype(np.uint16)}

    @classmethod
    def bind(cls, rule: Rule, hypers: Numbers, dtypes: Dtypes) -> Self:
        kinds = [slot.kind for slot in rule.slots]
        fitting = (x for x in (cls(*p) for p in LAYOUTS) if [s.kind for s in x.slots] == kinds)
        storage = next(fitting, None)
        why: str | None = f"it keeps {[name for name, *_ in kinds]}, not Adam's bounded mu and nu"
        if storage and isinstance(rule, Bounded):
            why = rule.needs_precision(hypers, _LARGEST_BOUND)
        if why or not storage:
            raise ValueError(
                f'storage="packed" does not suit {type(rule).__name__}: {why}. {_REMEDY}'
            )
        cls.refuse_dtypes(dtypes)
        storage._check_rates({n: x for n, x in vars(hypers).items() if isinstance(x, float)})
        return storage

    def _check_rates(self, known: dict[str, float]) -> None:
        for name, limit in _LARGEST.items():
            if known.get(name, 0) > limit + 1e-7:
                raise ValueError(
                    f'{name}={known[name]} is too near 1 for storage="packed". Pass at most '
                    f'{limit}, or storage="float", whose moments may be bfloat16.'
                )
        if known.keys() >= _LARGEST.keys() and not self.layout.normalized:
            b1, b2, maximum = known["b1"], known["b2"], self.layout.maximum
            limit, written = (b2 * (1 + 1e-7), "b2") if maximum else (b2**0.5, "sqrt(b2)")
            if b1 >= limit and b1 > 0:
                raise ValueError(
                    f'b1={b1} and b2={b2} do not suit storage="packed": above b1 = {written}, mu '
                    'can outgrow nu without bound. Lower b1, raise b2, or use storage="float".'
                )

    @classmethod
    def recognise(cls, node: tuple) -> Self | None:
        return next((cls(*p) for p, layout in LAYOUTS.items() if type(node) is layout.state), None)

    def converts_from(self, other: Storage) -> bool:
        return has_adams_slots(self, other)

    def blank(self, path: str, weight: Array, first: tuple[ArrayLike, ...]) -> Arrays | None:
        super().blank(path, weight, first)
        zeros = all(isinstance(x, int | float) and x == 0 for x in first)
        return (filled_like(weight, 0, jnp.uint16),) if zeros else None

    def decode(self, stored: Arrays) -> Arrays:
        return self.layout.load(*stored)

    def read(self, stored: Arrays) -> Arrays:
        """NaN is in both moments, and a nonzero mu has a nonzero nu."""
        mu, nu = self.decode(stored)
        # A CPU reads a denormal as zero by itself, and a GPU does not.
        nu = jnp.where(stored[0] & NU_EXPONENT == 0, 0, nu)
        return mu + 0 * nu, jnp.where(mu == 0, nu, positive(nu))

    def encode(self, moments: Moments, old: Any, noise: Noise) -> Arrays:
        return (self.layout.store(moments.mu, moments.nu, old[1], old[2], noise),)

    def entries_for(self, moments: Moments, entries: Arrays) -> Arrays:
        mu, nu = moments
        unit = 1 if self.layout.normalized else nu if self.layout.maximum else jnp.sqrt(nu)
        ratio = jnp.abs(mu) / unit
        largest = jnp.max(jnp.where(ratio < _LARGEST_BOUND, ratio, 0), initial=0)
        return jnp.maximum(entries[0], largest * (1.25 / LARGEST_MU)), jnp.float32(1)

    def scalars(self, rule: Rule, h: Numbers) -> Numbers:
        # Numbers are refused when the optimizer is built. A traced rate can only spoil the step.
        for name in _LARGEST.keys() & vars(h).keys():
            rate = getattr(h, name)
            gain = jnp.where(rate.gain > 1 - _LARGEST[name] - 1e-7, rate.gain, jnp.nan)
            h = h.replace(**{name: rate._replace(gain=gain)})
        k = rule.scalars(h)
        # A long average of small terms has a relative variance of 0.09 from rounding, which makes
        # 1 / sqrt(nu) 3.5% too large. One of a few large terms has none. This is half way.
        inflated = k.b2.correction * (1 + 0.038 / (1 + 30 * jnp.maximum(k.b2.gain, 1 / h.t)))
        return k.replace(b1=CoarseRate(*k.b1), b2=CoarseRate(*k.b2._replace(correction=inflated)))

    def _mu_scale(self, bound: Array, nu_scale: Array) -> Array:
        """Returns the scale at which mu's codes reach ``bound``."""
        scale = ((lax.stop_gradient(bound) + _MARGIN) / LARGEST_MU).astype(jnp.float32)
        return scale * (jnp.ones_like(nu_scale) if self.layout.normalized else nu_scale**0.5)

    def _first_mu_scale(self, lasting: Array, nu_scale: Array) -> Array:
        return self._mu_scale(jnp.where(lasting <= _LARGEST_BOUND, lasting, 0), nu_scale)

    def first_tables(self, rule: Any, k: Numbers, leaves: int) -> Arrays:
        ones = jnp.ones(leaves, jnp.float32)
        return self._first_mu_scale(rule.mu_bound(k), ones), ones

    def _grown_bound(self, k: Numbers, mu_scale: Array, nu_scale: Array) -> Array:
        """Where the rates keep no bound, as early in a schedule of b2, the last one grows.

        Once the codes would be too coarse, it is NaN.
        """
        last = mu_scale / self._mu_scale(jnp.float32(1 - _MARGIN), nu_scale) - _MARGIN
        growth = k.b1.value / jnp.sqrt(jnp.maximum(self.layout.squared(k.b2.value), 1e-12))
        grown = growth * jnp.where(last > 0.01, last, 0) + 1
        return jnp.where((grown < 64) & (not self.layout.normalized), grown, jnp.nan)

    def prepare(
        self, rule: Any, k: Numbers, tables: Arrays, dense: np.ndarray, sparse: np.ndarray
    ) -> Prepared:
        decay, lasting = self.layout.squared(rule.nu_decay(k)), rule.mu_bound(k)
        # A state that was filled with zeros is a fresh one.
        nu_old = jnp.where(tables[1] == 0, 1, tables[1])
        mu_old = jnp.where(tables[0] == 0, self._first_mu_scale(lasting, nu_old), tables[0])
        # nu's scale takes the decay, and a power of two into [1, 2). A decayed nu thus stays on
        # the grid, and only what the gradient adds is rounded.
        decayed = from_bits(to_bits((nu_old * decay).astype(jnp.float32)) & 0x7FFFFF | ONE)
        nu_new, settled = jnp.where(dense, decayed, nu_old), lasting <= _LARGEST_BOUND
        bound = jnp.where(settled, lasting, self._grown_bound(k, mu_old, nu_old))
        wanted = self._mu_scale(bound, nu_new)
        # No scale is 0 here. But XLA:GPU writes a result only over an array that it is made from.
        mu_new = jnp.where(dense & (mu_old != 0), wanted, mu_old)
        if sparse.any():
            mu_new = jnp.where(sparse, rows.next_mu_scale(mu_old, wanted, settled), mu_new)
        nu_new = jnp.where(mu_new == mu_new, nu_new, jnp.nan)
        prepared = Prepared((mu_old, nu_old), (mu_new, nu_new), clock=to_bits(nu_old))
        return rows.prepare(prepared, decay, sparse) if sparse.any() else prepared

    def open_rows(
        self, table: Arrays, take: Callable[[Array], Array], grad: Array, side: Side
    ) -> OpenRows:
        return rows.opened(self.layout, table[0], take, grad, side)
