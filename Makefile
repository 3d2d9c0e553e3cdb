# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench peers clean

demo: $(VENV)/has-all
	$(BIN)/python -m dunnock demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The API reference, from the docstrings.
docs: $(VENV)/has-all
	$(BIN)/python docs/reference.py

bench: peers
	$(BIN)/python -m benchmarks $(ARGS)

# PyTorch, JAX and ONNX Runtime. Without them, the tests that compare with them are skipped.
peers: $(VENV)/has-test $(VENV)/has-peers

clean:
	rm -rf $(VENV) dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
