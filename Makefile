PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-mde lint

demo: .venv/.has-package
	$(BIN)/python tutorials/demo.py

test: .venv/.has-test
	$(BIN)/python -m pytest

# pymde brings torch and torchvision, which take gigabytes.
test-mde: .venv/.has-test .venv/.has-mde
	$(BIN)/python -c "import pymde"
	$(BIN)/python -m pytest tests/tl/test_mde.py

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
