"""The other ways in which people call an optimizer, each as a race with Optax."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training.train_state import TrainState

import adam_jax
from benchmarks import contenders as c
from benchmarks import model

Race = tuple[str, dict[str, Callable]]
PEER, OURS = optax.adamw(1e-3), adam_jax.adamw()


def _three(make: Callable) -> dict[str, Callable]:
    return {
        "optax": make(PEER, c.update_and_apply),
        "step": make(OURS, adam_jax.step),
        "update": make(OURS, c.update_and_apply),
    }


def _four(make: Callable) -> dict[str, Callable]:
    return _three(make) | {"step, packed": make(adam_jax.adamw(storage="packed"), adam_jax.step)}


def _kept(shapes: c.Shapes, tx: Any, how: Callable) -> Callable:
    return c.stepper(jax.jit(functools.partial(how, tx)), tx.init, shapes)


def mapped(runs: int, shapes: c.Shapes, tx: Any, how: Callable) -> Callable:
    step = jax.jit(jax.vmap(functools.partial(how, tx)), donate_argnums=(0, 2))
    return c.stepper(step, jax.vmap(tx.init), {name: (runs, *s) for name, s in shapes.items()})


def flax(width: int, tx: Any, steps: bool = False) -> Callable:
    net, x = linen.Sequential([linen.Dense(width) for _ in range(4)]), jnp.ones((16, width))
    kind = adam_jax.linen.TrainState if steps else TrainState
    state = kind.create(apply_fn=net.apply, params=net.init(jax.random.key(0), x), tx=tx)

    @functools.partial(jax.jit, donate_argnums=0)
    def train(state: TrainState) -> TrainState:
        grads = jax.grad(lambda p: jnp.mean(net.apply(p, x) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    def call() -> Any:
        nonlocal state
        state = train(state)
        return state

    return call


def equinox(width: int, tx: Any, steps: bool = False) -> Callable:
    net, x = eqx.nn.MLP(width, width, width, 3, key=jax.random.key(0)), jnp.ones((16, width))
    state = tx.init(eqx.filter(net, eqx.is_array))

    @eqx.filter_jit(donate="all")
    def train(net: Any, state: Any) -> Any:
        grads = eqx.filter_grad(lambda net: jnp.mean(jax.vmap(net)(x) ** 2))(net)
        if steps:
            return adam_jax.step(tx, net, grads, state)
        updates, state = tx.update(grads, state, eqx.filter(net, eqx.is_array))
        return eqx.apply_updates(net, updates), state

    def call() -> Any:
        nonlocal net, state
        net, state = train(net, state)
        return state

    return call


def _training(batch: int, width: int, tx: Any, how: Callable) -> Callable:
    params = model.init(jax.random.key(0), vocabulary=8192, context=64, width=width, layers=4)
    state, tokens = tx.init(params), jax.random.randint(jax.random.key(1), (batch, 65), 0, 8192)
    train = jax.jit(
        lambda p, s: how(tx, p, jax.grad(model.loss)(p, tokens), s), donate_argnums=(0, 1)
    )

    def call() -> Any:
        nonlocal params, state
        params, state = train(params, state)
        return state

    return call


def races() -> Iterator[Race]:
    trees = {"MLP": c.MLP, "8M weights": c.transformer(8e6)}
    for tree, shapes in trees.items():
        yield f"{tree}, jit, not donated", _three(functools.partial(_kept, shapes))
    sweeps = {"8M weights": (4, trees["8M weights"]), "MLP": (256, c.MLP)}
    for tree, (runs, shapes) in (sweeps | {"5k weights": (4096, c.mlp(8, 64, 64, 4))}).items():
        yield f"{tree}, vmap of {runs}", _four(functools.partial(mapped, runs, shapes))
    for (name, make), width in itertools.product(
        [("Flax", flax), ("Equinox", equinox)], (96, 1400)
    ):
        yield (
            f"{name} MLP {width} wide, whole step",
            {"optax": make(width, PEER), "update": make(width, OURS)},
        )
    for batch, width in itertools.product((1, 8), (480, 512)):
        make = functools.partial(_training, batch, width)
        yield f"GPT {width} wide, {64 * batch} tokens", _four(make)


def _spread(shapes: c.Shapes, spec: Any, manual: bool, tx: Any, how: Callable) -> Callable:
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    specs = jax.tree.map(lambda s: spec if len(s) == 2 else jax.P(), shapes, is_leaf=c.is_shape)
    where = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    params, grads = (jax.device_put(c.arrays(shapes, seed=seed), where) for seed in (0, 1))
    state, step = jax.jit(tx.init)(params), functools.partial(how, tx)
    if manual:
        held = jax.tree.map(lambda x: spec if x.ndim == 2 else jax.P(), state)
        step = jax.shard_map(
            step, mesh=mesh, in_specs=(specs, specs, held), out_specs=(specs, held)
        )
    step = jax.jit(step, donate_argnums=(0, 2))

    def call() -> Any:
        nonlocal params, state
        params, state = step(params, grads, state)
        return params

    return call


def races_on_a_mesh(shapes: c.Shapes) -> Iterator[Race]:
    for name, spec, manual in [
        ("sharded by rows", jax.P("x"), False),
        ("sharded by columns", jax.P(None, "x"), False),
        ("replicated", jax.P(), False),
        ("shard_map", jax.P("x"), True),
    ]:
        yield name, _four(functools.partial(_spread, shapes, spec, manual))
