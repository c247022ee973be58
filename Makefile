PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= requirements/dev.txt

BIN := $(VENV)/bin
# An environment is reused for as long as the requirements and this folder's path stay the same.
READY := $(VENV)/.ready-$(shell (pwd; cat pyproject.toml requirements/*.txt) | cksum | cut -d' ' -f1)
DEMO_READY := $(READY)-demo
CORPUS_VENV := $(VENV)-corpus
CORPUS_READY := $(CORPUS_VENV)/$(notdir $(READY))
CORPUS ?= corpus

# Other tests' load would rightly fire its alerts for a slow run.
ALONE := tests/stack/test_whole_path.py

BENCHMARKS ?= overhead model_size breakdown tail start_up traced_call many_steps callbacks flop_counting exit_delay faults eta report listing scale peer_wait incidents alerts

.PHONY: demo check test test-install corpus lint benchmark keep-release reference stack dashboards rules

demo: $(DEMO_READY)
	$(BIN)/opentelemetry-instrument $(BIN)/python examples/tiny_gpt.py --out demo
	$(BIN)/otel-train report --html report.html

check: lint
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m 'not subprocess and not corpus'

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --ignore $(ALONE)
	$(BIN)/python -m pytest -q -n 2 $(ALONE)

test-install: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m install

corpus: $(CORPUS_READY)
	PATH="$(abspath $(CORPUS_VENV))/bin:$$PATH" python -m pytest -q -n auto --maxprocesses 4 -m '$(CORPUS)' tests/corpus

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

# It sees the main environment's packages, so that PyTorch is not installed twice, and changes none of them.
$(CORPUS_READY): $(READY)
	$(BIN)/python -m venv $(CORPUS_VENV)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(CORPUS_VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(CORPUS_VENV)/bin/pip install --upgrade -r requirements/corpus.txt
	cp $(BIN)/opentelemetry-instrument $(CORPUS_VENV)/bin
	touch $@
