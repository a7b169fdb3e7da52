"""The Adam family for JAX: Optax's interface, exact, compact and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from adam_jax._accumulate import accumulate
from adam_jax._adam import adam, adamw, nadam, nadamw
from adam_jax._average import AverageState, average_weights, averaged_weights
from adam_jax._convergent import adamax, adamaxw, adamnc, adopt, amsgrad, yogi
from adam_jax._convert import convert_state
from adam_jax._cpu import which_backend
from adam_jax._inject import inject_hyperparams
from adam_jax._inspect import learning_rate, moments, step_count
from adam_jax._links import (
    inverse_sqrt_schedule,
    round_weights,
    scale_by_bias_correction,
    scale_by_moments,
    scale_by_step_size,
)
from adam_jax._masks import mask
from adam_jax._packed import PackedAdamaxState, PackedAdoptState, PackedState
from adam_jax._pytorch import from_pytorch
from adam_jax._pytorch_export import to_pytorch
from adam_jax._rows import Rows
from adam_jax._scale_by import (
    scale_by_adam,
    scale_by_adamax,
    scale_by_adopt,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_rms,
    scale_by_stddev,
    scale_by_yogi,
)
from adam_jax._skip import SkipState, skip_bad_steps, skip_count
from adam_jax._state import CompensationState, CountState, ScheduledState
from adam_jax._step import chain, step
from adam_jax._variants import adabelief, adam_atan2, lamb, radam, rmsprop
from adam_jax.half_life import b2_from_half_life, rescale_b2

if TYPE_CHECKING:
    from adam_jax import lab as lab

__version__ = "0.2.0"

__all__ = [
    "AverageState",
    "CompensationState",
    "CountState",
    "PackedAdamaxState",
    "PackedAdoptState",
    "PackedState",
    "Rows",
    "ScheduledState",
    "SkipState",
    "accumulate",
    "adabelief",
    "adam",
    "adam_atan2",
    "adamax",
    "adamaxw",
    "adamnc",
    "adamw",
    "adopt",
    "amsgrad",
    "average_weights",
    "averaged_weights",
    "b2_from_half_life",
    "chain",
    "convert_state",
    "from_pytorch",
    "inject_hyperparams",
    "inverse_sqrt_schedule",
    "lamb",
    "learning_rate",
    "mask",
    "moments",
    "nadam",
    "nadamw",
    "radam",
    "rescale_b2",
    "rmsprop",
    "round_weights",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adopt",
    "scale_by_amsgrad",
    "scale_by_belief",
    "scale_by_bias_correction",
    "scale_by_moments",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_stddev",
    "scale_by_step_size",
    "scale_by_yogi",
    "skip_bad_steps",
    "skip_count",
    "step",
    "step_count",
    "to_pytorch",
    "which_backend",
    "yogi",
]


def __getattr__(name: str) -> Any:
    # Training does not need the laboratory, so it loads on first use.
    if name == "lab":
        return importlib.import_module("adam_jax.lab")
    raise AttributeError(f"module 'adam_jax' has no attribute {name!r}")
