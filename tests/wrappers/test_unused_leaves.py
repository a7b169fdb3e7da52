"""`accumulate` with leaves whose gradient is None on some calls, or on all."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_bits, bf16, make_mesh, noise

import adam_jax
from adam_jax import accumulate


def by_update(tx, params, grads, state):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def without_params(tx, params, grads, state):
    updates, state = tx.update(grads, state)
    return optax.apply_updates(params, updates), state


JITTED = [jax.jit(x, static_argnums=0) for x in (adam_jax.step, by_update, without_params)]
WAYS = {"step": adam_jax.step, "update": by_update, "jit step": JITTED[0], "jit update": JITTED[1]}
each_way = pytest.mark.parametrize("take", WAYS.values(), ids=WAYS)


def run(take, tx, params, grads, state=None):
    state = tx.init(params) if state is None else state
    for g in grads:
        params, state = take(tx, params, g, state)
    return params, state


@pytest.mark.parametrize("take", [*WAYS.values(), without_params, JITTED[2]])
@pytest.mark.slow
def test_a_leaf_that_is_none_on_the_last_call_trains(take):
    tx, params = accumulate(adam_jax.adam(0.1), 2), {"a": 0.0, "b": 0.0}
    params, state = run(take, tx, params, 3 * [{"a": 1.0, "b": 1.0}, {"a": 1.0, "b": None}])
    chex.assert_trees_all_close(params, {"a": -0.3, "b": -0.3}, rtol=1e-5)
    assert adam_jax.moments(state)[0]["b"] == pytest.approx(0.5 * (1 - 0.9**3))


@each_way
@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, np.float32), ({"storage": "packed", "rounding": "compensated"}, bf16)],
    ids=["float", "packed"],
)
@pytest.mark.slow
def test_a_window_is_one_step_on_its_means(take, options, dtype):
    """Each leaf ends as if the optimizer had been given its mean, or None if it had no gradient."""
    inner = adam_jax.chain(optax.clip(9.0), adam_jax.adamw(0.1, weight_decay=0.5, **options))
    inner = adam_jax.average_weights(inner, 0.5)
    names = "always", "early", "frozen", "zero"
    params = {name: jnp.asarray(noise(600, seed=i), dtype) for i, name in enumerate(names)}
    g, zero = noise(600, seed=9), np.zeros(600, np.float32)
    params, before = run(adam_jax.step, inner, params, 2 * [dict.fromkeys(names, g)])
    means = {"always": g, "early": g / 2, "frozen": None, "zero": zero}
    want = adam_jax.step(inner, params, means, before)

    tx = accumulate(inner, 2)
    state = tx.init(params)._replace(inner_opt_state=before)
    # As optax.MultiSteps leaves it after a negative gradient.
    state = state._replace(acc_grads=jax.tree.map(jnp.negative, state.acc_grads))
    calls = [means | {"early": g}, dict.fromkeys(names) | {"always": g}]
    new, state = run(take, tx, params, calls, state)

    def frozen(weights, state):
        adam, *_, last = state.inner_state[1]
        trees = [weights, *(x for x in (*adam, *last) if isinstance(x, dict))]
        return [x["frozen"] for x in trees] + [x[2] for x in adam if np.shape(x) == (4,)]

    assert_same_bits(frozen(new, state.inner_opt_state), frozen(params, before))
    assert (new["zero"] != params["zero"]).mean() > 0.9
    if dtype == bf16:
        # Rounding may draw other bits, so compare what is not rounded, and the mean movement.
        chex.assert_trees_all_equal(*(x.inner_state[1][0][2:] for x in (state[2], want[1])))
        for name in names:
            moved = (np.abs(np.float32(x[name] - params[name])).mean() for x in (new, want[0]))
            assert next(moved) == pytest.approx(next(moved), rel=0.02)
    else:
        chex.assert_trees_all_close((new, state.inner_opt_state), want, atol=1e-6)
    chex.assert_trees_all_close(state[2].average["frozen"], want[1].average["frozen"], atol=1e-6)


@each_way
@pytest.mark.slow
def test_use_is_forgotten_with_the_window(take):
    tx, params = (
        accumulate(adam_jax.adamw(0.1, weight_decay=1.0), 3),
        [1.0, {"b": 1.0, "n": jnp.array(1)}],
    )
    none, given = [1.0, None], [1.0, {"b": 3.0, "n": None}]
    params, state = run(take, tx, params, [none, given, none])
    assert params[1] == {"b": pytest.approx(0.8), "n": 1}
    assert_same_bits(run(take, tx, params, 3 * [none], state)[0][1], params[1])


@pytest.mark.parametrize("take", JITTED[:2])
def test_in_groups_and_with_optaxs_links(take):
    groups = {"x": adam_jax.adam(0.1, storage="packed"), "y": optax.sgd(1.0, momentum=0.9)}
    inner = optax.partition(groups, {"a": "x", "b": "y", "c": "x", "d": "y"})
    tx, params = accumulate(inner, 2), dict.fromkeys("abcd", jnp.ones(()))
    calls = [dict.fromkeys("abcd") | {"b": 1.0, "c": 1.0}, dict.fromkeys("abcd")]
    params, _ = run(take, tx, params, calls)
    assert params == {"a": 1, "b": 0.5, "c": pytest.approx(0.9, abs=0.03), "d": 1}


def test_beside_weights_that_were_left_out_of_init():
    tx = accumulate(adam_jax.average_weights(adam_jax.adamw(0.1, weight_decay=1.0)), 2)
    state, calls = tx.init([1.0, 1.0, None]), [[1.0, None, None], 3 * [None]]
    params, _ = run(JITTED[0], tx, [1.0, 1.0, {"w": 1.0}], calls, state)
    assert params == [pytest.approx(0.8), 1, {"w": 1}]


def test_frozen_leaves_alone_do_not_run_the_dense_step():
    seen = []

    def update(grads, state, params):
        jax.debug.callback(lambda _: seen.append(grads[1] is not None), grads[0])
        return grads, state

    tx = accumulate(optax.GradientTransformation(lambda _: (), update), 2)
    jax.block_until_ready(run(JITTED[0], tx, [0.0, 0.0], 2 * [[1.0, None]]))
    jax.effects_barrier()
    assert seen == [False]


def test_the_derivative_at_a_zero_gradient_is_kept():
    tx = accumulate(optax.sgd(1.0), 2)

    def moved(g):
        return run(by_update, tx, [0.0, 0.0], [[g, g], [g, None]])[0]

    assert jax.jit(jax.jacrev(moved))(0.0) == [-1, -0.5]


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_on_a_mesh(kind):
    tx = accumulate(adam_jax.adamw(0.1, weight_decay=1.0), 2)

    def window(w):
        return run(adam_jax.step, tx, [w, w, w], [[w, w, None], [w, None, None]])[0]

    axis = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto)
    with jax.set_mesh(make_mesh((4,), ("x",), (axis,))):
        if kind == "shard_map":
            window = jax.shard_map(window, in_specs=jax.P("x"), out_specs=jax.P("x"))
        got = jax.jit(window)(jax.device_put(jnp.ones(8), jax.P("x")))
    np.testing.assert_allclose(got, np.outer([0.8, 0.8, 1], np.ones(8)), rtol=1e-6)
