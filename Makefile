PYTHON ?= python3
VENV ?= .venv
# Installed before anything else, so that no dependency picks the build. It may hold pip options such as --index-url.
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=

BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip

.PHONY: demo test lint
.DELETE_ON_ERROR:

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/python -m ctmar demo build/demo.png --overwrite

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy Logic/ctmar Logic/SlicerMARLib training $(wildcard *Module/*Module.py)

$(VENV)/.torch:
	test -f $(VENV)/pyvenv.cfg || $(PYTHON) -m venv $(VENV)
	$(PIP) show --quiet torch 2>/dev/null || $(PIP) install $(TORCH)
	touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.torch
	$(PIP) install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.torch
	$(PIP) install --editable ".[dev]"
	touch $@ $(VENV)/.installed
