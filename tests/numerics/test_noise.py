"""The random bits: fresh whatever the count does, and never shared between different data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import STORAGES, bf16, noise, wide

import adam_jax

X = noise(256, 16)
Y = np.tanh(X @ noise(16, 8, seed=1)) @ noise(8, 4, seed=2)
MLP = [noise(16, 64, seed=3) / 4, noise(64, 4, seed=4) / 8]
ADAM = adam_jax.adam(1e-4)


def loss(params, rows):
    first, second = (w.astype(jnp.float32) for w in params)
    return jnp.mean((jnp.tanh(jnp.asarray(X)[rows] @ first) @ second - jnp.asarray(Y)[rows]) ** 2)


@functools.partial(jax.jit, static_argnums=(0, 1))
def loss_after_rounds(tx, dtype, period):
    """Trains for 4,000 steps, with a fresh state every ``period`` of them."""

    def body(carry, t):
        params, state = carry
        state = jax.tree.map(functools.partial(jnp.where, t % period == 0), tx.init(params), state)
        rows = jax.random.randint(jax.random.key(t), (32,), 0, len(X))
        return adam_jax.step(tx, params, jax.grad(loss)(params, rows), state), None

    params = optax.tree.cast(MLP, dtype)
    return loss(jax.lax.scan(body, (params, tx.init(params)), jnp.arange(4000))[0][0], ...)


@pytest.mark.parametrize(
    "tx",
    [
        ADAM,
        adam_jax.adam(1e-4, storage="packed"),
        adam_jax.adam(1e-4, backend="xla", **STORAGES["bfloat16"]),
        optax.chain(adam_jax.adam(2.5e-4), optax.scale(0.4)),
        adam_jax.chain(adam_jax.scale_by_adam(), adam_jax.scale_by_step_size(1e-4)),
    ],
    ids=["float", "packed", "bfloat16", "a later link", "link by link"],
)
@pytest.mark.slow
def test_a_fresh_state_each_round_trains_as_float32_does(tx):
    for period in (1, 5):
        want = loss_after_rounds(ADAM, jnp.float32, period)
        assert want < 0.2 * loss(MLP, ...)
        assert loss_after_rounds(tx, bf16, period) == pytest.approx(float(want), rel=0.1)


def test_with_nothing_to_vary_a_weight_does_not_run_away():
    def body(_, w):
        return adam_jax.step(ADAM, w, -jnp.ones_like(w), ADAM.init(w))[0]

    w = wide(jax.lax.fori_loop(0, 1000, body, jnp.ones(4096, bf16)))
    assert np.abs(w - 1.1).max() <= abs(1 - 1.1)  # Rounded to nearest, it would stay at 1.


@pytest.mark.parametrize("storage", ["bfloat16", "packed"])
def test_moments_stay_right_when_the_count_stands_still(storage):
    tx, g = adam_jax.adam(**STORAGES[storage]), (1 + noise(3000, 1024)).astype(bf16)

    def nu(count):
        def body(state, g):
            return tx.update(g, optax.tree.set(state, count=count(state[0].count)))[1], None

        return wide(adam_jax.moments(jax.lax.scan(body, tx.init(g[0]), g)[0])[1])

    running, stuck = nu(lambda count: count), nu(lambda _: jnp.int32(2**31 - 1))
    assert stuck.mean() == pytest.approx(2 * (1 - 0.999**3000), rel=0.03)
    assert stuck.std() < 1.25 * running.std()


def rounding_errors(tx, exact, w, g):
    """Returns what rounding added to the weights and to each moment in one step."""
    got, state = adam_jax.step(tx, w, g, tx.init(w))
    start = optax.tree.cast(w, jnp.float32)
    want, true = adam_jax.step(exact, start, g, exact.init(start))
    moments = jax.tree.map(jnp.divide, adam_jax.moments(state), adam_jax.moments(true))
    return optax.tree.sub(got, want), *moments


def assert_unrelated(one, other):
    assert abs(np.corrcoef(wide(one), wide(other))[0, 1]) < 0.04


@pytest.mark.parametrize("storage", ["bfloat16", "packed"])
@pytest.mark.parametrize("other", ["other data", "the opposite", "twice as large"])
def test_runs_with_other_data_do_not_share_their_noise(storage, other):
    tx, w, g = adam_jax.adam(1e-3, **STORAGES[storage]), jnp.full(16384, 1.5, bf16), noise(16384)
    second = {"other data": noise(16384, seed=1), "the opposite": -g, "twice as large": 2 * g}
    errors = functools.partial(rounding_errors, tx, adam_jax.adam(1e-3), w)
    for runs in jax.vmap(errors)(jnp.stack([g, second[other]]).astype(bf16)):
        assert_unrelated(*runs)


@pytest.mark.parametrize("applied_by", ["step", "optax"])
@pytest.mark.parametrize("grads", [(1.0, 3.0), (1.0, 2.0), (1.0, -1.0)], ids=str)
def test_groups_with_other_gradients_do_not_share_their_noise(grads, applied_by):
    tx = optax.partition(dict.fromkeys("ab", adam_jax.adam(2.0**-8)), {"a": "a", "b": "b"})
    w = dict.fromkeys("ab", jnp.full(16384, 1.5, bf16))
    g = {key: jnp.full(16384, size, bf16) for key, size in zip("ab", grads, strict=True)}
    if applied_by == "step":
        new = adam_jax.step(tx, w, g, tx.init(w))[0]
    else:
        new = optax.apply_updates(w, tx.update(g, tx.init(w), w)[0])
    assert_unrelated(new["a"], new["b"])


@pytest.mark.parametrize("storage", ["bfloat16", "packed"])
def test_the_weight_and_the_moments_do_not_share_their_noise(storage):
    # The weight's step is taken from the rounded moments, so here it is made not to depend on them.
    tx = adam_jax.adamw(1.0, eps=1e30, weight_decay=2e-3, **STORAGES[storage])
    exact = adam_jax.adamw(1.0, eps=1e30, weight_decay=2e-3)
    weight, mu, nu = rounding_errors(tx, exact, jnp.full(16384, 1.5, bf16), noise(16384))
    for pair in ((weight, mu), (weight, nu), (mu, nu)):
        assert_unrelated(*pair)
