"""The kernel is called only on buffers that its code fits, whatever `dispatch.run` is given."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun
from kernels import KERNEL_MARKS, assert_same
from support import QUICK, noise

import adam_jax
from adam_jax._backends import dispatch
from adam_jax._backends.cpu import kernel
from adam_jax._storage import trees

pytestmark = KERNEL_MARKS

OPTIONS = {"float": {}, "packed": {"storage": "packed"}, "residual": {"rounding": "compensated"}}


@functools.cache
def sound(kind):
    """Returns the group that a real step gives to `dispatch.run`."""
    tx = adam_jax.adamw(0.01, **OPTIONS[kind])
    dtype = jnp.bfloat16 if kind == "residual" else jnp.float32
    params = [jnp.asarray(noise(2, 35, seed=seed, dtype=dtype)) for seed in range(2)]
    with mock.patch.object(dispatch, "run", side_effect=InterruptedError) as run:
        state = tx.init(params)
        with jax.disable_jit(), pytest.raises(InterruptedError):
            adam_jax.step(tx, params, params, state)
    return run.call_args.args[1]


def lowered(backend, group):
    """Returns the lowered program, or the type of the error. A faulty kernel is never run."""
    try:
        return jax.jit(lambda group: dispatch.run(backend, group)).lower(group).as_text()
    except Exception as error:
        return type(error)


def changed(role, change, only=(0, 1)):
    """``role`` is a field of a leaf, or the number of a stored array."""

    def one(leaf):
        if isinstance(role, str):
            return leaf._replace(**{role: change(getattr(leaf, role))})
        stored = (change(x) if i == role else x for i, x in enumerate(leaf.stored))
        return leaf._replace(stored=tuple(stored))

    return lambda group: {
        "leaves": [one(x) if i in only else x for i, x in enumerate(group.leaves)]
    }


def cast(role, dtype, only=(0, 1)):
    return changed(role, lambda x: jax.ShapeDtypeStruct(x.shape, jnp.dtype(dtype)), only)


def numbers(change):
    return lambda group: {"own": group.own._replace(after=tuple(map(change, group.own.after)))}


def huge(group):
    shape = (2**16, 2**16)
    return {"leaves": jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), group.leaves)}


CODES, MU, NU = 0, 0, 1
DAMAGE = {
    "short k": ("float", lambda given: {"scalars": given.scalars[:-1]}),
    "k of two axes": ("float", lambda given: {"scalars": given.scalars[:, None][:, :0]}),
    "bool k": ("float", lambda given: {"scalars": given.scalars > 0}),
    "short numbers": ("packed", numbers(lambda x: x[:1])),
    "scalar numbers": ("packed", numbers(lambda x: x[0])),
    "bool numbers": ("packed", numbers(lambda x: x > 0)),
    "a late id": ("packed", lambda _: {"ids": (0, 2)}),
    "a negative id": ("packed", lambda _: {"ids": (-1, 1)}),
    "too few ids": ("packed", lambda _: {"ids": (0,)}),
    "uint8 codes": ("packed", cast(CODES, "uint8")),
    "int16 codes": ("packed", cast(CODES, "int16")),
    "float codes": ("packed", cast(CODES, "float32")),
    "uint8 codes in the second leaf": ("packed", cast(CODES, "uint8", [1])),
    "a narrow gradient in the second leaf": ("float", cast("grad", "bfloat16", [1])),
    "a float residual": ("residual", cast("residual", "float32")),
    "a bool residual": ("residual", cast("residual", "bool")),
    "a bool gradient": ("float", cast("grad", "bool")),
    "an int4 gradient": ("float", cast("grad", "int4")),
    "a float4 gradient": ("float", cast("grad", "float4_e2m1fn")),
    "an integer moment": ("float", cast(MU, "int32")),
    "a short moment": ("float", changed(NU, lambda x: x[:1], [1])),
    "a short gradient": ("float", changed("grad", lambda x: x[:1], [0])),
    "a scalar weight": ("float", changed("weight", lambda x: x[0, 0])),
    "a transposed moment": ("float", changed(MU, lambda x: x.T)),
    "a moment missing in the second leaf": ("float", changed("stored", lambda x: x[:1], [1])),
    "2^32 weights": ("packed", huge),
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_sound_operands_reach_the_kernel(kind):
    assert "custom_call @adam_jax_" in lowered("kernel", sound(kind))


@pytest.mark.parametrize(("kind", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_other_operands_get_the_plain_path_or_its_error(kind, damage):
    group = dataclasses.replace(sound(kind), **damage(sound(kind)))
    assert lowered("kernel", group) == lowered("xla", group)


def test_numpy_float64_counts_as_the_float32_that_jax_makes_of_it():
    leaves = jax.tree.map(lambda x: np.asarray(x, np.float64), sound("float").leaves)
    group = dataclasses.replace(sound("float"), leaves=leaves)

    def run(backend):
        return jax.jit(lambda: dispatch.run(backend, group)).lower()

    assert "custom_call @adam_jax_" in run("kernel").as_text()
    assert_same(run("kernel").compile(QUICK)(), run("xla").compile(QUICK)())


def test_a_traced_step_that_is_replayed_on_other_operands():
    group = sound("packed")

    def run(own):
        return dispatch.run("kernel", dataclasses.replace(group, own=own))

    replay = jaxpr_as_fun(jax.make_jaxpr(run)(group.own))
    own = jax.tree.leaves(group.own)
    assert adam_jax.which_backend(replay, *own) == "kernel"
    assert adam_jax.which_backend(replay, *(x[:1] for x in own)) == "xla"


def test_a_result_that_is_wider_than_its_buffer_is_never_stored(monkeypatch):
    encode = trees.encode

    def wider(*arguments):
        # Only the kernel's trace is on single numbers.
        return tuple(x if x.ndim else x.astype(jnp.uint32) for x in encode(*arguments))

    monkeypatch.setattr(trees, "encode", wider)
    monkeypatch.setattr(kernel, "_target", kernel._target.__wrapped__)
    assert "custom_call @adam_jax_" not in lowered("kernel", sound("packed"))
