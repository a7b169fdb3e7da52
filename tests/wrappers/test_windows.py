"""`accumulate` with weights, early ends, 16 bits and `Rows`; and a scheduled average."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_bits, bf16, make_mesh, noise, trained, wide

import adam_jax
from adam_jax import Rows, accumulate, adam, convert_state

SGD = optax.sgd(1.0)


def run(step, tx, calls, w=np.float32(0), state=None):  # noqa: B008
    state = tx.init(w) if state is None else state
    for grad, extra in calls:
        w, state = step(tx, w, grad, state, **extra)
    return w, state


def by_update(tx, w, grad, state, **extra):
    updates, state = tx.update(grad, state, w, **extra)
    return optax.apply_updates(w, updates), state


def weighed(*pairs):
    return [(np.float32(g), {"weight": n}) for g, n in pairs]


@pytest.fixture(params=["jit", "eager update"])
def take(request, step):
    return step if request.param == "jit" else by_update


def test_weights_give_the_mean_over_tokens(take):
    calls = weighed((3, 1), (-1, 9))
    assert run(take, accumulate(adam(0.1), 2, weighted=True), calls)[0] == pytest.approx(0.1)
    tx = accumulate(SGD, 2, weighted=True)
    assert run(take, tx, calls + weighed((np.nan, 0), (2, 5)))[0] == pytest.approx(0.6 - 2)
    w, state = run(take, tx, weighed((np.nan, 0), (1, 0)))
    assert (w, state.mini_step, state.gradient_step) == (0, 0, 0)


def test_a_window_of_windows(step):
    tx = accumulate(accumulate(SGD, 2, weighted=True), 2, weighted=True)
    assert run(step, tx, weighed((1, 1), (2, 2), (3, 3), (4, 4)))[0] == pytest.approx(-3)


def test_flush_ends_a_window_early(take):
    calls = [(np.float32(g), {"flush": end}) for g, end in [(1, False), (3, True), (5, True)]]
    w, state = run(take, accumulate(SGD, 4), calls)
    assert (w, state.mini_step, state.gradient_step) == (-7, 0, 2)
    tx, end = accumulate(SGD, 2, weighted=True), (np.float32(0), {"weight": 0, "flush": True})
    assert run(take, tx, [*weighed((3, 2)), end, end])[0] == -3


def test_a_bfloat16_mean_keeps_what_rounding_to_nearest_would_lose(temporaries):
    grads = np.ones((200, 4096), np.float32)
    grads[100:] = 1.25  # Each of these moves the mean by less than half its spacing.
    w, state = trained(accumulate(SGD, 200, dtype=bf16), grads[0] * 0, grads)
    assert state.acc_grads.dtype == bf16 and w.mean() == pytest.approx(-1.125, abs=0.003)

    clipped = adam_jax.chain(adam_jax.clip_by_global_norm(1.0), adam(storage="packed"))
    tx = accumulate(clipped, 8, dtype="bfloat16")
    params = [jax.ShapeDtypeStruct((1000, 1000), bf16)] * 2
    arrays = jax.tree.leaves((params, params, jax.eval_shape(tx.init, params)))
    total = sum(x.size * x.dtype.itemsize for x in arrays) + temporaries(tx, params, params)
    assert total / 2e6 == pytest.approx(8, abs=0.05)


TABLE = {"t": noise(6, 8), "w": noise(3)}
INDICES = np.array([[4, 1, -1], [1, 1, 2], [5, -1, -1], [5, 0, 4]])
VALUES = noise(4, 3, 8, seed=1) * (INDICES != 2)[..., None]
DENSE, WEIGHTS = noise(4, 3, seed=2), np.float32([1, 3, 2, 2])


@pytest.mark.parametrize("rows", [None, {"t": 4}], ids=["mean", "list"])
def test_a_window_of_rows_is_one_step_on_all_of_them(rows, step):
    inner = adam_jax.chain(
        adam_jax.clip_by_global_norm(1.0),
        adam_jax.adamw(0.1, eps=0.1, weight_decay=1, counts="row"),
    )
    calls = [
        ({"t": Rows(i, v), "w": g}, {"weight": n})
        for i, v, g, n in zip(INDICES, VALUES, DENSE, WEIGHTS, strict=True)
    ]
    tx = adam_jax.skip_bad_steps(accumulate(inner, 2, weighted=True, rows=rows))
    params, state = run(step, tx, calls[:1], TABLE)
    params, state = run(step, tx, calls[1:], params, convert_state(state, tx, TABLE))
    share = WEIGHTS / 4
    whole = {
        "t": Rows(INDICES.reshape(2, 6), (VALUES * share[:, None, None]).reshape(2, 6, 8)),
        "w": (DENSE * share[:, None]).reshape(2, 2, 3).sum(1),
    }
    got = params, state.inner_state.inner_opt_state
    chex.assert_trees_all_close(got, trained(inner, TABLE, whole), rtol=1e-5, atol=1e-7)
    assert_same_bits(params["t"][3], TABLE["t"][3])
    assert (state.inner_state.acc_grads["t"] is None) == bool(rows)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": bf16}, {"rows": {"t": 3}}], ids=["mean", "bfloat16", "list"]
)
@pytest.mark.slow
def test_rows_and_then_no_gradient_on_a_mesh(options, step):
    tx = accumulate(adam(0.1), 2, **options)
    calls = [({"t": x, "w": DENSE[0]}, {}) for x in (Rows(INDICES[0], VALUES[0]), None)]
    with jax.set_mesh(make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        table = jax.device_put(TABLE, {"t": jax.P("x"), "w": jax.P()})
        for ordered in calls, calls[::-1]:
            moved = abs(wide(run(step, tx, ordered, table)[0]["t"]) - TABLE["t"]).mean(1)
            np.testing.assert_allclose(moved, [0, 0.1, 0, 0, 0.1, 0], atol=1e-5)


def test_a_list_with_unused_places_outside_jit():
    tx, calls = accumulate(adam(0.1), 2, rows={"t": 3}), [({"t": Rows(INDICES[0], VALUES[0])}, {})]
    table = run(adam_jax.step, tx, calls * 2, {"t": jnp.zeros((6, 8))})[0]["t"]
    np.testing.assert_allclose(abs(table).mean(1), [0, 0.1, 0, 0, 0.1, 0], atol=1e-5)


def test_a_call_of_weight_zero_leaves_no_trace(step):
    tx = accumulate(adam_jax.adamw(0.1, weight_decay=1.0), 2, weighted=True)
    assert run(step, tx, [*weighed((0, 0)), (None, {"weight": 1})], np.float32(1))[0] == 1
    state = run(step, adam_jax.scale_loss(tx, 8.0), weighed((np.nan, 0), (np.nan, 1)))[1]
    assert adam_jax.loss_scale(state) == 4


def test_a_half_full_window_does_not_change_its_kind(step):
    plain, weighted = (accumulate(adam(), 2, weighted=x) for x in (False, True))
    with pytest.raises(ValueError, match=r"skip_state has \[\].*convert_state"):
        run(step, weighted, weighed((1, 1)), state=plain.init(0.0))
    with pytest.raises(ValueError, match="mean of 1 gradients"):
        convert_state(run(step, plain, [(1.0, {})])[1], weighted, 0.0)
    run(step, weighted, weighed((1, 1)), state=convert_state(plain.init(0.0), weighted, 0.0))


@pytest.mark.parametrize(
    ("options", "grad", "extra", "message"),
    [
        ({}, None, {"weight": 1}, "weighted=True"),
        ({"weighted": True}, None, {}, "got no weight"),
        ({"weighted": True}, None, {"weight": -1}, "weight=-1.0 is out of range"),
        ({}, None, {"flush": 1}, "flush=1 is no bool"),
        ({"dtype": "float16"}, None, {}, "dtype='float16' cannot hold"),
        ({"rows": {"table": 3}}, None, {}, "'table' matches no weight"),
        ({"rows": {"t": 2}}, Rows(INDICES[0], VALUES[0]), {}, "2 indices for t, and got 3"),
        ({"rows": {"t": 2}}, TABLE["t"], {}, "got a dense gradient"),
        ({"rows": {"t": 2}, "every": lambda _: 2}, None, {}, "has no fixed size"),
    ],
)
def test_errors(options, grad, extra, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx = accumulate(adam(), **{"every": 2} | options)
        adam_jax.step(tx, TABLE, TABLE | {"t": grad}, tx.init(TABLE), **extra)


def test_the_average_under_a_schedule():
    def decay(count):
        return (1 + count) / (10 + count)

    grads = -np.ones(6, np.float32)
    kept = np.append(np.cumprod(decay(np.arange(6))[::-1])[-2::-1], 1) * (1 - decay(np.arange(6)))
    w, state = trained(adam_jax.average_weights(SGD, decay), np.float32(0), grads)
    assert adam_jax.averaged_weights(state, w) == pytest.approx(kept @ np.arange(1, 7) / kept.sum())

    late = adam_jax.average_weights(SGD, lambda count: jnp.where(count < 4, 1, 0.5))
    assert trained(late, np.float32(0), grads)[1].average == pytest.approx((5 + 2 * 6) / 3)

    constant, level = (adam_jax.average_weights(SGD, x) for x in (0.9, lambda _: 0.9))
    w, state = trained(constant, np.float32(0), grads)
    want = trained(constant, w, grads, state)[1]
    got = convert_state(trained(level, w, grads, convert_state(state, level, w))[1], constant, w)
    chex.assert_trees_all_close(got, want, rtol=1e-5)
