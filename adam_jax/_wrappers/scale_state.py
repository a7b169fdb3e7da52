"""The state of loss scaling, which the links that look at a gradient have to be inside."""

from typing import Any, NamedTuple

from adam_jax._base.fields import find
from adam_jax._base.types import Tree


class LossScaleState(NamedTuple):
    """The state of `scale_loss`."""

    scale: Any
    finite_in_a_row: Any  # since the scale last changed
    inner_state: Any


def refuse_inside(state: Tree, outer: str, harm: str) -> None:
    if find(state, lambda x: isinstance(x, LossScaleState)):
        raise ValueError(f"scale_loss is {outer}, {harm}. Wrap the whole in scale_loss instead.")
