"""`offload` keeps the state on the host, and changes no result."""

import functools

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import orbax_files
import pytest
from models import LOSS, TOKENS, assert_alike, ordinary, run
from support import assert_same_bits, gradients, trained

import adam_jax

CLIP = adam_jax.clip_by_global_norm(0.1)
PACKED = adam_jax.adamw(1e-2, storage="packed", rounding="compensated")
FLOAT = adam_jax.adamw(1e-2, eps=1e-4)
# Each optimizer, its weights' dtype, and its arrays on the host for each leaf.
CASES = {
    "packed": (adam_jax.skip_bad_steps(adam_jax.chain(CLIP, PACKED)), "bfloat16", 2),
    "groups": (
        adam_jax.adam(groups={"w": {"lr_scale": np.ones((4, 1, 1)) / 2, "counts": "row"}}),
        "float32",
        2,
    ),
    "averaged and accumulated": (
        adam_jax.accumulate(adam_jax.average_weights(FLOAT), 2),
        "float32",
        3,
    ),
    "optax": (optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2)), "float32", 2),
    "ours in optax's": (optax.chain(PACKED, optax.scale(0.5)), "bfloat16", 2),
    "lamb": (adam_jax.lamb(1e-2), "float32", 2),
}


def on_host(tree):
    return [x for x in jax.tree.leaves(tree) if x.sharding.memory_kind == "pinned_host"]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr("adam_jax._streams.host.LARGEST_PIECE", 300)


@pytest.mark.parametrize(
    ("name", "by_update"), [*((name, False) for name in CASES), ("packed", True), ("groups", True)]
)
@pytest.mark.slow
def test_the_same_steps_with_the_state_on_the_host(name, by_update):
    tx, dtype, arrays = CASES[name]
    params, far = models.weights(dtype), adam_jax.offload(tx)
    state, grads = far.init(params), gradients(params, 4)
    assert_same_bits(state, tx.init(params))
    got = trained(far, params, grads, state, by_update)
    assert_alike(got, trained(tx, params, grads, None, by_update), 0.01 * (dtype == "bfloat16"))
    assert len(on_host(state)) == len(on_host(got)) == 3 * arrays


@pytest.mark.parametrize("name", ["packed", "averaged and accumulated"])
@pytest.mark.slow
def test_inside_the_backward_pass(name):
    tx, dtype, arrays = CASES[name]
    params, far = models.weights(dtype), adam_jax.offload(tx)
    got = run(adam_jax.value_and_step(far, LOSS), params, far.init(params), TOKENS)
    assert_alike(got, run(ordinary(tx, LOSS), params, tx.init(params), TOKENS), 0.02)
    assert len(on_host(got)) == 3 * arrays


def test_without_jit_with_rows_and_from_a_state_on_the_device():
    params, far = models.weights(), adam_jax.offload(FLOAT)
    grads = params | {"embed": adam_jax.Rows(jnp.array([3, 1]), params["embed"][:2]), "b": None}
    want = adam_jax.step(FLOAT, params, grads, FLOAT.init(params))
    for state in far.init(params), FLOAT.init(params):
        got = adam_jax.step(far, params, grads, state)
        assert_alike(got, want)
        assert len(on_host(got)) == 6


def test_a_leaf_that_is_unused_in_a_windows_last_call():
    def window(tx):
        tx, params = adam_jax.accumulate(tx, 2), {"a": jnp.ones(4), "b": jnp.ones(4)}
        step = jax.jit(functools.partial(adam_jax.step, tx))
        new, state = step(params, params, tx.init(params))
        return step(new, params | {"b": None}, state)

    assert_alike(window(adam_jax.offload(FLOAT)), window(FLOAT))


def test_a_links_side_effects_happen_once():
    seen = []

    def noting(updates, state, params=None):
        jax.debug.callback(seen.append, updates[0])
        return updates, state

    link = optax.GradientTransformation(lambda _: (), noting)
    tx, w = adam_jax.offload(optax.chain(link, optax.adam(0.5), link)), jnp.ones(2)
    jax.block_until_ready(jax.jit(tx.update)(3 * w, tx.init(w)))
    jax.effects_barrier()
    np.testing.assert_allclose(sorted(seen), [-0.5, 3], rtol=1e-4)


@pytest.mark.slow
def test_the_readers_and_converters():
    tx, params = adam_jax.average_weights(PACKED), models.weights("bfloat16")
    far = adam_jax.offload(tx)
    new, state = trained(far, params, gradients(params, 4), far.init(params))
    near = jax.device_put(state, jax.memory.Space.Device)
    other = adam_jax.offload(adam_jax.average_weights(FLOAT))
    for read in (
        adam_jax.moments,
        adam_jax.step_count,
        functools.partial(adam_jax.learning_rate, far),
        lambda state: adam_jax.averaged_weights(state, new),
        lambda state: adam_jax.convert_state(state, other, new),
    ):
        assert_same_bits(read(state), read(near))
    assert len(on_host(adam_jax.convert_state(near, other, new))) == 9
    assert len(on_host(adam_jax.cast_weights(far, models.weights())[1])) == 9
    assert adam_jax.summary(far, params) == adam_jax.summary(tx, params)


def test_a_checkpoint_moves_between_host_and_device(tmp_path):
    params, far = models.weights("bfloat16"), adam_jax.offload(PACKED)
    state = trained(far, params, gradients(params, 4), far.init(params))[1]
    orbax_files.save(tmp_path / "state", state)
    for tx, arrays in (far, 6), (PACKED, 0):
        outline = jax.jit(tx.init).lower(params).compile().out_info
        restored = orbax_files.restore(tmp_path / "state", outline)
        assert_same_bits(restored, state)
        assert len(on_host(restored)) == arrays


def test_to_pytorch():
    torch = pytest.importorskip("torch")
    params, far = {"w": jnp.arange(4.0)}, adam_jax.offload(FLOAT)
    params, state = adam_jax.step(far, params, params, far.init(params))
    like = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(4))])
    saved = adam_jax.to_pytorch(far, state, params, like, ["w"])
    np.testing.assert_allclose(saved["state"][0]["exp_avg"], np.arange(4) / 10, rtol=1e-6)
