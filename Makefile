# Each target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PINS ?=
PORT ?= 8000

export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin
VLLM := $(VENV)-vllm
SITE := lib/python3*/site-packages
PIP := $(BIN)/python -m pip install --quiet
CPP := $(shell find csrc benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
EXTENSION := $(filter csrc/kernels/% csrc/bindings/%,$(CPP)) $(shell find csrc/kernels csrc/bindings -name CMakeLists.txt)
EXTENSION += pyproject.toml setup.py CMakeLists.txt csrc/kernels/find_nvcc.cmake
HAS_GPU := $(shell nvidia-smi --list-gpus 2> /dev/null | grep ^GPU)

# An egg-info that an sdist left would hide new entry points.
install = rm -rf lapa2_ext.egg-info && $(1) $(PIP) --no-build-isolation --editable . && touch $@

.PHONY: demo serve-demo test lint ctest pytest wheel test-vllm test-arm test-oldest test-newest format

demo: $(VENV)/.usable
	$(BIN)/python examples/demo.py

serve-demo: $(VENV)/.usable
	$(PIP) fastapi uvicorn
	$(BIN)/lapa2 serve --config examples/bot.toml --engine lapa2 --port $(PORT)

# The set-up and vLLM's tests use about one core, so the other jobs run beside them.
test:
	$(MAKE) --jobs 2 --output-sync test-vllm ctest lint
	$(MAKE) pytest wheel

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	$(BIN)/mypy

# The extension has the kernels for each generation of cards, so the tests' programs need only one.
ctest: $(VENV)/.created
	$(BIN)/cmake -S . -B build/tests -G Ninja -DCMAKE_CUDA_ARCHITECTURES=$(if $(HAS_GPU),native,90-real)
	$(BIN)/cmake --build build/tests
	$(BIN)/ctest --test-dir build/tests --parallel 2 --output-on-failure

pytest: $(VENV)/.tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

# The wheel is built from the sdist, and runs the main job in another folder. The CUDA build, which
# takes minutes, is left to the other targets.
wheel: $(VENV)/.tools
	rm -rf build/wheel
	LAPA2_REQUIRE_KERNELS=1 CMAKE_ARGS=-DLAPA2_CUDA=OFF \
	  $(BIN)/python -m build --no-isolation --outdir build/wheel > /dev/null
	tar -tf build/wheel/*.tar.gz | grep -q kernels/launch.cu
	$(PIP) --no-deps --target build/wheel/site build/wheel/*.whl
	cd build/wheel && export PYTHONPATH=$$PWD/site \
	  && python -c "import torch, lapa2_ext._C as c; assert '/wheel/site/' in c.__file__" \
	  && site/bin/lapa2 generate --model distilbert/distilgpt2 --prefix Joyful: --prompt It --max-new-tokens 8

test-vllm: $(VLLM)/.installed
	$(VLLM)/bin/python -m pytest python_tests/serving/live

# Needs Debian's g++-aarch64-linux-gnu and qemu-user. Sanitizers do not run under qemu.
test-arm:
	cmake -S . -B build/arm -G Ninja -DLAPA2_CUDA=OFF -DLAPA2_SANITIZERS=OFF \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	  "-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-cpu;max;-L;/usr/aarch64-linux-gnu"
	cmake --build build/arm --target cpu_attention cpu_linear
	ctest --test-dir build/arm -R '^cpu' --parallel 2 --output-on-failure

# The interpreter of Triton 3.6, which comes with that torch, fails with NumPy 2.4.
test-oldest:
	$(MAKE) pytest VENV=.venv-oldest TORCH=torch==2.11.0 PINS="transformers==5.17.0 numpy==2.3.5"

test-newest:
	$(MAKE) pytest VENV=.venv-newest TORCH=torch

format: $(VENV)/.tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)" $(PINS) "setuptools>=77" wheel cmake ninja pybind11
	touch $@

# The demo builds what this machine can and needs. The tests need every kernel.
$(VENV)/.usable: $(VENV)/.created $(EXTENSION)
	rm -f $(VENV)/.installed
	$(call install,CMAKE_ARGS=$(if $(HAS_GPU),-DCMAKE_CUDA_ARCHITECTURES=native,-DLAPA2_CUDA=OFF))

$(VENV)/.installed: $(VENV)/.created $(EXTENSION)
	$(call install,LAPA2_REQUIRE_KERNELS=1)
	touch $(VENV)/.usable

$(VENV)/.tools: requirements-dev.txt | $(VENV)/.installed
	$(PIP) -r requirements-dev.txt
	touch $@

# vLLM needs an older transformers, so it has an environment of its own. That borrows torch and this
# package from the other. vLLM's own list of requirements would bring gigabytes of GPU libraries.
$(VLLM)/.installed: tools/vllm_cpu/requirements.txt tools/vllm_cpu/pyproject.toml | $(VENV)/.tools
	$(BIN)/python -m venv $(VLLM)
	echo "import site; site.addsitedir('$$(echo $(abspath $(VENV))/$(SITE))')" \
	  > "$$(echo $(VLLM)/$(SITE))/borrowed.pth"
	$(VLLM)/bin/python -m pip install --quiet --no-warn-conflicts -r tools/vllm_cpu/requirements.txt
	$(VLLM)/bin/python -m pip install --quiet --no-deps "vllm~=0.35.0" --editable tools/vllm_cpu
	echo "import lapa2_vllm_cpu" > "$$(echo $(VLLM)/$(SITE))/interpreted.pth"
	touch $@
