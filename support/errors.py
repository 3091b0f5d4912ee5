"""Failures that need one line and no traceback, and how a command ends."""

import atexit
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from checkpoint import CheckpointError


class RunError(Exception):
    """A failure that needs no traceback. The message is one line: the cause, and a remedy."""


class UsageError(RunError):
    """Bad input."""


class _OutOfMemory(RunError):
    """Unlike the others, this can happen to one rank alone."""


# How Python, numpy, the CPU's allocator, C++, CUDA, cuBLAS and Apple's GPU say it.
_NO_MEMORY = "MemoryError|allocate memory|bad_alloc|out of memory|ALLOC_FAILED"


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Keep the traceback out of the error file where the message says it all."""
    try:
        yield
    except (RunError, CheckpointError):
        sys.tracebacklimit = 0
        raise
    except (MemoryError, RuntimeError, OSError) as error:
        if not re.search(_NO_MEMORY, f"{type(error).__name__}: {error}"):
            raise
        sys.tracebacklimit = 0
        who = f"rank {os.environ['RANK']}" if "RANK" in os.environ else "the run"
        size = re.search(r"allocate ([\d.]+ \w+)", str(error))
        raise _OutOfMemory(
            f"{who} ran out of memory{f', asking for {size[1]} more' if size else ''}: lower "
            "--micro-batch-size, use --recompute, or spread the model over more GPUs or machines "
            "with --shard-weights, --tp or --pp; `python -m tools.plan` tells what fits"
        ) from None


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """A file that the user named and that cannot be read is bad input, not a crash."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot use {error.filename}: {error.strerror}; check the path") from None


def run_and_exit(task: Callable[[], int | None]) -> NoReturn:
    """Run a command, and end the process without Python's slow tear-down, in which gloo can abort
    or the peers of a failed rank can overtake it."""
    try:
        code = task() or 0
    except (RunError, CheckpointError) as error:
        code = 2 if isinstance(error, UsageError) else 1
        first = os.environ.get("LOCAL_RANK", "0") == "0"  # the others have the same to say
        if first or isinstance(error, _OutOfMemory):
            with contextlib.suppress(OSError):
                print(f"error: {error}", file=sys.stderr)
    except Exception:
        code = 1
        with contextlib.suppress(OSError):
            traceback.print_exc()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            stream.flush()
    if code:
        os._exit(code)
    atexit.register(os._exit, 0)  # unwind first, so that `python -m cProfile` can write its file
    sys.exit()
