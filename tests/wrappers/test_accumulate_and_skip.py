import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_bits, bf16, make_mesh, noise

import adam_jax
from adam_jax import accumulate, skip_bad_steps

PARAMS = {"b": noise(3), "w": noise(40, 16)}
ADAMW = adam_jax.adamw(0.1, weight_decay=0.1)
CLIP = optax.clip_by_global_norm(1.0)


def grad(seed, dtype=np.float32):
    return {name: noise(*x.shape, seed=seed + 1, dtype=dtype) for name, x in PARAMS.items()}


def spoiled(value, dtype=np.float32):
    bad = grad(99, dtype)
    bad["w"][7, 3] = value
    return bad


@jax.jit(static_argnums=0)
def through_update(tx, params, grads, state):
    updates, state = tx.update(grads, state, params)
    chex.assert_trees_all_equal_dtypes(updates, grads)
    return optax.apply_updates(params, updates), state


@pytest.fixture(params=["step", "update"])
def take(request, step):
    return step if request.param == "step" else through_update


def run(take, tx, grads, params=PARAMS, state=None):
    state = tx.init(params) if state is None else state
    for g in grads:
        params, state = take(tx, params, g, state)
    return params, state


def growing(count):
    return count + 1


@pytest.mark.parametrize("every", [3, growing])
def test_accumulation_is_multi_steps(take, step, every):
    grads = [grad(seed) for seed in range(8)]
    peer = optax.MultiSteps(optax.chain(CLIP, optax.adamw(0.1, weight_decay=0.1)), every)
    got = run(take, accumulate(adam_jax.chain(CLIP, ADAMW), every), grads)
    chex.assert_trees_all_close(got, run(step, peer, grads), atol=5e-6)


@pytest.mark.parametrize("take", [adam_jax.step, through_update.__wrapped__])
def test_without_jit(take, step):
    tx, grads = skip_bad_steps(accumulate(ADAMW, 2)), [grad(0), spoiled(np.nan), grad(1), grad(2)]
    chex.assert_trees_all_close(run(take, tx, grads), run(step, tx, grads), atol=1e-6)


def test_bfloat16_gradients_are_summed_in_float32(take):
    grads = [jnp.asarray(x, bf16) for x in [256] + 15 * [1]]
    w, state = run(take, accumulate(optax.adam(1.0, b1=0.0), 17), grads, jnp.zeros((), bf16))
    assert w == 0
    assert state.acc_grads == pytest.approx(271 / 16)


def test_idle_and_skipped_calls_leave_every_bit(take):
    """Decay, rounding, the residual, the packed scales and the schedule all have to wait."""
    adamw = adam_jax.adamw(
        optax.linear_schedule(0.1, 0, 9), weight_decay=0.5, storage="packed", rounding="compensated"
    )
    tx, start = skip_bad_steps(accumulate(adamw, 2)), optax.tree.cast(PARAMS, bf16)
    stepped, before = run(take, tx, [grad(0, bf16), grad(1, bf16)], start)
    assert np.any(stepped["w"] != start["w"])
    params, idle = take(tx, stepped, grad(2, bf16), before)
    assert_same_bits(params, stepped)
    assert_same_bits(idle.inner_state.inner_opt_state, before.inner_state.inner_opt_state)
    params, state = run(
        take, tx, [spoiled(x, bf16) for x in (np.nan, np.inf, -np.inf)], params, idle
    )
    assert_same_bits((params, state.inner_state), (stepped, idle.inner_state))
    assert (adam_jax.skip_count(state), state.skipped_in_a_row) == (3, 3)
    _, state = take(tx, params, grad(3, bf16), state)
    assert (state.skipped, state.skipped_in_a_row, adam_jax.step_count(state)) == (3, 0, 2)


