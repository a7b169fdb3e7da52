import pytest


@pytest.fixture(autouse=True)
def _small_models_are_stepped_like_large_ones(monkeypatch):
    monkeypatch.setattr("adam_jax._wrappers.value_and_step.FEWEST_WEIGHTS", 0)
