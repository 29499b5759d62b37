PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain how a hash table works.
# Through the environment, so that the shell takes them as text.
export PYTHON MODEL DRAFT PROMPT

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt
KERNEL_SOURCES := $(wildcard engine/draftwire_engine/kernels/cpu/csrc/*)

.PHONY: run serve test lint protos install

run: install
	@$(BIN)/draftwire run "$$MODEL" --draft "$$DRAFT" -- "$$PROMPT"

serve: install
	@$(BIN)/draftwire serve "$$MODEL" --draft "$$DRAFT"

test: install
	$(BIN)/pytest

lint: install
	$(INSTALL) -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

protos:
	scripts/generate-stubs

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(KERNEL_SOURCES)
	@echo "Installing into $(VENV); the first time takes a few minutes." >&2
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) -e '.[test]'
	@touch $@
