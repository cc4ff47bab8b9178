PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: quickstart test test-slow test-latest lint bench

quickstart: $(VENV)/.examples
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m "not slow"

# The longer tests, the examples and the code in the docs. They download some models from the Hugging Face Hub, and
# need Debian's fortunes and dataset-fashion-mnist (or FASHION_MNIST set to a folder of its IDX files). The tests of
# buckets are skipped unless SeaweedFS's `weed` is on the PATH.
test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m slow

# The tests on the latest release of every dependency, past the cap on JAX, in an environment of their own.
# It is not a part of CI. When it passes, the cap in pyproject.toml and in nnxfit/_compiler/jaxprs.py can be raised.
test-latest:
	$(PYTHON) -m venv --clear $(VENV)-latest
	$(VENV)-latest/bin/python -m pip install --quiet --editable ".[test]"
	$(VENV)-latest/bin/python -m pip install --quiet --upgrade --no-warn-conflicts jax jaxlib flax optax orbax-checkpoint
	$(VENV)-latest/bin/python -m pip list | grep -E '^(jax|flax|optax|orbax.checkpoint) '
	NNXFIT_TRUST_JAX=1 $(VENV)-latest/bin/python -m pytest -n 2 -m "not slow"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/real_models.py
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nnxfit needs Python 3.11 or newer: make PYTHON=python3.13 ...")'
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
