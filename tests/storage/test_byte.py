"""In one byte a weight, Adam still takes Adam's steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import OPTIMIZERS, bf16, make, noise, options, scan, wide

import adam_jax

# One weight's step is off by a quarter or so, and a row's mean needs this many to show a bias.
SIDE, STEPS = 128, 1500
T, LINE = np.arange(STEPS)[:, None], np.arange(SIDE)
SPREAD = np.logspace(-4.5, 4.5, SIDE)
ONES = np.ones((STEPS, SIDE))
RARE = (T % (1 + 4 * LINE) == LINE) * 1.0
# A factor for each step and row, and one for each step and column.
HISTORIES = {
    "rows and columns 1e9 apart": (ONES * SPREAD, ONES * SPREAD),
    "tiny": (ONES * 1e-12, ONES),
    "all shrink": (ONES * np.where(T < 300, 1, 1e-2), ONES),
    "some rows shrink": (np.where((T > 300) & (LINE % 2 == 0), 1e-4, 1), ONES),
    "each row fades at its own rate": (np.exp(-T * LINE / 20_000), ONES),
    "all grow": (ONES * np.where(T < 700, 1e-4, 1), ONES),
    "rare rows": (RARE, ONES),
    "rare rows, and columns 1e9 apart": (RARE, ONES * SPREAD),
    "rare rows, and dead columns": (RARE, ONES * (LINE % 8 > 0)),
    "one row spikes": (np.where((T % 1000 == 200) & (LINE == 5), 1e6, 1), ONES),
    "one row spikes at first": (np.where((T == 0) & (LINE == 5), 1e6, 1), ONES),
}
NORMAL = noise(300, SIDE, SIDE)
BYTE = functools.partial(adam_jax.adam, 1.0, storage="byte")


@functools.partial(jax.jit, static_argnums=(0, 1))
def followed(name, backend, b1, b2, mean, spread, rows, columns):
    """Returns how far each weight went along the steps of float storage, and their length."""
    numbers = {"learning_rate": 1.0, "b1": b1, "b2": b2, "eps": 1e-18, "backend": backend}
    ours, exact = (make(name, storage=x, **numbers) for x in ("byte", "float"))
    zeros, draws = jnp.zeros((SIDE, SIDE)), jnp.asarray(noise(2**20))

    def body(carry, given):
        row, column, start = given
        normal = jax.lax.dynamic_slice(draws, [start], [zeros.size]).reshape(zeros.shape)
        g = row[:, None] * column * (mean + spread * normal)
        (got, a), (want, b) = ours.update(g, carry[0]), exact.update(g, carry[1])
        return (a, b, carry[2] + got * jnp.sign(want), carry[3] + jnp.abs(want)), None

    starts = np.random.default_rng(0).integers(2**20 - zeros.size, size=STEPS)
    first = ours.init(zeros), exact.init(zeros), zeros, zeros
    return jax.lax.scan(body, first, (rows, columns, starts))[0][2:]


def ratios(*arguments, transposed=False):
    """Returns the mean step of each row, and then of each column, over that of float storage."""
    *settings, history = arguments
    sides = HISTORIES[history][:: -1 if transposed else 1]
    along, length = map(wide, followed(*settings, *map(np.float32, sides)))
    sums = [np.concatenate([x.sum(1), x.sum(0)]) for x in (along, length)]
    assert not sums[0][sums[1] == 0].any()
    return sums[0][sums[1] > 0] / sums[1][sums[1] > 0]


def check_rows(name, backend, b1, b2, history):
    for mean, spread in (0.0, 1.0), (1.0, 0.5):
        for transposed in False, True:
            settings = name, backend, np.float32(b1), np.float32(b2), mean, spread, history
            found = ratios(*settings, transposed=transposed)
            assert np.abs(found - 1).max() < 0.1, (mean, spread, transposed)
            assert np.median(found) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("b2", [pytest.param(0.95, marks=pytest.mark.slow), 0.999])
@pytest.mark.parametrize("history", HISTORIES)
def test_each_rows_and_columns_mean_step_is_within_10_percent(history, b2):
    check_rows("adam", "auto", 0.9, b2, history)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend", "b1", "b2"),
    [("adam", "auto", *b) for b in [(0.98, 0.999), (0.95, 0.95), (0, 0.99), (0.9, 0.99999)]]
    + [(name, "auto", 0.9, 0.99) for name in ("nadam", "radam", "adamnc", "adam_atan2")]
    + [("adam", "xla", 0.9, 0.99)],
)
def test_the_same_for_other_rates_and_rules(name, backend, b1, b2):
    for history in "rare rows", "some rows shrink":
        check_rows(name, backend, b1, b2, history)


def test_against_float64():
    rows, columns = HISTORIES["rare rows, and columns 1e9 apart"]
    g = (rows[:600] * SPREAD)[:, :, None] * columns[0] * (1 + noise(600, SIDE, SIDE))
    got = wide(scan(BYTE(b2=0.99, eps=1e-18), np.float32(g), np.float32(g[0]))[0])
    want = reference.run("adam", g, learning_rate=1, b2=0.99, eps=1e-18).update
    for axes in (0, 1), (0, 2):
        found = (got * np.sign(want)).sum(axes) / np.abs(want).sum(axes)
        np.testing.assert_allclose(found, 1, atol=0.1)


def steps(g, **settings):
    """Returns the updates of byte storage and of float storage, and the former's last state."""
    g, exact = np.float32(g), adam_jax.adam(1.0, **settings)
    got, state = scan(BYTE(**settings), g, g[0])
    return wide(got), wide(scan(exact, g, g[0])[0]), state


