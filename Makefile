# `make train` and `make test` do everything on a fresh machine with Python 3.11 or newer.
PYTHON ?= python3
OUT ?= out
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: train test test-gpu lint

train: .venv/train-ready
	$(BIN)/torchrun train.py --out-dir $(OUT) $(ARGS)
	$(BIN)/python -m tools.sample $(OUT) --prompt "def "

test: .venv/test-ready
	$(BIN)/pytest $(ARGS)

# DEVICE=cpu rehearses the same tests without a GPU.
test-gpu: DEVICE = cuda
test-gpu: .venv/test-ready
	NANOSHARD_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -v -rfEs -m "" test_e2e.py tests/test_tuned.py $(ARGS)

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/train-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) numpy tensorboard
	@touch $@

.venv/test-ready: .venv/train-ready
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	@touch $@
