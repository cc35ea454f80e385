PYTHON ?= python3
WORKERS ?= 3
PARALLEL := -n $(WORKERS) --dist loadfile --no-loadscope-reorder
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: setup demo test test-slow test-gpu test-wheel lint benchmark-setup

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

test-gpu: setup
	POLYENC_TEST_GPU=real $(BIN)/python -m pytest -m gpu

test-wheel:
	PYTHON=$(PYTHON) .ci/check-install wheel

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark-setup: setup
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[benchmarks]'
