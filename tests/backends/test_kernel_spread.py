"""The kernel under vmap and on several devices: the bits of one instance on one device."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from kernels import KERNEL_MARKS, assert_same, stepping, updating
from support import COLLECTIVE, assert_same_bits, bf16, make_mesh, noise

import adam_jax
from adam_jax._backends.cpu import tasks

pytestmark = [pytest.mark.slow, *KERNEL_MARKS]

TX = adam_jax.adamw(0.01, storage="packed")
SHAPES = (4, 10, 200), (8, 4, 4100)
W, G = ([noise(*shape, seed=seed).astype(bf16) for shape in SHAPES] for seed in (0, 1))


def twice(w, g, state):
    return jax.lax.fori_loop(0, 2, lambda _, x: adam_jax.step(TX, x[0], g, x[1]), (w, state))


WAYS = {
    "step": stepping(TX),
    "update": updating(TX),
    "loop": twice,
    "inner jit": lambda *args: jax.jit(stepping(TX))(*args),
}


def on_the_kernel(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    assert 'custom_call_target="adam_jax_' in compiled.as_text()
    assert not COLLECTIVE.search(compiled.as_text())
    return compiled(*args)


def stack(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


@pytest.mark.parametrize("how", [stepping, updating])
@pytest.mark.parametrize(("dtype", "storage"), [(bf16, "packed"), (np.float32, "float")])
def test_a_sweep_of_rates_from_one_set_of_weights(dtype, storage, how):
    def step(rate, b2, g, state):
        return how(adam_jax.adamw(rate, b2=b2, storage=storage))(w, g, state)

    w, one = [x.astype(dtype) for x in W], jax.jit(step)
    runs = []
    for i in range(3):
        g, rates = [(x * (i + 1)).astype(dtype) for x in G], np.float32([0.1**i, 0.99 - 0.02 * i])
        state = adam_jax.adamw(storage=storage).init(w)
        for _ in range(i):  # Each has its own count and scales.
            state = one(*rates, g, state)[1]
        runs.append((*rates, g, state))
    assert_same(on_the_kernel(jax.vmap(step), *stack(runs)), stack([one(*run) for run in runs]))


def test_vmap_of_vmap_along_inner_axes():
    w, g = (noise(700, 2, 3, seed=seed).astype(bf16) for seed in (0, 1))
    state, mapped = TX.init(w[:, 0, 0]), stepping(TX)
    for _ in range(2):
        mapped = jax.vmap(mapped, (-1, -1, None))
    want = [[adam_jax.step(TX, w[:, i, j], g[:, i, j], state) for i in range(2)] for j in range(3)]
    assert_same_bits(on_the_kernel(mapped, w, g, state), stack(map(stack, want)))


def test_many_tiny_instances_are_left_to_xla():
    w = jnp.ones((1000, 600))
    for leaves, path in ([w], "kernel"), (jnp.split(w, 20, 1), "xla"):
        state = jax.vmap(TX.init)(leaves)
        assert adam_jax.which_backend(jax.vmap(stepping(TX)), leaves, leaves, state) == path


@pytest.mark.parametrize(
    ("kind", "spec", "way"),
    [
        (AxisType.Auto, P("x"), "step"),
        (AxisType.Auto, P(), "update"),
        (AxisType.Auto, P("y", None, "x"), "loop"),
        (AxisType.Auto, P(None, None, ("y", "x")), "inner jit"),
        (AxisType.Explicit, P(None, "x", "y"), "step"),
        (AxisType.Explicit, P(("x", "y")), "loop"),
    ],
    ids=str,
)
def test_on_a_mesh(kind, spec, way):
    want, mesh = jax.jit(WAYS[way])(W, G, TX.init(W)), make_mesh((2, 2), ("x", "y"), (kind,) * 2)
    with jax.set_mesh(mesh):
        w, g = jax.device_put((W, G), NamedSharding(mesh, spec))
        got = on_the_kernel(WAYS[way], w, g, jax.jit(TX.init)(w))
    assert_same_bits(got, want)
    assert all(x.sharding.is_equivalent_to(w[0].sharding, 3) for x in got[0])


def test_a_sweep_that_is_spread_over_a_mesh_by_jit():
    mesh, mapped = make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2), jax.vmap(stepping(TX))
    args = jax.device_get((W[1], G[1], jax.vmap(TX.init)(W[1])))
    where = jax.tree.map(lambda x: NamedSharding(mesh, P(*["x", None, "y"][: x.ndim])), args)
    assert_same_bits(on_the_kernel(jax.jit(mapped, in_shardings=where), *args), mapped(*args))


def test_equal_types_that_are_spread_unlike_are_not_guessed_at():
    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    w = jax.device_put([W[1], W[1]], [NamedSharding(mesh, P(*x)) for x in (["x"], [None, "x"])])
    state = jax.jit(TX.init)(w)
    on_the_kernel(stepping(TX), w, w, state)
    assert not COLLECTIVE.search(jax.jit(twice).lower(w, w, state).compile().as_text())


def test_a_state_that_lies_unlike_the_weights_moves_neither():
    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    w = jax.device_put(W[1], NamedSharding(mesh, P("x")))
    state = jax.device_put(TX.init(W[1]), NamedSharding(mesh, P()))
    compiled = jax.jit(stepping(TX)).lower(w, w, state).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    assert compiled(w, w, state)[0].sharding.is_equivalent_to(w.sharding, 3)


@pytest.mark.parametrize("rows", [8, 7])
def test_a_constraint_counts_for_more_than_the_arguments(rows):
    mesh, tx = make_mesh((4,), ("x",), (AxisType.Auto,)), adam_jax.adamw(backend="kernel")

    def train(w):
        w = jax.lax.with_sharding_constraint(w, NamedSharding(mesh, P("x")))
        step = stepping(tx)
        first = step(w, w, tx.init(w))
        return jax.lax.fori_loop(0, 2, lambda _, x: step(x[0], x[0], x[1]), first)[0].max(0)

    w = jax.device_put(noise(rows, 600), NamedSharding(mesh, P()))
    assert "all-gather" not in jax.jit(train).lower(w).compile().as_text()


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("storage", ["float", "packed"])
def test_what_instances_share_stays_shared(storage, backend):
    tx, w = adam_jax.adamw(storage=storage, backend=backend), noise(3, 600)
    state, step = tx.init([w[0], w[1]]), stepping(tx)
    want = step([w[0], w[1]], [w[1], w[1]], state)
    got = jax.vmap(step, ([0, 0], None, None), (0, None))([w, w], [w[1], w[1]], state)
    assert_same((got[0][0][0], got[1]), (want[0][0], want[1]))
    got = jax.vmap(lambda g: step([w[0], w[1]], [g, w[1]], state)[0], out_axes=[0, None])(w)
    assert_same([got[0][1], got[1]], want[0])


@pytest.mark.parametrize("check_vma", [True, False])
def test_in_shard_map(check_vma):
    def step(w, g):
        return adam_jax.step(TX, w, g, TX.init(w))[0]

    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=check_vma)
    want = np.concatenate(list(map(step, np.split(W[1], 4), np.split(G[1], 4))))
    assert_same_bits(on_the_kernel(mapped, W[1], G[1]), want)


def test_shard_map_over_part_of_the_mesh_gathers_nothing():
    mesh = make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    w = jax.device_put(W[1], NamedSharding(mesh, P("x", "y")))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    def step(w):
        return adam_jax.step(TX, w, w, TX.init(w))[0]

    assert not COLLECTIVE.search(step.lower(w).compile().as_text())
    half = W[1][4:]
    assert_same(np.asarray(step(w))[4:], adam_jax.step(TX, half, half, TX.init(half))[0])


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 2)], ids=str)
def test_the_tasks_cover_each_element_once_with_its_instance_and_position(batch):
    wholes = [(), (0, 3), (6,), (40_000,), (4, 6, 2), (2, 50_000), (6, 2, 4, 700)]
    for whole in wholes:
        for cuts in itertools.product((1, 2), repeat=len(whole)):
            part = tuple(n // cut for n, cut in zip(whole, cuts, strict=True))
            table = tasks.task_table([tasks.Part(5, batch + part, whole, len(batch))], 7, {})
            found = [np.empty((3, 0), int)]
            for _, _, start, stop, length, instance, by, position, jump in table[1:]:
                row, column = np.divmod(np.arange(stop - start), length)
                at = [start + row * length + column, instance + row * by]
                found.append([*at, position + row * jump + column])
            positions = np.arange(np.prod(whole, dtype=int)).reshape(whole)[tuple(map(slice, part))]
            instances, places = np.meshgrid(
                range(np.prod(batch, dtype=int)), positions, indexing="ij"
            )
            want = np.arange(places.size), instances.ravel(), places.ravel()
            np.testing.assert_array_equal(np.concatenate(found, 1), want)
