PYTHON ?= python3
BIN := .venv/bin

.PHONY: run demo test test-deploy soak lint generated bench

run: .venv/.has-core  ## Serve this machine's GPUs at http://127.0.0.1:9478
	$(BIN)/gpumemd serve $(ARGS)

demo: .venv/.has-core  ## Serve a simulated node
	$(BIN)/gpumemd serve --demo $(ARGS)

test: .venv/.has-test
	$(BIN)/pytest --numprocesses 4 --dist loadgroup $(ARGS)

test-deploy: .venv/.has-test .venv/.has-deploy  ## Needs the tools that .ci/install-deploy-tools installs
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest tests/deploy $(ARGS)

soak: .venv/.has-test
	SOAK_SECONDS=1800 SOAK_KILLS=50 $(BIN)/pytest --capture no tests/soak

lint: .venv/.has-lint .venv/.has-cuda
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

generated: .venv/.has-test  ## Rewrite the golden scrape and the table in docs/metrics.md
	UPDATE_GOLDEN=1 $(BIN)/pytest tests/daemon/test_exposition.py -k "golden or docs"

bench: .venv/.has-bench  ## Measure beside nvitop-exporter, on whichever NVML is installed
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# `.venv/.has-NAME` installs the extra of that name.
.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter-out core,$*),[$*])"
	touch $@
