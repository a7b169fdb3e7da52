"""A state as a list of parts, one for each link and wrapper, however they are nested."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax._base.types import Tree
from adam_jax._engine.optimizer import Optimizer
from adam_jax._engine.state import ScheduledState, is_moments
from adam_jax._numerics.tracing import is_traced
from adam_jax._storage import holds_moments

SAME = "Pass the same kind of optimizer and the same weights."
INJECTED = optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState
_INNER = "inner_state", "inner_opt_state", "inner_states"


class Part(NamedTuple):
    path: tuple
    own: Any  # a wrapper's state has None in place of the state inside it

    @property
    def name(self) -> str:
        return f"state{jax.tree_util.keystr(self.path)}"

    @property
    def labels(self) -> tuple:
        """The groups of ``optax.partition`` that it is in."""
        return tuple(key for key in self.path if isinstance(key, jax.tree_util.DictKey))

    @property
    def core(self) -> Any:
        return self.own.moments if isinstance(self.own, ScheduledState) else self.own

    @property
    def log_products(self) -> dict[str, Any]:
        found = self.own.log_products if isinstance(self.own, ScheduledState) else None
        return found if isinstance(found, dict) else {}

    def holds(self, other: "Part") -> bool:
        return other.path[: len(self.path)] == self.path


def _has_moments(node: Tree) -> bool:
    return any(map(holds_moments, jax.tree.leaves(node, is_leaf=holds_moments)))


def map_parts(fn: Callable[[Part], Any], node: Tree, path: tuple = ()) -> Any:
    """Returns the state ``node`` with each part's own fields replaced by ``fn(part)``."""
    if node is None:
        return None
    if isinstance(node, ScheduledState) or is_moments(node):
        return fn(Part(path, node))
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        fields = node._asdict()  # type: ignore[attr-defined]
        inner = [name for name in fields if name in _INNER]
        inner = inner or [name for name, x in fields.items() if _has_moments(x)]
        own = fn(Part(path, type(node)(**fields | dict.fromkeys(inner))))
        key = jax.tree_util.GetAttrKey
        return own._replace(**{n: map_parts(fn, fields[n], (*path, key(n))) for n in inner})
    if isinstance(node, tuple | list | Mapping) or _has_moments(node):
        return jax.tree.map_with_path(
            lambda key, x: map_parts(fn, x, (*path, *key)), node, is_leaf=lambda x: x is not node
        )
    return fn(Part(path, node))


def parts(state: Tree) -> list[Part]:
    found = []

    def note(part: Part) -> Any:
        found.append(part)
        return part.own

    map_parts(note, state)
    return found


def injected(every: list[Part], part: Part) -> Any:
    """Returns the state of the innermost ``inject_hyperparams`` around ``part``, or None."""
    around = [x.own for x in every if isinstance(x.own, INJECTED) and x.holds(part)]
    return around[-1] if around else None


def schedules(injection: Any) -> dict[str, Any]:
    return getattr(injection, "hyperparams_states", {})


def optimizers(outline: Tree) -> list[Part]:
    """Returns our optimizers in a state that was made while `locating` them."""
    found = jax.tree.leaves_with_path(outline)
    return [Part(path, x) for path, x in found if isinstance(x, Optimizer)]


def copy(old: Tree, fresh: Tree, where: str) -> Any:
    """Returns a copy of the tree ``old`` in the dtypes of ``fresh``."""
    have, want = (
        (jax.tree.structure(x), [jnp.shape(leaf) for leaf in jax.tree.leaves(x)])
        for x in (old, fresh)
    )
    if have != want:
        have, want = (jax.tree.map(jnp.shape, x) for x in (old, fresh))
        raise ValueError(f"{where} has the shape {have}, where tx keeps {want}. {SAME}")
    return jax.tree.map(lambda a, b: jnp.array(a, jnp.result_type(b), copy=True), old, fresh)


def known(x: Any, what: str) -> np.ndarray:
    if is_traced(x):
        raise ValueError(f"This conversion has to read {what}. Call convert_state outside jit.")
    return np.asarray(x)
