"""Parameter groups. A leaf has to move as it would alone, in an optimizer of its settings."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from kernels import assert_same_step, needs_kernel, stepping
from support import COLLECTIVE, assert_same_bits, bf16, gradients, make_mesh, noise, trained, wide

import adam_jax
from adam_jax import FrozenState, Rows, adam, adamw, mask

W = {"embed": noise(6, 4), "encoder": {"w": noise(4, 4)}, "head": {"b": noise(4), "w": noise(4, 5)}}
G = gradients(W, 5)
RISING = optax.linear_schedule(0.5, 0.95, 8)
FROZEN = {"encoder": {"frozen": True}}
CLIP = adam_jax.clip_by_global_norm(1.0)


def moves(name, key, steps=5, **settings):
    """Returns how far the float64 reference moves a leaf, whose decay is left out."""
    return reference.run(name, key(G)[:steps], **settings).update.sum(0)


@pytest.mark.parametrize(
    ("name", "by_update"), [("adam", False), ("nadam", True), ("amsgrad", False), ("adan", True)]
)
def test_each_leaf_follows_the_first_group_that_matches(name, by_update):
    groups = {
        "embed": {"lr_scale": 10, "eps": 0.1},
        "head/b": {"learning_rate": RISING, "b1": 0.5},
        mask(include=["head", "embed"], min_rank=2): {"b2": RISING, "bias_correction": False},
    }
    tx = getattr(adam_jax, name)(0.01, b2=0.9, groups=groups)
    params, state = trained(tx, W, G, by_update=by_update)
    assert jax.tree.structure(state) == jax.tree.structure(getattr(optax, name)(0.01).init(W))
    for key, settings in [
        (lambda x: x["embed"], {"learning_rate": 0.1, "eps": 0.1}),
        (lambda x: x["head"]["b"], groups["head/b"]),
        (lambda x: x["head"]["w"], {"b2": RISING, "bias_correction": False}),
        (lambda x: x["encoder"]["w"], {}),
    ]:
        want = moves(name, key, **{"learning_rate": 0.01, "b2": 0.9} | settings)
        np.testing.assert_allclose(key(params) - key(W), want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "own"),
    [
        (functools.partial(adamw, b2=RISING), {"b2": 0.9, "weight_decay": RISING}),
        (functools.partial(adamw, b1=RISING), {"b2": RISING, "independent_decay": True}),
        (functools.partial(adam_jax.rmsprop, momentum=0.9), {"momentum": 0.5, "decay": RISING}),
        (adam_jax.rmsprop, {"initial_scale": 2.0, "cautious": True}),
        (adam_jax.lamb, {"weight_decay": 0.5}),
        (adam_jax.schedule_free_adamw, {"learning_rate": 0.2, "b2": 0.9, "weight_decay": 0.3}),
    ],
)
def test_a_group_is_an_optimizer_of_its_own(make, own):
    tx = make(learning_rate=0.1, groups={"head": own, **FROZEN})
    got = trained(tx, W, G)[0]
    alone = {"embed": make(learning_rate=0.1), "head": make(**{"learning_rate": 0.1} | own)}
    apart = optax.partition(alone | {"encoder": optax.set_to_zero()}, {key: key for key in W})
    chex.assert_trees_all_close(got, trained(apart, W, G)[0], rtol=1e-5, atol=1e-6)
    assert_same_bits(got["encoder"], W["encoder"])


@pytest.mark.parametrize("by_update", [False, True])
def test_storages_and_roundings_side_by_side(by_update):
    params = {name: np.ones(2048, bf16) for name in ("exact", "half", "idle", "kept", "rest")}
    groups = {
        "exact": {"storage": "float", "rounding": "nearest"},
        "half": {"storage": "float", "mu_dtype": bf16, "lr_scale": 2},
        "idle": {"frozen": True},
        "kept": {"rounding": "compensated", "b1": 0.5},
    }
    tx = adam_jax.chain(adam(2e-3, storage="packed", groups=groups), optax.scale(0.5))
    grads = jax.tree.map(lambda x: np.ones((8, *x.shape), bf16), params)
    params, state = trained(tx, params, grads, by_update=by_update)
    moved = {name: 1 - wide(x).mean() for name, x in params.items()}
    want = {"exact": 0, "half": 0.016, "idle": 0, "kept": 0.008, "rest": 0.008}
    assert moved == pytest.approx(want, rel=0.1)
    assert len(np.unique(wide(params["kept"]))) < len(np.unique(wide(params["rest"])))
    sizes = sorted(x.dtype.itemsize for x in jax.tree.leaves(state) if x.size == 2048)
    assert sizes == [1, 2, 2, 2, 4, 4, 4]
    mu, nu = adam_jax.moments(state)
    assert isinstance(nu["idle"], FrozenState) and adam_jax.step_count(state) == 8
    means = {name: x.mean() for name, x in mu.items() if name != "idle"}
    assert means == pytest.approx(dict.fromkeys(means, 1 - 0.9**8) | {"kept": 1}, rel=0.03)
    assert adam_jax.learning_rate(tx, state) == pytest.approx(1e-3)
    assert adam_jax.learning_rate(tx, state, group="half") == pytest.approx(2e-3)
    assert adam_jax.learning_rate(tx, state, group="idle") == 0


STACK = {"a": noise(3, 8, 64), "b": noise(3, 8, 64, seed=1)}
LAYERS = np.float32([0, 0.5, 2]).reshape(3, 1, 1)


@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (adamw, LAYERS),
        (adamw, np.arange(64)),
        (adam_jax.lamb, LAYERS),
        (adam_jax.schedule_free_adamw, lambda count: LAYERS),
    ],
    ids=["layers", "columns", "lamb", "a schedule"],
)
def test_lr_scale_broadcasts(make, scale):
    params = dict.fromkeys("ab", STACK["a"])
    tx = make(0.1, weight_decay=0.3, groups={"a": {"lr_scale": scale}})
    new = trained(tx, params, gradients(params, 1))[0]
    want = (new["b"] - params["b"]) * (scale(0) if callable(scale) else scale)
    np.testing.assert_allclose(new["a"] - params["a"], want, rtol=1e-4, atol=2e-5)


@needs_kernel
@pytest.mark.parametrize("counts", ["leaf", "row"])
def test_the_kernel_runs_groups(counts):
    params = [x.astype(bf16) for x in (*STACK.values(), STACK["a"])]
    groups = {"0": {"lr_scale": LAYERS}, "1": {"counts": counts}}
    txs = [adamw(0.01, storage="packed", groups=groups, backend=x) for x in ("kernel", "xla")]
    state = jax.tree.map(lambda x: x + 3 if x.dtype == np.int32 else x, txs[0].init(params))
    state[0].counts["params.1"]["count"] -= 2
    lowered = [jax.jit(stepping(tx)).lower(params, params, state) for tx in txs]
    assert lowered[0].as_text().count("custom_call @adam_jax_") == 3
    assert_same_step(*(x.compile()(params, params, state) for x in lowered), params, 0.02)


def test_scaled_layers_keep_their_own_random_bits():
    w = {"a": jnp.ones((3, 256), bf16)}
    plain, scaled = (adam(1e-3, groups={"a": {"lr_scale": x}}) for x in (1, np.ones((3, 1))))
    assert_same_bits(*(adam_jax.step(tx, w, w, tx.init(w)) for tx in (plain, scaled)))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(kind):
    params = {name: noise(4, 8, 64) for name in "abcd"}
    groups = {
        "a": {"lr_scale": np.arange(4).reshape(4, 1, 1)},
        "b": {"storage": "packed", "counts": "leaf"},
        "c": {"counts": "column"},
    }
    tx = adamw(0.1, groups=groups)
    want = adam_jax.step(tx, params, params, tx.init(params))[0]
    with jax.set_mesh(make_mesh((4,), ("x",), (kind,))):
        params = jax.device_put(params, jax.P("x"))
        args = params, params, jax.jit(tx.init)(params)
        compiled = jax.jit(stepping(tx)).lower(*args).compile()
        assert not COLLECTIVE.search(compiled.as_text())
        chex.assert_trees_all_close(jax.device_get(compiled(*args)[0]), want, atol=1e-6)


def test_rows_in_groups():
    groups = {"embed": {"storage": "float", "lr_scale": np.arange(6)[:, None]}, **FROZEN}
    tx = adam_jax.chain(CLIP, adam(0.1, storage="packed", groups=groups))
    rows = Rows(np.array([4, 1, 4]), np.ones((3, 4), np.float32))
    grads = {"embed": rows, "encoder": {"w": Rows(np.array([0]), noise(1, 4))}, "head": W["head"]}
    params, _ = jax.jit(stepping(tx))(W, grads, tx.init(W))
    np.testing.assert_allclose((W["embed"] - params["embed"])[:, 0], [0, 0.1, 0, 0, 0.4, 0], 1e-4)
    assert_same_bits(params["encoder"], W["encoder"])


@pytest.mark.parametrize(
    "options", [{}, {"storage": "packed"}, {"b2": RISING}], ids=["float", "packed", "schedule"]
)
def test_a_row_that_is_first_seen_late_steps_by_one_rate(options):
    tx, table = adam(0.1, counts="row", **options), np.zeros((3, 512), np.float32)
    early = Rows(np.zeros((2000, 1), int), np.ones((2000, 1, 512), np.float32))
    _, state = trained(tx, table, early)
    late = Rows(np.ones((2000, 1), int), early.values)
    late = Rows(np.where(np.arange(2000)[:, None] < 3, late.indices, -1), late.values)
    table, state = trained(tx, table, late, state)
    assert table.mean(1) == pytest.approx([0, -0.3, 0], rel=0.05 if "storage" in options else 1e-5)
    assert optax.tree.get(state, "counts")["params"]["count"].ravel().tolist() == [2000, 3, 0]


def test_a_leafs_own_count_stands_still_without_a_gradient():
    tx, ones = adam(0.1, counts="leaf"), {"a": jnp.ones(2), "b": jnp.ones(2)}
    state = tx.init(ones)
    for _ in range(3):
        _, state = tx.update(ones | {"b": None}, state)
    np.testing.assert_allclose(tx.update(ones, state)[0]["b"], -0.1, rtol=1e-5)


@pytest.mark.parametrize("by_update", [False, True])
@pytest.mark.parametrize("clip", [CLIP, optax.clip_by_global_norm(1.0)], ids=["ours", "optax"])
@pytest.mark.slow
def test_a_frozen_leaf_costs_no_state_and_its_gradient_counts_for_nothing(clip, by_update):
    def wrapped(**groups):
        tx = adam_jax.chain(clip, adamw(0.1, eps=0.1, **groups))
        return adam_jax.skip_bad_steps(adam_jax.accumulate(adam_jax.average_weights(tx), 2))

    spoiled = G | {"encoder": {"w": G["encoder"]["w"] * np.nan}}
    params, state = trained(wrapped(groups=FROZEN), W, spoiled, by_update=by_update)
    want, less = trained(wrapped(), *({k: x[k] for k in ("embed", "head")} for x in (W, G)))
    chex.assert_trees_all_close(params, want | {"encoder": W["encoder"]}, rtol=1e-5, atol=1e-6)
    chex.assert_trees_all_close(jax.tree.leaves(state), jax.tree.leaves(less), rtol=1e-5, atol=1e-6)
    assert_same_bits(adam_jax.averaged_weights(state, params)["encoder"], W["encoder"])


def test_a_frozen_gradient_does_not_reach_a_nested_link():
    injected = adam_jax.inject_hyperparams(adam_jax.clip_by_global_norm)(1.0)
    grads = W | {"encoder": {"w": W["encoder"]["w"] * np.nan}}
    txs = [
        adam_jax.chain(x, adam(eps=1.0, groups=FROZEN))
        for x in (CLIP, injected, adam_jax.chain(CLIP))
    ]
    chex.assert_trees_all_close(*(tx.update(grads, tx.init(W))[0] for tx in txs), rtol=1e-6)


def test_a_key_that_may_read_dtypes_needs_the_weights():
    tx = adam(groups={lambda w: jax.tree.map(lambda x: x.dtype == np.float32, w): {"lr_scale": 2}})
    with pytest.raises(ValueError, match="params is None"):
        tx.update(W, tx.init(W))


def test_a_frozen_leaf_in_a_chain_of_links_and_without_params():
    links = adam_jax.scale_by_adam(groups=FROZEN), optax.add_decayed_weights(1.0), optax.scale(-0.1)
    for by_update in False, True:
        params, _ = trained(adam_jax.chain(*links), W, G, by_update=by_update)
        assert_same_bits(params["encoder"], W["encoder"])
    mixed = adam(0.1, groups=FROZEN | {"embed": {"storage": "packed"}})
    for tx in mixed, adam_jax.accumulate(mixed, 1):
        updates, _ = tx.update(W | {"embed": None}, tx.init(W))
        assert jax.tree.structure(updates) == jax.tree.structure(W)
        assert not (updates["encoder"]["w"].any() or updates["embed"].any())


@pytest.mark.parametrize("every", [1, 2])
def test_the_gradient_of_a_frozen_leaf_is_not_computed(every):
    tx, w = adam_jax.chain(CLIP, adam(groups=FROZEN), optax.scale(0.5)), optax.tree.cast(W, bf16)
    tx = adam_jax.skip_bad_steps(adam_jax.accumulate(tx, every) if every > 1 else tx)

    def train(params, state):
        grads = jax.grad(lambda p: jnp.sin(p["encoder"]["w"]).sum() + p["embed"].sum())(params)
        return adam_jax.step(tx, params, grads, state)

    assert "cosine" not in jax.jit(train).lower(w, tx.init(w)).compile().as_text()


def test_among_optaxs_tools():
    groups = {"embed": {"storage": "packed", "counts": "row"}, "head": {"lr_scale": 0}}
    tx = adam(0.1, groups=groups)
    state = optax.tree_map_params(tx, lambda _: 1, tx.init(W), transform_non_params=lambda _: 0)
    assert state[0].counts == 0 and state[0].storages["packed"].codes_v1["embed"] == 1
    labels = {"embed": "ours", "head": "theirs", "encoder": "ours"}
    split = optax.partition({"ours": tx, "theirs": optax.set_to_zero()}, labels)
    for wrapped in split, optax.inject_hyperparams(adam)(0.1, groups=groups):
        updates, _ = wrapped.update(W, wrapped.init(W), W)
        assert updates["encoder"]["w"].all() and not updates["head"]["w"].any()


def test_tree_map_params_passes_frozen_leaves_by():
    def is_gap(x):
        return x is None or isinstance(x, optax.MaskedNode)

    tx = adam_jax.accumulate(adam(groups=FROZEN | {"embed": {"storage": "packed"}}), 2)
    state = tx.init(W)
    mapped = optax.tree_map_params(tx, lambda x, w: x if is_gap(x) else w, state, W, is_leaf=is_gap)
    chex.assert_trees_all_equal_shapes(mapped, state)


def test_equal_groups_share_a_compilation_unless_their_order_differs():
    one, other = ("head/b", {"lr_scale": 2}), (mask(min_rank=1), {"lr_scale": 3})
    for make in adam, adam_jax.inject_hyperparams(adam):
        same, turned = (
            [make(groups=dict(x)), make(groups=dict(x))] for x in ([one, other], [other, one])
        )
        assert same[0] == same[1] and hash(same[0]) == hash(same[1]) and same[0] != turned[0]


def test_a_sweep_over_a_groups_numbers():
    def first_step(scale):
        tx = adam(0.1, groups={"embed": {"lr_scale": scale}})
        return jnp.abs(tx.update(W, tx.init(W))[0]["embed"]).mean()

    np.testing.assert_allclose(jax.vmap(first_step)(jnp.array([1.0, 3.0])), [0.1, 0.3], rtol=1e-5)
    assert jax.grad(first_step)(2.0) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"decoder": {}}, "'decoder' matches no weight.*embed, encoder/w"),
        ({mask(min_rank=3): {}}, r"mask\(min_rank=3\) gets no weight. Correct it"),
        ({"head": {}, "head/b": {}}, "'head/b' gets no weight. The first match wins"),
        ({"head": {"lr": 1}}, "'head' sets 'lr'.*lr_scale"),
        ({"head": {"b2": 1.5}}, "In the group 'head': b2=1.5 is out of range"),
        ({"head": {"b1": 0.99, "storage": "packed"}}, "In the group 'head': b1=0.99"),
        ({"head": {"lr_scale": [1, -1]}}, r"lr_scale=\[1, -1\] is out of range"),
        ({"head": {"lr_scale": np.ones((4, 1))}}, r"\(4, 1\).*\['head'\]\['b'\] of shape \(4,\)"),
        ({"head": {"counts": True}}, "counts=True is not known"),
        ({"head": 10}, "'head' is given 10"),
        ({3: {}}, "key=3 is no pattern"),
        (["head"], r"groups=\['head'\] is not understood"),
    ],
)
def test_errors(groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adam(groups=groups).init(W)


def test_the_state_of_other_groups_is_refused():
    packed = {"storage": "packed"}
    kinds = [{}, FROZEN, {"embed": packed}, {"head": packed}, {"head": packed | {"counts": "row"}}]
    txs = [adam(groups=groups) for groups in kinds]
    for i, tx in enumerate(txs):
        # Counts that an optimizer did not ask for are those of a changed model.
        for other in txs[:i] + txs[i + 1 : 4 + (i != 3)]:
            with pytest.raises(ValueError, match="convert_state"):
                tx.update(W, other.init(W))


def test_the_summary_of_a_partition_shows_only_our_leaves():
    def labels(params):
        return jax.tree.map(lambda x: "ours" if x else "theirs", mask(include="head")(params))

    tx = optax.partition({"ours": adam(), "theirs": optax.sgd(0.1, 0.9)}, labels)
    lines = adam_jax.summary(tx, W).splitlines()
    assert (lines[0], lines[2]) == ("all: 2 leaves, 24 weights, 192 B of state", "  head/b, head/w")


def test_the_summary():
    shapes = {"embed": (1000, 500), "layers": [{"w": (500, 2000)}] * 3, "norm": (500,)}
    params = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x, bf16), shapes, is_leaf=lambda x: type(x) is tuple
    )
    groups = {"embed": {"storage": "float", "lr_scale": 10}, "norm": {"frozen": True}}
    tx = adam_jax.accumulate(adamw(RISING, storage="packed", groups=groups), 4, dtype=bf16)
    lines = adam_jax.summary(tx, params).splitlines()
    assert lines[::3] == [
        "'embed': 1 leaf, 500,000 weights, 5 MB of state",
        "'norm': 1 leaf, 500 weights, 0 B of state",
        "the rest: 3 leaves, 3,000,000 weights, 12 MB of state",
        "in all: 3,500,500 weights in 7.001 MB, and 17 MB of state",
    ]
    assert lines[1].startswith("  learning_rate=schedule, lr_scale=10, b1=0.9,")
    assert "storage=float" in lines[1] and "storage=packed" in lines[7]
    assert lines[8] == "  layers/*/w (3)"
