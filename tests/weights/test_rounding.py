"""Weights and moments in 16 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import RULES, assert_same_bits, bf16, loop, make, noise, options, scan, wide

import adam_jax

ONES = np.ones(1024, np.float32)
narrow = pytest.mark.parametrize("dtype", [bf16, np.float16], ids=["bfloat16", "float16"])


@functools.partial(jax.jit, static_argnums=0)
def train(tx, params, g, steps):
    def body(_, carry):
        update, state = tx.update(g, carry[1], carry[0])
        return optax.apply_updates(carry[0], update), state

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))


@pytest.mark.parametrize("name", [name for name in RULES if name not in ("lamb", "adabelief")])
def test_small_steps_do_not_vanish_by_default(name):
    dtype = (bf16, np.float16)[RULES.index(name) % 3 == 2]
    wanted = options(name, learning_rate=1e-4)
    w, _ = train(make(name, **wanted), ONES.astype(dtype), ONES.astype(dtype), 1000)
    want = reference.run(name, np.ones((1000, 1)), **wanted).update.sum()
    assert w.dtype == dtype
    assert wide(w).mean() - 1 == pytest.approx(want, abs=2e-3)
    assert name != "adam" or want == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [
        (bf16, {}),
        (np.float16, {"backend": "kernel"}),
        (bf16, {"storage": "packed", "backend": "kernel"}),
        (bf16, {"rounding": "compensated", "backend": "kernel"}),
        (np.float16, {"rounding": "compensated", "storage": "packed"}),
    ],
)
def test_decay_does_not_vanish(dtype, changes):
    tx = adam_jax.adamw(1e-3, weight_decay=0.1, **changes)
    w, _ = train(tx, ONES.astype(dtype), np.zeros(1024, dtype), 5000)
    assert wide(w).mean() == pytest.approx(0.6065, abs=3e-3)


def test_nearest_turns_it_off_and_so_does_leaving_out_the_weights():
    w = ONES.astype(bf16)
    assert_same_bits(train(adam_jax.adam(1e-4, rounding="nearest"), w, w, 1000)[0], w)
    tx = adam_jax.adam(1e-4)
    assert_same_bits(tx.update(w, tx.init(w))[0], np.full(1024, -1e-4, bf16))


@narrow
def test_compensation_follows_each_weight_at_a_tiny_learning_rate(dtype):
    start = (np.sign(noise(1024)) * np.linspace(0.55, 0.95, 1024)).astype(dtype)
    spacing = float(jnp.finfo(dtype).eps) / 2
    tx = adam_jax.adam(spacing / 400, rounding="compensated")
    w, state = train(tx, start, ONES.astype(dtype), 2000)
    assert (state[-1].residual.dtype, state[-1].residual.shape) == (np.int8, w.shape)
    # Stochastic rounding alone would leave each weight about 2.2 spacings from its place.
    off = (wide(w) - wide(start)) / spacing + wide(state[-1].residual) / 256 + 5
    assert np.abs(off).max() < 0.4 and abs(off.mean()) < 0.01


@narrow
def test_compensation_crosses_powers_of_two_and_leaves_resting_weights_alone(dtype):
    eps = float(jnp.finfo(dtype).eps)
    start = np.repeat([1, 1 - eps, -1, -1 + eps, 0, 1, -0.7, 3], 128).astype(dtype)
    g = np.repeat([1, -1, -1, 1, 0, 0, 0, 0], 128).astype(dtype)
    tx = adam_jax.adam(eps / 800, rounding="compensated")
    w, state = train(tx, start, g, 2000)
    spacing = np.where(np.abs(wide(w)) < 1, eps / 2, eps)
    moved = wide(w) + wide(state[-1].residual) / 256 * spacing - wide(start)
    np.testing.assert_allclose(moved.reshape(8, -1).mean(1), -2.5 * eps * wide(g[::128]), rtol=0.02)
    assert_same_bits(w[512:], start[512:])


def test_only_16_bit_weights_get_a_residual():
    params = {"narrow": ONES.astype(bf16), "wide": ONES}
    tx = adam_jax.adam(1e-4, rounding="compensated")
    w, state = train(tx, params, params, 1000)
    assert [x.dtype for x in jax.tree.leaves(state[-1])] == [np.int8]
    np.testing.assert_allclose(wide(w["narrow"]), 0.9, atol=4e-3)
    np.testing.assert_allclose(w["wide"], 0.9, atol=1e-4)


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_round_weights_wraps_a_chain_that_rescales(rounding):
    inner = optax.chain(adam_jax.adam(1.0, rounding="nearest"), optax.scale(2.0**-13))
    params = {"narrow": ONES.astype(bf16), "wide": ONES}
    w, state = train(adam_jax.round_weights(inner, rounding), params, params, 1024)
    assert wide(w["narrow"]).mean() == pytest.approx(0.875, abs=2e-3)
    assert (wide(w["narrow"]).std() < 3e-3) == (rounding == "compensated")
    np.testing.assert_array_equal(w["wide"], 0.875)
    assert adam_jax.step_count(state) == 1024


def test_the_last_link_rounds_too():
    tx = optax.chain(adam_jax.scale_by_adam(), adam_jax.scale_by_step_size(1e-4))
    w, _ = train(tx, ONES.astype(bf16), ONES.astype(bf16), 1000)
    assert wide(w).mean() == pytest.approx(0.9, abs=2e-3)


@narrow
def test_each_value_goes_to_a_neighbour_and_is_right_on_average(dtype):
    # One row for each kind of weight; every 16-bit spacing is an exact float32.
    info = jnp.finfo(dtype)
    eps, tiny, top = float(info.eps), float(info.tiny), float(info.max)
    small = tiny if dtype == np.float16 else 2.0**-90  # A CPU flushes bfloat16's subnormals.
    weight, gap, share = np.array(
        [
            (1.0, eps, 0.25),
            (1.0, -eps / 2, 0.25),
            (-3.0, 2 * eps, 0.01),
            (2 - eps, eps, 0.9),
            (small, small * eps, 0.5),
            (0.0, tiny * eps if dtype == np.float16 else 0.0, 0.5),
            (1.0, eps, 0.0),
            (top, 0.0, 0.0),
        ]
    ).T[..., None]
    w = (weight * np.ones(4096)).astype(dtype)
    change = np.float32(gap * share + (weight == top) * top * eps * 0.49) * np.ones(4096, "f")
    updates, _ = loop(adam_jax.round_weights(optax.identity()), [change] * 16, w)
    moved = wide(optax.apply_updates(np.broadcast_to(w, updates.shape), updates)) - weight
    assert np.all((moved == 0) | (moved == gap))
    sigma = np.sqrt(share * (1 - share) / (16 * 4096))
    assert np.all(np.abs((moved != 0).mean((0, 2))[:, None] - share * (gap != 0)) <= 5 * sigma)


def test_leaves_and_steps_get_bits_of_their_own():
    w = {"a": np.ones(16384, bf16), "b": np.ones(16384, bf16)}
    half = jax.tree.map(lambda x: np.full(x.shape, -(2.0**-8), np.float32), w)
    updates, _ = loop(adam_jax.scale_by_step_size(1.0), [half] * 8, w)
    ups = np.concatenate([updates["a"], updates["b"]]) != 0
    assert np.abs(np.corrcoef(ups) - np.eye(16)).mean() < 0.02
    np.testing.assert_allclose(ups.mean(1), 0.5, atol=0.03)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("adam", {"mu_dtype": bf16, "backend": "kernel"}),
        ("adam", {"mu_dtype": np.float16}),
        ("amsgrad", {}),
        ("adamax", {}),
        ("rmsprop", {"backend": "kernel"}),
    ],
)
def test_a_16_bit_moment_still_decays_and_a_maximum_does_not_creep(name, changes):
    g = np.where(np.arange(5000) < 1000, 1, 0.01).astype(np.float32)[:, None]
    wanted = options(name, learning_rate=1.0, b1=0.999, b2=0.999)
    updates, state = scan(make(name, nu_dtype=bf16, **wanted, **changes), g * ONES, ONES)
    want = reference.run(name, g, **wanted)
    assert optax.tree.get(state, "nu").dtype == bf16
    assert adam_jax.moments(state)[1].mean() == pytest.approx(want.nu[-1, 0], rel=0.02)
    # AMSGrad keeps the peaks of nu's rounding noise, which is 5% at this b2.
    rtol = 0.025 if name == "amsgrad" else 0.02
    np.testing.assert_allclose(np.mean(updates, axis=1), want.update[:, 0], rtol=rtol)


@pytest.mark.parametrize("changes", [{"nu_dtype": bf16}, {"storage": "packed"}])
def test_a_steady_maximum_stays_near_its_true_size(changes):
    g = np.full((5000, 1024), 0.7, np.float32)
    updates, _ = scan(adam_jax.adamax(1.0, **changes), g, ONES)
    assert np.mean(updates[-1000:]) == pytest.approx(-1, rel=0.02)


def test_a_float16_mu_does_not_overflow():
    tx = adam_jax.adam(mu_dtype=np.float16)
    updates, state = loop(tx, [1e6 * ONES] * 3, ONES)
    assert np.all(state[0].mu == np.finfo(np.float16).max) and np.isfinite(updates).all()


def test_rounding_passes_the_derivative_through():
    def total(g, **changes):
        tx = adam_jax.adam(0.1, eps=1.0, **changes)
        return tx.update(g, tx.init(g), jnp.ones(g.shape, bf16))[0].sum()

    slope = jax.jit(jax.grad(functools.partial(total, mu_dtype=bf16, nu_dtype=bf16)))(ONES)
    np.testing.assert_allclose(slope, -0.1 / 4, rtol=0.05)  # The step is -0.1 g / (g + 1).
