"""`learning_rate` gives the size of the step that is really taken, or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from adam_jax import chain, learning_rate, scale_by_step_size

W = {"b": jnp.ones(3), "w": jnp.ones((2, 3))}
ONLY_W, ONLY_B = {"b": False, "w": True}, {"b": True, "w": False}
ADAM = adam_jax.adamw(0.5, weight_decay=0.0)
MOMENTS = adam_jax.scale_by_adam()
SCHEDULE = optax.scale_by_schedule(optax.linear_schedule(1.0, 0.0, 4))
PLATEAU = optax.contrib.reduce_on_plateau(0.25, patience=1, cooldown=9)
SCALE = optax.scale(0.25)


def after_steps(tx, n=2):
    """Returns the state, and the next step of w. Adam's direction is 1 for a constant gradient."""
    tx, state = optax.with_extra_args_support(tx), tx.init(W)
    for _ in range(n):
        _, state = tx.update(W, state, W, value=1.0)
    return state, -float(tx.update(W, state, W, value=1.0)[0]["w"][0, 0])


def injected(factory, inject=optax.inject_hyperparams):
    return inject(factory)(0.5)


PRODUCTS = {
    "schedule": (chain(ADAM, SCHEDULE), 0.25),
    "scale": (chain(ADAM, SCALE), 0.125),
    "packed": (chain(adam_jax.adam(0.5, storage="packed"), SCALE), 0.125),
    "several": (chain(optax.scale(3.0), chain(ADAM, SCALE), optax.chain(SCHEDULE, SCALE)), 1 / 64),
    "plateau": (chain(ADAM, PLATEAU), 0.125),
    "plateau in Optax's chain": (optax.chain(ADAM, PLATEAU), 0.125),
    "named": (optax.named_chain(("z", optax.clip(1.0)), ("b", ADAM), ("a", PLATEAU)), 0.125),
    "second rate": (optax.chain(ADAM, scale_by_step_size(0.25)), -0.125),
    "injected factor": (chain(ADAM, optax.inject_hyperparams(optax.scale)(0.25)), 0.125),
    "injected rate": (chain(injected(adam_jax.adam), SCALE), 0.125),
    "before the rate": (chain(SCALE, MOMENTS, SCHEDULE, scale_by_step_size(0.5)), 0.25),
    "masked": (chain(optax.masked(ADAM, ONLY_W), optax.masked(SCALE, ONLY_W)), 0.125),
    "frozen": (chain(ADAM, SCALE, optax.freeze(ONLY_B)), 0.125),
    "rounded": (adam_jax.round_weights(chain(ADAM, SCALE)), 0.125),
    "in our wrappers": (
        adam_jax.skip_bad_steps(
            adam_jax.accumulate(adam_jax.average_weights(chain(ADAM, SCHEDULE)), 1)
        ),
        0.25,
    ),
    "after a wrapper": (chain(optax.apply_if_finite(ADAM, 1), SCHEDULE), 0.25),
    "in Optax's wrappers": (optax.masked(optax.chain(ADAM, PLATEAU), ONLY_W), 0.125),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.slow
def test_the_rate_is_the_product(name):
    tx, want = PRODUCTS[name]
    state, taken = after_steps(tx)
    assert taken == pytest.approx(want, rel=0.25 if name == "packed" else 1e-5)
    assert learning_rate(tx, state) == want
    assert jax.jit(lambda state: learning_rate(tx, state))(state) == want


def two_groups(learning_rate):
    groups = dict.fromkeys("xy", adam_jax.adam(learning_rate))
    return optax.partition(groups, {"b": "x", "w": "y"})


@pytest.mark.parametrize(
    "tx",
    [
        chain(ADAM, optax.clip_by_global_norm(0.1), optax.keep_params_nonnegative()),
        chain(ADAM, optax.add_decayed_weights(-0.1)),
        optax.chain(SCALE, ADAM, optax.zero_nans(), optax.trace(0.9)),
        optax.chain(MOMENTS, optax.add_decayed_weights(0.1), scale_by_step_size(0.5)),
        chain(MOMENTS, optax.scale_by_trust_ratio(), scale_by_step_size(0.5)),
        injected(two_groups),
    ],
)
@pytest.mark.slow
def test_links_that_are_no_factors_leave_the_rate(tx):
    assert learning_rate(tx, after_steps(tx)[0]) == 0.5


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(ADAM, SCHEDULE), r"state\[1\] \(ScaleByScheduleState\).*adam_jax.chain"),
        (optax.chain(ADAM, SCALE), r"state\[1\] \(EmptyState\).*adam_jax.chain"),
        (optax.chain(MOMENTS, SCHEDULE, scale_by_step_size(1.0)), r"state\[1\].*adam_jax.chain"),
        (optax.apply_if_finite(chain(ADAM, SCALE), 1), r"state.inner_state\[1\].*outside Optax's"),
        (optax.MultiSteps(chain(ADAM, SCHEDULE), 2), r"state.inner_opt_state\[1\]"),
        (injected(lambda learning_rate: chain(adam_jax.adam(learning_rate), SCALE)), "Cannot tell"),
        (injected(lambda learning_rate: adam_jax.adam(learning_rate / 4)), "pass it on unchanged"),
        (chain(ADAM, optax.scale_by_trust_ratio()), "Cannot tell.*leave it out"),
        (chain(ADAM, optax.scale_by_param_block_rms()), "Cannot tell"),
        (chain(ADAM, optax.scale_by_sign()), "Cannot tell"),
        (chain(ADAM, optax.scale_by_rms()), "Cannot tell"),
        (chain(ADAM, optax.masked(SCALE, adam_jax.mask(min_rank=2))), "scale the leaves different"),
        (optax.contrib.mechanize(ADAM), "Cannot tell"),
    ],
)
def test_a_factor_that_cannot_be_read_is_an_error(tx, message):
    with pytest.raises(ValueError, match=message):
        learning_rate(tx, tx.init(W))


def test_under_jit_leaves_at_different_rates_give_nan():
    tx = chain(ADAM, optax.masked(SCHEDULE, ONLY_W))
    assert np.isnan(jax.jit(lambda state: learning_rate(tx, state))(after_steps(tx)[0]))
