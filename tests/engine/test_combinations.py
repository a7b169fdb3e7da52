"""Options and wrappers that have to stay right together."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax

bf16, f16 = jnp.bfloat16, jnp.float16
static_step = jax.jit(adam_jax.step, static_argnums=0)


def through_update(tx, params, grads, state):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, params, grads, steps, how=adam_jax.step):
    def body(_, carry):
        return how(tx, carry[0], grads, carry[1])

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0]


@pytest.mark.parametrize("make", [adam_jax.adam, adam_jax.inject_hyperparams(adam_jax.adam)])
def test_a_schedule_that_reads_a_changed_variable_compiles_again(make):
    config = {}

    def schedule(count):
        return config["rate"]

    for rate in (1.0, 0.1):
        config["rate"] = rate
        tx = make(schedule)
        assert tx == make(schedule)
        assert static_step(tx, 0.0, 1.0, tx.init(0.0))[0] == pytest.approx(-rate)


@pytest.mark.parametrize("table", [list, np.array, jnp.array])
def test_a_schedule_that_cannot_be_hashed(table):
    @dataclasses.dataclass(frozen=True)
    class Lookup:
        rates: object

        def __call__(self, count):
            return jnp.asarray(self.rates)[count]

    for rate in (0.5, 0.25):
        tx = adam_jax.adam(Lookup(table([rate, 1.0])))
        assert static_step(tx, 0.0, 1.0, tx.init(0.0))[0] == pytest.approx(-rate)


@pytest.mark.parametrize("name", ["b1", "b2"])
def test_an_injected_schedule_of_a_rate_is_corrected_by_its_product(name):
    schedule = {name: optax.linear_schedule(0.5, 0.99, 5)}
    tx = adam_jax.inject_hyperparams(adam_jax.adam)(1.0, **schedule)
    assert train(tx, 0.0, 1.0, 6) == pytest.approx(-6, rel=1e-5)
    state = tx.init(0.0)
    state.hyperparams[name] = 0.5
    with pytest.raises(ValueError, match=f"hyperparams has .*{name}"):
        tx.update(1.0, state, 0.0)


@pytest.mark.parametrize("how", [adam_jax.step, through_update])
@pytest.mark.parametrize(
    ("weight", "grad", "size", "wrap"),
    [
        (jnp.float32, f16, 0.0, lambda tx: tx),
        (jnp.float32, bf16, 1.0, lambda tx: tx),
        (jnp.float32, f16, 0.0, lambda tx: adam_jax.accumulate(tx, 1)),
        (f16, f16, 0.0, adam_jax.round_weights),
    ],
    ids=["underflow", "absorbed", "accumulate", "round_weights"],
)
@pytest.mark.slow
def test_16_bit_gradients_keep_the_decay(how, weight, grad, size, wrap):
    w, rate, steps = jnp.full(2000, 2.0**-6, weight), 2.0**-17, 2000
    moved = [
        train(
            wrap(adam_jax.adamw(rate, weight_decay=d)), w, jnp.full_like(w, size, grad), steps, how
        )
        for d in (0.0, 0.1)
    ]
    mean_weight = 2.0**-6 - size * rate * steps / 2
    lost = np.mean(np.float64(moved[0]) - np.float64(moved[1]))
    assert lost == pytest.approx(0.1 * rate * steps * mean_weight, rel=0.1)


def test_moments_of_a_batch_of_packed_states():
    def state(b2):
        tx, w = adam_jax.adam(b2=b2, storage="packed"), [jnp.ones(2), jnp.ones((3, 2))]
        return tx.update(w, tx.init(w))[1]

    states = jax.vmap(state)(jnp.array([0.9, 0.999]))
    chex.assert_trees_all_equal(adam_jax.moments(states), jax.vmap(adam_jax.moments)(states))


def test_a_mask_with_a_frozen_subtree():
    params = {"w": jnp.ones((2, 2)), "frozen": {"a": jnp.ones((2, 2)), "b": jnp.ones(2)}}
    tx = adam_jax.adamw(1.0, weight_decay=0.5, mask=adam_jax.mask(min_rank=2))
    new, _ = adam_jax.step(tx, params, {"w": jnp.zeros((2, 2)), "frozen": None}, tx.init(params))
    chex.assert_trees_all_equal(new, params | {"w": params["w"] / 2})


def test_weights_cast_after_init_need_their_residual():
    tx, w = adam_jax.adam(1e-3, rounding="compensated"), jnp.ones(4, bf16)
    state = tx.init(jnp.ones(4))
    with pytest.raises(ValueError, match=r"no residual.*convert_state"):
        tx.update(w, state, w)
    new, state = adam_jax.step(tx, w, w, adam_jax.convert_state(state, tx, w))
    assert (new == 1).all() and (state[-1].residual < 0).all()


def test_converting_does_not_carry_a_rate_that_optax_rounded():
    w = jnp.ones(2, bf16)
    tx = adam_jax.inject_hyperparams(adam_jax.adam)(0.5)
    state = adam_jax.convert_state(optax.inject_hyperparams(optax.adam)(0.5).init(w), tx, w)
    assert state.hyperparams["b2"] == np.float32(0.999)


def test_a_packed_state_that_lost_a_leaf_is_refused():
    tx, w = adam_jax.adam(storage="packed"), jnp.ones(2)
    packed, rest = tx.init([w, w, w])
    with pytest.raises(ValueError, match=r"mu_scale .* \(3,\), .* \(2,\)"):
        tx.update([w, w], (packed._replace(codes_v1=packed.codes_v1[:2]), rest))


@pytest.mark.parametrize("size", [4, 1000])
def test_an_explicit_mesh_of_one_device_keeps_the_types(size):
    tx = adam_jax.adamw()
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))):
        w = jax.device_put(jnp.ones(size), jax.P())
        state = tx.init(jax.device_put(w, jax.P("x")))
        new = jax.jit(lambda w, state: adam_jax.step(tx, w, w, state))(w, state)
        assert jax.tree.map(jax.typeof, new[0]) == jax.typeof(w)
        assert jax.typeof(new[1][0].mu) == jax.typeof(state[0].mu)


def test_a_nan_weight_does_not_reach_the_accumulator():
    tx = adam_jax.accumulate(adam_jax.chain(optax.clip_by_global_norm(9), adam_jax.adam(0.1)), 2)
    new = train(tx, [jnp.nan, 1.0], [1.0, 1.0], 4)
    assert new[1] == pytest.approx(0.8, rel=1e-5)


@pytest.mark.parametrize("how", [adam_jax.step, through_update])
def test_integer_gradients_of_float_weights_are_accumulated(how):
    tx = adam_jax.skip_bad_steps(adam_jax.accumulate(optax.sgd(1.0), 2))
    w, state = how(tx, 0.0, 5, tx.init(0.0))
    assert how(tx, w, -1, state)[0] == -2


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_wrappers_under_strict_promotion(dtype):
    tx = adam_jax.adam(0.25, rounding="compensated")
    tx = adam_jax.skip_bad_steps(adam_jax.accumulate(adam_jax.average_weights(tx), 1))
    with jax.numpy_dtype_promotion("strict"):
        w = jnp.ones(3, dtype)
        assert (adam_jax.step(tx, w, w, tx.init(w))[0] == 0.75).all()
