import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adam_jax.half_life import b2_from_half_life, rescale_b2


@pytest.mark.parametrize(("half_life", "batch_size"), [(1, 1), (693, 1), (1e7, 4096), (10, 40)])
def test_weight_halves_after_one_half_life(half_life, batch_size):
    b2 = b2_from_half_life(half_life, batch_size)
    assert b2 ** (half_life / batch_size) == pytest.approx(0.5, rel=1e-10)


@pytest.mark.parametrize("new_batch_size", [1, 512, 4096])
def test_rescaling_keeps_the_half_life(new_batch_size):
    rescaled = rescale_b2(b2_from_half_life(1e5, 512), 512, new_batch_size)
    assert 1 - rescaled == pytest.approx(1 - b2_from_half_life(1e5, new_batch_size), rel=1e-9)


def test_python_numbers_give_exact_python_floats():
    got = b2_from_half_life(10**12, 3), rescale_b2(0.95, 512, 1)
    assert got == (2.0 ** (-3 / 10**12), 0.95 ** (1 / 512))
    assert {type(x) for x in got} == {float}


@pytest.mark.parametrize("lift", [lambda f: f, jax.jit, jax.vmap])
@pytest.mark.parametrize("dtype", [np.uint32, np.float32, jnp.bfloat16])
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_arrays_and_tracers(lift, dtype, array):
    def rates(size):
        return b2_from_half_life(2**32, size), rescale_b2(size / 2**23, size, 2**21)

    want = [0.5 ** np.array([2.0**-12, 2.0**-10]), [1 / 64, 0.5**0.5]]
    got = lift(rates)(array([2**20, 2**22], dtype))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-7)


def test_each_element_of_an_array_is_checked():
    with pytest.raises(ValueError, match=r"^half_life must be positive"):
        b2_from_half_life(np.array([1, 0]))
    with pytest.raises(ValueError, match=r"^b2 must lie in"):
        rescale_b2(jnp.array([0.9, 1.0]), 1, 2)


def test_no_memory_stays_no_memory():
    assert rescale_b2(0.0, 8, 2) == 0


@pytest.mark.parametrize("bad", [0, -1, math.inf, math.nan])
def test_amounts_must_be_positive(bad):
    with pytest.raises(ValueError, match=f"^half_life must be positive.*got {bad}"):
        b2_from_half_life(bad)
    with pytest.raises(ValueError, match=r"^batch_size must be positive"):
        b2_from_half_life(10, bad)
    with pytest.raises(ValueError, match=r"^new_batch_size must be positive"):
        rescale_b2(0.9, 8, bad)


@pytest.mark.parametrize("bad", [1.0, -0.1, math.nan])
def test_b2_must_be_a_decay_rate(bad):
    with pytest.raises(ValueError, match=rf"b2 must lie in \[0, 1\), got {bad}"):
        rescale_b2(bad, 8, 4)
