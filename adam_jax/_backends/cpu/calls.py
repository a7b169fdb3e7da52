"""The calls to a kernel's handler, for arrays that lie whole on one device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from adam_jax._backends.cpu import tasks
from adam_jax._leaf.probe import Signature
from adam_jax._leaf.records import Group, Leaf
from adam_jax._leaf.squares import Grid

# XLA's compile time grows with the square of the number of aliased operands in one call.
LEAVES_PER_CALL = 24
# A call needs all of its gradients at once. Kept small, XLA can free each as soon as it is made.
WEIGHTS_PER_CALL = 1 << 18


class Hint(NamedTuple):
    """What the program around a step says about one leaf. It decides speed, never results."""

    in_place: Leaf  # for each array, whether its result may be written over it
    is_ready: bool  # whether the gradient is there from the start
    shape: tuple[int, ...] | None  # of the whole leaf, of which this device may have a part


def _batches(sizes: list[int]) -> list[list[int]]:
    """Gives each large leaf a call of its own, and lets small ones share."""
    batches: list[list[int]] = [[]]
    total = 0
    for leaf in sorted(range(len(sizes)), key=lambda leaf: sizes[leaf] >= WEIGHTS_PER_CALL):
        total += sizes[leaf]
        if batches[-1] and (total > WEIGHTS_PER_CALL or len(batches[-1]) == LEAVES_PER_CALL):
            batches.append([])
            total = sizes[leaf]
        batches[-1].append(leaf)
    return batches


def _grid(leaf: Leaf) -> Grid:
    return Grid.of(leaf.grad.shape, leaf.scales[0].shape, leaf.scales[1].shape)


def _corner(x: Array) -> Array:
    # Just one element: as an operand, the whole array would have its layout forced.
    return jax.lax.slice(x, (0,) * x.ndim, (1,) * x.ndim)


def run(
    target: str, signature: Signature, hints: Sequence[Hint], awaited: list[Any], group: Group
) -> list[Any]:
    """Returns each leaf's results. Its step waits for its array in ``awaited``, if there is one."""
    results: dict[int, Any] = {}
    shared, last = jax.tree.leaves((group.scalars, group.own)), None
    state_leaves = shared[-1].shape[-1]
    for batch in _batches([leaf.grad.size for leaf in group.leaves]):
        given, tree = jax.tree.flatten([group.leaves[i] for i in batch])
        numbered = jax.tree.unflatten(tree, range(len(given)))
        sources, written = jax.tree.flatten(list(map(signature.results, numbered)))
        in_place = jax.tree.leaves([hints[i].in_place for i in batch])
        first = 1 + len(shared)
        aliases = {first + i: result for result, i in enumerate(sources) if in_place[i]}
        fresh = {
            result: given[i].size * given[i].dtype.itemsize
            for result, i in enumerate(sources)
            if not in_place[i]
        }
        parts = [
            tasks.Part(group.ids[i], group.leaves[i].grad.shape, hints[i].shape, group.axes)
            for i in batch
        ]
        grids = [_grid(group.leaves[i]) for i in batch if group.leaves[i].scales]
        # As uint32 pairs, because JAX would narrow an int64 constant.
        table = tasks.task_table(parts, state_leaves, fresh, grids).view(np.uint32)
        # The kernel ignores these last operands: they only make it wait.
        after = [_corner(awaited[i]) for i in batch if awaited[i] is not None]
        # Updates that are written in turn share their memory, and are applied from the cache.
        in_turn = signature.whole and not group.program.applies and hints[batch[0]].is_ready
        after += [last] if in_turn and last is not None else []
        types = [jax.ShapeDtypeStruct(given[i].shape, given[i].dtype) for i in sources]
        call = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)
        made = call(table, *shared, *given, *after)
        results |= zip(batch, jax.tree.unflatten(written, made), strict=True)
        last = made[1] if len(made) > 1 else None
    return [results[i] for i in range(len(results))]
