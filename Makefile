PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c $(CONSTRAINTS)
PYTEST := pytest --numprocesses=2
# TensorFlow comes with its CUDA libraries where there is a GPU.
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU ' && echo '[cuda]')
# The extra's nvcc is of CUDA 13. This adds CUDA 12's where the driver or a GPU is too old for that.
INSTALL_NVCC := $(if $(CUDA),$(BIN)/densedemo install-nvcc)
# Two GPUs where there are two; otherwise two logical devices of the CPU.
DEMO_DEVICE := $(shell test "$$(nvidia-smi -L 2>/dev/null | grep -c '^GPU ')" = 1 && echo cpu || echo auto)

export PATH := $(BIN):$(PATH)
# Many containers forbid Python's bytecode files. Each process of each test would then compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup lint test-quick test test-release test-faults test-sanitizers test-gpu gpu-check test-oldest nsys minio peers

# If no nvcc can be had, the job says so itself, should it need one.
demo: $(VENV)/.installed
	-$(INSTALL_NVCC)
	$(BIN)/densedemo gen-data --filename=runs/demo/data.file
	$(BIN)/python -m densedemo.run_sok_mirrored --num_devices=2 --device=$(DEMO_DEVICE) \
		--data_filename=runs/demo/data.file --epochs=2 --eval_fraction=0.1 --output_dir=runs/demo

setup: $(VENV)/.developer
	tools/install_system_packages.sh
	$(INSTALL_NVCC)
	$(BIN)/python -c 'import horovod.tensorflow' 2>/dev/null || \
		PIP_CONSTRAINT="$(CONSTRAINTS) $$PIP_CONSTRAINT" $(BIN)/densedemo install-horovod

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find densedemo tests -regex '.*\.\(h\|cc\|cu\|cuh\)' -exec $(BIN)/clang-format --dry-run --Werror {} +
	$(BIN)/lint-imports
	$(BIN)/mypy

# What needs no launcher and no compiler beyond the kernels' first build.
test-quick: $(VENV)/.developer
	$(BIN)/python -m $(PYTEST) -m 'not slow and not release' $(PYTEST_ARGS)

test: setup lint nsys minio
	tools/install_system_packages.sh --tests
	$(BIN)/python -m $(PYTEST) -m 'not release' $(PYTEST_ARGS)

# Everything that `make test` leaves out.
test-release: setup minio
	$(PIP) pyspark
	tools/install_system_packages.sh --tests --browser
	$(BIN)/python -m $(PYTEST) -m release $(PYTEST_ARGS)
	$(MAKE) test-faults
	$(MAKE) test-oldest PYTEST_ARGS=

test-faults: setup
	$(BIN)/python -m tests.faults --trials=50

test-sanitizers: $(VENV)/.developer
	$(BIN)/python -m $(PYTEST) --dist=load tests/kernels/test_sanitizers.py

# Installs nothing: it takes the machine's own nvcc, CuPy, NumPy and PyTorch, and no TensorFlow.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(GPU_CHECK_ARGS)

test-gpu:
	@test -n "$(CUDA)" || { echo "nvidia-smi lists no GPU here. 'make test' runs on the CPU." >&2; exit 1; }
	$(MAKE) setup
	DENSEDEMO_TEST_DEVICE=gpu $(BIN)/python -m pytest tests/runner/test_runners.py -k 'reference or answer' $(PYTEST_ARGS)
	$(BIN)/densedemo bench quick --output_dir=runs/gpu

OLDEST_TESTS := runner/test_runners.py runner/test_loop.py training/test_trainer.py training/test_metrics.py training/test_diagnosis.py training/analysis \
	models/test_models.py models/test_zoo.py layers embedding/test_layer.py embedding/test_snapshot.py training/step baselines kernels/test_conformance.py \
	checkpoint/test_checkpoints.py checkpoint/test_weights.py runner/test_profile.py runner/test_warnings.py serving \
	data/test_sources.py data/test_folders.py

# The oldest TensorFlow that is supported, and the newest that NVIDIA's SOK is.
# Its cases are those of `make test`, which take in every runner, transport and kind of kernels.
test-oldest:
	$(MAKE) setup VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt
	.venv-oldest/bin/python -m $(PYTEST) -m 'not release' $(PYTEST_ARGS) $(addprefix tests/,$(OLDEST_TESTS))

# conda-forge's nsight-compute holds a real nsys. Without one, its test is skipped.
nsys: $(VENV)/.installed
	@if ! command -v nsys >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --no-deps -c conda-forge -p $(abspath $(VENV))/nsight nsight-compute && \
		ln -sf $(abspath $(VENV))/nsight/nsight-compute*/host/target-linux-*/nsys $(BIN)/nsys; \
	fi

# The tests of object stores start a real S3 server. Without one, they are skipped.
minio: $(VENV)/.installed
	@if ! command -v minio >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes -c conda-forge -p $(abspath $(VENV))/minio minio-server && \
		ln -sf $(abspath $(VENV))/minio/bin/minio $(BIN)/minio; \
	fi

# The benchmark's peers, in an environment of their own.
peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy msgspec pyfarmhash wcmatch zlib-ng
	.venv-peers/bin/pip install --quiet torchmetrics==1.0.3 tensordict pyre-extensions iopath tqdm
	.venv-peers/bin/pip install --quiet --no-deps torchrec==1.8.0

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e '.$(CUDA)'
	touch $@

$(VENV)/.developer: $(VENV)/.installed
	$(PIP) -e '.[dev,mpi,nvcc,serve]'
	touch $@
