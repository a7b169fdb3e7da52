"""Trains in each storage: ``python -m benchmarks.quality [--text FILE] [--steps N] [--seeds N]``.

A word-level transformer learns a text, and an MLP learns scikit-learn's images of digits. Every
storage gets the same starting weights and batches, and the model always computes in float32.
"""

import argparse
import collections
import functools
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks import model
from benchmarks.contenders import update_and_apply
from examples import digits

CONTEXT, VOCABULARY, BATCH = 32, 2000, 16
PACKED = functools.partial(adam_jax.adamw, storage="packed")
STORAGES = {
    "optax, float32": (optax.adamw, jnp.float32),
    "packed": (PACKED, jnp.float32),
    "bf16 weights, packed": (PACKED, jnp.bfloat16),
    "optax, bf16": (optax.adamw, jnp.bfloat16),
}


class Task(NamedTuple):
    init: Callable  # key -> weights
    loss: Callable  # weights, batch -> loss
    draw: Callable  # key -> batch
    held_out: Any


def text_task(text: str) -> Task:
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    if len(words) < (needed := 200 * CONTEXT):
        raise SystemExit(f"The text has {len(words)} words. Pass one of at least {needed}.")
    common = collections.Counter(words).most_common(VOCABULARY - 1)
    number = {word: i + 1 for i, (word, _) in enumerate(common)}
    tokens = np.array([number.get(word, 0) for word in words])
    passages = tokens[: len(tokens) // (10 * CONTEXT + 10) * (10 * CONTEXT + 10)]
    passages = passages.reshape(-1, 10 * CONTEXT + 10)
    train = jnp.asarray(np.delete(passages, np.s_[::10], axis=0).ravel())

    def draw(key: jax.Array) -> jax.Array:
        starts = jax.random.randint(key, (BATCH, 1), 0, len(train) - CONTEXT)
        return train[starts + jnp.arange(CONTEXT + 1)]

    init = functools.partial(model.init, vocabulary=VOCABULARY, context=CONTEXT, width=64, layers=2)
    return Task(init, model.loss, draw, passages[::10].reshape(-1, CONTEXT + 1)[:1000])


def image_task() -> Task:
    train, held_out = digits.load()
    return Task(digits.init, digits.loss, functools.partial(digits.draw, train), held_out)


@functools.partial(jax.jit, static_argnums=range(6))
def train(
    init: Callable, loss: Callable, draw: Callable, tx: Any, dtype: Any, steps: int, seed: int
) -> Any:
    def take_step(carry: Any, key: jax.Array) -> Any:
        params, state = carry
        # Not `step`, which would round for Optax too.
        return update_and_apply(tx, params, jax.grad(loss)(params, draw(key)), state), None

    first, rest = jax.random.split(jax.random.key(seed))
    params = optax.tree.cast(init(first), dtype)
    return jax.lax.scan(take_step, (params, tx.init(params)), jax.random.split(rest, steps))[0][0]


def compare(name: str, task: Task, steps: int, seeds: int) -> None:
    # Of 2e-3, 4e-3, 8e-3 and 16e-3, this is the best peak for float32 Optax on the default text.
    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 20, steps)
    for b2 in (0.999, 0.95):
        print(f"\n{name}, b2 = {b2}: validation loss by seed; mean; minus float32's")
        base = None
        for label, (make, dtype) in STORAGES.items():
            tx = make(schedule, b2=b2, weight_decay=0.1)
            runs = (train(*task[:3], tx, dtype, steps, seed) for seed in range(seeds))
            losses = [float(task.loss(params, task.held_out)) for params in runs]
            mean = sum(losses) / seeds
            base = mean if base is None else base
            figures = " ".join(f"{x:.4f}" for x in losses)
            print(f"{label:22}{figures}  {mean:.4f}  {mean - base:+.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8; by default, Python's own manual")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else " ".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    words = text_task(text)
    compare("Digits", image_task(), args.steps, args.seeds)
    compare("Text", words, args.steps, args.seeds)


if __name__ == "__main__":
    main()
