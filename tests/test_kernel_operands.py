"""The kernel is called only on buffers that its code fits, whatever `_cpu.run` is given."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun
from kernels import assert_same, needs_kernel
from support import QUICK, noise

import adam_jax
from adam_jax import _cpu, _leaf
from adam_jax._cpu import primitive

pytestmark = needs_kernel

OPTIONS = {"float": {}, "packed": {"storage": "packed"}, "residual": {"rounding": "compensated"}}


@functools.cache
def sound(kind):
    """Returns the program and the operands that a real step gives to `_cpu.run`."""
    tx = adam_jax.adamw(0.01, **OPTIONS[kind])
    dtype = jnp.bfloat16 if kind == "residual" else jnp.float32
    params = [jnp.asarray(noise(2, 35, seed=seed, dtype=dtype)) for seed in range(2)]
    with mock.patch.object(_cpu, "run", side_effect=InterruptedError) as run:
        state = tx.init(params)
        with jax.disable_jit(), pytest.raises(InterruptedError):
            adam_jax.step(tx, params, params, state)
    program, _, k, own, ids, leaves = run.call_args.args
    return program, {"k": k, "own": own, "ids": ids, "leaves": leaves}


def running(program, backend, ids):
    return jax.jit(lambda k, own, leaves: _cpu.run(program, backend, k, own, ids, leaves))


def lowered(program, backend, k, own, ids, leaves):
    """Returns the lowered program, or the type of the error. A faulty kernel is never run."""
    try:
        return running(program, backend, ids).lower(k, own, leaves).as_text()
    except Exception as error:
        return type(error)


def changed(role, change, only=(0, 1)):
    def damage(given):
        leaves = enumerate(given["leaves"])
        return {"leaves": [x | {role: change(x[role])} if i in only else x for i, x in leaves]}

    return damage


def cast(role, dtype, only=(0, 1)):
    return changed(role, lambda x: jax.ShapeDtypeStruct(x.shape, jnp.dtype(dtype)), only)


def numbers(change):
    def damage(given):
        last = list(given["own"])[-1]
        return {"own": given["own"] | {last: change(given["own"][last])}}

    return damage


def huge(given):
    shape = (2**16, 2**16)
    return {"leaves": jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), given["leaves"])}


def renamed(given):
    first, second = given["leaves"]
    return {"leaves": [first, {name.replace("nu", "nv"): x for name, x in second.items()}]}


DAMAGE = {
    "short k": ("float", lambda given: {"k": given["k"][:-1]}),
    "k of two axes": ("float", lambda given: {"k": given["k"][:, None][:, :0]}),
    "bool k": ("float", lambda given: {"k": given["k"] > 0}),
    "short numbers": ("packed", numbers(lambda x: x[:1])),
    "scalar numbers": ("packed", numbers(lambda x: x[0])),
    "bool numbers": ("packed", numbers(lambda x: x > 0)),
    "a late id": ("packed", lambda _: {"ids": (0, 2)}),
    "a negative id": ("packed", lambda _: {"ids": (-1, 1)}),
    "too few ids": ("packed", lambda _: {"ids": (0,)}),
    "uint8 codes": ("packed", cast("codes", "uint8")),
    "int16 codes": ("packed", cast("codes", "int16")),
    "float codes": ("packed", cast("codes", "float32")),
    "uint8 codes in the second leaf": ("packed", cast("codes", "uint8", [1])),
    "a narrow gradient in the second leaf": ("float", cast("grad", "bfloat16", [1])),
    "a float residual": ("residual", cast("residual", "float32")),
    "a bool residual": ("residual", cast("residual", "bool")),
    "a bool gradient": ("float", cast("grad", "bool")),
    "an int4 gradient": ("float", cast("grad", "int4")),
    "a float4 gradient": ("float", cast("grad", "float4_e2m1fn")),
    "an integer moment": ("float", cast("mu", "int32")),
    "a short moment": ("float", changed("nu", lambda x: x[:1], [1])),
    "a short gradient": ("float", changed("grad", lambda x: x[:1], [0])),
    "a scalar weight": ("float", changed("param", lambda x: x[0, 0])),
    "a transposed moment": ("float", changed("mu", lambda x: x.T)),
    "other roles in the second leaf": ("float", renamed),
    "2^32 weights": ("packed", huge),
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_sound_operands_reach_the_kernel(kind):
    program, given = sound(kind)
    assert "custom_call @adam_jax_" in lowered(program, "kernel", **given)


@pytest.mark.parametrize(("kind", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_other_operands_get_the_plain_path_or_its_error(kind, damage):
    program, given = sound(kind)
    given = given | damage(given)
    assert lowered(program, "kernel", **given) == lowered(program, "xla", **given)


def test_numpy_float64_counts_as_the_float32_that_jax_makes_of_it():
    program, given = sound("float")
    leaves = jax.tree.map(lambda x: np.asarray(x, np.float64), given["leaves"])

    def run(backend):
        return jax.jit(lambda: _cpu.run(program, backend, **given | {"leaves": leaves})).lower()

    assert "custom_call @adam_jax_" in run("kernel").as_text()
    assert_same(run("kernel").compile(QUICK)(), run("xla").compile(QUICK)())


def test_a_traced_step_that_is_replayed_on_other_operands():
    program, given = sound("packed")

    def run(own):
        return _cpu.run(program, "kernel", **given | {"own": own})

    replay = jaxpr_as_fun(jax.make_jaxpr(run)(given["own"]))
    own = jax.tree.leaves(given["own"])
    assert adam_jax.which_backend(replay, *own) == "kernel"
    assert adam_jax.which_backend(replay, *(x[:1] for x in own)) == "xla"


def test_a_result_that_is_wider_than_its_buffer_is_never_stored(monkeypatch):
    program, given = sound("packed")
    advance = _leaf.Step.advance

    def wider(step):
        scalar = step.arrays["grad"].ndim == 0  # only the kernel's trace
        return {n: x.astype(jnp.uint32) if scalar else x for n, x in advance(step).items()}

    monkeypatch.setattr(_leaf.Step, "advance", wider)
    monkeypatch.setattr(primitive, "_target", primitive._target.__wrapped__)
    assert "custom_call @adam_jax_" not in lowered(program, "kernel", **given)
