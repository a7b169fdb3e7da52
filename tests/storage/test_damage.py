"""A damaged state or gradient gets the plain path's result, or an error that names the field."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import needs_kernel
from support import STORAGES, assert_same_bits, bf16, noise, wide

import adam_jax

PARAMS = {"a": noise(3, 40).astype(bf16), "b": noise(70).astype(bf16)}
RATE = optax.constant_schedule(0.9)
OPTIMIZERS = [
    functools.partial(adam_jax.adamw, RATE, b2=RATE, weight_decay=RATE, storage="packed"),
    functools.partial(adam_jax.adamax, storage="packed", rounding="compensated"),
    functools.partial(adam_jax.amsgrad, **STORAGES["bfloat16"]),
    functools.partial(adam_jax.rmsprop, momentum=0.9),
]
DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "int32", "uint32", "complex64"]
DTYPES += ["float8_e4m3fn", "float16", "bfloat16", "float32"]
DAMAGES = {
    **{name: functools.partial(jnp.asarray, dtype=name) for name in DTYPES},
    "shorter": lambda x: x.ravel()[1:],
    "longer": lambda x: jnp.tile(x.ravel(), 2),
    "another axis": lambda x: x[None],
    "one number": lambda x: x.sum(dtype=x.dtype),
    "a pair": lambda x: (x, x),
    "missing": lambda x: None,
    "zeros": jnp.zeros_like,
    "the largest": lambda x: jnp.full_like(x, -1 if x.dtype.kind == "i" else 65535),
}


@functools.cache
def trained(number):
    kernel, plain = (OPTIMIZERS[number](backend=backend) for backend in ("kernel", "xla"))
    state = adam_jax.step(plain, PARAMS, PARAMS, plain.init(PARAMS))[1]
    assert (
        adam_jax.which_backend(functools.partial(adam_jax.step, kernel), PARAMS, PARAMS, state)
        == "kernel"
    )
    return kernel, plain, {"state": state, "grads": jax.device_put(PARAMS)}


def stepping(tx, grads, state):
    return adam_jax.step(tx, PARAMS, grads, state)


@needs_kernel
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(OPTIMIZERS) - 1), st.sampled_from(list(DAMAGES)), st.data())
@pytest.mark.slow
def test_any_damage_to_any_field(number, damage, data):
    whole = trained(number)[2]
    check(
        number, damage, data.draw(st.sampled_from([p for p, _ in jax.tree.leaves_with_path(whole)]))
    )


def check(number, damage, place):
    kernel, plain, whole = trained(number)
    damaged = jax.tree.map_with_path(lambda p, x: DAMAGES[damage](x) if p == place else x, whole)
    field = next((key.name for key in place[::-1] if hasattr(key, "name")), "gradient")
    try:
        got = stepping(kernel, **damaged)
    except (ValueError, TypeError) as error:
        assert field in str(error)
        assert any(remedy in str(error) for remedy in ("Pass ", "Restore ", "Make ", "use "))
        return
    want = stepping(plain, **damaged)
    chex.assert_trees_all_equal_shapes_and_dtypes(got, want, (PARAMS, damaged["state"]))
    for x, y in zip(
        *(jax.tree.leaves((w, adam_jax.moments(s))) for w, s in (got, want)), strict=True
    ):
        # A last bit may tip a rounding, which in packed storage is a quarter.
        np.testing.assert_allclose(wide(x), wide(y), rtol=0.3, atol=0.01)
        assert np.mean(np.isclose(wide(x), wide(y), rtol=1e-5, equal_nan=True)) > 0.95


TX, W = adam_jax.adam(storage="packed"), {"w": jnp.ones(1000)}
LIKE = {"state": {}, "param_groups": [{"params": [0], "betas": None, "amsgrad": False}]}
USES = {
    "step": lambda state: adam_jax.step(TX, W, W, state),
    "update": lambda state: TX.update(W, state),
    "jitted step": jax.jit(lambda state: adam_jax.step(TX, W, W, state)),
    "jitted update": jax.jit(lambda state: TX.update(W, state)),
    "moments": adam_jax.moments,
    "step_count": adam_jax.step_count,
    "learning_rate": functools.partial(adam_jax.learning_rate, TX),
    "convert to float": lambda state: adam_jax.convert_state(state, adam_jax.adam(), W),
    "convert to packed": lambda state: adam_jax.convert_state(state, TX, W),
    "to_pytorch": lambda state: adam_jax.to_pytorch(None, state, W, LIKE, ["w"]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("field", "damage"),
    [
        ("codes_v1", lambda x: x * jnp.ones(1000)),
        ("codes_v1", lambda x: x.astype(jnp.uint8)),
        ("codes_v1", lambda x: x * jnp.ones(1000, int)),
        ("mu_scale", lambda x: x[:0]),
        ("mu_scale", lambda x: x.astype(bf16)),
        ("nu_scale", lambda x: x.astype(bf16)),
        ("count", lambda x: x.astype(bf16)),
    ],
)
def test_every_function_names_the_damaged_field(use, field, damage):
    packed, rest = TX.update(W, TX.init(W))[1]
    state = packed._replace(**{field: jax.tree.map(damage, getattr(packed, field))}), rest
    with pytest.raises(ValueError, match=f"state's {field}"):
        USES[use](state)


def test_the_mean_of_float_states_trains_and_that_of_packed_ones_is_refused():
    def step_from_the_mean(tx):
        state = tx.update(W, tx.init(W))[1]
        return adam_jax.step(tx, W, W, jax.tree.map(lambda x: (x + x) / 2, state))[0]

    np.testing.assert_allclose(step_from_the_mean(adam_jax.adam(0.5))["w"], 0.5, rtol=1e-5)
    with pytest.raises(ValueError, match=r"codes_v1\['w'\] is float32"):
        step_from_the_mean(TX)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("grad", ["uint16", "float32"])
def test_a_uint16_weight_is_not_taken_for_codes(storage, grad):
    tx, w = adam_jax.adam(2.0, **STORAGES[storage]), jnp.full(4, 100, jnp.uint16)
    for update in (tx.update, jax.jit(tx.update)):
        assert_same_bits(optax.apply_updates(w, update(jnp.ones(4, grad), tx.init(w))[0]), w)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: adam_jax.accumulate(tx, 1),
        adam_jax.skip_bad_steps,
        adam_jax.average_weights,
        lambda tx: adam_jax.inject_hyperparams(adam_jax.adamw)(1e-4),
    ],
)
def test_the_mean_of_a_wrappers_states_trains_on(wrap):
    tx = wrap(adam_jax.adamw())
    state = adam_jax.step(tx, W, W, tx.init(W))[1]
    mean = jax.tree.map(lambda x: (x + x) / 2, state)
    assert_same_bits(adam_jax.step(tx, W, W, mean)[0], adam_jax.step(tx, W, W, state)[0])
