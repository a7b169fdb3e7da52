"""Schedule-free AdamW and cautious updates. AdEMAMix and Adan are in every test of the family."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from kernels import needs_kernel
from support import assert_same_bits, bf16, errors, loop, make, noise, wide

import adam_jax
from adam_jax import schedule_free_adamw, schedule_free_eval_params

W, GRADS = noise(1024), noise(30, 1024, seed=1) + 0.5


def through_update(tx, params, grads, state):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(tx, how, w, grads, state=None):
    state = tx.init(w) if state is None else state
    return jax.lax.scan(lambda carry, g: (how(tx, carry[0], g, carry[1]), None), (w, state), grads)[
        0
    ]


def test_schedule_free_has_optaxs_arguments():
    theirs = inspect.signature(optax.contrib.schedule_free_adamw).parameters.values()
    ours = list(inspect.signature(schedule_free_adamw).parameters.values())[: len(theirs)]
    assert [(x.name, x.default) for x in ours] == [(x.name, x.default) for x in theirs]


@pytest.mark.parametrize("how", [adam_jax.step, through_update])
@pytest.mark.parametrize(
    "options",
    [{}, {"warmup_steps": 8, "weight_decay": 0.3, "b1": 0.95, "b2": 0.9, "weight_lr_power": 1.0}],
    ids=["defaults", "all"],
)
def test_schedule_free_has_optaxs_state_and_results(how, options):
    with jax.enable_x64(True):
        ours, theirs = (
            x(0.05, **options) for x in (schedule_free_adamw, optax.contrib.schedule_free_adamw)
        )
        w, grads = wide(W), wide(GRADS)
        assert_same_bits(ours.init(w), theirs.init(w))
        want = train(theirs, through_update, w, grads)
        # Ours takes over from Optax, as after loading its checkpoint.
        w, state = train(theirs, through_update, w, grads[:4])
        got = train(ours, how, w, grads[4:], state)
        chex.assert_trees_all_equal_shapes_and_dtypes(got, want)
        chex.assert_trees_all_close(got, want, rtol=1e-6, atol=1e-7)
        evaluated = optax.contrib.schedule_free_eval_params(want[1], want[0])
        np.testing.assert_allclose(schedule_free_eval_params(got[1], got[0]), evaluated, atol=1e-7)


@pytest.mark.parametrize("how", [adam_jax.step, through_update])
@pytest.mark.parametrize(
    "options", [{}, {"state_dtype": bf16, "nu_dtype": bf16}, {"rounding": "compensated"}], ids=str
)
@pytest.mark.slow
def test_schedule_free_moves_bfloat16_weights_as_float32_ones(how, options):
    ones, grads = np.ones(4096, np.float32), np.ones((1000, 4096), np.float32)
    want, true = train(optax.contrib.schedule_free_adamw(1e-4), through_update, ones, grads)
    tx = adam_jax.chain(optax.clip(2.0), schedule_free_adamw(1e-4, **options))
    got, state = train(tx, how, ones.astype(bf16), grads.astype(bf16))
    assert 1 - wide(want).mean() == pytest.approx(0.055, abs=1e-3)
    assert wide(got).mean() == pytest.approx(wide(want).mean(), abs=1e-3)
    x = schedule_free_eval_params(state, got)
    assert x.dtype == bf16
    true_x = optax.contrib.schedule_free_eval_params(true, want)
    assert wide(x).mean() == pytest.approx(wide(true_x).mean(), abs=2e-3)


@needs_kernel
def test_schedule_free_runs_in_the_kernel_on_a_donated_state():
    tx, w = schedule_free_adamw(warmup_steps=2), jnp.array(W)
    step = jax.jit(functools.partial(adam_jax.step, tx), donate_argnums=(0, 2))
    assert adam_jax.which_backend(step, w, W, tx.init(w)) == "kernel"
    w, state = step(w, W, tx.init(w))
    assert adam_jax.learning_rate(tx, state) == pytest.approx(0.0025 / 2)
    assert adam_jax.step_count(step(w, W, state)[1]) == 2


def test_schedule_free_without_a_warm_up():
    tx = schedule_free_adamw(0.5, warmup_steps=0)
    assert adam_jax.step(tx, 1.0, 1.0, tx.init(1.0))[0] == pytest.approx(0.5)


def test_schedule_free_leaves_other_leaves_alone_and_takes_rows():
    params = {"table": jnp.ones((3, 2)), "frozen": jnp.ones(2), "index": jnp.arange(2)}
    params["mask"] = jnp.array([-np.inf, 0])
    grads = {
        "table": adam_jax.Rows(jnp.array([1]), jnp.ones((1, 2))),
        "frozen": None,
        "index": None,
    }
    tx = schedule_free_adamw(0.25, weight_decay=1.0)
    new, state = adam_jax.step(tx, params, grads | {"mask": jnp.zeros(2)}, tx.init(params))
    want = params | {"table": params["table"].at[1].set(0.5)}
    chex.assert_trees_all_close([new, schedule_free_eval_params(state, new)], [want] * 2)


def test_optaxs_bfloat16_state_of_schedule_free_is_converted():
    tx, w = schedule_free_adamw(0.25), jnp.ones(4, bf16)
    state = optax.contrib.schedule_free_adamw(0.25).init(w)
    with pytest.raises(ValueError, match=r"b1 is bfloat16.*convert_state"):
        adam_jax.step(tx, w, w, state)
    assert (adam_jax.step(tx, w, w, adam_jax.convert_state(state, tx, w))[0] == 0.75).all()


@pytest.mark.parametrize(
    "bad",
    [{"b1": 0}, {"b2": 1}, {"warmup_steps": -1}, {"state_dtype": "int8"}, {"weight_lr_power": -1}],
    ids=str,
)
def test_schedule_free_refuses_bad_arguments(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))}"):
        schedule_free_adamw(**bad)


@pytest.mark.parametrize("backend", ["xla", "auto"])
@pytest.mark.parametrize("name", ["adamw", "nadam", "adamax", "ademamix", "adan", "lamb"])
@pytest.mark.slow
def test_cautious_updates_follow_the_reference(name, backend):
    tx = make(name, learning_rate=0.1, cautious=True, backend=backend)
    want = reference.run(name, GRADS, W, learning_rate=0.1, cautious=True).update
    assert errors(reference.run(name, GRADS, W, learning_rate=0.1).update, want)[-1] > 0.3
    assert errors(loop(tx, GRADS, W)[0], want).max() < 1e-5
    moved = train(tx, adam_jax.step, W, GRADS)[0] - W
    assert name == "lamb" or errors([moved], [want.sum(0)]) < 1e-3


@pytest.mark.parametrize("storage", ["float", "packed"])
def test_cautious_updates_move_bfloat16_weights(storage):
    tx, grads = adam_jax.adam(1e-4, cautious=True, storage=storage), np.tile(GRADS, (20, 1))
    got = wide(train(tx, adam_jax.step, np.ones(1024, bf16), grads.astype(bf16))[0]) - 1
    want = reference.run("adam", grads, learning_rate=1e-4, cautious=True).update.sum(0)
    assert got.mean() == pytest.approx(want.mean(), rel=0.05)


def test_cautious_updates_show_a_nan_and_refuse_rows():
    tx, w = adam_jax.adam(0.5, cautious=True), jnp.zeros(2)
    np.testing.assert_allclose(tx.update(jnp.array([np.nan, 1]), tx.init(w))[0], [np.nan, -1], 1e-6)
    np.testing.assert_array_equal(tx.update(w, tx.init(w))[0], 0)
    with pytest.raises(TypeError, match="cautious=True needs the whole gradient"):
        adam_jax.step(tx, w, adam_jax.Rows(0, 1.0), tx.init(w))
