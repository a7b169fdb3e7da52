"""Steps on 1,024 rows of an embedding table: python -m benchmarks.sparse [ROWS]"""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks.harness import race

WIDTH, TOUCHED = 64, 1024


def batches(height: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Enough different rows that a step does not find its own in the cache."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(TOUCHED, WIDTH)).astype(np.float32)
    return [(rng.integers(height, size=TOUCHED), values) for _ in range(256)]


def stepper(tx: Any, table: Any, grads: list[Any]) -> Callable[[], Any]:
    step = jax.jit(functools.partial(adam_jax.step, tx), donate_argnums=(0, 2))
    state, coming = tx.init(table), itertools.cycle(grads)

    def call() -> Any:
        nonlocal table, state
        table, state = step(table, next(coming), state)
        return table, state

    return call


def ours(height: int, dtype: Any = jnp.float32, **options: Any) -> Callable[[], Any]:
    grads = [adam_jax.Rows(jnp.asarray(i), jnp.asarray(x, dtype)) for i, x in batches(height)]
    return stepper(adam_jax.adam(**options), jnp.ones((height, WIDTH), dtype), grads)


def accumulated(height: int, **options: Any) -> Callable[[], Any]:
    """Returns a call that runs a window of 4."""
    grads = [[adam_jax.Rows(*map(jnp.asarray, batch))] for batch in batches(height)]
    tx = adam_jax.accumulate(adam_jax.adam(), 4, **options)
    call = stepper(tx, [jnp.ones((height, WIDTH))], grads)
    return lambda: [call() for _ in range(4)][-1]


def dense(height: int) -> Callable[[], Any]:
    """Optax is given the dense gradient ready made."""
    indices, values = batches(height)[0]
    grad = jnp.zeros((height, WIDTH)).at[indices].add(values)
    return stepper(optax.adam(1e-3), jnp.ones((height, WIDTH)), [grad])


def sparse_adam(height: int) -> Callable[[], Any]:
    import torch

    table = torch.ones(height, WIDTH, requires_grad=True)
    optimizer = torch.optim.SparseAdam([table])
    coming = itertools.cycle(
        torch.sparse_coo_tensor(
            torch.tensor(i)[None], torch.tensor(x), table.shape, check_invariants=False
        )
        for i, x in batches(height)
    )

    def call() -> None:
        table.grad = next(coming)
        optimizer.step()

    return call


def main(height: int = 1_000_000) -> None:
    contenders = {
        "Rows": ours(height),
        "Rows, a tenth of the table": ours(height // 10),
        "Rows, packed": ours(height, storage="packed"),
        "Rows, packed, bfloat16 table": ours(height, jnp.bfloat16, storage="packed"),
        "4 accumulated, in a list": accumulated(height, rows={"0": TOUCHED}),
        "4 accumulated, in a mean": accumulated(height),
        "optax.adam, dense": dense(height),
    }
    if importlib.util.find_spec("torch"):
        contenders["torch.optim.SparseAdam"] = sparse_adam(height)
    times = race(contenders, least=0.04)
    print(f"{TOUCHED} of {height} rows of {WIDTH}, jax {jax.__version__}")
    for name, seconds in times.items():
        print(f"{name:30}{seconds * 1e3:9.3f} ms{seconds / times['Rows']:9.2f} x Rows")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
