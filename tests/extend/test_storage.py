"""Storages from outside the package, with public names only."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from kernels import needs_kernel
from orbax_files import restore, save
from support import assert_same_bits, bf16, errors, loop, make_mesh, noise, wide

import adam_jax
from adam_jax import extend
from adam_jax.extend import Slot, rounded


@extend.register_storage
class Ratio(extend.Storage):
    """Three bytes: the root of nu, and mu in units of that."""

    name = "three-bytes"
    slots = Slot("mu"), Slot("nu", signed=False)
    arrays = {"ratio": jnp.int8, "root": bf16}  # noqa: RUF012

    def encode(self, moments, old, noise):
        root = rounded(jnp.sqrt(moments.nu), bf16, noise, "root")
        ratio = moments.mu / (root.astype(jnp.float32) + 1e-30)
        return rounded(32 * ratio, jnp.int8, noise, "ratio"), root

    def decode(self, stored):
        ratio, root = (x.astype(jnp.float32) for x in stored)
        return ratio * root / 32, root * root


@extend.register_storage
class RowScaled(extend.Storage):
    """mu as int8, with a scale for each row, which takes a sum over the leaf."""

    name = "row-scaled"
    slots = Ratio.slots
    arrays = {"codes": jnp.int8, "scales": jnp.float32, "nu": jnp.float32}  # noqa: RUF012

    def encode(self, moments, old, noise):
        scales = jnp.max(jnp.abs(moments.mu), axis=-1, keepdims=True) / 127 + 1e-30
        return rounded(moments.mu / scales, jnp.int8, noise, "mu"), scales, moments.nu

    def decode(self, stored):
        return stored[0] * stored[1], stored[2]


W, GRADS = noise(8, 128), 1 + noise(20, 8, 128, seed=1)
both = pytest.mark.parametrize("storage", ["three-bytes", "row-scaled"])
step = jax.jit(adam_jax.step, static_argnums=0)


@both
@pytest.mark.parametrize("name", ["adamw", "yogi", "lamb"])
def test_it_serves_every_rule_with_its_slots(name, storage):
    updates, state = loop(getattr(adam_jax, name)(0.1, b2=0.95, storage=storage), GRADS, W)
    want = reference.run(name, GRADS, W, learning_rate=0.1, b2=0.95)
    assert 1e-4 < errors(updates, want.update)[1:].max() < 0.06
    for got, true in zip(adam_jax.moments(state), (want.mu, want.nu), strict=True):
        assert errors([got], true[-1:]) < 0.06
    assert adam_jax.step_count(state) == 20


@needs_kernel
@pytest.mark.parametrize(("storage", "found"), [("three-bytes", "kernel"), ("row-scaled", "xla")])
def test_the_kernel_runs_it_if_it_is_elementwise(storage, found):
    tx, plain = (adam_jax.adam(0.1, storage=storage, backend=b) for b in ("auto", "xla"))
    w = W.astype(bf16)
    assert adam_jax.which_backend(step, tx, w, w, tx.init(w)) == found
    got, want = (wide(step(x, w, w, x.init(w))[0]) for x in (tx, plain))
    assert np.mean(got == want) > 0.99 and np.abs(got - wide(w)).mean() > 0.09


def test_rows():
    tx, grad = (
        adam_jax.adam(0.1, storage="three-bytes"),
        adam_jax.Rows(np.array([1]), np.ones((1, 128))),
    )
    moved = step(tx, W, grad, tx.init(W))[0] - W
    np.testing.assert_allclose(moved.mean(1), -0.1 * (np.arange(8) == 1), atol=1e-3)
    tx = adam_jax.adam(0.1, storage="row-scaled")
    with pytest.raises(TypeError, match="RowScaled needs a whole leaf"):
        step(tx, W, grad, tx.init(W))


@both
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharding(storage, kind):
    tx = adam_jax.adam(0.1, storage=storage)
    with jax.set_mesh(make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),))):
        w = jax.device_put(W, jax.P("x"))
        fresh = jax.jit(tx.init)(w)
        got, state = step(tx, w, w, fresh)
    arrays = jax.tree.leaves((fresh[0].stored, state[0].stored))
    assert {x.addressable_shards[0].data.shape[0] for x in arrays} == {2}
    np.testing.assert_allclose(got, step(tx, W, W, tx.init(W))[0], atol=2e-3)


@both
def test_its_state_is_saved_and_converted(storage, tmp_path):
    params, tx = {"w": W, "index": np.arange(3, dtype=np.int8)}, adam_jax.adam(storage=storage)
    grads = [{"w": g, "index": None} for g in GRADS]
    state = loop(tx, grads, params)[1]
    save(tmp_path / "run", state)
    assert_same_bits(restore(tmp_path / "run", tx.init(params)), state)
    with pytest.raises(ValueError, match="structures do not match"):
        restore(tmp_path / "run", adam_jax.adam().init(params))
    moved = state
    for other in (optax.adam(0.1), tx, adam_jax.adam(storage="packed"), tx):
        moved = adam_jax.convert_state(moved, other, params)
    assert adam_jax.step_count(moved) == 20
    for got, want in zip(adam_jax.moments(moved), adam_jax.moments(state), strict=True):
        assert errors([got["w"]], [want["w"]]) < 0.15


@pytest.mark.parametrize(
    ("field", "damage"), [("codes", lambda x: x * 0.5), ("scales", lambda x: x[:4])]
)
def test_a_damaged_field_is_named(field, damage):
    tx = adam_jax.adam(storage="row-scaled")
    state = tx.init(W)
    stored = state[0].stored["row-scaled"]
    stored[field] = damage(stored[field])
    with pytest.raises(ValueError, match=f"state's {field}"):
        step(tx, W, W, state)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "packed"}, "name is 'packed'"),
        ({"slots": ("mu", "nu")}, "tuple of the Slots"),
        ({"arrays": None}, "arrays is None"),
        ({"decode": extend.Storage.decode}, "Mine's decode is missing"),
        ({"slots": (Slot("mu"),)}, "Adam keeps"),
        ({"encode": lambda self, moments, old, noise: tuple(moments)}, r"ratio \(int8\)"),
        ({"encode": lambda self, m, old, noise: rounded(m.mu[0], bf16, noise, "a")}, "reshape"),
        ({"decode": lambda self, stored: stored[0]}, "Mine.decode returned .* mu, nu"),
    ],
)
def test_a_mistake_is_an_error_that_says_what_is_missing(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        extend.register_storage(type("Mine", (Ratio,), {"name": "mine"} | changes))
        tx = adam_jax.adam(storage="mine")
        step(tx, W, W, tx.init(W))


def test_the_moments_of_a_batch_of_states():
    tx, grads = (
        adam_jax.adam(storage="row-scaled"),
        GRADS[:8] * np.arange(8, dtype="f")[:, None, None],
    )
    states = jax.vmap(lambda g: tx.update(g, tx.init(g))[1])(grads)
    assert errors([adam_jax.moments(states)[0]], [0.1 * grads]) < 0.02


def test_it_refuses_what_it_cannot_hold():
    with pytest.raises(ValueError, match="AdaMax keeps"):
        adam_jax.adamax(storage="three-bytes")
    with pytest.raises(ValueError, match="mu_dtype=bfloat16 has no effect"):
        adam_jax.adam(storage="three-bytes", mu_dtype=bf16)
