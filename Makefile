PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-torch lint

demo: $(VENV)/has-demo
	$(VENV)/bin/python -m examples.digits

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

# The same tests, where the comparisons with PyTorch cannot be skipped.
test-torch: $(VENV)/has-test
	$(VENV)/bin/python -m pip install -q torch==2.13.0
	$(MAKE) test PYTEST_ARGS=--require-torch

lint: $(VENV)/has-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[$*]"
	touch $@
