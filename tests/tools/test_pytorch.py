import copy
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import noise

import adam_jax
from adam_jax import chain, from_pytorch, to_pytorch

SHAPES = {"conv.weight": (2, 3, 4, 5), "fc.weight": (3, 3), "fc.bias": (3,)}
NAMES = {"conv.weight": "conv/kernel", "fc.weight": "fc/kernel", "fc.bias": "fc/bias"}
AXES = {"conv.weight": (2, 3, 1, 0), "fc.weight": (1, 0)}
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3}


def here(tensors):
    x = {name: jnp.asarray(np.transpose(t, AXES.get(name))) for name, t in tensors.items()}
    conv, fc = {"kernel": x["conv.weight"]}, {"kernel": x["fc.weight"], "bias": x["fc.bias"]}
    return {"conv": conv, "fc": fc}


def grad(t):
    """They shrink, so that AMSGrad's maximum matters."""
    return {name: noise(*shape, seed=t) * 0.8**t for name, shape in SHAPES.items()}


class Torch:
    def __init__(self, kind="AdamW", bias=None, named=False, **options):
        self.torch = torch = pytest.importorskip("torch")
        self.weights = {name: torch.tensor(x, requires_grad=True) for name, x in grad(0).items()}
        listed = list(self.weights.items() if named else self.weights.values())
        groups = listed if bias is None else [{"params": listed[:2]}, {"params": listed[2:]} | bias]
        self.optimizer = getattr(torch.optim, kind)(groups, **SETTINGS | options)

    def run(self, steps):
        for t in steps:
            for name, g in grad(t).items():
                self.weights[name].grad = self.torch.tensor(g)
            self.optimizer.step()
        return here({name: x.detach().numpy().copy() for name, x in self.weights.items()})


def run(step, tx, params, state, steps):
    for t in steps:
        params, state = step(tx, params, here(grad(t)), state)
    return params, state


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "Adam"},
        {"kind": "Adam", "weight_decay": 0.1, "maximize": True, "bias": {"weight_decay": 0}},
        {"kind": "Adam", "amsgrad": True, "named": True},
        {"weight_decay": 0.1, "bias": {"weight_decay": 0}},
        {"weight_decay": 0.1, "amsgrad": True},
        {"kind": "Adam", "weight_decay": 0.1, "maximize": True, "bias": {"lr": 0.03}},
        {"weight_decay": 0.1, "bias": {"lr": 0.03, "weight_decay": 0.2}},
    ],
    ids=str,
)
def test_a_run_moves_from_pytorch_and_back(step, options):
    peer = Torch(**options)
    params = peer.run(range(5))
    names = dict(reversed(NAMES.items())) if options.get("named") else NAMES
    tx, state = from_pytorch(peer.optimizer.state_dict(), params, names, AXES)
    params, state = run(step, tx, params, state, range(5, 25))
    chex.assert_trees_all_close(params, peer.run(range(5, 25)), atol=1e-5, rtol=0)

    back = Torch(**options | {"lr": 9.0, "betas": (0.1, 0.1), "eps": 1.0})
    for name, x in peer.weights.items():
        back.weights[name].data.copy_(x)
    saved = to_pytorch(tx, state, params, back.optimizer, names, AXES, tensor=peer.torch.from_numpy)
    back.optimizer.load_state_dict(saved)
    chex.assert_trees_all_close(back.run(range(20)), peer.run(range(20)), atol=1e-5, rtol=0)


