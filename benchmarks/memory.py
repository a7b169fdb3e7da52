"""The memory and time of whole training steps: ``python -m benchmarks.memory [SECTION ...]``.

``times`` and ``interfaces`` run on the default device. ``h100`` needs no GPU, but the packages of
``make test-h100``, and ``JAX_PLATFORMS=cpu``.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import adam_jax
from benchmarks import contenders as c
from benchmarks import harness, llama
from benchmarks.compilation import h100_mesh

PACKED = adam_jax.adamw(1e-3, storage="packed")
CLIPPED = adam_jax.chain(adam_jax.clip_by_global_norm(1.0), PACKED)
BYTE = adam_jax.adamw(1e-3, storage="byte")
CLIPPED_BYTE = adam_jax.chain(adam_jax.clip_by_global_norm(1.0), BYTE)
# The width, layers and vocabulary of each Llama.
MODELS = {
    "4B": (3072, 40, 32_000),
    "17B": (5120, 62, 32_000),
    "23B": (6144, 58, 32_000),
    "130B": (12_288, 84, 32_000),
}


def ordinary(tx: Any, loss_fn: Callable) -> Callable:
    def train(params: Any, state: Any, *args: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, *args)
        return loss, *adam_jax.step(tx, params, grads, state)

    return train


def size(tree: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(tree))


def held(program: Any) -> int:
    """Returns the bytes on each device while a compiled program runs."""
    m = program.memory_analysis()
    results = m.output_size_in_bytes - m.alias_size_in_bytes
    return m.argument_size_in_bytes + results + m.temp_size_in_bytes


def fsdp(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """Returns the types of these arrays, with each matrix's rows spread over the mesh."""

    def one(x: Any) -> jax.ShapeDtypeStruct:
        is_matrix = x.ndim > 1 and x.shape[-2] >= 256
        spec = jax.P(*[None] * (x.ndim - 2), "x") if is_matrix else jax.P()
        if jax.typeof(x).memory_space == jax.memory.Space.Host:
            # A card that is not there has no kinds of memory, but its abstract mesh takes one.
            sharding = jax.NamedSharding(mesh.abstract_mesh, spec, memory_kind="pinned_host")
        else:
            sharding = jax.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(one, tree)


class Compiled(NamedTuple):
    program: Any
    each: float  # bytes a weight on the devices
    estimate: float  # the same, from `footprint`


def for_h100(
    tx: Any,
    model: str = "4B",
    cards: int = 1,
    make: Callable = adam_jax.value_and_step,
    sequences: int = 1,
    dtype: str = "bfloat16",
    options: dict | None = None,
) -> Compiled:
    """Compiles a training step with this many sequences of 512 tokens on each card."""
    mesh, train = h100_mesh((cards, 1)), make(tx, llama.loss)
    params = llama.shapes(*MODELS[model], stacked=True, dtype=dtype)
    by_sequence = jax.NamedSharding(mesh, jax.P("x"))
    tokens = jax.ShapeDtypeStruct((cards * sequences, 513), jnp.int32, sharding=by_sequence)
    params, state = fsdp((params, jax.eval_shape(tx.init, params)), mesh)
    lowered = jax.jit(train, donate_argnums=(0, 1)).lower(params, state, tokens)
    program, count = lowered.compile(options), size(params) / cards
    asked = (tx, params) if make is ordinary else (train, params, tokens)
    return Compiled(program, held(program) / count, adam_jax.footprint(*asked).total / count)


def h100(weights: float) -> None:
    """Bytes a weight on an H100, with activations; footprint's estimate; and GiB on each card"""
    four = functools.partial(adam_jax.value_and_step, micro_batches=4)
    rows: dict[str, dict] = {
        "optax, float32": {"tx": optax.adamw(1e-3), "make": ordinary, "dtype": "float32"},
        "step, packed, float32": {"tx": PACKED, "make": ordinary, "dtype": "float32"},
        "step": {"tx": PACKED, "make": ordinary},
        "step, offload": {"tx": adam_jax.offload(PACKED), "make": ordinary},
        "step, accumulate": {"tx": adam_jax.accumulate(CLIPPED, 4), "make": ordinary},
        "value_and_step": {"tx": PACKED},
        "clipped": {"tx": CLIPPED},
        "clipped, 4 sequences": {"tx": CLIPPED, "sequences": 4},
        "clipped, 4 micro-batches": {"tx": CLIPPED, "make": four, "sequences": 4},
        "offload": {"tx": adam_jax.offload(PACKED)},
        "offload, clipped": {"tx": adam_jax.offload(CLIPPED)},
        "byte, step": {"tx": BYTE, "make": ordinary},
        "byte": {"tx": BYTE},
        "byte, clipped": {"tx": CLIPPED_BYTE},
        "byte, offload": {"tx": adam_jax.offload(BYTE)},
        "byte, 23B, clipped": {"tx": CLIPPED_BYTE, "model": "23B"},
        "byte, 130B, clipped, 8 cards": {"tx": CLIPPED_BYTE, "model": "130B", "cards": 8},
        "17B, clipped": {"tx": CLIPPED, "model": "17B"},
        "130B, clipped, 8 cards": {"tx": CLIPPED, "model": "130B", "cards": 8},
        "the same, offload": {"tx": adam_jax.offload(CLIPPED), "model": "130B", "cards": 8},
    }
    for name, row in rows.items():
        program, each, estimate = for_h100(**row)
        print(f"{name:30}{each:7.2f}{estimate:7.2f}{held(program) / 2**30:7.1f}", flush=True)


