"""Temporary names in a run's folder. A file or a checkpoint has one until it is complete, and again
while it is being deleted, so nothing is ever half there under a name that means something."""

import os
import re
import shutil
from pathlib import Path

import checkpoint

# The temporary names that any release has used. The three alternatives are for a file, for a
# checkpoint that is being written, and for a checkpoint that is being deleted.
_OURS = re.compile(r"\.tmp_([0-9a-f]{12}|step_\d{8,}(_\w*)?|old_step_\d{8,})")


def draft_in(folder: Path) -> Path:
    """A new name, of the kind that the next launch removes."""
    return folder / f".tmp_{os.urandom(6).hex()}"


def drafts_in(folder: Path) -> list[Path]:
    return [folder / name for name in checkpoint.listing(folder) if _OURS.fullmatch(name)]


def set_aside(path: Path) -> Path:
    """Rename `path` to a new temporary name, and sync its folder so that the rename lasts."""
    draft = path.rename(draft_in(path.parent))
    checkpoint.fsync(draft.parent)
    return draft


def delete(draft: Path) -> None:
    if draft.is_dir() and not draft.is_symlink():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink()
