"""What holds for every rule, in every storage, on both back ends.

Each optimizer meets each back end, and so does each storage. All tests of one case use the same
tree, so that its update compiles once.
"""

import pickle
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from kernels import needs_kernel
from support import (
    OPTIMIZERS,
    STORAGES,
    UNPACKABLE,
    assert_same_bits,
    bf16,
    errors,
    loop,
    make,
    noise,
    options,
    wide,
)

import adam_jax

NUMBERS = {"learning_rate": 0.02, "b1": 0.8, "b2": 0.95, "weight_decay": 0.1}
# Where the weight decay form exists, it stands for both in the compact storages.
CASES = [
    (name, storage, ("xla", "kernel")[(i + (storage != "float") + (storage == "packed")) % 2])
    for i, name in enumerate(OPTIMIZERS)
    for storage in STORAGES
    if storage == "float" or name + "w" not in OPTIMIZERS
    if not (storage == "packed" and name in UNPACKABLE)
]
# The largest error of one step, relative and in norm. The kernel gets no more than plain XLA.
TOLERANCE = {"float": 1e-5, "bfloat16": 0.03, "packed": 0.3}
# 1,001 is a multiple of no vector's width.
SHAPES = {"wide": (7, 143), "narrow": (1001,)}
PARAMS = {
    "wide": noise(*SHAPES["wide"]),
    "narrow": (0.1 * noise(*SHAPES["narrow"], seed=1)).astype(bf16),
    "frozen": np.ones(2, np.float32),
    "index": np.full(2, 100, np.int32),
    "absent": None,
}


def gradient(values):
    trained = {key: np.reshape(values, SHAPES[key]).astype(PARAMS[key].dtype) for key in SHAPES}
    return trained | {"frozen": None, "index": np.zeros(2, jax.dtypes.float0), "absent": None}


def noisy(steps):
    return [gradient(g + 1) for g in noise(steps, 1001, seed=2)]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request):
    name, storage, backend = request.param

    def build(**changes):
        return make(name, backend=backend, **STORAGES[storage], **NUMBERS | changes)

    tx = build()
    updates, state = loop(tx, noisy(20), PARAMS)
    return SimpleNamespace(**locals())


@needs_kernel
@pytest.mark.slow
def test_runs_on_its_back_end(case):
    found = adam_jax.which_backend(case.tx.update, noisy(1)[0], case.state, PARAMS)
    assert found == case.backend


def test_follows_the_reference(case):
    want = {
        key: reference.run(
            case.name, [g[key] for g in noisy(20)], PARAMS[key], **options(case.name, **NUMBERS)
        )
        for key in SHAPES
    }
    assert errors(case.updates["wide"], want["wide"].update).max() < TOLERANCE[case.storage]
    for key in SHAPES:
        # Rounding adds noise, but no bias: the updates are of the right size along the true ones.
        true = want[key].update
        assert np.sum(wide(case.updates[key]) * true) / np.sum(true**2) == pytest.approx(
            1, abs=0.02
        )
        for got, moment in zip(adam_jax.moments(case.state), ("mu", "nu"), strict=True):
            if (true := getattr(want[key], moment)) is not None:
                assert got[key].dtype == jnp.float32
                assert errors([got[key]], true[-1:]) < TOLERANCE[case.storage]


def test_state_keeps_its_types_and_updates_take_the_gradients(case):
    fresh = case.tx.init(PARAMS)
    assert jax.tree.map(jax.typeof, case.state) == jax.tree.map(jax.typeof, fresh)
    assert all(x.size and not x.weak_type for x in jax.tree.leaves(fresh))
    assert [case.updates[key].dtype for key in SHAPES] == [jnp.float32, bf16]
    assert adam_jax.step_count(case.state) == 20


def test_untrained_leaves_and_their_state_stay(case):
    update, state = case.tx.update(noisy(1)[0], case.state, PARAMS, unknown_extra=1.0)
    params = optax.apply_updates(PARAMS, update)
    before, after = adam_jax.moments(case.tx.init(PARAMS))[1], adam_jax.moments(state)[1]
    for key in ("frozen", "index", "absent"):
        assert_same_bits(params[key], PARAMS[key])
        assert_same_bits(after[key], before[key])


