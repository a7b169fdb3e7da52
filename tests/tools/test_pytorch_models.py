"""Runs of real PyTorch modules: their names, schedulers, frozen layers and memory layouts."""

import copy
import importlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import noise, trained

import adam_jax
from adam_jax import from_pytorch, to_pytorch

torch = pytest.importorskip("torch")
checkpoint = importlib.import_module("torch.distributed.checkpoint.state_dict")

NAMES = ["0.weight", "0.bias", "1.weight", "1.bias"]
MATRICES = NAMES[::2]


def two_layers(inputs=3):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(inputs, 3), torch.nn.Linear(3, 3))


def weights(model):
    return {name: jnp.array(x.detach().numpy().T) for name, x in model.named_parameters()}


def gradient(model, t):
    shapes = {name: x.shape for name, x in model.named_parameters()}
    return {name: noise(*shapes[name], seed=[t, i]) for i, name in enumerate(shapes)}


def train(model, optimizer, steps, scheduler=None):
    for t in steps:
        for x, g in zip(model.parameters(), gradient(model, t).values(), strict=True):
            if x.requires_grad:
                x.grad = torch.empty_like(x).copy_(torch.from_numpy(g))
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights(model)


def assert_both_go_on_alike(step, tx, state, model, optimizer, scheduler=None):
    params = weights(model)
    for t in range(5, 10):
        params, state = step(tx, params, jax.tree.map(lambda g: g.T, gradient(model, t)), state)
    want = train(model, optimizer, range(5, 10), scheduler)
    chex.assert_trees_all_close(params, want, atol=1e-6, rtol=0)


def test_ids_that_are_names_pair_by_name(step):
    model, names = two_layers(), NAMES[2:] + NAMES[:2]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    params = train(model, optimizer, range(5))
    other = copy.deepcopy(model)
    saved = checkpoint.get_optimizer_state_dict(model, optimizer)
    tx, state = from_pytorch(saved, params, names, MATRICES)
    assert_both_go_on_alike(step, tx, state, model, optimizer)

    fresh = torch.optim.AdamW(other.parameters(), 9.0, fused=True)
    like = checkpoint.get_optimizer_state_dict(other, fresh)
    saved = to_pytorch(tx, state, params, like, names, MATRICES, tensor=torch.from_numpy)
    checkpoint.set_optimizer_state_dict(other, fresh, saved)
    assert_both_go_on_alike(step, tx, state, other, fresh)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_either_of_two_spellings_pairs_by_name(step, prefix):
    model = two_layers()
    optimizer = torch.optim.AdamW(model.named_parameters("module"), 0.01)
    params = train(model, optimizer, range(5))
    saved = checkpoint.get_optimizer_state_dict(model, optimizer)
    names = {prefix + name: name for name in reversed(NAMES)}
    tx, state = from_pytorch(saved, params, names, [prefix + name for name in MATRICES])
    assert_both_go_on_alike(step, tx, state, model, optimizer)


@pytest.mark.parametrize("steps", [0, 2])
def test_groups_in_a_warm_up_keep_their_own_rates(step, steps):
    model, rates = two_layers(), [1e-4, 1e-2]
    groups = [{"params": x.parameters(), "lr": lr} for x, lr in zip(model, rates, strict=True)]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 4, 1))
    params = train(model, optimizer, range(steps), scheduler)
    arguments = optimizer.state_dict(), params, NAMES, MATRICES
    schedules = [optax.linear_schedule(0, lr, 4) for lr in rates]
    with pytest.raises(ValueError, match=r"initial_lr is 0.0001, 0.01. Pass a list"):
        from_pytorch(*arguments, learning_rate=schedules[0])
    factor = optax.linear_schedule(0, 1, 4)
    given = {"learning_rate": schedules} if steps else {"lr_factor": factor}
    tx, state = from_pytorch(*arguments, **given)
    assert_both_go_on_alike(step, tx, state, model, optimizer, scheduler)


