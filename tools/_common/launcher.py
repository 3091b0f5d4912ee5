"""Start ranks on this machine without torchrun. They are forks, so torch is imported only once."""

import concurrent.futures
import contextlib
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from support.errors import RunError, UsageError, one_line_errors
from tools._common import call_sites, collectives

PATIENCE_ELSEWHERE = 60  # seconds, for a rank that is idle outside a collective, as on a slow disk
_WAITS_FOR_PEERS = dist.__path__[0], collectives.__file__
_WAITS_FOR_THREADS = threading.__file__, concurrent.futures.__path__[0]
_Result = TypeVar("_Result")


class Stuck(RunError):
    """The ranks wait for each other."""


class Crashed(RunError):
    """A rank's process has died without an exception, as by a segmentation fault."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} crashed")
        self.rank = rank


class _Job(NamedTuple):
    task: Callable[[], object]
    world: int
    folder: str
    parent: int  # a process id
    timeout: float
    patience: float


class _Ended(NamedTuple):
    """A rank's last message. Before it, a rank sends the line at which it is idle, or None."""

    result: Any = None
    error: RunError | None = None


# --- In a rank -----------------------------------------------------------------------------------


def _waits_for_peers() -> bool:
    """Whether one of the other threads stands in a collective, and none does anything else."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    files = [frame.f_code.co_filename for frame in frames.values()]
    files = [file for file in files if not file.startswith(_WAITS_FOR_THREADS)]
    return bool(files) and all(file.startswith(_WAITS_FOR_PEERS) for file in files)


def _watch(job: _Job, tell: Callable[[str | None], None]) -> None:
    """Tell the parent where this rank stands once it has used no CPU for too long."""
    main_thread = threading.main_thread().ident or 0
    last_busy = time.monotonic()
    while os.getppid() == job.parent:
        used = time.process_time()
        time.sleep(0.5)
        if time.process_time() > used + 0.01:
            last_busy = time.monotonic()
        patience = job.patience if _waits_for_peers() else PATIENCE_ELSEWHERE
        is_idle = time.monotonic() > last_busy + patience
        tell(call_sites.line_of(sys._current_frames()[main_thread]) if is_idle else None)
    os._exit(1)


def _do_task(job: _Job, rank: int) -> _Ended:
    try:
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(f"{job.folder}/store", job.world),
            rank=rank,
            world_size=job.world,
            timeout=timedelta(seconds=job.timeout),
        )
        with one_line_errors():
            return _Ended(job.task())
    except UsageError as error:  # made anew, since a subclass may not survive the pipe
        return _Ended(error=UsageError(str(error)))
    except RunError as error:
        return _Ended(error=RunError(str(error)))
    except Exception:
        return _Ended(error=RunError(f"rank {rank} failed\n{traceback.format_exc().strip()}"))


def _be_a_rank(job: _Job, rank: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(job.world)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    tempfile.tempdir = job.folder  # so that a killed rank leaves nothing either
    lock = threading.Lock()

    def tell(message: _Ended | str | None) -> None:
        with lock, contextlib.suppress(OSError):
            pipe.send(message)

    watcher = threading.Thread(target=_watch, args=(job, tell), daemon=True)
    watcher.start()
    ending = _do_task(job, rank)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    tell(ending)
    watcher.join()  # until the parent ends us. To leave now would give the others an error too


# --- In the parent -------------------------------------------------------------------------------


def _listen(pipes: list[Connection]) -> tuple[dict[int, _Ended], dict[int, str | None]]:
    """Until every rank has ended or is idle, or a moment after a failure, in which the others can
    report theirs. Returns how the ranks ended, and where the idle ones stand."""
    ended: dict[int, _Ended] = {}
    idle_at: dict[int, str | None] = {}
    not_before = 0.0
    deadline = math.inf
    while time.monotonic() < deadline:
        running = [rank for rank in range(len(pipes)) if rank not in ended]
        are_idle = all(idle_at.get(rank) for rank in running)
        if not running or (are_idle and time.monotonic() > not_before):
            break
        ready = wait([pipes[rank] for rank in running], timeout=0.1)
        for rank in running:
            if pipes[rank] not in ready:
                continue
            try:
                message = pipes[rank].recv()
            except EOFError:
                message = _Ended(error=Crashed(rank))
            if not isinstance(message, _Ended):
                idle_at[rank] = message
                continue
            ended[rank] = message
            not_before = time.monotonic() + 2  # those that have waited for it may end soon too
            if message.error:
                deadline = time.monotonic() + 0.3
    return ended, idle_at


def _run_ranks(job: _Job) -> tuple[dict[int, _Ended], dict[int, str | None]]:
    fork = multiprocessing.get_context("fork")
    pipes = []
    processes = []
    try:
        for rank in range(job.world):
            ours, theirs = fork.Pipe(duplex=False)
            processes.append(fork.Process(target=_be_a_rank, args=(job, rank, theirs)))
            processes[-1].start()
            pipes.append(ours)
            theirs.close()
        return _listen(pipes)
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()


def run(
    task: Callable[[], _Result], world: int, timeout: float = 600, patience: float = 30
) -> _Result:
    """Run the task on so many ranks of a gloo group, and return rank 0's result. If any fails, the
    lowest one's error is raised. It is a hang when all have waited for peers for `patience`
    seconds. The caller must not have started CUDA, or torch's threads."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ended, idle_at = _run_ranks(_Job(task, world, folder, os.getpid(), timeout, patience))
    errors = [ending.error for _, ending in sorted(ended.items()) if ending.error]
    if errors:
        crashes = [error for error in errors if isinstance(error, Crashed)]
        raise (crashes or errors)[0]  # a crash comes first, as it causes failures
    if len(ended) < world:
        places = [
            f"rank {rank} has finished"
            if rank in ended
            else f"rank {rank} waits at {idle_at[rank]}"
            for rank in range(world)
        ]
        raise Stuck("a hang: " + "; ".join(places))
    return ended[0].result
