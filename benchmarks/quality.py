"""Trains in each storage: ``python -m benchmarks.quality [TASK ...] [--seeds N]``.

For one seed, every set-up gets the same starting weights and batches, so their differences are
paired. The gradient is clipped at 1, and the rate has a warm-up and a cosine.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks import tasks
from benchmarks.contenders import update_and_apply

TASKS = {"llama": tasks.small_llama, "gpt": tasks.small_gpt, "images": tasks.small_convnet}
BASE = optax.adamw, jnp.float32
SETUPS = {
    f"{storage}-{dtype}": (functools.partial(adam_jax.adamw, storage=storage), dtype)
    for storage in ("packed", "byte")
    for dtype in ("float32", "bfloat16")
} | {"optax-bfloat16": (optax.adamw, jnp.bfloat16)}


def trainer(task: tasks.Task, make: Callable, dtype: Any, b2: float) -> Callable[[int], jax.Array]:
    """Returns a function from a seed to the held-out loss."""
    schedule = optax.warmup_cosine_decay_schedule(0, task.rate, task.warm_up, task.steps)
    tx = make(schedule, b2=b2, weight_decay=0.1)
    examples = len(jax.tree.leaves(task.train)[0])

    def take_step(carry: Any, rows: jax.Array) -> Any:
        params, state = carry
        grads = jax.grad(task.loss)(
            params, jax.tree.map(lambda x: jnp.asarray(x)[rows], task.train)
        )
        factor = 1 / jnp.maximum(optax.tree.norm(optax.tree.cast(grads, jnp.float32)), 1)
        grads = jax.tree.map(lambda g: (g * factor).astype(g.dtype), grads)
        # Not `step`, which would round for Optax too.
        return update_and_apply(tx, params, grads, state), None

    @jax.jit
    def train(seed: int) -> jax.Array:
        first, rest = jax.random.split(jax.random.key(seed))
        epochs = jax.random.split(rest, -(-task.steps * task.batch // examples))
        order = jax.vmap(lambda key: jax.random.permutation(key, examples))(epochs).ravel()
        batches = order[: task.steps * task.batch].reshape(task.steps, task.batch)
        params = optax.tree.cast(task.init(first), dtype)
        params = jax.lax.scan(take_step, (params, tx.init(params)), batches)[0][0]
        return task.loss(params, task.held_out)

    return train


def compare(name: str, task: tasks.Task, b2: float, setups: list[str], seeds: range) -> None:
    def losses(make: Callable, dtype: Any) -> np.ndarray:
        return np.array(list(map(trainer(task, make, dtype, b2), seeds)))

    base = losses(*BASE)
    print(f"{name}, b2 = {b2}: float32 Optax ends at {base.mean():.4f} nats", flush=True)
    for setup in setups:
        gaps = losses(*SETUPS[setup]) - base
        error = gaps.std(ddof=1) / len(seeds) ** 0.5
        print(f"  {setup:16}{gaps.mean():+.4f}, standard error {error:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--b2", nargs="+", type=float, default=[0.95, 0.999])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--text", type=Path, help="UTF-8, for gpt")
    args = parser.parse_args()
    if unknown := set(args.tasks) - TASKS.keys():
        parser.error(f"there is no task {min(unknown)}. Choose from {', '.join(TASKS)}")
    if args.seeds < 2:
        parser.error(f"--seeds {args.seeds} gives no standard error. Pass 2 or more")
    try:
        text = args.text and args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    for name in args.tasks or TASKS:
        task = tasks.small_gpt(text) if name == "gpt" else TASKS[name]()
        for b2 in args.b2:
            compare(
                name, task, b2, args.setups, range(args.first_seed, args.first_seed + args.seeds)
            )


if __name__ == "__main__":
    main()
