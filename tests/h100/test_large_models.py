"""The memory of `value_and_step` and `offload`, as XLA's GPU compiler counts it."""

import functools
import importlib.util
import re

import jax
import optax
import pytest

import adam_jax
from benchmarks import llama, memory
from benchmarks.compilation import h100_mesh
from benchmarks.memory import CLIPPED, PACKED, for_h100

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="run make test-h100"
)

CARD = 0.95 * 79 * 2**30
OVERLAP = {"xla_gpu_experimental_parallel_async_compute_limit": 32}


def check(compiled, limit):
    assert compiled.each <= limit
    assert compiled.estimate == pytest.approx(compiled.each, rel=0.08)
    assert memory.held(compiled.program) < CARD


def test_4_bytes_a_weight_with_a_kernel_for_each_matrix():
    check(compiled := for_h100(PACKED), 4.4)
    steps = re.findall(r"= \(((?:u16\[1,\d+,\d+\]\S*,? ?)+)\) fusion\(", compiled.program.as_text())
    assert [x.count("u16") for x in steps] == [2] * 7


@pytest.mark.parametrize(("model", "cards"), [("4B", 1), ("17B", 1), ("130B", 8)])
def test_clipped_models_that_fill_their_cards(model, cards):
    count = memory.size(llama.shapes(*memory.MODELS[model], stacked=True))
    assert count >= float(model[:-1]) * 1e9
    check(for_h100(adam_jax.skip_bad_steps(CLIPPED), model, cards), 4.4)


def test_micro_batches_have_no_accumulator():
    make = functools.partial(adam_jax.value_and_step, micro_batches=4)
    check(for_h100(CLIPPED, make=make, sequences=4), 4.8)


@pytest.mark.parametrize(("tx", "cards"), [(PACKED, 1), (CLIPPED, 8)], ids=["one", "clipped on 8"])
def test_offload(tx, cards):
    compiled = for_h100(
        adam_jax.offload(tx), "4B" if cards == 1 else "130B", cards, options=OVERLAP
    )
    check(compiled, 2.7)
    counts, text = compiled.program.memory_analysis(), compiled.program.as_text()
    assert counts.host_alias_size_in_bytes > 0.999 * counts.host_argument_size_in_bytes > 8e9
    assert not counts.host_temp_size_in_bytes and not re.search(r"S\(5\)\} copy\(", text)
    # Each of a layer's nine leaves is fetched while a matrix product runs.
    spans = re.findall(r"%dynamic-slice-start(\S+) = (?=(.*?)%dynamic-slice-done\1 =)", text, re.S)
    assert sum("gemm" in span for _, span in spans) >= 9


@pytest.mark.parametrize(
    ("tx", "stacked", "limit"),
    [(PACKED, True, 0.3), (optax.adam(1e-3), False, 1.0), (adam_jax.lamb(), False, 2.0)],
    ids=["ours", "optax", "lamb"],
)
def test_offloaded_state_is_never_whole_in_init_or_step(tx, stacked, limit):
    tx, mesh = adam_jax.offload(tx), h100_mesh((1, 1))
    params = memory.fsdp(llama.shapes(4096, 8, 8000, stacked=stacked, dtype="bfloat16"), mesh)
    state = memory.fsdp(jax.eval_shape(tx.init, params), mesh)
    step = jax.jit(functools.partial(adam_jax.step, tx), donate_argnums=(0, 2))
    for lowered, most in (
        (step.lower(params, params, state), limit),
        (jax.jit(tx.init, keep_unused=True).lower(params), max(limit, 1.0)),
    ):
        counts = lowered.compile().memory_analysis()
        assert counts.host_output_size_in_bytes >= 2 * memory.size(params)
        assert counts.temp_size_in_bytes < most * memory.size(params)
