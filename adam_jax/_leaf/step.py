"""One leaf's step: decode, rule, encode, decay, learning rate, rounding of the weight.

Every back end runs `Step`, so it is the definition of each result.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adam_jax._base.rule import Moments, moments_type
from adam_jax._leaf.records import Leaf, Own, Program, Scalars
from adam_jax._numerics.elementwise import by_parts, clamp, finite_part, positive, square
from adam_jax._storage import trees
from adam_jax._storage.interface import Arrays


def compute_dtype(leaf: Leaf) -> jnp.dtype:
    """At least float32; float64 and complex stay as they are."""
    dtypes = (x.dtype for x in jax.tree.leaves(leaf))
    return jnp.result_type(jnp.float32, *(x for x in dtypes if x.kind in "fc" and x.itemsize > 2))


def _trust_ratio(update: Array, weight: Array) -> Array:
    """LAMB's ``|weight| / |update|``, or 1 where either is zero."""
    w, u = jnp.sum(square(weight)), jnp.sum(square(update))
    return jnp.where((w == 0) | (u == 0), 1, jnp.sqrt(positive(w)) / jnp.sqrt(positive(u)))


def _agrees(u: Array, g: Array) -> Array:
    return (u * g.conj()).real > 0


def unflattened(program: Program, scalars: Sequence[Array], own: Own | None) -> Scalars:
    """Returns one leaf's numbers."""
    return program.scalars.unflatten(
        [*own.scalars, *scalars[len(own.scalars) :]] if own else scalars
    )


