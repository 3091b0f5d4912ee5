"""launches.jsonl, which has a line for each launch that was accepted.

A run's launches say what it was told, and its checkpoints say how far it got. The next launch takes
what it is not given from the last line.
"""

import hashlib
import json
import platform
from pathlib import Path

import torch

import checkpoint
import model
import parallel
import support
from checkpoint import Checkpoint, Json, Manifest
from support import parents
from support.config import FIELDS
from support.errors import UsageError
from support.flags import type_of

NAME = "launches.jsonl"


def sources(train_py: Path) -> dict[str, str]:
    """The SHA-256 of each file of the book and of support/, by its path in the project."""
    files = {"train.py": train_py}
    for module in model, parallel, checkpoint:
        path = Path(str(module.__file__))
        files[path.name] = path
    for path in sorted(Path(support.__file__).parent.glob("[!.]*.py")):
        files[f"support/{path.name}"] = path
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}


def _read(folder: Path) -> list[bytes]:
    """The file's lines. A torn last line is of a launch that never began, and is left out."""
    if not checkpoint.exists(folder / NAME):
        return []
    *lines, unfinished = checkpoint.read_bytes(folder / NAME).split(b"\n")
    if _parse(unfinished):  # only its line break is missing
        lines.append(unfinished)
    return lines


def last(folder: Path) -> Json | None:
    """The last launch's line, or None if there is none. A damaged line is an error, because
    skipping it would undo the flags that its launch was given."""
    lines = _read(folder)
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    if not numbers:
        return None
    line = _parse(lines[numbers[-1] - 1])
    if line is None:
        raise UsageError(
            f"line {numbers[-1]} of {folder.resolve() / NAME} is damaged: repair it, or delete it "
            "and give that launch's flags again"
        )
    return line


def _parse(text: bytes) -> Json | None:
    """None unless the text is a launch's line."""
    try:
        line = json.loads(text)
        is_valid = all(_fits(name, value) for name, value in line["settings"].items())
        is_valid = (
            is_valid and isinstance(line["given"], list) and isinstance(line["sources"], dict)
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return line if is_valid else None


def _fits(name: str, value: object) -> bool:
    """Whether a recorded value has its flag's type. A flag that no longer exists takes any."""
    if name not in FIELDS or value is None:
        return True
    kind = type_of(FIELDS[name])
    return isinstance(value, int | float if kind is float else kind)


def new_line(about: Manifest, parent: Checkpoint | None) -> Json:
    """What a launch's line has of the run's description, and of its parent."""
    line = {"settings": about["config"], "given": about["given"]}
    line["versions"] = {
        "nanoshard": support.VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    if "bitwise" in about:
        line["bitwise"] = about["bitwise"]
    if parent:
        line["parent"] = parents.note_of(parent, about["config"])
    return line


def with_line(folder: Path, previous: Json | None, line: Json) -> bytes:
    """The file's content with one more line. If the file is empty, `previous` was made up by
    `first_line`, and is written before it."""
    lines = _read(folder)
    if previous and last(folder) is None:
        lines.append(json.dumps(previous).encode())
    lines.append(json.dumps(line).encode())
    return b"".join(each + b"\n" for each in lines)


def line_of(manifest: Manifest) -> Json:
    """The line of the launch that wrote a checkpoint, as far as the checkpoint tells."""
    settings = manifest["config"]
    given = manifest.get("given")
    if given is None:
        # Before format 5, a manifest listed only the settings that were not given, as "derived".
        # Where it has no such list, a --min-lr of a tenth of --lr is taken for the default.
        follows_lr = "lr" in settings and settings["min_lr"] == settings["lr"] / 10
        following = manifest.get("derived", ["min_lr"] if follows_lr else [])
        given = [name for name in settings if name not in following]
    return _unknown_launch(settings, given) | {"bitwise": manifest.get("bitwise", {})}


def first_line(manifest: Manifest | None, status: Json) -> Json | None:
    """Make up a line that stands for all launches so far, for a run without launches.jsonl: a run
    that an older release began, or checkpoints that were copied alone. `status` is the content of
    status.json. Returns None if there is no run."""
    if manifest:
        return line_of(manifest)
    flags = status.get("flags")  # where 2.0.0 kept them until the first save
    # Older releases noted the parent checkpoint under "source", which may be there without "flags".
    # Either key shows that a run has begun.
    if not isinstance(flags, dict) and not status.get("source"):
        return None
    return _unknown_launch(flags or {}, list(flags or {})) | {"parent": status.get("source")}


def _unknown_launch(settings: Json, given: list[str]) -> Json:
    """The line of a launch of which only the settings are known."""
    unknown: Json = {"command": [], "step": 0, "ranks": None, "versions": {}, "sources": {}}
    return unknown | {"settings": settings, "given": given}
