"""Which of a run's checkpoints stay. Only rank 0 calls any of this."""

import contextlib
import os
from pathlib import Path

import checkpoint
from checkpoint import Checkpoint, Json
from support import drafts
from support.config import Config
from support.errors import UsageError
from support.lock import try_lock
from support.run_folder import RunFolder

# An empty file that tells a run whose checkpoints are gone from one that never had any.
HAS_SAVED = ".saved"


def check_none_is_missing(folder: RunFolder, status: Json) -> None:
    """Refuse a run that has no checkpoint now, if its folder shows that it once had one."""
    names = checkpoint.listing(folder.path)
    has_ended = status.get("state") in ("finished", "stopped")
    has_saved = has_ended or HAS_SAVED in names or status.get("saved")  # as 2.0.0 noted it
    is_broken_link = "checkpoints" in names and not checkpoint.exists(folder.path / "checkpoints")
    if has_saved or is_broken_link:
        raise UsageError(
            f"the checkpoints of the run in {folder.name} are gone: put them back, or use a new "
            "--out-dir"
        )


def before_resume(folder: RunFolder, newest: Checkpoint, before: Json, cfg: Config) -> None:
    """For a launch that goes on from `newest`, after one with the settings `before`."""
    step = newest.state.step
    _set_aside_damaged(folder, checkpoint.step_of(newest.path))
    (folder.path / HAS_SAVED).touch()
    if before["steps"] <= step < cfg.steps:  # a finished run is extended
        (newest.path / "keep.finished").touch()
    if cfg.keep_every and cfg.keep_every != before.get("keep_every"):
        _mark_milestones(folder, cfg.keep_every)


def _set_aside_damaged(folder: RunFolder, step: int) -> None:
    """Rename the checkpoints after the one of `step`, which the ranks have found damaged."""
    for path in checkpoint.newest_first(folder.path):
        if checkpoint.step_of(path) <= step:
            break
        # If this rank can verify it, it is not damaged: another node only fails to see it.
        with contextlib.suppress(checkpoint.Damaged):
            checkpoint.verify(path)
            raise UsageError(
                f"{path.resolve()} is whole, but not on every node: check the shared disk"
            )
        path.rename(path.with_name(f"damaged_{path.name}_{folder.launch}"))


def _mark_milestones(folder: RunFolder, keep_every: int) -> None:
    """Apply a new --keep-every to the checkpoints that the run has already saved."""
    for path in checkpoint.newest_first(folder.path):
        if checkpoint.step_of(path) % keep_every == 0:
            with folder.housekeeping(path):
                (path / "keep.milestone").touch()


class Pruner:
    """Deletes all but the newest checkpoints, except those with a `keep` file or a reader."""

    # Checkpoints with a `keep` file are remembered, so that a save does not list them all. As the
    # file may be removed, each save forgets this many of them, and so looks at those again.
    LOOK_AGAIN = 8

    def __init__(self, folder: RunFolder, keep_last: int) -> None:
        self._folder = folder
        self._keep_last = keep_last
        self._marked: list[Path] = []  # with the one that was seen longest ago first

    def after_commit(self) -> None:
        folder = self._folder
        with folder.housekeeping(folder.path):
            (folder.path / HAS_SAVED).touch()
        if not self._keep_last:
            return
        del self._marked[: self.LOOK_AGAIN]
        known = set(self._marked)
        with folder.housekeeping(folder.path / "checkpoints"):
            for path in checkpoint.newest_first(folder.path)[self._keep_last :]:
                if path not in known:
                    with folder.housekeeping(path), contextlib.suppress(BlockingIOError):
                        self._delete_unless_marked(path)

    def _delete_unless_marked(self, path: Path) -> None:
        """Delete the checkpoint, unless it has a file whose name begins with "keep". Raises
        BlockingIOError if a reader holds the lock on its manifest."""
        if any(name.startswith("keep") for name in os.listdir(path)):
            self._marked.append(path)
            return
        # Nothing is appended: the manifest is opened only to be locked.
        with open(path / "manifest.json", "ab") as manifest:
            try_lock(manifest)
            draft = drafts.set_aside(path)
        drafts.delete(draft)  # only now, because NFS keeps a file that is open, and so its folder
