PYTHON ?= python3
VENV ?= .venv
PYTEST = $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-torch test-demos test-h100 lint

demo: $(VENV)/has-demo
	$(VENV)/bin/python -m examples.digits

test: $(VENV)/has-test
	$(PYTEST) --ignore tests/demos $(PYTEST_ARGS)

# The notebooks, the examples and the accelerator's benchmark.
test-demos: $(VENV)/has-test
	$(PYTEST) tests/demos

# The same tests, where the comparisons with PyTorch cannot be skipped.
test-torch: $(VENV)/has-test
	$(VENV)/bin/python -m pip install -q torch==2.13.0
	$(MAKE) test PYTEST_ARGS=--require-torch

# Compiles for an H100 without one. This needs Python 3.12 or later, and downloads 1.4 GB.
H100_VENV ?= .venv-h100
test-h100:
	$(MAKE) $(H100_VENV)/has-h100 VENV=$(H100_VENV)
	$(H100_VENV)/bin/python -c "import jax_cuda13_plugin"
	JAX_PLATFORMS=cpu $(H100_VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 tests/h100

lint: $(VENV)/has-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[$*]"
	touch $@
