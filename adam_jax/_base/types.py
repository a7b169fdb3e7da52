"""The types of the optimizers' arguments."""

from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike

Tree = Any  # a pytree of the user's
Scalar = ArrayLike
Number = ArrayLike | Callable[[Any], ArrayLike]  # a scalar, or a schedule of the step count
Transformation = optax.GradientTransformationExtraArgs
