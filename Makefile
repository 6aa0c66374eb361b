PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := supersuit,digits,vmas,openspiel,jaxmarl,onnx,video,tune,dask,tables,minari,wandb,mlflow,hub
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Packages are installed uncompiled. Without cached bytecode, every new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest pytest lint docs tables format

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# The linters use one core, so they run beside the tests.
test: $(VENV)/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet -m 'not slow' $(PYTEST_FLAGS)

test-slow: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --quiet -m slow $(PYTEST_FLAGS)

# Pins each dependency to its lower bound in setup.py, and runs tests that between them use every one.
LOWEST_VENV ?= build/lowest
LOWEST_TESTS ?= tests/cli tests/experiments tests/storage/test_formats.py tests/envs/test_registry.py \
	tests/envs/test_sb3_tools.py tests/tasks/test_learning_rates.py tests/tasks/test_vmas.py \
	tests/envs/test_jaxmarl.py tests/learner/test_compile_changes.py tests/learner/test_compile_machines.py \
	tests/learner/test_compile.py::test_built_kernels_agree_for_td3 tests/kernels \
	tests/distributed/test_ranks.py::test_two_ranks \
	tests/sharing tests/deployment/test_onnx.py tests/deployment/test_sb3_files.py \
	tests/deployment/test_zoo.py::test_the_commands_fall_back_on_the_zoo
# This test plays Taxi-v4, which the oldest Gymnasium lacks.
NEEDS_NEWER := tests/envs/test_registry.py::test_a_gymnasium_envs_masks_are_obeyed
test-lowest:
	test -d $(LOWEST_VENV) || $(PYTHON) -m venv $(LOWEST_VENV)
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' setup.py | sed 's/>=/==/' > $(LOWEST_VENV)/lowest.txt
	$(LOWEST_VENV)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST_VENV)/lowest.txt \
		--editable '.[$(EXTRAS)]' hypothesis lbforaging moviepy 'pettingzoo[sisl]' pytest
	$(LOWEST_VENV)/bin/python -m pytest --quiet --deselect $(NEEDS_NEWER) $(PYTEST_FLAGS) $(LOWEST_TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build

# Rewrites the manual's tables of arguments from the code.
tables: $(VENV)/installed-dev
	$(BIN)/python -m tools.argument_tables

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
	$(INSTALL) --editable '.[dev,$(EXTRAS)]'
	@touch $@ $(VENV)/installed
