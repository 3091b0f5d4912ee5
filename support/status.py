"""status.json, the one place that tells a stop from a failure. No setting is kept in it."""

import contextlib
import json

import checkpoint
from checkpoint import CheckpointError, Json
from support.run_folder import RunFolder

NAME = "status.json"


def read(folder: RunFolder) -> Json:
    """The status. It is empty if there is no file, or if that is not one of ours."""
    try:
        status = json.loads(checkpoint.read_bytes(folder.path / NAME))
    except (FileNotFoundError, ValueError, RecursionError):
        return {}
    return status if isinstance(status, dict) else {}


def report(folder: RunFolder, state: str, step: int, **more: object) -> None:
    """Write the status, unless this launch has already failed: its first failure stands, since it
    caused the others."""
    with contextlib.suppress(OSError):
        old = read(folder)
        if old.get("state") == "failed" and old.get("launch") == folder.launch:
            return
    _write(folder, {"state": state, "step": step, "launch": folder.launch} | more)


def note_refusal(folder: RunFolder, cause: str | None) -> None:
    """Add the cause of a refused launch to the status of the run in the folder, and keep the rest
    of that status. A `cause` of None removes the note."""
    with contextlib.suppress(OSError):
        status = read(folder)
        if "launch" in status and status.get("refused") != cause:
            _write(folder, status | {"refused": cause})


def _write(folder: RunFolder, status: Json) -> None:
    text = json.dumps({key: value for key, value in status.items() if value is not None}) + "\n"
    try:
        with folder.replacing(NAME) as draft:
            draft.write_text(text)
    except CheckpointError:  # the status is a later launch's now
        pass
    except OSError:  # a full disk has no room for a draft, but the old file has its block
        if not folder.is_superseded():
            with folder.housekeeping(folder.path / NAME), open(folder.path / NAME, "r+") as file:
                # Overwrite the file in place, and cut off what is left of the old text.
                file.truncate(file.write(text))
