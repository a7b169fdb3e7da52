"""Four devices, and two processes: the state follows its weight, and nothing is sent."""

import pickle
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import pytest
import two_processes
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    COLLECTIVE,
    RULES,
    STORAGES,
    UNPACKABLE,
    assert_same_bits,
    bf16,
    make,
    make_mesh,
    noise,
    wide,
)

import adam_jax

W, G = noise(8, 16).astype(bf16), noise(8, 16, seed=1).astype(bf16)
SETTINGS = {
    "float": {},
    "bfloat16": STORAGES["bfloat16"] | {"rounding": "compensated"},
    "packed": STORAGES["packed"],
}


def mesh_of(kind, shape=(2, 2)):
    return make_mesh(shape, ("x", "y"), (kind, kind))


def per_weight(state):
    arrays = [x for x in jax.tree.leaves(state) if x.shape == W.shape]
    assert arrays
    return arrays


def three_steps(update, w, g, state):
    for _ in range(3):
        u, state = update(g, state, w)
        w = optax.apply_updates(w, u)
    return w, state


def alone(tx):
    return three_steps(tx.update, jax.device_put(W), G, tx.init(W))


@pytest.mark.parametrize("name", RULES)
def test_jitted_init_shards_the_state_like_the_weight(name):
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("x", "y"))
    storage = "float" if name in (*UNPACKABLE, "adam", "radam") else "packed"
    tx = make(name, storage=storage, rounding="compensated", momentum=0.9, centered=True)
    for x in per_weight(jax.jit(tx.init)(jax.device_put(W, sharding))):
        assert x.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize("storage", ["float", "packed"])
def test_init_follows_a_sharding_that_only_the_compiler_knows(storage):
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("x", "y"))
    tx = adam_jax.adam(storage=storage)
    for state in (
        jax.jit(tx.init, in_shardings=sharding)(W),
        jax.jit(lambda w: tx.init(jax.lax.with_sharding_constraint(2 * w, sharding)))(W),
    ):
        assert all(x.sharding.is_equivalent_to(sharding, 2) for x in per_weight(state))


