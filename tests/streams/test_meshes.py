"""`value_and_step` and `offload` with weights that are spread over devices."""

import jax
import jax.numpy as jnp
import models
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from models import TOKENS, assert_alike, ordinary, run
from support import make_mesh

import adam_jax

pytestmark = pytest.mark.slow

TX = adam_jax.chain(adam_jax.clip_by_global_norm(0.1), adam_jax.adamw(1e-2, eps=1e-4))
SPECS = {"embed": P(None, "x"), "w": P(None, "x"), "b": P()}


def regression(p, x, gathered=lambda w: w):
    @jax.checkpoint
    def block(x, layer):
        return models.block(x, jax.tree.map(gathered, layer))

    return jnp.mean((models.stack(p, x @ gathered(p["embed"]), block) - 1) ** 2)


X = jax.nn.one_hot(TOKENS, models.WORDS)


@pytest.fixture(scope="module")
def want():
    params = models.weights()
    return run(ordinary(TX, regression), params, TX.init(params), X)


@pytest.mark.parametrize(
    ("tx", "parts"), [(TX, 1), (adam_jax.offload(TX), 2)], ids=["plain", "offload"]
)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_fsdp(want, kind, tx, parts):
    mesh = make_mesh((4,), ("x",), (kind,))

    def gathered(w):
        return (jax.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint)(w, P())

    with jax.set_mesh(mesh):
        params, x = jax.device_put((models.weights(), X), (SPECS, P("x")))
        state = tx.init(params)
        train = adam_jax.value_and_step(
            tx, lambda *x: regression(*x, gathered), micro_batches=parts
        )
        assert list(adam_jax.footprint(train, params, x).whole) == ["embed"]
        got = run(train, params, state, x)
    assert_alike(got, want)
    for old, new in zip(*map(jax.tree.leaves, [(params, state), got[1:]]), strict=True):
        assert not old.ndim or new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert state[1][0].nu["w"].addressable_data(0).shape == (4, 4, 16)


@pytest.mark.parametrize("parts", [1, 2])
def test_replicas_in_shard_map(want, parts):
    def loss_fn(p, x):
        return lax.pmean(regression(p, x), "x")

    train = adam_jax.value_and_step(TX, loss_fn, micro_batches=parts)
    train = jax.shard_map(
        train,
        mesh=make_mesh((4,), ("x",), (AxisType.Auto,)),
        in_specs=(P(), P(), P("x")),
        out_specs=P(),
    )
    params = models.weights()
    assert_alike(run(train, params, TX.init(params), X), want)


def test_layers_that_are_split_over_an_explicit_mesh_are_stepped_at_the_end(want):
    mesh = make_mesh((4,), ("x",), (AxisType.Explicit,))
    params = jax.device_put(models.weights(), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        train = adam_jax.value_and_step(TX, lambda p, x: regression(jax.reshard(p, P()), x))
        assert "split over devices" in adam_jax.footprint(train, params, X).whole["w"]
        got = run(train, params, TX.init(params), X)
    assert_alike(got, want)


def test_a_micro_batch_that_would_leave_a_device_without_examples():
    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Explicit,))):
        params, train = models.weights(), adam_jax.value_and_step(TX, regression, micro_batches=4)
        with pytest.raises(ValueError, match="micro_batches=4 on each of 4 devices"):
            train(params, TX.init(params), jax.device_put(X, P("x")))
