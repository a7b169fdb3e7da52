"""Named numbers, and objects that are equal when their settings are."""

from collections.abc import Iterable
from typing import Any

import jax


@jax.tree_util.register_pytree_node_class
class Numbers:
    """A rule's hyperparameters, or the scalars that it makes of them, as attributes."""

    def __init__(self, **numbers: Any) -> None:
        vars(self).update(numbers)

    def replace(self, **numbers: Any) -> "Numbers":
        return Numbers(**vars(self) | numbers)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"There is no number {name!r}, only {sorted(vars(self))}. Add it to the rule's hypers, "
            "or to what its scalars returns."
        )

    def tree_flatten(self) -> tuple[Iterable[Any], tuple[str, ...]]:
        return vars(self).values(), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Numbers":
        return cls(**dict(zip(names, values, strict=True)))


class Value:
    """Compared by class and attributes, so that equal ones share a compilation."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"
