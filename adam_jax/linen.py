"""`adam_jax.step` for Flax linen. Importing this module needs Flax."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

import adam_jax

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """Flax's ``TrainState`` with the same fields, whose ``apply_gradients`` is `adam_jax.step`."""

    def apply_gradients(
        self, *, grads: Any, extra: Mapping[str, Any] | None = None, **fields: Any
    ) -> Self:
        """Returns the state a step on, with any other ``fields`` replaced.

        Args:
            extra: Further arguments of the optimizer, such as ``{"weight": tokens}``.
        """
        has_fp8 = isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads
        trees = [x["params"] if has_fp8 else x for x in (self.params, grads)]
        params, state = adam_jax.step(self.tx, trees[0], trees[1], self.opt_state, **extra or {})
        if has_fp8:
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        return self.replace(step=self.step + 1, params=params, opt_state=state, **fields)

    def value_and_step(
        self,
        loss_fn: Callable[..., Any],
        /,
        *args: Any,
        has_aux: bool = False,
        micro_batches: int = 1,
        **kwargs: Any,
    ) -> tuple[Any, Self]:
        """Returns the loss and the state a step on, by `adam_jax.value_and_step`."""
        if isinstance(self.params, Mapping) and OVERWRITE_WITH_GRADIENT in self.params:
            raise ValueError(
                f"params has {OVERWRITE_WITH_GRADIENT!r}, whose gradients value_and_step does not "
                "return. For fp8, use jax.value_and_grad and apply_gradients."
            )
        train = adam_jax.value_and_step(
            self.tx, loss_fn, has_aux=has_aux, micro_batches=micro_batches
        )
        value, params, state = train(self.params, self.opt_state, *args, **kwargs)
        return value, self.replace(step=self.step + 1, params=params, opt_state=state)
