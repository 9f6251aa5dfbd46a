PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start hundreds of processes, which should not each compile the sources again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SOURCES := pyproject.toml setup.py $(wildcard engine/_ops/cpu/native/*)
ASAN := build/asan

.PHONY: serve install test test-oldest test-asan lint bench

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

# The C kernels' tests under AddressSanitizer, which needs gcc. Python is not built with it, so it is
# preloaded, and libstdc++ too so that it finds torch's exceptions. Its report must not be captured.
test-asan: $(VENV)/developed $(ASAN)/_kernels.abi3.so
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) libstdc++.so.6" \
		ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=32:allocator_release_to_os_interval_ms=-1 \
		FOVEAL_TEST_KERNELS=$(ASAN) $(BIN)/python -m pytest -p tests.engine.ops.cpu.sanitized \
		--capture=sys tests/engine/ops/cpu $(ARGS)

lint: $(VENV)/developed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/developed
	$(BIN)/python -m bench $(ARGS)

# At -O1, and with checks that are calls, it compiles several times faster. gcc then fuses
# multiply-adds only with -fexpensive-optimizations, and the tests compare bits.
$(ASAN)/_kernels.abi3.so: Makefile $(SOURCES) | $(BIN)/pip
	mkdir -p $(ASAN)
	gcc -shared -fPIC -std=gnu11 -O1 -g1 -ffp-contract=fast -fexpensive-optimizations -pthread \
		-fvisibility=hidden -fsanitize=address --param asan-instrumentation-with-call-threshold=0 \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(filter %.c,$^) -lm -o $@

$(VENV)/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/developed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable ".[test,lint]"
	touch $@ $(VENV)/installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
