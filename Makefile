PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test lint bench

serve: $(VENV)/installed
	$(BIN)/foveal serve $(ARGS)

test: $(VENV)/installed
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python -m bench $(ARGS)

$(VENV)/installed: pyproject.toml setup.py $(wildcard engine/ops/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[test,lint]"
	touch $@
