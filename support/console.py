"""What rank 0 prints while it trains."""

import contextlib
import shutil
import sys
from datetime import timedelta

from checkpoint import Json
from support.config import Config


class Console:
    """One line that is redrawn on a terminal, and a line every --log-every steps anywhere else."""

    def __init__(self, silent: bool) -> None:
        self._silent = silent
        self._is_terminal = sys.stdout.isatty()
        self._warnings: set[str] = set()

    def say(self, text: str, end: str = "\n") -> None:
        if self._silent:
            return
        if self._is_terminal:
            # "\r" returns to the start of the line, and "\x1b[K" erases the line from there.
            text = "\r\x1b[K" + text  # in place of the progress bar
        with contextlib.suppress(OSError):  # a closed terminal must not stop a save
            print(text, end=end, flush=True)

    def warn(self, text: str) -> None:
        """Each warning is given only once."""
        if text not in self._warnings:
            self._warnings.add(text)
            self.say(f"WARNING: {text}")

    def progress(self, metrics: Json, cfg: Config) -> None:
        step = metrics["step"]
        if "skipped" in metrics:
            self.warn(f"step {step} is skipped: its gradient is too large, or not finite")
        line = f"step {step:>{len(str(cfg.steps))}}/{cfg.steps}"
        if "loss" in metrics:
            speed = metrics["tokens_per_s"]
            line += f"  loss {metrics['loss']:.4f}  {speed:,.0f} tokens/s"
            if "mfu" in metrics:
                line += f"  MFU {metrics['mfu']:.0%}"
            seconds = (cfg.steps - step) * cfg.global_batch_size * cfg.seq_len / speed
            line += f"  {timedelta(seconds=round(seconds))} left"

        if "val_loss" in metrics:
            self.say(f"{line}  val loss {metrics['val_loss']:.4f}")
        elif self._is_terminal:
            bar = "#" * (20 * step // cfg.steps)
            width = shutil.get_terminal_size().columns - 1
            self.say(f"[{bar:.<20}]  {line}"[:width], end="")
        elif step % cfg.log_every == 0 or step == 1:
            self.say(line)
