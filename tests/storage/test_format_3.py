"""Format version 3, against its page and a saved checkpoint.

The files in tests/data must never change. `format_v3` holds `saved_run`'s result.
"""

from pathlib import Path

import jax
import numpy as np
import pytest
from orbax_files import restore
from support import bf16, trained

import adam_jax

TX = adam_jax.adam(0.25, b1=0.5, b2=0.75, storage="byte")
SHAPES = {"bias": (5,), "heads": (300, 2, 32), "layers": (2, 64, 65), "matrix": (64, 66)}
W = {name: np.zeros(shape, bf16) for name, shape in SHAPES.items()}
SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 14, 18, 22, 26]


def gradient(weight):
    """Its sign alternates along the first axis, and its size grows along the last."""
    signs = (-1.0) ** np.arange(len(weight)).reshape(-1, *[1] * (weight.ndim - 1))
    return np.broadcast_to(signs * np.arange(1, weight.shape[-1] + 1), weight.shape).astype(bf16)


def steady(steps):
    return jax.tree.map(lambda w: np.stack([gradient(w)] * steps), W)


def saved_run():
    return trained(TX, W, steady(2))[1]


def by_the_page(codes, nu_rows, nu_columns, mu_rows, mu_columns):
    def bits(x):
        return np.asarray(x, np.float32).view(np.int32).astype(np.int64)

    codes = np.asarray(codes).astype(int)
    nu = np.float32((np.float64(nu_rows) * nu_columns / 8 + 2.0**-125) * 2.0 ** (codes & 7))
    unit = bits(nu) // 2 + np.maximum(bits(mu_rows), bits(mu_columns)) - 127 * 2**22
    mu = (-1.0) ** (codes >> 7) * np.take(SIZES, codes >> 3 & 15) * np.int32(unit).view(np.float32)
    return [np.where(codes == 255, np.nan, x) for x in (mu, nu)]


def arrays(state, name):
    stored = state[0].storages["byte"].stored["byte"]
    scales = ("nu_rows", "nu_columns", "mu_rows", "mu_columns")
    return stored["codes_v3"][name], *(np.asarray(stored[x][f"params.{name}"]) for x in scales)


def test_all_256_codes_read_as_the_page_says():
    state, rng = TX.init({"w": np.zeros((64, 256), "f")}), np.random.default_rng(0)
    stored = state[0].storages["byte"].stored["byte"]
    stored["codes_v3"]["w"] = np.tile(np.arange(256, dtype=np.uint8), (64, 1))
    for name in stored.keys() - {"codes_v3"}:
        zeros, spread = stored[name]["params.w"], 12 if name.startswith("nu") else 2
        sizes = 10 ** rng.uniform(-spread, spread, zeros.shape)
        stored[name]["params.w"] = sizes.astype(zeros.dtype)
    for got, want in zip(adam_jax.moments(state), by_the_page(*arrays(state, "w")), strict=True):
        np.testing.assert_allclose(got["w"], want, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((64, 64), (64, 1), (1, 64)),
        ((12, 768, 768), (12, 768, 1), (12, 1, 768)),
        ((256, 64, 64), (256, 64, 1), (256, 1, 64)),
        ((257, 64, 64), (257, 1, 1), (1, 64, 64)),
        ((4096, 32, 128), (4096, 1, 1), (1, 32, 128)),
        ((32, 128, 4096), (32, 128, 1), (32, 1, 4096)),
        ((32, 4096, 8, 128), (32, 4096, 1, 1), (32, 1, 8, 128)),
        ((32, 32, 128, 4096), (32, 32, 128, 1), (32, 1, 1, 4096)),
        ((4096, 32, 14_336), (4096, 32, 1), (1, 32, 14_336)),
        ((24, 8, 1024, 4096), (24, 8, 1024, 1), (24, 8, 1, 4096)),
        ((3, 3, 512, 512), (3, 3, 512, 1), (3, 3, 1, 512)),
        ((3, 3, 64, 64), (3, 3, 64, 1), (3, 1, 1, 64)),
        ((256, 256, 3, 3), (256, 1, 1, 1), (1, 256, 3, 3)),
        ((1, 577, 768), (1, 577, 1), (1, 1, 768)),
    ],
    ids=str,
)
def test_the_scales_shapes_are_part_of_the_format(shape, rows, columns):
    state = jax.eval_shape(TX.init, jax.ShapeDtypeStruct(shape, bf16))
    stored = state[0].storages["byte"].stored["byte"]
    assert [stored[x]["params"].shape for x in ("nu_rows", "nu_columns")] == [rows, columns]


@pytest.fixture(scope="module")
def restored():
    return restore(Path(__file__).parents[1] / "data" / "format_v3", TX.init(W))


def test_the_saved_checkpoint_holds_what_the_page_says(restored):
    assert adam_jax.step_count(restored) == 2
    assert list(restored[0].storages["packed"].codes_v1["bias"].shape) == [5]
    mu, nu = adam_jax.moments(restored)
    for name in SHAPES.keys() - {"bias"}:
        g = np.float32(gradient(W[name]))
        np.testing.assert_allclose((mu[name], nu[name]), by_the_page(*arrays(restored, name)), 1e-6)
        np.testing.assert_allclose(nu[name], (1 - 0.75**2) * g * g, rtol=1e-5)
        assert np.mean(mu[name] / g) == pytest.approx(1 - 0.5**2, rel=0.01)


def test_the_saved_run_goes_on_like_one_made_today(restored):
    for state in restored, saved_run():
        for name, moved in trained(TX, W, steady(1), state)[0].items():
            along = np.float32(moved) * np.sign(np.float32(gradient(W[name])))
            assert along.mean() == pytest.approx(-0.25, rel=0.2 if name == "bias" else 0.05)
