"""The run's folder: its status.json, its lock, and the checkpoints that are never pruned."""

import contextlib
import fcntl
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import checkpoint
from support.config.flags import Config
from support.errors import UsageError
from support.runtime import elastic

_MILESTONE, _INHERITED = "keep.milestone", "keep.inherited"


def read_status(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / "status.json").read_bytes())
    return {}


class Status:
    """status.json, which is the one place that tells a stop from a failure."""

    def __init__(self) -> None:
        self.folder: Path | None = None  # set once the run's folder is ours to write in
        self.launch = ""
        self.source: dict[str, str] = {}  # the checkpoint of --init-from or --branch-from

    def read(self) -> dict[str, Any]:
        return read_status(self.folder) if self.folder else {}

    def launch_has_failed(self) -> bool:
        status = self.read()
        return (status.get("state"), status.get("launch")) == ("failed", self.launch)

    def is_superseded(self) -> bool:
        return self.folder is not None and elastic.is_superseded(self.folder, self.launch)

    def report(self, state: str, step: int, **more: Any) -> None:
        """Replace the file in one move. The first failure stands: it caused the others."""
        if self.folder is None or self.launch_has_failed() or self.is_superseded():
            return
        more |= {"source": self.source} if self.source else {}
        _write_status(self.folder, {"state": state, "step": step, "launch": self.launch} | more)


def _write_status(folder: Path, status: dict[str, Any]) -> None:
    text, draft = json.dumps(status) + "\n", folder / f".status_{os.environ.get('RANK', 0)}"
    try:
        draft.write_text(text)
        draft.replace(folder / "status.json")
    except OSError:  # a full disk has no room for a draft, but the old file has its block
        with contextlib.suppress(OSError), open(folder / "status.json", "r+") as file:
            file.write(text)
            file.truncate()


def note_refusal(folder: Path, cause: str, lock_is_ours: bool) -> None:
    """Add "refused" to the status of the run in `folder`, unless another job is running there."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as files:
        if "launch" in (status := read_status(folder)):
            if not lock_is_ours:
                lock = files.enter_context(open(folder / ".lock", "ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _write_status(folder, status | {"refused": cause})


def check_is_no_checkpoint(out_dir: str) -> None:
    """A run inside another's checkpoint would be pruned with it."""
    path = Path(out_dir).resolve()
    for folder in [] if (path / "checkpoints").exists() else [path, *path.parents]:
        if (folder / "manifest.json").exists() and (folder / "rank_00000.bin").exists():
            raise UsageError(
                f"--out-dir {out_dir} is in a checkpoint: use --branch-from {folder} with a new "
                "--out-dir, or give the run's own folder to resume it"
            )


