PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SOURCES := pyproject.toml setup.py $(wildcard engine/_ops/cpu/native/*)

.PHONY: serve install test test-oldest lint bench

serve: $(VENV)/installed
	$(BIN)/foveal serve $(ARGS)

install: $(VENV)/installed

test: $(VENV)/developed
	$(PYTEST) $(ARGS)

# Parity on the oldest transformers that is supported, which is laid over the environment.
test-oldest: $(VENV)/developed
	test -d $(VENV)/oldest || $(BIN)/pip install --no-deps --target $(VENV)/oldest \
		transformers==5.17.0 "huggingface-hub<2" httpx httpcore
	PYTHONPATH=$(VENV)/oldest $(PYTEST) tests/engine/models \
		-k "not (trio or full_detail or preemption or simulated or quantised or adapters)" $(ARGS)

lint: $(VENV)/developed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/developed
	$(BIN)/python -m bench $(ARGS)

$(VENV)/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/developed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable ".[test,lint]"
	touch $@ $(VENV)/installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
