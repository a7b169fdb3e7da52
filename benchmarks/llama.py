"""A Llama in plain JAX, with its layers in a list or stacked. The defaults make 1.1B weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

HEAD = 64


def shapes(
    width: int = 2048,
    layers: int = 22,
    vocabulary: int = 32_000,
    *,
    stacked: bool = False,
    dtype: Any = jnp.float32,
    sharding: Any = None,
) -> dict[str, Any]:
    """The weights as ``ShapeDtypeStruct``s: 9 leaves a layer and 3 more, or 12 if stacked."""
    if width % HEAD:
        raise ValueError(f"width is {width}, but must be a multiple of {HEAD}, a head's size.")
    shared, hidden = HEAD * math.gcd(width // HEAD, 4), width * 11 // 4

    def leaf(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def layer(*stack: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "norm1": leaf(*stack, width),
            "q": leaf(*stack, width, width),
            "k": leaf(*stack, width, shared),
            "v": leaf(*stack, width, shared),
            "out": leaf(*stack, width, width),
            "norm2": leaf(*stack, width),
            "gate": leaf(*stack, width, hidden),
            "up": leaf(*stack, width, hidden),
            "down": leaf(*stack, hidden, width),
        }

    return {
        "embedding": leaf(vocabulary, width),
        "layers": layer(layers) if stacked else [layer() for _ in range(layers)],
        "norm": leaf(width),
        "head": leaf(width, vocabulary),
    }


def dimensions(weights: float) -> tuple[int, int, int]:
    """The width, layers and vocabulary that give roughly this many weights."""
    scale = (weights / 1.1e9) ** (1 / 3)
    return HEAD * max(1, round(32 * scale)), max(1, round(22 * scale)), math.ceil(32_000 * scale**2)


def normalize(x: jax.Array, gain: jax.Array) -> jax.Array:
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-5) * gain).astype(x.dtype)


def rotate(x: jax.Array) -> jax.Array:
    """Rotary positions, for ``x`` of shape (batch, length, heads, HEAD)."""
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def block(x: jax.Array, layer: dict[str, jax.Array]) -> jax.Array:
    w = jax.tree.map(lambda w: w.astype(x.dtype), layer)
    h = normalize(x, w["norm1"])
    q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x += mixed.reshape(x.shape) @ w["out"]
    h = normalize(x, w["norm2"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def loss(
    params: dict[str, Any], tokens: jax.Array, dtype: Any = jnp.bfloat16, remat: bool = True
) -> jax.Array:
    """The mean loss of each next token of (batch, length + 1), computed in ``dtype``.

    With ``remat``, each layer is under ``jax.checkpoint``. Stacked layers run in ``lax.scan``.
    """
    x = params["embedding"][tokens[:, :-1]].astype(dtype)
    recomputed = jax.checkpoint(block) if remat else block
    if isinstance(params["layers"], dict):
        x, _ = jax.lax.scan(lambda x, layer: (recomputed(x, layer), None), x, params["layers"])
    else:
        for layer in params["layers"]:
            x = recomputed(x, layer)
    logits = (normalize(x, params["norm"]) @ params["head"].astype(x.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