def test_each_weight_keeps_a_second_moment_of_its_own():
    # No estimate of rank 1 shows a chessboard.
    is_white = (LINE[:, None] + LINE) % 2 == 0
    got, want, _ = steps(np.where(is_white, 1, 3) * (1 + NORMAL))
    for squares in is_white, ~is_white:
        assert got[:, squares].mean() == pytest.approx(want[:, squares].mean(), rel=0.06)


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_a_weight_with_no_gradient_never_moves(eps):
    is_idle = (noise(SIDE, SIDE) > 1) | (LINE == 3) | (LINE[:, None] == 7)
    got, _, state = steps(np.where(is_idle, 0, NORMAL), eps=eps)
    assert not got[:, is_idle].any() and got[:, ~is_idle].any(0).all()
    mu, nu = adam_jax.moments(state)
    assert not mu[is_idle].any() and not nu[7].any() and not nu[:, 3].any()
    assert not steps(np.zeros((300, SIDE, SIDE)), eps=eps)[0].any()


def test_a_weight_comes_to_rest_once_its_gradient_ends():
    g = 1 + NORMAL
    g[100:, 5], g[100:, :, 9], g[100:, 20, 20] = 0, 0, 0
    got, _, _ = steps(g)
    assert np.abs(got[-50:, g[-1] == 0]).max() < 1e-6


SPIKES = {
    "a weight": np.s_[5, 9],
    "a row": np.s_[5],
    "a column": np.s_[:, 9],
    "a block": np.s_[:8, :8],
    "all": np.s_[:],
}


@pytest.mark.parametrize("b2", [0.95, 0.999])
@pytest.mark.parametrize("place", SPIKES)
def test_a_spike_gives_a_bounded_step_and_leaves_the_other_weights_going(place, b2):
    for size in 1e3, 1e9, 1e30:
        g, is_hit = 0.5 + NORMAL, np.zeros((SIDE, SIDE), bool)
        is_hit[SPIKES[place]] = True
        g[200, is_hit] *= size
        got, want, _ = steps(g, b2=b2)
        # Adam's own bound, by Cauchy-Schwarz, and room for mu's rounding.
        assert np.abs(got).max() < 0.1 / np.sqrt((1 - b2) * (1 - 0.81 / b2)) * 2
        assert np.abs(got[200:].sum(0)[is_hit]).max() < 3 * np.abs(want[200:].sum(0)).max()
        if place != "all":
            # A block raises the scales of its rows and columns, whose other weights slow down.
            rest = (LINE[:, None] >= 8) & (LINE >= 8) if place == "a block" else ~is_hit
            others = (x[210:, rest].mean() for x in (got, want))
            assert np.divide(*others) == pytest.approx(1, abs=0.1), size


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_nan_stays_visible_and_in_its_place(bad, backend):
    g = 0.5 + NORMAL
    g[0, 1, 2] = g[100, 5, 9] = bad
    got, want, state = steps(g, backend=backend)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert np.isnan(got[-1]).sum() == 2
    for x in adam_jax.moments(state):
        np.testing.assert_array_equal(np.isnan(x), np.isnan(got[-1]))
    for line in np.s_[:, 5], np.s_[:, :, 9]:
        assert np.nanmean(got[line]) == pytest.approx(np.nanmean(want[line]), rel=0.1)


