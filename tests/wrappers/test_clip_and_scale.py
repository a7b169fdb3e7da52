"""Clipping by the global norm, and loss scaling."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_bits, bf16, gradients, make_mesh, noise, trained

import adam_jax
from adam_jax import accumulate, chain, clip_by_global_norm, scale_loss, skip_bad_steps

f16 = np.float16
W = {"b": noise(3), "w": noise(40, 16)}
G = jax.tree.map(lambda g: (g.T * [1, 0.01, 30, 1]).T.astype(np.float32), gradients(W, 4))
CLIP = clip_by_global_norm(1.0)
ADAMW = adam_jax.adamw(0.1, eps=0.01)
ARRANGEMENTS = {
    "chain": chain(CLIP, ADAMW),
    "optax's chain": optax.chain(CLIP, ADAMW),
    "optax's optimizer": chain(CLIP, optax.adamw(0.1, eps=0.01)),
    "inside skip": skip_bad_steps(chain(CLIP, ADAMW), max_norm=1e6),
    "before wrappers": chain(CLIP, skip_bad_steps(adam_jax.average_weights(ADAMW), max_norm=1.1)),
    "before accumulate": chain(clip_by_global_norm(9.0), CLIP, accumulate(ADAMW, 1)),
    "injected": chain(CLIP, adam_jax.inject_hyperparams(adam_jax.adamw)(0.1, eps=0.01)),
}
PEER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=0.01))


@pytest.mark.parametrize(
    ("name", "by_update"), [*((name, False) for name in ARRANGEMENTS), ("inside skip", True)]
)
def test_it_trains_as_optaxs_does(name, by_update):
    got, want = trained(ARRANGEMENTS[name], W, G, by_update=by_update), trained(PEER, W, G)
    chex.assert_trees_all_close(got[0], want[0], rtol=1e-4, atol=1e-5)
    chex.assert_trees_all_close(*map(adam_jax.moments, (got[1], want[1])), rtol=1e-4, atol=1e-8)
    assert jax.tree.structure(ARRANGEMENTS["chain"].init(W)) == jax.tree.structure(want[1])


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(f16, 300), (f16, 1e4), (bf16, 2.0**100), (np.float32, 1e36), (np.complex64, 1e30j)],
)
def test_no_overflow(dtype, size):
    grads = [jnp.array([3 * size], dtype), jnp.array([[-4 * size]], dtype)]
    clipped, _ = CLIP.update(grads, CLIP.init(grads))
    chex.assert_trees_all_equal_shapes_and_dtypes(clipped, grads)
    assert [abs(x.item()) for x in clipped] == pytest.approx([0.6, 0.8], rel=4e-3)


def test_no_overflow_in_the_form_that_a_gpu_gets(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    grads = jnp.full((4, 25), 1e30)
    np.testing.assert_allclose(CLIP.update(grads, CLIP.init(grads))[0], 0.1, rtol=1e-6)


def test_small_gradients_keep_their_bits_and_bad_ones_stay_bad():
    runs = np.float32([[0, 0], [0.3, 1e-30], [3e30, 4e30], [3, 4], [np.nan, 1], [np.inf, 1]])
    clipped = jax.vmap(lambda g: CLIP.update(g, CLIP.init(g))[0])(runs)
    assert_same_bits(clipped[:2], runs[:2])
    np.testing.assert_allclose(clipped[2:], [[0.6, 0.8]] * 2 + [[np.nan] * 2, [np.nan, 0]], 1e-6)


def test_its_derivative():
    def slope(tx, g):
        return jax.jacobian(lambda g: tx.update(g, tx.init(g))[0])(jnp.float32(g))

    np.testing.assert_allclose(
        slope(CLIP, [3, 4]), slope(optax.clip_by_global_norm(1), [3, 4]), 1e-5
    )
    np.testing.assert_array_equal(slope(CLIP, [0, 0]), np.eye(2))


def test_on_an_explicit_mesh(step):
    tx, grads = scale_loss(chain(CLIP, ADAMW), 1.0), jax.tree.map(lambda g: g[2] * 1e20, G)
    want = step(tx, W, grads, tx.init(W))[0]
    with jax.set_mesh(make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)):
        params, grads = jax.device_put((W, grads), ({"b": jax.P(), "w": jax.P("x", "y")},) * 2)
        got = step(tx, params, grads, tx.init(params))[0]
    chex.assert_trees_all_close(jax.device_get(got), want, atol=1e-6)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [np.float32, f16])
def test_one_read_and_no_copy_of_the_gradient(dtype, temporaries):
    tx = scale_loss(skip_bad_steps(chain(CLIP, ADAMW), spike_ratio=5.0))
    params, grads = ([jax.ShapeDtypeStruct((999, 1000), x)] for x in (np.float32, dtype))
    assert temporaries(tx, params, grads) < 100_000
    lowered = jax.jit(adam_jax.step, static_argnums=0).lower(tx, params, grads, tx.init(params))
    # The second sum runs only after the first has overflowed.
    assert len(re.findall(r"stablehlo.reduce\(.*tensor<999x1000xf32>", lowered.as_text())) == 2


@pytest.mark.parametrize("by_update", [False, True])
def test_the_scale_adapts_and_does_not_show_in_the_step(by_update):
    """These gradients are zero in float16, and the first scale makes them infinite."""
    inner = accumulate(chain(clip_by_global_norm(1e-8), adam_jax.adam(0.1, eps=1e-8)), 2)
    tx, true = scale_loss(inner, 2.0**32, growth_interval=3), jax.tree.map(lambda g: g[0] * 2e-9, G)
    params, state, scales = W, tx.init(W), []
    for size in [1e5, 1, 1, 1, np.nan, 1]:
        scales.append(np.log2(scale := adam_jax.loss_scale(state)))
        grads = jax.tree.map(lambda g, by=size * scale: (g * by).astype(f16)[None], true)
        params, state = trained(tx, params, grads, state, by_update)
    assert scales == [32, 31, 31, 31, 32, 31] and adam_jax.skip_count(state) == 2
    want = trained(inner, W, jax.tree.map(lambda g: np.stack([g] * 4), true))[0]
    chex.assert_trees_all_close(params, want, atol=1e-4, rtol=0)
    assert abs(want["w"] - W["w"]).mean() > 3e-3


def test_float16_weights_and_an_optimizer_of_optaxs(step):
    tx, w = scale_loss(optax.sgd(1e5)), jnp.ones(4096, f16)
    w, _ = step(tx, w, jnp.full_like(w, 1e-9 * 2**15), tx.init(w))
    assert 1 - w.astype(float).mean() == pytest.approx(1e-4, rel=0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: clip_by_global_norm(0), "max_norm=0.0 is out of range"),
        (lambda: clip_by_global_norm(None), "max_norm must be one real number"),
        (lambda: scale_loss(ADAMW, 0), "initial_scale=0.0"),
        (lambda: scale_loss(ADAMW, growth_interval=0.5), "growth_interval=0.5"),
        (lambda: skip_bad_steps(scale_loss(ADAMW)).init(W), "never see an overflow"),
        (lambda: chain(CLIP, scale_loss(ADAMW)).init(W), "would get scaled gradients"),
        (lambda: adam_jax.loss_scale(ADAMW.init(W)), "Wrap the optimizer in scale_loss"),
        (lambda: scale_loss(ADAMW).update(W, ADAMW.init(W), W), "keeps a LossScaleState"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()
