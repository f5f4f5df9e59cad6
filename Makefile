PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as a pinned build of torch.
PINS ?=
BIN = $(VENV)/bin

.PHONY: train test lint docs bench

train: $(VENV)/installed
	$(BIN)/python -m rl_zoo3.train --algo primaldual

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-docs
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

bench: $(VENV)/installed-bench
	$(BIN)/python tests/benchmarks/speed.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet $(PINS) --editable ".[$*]"
	touch $@

# Box2D and dm-tree have no wheels, and their builds need tools that they do not declare.
# A later dm-tree does not build against Debian's Abseil.
$(VENV)/installed-bench: $(VENV)/installed
	$(BIN)/pip install --quiet swig setuptools cmake pybind11
	PATH="$(abspath $(BIN)):$$PATH" CMAKE_TOOLCHAIN_FILE="$(abspath tests/benchmarks/dm_tree.cmake)" \
		CMAKE_PREFIX_PATH="$$($(BIN)/pybind11-config --cmakedir)" $(BIN)/pip install --quiet --no-build-isolation \
		box2d-py dm-tree==0.1.9
	$(BIN)/pip install --quiet $(PINS) --editable ".[bench]"
	touch $@
