# Each target sets up its own environment, and needs only Python 3.11 or newer and a C compiler.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint protos bench gpu-check

demo: .venv/installed-$(if $(wildcard /dev/nvidia[0-9]*),cuda,base)
	$(BIN)/tunefarm tune bmm 16 384 384 64

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(PYTEST_ARGS)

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

# It installs nothing, so it works with no network: any Python with numpy and NVRTC will do.
gpu-check:
	PYTHONPATH=farm:device_agent $(if $(wildcard .venv/installed-cuda .venv/installed-dev),$(BIN)/python,$(PYTHON)) \
		-m benchmarks.gpu_check -o $(or $(OUT),gpu-check) $(GPU_CHECK_ARGS)

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(filter-out [base],[$*])'
	$(BIN)/python -m compileall -q farm protos tracker device_agent
	touch $@
