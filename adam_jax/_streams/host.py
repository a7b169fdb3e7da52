"""Arrays in host memory, brought to the device a leaf or a piece at a time."""

import collections
from collections.abc import Callable
from typing import Any

import jax

from adam_jax._base.rows import is_rows
from adam_jax._base.types import Tree
from adam_jax._numerics.arrays import is_on_host, on_device, placed_like
from adam_jax._numerics.tracing import is_traced
from adam_jax._streams.graph import Graph, Known, Node, Value
from adam_jax._streams.work import Leaves, Work, barrier, can_slice, has_host_arrays, loop

LARGEST_PIECE, _MOST_PIECES = 1 << 25, 256  # in weights, where a leaf's shape allows
# While this is True, our optimizers step each leaf by itself, for `in_turn` to tell them apart.
leafwise = jax.make_user_context(default_value=False)


class Queue:
    """Orders jobs, so that one is fetched while the one before it runs, and no sooner."""

    def __init__(self) -> None:
        self._done: collections.deque[Any] = collections.deque([(), ()], 2)

    def admitted(self, arrays: Tree) -> Any:
        if not any(map(is_traced, jax.tree.leaves(self._done[0]))):
            jax.block_until_ready(self._done[0])
            return arrays
        return barrier((arrays, self._done[0]))[0]

    def finished(self, results: Tree) -> Any:
        self._done.append(results)
        return results


def pieces(x: Any) -> int:
    """Returns into how many pieces to cut a leaf's first axis, where no scan shows its layers."""
    aval = jax.typeof(x)
    mesh = aval.sharding.mesh
    # On an Auto mesh it is not known which axes are split, and to slice one would gather it.
    if aval.size <= LARGEST_PIECE or not can_slice(aval, 0) or (mesh.auto_axes and mesh.size > 1):
        return 1
    even = [n for n in range(1, _MOST_PIECES + 1) if aval.shape[0] % n == 0]
    return next((n for n in even if aval.size <= n * LARGEST_PIECE), even[-1])


def run(work: Work) -> Leaves:
    """Does the work in the order of its leaves. Each result goes where the old array was."""
    far = {k: x for k, x in work.leaves.items() if leafwise.value or has_host_arrays(x)}
    results, queue = work.run({k: x for k, x in work.leaves.items() if k not in far}, None), Queue()
    for k, leaf in far.items():
        if not has_host_arrays(leaf):
            results |= work.run({k: leaf}, None)
            continue
        stored = queue.admitted(leaf._replace(grad=None, weight=None))
        leaf = stored._replace(grad=leaf.grad, weight=leaf.weight)
        if not is_rows(leaf.grad) and not work.obstacle(k, 0) and (count := pieces(leaf.grad)) > 1:
            alone = work._replace(leaves={k: leaf})
            new = loop(alone, {k: 0}, count, lambda *_: ((), (), {}), ())[2][k]
        else:
            new = work.run({k: jax.tree.map(on_device, leaf)}, None)[k].each(placed_like, leaf)
        results[k] = queue.finished(new)
    return results


def in_turn(update: Callable[[Tree], tuple[Tree, Tree]], state: Tree) -> tuple[Tree, Tree]:
    """Returns ``update(state)``, a result and a new state, where that knows nothing of the host.

    The host's arrays are fetched as each result needs them, and the new ones are sent back.
    """
    if not has_host_arrays(state):
        return update(state)
    far = {path: x for path, x in jax.tree.leaves_with_path(state) if is_on_host(x)}

    def traced(near: list[Any]) -> Any:
        return update(jax.tree.map_with_path(dict(zip(far, near, strict=True)).get, state))

    with leafwise(True):
        near = jax.eval_shape(lambda: list(map(on_device, far.values())))
        graph = Graph(traced, near, opens_all=True)
    inputs = dict(zip(graph.inputs, far.values(), strict=True))
    paths = [path for path, _ in jax.tree.leaves_with_path(graph.tree.unflatten(graph.outputs))]
    homes = [far.get(path[1:]) if path[0].idx else None for path in paths]
    known, made, queue = Known(), dict[int, Any](), Queue()
    effects = [node for node in graph.nodes if node.has_effects]
    for fetched, places in _jobs(graph, effects):
        arrays = queue.admitted([inputs[x] for x in fetched])
        known |= zip(fetched, map(on_device, arrays), strict=True)
        known, effects = graph.run([graph.outputs[i] for i in places], known, effects), []
        results = [placed_like(known[graph.outputs[i]], homes[i]) for i in places]
        made |= zip(places, queue.finished(results), strict=True)
    return graph.tree.unflatten(x for _, x in sorted(made.items()))


def _jobs(graph: Graph, effects: list[Node]) -> list[tuple[list[Value], list[int]]]:
    """Returns, in turn, some inputs to fetch and the outputs that can then be computed.

    The first job runs all side effects.
    """
    reads: dict[Value, frozenset[Value]] = collections.defaultdict(frozenset)
    reads |= {x: frozenset([x]) for x in graph.inputs}
    for node in graph.nodes:
        read = frozenset[Value]().union(*(reads[x] for x in node.operands))
        reads |= dict.fromkeys(node.results, read)
    turn = {x: 0 for node in effects for operand in node.operands for x in reads[operand]}
    jobs: list[tuple[list[Value], list[int]]] = [(sorted(turn), [])]
    for place, output in enumerate(graph.outputs):
        if new := sorted(reads[output] - turn.keys()):
            turn |= dict.fromkeys(new, len(jobs))
            jobs.append((new, []))
        jobs[max(map(turn.__getitem__, reads[output]), default=0)][1].append(place)
    return jobs