def test_one_bad_micro_batch_costs_itself_or_its_window(take):
    good = [grad(seed) for seed in range(4)]
    outside, inside = skip_bad_steps(accumulate(ADAMW, 2)), accumulate(skip_bad_steps(ADAMW), 2)
    for tx, extra in (outside, [spoiled(np.nan)]), (inside, [spoiled(np.inf), grad(7)]):
        params, state = run(take, tx, good[:2] + extra + good[2:])
        assert_same_bits(params, run(take, tx, good)[0])
        assert (adam_jax.skip_count(state), adam_jax.step_count(state)) == (1, 2)


def test_a_nan_shows_unless_it_is_to_be_skipped(take):
    params, _ = run(take, accumulate(ADAMW, 2), [spoiled(np.nan), grad(0)])
    assert np.isnan(params["w"]).sum() == 1


def test_a_huge_finite_gradient_is_skipped_only_on_request(step):
    for options, skipped in ({}, 0), ({"max_norm": 100.0}, 2), ({"max_norm": 200.0}, 1):
        tx = skip_bad_steps(ADAMW, **options)
        params, state = run(step, tx, [spoiled(3e38), spoiled(150), grad(0)])
        chex.assert_tree_all_finite(params)
        assert (adam_jax.skip_count(state), adam_jax.step_count(state)) == (skipped, 3 - skipped)


def test_spikes_are_skipped_and_a_lasting_rise_is_accepted(step):
    tx = skip_bad_steps(optax.sgd(1.0), spike_ratio=5.0)

    def skipped(sizes):
        w, state, found = jnp.zeros(()), tx.init(0.0), []
        for i, size in enumerate(sizes):
            w, state = step(tx, w, np.float32(size), state)
            found += [i] if state.skipped_in_a_row else []
        return found

    assert skipped([1, 50] + 200 * [1] + [4, 9, 1, np.nan, 1e30, 1, 1e4, 1]) == [203, 205, 206, 208]
    assert skipped(30 * [0] + 20 * [1] + 900 * [0] + [2]) == []
    # Each skip raises the limit by 4%, and it has to go from 5 to 50.
    assert skipped(100 * [1] + 100 * [50]) == list(range(100, 159))


def test_rows_are_judged_after_summing_and_without_padding(step):
    tx, table = skip_bad_steps(ADAMW, max_norm=1.5), jnp.ones(3)
    grads = [adam_jax.Rows(np.array(i), np.array([1, 1, np.nan])) for i in ([0, 0, -1], [0, 1, -1])]
    table, state = run(step, tx, grads, table)
    np.testing.assert_allclose(table, [0.89, 0.89, 1], rtol=1e-6)
    assert adam_jax.skip_count(state) == 1


@pytest.mark.parametrize("storage", ["float", "packed"])
def test_no_temporaries_beyond_the_accumulator(temporaries, storage):
    tx = skip_bad_steps(accumulate(adam_jax.chain(CLIP, adam_jax.adamw(storage=storage)), 8))
    params = [jax.ShapeDtypeStruct((1000, 1000), "float32")] * 3
    assert temporaries(tx, params, params) < 100_000


def test_leaves_that_are_not_trained(take):
    params = {"frozen": jnp.ones(2), "n": jnp.array(100), "w": jnp.ones(2)}
    tx = skip_bad_steps(accumulate(adam_jax.average_weights(ADAMW), 2), max_norm=9.0)

    @jax.jit
    def call(params, state):
        grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params) | {"frozen": None}
        if take is not through_update:
            return adam_jax.step(tx, params, grads, state)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    new, state = call(*call(params, tx.init(params)))
    chex.assert_trees_all_close(new, params | {"w": jnp.full(2, 0.89)})
    chex.assert_trees_all_close(adam_jax.averaged_weights(state, new), new)


def test_what_cannot_be_added_to_gets_no_update():
    params = {"key": jax.random.key(0), "n": jnp.array(1), "w": 1.0}
    grads = {"key": None, "n": np.zeros((), jax.dtypes.float0), "w": 1.0}
    tx = accumulate(adam_jax.adam(), 2)
    assert tx.update(grads, tx.init(params), params)[0] == {"key": None, "n": 0, "w": 0}
    assert tx.update(grads, tx.init(params))[0] == {"key": None, "n": 0, "w": 0}


