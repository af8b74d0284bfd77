# `make run` and `make test` each do all the set-up they need.

PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Most tests spend their time compiling, on one core. Idle threads must sleep, to leave it free.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal
# torchvision is built for one PyTorch, so the tests of published networks have their own.
MODELS_VENV ?= .venv-models
MODELS_TORCH := torch==2.14.1 torchvision==0.29.1
DATA := /usr/share/datasets/fashion-mnist

# Succeeds only where apt exists and may be used without a password.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo -n)
APT := $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends
apt_install = { $(APT) install $(1) || { $(APT) update && $(APT) install $(1); }; } >/dev/null 2>&1

.PHONY: run test test-gpu test-models check-gpu lint format setup data browser clean

run: setup  ## Train LeNet on Fashion-MNIST. Options go in ARGS: make run ARGS="--epochs 3"
	$(BIN)/convpool train $(ARGS)

test: setup browser lint
	$(PYTEST)

test-gpu: $(INSTALLED)  ## On a GPU where there is one, and otherwise in Triton's interpreter.
	@$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install -q -e ".[gpu]"
	$(PYTEST) tests/gpu

test-models: $(MODELS_VENV)/.installed  ## Published networks against PyTorch in float64.
	PYTHONPATH=src OMP_WAIT_POLICY=passive $(MODELS_VENV)/bin/python -m pytest \
		-n auto --maxprocesses 4 --dist worksteal tests/published $(ARGS)

check-gpu: setup test-gpu  ## Needs a GPU: checks the Triton kernels, and times them beside cuDNN.
	$(BIN)/convpool bench --device cuda
	$(BIN)/convpool bench --device cuda --networks

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

setup: $(INSTALLED) data

data:
	@test -d $(DATA) || { echo "Installing Debian's dataset-fashion-mnist"; \
		$(call apt_install,dataset-fashion-mnist); } \
		|| echo "It cannot be installed here: convpool train will download the data instead."

browser:
	@command -v chromium >/dev/null || { echo "Installing Debian's chromium"; \
		$(call apt_install,chromium); } \
		|| echo "It cannot be installed here: the tests of pages will look for Chrome, or skip."

$(BIN)/pip $(MODELS_VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "convpool needs Python 3.11 or newer: make PYTHON=python3.12"; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || $(call apt_install,python3-venv) || true
	$(PYTHON) -m venv $(@:/bin/pip=)

# PyTorch's default build for Linux brings several GB of CUDA libraries. Without an NVIDIA GPU,
# look for the CPU build first: in pip's own sources, then through uv, which knows where PyTorch
# publishes it. The last line accepts either build, and takes the default one if neither came.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	@echo "Installing PyTorch and convpool into $(VENV)"
	@test "$$(uname)" != Linux || command -v nvidia-smi >/dev/null \
		|| $(BIN)/pip install -q --no-deps $(TORCH)+cpu 2>/dev/null \
		|| { $(BIN)/pip install -q uv \
			&& $(BIN)/uv pip install --python $(BIN)/python --no-deps --torch-backend cpu $(TORCH); } \
		|| echo "Found no CPU build of PyTorch: taking the default one."
	$(BIN)/pip install -q $(TORCH) -e ".[dev]"
	@touch $@

# An environment that you name with MODELS_VENV is yours, and is used as it is.
$(MODELS_VENV)/.installed: pyproject.toml | $(MODELS_VENV)/bin/pip
ifeq ($(origin MODELS_VENV),file)
	@echo "Installing PyTorch, torchvision, timm and the other peers into $(MODELS_VENV)"
	$(MODELS_VENV)/bin/pip install -q $(MODELS_TORCH) -e ".[bench]" hypothesis pytest pytest-xdist
	@touch $@
endif

clean:
	rm -rf $(VENV) .venv-models $(EMULATED) build dist .hypothesis .*_cache

include tests/emulated.mk  # make test-arm, make test-no-avx
