"""What a run prints."""

import contextlib
import functools
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from support.config.flags import Config
from support.config.meta_model import count_parameters, outline
from support.config.resolve import Plan


def bad_gradient(cfg: Config) -> str:
    return "not finite" + (", or too large for the exact sums of --bitwise" if cfg.bitwise else "")


class Console:
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, silent: bool) -> None:
        self._silent, self._terminal, self._drawn = silent, sys.stdout.isatty(), 0.0
        self._speeds: deque[float] = deque(maxlen=25)
        self.warn_once = functools.cache(self.warn)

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
            self.warn(f"step {step} is skipped: its gradient is {bad_gradient(cfg)}")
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


def uneven_split(cfg: Config, world: int) -> str | None:
    """What it wastes, if the replicas do not divide the micro-batches."""
    total, dp, each = (
        cfg.global_batch_size // cfg.micro_batch_size,
        cfg.dp(world),
        cfg.micro_batches(world),
    )
    if total == dp * each:
        return None
    return (
        f"{dp} replicas cannot share a step's micro-batches ({total} of size "
        f"{cfg.micro_batch_size}) evenly, so {1 - total / (dp * each):.0%} of their time is wasted"
    )


def _describe_data(plan: Plan, epochs: list[float]) -> Iterator[str]:
    cfg, _, data = plan
    for (name, share, train, val, _), passes in zip(data.corpora, epochs, strict=True):
        source = name or cfg.data or "Python's standard library"
        part = f"; {float(share):.1%} of the sequences, {passes:.2f} epochs" if name else ""
        sizes = f"{train.length:,} training and {val.length:,} validation tokens"
        yield f"data    {source} ({data.tokenizer}): {sizes}{part}\n"
        yield from (f"        {note}\n" for note in train.notes)


def describe_run(plan: Plan, held: list[int], epochs: list[float]) -> str:
    cfg, shape, _ = plan
    dp, whole = cfg.dp(len(held)), outline(shape, cfg.seq_len)
    total, active = (count_parameters(shape, cfg.seq_len, active) for active in (False, True))
    experts = f", {cfg.n_expert} experts ({active:,} active)"
    layout = (
        f"dp {dp} x " + (f"cp {cfg.cp} x " if cfg.cp > 1 else "") + f"tp {cfg.tp} x pp {cfg.pp}"
    )
    layout += f" ({cfg.schedule})" if cfg.pp > 1 else ""
    layout += f", ep {cfg.ep} x etp {cfg.etp}" if cfg.n_expert else ""
    layout += ", ZeRO-3" if cfg.shard_weights else ""
    trainable = sum(param.numel() for param in whole.parameters() if param.requires_grad)
    frozen = f" ({trainable:,} trainable)" if trainable < total else ""
    per_rank = " to ".join(f"{count:,}" for count in sorted({min(held), max(held)}))
    waste = f"        {text}\n" if (text := uneven_split(cfg, len(held))) else ""
    dtype = cfg.dtype + (f", bitwise in micro-batches of {cfg.micro_batch_size}" * cfg.bitwise)
    passes = "" if cfg.mix else f" ({epochs[0]:.2f} epochs)"
    return (
        f"model   {total:,} parameters{frozen}: {cfg.n_layer} layers of "
        f"width {cfg.n_embd}, vocabulary {shape.vocab_size:,}{experts if cfg.n_expert else ''}\n"
        f"layout  {layout} on {cfg.device}, {dtype}; {per_rank} parameters per rank\n{waste}"
        f"{''.join(_describe_data(plan, epochs))}"
        f"run     {cfg.steps:,} steps of {cfg.global_batch_size} x {cfg.seq_len} tokens{passes} "
        f"with {cfg.optimizer}, in {cfg.out_dir}"
    )
