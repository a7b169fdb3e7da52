"""The compiled step: its memory, its donated buffers, and its export."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from kernels import needs_kernel
from support import QUICK, RULES, STORAGES, assert_same_bits, bf16, make, noise

import adam_jax

pytestmark = pytest.mark.cpu  # tests/h100 has the same for a GPU.

SHAPE = (1024, 1024)


def stepper(tx, fused):
    def step(params, grads, state):
        if fused:
            return adam_jax.step(tx, params, grads, state)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 2))


def memory(tx, dtype, fused):
    w = jax.ShapeDtypeStruct(SHAPE, dtype)
    lowered = stepper(tx, fused).lower(w, w, jax.eval_shape(tx.init, w))
    return lowered.compile(QUICK).memory_analysis()


@pytest.mark.parametrize(
    ("name", "dtype", "changes", "fused"),
    # LAMB has to hold a leaf's whole step while it takes the norm.
    [(name, "float32", {}, False) for name in RULES if name != "lamb"]
    + [(name, "float32", {"storage": "packed"}, False) for name in ("nadam", "adamax", "adopt")]
    + [(x, "bfloat16", {"storage": "packed", "backend": "xla"}, False) for x in ("nadam", "adamax")]
    + [
        ("adamw", dtype, STORAGES[storage] | {"backend": backend}, fused)
        for dtype in ("float32", "bfloat16")
        for storage in STORAGES
        for backend, fused in (("xla", False), ("xla", True), ("auto", False), ("kernel", True))
        if (dtype, backend) != ("bfloat16", "auto")  # See the next two tests.
    ]
    + [("adamw", "bfloat16", {"rounding": "compensated"}, True)]
    + [("adamw", "float16", {"storage": "packed"}, True)],
    ids=str,
)
@pytest.mark.slow
def test_the_donated_step_has_no_full_size_temporary(name, dtype, changes, fused):
    found = memory(make(name, **changes), dtype, fused)
    assert found.temp_size_in_bytes < np.prod(SHAPE) / 4
    assert found.output_size_in_bytes - found.alias_size_in_bytes < 1000


@needs_kernel
@pytest.mark.parametrize("storage", STORAGES)
def test_16_bit_updates_of_given_gradients_take_turns_in_memory(storage):
    tx, params = adam_jax.adamw(**STORAGES[storage]), [jax.ShapeDtypeStruct(SHAPE, bf16)] * 12
    lowered = stepper(tx, False).lower(params, params, jax.eval_shape(tx.init, params))
    assert lowered.compile(QUICK).memory_analysis().temp_size_in_bytes < 3.1 * 2 * np.prod(SHAPE)


@needs_kernel
@pytest.mark.parametrize("storage", STORAGES)
def test_a_16_bit_update_takes_the_place_of_a_gradient_that_was_just_made(storage):
    tx, w = adam_jax.adamw(**STORAGES[storage]), jax.ShapeDtypeStruct(SHAPE, bf16)

    def temporaries(fused):
        train = jax.jit(
            lambda w, x, s: stepper(tx, fused).__wrapped__(w, -x, s), donate_argnums=(0, 2)
        )
        compiled = train.lower(w, w, jax.eval_shape(tx.init, w)).compile(QUICK)
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(False) < temporaries(True) + 10_000 < 2.1 * np.prod(SHAPE)


@needs_kernel
@pytest.mark.parametrize("storage", ["float", "packed"])
def test_a_chain_that_rounds_after_a_later_link_has_no_temporary(storage):
    tx = optax.chain(adam_jax.adamw(storage=storage), optax.scale(0.5))
    assert memory(tx, bf16, fused=True).temp_size_in_bytes < np.prod(SHAPE) / 4


@pytest.mark.parametrize("storage", STORAGES)
def test_a_fresh_state_can_be_donated(storage):
    # Donation fails where two leaves of a state share one buffer.
    rate = optax.constant_schedule(0.9)
    tx = adam_jax.adamw(rate, rate, rate, weight_decay=rate, **STORAGES[storage])
    params = {"w": jnp.ones(64), "index": jnp.ones(2, int)}
    grads, state = {"w": noise(64), "index": None}, tx.init(params)
    step = stepper(tx, fused=True)
    new = step(params, grads, state)
    assert all(x.is_deleted() for x in jax.tree.leaves((params, state)))
    assert adam_jax.step_count(step(new[0], grads, new[1])[1]) == 2


@pytest.mark.parametrize("storage", STORAGES)
def test_one_export_serves_cpu_cuda_and_tpu(storage):
    tx = adam_jax.adamw(0.01, backend="kernel", **STORAGES[storage])
    w, g = noise(256).astype(bf16), noise(256, seed=1).astype(bf16)
    state = tx.init(w)
    exported = jax.export.export(stepper(tx, True), platforms=("cpu", "cuda", "tpu"))(w, g, state)
    assert exported.platforms == ("cpu", "cuda", "tpu")
    assert "custom_call" not in exported.mlir_module()
    want = adam_jax.step(tx, w, g, state)
    assert_same_bits(exported.call(w, g, state)[0], want[0])


def test_an_export_with_symbolic_shapes_rounds_the_same():
    tx, w = adam_jax.adamw(0.01, storage="packed"), noise(8, 16).astype(bf16)
    step = jax.jit(lambda w: adam_jax.step(tx, w, w, tx.init(w))[0])
    any_matrix = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, columns"), bf16)
    assert_same_bits(jax.export.export(step)(any_matrix).call(w), step(w))
