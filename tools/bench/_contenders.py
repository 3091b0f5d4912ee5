"""The three kinds of contender, and how one run of each is started and timed."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from checkpoint import Json
from support.errors import RunError

_ROOT = Path(__file__).parents[2]
_TARGET_LOSS = 1.88
# nanoGPT turns its autocast off on a CPU. This runs it without that condition.
_NANOGPT_AUTOCAST = """
before, after = open("train.py").read().split("nullcontext() if device_type == 'cpu' else ")
exec(before + after)
"""
Result = Json  # "seconds", and other figures


def launch(ranks: int, words: list[str], cwd: Path = _ROOT) -> list[tuple[float, str]]:
    """Run a script in one process, or under torchrun on loopback. Returns its lines with the
    seconds at which they came; the last is its end."""
    command = [sys.executable, "-u"]
    if ranks > 1:
        command += f"-m torch.distributed.run --nproc-per-node {ranks}".split()
        command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += words
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    if "--bitwise" in words:  # which would otherwise take one thread
        env["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    began = time.perf_counter()
    with subprocess.Popen(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout or []]
    if process.returncode:
        last_lines = "".join(line for _, line in lines[-30:])
        raise RunError(f"{' '.join(command)} failed:\n{last_lines}")
    return [*lines, (time.perf_counter() - began, "")]


class Worker(NamedTuple):
    """Some steps of tools/bench/_worker.py, which times them itself."""

    ranks: int
    kind: str
    flags: str

    def run(self, out: Path) -> Result:
        words = ["-m", "tools.bench._worker", self.kind, *self.flags.split(), "--out-dir", str(out)]
        lines = launch(self.ranks, words)
        return json.loads(next(line for _, line in lines if line.startswith('{"seconds"')))


class WholeRun(NamedTuple):
    """train.py, from the start of its process to the end."""

    flags: str

    def run(self, out: Path, text: Path, seed: int) -> Result:
        flags = [*self.flags.split(), f"--seed={seed}", f"--data={text}", f"--out-dir={out}"]
        lines = launch(1, ["train.py", *flags])
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        val_loss = steps[-1]["val_loss"]
        if val_loss > _TARGET_LOSS:
            print(f"  seed {seed} MISSED the target of {_TARGET_LOSS}, so its time does not count")
        times = [at for at, line in lines if line.startswith("step")]
        curve = [(at, step["loss"]) for at, step in zip(times, steps, strict=True)]
        return {"seconds": lines[-1][0], "val_loss": val_loss, "curve": curve}


class NanoGPT(NamedTuple):
    """Its quickest step, by its own log, or else its whole run."""

    flags: str
    is_whole: bool = False

    def run(self, out: Path, checkout: Path) -> Result:
        flags = self.flags.split()
        script = ["-c", _NANOGPT_AUTOCAST] if "--dtype=bfloat16" in flags else ["train.py"]
        lines = launch(1, [*script, *flags, f"--out_dir={out}"], checkout)
        curve = []
        step_seconds = []
        for at, line in lines:
            if match := re.match(r"iter \d+: loss (\S+), time (\S+)ms", line):
                curve.append((at, float(match[1])))
                step_seconds.append(float(match[2]) / 1e3)
        if not self.is_whole:
            return {"seconds": min(step_seconds[2:])}  # after two for warming up
        evaluations = [line for _, line in lines if "val loss" in line]
        val_loss = float(evaluations[-1].split()[-1])
        return {"seconds": lines[-1][0], "val_loss": val_loss, "curve": curve}


Contender = Worker | WholeRun | NanoGPT
