# Each target builds the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

.PHONY: bench test lint test-oldest test-emulated

bench: $(VENV)/.run
	$(VENV)/bin/fusedlinear-bench run $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The kernel and launch tests on the oldest supported stack. Its interpreter needs an older NumPy.
test-oldest: $(VENV)-oldest/.dev
	$(VENV)-oldest/bin/python -m pytest -n auto --dist worksteal -m "kernels or machine_code" $(ARGS)

# The compiled kernels in the emulator: Hopper on both stacks, and Ampere on the newer.
EMULATED = -m pytest -n auto --dist worksteal -m emulated $(ARGS)
test-emulated: $(VENV)/.dev $(VENV)-oldest/.dev
	$(VENV)-oldest/bin/python $(EMULATED) --emulate h100
	$(VENV)/bin/python $(EMULATED) --emulate h100
	$(VENV)/bin/python $(EMULATED) --emulate a100

%/pyvenv.cfg:
	$(PYTHON) -m venv $*

$(VENV)/.run: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q --no-compile -e ".[charts]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q --no-compile -e ".[test,models,lint]"
	touch $@ $(VENV)/.run

$(VENV)-oldest/.dev: pyproject.toml | $(VENV)-oldest/pyvenv.cfg
	$(VENV)-oldest/bin/python -m pip install -q --no-compile -e ".[test]" "torch==2.11.*" "numpy<2.4"
	touch $@
