# Every target sets up what it needs in .venv. To use the active environment's torch and build tools
# instead, with no network: make VENV= test bench
VENV ?= .venv
TORCH ?= torch==2.13.0
BUILD_DIR ?= build/dev
PYTHON := $(if $(VENV),$(VENV)/bin/python,python3)
TOOLS := $(if $(VENV),$(VENV)/ready)
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# WORKERS=0 runs the tests in one process, as a debugger needs.
WORKERS ?= auto
IN_PARALLEL = -p tests.workers -p no:benchmark -n $(WORKERS) --maxprocesses=8 --dist=worksteal

# One architecture keeps a development build short. With a GPU, the build picks it.
export CUDAARCHS ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),,90)

.PHONY: demo studies test test-python test-versions test-install bench headroom lint format build gpu-check

demo: build
	$(PYTHON) examples/halting.py
	$(PYTHON) examples/byte_model.py

# Every run behind docs/studies.md but ALBERT's, which needs its data.
studies: build
	for seed in 0 1 2; do \
	  for objective in ouro ouro-gate act pondernet reinforce progressive trm trm-every-round; do \
	    $(PYTHON) -m examples.study --objective $$objective --seed $$seed || exit; \
	  done; \
	  $(PYTHON) -m examples.study --task unique-set --seed $$seed || exit; \
	done
	$(PYTHON) -m examples.study.summary

test: test-python
	$(PYTHON) -m tests.emulation.run $(IN_PARALLEL)

test-python: build
	$(PYTHON) -m pytest -q $(IN_PARALLEL) $(TESTS)

# The oldest supported torch, the newest that pip offers, and Clang, each in its own environment.
test-versions:
	$(MAKE) test-python VENV=build/oldest BUILD_DIR=build/oldest/native TORCH=torch==2.10.0
	$(MAKE) test-python VENV=build/newest BUILD_DIR=build/newest/native TORCH=torch
	CXX=clang++ FASTEXIT_CUDA=OFF $(MAKE) test-python VENV=build/clang BUILD_DIR=build/clang/native

test-install: $(TOOLS)
	TORCH='$(TORCH)' $(PYTHON) -m pytest -q -m install tests/test_install.py

bench: build
	$(PYTHON) -m benchmarks $(BENCH)

# Counts the instructions of the CUDA kernels for sm_90. It needs nvcc, and no GPU.
headroom: build
	$(PYTHON) -m benchmarks.headroom --build $(BUILD_DIR) $(BENCH)

# Builds, checks and times on a machine with a GPU, in 8 minutes. CHECK=--help lists the options.
gpu-check: $(TOOLS)
	$(PYTHON) -m tests.gpu_check $(CHECK)

lint: build
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(dir $(shell command -v $(PYTHON)))clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(PYTHON) -m mypy

format: $(TOOLS)
	$(PYTHON) -m ruff check --fix-only -q .
	$(PYTHON) -m ruff format -q .
	$(dir $(shell command -v $(PYTHON)))clang-format -i $(NATIVE_SOURCES)

build: $(TOOLS)
	$(PYTHON) -m pip install -q --no-build-isolation --no-deps -Cbuild-dir=$(BUILD_DIR) -e .

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q 'pip>=25.1'
	$(PYTHON) -m pip install -q '$(TORCH)' --group dev
	touch $@
