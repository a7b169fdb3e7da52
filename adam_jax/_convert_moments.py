"""Moving moments to another storage, and between the groups of a partition."""

from typing import Any

import jax
import jax.numpy as jnp

from adam_jax import _packed, _state, _validate
from adam_jax._inspect import moments
from adam_jax._parts import SAME, Part, arrays, copy, known


def _held(node: Any) -> set[tuple]:
    fields = _state.fields(node)
    return set(arrays(fields.get("codes", fields.get("nu"))))


def weights(part: Part) -> set[tuple]:
    """Returns the paths of the weights whose moments this part holds."""
    return _held(part.core) if _state.holds_moments(part.core) else set()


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
    counts = [x.core.count for x in olds if "count" in x.core._fields]
    if len(counts) > 1 and len({known(x, "the counts").item() for x in counts}) > 1:
        raise ValueError(
            f"{' and '.join(x.name for x in olds)} have taken different numbers of steps, so they "
            "cannot share a count. Keep them in separate groups."
        )
    return olds


def masked_out(olds: list[Part], news: list[Part], params: Any) -> set[tuple]:
    """Returns the places of the old moments whose weights all have none now, while others do."""
    kept = set().union(*map(weights, news))
    for old in olds:
        if gone := weights(old) - kept - arrays(params).keys():
            raise ValueError(f"{old.name} has moments for {_first(gone)}, which is gone. {SAME}")
    return {x.path for x in olds if kept and weights(x) and not weights(x) & kept}


def check_same(olds: list[Part], new: Part) -> None:
    for old in olds:
        _validate.moments(old.core, batched=True)
        if not _state.same_moments(old.core, new.core):
            raise ValueError(
                f"{old.name} is {type(old.core).__name__}, where tx keeps "
                f"{type(new.core).__name__}. {SAME}"
            )


def _decoded(node: Any) -> dict[str, Any]:
    if type(node) in _packed.LAYOUTS:
        return dict(zip(("mu", "nu"), moments(node), strict=True))
    return {name: x for name, x in node._asdict().items() if name != "count"}


def _scaled(x: Any, factor: float) -> Any:
    if factor == 1 or not _state.is_trained(x):
        return x
    return jnp.asarray(x, _state.wide_dtype(x)) * factor


def convert(olds: list[Part], factors: list[dict[str, float]], fresh: Any) -> Any:
    """Returns ``fresh`` with its own count and the old moments, each times its factor."""
    first, packed = olds[0], type(fresh) in _packed.LAYOUTS
    is_same = type(first.core) is type(fresh) and weights(first) == _held(fresh)
    if packed and is_same and not factors[0]:
        return copy(first.core, fresh, first.name)
    found = {
        path: _scaled(x, factor.get(path[0].key, 1))
        for old, factor in zip(olds, factors, strict=True)
        for path, x in arrays(_decoded(old.core)).items()
    }

    def fill(path: tuple, x: Any) -> Any:
        where = f"{first.name}.{path[0].key}{jax.tree_util.keystr(path[1:])}"
        return copy(found.get(path), x, where)

    fields = jax.tree.map_with_path(fill, _decoded(fresh))
    return _state.pack(fresh, fields["mu"], fields["nu"]) if packed else fresh._replace(**fields)
