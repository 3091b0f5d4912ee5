"""A step's numbers: adding them up, and writing them to the console and the two logs."""

import contextlib
import functools
import json
import math
import mmap
import os
import re
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoint import Ranks
from model import Batch
from support.bitwise import exact_pieces
from support.config import FIELDS, Config
from support.edit_checks import count_parameters
from support.run_record import Plan


class Tally:
    """Sums named numbers over all ranks, as one vector. That needs the same layout on every rank,
    yet a pipeline stage knows only the names that its own layers report. So the ranks keep a common
    list, and exchange names only in a step in which a new one turns up. The sum is taken on the
    CPUs, which need the totals anyway; on GPUs it would take a communicator of its own."""

    def __init__(self, cfg: Config, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks = device, ranks
        self._pieces = exact_pieces if cfg.bitwise else lambda x: x[None]
        self._dtype = torch.float64 if cfg.bitwise or cfg.dtype == "float64" else torch.float32
        self.shapes: dict[str, torch.Size] = {}  # of each name's (pieces, ...)

    def add_up(self, batches: list[Batch], **more: list[Tensor]) -> dict[str, Tensor]:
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


def for_the_logs(totals: dict[str, Tensor]) -> dict[str, float]:
    """The scalars, with the loss first, and the busiest expert's load against an even share."""
    metrics = {name: float(totals[name]) for name in ("loss", *totals) if totals[name].ndim == 0}
    loads = [x for name, x in totals.items() if re.fullmatch(r"load\.\d+", name) and x.ndim == 1]
    counts = [count for load in loads for count in load.tolist()]
    return metrics | ({"expert_load": max(counts) * len(counts) / sum(counts)} if loads else {})


# Each GPU's peak in bfloat16 without sparsity. tools/plan/_gpus.py names the sources.
TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "GH200": 989, "H200 NVL": 835}
TFLOPS |= {"H200": 989, "GB200": 2500, "B200": 2250, "A100": 312, "L40S": 362, "A6000": 155}
TFLOPS |= {"RTX 4090": 165}


def find_gpu(name: str, table: dict[str, Any]) -> Any:
    """The first entry whose whole words are in the name: an RTX A1000 is no A100. A laptop's GPU
    shares only its name with the desktop's."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    found = (table[key] for key in table if {*key.lower().split()} <= words)
    return None if "laptop" in words else next(found, None)


def measure(plan: Plan, world: int, seconds: float) -> dict[str, float]:
    """Speed and this rank's peak memory, and on a known GPU the share of its peak FLOP/s."""
    (cfg, shape, _), peak = plan, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    metrics = {"tokens_per_s": cfg.global_batch_size * cfg.seq_len / seconds}
    metrics["memory_mb"] = peak / (1e6 if sys.platform == "darwin" else 1e3)
    if cfg.device == "cuda":
        metrics["memory_mb"] = torch.cuda.max_memory_allocated() / 1e6
        if (tflops := find_gpu(torch.cuda.get_device_name(), TFLOPS)) and cfg.dtype == "bfloat16":
            # As in PaLM's appendix B. A lookup is not a matmul.
            lookup = 0 if cfg.tie_embeddings else shape.vocab_size * cfg.n_embd
            flops = 6 * (count_parameters(shape, cfg.seq_len)[2] - lookup)
            flops += 12 * cfg.n_layer * shape.n_head * shape.head_dim * cfg.seq_len
            metrics["mfu"] = metrics["tokens_per_s"] * flops / (tflops * 1e12 * world)
    return metrics


# --- The console ---------------------------------------------------------------------------------