def test_the_largest_options_work(step):
    tx = skip_bad_steps(accumulate(ADAMW, 2**31 - 1), max_norm=1e39, spike_ratio=1e39)
    assert run(step, tx, [grad(0)])[1].inner_state.mini_step == 1


def test_an_equinox_model_with_its_functions():
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    tx = skip_bad_steps(accumulate(adam_jax.average_weights(ADAMW), 2))
    grads, state = eqx.filter(model, eqx.is_array), tx.init(eqx.filter(model, eqx.is_array))
    call = eqx.filter_jit(lambda model, state: adam_jax.step(tx, model, grads, state))
    new, state = call(*call(model, state))
    weight = model.layers[0].weight
    chex.assert_trees_all_close(
        new.layers[0].weight, 0.99 * weight - 0.1 * np.sign(weight), atol=1e-6
    )
    chex.assert_trees_all_close(
        adam_jax.averaged_weights(state, new)(jnp.ones(2)), new(jnp.ones(2))
    )


def test_extra_arguments_vmap_and_derivatives():
    scaled = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, state, params, *, by: (by * g, state)
    )
    tx = skip_bad_steps(accumulate(scaled, 1))
    each = jax.vmap(lambda g: adam_jax.step(tx, 1.0, g, tx.init(1.0), by=3.0)[0])
    np.testing.assert_array_equal(each(jnp.array([2.0, jnp.nan])), [7, 1])
    assert jax.jit(jax.grad(lambda by: tx.update(2.0, tx.init(1.0), by=by)[0]))(3.0) == 2


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharding_is_kept(take, step, kind):
    tx, grads = skip_bad_steps(accumulate(ADAMW, 2)), [grad(0), spoiled(np.nan), grad(1)]
    want = run(step, tx, grads)
    with jax.set_mesh(make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),))):
        params, *grads = (
            jax.device_put(x, {"b": jax.P(), "w": jax.P("x")}) for x in [PARAMS, *grads]
        )
        got = run(take, tx, grads, params, jax.jit(tx.init)(params))
    for x in jax.tree.leaves(got):
        assert x.ndim < 2 or x.sharding.is_equivalent_to(params["w"].sharding, 2)
    chex.assert_trees_all_close(jax.device_get(got), want, atol=1e-6)


def test_the_learning_rate_shows_through_the_wrappers():
    tx = skip_bad_steps(accumulate(adam_jax.average_weights(ADAMW), 2))
    assert adam_jax.learning_rate(tx, tx.init(PARAMS)) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accumulate(ADAMW, 0), "every=0"),
        (lambda: accumulate(ADAMW, 2.5), "every=2.5"),
        (lambda: accumulate(ADAMW, 2**31), "every=2147483648"),
        (lambda: accumulate(ADAMW, 10**400), "every=1000"),
        (lambda: accumulate(ADAMW, np.float32(2**31)), "every=2147483648"),
        (lambda: accumulate(ADAMW, lambda _: 2**31), r"every\(0\)=2147483648"),
        (lambda: accumulate(ADAMW, lambda count: count), r"every\(0\)=0"),
        (lambda: accumulate(ADAMW, lambda count: count * jnp.nan), r"every\(0\)=nan"),
        (lambda: accumulate(ADAMW, lambda _: jnp.ones(2)), "every must be one real number"),
        (lambda: adam_jax.inverse_sqrt_schedule(1.0, 2**31), "steps_per_epoch=2147483648"),
        (lambda: accumulate(ADAMW, "2"), "every must be one real number"),
        (lambda: skip_bad_steps(ADAMW, max_norm=np.nan), "max_norm=nan"),
        (lambda: skip_bad_steps(ADAMW, spike_ratio=1), "spike_ratio=1.0"),
        (lambda: adam_jax.skip_count(ADAMW.init(1.0)), "Wrap the optimizer in skip_bad_steps"),
        (
            lambda: run(adam_jax.step, accumulate(ADAMW, 2), [PARAMS | {"b": noise(3, 1)}]),
            r"\['b'\] has shape \(3, 1\).*\(3,\)",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
