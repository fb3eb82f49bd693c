PYTHON ?= python3
# The version that the tests ran on. Override it for another build: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.core
	$(BIN)/cbf-guard generate --compare --greedy --max-new-tokens 24 'He looked at me and said, "You stupid'

test: lint
	$(BIN)/pytest -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

# One call, since qpth pins numpy and everything else must be chosen to match.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q "$(TORCH)" -e ".[dev]"
	touch $@ .venv/.core
