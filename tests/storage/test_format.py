"""Format version 1, against a decoder written from docs/format.md and a saved checkpoint.

The files in tests/data must never change. They hold `saved_run`'s states, written with Orbax.
"""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import reference
from orbax_files import restore
from support import bf16, errors, loop, make

import adam_jax
from adam_jax._storage.packed import word
from adam_jax._storage.packed.storage import Packed

DATA = Path(__file__).parents[1] / "data"
CLASSES = {
    "adam": adam_jax.PackedState,
    "adamax": adam_jax.PackedAdamaxState,
    "adopt": adam_jax.PackedAdoptState,
}
NUMBERS = {"b1": 0.8, "b2": 0.95, "eps": 0.0}
SIZES = np.float32([0, 1e-12, -1e-6, 1e-3, -1, 7, 1e8, np.nan])
GRADS = [
    {"a": np.float32(1 + np.sin(t + np.arange(64))), "b": SIZES * np.float32(2 + t % 3)}
    for t in range(20)
]


def saved_run(name):
    return loop(make(name, storage="packed", **NUMBERS), GRADS, GRADS[0])[1]


def decode(layout, words, mu_scale, nu_scale):
    words = np.asarray(words).astype(np.int64)
    s, E, F, e, f = words >> 15, words >> 7 & 255, words >> 5 & 3, words >> 2 & 7, words & 3
    nu = np.where(E == 0, 0, 2.0 ** (E - 127) * (1 + F / 4) * float(nu_scale))
    nu = np.sqrt(nu) if layout == "adamax" else nu
    size = 2.0 ** (e + 1) * (1 + f / 4) - 2
    bits = (4 * E + F) * 2**20 + np.float32(mu_scale).view(np.int32) - 127 * 2**22
    unit = float(mu_scale) if layout == "adopt" else bits.astype(np.int32).view(np.float32)
    mu = (-1.0) ** s * size * unit
    nu = np.where((E == 0) & (mu != 0), 2.0**-126, nu)
    return np.where(E == 255, np.nan, mu), np.where(E == 255, np.nan, nu)


def assert_decodes_to(got, want):
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(np.where(np.isfinite(x), x, np.nan), y, rtol=2e-7)


@pytest.mark.parametrize("layout", CLASSES)
def test_every_word_means_what_the_page_says(layout):
    words = np.arange(2**16, dtype=np.uint16)
    # The last scale is at most 8/7, so that the largest nu stays finite in float32.
    mu_scale, nu_scale = np.float32([0.023, 0.9]), np.float32([1.0, 1.13])
    mu, nu = adam_jax.moments(CLASSES[layout](1, [words, words], mu_scale, nu_scale))
    for i in range(2):
        assert_decodes_to((mu[i], nu[i]), decode(layout, words, mu_scale[i], nu_scale[i]))


@pytest.mark.parametrize("layout", CLASSES)
def test_a_device_that_keeps_denormals_reads_the_same(layout, monkeypatch):
    """NumPy stands in for a GPU: its product keeps the denormals that XLA:CPU's drops."""
    words, scales = np.arange(128, dtype=np.uint16), np.float32([0.9, 1.13])
    monkeypatch.setattr(word, "from_bits", lambda x: np.asarray(x).view(np.float32))
    monkeypatch.setattr(word, "jnp", np)
    storage = Packed.recognise(CLASSES[layout](*[None] * 4))
    assert storage.decode((words, *scales))[1][127] > 0
    assert_decodes_to(storage.read((words, *scales)), decode(layout, words, *scales))


@pytest.fixture(scope="module")
def restored():
    like = {name: make(name, storage="packed").init(GRADS[0]) for name in CLASSES}
    return restore(DATA / "format_v1", like)


@pytest.mark.parametrize("name", CLASSES)
def test_the_saved_checkpoint_decodes_to_the_saved_values(restored, name):
    listed, state = json.loads((DATA / "format_v1.json").read_text())[name], restored[name][0]
    mu, nu = adam_jax.moments(state)
    assert state.count == 20
    for i, leaf in enumerate("ab"):
        want = [np.array(listed[leaf][key], float) for key in ("mu", "nu")]
        np.testing.assert_array_equal(state[1][leaf], listed[leaf]["words"])
        assert_decodes_to((mu[leaf], nu[leaf]), want)
        assert_decodes_to(decode(name, state[1][leaf], state.mu_scale[i], state.nu_scale[i]), want)


@pytest.mark.parametrize("name", CLASSES)
def test_the_saved_run_goes_on_like_one_made_today(restored, name):
    tx, grads = make(name, storage="packed", **NUMBERS), [g["a"] for g in GRADS * 2]
    want = reference.run(name, grads, **NUMBERS).update[20:]
    for state in (restored[name], saved_run(name)):
        updates, _ = loop(tx, GRADS, GRADS[0], jax.device_get(state))
        assert errors(updates["a"], want).max() < 0.3
        assert updates["a"].mean() == pytest.approx(want.mean(), rel=0.05)
        assert not updates["b"][:, 0].any() and np.isnan(updates["b"][:, -1]).all()


def test_a_state_that_the_first_release_pickled_opens_and_goes_on():
    state = pickle.loads((DATA / "state_0_1_0.pickle").read_bytes())
    rate, w = optax.constant_schedule(0.9), {"w": np.ones(4, bf16)}
    tx = adam_jax.round_weights(adam_jax.adam(0.25, b2=rate, storage="packed"), "compensated")
    tx = adam_jax.skip_bad_steps(adam_jax.average_weights(tx))
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(w))
    np.testing.assert_allclose(adam_jax.moments(state)[1]["w"], 0.1, rtol=0.25)
    assert adam_jax.step_count(adam_jax.step(tx, w, w, state)[1]) == 2
    assert b"adam_jax._" not in pickle.dumps(state)
