"""Bad input gets an error that names what is wrong."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import OPTIMIZERS, UNPACKABLE, bf16, make, options

import adam_jax

W = np.ones(64, np.float32)
EVERY = [*OPTIMIZERS, *(name for name in adam_jax.__all__ if name.startswith("scale_by_"))]
NEGATIVE_OR_NOT_FINITE = (-1e-3, math.nan, math.inf)
BAD = {
    **dict.fromkeys(["b1", "b2", "decay"], (1, 1.5, -0.1, math.nan, np.float32(1), None, "0.9")),
    **dict.fromkeys(["eps", "eps_root"], (*NEGATIVE_OR_NOT_FINITE, None, lambda count: 1e-8)),
    **dict.fromkeys(
        ["learning_rate", "step_size"], (*NEGATIVE_OR_NOT_FINITE, 1j, np.ones(2), None)
    ),
    **dict.fromkeys(["weight_decay", "threshold", "initial_scale"], NEGATIVE_OR_NOT_FINITE),
    **dict.fromkeys(["a", "b"], (0, *NEGATIVE_OR_NOT_FINITE)),
    **dict.fromkeys(["storage", "rounding", "backend", "convention"], ("other", None)),
    "momentum": (1.5, *NEGATIVE_OR_NOT_FINITE),
    "mu_dtype": (jnp.int8, bool, "half a float", "float8_e4m3fn", "float8_e5m2"),
    "nu_dtype": (jnp.int32, jnp.float16, "float8_e8m0fnu"),
}


@pytest.mark.parametrize("name", EVERY)
def test_a_value_out_of_range_is_refused_by_name(name):
    taken = options(name, **BAD)
    assert taken
    for argument, values in taken.items():
        for value in values:
            with pytest.raises(ValueError, match=rf"^{argument}\b"):
                getattr(adam_jax, name)(**{argument: value})


def test_a_concrete_array_is_checked_and_a_tracer_is_not():
    with pytest.raises(ValueError, match=r"b2=1\.5"):
        adam_jax.adam(b2=jnp.float32(1.5))
    state = jax.eval_shape(lambda b2: adam_jax.adam(b2=b2).init(W), 1.5)
    assert state[0].nu.shape == W.shape


@pytest.mark.parametrize("steps", [0, 0.5, 2.5, -1])
def test_an_epoch_has_a_whole_number_of_steps(steps):
    with pytest.raises(ValueError, match="steps_per_epoch"):
        adam_jax.inverse_sqrt_schedule(0.1, steps)


def test_a_schedule_must_give_one_number():
    tx = adam_jax.adam(lambda count: jnp.ones(64))
    with pytest.raises(ValueError, match="learning_rate must be one real number"):
        tx.update(W, tx.init(W))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [(name, {}, "nu_dtype='bfloat16'") for name in UNPACKABLE]
    + [
        ("rmsprop", {"centered": True}, "nu_dtype='bfloat16'"),
        ("adam", {"mu_dtype": bf16}, "mu_dtype"),
        ("adam", {"nu_dtype": bf16}, "nu_dtype"),
        ("adam", {"b2": 0.999999}, "b2=0.999999"),
        ("adam", {"b1": 0.99}, "b1=0.99"),
        ("adopt", {"clip_value_fn": 1e6}, "clip_value_fn=1000000"),
        ("adam", {"b1": 0.95, "b2": 0.9}, "b1=0.95 and b2=0.9"),
        ("adamax", {"b1": 0.92, "b2": 0.9}, "b1=0.92 and b2=0.9"),
        ("adopt", {"use_clipping": False}, "use_clipping"),
    ],
)
def test_settings_that_packed_storage_cannot_hold_are_refused(name, changes, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        make(name, storage="packed", **changes)


@pytest.mark.parametrize("changes", [{"storage": "packed"}, {"mu_dtype": bf16}])
def test_a_real_storage_refuses_complex_weights(changes):
    with pytest.raises(ValueError, match=r"\['z'\] is complex64"):
        adam_jax.adam(**changes).init({"z": W.astype(np.complex64)})


def test_a_real_weight_refuses_a_complex_gradient():
    tx = adam_jax.adam()
    with pytest.raises(TypeError, match=r"\['w'\] is complex64"):
        tx.update({"w": W.astype(np.complex64)}, tx.init({"w": W}))


def test_a_leaf_that_is_no_array_is_named():
    with pytest.raises(TypeError, match=r"\['activation'\]"):
        adam_jax.adam().init({"w": W, "activation": "relu"})


@pytest.mark.parametrize(
    "tx",
    [
        adam_jax.adamw(),
        adam_jax.lamb(),
        adam_jax.adam(rounding="compensated"),
        adam_jax.round_weights(optax.sgd(0.1)),
    ],
)
def test_missing_params_are_asked_for(tx):
    with pytest.raises(ValueError, match="params is None"):
        tx.update(W, tx.init(W))


def test_trees_that_differ_are_refused():
    tx, params = adam_jax.adamw(), {"a": W, "b": W}
    state = tx.init(params)
    with pytest.raises(ValueError, match="different trees"):
        tx.update({"a": W}, state, params)
    with pytest.raises(ValueError, match="params are different trees"):
        tx.update(params, state, {"a": W})
    with pytest.raises(ValueError, match=r"\['b'\], but no state"):
        tx.update(params, tx.init({"a": W, "b": None}), params)
    with pytest.raises(ValueError, match=r"\['b'\] has shape \(64,\), but its weight has shape"):
        tx.update(params, state, {"a": W, "b": W[:1]})
    masked = adam_jax.adamw(mask={"c": True})
    with pytest.raises(ValueError, match="mask does not fit"):
        masked.update(params, masked.init(params), params)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (adam_jax.adam(), adam_jax.adamw()),
        (adam_jax.adam(), adam_jax.scale_by_adam()),
        (adam_jax.adam(), adam_jax.amsgrad()),
        (adam_jax.adam(), adam_jax.adam(storage="packed")),
        (adam_jax.adam(), adam_jax.adam(b2=lambda _: 0.9)),
        (adam_jax.adam(storage="packed"), adam_jax.adamax(storage="packed")),
        (adam_jax.adamw(), adam_jax.adam(rounding="compensated")),
        (adam_jax.rmsprop(), adam_jax.rmsprop(momentum=0.9)),
    ],
)
def test_another_optimizers_state_is_refused(one, other):
    for tx, state in ((one, other.init(W)), (other, one.init(W)), (one, None), (one, W)):
        with pytest.raises(ValueError, match="this optimizer's init did not make"):
            tx.update(W, state, W)


def test_a_state_without_a_count_cannot_seed_the_rounding():
    tx, w = adam_jax.rmsprop(), W.astype(bf16)
    with pytest.raises(ValueError, match="convert_state"):
        tx.update(w, optax.rmsprop(0.1).init(w), w)


def test_optaxs_float16_nu_is_refused():
    w = W.astype(np.float16)
    with pytest.raises(ValueError, match=r"nu is float16.*convert_state"):
        adam_jax.adam().update(w, optax.adam(0.1, eps=1e-4).init(w))


def test_reading_a_state_says_why_it_cannot():
    two = optax.chain(adam_jax.adam(), adam_jax.adam())
    for read in (adam_jax.moments, adam_jax.step_count):
        with pytest.raises(ValueError, match="holds no set of moments"):
            read(optax.sgd(0.1).init(W))
        with pytest.raises(ValueError, match=r"more than one .* state\[0\]\[0\], state\[1\]\[0\]"):
            read(two.init(W))
    with pytest.raises(ValueError, match="does not count steps"):
        adam_jax.step_count(adam_jax.rmsprop().init(W))
    renamed = optax.inject_hyperparams(lambda lr: adam_jax.adam(lr))(0.1)
    for tx, words in [
        (two, "more than one learning rate"),
        (optax.adam(0.1), "no adam_jax learning rate"),
        (adam_jax.scale_by_adam(), "scale_by_step_size"),
        (optax.flatten(adam_jax.adam()), "needs the real weights"),
        (renamed, "Name the argument learning_rate"),
    ]:
        with pytest.raises(ValueError, match=words):
            adam_jax.learning_rate(tx, tx.init(W))
    with pytest.raises(ValueError, match="does not belong to tx"):
        adam_jax.learning_rate(two, optax.EmptyState())
