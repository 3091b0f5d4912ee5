"""Measure nanoshard against its peers on this machine.

Each comparison runs its contenders in turn, several times, each in new processes, and gives the
ratio of their quickest steps, since a busy machine only ever adds time. A peer outside PyTorch is
given as a folder; without one, it is left out.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

import torch

from support.errors import RunError, UsageError
from tools._common import cli
from tools.bench._comparisons import COMPARISONS, ON_REQUEST

_ROOT = Path(__file__).parents[2]
# nanoGPT turns its autocast off on a CPU. This runs it without that condition.
_NANOGPT_AUTOCAST = """
before, after = open("train.py").read().split("nullcontext() if device_type == 'cpu' else ")
exec(before + after)
"""
_FIGURES = {"val_loss": ".4f", "pause": ".3f", "memory_mb": ".0f", "tensors_mb": ".0f"}
_Result = dict[str, Any]  # "seconds", and some of those figures


def launch(ranks: int, command: list[Any], cwd: Path = _ROOT) -> list[tuple[float, str]]:
    """Run a script in one process, or under torchrun on loopback. Returns its lines with the
    seconds at which they came; the last is its end."""
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1"
    torchrun += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, "-u", *torchrun.split() * (ranks > 1), *map(str, command)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    if "--bitwise" in command:  # which would otherwise take one thread
        env["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    began, piped = time.perf_counter(), dict[str, Any](stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, cwd=cwd, env=env, stderr=subprocess.STDOUT, **piped) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout or []]
    if process.returncode:
        raise RunError(f"{' '.join(command)} failed:\n{''.join(line for _, line in lines[-30:])}")
    return [*lines, (time.perf_counter() - began, "")]


def _nanogpt(folder: Path, flags: list[str], out: Path, whole: bool) -> _Result:
    script = ["-c", _NANOGPT_AUTOCAST] if "--dtype=bfloat16" in flags else ["train.py"]
    lines = launch(1, [*script, *flags, f"--out_dir={out}"], folder)
    found = [(at, re.match(r"iter \d+: loss (\S+), time (\S+)ms", line)) for at, line in lines]
    if not whole:
        return {"seconds": min([float(match[2]) / 1e3 for _, match in found if match][2:])}
    last = next(line for _, line in reversed(lines) if "val loss" in line)
    curve = [(at, float(match[1])) for at, match in found if match]
    return {"seconds": lines[-1][0], "val_loss": float(last.split()[-1]), "curve": curve}


def _to_target_loss(text: Path, flags: list[str], out: Path, seed: int) -> _Result:
    lines = launch(1, ["train.py", *flags, "--seed", seed, "--data", text, "--out-dir", out])
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if steps[-1]["val_loss"] > 1.88:
        print(f"  seed {seed} MISSED the target of 1.88, so its time does not count")
    times = [at for at, line in lines if line.startswith("step")]
    curve = [(at, step["loss"]) for at, step in zip(times, steps, strict=True)]
    return {"seconds": lines[-1][0], "val_loss": steps[-1]["val_loss"], "curve": curve}


def _contend(args: Any, name: str, contender: str, number: int) -> _Result:
    first, *words = contender.split()
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may not be a disk
        out = Path(scratch, "out").resolve()
        if first == "nanoGPT":
            return _nanogpt(args.nanogpt, words, out, whole=name == "loss")
        if first == "train.py":
            return _to_target_loss(args.text.resolve(), words, out, seed=number)
        lines = launch(int(first), ["-m", "tools.bench._worker", *words, "--out-dir", out])
    return json.loads(next(line for _, line in lines if line.startswith('{"seconds"')))


def _summarise(results: dict[str, list[_Result]]) -> None:
    quickest = {who: min(run["seconds"] for run in runs) for who, runs in results.items()}
    for who, runs in results.items():
        line = f"  {who:40} {quickest[who]:8.3f} s (to {max(run['seconds'] for run in runs):.3f})"
        line += (
            f" {next(iter(quickest.values())) / quickest[who]:6.2f}x  {runs[0].get('dtype', '')}"
        )
        for key in filter(runs[0].__contains__, _FIGURES):
            line += f"  {key} " + " ".join(format(run[key], _FIGURES[key]) for run in runs)
        print(line)


def _bench() -> None:
    parser = cli.Parser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of {' '.join(COMPARISONS)}; by default not {ON_REQUEST}")
    add("--text", type=cli.path, help="Tiny Shakespeare, for `loss`")
    add("--nanogpt", type=cli.path, help="a checkout with its data folders prepared")
    add("--rounds", type=cli.within(int, 1), default=3, help="runs of each contender (default: 3)")
    add("--json", type=cli.new_file, help="also write every run's figures here")
    args = parser.parse_args()
    if not COMPARISONS.keys() >= set(args.names):
        raise UsageError(f"this machine has the comparisons {' '.join(COMPARISONS)}: name those")

    about: dict = getattr(torch.cpu, "get_capabilities", dict)()
    cpu = about.get("cpu_name", os.uname().machine)
    print(f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("the quickest step (to that of the slowest run), and speed against the first of a group")
    absent = ("nanoGPT",) * (not args.nanogpt) + ("train.py",) * (not args.text)
    everything: dict[str, dict[str, list[_Result]]] = {}
    for name in args.names or [name for name in COMPARISONS if name not in ON_REQUEST]:
        row = {who: how for who, how in COMPARISONS[name].items() if not how.startswith(absent)}
        print(name if row else f"{name}: needs --text or --nanogpt", flush=True)
        results = everything[name] = {who: [] for who in row}
        for number in range(args.rounds):
            for who, how in row.items():
                results[who].append(_contend(args, name, how, number))
        _summarise(results)
        if args.json:
            cli.write_json(args.json, everything)


def main() -> NoReturn:
    cli.run(_bench)
