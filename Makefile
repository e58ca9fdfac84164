PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CUDA_BIN := .venv-cuda/bin
CUDA_INSTALLED := .venv-cuda/installed
SEAWEEDFS := $(CURDIR)/.venv/seaweedfs
# What TRL and verl import. Their own requirements would replace our transformers, and verl's hydra breaks pytest.
PEERS_IMPORT := datasets ray omegaconf codetiming fastapi uvicorn torchdata cloudpickle importlib_metadata orjson pyvers

.PHONY: install install-cuda demo test test-cuda test-layouts test-outside lint benchmark benchmark-cuda gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# A CUDA build of torch, for the null GPU. It needs g++, and no GPU.
install-cuda: $(CUDA_INSTALLED)

$(CUDA_INSTALLED): pyproject.toml constraints-cuda.txt
	test -x $(CUDA_BIN)/python || $(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/pip install --quiet --constraint constraints-cuda.txt --editable ".[test-cuda]"
	touch $@

demo: install
	$(BIN)/megatron-lite demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

test-cuda: install-cuda
	$(CUDA_BIN)/pytest --numprocesses 2 --dist worksteal --quiet tests/cuda

# 400 generated layouts against one process; `test` runs the first 24 of them.
test-layouts: install
	LAYOUT_EXAMPLES=100 $(BIN)/pytest --numprocesses 2 --quiet tests/training/test_any_layout.py

# Real models from Hugging Face, megatron-core, TRL, verl, and llama.cpp if it is on PATH or in LLAMA_CPP_BIN.
# The tests of object stores run again on SeaweedFS, which comes from conda-forge unless `weed` is on PATH.
test-outside: install
	command -v weed || test -x $(SEAWEEDFS)/bin/weed || ! command -v micromamba || \
		micromamba create --yes --quiet --prefix $(SEAWEEDFS) --channel conda-forge seaweedfs
	$(BIN)/pip install --quiet --no-deps megatron-core==0.16.1 trl==1.20.0 verl==0.9.1 tensordict==0.10.0
	$(BIN)/pip install --quiet --constraint constraints.txt $(PEERS_IMPORT)
	$(BIN)/pip install --quiet lm-eval==0.4.13
	PATH="$$PATH:$(SEAWEEDFS)/bin" $(BIN)/pytest -m download --quiet -rs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.families

benchmark-cuda: install-cuda
	$(CUDA_BIN)/pip install --quiet --constraint constraints-cuda.txt --requirement benchmarks/cuda/requirements.txt
	@# Apart from the rest, since the product uses it wherever it is installed, and so `make test-cuda` would.
	$(CUDA_BIN)/pip install --quiet --upgrade --no-deps --target .venv-cuda/fla fla-core==0.6.2
	PYTHONPATH=$(CURDIR)/.venv-cuda/fla $(CUDA_BIN)/python -m benchmarks.cuda

# Uses the ambient Python and installs nothing.
gpu-check:
	python -m benchmarks.gpu_check
