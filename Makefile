# Each target sets up what it needs in $(VENV), and does so again when pyproject.toml or this file changes.
#
#   make demo [FILES="book.txt src/"]   train a small GPT on attn and on PyTorch's SDPA
#   make test [ARGS="-k dropout"]       run the tests, all but the slow sweeps
#   make sweeps                         the slow sweeps: compiling kernels, whole programs, and long lists of cases
#   make emulate                        the CUDA kernels of three cards, run on the CPU
#   make vllm [VLLM=0.26.0]             real vLLM on attn against transformers, on the CPU
#   make xformers [ARGS="--cases 0"]    a sample of xformers' own tests under the alias, or all of them
#   make release                        install from a wheel and from a git URL, and run as a user would
#   make lint                           ruff and mypy
#   make bench [ARGS="grid features"]   run the benchmarks
#   make nvidia [ATTN_TARGET=sm_80]     on Turing, Ampere, Ada or consumer Blackwell: conformance, then benchmarks
#   make rocm                           on an AMD GPU: the conformance suite, then the benchmarks

PYTHON ?= python3
VENV ?= .venv
VLLM ?= 0.36.0
XFORMERS := 0.0.35
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := $(PIP) install --quiet
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist loadgroup

EMULATED := tests/conformance/test_catalogue.py tests/precision/test_results.py tests/backends/cuda -k "test_small or target"

NVIDIA_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m 1 ^GPU)
AMD_GPU := $(if $(NVIDIA_GPU),,$(wildcard /dev/kfd))
LINUX := $(filter Linux,$(shell uname))

# pip's arguments for torch, unless $(VENV) has one already. With no GPU it is the release that CI tests.
TORCH ?= $(if $(NVIDIA_GPU)$(AMD_GPU),torch,torch==2.13.0)

installed = $(BIN)/python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("$(1)"))'

# FILES holds names, which neither make nor the shell may read as code. `\ ` is a space within one.
unexport FILES
quoted = '$(subst ','\'',$(1))'
# While words are split, ?s stands for such a space and ?q for a question mark.
NAMES = $(subst \ ,?s,$(subst ?,?q,$(value FILES)))
FILE_ARGUMENTS = $(foreach name,$(NAMES),$(call quoted,$(if $(filter -%,$(name)),./)$(subst ?q,?,$(subst ?s, ,$(name)))))

.PHONY: demo test sweeps emulate vllm xformers release lint bench nvidia rocm

demo: $(VENV)/.base
	@$(BIN)/python -m examples.demo $(ARGS) $(FILE_ARGUMENTS)

bench: $(VENV)/.base
	@$(BIN)/python -m benchmarks $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) --maxprocesses 16 -m "not slow" $(ARGS)

sweeps: $(VENV)/.dev
	$(PYTEST) --maxprocesses 16 -m slow $(ARGS)

emulate: $(VENV)/.dev
	set -e; for target in $(or $(ATTN_TARGET),sm_75 sm_86 sm_90); do \
		CUDA_VISIBLE_DEVICES= ATTN_TARGET=$$target $(PYTEST) --maxprocesses 16 $(or $(ARGS),$(EMULATED)); \
	done

vllm: $(VENV)/vllm-$(VLLM)/.installed
	PYTHONPATH=$(<D) CUDA_VISIBLE_DEVICES= ATTN_TEST_VLLM=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/in_vllm $(ARGS)

xformers: build/xformers-$(XFORMERS).tar.gz $(VENV)/.dev
	$(BIN)/python -m tests.in_xformers $< -n auto --maxprocesses 8 $(ARGS)

release: $(VENV)/.dev
	$(PYTEST) --maxprocesses 2 tests/release.py $(ARGS)

nvidia: $(VENV)/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.version.cuda and torch.cuda.is_available() \
		else "make nvidia needs an NVIDIA GPU and a CUDA build of torch.")'
	$(PYTEST) --maxprocesses 4 tests/conformance tests/backends/cuda/test_tiled_paths.py
	$(BIN)/python -m benchmarks older --out results/nvidia.json

rocm: $(VENV)/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.version.hip and torch.cuda.is_available() \
		else "make rocm needs an AMD GPU and a ROCm build of torch: see docs/rocm.md.")'
	$(PYTEST) --maxprocesses 4 tests/conformance
	$(BIN)/python -m benchmarks grid features 'decode-*' --peers sdpa --out results/rocm.json

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(VENV)/.base: pyproject.toml Makefile
	@echo "Setting up $(VENV). The first time takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(call installed,torch) || $(INSTALL) $(TORCH)
	$(INSTALL) --editable ".[benchmarks,demo]"
ifneq ($(AMD_GPU),)
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.version.hip)' || \
		echo "This torch cannot use your AMD GPU. Remove $(VENV), and pass TORCH='torch --index-url <a ROCm index>'."
endif
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
ifneq ($(LINUX),)
# A GPU build of torch brings its own Triton, which must stay. Any other gets the oldest that attn supports.
	$(call installed,triton) || $(INSTALL) "triton==3.6.*"
ifeq ($(NVIDIA_GPU)$(AMD_GPU),)
# The tests compile the CUDA kernels, which takes no GPU. They would skip if the compiler did not load.
	$(INSTALL) --editable ".[cuda13]" "nvidia-cuda-nvrtc==13.0.*"
	$(BIN)/python -c 'from attn.jit import nvrtc; nvrtc.load()'
# And through cuda-bindings alone, with the oldest and the newest NVRTC.
	$(INSTALL) --no-warn-conflicts --upgrade --target $(VENV)/nvrtc/oldest "cuda-bindings==12.9.*" "nvidia-cuda-nvrtc-cu12==12.1.*"
	$(INSTALL) --no-warn-conflicts --upgrade --target $(VENV)/nvrtc/newest "cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.*"
endif
endif
	@touch $@

# In a folder of its own, which nothing else imports from.
$(VENV)/vllm-$(VLLM)/.installed: tests/in_vllm/requirements.txt | $(VENV)/.dev
	rm -rf $(@D)
	$(INSTALL) --no-deps --no-compile --target $(@D) vllm==$(VLLM) --requirement $<
	@touch $@

# pip runs its setup.py, which imports torch.
build/xformers-$(XFORMERS).tar.gz: | $(VENV)/.dev
	$(PIP) download --quiet --no-deps --no-binary xformers --no-build-isolation --dest $(@D) xformers==$(XFORMERS)
