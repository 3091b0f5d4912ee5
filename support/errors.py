"""Failures that need no traceback: how they become one line, on all ranks, and end a process."""

import atexit
import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

import support
from checkpoint import CheckpointError, Ranks
from parallel import EditError

Result = TypeVar("Result")
# How to need less memory. It follows the word "lower" in a message.
SMALLER = "--micro-batch-size, or use --recompute, --shard-weights, --tp or --pp"


class RunError(Exception):
    """A failure that needs no traceback. The message is one line: the cause, and a remedy."""


class UsageError(RunError):
    """Bad input."""


class RankError(UsageError):
    """An error that only this rank may know of, so this rank prints it, whichever it is."""


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # torch has no class for a failed allocation of the CPU, of cuBLAS or of Apple's GPU. It raises
    # a RuntimeError, and these words are all that tells it from a bug.
    signs = "can't allocate memory", "bad_alloc", "out of memory", "ALLOC_FAILED"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _as_one_line(error: Exception, if_out_of_memory: str) -> RunError | None:
    """The error as a RunError, or None for a bug, whose traceback is needed."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, CheckpointError | EditError):
        return RunError(error)
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        what = os.path.realpath(error.filename) if error.filename else "the disk"
        return RankError(f"cannot use {what}: {error.strerror}")
    if _is_out_of_memory(error):
        return RankError(f"rank {os.getenv('RANK', '0')} ran out of memory: {if_out_of_memory}")
    return None


@contextlib.contextmanager
def one_line_errors(if_out_of_memory: str = f"lower {SMALLER}") -> Iterator[None]:
    """Turn a failure that needs no traceback into a RunError, and keep the traceback out of the
    error file. Any other exception passes through unchanged."""
    try:
        yield
    except Exception as error:
        short = _as_one_line(error, if_out_of_memory)
        if short is None:
            raise
        sys.tracebacklimit = 0
        raise short from None


def attempt(task: Callable[[], Result]) -> Result | RunError:
    """The task's result, or its refusal as a value."""
    try:
        with one_line_errors():
            return task()
    except RunError as error:
        return error


def on_every_rank(ranks: Ranks, task: Callable[[], Result | RunError]) -> Result:
    """This rank's result of a task that all ranks do. If any rank is refused, all raise the error
    of the first such rank. Unless all were refused, the message names that rank and its host."""
    outcome = attempt(task)
    refusal = None
    if isinstance(outcome, RunError):
        refusal = os.uname().nodename, ranks.rank, str(outcome)
    if not any(ranks.vote(refusal is not None)):
        assert not isinstance(outcome, RunError)
        return outcome
    refusals = ranks.together(lambda: refusal)
    host, rank, message = next(filter(None, refusals))
    raise UsageError(message if all(refusals) else f"on {host} (rank {rank}), {message}")


def on_rank_0(ranks: Ranks, task: Callable[[], Result]) -> Result:
    """Only rank 0 does the task, and all ranks get its result or its refusal."""
    outcome = ranks.on_rank_0(lambda: attempt(task))
    if isinstance(outcome, RunError):
        raise UsageError(outcome)
    return outcome


def require_same(ranks: Ranks, value: object, problem: str) -> None:
    """Refuse the launch on all ranks unless each has the same value as rank 0."""
    first = ranks.on_rank_0(lambda: value)
    on_every_rank(ranks, lambda: None if value == first else UsageError(problem))


def run_and_exit(task: Callable[[], int | None]) -> NoReturn:
    """Run a command, and end the process with the code that it returns. As in `subprocess`, -N
    stands for an end by signal N."""
    last_words = ""
    try:
        code = task() or 0
    except RunError as error:
        code = 2 if isinstance(error, UsageError) else 1
        # All ranks have the same message unless it is a RankError. So only local rank 0 prints it,
        # which gives one copy for each launcher (each torchrun).
        if os.getenv("LOCAL_RANK", "0") == "0" or isinstance(error, RankError):
            last_words = f"error: {error}\n"
    except Exception:
        code = 1
        last_words = traceback.format_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        print(last_words, end="", file=sys.stderr, flush=True)

    if code < 0:
        # End by the signal itself: restore its default action, unblock it (which is what
        # `hold_signals(False)` does), and send it to this process.
        signal.signal(-code, signal.SIG_DFL)
        support.hold_signals(False)
        signal.raise_signal(-code)
        # PID 1 of a container ignores signals that have their default action, so it gets here.
        code = 128 - code  # a container's first process outlives that, and exits with 128 + N
    # Skip Python's slow tear-down. gloo can abort in it, and while a failed rank is in it, its
    # peers can fail too and exit first, so that they look like the cause. A success unwinds the
    # stack before `os._exit` runs, so that `python -m cProfile` can write its file.
    if code:
        os._exit(code)
    atexit.register(os._exit, 0)
    sys.exit(0)


def listed(things: Sequence[str | Path], most: int = 5) -> str:
    """Some names, for a message."""
    names = [thing.name if isinstance(thing, Path) else thing for thing in things[:most]]
    text = os.fsencode(", ".join(names)).decode(errors="replace")  # a file's name can be any bytes
    if len(things) > most:
        return f"{text} and {len(things) - most:,} more"
    return text
