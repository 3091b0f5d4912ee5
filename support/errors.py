"""errors."""

import atexit
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

SMALLER = "--micro-batch-size, or use --recompute, --shard-weights, --tp or --pp"


class RunError(Exception):
    """A failure that needs no traceback. The message is one line: the cause, and a remedy."""


class UsageError(RunError):
    """Bad input."""


class _RankError(UsageError):
    """One that only this rank may know of."""


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """A failure that needs no traceback leaves as a RunError, and the error file gets none."""
    try:
        yield
    except Exception as error:
        # How Python, numpy, the CPU's allocator, C++, CUDA, cuBLAS and Apple's GPU say it.
        no_memory = "MemoryError|allocate memory|bad_alloc|out of memory|ALLOC_FAILED"
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            what = os.path.realpath(error.filename) if error.filename else "the disk"
            error = _RankError(f"cannot use {what}: {error.strerror}")
        elif re.search(no_memory, repr(error)):
            error = _RankError(f"rank {os.getenv('RANK', 0)} ran out of memory: lower {SMALLER}")
        elif lack := re.search(r"C(\+\+)? compiler|Python\.h", str(error)):  # Inductor or Triton
            error = _RankError(f"--compile finds no {lack[0]}: install that, or use --no-compile")
        elif type(error).__name__ in ("CheckpointError", "Damaged", "EditError"):  # the book's
            error = RunError(error)
        if not isinstance(error, RunError):
            raise
        sys.tracebacklimit = 0
        raise error from None


def on_every_rank(ranks: Any, task: Callable[[], Any]) -> Any:
    """This rank's result of a task that all of `checkpoint.Ranks` do. If some are refused and
    others not, all raise the first one's error, with the name of its host."""
    try:
        result, refusal = one_line_errors()(task)(), None
    except RunError as error:
        result, refusal = None, (f"on {os.uname().nodename} (rank {ranks.rank}), ", str(error))
    if any(ranks.vote(bool(refusal))):
        (where, text), *others = filter(None, ranks.together(lambda: refusal))
        raise UsageError(where * (1 + len(others) < ranks.size) + text)
    return result


def run_and_exit(task: Callable[[], int | None]) -> NoReturn:
    """Run a command, and end the process without Python's slow tear-down, in which gloo can abort
    or the peers of a failed rank can overtake it."""
    try:
        code, text = task() or 0, ""
    except RunError as error:  # one line for each launcher, where all ranks have the same to say
        speaks = os.environ.get("LOCAL_RANK", "0") == "0" or isinstance(error, _RankError)
        code, text = 2 if isinstance(error, UsageError) else 1, f"error: {error}\n" * speaks
    except Exception:
        code, text = 1, traceback.format_exc()
    for stream, last_words in (sys.stdout, ""), (sys.stderr, text):
        with contextlib.suppress(OSError):
            print(last_words, end="", file=stream, flush=True)
    atexit.register(os._exit, 0)  # a success unwinds, so that `python -m cProfile` can write
    sys.exit(os._exit(code) if code else 0)


def listed(things: Sequence[Any], most: int = 5) -> str:
    names = [thing.name if isinstance(thing, Path) else thing for thing in things[:most]]
    more = f" and {len(things) - most:,} more" if len(things) > most else ""
    return os.fsencode(", ".join(names)).decode(errors="replace") + more  # a name can be any bytes
