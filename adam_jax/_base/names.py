"""Leaves by name. A weight has the same name in every tree that mirrors the weights."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import jax

from adam_jax._base.rows import is_rows
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_gap


def normal(name: str) -> str:
    return name.replace(".", "/")


def key(name: str) -> str:
    """Returns a leaf's key in a state's dicts. A checkpoint may take it for the name of a file."""
    return f"params/{name}".rstrip("/").replace("/", ".")


def some(names: Iterable[Any]) -> str:
    names = list(map(str, names))
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def _is_end(node: object) -> bool:
    return is_gap(node) or is_rows(node)


def _is_box(node: object) -> bool:
    """Flax keeps a weight's metadata in a node around it, which some of its trees leave out."""
    return hasattr(type(node), "replace_boxed") or hasattr(type(node), "get_metadata")


def listed(tree: Tree) -> list[tuple[str, Any]]:
    """Returns each leaf and each gap, with its keys, attributes and indices joined by slashes."""
    found = []
    for path, node in jax.tree.leaves_with_path(tree, lambda x: _is_end(x) or _is_box(x)):
        inside = jax.tree.leaves_with_path(node, _is_end) if _is_box(node) else [((), node)]
        for rest, x in inside:
            name = jax.tree_util.keystr((*path, *rest[1:]), simple=True, separator="/")
            found.append((normal(name), x))
    return found


def leaves(tree: Tree) -> dict[str, Any]:
    """Returns the leaves by name, in the order of ``jax.tree.leaves``."""
    found: dict[str, Any] = {}
    for name, x in listed(tree):
        if is_gap(x):
            continue
        if name in found:
            raise ValueError(f"Two leaves have the path {name}, as . counts as /. Rename one.")
        found[name] = x
    return found


def mapped(fn: Callable[[str, Any], Any], tree: Tree, gaps: bool = False) -> Tree:
    """Replaces each leaf, and each gap too if ``gaps``, by ``fn(its name, it)``."""
    made = (fn(name, x) if gaps or not is_gap(x) else x for name, x in listed(tree))
    return jax.tree.unflatten(jax.tree.structure(tree, _is_end), made)


def replaced(tree: Tree, new: Mapping[int, Any], keeps: bool = True) -> Any:
    """Returns ``tree`` with new leaves in these places. Unless it ``keeps``, the rest are None."""
    leaves, structure = jax.tree.flatten(tree)
    made = (new.get(i, x if keeps else None) for i, x in enumerate(leaves))
    return jax.tree.unflatten(structure, made)


def unboxed(tree: Tree) -> Tree:
    def content(node: Any) -> Any:
        return jax.tree.leaves(node, lambda x: x is not node)[0] if _is_box(node) else node

    return jax.tree.map(content, tree, is_leaf=_is_box)


def merged(first: Tree, *others: Tree) -> Tree:
    """Returns ``first`` with its gaps filled from trees of the same shape."""

    def pick(*found: Any) -> Any:
        return next((x for x in found if not is_gap(x)), found[0])

    return jax.tree.map(pick, first, *others, is_leaf=is_gap) if others else first


def ending(name: str, known: Container[str]) -> str | None:
    """Returns the weight that an array of a state belongs to: the longest name that it ends in."""
    parts = name.split("/")
    return next((x for i in range(len(parts) + 1) if (x := "/".join(parts[i:])) in known), None)


def shown(name: str) -> str:
    return name or "the only leaf"
