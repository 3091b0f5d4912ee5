"""Measure nanoshard against its peers on this machine.

Each comparison runs its contenders in turn, several times, each in new processes, and gives the
ratio of their quickest steps, since a busy machine only ever adds time. A peer outside PyTorch is
given as a folder; without one, it is left out.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import NoReturn

import torch

from support.errors import UsageError
from tools._common import cli
from tools.bench._comparisons import COMPARISONS, ON_REQUEST
from tools.bench._contenders import Contender, NanoGPT, Result, WholeRun

_FORMATS = {"val_loss": ".4f", "pause": ".3f", "memory_mb": ".0f", "tensors_mb": ".0f"}
_FORMATS["tokens_per_s"] = ",.0f"  # on a GPU


def _can_run(contender: Contender, args: argparse.Namespace) -> bool:
    if isinstance(contender, NanoGPT):
        return bool(args.nanogpt)
    return bool(args.text) or not isinstance(contender, WholeRun)


def _run(contender: Contender, args: argparse.Namespace, round_number: int) -> Result:
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may not be a disk
        out = Path(scratch, "out").resolve()
        if isinstance(contender, NanoGPT):
            return contender.run(out, args.nanogpt)
        if isinstance(contender, WholeRun):
            return contender.run(out, args.text.resolve(), seed=round_number)
        return contender.run(out)


def _summarise(results: dict[str, list[Result]]) -> None:
    baseline = None  # the first contender's seconds
    for who, runs in results.items():
        seconds = [run["seconds"] for run in runs]
        baseline = baseline or min(seconds)
        line = f"  {who:40} {min(seconds):8.3f} s (to {max(seconds):.3f})"
        line += f" {baseline / min(seconds):6.2f}x  {runs[0].get('dtype', '')}"
        for key, spec in _FORMATS.items():
            if key in runs[0]:
                line += f"  {key} " + " ".join(format(run[key], spec) for run in runs)
        print(line)


def _parse() -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of {' '.join(COMPARISONS)}; by default not {ON_REQUEST}")
    add("--text", type=cli.path, help="Tiny Shakespeare, for `loss`")
    add("--nanogpt", type=cli.path, help="a checkout with its data folders prepared")
    add("--rounds", type=cli.within(int, 1), default=3, help="runs of each contender (default: 3)")
    add("--json", type=cli.new_file, help="also write every run's figures here")
    return parser.parse_args()


def _bench() -> None:
    args = _parse()
    if any(name not in COMPARISONS for name in args.names):
        raise UsageError(f"this machine has the comparisons {' '.join(COMPARISONS)}: name those")
    names = args.names or [name for name in COMPARISONS if name not in ON_REQUEST]

    cpu = os.uname().machine
    if hasattr(torch.cpu, "get_capabilities"):  # not in every version of torch
        cpu = torch.cpu.get_capabilities().get("cpu_name", cpu)
    print(f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("the quickest step (to that of the slowest run), and speed against the first of a group")
    everything: dict[str, dict[str, list[Result]]] = {}
    for name in names:
        row = {who: how for who, how in COMPARISONS[name].items() if _can_run(how, args)}
        print(name if row else f"{name}: needs --text or --nanogpt", flush=True)
        everything[name] = {who: [] for who in row}
        for round_number in range(args.rounds):
            for who, contender in row.items():
                everything[name][who].append(_run(contender, args, round_number))
        _summarise(everything[name])
        if args.json:
            cli.write_json(args.json, everything)


def main() -> NoReturn:
    cli.run(_bench)
