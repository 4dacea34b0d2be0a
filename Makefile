# Each target sets up what it needs in .venv. Set SPARSA_DATA to a folder of real graphs to include them.
PYTHON ?= python3
BIN := .venv/bin
export SPARSA_PYG_PYTHON ?= $(wildcard $(CURDIR)/.venv/pyg/bin/python)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-full test-oldest lint bench jobs pyg-peers docs gpu-check

demo: .venv/examples.installed
	$(BIN)/python examples/gcn.py $(ARGS)

test: .venv/dev.installed
	$(PYTEST) -m "not full" $(ARGS)

# The exhaustive tables and the slow tests, which `test` leaves out.
test-full: .venv/dev.installed
	$(PYTEST) -m full $(ARGS)

# The lower bounds in pyproject.toml, laid over the pinned versions.
test-oldest: .venv/dev.installed
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --target .venv/oldest numpy==2.0.2 numba==0.61.2
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) -m "not full" $(ARGS) \
		tests/test_cases.py tests/test_files.py tests/test_kernels.py tests/test_messages.py \
		tests/test_layers.py tests/test_text.py

gpu-check: .venv/dev.installed
	$(BIN)/python -m gpu_check $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

jobs: .venv/bench.installed
	$(BIN)/python -m benchmarks.jobs $(ARGS)

# pyg-lib and torch_cluster are built for one torch, so they get an environment of their own. It needs micromamba.
pyg-peers:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/pyg --override-channels --channel conda-forge \
		python=3.12 "pytorch=2.7.1=cpu*" pyg-lib=0.4.0 pytorch_cluster=1.6.3 pytorch_geometric=2.7.0 scipy

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[$*]"
	touch $@
