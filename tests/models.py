"""Small models whose layers run in a scan, and the ordinary way to train them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from support import QUICK, noise

import adam_jax

LAYERS, WIDTH, WORDS = 4, 16, 24
TOKENS = np.random.default_rng(0).integers(WORDS, size=(8, 5), dtype=np.int32)


def weights(dtype="float32", **more):
    shapes = {"embed": (WORDS, WIDTH), "w": (LAYERS, WIDTH, WIDTH), "b": (LAYERS, WIDTH)} | more
    return {
        name: jnp.asarray(noise(*shape, seed=i) / 4, dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }


def block(x, layer):
    w, b = layer
    return x + jnp.tanh(x @ w.astype(x.dtype) + b), None


def stack(params, x, block=block, **options):
    return lax.scan(block, x, (params["w"], params["b"]), **options)[0]


def language(layers):
    """Returns the loss of a model with a tied embedding around ``layers(params, x, *args)``."""

    def loss(params, tokens, *args):
        table = params["embed"].astype(jnp.float32)
        logits = layers(params, table[tokens[:, :-1]], *args) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss


LOSS = language(functools.partial(stack, block=jax.checkpoint(block)))


def ordinary(tx, loss_fn, has_aux=False):
    def train(params, state, *args):
        loss, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, *args)
        return loss, *adam_jax.step(tx, params, grads, state)

    return train


def run(train, params, state, *args, steps=3):
    """Returns the last loss, the weights and the state."""
    train = jax.jit(train, compiler_options=QUICK)
    for _ in range(steps):
        loss, params, state = train(params, state, *args)
    return loss, params, state


def assert_alike(got, want, tipped=0.0):
    """Equal to float32 rounding, apart from a share of the elements that were rounded at random."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b, where = np.asarray(a), np.asarray(b), jax.tree_util.keystr(path)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), where
        is_coarse, a, b = a.dtype.itemsize < 4, a.astype(float), b.astype(float)
        differ = a != b if is_coarse else np.abs(a - b) > 2e-5 * np.abs(b).max()
        assert differ.mean() <= tipped, f"{where}: {differ.sum()} of {a.size} differ"
