"""Every rule in float32 against float64, on inputs that are known to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import OPTIMIZERS, QUICK, RULES, bf16, errors, loop, make, noise, options, scan, wide

import adam_jax

W = np.ones(64, np.float32)
NEAR_ONE = (0.999, 0.9999, 0.99999, 1 - 1e-7, 1 - 1e-9)
FROM_ZERO = [name for name in RULES if name not in ("adam", "adamnc", "adopt")]


def constant(steps, value=1.0, dtype=np.float32):
    return np.full((steps, 64), value, dtype)


def expected(name, grads, **wanted):
    return reference.run(name, grads, W, **options(name, **wanted)).update


@pytest.mark.parametrize(
    ("name", "b2"),
    [("adam", b2) for b2 in (0.9, 0.99, *NEAR_ONE)]
    + [("adamax", b2) for b2 in (0.9999, 0.99999, 1 - 1e-7)]
    + [(name, b2) for name in FROM_ZERO for b2 in (0.9, 0.999, 1 - 1e-9)]
    # ADOPT's v starts at full size, and float32 cannot add a share of 1e-7 to that.
    + [("adamnc", 0.999), ("adopt", 0.9), ("adopt", 0.999), ("adopt", 0.9999)],
)
@pytest.mark.slow
def test_ten_thousand_noisy_steps_stay_within_1e_5(name, b2):
    g = noise(10_000, 64) + np.linspace(0, 2, 64, dtype=np.float32)
    updates, _ = scan(tx := make(name, learning_rate=1.0, b2=b2), g, W, tx.init(W))
    want = reference.run(name, g, W, **options(name, learning_rate=1.0, b2=b2))
    # Where Yogi's v is g^2 to within its rounding, the device decides on which side it hops.
    ties = np.isclose(want.nu[:-1], g[1:] ** 2, rtol=2e-5, atol=0).any(0) if name == "yogi" else []
    kept = np.setdiff1d(np.arange(64), np.flatnonzero(ties))
    assert len(kept) > 48
    assert errors(updates[:, kept], want.update[:, kept]).max() < 1e-5


def test_a_scheduled_correction_does_not_drift():
    g, tx = noise(10_000, 64), adam_jax.adam(b2=lambda _: jnp.float32(0.9999))
    want = expected("adam", g, b2=np.float32(0.9999))
    assert errors(scan(tx, g, W)[0], want).max() < 1e-5


@pytest.mark.parametrize("name", RULES)
def test_no_digits_are_lost_as_b2_nears_one(name):
    for b2 in NEAR_ONE:
        wanted = options(name, learning_rate=1.0, b2=b2, bias_correction=True)
        updates, _ = loop(make(name, **wanted), constant(8), W)
        np.testing.assert_allclose(updates, expected(name, constant(8), **wanted), rtol=2e-6)


def test_known_values_for_b2_near_one():
    def update(tx, step):
        return loop(tx, constant(step), W)[0][-1, 0]

    for b2 in NEAR_ONE:
        assert update(adam_jax.adam(1.0, b2=b2), 1) == pytest.approx(-0.99999999, abs=2e-7)
    assert update(adam_jax.radam(1.0, b2=0.9999), 2) == pytest.approx(-1, abs=2e-7)
    assert update(adam_jax.radam(1.0, b2=0.99999), 6) == pytest.approx(-0.00258, abs=5e-6)


@pytest.mark.parametrize("name", RULES)
def test_a_gradient_whose_square_overflows_is_survived(name):
    tx, g = make(name, learning_rate=1.0, b2=0.999), constant(10_000)
    spiked = g.copy()
    spiked[0, :3] = 2e19, -2e19, np.finfo(np.float32).max
    first, state = scan(tx, spiked, W, tx.init(W))
    assert np.isfinite(first).all()
    if name != "radam":  # Its first steps are the gradient itself.
        want = expected(name, spiked[:1], learning_rate=1.0, b2=0.999)
        np.testing.assert_allclose(first[0], want[0], rtol=1e-5)
    for _ in range(9):
        last, state = scan(tx, g, W, state)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    last = np.asarray(last[-1])
    # Three never forget a gradient. For a constant one, the step of the last two is not 1.
    if name not in ("amsgrad", "adamnc", "yogi", "adabelief", "ademamix"):
        np.testing.assert_allclose(last, -1, rtol=0.01)
    # AdEMAMix's slow average remembers the spike for longer than its nu does.
    assert np.all(last[3 * (name == "ademamix") :] < 0)


@pytest.mark.parametrize("name", RULES)
def test_the_largest_gradients_may_change_sign(name):
    g = np.finfo(np.float32).max * np.where(np.arange(40) < 30, 1, -1).astype(np.float32)
    updates, state = loop(make(name, learning_rate=1e-3), g[:, None] * W, W)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((updates, state)))


@pytest.mark.parametrize("name", RULES)
def test_zero_over_zero_is_zero(name):
    updates, _ = loop(make(name, eps=0.0, eps_root=0.0), constant(8, 0.0), W)
    np.testing.assert_array_equal(updates, 0)


@pytest.mark.parametrize("name", RULES)
def test_the_derivative_at_a_vanishing_gradient(name):
    steps = 2 if name == "adopt" else 1

    def total(g):
        tx = make(name, learning_rate=1e-3)
        state = tx.init(g)
        for _ in range(steps):
            update, state = tx.update(g, state, jnp.zeros_like(g))
        return update.sum()

    slopes = jax.jit(jax.grad(total))(np.array([0.0, 1e-25], np.float32))
    assert np.isfinite(slopes).all()
    if name != "adam_atan2":  # With no eps it jumps at 0.
        tiny = reference.run(name, np.full((steps, 1), 1e-25), learning_rate=1e-3).update
        np.testing.assert_allclose(slopes, tiny[-1, 0] / 1e-25, rtol=1e-4)
    if name == "adam":
        np.testing.assert_allclose(slopes, -1e5, rtol=1e-5)


@pytest.mark.parametrize("name", [n for n in OPTIMIZERS if n + "w" not in OPTIMIZERS])
@pytest.mark.slow
def test_derivatives_match_finite_differences(name):
    numbers = options(name, learning_rate=0.1, b1=0.8, b2=0.95, eps=0.05, weight_decay=0.2)
    g, w, probe = noise(9, 3, dtype=float), np.array([1.0, -2.0, 0.5]), noise(9, 3, seed=1)
    point = numbers | {"g": g, "w": w}

    def ours(x):
        tx = make(name, **{key: x[key] for key in numbers})
        updates = jax.lax.scan(lambda s, g: tx.update(g, s, x["w"])[::-1], tx.init(w), x["g"])[1]
        return jnp.sum(updates * probe)

    def theirs(key, shift):
        x = point | {key: point[key] + shift}
        return np.sum(reference.run(name, x.pop("g"), x.pop("w"), **x).update * probe)

    with jax.enable_x64(True):
        slopes = jax.device_get(jax.jit(jax.grad(ours), compiler_options=QUICK)(point))
    for key, value in point.items():
        way = noise(*np.shape(value), seed=2, dtype=float)
        difference = (theirs(key, 1e-6 * way) - theirs(key, -1e-6 * way)) / 2e-6
        assert np.sum(slopes[key] * way) == pytest.approx(difference, rel=1e-5, abs=1e-8), key


def test_derivatives_by_the_rates_hold_in_float32_and_at_zero():
    g, probe = noise(8, 3), noise(8, 3, seed=1)

    def ours(b):
        tx = adam_jax.radam(1.0, b[0], b[1], nesterov=True)
        return jnp.sum(
            jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(g[0]), g)[1] * probe
        )

    def theirs(b):
        u = reference.run("radam", g, learning_rate=1, b1=b[0], b2=b[1], nesterov=True).update
        return np.sum(u * probe)

    slope = jax.jit(jax.grad(ours), compiler_options=QUICK)
    for b in np.array([[0.9, 0.99], [0.0, 0.9], [0.5, 0.0]], np.float32):
        want = [(theirs(b + 1e-7 * way) - theirs(wide(b))) / 1e-7 for way in np.eye(2)]
        np.testing.assert_allclose(slope(b), want, rtol=5e-3, atol=1e-5)


@pytest.mark.parametrize("name", RULES)
def test_complex_weights(name):
    g = (noise(8, 3) + 1j * noise(8, 3, seed=1)).astype(np.complex64)
    wanted = options(name, centered=True, momentum=0.5, weight_decay=0.1)
    tx = make(name, **wanted)
    updates, state = loop(tx, g, g[0])
    assert updates.dtype == np.complex64
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(g[0]))
    assert errors(updates, reference.run(name, g, g[0], **wanted).update).max() < 1e-5


@pytest.mark.parametrize("name", ["adam", "adabelief"])
def test_the_largest_complex_gradients_may_change_sign(name):
    g = np.complex64(np.where(np.arange(40) < 30, 3e38, -3e38)[:, None] * np.full(3, 1 + 1j))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(loop(make(name), g, g[0])))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_moments_of_16_bit_weights_default_to_float32(name):
    for dtype in (bf16, jnp.float16):
        state = jax.eval_shape(make(name, momentum=0.9).init, W.astype(dtype))
        assert {x.dtype for x in jax.tree.leaves(state) if x.shape} == {np.dtype("float32")}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.slow
def test_16_bit_weights_keep_a_slow_average_and_their_range(name):
    slow = np.where(np.arange(5000) < 1000, 1, 0.01).astype(bf16)[:, None]
    sizes = np.tile(np.array([0, 1e-4, 1e-3, 5e-3, 1, 300], np.float16), (5000, 1))
    grads = {"slow": slow, "sizes": sizes}
    params = jax.tree.map(lambda g: np.ones_like(g[0]), grads)
    wanted = options(name, learning_rate=1.0, b2=0.999, eps=1e-4)
    updates, state = scan(make(name, rounding="nearest", **wanted), grads, params)
    for key, g in grads.items():
        want = reference.run(name, g, params[key], **wanted)
        assert updates[key].dtype == g.dtype
        # Once Yogi's v reaches g^2, rounding decides on which side of it v hops.
        rtol = float(jnp.finfo(g.dtype).eps) + (1e-3 if name == "yogi" else 0)
        np.testing.assert_allclose(wide(updates[key]), want.update, rtol=rtol, atol=1e-7)
        np.testing.assert_allclose(adam_jax.moments(state)[1][key], want.nu[-1], rtol=1e-3)
    if name == "adam":
        assert state[0].nu["slow"][0] == pytest.approx(0.01166, rel=1e-3)
        assert float(updates["slow"][-1, 0]) == pytest.approx(-0.0924, rel=4e-3)
        first = -wide(updates["sizes"][0])
        np.testing.assert_allclose(first, [0, 0.5, 0.909, 0.980, 1, 1], atol=1e-3)


def test_float16_works_with_the_default_eps():
    g, tx = np.array([0, 1e-4, 300], np.float16), adam_jax.adam(1.0)
    np.testing.assert_allclose(tx.update(g, tx.init(g))[0], [0, -1, -1], atol=1e-3)


@pytest.mark.parametrize(("convention", "want"), [("optax", -0.100), ("pytorch", -0.972)])
def test_amsgrad_conventions_part_after_a_large_first_gradient(convention, want):
    g = np.concatenate([constant(1), constant(999, 0.1)])
    updates, _ = loop(adam_jax.amsgrad(1.0, convention=convention), g, W)
    assert updates[-1, 0] == pytest.approx(want, abs=5e-4)


@pytest.mark.parametrize("name", ["adam", "radam", "adamax"])
def test_the_count_stops_at_its_largest_value(name):
    tx = make(name, learning_rate=1.0)
    state = optax.tree.set(tx.init(W), count=jnp.int32(2**31 - 2), mu=W, nu=W)
    updates, state = loop(tx, constant(3), W, state)
    assert adam_jax.step_count(state) == 2**31 - 1
    np.testing.assert_allclose(updates, -1, rtol=1e-5)
