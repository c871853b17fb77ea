# Each target builds the environment that it needs, in $(VENV).
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
VENV ?= .venv
ARGS ?=
PYTEST = -m pytest -n auto --dist worksteal

.PHONY: bench test test-slow lint test-oldest test-newest test-emulated

bench: $(VENV)/.run
	$(VENV)/bin/fusedlinear-bench run $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Capture reads and rewrites bytecode, which changes with each release of Python.
CAPTURE = tests/conversion/test_dynamo_internals.py tests/conversion/test_fuse_python.py
test-newest: $(VENV)-newest/.dev
	$(VENV)-newest/bin/python $(PYTEST) $(CAPTURE) -m "not slow" $(ARGS)

# On the oldest supported stack, what depends on torch's and Triton's versions: their private APIs, tracing,
# stored files, and the machine code for Hopper. `test-emulated` checks its kernels' results.
VERSIONED = $(CAPTURE) tests/test_private.py tests/test_compile.py tests/test_stored_formats.py \
	tests/test_machine_code.py tests/conversion/test_torch_internals.py tests/conversion/test_compile_backend.py
test-oldest: $(VENV)-oldest/.dev
	$(VENV)-oldest/bin/python $(PYTEST) $(VERSIONED) -m "not slow or machine_code" \
		-k "not (a100 or rtx4090 or opcheck)" $(ARGS)

# The compiled kernels in the emulator. Each is a compile, so only the newer stack on Hopper runs every test.
test-emulated: $(VENV)/.dev $(VENV)-oldest/.dev
	$(VENV)/bin/python $(PYTEST) -m emulated --emulate h100 $(ARGS)
	$(VENV)-oldest/bin/python $(PYTEST) -m emulated --emulate h100 -k "unchecked or test_assembler" $(ARGS)
	$(VENV)/bin/python $(PYTEST) -m emulated --emulate a100 -k unchecked $(ARGS)

$(VENV)-oldest/pyvenv.cfg: override PYTHON = $(OLDEST_PYTHON)
$(VENV)-newest/pyvenv.cfg: override PYTHON = $(NEWEST_PYTHON)
%/pyvenv.cfg:
	$(PYTHON) -m venv $*

$(VENV)/.run: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q --no-compile -e ".[charts]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -q --no-compile -e ".[test,models,lint]"
	touch $@ $(VENV)/.run

$(VENV)-newest/.dev: pyproject.toml | $(VENV)-newest/pyvenv.cfg
	$(VENV)-newest/bin/python -m pip install -q --no-compile -e ".[test]"
	touch $@

# Triton 3.6's interpreter needs an older NumPy.
$(VENV)-oldest/.dev: pyproject.toml | $(VENV)-oldest/pyvenv.cfg
	$(VENV)-oldest/bin/python -m pip install -q --no-compile -e ".[test]" "torch==2.11.*" "numpy<2.4"
	touch $@
