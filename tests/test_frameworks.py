"""Real Flax and Equinox models."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same_bits, bf16, make_mesh, noise

import adam_jax

X = noise(32, 8)
Y = X @ noise(8, 4, seed=1)
schedule = optax.cosine_decay_schedule(0.1, 100)
settings = pytest.mark.parametrize(
    ("dtype", "options"),
    [(jnp.float32, {}), (bf16, {"storage": "packed", "rounding": "compensated"})],
    ids=["float32", "compact"],
)


def loss(prediction):
    return jnp.mean((prediction - Y) ** 2)


def auto_mesh():
    return make_mesh((4,), ("x",), (AxisType.Auto,))


@settings
def test_flax_nnx(dtype, options):
    # NNX in Flax 0.12.12 imports a private name that JAX 0.12.2 does not have.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    with jax.set_mesh(auto_mesh()):
        sharded = nnx.with_partitioning(nnx.initializers.zeros, ("x", None))
        model = nnx.Linear(8, 4, param_dtype=dtype, kernel_init=sharded, rngs=nnx.Rngs(0))
        tx = adam_jax.adamw(schedule, **options)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            value, grads = nnx.value_and_grad(lambda model: loss(model(X)))(model)
            optimizer.update(model, grads)
            return value

        losses = [float(step(model, optimizer)) for _ in range(80)]
        assert losses[-1] < losses[0] / 100
        assert model.kernel.dtype == dtype
        state = optimizer.opt_state
        assert adam_jax.step_count(state) == 80
        assert adam_jax.learning_rate(tx, state) == pytest.approx(schedule(80))
        assert adam_jax.moments(state)[1]["kernel"][...].min() > 0
        assert nnx.get_partition_spec(state)[0][1]["kernel"].get_value() == P("x", None)
        assert state[0][1]["kernel"][...].addressable_shards[0].data.shape == (2, 4)


@settings
def test_flax_linen(dtype, options):
    sharded = nn.with_partitioning(nn.initializers.zeros, ("x", None))
    model, mesh = nn.Dense(4, param_dtype=dtype, kernel_init=sharded), auto_mesh()
    tx = adam_jax.adamw(schedule, **options)

    def create():
        return TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X), tx=tx)

    def step(state):
        value, grads = jax.value_and_grad(lambda p: loss(model.apply(p, X)))(state.params)
        return state.apply_gradients(grads=grads), value

    shardings = nn.get_sharding(jax.eval_shape(create), mesh)
    assert shardings.opt_state[0][1]["params"]["kernel"] == NamedSharding(mesh, P("x", None))
    state = jax.jit(create, out_shardings=shardings)()
    train = jax.jit(lambda s: jax.lax.scan(lambda s, _: step(s), s, length=80))
    trained, losses = train(state)
    assert losses[-1] < losses[0] / 100
    assert trained.opt_state[0][1]["params"]["kernel"].value.addressable_shards[0].data.size == 8
    fresh, trained = nn.unbox((state.opt_state, trained.opt_state))
    assert_same_bits(serialization.from_bytes(fresh, serialization.to_bytes(trained)), trained)


class Model(eqx.Module):
    linear: eqx.nn.Linear
    calls: jax.Array
    key: jax.Array
    activation: object

    def __call__(self, x):
        return self.activation(self.linear(x))


@settings
def test_equinox(dtype, options):
    key = jax.random.key(0)
    model = Model(eqx.nn.Linear(8, 4, dtype=dtype, key=key), jnp.int32(100), key, lambda x: x)
    # This mask is a Model, and so is callable.
    mask = jax.tree.map(lambda x: x.ndim > 1, eqx.filter(model, eqx.is_array))
    tx = adam_jax.adamw(schedule, mask=mask, **options)

    @eqx.filter_jit
    def step(model, state):
        value, grads = eqx.filter_value_and_grad(lambda model: loss(jax.vmap(model)(X)))(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, value

    state, losses = tx.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(80):
        model, state, value = step(model, state)
        losses.append(value)
    assert losses[-1] < losses[0] / 100
    assert model.linear.weight.dtype == dtype and model.calls == 100
    np.testing.assert_array_equal(jax.random.key_data(model.key), jax.random.key_data(key))
