"""What the tests of the CPU kernel share."""

import functools
import importlib.util
import platform
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adam_jax
from adam_jax._backends.cpu import handler


def _kernel_is_expected():
    """Decided without the library, so that a kernel which is off by mistake fails its tests."""
    info = Path("/proc/cpuinfo")
    flags = set(info.read_text().split()) if info.exists() else set()
    fit = platform.machine() == "x86_64" and {"avx2", "fma", "f16c"} <= flags
    fit |= platform.machine() in ("aarch64", "arm64")
    return fit and importlib.util.find_spec("llvmlite") is not None


_skip = pytest.mark.skipif(
    not _kernel_is_expected() and handler.obstacle() is not None, reason=str(handler.obstacle())
)
KERNEL_MARKS = [_skip, pytest.mark.cpu]


def needs_kernel(test):
    return _skip(pytest.mark.cpu(test))


def stepping(tx):
    return functools.partial(adam_jax.step, tx)


def updating(tx):
    return lambda params, grads, state: tx.update(grads, state, params)


def _wide(x):
    return np.asarray(x).astype(complex if x.dtype.kind == "c" else float)


def _spacing(x, dtype):
    info, size = jnp.finfo(dtype), np.nan_to_num(np.abs(_wide(x)), posinf=0)
    return 2.0 ** np.floor(np.log2(np.maximum(size, float(info.tiny)))) * float(info.eps)


def _assert_near(a, b, step, dtype):
    """All agree to the arithmetic's last bits, but a rare one may be a ``step`` further off.

    Returns where those are.
    """
    eps = float(jnp.finfo(dtype if dtype.itemsize > 2 else jnp.float32).eps)
    tipped = ~np.isclose(a, b, rtol=10 * eps, atol=eps, equal_nan=True)
    step = np.broadcast_to(step, a.shape)[tipped]
    near = np.isclose(a[tipped], b[tipped], rtol=10 * eps, atol=eps + step)
    assert near.all(), (a[tipped][~near][:5], b[tipped][~near][:5])
    assert tipped.sum() <= a.size * 5e-4
    return tipped


def _one_step(a, b):
    narrow = a.dtype.itemsize <= 2
    return np.maximum(_spacing(a, a.dtype), _spacing(b, b.dtype)) if narrow else 0.0


def _fields(codes):
    """Returns the packed word's nu, and its mu with the sign."""
    word = np.asarray(codes).astype(int)
    return np.stack([word >> 5 & 1023, (word & 31) * np.where(word >> 15, -1, 1)])


def _assert_leaf(a, b):
    """Returns the share of itself by which each element may differ: 0 unless it was tipped."""
    if a.dtype == jnp.uint16:
        apart = np.abs(_fields(a) - _fields(b)).max(0)
        assert (apart <= 1).all(), (np.asarray(a)[apart > 1][:5], np.asarray(b)[apart > 1][:5])
        assert apart.sum() <= a.size * 5e-4
        return apart / 3  # A code's neighbours are up to a quarter away, and both codes may tip.
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        np.testing.assert_array_equal(a, b)
        return 0.0
    tipped = _assert_near(_wide(a), _wide(b), _one_step(a, b), a.dtype)
    return tipped * float(jnp.finfo(a.dtype).eps)


def assert_same(ours, plain):
    """A last bit may tip a rare rounding the other way, which moves that element by one step."""
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, plain)
    jax.tree.map(_assert_leaf, ours, plain)


def assert_same_step(ours, plain, params, rate, updates=False):
    """As `assert_same`, for the weights (a list) or their updates, and the state.

    A weight and its residual count as one number. Where a moment was tipped, the step that is
    taken from it may differ by the same share.
    """
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, plain)
    shares, residuals = [0.0] * len(params), {}
    for (path, a), b in zip(
        jax.tree.leaves_with_path(ours[1]), jax.tree.leaves(plain[1]), strict=True
    ):
        leaf = getattr(path[-1], "idx", None)
        if a.dtype == jnp.int8:
            residuals[leaf] = a, b
        elif leaf is None:
            _assert_leaf(a, b)
        else:
            shares[leaf] = shares[leaf] + _assert_leaf(a, b)
    with np.errstate(invalid="ignore"):
        for leaf, (a, b, old) in enumerate(zip(ours[0], plain[0], params, strict=True)):
            new, step = [_wide(a), _wide(b)], _one_step(a, b)
            move = np.nan_to_num(new[1] if updates else new[1] - _wide(old), posinf=0, neginf=0)
            if updates and old.dtype.itemsize <= 2:
                step = step + _spacing(np.abs(_wide(old)) + np.abs(move), old.dtype)
            if leaf in residuals:
                pairs = zip(new, residuals[leaf], strict=True)
                new, step = (
                    [x + _wide(r) * _spacing(x, a.dtype) / 256 for x, r in pairs],
                    step / 256,
                )
            _assert_near(*map(np.asarray, new), step + shares[leaf] * (abs(move) + rate), a.dtype)
