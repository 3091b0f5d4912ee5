"""console."""

import contextlib
import functools
import shutil
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch

from checkpoint import Manifest
from support import hardware, same_run
from support.config import FIELDS, Config
from support.manifests import old_config
from support.outline import count_parameters
from support.settings import Plan, kept_from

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
            self.warn(f"step {step} is skipped: its gradient is too large, or not finite")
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


def describe_layout(cfg: Config, world: int) -> str:
    dp, n_micro = cfg.dp(world), cfg.global_batch_size // cfg.micro_batch_size
    text = f"dp {dp} x cp {cfg.cp} x tp {cfg.tp} x pp {cfg.pp}{f' ({cfg.schedule})' * (cfg.pp > 1)}"
    text += f", ep {cfg.ep} x etp {cfg.etp}" * bool(cfg.n_expert) + ", ZeRO-3" * cfg.shard_weights
    text += f" on {cfg.device}, {cfg.dtype}" + ", bitwise" * cfg.bitwise
    waste = 1 - n_micro / (dp * cfg.micro_batches(world))
    text += f"; {cfg.micro_batches(world)} x {cfg.micro_batch_size} sequences for each replica"
    return text + f", of which an uneven split wastes {waste:.0%}" * (waste > 0)


def opening_lines(plan: Plan, trainer: Any, given: dict[str, Any]) -> Iterator[str]:
    """All ranks go through these together, each with its `train.Trainer`."""
    cfg, shape, data = plan
    total, trained, active = count_parameters(shape, cfg.seq_len)
    line = f"model   {total:,} parameters" + f" ({trained:,} trainable)" * (trained < total)
    line += f": {cfg.n_layer} layers of width {cfg.n_embd}, vocabulary {shape.vocab_size:,}"
    yield line + f", {cfg.n_expert} experts ({active:,} active)" * bool(cfg.n_expert)
    shares, state = trainer.data_parallel.shares, trainer.state
    mine = sum(len(x.weights) if cfg.shard_weights else x.shard.param.numel() for x in shares)
    held = trainer.ranks.together(lambda: mine, max)
    yield f"layout  {describe_layout(cfg, trainer.ranks.size)}; up to {held:,} parameters on a rank"
    end = state.consumed_train_samples + max(0, cfg.steps - state.step) * cfg.global_batch_size
    for number, (name, share, train, val, notes) in enumerate(data.corpora):
        passes = float(trainer.loader.order.epochs(number, end))
        source = f"{name} ({float(share):.1%})" if name else cfg.data or "Python's standard library"
        sizes = f"{train.length:,} training and {val.length:,} validation tokens"
        sizes += f", {train.n_cut + val.n_cut:,} conversations cut" * train.packs_itself
        yield f"data    {source}, {data.tokenizer}: {sizes}; {passes:.2f} epochs"
        yield from (f"        {note}" for note in notes)
    steps = f"{cfg.steps:,} steps of {cfg.global_batch_size} x {cfg.seq_len} tokens"
    yield f"run     {steps} with {cfg.optimizer} at {cfg.lr:g}, in {cfg.out_dir}"
    if cfg.device == "cpu" != given.get("device") and torch.cuda.device_count():
        yield f"WARNING: running on the CPU, because {hardware.why_not_the_gpus()}"


def what_goes_on(old: Manifest, new: Manifest, given: dict[str, Any]) -> Iterator[str]:
    """More opening lines, for a launch that goes on from the checkpoint of `old`."""
    cfg, step = old_config(new), old["state"]["step"]
    names = [x for x in kept_from(old) if x not in (*given, "init_std")]
    kept = {x: (vars(cfg)[x],) for x in names if vars(cfg)[x] not in (None, FIELDS[x].default)}
    changes = {k: x for k, x in same_run.differences(old, new).items() if k != "stop_after"}
    yield from [f"kept    {same_run.in_words(kept, '{}')}"] * bool(kept)
    yield from (f"changed {same_run.in_words({x: changes[x]})}" for x in changes)
    if "warmup_steps" in given and "warmup_steps" in changes and cfg.warmup_steps <= step:
        yield f"WARNING: --warmup-steps counts from step 0, so it has no effect after step {step}"
