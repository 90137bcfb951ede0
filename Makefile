# Each target sets up its own environment, and needs only Python 3.11 or newer and a C compiler.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-floors lint protos bench gpu-check

demo: .venv/installed-$(if $(wildcard /dev/nvidia[0-9]*),cuda,base)
	$(BIN)/tunefarm tune bmm 16 384 384 64

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(PYTEST_ARGS)

test-quick: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal -m quick $(PYTEST_ARGS)

# The PyTorch backend, the ONNX reader and the CUDA compiler, with the oldest PyTorch, onnx and NVRTC that pyproject.toml allows.
FLOORS := torch==2.6.0 onnx==1.17.0 nvidia-cuda-nvrtc-cu12==12.4.127 nvidia-cuda-runtime-cu12==12.4.127
test-floors: .venv-floors/installed
	.venv-floors/bin/python -m pytest --numprocesses 3 --dist worksteal $(PYTEST_ARGS) -k 'not nvrtc_13' \
		tests/pytorch --ignore tests/pytorch/test_onnx.py --ignore tests/pytorch/test_generate.py tests/runtime tests/kernels/test_core.py \
		tests/onnx_models/test_reading.py \
		$(addprefix tests/gpu/test_,$(addsuffix .py,contraction_results transformer_results attention_results narrow_results narrow_space space benchmarks own_kernels))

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

# It installs nothing, so it works with no network: any Python with numpy, ml_dtypes and NVRTC will do.
gpu-check:
	PYTHONPATH=farm:device_agent $(if $(wildcard .venv/installed-cuda .venv/installed-dev),$(BIN)/python,$(PYTHON)) \
		-m benchmarks.gpu_check -o $(or $(OUT),gpu-check) $(GPU_CHECK_ARGS)

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(filter-out [base],[$*])'
	$(BIN)/python -m compileall -q farm protos tracker device_agent
	touch $@

.venv-floors/installed: pyproject.toml constraints.txt Makefile
	test -x .venv-floors/bin/pip || $(PYTHON) -m venv .venv-floors
	grep -v $(foreach floor,$(FLOORS),-e '^$(firstword $(subst ==, ,$(floor)))==') constraints.txt > .venv-floors/constraints.txt
	.venv-floors/bin/pip install --quiet --constraint .venv-floors/constraints.txt --editable '.[cuda,onnx,postgres,torch]' \
		$(FLOORS) psutil pytest pytest-xdist transformers
	touch $@
