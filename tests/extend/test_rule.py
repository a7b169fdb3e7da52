"""A rule from outside the package, with public names only."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from kernels import needs_kernel
from orbax_files import restore, save
from support import assert_same_bits, bf16, errors, loop, make_mesh, noise, wide

import adam_jax
from adam_jax import extend
from adam_jax.extend import Hyper, Slot


class LaProp(extend.Rule):
    """Normalizes each gradient, and then takes a fast and a slow average."""

    slots = (
        Slot("fast", corrected_by="p"),
        Slot("slow"),
        Slot("scale", signed=False, corrected_by="q"),
    )
    hypers = Hyper.rate("p", 0.9), Hyper.rate("q", 0.99), Hyper("mix", 0.5, high=1)

    def advance(self, k, g, old, weight):
        scale = k.q.average(old.scale, extend.square(g))
        z = g / extend.root(scale, k.q.correction, 1e-8)
        return k.p.average(old.fast, z), k.q.average(old.slow, z), scale

    def direction(self, k, g, old, new, weight):
        return k.p.correction * new.fast + k.mix * new.slow


def laprop(learning_rate=0.01, p=0.9, q=0.99, mix=0.5, **options):
    return extend.optimizer(LaProp(), learning_rate, p=p, q=q, mix=mix, **options)


def by_hand(grads, lr=0.01, p=0.9, q=0.99, mix=0.5):
    fast = slow = scale = 0
    past_p = past_q = 1
    for t, g in enumerate(wide(grads)):
        lr_t, p_t, q_t, mix_t = (float(x(t)) if callable(x) else x for x in (lr, p, q, mix))
        past_p, past_q = past_p * p_t, past_q * q_t
        scale = q_t * scale + (1 - q_t) * g * g
        z = g / (np.sqrt(scale / (1 - past_q)) + 1e-8)
        fast, slow = p_t * fast + (1 - p_t) * z, q_t * slow + (1 - q_t) * z
        yield -lr_t * (fast / (1 - past_p) + mix_t * slow)


W, GRADS = noise(8, 128), 1 + noise(20, 8, 128, seed=1)
RISING = optax.linear_schedule(0.5, 0.95, 10)
step = jax.jit(adam_jax.step, static_argnums=0)


def train(tx, w, grads, state=None):
    state = tx.init(w) if state is None else state
    for g in grads:
        w, state = step(tx, w, g, state)
    return w, state


@pytest.mark.parametrize("backend", ["xla", "auto"])
@pytest.mark.parametrize("numbers", [(), (RISING,) * 4], ids=["constants", "schedules"])
def test_its_updates_have_their_bias_correction(backend, numbers):
    updates, state = loop(laprop(*numbers, backend=backend), GRADS, W)
    assert errors(updates, list(by_hand(GRADS, *numbers))).max() < 1e-5
    assert adam_jax.step_count(state) == 20
    assert sorted(extend.read_slots(state)) == ["fast", "scale", "slow"]
    assert_same_bits(adam_jax.moments(state)[1], extend.read_slots(state)["scale"])


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_16_bit_moments_and_weights(rounding):
    tx, w = laprop(1e-4, mu_dtype=bf16, nu_dtype=bf16, rounding=rounding), np.ones_like(W, bf16)
    grads = np.tile(GRADS, (10, 1, 1)).astype(bf16)
    new, state = train(tx, w, grads)
    assert {x.dtype for x in jax.tree.leaves(state[0].stored)} == {jnp.dtype(bf16)}
    assert wide(new).mean() - 1 == pytest.approx(sum(by_hand(grads, 1e-4)).mean(), rel=0.05)


@needs_kernel
def test_it_runs_in_the_kernel():
    tx, w = laprop(mu_dtype=bf16, weight_decay=0.1), W.astype(bf16)
    assert adam_jax.which_backend(step, tx, w, w, tx.init(w)) == "kernel"


def test_rows():
    rows = np.array([5, 2])
    got, _ = train(laprop(), W, [adam_jax.Rows(rows, g[rows]) for g in GRADS])
    np.testing.assert_allclose(got[rows], (W + sum(by_hand(GRADS)))[rows], atol=1e-5)
    assert_same_bits(got[:2], W[:2])


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharding(kind):
    tx, mesh = (
        laprop(nu_dtype=bf16),
        make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),)),
    )
    with jax.set_mesh(mesh):
        w = jax.device_put(W, jax.P("x"))
        state = jax.jit(tx.init)(w)
        assert "all-" not in step.lower(tx, w, w, state).compile().as_text()
        got, state = train(tx, w, [w], state)
    assert all(x.sharding.is_equivalent_to(w.sharding, 2) for x in jax.tree.leaves(state[0].stored))
    np.testing.assert_allclose(got, train(tx, W, [W])[0], atol=1e-6)


def test_its_state_is_saved_converted_and_read(tmp_path):
    tx = laprop()
    state = train(tx, W, GRADS[:10])[1]
    save(tmp_path / "run", state)
    assert_same_bits(restore(tmp_path / "run", tx.init(W)), state)
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
    assert adam_jax.learning_rate(tx, state) == pytest.approx(0.01)

    other = adam_jax.chain(optax.identity(), laprop(q=0.9, nu_dtype=bf16))
    moved = adam_jax.convert_state(state, other, W, old_q=0.99)
    scales = (extend.read_slots(x)["scale"] / (1 - q**10) for x, q in ((state, 0.99), (moved, 0.9)))
    np.testing.assert_allclose(*scales, rtol=0.005)
    with pytest.raises(TypeError, match="old_r"):
        adam_jax.convert_state(state, other, W, old_r=0.99)


def test_injection_keeps_a_scheduled_rate_out_of_the_state():
    tx = adam_jax.inject_hyperparams(laprop)(p=RISING, mix=1)
    assert sorted(tx.init(W).hyperparams) == ["learning_rate", "mix", "q"]
    assert errors(loop(tx, GRADS, W)[0], list(by_hand(GRADS, p=RISING, mix=1))).max() < 1e-5


def test_the_direction_alone():
    tx = optax.chain(extend.scale_by(LaProp()), optax.scale(-0.01))
    assert errors(loop(tx, GRADS, W)[0], list(by_hand(GRADS))).max() < 1e-5


class Plain(extend.Rule):
    def direction(self, k, g, old, new, weight):
        return g


def variant(base=Plain, **attributes):
    return type("Mine", (base,), attributes)()


def direction(fn, **attributes):
    return variant(direction=lambda self, k, g, old, new, weight: fn(g, weight), **attributes)


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: g / jnp.abs(g).max(),
        lambda g: g - jnp.mean(g),
        lambda g: g / g.size,
        lambda g: 2 * g if g.ndim == 2 else g,
        lambda g: g @ g.T @ g,
        lambda g: jnp.flip(g),
        lambda g: (g - 1) / 2 if g.ndim == 2 else g / 2 - 1,
        lambda g: jax.lax.cond(True, lambda: g - g.mean(), lambda: g),
    ],
)
def test_a_rule_that_needs_the_whole_leaf_gets_it(fn):
    tx = extend.optimizer(direction(lambda g, _: fn(g)), 1.0)
    np.testing.assert_allclose(train(tx, W, [W])[0], W - fn(jnp.asarray(W)), rtol=1e-4, atol=1e-3)
    with pytest.raises(TypeError, match=r"Mine.*cannot take Rows"):
        train(tx, W, [adam_jax.Rows(np.arange(2), W[:2])])


def test_an_operation_that_the_kernel_lacks_takes_the_plain_path():
    tx = extend.optimizer(direction(lambda g, _: jax.scipy.special.erf(g)), 1.0, backend="auto")
    np.testing.assert_allclose(train(tx, W, [W])[0], W - jax.scipy.special.erf(W), atol=1e-6)


@needs_kernel
@pytest.mark.parametrize(
    "fn",
    [
        lambda g: (200 * g).astype(jnp.int8),
        lambda g: (200 * g).astype(jnp.uint8),
        lambda g: (9 * g).astype(jnp.int32) >> (20 * abs(g)).astype(jnp.int32),
        lambda g: 1 << (20 * g).astype(jnp.int32),
        lambda g: jnp.where(g > 0, jnp.zeros_like(g), g),
    ],
)
def test_the_kernel_agrees_with_xla_out_of_range(fn):
    rule = direction(lambda g, _: fn(g).astype(jnp.float32))
    kernel, plain = (extend.optimizer(rule, 1.0, backend=b) for b in ("kernel", "xla"))
    assert adam_jax.which_backend(step, kernel, W, W, kernel.init(W)) == "kernel"
    assert_same_bits(train(kernel, W, [W])[0], train(plain, W, [W])[0])


def test_a_rule_that_reads_the_weight():
    tx = extend.optimizer(direction(lambda g, weight: g * weight, reads_weight=True), 0.5)
    chex.assert_trees_all_close(tx.update(W, tx.init(W), W)[0], -0.5 * W * W)
    with pytest.raises(ValueError, match="params is None"):
        tx.update(W, tx.init(W))


def test_a_first_value():
    rule = variant(LaProp, first=lambda self, h, weight: (weight, 0, h.mix))
    slots = extend.read_slots(extend.optimizer(rule).init(W))
    chex.assert_trees_all_close(slots, {"fast": W, "slow": 0 * W, "scale": 0 * W + 0.5})


def test_a_rule_with_other_attributes_compiles_again():
    class Times(extend.Rule):
        def __init__(self, factor):
            self.factor = factor

        def direction(self, k, g, old, new, weight):
            return self.factor * g

    make = functools.partial(extend.optimizer, learning_rate=1.0)
    assert make(Times(2)) == make(Times(2))
    assert [train(make(Times(x)), 0.0, [1.0])[0] for x in (2, 3)] == [-2, -3]


def unhashable():
    rule = Plain()
    rule.table = [1]
    return rule


@pytest.mark.parametrize(
    ("rule", "arguments", "words"),
    [
        (LaProp, {}, "Pass an instance"),
        (variant(extend.Rule), {}, "Mine's direction is missing"),
        (variant(slots=(Slot("m"),)), {}, "Mine's advance is missing"),
        (variant(slots=Slot("m")), {}, "slots is Slot.*tuple of Slot"),
        (variant(hypers=("b1",)), {}, "tuple of Hyper"),
        (variant(LaProp, slots=(Slot("m"), Slot("m"))), {}, "slots has the name 'm'"),
        (variant(LaProp, slots=(Slot("m", corrected_by="mix"),)), {}, "corrected by 'mix'"),
        (variant(LaProp, state=optax.ScaleByAdamState), {}, "state has no field fast"),
        (variant(hypers=(Hyper("size"),)), {}, "Mine needs size"),
        (variant(hypers=(Hyper("mask", 1),)), {}, "'mask', which is an option"),
        (unhashable(), {}, "hashable"),
        (LaProp(), {"b1": 0.9}, r"no hyper 'b1', only \['p', 'q', 'mix'\]"),
        (LaProp(), {"p": 1.0}, "p=1.0 is out of range"),
        (LaProp(), {"mix": 2}, "mix=2.0 .* at most 1"),
        (LaProp(), {"storage": "packed"}, "does not suit LaProp"),
        (variant(LaProp, hypers=LaProp.hypers[:2]), {}, "no number 'mix'.*hypers"),
        (variant(LaProp, advance=lambda self, k, g, old, w: g), {}, "advance .* fast, slow, scale"),
        (variant(LaProp, first=lambda self, h, weight: (0,)), {}, "first .* fast, slow, scale"),
        (variant(LaProp, scalars=lambda self, h: {"p": h.p}), {}, "scalars .* Return Numbers"),
        (variant(LaProp, direction=lambda s, k, g, *_: k.p * g), {}, "Rate b is no number"),
        (direction(lambda g, _: None), {}, "direction returned .* Return an array"),
        (direction(lambda g, _: g.sum()), {}, r"direction returned .* \(8, 128\)"),
        (direction(lambda g, weight: g * weight), {}, "reads_weight = True in Mine"),
    ],
)
def test_a_mistake_is_an_error_that_says_what_is_missing(rule, arguments, words):
    with pytest.raises((TypeError, ValueError, AttributeError), match=words):
        train(extend.optimizer(rule, **arguments), W, [W])