BY_RANK = adam_jax.mask(min_rank=2)
ADAMW = adam_jax.adamw(0.02, weight_decay=0.1)
INDEPENDENT = adam_jax.adamw(0.02, weight_decay=0.004, mask=BY_RANK, independent_decay=True)
OURS = {
    "independent decay": (INDEPENDENT, {}),
    "schedule": (chain(ADAMW, optax.scale_by_schedule(lambda t: jnp.where(t < 5, 1, 0.25))), {}),
    "a factor for some": (chain(INDEPENDENT, optax.masked(optax.scale(0.25), BY_RANK)), {}),
    "rounded": (adam_jax.round_weights(chain(optax.clip(9.0), ADAMW, optax.scale(0.5))), {}),
    "penalty and maximize": (
        chain(optax.scale(-1), optax.add_decayed_weights(0.5, BY_RANK), adam_jax.adam(0.02)),
        {"kind": "Adam", "weight_decay": 0.5, "maximize": True, "bias": {"weight_decay": 0}},
    ),
    "into Adam": (optax.chain(optax.clip(9.0), ADAMW), {"kind": "Adam", "weight_decay": 0.5}),
    "hidden links": (
        optax.chain(optax.scale(-1), optax.add_decayed_weights(0.5), adam_jax.adam(0.02)),
        {"kind": "Adam", "weight_decay": 0.5, "maximize": True},
    ),
    "two masks": (
        optax.chain(
            optax.masked(ADAMW, BY_RANK),
            optax.masked(adam_jax.adam(0.01), adam_jax.mask(include="bias")),
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", OURS)
def test_our_own_run_moves_to_pytorch(step, name):
    tx, options = OURS[name]
    peer = Torch(**{"bias": {}} | options)
    params = peer.run([])
    params, state = run(step, tx, params, tx.init(params), range(5))
    for name, path in NAMES.items():
        x = params[path.split("/")[0]][path.split("/")[1]]
        peer.weights[name].data.copy_(
            peer.torch.tensor(np.transpose(x, np.argsort(AXES.get(name, 0))))
        )
    saved = to_pytorch(tx, state, params, peer.optimizer, NAMES, AXES, tensor=peer.torch.from_numpy)
    peer.optimizer.load_state_dict(saved)
    want = peer.run(range(5, 25))
    chex.assert_trees_all_close(
        run(step, tx, params, state, range(5, 25))[0], want, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "tx"),
    [
        ("AdamW", adam_jax.adamw(weight_decay=1e-2)),
        ("Adamax", adam_jax.adamax()),
        ("RAdam", adam_jax.radam()),
        ("RMSprop", adam_jax.rmsprop(1e-2, decay=0.99, eps_in_sqrt=False)),
    ],
)
def test_the_twins_of_pytorchs_defaults(step, kind, tx):
    peer = Torch()
    peer.optimizer = getattr(peer.torch.optim, kind)(peer.weights.values())
    params = peer.run([])
    got, _ = run(step, tx, params, tx.init(params), range(20))
    chex.assert_trees_all_close(got, peer.run(range(20)), atol=1e-5, rtol=0)


def test_bfloat16_tensors():
    torch = pytest.importorskip("torch")
    w = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    w.grad, optimizer = torch.ones_like(w), torch.optim.AdamW([w], betas=(0.5, 0.75))
    optimizer.step()
    _, state = from_pytorch(optimizer.state_dict(), {"w": jnp.ones(2, "bfloat16")}, ["w"])
    assert [x["w"].tolist() for x in adam_jax.moments(state)] == [[0.5, 0.5], [0.25, 0.25]]


PARAMS = {"b": jnp.ones(3), "n": jnp.array(1), "w": jnp.ones((2, 3))}
SAVED = {
    "state": {
        0: {"step": 5, "exp_avg": noise(3, 2), "exp_avg_sq": 1 + noise(3, 2) ** 2},
        1: {"step": 5, "exp_avg": noise(3), "exp_avg_sq": 1 + noise(3) ** 2},
    },
    "param_groups": [SETTINGS | {"weight_decay": 0, "amsgrad": False, "params": [0, 1]}],
}


def test_round_trip_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    tx, state = from_pytorch(SAVED, PARAMS, ["w", "b"], "w")
    assert jax.tree.structure(state) == jax.tree.structure(optax.adam(1.0).init(PARAMS))
    np.testing.assert_array_equal(adam_jax.moments(state)[0]["w"], noise(3, 2).T)
    for given in tx, None:
        chex.assert_trees_all_equal(to_pytorch(given, state, PARAMS, SAVED, ["w", "b"], "w"), SAVED)


def test_options_give_packed_storage_and_a_schedule_that_carries_on():
    options = {"storage": "packed", "learning_rate": optax.linear_schedule(1.0, 0.0, 10)}
    tx, state = from_pytorch(SAVED, PARAMS, ["w", "b"], ["w"], **options)
    assert isinstance(state[0], adam_jax.PackedState)
    back = to_pytorch(tx, state, PARAMS, SAVED, ["w", "b"], ["w"])
    assert back["param_groups"][0]["lr"] == 0.5
    chex.assert_trees_all_close(back["state"], SAVED["state"], rtol=0.25, atol=0.1)


def test_a_fresh_optimizer_and_a_frozen_parameter():
    tx, state = from_pytorch(SAVED | {"state": {}}, PARAMS, ["w", "b"], ["w"])
    chex.assert_trees_all_equal(state, tx.init(PARAMS))
    saved = SAVED | {"state": {1: SAVED["state"][1]}}
    _, state = from_pytorch(saved, {"b": PARAMS["b"]}, {"w": None, "b": "b"})
    np.testing.assert_array_equal(adam_jax.moments(state)[0]["b"], noise(3))


def group(saved):
    return saved["param_groups"][0]


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda s: s["state"][1].pop("step"), {}, r"no step for b \(parameter 1\)"),
        (lambda s: s["state"][0].pop("exp_avg_sq"), {}, "no exp_avg_sq for w"),
        (lambda s: group(s).update(amsgrad=True), {}, "no max_exp_avg_sq for b"),
        (lambda s: s["state"].update({7: {}}), {}, "state for 7, which no group lists"),
        (lambda s: group(s)["params"].append(2), {}, "leaves parameter 2"),
        (lambda s: group(s).update(param_names=["w", "bias"]), {}, "lacks the optimizer's bias"),
        (None, {"lr_factor": 0.5}, "lr_factor=0.5 takes a schedule"),
        (lambda s: group(s).update(weight_decay=0.1), {}, "Pass decoupled=True"),
        (lambda s: group(s).pop("amsgrad"), {}, "no state_dict of Adam or AdamW"),
        (lambda s: group(s).update(param_names=["w", "w"]), {}, "calls two parameters w"),
        (None, {"learning_rate": [0.1, 0.2]}, "2 entries for 1 groups"),
        (None, {"transposed": ()}, r"exp_avg of w .* \(3, 2\), but w needs \(2, 3\)"),
        (None, {"transposed": ["W"]}, "transposed has W"),
        (None, {"transposed": {"w": (0, 0)}}, r"gives w the axes \(0, 0\)"),
        (None, {"names": ["w"]}, "no entry for b"),
        (None, {"names": ["w", "c"]}, "no float leaf c.*no name yet: b"),
        (None, {"names": {"w": "w", "b": "w"}}, "leads to w twice"),
        (None, {"params": PARAMS | {"b": jnp.ones(3, complex)}}, "b is complex"),
        (None, {"b1": optax.constant_schedule(0.9)}, "b1 is a schedule"),
    ],
)
def test_errors_name_the_entry(change, arguments, message):
    saved = copy.deepcopy(SAVED)
    if change:
        change(saved)
    with pytest.raises(ValueError, match=message):
        from_pytorch(
            saved, **{"params": PARAMS, "names": ["w", "b"], "transposed": ["w"]} | arguments
        )


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (adam_jax.nadam(), "Nesterov"),
        (adam_jax.amsgrad(), 'convention="pytorch"'),
        (adam_jax.adam(eps_root=1e-8), "has eps_root"),
        (adam_jax.adamw(mask=adam_jax.mask(min_rank=2)), "w and b are in one PyTorch group"),
        (optax.adam(0.1), "Pass tx=None"),
        (adam_jax.inject_hyperparams(adam_jax.adam)(), "Pass tx=None"),
        (optax.sgd(0.1), "no moments for w, b"),
        (optax.chain(ADAMW, optax.scale(0.5)), "Cannot tell by how much.*adam_jax.chain"),
        (optax.chain(ADAMW, optax.scale_by_schedule(lambda _: 0.5)), "Cannot tell by how much"),
        (chain(ADAMW, adam_jax.scale_by_step_size(0.5)), "learning rate -0.01"),
        (optax.chain(ADAMW, optax.ema(0.9)), r"no setting for the link at state\[1\] \(Ema"),
        (optax.chain(optax.trace(0.9), ADAMW), r"no setting for the link at state\[0\]"),
        (optax.chain(optax.add_noise(0.1, 0.5, key=0), ADAMW), "no setting for.*AddNoiseState"),
        (chain(ADAMW, optax.clip(0.01)), r"no setting for the link at state\[1\]"),
        (chain(ADAMW, optax.add_decayed_weights(-0.1)), r"no setting for the link at state\[1\]"),
        (chain(optax.scale(0.5), optax.clip(1.0), ADAMW), r"no setting for the link at state\[0\]"),
        (optax.contrib.mechanize(ADAMW), "no setting for.*MechanicState"),
        (chain(optax.add_decayed_weights(0.5), ADAMW), "penalty is 0.5 in tx and 0 in like"),
        (chain(optax.scale(-1), ADAMW), "maximize is 1 in tx and 0 in like"),
        (chain(ADAMW, ADAMW), "two sets of moments"),
    ],
)
def test_what_pytorch_cannot_continue(tx, message):
    with pytest.raises(ValueError, match=message):
        to_pytorch(tx, tx.init(PARAMS), PARAMS, SAVED, ["w", "b"], ["w"])


