"""Which checkpoints are spared from pruning. One that has a `keep*` file in it is."""

from pathlib import Path

import checkpoint
from support.flags import Config

_MILESTONE, _INHERITED = "keep.milestone", "keep.inherited"


def is_milestone(cfg: Config, step: int) -> bool:
    return cfg.keep_every > 0 and step % cfg.keep_every == 0


def marks(cfg: Config, step: int) -> dict[str, bytes]:
    """The files to commit with the checkpoint of this step."""
    return {_MILESTONE: b""} if is_milestone(cfg, step) else {}


def mark_existing(folder: Path, cfg: Config, old: Config, keep_last_is_given: bool) -> None:
    """A launch that forgets --keep-last must not delete what the last one meant to keep. One that
    gives it decides anew, for all but milestones."""
    kept_more = old.keep_last == 0 or old.keep_last > cfg.keep_last
    for path in checkpoint._by_age(folder):
        if is_milestone(cfg, int(path.name.removeprefix("step_"))):
            (path / _MILESTONE).touch()
        if keep_last_is_given:
            (path / _INHERITED).unlink(missing_ok=True)
        elif kept_more:
            (path / _INHERITED).touch()
