"""Start ranks on this machine without torchrun. They are forks, so torch is imported only once."""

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
from multiprocessing.connection import wait
from typing import Any

import torch.distributed as dist

from support.errors import RunError, UsageError, one_line_errors
from tools._common import collectives


class Stuck(RunError):
    """The ranks wait for each other, or one has crashed."""


def _watch(tell: Callable, parent: int, patience: float) -> None:
    """Tell the parent where this rank stands once it has used no CPU for `patience` seconds."""
    since, used = time.monotonic(), time.process_time()
    while os.getppid() == parent:
        time.sleep(0.5)
        was_busy, used = time.process_time() > used + 0.01, time.process_time()
        since = time.monotonic() if was_busy else since
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        tell("idle", time.monotonic() > since + patience and collectives.origin(frame)[2])
        del frame  # which would keep its tensors
    os._exit(1)


def _one_rank(task: Callable, rank: int, world: int, folder: str, pipe: Any, *how: Any) -> None:
    parent, patience, seconds = how
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    tempfile.tempdir, lock = folder, threading.Lock()  # so that a killed rank leaves nothing either

    def tell(*message: Any) -> None:
        with lock, contextlib.suppress(OSError):
            pipe.send(message)

    watcher = threading.Thread(target=_watch, args=(tell, parent, patience), daemon=True)
    watcher.start()
    try:
        store, timeout = dist.FileStore(f"{folder}/store", world), timedelta(seconds=seconds)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
        outcome = "done", one_line_errors()(task)()
    except RunError as error:
        outcome = "failed", (UsageError if isinstance(error, UsageError) else RunError)(str(error))
    except Exception:
        outcome = "failed", RunError(f"rank {rank} failed\n{traceback.format_exc().strip()}")
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    tell(*outcome)
    watcher.join()  # until the parent ends us. To leave now would give the others an error too


def _listen(pipes: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
    """Until every rank has ended or is idle, or a moment after a failure, in which the others can
    report theirs. Returns how the ranks ended, and where the idle ones stand."""
    ended, idle = dict[int, tuple[str, Any]](), dict[int, Any]()
    earliest, latest = 0.0, math.inf
    while len(ended) < len(pipes) and time.monotonic() < latest:
        if time.monotonic() > earliest and all(map((idle | ended).get, range(len(pipes)))):
            break
        ready = wait([pipe for rank, pipe in enumerate(pipes) if rank not in ended], 0.1)
        for rank in map(pipes.index, ready):
            try:
                kind, value = pipes[rank].recv()
            except EOFError:
                kind, value = "crashed", Stuck(f"rank {rank} crashed")
            if kind == "idle":
                idle[rank] = value
            else:  # those that have waited for this rank may be about to end too
                ended[rank], earliest = (kind, value), time.monotonic() + 2
                latest = latest if kind == "done" else time.monotonic() + 0.3
    return ended, idle


def run(task: Callable[[], Any], world: int, timeout: float = 600, patience: float = 30) -> Any:
    """Run the task on so many ranks of a gloo group, and return rank 0's result. If any fails, the
    lowest one's error is raised. The caller must not have started CUDA, or torch's threads."""
    fork, pipes, ranks = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for rank in range(world):
                ours, theirs = fork.Pipe(duplex=False)
                job = task, rank, world, folder, theirs, os.getpid(), patience, timeout
                ranks.append(fork.Process(target=_one_rank, args=job))
                ranks[-1].start()
                pipes.append(ours)
                theirs.close()
            ended, idle = _listen(pipes)
        finally:
            for process in (process for process in ranks if process.pid):
                process.kill()
                process.join()
    for _, rank in sorted((kind, rank) for rank, (kind, _) in ended.items() if kind != "done"):
        raise ended[rank][1]  # a crash comes first, as it causes failures
    if len(ended) < world:
        places = [f"waits at {idle[r]}" if r not in ended else "has finished" for r in range(world)]
        raise Stuck("a hang: " + "; ".join(f"rank {r} {place}" for r, place in enumerate(places)))
    return ended[0][1]
