"""The bytes that training needs, from shapes alone."""

import collections
import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from adam_jax._base import hyper, names
from adam_jax._base.types import Tree
from adam_jax._engine import frozen, watch
from adam_jax._numerics.arrays import is_on_host, is_trained, wide_dtype
from adam_jax._streams import host
from adam_jax._streams.backward import Backward
from adam_jax._streams.graph import size_of
from adam_jax._tools.summary import bytes_text, leaves_text
from adam_jax._wrappers import checks
from adam_jax._wrappers.value_and_step import ValueAndStep, is_setting

_ROWS = "weights", "state", "gradients", "arguments", "activations"
_IN_FLIGHT = 3  # pieces of state: one that is fetched, one that is stepped, and one on its way back


@dataclasses.dataclass(frozen=True, repr=False)
class Footprint:
    """Bytes on each device, and ``host`` bytes beside each. Print it for a table.

    ``whole`` tells for each leaf whose gradient exists whole why that is so.
    """

    count: int  # of the weights on each device
    weights: int
    state: int
    gradients: int
    arguments: int | None  # of the loss
    activations: int | None
    host: int
    whole: dict[str, str]

    @property
    def total(self) -> int:
        return sum(getattr(self, name) or 0 for name in _ROWS)

    def __repr__(self) -> str:
        rows = {x: getattr(self, x) for x in _ROWS}
        rows |= {"on each device": self.total, "on the host": self.host or None}
        lines = [
            f"{name:15}{bytes_text(size):>10}{size / max(self.count, 1):7.2f} bytes a weight"
            for name, size in rows.items()
            if size is not None
        ]
        reasons = collections.defaultdict(list)
        for name, reason in self.whole.items():
            reasons[reason].append(name)
        lines += [f"whole gradient, as {why}: {leaves_text(x)}" for why, x in reasons.items()]
        return "\n".join(lines)


def _peak(jaxpr: Any) -> int:
    """Returns the most bytes that a program has made and still needs, were nothing fused."""
    uses = [(x, i) for i, eqn in enumerate(jaxpr.eqns) for x in (*eqn.outvars, *eqn.invars)]
    uses += [(x, len(jaxpr.eqns)) for x in jaxpr.outvars]
    last = {x: i for x, i in uses if not isinstance(x, Literal)}
    freed: collections.Counter[int] = collections.Counter()
    held = most = 0
    for i, eqn in enumerate(jaxpr.eqns):
        made = 0
        for x in eqn.outvars:
            made += size_of(x.aval)
            freed[last[x]] += size_of(x.aval)
        most = max(most, held + max(made, _inside(eqn)))
        held += made - freed[i]
    return most


def _inside(eqn: Any) -> int:
    return max(map(_peak, jaxprs_in_params(eqn.params)), default=0) if eqn else 0


def _activations(source: Backward) -> int:
    plan = source.plan
    held = plan.held([*plan.results, *plan.grads], plan.parts_of_gradients())
    most = max((held[x.place + 1] + _inside(x.eqn) for x in plan.graph.nodes), default=0)
    # At each scan, every micro-batch waits with what it still needs.
    waiting = max((held[scan.node.place] for scan in plan.scans), default=0)
    return most + (source.count - 1) * waiting


def _share(x: Any, devices: int | None) -> float:
    """Returns how much of an array each device holds."""
    if devices:
        return 1 / devices
    sharding = getattr(x, "sharding", None)
    return math.prod(sharding.shard_shape(x.shape)) / x.size if sharding and x.size else 1


class _Trace(NamedTuple):
    state: list[tuple[str, int, bool]]  # each array's name and bytes, and whether it is on the host
    frozen: frozenset[str]
    whole: dict[str, str]
    layers: dict[str, int]  # for each leaf that is stepped a layer at a time
    source: Backward | None


