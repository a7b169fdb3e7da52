"""What the tests of the optimizers share.

Compiling is most of their cost. An un-jitted update compiles once for all values of the
hyperparameters, so tests keep to a few shapes and put their cases side by side in one array.
"""

import functools
import inspect
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference

import adam_jax

bf16 = jnp.bfloat16
COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
OPTIMIZERS = tuple(reference.DEFAULTS)
# The rest only add weight decay to one of these.
RULES = tuple(name for name in OPTIMIZERS if not name.endswith("w"))
UNPACKABLE = ("amsgrad", "rmsprop", "adabelief", "ademamix", "adan")
STORAGES = {
    "float": {},
    "bfloat16": {"mu_dtype": "bfloat16", "nu_dtype": "bfloat16"},
    "packed": {"storage": "packed"},
}
# Less work for LLVM, where a test does not depend on the machine code.
QUICK = {"xla_backend_optimization_level": 0}


def make_mesh(shape, names, kinds=None):
    """As `jax.make_mesh`. A test that needs more devices than there are is skipped."""
    devices = jax.devices(getattr(jax.config.jax_default_device, "platform", None))
    if math.prod(shape) > len(devices):
        pytest.skip(f"needs {math.prod(shape)} devices")
    return jax.make_mesh(shape, names, kinds, devices=devices)


def options(name, **wanted):
    """Keeps those of ``wanted`` that the optimizer takes. RMSProp calls b2 ``decay``."""
    taken = inspect.signature(getattr(adam_jax, name)).parameters
    if "b2" in wanted:
        wanted["decay"] = wanted["b2"]
    return {key: value for key, value in wanted.items() if key in taken}


def make(name, **wanted):
    return getattr(adam_jax, name)(**options(name, **wanted))


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def wide(x):
    x = np.asarray(x)
    return x.astype(complex if np.iscomplexobj(x) else float)


def loop(tx, grads, params, state=None):
    """Returns the stacked updates for a sequence of gradients, and the last state. No jit."""
    state, updates = tx.init(params) if state is None else state, []
    for g in grads:
        update, state = tx.update(g, state, params)
        updates.append(update)
    return jax.tree.map(lambda *x: np.stack(x), *updates), state


@functools.partial(jax.jit, static_argnums=0)
def scan(tx, grads, params, state=None):
    """As `loop`, compiled, for gradients that are stacked."""
    state = tx.init(params) if state is None else state
    return jax.lax.scan(lambda state, g: tx.update(g, state, params)[::-1], state, grads)[::-1]


def errors(got, want):
    """Returns the relative error in norm of each step."""
    got, want = (wide(x).reshape(len(x), -1) for x in (got, want))
    return np.linalg.norm(got - want, axis=1) / np.maximum(np.linalg.norm(want, axis=1), 1e-300)


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b, where = np.asarray(a), np.asarray(b), jax.tree_util.keystr(path)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), where
        assert a.tobytes() == b.tobytes(), f"{where}: {np.sum(a != b)} of {a.size} differ"


def gradients(params, steps, seed=0):
    """Returns a stack of gradients, with a mean, whose values do not depend on a leaf's place."""
    return jax.tree.map(
        lambda x: (0.5 + noise(steps, *x.shape, seed=[seed, x.size])).astype(x.dtype), params
    )


@functools.partial(jax.jit, static_argnums=(0, 4), compiler_options=QUICK)
def trained(tx, params, grads, state=None, by_update=False):
    """Returns the weights and the state after a stack of gradients."""

    def take(carry, g):
        if not by_update:
            return adam_jax.step(tx, carry[0], g, carry[1]), None
        updates, state = tx.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(take, (params, tx.init(params) if state is None else state), grads)[0]
