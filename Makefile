# Every target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3

# cu12 or cu13, whichever fits the NVIDIA driver; empty without one.
CUDA ?= $(shell $(PYTHON) -c "import ctypes as c; v = c.c_int(); \
	c.CDLL('libcuda.so.1').cuDriverGetVersion(c.byref(v)); \
	print({12: 'cu12', 13: 'cu13'}[min(v.value // 1000, 13)])" 2>/dev/null)
# On Linux the tests compile and emulate the kernels even with no GPU, which needs the compiler.
TEST_CUDA = $(or $(CUDA),$(if $(filter Linux,$(shell uname)),cu13))
# PyTorch 2.13 brings CUDA 13's libraries, which would be loaded in the place of CUDA 12's.
TORCH = $(if $(filter cu12,$(TEST_CUDA)),2.9.1,2.13.0)
comma := ,
TEST = .venv-test/bin
# The tests start Python hundreds of times, and without cached bytecode each start compiles xtrain.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(TEST)/python -m pytest -n auto --maxprocesses 8

.PHONY: quickstart lessons test test-gpu test-full lint reference site

quickstart: .venv/ready
	.venv/bin/python -m xtrain.train quickstart

lessons: .venv/lessons-ready
	.venv/bin/python -m lessons open

test: .venv-test/ready
	$(PYTEST) $(ARGS)

# The tests that need a GPU. Here one that would be skipped fails.
test-gpu: .venv-test/ready
	$(PYTEST) -m "gpu and not slow" --require-gpu $(ARGS)

# Also convergence, soak, install and model-hub tests.
test-full: .venv-test/ready
	$(PYTEST) -m "" $(ARGS)

lint: .venv-test/ready
	$(TEST)/ruff check .
	$(TEST)/ruff format --check .
	$(TEST)/mypy
	$(TEST)/lint-imports --no-cache

# The manual's pages on config keys and the API, from the comments and docstrings in the code.
reference: .venv-test/ready
	$(TEST)/python -m docs.tools.reference

# The manual and the course as a static website, in site/. A broken link fails the build.
site: .venv-site/ready
	.venv-site/bin/python -m docs.tools.website

.venv-site/ready: docs/tools/requirements.txt
	$(PYTHON) -m venv .venv-site
	.venv-site/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -e ".$(if $(CUDA),[$(CUDA)])"
	.venv/bin/python -m pip install --quiet --only-binary numba,llvmlite "numba>=0.62" \
		|| echo "numba has no wheel for this machine, so the CPU will work in NumPy alone"
	touch $@

.venv/lessons-ready: .venv/ready
	.venv/bin/python -m pip install --quiet -e ".[lessons$(if $(CUDA),$(comma)$(CUDA))]"
	touch $@

# PyTorch is the tests' reference. It has an environment of its own, and goes in first: resolved
# together with a CUDA extra, pip falls back to an old PyTorch and mixes CUDA versions.
# Compiling every module in advance would take a minute, and the tests import few of them.
.venv-test/ready: pyproject.toml
	$(PYTHON) -m venv .venv-test
	$(TEST)/python -m pip install --quiet --no-compile torch==$(TORCH)
	$(TEST)/python -m pip install --quiet --no-compile -e ".[test,lint$(if $(TEST_CUDA),$(comma)$(TEST_CUDA))]"
	touch $@
