"""The programs that are arranged for XLA's GPU and CPU compilers give the plain step's results.

Without a GPU, the one for it is compiled for the CPU.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import assert_same_step, stepping, updating
from support import bf16, noise

import adam_jax
from adam_jax import extend
from adam_jax._backends import dispatch, gpu, lean, xla
from adam_jax._engine import advance
from adam_jax._rules.adam import Adam

f32, f16 = np.float32, np.float16
# Small leaves that fill one bundle and begin another, and two large ones.
SHAPES = [(2100,), *[(5, 7)] * 10, (), (0, 2), (260, 256), (260, 256)]
EXTREMES = [0.0, -0.0, 1e-25, 2e19, -3e38, np.inf, -np.inf, np.nan]
CASES = [
    ("adamw", {"storage": "packed"}, bf16),
    ("adamw", {"storage": "packed", "rounding": "compensated"}, bf16),
    ("radam", {"storage": "packed"}, f32),
    ("adopt", {"storage": "packed"}, f16),
    ("rmsprop", {"momentum": 0.9, "nu_dtype": "bfloat16"}, bf16),
]


def tree(seed, dtype, shapes):
    leaves = [noise(*shape, seed=100 * seed + i) for i, shape in enumerate(shapes)]
    if seed == 2:
        leaves[0][..., : len(EXTREMES)] = EXTREMES
    with np.errstate(over="ignore"):
        return [np.asarray(x).astype(dtype) for x in leaves]


@pytest.fixture
def compare(monkeypatch):
    """Steps through one back end alone, and then through none. Returns the first's program."""
    monkeypatch.setattr(gpu.Gpu, "platforms", {"cpu", "cuda", "rocm", "tpu"})
    monkeypatch.setattr("adam_jax._backends.bundles._ROWS_PER_KERNEL", 8)

    def lowered(backends, function, *args):
        def choose(option, group, site, lower):
            assert all(dispatch._takes(x, option, group, site()) for x in backends)
            return lower(functools.partial(backends[0].run, site=site()) if backends else xla.run)

        monkeypatch.setattr(dispatch, "_lower", choose)
        advance.advance.clear_cache()
        return jax.jit(lambda *args: function(*args)).lower(*args)

    def run(backend, tx, dtype, how=stepping, shapes=SHAPES, init=None):
        params = tree(0, dtype, shapes)
        state = (init or tx.init)(params)
        programs = [lowered(x, how(tx), params, params, state) for x in ([backend], [])]
        ours, plain = (program.compile() for program in programs)
        for seed in 1, 2, 3:
            args = params, tree(seed, dtype, shapes), state
            assert_same_step(ours(*args), want := plain(*args), params, 0.01, how is updating)
            state = want[1]
        return programs[0].as_text()

    yield run
    advance.advance.clear_cache()


def make(name, **options):
    return getattr(adam_jax, name)(0.01, **options)


@pytest.mark.parametrize(("name", "options", "dtype"), CASES, ids=str)
@pytest.mark.slow
def test_the_gpus_step(compare, name, options, dtype):
    tx, shapes = make(name, **options), [SHAPES[0], (), (90, 70), (90, 70)]
    assert "stablehlo.map" in compare(gpu.Gpu(), tx, dtype, shapes=shapes)


@pytest.mark.parametrize("how", [stepping, updating])
@pytest.mark.slow
def test_the_gpus_rows_and_bundles(compare, monkeypatch, how):
    monkeypatch.setattr(gpu, "_is_tiny", lambda group: False)
    assert "stablehlo.map" in compare(gpu.Gpu(), make("adamw", storage="packed"), bf16, how)


@pytest.mark.parametrize(("name", "dtype"), [("lamb", bf16), ("adamw", f32)])
def test_the_gpus_aliases_where_there_is_no_map(compare, name, dtype):
    text = compare(gpu.Gpu(), make(name), dtype, shapes=SHAPES[:4])
    assert "optimization_barrier" in text and "stablehlo.map" not in text


def test_a_rule_of_a_users_is_not_rearranged(compare):
    class Signed(Adam):
        def direction(self, k, g, old, new, weight):
            return jnp.ldexp(super().direction(k, g, old, new, weight), 1) / jnp.where(g < 0, -2, 2)

    tx = extend.optimizer(
        Signed(), 0.01, storage="packed", b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0
    )
    assert "stablehlo.map" not in compare(gpu.Gpu(), tx, bf16, shapes=SHAPES[:1])


def test_the_gpus_step_under_vmap(compare, monkeypatch):
    monkeypatch.setattr(gpu, "_is_tiny", lambda group: False)
    tx, shapes = make("adamw", storage="packed"), [(12, 8), (12, 300), (12, 300)]
    text = compare(
        gpu.Gpu(), tx, bf16, lambda tx: jax.vmap(stepping(tx)), shapes, jax.vmap(tx.init)
    )
    assert "stablehlo.map" in text


def test_groups_through_the_gpus_program(compare, monkeypatch):
    monkeypatch.setattr(gpu, "_is_tiny", lambda group: False)
    groups = {("1", "2"): {"lr_scale": np.arange(3)[:, None] / 2}, "0": {"counts": "leaf"}}
    tx = make("adamw", nu_dtype=bf16, groups=groups)
    assert "stablehlo.map" in compare(gpu.Gpu(), tx, f32, shapes=[(2100,), (3, 900), (3, 700)])


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "options", "dtype"), CASES, ids=str)
@pytest.mark.slow
def test_the_cpus_step(compare, monkeypatch, name, options, dtype):
    monkeypatch.setattr(lean, "_LOOPS_PER_FENCE", 4)
    shapes = SHAPES if name == "radam" else [SHAPES[0], (5, 7), (5, 7)]
    compare(lean.Lean(), make(name, **options), dtype, shapes=shapes)


@pytest.mark.cpu
def test_equal_leaves_get_equal_loops_on_a_cpu():
    tx, params = make("adamw", storage="packed", backend="xla"), [jnp.ones((100, 100), bf16)] * 5
    text = jax.jit(stepping(tx)).lower(params, params, tx.init(params)).compile().as_text()
    bodies = [x for x in text.split("\n%") if " sqrt(" in x and "[100,100]" in x]
    assert len(bodies) == 5
    assert len({re.sub(r"%?[\w-]+\.[\w.]+|, metadata=.*|^\S+", "", x) for x in bodies}) <= 2
