PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint openapi bench

serve: .venv/server.stamp
	@exec $(BIN)/gradwire-server

test: .venv/dev.stamp
	$(BIN)/pytest

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

openapi: .venv/server.stamp
	$(BIN)/gradwire-server openapi > openapi.json

# For example: make bench ARGS="--dtype bfloat16 softmax-rows"
bench: .venv/bench.stamp
	$(BIN)/python -m bench $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "gradwire needs Python 3.11 or newer; name one as in: make serve PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/server.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev.stamp: .venv/server.stamp
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

.venv/bench.stamp: .venv/dev.stamp
	$(BIN)/pip install --quiet --editable '.[dev,bench]'
	@touch $@
