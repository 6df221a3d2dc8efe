PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet --no-compile
# Tests run side by side, so idle threads of BLAS and OpenMP must not spin for long.
PYTEST := OPENBLAS_THREAD_TIMEOUT=12 GOMP_SPINCOUNT=2000 $(BIN)/pytest -n auto --dist worksteal
# Without bytecode, each process that a test starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

C_SOURCES := $(wildcard src_c/*/*.c)
C_HEADERS := $(wildcard src_c/*/*.h)
CYTHON := $(wildcard lstmext/backends/cpu/*.pyx lstmext/backends/cpu/*.pxd lstmext/backends/cpu/*.pxi)
C_FILES := $(C_SOURCES) $(C_HEADERS) $(wildcard lstmext/backends/opencl/kernels/*.cl tests/c/*.c benchmarks/*.c)
# The driver of generated code needs a model, and the board's start an Arm compiler. The tests compile both with warnings.
C_PROGRAMS := $(filter-out %/generated_driver.c %/board.c,$(filter %.c,$(C_FILES)))
C_WARNINGS := -std=c11 -O2 -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror

.PHONY: demo test test-builds test-targets frameworks lint format dist wheel wheel-windows clean

demo: $(VENV)/built
	$(BIN)/lstm-run examples/weights.npz examples/input.npy
	$(BIN)/python examples/track.py

test: $(VENV)/built $(VENV)/group-test
	$(PYTEST)

test-builds: $(VENV)/built $(VENV)/group-test
	$(PYTEST) -m builds tests/backends

test-targets: $(VENV)/built $(VENV)/group-test $(VENV)/group-targets
	$(PYTEST) -m targets tests/backends/test_targets.py

# PyTorch, Keras and LiteRT, for the tests that compare with them. Without these, those tests skip.
frameworks: $(VENV)/group-frameworks

lint: $(VENV)/built $(VENV)/group-test $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir /dev/null lstmext/system.py
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(CYTHON)
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	for file in $(C_PROGRAMS); do $(CC) $(C_WARNINGS) $(OPENMP) -Isrc_c -c $$file -o /dev/null || exit 1; done

format: $(VENV)/group-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(C_FILES)

dist: $(VENV)/group-dist
	rm -rf dist
	$(BIN)/python -m build

# For other Linux machines: it carries its own OpenMP runtime.
wheel: dist
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir wheelhouse dist/*.whl

# For Windows on x86-64. It needs micromamba and Debian's gcc-mingw-w64-x86-64-win32.
wheel-windows: $(VENV)/group-dist
	.ci/windows wheel

clean:
	rm -rf $(VENV) build dist wheelhouse *.egg-info lstmext/backends/cpu/*.so

OPENMP = $(shell $(CC) -fopenmp -include omp.h -E -x c /dev/null >/dev/null 2>&1 && echo -fopenmp)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"

$(VENV)/built: setup.py pyproject.toml $(C_SOURCES) $(C_HEADERS) $(CYTHON) | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/group-%: pyproject.toml | $(BIN)/python
	$(PIP) --group $*
	touch $@
