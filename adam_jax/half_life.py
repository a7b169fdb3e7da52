"""Choose b2 by how much data the second moment remembers.

Python numbers give a Python float. Arrays and tracers give an array of at least float32.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adam_jax._numerics.arrays import wide_dtype
from adam_jax._numerics.tracing import is_traced


def b2_from_half_life(half_life: Any, batch_size: Any = 1) -> Any:
    """The b2 at which a squared gradient loses half its weight after `half_life` of data.

    ``b2 = 2 ** (-batch_size / half_life)``, after Marek et al., arXiv 2507.07101. This is a rule
    of thumb, and it does not see to ``b1 < sqrt(b2)``.

    Args:
        half_life: In the unit of `batch_size`: tokens, examples or, by default, steps.
        batch_size: The data that one step consumes.

    >>> round(b2_from_half_life(10_000_000, batch_size=512 * 1024), 4)
    0.9643
    """
    half_life, batch_size = _amount("half_life", half_life), _amount("batch_size", batch_size)
    return 2.0 ** (-batch_size / half_life)


def rescale_b2(b2: Any, batch_size: Any, new_batch_size: Any) -> Any:
    """The b2 that keeps the half-life, counted in data, when the batch size changes.

    ``new_b2 = b2 ** (new_batch_size / batch_size)``: a smaller batch needs a larger b2.

    >>> round(rescale_b2(0.95, batch_size=512, new_batch_size=1), 6)
    0.9999
    """
    if not _lies_in(b2, lambda x: (x >= 0) & (x < 1)):
        raise ValueError(f"b2 must lie in [0, 1), got {b2!r}. Pass the b2 that you use now.")
    old, new = _amount("batch_size", batch_size), _amount("new_batch_size", new_batch_size)
    return _wide(b2) ** (new / old)


def _wide(x: Any) -> Any:
    """As a float that can hold a count of tokens and a b2 near 1."""
    if isinstance(x, jax.Array):
        return x.astype(wide_dtype(x))
    return np.asarray(x, float) if np.ndim(x) else float(x)


def _lies_in(x: Any, is_valid: Callable[[Any], Any]) -> bool:
    return is_traced(x) or bool(np.all(is_valid(np.asarray(x, float))))


def _amount(name: str, amount: Any) -> Any:
    if not _lies_in(amount, lambda x: (x > 0) & (x < np.inf)):
        raise ValueError(
            f"{name} must be positive and finite, got {amount!r}. "
            "Count both amounts in one unit, such as tokens or examples."
        )
    return _wide(amount)
