"""`is_traced` is true under every transformation, and of nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import make_mesh

from adam_jax._numerics import tracing
from adam_jax._numerics.tracing import is_traced


@pytest.fixture(autouse=True)
def no_type_is_known(monkeypatch):
    monkeypatch.setattr(tracing, "_TRACED", {})


def sharded(f):
    mesh = make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.vmap, jax.grad, jax.jacfwd, jax.checkpoint, sharded]
)
def test_an_argument_is_traced_and_a_constant_is_not(transform):
    constant, seen = jnp.ones(2), []

    def f(x):
        seen.extend(map(is_traced, (x, constant, x, constant)))
        return x.sum()

    transform(f)(jnp.ones(2))
    assert seen == [True, False, True, False]


def test_values_are_not_traced():
    deleted = jnp.ones(2)
    deleted.delete()
    shape = jax.ShapeDtypeStruct((), float)
    assert not any(map(is_traced, [deleted, jax.random.key(0), np.ones(2), 1.0, None, shape]))
