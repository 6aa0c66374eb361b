PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Packages are installed uncompiled. Without cached bytecode, every new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all pytest lint docs format

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# The linters use one core, so they run beside the tests.
test: $(VENV)/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

test-all:
	$(MAKE) --no-print-directory test PYTEST_FLAGS=--all-variants

pytest: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet $(PYTEST_FLAGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev,digits,vmas,onnx,plot,video,tune,dask]'
	@touch $@ $(VENV)/installed
