"""Optax's names, state and results, and its wrappers around ours."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import (
    OPTIMIZERS,
    STORAGES,
    assert_same_bits,
    bf16,
    errors,
    loop,
    make,
    noise,
    scan,
    wide,
)

import adam_jax

TWINS = [
    name
    for name in adam_jax.__all__
    if (name in OPTIMIZERS or name.startswith("scale_by_"))
    and (hasattr(optax, name) or hasattr(optax.contrib, name))
]
W, GRADS = noise(64), noise(12, 64, seed=1)
TREE = {"a": W, "b": W[::-1]}
TREES = [{"a": g, "b": 2 * g + 1} for g in GRADS]
schedule = optax.linear_schedule(0.1, 0.01, 10)
storages = pytest.mark.parametrize("storage", ["float", "packed"])


def twin(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


def test_every_expected_name_has_a_twin():
    assert set(OPTIMIZERS) - set(TWINS) == {"adamnc", "adam_atan2"}
    assert sum(name.startswith("scale_by_") for name in TWINS) == 9


@pytest.mark.parametrize("name", TWINS)
def test_arguments_and_defaults_are_optaxs(name):
    theirs = inspect.signature(twin(name)).parameters.values()
    ours = inspect.signature(getattr(adam_jax, name)).parameters

    def positional(parameters):
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(ours.values()) == positional(theirs)
    for p in theirs:
        if callable(p.default) and p.default is not p.empty:
            assert ours[p.name].default(16) == p.default(16)
        elif p.default is not p.empty:
            assert ours[p.name].default == p.default, p.name


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_learning_rate_defaults_to_the_papers(name):
    assert make(name) == make(name, learning_rate=2e-3 if "adamax" in name else 1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in TWINS]
    + [
        ("adam", {"eps_root": 0.1}),
        ("adamw", {"learning_rate": schedule, "weight_decay": schedule, "mask": True}),
        ("adamw", {"weight_decay": 0.5, "mask": lambda _: False}),
        ("amsgrad", {"bias_correction_mu": False}),
        ("amsgrad", {"bias_correction_nu": False}),
        ("rmsprop", {"centered": True, "momentum": 0.9, "nesterov": True, "initial_scale": 1.0}),
        ("rmsprop", {"learning_rate": schedule, "eps_in_sqrt": False, "eps": 0.1, "momentum": 0.5}),
        ("rmsprop", {"bias_correction": True}),
        ("ademamix", {"b3": optax.linear_schedule(0.9, 0.99, 10), "alpha": schedule}),
        ("adan", {"weight_decay": schedule, "mask": True}),
        ("adopt", {"use_clipping": False, "nesterov": True}),
        ("adabelief", {"weight_decay": 0.5, "weight_decay_mask": True}),
        ("scale_by_yogi", {"initial_accumulator_value": 0.5, "eps_root": 0.1}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_state_and_updates_are_optaxs(name, options):
    if name in OPTIMIZERS:
        options = {"learning_rate": 0.1} | options
    # In float64 Optax loses no digits that matter, so the two must agree closely.
    with jax.enable_x64(True):
        ours, theirs = getattr(adam_jax, name)(**options), twin(name)(**options)
        w, grads = wide(W), wide(GRADS)
        assert_same_bits(ours.init(w), theirs.init(w))
        want, want_state = loop(theirs, grads, w)
        # Ours takes over from Optax half way, as after loading its checkpoint.
        got, state = loop(ours, grads[4:], w, loop(theirs, grads[:4], w)[1])
        chex.assert_trees_all_equal_shapes_and_dtypes(state, want_state)
        chex.assert_trees_all_close((got, state), (want[4:], want_state), rtol=1e-6, atol=1e-9)


def test_a_mask_may_be_a_prefix_or_a_function():
    params = {"a": {"x": W, "y": W}, "b": W}
    zeros = jax.tree.map(np.zeros_like, params)
    for mask in ({"a": True, "b": False}, lambda p: {"a": {"x": True, "y": True}, "b": False}):
        tx = adam_jax.adamw(1.0, weight_decay=0.5, mask=mask)
        update, _ = tx.update(zeros, tx.init(params), params)
        chex.assert_trees_all_close(update, {"a": {"x": -W / 2, "y": -W / 2}, "b": 0 * W})


WRAPPERS = {
    "chain": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx, optax.ema(0.5)),
    "masked": lambda tx: optax.masked(tx, {"a": True, "b": False}),
    "partition": lambda tx: optax.partition({"x": tx, "y": optax.sgd(0.1)}, {"a": "y", "b": "x"}),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 3).gradient_transformation(),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_optaxs_wrappers_work_around_ours(wrapper):
    wrap, grads = WRAPPERS[wrapper], jax.tree.map(lambda *g: np.stack(g), *TREES)
    if wrapper == "apply_if_finite":
        grads["a"][3, 0] = np.nan
    want, want_state = scan(wrap(optax.adamw(schedule, b2=0.9, weight_decay=0.1)), grads, TREE)
    for storage, most in (("float", 1e-5), ("packed", 0.3)):
        tx = wrap(adam_jax.adamw(schedule, b2=0.9, weight_decay=0.1, storage=storage))
        got, state = scan(tx, grads, TREE)
        steps = {"MultiSteps": 4, "apply_if_finite": 11}.get(wrapper, 12)
        assert adam_jax.step_count(state) == steps
        assert adam_jax.learning_rate(tx, state) == pytest.approx(schedule(steps))
        pairs = (got, adam_jax.moments(state)), (want, adam_jax.moments(want_state))
        for x, true in zip(*map(jax.tree.leaves, pairs), strict=True):
            # Noise is bounded in norm, and the part along the true values more tightly.
            assert errors([x], [true]) < most
            assert np.sum(x * true) / np.sum(true**2) == pytest.approx(1, abs=most / 4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_number_can_be_injected(name):
    tx = optax.inject_hyperparams(getattr(adam_jax, name))(0.1)
    state = jax.eval_shape(tx.init, W)
    assert jax.eval_shape(tx.update, W, state, W) == (jax.eval_shape(lambda w: w, W), state)
    assert "learning_rate" in state.hyperparams


@storages
def test_injected_values_can_be_changed_without_compiling(storage):
    tx = optax.inject_hyperparams(adam_jax.adamw)(schedule, storage=storage)
    chex.clear_trace_counter()
    update = jax.jit(chex.assert_max_traces(tx.update, n=1))
    state, zero = tx.init(W), np.zeros_like(W)
    for count, decay in enumerate((0.5, 0.25)):
        state.hyperparams["weight_decay"] = jnp.float32(decay)
        got, state = update(zero, state, W)
        np.testing.assert_allclose(got, -schedule(count) * decay * W, rtol=1e-6)
        assert adam_jax.learning_rate(tx, state) == pytest.approx(schedule(count))


@pytest.mark.parametrize("dtype", [bf16, np.float16, np.complex64])
def test_injecting_rates_in_the_weights_dtype_is_refused(dtype):
    w = np.ones(3, dtype)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(adam_jax.adamw)(1e-3).init(w)
    tx = optax.inject_hyperparams(adam_jax.adam, hyperparam_dtype=jnp.float32)(1e-3)
    assert jax.eval_shape(lambda: tx.update(w, tx.init(w), w)[0]).dtype == dtype


@pytest.mark.parametrize(
    "tx",
    [adam_jax.adamw(schedule, b2=schedule, **storage) for storage in STORAGES.values()]
    + [adam_jax.yogi(storage="packed"), adam_jax.adam(rounding="compensated")]
    + [adam_jax.rmsprop(momentum=0.9, bias_correction=True)],
)
def test_tree_map_params_reaches_exactly_the_arrays_of_each_weight(tx):
    params = {key: w.astype(bf16) for key, w in TREE.items()}
    state = jax.eval_shape(tx.init, params)
    marks = optax.tree_map_params(
        tx, lambda _, key: key, state, {"a": "a", "b": "b"}, transform_non_params=lambda _: ""
    )
    for (path, x), mark in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(marks), strict=True
    ):
        assert mark == (path[-1].key if x.shape == W.shape else "")


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("params", [{}, None, optax.MaskedNode(), {"a": None}, 1.0, [2.0, 3]])
def test_unusual_trees(storage, params):
    tx = adam_jax.adamw(0.5, weight_decay=0.0, **STORAGES[storage])
    update, state = tx.update(params, tx.init(params), params)
    assert jax.tree.structure(update) == jax.tree.structure(params)
    assert adam_jax.step_count(state) == 1
    want = [-0.5 if isinstance(x, float) else 0 for x in jax.tree.leaves(params)]
    assert jax.tree.leaves(update) == pytest.approx(want, rel=0.25)


@pytest.mark.parametrize("storage", STORAGES)
def test_init_takes_shapes_for_weights(storage):
    tx = adam_jax.yogi(**STORAGES[storage])
    assert_same_bits(tx.init(jax.ShapeDtypeStruct(W.shape, W.dtype)), tx.init(W))


@storages
def test_an_empty_leaf_and_a_key_are_carried_along(storage):
    params = {"empty": np.ones((0, 3), np.float32), "key": jax.random.key(0)}
    tx = adam_jax.adamw(storage=storage)
    new, state = adam_jax.step(tx, params, params | {"key": None}, tx.init(params))
    assert new["empty"].shape == (0, 3) and new["key"] is params["key"]
    assert not any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(state))


@storages
def test_a_leaf_that_pauses_keeps_its_moments(storage):
    tx = adam_jax.adamw(b2=0.9, storage=storage)
    _, before = loop(tx, TREES, TREE)
    updates, after = loop(tx, [g | {"a": None} for g in TREES], TREE, before)
    assert not updates["a"].any() and updates["b"].all()
    for old, new in zip(adam_jax.moments(before), adam_jax.moments(after), strict=True):
        assert_same_bits(new["a"], old["a"])


@storages
def test_vmap_over_hyperparameters_and_gradients(storage):
    def run(lr, b2, grads):
        return scan.__wrapped__(adam_jax.adamw(lr, b2=b2, storage=storage), grads, W)[0]

    lrs, b2s, grads = np.float32([0.1, 0.2]), np.float32([0.9, 0.999]), np.stack([GRADS, -GRADS])
    got = jax.jit(jax.vmap(run))(lrs, b2s, grads)
    for u, lr, b2, g in zip(got, lrs, b2s, grads, strict=True):
        want = reference.run("adamw", g, W, learning_rate=lr, b2=b2).update
        np.testing.assert_allclose(u, want, atol=lr * (1e-5 if storage == "float" else 0.3))


def test_an_equal_optimizer_does_not_compile_again():
    traces = []

    @jax.jit(static_argnums=0)
    def traced(tx):
        traces.append(tx)

    for lr in (0.1, np.float64(0.1), 0.2):
        rate = adam_jax.inverse_sqrt_schedule(lr, 10)
        traced(adam_jax.round_weights(adam_jax.adamw(rate, mask={"a": True}, mu_dtype=bf16)))
    assert len(traces) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"b1": 0.8},
        {"mask": {"a": False}},
        {"mask": {"b": True}},
        {"nesterov": True},
        {"bias_correction": False},
        {"independent_decay": True},
        {"mu_dtype": bf16},
        {"nu_dtype": bf16},
        {"storage": "packed"},
        {"rounding": "nearest"},
        {"backend": "xla"},
    ],
    ids=str,
)
def test_optimizers_that_differ_are_not_equal(change):
    assert adam_jax.adamw(**{"mask": {"a": True}} | change) != adam_jax.adamw(mask={"a": True})


def test_no_two_rules_are_equal():
    numbers = {"learning_rate": 0.1, "b2": 0.9, "eps": 0.1, "weight_decay": 0.1}
    assert len({make(name, **numbers) for name in OPTIMIZERS}) == len(OPTIMIZERS)
