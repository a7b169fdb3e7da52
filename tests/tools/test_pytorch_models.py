"""Runs of real PyTorch modules: their names, schedulers, frozen layers and memory layouts."""

import copy
import importlib

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from support import noise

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
    assert len(from_pytorch(*arguments)[1].inner_states) == 2
    schedules = [optax.linear_schedule(0, lr, 4) for lr in rates]
    with pytest.raises(ValueError, match=r"initial_lr is 0.0001, 0.01. Pass a list"):
        from_pytorch(*arguments, learning_rate=schedules[0])
    tx, state = from_pytorch(*arguments, learning_rate=schedules)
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


def test_a_parameter_that_never_had_a_gradient_has_zero_moments():
    model = two_layers()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    params = train(model, optimizer, range(5))
    saved = optimizer.state_dict()
    tx, state = from_pytorch(saved, params, NAMES, MATRICES)
    assert adam_jax.step_count(state) == 5
    for moment in adam_jax.moments(state):
        assert [bool(moment[name].any()) for name in NAMES] == [False, False, True, True]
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
    with pytest.raises(ValueError, match="like does not hold 0/bias, 0/weight"):
        to_pytorch(tx, state, params, optimizer, NAMES, MATRICES)
