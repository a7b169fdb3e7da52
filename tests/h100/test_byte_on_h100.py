"""What XLA's GPU compiler makes of byte storage."""

import functools
import importlib.util
import math
import re

import jax
import pytest
from support import COLLECTIVE, bf16

import adam_jax
from benchmarks import memory
from benchmarks.compilation import h100_mesh, placed

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="run make test-h100"
)


def compiled(shape, mesh):
    w = jax.ShapeDtypeStruct(shape, bf16)
    args = placed((w, w, jax.eval_shape(memory.BYTE.init, w)), h100_mesh(mesh))
    step = functools.partial(adam_jax.step, memory.BYTE)
    return jax.jit(step, donate_argnums=(0, 2)).lower(*args).compile()


def sizes(text):
    found = re.findall(r"\w\[([\d,]+)\]", text)
    return [math.prod(map(int, x.split(","))) for x in found]


def reads(program, size):
    """Returns how many kernels read each argument of this size: weight, gradient and codes."""
    lines = program.as_text().split("ENTRY")[1].splitlines()[1:]
    found = re.findall(r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)", "\n".join(lines))
    origins, counts = {}, {}
    for name, result, operation, operands in found:
        sources = {origins[x] for x in re.findall(r"%[\w.-]+", operands) if x in origins}
        if operation == "parameter" and sizes(result) == [size]:
            origins[name], counts[int(operands)] = int(operands), 0
        elif operation == "bitcast":
            origins |= dict.fromkeys([name] * len(sources), min(sources, default=0))
        else:
            counts |= {x: counts[x] + 1 for x in sources}
    return [count for _, count in sorted(counts.items())]


@pytest.mark.parametrize(
    ("shape", "mesh"),
    [
        ((2048, 5632), (1, 1)),
        ((22, 2048, 5632), (1, 1)),
        ((4096, 32, 128), (1, 1)),
        ((3, 3, 512, 512), (1, 1)),
        ((2048, 5632), (4, 2)),
    ],
    ids=str,
)
def test_the_gradient_is_read_twice_the_rest_once_and_only_vectors_are_sent(shape, mesh):
    program, size = compiled(shape, mesh), math.prod(shape) // math.prod(mesh)
    assert reads(program, size) == [1, 2, 1]
    # A sixteenth of the squares, in float32.
    assert program.memory_analysis().temp_size_in_bytes < 0.3 * size
    sent = [x for x in program.as_text().splitlines() if COLLECTIVE.search(x) and " = " in x]
    assert bool(sent) == (mesh != (1, 1))
    assert max(sizes("".join(sent)), default=0) <= max(shape)


def test_value_and_step_trains_in_a_little_over_3_bytes_a_weight():
    found = memory.for_h100(memory.CLIPPED_BYTE)
    assert found.each <= 3.3
    assert found.estimate == pytest.approx(found.each, rel=0.08)
