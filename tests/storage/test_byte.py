"""In one byte a weight, Adam still takes Adam's steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import OPTIMIZERS, bf16, make, noise, options, scan, wide

import adam_jax

SIDE, STEPS = 64, 3000
T, LINE = np.arange(STEPS)[:, None], np.arange(SIDE)
SPREAD = np.logspace(-4.5, 4.5, SIDE)
ONES = np.ones((STEPS, SIDE))
RARE = (T % (1 + 8 * LINE) == 3 * LINE) * 1.0
# A factor for each step and row, and one for each step and column.
HISTORIES = {
    "rows and columns 1e9 apart": (ONES * SPREAD, ONES * SPREAD),
    "tiny": (ONES * 1e-12, ONES),
    "all shrink": (ONES * np.where(T < 300, 1, 1e-2), ONES),
    "some rows shrink": (np.where((T > 300) & (LINE % 2 == 0), 1e-4, 1), ONES),
    "each row fades at its own rate": (np.exp(-T * LINE / 20_000), ONES),
    "all grow": (ONES * np.where(T < 1500, 1e-4, 1), ONES),
    "rare rows": (RARE, ONES),
    "rare rows, and columns 1e9 apart": (RARE, ONES * SPREAD),
    "rare rows, and dead columns": (RARE, ONES * (LINE % 2)),
    "one row spikes": (np.where((T % 1000 == 200) & (LINE == 5), 1e6, 1), ONES),
    "one row spikes at first": (np.where((T == 0) & (LINE == 5), 1e6, 1), ONES),
}
BYTE = functools.partial(adam_jax.adam, 1.0, storage="byte")


@functools.partial(jax.jit, static_argnums=(0, 1))
def followed(name, backend, b1, b2, mean, spread, rows, columns):
    """Returns how far each weight went along the steps of float storage, and the length of those."""
    numbers = {"learning_rate": 1.0, "b1": b1, "b2": b2, "eps": 1e-18, "backend": backend}
    ours, exact = (make(name, storage=x, **numbers) for x in ("byte", "float"))
    zeros, draws = jnp.zeros((SIDE, SIDE)), jnp.asarray(noise(2**20))

    def body(carry, given):
        row, column, start = given
        normal = jax.lax.dynamic_slice(draws, [start], [zeros.size]).reshape(zeros.shape)
        g = row[:, None] * column * (mean + spread * normal)
        (got, a), (want, b) = ours.update(g, carry[0]), exact.update(g, carry[1])
        return (a, b, carry[2] + got * jnp.sign(want), carry[3] + jnp.abs(want)), None

    starts = np.random.default_rng(0).integers(2**20 - zeros.size, size=STEPS)
    first = ours.init(zeros), exact.init(zeros), zeros, zeros
    return jax.lax.scan(body, first, (rows, columns, starts))[0][2:]


def ratios(*arguments, transposed=False):
    """Returns the mean step of each row, and then of each column, over that of float storage."""
    *settings, history = arguments
    sides = HISTORIES[history][:: -1 if transposed else 1]
    along, length = map(wide, followed(*settings, *map(np.float32, sides)))
    sums = [np.concatenate([x.sum(1), x.sum(0)]) for x in (along, length)]
    assert not sums[0][sums[1] == 0].any()
    return sums[0][sums[1] > 0] / sums[1][sums[1] > 0]
