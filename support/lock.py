"""The lock that keeps a second job out of a run's folder.

It is an `flock` on `.lock`, which ends with its process. But a frozen node keeps its lock. So where
torchrun may restart the job, `.holder` says which launch has the lock, and which launchers took
part in that. If one of those is in a new launch, the old launch is over, and loses the lock. This
is a file of its own because on SMB nobody else can read a file that is locked.
"""

import errno
import fcntl
import json
import os
from pathlib import Path
from typing import IO

import checkpoint
from checkpoint import Json

_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, 524  # the last is the kernel's own ENOTSUPP


def may_restart() -> bool:
    """Whether torchrun starts the ranks again when one fails, on whichever nodes are left."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def try_lock(file: IO) -> bool:
    """Lock the file without waiting, and return True. Returns False if the file system has no
    locks, and raises BlockingIOError if another process holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _holder(folder: Path) -> Json:
    """The content of .holder. It is empty if there is none, or if it is being written."""
    try:
        holder = json.loads(checkpoint.read_bytes(folder / ".holder"))
    except (FileNotFoundError, ValueError):
        return {}
    return holder if isinstance(holder, dict) else {}


def is_superseded(folder: Path, launch: str) -> bool:
    """True on a node that wakes up after the job has gone on without it."""
    if not may_restart():
        return False
    try:
        return _holder(folder).get("launch") != launch
    except OSError:  # a disk that fails does not tell
        return False


class Lock:
    """Rank 0 holds one until it ends. Making it raises BlockingIOError if another job has it."""

    def __init__(self, folder: Path, launch: str, launchers: list[str]) -> None:
        # If one of our launchers took part in the launch that holds the lock, that launch is over.
        # It may still have .lock locked, so we delete the file and lock a new one.
        if may_restart() and {*launchers} & {*_holder(folder).get("launchers", [])}:
            (folder / ".lock").unlink(missing_ok=True)
        self._file = (folder / ".lock").open("ab", buffering=0)
        self.excludes_others = try_lock(self._file)
        self._identity = os.fstat(self._file.fileno())
        if may_restart():
            holder = {"launch": launch, "launchers": sorted({*launchers})}
            (folder / ".holder").write_text(json.dumps(holder))
        else:  # or a launcher of an earlier job could take the lock from this one
            (folder / ".holder").unlink(missing_ok=True)

    def is_still_in(self, folder: Path) -> bool:
        """False once the folder, or its .lock, has been deleted or replaced."""
        try:
            return os.path.samestat(self._identity, os.stat(folder / ".lock"))
        except OSError as error:
            return error.errno != errno.ENOENT
