"""One step over 8 micro-batches, against optax.MultiSteps: python -m benchmarks.accumulation"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import adam_jax
from benchmarks.harness import race

EVERY, LEAVES, SHAPE = 8, 16, (1024, 1024)


def stepper(tx: Any, grads: Any, **extra: Any) -> tuple[Callable[[], Any], int]:
    """Returns a function that takes one whole step, and the bytes of its temporaries."""
    params = jax.tree.map(jnp.ones_like, grads)
    state = tx.init(params)
    step = jax.jit(functools.partial(adam_jax.step, tx, **extra), donate_argnums=(0, 2))
    step = step.lower(params, grads, state).compile()

    def call() -> Any:
        nonlocal params, state
        for _ in range(EVERY):
            params, state = step(params, grads, state)
        return params, state

    return call, step.memory_analysis().temp_size_in_bytes


def main() -> None:
    grads = [jax.random.normal(key, SHAPE) for key in jax.random.split(jax.random.key(0), LEAVES)]
    ours, theirs, clip = adam_jax.adamw(1e-3), optax.adamw(1e-3), optax.clip_by_global_norm(1.0)
    clipped = adam_jax.chain(adam_jax.clip_by_global_norm(1.0), ours)
    pairs = {
        "AdamW": (adam_jax.accumulate(ours, EVERY), optax.MultiSteps(theirs, EVERY)),
        "AdamW, weighted, bfloat16 mean": (
            adam_jax.accumulate(ours, EVERY, weighted=True, dtype="bfloat16"),
            optax.MultiSteps(theirs, EVERY),
        ),
        "clipping and AdamW": (
            adam_jax.accumulate(clipped, EVERY),
            optax.MultiSteps(optax.chain(clip, theirs), EVERY),
        ),
        "AdamW, skipping bad micro-batches": (
            adam_jax.skip_bad_steps(adam_jax.accumulate(ours, EVERY)),
            optax.MultiSteps(theirs, EVERY, should_skip_update_fn=optax.skip_not_finite),
        ),
    }
    size = sum(g.nbytes for g in grads)
    print(
        f"{size // 4} float32 weights, jax {jax.__version__}; temporaries in sizes of the weights"
    )
    for name, pair in pairs.items():
        extra = {"weight": jnp.float32(3)} if "weighted" in name else {}
        call, temporaries = stepper(pair[0], grads, **extra)
        peer, peer_temporaries = stepper(pair[1], grads)
        times = race({"ours": call, "peer": peer}, rounds=5)
        print(
            f"{name:34} {times['ours'] * 1e3:4.0f} ms against {times['peer'] * 1e3:4.0f} ms, "
            f"{times['peer'] / times['ours']:.1f} x; "
            f"temporaries {temporaries / size:.2f} against {peer_temporaries / size:.2f}"
        )


if __name__ == "__main__":
    main()
