PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 2

# uv installs in seconds what takes pip minutes. It does not read pip's settings, so pip steps in where uv fails.
PIP_INSTALL = $(BIN)/python -m pip install --quiet
install = $(PIP_INSTALL) uv && $(BIN)/python -m uv pip install --quiet --python $(BIN)/python $(1) || $(PIP_INSTALL) $(1)

# uv leaves Python to write bytecode on the first import. Without it, each process of the tests compiles JAX anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-slow test-release test-lower-bounds test-latest lint docs bench

# What XLA has compiled for one of these targets serves the next.
test test-slow test-release test-lower-bounds: export JAX_COMPILATION_CACHE_DIR = $(abspath $(VENV))/compiled

# These two spend most of their time compiling tiny programs. The other targets compile as users do.
test test-slow: export XLA_FLAGS += --xla_backend_optimization_level=0

quickstart: $(VENV)/.examples
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow and not release"

# The longer tests, the examples and the code in the docs. They download some models from the Hugging Face Hub, and
# need Debian's fortunes and dataset-fashion-mnist (or FASHION_MNIST set to a folder of its IDX files). The tests of
# buckets are skipped unless SeaweedFS's `weed` is on the PATH, and the comparisons without the extra test-torch.
test-slow: $(VENV)/.test
	$(PYTEST) -m "slow and not release"
	$(PYTEST) -m "not release" tests/devices

# Full matrices, runs to convergence and large models. It needs what test-slow needs, and is not a part of CI.
test-release: $(VENV)/.test
	$(PYTEST) -m release
	$(PYTEST) -m release tests/devices

# For an environment that holds the oldest releases of the dependencies, as .ci/run makes one.
test-lower-bounds: $(VENV)/.test
	$(PYTEST) --lower-bounds
	$(PYTEST) --lower-bounds tests/devices

# The tests on the latest release of every dependency, past the cap on JAX, in an environment of their own.
# It is not a part of CI. When it passes, the cap in pyproject.toml and in nnxfit/_compiler/jaxprs.py can be raised.
test-latest: override VENV := $(VENV)-latest
test-latest:
	$(PYTHON) -m venv --clear $(VENV)
	$(call install,--editable ".[test]")
	$(PIP_INSTALL) --upgrade --no-warn-conflicts jax jaxlib flax optax orbax-checkpoint
	$(BIN)/python -m pip list | grep -E '^(jax|flax|optax|orbax.checkpoint) '
	NNXFIT_TRUST_JAX=1 $(PYTEST) -m "not slow and not release"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual as a site, in build/site. A broken link to a page, a heading or a file is an error.
docs: $(VENV)/.docs
	rm -rf build/site
	$(BIN)/python -m sphinx --quiet --fail-on-warning docs build/site
	@echo "Open build/site/index.html"

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/real_models.py
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/language_model.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nnxfit needs Python 3.11 or newer: make PYTHON=python3.13 ...")'
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(call install,--editable ".[$*]")
	@touch $@

# This extra holds PyTorch. pip's settings may name a CPU build of it, where uv would fetch 3 GB of CUDA.
$(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(PIP_INSTALL) --editable ".[bench]"
	@touch $@
