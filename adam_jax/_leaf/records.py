"""What a step is given: a program, its numbers, and leaves."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adam_jax._base.numbers import Numbers
from adam_jax._base.rule import Rule
from adam_jax._numerics.noise import Seeds
from adam_jax._storage.interface import Arrays, Storage
from adam_jax._weights.formats import WeightFormat


class Leaf(NamedTuple):
    """One weight's arrays; or, in the same places, its trees, lists, names or dtypes.

    What a step does not have is None. In its result, ``grad`` is the update.
    """

    grad: Any
    weight: Any
    stored: tuple[Any, ...]  # the storage's arrays
    trace: Any = None  # RMSProp's momentum
    residual: Any = None  # the weight format's array
    # Inside a back end, the storage's scales are here: the old, and then the new. They broadcast
    # against the others, as a row's and a column's in turn.
    scales: tuple[Any, ...] = ()

    def each(self, fn: Callable[..., Any], *others: "Leaf") -> "Leaf":
        """Maps ``fn`` over what is not None, and over the same places in ``others``."""
        grad, weight, stored, trace, residual, scales = zip(self, *others, strict=True)
        return Leaf(
            None if self.grad is None else fn(*grad),
            None if self.weight is None else fn(*weight),
            tuple(map(fn, *stored)),
            None if self.trace is None else fn(*trace),
            None if self.residual is None else fn(*residual),
            tuple(map(fn, *scales)),
        )


class Scalars(NamedTuple):
    """The numbers that all leaves share in one step."""

    k: Numbers
    step_size: Array
    decay: Any  # None unless the program decays
    momentum: Any  # None without a trace
    factor: Any = None  # on the gradient, from clipping or loss scaling
    share: Any = None  # of a cautious step that agrees with the gradient, if that is known


class Own(NamedTuple):
    """The numbers that each leaf has for itself, as vectors over all leaves or as one leaf's."""

    seeds: Seeds
    before: Arrays  # the storage's tables
    after: Arrays
    scalars: Arrays = ()  # the first of `Scalars`, where each leaf has a count of its own

    def at(self, leaf: ArrayLike) -> "Own":
        return jax.tree.map(lambda x: x[leaf], self)


@dataclasses.dataclass(frozen=True)
class Program:
    """What happens to a leaf. Every number is left out, so that changing one compiles nothing."""

    rule: Rule
    storage: Storage
    weights: WeightFormat
    decays: bool = False
    trust: bool = False  # LAMB's ratio
    cautious: bool = False
    knows_share: bool = False
    nesterov_trace: bool = False
    applies: bool = False  # return the new weight, not the update
    eager: bool = False  # the update returns to Python, so it has to be written to memory
    rereads: bool = False  # the step has to depend on the new moments only through their arrays
    scalars: Any = None  # the tree structure of `Scalars`

    @property
    def reduces(self) -> bool:
        """Whether the step, once the moments are stored, needs a sum over the whole leaf."""
        return self.trust or (self.cautious and not self.knows_share)

    @property
    def is_trusted(self) -> bool:
        """Whether its rule and storage promise to be `elementwise`."""
        return self.rule.elementwise and self.storage.elementwise

    @property
    def is_built_in(self) -> bool:
        """Whether the library wrote both, and so knows all that they compute."""
        return all(type(x).__module__.startswith("adam_jax.") for x in (self.rule, self.storage))

    @property
    def reads_weight(self) -> bool:
        return self.decays or self.trust or self.rule.reads_weight

    def written(self, leaf: Leaf) -> Leaf:
        """Leaves out the arrays that get no new value."""
        leaf = leaf._replace(scales=())
        return leaf._replace(grad=None) if self.applies else leaf._replace(weight=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Group:
    """Leaves that share a program, its numbers and their dtypes."""

    program: Program = dataclasses.field(metadata={"static": True})
    ids: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # their places in `own`
    scalars: Array  # `Scalars`, as one vector
    own: Own | None  # None if nothing is rounded at random, or counted leaf by leaf
    leaves: list[Leaf]
    # Under vmap, every array has this many more axes in front, along which its instances lie.
    axes: int = dataclasses.field(default=0, metadata={"static": True})

    def each_instance(self, run: Callable[..., list[Leaf]], *more: Any) -> list[Leaf]:
        """Calls ``run(instance, *more)`` under as many ``vmap`` as there are `axes`."""
        mapped = functools.reduce(lambda fn, _: jax.vmap(fn), range(self.axes), run)
        lead = self.scalars.shape[: self.axes]

        def for_each(scale: Array) -> Array:
            return jnp.broadcast_to(scale, lead + scale.shape[self.axes :])

        leaves = [x._replace(scales=tuple(map(for_each, x.scales))) for x in self.leaves]
        return mapped(dataclasses.replace(self, leaves=leaves, axes=0), *more)