def test_groups_with_one_rate_share_a_schedule(step):
    model = two_layers()
    groups = [{"params": model[0].parameters(), "eps": 0.1}, {"params": model[1].parameters()}]
    optimizer = torch.optim.AdamW(groups, 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    params = train(model, optimizer, range(2), scheduler)
    schedule = optax.exponential_decay(0.01, 1, 0.5)
    tx, state = from_pytorch(optimizer, params, NAMES, MATRICES, learning_rate=schedule)
    assert_both_go_on_alike(step, tx, state, model, optimizer, scheduler)


@pytest.mark.parametrize(
    ("inputs", "names", "transposed", "message"),
    [
        (2, sorted(NAMES), MATRICES, r"of 0.bias \(parameter 0\) has shape \(3, 2\)"),
        (2, NAMES, [], r"0.weight \(parameter 0\) has shape \(3, 2\), but 0/weight needs \(2, 3\)"),
        (3, NAMES[2:] + NAMES[:2], MATRICES, "parameter 0 are those of 0/weight.*as 1.weight"),
        (3, NAMES, MATRICES[:1], r"parameter 2 are those of 1/weight with the axes \(1, 0\)"),
    ],
)
def test_the_optimizer_itself_shows_a_wrong_pairing(inputs, names, transposed, message):
    model = two_layers(inputs)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    params, tx = optax.tree.cast(weights(model), "bfloat16"), adam_jax.adam()
    with pytest.raises(ValueError, match=message):
        to_pytorch(tx, tx.init(params), params, optimizer, names, transposed)
    with pytest.raises(ValueError, match=message):
        from_pytorch(optimizer, params, names, transposed)


def test_weights_that_are_not_loaded_yet_are_no_wrong_pairing():
    model, tx = two_layers(), adam_jax.adam()
    torch.nn.init.zeros_(model[0].bias)
    params = jax.tree.map(lambda x: x + 1, weights(model)) | {"1.bias": jnp.zeros(3)}
    optimizer = torch.optim.AdamW(model.parameters())
    assert len(to_pytorch(tx, tx.init(params), params, optimizer, NAMES, MATRICES)["state"]) == 4


@pytest.mark.parametrize("like", ["optimizer", "state_dict"])
def test_the_fused_step_goes_on_with_channels_last_weights(step, like):
    model = torch.nn.Conv2d(3, 2, (4, 5)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.named_parameters(), 0.01, fused=True)
    params, names = train(model, optimizer, range(5)), ["weight", "bias"]
    like = optimizer if like == "optimizer" else optimizer.state_dict()
    tx, state = from_pytorch(like, params, names, "weight")
    saved = to_pytorch(tx, state, params, like, names, "weight", tensor=torch.from_numpy)
    optimizer.load_state_dict(saved)
    assert_both_go_on_alike(step, tx, state, model, optimizer)


def test_a_parameter_that_never_had_a_gradient_starts_afresh():
    model = two_layers()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    params = train(model, optimizer, range(5))
    saved = optimizer.state_dict()
    tx, state = from_pytorch(saved, params, NAMES, MATRICES)
    assert adam_jax.step_count(state) == 5
    for moment in adam_jax.moments(state):
        assert [bool(moment[name].any()) for name in NAMES] == [False, False, True, True]
    updates, _ = tx.update(optax.tree.ones_like(params), state, optax.tree.zeros_like(params))
    assert updates["0.bias"].tolist() == pytest.approx([-1e-3] * 3)
    assert list(to_pytorch(tx, state, params, saved, NAMES, MATRICES)["state"]) == [2, 3]


@pytest.mark.parametrize("named", [False, True])
def test_a_frozen_parameter_that_the_optimizer_never_held_maps_to_none(named):
    model = two_layers()
    held = model[1].named_parameters("1") if named else model[1].parameters()
    optimizer = torch.optim.AdamW(held)
    params = {name: x for name, x in train(model, optimizer, range(5)).items() if name[0] == "1"}
    names = {name: name if name in params else None for name in NAMES}
    saved = optimizer.state_dict()
    tx, state = from_pytorch(saved, params, names, MATRICES)
    back = to_pytorch(tx, state, params, saved, names, MATRICES)
    chex.assert_trees_all_equal(back["state"], jax.tree.map(torch.Tensor.numpy, saved["state"]))


def test_a_frozen_parameter_that_stays_in_params_stays_frozen(step):
    model = two_layers()
    optimizer = torch.optim.AdamW(model[1].named_parameters("1"), 0.01)
    params = train(model, optimizer, range(5))
    tx, state = from_pytorch(optimizer.state_dict(), params, NAMES, MATRICES)
    saved = to_pytorch(tx, state, params, optimizer, NAMES, MATRICES, tensor=torch.from_numpy)
    optimizer.load_state_dict(saved)
    assert_both_go_on_alike(step, tx, state, model, optimizer)

    tx = adam_jax.adam()
    _, state = step(tx, params, params, tx.init(params))
    with pytest.raises(ValueError, match="like does not hold 0/weight, 0/bias"):
        to_pytorch(tx, state, params, optimizer, NAMES, MATRICES)


class Blocks(torch.nn.Module):
    """Three attention layers, which are one stack here, with heads and an unfused projection."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.MultiheadAttention(6, 2) for _ in range(3))
        self.head = torch.nn.Linear(6, 4, bias=False)

    @staticmethod
    def here(tensors):
        def layer(i):
            x = {n.removeprefix(f"layers.{i}."): np.array(t) for n, t in tensors.items()}
            pairs = zip(*(np.split(x[f"in_proj_{n}"], 3) for n in ("weight", "bias")), strict=True)
            found = [{"kernel": w.T.reshape(6, 2, 3), "bias": b.reshape(2, 3)} for w, b in pairs]
            out = {"kernel": x["out_proj.weight"].T.reshape(2, 3, 6), "bias": x["out_proj.bias"]}
            return dict(zip("qkv", found, strict=True)) | {"out": out}

        blocks = jax.tree.map(lambda *x: np.stack(x), *map(layer, range(3)))
        return {"blocks": blocks, "head": np.array(tensors["head.weight"]).T}

    def weights(self):
        return self.here({name: x.detach().numpy() for name, x in self.named_parameters()})

    def optimizer(self):
        """The first layer is frozen, and the rates rise from layer to layer."""
        groups = [
            {"params": self.layers[i].named_parameters(f"layers.{i}"), "lr": i / 100}
            for i in (1, 2)
        ]
        groups += [{"params": self.head.named_parameters("head"), "lr": 0.05, "betas": (0.5, 0.9)}]
        optimizer = torch.optim.AdamW(groups, eps=0.01, weight_decay=0.1)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def run(self, optimizer, scheduler, steps):
        for t in steps:
            halves = gradient(self, 2 * t), gradient(self, 2 * t + 1)
            for name, x in self.named_parameters():
                is_idle = name.startswith(
                    ("layers.0", *["layers.1"] * (t < 3), *["head"] * (t < 1))
                )
                x.grad = None if is_idle else torch.tensor((halves[0][name] + halves[1][name]) / 2)
            torch.nn.utils.clip_grad_norm_(self.parameters(), 5.0)
            optimizer.step()
            scheduler.step()
        return self.weights()


LAYER = {
    f"in_proj_{a}": [f"{x}/{b}" for x in "qkv"] for a, b in [("weight", "kernel"), ("bias",) * 2]
}
LAYER |= {"out_proj.weight": ["out/kernel"], "out_proj.bias": ["out/bias"]}
STACKED = {"head.weight": "head"} | {
    f"layers.{i}.{name}": [f"blocks/{path}[{i}]" for path in paths]
    for i in range(3)
    for name, paths in LAYER.items()
}
TURNED = [name for name in STACKED if name.endswith("weight")]


def test_a_whole_trainer_moves_here_and_back():
    model = Blocks()
    optimizer, scheduler = model.optimizer()
    params = model.run(optimizer, scheduler, range(5))
    tx, state = from_pytorch(
        optimizer,
        params,
        STACKED,
        TURNED,
        lr_factor=optax.exponential_decay(1.0, 1, 0.9),
        wrap=lambda tx: adam_jax.accumulate(
            adam_jax.chain(adam_jax.clip_by_global_norm(5.0), tx), 2
        ),
    )
    calls = [
        {n: g * (n[:8] != "layers.0") for n, g in gradient(model, t).items()} for t in range(10, 50)
    ]
    grads = jax.tree.map(lambda *x: np.stack(x), *map(model.here, calls))
    params, state = trained(tx, params, grads, state)
    chex.assert_trees_all_close(
        params, model.run(optimizer, scheduler, range(5, 25)), atol=1e-5, rtol=0
    )

    back = copy.deepcopy(model)
    fresh, again = back.optimizer()
    fresh.load_state_dict(
        to_pytorch(tx, state, params, fresh, STACKED, TURNED, tensor=torch.from_numpy)
    )
    assert sorted({int(x["step"]) for x in fresh.state.values()}) == [22, 24, 25]
    want = model.run(optimizer, scheduler, range(25, 45))
    chex.assert_trees_all_close(back.run(fresh, again, range(25, 45)), want, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="mean of 1 gradients"):
        to_pytorch(tx, state._replace(mini_step=1), params, fresh, STACKED, TURNED)


@pytest.mark.parametrize(
    ("rates", "want"),
    [(None, [0, 0.01, 0.02]), ([lambda _: 0.5, 0.25, 1.0], [0, 0.5, 0.25])],
    ids=["saved", "a list"],
)
def test_stacked_layers_keep_their_rates(rates, want):
    model = Blocks()
    tx, state = from_pytorch(
        model.optimizer()[0], model.weights(), STACKED, TURNED, learning_rate=rates
    )
    zeros = optax.tree.zeros_like(model.weights())
    updates, _ = tx.update(optax.tree.full_like(zeros, -1e6), state, zeros)
    np.testing.assert_allclose(updates["blocks"]["k"]["kernel"][:, 0, 0, 0], want, rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "turned", "message"),
    [
        ({}, TURNED[:-1], r"those of blocks/out/kernel\[2\] with the axes \(1, 0\)"),
        (
            {"layers.2.in_proj_weight": STACKED["layers.2.in_proj_weight"][::-1]},
            TURNED,
            r"those of blocks/q/kernel\[2\].* with blocks/v/kernel\[2\]",
        ),
        ({"layers.2.out_proj.bias": None}, TURNED, r"no entry for blocks/out/bias\[2\]"),
        ({"layers.2.out_proj.bias": "blocks/out/bias[3]"}, TURNED, r"no float leaf .*bias\[3\]"),
    ],
)
def test_a_wrong_layout_of_layers_and_heads(names, turned, message):
    model = Blocks()
    with pytest.raises(ValueError, match=message):
        from_pytorch(model.optimizer()[0], model.weights(), STACKED | names, turned)


def test_layers_of_one_leaf_differ_only_in_their_rates():
    model = Blocks()
    optimizer, _ = model.optimizer()
    optimizer.param_groups[0]["eps"] = 1.0
    with pytest.raises(ValueError, match=r"layers.1.* and layers.2.* are layers of one leaf"):
        from_pytorch(optimizer, model.weights(), STACKED, TURNED)


@pytest.mark.parametrize("steps", [0, 2])
def test_requires_grad_false_stays_frozen(step, steps):
    model = two_layers()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(model, optimizer, range(steps))
    model[0].requires_grad_(False)
    optimizer.zero_grad()
    params = train(model, optimizer, range(steps, 5))
    tx, state = from_pytorch(optimizer, params, NAMES, MATRICES)
    saved = to_pytorch(tx, state, params, optimizer, NAMES, MATRICES, tensor=torch.from_numpy)
    optimizer.load_state_dict(saved)
    assert_both_go_on_alike(step, tx, state, model, optimizer)


def test_a_group_that_spans_a_layer_and_a_leaf_goes_back():
    tensors = [torch.zeros(2, requires_grad=True) for _ in range(3)]
    groups = [{"params": tensors[:2], "lr": 1e-4}, {"params": tensors[2:], "lr": 7e-4}]
    optimizer, names = torch.optim.AdamW(groups), {"e": "e", "a": "h[0]", "b": "h[1]"}
    params = {"e": jnp.zeros(2), "h": jnp.zeros((2, 2))}
    saved = to_pytorch(*from_pytorch(optimizer, params, names), params, optimizer, names)
    assert [group["lr"] for group in saved["param_groups"]] == pytest.approx([1e-4, 7e-4])
