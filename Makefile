PYTHON ?= python3
BIN := .venv/bin
# cuda-core needs Python 3.11.
CUDA_EXTRA := $(shell $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) and print(".venv/.has-cuda")')
OLDEST_PYTHON := .venv/python3.10

.PHONY: run demo test test-pythons test-deploy soak lint generated bench

run: .venv/.has-core  ## Serve this machine's GPUs at http://127.0.0.1:9478
	$(BIN)/gpumemd serve $(ARGS)

demo: .venv/.has-core  ## Serve a simulated node
	$(BIN)/gpumemd serve --demo $(ARGS)

test: .venv/.has-test $(CUDA_EXTRA)
	$(BIN)/python -m compileall -q gpumemd  # Hundreds of processes import it, and may not cache it themselves.
	$(BIN)/pytest --numprocesses 4 --dist loadgroup $(ARGS)

# conda-forge builds for an old C library, so its Pythons lack some of the functions in `os`.
test-pythons: $(OLDEST_PYTHON)/.has-gpumemd  ## The daemon and `run` on conda-forge's Python 3.10. Needs micromamba
	$(OLDEST_PYTHON)/bin/pytest --numprocesses 2 --exitfirst tests/nvml tests/test_counters.py tests/daemon/test_memory.py tests/run/test_run.py $(ARGS)

test-deploy: .venv/.has-test .venv/.has-deploy  ## Needs the tools that .ci/install-deploy-tools installs
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest tests/deploy $(ARGS)

soak: .venv/.has-test
	SOAK_SECONDS=1800 SOAK_KILLS=50 $(BIN)/pytest --capture no tests/soak

lint: .venv/.has-lint .venv/.has-cuda
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: .venv/.has-test  ## Rewrite the golden scrape and the table in docs/metrics.md
	UPDATE_GOLDEN=1 $(BIN)/pytest tests/daemon/test_exposition.py -k "golden or docs"

bench: .venv/.has-bench  ## Measure beside nvitop-exporter, on whichever NVML is installed
	$(BIN)/python -m benchmarks $(ARGS)

$(OLDEST_PYTHON)/bin/pip:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(OLDEST_PYTHON) --override-channels --channel conda-forge python=3.10 pip

$(OLDEST_PYTHON)/.has-gpumemd: pyproject.toml | $(OLDEST_PYTHON)/bin/pip
	$(OLDEST_PYTHON)/bin/pip install --quiet --editable . httpx hypothesis pytest pytest-timeout pytest-xdist
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# `.venv/.has-NAME` installs the extra of that name.
.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter-out core,$*),[$*])"
	touch $@
