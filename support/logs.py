"""metrics.jsonl, TensorBoard and the console."""

import contextlib
import json
import math
import os
import shutil
import sys
import time
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any

from support.flags import Config
from support.plan import Plan


class _Journal:
    """A file that only grows. What a full disk refuses is kept, and written when there is room."""

    def __init__(self, path: Path, keep: int = 0) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        os.ftruncate(self._file, keep)
        self.end, self._unwritten = keep, b""
        self._error: OSError | None = None

    def write(self, content: bytes) -> None:
        self._unwritten += content
        try:
            while self._unwritten:
                written = os.pwrite(self._file, self._unwritten, self.end)
                self.end, self._unwritten = self.end + written, self._unwritten[written:]
            self._error = None
        except OSError as error:
            self._error = error

    def sync(self) -> None:
        if self._error:
            raise self._error
        os.fsync(self._file)


def read_history(out_dir: Path, step: int) -> tuple[int, bytes]:
    """The length of metrics.jsonl up to the end of `step`, and that step's line if it has one."""
    length, last = 0, b""
    unreadable = contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError)
    with unreadable, open(out_dir / "metrics.jsonl", "rb") as file:
        for line in file:
            if not line.endswith(b"\n") or (number := json.loads(line)["step"]) > step:
                break
            length, last = length + len(line), line if number == step else b""
    return length, last


class History:
    """metrics.jsonl and TensorBoard, written by rank 0. A launch that resumes after step N first
    takes back whatever came after N, so that every step appears exactly once."""

    def __init__(self, out_dir: Path, resumed: int | None, cfg: Config) -> None:
        from tensorboard.compat.proto import event_pb2  # only this rank pays for the import
        from tensorboard.summary.writer.record_writer import RecordWriter

        first = 0 if resumed is None else resumed + 1
        length, self._resumed_line = read_history(out_dir, first - 1)
        self._lines = _Journal(out_dir / "metrics.jsonl", keep=length)
        # TensorBoard reads files in the order of their names, which usually hold a clock's time.
        # Counting launches keeps them in order on any machine.
        folder = out_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        earlier = folder.glob("events.out.tfevents." + "[0-9]" * 6)
        number = 1 + max((int(path.suffix[1:]) for path in earlier), default=0)
        self._events = _Journal(folder / f"events.out.tfevents.{number:06d}")
        self._event_type, self._records = event_pb2.Event, RecordWriter(self._events)
        self._event(file_version="brain.Event:2")
        self._event(step=first, session_log={"status": "START"})  # hides earlier steps >= first
        text = "\n".join(f"    {name} = {value!r}" for name, value in vars(cfg).items())
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")]}
        as_text = {"plugin_data": {"plugin_name": "text"}}
        config = {"tag": "config", "tensor": tensor, "metadata": as_text}
        self._event(step=first, summary={"value": [config]})

    def _event(self, **fields: Any) -> None:
        self._records.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())

    def add(self, metrics: dict[str, Any]) -> None:
        values = [
            {"tag": "val/loss" if name == "val_loss" else f"train/{name}", "simple_value": value}
            for name, value in metrics.items()
            if name != "step"
        ]
        self._event(step=metrics["step"], summary={"value": values})
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        if self._resumed_line and line["step"] == json.loads(self._resumed_line)["step"]:
            self._lines.end -= len(self._resumed_line)  # a late evaluation extends its step's line
            line = json.loads(self._resumed_line) | line
        self._resumed_line = b""
        self._lines.write(json.dumps(line).encode() + b"\n")

    def sync(self) -> None:
        self._lines.sync()
        self._events.sync()


class Console:
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, silent: bool) -> None:
        self._silent, self._terminal, self._drawn = silent, sys.stdout.isatty(), 0.0
        self._speeds: deque[float] = deque(maxlen=25)

    def say(self, text: str, end: str = "\n") -> None:
        if not self._silent:
            with contextlib.suppress(OSError):  # a closed terminal must not stop a save
                print(("\r\x1b[K" if self._terminal else "") + text, end=end, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"WARNING: {text}")

    def progress(self, metrics: dict[str, Any], cfg: Config) -> None:
        step = metrics["step"]
        parts = [f"step {step:>{len(str(cfg.steps))}}/{cfg.steps}"]
        if "skipped" in metrics:
            self.warn(f"step {step} is skipped: its gradient is not finite")
        if "loss" in metrics:
            self._speeds.append(metrics["tokens_per_s"])
            speed = sorted(self._speeds)[len(self._speeds) // 2]
            left = round((cfg.steps - step) * cfg.global_batch_size * cfg.seq_len / speed)
            parts += [f"loss {metrics['loss']:.4f}", f"{speed:,.0f} tokens/s"]
            parts += [f"MFU {metrics['mfu']:.0%}"] if "mfu" in metrics else []
            parts += [f"{timedelta(seconds=left)} left"]
        if "val_loss" in metrics:
            self.say("  ".join([*parts, f"val loss {metrics['val_loss']:.4f}"]))
        elif not self._terminal and (step % cfg.log_every == 0 or step == 1):
            self.say("  ".join(parts))
        elif self._terminal and time.monotonic() > self._drawn + 0.1:
            self._drawn, bar = time.monotonic(), ("#" * (20 * step // cfg.steps)).ljust(20, ".")
            self.say("  ".join([f"[{bar}]", *parts])[: shutil.get_terminal_size()[0] - 1], end="")


def describe_run(plan: Plan, held: list[int]) -> str:
    cfg, shape, data = plan
    dp = len(held) // (cfg.tp * cfg.pp)
    epochs = cfg.steps * cfg.global_batch_size * cfg.seq_len / data.train.length
    experts = f", {cfg.n_expert} experts ({shape.count_parameters(active=True):,} active)"
    layout = f"dp {dp} x tp {cfg.tp} x pp {cfg.pp}" + (f" ({cfg.schedule})" if cfg.pp > 1 else "")
    layout += f", ep {cfg.ep} x etp {cfg.etp}" if cfg.n_expert else ""
    per_rank = " to ".join(f"{count:,}" for count in sorted({min(held), max(held)}))
    source = cfg.data or "Python's standard library"
    return (
        f"model   {shape.count_parameters():,} parameters: {cfg.n_layer} layers of width "
        f"{cfg.n_embd}, vocabulary {shape.vocab_size:,}{experts if cfg.n_expert else ''}\n"
        f"layout  {layout} on {cfg.device}, {cfg.dtype}; {per_rank} parameters per rank\n"
        f"data    {source} ({data.tokenizer}): {data.train.length:,} training and "
        f"{data.val.length:,} validation tokens\n"
        f"run     {cfg.steps:,} steps of {cfg.global_batch_size} x {cfg.seq_len} tokens "
        f"({epochs:.2f} epochs) with {cfg.optimizer}, in {cfg.out_dir}"
    )
