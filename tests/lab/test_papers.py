"""The papers' experiments. The reference values come from separate float64 simulations."""

import numpy as np
import optax
import pytest

import adam_jax
from adam_jax import lab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]

# (b1, b2): S and the last x, for n = 5, 10 and 20.
COUNTEREXAMPLE = {
    (0.0, 0.1): [(-2.405927, 48.768293), (-6.944655, 98.202985), (-16.415664, 162.775776)],
    (0.5, 0.5): [(-0.323413, 7.390583), (-3.216171, 45.995025), (-11.298405, 112.334039)],
    (0.0, 0.9): [(0.202760, -2), (-0.381509, 6.346833), (-1.841899, 19.164818)],
    (0.9, 0.9): [(0.394793, -2), (0.174043, -1.548101), (-0.548957, 6.282888)],
    (0.9, 0.999): [(0.415011, -2), (0.301600, -2), (0.211340, -2)],
}


def plain_adam(n, step_size=0.1):
    """No bias correction, and a learning rate of step_size / sqrt(epoch)."""
    schedule = adam_jax.inverse_sqrt_schedule(step_size * n**0.5, steps_per_epoch=n)
    return lambda b1, b2: adam_jax.adam(schedule, b1, b2, bias_correction=False)


def reddi(name, b1, b2):
    schedule = adam_jax.inverse_sqrt_schedule(0.5)
    if name == "adam":
        return adam_jax.adam(schedule, b1, b2, eps=0.0, bias_correction=False)
    return adam_jax.amsgrad(schedule, b1, b2, eps=0.0, convention="paper")


@pytest.mark.parametrize(("name", "last"), [("adam", 1.0), ("amsgrad", -0.993627)])
def test_period3(name, last):
    run = lab.run(lab.reddi_period3(), reddi(name, 0.0, 0.1), 1000)
    assert run.params == pytest.approx(last, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "early", "last", "regret"),
    [("adam", 1.0, 1.0, 0.2279), ("amsgrad", -0.978448, -0.997296, 0.0345)],
)
def test_online(name, early, last, regret):
    problem = lab.reddi_online()
    run = lab.run(problem, reddi(name, 0.9, 0.99), 10_000, records=10)
    assert run.history[[1, -1]] == pytest.approx([early, last], abs=1e-5)
    assert run.batch_loss[1:].mean() - problem.loss(-1.0) == pytest.approx(regret, abs=1e-4)


def test_online_is_cured_by_a_large_b2_or_another_rule():
    def last(tx):
        return lab.run(lab.reddi_online(), tx, 10_000, records=1).params

    half, one = adam_jax.inverse_sqrt_schedule(0.5), adam_jax.inverse_sqrt_schedule(1.0)
    large_b2 = adam_jax.adam(one, b2=0.9999, bias_correction=False)
    adamnc = adam_jax.adamnc(one, b1=lambda count: 0.9 / (count + 1), eps=0.0)
    assert last(large_b2) == pytest.approx(-0.993200, abs=1e-5)
    assert last(adamnc) == pytest.approx(-0.990147, abs=1e-5)
    assert last(adam_jax.adopt(half, b2=0.99, eps=1e-8)) == pytest.approx(-0.996553, abs=1e-5)


@pytest.mark.parametrize(("name", "side"), [("adam", 0.9975), ("amsgrad", -0.9975)])
def test_stochastic(name, side):
    problem, tx = lab.reddi_stochastic(10, -1, 0.12), reddi(name, 0.5, 0.5)
    result = lab.sweep(problem, lambda: tx, {}, 4000, seeds=range(6), records=10, average=True)
    np.testing.assert_allclose(result.final, side, atol=0.002)


