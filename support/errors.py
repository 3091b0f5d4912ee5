"""Failures that need one line and no traceback, and how a command ends."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from checkpoint import CheckpointError


class RunError(Exception):
    """A failure that needs no traceback. The message is one line: the cause, and a remedy."""


class UsageError(RunError):
    """Bad input."""


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Keep the traceback out of the error file where the message says it all."""
    try:
        yield
    except (RunError, CheckpointError):
        sys.tracebacklimit = 0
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
        code = task() or 0
    except (RunError, CheckpointError) as error:
        code = 2 if isinstance(error, UsageError) else 1
        if os.environ.get("LOCAL_RANK", "0") == "0":  # every rank has the same to say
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
