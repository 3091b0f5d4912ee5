"""A step's numbers: adding them up, and writing them to the console and the two logs."""

import contextlib
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

import torch

from checkpoint import Ranks, fsync, listing, read_bytes
from support import bitwise
from support.config import FIELDS, Config
from support.run_folder import RunFolder, draft_in


class Tally:
    """Sums named numbers over all ranks, as one vector. That needs the same layout on every rank,
    yet a pipeline stage knows only the names that its own layers report. So the ranks keep a common
    list, and exchange names only in a step in which a new one turns up. The sum is taken on the
    CPUs, which need the totals anyway; on GPUs it would take a communicator of its own."""

    def __init__(self, cfg: Config, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks = device, ranks
        self._pieces = bitwise.exact_pieces if cfg.bitwise else lambda x: x[None]
        self._dtype = torch.float64 if cfg.bitwise or cfg.dtype == "float64" else torch.float32
        self.shapes: dict[str, torch.Size] = {}  # of each name's (pieces, ...)

    def add_up(self, batches: list, **more: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The totals of what the layers reported and of `more`, on the CPU."""
        parts = {name: some for name, some in more.items() if some}
        for name, part in (x for batch in batches for its in batch.reports.values() for x in its):
            parts.setdefault(name, []).append(part)
        mine = {n: self._pieces(torch.stack(parts[n])).sum(1, dtype=self._dtype) for n in parts}
        if any(self._ranks.vote(not mine.keys() <= self.shapes.keys())):
            for shapes in self._ranks.together(lambda: {name: mine[name].shape for name in mine}):
                self.shapes = dict(sorted((self.shapes | shapes).items()))

        # For each name: 1 if this rank has it, and then the sum of this rank's parts.
        lengths = [1 + shape.numel() for shape in self.shapes.values()]
        vector = torch.zeros(sum(lengths), dtype=self._dtype, device=self._device)
        for name, slot in zip(self.shapes, vector.split(lengths), strict=True):
            if name in mine:
                slot[:1].fill_(1), slot[1:].copy_(mine[name].flatten())
        vector = torch.tensor(vector.tolist(), dtype=self._dtype)  # the step's wait for the GPU
        slots, totals = self._ranks.sum(vector).split(lengths), {}
        for (name, shape), slot in zip(self.shapes.items(), slots, strict=True):
            if slot[0]:  # fsum rounds only once, so it does not matter how the pieces fell
                sums = map(math.fsum, slot[1:].view(shape[0], -1).T.tolist())
                totals[name] = torch.tensor(list(sums), dtype=torch.float64).view(shape[1:])
        return totals


def for_the_logs(totals: dict[str, torch.Tensor]) -> dict[str, float]:
    """The scalars, with the loss first, and the busiest expert's load against an even share."""
    metrics = {name: float(totals[name]) for name in ("loss", *totals) if totals[name].ndim == 0}
    loads = [x for name, x in totals.items() if re.fullmatch(r"load\.\d+", name) and x.ndim == 1]
    counts = [count for load in loads for count in load.tolist()]
    return metrics | ({"expert_load": max(counts) * len(counts) / sum(counts)} if loads else {})


# --- metrics.jsonl and TensorBoard ---------------------------------------------------------------


class _Journal:
    """A file that only grows. What a disk refuses is kept, and written when it works again."""

    def __init__(self, path: Path, content: bytes = b"") -> None:
        """It takes the place of any file of that name, so a launch that still has the old one open
        can no longer write into it."""
        self.path, self.end, self._unwritten = path, len(content), b""
        (draft := draft_in(path.parent)).write_bytes(content)
        self._file = os.open(draft, os.O_WRONLY)
        os.fsync(self._file)
        fsync(draft.replace(path).parent)

    def write(self, content: bytes, is_due: bool = False) -> None:
        """If it `is_due`, the file is synced, and a failure is raised."""
        self._unwritten += content
        with contextlib.suppress(*[OSError] * (not is_due)):
            while self._unwritten:
                written = os.pwrite(self._file, self._unwritten, self.end)
                self.end, self._unwritten = self.end + written, self._unwritten[written:]
        if is_due:
            os.fsync(self._file)


def take_back(out_dir: Path, resumed: int | None) -> tuple[bytes, bytes]:
    """metrics.jsonl without our lines from the step `resumed` on, and that step's own line. Other
    people's lines stay. Only the file's end is parsed."""
    content = read_bytes(out_dir / "metrics.jsonl") if "metrics.jsonl" in listing(out_dir) else b""
    stop, kept, opening = len(content), b"", b'{"step": '
    while stop:
        start, step = content.rfind(b"\n", 0, stop - 1) + 1, None
        line, stop = content[start:stop].removesuffix(b"\n") + b"\n", start
        with contextlib.suppress(ValueError, KeyError, TypeError):
            step = int(json.loads(line)["step"])
        if step is not None and step == resumed:
            return content[:start] + kept, line
        is_torn = step is None and opening.startswith(line[: len(opening)].rstrip(b"\0\r\n"))
        if not is_torn and (step is None or (resumed is not None and step < resumed)):
            kept = line + kept
    return kept, b""


class History:
    """metrics.jsonl and TensorBoard, written by rank 0. A launch that resumes after step N first
    takes back whatever came after N, so that every step appears exactly once."""

    def __init__(self, run: RunFolder, resumed: int | None, cfg: Config) -> None:
        from tensorboard.compat.proto import event_pb2  # only this rank pays for the import
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder, out_dir = run, run.path
        earlier, self._resumed_line = take_back(out_dir, resumed)
        self._lines = _Journal(out_dir / "metrics.jsonl", earlier + self._resumed_line)
        # TensorBoard reads files in the order of their names, which usually hold a clock's time.
        # Counting launches keeps them in order on any machine.
        (folder := out_dir / "tensorboard").mkdir(exist_ok=True)
        names = [x for x in listing(folder) if re.fullmatch(r"events\.out\.tfevents\.\d{6}", x)]
        number = 1 + max((int(name[-6:]) for name in names), default=0)
        self._events = _Journal(folder / f"events.out.tfevents.{number:06d}")
        self._event_type, self._records = event_pb2.Event, RecordWriter(self._events)
        first = 0 if resumed is None else resumed + 1
        self._event(file_version="brain.Event:2")
        self._event(step=first, session_log={"status": "START"})  # hides earlier steps >= first
        text = "\n".join(f"    {name} = {getattr(cfg, name)!r}" for name in FIELDS)
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")]}
        as_text = {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self._event(step=first, summary={"value": [{"tag": "config"} | as_text]})

    def _event(self, **fields: Any) -> None:
        self._records.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())

    def add(self, metrics: dict[str, Any]) -> None:
        tags = {re.sub(r"^train/val_loss\b", "val/loss", f"train/{k}"): metrics[k] for k in metrics}
        values = [{"tag": tag, "simple_value": tags[tag]} for tag in tags if tag != "train/step"]
        self._event(step=metrics["step"], summary={"value": values})
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        if self._resumed_line and line["step"] == json.loads(self._resumed_line)["step"]:
            self._lines.end -= len(self._resumed_line)  # a late evaluation extends its step's line
            line = json.loads(self._resumed_line) | line
        self._lines.write(json.dumps(line).encode() + b"\n")

    def sync(self) -> None:
        """Before a save, so that a checkpoint is never ahead of the logs. If they cannot be
        written, the save matters more."""
        for journal in self._lines, self._events:
            with self._folder.housekeeping(journal.path):
                journal.write(b"", is_due=True)
