# `make train` and `make test` do everything on a fresh machine with Python 3.11 or newer.
PYTHON ?= python3
OUT ?= out
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: train test test-gpu lint

# One process needs no launcher, and torchrun would need the host's name to resolve.
train: .venv/train-ready
	$(BIN)/python train.py --out-dir $(OUT) $(ARGS)
	$(BIN)/python -m tools.sample $(OUT) --prompt "def "

# Two tests at a time, because many keep only one core busy. The layouts of test_e2e.py are left to
# `pytest test_e2e.py`, as tests/book/test_layouts.py has more of them and starts its ranks faster.
test: .venv/test-ready
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS) \
		--deselect test_e2e.py::test_a_layout_gives --deselect test_e2e.py::test_a_sharded_optimizer

# DEVICE=cpu rehearses the same tests without a GPU.
test-gpu: DEVICE = cuda
test-gpu: .venv/test-ready
	NANOSHARD_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -v -rfEs -m "" test_e2e.py tests/book/test_gpu_paths.py \
		tests/book/test_fast_paths.py $(ARGS)

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/train-ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "error: $(PYTHON) is not Python 3.11 or newer: use make PYTHON=/path/to/python3.11" >&2; \
		exit 1; }
	@[ "$$(uname)" != Darwin ] || [ "$$(uname -m)" = arm64 -a "$$(sw_vers -productVersion | cut -d. -f1)" -ge 14 ] || { \
		echo "error: PyTorch needs Apple silicon and macOS 14 or newer: upgrade, or use Linux in a container" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv
	@echo "Downloading PyTorch into .venv, once. With CUDA's libraries that is a few GB."
	$(BIN)/pip install $(TORCH) numpy tensorboard
	@touch $@

.venv/test-ready: .venv/train-ready
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	@touch $@
