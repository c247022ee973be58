PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= requirements/dev.txt

BIN := $(VENV)/bin
# An environment is reused for as long as the requirements stay the same. In another folder it is only pointed there.
INSTALLED := $(VENV)/.installed-$(shell cat pyproject.toml requirements/*.txt | cksum | cut -d' ' -f1)
READY := $(VENV)/.ready-$(shell (pwd; cat pyproject.toml requirements/*.txt) | cksum | cut -d' ' -f1)
DEMO_READY := $(READY)-demo
CORPUS_VENV := $(VENV)-corpus
CORPUS_READY := $(CORPUS_VENV)/$(notdir $(INSTALLED))
CORPUS ?= corpus

# Other tests' load would rightly fire its alerts for a slow run.
ALONE := tests/stack/test_whole_path.py
# The longest start first, and each worker is then given one test at a time.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxschedchunk 1 --durations 10

# A machine with a GPU usually has a PyTorch that fits its driver, so nothing is installed there.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'cuda\.is_available|mark\.gpu' tests)
GPU_RANKS ?=

BENCHMARKS ?= instructions overhead model_size tail start_up traced_call many_steps callbacks flop_counting exit_delay faults eta report listing serving scale peer_wait incidents alerts mistakes hot_lines gains

.NOTPARALLEL:
.PHONY: demo check test test-beside test-alone test-long test-oldest test-install gpu durations corpus lint benchmark keep-release reference stack dashboards rules

demo: $(DEMO_READY)
	$(BIN)/opentelemetry-instrument $(BIN)/python examples/tiny_gpt.py --out demo
	$(BIN)/otel-train report --html report.html

check: lint
	$(BIN)/python -m pytest -q -n logical --maxprocesses 4 -m 'not subprocess and not corpus and not long'

test: test-beside test-alone

test-beside: $(READY)
	$(PYTEST) --ignore $(ALONE)

test-alone: $(READY)
	$(BIN)/python -m pytest -q -n 2 $(ALONE)

test-long: $(READY)
	$(PYTEST) -m long

test-oldest: $(READY)
	$(PYTEST) -m 'not any_release and not install and not corpus and not long'

durations: $(READY)
	$(PYTEST) --ignore $(ALONE) -m 'not install and not corpus' --record-durations

test-install: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m install

# Every part runs even if one before it has failed. pytest exits with 5 if it has no test to run.
gpu:
	@$(GPU_PYTHON) -c 'import otel_train, pytest, xdist, torch' || \
		{ echo "$(GPU_PYTHON) needs: pip install -r requirements/test.txt -e .  (or name another with GPU_PYTHON=)"; exit 1; }
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"PyTorch {torch.__version__} sees no CUDA GPU, so nothing was run")'
	@failed=; \
	$(GPU_PYTHON) -m pytest -q -n 4 -m 'gpu and shares_gpu' $(GPU_TESTS) || test $$? = 5 || failed="$$failed shared-tests"; \
	$(GPU_PYTHON) -m pytest -q --durations 5 -m 'gpu and not shares_gpu' $(GPU_TESTS) || failed="$$failed timed-tests"; \
	$(GPU_PYTHON) -m otel_train drill --device cuda $(GPU_RANKS:%=--ranks %) || failed="$$failed drill"; \
	$(GPU_PYTHON) benchmarks/overhead.py --device cuda --short || failed="$$failed overhead"; \
	test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

corpus: $(CORPUS_READY) $(READY)
	PATH="$(abspath $(CORPUS_VENV))/bin:$$PATH" python -m pytest -q -n logical --maxprocesses 4 -m '$(CORPUS)' tests/corpus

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

$(INSTALLED): | $(BIN)/pip
	$(BIN)/pip install --upgrade -r $(REQUIREMENTS) -e .
	rm -f $(VENV)/.installed-* $(VENV)/.ready-*
	touch $@ $(READY) $(DEMO_READY)

$(READY): | $(INSTALLED)
	test -e $@ || $(BIN)/pip install -q --no-deps -e .
	rm -f $(VENV)/.ready-*
	touch $@ $(DEMO_READY)

# It sees the main environment's packages, so that PyTorch is not installed twice, and changes none of them.
$(CORPUS_READY): $(INSTALLED)
	$(BIN)/python -m venv $(CORPUS_VENV)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(CORPUS_VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(CORPUS_VENV)/bin/pip install --upgrade -r requirements/corpus.txt
	$(CORPUS_VENV)/bin/pip install --no-deps -r requirements/corpus-alone.txt
	cp $(BIN)/opentelemetry-instrument $(CORPUS_VENV)/bin
	touch $@