@pytest.mark.parametrize(
    ("name", "storage", "kind", "spec"),
    [
        ("adamw", "float", AxisType.Auto, P("x", "y")),
        ("adamw", "packed", AxisType.Auto, P(None, ("x", "y"))),
        ("amsgrad", "bfloat16", AxisType.Auto, P("y")),
        ("radam", "float", AxisType.Explicit, P(("x", "y"))),
        ("yogi", "packed", AxisType.Explicit, P("x", "y")),
        ("rmsprop", "bfloat16", AxisType.Explicit, P(None, "x")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_sharded_update_sends_nothing_and_gives_the_same_bits(name, storage, kind, spec):
    tx, mesh = make(name, learning_rate=0.01, **SETTINGS[storage]), mesh_of(kind)
    sharding = NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        w, g = jax.device_put((W, G), sharding)
        fresh = tx.init(w)
        update = jax.jit(tx.update).lower(g, fresh, w).compile()
        w, state = three_steps(update, w, g, fresh)
    assert not COLLECTIVE.search(update.as_text())
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x in per_weight((w, state, fresh)))
    if storage == "float":
        # Two programs may differ in which products they fuse with a sum.
        chex.assert_trees_all_close(state, alone(tx)[1], rtol=1e-6)
    else:
        assert_same_bits(state, alone(tx)[1])
    assert_same_bits(w, alone(tx)[0])


def test_the_check_for_collectives_finds_lambs_norm():
    tx, w = adam_jax.lamb(), jax.device_put(W, NamedSharding(mesh_of(AxisType.Auto), P("x")))
    assert COLLECTIVE.search(jax.jit(tx.update).lower(w, tx.init(w), w).compile().as_text())


def test_shardings_given_only_to_jit_send_nothing():
    tx, mesh = adam_jax.adamw(0.01, storage="packed", backend="kernel"), mesh_of(AxisType.Auto)
    args = G, tx.init(W), W
    given = jax.tree.map(lambda x: NamedSharding(mesh, P("x", "y") if x.ndim == 2 else P()), args)
    update = jax.jit(tx.update, in_shardings=given).lower(*args).compile()
    assert not COLLECTIVE.search(update.as_text())
    assert_same_bits(update(*args), tx.update(*args))


def test_state_sharded_apart_from_the_weight_keeps_its_type():
    tx, mesh = adam_jax.adamw(0.01, storage="packed"), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        w, g = jax.device_put((W, G), P())
        fresh = tx.init(jax.device_put(W, P("x", "y")))
        new = three_steps(tx.update, w, g, fresh)
        assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, (w, fresh))
    assert_same_bits(new, alone(tx))


@pytest.mark.parametrize(
    ("storage", "spec"),
    [("float", P(("x", "y"))), ("packed", P(("x", "y"))), ("packed", P(None, ("x", "y")))],
    ids=str,
)
def test_shard_map(storage, spec):
    tx, mesh = adam_jax.adamw(0.01, storage=storage), mesh_of(AxisType.Auto)
    specs = optax.tree_map_params(
        tx, lambda _: spec, tx.init(W), transform_non_params=lambda _: P()
    )

    def train(w, g):
        def body(carry, _):
            return adam_jax.step(tx, carry[0], g, carry[1]), None

        return jax.lax.scan(body, (w, tx.init(w)), length=3)[0]

    mapped = jax.shard_map(train, mesh=mesh, in_specs=spec, out_specs=(spec, specs))
    compiled = jax.jit(mapped).lower(W, G).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    # Each shard is stepped as it would be by itself.
    got, axis = compiled(W, G), int(spec[0] is None)
    for i, (w, g) in enumerate(zip(np.split(W, 4, axis), np.split(G, 4, axis), strict=True)):
        assert_same_bits(np.split(np.asarray(got[0]), 4, axis)[i], jax.jit(train)(w, g)[0])


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("where", ["before", "inside"])
@pytest.mark.parametrize(("dtype", "storage"), [(bf16, "float"), (np.float32, "packed")])
@pytest.mark.slow
def test_a_copy_of_the_weights_on_each_device_stays_equal(dtype, storage, where, check_vma):
    def mean(g, _=None):
        return jax.lax.pmean(g, ("x", "y"))

    tx, spec = adam_jax.adamw(0.01, storage=storage), P(("x", "y"))
    if where == "inside":
        tx = optax.chain(optax.stateless(mean), tx, optax.scale(0.5))

    @jax.jit
    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=spec, out_specs=spec, check_vma=check_vma)
    def train(w, data):
        def body(carry, x):
            g = carry[0] - x
            return adam_jax.step(tx, carry[0], g if where == "inside" else mean(g), carry[1]), None

        return jax.lax.scan(body, (w, tx.init(w)), data[0, :, None])[0][0]

    start = np.tile(W.astype(dtype), (4, 1, 1))
    copies = np.asarray(train(start, noise(4, 200, *W.shape).astype(dtype)))
    assert np.abs(wide(copies)).mean() < 0.7 * np.abs(wide(start)).mean()
    assert len({copy.tobytes() for copy in copies}) == 1


@pytest.mark.parametrize("storage", SETTINGS)
def test_weights_and_state_in_host_memory(storage):
    host = NamedSharding(mesh_of(AxisType.Auto), P("x"), memory_kind="pinned_host")
    tx, w = adam_jax.yogi(**SETTINGS[storage]), jax.device_put(W, host)
    for fresh in (tx.init(w), jax.jit(tx.init)(w)):
        assert_same_bits(fresh, tx.init(W))
        assert {x.addressable_shards[0].data.shape for x in per_weight(fresh)} == {(4, 16)}
    state = alone(tx)[1]
    moved = jax.device_put(
        state, jax.tree.map(lambda x: host.update(spec=P(*"x"[: x.ndim // 2])), state)
    )
    assert_same_bits(adam_jax.moments(moved), adam_jax.moments(state))
    for other in (adam_jax.yogi(), adam_jax.yogi(storage="packed")):
        want = adam_jax.convert_state(state, other, W)
        assert_same_bits(adam_jax.convert_state(moved, other, w), want)


def test_replicas_in_shard_map_round_alike():
    tx = adam_jax.adamw(0.01, storage="packed")

    @jax.jit
    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("x"), P()), out_specs=P())
    def step(w, g, state):
        return adam_jax.step(tx, w, jax.lax.pmean(g[0], "x"), state)

    want = adam_jax.step(tx, W, G, tx.init(W))
    got = step(W, np.stack([G, G]), tx.init(W))
    for device in range(4):
        assert_same_bits(jax.tree.map(lambda x, i=device: x.addressable_data(i), got), want)


@pytest.mark.cpu
@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, two_processes.__file__, address, str(tmp_path)]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        want = jax.tree.leaves(two_processes.train(jax.device_put(0).sharding))
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    halves = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    for x, *parts in zip(want, *halves, strict=True):
        got = np.concatenate(parts) if x.ndim == 2 else parts[0]
        assert got.tobytes() == np.asarray(x).tobytes()
