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

# Tests that use each dependency, with the oldest release of it that pyproject.toml allows.
FLOOR_TESTS := cli/test_finish.py cli/test_list_reading.py end_to_end/test_learning.py end_to_end/test_standalone.py \
	formats/test_checkpoints.py kernels/test_core.py model onnx_models/test_reading.py pytorch runtime web/test_api.py \
	$(patsubst %,tracker/test_%.py,metrics protocol standby store tls) \
	$(patsubst %,gpu/test_%.py,attention_results contraction_results narrow_results own_kernels space transformer_results)
# Two tests list a model's kernels, which differ with transformers 5.0: Llama has one more product at a single token,
# and GPT-2's eager attention is not fused.
test-floors: .venv-floors/installed
	.venv-floors/bin/python -m pytest --numprocesses 3 --dist worksteal $(PYTEST_ARGS) \
		-k 'not nvrtc_13 and not (a_new_shape_costs and llama) and not (transformers_run_on_kernels and gpt2-eager)' \
		$(addprefix tests/,$(FLOOR_TESTS)) --ignore tests/pytorch/test_onnx.py --ignore tests/pytorch/test_generate.py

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

# uv unpacks PyTorch's CUDA libraries much sooner than pip does.
.venv-floors/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/pip install --quiet --constraint constraints.txt uv
	$(PYTHON) tests/packaging/floors.py > .venv-floors/floors.txt
	.venv-floors/bin/uv pip install --quiet --no-cache --no-python-downloads --python .venv-floors --constraints .venv-floors/floors.txt \
		--build-constraints .venv-floors/floors.txt --editable '.[checkpoints,cuda,onnx,postgres]' \
		$(shell grep -E '^(hypothesis|jsonschema|playwright|psutil|pytest|pytest-xdist)==' constraints.txt)
	touch $@
