"""The run's folder: its lock, its status.json, and which checkpoints stay.

An error from the disk is never taken to mean that something is not there.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import checkpoint
from support.errors import UsageError, on_every_rank


def may_restart() -> bool:
    """Whether torchrun starts the ranks again when one fails, on whichever nodes are left."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def draft_in(folder: Path) -> Path:
    """A new name, of the kind that the next launch removes."""
    return folder / f".tmp_{os.urandom(6).hex()}"


def _try_lock(file: Any) -> bool:
    """False if the file system has no locks, and BlockingIOError if another holds this one."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
        return False
    return True


def _discard(path: Path) -> None:
    """First by a rename, so that nothing is half deleted under a name that means something."""
    doomed = path.rename(draft_in(path.parent))
    checkpoint.fsync(doomed.parent)
    shutil.rmtree(doomed, True) if doomed.is_dir() and not doomed.is_symlink() else doomed.unlink()


class RunFolder:
    """Every rank has one. It notices if someone moves, deletes or takes over the folder."""

    def __init__(self) -> None:
        self.path, self.launch, self.launchers = Path(), "", list[str]()
        self.is_open = False  # until every check has passed, the run in it does not change
        self.warn: Any = print
        self._lock: Any = None  # on rank 0: the open file, and which file that is

    def has_run(self) -> bool:
        return bool({"status.json", "checkpoints"} & {*checkpoint.listing(self.path)})

    def read(self, name: str = "status.json", unsure: type = FileNotFoundError) -> dict[str, Any]:
        """Empty if the file is not there, or gives an error of the kind `unsure`."""
        with contextlib.suppress(unsure, ValueError):
            return json.loads(checkpoint.read_bytes(self.path / name))
        return {}

    def enter(self, ranks: checkpoint.Ranks, timeout: float) -> dict[str, Any]:
        """Lock `self.path`, on all ranks together, and make sure that all of them see the same.
        Returns the flags of a run that never saved, unless they made it fail."""
        # Each torchrun has a folder with a random name, for FOLDER/attempt_N/RANK/error.json.
        launcher = os.getenv("TORCHELASTIC_ERROR_FILE", str(os.getpid())).rsplit("/attempt_")[0]
        self.name, self.launchers = self.path, ranks.together(lambda: f"{os.uname()[1]}:{launcher}")
        proof = self.path / f".tmp_{self.launch}"  # no node can have cached that it is missing
        on_every_rank(ranks, lambda: None if ranks.rank else self._take_over(proof))

        def look(step: int = -1) -> int:
            """For the newest step. A node that has cached an older listing has to wait."""
            with contextlib.suppress(FileExistsError):  # NFS then forgets that it was missing
                self.path.mkdir(parents=True)
            if not proof.exists():
                raise UsageError(f"{self.name} is not rank 0's: put --out-dir on a shared disk")
            for _ in range(1 + int(min(90, timeout / 2))):
                if (seen := int(x.name[5:]) if (x := checkpoint.latest(self.path)) else -1) >= step:
                    return seen
                time.sleep(1)
            raise UsageError(f"step {step} of {self.name} is not to be seen: check the shared disk")

        seen = on_every_rank(ranks, look)
        newest = ranks.together(lambda: seen, max)
        on_every_rank(ranks, lambda: look(newest))
        if sys.platform == "linux":  # if the folder is renamed, this path follows it
            self.path = Path(f"/proc/self/fd/{os.open(self.name, os.O_RDONLY)}")
        _, status = ranks.on_rank_0(proof.unlink), ranks.on_rank_0(self.read)
        is_to_blame = status.get("error", "").startswith(("RunError", "UsageError", "_RankError"))
        return {} if is_to_blame else status.get("flags", {})

    def _take_over(self, proof: Path) -> None:
        whole = self.path.resolve()
        for folder in [] if self.has_run() else [whole, *whole.parents]:
            if (folder / "manifest.json").exists() and (folder / "rank_00000.bin").exists():
                remedy = f"use --branch-from {folder} with a new --out-dir"  # or it would be pruned
                raise UsageError(f"--out-dir {self.name} is in a checkpoint: {remedy}")
        # A frozen node keeps its lock. So .lock says which launch holds it, and which launchers
        # took part. If one of those is in a new launch, the old one is over, and loses the lock.
        if may_restart() and {*self.launchers} & {*self.read(".lock").get("launchers", [])}:
            (self.path / ".lock").unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = (self.path / ".lock").open("ab", buffering=0)
        try:
            if not _try_lock(lock):
                self.warn(f"the file system of {self.name} has no locks: run only one job in it")
        except BlockingIOError:
            raise UsageError(f"another job runs in {self.name}: use a new --out-dir") from None
        self._lock = lock, os.fstat(lock.fileno())
        if may_restart():
            holder = {"launch": self.launch, "launchers": [*{*self.launchers}]}
            (self.path / ".lock").write_text(json.dumps(holder))
        # A rename of the old launch may still be on its way. Without its draft it has no effect.
        for folder in self.path, self.path / "checkpoints":
            for name in (name for name in checkpoint.listing(folder) if name.startswith(".tmp_")):
                _discard(folder / name)
        proof.touch()

    def open(self, is_resumed: bool, damaged: list[Path]) -> None:
        """The last checks, on rank 0. A run that starts from nothing wipes the logs."""
        if self._lock and not is_resumed:
            status, there = self.read(), checkpoint.listing(self.path)
            has_saved = status.get("saved") or status.get("state") in ("finished", "stopped")
            if has_saved or ("checkpoints" in there and not (self.path / "checkpoints").is_dir()):
                problem = f"the checkpoints of the run in {self.name} are gone"
                raise UsageError(f"{problem}: put them back, or use a new --out-dir")
            # A launch writes status.json before its first line.
            if "metrics.jsonl" in there and "launch" not in status:
                raise UsageError(f"{self.name} has another's metrics.jsonl: use a new --out-dir")
        for path in damaged if self._lock else []:
            with contextlib.suppress(checkpoint.Damaged):
                checkpoint.verify(path)
                raise UsageError(f"{path} is whole, but not on every node: check the shared disk")
            with self.housekeeping(path):
                path.rename(path.with_name(f"damaged_{path.name}_{self.launch}"))
        self.is_open = True

    def is_locked(self) -> bool:
        """On rank 0: False once the folder, or its .lock, has been deleted or replaced."""
        try:
            return os.path.samestat(self._lock[1], os.stat(self.path / ".lock"))
        except OSError as error:
            return error.errno != errno.ENOENT

    def check_lock(self) -> None:
        if not self.is_locked():
            raise checkpoint.CheckpointError(f"{self.name} or its .lock is gone: run again")

    def is_superseded(self) -> bool:
        """True on a node that wakes up after the job has gone on without it."""
        holder = self.read(".lock", OSError) if may_restart() else {}
        return holder.get("launch", self.launch) != self.launch

    def report(self, state: str, step: int, **more: Any) -> None:
        """status.json is the one place that tells a stop from a failure. The first failure stands,
        since it caused the others. Three keys last from one report to the next."""
        old = self.read(unsure=OSError)
        if self.is_open and (old.get("state"), old.get("launch")) != ("failed", self.launch):
            status = {"state": state, "step": step, "launch": self.launch}
            self._write(status | {key: old.get(key) for key in ("saved", "flags", "source")} | more)

    def report_failure(self, step: int, cause: str) -> None:
        """A launch that was refused only adds that to the status of the run that is there."""
        self.report("failed", step, rank=int(os.getenv("RANK", 0)), error=cause)
        if self._lock and not self.is_open and "launch" in (status := self.read(unsure=OSError)):
            self._write(status | {"refused": cause})

    def _write(self, status: dict[str, Any]) -> None:
        text = json.dumps({key: x for key, x in status.items() if x is not None}) + "\n"
        try:  # the draft comes first: a launch that takes over after the check removes it
            (draft := draft_in(self.path)).write_text(text)
            draft.unlink() if self.is_superseded() else draft.replace(self.path / "status.json")
        except OSError:  # a full disk has no room for a draft, but the old file has its block
            if not self.is_superseded():
                with self.housekeeping(draft), open(self.path / "status.json", "r+") as file:
                    file.truncate(file.write(text))

    @contextlib.contextmanager
    def housekeeping(self, path: Path) -> Iterator[None]:
        """For work that never fails a run."""
        try:
            yield
        except OSError as error:
            self.warn(f"cannot write {os.path.realpath(path)}: {error.strerror}")

    def prune(self, cfg: Any, step: int) -> None:
        """After a commit: delete the older ones, except those with a `keep` file or a reader."""
        self.report("running", step, flags=None, saved=True)
        with self.housekeeping(self.path / "checkpoints"):
            for path in checkpoint.newest_first(self.path)[cfg.keep_last or sys.maxsize :]:
                with self.housekeeping(path), contextlib.suppress(BlockingIOError):  # a reader's
                    if cfg.keep_every and int(path.name[5:]) % cfg.keep_every == 0:
                        (path / "keep.milestone").touch()  # it may be older than that flag
                    if not any(name.startswith("keep") for name in os.listdir(path)):
                        with open(path / "manifest.json", "ab") as file:
                            _try_lock(file)
                            _discard(path)
