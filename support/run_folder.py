"""The run's folder: how all ranks enter it, and how a launch changes a file in it.

An error from the disk is never taken to mean that something is not there.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import checkpoint
from checkpoint import CheckpointError, Ranks
from support import drafts, launches, rendezvous
from support.errors import UsageError, on_every_rank, on_rank_0
from support.lock import Lock, is_superseded


class RunFolder:
    """Every rank has one. It notices if someone moves, deletes or takes over the folder."""

    def __init__(self, path: Path, launch: str, warn: Callable[[str], None]) -> None:
        self.path = path  # after `enter` it follows the folder, if that is renamed
        self.launch = launch
        self.warn = warn
        self.lock: Lock | None = None  # rank 0's, after `enter`

    @property
    def name(self) -> str:
        """Where the folder is now, for messages."""
        return os.path.realpath(self.path)

    def has_run(self) -> bool:
        names = checkpoint.listing(self.path)
        return any(name in names for name in (launches.NAME, "status.json", "checkpoints"))

    def enter(self, ranks: Ranks, timeout: float) -> None:
        """Lock the folder, on all ranks together, and make sure that all of them see the same."""
        # Rank 0 makes this file, and a rank that sees it shares the folder. Its name is new, so no
        # node can have cached that it is missing.
        proof = self.path / f".tmp_{self.launch}"

        def look() -> int:
            """The newest step that this rank sees, if it sees the proof."""
            with contextlib.suppress(FileExistsError):  # NFS then forgets that it was missing
                self.path.mkdir(parents=True)
            if not checkpoint.exists(proof):
                raise UsageError(f"{self.name} is not rank 0's: put --out-dir on a shared disk")
            return self._newest_step()

        launchers = ranks.together(lambda: rendezvous.launcher_name(self.launch))
        on_rank_0(ranks, lambda: self._take_over(launchers))
        ranks.on_rank_0(proof.touch)
        seen = on_every_rank(ranks, look)
        newest = ranks.together(lambda: seen, max)
        on_every_rank(ranks, lambda: self._wait_to_see(newest, min(90, timeout / 2)))
        ranks.on_rank_0(proof.unlink)
        if sys.platform == "linux":  # a path through a descriptor stays right after a rename
            self.path = Path(f"/proc/self/fd/{os.open(self.path, os.O_RDONLY)}")

    def _take_over(self, launchers: list[str]) -> None:
        """On rank 0: make the folder, lock it, and remove the drafts of earlier launches."""
        if not self.has_run():
            self._check_is_outside_checkpoints()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock = Lock(self.path, self.launch, launchers)
        except BlockingIOError:
            raise UsageError(f"another job runs in {self.name}: use a new --out-dir") from None
        if not self.lock.excludes_others:
            self.warn(f"the file system of {self.name} has no locks: run only one job in it")
        # An earlier launch may still be about to rename a draft into place. Once the draft is
        # removed, that rename has no effect.
        for draft in drafts.drafts_in(self.path) + drafts.drafts_in(self.path / "checkpoints"):
            drafts.delete(drafts.set_aside(draft))

    def _check_is_outside_checkpoints(self) -> None:
        """Refuse an --out-dir inside a checkpoint, since the run would be pruned with that
        checkpoint."""
        whole = self.path.resolve()
        for folder in whole, *whole.parents:
            if all(checkpoint.exists(folder / x) for x in ("manifest.json", "rank_00000.bin")):
                raise UsageError(
                    f"--out-dir {self.name} is in a checkpoint: use --branch-from {folder} with a "
                    "new --out-dir"
                )

    def _newest_step(self) -> int:
        newest = checkpoint.latest(self.path)
        return -1 if newest is None else checkpoint.step_of(newest)

    def _wait_to_see(self, step: int, seconds: float) -> None:
        """Wait up to `seconds` for this rank to see a checkpoint of `step` or later. Its node may
        have cached an older listing of the folder."""
        for _ in range(1 + int(seconds)):
            if self._newest_step() >= step:
                return
            time.sleep(1)
        raise UsageError(f"step {step} of {self.name} is not to be seen: check the shared disk")

    def is_superseded(self) -> bool:
        return is_superseded(self.path, self.launch)

    def is_ours(self) -> bool:
        """On rank 0: False once the folder has been deleted, or another launch has taken it."""
        return self.lock is not None and self.lock.is_still_in(self.path)

    def check_is_ours(self) -> None:
        if not self.is_ours():
            raise CheckpointError(f"{self.name} or its .lock is gone: run again")

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """A temporary file, which then takes the place of the file `name`, all or nothing. A launch
        that has been replaced cannot do this: its draft comes before its check, and a launch that
        takes over after the check removes the draft."""
        draft = drafts.draft_in(self.path)
        try:
            yield draft
            if self.is_superseded():
                raise CheckpointError(f"a later launch has taken over {self.name}")
            draft.replace(self.path / name)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise

    def write_for_good(self, name: str, content: bytes) -> int:
        """Replace a file, and return once it is on the disk. Returns a descriptor to write more."""
        with self.replacing(name) as draft:
            draft.write_bytes(content)
            descriptor = os.open(draft, os.O_WRONLY)
            checkpoint.sync(descriptor)
        checkpoint.fsync((self.path / name).parent)
        return descriptor

    @contextlib.contextmanager
    def housekeeping(self, path: Path) -> Iterator[None]:
        """Turn an OSError into a warning about `path`, for work that must never fail a run."""
        try:
            yield
        except OSError as error:
            self.warn(f"cannot write {os.path.realpath(path)}: {error.strerror}")
