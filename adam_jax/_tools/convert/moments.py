"""Moving moments to another storage, and between the groups of a partition."""

from typing import Any

import jax
import jax.numpy as jnp

from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_trained, wide_dtype
from adam_jax._storage import holds_moments, storage_of, trees
from adam_jax._tools.convert.parts import SAME, Part, arrays, copy, known
from adam_jax._tools.inspect import opened


def _held(node: Tree) -> set[tuple]:
    storage: Any = storage_of(node)
    return set(arrays(storage.unwrap(node).trees[-1]))


def count_of(node: Tree) -> Any:
    """Returns the step count in a part's core, or None."""
    if storage := storage_of(node):
        return storage.unwrap(node).step
    return node.count if "count" in getattr(node, "_fields", ()) else None


def weights(part: Part) -> set[tuple]:
    """Returns the paths of the weights whose moments this part holds."""
    return _held(part.core) if holds_moments(part.core) else set()


def _first(paths: set[tuple]) -> str:
    return "params" + min(map(jax.tree_util.keystr, paths))


def sources(olds: list[Part], news: list[Part], new: Part) -> list[Part]:
    """Returns the old parts that hold the moments of ``new``'s weights between them."""
    wanted = weights(new)
    olds = [x for x in olds if weights(x) & wanted]
    held = [path for x in olds for path in weights(x) & wanted]
    if missing := wanted - set(held):
        raise ValueError(f"state holds no moments for {_first(missing)}. {SAME}")
    if len(held) > len(wanted) or sum(bool(weights(x) & wanted) for x in news) > 1:
        raise ValueError(f"Cannot tell which moments belong in tx's {new.name}. {SAME}")
    counts = [x for x in (count_of(old.core) for old in olds) if x is not None]
    if len(counts) > 1 and len({known(x, "the counts").item() for x in counts}) > 1:
        raise ValueError(
            f"{' and '.join(x.name for x in olds)} have taken different numbers of steps, so they "
            "cannot share a count. Keep them in separate groups."
        )
    return olds


def masked_out(olds: list[Part], news: list[Part], params: Tree) -> set[tuple]:
    """Returns the places of the old moments whose weights all have none now, while others do."""
    kept = set().union(*map(weights, news))
    for old in olds:
        if gone := weights(old) - kept - arrays(params).keys():
            raise ValueError(f"{old.name} has moments for {_first(gone)}, which is gone. {SAME}")
    return {x.path for x in olds if kept and weights(x) and not weights(x) & kept}


def check_same(olds: list[Part], new: Part) -> None:
    for old in olds:
        one, other = opened(old.core)[0], opened(new.core)[0]
        if not (one.converts_from(other) and other.converts_from(one)):
            raise ValueError(
                f"{old.name} is {type(old.core).__name__}, where tx keeps "
                f"{type(new.core).__name__}. {SAME}"
            )


def _scaled(x: Any, factor: float) -> Any:
    if factor == 1 or not is_trained(x):
        return x
    return jnp.asarray(x, wide_dtype(x)) * factor


def convert(olds: list[Part], factors: list[dict[str, float]], fresh: Tree, count: Any) -> Any:
    """Returns ``fresh`` with this count and the old moments, each times its factor."""
    first, (storage, held) = olds[0], opened(fresh)
    held = held._replace(step=count)
    is_same = storage_of(first.core) == storage and weights(first) == _held(fresh)
    if is_same and not (storage.is_plain or factors[0]):
        return copy(first.core, fresh, first.name)
    found = {
        path: _scaled(x, factor.get(path[0].key, 1))
        for old, factor in zip(olds, factors, strict=True)
        for path, x in arrays(trees.read(*opened(old.core))).items()
    }

    def fill(path: tuple, x: Any) -> Any:
        where = f"{first.name}.{path[0].key}{jax.tree_util.keystr(path[1:])}"
        return copy(found.get(path), x, where)

    slots = jax.tree.map_with_path(fill, trees.read(storage, held))
    return storage.wrap(trees.write(storage, held, slots))
