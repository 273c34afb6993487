# Every target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-quick smoke lint benchmark

demo: .venv/installed
	"$(BIN)/dsquant" train

test: lint
	"$(BIN)/pytest" --durations=10

test-quick: lint
	"$(BIN)/pytest" -m "not slow"

smoke: .venv/installed
	"$(BIN)/python" -m tests.smoke

lint: .venv/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

benchmark: .venv/installed-dev
	"$(BIN)/python" benchmarks/step_time.py

.venv/installed: setup.cfg constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	"$(BIN)/python" -c "import triton" 2>/dev/null || [ "$$(uname)" != Linux ] || $(INSTALL) triton==3.6.0
	$(INSTALL) --editable ".[dev]"
	touch $@
