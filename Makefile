# Every target sets up what it needs in .venv. They take Python 3.11 or newer and a C++20 compiler.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
UV := $(BIN)/uv
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/.venv
# Without cached bytecode, every process that imports an engine compiles it again.
unexport PYTHONDONTWRITEBYTECODE
# Installs of the same sources for the same GPUs share one compiled library.
export EBBTIDE_BUILD_CACHE := $(CURDIR)/build/libraries

# The development build holds code for this machine's GPU alone, or for Hopper where there is none.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]')
DEV_ARCH := $(or $(TORCH_CUDA_ARCH_LIST),$(patsubst 9.0,9.0a,$(or $(GPU),9.0)))
CXX_SOURCES = $(shell find csrc benchmarks tests -name '*.h' -o -name '*.cuh' -o -name '*.cu' -o -name '*.cpp')

# Suites run side by side, so each gets one thread.
PYTEST := OMP_NUM_THREADS=1 pytest

.PHONY: demo test quick test-quick test-gpu test-suite test-previous-vllm test-sglang test-wheel
.PHONY: install sdist dist lint format sanitize docs sweep

demo: install
	python examples/demo.py

# The longest jobs start first.
test: install
	$(MAKE) sdist
	$(MAKE) --jobs=3 --output-sync=target --assume-old=install --assume-old=sdist \
		test-wheel test-suite lint test-previous-vllm test-sglang

quick: install
	$(MAKE) --jobs=2 --output-sync=target --assume-old=install lint test-quick

test-quick: install
	$(PYTEST) --numprocesses=auto --maxprocesses=8 -m "not slow and not gpu" tests

# loadgroup deals tests out one by one. The default would give all the parities to one worker.
test-gpu: install
	@[ -n "$(GPU)" ] || { echo "make test-gpu needs a GPU" >&2; exit 2; }
	$(PYTEST) --numprocesses=4 --dist=loadgroup -m gpu_smoke

test-suite: install
	$(PYTEST)

install: .venv/dependencies
	TORCH_CUDA_ARCH_LIST="$(DEV_ARCH)" $(UV) pip install --no-build-isolation --no-deps -e .

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/dependencies: pyproject.toml | $(UV)
	$(UV) pip install --quiet -r pyproject.toml --upgrade-package vllm --extra vllm --extra dev
	touch $@

lint: .venv/dependencies
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/dependencies
	ruff check --fix-only
	ruff format
	clang-format -i $(CXX_SOURCES)

# The older of the two supported releases, with what it needs that the newer one doesn't bring.
.venv/vllm-previous: pyproject.toml | $(UV)
	$(UV) pip install --quiet --no-deps --upgrade --target $@ "vllm==0.35.*" "transformers<5.26" orjson
	touch $@

# mypy reads only our declarations of vLLM, so its test is the same for both releases.
test-previous-vllm: install .venv/vllm-previous
	PYTHONPATH=$(CURDIR)/.venv/vllm-previous $(PYTEST) -k "not test_mypy" \
		tests/vllm_adapter tests/bench/test_bench_peers.py

# SGLang pins another torch, so these tests get its Python alone, in a folder of its own.
.venv/sglang: pyproject.toml | $(UV)
	$(UV) pip install --quiet --no-deps --upgrade --target $@ sglang==1.0.1 gguf meteorjson
	touch $@

test-sglang: install .venv/sglang
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR)/.venv/sglang $(PYTEST) -k sglang \
		tests/sglang_adapter tests/cli/test_entry.py

# It copies the sources inside the checkout for a moment, so it runs before the other jobs.
sdist: | $(UV)
	$(UV) build --quiet --sdist --clear --out-dir build/sdist

# One wheel for every supported GPU, engine and Python, on this machine's kind of CPU.
# At a low priority, its compilers take the time that the suites leave.
dist: sdist
	env -u TORCH_CUDA_ARCH_LIST nice $(UV) build --quiet --wheel --clear --out-dir dist build/sdist/*.tar.gz
	@ls dist/*.whl

test-wheel: dist
	nice tests/check_install.sh dist

sanitize: install
	@command -v compute-sanitizer > /dev/null && [ -n "$(GPU)" ] \
		|| { echo "make sanitize needs a GPU, and compute-sanitizer on PATH" >&2; exit 2; }
	pytest tests/ops/test_processes.py -k compute_sanitizer

docs: install
	python benchmarks/write_docs.py
	python benchmarks/serving.py

sweep:
	mkdir -p build
	nvcc -std=c++20 -O3 -arch=native -Icsrc benchmarks/sweep.cu -o build/sweep
	build/sweep
