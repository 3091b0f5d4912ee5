"""What a run needs and a reader can skip. This file has how a process begins and ends.

It imports no torch, so that signals can be held back before that loads.
"""

import atexit
import contextlib
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

VERSION = "2.0.0"
PARENT = os.getppid()

# After `>&-`, the next file to be opened would get descriptor 1, and our output with it.
for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
    setattr(sys, name, getattr(sys, name) or open(os.devnull, mode))  # noqa: SIM115


def hold_signals(hold: bool = True) -> None:
    """Keep requests to stop waiting or, with False, let them reach this thread again."""
    stops = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1
    signal.pthread_sigmask(signal.SIG_BLOCK if hold else signal.SIG_UNBLOCK, stops)


class RunError(Exception):
    """A failure that needs no traceback. The message is one line: the cause, and a remedy."""


class UsageError(RunError):
    """Bad input."""


def says_it_all(error: Exception) -> bool:
    from checkpoint import CheckpointError

    return isinstance(error, RunError | CheckpointError)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Keep the traceback out of the error file where the message is enough."""
    try:
        yield
    except Exception as error:
        # How Python, numpy, the CPU's allocator, C++, CUDA, cuBLAS and Apple's GPU say it.
        no_memory = "MemoryError|allocate memory|bad_alloc|out of memory|ALLOC_FAILED"
        if says_it_all(error):
            sys.tracebacklimit = 0
        elif re.search(no_memory, f"{type(error).__name__}: {error}"):
            sys.tracebacklimit = 0
            remedy = "lower --micro-batch-size, or use --recompute, --shard-weights, --tp or --pp"
            raise RunError(f"rank {os.getenv('RANK', 0)} ran out of memory: {remedy}") from None
        raise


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
        code, text = task() or 0, ""
    except Exception as error:
        code, text = 2 if isinstance(error, UsageError) else 1, traceback.format_exc()
        if says_it_all(error):  # all ranks have the same to say, unless one ran out of memory
            speaks = os.environ.get("LOCAL_RANK", "0") == "0" or "out of memory" in str(error)
            text = f"error: {error}\n" if speaks else ""
    for stream, last_words in (sys.stdout, ""), (sys.stderr, text):
        with contextlib.suppress(OSError):
            print(last_words, end="", file=stream, flush=True)
    if code:
        os._exit(code)
    atexit.register(os._exit, 0)  # unwind first, so that `python -m cProfile` can write its file
    sys.exit()
