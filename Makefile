PYTHON ?= python3
VENV ?= .venv
# Installed before anything else, so that no dependency picks the build. It may hold pip options such as --index-url.
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=
# For an archive that macOS can install: `slicer.app.revision` and the version of the Slicer it is for.
SLICER_REVISION ?=
SLICER_VERSION ?=
# What Slicer on macOS is limited to: torch 2.2.2, numpy 1.26 and no Triton. It needs Python 3.10 to 3.12.
OLDEST_VENV ?= .venv-oldest
OLDEST_TESTS := $(addprefix Testing/,test_correct.py test_phantom.py metal planes kernels/test_projection.py kernels/test_scan.py networks/test_marmamba.py networks/test_weights.py)

BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip
OLDEST_PYTHON := $(OLDEST_VENV)/$(notdir $(BIN))/python

.PHONY: demo test test-oldest lint extension
.DELETE_ON_ERROR:

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/python -m ctmar demo build/demo.png --overwrite

# Files run side by side. An idle OpenMP thread would spin on the core that another file needs.
test: $(VENV)/.installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_PYTHON) -m pytest $(OLDEST_TESTS) $(PYTEST_ARGS)

extension: $(VENV)/pyvenv.cfg
	$(BIN)/python Packaging/build_extension.py $(SLICER_VERSION:%=--slicer %) $(SLICER_REVISION:%=--macos-revision %)

lint: $(VENV)/.installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy Logic/ctmar Logic/SlicerMARLib Packaging training $(wildcard *Module/*Module.py)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: | $(VENV)/pyvenv.cfg
	$(PIP) show --quiet torch 2>/dev/null || $(PIP) install $(TORCH)
	touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.torch
	$(PIP) install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.torch
	$(PIP) install --editable ".[dev]"
	touch $@ $(VENV)/.installed

$(OLDEST_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_PYTHON) -m pip install torch==2.2.2 numpy==1.26.4 --editable . hypothesis pytest SimpleITK einops
	$(OLDEST_PYTHON) -m pip install --no-deps mambapy
	$(OLDEST_PYTHON) -m pip uninstall --yes triton
	touch $@
