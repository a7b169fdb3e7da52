"""`chain` and `step` round 16-bit weights once, after whatever links there are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_bits, bf16, noise, wide

import adam_jax

W = {"matrix": np.ones((32, 32), np.float32), "vector": np.ones(1024, np.float32)}
ADAMW = adam_jax.adamw(1e-4)
EXACT = 0.5, 0.875  # a b1 and b2 that Optax can compute with in bfloat16
LATER = {
    "scale 0.4": optax.scale(0.4),
    "scale 0.7": optax.scale(0.7),
    "ema": optax.ema(0.9),
    "plateau": optax.contrib.reduce_on_plateau(0.3, patience=1, min_scale=0.3),
    "a second step size": adam_jax.chain(adam_jax.scale_by_step_size(0.4), optax.scale(-1)),
}
LABELS = {"matrix": "muon", "vector": "adam"}
FOREIGN = {
    "link by link": optax.chain(adam_jax.scale_by_adam(), optax.scale_by_learning_rate(1e-4)),
    "a later link": optax.chain(ADAMW, optax.scale(0.4)),
    "muon": optax.partition({"muon": optax.contrib.muon(1e-3), "adam": ADAMW}, LABELS),
    "adamw": optax.adamw(1e-4, *EXACT),
    "a narrow moment in a branch": optax.apply_if_finite(
        optax.adam(1e-4, *EXACT, mu_dtype=bf16), 3
    ),
    "MultiSteps": optax.MultiSteps(optax.adam(2e-4, *EXACT), 2),
    "sgd": optax.sgd(1e-4, momentum=0.5),
    "inside ours": adam_jax.skip_bad_steps(adam_jax.accumulate(optax.adam(2e-4, *EXACT), 2)),
    "flatten": optax.flatten(ADAMW),
}


def through_update(tx, params, grads, state, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, grads)
    return optax.apply_updates(params, updates), state


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train(tx, dtype, how=adam_jax.step):
    """Returns how far each weight went in 1,000 steps. `scan` holds the state to its dtypes."""

    def body(carry, g):
        grads = jax.tree.map(lambda w: g.reshape(w.shape), carry[0])
        return how(tx, carry[0], grads, carry[1], value=1.0), None

    params, grads = optax.tree.cast(W, dtype), (1 + noise(1000, 1024) / 2).astype(dtype)
    params, state = jax.lax.scan(body, (params, tx.init(params)), grads)[0]
    return jax.tree.map(lambda w: 1 - w.astype(jnp.float32), params), state


def assert_moves_as_float32(tx, dtype, how):
    got, want = train(tx, dtype, how)[0], train(tx, jnp.float32)[0]
    for key in W:
        assert want[key].mean() > 0.02
        assert got[key].mean() == pytest.approx(float(want[key].mean()), rel=0.04), key


@pytest.mark.parametrize("how", [adam_jax.step, through_update])
@pytest.mark.parametrize("link", LATER)
@pytest.mark.slow
def test_a_later_link_in_our_chain(link, how):
    assert_moves_as_float32(adam_jax.chain(ADAMW, LATER[link]), bf16, how)


@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.slow
def test_step_rounds_after_any_transformation(name):
    assert_moves_as_float32(FOREIGN[name], bf16, adam_jax.step)


@pytest.mark.parametrize(
    "links",
    [
        (optax.adam(1e-4, *EXACT),),
        (adam_jax.accumulate(optax.sgd(2e-4), 2),),
        (optax.chain(ADAMW), optax.scale(-0.4), adam_jax.scale_by_step_size(1.0)),
    ],
    ids=["only Optax's", "a wrapper of Optax's", "two that round"],
)
def test_our_chain_rounds_whatever_its_links_are(links):
    assert_moves_as_float32(adam_jax.chain(*links), bf16, through_update)


@pytest.mark.parametrize("how", [adam_jax.step, through_update])
def test_a_float16_update_does_not_underflow_between_links(how):
    links = adam_jax.adam(2e-8), optax.scale(5000.0)
    assert_moves_as_float32(adam_jax.chain(*links), jnp.float16, how)


def test_an_earlier_optimizer_in_the_chain_does_not_round_too():
    # Rounded, nearly all of the first one's updates would reach the second as zeros.
    links = adam_jax.adam(1e-6), optax.scale(-1), adam_jax.adam(1e-4)
    assert_moves_as_float32(adam_jax.chain(*links), bf16, adam_jax.step)


WRAPPERS = {
    "chain": adam_jax.chain,
    "accumulate": lambda tx: adam_jax.accumulate(tx, 2),
    "skip_bad_steps": adam_jax.skip_bad_steps,
    "average_weights": adam_jax.average_weights,
    "inject_hyperparams": lambda tx: adam_jax.inject_hyperparams(lambda unused: tx)(1.0),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_our_chain_rounds_after_a_wrapper_of_optaxs(wrapper):
    tx = adam_jax.chain(WRAPPERS[wrapper](optax.adam(1e-4, *EXACT)))
    assert_moves_as_float32(tx, bf16, through_update)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_a_wrapper_of_ours_at_the_end_of_a_chain_steps_as_it_does_alone(wrapper):
    tx = WRAPPERS[wrapper](ADAMW)
    assert_same_bits(train(adam_jax.chain(optax.identity(), tx), bf16)[0], train(tx, bf16)[0])


def test_a_direction_alone_is_rounded_by_step():
    tx, w = adam_jax.scale_by_rms(eps=1e8), jnp.ones(16384, bf16)
    assert wide(adam_jax.step(tx, w, 10 * w, tx.init(w))[0]).mean() == pytest.approx(
        1.001, abs=1e-4
    )


def test_each_optimizers_own_rounding_is_kept():
    parts = {"muon": adam_jax.adam(1e-4, rounding="compensated"), "adam": ADAMW}
    moved, state = train(optax.chain(optax.partition(parts, LABELS), optax.scale(0.5)), bf16)
    assert moved["matrix"].std() < 3e-3 < 1e-2 < moved["vector"].std()
    assert moved["matrix"].mean() == pytest.approx(float(moved["vector"].mean()), rel=0.05)
    assert optax.tree.get(state, "residual")["matrix"].any()
    parts["muon"] = adam_jax.adam(1e-4, rounding="nearest")
    moved, _ = train(adam_jax.chain(optax.partition(parts, LABELS)), bf16, through_update)
    assert not moved["matrix"].any() and moved["vector"].mean() > 0.05


def test_round_weights_rounds_in_place_of_the_optimizer_inside():
    tx = adam_jax.round_weights(optax.chain(ADAMW, optax.scale(0.4)), "compensated")
    assert_moves_as_float32(tx, bf16, through_update)


def test_the_state_is_that_of_optaxs_chain():
    links, w = (optax.clip(1.0), ADAMW, optax.ema(0.9)), optax.tree.cast(W, bf16)
    ours, theirs = adam_jax.chain(*links), optax.chain(*links)
    assert_same_bits(ours.init(w), theirs.init(w))
    states = [tx.update(w, tx.init(w), w)[1] for tx in (ours, theirs)]
    assert jax.tree.map(jax.typeof, states[0]) == jax.tree.map(jax.typeof, states[1])


def test_other_leaves_get_what_optax_gives_them():
    params = {"narrow": jnp.ones(4, bf16), "wide": jnp.ones(4), "frozen": jnp.ones(4, bf16)}
    params |= {"index": jnp.arange(4), "key": jax.random.key(0)}
    grads = {"narrow": jnp.ones(4, bf16), "wide": jnp.ones(4)} | dict.fromkeys(
        ["frozen", "index", "key"]
    )
    tx = optax.chain(adam_jax.adam(0.5), optax.scale(0.5))
    new, _ = adam_jax.step(tx, params, grads, tx.init(params))
    assert new.pop("key") is params.pop("key")
    want = {key: 0.75 * params[key] for key in ("narrow", "wide")}
    for key, x in (params | want).items():
        assert new[key].dtype == x.dtype
        np.testing.assert_allclose(wide(new[key]), wide(x), rtol=1e-6)


def test_lookahead_whose_weights_are_not_shaped_like_its_gradients():
    tx = optax.lookahead(ADAMW, sync_period=5, slow_step_size=0.5, reset_state=True)

    def body(carry, g):
        return adam_jax.step(tx, carry[0], g, carry[1]), None

    def slow(dtype):
        params = optax.LookaheadParams.init_synced(jnp.ones(1024, dtype))
        grads = (1 + noise(1000, 1024) / 2).astype(dtype)
        return 1 - wide(jax.lax.scan(body, (params, tx.init(params)), grads)[0][0].slow).mean()

    assert slow(bf16) == pytest.approx(slow(jnp.float32), rel=0.04)


@pytest.mark.parametrize("rounding", ["stochastic", "compensated", "nearest"])
@pytest.mark.parametrize("dtype", [bf16, jnp.float16])
@pytest.mark.slow
def test_an_infinite_weight_stays(dtype, rounding):
    w, adam = jnp.array([-np.inf, 0, np.inf], dtype), adam_jax.adamw(rounding=rounding)
    for tx in (adam, adam_jax.chain(adam, optax.scale(0.5))):
        for how in (adam_jax.step, through_update):
            np.testing.assert_array_equal(how(tx, w, jnp.zeros_like(w), tx.init(w))[0], w)


def test_a_mask_or_label_that_depends_on_the_dtype_sees_the_true_one():
    def is_narrow(tree):
        return jax.tree.map(lambda x: x.dtype == bf16, tree)

    w = {"narrow": jnp.ones(4, bf16), "wide": jnp.ones(4)}
    adam, zero = adam_jax.adam(0.5), optax.set_to_zero()
    decayed = adam_jax.adamw(0.25, weight_decay=1.0, mask=is_narrow)
    for tx, want in [
        (optax.partition({True: zero, False: adam}, is_narrow), [1, 0.5]),
        (adam_jax.chain(adam, optax.masked(zero, is_narrow)), [1, 0.5]),
        (optax.chain(optax.clip(1.0), decayed), [0.5, 0.75]),
    ]:
        new = adam_jax.step(tx, w, w, tx.init(w))[0]
        assert [float(new[key][0]) for key in w] == pytest.approx(want, rel=1e-5)


def test_optax_still_refuses_its_float16_eps():
    tx, w = optax.adam(1e-3), jnp.ones(4, jnp.float16)
    with pytest.raises(ValueError, match="float16"):
        adam_jax.step(tx, w, w, tx.init(w))


def test_weights_with_a_leaf_that_is_no_array():
    tx, w = adam_jax.chain(adam_jax.adam(0.5), optax.scale(0.5)), jnp.ones(4, bf16)
    new, _ = adam_jax.step(tx, [w, jnp.tanh], [w, None], tx.init([w, None]))
    assert (new[0] == 0.75).all() and new[1] is jnp.tanh


def test_a_jitted_link_rounds_only_where_it_is_last():
    link, w = optax.GradientTransformation(ADAMW.init, jax.jit(ADAMW.update)), jnp.ones(16384, bf16)
    state = link.init(w)
    for _ in range(2):
        alone = through_update(link, w, w, state)[0]
        scaled = adam_jax.step(
            optax.chain(link, optax.scale(0.4)), w, w, (state, optax.EmptyState())
        )[0]
        assert [1 - wide(x).mean() for x in (alone, scaled)] == pytest.approx(
            [1e-4, 4e-5], rel=0.25
        )


@pytest.mark.parametrize("spread", [0, 0.3])
def test_a_transformation_without_a_count(spread):
    tx, w = optax.sgd(1e-5), jnp.ones(4096, bf16)

    def body(w, t):
        g = 1 + spread * jax.random.normal(jax.random.key(t, impl="rbg"), w.shape)
        return adam_jax.step(tx, w, g.astype(bf16), tx.init(w))[0], None

    assert wide(jax.lax.scan(body, w, jnp.arange(2000))[0]).mean() == pytest.approx(0.98, abs=1e-3)


def projected(tx):
    def update(grads, state, params):
        updates, state = tx.update(grads, state, params)
        inside = optax.tree.clip(optax.apply_updates(params, updates), 0, 2)
        return optax.tree.sub(inside, params), state

    return optax.GradientTransformation(tx.init, update)


@pytest.mark.parametrize(
    "tx",
    [
        projected(ADAMW),
        adam_jax.chain(optax.clip(9.0), projected(adam_jax.chain(ADAMW, optax.scale(0.4)))),
        optax.chain(ADAMW, optax.scale(0.4), optax.keep_params_nonnegative()),
        optax.chain(adam_jax.average_weights(ADAMW), optax.scale(0.4)),
    ],
    ids=["projection", "a chain inside one", "only compares", "only averages"],
)
def test_a_wrapper_that_adds_the_update_to_the_weights(tx):
    assert_moves_as_float32(tx, bf16, adam_jax.step)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.MultiSteps(tx, 2),
        optax.flatten,
        lambda tx: optax.GradientTransformation(tx.init, jax.jit(tx.update)),
        lambda tx: optax.apply_if_finite(optax.chain(tx, optax.clip_by_global_norm(9.0)), 2),
    ],
    ids=["MultiSteps", "flatten", "jit", "a branch and a norm"],
)
@pytest.mark.slow
def test_the_chosen_rounding_holds_inside_optaxs_wrappers(wrap):
    moved, _ = train(wrap(adam_jax.adam(1e-4, rounding="compensated")), bf16)
    assert moved["vector"].std() < 3e-3 and moved["vector"].mean() > 0.04
    assert not train(wrap(adam_jax.adam(1e-4, rounding="nearest")), bf16)[0]["vector"].any()


def test_a_link_that_reads_values_outside_jit():
    tx, w = optax.stateless(lambda g, _: -1e-3 * g / float(jnp.abs(g).max())), jnp.ones(16384, bf16)
    assert wide(adam_jax.step(tx, w, w, tx.init(w))[0]).mean() == pytest.approx(0.999, abs=1e-4)
