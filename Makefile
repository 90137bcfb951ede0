# Each target sets up its own environment, and needs only Python 3.11 or newer and a C compiler.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint protos bench

demo: .venv/installed-base
	$(BIN)/tunefarm tune bmm 16 384 384 64

test: .venv/installed-dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHON=$(PYTHON) protos/generate.sh --check

protos:
	PYTHON=$(PYTHON) protos/generate.sh

bench: .venv/installed-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.kernels $(BENCH_ARGS)

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(filter-out [base],[$*])'
	$(BIN)/python -m compileall -q farm protos tracker device_agent
	touch $@
