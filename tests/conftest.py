import functools

import jax
import pytest

import adam_jax


@pytest.fixture(scope="session")
def step():
    """`adam_jax.step`, compiled once for equal optimizers and shapes."""
    return jax.jit(adam_jax.step, static_argnums=0)


@pytest.fixture(scope="session")
def temporaries():
    """The bytes of temporaries in a step that is given its weights and state for good."""

    def measure(tx, params, grads):
        donating = jax.jit(functools.partial(adam_jax.step, tx), donate_argnums=(0, 2))
        compiled = donating.lower(params, grads, jax.eval_shape(tx.init, params)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    return measure
