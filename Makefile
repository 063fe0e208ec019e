# Each target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
CPP := $(shell find csrc benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
EXTENSION := $(filter csrc/kernels/% csrc/bindings/%,$(CPP)) $(shell find csrc/kernels csrc/bindings -name CMakeLists.txt)

.PHONY: demo test lint ctest pytest format

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint ctest pytest

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	$(BIN)/mypy

ctest: $(VENV)/.tools
	$(BIN)/cmake -S . -B build/tests -G Ninja
	$(BIN)/cmake --build build/tests
	$(BIN)/ctest --test-dir build/tests --parallel 2 --output-on-failure

pytest: $(VENV)/.tools
	$(BIN)/python -m pytest

format: $(VENV)/.tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)" "setuptools>=77" wheel cmake ninja pybind11
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml setup.py CMakeLists.txt $(EXTENSION)
	$(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/.tools: requirements-dev.txt | $(VENV)/.installed
	$(PIP) -r requirements-dev.txt
	touch $@
