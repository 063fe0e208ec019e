# Each target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PINS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
CPP := $(shell find csrc benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
EXTENSION := $(filter csrc/kernels/% csrc/bindings/%,$(CPP)) $(shell find csrc/kernels csrc/bindings -name CMakeLists.txt)

.PHONY: demo test lint ctest pytest wheel test-oldest format

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint ctest pytest wheel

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

# The wheel is built from the sdist, and runs the main job in another folder. The CUDA build, which
# takes minutes, is left to the other targets.
wheel: $(VENV)/.tools
	rm -rf build/wheel
	CMAKE_ARGS=-DLAPA2_CUDA=OFF $(BIN)/python -m build --no-isolation --outdir build/wheel > /dev/null
	tar -tf build/wheel/*.tar.gz | grep -q kernels/launch.cu
	$(PIP) --no-deps --target build/wheel/site build/wheel/*.whl
	cd build/wheel && export PYTHONPATH=$$PWD/site \
	  && python -c "import torch, lapa2_ext._C as c; assert '/wheel/site/' in c.__file__" \
	  && site/bin/lapa2 generate --model distilbert/distilgpt2 --prefix Joyful: --prompt It --max-new-tokens 8

test-oldest:
	$(MAKE) pytest VENV=.venv-oldest TORCH=torch==2.11.0 PINS=transformers==5.17.0

format: $(VENV)/.tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)" $(PINS) "setuptools>=77" wheel cmake ninja pybind11
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml setup.py CMakeLists.txt $(EXTENSION)
	$(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/.tools: requirements-dev.txt | $(VENV)/.installed
	$(PIP) -r requirements-dev.txt
	touch $@
