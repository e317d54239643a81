PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench fuzz run demo test test-slow test-compat lint tools lock

run: $(VENV)/.has-server
	$(BIN)/milepost serve

demo: $(VENV)/.has-server
	$(BIN)/python examples/demo.py

# The tests start hundreds of processes, each of which would otherwise compile the source again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test: $(VENV)/.has-server $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-server $(VENV)/.has-test $(VENV)/.has-deepspeed
	$(PYTEST) -m slow $(ARGS)

# Short tests in environments of their own: the oldest frameworks, the newest Python, and the image's versions.
test-compat: test-on-oldest test-on-newest test-on-locked

test-on-%: .envs/%/.ready
	PYTHONDONTWRITEBYTECODE= .envs/$*/bin/python -m pytest tests/compat/test_base.py \
		$(if $(filter oldest,$*),tests/compat/test_frameworks.py) $(ARGS)

.PRECIOUS: .envs/%/.ready
.envs/%/.ready: pyproject.toml requirements.txt tests/compat/oldest.txt $(VENV)/.has-lint
	rm -rf .envs/$*
	$(if $(filter newest,$*),micromamba create --yes --quiet --prefix $(CURDIR)/.envs/$* -c conda-forge python,\
		$(BIN)/uv venv --quiet --python $(BIN)/python .envs/$*)
	$(BIN)/uv pip install --quiet --python .envs/$*/bin/python --editable '.[server]' psutil pytest pytest-timeout \
		$(if $(filter oldest,$*),-r tests/compat/oldest.txt) $(if $(filter locked,$*),-r requirements.txt)
	touch $@

lint: tools $(VENV)/.has-server $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.tools/bin/biome lint --error-on-warnings

# The codec's C library under libFuzzer, which needs clang. Small blocks let short inputs cross their borders.
NATIVE := core/milepost_core/engine/native
FUZZ_SECS ?= 600
fuzz:
	mkdir -p .fuzz/corpus
	clang -O2 -g -DBLOCK=16384 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-fno-sanitize-coverage=trace-cmp -I$(NATIVE) tests/format/fuzz.c $(NATIVE)/*.c -o .fuzz/codec
	cd .fuzz && ./codec -len_control=0 -max_total_time=$(FUZZ_SECS) corpus

# The distant link comes first. The last shapes a network namespace, which needs root and iproute2.
bench: bench-peers
	for link in distant-tls loopback gigabit; do $(BIN)/python -m benchmarks.peers --link $$link || exit; done

# One benchmark, such as `make bench-sizes`. docs/performance.md lists them.
bench-%: $(VENV)/.has-server $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.$*

# The S3 servers that the tests start, the checker for docker-compose.yml, and the linter for JavaScript.
tools:
	test -x .tools/bin/minio -a -x .tools/bin/weed -a -x .tools/bin/docker-compose -a -x .tools/bin/biome || \
		micromamba create --yes --quiet --prefix $(CURDIR)/.tools -c conda-forge minio-server seaweedfs docker-compose biome

# The versions that the image installs.
lock: $(VENV)/.has-lint
	$(BIN)/uv pip compile pyproject.toml --extra server --python-version 3.11 --python-platform linux \
		--upgrade --no-header --no-annotate --quiet --output-file requirements.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installing builds the codec's C library.
$(VENV)/.has-server: $(wildcard core/milepost_core/engine/native/*.[ch])

# DeepSpeed's own requirements are for GPUs, and its build needs the torch that is installed.
$(VENV)/.has-deepspeed: $(VENV)/.has-test
	$(BIN)/python -m pip install --quiet einops hjson ninja py-cpuinfo setuptools wheel
	DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet --no-deps --no-build-isolation deepspeed
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