def _trainer(train: Callable, tx: Any, shapes: c.Shapes, dtype: str, tokens: Any) -> tuple:
    params = c.arrays(shapes, dtype)
    carry = [params, tx.init(params)]
    program = jax.jit(train, donate_argnums=(0, 1)).lower(*carry, tokens).compile()

    def call() -> Any:
        loss, *carry[:] = program(*carry, tokens)
        return loss, carry[0]

    return call, held(program) / c.size(shapes)


def times(weights: float) -> None:
    """value_and_step's time over that of value_and_grad and step; and bytes a weight for each"""
    layers = max(2, round(12 * (weights / 30e6) ** 0.2))
    width = llama.HEAD * max(1, round((weights / layers / 11) ** 0.5 / llama.HEAD))
    for stacked, dtype, storage, count in [
        (True, "bfloat16", "packed", 2048 if weights > 1e8 else 512),
        (True, "bfloat16", "packed", 64),
        (True, "float32", "float", 512),
        (False, "bfloat16", "packed", 512),
    ]:
        shapes = llama.shapes(width, layers, 2 * width, stacked=stacked)
        shapes = jax.tree.map(lambda x: x.shape, shapes)
        tokens = jax.random.randint(jax.random.key(0), (4, count // 4 + 1), 0, 2 * width)
        plain = adam_jax.adamw(1e-3, storage=storage)
        clipped = adam_jax.chain(adam_jax.clip_by_global_norm(1.0), plain)
        form = "in a scan" if stacked else "unrolled"
        print(f"{c.size(shapes):,} weights {form}, {dtype}, {storage}, {count} tokens")
        for title, tx, ours, parts in [
            ("unclipped", plain, plain, 1),
            ("clipped", clipped, clipped, 1),
            ("4 micro-batches", plain, plain, 4),
            ("offload", plain, adam_jax.offload(plain), 1),
        ]:
            early = adam_jax.value_and_step(ours, llama.loss, micro_batches=parts)
            pairs = {"step": (ordinary(tx, llama.loss), tx), "early": (early, ours)}
            made = {name: _trainer(*x, shapes, dtype, tokens) for name, x in pairs.items()}
            seconds = harness.race({name: x[0] for name, x in made.items()}, rounds=7)
            ratio, sizes = seconds["early"] / seconds["step"], [x[1] for x in made.values()]
            took = f"{ratio:5.2f} x {seconds['step'] * 1e3:.3g} ms"
            print(f"  {title:16}{took}; {sizes[1]:.2f} bytes, for {sizes[0]:.2f}", flush=True)


def _mlp(params: Any, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        return x + jnp.tanh(x @ w["kernel"] + w["bias"]), None

    return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)


def _through(way: str, make: Callable, tx: Any, width: int) -> Callable:
    """Returns a call that takes a step, or 20, on an MLP of 8 layers at batch 32."""
    train, x = make(tx, _mlp), jnp.ones((32, width))
    params = c.arrays({"kernel": (8, width, width), "bias": (8, width)})
    carry: Any = params, tx.init(params)

    def step(carry: Any, _: None = None) -> Any:
        loss, *carry = train(*carry, x)
        return tuple(carry), loss

    def of_linen(state: Any) -> Any:
        if make is ordinary:
            return state.apply_gradients(grads=jax.grad(_mlp)(state.params, x)), None
        return state.value_and_step(_mlp, x)[::-1]

    donating = functools.partial(jax.jit, donate_argnums=0)
    if way == "vmap":
        carry = jax.tree.map(lambda x: jnp.stack([x] * 4), carry)
    if way == "linen":
        carry = adam_jax.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
    run = {
        "jit": lambda: donating(step),
        "scan": lambda: donating(lambda carry: jax.lax.scan(step, carry, length=20)),
        "vmap": lambda: donating(jax.vmap(step)),
        "linen": lambda: donating(of_linen),
        "Equinox": lambda: importlib.import_module("equinox").filter_jit(step, donate="all"),
        "no jit": lambda: step,
    }[way]()

    def call() -> Any:
        nonlocal carry
        carry, _ = run(carry)
        return carry

    return call


def interfaces(weights: float) -> None:
    """The same ratio for a small and a large MLP in float32: unclipped, and clipped"""
    plain = adam_jax.adamw(1e-3)
    clipped = adam_jax.chain(adam_jax.clip_by_global_norm(1.0), plain)
    for width in 48, round((weights / 32) ** 0.5):
        for way in "jit", "scan", "vmap", "linen", "Equinox", "no jit":
            found = []
            for tx in plain, clipped:
                makers = {"step": ordinary, "early": adam_jax.value_and_step}
                seconds = harness.race({k: _through(way, x, tx, width) for k, x in makers.items()})
                found += [
                    f"{seconds['early'] / seconds['step']:.2f} x {seconds['step'] * 1e3:.3g} ms"
                ]
            print(f"{8 * width * (width + 1):9,} weights, {way:8}", "; ".join(found), flush=True)


if __name__ == "__main__":
    harness.main(
        __doc__, [times, interfaces, h100], 30e6 if jax.default_backend() == "cpu" else 2e9
    )
