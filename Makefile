PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/pip --quiet install --constraint constraints.txt
# Open MPI and MPICH both read this; it bounds every launch below.
export MPIEXEC_TIMEOUT := 600

CXX_SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.cu' -o -name '*.h')
CXX_FORMATTED := $(CXX_SOURCES) $(wildcard benchmarks/*.cu) $(shell find tests/gpu -name "*.cpp" -o -name "*.h") \
	$(wildcard tests/native/*.cpp tests/native/*.h)
BUILD_OPTIONS := --no-build-isolation --config-settings=build-dir=build \
	--config-settings=cmake.define.HVD_WARNINGS_AS_ERRORS=$(if $(CI),ON,OFF)
INSTALL_WITH = PATH="$(BIN):$$PATH" $(PIP) $(BUILD_OPTIONS) --editable

.PHONY: demo test quick executors wheel-check matrix gpu-check gpu-kernels lint sanitize soak kills \
	scale docs format install clean

demo: install
	$(BIN)/mpiexec -n 2 $(BIN)/python examples/pytorch_digits.py
	$(BIN)/mpiexec -n 2 $(BIN)/hvd-bench -b 4 -e 64M -f 16 --algorithm ring,auto

# A worker for each group: the shared jobs, Keras's jobs, and the tests that mostly wait.
WORKERS ?= 3
test: install $(VENV)/test-tools
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup

quick: install $(VENV)/test-tools
	$(BIN)/python -m pytest -m quick

# The part of `test` that runs on Ray and Spark.
executors: install $(VENV)/test-tools
	$(BIN)/python -m pytest -rs tests/executors

# The wheel in a clean venv. It is packed from the objects that `install` has compiled.
wheel-check: install
	rm -rf dist
	PATH="$(BIN):$$PATH" $(BIN)/pip --quiet wheel $(BUILD_OPTIONS) --no-deps --wheel-dir dist .
	PYTHON='$(PYTHON)' WHEEL="$$(realpath dist/*.whl)" tests/install/matrix.sh wheel

# Every way to install that docs/install.md claims, or only those in CASES.
matrix:
	PYTHON='$(PYTHON)' tests/install/matrix.sh $(CASES)

# For a machine with a GPU. It needs no network: see docs/gpu.md.
gpu-check:
	PYTHON='$(PYTHON)' WHEELS='$(WHEELS)' STEPS='$(STEPS)' LOGS='$(LOGS)' DEADLINE='$(DEADLINE)' \
	  tests/gpu/check.sh

# Compiles benchmarks/gpu_kernels.cu, which needs nvcc but no GPU.
gpu-kernels: install
	PATH="$(BIN):$$PATH" cmake --build build --target gpu_kernels

lint: install $(VENV)/test-tools $(VENV)/linters
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python docs/reference/generate.py --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FORMATTED)
	printf '%s\n' $(filter %.cpp,$(CXX_SOURCES)) | xargs -n 1 -P "$$(nproc)" $(BIN)/clang-tidy --quiet -p build

# The core under AddressSanitizer and UndefinedBehaviorSanitizer, then under ThreadSanitizer, which
# needs a fixed address space on recent kernels.
SEEDS ?= 200
sanitize: $(VENV)/build-tools
	export PATH="$(BIN):$$PATH"; for kind in address,undefined thread; do \
	  folder=build/sanitize-$${kind%,*}; \
	  cmake -S tests/native -B $$folder -G Ninja -DSANITIZERS=$$kind >/dev/null && \
	  cmake --build $$folder -j "$$(nproc)" -- --quiet && \
	  TSAN_OPTIONS=halt_on_error=1 timeout 1800 setarch -R $$folder/native_tests $(SEEDS) || exit; \
	done

# The long checks run over MPI, and over TCP, which horovodrun calls gloo.
TRANSPORTS ?= mpi gloo
LONG_JOB = MPIEXEC_TIMEOUT=3600 timeout 3600 $(BIN)/horovodrun --$$transport
HOSTS_FLAG = $(if $(HOSTS),-H $(HOSTS))

soak: install
	for transport in $(TRANSPORTS); do \
	  $(LONG_JOB) -np 4 $(HOSTS_FLAG) $(BIN)/python tests/long/soak.py && \
	  $(LONG_JOB) -np 2 $(BIN)/python tests/long/huge.py || exit; \
	done

kills: install
	for transport in $(TRANSPORTS); do \
	  OMP_NUM_THREADS=1 $(BIN)/python tests/long/kills.py $$transport || exit; \
	done

scale: install
	for transport in $(TRANSPORTS); do \
	  $(LONG_JOB) -np 64 $(HOSTS_FLAG) $(BIN)/python -m tests.long.scale || exit; \
	done

docs: install $(VENV)/test-tools
	$(BIN)/python docs/reference/generate.py

format: $(VENV)/linters
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	$(BIN)/clang-format -i $(CXX_FORMATTED)

# An editable install: changes to Python count at once, and changes to C++ at the next make.
install: $(VENV)/installed

$(VENV)/installed: $(VENV)/build-tools CMakeLists.txt csrc/cuda/CMakeLists.txt pyproject.toml $(CXX_SOURCES)
	$(INSTALL_WITH) '.[mpich,torch]' scikit-learn
	touch $@

$(VENV)/build-tools: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) scikit-build-core pybind11 cmake ninja
	touch $@

$(VENV)/test-tools: $(VENV)/build-tools pyproject.toml | install
	$(INSTALL_WITH) '.[test]'
	$(PIP) --no-deps tf-keras
	touch $@

$(VENV)/linters: $(VENV)/build-tools
	$(PIP) ruff mypy types-psutil types-PyYAML types-tqdm clang-format clang-tidy
	touch $@

clean:
	rm -rf $(VENV) build
