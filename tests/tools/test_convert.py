"""`convert_state` between schedules, wrappers and groups."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from orbax_files import restore, save
from support import assert_same_bits, make, noise

import adam_jax
from adam_jax import accumulate, adam, adamw, convert_state, inject_hyperparams

W = {"a": jnp.ones(3), "b": jnp.ones(3)}
G = {"a": noise(3), "b": noise(3, seed=1)}
RISING = optax.linear_schedule(0.5, 0.95, 8)


def train(tx, steps, state=None, grads=G):
    """Returns the last update and the state. The weights stay where they are."""
    state, updates = tx.init(W) if state is None else state, None
    for _ in range(steps):
        updates, state = tx.update(grads, state, W)
    return updates, state


def assert_corrected(tx, state, size=0.1, rtol=1e-5):
    """With a right correction, a constant gradient gives steps as large as the learning rate."""
    for _ in range(2):
        updates, state = train(tx, 1, state)
        chex.assert_trees_all_close(updates, {n: -size * np.sign(G[n]) for n in G}, rtol=rtol)


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay"])
@pytest.mark.parametrize("source", [optax.adamw, adamw, inject_hyperparams(adamw)])
@pytest.mark.parametrize("target", [adamw, inject_hyperparams(adamw)])
def test_a_constant_becomes_a_schedule_and_back(name, source, target):
    constant, scheduled = ({"learning_rate": 0.1, name: x} for x in (0.1, RISING))
    for old, new in (constant, scheduled), (scheduled, constant):
        tx = target(**new)
        state = convert_state(train(source(**old), 4)[1], tx, W)
        assert jax.tree.structure(state) == jax.tree.structure(tx.init(W))
        chex.assert_trees_all_close(train(tx, 2, state), train(tx, 6), rtol=1e-4)


@pytest.mark.parametrize("rate", ["b1", "b2"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adam", {}),
        ("adamax", {}),
        ("amsgrad", {}),
        ("amsgrad", {"convention": "pytorch"}),
    ],
)
@pytest.mark.slow
def test_the_correction_stays_right_when_a_decay_rate_changes(name, options, rate):
    def tx(value):
        return make(name, learning_rate=0.1, **{rate: value}, **options)

    for old, new in (0.99, RISING), (0.99, 0.5), (0.5, lambda t: 0.9 if t < 2 else 0.8):
        state = convert_state(train(tx(old), 4)[1], tx(new), W, **{f"old_{rate}": old})
        assert_corrected(tx(new), state)
    assert_corrected(tx(0.99), convert_state(train(tx(RISING), 4)[1], tx(0.99), W))


def test_the_correction_of_centered_rmsprop():
    old, tx = (
        adam_jax.rmsprop(0.1, x, centered=True, bias_correction=True) for x in (RISING, 0.99)
    )
    mu, nu = adam_jax.moments(convert_state(train(old, 4)[1], tx, W))
    np.testing.assert_allclose([mu["a"], nu["a"] / G["a"]], 2 * [(1 - 0.99**4) * G["a"]], rtol=1e-5)


def test_the_correction_in_packed_storage():
    old, tx = (adam(0.1, b1=0.5, b2=x, storage="packed") for x in (RISING, 0.999))
    w = jnp.ones(4096)
    state = convert_state(old.update(w, old.init(w))[1], tx, w)
    assert tx.update(w, state)[0].mean() == pytest.approx(-0.1, rel=0.05)


def test_the_old_rate_is_asked_for_only_when_nothing_tells_it():
    state, tx = train(adam(0.1, b2=0.99), 4)[1], adam(0.1, b2=RISING)
    with pytest.raises(ValueError, match=r"b2 had in the 4 steps.*old_b2"):
        convert_state(state, tx, W)
    assert_corrected(tx, convert_state(adam(0.1).init(W), tx, W))
    assert_corrected(
        tx, convert_state(train(inject_hyperparams(adam)(0.1), 4)[1], tx, W), rtol=1e-4
    )
    tx = adam(0.1, b2=optax.linear_schedule(0.99, 0.5, 3, transition_begin=4))
    assert_corrected(tx, convert_state(state, tx, W))


def test_lost_products_are_made_again():
    tx = adam(0.1, b2=RISING)
    scheduled, rest = train(tx, 4)[1]
    state = scheduled._replace(log_products=None), rest
    assert_corrected(tx, convert_state(state, tx, W, old_b2=RISING))


def test_a_rate_changed_by_hand():
    tx = inject_hyperparams(adam)(0.1)
    _, state = train(tx, 4)
    state.hyperparams["b2"] = 0.9
    assert_corrected(tx, convert_state(state, tx, W, old_b2=0.999), rtol=1e-4)


def test_the_correction_as_a_link():
    def tx(b2):
        links = adam_jax.scale_by_moments(b2=b2), adam_jax.scale_by_bias_correction(b2=b2)
        return optax.chain(*links, optax.scale(-0.1))

    state = convert_state(train(tx(0.9), 4)[1], tx(RISING), W, old_b2=0.9)
    assert_corrected(tx(RISING), state)
    with pytest.raises(ValueError, match="constant_schedule"):
        convert_state(train(tx(RISING), 4)[1], tx(0.9), W)


def test_optaxs_checkpoint_with_a_scheduled_b1(tmp_path):
    old = optax.inject_hyperparams(optax.adam)(0.1, b1=RISING)
    save(tmp_path / "run", train(old, 4)[1])
    state = restore(tmp_path / "run", old.init(W))
    tx = inject_hyperparams(adam, hyperparam_dtype=jnp.float32)(0.1, b1=RISING)
    with pytest.raises(ValueError, match="convert_state"):
        train(tx, 1, state)
    assert_corrected(tx, convert_state(state, tx, W), rtol=1e-4)
    assert_corrected(adam(0.1), convert_state(state, adam(0.1), W, old_b1=RISING), rtol=1e-4)


def test_a_state_without_a_count_is_told_it():
    state = train(optax.rmsprop(0.1), 4)[1]
    for tx in adam_jax.rmsprop(RISING), adam_jax.rmsprop(0.1, bias_correction=True):
        with pytest.raises(ValueError, match="Pass convert_state count"):
            convert_state(state, tx, W)
        chex.assert_trees_all_close(
            convert_state(state, tx, W, count=4), train(tx, 4)[1], rtol=1e-5
        )


WRAPPERS = {
    "chain": lambda tx: optax.chain(optax.clip_by_global_norm(99.0), tx),
    "accumulate": lambda tx: accumulate(tx, 1),
    "skip": lambda tx: adam_jax.skip_bad_steps(tx, spike_ratio=5.0),
    "average": adam_jax.average_weights,
    "inject": lambda tx: inject_hyperparams(lambda by: optax.chain(tx, optax.scale(by)))(1.0),
    "round_weights": lambda tx: adam_jax.round_weights(tx, "compensated"),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "named_chain": lambda tx: optax.named_chain(("clip", optax.zero_nans()), ("adam", tx)),
    "masked": lambda tx: optax.masked(tx, {"a": True, "b": True}),
    "partition": lambda tx: optax.partition({"x": tx, "y": tx}, {"a": "y", "b": "x"}),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.slow
def test_into_and_out_of_a_wrapper(wrap):
    plain = adamw(RISING, b2=RISING)
    tx, (_, state) = wrap(plain), train(plain, 4, grads=W)
    wrapped = convert_state(state, tx, W)
    assert jax.tree.structure(wrapped) == jax.tree.structure(tx.init(W))
    got, want = train(tx, 2, wrapped), train(plain, 2, state)
    chex.assert_trees_all_close((got[0], convert_state(got[1], plain, W)), want, rtol=1e-5)


def test_wrappers_keep_their_own_state_in_another_order():
    inner = optax.chain(optax.trace(0.5), adam(0.1))
    old = adam_jax.skip_bad_steps(accumulate(adam_jax.average_weights(inner), 2))
    _, state = train(old, 1, train(old, 5)[1], grads={"a": W["a"] * jnp.nan, "b": W["b"]})
    tx = accumulate(adam_jax.average_weights(adam_jax.skip_bad_steps(inner)), 2)
    assert_same_bits(convert_state(convert_state(state, tx, W), old, W), state)


def test_a_schedule_of_every_carries_on():
    assert convert_state(train(adam(), 4)[1], accumulate(adam(), 2), W).gradient_step == 4


def test_what_was_learned_is_not_dropped_unasked():
    _, state = train(accumulate(adam(), 2), 3)
    with pytest.raises(ValueError, match=r"mean of 1 gradients.*mini_step"):
        convert_state(state, adam(), W)
    assert adam_jax.step_count(convert_state(state._replace(mini_step=0), adam(), W)) == 1
    _, state = train(optax.chain(adam(), optax.ema(0.9)), 2)
    with pytest.raises(ValueError, match=r"state\[1\] is a EmaState.*None in its place"):
        convert_state(state, adam(), W)
    assert_same_bits(convert_state((state[0], None), adam(), W), state[0])
    with pytest.raises(ValueError, match="ScaleByAdamState, which has no place"):
        convert_state(state[0], optax.sgd(0.1), W)


def test_moments_are_not_invented_or_doubled():
    frozen = optax.masked(adam(), {"a": True, "b": False})
    state = convert_state(train(adam(), 2)[1], frozen, W)
    assert_same_bits(adam_jax.moments(state)[0]["a"], train(adam(), 2)[1][0].mu["a"])
    assert_corrected(adam(0.1), convert_state(state, adam(0.1), W))
    with pytest.raises(ValueError, match="state holds no moments"):
        convert_state(optax.sgd(0.1).init(W), adam(), W)
    with pytest.raises(ValueError, match="Cannot tell which moments"):
        convert_state(adam().init(W), optax.chain(adam(), adam()), W)
    with pytest.raises(ValueError, match="b, which would be lost: params has no b"):
        convert_state(adam().init(W), adam(), {"a": W["a"]})
    late = optax.masked(adam(), {"a": False, "b": True}).init(W)
    assert_corrected(adam(0.1), convert_state((late, state), adam(0.1), W))


def test_under_jit():
    _, state = train(accumulate(inject_hyperparams(adam)(0.1), 2), 3)
    tx = adam_jax.skip_bad_steps(accumulate(inject_hyperparams(adam)(RISING), 2))
    assert_same_bits(jax.jit(lambda x: convert_state(x, tx, W))(state), convert_state(state, tx, W))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: convert_state(x, adam(), W))(state)


def test_in_host_memory():
    host = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P(), memory_kind="pinned_host")
    state, params = jax.device_put((train(adam(0.1, b2=RISING), 4)[1], W), host)
    tx = adam_jax.average_weights(accumulate(adam(optax.constant_schedule(0.1)), 1))
    new = convert_state(state, tx, params)
    kept = jax.tree.leaves(new.inner_state.inner_opt_state[0][1:])
    assert {x.sharding.memory_kind for x in kept} == {"pinned_host"}
    assert_corrected(tx, jax.device_get(new))