@pytest.mark.parametrize(
    ("column", "n", "uphill", "proved"), [(0, 5, 1346, 56), (1, 10, 2180, 300), (2, 20, 2458, 604)]
)
def test_counterexample(column, n, uphill, proved):
    b1 = np.arange(50) / 50
    b2 = np.append(b1, 0.999)
    problem = lab.counterexample(n).replace(measure=lambda x: x)
    result = lab.sweep(problem, plain_adam(n), {"b1": b1, "b2": b2}, 50_000 // n, records=2)
    descent = lab.counterexample_descent(n, b1[:, None], b2)
    for (first, second), row in COUNTEREXAMPLE.items():
        cell, (s, x) = (list(b1).index(first), list(b2).index(second)), row[column]
        assert descent[cell] == pytest.approx(s, abs=1e-6)
        assert result.final[cell] == pytest.approx(x, abs=0.01 if x == -2 else 1e-5)

    region = lab.proved_divergent(n, b1[:, None], b2)
    assert ((descent[:, :50] < 0).sum(), region.sum()) == (uphill, proved)
    assert result.diverged[region].all() and (descent[region] < 0).all()
    _, half, end = np.moveaxis(np.abs(result.history + 2), -1, 0)
    leaves = (end > 0.5) & (end > half)
    # At b2 = 0 a step near the optimum has no bound, so a run that descends may end in a burst.
    assert leaves[descent < 0].all() and not leaves[:, 1:][descent[:, 1:] >= 0].any()


def test_counterexample_follows_its_closed_form_for_any_a():
    run = lab.run(lab.counterexample(7, a=0.3), plain_adam(7, 0.001)(0.5, 0.4), 400, records=[399])
    move = -0.001 / 400**0.5 * lab.counterexample_descent(7, 0.5, 0.4, a=0.3)
    assert np.diff(run.history)[-1] == pytest.approx(move, rel=1e-6)


@pytest.mark.parametrize(
    ("n", "slopes"),
    [(5, {(0, 0): -0.5, (1, 0): -0.5}), (10, {(1, 1): -0.5, (0, 2): 0.5})],
)
def test_rate(n, slopes):
    marks = np.geomspace(1e3, 1e5, 21).round().astype(int)
    result = lab.sweep(
        lab.counterexample(n),
        plain_adam(n, n**-0.5),
        {"b1": [0.0, 0.9], "b2": [0.9, 0.99, 0.1]},
        100_000,
        initial_moments="peak",
        records=marks,
        average=True,
    )
    for cell, slope in slopes.items():
        fit = np.polyfit(np.log(marks[1:]), np.log(result.history[cell][2:]), 1)
        assert fit[0] == pytest.approx(slope, abs=0.01)


def test_neighbourhood_is_proportional_to_one_minus_b2():
    grid = {"b1": [0.0, 0.5, 0.9, 0.99], "b2": [0.5, 0.9, 0.99, 0.999]}
    offset = lab.sweep(
        lab.quadratic(), plain_adam(10), grid, 200_000, records=2, average=True
    ).final
    np.testing.assert_allclose(offset[2], [-0.15919, -0.039692, -0.0038878, -0.00045431], 1e-4)
    np.testing.assert_allclose(offset[:, 2], [-0.020494, -0.015997, -0.0038878, -0.00037754], 1e-4)
    np.testing.assert_allclose(offset[2, 1:] / (1 - np.array(grid["b2"][1:])), -0.42, rtol=0.1)


def test_iris_weights():
    run = lab.run(lab.iris(), adam_jax.adam(1e-3), 30)
    np.testing.assert_allclose(run.params, [0.4551404684, 0.2728884260, 0.1769769251], atol=1e-9)


def test_iris_accuracy_on_twenty_splits():
    tx = optax.adam(1e-3)
    for seed in range(20):
        problem = lab.iris(seed=seed)
        # Recording the weights lets every split share one compiled run.
        weights = lab.run(problem.replace(measure=_identity), tx, 60).history
        accuracy = [problem.measure(weights[epoch]) for epoch in (7, 30, 60)]
        assert accuracy[0] <= 0.07 and accuracy[1] >= 0.9 - 1e-6 and accuracy[2] > 0.999


def _identity(params):
    return params


@pytest.mark.parametrize(
    ("b1", "b2", "bound"), [(0.9, 0.999, 7.270292), (0.9, 0.95, 1.164965), (0.7, 0.7, 1), (0, 0, 1)]
)
def test_max_step(b1, b2, bound):
    assert lab.max_step(b1, b2) == pytest.approx(bound, abs=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lab.counterexample(2), "n must be an integer of at least 3, got 2"),
        (lambda: lab.counterexample(5, a=0), "a must be positive"),
        (lambda: lab.reddi_period3(2), "c must exceed 2"),
        (lambda: lab.reddi_stochastic(probability=1e-9), "probability must lie in"),
        (lambda: lab.iris(71), "batch_size must be at most 70, got 71"),
        (lambda: lab.counterexample_descent(5, 0.5, [0.5, 1.0]), "b2 must lie in"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
