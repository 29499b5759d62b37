PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= auto
PROMPT ?= Explain how a hash table works.
# Through the environment, so that the shell takes them as text.
export PYTHON MODEL DRAFT PROMPT

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt
KERNELS := engine/draftwire_engine/kernels/cpu
AGENTS ?= @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4
RELEASED_PROTOS := protos/released.binpb

# `make test-gpu PARTS=services` runs one part, as does `make bench-gpu PARTS=steps`.
GPU_TESTS_matmuls := $(patsubst %,tests/gpu/test_%.py,matmul quantized experts)
GPU_TESTS_services := $(patsubst %,tests/gpu/test_%.py,generation cuda_graphs)
GPU_TESTS_kernels := $(filter-out $(GPU_TESTS_matmuls) $(GPU_TESTS_services),\
	$(wildcard tests/gpu/test_*.py))
GPU_TEST_PARTS := kernels matmuls services
gpu_tests = $(or $(GPU_TESTS_$1),$(error PARTS takes $(GPU_TEST_PARTS), not $1))
# Most of their time is Triton's compiler, which uses one core. The processes share the GPU.
GPU_TEST_FLAGS ?= --numprocesses auto --maxprocesses 8 --dist worksteal --verbose --tb short
# Of the machine that .wheels/ is for.
WHEEL_PYTHON ?= 3.12
WHEEL_MACHINE ?= x86_64

# With .wheels/ from `make gpu-wheels`, the GPU targets need no network: they run the checkout on
# the machine's own torch, triton and transformers.
ifeq ($(wildcard .wheels),)
GPU_SETUP := install
GPU_PYTHON := $(BIN)/python
else
GPU_SETUP := .wheels-installed/done
GPU_PATH := .wheels-installed . engine draft_service target_service gateway cli
GPU_PYTHON := PYTHONPATH="$$(printf '%s:' $(GPU_PATH:%="$$PWD/%"))" $(PYTHON)
endif

.PHONY: run serve test test-quick test-agents test-compose lint protos released-protos released-surface install test-gpu bench-gpu gpu-wheels

run: install
	@$(BIN)/draftwire run "$$MODEL" --draft "$$DRAFT" -- "$$PROMPT"

serve: install
	@$(BIN)/draftwire serve "$$MODEL" --draft "$$DRAFT"

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

# The agents can reach nothing but loopback.
test-agents: install
	npm install --no-save --prefix $(VENV)/agents $(AGENTS)
	AGENTS_BIN=$(abspath $(VENV))/agents/node_modules/.bin unshare --net --map-root-user \
		sh -c 'ip link set lo up && $(BIN)/pytest tests/agents'

test-compose: MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
test-compose:
	$(PYTHON) tests/deploy/on_docker.py

test-gpu: $(GPU_SETUP)
	TEST_ON_GPU=1 $(GPU_PYTHON) -u -m pytest $(GPU_TEST_FLAGS) \
		$(foreach part,$(or $(PARTS),$(GPU_TEST_PARTS)),$(call gpu_tests,$(part)))

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -u -m benchmarks.gpu $(PARTS:%=--only %)

# pip does not take a manylinux_2_N tag to include the older ones, so each is named.
gpu-wheels: WHEEL_PLATFORMS := manylinux2014 $(foreach n,17 24 26 27 28 31,manylinux_2_$(n))
gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest .wheels -c constraints.txt -r scripts/gpu-wheels.txt \
		--only-binary :all: --python-version $(WHEEL_PYTHON) \
		$(WHEEL_PLATFORMS:%=--platform %_$(WHEEL_MACHINE))
	@# gguf asks for it, and it would hide the one that the machine's torch was installed with.
	rm -f .wheels/numpy-*.whl

.wheels-installed/done: $(wildcard .wheels/*.whl)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $(@D) .wheels/*.whl
	@touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf breaking protos --against $(RELEASED_PROTOS)
	$(BIN)/buf breaking protos --against $(RELEASED_PROTOS) \
		--config '{"version": "v2", "modules": [{"path": "protos"}], "breaking": {"use": ["WIRE"]}}'

protos:
	scripts/generate-stubs

released-protos: install
	$(BIN)/buf build protos --exclude-source-info --output $(RELEASED_PROTOS)

# At a release, records what later versions must keep.
released-surface: released-protos
	$(BIN)/python -m tests.released_surface

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(wildcard $(KERNELS)/csrc/*)
	@echo "Installing into $(VENV); the first time takes a few minutes." >&2
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) -e '.[test,lint]'
	@touch $@
