PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= requirements/dev.txt

BIN := $(VENV)/bin
# An environment is reused for as long as the requirements and this folder's path stay the same.
READY := $(VENV)/.ready-$(shell (pwd; cat pyproject.toml requirements/*.txt) | cksum | cut -d' ' -f1)
DEMO_READY := $(READY)-demo

# Other tests' load would rightly fire its alerts for a slow run.
ALONE := tests/stack/test_whole_path.py

BENCHMARKS ?= overhead breakdown tail start_up traced_call many_steps callbacks flop_counting exit_delay faults report scale

.PHONY: demo check test test-install lint benchmark keep-release reference stack dashboards rules

demo: $(DEMO_READY)
	$(BIN)/opentelemetry-instrument $(BIN)/python examples/tiny_gpt.py
	$(BIN)/otel-train report --html report.html

check: lint
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m 'not subprocess'

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --ignore $(ALONE)
	$(BIN)/python -m pytest -q -n 2 $(ALONE)

test-install: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m install

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	missed=; for name in $(BENCHMARKS); do echo "$$name"; $(BIN)/python benchmarks/$$name.py || missed="$$missed $$name"; done; \
	test -z "$$missed" || { echo "Past a limit:$$missed"; exit 1; }

keep-release: $(READY)
	$(BIN)/python tests/compatibility/keep_release.py $(COMMIT)

reference: $(READY)
	$(BIN)/python docs/make_reference.py > docs/reference.md

dashboards: $(READY)
	$(BIN)/python deploy/grafana/generate.py

rules: $(READY)
	$(BIN)/python deploy/prometheus/generate.py

stack:
	$(PYTHON) deploy/local/stack.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(DEMO_READY): | $(BIN)/pip
	$(BIN)/pip install -r requirements/demo.txt -e .
	touch $@

$(READY): | $(BIN)/pip
	$(BIN)/pip install --upgrade -r $(REQUIREMENTS) -e .
	rm -f $(VENV)/.ready-*
	touch $@ $(DEMO_READY)
