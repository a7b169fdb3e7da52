"""Packed storage is safe with no tuning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import OPTIMIZERS, UNPACKABLE, bf16, loop, make, noise, options, scan, wide

import adam_jax

T = np.arange(10_000)
NOISY = 1 + noise(10_000, dtype=float)
HISTORIES = {
    **{f"noisy 1e{e}": 10.0**e * NOISY for e in (-12, -6, 0, 4, 8)},
    **{f"constant {size}": np.full(10_000, size) for size in (1e-12, -0.7, 1e8)},
    **{f"touched once in {n}": (T % n == 5) * 1.0 for n in (100, 1000, 3000)},
    "pure noise": NOISY - 1,
    "shrinks 100-fold": np.where(T < 1000, 1, 0.01),
    "shrinks 10,000-fold": np.where(T < 1000, 1, 1e-4) * NOISY,
    "fades": np.exp(-T / 1000) * NOISY,
    "spikes": np.where(T % 2500 == 1000, 1e4, NOISY),
    "grows 10,000-fold": np.where(T < 5000, 1e-4, 1) * NOISY,
}
GRADS = np.stack(list(HISTORIES.values()), axis=1).astype(np.float32)
W = np.ones(64, np.float32)
LAYOUTS = ["adam", "adamax", "adopt"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def mean_steps(name, backend, weights, b1, b2):
    """Gives each history to many weights of one leaf, and returns their mean update."""
    numbers = {"learning_rate": 1.0, "b1": b1, "b2": b2, "eps": 1e-16}
    tx = make(name, storage="packed", backend=backend, **numbers)
    ones = jnp.ones((len(HISTORIES), weights))

    def body(state, g):
        update, state = tx.update(g[:, None] * ones, state)
        return state, update.mean(1)

    return jax.lax.scan(body, tx.init(ones), GRADS)[1]


@pytest.mark.parametrize(
    ("name", "backend", "b1", "b2"),
    [("adam", "xla", *b) for b in [(0.9, 0.95), (0.98, 0.98), (0.9, 0.99999), (0, 0)]]
    + [
        (name, backend, *b)
        for name, backend in [
            *[("adam", "xla"), ("adam", "kernel"), ("nadam", "kernel"), ("radam", "xla")],
            *[("adamax", "kernel"), ("adamnc", "xla"), ("adopt", "kernel"), ("yogi", "xla")],
            ("adam_atan2", "kernel"),
        ]
        for b in [(0.9, 0.999), (0.95, 0.95), (0, 0.9999)]
    ],
)
@pytest.mark.slow
def test_the_mean_step_stays_within_5_percent_of_float64(name, backend, b1, b2):
    b1, b2 = np.float32(b1), np.float32(b2)
    # At b1 = b2, AdaMax's ratio never decays, so its rounding noise adds up and needs more weights.
    weights = 4096 if name == "adamax" and b1 == b2 else 256
    got = np.asarray(mean_steps(name, backend, weights, b1, b2))
    want = reference.run(name, GRADS, **options(name, learning_rate=1, b1=b1, b2=b2, eps=1e-16))
    # How far the weights went along the true steps. Signs would otherwise cancel in a noisy run.
    along, distance = (got * np.sign(want.update)).sum(0), np.abs(want.update).sum(0)
    for history, x, y in zip(HISTORIES, along, distance, strict=True):
        if name == "yogi" and history.endswith("1e-12"):
            continue  # Too small for Yogi's mu to hold: see the next two tests.
        assert x / y == pytest.approx(1, abs=0.05), history


def test_yogi_keeps_a_gradient_far_below_its_first_nu():
    # mu is a small part of its smallest code, so few weights move at a step, by far more.
    tx, g = adam_jax.yogi(1.0, eps=1e-16, storage="packed"), np.full((200, 1), 1e-7, "f")
    w = np.ones(2**15, np.float32)
    got = wide(scan(tx, g * w, w)[0]).mean(1)
    want = reference.run("yogi", g, learning_rate=1.0, eps=1e-16).update
    assert got.sum() / want.sum() == pytest.approx(1, abs=0.05)


def test_yogi_takes_no_larger_step_for_a_gradient_too_small_to_hold():
    # Beside Yogi's first nu of 1e-6, mu gains 1e-8 of its smallest code, which float32 loses. The
    # true steps are below 1e-9, and a single code that is rounded up gives one above 1e-4.
    tx, g = adam_jax.yogi(1.0, eps=1e-16, storage="packed"), np.full((200, 1), 1e-12, "f")
    w = np.ones(1024, np.float32)
    got, state = scan(tx, g * w, w)
    want = reference.run("yogi", g, learning_rate=1.0, eps=1e-16).update
    assert np.all(np.abs(got - want) <= 1.001 * np.abs(want))
    assert adam_jax.moments(state)[1].mean() == pytest.approx(1e-6, rel=0.02)


def test_adopts_mu_reaches_a_large_clip():
    tx = adam_jax.adopt(1.0, clip_value_fn=lambda _: 100.0, storage="packed")
    # Each gradient is so far above the last that it is clipped.
    g = np.float32(200.0 ** np.arange(-2, 8))[:, None] * np.ones(4096, np.float32)
    assert scan(tx, g, g[0])[0][-1].mean() == pytest.approx(-100 * (1 - 0.9**9), rel=0.02)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def shrinking(name, storage, width, sparse, b2, shrink, share):
    """Returns the mean of each 500 steps, for noisy gradients that shrink."""
    tx, w = make(name, learning_rate=1.0, b2=b2, storage=storage), jnp.zeros((2048 // width, width))

    rng = np.random.default_rng(0)
    draws, starts = (noise(2**18), rng.random(2**18, "f")), rng.integers(2**17, size=12_000)

    def body(state, t):
        # Slices of one long draw cost far less than a draw at each step.
        normal, uniform = (
            jax.lax.dynamic_slice(x, [jnp.asarray(starts)[t]], [w.size]) for x in draws
        )
        g = (0.5 + normal.reshape(w.shape)) / jnp.where(t < 1000, 1, shrink)
        rows = jnp.where(uniform[: len(w)] < share, jnp.arange(len(w)), -1)
        moved, state = adam_jax.step(tx, w, adam_jax.Rows(rows, g) if sparse else g, state)
        return state, moved.mean()

    return jax.lax.scan(body, tx.init(w), jnp.arange(12_000))[1].reshape(-1, 500).mean(1)


@pytest.mark.parametrize(
    ("name", "width", "sparse", "b2", "shrink", "share", "most"),
    [
        ("adam", 64, False, 0.999, 10, 1, 0.03),
        ("adam", 64, False, 0.95, 10, 1, 0.02),
        ("adam", 64, True, 0.999, 100, 1, 0.05),
        ("adam", 64, True, 0.99, 100, 0.1, 0.05),
        ("adamax", 64, True, 0.999, 100, 1, 0.05),
        ("adam", 1, True, 0.999, 100, 1, 0.07),
    ],
)
@pytest.mark.slow
def test_steps_follow_gradients_that_shrink(name, width, sparse, b2, shrink, share, most):
    got, want = (shrinking(name, s, width, sparse, b2, shrink, share) for s in ("packed", "float"))
    np.testing.assert_allclose(got, want, rtol=most)
    assert np.mean(got / want) == pytest.approx(1, abs=0.02)


@functools.partial(jax.jit, static_argnums=(0, 1))
def descend(name, storage, b1, b2):
    """Returns the loss of a noisy quadratic after 300 steps."""
    tx = make(name, learning_rate=0.03, b1=b1, b2=b2, storage=storage)

    def body(carry, x):
        return adam_jax.step(tx, carry[0], carry[0] - x, carry[1]), None

    w = jnp.ones(1024)
    return jnp.mean(jax.lax.scan(body, (w, tx.init(w)), noise(300, 1024))[0][0] ** 2)


@pytest.mark.parametrize("name", ["adam", "adamax"])
def test_traced_rates_that_packing_cannot_hold_give_nan(name):
    b1, b2 = np.float32([[0.9, 0.99], [0.99, 0.9], [0.95, 0.8], [0.99, 0.999], [0.9, 0.999999]]).T
    got, want = (jax.vmap(functools.partial(descend, name, s))(b1, b2) for s in ("packed", "float"))
    assert got[0] == pytest.approx(float(want[0]), rel=0.15)
    assert np.isnan(got[1:]).all() and np.isfinite(want).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_schedule_may_pass_through_such_rates(sparse):
    def moved(storage):
        tx, w = adam_jax.adam(1.0, b2=lambda t: 1 - (t + 1.0) ** -0.8, storage=storage), 0 * g[0]

        def body(carry, g):
            g = adam_jax.Rows(jnp.arange(8), g) if sparse else g
            return adam_jax.step(tx, carry[0], g, carry[1]), None

        return jax.lax.scan(body, (w, tx.init(w)), g)[0][0].mean()

    g = 1 + noise(100, 8, 128)
    assert moved("packed") == pytest.approx(float(moved("float")), rel=0.03)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in UNPACKABLE])
def test_both_moments_take_two_bytes_a_weight(name):
    params = {"a": jax.ShapeDtypeStruct((1000, 1000), bf16), "b": jax.ShapeDtypeStruct((7,), "f")}
    state = jax.eval_shape(make(name, storage="packed").init, params)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert size == 2 * 1_000_007 + 2 * 8 + 4  # Then 8 bytes a leaf, and the count.
    for path, _ in jax.tree.leaves_with_path(state):
        assert not {"mu", "nu"} & {getattr(key, "name", None) for key in path}


@pytest.mark.parametrize("name", LAYOUTS)
def test_steps_stay_bounded_outside_the_range_and_mu_never_meets_a_zero_nu(name):
    sizes = np.logspace(-44, 38, 64).astype(np.float32)
    pattern = np.concatenate([np.ones(50), np.zeros(50), np.sign(noise(100)), np.zeros(800)])
    tx = make(name, learning_rate=1.0, b2=0.9, eps=0.0, storage="packed")
    state, largest = tx.init(W), 0
    for part in np.split(np.float32(pattern)[:, None] * sizes, 50):
        updates, state = loop(tx, part, W, state)
        largest = np.maximum(largest, np.abs(updates).max())
        mu, nu = map(np.asarray, adam_jax.moments(state))
        assert np.all((mu == 0) | (nu > 0))
    # Exact arithmetic gives at most 1, or ADOPT's clip. The rest is room for rounding noise.
    assert 0.5 < largest < (2 if name == "adam" else 6)
    assert name == "adamax" or np.abs(updates).max() < 0.01  # Its mu and nu decay alike.


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_nan_shows_in_the_decoded_moments(name):
    tx = make(name, storage="packed")
    _, state = loop(tx, [W, np.where(np.arange(64) == 3, np.nan, W), W], W)
    for moment in adam_jax.moments(state):
        np.testing.assert_array_equal(np.isnan(moment), np.arange(64) == 3)


def test_b2_may_change_during_a_run():
    def b2(count):
        return 0.9 + 0.099 * (count % 1000 >= 500)

    g = GRADS[:3000, list(HISTORIES).index("shrinks 100-fold"), None]
    tx = adam_jax.adam(1.0, b2=b2, storage="packed")
    got = scan(tx, g * np.ones(1024, np.float32), np.ones(1024, np.float32))[0]
    want = reference.run("adam", g, learning_rate=1.0, b2=b2).update
    got, want = (np.reshape(x, (30, -1)).mean(1) for x in (got, want))
    np.testing.assert_allclose(got, want, rtol=0.05)


@pytest.mark.parametrize("backend", ["xla", "kernel"])
@pytest.mark.parametrize("by", ["gradient", "b1", "b2"])
def test_differentiating_through_the_moments_is_an_error(backend, by):
    def total(x):
        numbers = {"b1": 0.9, "b2": 0.999, "gradient": 1.0} | {by: x}
        g = numbers.pop("gradient") * W
        tx = adam_jax.adam(storage="packed", backend=backend, **numbers)
        return tx.update(g, tx.init(W))[0].sum()

    for differentiate in (jax.grad, jax.jacfwd):
        with pytest.raises(TypeError, match='Cannot differentiate through storage="packed"'):
            jax.eval_shape(differentiate(total), 0.9)
