"""The wrappers with a state that is split, in host memory, damaged or another's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import bf16, make_mesh, noise

import adam_jax
from adam_jax import accumulate, average_weights, inject_hyperparams, skip_bad_steps

W = {"w": noise(8, 4)}
ADAM = adam_jax.adam(0.1)
WRAPPERS = {
    "accumulate": accumulate(ADAM, 2),
    "skip": skip_bad_steps(ADAM, spike_ratio=5.0),
    "average": average_weights(ADAM),
    "inject": inject_hyperparams(adam_jax.adam)(optax.constant_schedule(0.1)),
}


def by_update(tx, params, grads, state):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("take", [adam_jax.step, by_update])
@pytest.mark.parametrize(
    ("inner", "weights", "kept"),
    [
        (ADAM, jax.P(), jax.P("x")),
        (optax.adam(0.1), jax.P(), jax.P("x")),
        (ADAM, jax.P("x"), jax.P()),
        (ADAM, jax.P(None, "x"), jax.P("x")),
    ],
    ids=["split", "optax", "whole", "crossed"],
)
@pytest.mark.slow
def test_state_sharded_unlike_the_weights(inner, weights, kept, take, jit):
    tx = skip_bad_steps(accumulate(average_weights(skip_bad_steps(inner)), 2))
    call = jax.jit(take, static_argnums=0) if jit else take
    with jax.set_mesh(make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        params = grads = jax.device_put(W, weights)
        state = tx.init(jax.device_put(W, kept))
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (params, state, params))
        for _ in range(2):
            params, state = call(tx, params, grads, state)
        got = params, state, adam_jax.averaged_weights(state, params)
        assert jax.tree.map(lambda x: jax.typeof(x).sharding.spec, got) == specs
    want = {"w": W["w"] - 0.1 * np.sign(W["w"])}
    chex.assert_trees_all_close(jax.device_get(got[::2]), (want, want), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, bf16])
def test_the_average_starts_in_host_memory(dtype):
    host = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P(), memory_kind="pinned_host")
    params = jax.device_put({"w": jnp.ones(4, dtype)}, host)
    tx = skip_bad_steps(average_weights(optax.sgd(1.0)))
    for init in tx.init, jax.jit(tx.init):
        np.testing.assert_array_equal(adam_jax.averaged_weights(init(params), params)["w"], 1)


@pytest.mark.parametrize("take", [adam_jax.step, by_update])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_foreign_state(name, take):
    tx = WRAPPERS[name]
    with pytest.raises(ValueError, match=r"state is a tuple, where .* keeps a .*convert_state"):
        take(tx, W, W, ADAM.init(W))
    take(tx, W, W, adam_jax.convert_state(ADAM.init(W), tx, W))
    with pytest.raises(ValueError, match=r"state is a dict, .*restore checkpoints into that\.$"):
        take(tx, W, W, tx.init(W)._asdict())


FIELDS = {
    "accumulate": ["mini_step", "gradient_step", "acc_grads"],
    "skip": ["skipped", "skipped_in_a_row", "usual_norm", "norms_seen"],
    "average": ["count", "average"],
    "inject": ["count", "hyperparams", "hyperparams_states"],
}


@pytest.mark.parametrize("take", [adam_jax.step, jax.jit(by_update, static_argnums=0)])
@pytest.mark.parametrize(("name", "field"), [(n, x) for n, names in FIELDS.items() for x in names])
def test_a_damaged_field(name, field, take):
    tx = WRAPPERS[name]
    state = tx.init(W)

    def damaged(fn):
        return state._replace(**{field: jax.tree.map(fn, getattr(state, field))})

    for fn in (lambda x: x[None]), (lambda x: None), (lambda x: {"x": x}):
        with pytest.raises(ValueError, match=rf"\b{field}\b.*\binit\b"):
            take(tx, W, W, damaged(fn))
    for dtype in bf16, np.int8:
        cast = damaged(lambda x, dtype=dtype: x.astype(dtype))
        with pytest.raises(ValueError, match=rf"\b{field}\b.* is {np.dtype(dtype)}.*convert_state"):
            take(tx, W, W, cast)
        mended = adam_jax.convert_state(cast, tx, W)
        chex.assert_trees_all_equal_shapes_and_dtypes(mended, state)


def test_an_average_of_other_weights_is_not_read():
    with pytest.raises(ValueError, match=r"average has shape \(8, 4\) for w, .* shape \(4,\)"):
        adam_jax.averaged_weights(WRAPPERS["average"].init(W), {"w": W["w"][0]})
    with pytest.raises(ValueError, match="average has nothing for new"):
        adam_jax.averaged_weights(WRAPPERS["average"].init(W), W | {"new": 1.0})


def test_a_missing_hyperparameter_does_not_fall_back_to_the_default():
    tx = inject_hyperparams(adam_jax.adam)(0.1)
    state = tx.init(W)
    del state.hyperparams["learning_rate"]
    with pytest.raises(ValueError, match=r"hyperparams has .* keeps .*learning_rate"):
        tx.update(W, state)


@pytest.mark.parametrize("wrap", [lambda tx: accumulate(tx, 2), skip_bad_steps, average_weights])
def test_a_factory_is_no_optimizer(wrap):
    with pytest.raises(TypeError, match=r"tx=<function adam.* has no init"):
        wrap(adam_jax.adam)
