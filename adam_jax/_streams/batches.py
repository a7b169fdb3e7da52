"""Cutting a loss's arguments into micro-batches."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax._numerics.arrays import is_key


def _is_raw_key(x: Any) -> bool:
    return getattr(x, "dtype", None) == np.uint32 and np.shape(x) == (2,)


def _split(keys: Array, count: int) -> Array:
    split: Any = functools.partial(jax.random.split, num=count)
    for _ in range(keys.ndim if is_key(keys) else 0):
        split = jax.vmap(split, out_axes=1)
    return split(keys)


def _parts(name: str, x: Any, size: int, count: int) -> Array:
    if len(x) != size:
        raise ValueError(
            f"{name} has shape {x.shape}, and the batch's first array has {size} examples. With "
            f"micro_batches={count}, pass what is not cut into examples as a further argument."
        )
    sharding = jax.typeof(x).sharding
    axes = jax.tree.leaves(tuple(sharding.spec)[:1])
    if size % (count * (devices := math.prod(sharding.mesh.shape[axis] for axis in axes))):
        spread = f" on each of {devices} devices" * (devices > 1)
        raise ValueError(
            f"{name} has shape {x.shape}, whose first axis cannot be cut into "
            f"micro_batches={count}{spread}. Pass a multiple of {count * devices} examples."
        )
    # Taking every so many examples leaves each on its device.
    return jnp.reshape(x, (size // count, count, *x.shape[1:])).swapaxes(0, 1)


def cut(args: tuple, kwargs: dict, count: int) -> dict[int, Array]:
    """Returns the arguments' leaves that differ between micro-batches, by their places.

    Each gets a first axis for those.
    """
    batch = [x for x in jax.tree.leaves(args[:1]) if getattr(x, "ndim", 0) and not _is_raw_key(x)]
    if not batch:
        raise ValueError(
            f"micro_batches={count} needs a batch to cut, and the first argument after the state "
            f"is {args[0] if args else 'missing'}. Pass the batch there."
        )
    size, found = len(batch[0]), {}
    for i, ((kind, place, *path), x) in enumerate(jax.tree.leaves_with_path((args, kwargs))):
        shape, is_positional = getattr(x, "shape", ()), kind.idx == 0
        is_batch, where = is_positional and place.idx == 0, jax.tree_util.keystr(tuple(path))
        if is_batch and shape and (size == 2 or not _is_raw_key(x)):
            found[i] = _parts(f"batch{where}", x, size, count)
        elif is_positional and shape[:1] == (size,) and not _is_raw_key(x):
            raise ValueError(
                f"args[{place.idx}]{where} has shape {shape}, like the batch, but "
                f"micro_batches={count} cuts only the first argument. Put it there, as in (x, y). "
                "If all micro-batches share it, pass it by keyword."
            )
        elif is_key(x) or _is_raw_key(x):
            found[i] = _split(x, count)
    return found
