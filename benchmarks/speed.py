"""Races Optax on the CPU: ``python -m benchmarks.speed [SECTION ...] [--weights N]``.

Every figure is Optax's median time over the contender's, from one interleaved run.
"""

import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"  # In the environment, so that new processes inherit it.

import jax
import jax.numpy as jnp
import optax

import adam_jax
from benchmarks import contenders as c
from benchmarks import harness
from benchmarks.harness import race

PEER = optax.adamw(1e-3)
TREES = {"MLP": c.MLP, "600 small leaves": c.SMALL_LEAVES}


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def ratios(title: str, seconds: dict[str, float]) -> None:
    (peer, base), *rest = seconds.items()
    found = ", ".join(f"{name} {base / t:.2f}x" for name, t in rest)
    print(f"{title:36} {peer} {base * 1e3:.3f} ms; {found}", flush=True)


def large(weights: float) -> None:
    """Jitted, donated steps on a transformer's tree, beside the memory's bandwidth."""
    shapes, f32, bf16 = c.transformer(weights), jnp.float32, jnp.bfloat16
    packed, byte = (functools.partial(adam_jax.adamw, storage=x) for x in ("packed", "byte"))
    n, rows = c.size(shapes), {}

    def enter(name: str, tx: Any, how: Callable, dtype: Any) -> None:
        rows[name] = c.compiled(c.donated(tx, how), tx.init, shapes, dtype)

    enter("optax float32", PEER, c.update_and_apply, f32)
    enter("optax bf16", PEER, c.update_and_apply, bf16)
    for name, make, dtype in [
        ("float32", adam_jax.adamw, f32),
        ("packed", packed, f32),
        ("bf16 packed", packed, bf16),
        ("byte", byte, f32),
        ("bf16 byte", byte, bf16),
    ]:
        enter(f"step {name}", make(), adam_jax.step, dtype)
        enter(f"update {name}", make(), c.update_and_apply, dtype)
        enter(f"xla step {name}", make(backend="xla"), adam_jax.step, dtype)
    if installed("torch"):
        for dtype, moved in c.TORCH_BYTES.items():
            rows[f"torch fused {dtype}"] = c.Contender(c.pytorch(shapes, dtype), moved)
    rows["bandwidth"] = c.Contender(c.summation(n), c.SUMMATION_BYTES)

    seconds = race({name: row.call for name, row in rows.items()}, rounds=31)
    speeds = {name: rows[name].moved * n / t / 1e9 for name, t in seconds.items()}
    print(f"{n:,} weights. GB/s counts the bytes that one pass has to move.")
    print(f"{'':24}      ms  ratio    GB/s  share  kernels/leaf  temporary bytes/weight")
    for name, row in rows.items():
        ratio, share = seconds["optax float32"] / seconds[name], speeds[name] / speeds["bandwidth"]
        figures = f"{seconds[name] * 1e3:8.2f} {ratio:5.2f}x {speeds[name]:7.1f} {share:6.0%}"
        facts = f" {row.kernels / len(shapes):9.2f} {row.temporary:10.3f}" if row.kernels else ""
        print(f"{name:24}{figures}{facts}")


def both_ways(peer: Any, ours: Any, shapes: c.Shapes, wrap: Callable = c.donated) -> dict:
    control = ["optax again"] if c.size(shapes) < 1e8 else []  # It shows the noise.
    return race(
        {
            "optax": c.stepper(wrap(peer, c.update_and_apply), peer.init, shapes),
            "step": c.stepper(wrap(ours), ours.init, shapes),
            "update": c.stepper(wrap(ours, c.update_and_apply), ours.init, shapes),
        }
        | {name: c.stepper(wrap(peer, c.update_and_apply), peer.init, shapes) for name in control},
        rounds=31,
    )


def small(weights: float) -> None:
    """Trees on which the overhead of each leaf counts."""
    for name, shapes in TREES.items():
        ratios(f"{name}, jit", both_ways(PEER, adam_jax.adamw(), shapes))
        ratios(f"{name}, scan of 300", both_ways(PEER, adam_jax.adamw(), shapes, c.scanned))


def eager(weights: float) -> None:
    """`update` without jit, as typed in a notebook."""
    for name, shapes in (TREES | {"transformer": c.transformer(weights)}).items():
        params, calls = c.arrays(shapes), {}
        for label, tx in {"optax": PEER, "update": adam_jax.adamw()}.items():
            calls[label] = functools.partial(tx.update, params, tx.init(params), params)
        ratios(f"{name}, no jit", race(calls, rounds=9))