def _traced(tx: Any, train: ValueAndStep | None, params: Tree, args: tuple, kwargs: dict) -> _Trace:
    leaves = jax.tree.leaves(given := (params, args, kwargs))
    found: list[Any] = []

    def trace(arrays: dict[int, Any]) -> None:
        params, args, kwargs = names.replaced(given, arrays)
        state = tx.init(jax.tree.map_with_path(lambda *x: None if is_setting(*x) else x[1], params))
        found.append([(name, size_of(x), is_on_host(x)) for name, x in names.listed(state)])
        found.append(frozen.in_state(state))
        if train:
            train(params, state, *args, **kwargs)

    with watch.planning() as reports:
        jax.eval_shape(trace, {i: x for i, x in enumerate(leaves) if hasattr(x, "dtype")})
    if not train:
        return _Trace(found[0], found[1], {}, {}, None)
    source, places, of_all = reports[-1]
    whole, layers, every = {}, {}, list(names.leaves(params))
    for leaf, name in enumerate(every[place] for place in places):
        if reason := of_all or source.notes.get(leaf):
            whole[name] = reason
        elif leaf in source.plan.cuts:
            layers[name] = source.plan.cuts[leaf][0].length
    return _Trace(found[0], found[1], whole, layers, source)


def _in_flight(sizes: dict[str, Any], layers: dict[str, int]) -> float:
    """Returns the share of the host's state that is on the device at one time."""
    piece = sum(sizes[name].size / n for name, n in layers.items())
    others = (x.size / host.pieces(x) for name, x in sizes.items() if name not in layers)
    return min(_IN_FLIGHT * max(piece, *others, 0) / max(sum(x.size for x in sizes.values()), 1), 1)


def footprint(
    tx: Any, params: Tree, *args: Any, devices: int | None = None, **kwargs: Any
) -> Footprint:
    """Returns the bytes that training needs. The arrays may be ``jax.ShapeDtypeStruct``.

    Args:
        tx: An optimizer, for ``jax.grad`` and `step`, without the activations. Or the result of
            `value_and_step`, with its ``args`` and ``kwargs``; the activations are then estimated.
        devices: Over how many everything is spread evenly. By default, the weights' sharding tells.

    >>> params = {"w": jax.ShapeDtypeStruct((50_000, 20_000), jnp.bfloat16)}
    >>> print(adam_jax.footprint(adam_jax.adamw(storage="packed"), params))
    weights              2 GB   2.00 bytes a weight
    state                2 GB   2.00 bytes a weight
    gradients            2 GB   2.00 bytes a weight
    on each device       6 GB   6.00 bytes a weight
    """
    train = getattr(tx, "__wrapped__", tx)  # jax.jit keeps the function there.
    train = train if isinstance(train, ValueAndStep) else None
    if train is None and (args or kwargs):
        raise TypeError(
            "footprint got arguments, and no loss. Pass value_and_step(tx, loss_fn) as tx."
        )
    tx = checks.transformation(train.tx if train else tx)
    devices = None if devices is None else hyper.count("devices", devices)
    state, left_out, whole, layers, source = _traced(tx, train, params, args, kwargs)
    weights = {name: x for name, x in names.leaves(params).items() if hasattr(x, "dtype")}
    trained = {name: x for name, x in weights.items() if is_trained(x) and name not in left_out}
    layers = {name: n for name, n in layers.items() if name in trained}
    shares: dict[Any, float] = {name: _share(x, devices) for name, x in weights.items()}
    near = far = gradients = 0.0
    for name, size, is_far in state:
        here = size * shares.get(names.ending(name, shares), 1)
        near, far = (near, far + here) if is_far else (near + here, far)
    for name, x in trained.items():
        dtype = wide_dtype(x.dtype) if source and source.count > 1 else x.dtype
        gradients += x.size * dtype.itemsize * shares[name] / layers.get(name, 1)
    given = [x for x in jax.tree.leaves((args, kwargs)) if hasattr(x, "dtype")]
    least = min([*shares.values(), *(_share(x, devices) for x in given)], default=1)
    # One matrix of a layer, and its gradient, is gathered on each device.
    gathered = max((size_of(weights[x]) / n for x, n in layers.items() if shares[x] < 1), default=0)
    return Footprint(
        count=round(sum(x.size * shares[name] for name, x in weights.items())),
        weights=round(sum(size_of(x) * shares[name] for name, x in weights.items())),
        state=round(near + far * _in_flight(trained, layers)),
        gradients=round(gradients),
        arguments=round(sum(size_of(x) * _share(x, devices) for x in given)) if source else None,
        activations=round(_activations(source) * least + 2 * gathered) if source else None,
        host=round(far),
        whole=whole,
    )
