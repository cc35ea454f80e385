PYTHON ?= python3
WORKERS ?= 3
PARALLEL := -n $(WORKERS) --dist loadfile --no-loadscope-reorder
BIN := .venv/bin
INSTALLED := .venv/installed
CUDA := .venv/cuda

.PHONY: setup cuda-setup demo test test-slow test-cuda test-gpu gpu-report test-wheel lint docs benchmark-setup

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/polyenc demo

# The workers share the cores, so a second thread in each would only spin.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m 'not slow' $(PARALLEL)

test-slow: setup
	$(BIN)/python -m pytest -m slow $(PARALLEL)

# What `pip install` gives a user: the CUDA build of torch, and the newest DeepSpeed that we allow.
cuda-setup: $(CUDA)/installed

$(CUDA)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(CUDA)
	grep -Ev '^(torch|deepspeed)==' constraints.txt > $(CUDA)/constraints.txt
	DS_BUILD_OPS=0 $(CUDA)/bin/python -m pip install --quiet -c $(CUDA)/constraints.txt torch==2.14.1 -e . \
		pytest pytest-timeout pytest-xdist
	touch $@

test-cuda: cuda-setup
	OMP_NUM_THREADS=1 POLYENC_TEST_GPU=null $(CUDA)/bin/python -m pytest tests/cuda -n 2 --dist worksteal

# It installs nothing, since a GPU's host is often offline: run `make benchmark-setup` first, or give GPU_PYTHON.
GPU_PYTHON ?= $(BIN)/python
gpu-report:
	$(GPU_PYTHON) -m benchmarks.gpu_report

test-gpu: setup
	POLYENC_TEST_GPU=real $(BIN)/python -m pytest -m gpu

test-wheel:
	PYTHON=$(PYTHON) .ci/check-install wheel

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/write_keys.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --nitpicky --fresh-env docs site

benchmark-setup: setup
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[benchmarks]'
