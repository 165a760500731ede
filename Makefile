PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TWO_PROCESSES := -n 2 --dist loadfile

.PHONY: quickstart test test-slow lint

quickstart: $(VENV)/.base
	$(BIN)/python tools/run.py --gin=gin/quickstart.gin

test test-slow: export OMP_NUM_THREADS = 1

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(TWO_PROCESSES) -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest $(TWO_PROCESSES) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ $(VENV)/.base
