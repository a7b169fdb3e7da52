"""The formulas, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import errors, loop, noise

import adam_jax

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
rates = st.floats(0, 0.9999)
W = np.array([0.5, -2.0, 1.0])


@pytest.fixture(autouse=True, scope="module")
def float64():
    with jax.enable_x64(True):
        yield


def gradients(steps, seed=0):
    return noise(steps, 3, seed=seed, dtype=float) * [1e-3, 1, 1e3]


def links(*between, step_size=0.1):
    return optax.chain(
        adam_jax.scale_by_moments(),
        *between,
        adam_jax.scale_by_bias_correction(),
        adam_jax.scale_by_step_size(step_size),
    )


@pytest.mark.parametrize(
    ("name", "options", "x5"),
    [
        ("adam", {}, -0.307239628875),
        ("adam", {"bias_correction": False}, -1.362419832735),
        ("amsgrad", {"convention": "paper"}, -1.362273246798),
        ("amsgrad", {"convention": "pytorch"}, -0.307214342963),
        ("amsgrad", {}, -0.272419114245),
        ("adamax", {"eps": 0.0}, -0.227745667565),
        ("links", {}, -0.307239555689),
    ],
)
def test_five_steps_reach_the_known_value(name, options, x5):
    grads = np.outer([1, 0.1, -0.5, 2, 0], np.ones(3))
    tx = links() if name == "links" else getattr(adam_jax, name)(0.1, **options)
    np.testing.assert_allclose(loop(tx, grads, W)[0].sum(0), x5, rtol=0, atol=1e-12)
    if name != "links":
        total = reference.run(name, grads, learning_rate=0.1, **options).update.sum(0)
        np.testing.assert_allclose(total, x5, rtol=0, atol=1e-12)


@quick
@given(rates, rates, st.integers(1, 30), st.integers(0, 1000))
def test_recursion_equals_its_unrolled_sum(b1, b2, steps, seed):
    g, age = gradients(steps, seed), np.arange(steps)[::-1]
    mu, nu = adam_jax.moments(loop(adam_jax.adam(b1=b1, b2=b2), g, W)[1])
    np.testing.assert_allclose(mu, (1 - b1) * b1**age @ g, rtol=1e-9)
    np.testing.assert_allclose(nu, (1 - b2) * b2**age @ g**2, rtol=1e-12)


@quick
@given(rates, rates, st.integers(1, 30), st.integers(0, 1000))
def test_corrected_moments_are_weighted_averages(b1, b2, steps, seed):
    g, age = gradients(steps, seed), np.arange(steps)[::-1]
    mean, square = np.average(g, 0, b1**age), np.average(g**2, 0, b2**age)
    # An eps of the gradient's size lets neither correction cancel against the other.
    updates, _ = loop(adam_jax.adam(1.0, b1, b2, eps=1.0), g, W)
    np.testing.assert_allclose(updates[-1], -mean / (np.sqrt(square) + 1), rtol=1e-9)


def step_bound(b1, b2, t):
    series = np.sqrt(np.sum((b1**2 / b2) ** np.arange(t)))
    return (1 - b1) / np.sqrt(1 - b2) * series * np.sqrt(1 - b2**t) / (1 - b1**t)


@quick
@given(rates, st.floats(0.01, 0.9999), st.integers(0, 1000))
def test_no_step_exceeds_the_bound(b1, b2, seed):
    g = gradients(30, seed) * np.exp(3 * noise(30, 3, seed=seed + 1))
    updates, _ = loop(adam_jax.adam(1.0, b1, b2, eps=0.0), g, W)
    bounds = np.array([step_bound(b1, b2, t) for t in range(1, 31)])
    assert np.all(np.abs(updates) <= bounds[:, None] * (1 + 1e-9))


@pytest.mark.parametrize(
    ("b1", "b2", "steps", "largest"),
    [(0.9, 0.999, 100, 2.243364), (0.9, 0.95, 400, 1.164965), (0.95, 0.95, 50, 1.0)],
)
def test_the_bound_is_attained(b1, b2, steps, largest):
    g = np.outer((b2 / b1) ** np.arange(steps), np.ones(3))
    updates, _ = loop(adam_jax.adam(1.0, b1, b2, eps=0.0), g, W)
    assert step_bound(b1, b2, steps) == pytest.approx(largest, abs=1e-6)
    np.testing.assert_allclose(-updates[-1], largest, atol=1e-6)


def falling(start):
    return lambda count: start * (1 - 0.5 * (count % 7) / 7)


SCHEDULES = {"learning_rate": falling(0.1), "b1": falling(0.9), "b2": falling(0.99)}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", SCHEDULES | {"weight_decay": falling(0.3), "eps_root": 0.01}),
        ("nadamw", SCHEDULES | {"weight_decay": 0.01, "independent_decay": True}),
        ("nadam", {"b1": 0.0, "b2": 0.0}),
        ("nadam", {"bias_correction": False}),
        ("amsgrad", SCHEDULES | {"convention": "pytorch"}),
        ("adamaxw", SCHEDULES | {"weight_decay": 0.1}),
        ("radam", {"b2": 0.9, "nesterov": True, "threshold": 7.0}),
        ("radam", {"b2": 0.5}),
        ("rmsprop", {"decay": falling(0.9), "bias_correction": True, "centered": True, "eps": 1}),
        ("rmsprop", {"decay": falling(0.9), "momentum": 0.5, "initial_scale": 1.0}),
        ("adamnc", {"b1": lambda count: 0.9 / (count + 1)}),
        ("adopt", SCHEDULES | {"nesterov": True}),
        ("adabelief", SCHEDULES | {"weight_decay": 0.1, "nesterov": True, "eps_root": 0.01}),
        ("yogi", SCHEDULES),
        ("lamb", SCHEDULES | {"weight_decay": falling(0.3)}),
        ("adam_atan2", {"a": 2.0, "b": 0.5, "weight_decay": 0.1}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_options_and_schedules_follow_the_reference(name, options):
    g = gradients(20)
    # In Python integers, the schedules are exact and compile nothing.
    plain = {k: (lambda c, f=f: f(int(c))) if callable(f) else f for k, f in options.items()}
    updates, state = loop(getattr(adam_jax, name)(**plain), g, W)
    want = reference.run(name, g, W, **options)
    assert updates.dtype == np.float64
    np.testing.assert_allclose(updates, want.update, rtol=1e-9)
    np.testing.assert_allclose(adam_jax.moments(state)[1], want.nu[-1], rtol=1e-9)


def test_a_scheduled_rate_is_corrected_by_its_product():
    # The step for a constant gradient is exactly 1, whichever rates were used on the way.
    tx = adam_jax.adam(1.0, lambda c: jnp.where(c < 3, 0.0, 0.95), falling(0.999), eps=0.0)
    updates, state = loop(tx, np.ones((20, 3)), W)
    np.testing.assert_allclose(updates, -1, rtol=1e-12)
    assert isinstance(state[0], adam_jax.ScheduledState)
    assert isinstance(adam_jax.adam(falling(1.0)).init(W)[0], optax.ScaleByAdamState)


def test_the_links_give_the_efficient_form():
    g, t = gradients(12), np.arange(1, 13)[:, None]
    plain = reference.run("adam", g, learning_rate=1, bias_correction=False).update
    size = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * 0.1 / np.sqrt(5 * np.ceil(t / 5))
    schedule = adam_jax.inverse_sqrt_schedule(0.1, steps_per_epoch=5)
    assert errors(loop(links(step_size=schedule), g, W)[0], size * plain).max() < 1e-12
    tx = links(step_size=schedule)
    assert adam_jax.learning_rate(tx, loop(tx, g, W)[1]) == pytest.approx(0.1 / np.sqrt(15))
    clipped = loop(links(optax.clip(1.0), step_size=schedule), g, W)[0]
    assert np.abs(plain).max() > 1
    assert errors(clipped, size * plain.clip(-1, 1)).max() < 1e-12


def test_the_links_take_scheduled_rates():
    g, b1, b2 = gradients(12), SCHEDULES["b1"], SCHEDULES["b2"]
    tx = optax.chain(
        adam_jax.scale_by_moments(b1, b2, 0.0), adam_jax.scale_by_bias_correction(b1, b2)
    )
    want = reference.run("adam", g, learning_rate=1, b1=b1, b2=b2, eps=0).update
    assert errors(loop(tx, g, W)[0], -want).max() < 1e-6  # An int32 count divides in float32.


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [("float32", {}), ("float64", {"storage": "packed"}), ("bfloat16", {"nu_dtype": "bfloat16"})],
)
def test_with_float64_on_every_array_keeps_its_type(dtype, changes):
    w, tx = jnp.asarray(W, dtype), adam_jax.adamw(falling(0.1), b2=falling(0.99), **changes)
    update, state = tx.update(w, tx.init(w), w)
    assert jax.tree.map(jax.typeof, (update, state)) == jax.tree.map(jax.typeof, (w, tx.init(w)))
    np.testing.assert_allclose(np.asarray(update, float), -0.1 * np.sign(W), rtol=0.3)


def test_inverse_sqrt_schedule_is_constant_within_an_epoch():
    counts = np.array([0, 2, 3, 5, 6, 2**31 - 1], np.int32)
    epochs = np.array([1, 1, 2, 2, 3, 715827883])
    np.testing.assert_allclose(
        adam_jax.inverse_sqrt_schedule(2, 3)(counts), 2 / (3 * epochs) ** 0.5
    )
    np.testing.assert_allclose(adam_jax.inverse_sqrt_schedule(2)(counts), 2 / (counts + 1.0) ** 0.5)
