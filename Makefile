PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c $(CONSTRAINTS)
# TensorFlow comes with its CUDA libraries where there is a GPU.
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU ' && echo '[cuda]')
# Two GPUs where there are two; otherwise two logical devices of the CPU.
DEMO_DEVICE := $(shell test "$$(nvidia-smi -L 2>/dev/null | grep -c '^GPU ')" = 1 && echo cpu || echo auto)

export PATH := $(BIN):$(PATH)

.PHONY: demo setup lint test test-faults test-sanitizers test-gpu gpu-check test-oldest nsys peers

demo: $(VENV)/.installed
	$(BIN)/densedemo gen-data --filename=runs/demo/data.file
	$(BIN)/python -m densedemo.run_sok_mirrored --num_devices=2 --device=$(DEMO_DEVICE) \
		--data_filename=runs/demo/data.file --epochs=2 --eval_fraction=0.1 --output_dir=runs/demo

setup: $(VENV)/.developer
	tools/install_system_packages.sh
	$(BIN)/python -c 'import horovod.tensorflow' 2>/dev/null || \
		PIP_CONSTRAINT="$(CONSTRAINTS) $$PIP_CONSTRAINT" $(BIN)/densedemo install-horovod

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find densedemo tests -regex '.*\.\(h\|cc\|cu\|cuh\)' -exec $(BIN)/clang-format --dry-run --Werror {} +
	$(BIN)/lint-imports
	$(BIN)/mypy

test: setup lint nsys
	tools/install_system_packages.sh --tests
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(PYTEST_ARGS)

test-faults: setup
	$(BIN)/python -m tests.faults --trials=50

test-sanitizers: $(VENV)/.developer
	DENSEDEMO_SANITIZE_ALL=1 $(BIN)/python -m pytest --numprocesses=2 tests/embedding/kernels/test_sanitizers.py

# Installs nothing: it takes the machine's own nvcc, CuPy, NumPy and PyTorch, and no TensorFlow.
gpu-check:
	$(PYTHON) -m densedemo.bench.gpu_check $(GPU_CHECK_ARGS)

test-gpu:
	@test -n "$(CUDA)" || { echo "nvidia-smi lists no GPU here. 'make test' runs on the CPU." >&2; exit 1; }
	$(MAKE) setup
	DENSEDEMO_TEST_DEVICE=gpu $(BIN)/python -m pytest tests/training/test_runners.py -k 'reference or answer' $(PYTEST_ARGS)
	$(BIN)/densedemo bench quick --output_dir=runs/gpu

# The oldest TensorFlow that is supported, and the newest that NVIDIA's SOK is.
test-oldest:
	$(MAKE) setup VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt
	.venv-oldest/bin/python -m pytest --numprocesses=2 --dist=loadfile $(PYTEST_ARGS) \
		$(addprefix tests/,training/test_runners.py training/test_training.py embedding/test_layer.py embedding/engines checkpoint/test_checkpoints.py serving) \
		tests/embedding/kernels/test_conformance.py

# conda-forge's nsight-compute holds a real nsys. Without one, its test is skipped.
nsys: $(VENV)/.installed
	@if ! command -v nsys >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --no-deps -c conda-forge -p $(abspath $(VENV))/nsight nsight-compute && \
		ln -sf $(abspath $(VENV))/nsight/nsight-compute*/host/target-linux-*/nsys $(BIN)/nsys; \
	fi

# The benchmark's peers, in an environment of their own.
peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy
	.venv-peers/bin/pip install --quiet torchmetrics==1.0.3 tensordict pyre-extensions iopath tqdm
	.venv-peers/bin/pip install --quiet --no-deps torchrec==1.8.0

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e '.$(CUDA)'
	touch $@

$(VENV)/.developer: $(VENV)/.installed
	$(PIP) -e '.[dev,mpi,nvcc]'
	touch $@
