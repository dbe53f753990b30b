PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-torch test-cellrank lint docs

demo: .venv/.has-package
	$(BIN)/python tutorials/demo.py

test: .venv/.has-test
	$(BIN)/python -m pytest --numprocesses 2

# These extras bring torch, which takes gigabytes. Triton's interpreter runs the CUDA kernels without a GPU.
test-torch: .venv/.has-test .venv/.has-mde .venv/.has-gpu
	$(BIN)/python -c "import pymde"
	$(BIN)/python -m pytest tests/tl/test_mde.py tests/tl/test_neural.py tests/ot/test_cuda.py tests/tl/test_cuda_tools.py
	TRITON_INTERPRET=1 $(BIN)/python -m pytest --numprocesses 2 tests/ot/test_cuda.py

# Apart, because installing CellRank takes scipy back to 1.16.
test-cellrank: .venv/.has-test .venv/.has-cellrank
	$(BIN)/python -c "import cellrank"
	$(BIN)/python -m pytest tests/tl/test_time_analyses.py -k cellrank

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It runs the tutorials, which download their data. SPHINXOPTS="-D nb_execution_mode=off" skips that.
docs: .venv/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning $(SPHINXOPTS) docs docs/_build/html

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
