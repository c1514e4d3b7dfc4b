# Each target sets up .venv and builds the kernels first, if need be.
PYTHON ?= python3
BIN := .venv/bin
BUILT_FROM := pyproject.toml setup.py $(wildcard csrc/*)
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
COMPILED := compiled or simulated

.PHONY: run test test-oldest lint bench sanitize

run: .venv/installed-bench
	$(BIN)/python examples/quickstart.py

# One process cannot both interpret and compile Triton. Status 5 means that ARGS selected nothing.
test: .venv/installed-dev
	$(PYTEST) -m "not ($(COMPILED))" $(ARGS) || [ $$? = 5 ]
	TRITON_INTERPRET=0 $(PYTEST) -m "$(COMPILED)" $(ARGS) || [ $$? = 5 ]

# Triton's oldest supported release has faults of its own, and the simulator needs no match with torch.
test-oldest: .venv/installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/oldest triton==3.6.0
	PYTHONPATH=.venv/oldest TRITON_INTERPRET=0 $(PYTEST) -m "$(COMPILED)" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m bench $(ARGS)

sanitize: .venv/installed-dev
	$(BIN)/python -m pip install cmake ninja pybind11
	PATH="$(abspath $(BIN)):$$PATH" bash tests/sanitize.sh $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The stem names the extra to install. dev includes bench.
.venv/installed-%: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@ .venv/installed-bench