def tracing(weights: float) -> None:
    """Tracing an update of 600 leaves with nothing cached, and then lowering it as well."""
    params = c.arrays(c.SMALL_LEAVES)

    def trace(tx: Any, state: Any, lower: bool) -> None:
        jax.clear_caches()
        traced = jax.jit(lambda *args: tx.update(*args)).trace(params, state, params)
        if lower:
            traced.lower()

    for lower in (False, True):
        txs = {"optax": PEER, "update": adam_jax.adamw()}
        calls = {n: functools.partial(trace, tx, tx.init(params), lower) for n, tx in txs.items()}
        ratios("600 leaves, trace" + " and lower" * lower, race(calls, rounds=9))


def first_result(ours: bool) -> None:
    tx, how = (adam_jax.adamw(), adam_jax.step) if ours else (PEER, c.update_and_apply)
    call = c.stepper(c.donated(tx, how), tx.init, c.SMALL_LEAVES)
    start = time.perf_counter()
    jax.block_until_ready(call())
    print(time.perf_counter() - start)


def startup(weights: float) -> None:
    """New processes: the first step on 600 leaves, and what the import adds to Optax's."""

    def run(code: str) -> float:
        return float(subprocess.check_output([sys.executable, "-c", code], text=True))

    first = "from benchmarks.speed import first_result; first_result({})"
    times = [(run(first.format(False)), run(first.format(True))) for _ in range(3)]
    peer, ours = map(statistics.median, zip(*times, strict=True))
    ratios("600 leaves, first result", {"optax": peer, "step": ours})
    timed = "import optax; from time import time; t = time(); import adam_jax; print(time() - t)"
    print(f"import adam_jax adds {statistics.median(run(timed) for _ in range(3)):.3f} s")


def sizes(weights: float) -> None:
    """From 1k weights to ten times ``--weights``."""
    for n in (1e3, 1e4, 1e5, 1e6, 1e7):
        shapes = c.mlp(*[round((n / 2) ** 0.5)] * 3)
        ratios(f"{c.size(shapes):,}, jit", both_ways(PEER, adam_jax.adamw(), shapes))
        if n < 1e7:
            ratios(
                f"{c.size(shapes):,}, scan", both_ways(PEER, adam_jax.adamw(), shapes, c.scanned)
            )
    shapes = c.transformer(10 * weights)
    ratios(f"{c.size(shapes):,}, jit", both_ways(PEER, adam_jax.adamw(), shapes))


def family(weights: float) -> None:
    """Each optimizer against its twin in Optax."""
    names = "adam nadamw amsgrad adamax radam rmsprop adopt adabelief yogi lamb"
    for name in names.split():
        peer = (optax.contrib.adopt if name == "adopt" else getattr(optax, name))(1e-3)
        for shapes in (c.mlp(24, 24, 16), c.mlp(700, 900, 4000, 1100)):
            seconds = both_ways(peer, getattr(adam_jax, name)(1e-3), shapes)
            ratios(f"{name}, {c.size(shapes):,}", seconds)


def recipes(weights: float) -> None:
    """The newer optimizers against their twins, on the transformer's tree."""

    def cautious_step(u: jax.Array, g: jax.Array) -> jax.Array:
        agrees = (u * g > 0).astype(u.dtype)
        return u * agrees / jnp.maximum(agrees.mean(), 1e-3)

    def cautious_update(grads: Any, state: Any, params: Any) -> Any:
        # Optax has no cautious AdamW. This is its adamw, with the mask between the links.
        updates, moments = optax.scale_by_adam().update(grads, state[0])
        updates = jax.tree.map(cautious_step, updates, grads)
        return jax.tree.map(lambda u, w: -1e-3 * (u + 1e-4 * w), updates, params), (
            moments,
            *state[1:],
        )

    pairs = {
        "ademamix": (optax.contrib.ademamix(1e-3), adam_jax.ademamix()),
        "adan": (optax.adan(1e-3), adam_jax.adan()),
        "schedule_free_adamw": (
            optax.contrib.schedule_free_adamw(),
            adam_jax.schedule_free_adamw(),
        ),
        "cautious adamw": (
            optax.GradientTransformation(PEER.init, cautious_update),
            adam_jax.adamw(cautious=True),
        ),
    }
    for name, pair in pairs.items():
        ratios(name, both_ways(*pair, c.transformer(weights)))


def frameworks(weights: float) -> None:
    """Other ways to call an optimizer, and whole training steps."""
    from benchmarks import interfaces

    for title, calls in interfaces.races():
        ratios(title, race(calls, rounds=15))


def on_a_mesh(weights: float) -> None:
    from benchmarks import interfaces

    for title, calls in interfaces.races_on_a_mesh(c.transformer(weights)):
        ratios(title, race(calls))


def devices(weights: float) -> None:
    """The transformer's tree on two CPU devices, in a new process."""
    code = f"from benchmarks.speed import on_a_mesh; on_a_mesh({weights})"
    subprocess.check_call(
        [sys.executable, "-c", code], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    )


def main() -> None:
    sections = [large, small, eager, tracing, startup, sizes, family, recipes, frameworks, devices]
    harness.main(__doc__, sections, 30e6)


if __name__ == "__main__":
    main()
