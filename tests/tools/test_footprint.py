"""`footprint` against the bytes of real arrays, and of compiled programs."""

import jax
import jax.numpy as jnp
import models
import pytest
from support import make_mesh

import adam_jax
from benchmarks import llama, memory

PACKED = adam_jax.adamw(storage="packed")


def on_a_device(tree):
    return sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(tree))


def test_each_leaf_counts_with_its_own_sharding():
    mesh = make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    params = {
        "base": jnp.ones((64, 64), jnp.bfloat16),
        "a": jnp.ones((64, 2)),
        "b": jnp.ones((4, 64)),
    }
    specs = {"base": jax.P("x"), "a": jax.P(), "b": jax.P(None, "x")}
    params = jax.device_put(params, {name: jax.NamedSharding(mesh, x) for name, x in specs.items()})
    tx = adam_jax.accumulate(adam_jax.adamw(groups={"base": {"frozen": True}}), 2)
    found = adam_jax.footprint(tx, params)
    assert (found.weights, found.state) == (on_a_device(params), on_a_device(tx.init(params)))
    assert found.gradients == on_a_device([params["a"], params["b"]])
    assert found.total == found.weights + found.state + found.gradients and not found.host
    assert adam_jax.footprint(tx, params, devices=2).weights == (8192 + 512 + 1024) / 2


def test_the_losses_arguments_count():
    def loss_fn(params, x, base):
        return params["t"] * jnp.sum(x @ (base + params["a"]))

    params, base = {"a": jnp.ones(4000), "t": 2.0}, jax.ShapeDtypeStruct((4000, 4000), "float32")
    train = jax.jit(adam_jax.value_and_step(PACKED, loss_fn))
    found = adam_jax.footprint(train, params, jnp.ones(4000), base=base)
    assert found.total > found.arguments == 4 * 4000 * 4001
    assert "whole gradient, as the model is so small that this is faster: a, t" in str(found)


@pytest.mark.cpu
@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.slow
def test_the_estimate_is_near_the_compilers_count(parts):
    params, tx = llama.shapes(512, 24, 2000, stacked=True), adam_jax.adamw()
    train = adam_jax.value_and_step(tx, llama.loss, micro_batches=parts)
    tokens = jax.ShapeDtypeStruct((16, 257), "int32")
    lowered = jax.jit(train, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), tokens
    )
    found = adam_jax.footprint(train, params, tokens)
    assert found.total == pytest.approx(memory.held(lowered.compile()), rel=0.15)
    assert found.activations > 0.1 * found.total


def test_offload_moves_the_state_to_the_host():
    params = llama.shapes(stacked=True, dtype="bfloat16")
    near, far = (adam_jax.footprint(tx, params) for tx in (PACKED, adam_jax.offload(PACKED)))
    assert far.host == near.weights and 0 < far.state < near.state / 10


def test_errors():
    with pytest.raises(TypeError, match="arguments, and no loss"):
        adam_jax.footprint(PACKED, models.weights(), models.TOKENS)
    with pytest.raises(ValueError, match="devices=0"):
        adam_jax.footprint(PACKED, models.weights(), devices=0)
