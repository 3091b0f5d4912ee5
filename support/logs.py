"""metrics.jsonl and TensorBoard's files, in which every step appears exactly once."""

import contextlib
import json
import math
import os
import re
import time
from pathlib import Path

import checkpoint
from checkpoint import Json
from support.config import Config
from support.run_folder import RunFolder

_OPENING = b'{"step": '  # of each of our lines


class _Journal:
    """A file that only grows. What a disk refuses is kept, and written when it works again."""

    def __init__(self, folder: RunFolder, name: str, content: bytes = b"") -> None:
        """Create the file with this content. It replaces any file of that name, so a launch that
        still has the old file open cannot write into the new one."""
        self.path = folder.path / name
        self.end = len(content)  # the offset at which the next write goes
        self._unwritten = b""
        self._file = folder.write_for_good(name, content)

    def write(self, content: bytes) -> None:
        self._unwritten += content
        with contextlib.suppress(OSError):
            self._flush()

    def sync(self) -> None:
        self._flush()
        checkpoint.sync(self._file)

    def _flush(self) -> None:
        while self._unwritten:
            written = os.pwrite(self._file, self._unwritten, self.end)
            self.end += written
            self._unwritten = self._unwritten[written:]


def _step_of(line: bytes) -> int | None:
    """The step of a line of metrics.jsonl. None for a line that is not one of ours, or not
    whole."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def _is_torn(line: bytes) -> bool:
    """Of a line without a step: whether it is the beginning of one of ours, or a crash's zeros."""
    return _OPENING.startswith(line[: len(_OPENING)].rstrip(b"\0\r\n"))


def cut_at_step(content: bytes, resumed_step: int | None) -> tuple[bytes, bytes]:
    """Cut the content of metrics.jsonl back to the step after which a launch resumes.

    Returns the lines that stay, and apart from them that step's own line. With lines for steps 1
    to 5 and a `resumed_step` of 3, those are lines 1 and 2, and line 3. With None the run starts
    from nothing, and all of our lines go. Lines that others have added always stay.
    """
    lines = content.removesuffix(b"\n").split(b"\n")
    kept = []  # those that were taken off the end and stay, from the last to the first
    resumed_line = b""
    while lines and not resumed_line:  # from the end, as the lines before that one all stay
        line = lines.pop()
        step = _step_of(line)
        if step is None:
            if not _is_torn(line):
                kept.append(line)
        elif step == resumed_step:
            resumed_line = line + b"\n"
        elif resumed_step is not None and step < resumed_step:
            kept.append(line)
    return b"".join(line + b"\n" for line in lines + kept[::-1]), resumed_line


class _TensorBoard:
    """One launch's event file."""

    def __init__(self, folder: RunFolder, first_step: int, cfg: Config) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # only rank 0 pays for the import
        from tensorboard.summary.writer.record_writer import RecordWriter

        # TensorBoard reads files in the order of their names, which usually hold a clock's time.
        # Counting launches keeps them in order on any machine.
        (folder.path / "tensorboard").mkdir(exist_ok=True)
        names = checkpoint.listing(folder.path / "tensorboard")
        ours = [name for name in names if re.fullmatch(r"events\.out\.tfevents\.\d{6}", name)]
        number = 1 + max((int(name[-6:]) for name in ours), default=0)
        self.journal = _Journal(folder, f"tensorboard/events.out.tfevents.{number:06d}")
        self._event_type = Event
        self._records = RecordWriter(self.journal)

        # An event file opens with the version of its format. From "brain.Event:2" on, TensorBoard
        # takes a START event as the sign of a restart.
        self._add_event(file_version="brain.Event:2")
        # START hides the points that earlier launches logged from `first_step` on.
        self._add_event(step=first_step, session_log={"status": "START"})  # hides later steps
        # TensorBoard renders text as Markdown, in which four leading spaces make a code block.
        text = "\n".join(f"    {name} = {value!r}" for name, value in cfg.flags().items())
        settings = {
            "tag": "config",
            "tensor": {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")]},
            "metadata": {"plugin_data": {"plugin_name": "text"}},
        }
        self._add_event(step=first_step, summary={"value": [settings]})

    def add(self, metrics: Json) -> None:
        values = []
        for name, value in metrics.items():
            kind, slash, source = name.partition("/")
            tag = f"val/loss{slash}{source}" if kind == "val_loss" else f"train/{name}"
            if name != "step":
                values.append({"tag": tag, "simple_value": value})
        self._add_event(step=metrics["step"], summary={"value": values})

    def _add_event(self, **fields: object) -> None:
        event = self._event_type(wall_time=time.time(), **fields)
        self._records.write(event.SerializeToString())


class History:
    """Both logs, as rank 0 writes them. A launch that resumes from the checkpoint of `resumed_step`
    will do the later steps again, so it first removes them. A run that starts afresh has None."""

    def __init__(self, folder: RunFolder, resumed_step: int | None, cfg: Config) -> None:
        self._folder = folder
        self._resumed_step = resumed_step
        path = Path(folder.path, "metrics.jsonl")
        content = checkpoint.read_bytes(path) if checkpoint.exists(path) else b""
        earlier, self._resumed_line = cut_at_step(content, resumed_step)
        self.has_evaluation = "val_loss" in json.loads(self._resumed_line or "{}")
        self._lines = _Journal(folder, path.name, earlier + self._resumed_line)
        first_step = 0 if resumed_step is None else resumed_step + 1
        self._tensorboard = _TensorBoard(folder, first_step, cfg)

    def add(self, metrics: Json) -> None:
        self._tensorboard.add(metrics)
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        if self._resumed_line and line["step"] == self._resumed_step:
            # The last launch stopped before it evaluated this step. The step's line is the last
            # in the file, so write over it, with the evaluation added.
            self._lines.end -= len(self._resumed_line)
            line = json.loads(self._resumed_line) | line
        self._lines.write(json.dumps(line).encode() + b"\n")

    def sync(self) -> None:
        """Write both logs to disk before a save. An error here does not stop the save, which
        matters more."""
        for journal in self._lines, self._tensorboard.journal:
            with self._folder.housekeeping(journal.path):
                journal.sync()