class Step:
    """A program with its numbers. ``position`` is each element's, if ``leaf`` is not whole."""

    def __init__(
        self,
        program: Program,
        scalars: Sequence[Array],
        own: Own | None,
        position: Array | None,
        leaf: Leaf,
    ) -> None:
        self.program, self.leaf, self.dtype = program, leaf, compute_dtype(leaf)
        self.scalars, half = unflattened(program, scalars, own), len(leaf.scales) // 2
        self.before = (*leaf.scales[:half], *(own.before if own else ()))
        self.after = (*leaf.scales[half:], *(own.after if own else ()))
        self.noise: Any = own and own.seeds.noise(leaf.grad, position)
        self.weight: Any = None if leaf.weight is None else leaf.weight.astype(self.dtype)

    def _gradient(self) -> Array:
        g, slots = self.leaf.grad.astype(self.dtype), self.program.rule.slots
        g = g if self.scalars.factor is None else g * self.scalars.factor
        if not slots:
            return g
        # A square that overflowed would stop this weight for ever. Infinity is not cut down
        # with the rest: it becomes NaN, which no rule can turn back into a finite step.
        info, squared = jnp.finfo(self.dtype), any(slot.kind[2] > 1 for slot in slots)
        limit = 2.0 ** (info.maxexp // 2 - 1) if squared else float(info.max) / 2
        limit = min(limit, self.program.storage.largest_gradient)
        # With a plain 0, XLA:GPU would keep the zeros that an embedding's gradient starts from.
        return by_parts(lambda x: clamp(x, limit) + -0.0 * x, g)

    def _check(self, method: str, made: Any, is_tuple: bool = True) -> None:
        shape, names = self.leaf.grad.shape, [slot.name for slot in self.program.rule.slots]
        arrays = made if is_tuple and isinstance(made, tuple) else [made]
        shapes = [getattr(x, "shape", None) for x in arrays]
        if isinstance(made, tuple) != is_tuple or shapes != [shape] * (
            len(names) if is_tuple else 1
        ):
            want = f"a tuple with an array for {', '.join(names)}, each" if is_tuple else "an array"
            raise TypeError(f"{method} returned {made!r}. Return {want} of the shape {shape}.")

    def _load(self, stored: Arrays, entries: Arrays, decoded: Arrays | None = None) -> Moments:
        storage, slots = self.program.storage, self.program.rule.slots
        decoded = decoded or storage.decode((*stored, *entries))
        self._check(f"{type(storage).__name__}.decode", decoded)
        real = jnp.finfo(self.dtype).dtype
        return moments_type(slots)._make(
            x.astype(self.dtype) if slot.signed else x.real.astype(real)
            for slot, x in zip(slots, decoded, strict=True)
        )

    @contextlib.contextmanager
    def _rules_weight(self) -> Iterator[Any]:
        rule = self.program.rule
        try:
            yield self.weight if rule.reads_weight else None
        except (TypeError, ValueError, AttributeError) as error:
            if not rule.reads_weight and "None" in str(error):
                remedy = f"To use the weight, set reads_weight = True in {type(rule).__name__}."
                raise TypeError(f"{error}. {remedy}") from error
            raise

    def _exact(self) -> tuple[Moments, Arrays, Any]:
        """Returns the new moments before they are stored, as the arguments of `Storage.encode`."""
        rule, stored = self.program.rule, self.leaf.stored
        with self._rules_weight() as weight:
            new = rule.advance(
                self.scalars.k, self._gradient(), self._load(stored, self.before), weight
            )
        self._check(f"{type(rule).__name__}.advance", new)
        return moments_type(self.program.storage.slots)(*new), (*stored, *self.after), self.noise

    def advance(self) -> Arrays:
        """Returns the new moments, as they are stored."""
        return trees.encode(self.program.storage, *self._exact())

    def _direction(self, stored: Arrays, decoded: Arrays | None = None) -> Array:
        rule, g = self.program.rule, self._gradient()
        old = self._load(self.leaf.stored, self.before)
        new = self._load(stored, self.after, decoded)
        with self._rules_weight() as weight:
            u = rule.direction(self.scalars.k, g, old, new, weight)
        self._check(f"{type(rule).__name__}.direction", u, is_tuple=False)
        return u

    def agreement(self) -> Array:
        """Returns where the step goes with the gradient."""
        return _agrees(self._direction(self.advance()), self._gradient())

    def _cautious(self, u: Array) -> Array:
        """Drops the elements that go against the gradient, and keeps the leaf's mean step."""
        agrees = _agrees(u, self._gradient()).astype(u.real.dtype)
        share = self.scalars.share if self.program.knows_share else jnp.mean(agrees)
        return u * (agrees * (1 / jnp.maximum(share, 1e-3))).astype(u.dtype)

    def finish(self, stored: Arrays, decoded: Arrays | None = None) -> Leaf:
        """Returns the leaf's results, given the moments from `advance`."""
        program, leaf, u = self.program, self.leaf, self._direction(stored, decoded)
        u = self._cautious(u) if program.cautious else u
        _, step_size, decay, momentum, *_ = self.scalars
        # An infinite weight, as in a mask of logits, stays as it is: its decay would make it NaN.
        if program.trust:
            finite = finite_part(self.weight)
            u = u + decay * finite if program.decays else u
            u = step_size * _trust_ratio(u, finite) * u
        elif program.decays:
            u = step_size * u + decay * clamp(self.weight, float(jnp.finfo(leaf.weight.dtype).max))
        else:
            u = step_size * u
        trace = None
        if leaf.trace is not None:
            trace = u + momentum * leaf.trace.astype(self.dtype)
            u = u + momentum * trace if program.nesterov_trace else trace
            trace = trace.astype(leaf.trace.dtype)
        dtype = None if program.applies and leaf.residual is not None else leaf.grad.dtype
        moved = program.weights.move(leaf.weight, u, leaf.residual, self.noise, dtype)
        return program.written(Leaf(moved.update, moved.weight, stored, trace, moved.residual))

    def run(self) -> Leaf:
        storage, exact = self.program.storage, self._exact()
        decoded = None if self.program.rereads else storage.as_stored(*exact)
        return self.finish(trees.encode(storage, *exact), decoded)