def state_bytes(*shape):
    state = jax.eval_shape(BYTE().init, jax.ShapeDtypeStruct(shape, bf16))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / np.prod(shape)


@pytest.mark.parametrize(
    "shape",
    [
        *[(512, 512), (50_257, 768), (2048, 256), (32, 4096, 1024), (24, 8, 1024, 4096)],
        *[(4096, 32, 128), (32, 4096, 8, 128), (32, 32, 128, 4096), (4096, 32, 14_336)],
        *[(3, 3, 512, 512), (256, 256, 3, 3)],
    ],
    ids=str,
)
def test_a_large_matrix_takes_at_most_1_03_bytes_a_weight(shape):
    assert 1 < state_bytes(*shape) <= 1.03


def test_vectors_and_small_leaves_are_packed():
    shapes = [(), (0, 64, 64), (100_000,), (32, 4096), (4096, 16), (8, 4096, 16), (63, 64)]
    params = [np.ones(shape, "f") for shape in shapes] + [np.ones((64, 64), np.int8)]
    storages = jax.eval_shape(BYTE().init, params)[0].storages
    assert not jax.tree.leaves(storages["byte"].stored)
    assert len(jax.tree.leaves(storages["packed"].codes_v1)) == len(params)


@pytest.mark.parametrize("shape", [(3, 3, 16, 64), (64, 8, 3, 3), (300, 2, 40), (2, 3, 30, 70)])
def test_kernels_and_heads_follow_each_axis_of_their_gradient(shape):
    # Each axis has its own sizes, so they are of rank 1 however the axes are grouped.
    sizes = functools.reduce(np.multiply.outer, (np.logspace(-2, 1, n) for n in shape))
    got, want, state = steps(sizes * (1 + noise(100, *shape)), eps=1e-18)
    assert jax.tree.leaves(state[0].storages["byte"].stored)
    for axis in range(1, 1 + len(shape)):
        others = tuple(set(range(got.ndim)) - {axis})
        np.testing.assert_allclose(got.mean(others), want.mean(others), rtol=0.1)


def test_stacked_layers_do_not_share_their_scales():
    sizes = np.stack([np.outer(SPREAD, SPREAD), np.outer(SPREAD[::-1], SPREAD[::-1])])
    got, want, _ = steps(sizes * (1 + noise(100, *sizes.shape)), eps=1e-18)
    np.testing.assert_allclose(got.mean((0, 3)), want.mean((0, 3)), rtol=0.1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rule_works_or_is_refused_with_a_remedy(name):
    if name.removesuffix("w") not in ("adam", "nadam", "radam", "adamnc", "lamb", "adam_atan2"):
        with pytest.raises(ValueError, match=r'storage="byte" does not suit \w+.*Use storage='):
            make(name, storage="byte")
        return
    g, w = 1 + noise(12, SIDE, SIDE), np.ones((SIDE, SIDE), "f")
    got = wide(scan(make(name, storage="byte", learning_rate=0.1), g, w)[0])
    want = reference.run(name, g, w, **options(name, learning_rate=0.1)).update
    assert got.mean() == pytest.approx(want.mean(), rel=0.1)


def test_what_it_cannot_do_is_refused():
    w = np.ones((SIDE, SIDE), "f")
    with pytest.raises(ValueError, match=r'"byte" has the limits of "packed".*b1=0.99 is too near'):
        BYTE(b1=0.99)
    with pytest.raises(ValueError, match='nu_dtype=bfloat16 has no effect on storage="byte"'):
        BYTE(nu_dtype=bf16)
    with pytest.raises(ValueError, match=r"\['w'\] is complex64.*imaginary"):
        BYTE().init({"w": w.astype(np.complex64)})
    with pytest.raises(TypeError, match=r'cannot take Rows.*"storage": "packed"'):
        adam_jax.step(BYTE(), w, adam_jax.Rows(np.arange(2), w[:2]), BYTE().init(w))
    with pytest.raises(TypeError, match='Cannot differentiate through storage="byte"'):
        jax.grad(lambda g: BYTE().update(g, BYTE().init(w))[0].sum())(w)
