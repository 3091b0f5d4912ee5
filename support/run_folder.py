"""The run's folder: its lock, its status.json, and which checkpoints stay."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import checkpoint
from support import UsageError

MILESTONE = "keep.milestone"


def may_restart() -> bool:
    """Whether torchrun starts the ranks again when one fails, on whichever nodes are left."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def this_launcher() -> str:
    """A name that lasts through restarts. Each torchrun makes one folder, with a random name, for
    its workers' error files: FOLDER/attempt_N/LOCAL_RANK/error.json."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", str(os.getpid()))
    return f"{socket.gethostname()}:{error_file.rsplit('/attempt_')[0]}"


class RunFolder:
    """Every rank has one. It notices if someone moves, deletes or takes over the folder."""

    def __init__(self) -> None:
        self.path, self.launch = Path(), ""
        self.is_open = False  # until every check has passed, nothing in it changes
        self.source: dict[str, str] = {}  # the checkpoint of --init-from or --branch-from
        self._lock: IO[bytes] | None = None  # on rank 0

    def read(self, name: str = "status.json") -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.path / name).read_bytes())
        return {}

    def enter(self, ranks: checkpoint.Ranks, warn: Callable[[str], None]) -> None:
        """Lock `self.path`, on all ranks together."""
        self.name, self.warn, self.launchers = self.path, warn, ranks.together(this_launcher)
        whole = self.path.resolve()
        for folder in [] if (whole / "checkpoints").exists() else [whole, *whole.parents]:
            if (folder / "manifest.json").exists() and (folder / "rank_00000.bin").exists():
                remedy = f"use --branch-from {folder} with a new --out-dir"  # or it would be pruned
                raise UsageError(f"--out-dir {self.name} is in a checkpoint: {remedy}")
        ranks.on_rank_0(self._take_lock)
        # If the folder is renamed, its old name may go to another job. This path follows it.
        descriptor = ranks.together(lambda: os.open(self.name, os.O_RDONLY))[ranks.rank]
        self.path = Path(f"/proc/self/fd/{descriptor}") if sys.platform == "linux" else self.name

    def _take_lock(self) -> None:
        # A frozen node keeps its lock. So .lock says which launch holds it, and which launchers
        # took part. If one of those is in a new launch, the old one is over, and loses the lock.
        if may_restart() and {*self.launchers} & {*self.read(".lock").get("launchers", [])}:
            (self.path / ".lock").unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = (self.path / ".lock").open("ab", buffering=0)
        try:
            if not checkpoint.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
                self.warn(f"the file system of {self.name} has no locks: run only one job in it")
        except BlockingIOError:
            problem = f"another job is running in {self.name}: stop it, or use a new --out-dir"
            raise checkpoint.CheckpointError(problem) from None
        self._lock = lock
        if may_restart():
            holder = {"launch": self.launch, "launchers": [*{*self.launchers}]}
            lock.truncate(0), lock.write(json.dumps(holder).encode())

    def is_locked(self) -> bool:
        """On rank 0: False once the folder, or its .lock, has been deleted or replaced."""
        with contextlib.suppress(OSError):
            held = self._lock and os.fstat(self._lock.fileno())
            return bool(held and os.path.samestat(held, os.stat(self.path / ".lock")))
        return False

    def is_superseded(self) -> bool:
        """True on a node that wakes up after the job has gone on without it."""
        return may_restart() and self.read(".lock").get("launch", self.launch) != self.launch

    def launch_has_failed(self) -> bool:
        status = self.read() if self.is_open else {}
        return (status.get("state"), status.get("launch")) == ("failed", self.launch)

    def report(self, state: str, step: int, **more: Any) -> None:
        """status.json is the one place that tells a stop from a failure. The first failure stands,
        since it caused the others."""
        if self.is_open and not self.launch_has_failed() and not self.is_superseded():
            more |= {"source": self.source} if self.source else {}
            self._write_status({"state": state, "step": step, "launch": self.launch} | more)

    def note_refusal(self, cause: str) -> None:
        """Add "refused" to the status of the run that is there, unless another job is running."""
        if "launch" in (status := self.read()):
            with contextlib.suppress(OSError):
                lock = self._lock or (self.path / ".lock").open("ab")
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._write_status(status | {"refused": cause})

    def _write_status(self, status: dict[str, Any]) -> None:
        text, draft = json.dumps(status) + "\n", self.path / f".status_{os.environ.get('RANK', 0)}"
        try:
            draft.write_text(text)
            draft.replace(self.path / "status.json")
        except OSError:  # a full disk has no room for a draft, but the old file has its block
            with contextlib.suppress(OSError), open(self.path / "status.json", "r+") as file:
                file.truncate(file.write(text))

    @contextlib.contextmanager
    def _housekeeping(self, path: Path) -> Any:
        """It never fails a run: the new checkpoint is good all the same."""
        try:
            with contextlib.suppress(BlockingIOError):  # someone is reading it
                yield
        except OSError as error:
            self.warn(f"the old checkpoint {path.name} cannot be changed: {error.strerror}")

    def tidy(self, damaged: list[Path], is_new: bool) -> None:
        """Set aside the damaged checkpoints that a resume passed, and delete unfinished ones."""
        folder, metrics = self.path / "checkpoints", self.path / "metrics.jsonl"
        # A launch writes status.json before its first line.
        if is_new and metrics.exists() and metrics.stat().st_size and "launch" not in self.read():
            problem = f"{self.name} has another program's metrics.jsonl: use a new --out-dir"
            raise checkpoint.CheckpointError(problem)
        for path in damaged:
            with self._housekeeping(path):
                os.rename(folder / path.name, folder / f"damaged_{path.name}_{self.launch}")
        for path in folder.glob(".tmp_*"):
            shutil.rmtree(path, ignore_errors=True)

    def prune(self, keep_last: int, keep_every: int) -> None:
        """Delete all but the newest, except those that have a `keep` file in them or a reader."""
        for path in checkpoint.newest_first(self.path)[keep_last:] if keep_last else []:
            doomed = path.with_name(f".tmp_old_{path.name}")
            with self._housekeeping(path):
                if keep_every and int(path.name.removeprefix("step_")) % keep_every == 0:
                    (path / MILESTONE).touch()  # it may be from before that flag was given
                if not any(name.startswith("keep") for name in os.listdir(path)):
                    with open(path / "manifest.json", "ab") as file:
                        checkpoint.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        os.rename(path, doomed)  # first, so a half-deleted one has no valid name
                    checkpoint.fsync(doomed.parent)
                    doomed.unlink() if doomed.is_symlink() else shutil.rmtree(doomed)