@pytest.mark.parametrize(
    "tx",
    [
        adam_jax.adabelief(),
        adam_jax.adamax(storage="packed"),
        adam_jax.adopt(storage="packed"),
        adam_jax.rmsprop(centered=True, bias_correction=True),
        adam_jax.adam(b1=optax.constant_schedule(0.9)),
        optax.amsgrad(0.1),
    ],
)
def test_without_tx_the_state_has_to_be_adams(tx):
    with pytest.raises(ValueError, match="not the state of PyTorch's Adam"):
        to_pytorch(None, tx.init(PARAMS), PARAMS, SAVED, ["w", "b"], ["w"])


@pytest.mark.parametrize(
    ("tx", "settings", "message"),
    [
        (None, {"amsgrad": True}, "amsgrad=True for w, b"),
        (adam_jax.adam(), {"maximize": True}, "maximize is 0 in tx and 1 in like"),
        (adam_jax.adam(), {"weight_decay": 0.5, "decoupled_weight_decay": False}, "0.5 in like"),
    ],
)
def test_like_cannot_ask_for_what_the_run_lacks(tx, settings, message):
    like = SAVED | {"param_groups": [group(SAVED) | settings]}
    with pytest.raises(ValueError, match=message):
        to_pytorch(tx, adam_jax.adam().init(PARAMS), PARAMS, like, ["w", "b"], ["w"])


def test_moments_are_written_only_in_shapes_that_like_confirms():
    tx, state = from_pytorch(SAVED, PARAMS, ["w", "b"], ["w"])
    for names, transposed in (["b", "w"], ["w"]), (["w", "b"], []):
        with pytest.raises(ValueError, match=r"has shape \(3, 2\), but . needs"):
            to_pytorch(tx, state, PARAMS, SAVED, names, transposed)
    fresh = SAVED | {"state": {}}
    with pytest.raises(ValueError, match=r"no state for w, b.*optimizer itself"):
        to_pytorch(tx, state, PARAMS, fresh, ["w", "b"], ["w"])
    assert to_pytorch(tx, tx.init(PARAMS), PARAMS, fresh, ["w", "b"], ["w"])["state"] == {}
