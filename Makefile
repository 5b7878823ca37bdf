# Each target sets up what it needs in $(VENV). The machine needs only Python 3.11+ and make.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin

.PHONY: help demo test test-unit lint format bench paper
.DELETE_ON_ERROR:

help:
	@echo "make demo       rank a simulated stream, live"
	@echo "make test       run the tests (those on Kafka need Java 17 and Maven)"
	@echo "make test-unit  run those that need no server, browser or real data"
	@echo "make lint       check style, types and layers"
	@echo "make format     fix what ruff can"
	@echo "make bench      run the benchmarks"
	@echo "make paper      reproduce the paper's figures"
	@echo "ARGS='...' goes to the demo, pytest or the benchmarks."

demo: $(VENV)/.installed
	@$(BIN)/streamrank demo $(ARGS)

# The kernels are compiled first, so that the workers do not each compile them.
PYTEST = $(BIN)/python -m streamrank.cli.precompile && $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile

test: $(VENV)/.installed-test
	$(PYTEST) $(ARGS)

test-unit: $(VENV)/.installed-test
	$(PYTEST) -m "not integration" $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

paper: $(VENV)/.installed-plot
	$(BIN)/python -m benchmarks.paper $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Each target compiles only the kernels that it needs, so the build hook is skipped.
INSTALL = HATCH_BUILD_NO_HOOKS=true $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@ $(VENV)/.installed