# This compiles a second program. Every other case still pairs each storage with each back end.
@pytest.mark.parametrize("case", CASES[1::2], ids="-".join, indirect=True)
@pytest.mark.slow
def test_step_is_update_and_apply(case):
    g = noisy(1)[0]
    update, state = case.tx.update(g, case.state, PARAMS)
    want = optax.apply_updates(jax.device_put(PARAMS), update)
    params, stepped = adam_jax.step(case.tx, PARAMS, g, case.state)
    assert_same_bits(stepped, state)
    # One pass may fuse the last multiplication with the addition, and round once less.
    np.testing.assert_allclose(params.pop("wide"), want.pop("wide"), rtol=1.2e-7, atol=1e-8)
    # step stores the rounded target itself. A 16-bit update can miss that by its own last bit,
    # but only where the weight halves or doubles.
    start, target, applied = PARAMS["narrow"], params.pop("narrow"), want.pop("narrow")
    np.testing.assert_array_equal((wide(target) - wide(start)).astype(bf16), update["narrow"])
    near = np.abs(wide(update["narrow"])) < np.abs(wide(start)) / 2
    assert near.mean() > 0.5
    assert_same_bits(np.asarray(target)[near], np.asarray(applied)[near])
    assert_same_bits(params, want)


@pytest.mark.parametrize("case", CASES[1::2], ids="-".join, indirect=True)
def test_an_infinite_weight_stays_and_harms_no_other(case):
    ends = np.zeros(1001)
    ends[[0, 1000]] = -np.inf, np.inf
    added, g = gradient(ends), gradient(ends == 0)
    params = PARAMS | {key: PARAMS[key] + added[key] for key in SHAPES}
    applied = optax.apply_updates(params, case.tx.update(g, case.state, params)[0])
    for new in (applied, adam_jax.step(case.tx, params, g, case.state)[0]):
        for key in SHAPES:
            x = wide(new[key]).ravel()
            np.testing.assert_array_equal(np.where(np.isfinite(x), 0, x), ends)


def test_a_weight_whose_gradient_is_always_zero_never_moves(case):
    grads = [gradient(g * (np.arange(1001) % 2)) for g in noise(8, 1001)]
    params = PARAMS | {key: 0 * PARAMS[key] for key in SHAPES}  # Decay has nothing to take.
    updates, _ = loop(case.build(eps=0.0), grads, params)
    for key in SHAPES:
        moved = wide(updates[key]).reshape(8, -1).any(0)
        np.testing.assert_array_equal(moved, np.arange(1001) % 2)


@pytest.mark.parametrize("fresh", [True, False], ids=["first", "later"])
def test_a_gradient_that_is_not_finite_shows_at_once_and_stays(case, fresh):
    bad = np.ones(1001)
    bad[[0, 500, 1000]] = np.nan, np.inf, -np.inf
    updates, _ = loop(case.tx, [gradient(bad), *noisy(3)], PARAMS, None if fresh else case.state)
    spoiled = ~np.isfinite(bad) | (case.name == "lamb")  # It takes the norm of a whole leaf.
    for key in SHAPES:
        assert np.all(np.isfinite(wide(updates[key])).reshape(4, -1) != spoiled)


def test_any_finite_gradient_leaves_everything_finite(case):
    sizes = 10.0 ** np.random.default_rng(0).uniform(-44, 38, (12, 1001))
    updates, state = loop(case.tx, map(gradient, sizes * np.sign(noise(12, 1001))), PARAMS)
    for x in jax.tree.leaves((updates, adam_jax.moments(state))):
        assert np.isfinite(wide(x)).all()


@pytest.mark.parametrize("shape", [(1001, 1), ()])
def test_a_gradient_of_another_shape_is_refused(case, shape):
    with pytest.raises(ValueError) as error:
        case.tx.update(noisy(1)[0] | {"narrow": np.ones(shape, bf16)}, case.state, PARAMS)
    assert all(part in str(error.value) for part in ("['narrow']", str(shape), "(1001,)"))


def test_equal_arguments_make_equal_optimizers(case):
    copy = pickle.loads(pickle.dumps(case.tx))
    assert len({case.tx, case.build(), copy}) == 1
    assert case.tx != case.build(learning_rate=0.03)
    assert_same_bits(loop(copy, noisy(20), PARAMS), (case.updates, case.state))


def test_16_bit_weights_with_float32_gradients_can_be_scanned(case):
    def train(params, grads):
        def body(carry, g):
            update, state = case.tx.update(g, carry[1], carry[0])
            with jax.numpy_dtype_promotion("standard"):
                return (optax.apply_updates(carry[0], update), state), update

        return jax.lax.scan(body, (params, case.tx.init(params)), grads)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (params, _), updates = jax.eval_shape(train, PARAMS["narrow"], noise(2, 1001))
    chex.assert_type([params, updates], [bf16, jnp.float32])
