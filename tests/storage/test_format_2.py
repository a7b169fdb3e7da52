"""Format version 2, against a saved checkpoint; and one of a partition from an earlier release.

The files in tests/data must never change. `format_v2` holds `saved_run`'s result.
"""

from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest
from orbax_files import restore
from support import bf16

import adam_jax

DATA = Path(__file__).parents[1] / "data"
W = {name: np.ones((3, 64), np.float32) for name in ("embed", "frozen", "head", "rest")}
W = W | {"block": {"w": np.ones((3, 64), bf16)}}


def decay(count):
    return 0.5 + count / 8


def trainer():
    groups = {
        "embed": {"counts": "row"},
        "frozen": {"frozen": True},
        "head": {"counts": "column", "b2": decay},
        "block": {"storage": "packed", "rounding": "compensated", "counts": "leaf"},
    }
    tx = adam_jax.adam(0.25, b1=0.5, b2=0.75, groups=groups)
    tx = adam_jax.accumulate(tx, 2, weighted=True, dtype="bfloat16", rows={"embed": 1})
    return adam_jax.scale_loss(adam_jax.average_weights(tx, decay), 4.0, growth_interval=2)


def calls(step, params, state, rows):
    """Every gradient is 2 before the loss is scaled, and every weight is 3."""
    for row in rows:
        grads = optax.tree.full_like(W, 2 * adam_jax.loss_scale(state))
        grads["embed"] = adam_jax.Rows(np.array([row]), grads["embed"][:1])
        params, state = step(trainer(), params, grads, state, weight=3)
    return params, state


def saved_run(step):
    return calls(step, W, trainer().init(W), [0, 0, 1])


@pytest.fixture(scope="module")
def restored():
    return restore(DATA / "format_v2", (jax.device_put(W), trainer().init(W)))


def test_the_saved_checkpoint_holds_what_the_page_says(restored):
    scaled = restored[1]
    average = scaled.inner_state.inner_state
    window = average.inner_state
    grouped, *_, compensation = window.inner_opt_state
    assert (scaled.scale, scaled.finite_in_a_row) == (8, 1)
    assert average.total_gain == pytest.approx(1 - decay(0) * decay(1) * decay(2))
    assert (window.mini_step, window.skip_state["total_weight"]) == (1, 3)
    listed = window.skip_state["rows"]["params.embed"]
    assert listed["indices"].tolist() == [1, 3] and listed["values"][:, 0].tolist() == [2, 0]
    assert window.acc_grads["embed"] is window.acc_grads["frozen"] is None
    assert window.acc_grads["rest"].dtype == bf16 and (window.acc_grads["rest"] == 2).all()
    counts = {key: clock["count"].tolist() for key, clock in grouped.counts.items()}
    assert counts == {
        "params.embed": [[1], [0], [0]],
        "params.head": [[1] * 64],
        "params.block.w": 1,
    }
    np.testing.assert_allclose(grouped.counts["params.head"]["b2"][0, 0], [np.log(0.5), 0])
    assert list(grouped.storages["packed"].codes_v1["block"]["w"].shape) == [3, 64]
    assert isinstance(grouped.storages["float"].mu["frozen"], adam_jax.FrozenState)
    assert len(jax.tree.leaves(compensation)) == 1
    nu = {
        name: np.mean(*jax.tree.leaves(x))
        for name, x in adam_jax.moments(scaled)[1].items()
        if name != "frozen"
    }
    assert nu == pytest.approx({"embed": 1 / 3, "head": 2, "rest": 1, "block": 1}, rel=0.03)


def test_the_saved_run_goes_on_like_one_made_today(restored, step):
    for params, state in restored, saved_run(step):
        params, _ = calls(step, *jax.device_get((params, state)), [1])
        got = jax.tree.map(lambda x: np.float32(x).mean(1), params)
        want = dict.fromkeys(("head", "rest"), np.full(3, 0.5)) | {"frozen": np.ones(3)}
        want |= {"embed": np.array([0.75, 0.75, 1]), "block": {"w": np.full(3, 0.5)}}
        chex.assert_trees_all_close(got, want, atol=0.02)


def test_a_partition_that_an_earlier_from_pytorch_made_converts():
    params = dict.fromkeys("abc", jax.numpy.ones(2))
    parts = {"0": adam_jax.adamw(0.1), "1": adam_jax.adamw(0.5), "frozen": optax.set_to_zero()}
    old = optax.partition(parts, {"a": "0", "b": "1", "c": "frozen"})
    state = restore(DATA / "pytorch_0_3_0", old.init(params))
    tx = adam_jax.adamw(0.1, groups={"b": {"learning_rate": 0.5}, "c": {"frozen": True}})
    state = adam_jax.convert_state(state, tx, params)
    assert adam_jax.step_count(state) == 5
    assert jax.tree.leaves(
        jax.tree.map(np.ndarray.tolist, jax.device_get(adam_jax.moments(state)[0]))
    ) == [1, 1, 2, 2]
