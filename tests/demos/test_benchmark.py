import sys
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import accelerator, harness, llama
from benchmarks import contenders as c

SHAPES = {"w": (32, 64)}


def test_the_default_llama_has_1_1b_weights():
    assert llama.dimensions(1.1e9) == (2048, 22, 32_000)
    for stacked, count in [(False, 201), (True, 12)]:
        leaves = jax.tree.leaves(llama.shapes(stacked=stacked))
        assert (len(leaves), sum(x.size for x in leaves)) == (count, 1_100_048_384)


def test_stacked_and_unrolled_layers_give_one_loss():
    rng = np.random.default_rng(0)
    shapes = llama.shapes(64, 2, 16, stacked=True)
    stacked = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 2, shapes)
    layers = [{name: w[i] for name, w in stacked["layers"].items()} for i in range(2)]
    tokens, loss = rng.integers(16, size=(2, 9)), jax.jit(llama.loss)
    expected = pytest.approx(float(loss(stacked, tokens)), rel=2e-3)
    assert float(loss(stacked | {"layers": layers}, tokens)) == expected
    assert float(loss(stacked | {"layers": layers[::-1]}, tokens)) != expected


def test_a_race_waits_once_for_each_queue():
    log = []

    def call():
        log.append("call")
        return SimpleNamespace(block_until_ready=lambda: log.append("wait"))

    harness.race({"one": call}, rounds=2, least=0, queue=3)
    assert log == ["call", "wait"] + 2 * ["call", "call", "call", "wait"]


def test_every_row_runs_beside_peers_that_do_not_import(tmp_path, monkeypatch, capsys):
    for peer in "torch", "flashoptim_jax":
        (tmp_path / f"{peer}.py").write_text("raise AttributeError('no Triton\\nat all')")
        monkeypatch.delitem(sys.modules, peer, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(accelerator.gc, "collect", lambda: None)
    moved, line = {}, accelerator.line

    def note(name, row, *rest):
        moved[name] = round(row.moved)
        return line(name, row, *rest)

    monkeypatch.setattr(accelerator, "line", note)
    accelerator.main(["odd", "--weights", "1000"])
    rows = {text[:24].strip(): text[24:] for text in capsys.readouterr().out.splitlines()}
    ours = {"float32": 28, "packed": 16, "bf16 packed": 10}
    assert moved == {
        "optax float32": 28,
        "optax bf16": 14,
        **{f"{how} {name}": n for how in ("step", "update") for name, n in ours.items()},
        "step bf16 compensated": 12,
        "step bf16 byte": 10,  # Leaves this small are packed.
        "bandwidth": 16,
    }
    assert rows["optax float32"].split()[1] == "1.00x"
    assert all(float(rows[name].split()[0]) > 0 for name in moved)
    for name in "torch fused float32", "torch fused bfloat16", "flashoptim-jax bf16":
        assert rows[name] == "not run: AttributeError: no Triton"


def test_rows_are_freed_in_turn_and_only_a_peer_may_fail(capsys):
    made, alive = weakref.WeakSet(), []

    def make(result=lambda: None):
        def call():
            return result()

        made.add(call)
        alive.append(len(made))
        return c.Contender(call, 1)

    rows, broken = {accelerator.BASE: make}, {"broken": lambda: make(lambda: 1 / 0)}
    accelerator.table(SHAPES, rows, broken | {"sound": make})
    assert alive == [1, 2, 2]
    *_, failed, last = capsys.readouterr().out.splitlines()
    assert "ZeroDivisionError" in failed and "not run" not in last
    with pytest.raises(ZeroDivisionError):
        accelerator.table(SHAPES, rows | broken)


def test_flashoptim_is_charged_for_its_residual_and_its_cast(monkeypatch):
    def init(params):
        n = params["w"].size
        return [jnp.zeros(n, jnp.int8) for _ in range(3)], jnp.zeros((2, n // 32), jnp.float16)

    tx = SimpleNamespace(init=init, step=lambda params, state, grads: (params, state))
    peer = SimpleNamespace(flash_adamw=lambda *args, **kwargs: tx)
    monkeypatch.setitem(sys.modules, "flashoptim_jax", peer)
    row = accelerator.flashoptim(SHAPES)
    assert row.moved == 20.25
    params, _ = row.call()
    row.call()
    assert params["w"].is_deleted()
