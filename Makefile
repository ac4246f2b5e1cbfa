PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test thorough lint lowest platforms compare-code bench vendors

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

# Bytecode comes first: hundreds of child processes import the package, and may not write any.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 -m "not slow" --ignore-glob="tests/vendors/test_cv18xx_*"

thorough: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m slow --ignore-glob="tests/vendors/test_cv18xx_*"

# Seeded tests keep to their first few seeds, and whatever imports a large framework is skipped.
quick: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m "not slow" --quick tests/api tests/core tests/kernels/cpu tests/dialects/test_text.py

BASE ?= HEAD
compare-code: $(VENV)/.dev
	$(BIN)/python tests/kernels/compare_code.py $(BASE)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every dependency but PyTorch at its declared lower bound, in an environment of its own.
lowest: .vendors/lowest/.installed
	.vendors/lowest/bin/pytest -q tests/lowest

.vendors/lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python tests/lowest/pins.py > $(@D)/pins.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/pins.txt \
	    --editable ".[onnx,tflite,dask,ome,geo,xarray,plot,cuda]" pytest
	touch $@

# The built wheel on Windows, AArch64, Apple's object format and the newest CPython. ONLY=windows
# picks one. A platform that cannot be set up is skipped with the reason, unless CI is set.
platforms: $(VENV)/.dev
	rm -rf .vendors/platforms/wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir .vendors/platforms/wheel .
	$(BIN)/pytest -q -rsP -n 2 --maxschedchunk 1 -k "$(ONLY)" tests/platforms/test_elsewhere.py

bench: $(VENV)/.dev
	$(BIN)/poolsmith bench --threads 1

# Slow judges, each in an environment of its own. A file in tests/vendors adds itself here.
vendors:
-include tests/vendors/*.mk

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# PyTorch goes first and pinned: it is the tests' oracle, and no extra may choose another release.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