class LockedFolder:
    """Locks the folder, and notices if someone moves or deletes it during the run."""

    def __init__(
        self,
        out_dir: Path,
        ranks: checkpoint.Ranks,
        emergency: checkpoint.Emergency,
        warn: Callable[[str], None],
        launch: str,
    ) -> None:
        self._out_dir, self._emergency, self._warn, self._launch = out_dir, emergency, warn, launch
        self._last_look, self._was_moved = time.monotonic(), False
        self.launchers = ranks.together(elastic.this_launcher)  # of each rank
        ranks.on_rank_0(self._lock)
        # If the folder is renamed, its old name may go to another job. This path follows it.
        descriptor = ranks.together(lambda: os.open(out_dir, os.O_RDONLY))[ranks.rank]
        self.path = Path(f"/proc/self/fd/{descriptor}") if sys.platform == "linux" else out_dir

    def _lock(self) -> None:
        out_dir = self._out_dir
        if elastic.may_restart():
            elastic.break_stale_lock(out_dir, self.launchers)
        out_dir.mkdir(parents=True, exist_ok=True)
        self._lock_file = (out_dir / ".lock").open("ab")
        try:
            if not checkpoint.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._warn(f"the file system of {out_dir} has no locks: run only one job in it")
        except BlockingIOError:
            raise checkpoint.CheckpointError(
                f"another job is running in {out_dir}: stop it, or use a new --out-dir"
            ) from None
        if elastic.may_restart():
            elastic.sign_lock(self._lock_file, self._launch, self.launchers)

    def _holds_lock(self, folder: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(self._lock_file.fileno()), os.stat(folder / ".lock"))
        return False

    def name(self) -> Path:
        """Where the folder is now."""
        return self._out_dir if self._holds_lock(self._out_dir) else self.path.resolve()

    def look(self) -> None:
        """At most once a second."""
        if time.monotonic() < self._last_look + 1:
            return
        self._last_look = time.monotonic()
        if not self._holds_lock(self.path):
            self._emergency.declare("its folder is gone")  # the save will fail, and say why
        elif not self._was_moved and self.name() != self._out_dir:
            self._was_moved = True
            self._warn(f"{self._out_dir} was moved; the run goes on in {self.name()}")

    def check(self, step: int) -> None:
        """Before a save."""
        if not self._holds_lock(self.path):
            raise checkpoint.CheckpointError(
                f"{self._out_dir} or its .lock was deleted or replaced while the run was in it, so "
                f"step {step} cannot be saved: run again to go on from whatever checkpoint is left"
            )

    def tidy(self, damaged: list[Path]) -> None:
        """Set aside the damaged checkpoints that a resume passed, and delete unfinished ones."""
        folder = self.path / "checkpoints"
        for name in (path.name for path in damaged):
            try:
                os.rename(folder / name, folder / f"damaged_{name}_{self._launch}")
            except OSError as error:
                self._warn(f"the damaged {name} cannot be set aside: {error.strerror}")
        for path in folder.glob(".tmp_*"):
            shutil.rmtree(path, ignore_errors=True)


# --- Pruning, and the `keep*` files that protect a checkpoint from it ----------------------------


def prune(folder: Path, keep_last: int, warn: Callable[[str], None]) -> None:
    """Delete all but the newest, except those that have a `keep` file in them or a reader."""
    for path in checkpoint.newest_first(folder)[keep_last:] if keep_last else []:
        doomed = path.with_name(f".tmp_old_{path.name}")
        try:
            if not any(path.glob("keep*")):
                with open(path / "manifest.json", "ab") as file:
                    checkpoint.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.rename(path, doomed)  # first, so that a half-deleted one has no valid name
                doomed.unlink() if doomed.is_symlink() else shutil.rmtree(doomed)
        except BlockingIOError:
            pass  # someone is reading it
        except OSError as error:  # the new checkpoint is good all the same
            warn(f"the old checkpoint {path.name} cannot be deleted: {error.strerror}")


def is_milestone(cfg: Config, step: int) -> bool:
    return cfg.keep_every > 0 and step % cfg.keep_every == 0


def marks(cfg: Config, step: int) -> dict[str, bytes]:
    """The files to commit with the checkpoint of this step."""
    return {_MILESTONE: b""} if is_milestone(cfg, step) else {}


def mark_existing(
    folder: Path, cfg: Config, old: Config, keep_last_is_given: bool, warn: Callable[[str], None]
) -> None:
    """A launch that forgets --keep-last must not delete what the last one meant to keep. One that
    gives it decides anew, for all but milestones."""
    kept_more = old.keep_last == 0 or old.keep_last > cfg.keep_last
    for path in checkpoint.newest_first(folder):
        try:
            if is_milestone(cfg, int(path.name.removeprefix("step_"))):
                (path / _MILESTONE).touch()
            if keep_last_is_given:
                (path / _INHERITED).unlink(missing_ok=True)
            elif kept_more:
                (path / _INHERITED).touch()
        except OSError as error:
            warn(f"the keep files of {path.name} cannot be changed: {error.strerror}")
