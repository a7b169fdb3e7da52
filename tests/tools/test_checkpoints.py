"""Orbax, and moving a run between storages."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax_files import restore, save
from support import STORAGES, assert_same_bits, bf16, errors, loop, make, make_mesh, noise, wide

import adam_jax

W = {"w": noise(16, 64).astype(bf16)}
GRADS = [{"w": (g * np.logspace(-8, 4, 64)).astype(bf16)} for g in noise(20, 16, 64, seed=1) + 1]
schedule = optax.linear_schedule(0.01, 0.001, 30)


def train(tx, grads, params, state):
    for g in grads:
        params, state = adam_jax.step(tx, params, g, state)
    return params, state


def on_mesh(params, shape, spec):
    mesh = make_mesh(shape, ("x", "y"), (AxisType.Auto,) * 2)
    return jax.device_put(params, NamedSharding(mesh, spec))


@pytest.mark.parametrize(
    "changes",
    [
        {"b2": optax.linear_schedule(0.9, 0.99, 30)},
        STORAGES["bfloat16"],
        {"storage": "packed", "rounding": "compensated"},
    ],
    ids=STORAGES,
)
def test_a_run_resumes_bit_for_bit_on_another_mesh(changes, tmp_path):
    tx = adam_jax.adamw(schedule, **changes)
    first, second = on_mesh(W, (4, 1), P("x")), on_mesh(W, (2, 2), P("y", "x"))
    half = train(tx, GRADS[:10], first, jax.jit(tx.init)(first))
    save(tmp_path / "run", half)
    restored = restore(tmp_path / "run", (second, jax.jit(tx.init)(second)))
    assert_same_bits(restored, half)
    arrays = [x for x in jax.tree.leaves(restored) if x.ndim == 2]
    assert {x.addressable_shards[0].data.shape for x in arrays} == {(8, 32)}
    assert_same_bits(train(tx, GRADS[10:], *restored), train(tx, GRADS[10:], *half))


def test_checkpoints_pass_to_and_from_optax(tmp_path):
    w = {"w": W["w"].astype(np.float32)}
    pair = [library.adamw(schedule, mask={"w": True}) for library in (optax, adam_jax)]
    for i, (writer, reader) in enumerate([pair, pair[::-1]]):
        _, state = loop(writer, [w] * 3, w)
        save(tmp_path / str(i), state)
        restored = restore(tmp_path / str(i), reader.init(w))
        chex.assert_trees_all_close(
            reader.update(w, restored, w), writer.update(w, state, w), rtol=1e-4
        )


def test_restoring_into_the_wrong_storage_is_an_error(tmp_path):
    states = [
        tx.init(W)
        for tx in (
            adam_jax.adam(),
            adam_jax.adam(storage="packed"),
            adam_jax.adamax(storage="packed"),
            adam_jax.adam(rounding="compensated"),
        )
    ]
    for i, state in enumerate(states):
        save(tmp_path / str(i), state)
    for saved, wanted in itertools.permutations(range(len(states)), 2):
        with pytest.raises(ValueError, match="structures do not match"):
            restore(tmp_path / str(saved), states[wanted])


def buffers(tree):
    return {x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)}


def relative(got, want, by_column):
    """With each column scaled to size 1, small gradients count as much as large ones."""
    size = np.abs(wide(want["w"])).mean(0) if by_column else 1
    return errors([wide(got["w"]) / size], [wide(want["w"]) / size])[0]


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [("adamw", *pair) for pair in itertools.product(["optax", *STORAGES], STORAGES)]
    + [(name, "optax", "packed") for name in ("adamax", "adopt", "yogi")]
    + [(name, "packed", "float") for name in ("adamax", "adopt")]
    + [(name, "optax", "bfloat16") for name in ("amsgrad", "rmsprop")],
)
@pytest.mark.slow
def test_convert_state_carries_the_run_over(name, source, target):
    w, grads = jax.tree.map(lambda x: x.astype(np.float32), (W, GRADS))
    old = (
        (getattr(optax, name, None) or getattr(optax.contrib, name))(schedule)
        if source == "optax"
        else make(name, learning_rate=schedule, **STORAGES[source])
    )
    tx = make(name, learning_rate=schedule, **STORAGES[target])
    _, state = loop(old, grads, w)
    kept = jax.device_get(state)
    new = adam_jax.convert_state(state, tx, w)

    assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, tx.init(w))
    assert not buffers(new) & buffers(state)
    assert_same_bits(state, kept)
    assert adam_jax.step_count(new) == 20
    assert adam_jax.learning_rate(tx, new) == pytest.approx(schedule(20))
    loss = 0 if target in ("float", source) else {"bfloat16": 0.003, "packed": 0.12}[target]
    for got, want in zip(adam_jax.moments(new), adam_jax.moments(state), strict=True):
        # For tiny gradients, Yogi's and ADOPT's mu is below the smallest step that packing keeps.
        assert want is None or relative(got, want, name not in ("yogi", "adopt")) <= loss
    got, want = tx.update(grads[0], new, w)[0]["w"], old.update(grads[0], state, w)[0]["w"]
    assert np.sum(got * want) / np.sum(want**2) == pytest.approx(1, abs=0.02)


def test_convert_state_keeps_the_sharding():
    w, tx = on_mesh(W, (2, 2), P("x", "y")), adam_jax.adam(storage="packed")
    packed = adam_jax.convert_state(optax.adam(0.1).init(w), tx, w)
    plain = adam_jax.convert_state(packed, adam_jax.adam(), w)
    for x in (packed[0].codes_v1, plain[0].mu, plain[0].nu):
        assert x["w"].sharding.is_equivalent_to(w["w"].sharding, 2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make, rounding: make(rounding=rounding),
        lambda make, rounding: optax.chain(optax.clip(1.0), make(rounding=rounding)),
        lambda make, rounding: optax.masked(make(rounding=rounding), {"w": True}),
        lambda make, rounding: adam_jax.round_weights(make(rounding="nearest"), rounding),
    ],
    ids=["alone", "chain", "masked", "round_weights"],
)
def test_convert_state_adds_keeps_and_drops_the_residual(wrap):
    plain, compensated = (wrap(adam_jax.adam, r) for r in ("stochastic", "compensated"))
    state = jax.tree.map(jnp.ones_like, plain.init(W))
    added = adam_jax.convert_state(state, compensated, W)
    assert jax.tree.structure(added) == jax.tree.structure(compensated.init(W))
    assert not optax.tree.get(added, "residual")["w"].any()
    full = jax.tree.map(jnp.ones_like, added)
    assert_same_bits(adam_jax.convert_state(full, compensated, W), full)
    assert_same_bits(adam_jax.convert_state(full, plain, W), state)


def test_convert_state_leaves_untrained_leaves_and_keeps_a_nan():
    w = {"w": np.ones(3, np.float32), "index": np.ones(2, np.int32), "absent": None}
    tx, plain = adam_jax.adam(storage="packed"), adam_jax.adam()
    _, state = plain.update(w | {"w": np.float32([np.nan, 0, 1])}, plain.init(w))
    back = adam_jax.convert_state(adam_jax.convert_state(state, tx, w), plain, w)
    np.testing.assert_allclose(back[0].mu["w"], [np.nan, 0, 0.1], rtol=0.25)
    assert_same_bits(back[0].mu["index"], state[0].mu["index"])


def test_convert_state_under_injected_hyperparameters():
    w = {"w": W["w"].astype(np.float32)}
    _, state = loop(optax.inject_hyperparams(optax.adamw)(0.25), [w] * 3, w)
    tx = optax.inject_hyperparams(adam_jax.adamw)(0.5, storage="packed")
    new = adam_jax.convert_state(state, tx, w)
    assert (adam_jax.step_count(new), adam_jax.learning_rate(tx, new)) == (3, 0.25)


@pytest.mark.parametrize(
    ("old", "tx", "params"),
    [
        (adam_jax.adam(), adam_jax.amsgrad(), W),
        (adam_jax.adam(), adam_jax.adabelief(), W),
        (adam_jax.adam(storage="packed"), adam_jax.adamax(storage="packed"), W),
        (adam_jax.adam(), adam_jax.adam(storage="packed"), {"w": W["w"][:2]}),
        (adam_jax.adam(), adam_jax.adam(storage="packed"), {"v": W["w"]}),
    ],
)
def test_convert_state_refuses_another_optimizer_or_model(old, tx, params):
    with pytest.raises(ValueError, match="same kind of optimizer and the same weights"):
        adam_jax.convert_state(old.init(W), tx, params)