class Console:
    """One line that is redrawn on a terminal, and a line every --log-every steps anywhere else."""

    def __init__(self, silent: bool) -> None:
        self._silent, self._terminal = silent, sys.stdout.isatty()
        self.warn = functools.cache(lambda text: self.say(f"WARNING: {text}"))  # each only once

    def say(self, text: str, end: str = "\n") -> None:
        if not self._silent:
            with contextlib.suppress(OSError):  # a closed terminal must not stop a save
                print(("\r\x1b[K" if self._terminal else "") + text, end=end, flush=True)

    def progress(self, metrics: dict[str, Any], cfg: Config) -> None:
        step = metrics["step"]
        line = f"step {step:>{len(str(cfg.steps))}}/{cfg.steps}"
        if "skipped" in metrics:
            self.warn(f"step {step} is skipped: its gradient is {bad_gradient(cfg)}")
        if "loss" in metrics:
            speed = metrics["tokens_per_s"]
            left = round((cfg.steps - step) * cfg.global_batch_size * cfg.seq_len / speed)
            line += f"  loss {metrics['loss']:.4f}  {speed:,.0f} tokens/s"
            line += f"  MFU {metrics['mfu']:.0%}" if "mfu" in metrics else ""
            line += f"  {timedelta(seconds=left)} left"
        if "val_loss" in metrics:
            self.say(f"{line}  val loss {metrics['val_loss']:.4f}")
        elif self._terminal:
            bar = ("#" * (20 * step // cfg.steps)).ljust(20, ".")
            self.say(f"[{bar}]  {line}"[: shutil.get_terminal_size()[0] - 1], end="")
        elif step % cfg.log_every == 0 or step == 1:
            self.say(line)


def bad_gradient(cfg: Config) -> str:
    return "not finite" + (", or too large for the exact sums of --bitwise" if cfg.bitwise else "")


def describe_layout(cfg: Config, world: int) -> str:
    dp, n_micro = cfg.dp(world), cfg.global_batch_size // cfg.micro_batch_size
    schedule = f" ({cfg.schedule})" if cfg.pp > 1 else ""
    text = f"dp {dp} x cp {cfg.cp} x tp {cfg.tp} x pp {cfg.pp}{schedule}"
    text += f", ep {cfg.ep} x etp {cfg.etp}" * bool(cfg.n_expert) + ", ZeRO-3" * cfg.shard_weights
    text += f" on {cfg.device}, {cfg.dtype}" + ", bitwise" * cfg.bitwise
    waste = 1 - n_micro / (dp * cfg.micro_batches(world))
    text += f"; {cfg.micro_batches(world)} x {cfg.micro_batch_size} sequences for each replica"
    return text + f", of which an uneven split wastes {waste:.0%}" * (waste > 0)


def opening_lines(plan: Plan, held: list[int], epochs: list[float]) -> Iterator[str]:
    """`held` is each rank's parameters, and `epochs` each source's at the end of the run."""
    (cfg, shape, data), (total, trained, active) = plan, count_parameters(plan[1], plan[0].seq_len)
    line = f"model   {total:,} parameters" + f" ({trained:,} trainable)" * (trained < total)
    line += f": {cfg.n_layer} layers of width {cfg.n_embd}, vocabulary {shape.vocab_size:,}"
    yield line + f", {cfg.n_expert} experts ({active:,} active)" * bool(cfg.n_expert)
    yield f"layout  {describe_layout(cfg, len(held))}; up to {max(held):,} parameters on a rank"
    for (name, share, train, val, _, notes), passes in zip(data.corpora, epochs, strict=True):
        source = f"{name} ({float(share):.1%})" if name else cfg.data or "Python's standard library"
        sizes = f"{train.length:,} training and {val.length:,} validation tokens"
        yield f"data    {source}, {data.tokenizer}: {sizes}; {passes:.2f} epochs"
        yield from (f"        {note}" for note in notes)
        if name and passes > 4:  # then repeated data is worth much less (Muennighoff et al. 2023)
            yield f"WARNING: the run passes over {name} {passes:.1f} times: lower its weight"
    tokens = f"{cfg.global_batch_size} x {cfg.seq_len} tokens"
    yield f"run     {cfg.steps:,} steps of {tokens} with {cfg.optimizer}, in {cfg.out_dir}"


# --- metrics.jsonl and TensorBoard ---------------------------------------------------------------


class _Journal:
    """A file that only grows. What a full disk refuses is kept, and written when there is room."""

    def __init__(self, path: Path, keep: int = 0, then: bytes = b"") -> None:
        """Keep the file's first `keep` bytes, and put `then` after them."""
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self.end, self._unwritten = keep, b""
        self.write(then)
        os.ftruncate(self._file, self.end)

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


def take_back(path: Path, resumed: int | None) -> tuple[int, bytes, bytes]:
    """Without our lines for the steps after `resumed`, metrics.jsonl is so many of its bytes, then
    other people's lines, and then that step's own line. Only the file's end is read."""
    stop, kept, opening = path.stat().st_size if path.exists() else 0, b"", b'{"step": '
    if stop:
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    while stop:
        start, step = content.rfind(b"\n", 0, stop - 1) + 1, None
        line, stop = content[start:stop].removesuffix(b"\n") + b"\n", start
        with contextlib.suppress(ValueError, KeyError, TypeError):
            step = int(json.loads(line)["step"])
        if step is not None and step == resumed:
            return start, kept, line
        is_torn = step is None and opening.startswith(line[: len(opening)].rstrip(b"\0\r\n"))
        if not is_torn and (step is None or (resumed is not None and step < resumed)):
            kept = line + kept
    return 0, kept, b""


class History:
    """metrics.jsonl and TensorBoard, written by rank 0. A launch that resumes after step N first
    takes back whatever came after N, so that every step appears exactly once."""

    def __init__(self, out_dir: Path, resumed: int | None, cfg: Config) -> None:
        from tensorboard.compat.proto import event_pb2  # only this rank pays for the import
        from tensorboard.summary.writer.record_writer import RecordWriter

        keep, others, self._resumed_line = take_back(out_dir / "metrics.jsonl", resumed)
        self._lines = _Journal(out_dir / "metrics.jsonl", keep, others + self._resumed_line)
        # TensorBoard reads files in the order of their names, which usually hold a clock's time.
        # Counting launches keeps them in order on any machine.
        (folder := out_dir / "tensorboard").mkdir(exist_ok=True)
        earlier = folder.glob("events.out.tfevents." + "[0-9]" * 6)
        number = 1 + max((int(path.suffix[1:]) for path in earlier), default=0)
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
        self._resumed_line = b""
        self._lines.write(json.dumps(line).encode() + b"\n")

    def sync(self) -> None:
        self._lines.sync()
        self._events.sync()
