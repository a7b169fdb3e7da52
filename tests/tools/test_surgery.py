"""`convert_state` for a changed model or other groups, and `cast_weights`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import STORAGES, assert_same_bits, bf16, gradients, make, make_mesh, noise, trained

import adam_jax
from adam_jax import adam, cast_weights, convert_state

RISING = optax.linear_schedule(0.9, 0.999, 400)
W = {"embed": noise(4, 8), "h": [{"w": noise(4, 8, seed=i)} for i in (1, 2)]}
STACKED = {"embed": W["embed"], "blocks": {"w": np.stack([x["w"] for x in W["h"]])}}


def constant(params, steps):
    return jax.tree.map(lambda x: np.broadcast_to(x, (steps, *x.shape)), params)


def old_run(tx):
    """With a right correction, a constant gradient gives steps as large as the learning rate."""
    return trained(tx, W, constant(W, 300))[1]


def mean_steps(tx, params, state, steps=12):
    new = trained(tx, params, constant(params, steps), state)[0]
    return jax.tree.map(lambda a, b: abs(a - b) / steps / 1e-3, new, params)


GROWN = {"embed": np.tile(W["embed"], (2, 1)), "h": [{"w": np.tile(W["h"][0]["w"], 2)}, W["h"][1]]}
GROWN |= {"head": noise(4, 8, seed=3)}
EDITS = {"rows": {"embed": range(8), "h/0": range(16)}, "reset": "h/1"}


@pytest.mark.parametrize(
    "options", [{}, STORAGES["packed"], {"b2": RISING}], ids=["float", "packed", "schedule"]
)
@pytest.mark.slow
def test_whatever_is_new_steps_by_the_rate_and_not_six_times_it(options):
    tx = adam(1e-3, **options)
    sizes = mean_steps(tx, GROWN, convert_state(old_run(tx), tx, GROWN, **EDITS))
    halves = *np.split(sizes["embed"], 2), *np.split(sizes["h"][0]["w"], 2, 1)
    for x in *halves, sizes["head"], sizes["h"][1]["w"]:
        assert x.mean() == pytest.approx(1, abs=0.08 if "storage" in options else 2e-4)


@pytest.mark.parametrize("name", ["nadamw", "radam", "adopt", "yogi"])
def test_a_new_leaf_moves_as_in_a_fresh_optimizer(name):
    tx = make(name, learning_rate=0.1, clip_value_fn=3.0)
    state = jax.tree.map(lambda x: x + 1000 if x.dtype == np.int32 else x, tx.init({"a": 1.0}))
    params = {"a": np.float32(1), "new": noise(8)}
    grads, state = gradients(params, 9), convert_state(state, tx, params)
    got, want = (trained(tx, params, grads, x)[0] for x in (state, tx.init(params)))
    np.testing.assert_allclose(got["new"], want["new"], rtol=1e-5)


def test_counts_in_init_give_the_shape_to_restore_into():
    state = convert_state(old_run(adam(1e-3)), adam(1e-3), GROWN, **EDITS)
    kinds = {"embed": "row", "h/0": "column", ("h/1", "head"): "leaf"}
    tx = adam(1e-3, groups={key: {"counts": x} for key, x in kinds.items()})
    for same in tx.init(GROWN), convert_state(old_run(adam(1e-3)), tx, GROWN, **EDITS):
        chex.assert_trees_all_equal_shapes_and_dtypes(same, state)
    assert_same_bits(convert_state(state, adam(1e-3), GROWN), state)


def everything(**options):
    inner = adam(1e-3, rounding="compensated", **options)
    inner = adam_jax.average_weights(adam_jax.chain(optax.trace(0.5), inner))
    return adam_jax.accumulate(inner, 2)


@pytest.mark.parametrize("storage", ["bfloat16", "packed"])
def test_stacking_and_unstacking_keep_every_bit_of_every_part(storage):
    tx, (params, stacked) = everything(**STORAGES[storage]), optax.tree.cast((W, STACKED), bf16)
    state = trained(tx, params, jax.tree.map(lambda x: constant(x, 5), params))[1]
    new = convert_state(state, tx, stacked, moved={"h/*": "blocks"})
    chex.assert_trees_all_equal_shapes_and_dtypes(new, tx.init(stacked))
    assert_same_bits(new.acc_grads["blocks"]["w"][1], state.acc_grads["h"][1]["w"])
    assert_same_bits(convert_state(new, tx, params, moved={"blocks": "h/*"}), state)


def test_a_rename_keeps_each_leafs_own_scale():
    tx = adam(storage="packed", groups={"a": {"b1": 0.1, "b2": 0.6}})
    params = {"a": noise(8), "b": noise(8, seed=1)}
    state = tx.update(params, tx.init(params))[1]
    assert len(set(state[0].mu_scale.tolist())) == len(set(state[0].nu_scale.tolist())) == 2
    tx = adam(storage="packed")
    for moved in {"a": "z"}, {"a": "b", "b": "a"}:
        new = convert_state(state, tx, {moved.get(n, n): x for n, x in params.items()}, moved=moved)
        for got, want in zip(adam_jax.moments(new), adam_jax.moments(state), strict=True):
            assert_same_bits(got, {moved.get(name, name): x for name, x in want.items()})
    state = jax.tree.map(
        lambda x: [x["a"], x["b"]] if isinstance(x, dict) else x,
        state,
        is_leaf=lambda x: isinstance(x, dict),
    )
    new = convert_state(state, tx, {"all": noise(2, 8)}, moved={"*": "all"})
    for got, want in zip(adam_jax.moments(new), adam_jax.moments(state), strict=True):
        np.testing.assert_allclose(got["all"], np.stack(want), rtol=0.3)


def test_rows_and_layers_are_picked_and_keep_their_ages():
    tx, state = adam(1e-3), old_run(adam(1e-3))
    params = {
        "embed": W["embed"][[3, 0]],
        "blocks": {"w": np.concatenate([STACKED["blocks"]["w"]] * 2)[:3]},
    }
    new = convert_state(state, tx, params, moved={"h/*": "blocks"}, rows={"embed": [3, 0]})
    mu, was = adam_jax.moments(new)[0], state[0].mu
    assert_same_bits(
        (mu["embed"], mu["blocks"]["w"][0]), (was["embed"][np.array([3, 0])], was["h"][0]["w"])
    )
    assert {k: x["count"].ravel().tolist() for k, x in new[0].counts.items()} == {
        "params.blocks.w": [300, 300, 0]
    }
    back = convert_state(new, tx, W, moved={"blocks": "h/*"}, reset="embed", dropped="h/2")
    assert {k: x["count"] for k, x in back[0].counts.items()} == {
        "params.embed": 0,
    }


def test_between_groups_freezing_and_partitions():
    old = adam(1e-3, groups={"embed": {"b2": 0.9}, "h/0": {"b2": RISING}, "h/1": {"frozen": True}})
    tx = adam(1e-3, b2=0.99, groups={"embed": {"b2": RISING}, "h/1": {"storage": "packed"}})
    with pytest.raises(ValueError, match="old_b2"):
        convert_state(old_run(old), tx, W)
    state = convert_state(old_run(old), tx, W, old_b2={"embed": 0.9})
    sizes = jax.tree.map(np.mean, jax.tree.leaves(mean_steps(tx, W, state)))
    assert sizes == [pytest.approx(1, abs=x) for x in (2e-4, 2e-4, 0.08)]

    parts = {"embed": adam(1e-3), "h": optax.set_to_zero()}
    state = old_run(optax.partition(parts, {name: name for name in W}))
    tx = adam(1e-3, groups={"h": {"frozen": True}})
    assert_same_bits(convert_state(state, tx, W), convert_state(old_run(adam(1e-3)), tx, W))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_changed_leaf_is_sharded_like_its_weight(kind):
    tx, state = adam(1e-3, storage="packed"), old_run(adam(1e-3))
    grown = STACKED | {"embed": GROWN["embed"]}
    edits = {"moved": {"h/*": "blocks"}, "rows": {"embed": range(8)}}
    want = convert_state(state, tx, grown, **edits)
    with jax.set_mesh(make_mesh((2,), ("x",), (kind,))):
        state = jax.tree.map(lambda x: jax.device_put(x, jax.P(*["x"][: x.ndim])), state)
        params = jax.device_put(grown, jax.P(None, "x"))
        new = convert_state(state, tx, params, **edits)
        for x, weight in zip(
            *map(jax.tree.leaves, (new[0].storages["packed"][1], params)), strict=True
        ):
            assert x.sharding.is_equivalent_to(weight.sharding, x.ndim)
    assert_same_bits(new, want)


def test_a_leaf_at_a_time(monkeypatch):
    params, seen = [jnp.ones((64, 65)) for _ in range(16)], []
    state = adam(storage="packed").init(params)

    def noting(x, wait=jax.block_until_ready):
        seen.append(sum(x.nbytes for x in jax.live_arrays() if x.shape == (64, 65)))
        return wait(x)

    monkeypatch.setattr(jax, "block_until_ready", noting)
    convert_state(state, adam(mu_dtype=bf16, nu_dtype=bf16), params)
    # The weights, the old state and the new one have 10 bytes a weight.
    assert len(seen) == 16 and max(seen) / (16 * 64 * 65) < 11


@pytest.mark.parametrize(
    ("params", "edits", "message"),
    [
        ({"wte": W["embed"], "h": W["h"]}, {}, "embed, which would be lost.*moved.*dropped"),
        (GROWN, {}, r"shape \(4, 8\) for .*, which is now .* in rows"),
        (GROWN, EDITS | {"rows": {"embed": range(7), "h/0": range(16)}}, "rows has 7 indices"),
        (W, {"moved": {"wte": "embed"}}, "'wte', which matches no old path"),
        (W, {"moved": {"embed": "h/0/w"}}, "h/0/w, which would be lost: embed also goes"),
        (W, {"moved": {"h/*/*": "blocks"}}, "at most one"),
        (W, {"dropped": "head"}, "dropped='head' matches no weight"),
        (W, {"dropped": "embed"}, "matches only leaves that params still has"),
        (W, {"reset": "head"}, "reset='head' matches no weight"),
        (W, {"rows": {"embed": [0.5]}}, "Pass whole numbers"),
        (W, {"rows": [0]}, "Pass a dict"),
        (
            STACKED | {"blocks": {"w": noise(1, 4, 8)}},
            {"moved": {"h/*": "blocks"}},
            "only 1 layers",
        ),
    ],
)
def test_errors(params, edits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert_state(adam().init(W), adam(), params, **edits)


def test_an_optimizer_with_one_count_cannot_start_a_leaf():
    links = optax.chain(adam_jax.scale_by_moments(), adam_jax.scale_by_bias_correction())
    for tx, message in (optax.adam(0.1), "embed has taken fewer steps"), (links, "scale_by_adam"):
        with pytest.raises(ValueError, match=message):
            convert_state(old_run(adam(1e-3)), tx, W, reset="embed")
        convert_state(tx.init(W), tx, W, reset="embed")


@pytest.mark.parametrize("dtype", [bf16, np.float16])
def test_cast_weights_keeps_what_the_cast_loses(dtype):
    exact = {"w": noise(4, 8), "norm": noise(3), "n": np.int32(1), "far": np.float32([np.inf, 0])}
    tx = adam_jax.accumulate(adam(1e-3, rounding="compensated"), 2)
    params, state = cast_weights(tx, exact, dtype=dtype, mask=adam_jax.mask(exclude="norm"))
    assert_same_bits(params, exact | {name: exact[name].astype(dtype) for name in ("w", "far")})
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    residual, w = optax.tree.get(state, "residual"), np.float32(params["w"])
    unit = 2.0 ** np.floor(np.log2(abs(w))) * float(jnp.finfo(dtype).eps) / 256
    assert (abs(w + residual["w"] * unit - exact["w"]) <= unit).all() and not residual["far"].any()


def test_cast_weights_carries_a_run_over():
    state, tx = old_run(adam(1e-3)), adam(1e-3, rounding="compensated")
    for cast in cast_weights, jax.jit(cast_weights, static_argnums=0):
        _, new = cast(tx, W, state)
        assert_same_bits(new[0], state[0])
        assert new[-1].residual["embed"].any()
    with pytest.raises(ValueError, match="w has values beyond the range of float16"):
        cast_weights(tx, {"w": jnp.float32(1e5)}, dtype="float16")
    with pytest.raises(ValueError, match="dtype='int8'"):
        cast_weights(tx, W, dtype="int8")


def test_dropped_spares_what_is_still_there():
    old = {"w": W["embed"], "h": W["h"]}
    state = adam().update(old, adam().init(old))[1]
    new = convert_state(state, adam(), {"h": W["h"]}, dropped="w")
    assert_same_bits(new[0].mu["h"], state[0].mu["h"])
    new = convert_state(state, adam(), {"h": W["h"]}, moved={"h/0": "h/1", "h/1": "x"}, dropped="w")
    assert_same_bits(adam_jax.moments(new)[0]["h"][1], state[0].mu["h"][0])


def test_a_links_state_follows_its_weight_into_another_partition():
    inner = optax.chain(optax.zero_nans(), adam_jax.rmsprop(0.1, momentum=0.9))
    params = {name: noise(3, seed=i) for i, name in enumerate("abc")}
    state = first = inner.update(params, inner.init(params))[1]
    for labels in "xxy", "xyy", "yxx":
        tx = optax.partition({"x": inner, "y": inner}, dict(zip("abc", labels, strict=True)))
        state = convert_state(state, tx, params)
    state = convert_state(state, tx, params, moved={"a": "c", "c": "a"})
    assert_same_bits(convert_state(state, inner, params, moved={"a": "c", "c": "a"}), first)


def test_counts_on_any_axes():
    state = convert_state(old_run(adam(1e-3)), adam(counts="row"), W)
    state = convert_state(state, adam(counts="row"), STACKED, moved={"h/*": "blocks"})
    chex.assert_trees_all_equal_shapes(state, adam(counts="row").init(STACKED))
    wider = STACKED | {"blocks": {"w": noise(2, 6, 8)}}
    state = convert_state(state, adam(), wider, rows={"blocks": range(6)})
    chex.assert_trees_all_equal_shapes(state, adam(groups={"blocks": {"counts": (1,)}}).init(wider))


def test_a_schedule_free_run_keeps_its_average():
    tx, exact = adam_jax.schedule_free_adamw(rounding="compensated"), jnp.float32([1 + 2**-9])
    w, state = cast_weights(tx, exact)
    assert state.z == exact and state.base_optimizer_state[-1].residual == 64
    with pytest.raises(ValueError, match=r"b1=0.5 would change .* b1=0.9"):
        convert_state(state._replace(step_count=5), adam_jax.schedule_free_adamw(b1=0.5), w)
