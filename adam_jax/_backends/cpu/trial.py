"""Trying a kernel against the plain path, on processors where few have run it."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax._backends import xla
from adam_jax._backends.cpu import calls
from adam_jax._leaf.probe import Signature
from adam_jax._leaf.records import Group, Leaf
from adam_jax._leaf.squares import Sums

# One is shorter than a vector and its remainder, and one is long enough for several threads.
_SHAPES = (2, 11), (3, 46_667)


def _group(signature: Signature) -> Group:
    """Both paths compute one function, so any numbers of a plain size will do."""
    rng = np.random.default_rng(0)

    def draw(size: Any, dtype: np.dtype) -> np.ndarray:
        if jnp.issubdtype(dtype, jnp.floating):
            return rng.uniform(0.5, 1, size).astype(dtype)
        return rng.integers(2**32, size=size).astype(dtype)

    def leaf_of(shape: tuple[int, int]) -> Leaf:
        sides = itertools.cycle([(shape[0], 1), (1, shape[1])])
        scales = tuple(map(draw, sides, signature.leaf.scales))
        whole = signature.leaf._replace(scales=()).each(functools.partial(draw, shape))
        return whole._replace(scales=scales)

    leaves = list(map(leaf_of, _SHAPES))
    leaves = [leaf._replace(grad=(leaf.grad - 0.7).astype(leaf.grad.dtype)) for leaf in leaves]
    scalars: Any = draw(signature.program.scalars.num_leaves, signature.scalars)
    own = jax.tree.map(functools.partial(draw, 3), signature.own)
    return Group(signature.program, (2, 0), scalars, own, leaves)


def _are_near(ours: Any, plain: Any) -> bool:
    """A last bit may tip a rare rounding the other way, and a residual's last unit often."""
    a, b, slack = np.asarray(ours, float), np.asarray(plain, float), 1e-5 + (ours.dtype == np.int8)
    rtol = 1e-4 * jnp.issubdtype(ours.dtype, jnp.floating)
    return bool(np.sum(~np.isclose(a, b, rtol, slack, equal_nan=True)) <= 1 + a.size / 100)


def _agree(kernel: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> bool:
    def compare(wide: bool) -> bool:
        cpu = jax.devices("cpu")[0]
        with jax.enable_x64(wide), jax.default_device(cpu), jax.debug_nans(False):
            results = jax.jit(kernel)(*args), jax.jit(plain)(*args)
        return jax.tree.all(jax.tree.map(_are_near, *results))

    # A new thread is outside the trace, the mesh and the lowering that this one is in.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(compare, jax.dtypes.canonicalize_dtype(float) == np.float64).result()


@functools.cache
def passes(target: str, signature: Signature) -> bool:
    def plain(group: Group) -> list[Any]:
        return [leaf if signature.whole else leaf.stored for leaf in xla.run(group)]

    group = _group(signature)
    hints = [calls.Hint(leaf.each(lambda _: False), False, None) for leaf in group.leaves]
    kernel = functools.partial(calls.run, target, signature, hints, [None] * len(hints))
    return _agree(kernel, plain, group)


def sums_pass(run: Callable[..., Any], limit: float, dtype: np.dtype, wide: np.dtype) -> bool:
    wanted = Sums((2, 500, 1), (2, 1, 141), limit)
    g = np.random.default_rng(0).normal(size=(2, 500, 141)).astype(dtype)
    return _agree(functools.partial(run, wanted), wanted.plain, g, np.array(3, wide))
