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
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from support import RunError, UsageError
from tools._common import cli

_ROOT = Path(__file__).parents[2]
_SIZE = "--n-layer 6 --n-embd 384 --n-head 6 --seq-len 256"  # 10.8 M parameters
_NANOGPT_CPU = (  # the flags that nanoGPT's README gives for a CPU
    "config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)
# nanoGPT turns its autocast off on a CPU. This runs it without that condition.
_NANOGPT_AUTOCAST = """
before, after = open("train.py").read().split("nullcontext() if device_type == 'cpu' else ")
exec(before + after)
"""
_ON_REQUEST = ("memory", "context", "scale")
_FIGURES = {
    "val_loss": "{:.4f}",
    "pause": "{:.3f} s",
    "times_matmuls": "{:.2f}",
    "memory_mb": "{:.0f}",  # the growth of the process
    "tensors_mb": "{:.0f}",  # all tensors, at their peak
    "step_mb": "{:.0f}",  # of those, what a step adds
}
_Result = dict[str, Any]  # at least "seconds"
_Contender = Callable[[int], _Result]  # of the round's number


def _execute(command: list[Any], cwd: Path = _ROOT, **env: str) -> list[tuple[float, str]]:
    """Run Python, and return its lines with the seconds at which they came; the last is its end."""
    command, began = [sys.executable, "-u", *map(str, command)], time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=os.environ | env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout or []]
    if process.returncode:
        raise RunError(f"{' '.join(command)} failed:\n{''.join(line for _, line in lines[-30:])}")
    return [*lines, (time.perf_counter() - began, "")]


def launch(ranks: int, command: list[Any], **env: str) -> list[tuple[float, str]]:
    """Run a script in one process, or under torchrun on loopback."""
    if ranks == 1:
        return _execute(command, _ROOT, **env)
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1"
    torchrun += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return _execute([*torchrun.split(), *command], _ROOT, GLOO_SOCKET_IFNAME=loopback, **env)


def _worker(ranks: int, kind: str, flags: str, steps: int = 5, tensors: bool = False) -> _Contender:
    env = {"NANOSHARD_BENCH_STEPS": str(steps), "NANOSHARD_BENCH_TENSORS": "1" if tensors else ""}
    if "--bitwise" in flags:  # which would otherwise take one thread
        env["OMP_NUM_THREADS"] = str(torch.get_num_threads())

    def contend(_: int) -> _Result:
        with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may not be a disk
            command = ["-m", "tools.bench._worker", kind, *flags.split()]
            command += ["--out-dir", os.path.abspath(f"{scratch}/out")]
            lines = launch(ranks, command, **env)
        return json.loads(next(line for _, line in lines if line.startswith('{"seconds"')))

    return contend


def _nanogpt(folder: Path, flags: str, whole: bool = False) -> _Contender:
    script = ["-c", _NANOGPT_AUTOCAST] if "--dtype=bfloat16" in flags else ["train.py"]

    def contend(_: int) -> _Result:
        with tempfile.TemporaryDirectory() as scratch:
            lines = _execute([*script, *flags.split(), f"--out_dir={scratch}"], folder)
        found = [(at, re.match(r"iter \d+: loss (\S+), time (\S+)ms", line)) for at, line in lines]
        if not whole:
            times = [float(match[2]) / 1e3 for _, match in found if match]
            return {"seconds": min(times[2:])}
        last = next(line for _, line in reversed(lines) if "val loss" in line)
        curve = [(at, float(match[1])) for at, match in found if match]
        return {"seconds": lines[-1][0], "val_loss": float(last.split()[-1]), "curve": curve}

    return contend


def _to_target_loss(text: Path) -> _Contender:
    def contend(seed: int) -> _Result:
        with tempfile.TemporaryDirectory() as out:
            flags = (
                f"--config configs/shakespeare_cpu.toml --device cpu --log-every 1 --seed {seed}"
            )
            lines = _execute(["train.py", *flags.split(), "--data", text, "--out-dir", out])
            steps = [json.loads(x) for x in Path(out, "metrics.jsonl").read_text().splitlines()]
        if steps[-1]["val_loss"] > 1.88:
            print(f"  seed {seed} MISSED the target of 1.88, so its time does not count")
        times = [at for at, line in lines if line.startswith("step")]
        curve = [(at, step["loss"]) for at, step in zip(times, steps, strict=True)]
        return {"seconds": lines[-1][0], "val_loss": steps[-1]["val_loss"], "curve": curve}

    return contend


def _comparisons(args: Any) -> dict[str, dict[str, _Contender]]:
    """In each, the first contender is the one that the others are measured against."""
    size = f"{_SIZE} --device cpu"
    one, two = f"{size} --global-batch-size 8", f"{size} --global-batch-size 16"
    long = f"{size} --seq-len 2048 --global-batch-size 1"
    stages = f"{two} --pp 2 --micro-batch-size 4"
    theirs = "config/train_shakespeare_char.py --device=cpu --batch_size=8 --dropout=0.0 "
    theirs += "--max_iters=6 --eval_iters=1 --log_interval=1"
    # nanoGPT has its vocabulary of 50,304 wherever the data has no meta.pkl.
    theirs_large = f"{theirs} --dataset=shakespeare --max_iters=4"
    large = f"{one} --vocab-size 50304 --tie-embeddings"

    def like_for_like(theirs: str, ours: str, dtype: str, steps: int) -> dict[str, _Contender]:
        theirs, ours = f"{theirs} --dtype={dtype}", f"{ours} --dtype {dtype}"
        return {
            "nanoGPT compiled": _nanogpt(args.nanogpt, f"{theirs} --compile=True"),
            "nanoGPT eager": _nanogpt(args.nanogpt, f"{theirs} --compile=False"),
            "nanoshard compiled": _worker(1, "nanoshard", f"{ours} --compile", steps),
            "nanoshard eager": _worker(1, "nanoshard", ours, steps),
        }

    table = {
        "loss": {"nanoGPT": _nanogpt(args.nanogpt, _NANOGPT_CPU, whole=True)},
        "step": like_for_like(theirs, one, "float32", 5),
        "vocab": like_for_like(theirs_large, large, "float32", 3),
        "head": {
            "three bare matmuls": _worker(1, "head-bare", large, 3),
            "head and loss": _worker(1, "head", large, 3, tensors=True),
        },
        "fsdp": {
            "FSDP2": _worker(2, "fsdp", two, tensors=True),
            "nanoshard": _worker(2, "nanoshard", f"{two} --shard-weights", tensors=True),
        },
        "dp": {
            "DistributedDataParallel": _worker(2, "ddp", two),
            "nanoshard": _worker(2, "nanoshard", two),
        },
        "pp": {
            "torch.distributed.pipelining": _worker(2, "pipelining", stages),
            "nanoshard 1f1b": _worker(2, "nanoshard", stages),
            "nanoshard zero-bubble": _worker(2, "nanoshard", f"{stages} --schedule zero-bubble"),
        },
        "tp": {
            "DTensor": _worker(2, "dtensor", two),
            "nanoshard": _worker(2, "nanoshard", f"{two} --tp 2"),
        },
        "experts": {
            "dense": _worker(1, "nanoshard", one),
            "8 experts, top-2": _worker(1, "nanoshard", f"{one} --n-expert 8 --ffn-hidden 512"),
        },
        "bitwise": {
            "without": _worker(1, "nanoshard", f"{one} --micro-batch-size 8", tensors=True),
            "--bitwise": _worker(
                1, "nanoshard", f"{one} --micro-batch-size 8 --bitwise", tensors=True
            ),
        },
        "documents": {
            "without": _worker(1, "nanoshard", long, 3, tensors=True),
            "documents of about 256 tokens": _worker(1, "documents", long, 3, tensors=True),
        },
        "save": {
            "torch.distributed.checkpoint": _worker(2, "save-dcp", "--device cpu", steps=3),
            "bare write and fsync": _worker(2, "save-bare", "--device cpu", steps=3),
            "nanoshard": _worker(2, "save", "--device cpu", steps=3),
        },
    }
    if args.text:
        table["loss"]["nanoshard"] = _to_target_loss(args.text.resolve())
    if torch.cpu._is_avx512_bf16_supported():
        table["step-bfloat16"] = like_for_like(theirs, one, "bfloat16", 5)
        table["vocab-bfloat16"] = like_for_like(theirs_large, large, "bfloat16", 3)
        table["head"]["head and loss, compiled"] = _worker(1, "head", f"{large} --compile", 3)
    if torch.cuda.is_available():
        theirs = "--dataset=shakespeare --batch_size=16 --gradient_accumulation_steps=4 "
        theirs += "--max_iters=20 --eval_iters=1"
        ours = "--config configs/gpt_124m.toml --global-batch-size 64 --micro-batch-size 16"
        table["gpu"] = {
            "nanoGPT": _nanogpt(args.nanogpt, theirs),
            "nanoshard": _worker(1, "nanoshard", ours, steps=19),
        }

    tenfold = "--n-layer 15 --n-embd 768 --n-head 12 --seq-len 256 --device cpu"  # 10 x the weights
    memory = f"{size} --n-layer 8 --n-head 8 --n-embd 512"
    memory += " --global-batch-size 8 --micro-batch-size 2"
    layouts = [(1, ""), (1, "--recompute"), (4, "--optimizer-instances 4"), (2, ""), (4, "")]
    layouts += [(2, "--tp 2"), (4, "--tp 4"), (2, "--pp 2"), (4, "--pp 4")]
    layouts += [(2, "--shard-weights"), (4, "--shard-weights")]
    layouts += [(4, "--n-layer 24"), (4, "--n-layer 24 --shard-weights")]
    experts = "--n-expert 8 --ffn-hidden 704"
    layouts += [(1, experts), (2, f"{experts} --ep 2"), (4, f"{experts} --ep 4")]
    table["memory"] = {
        f"{ranks} x {flags}": _worker(ranks, "nanoshard", f"{memory} {flags}", 1, tensors=True)
        for ranks, flags in layouts
    }
    context = "--n-layer 4 --n-embd 256 --n-head 8 --n-kv-head 2 --seq-len 4096 --device cpu"
    context += " --global-batch-size 1"
    table["context"] = {
        f"--cp {cp}": _worker(cp, "nanoshard", f"{context} --cp {cp}", 1, tensors=True)
        for cp in (1, 2, 4)
    }
    table["scale"] = {
        "10.8 M": _worker(1, "nanoshard", one, steps=2),
        "107 M": _worker(1, "nanoshard", f"{tenfold} --global-batch-size 8", steps=2),
    }
    return {
        name: {who: how for who, how in row.items() if args.nanogpt or "nanoGPT" not in who}
        for name, row in table.items()
    }


def _summarise(results: dict[str, list[_Result]]) -> None:
    first = min(run["seconds"] for run in next(iter(results.values())))
    for who, runs in results.items():
        seconds = [run["seconds"] for run in runs]
        quickest = min(seconds)
        notes = [runs[0].get("dtype", "")]
        for key, form in _FIGURES.items():
            if key in runs[0]:
                notes.append(f"{key} " + " ".join(form.format(run[key]) for run in runs))
        times = f"{quickest:8.3f} s (to {max(seconds):.3f})"
        print(f"  {who:40} {times} {first / quickest:6.2f}x  {'  '.join(notes)}")


def _bench() -> None:
    parser = cli.Parser(description=__doc__)
    known = (
        "loss step vocab step-bfloat16 vocab-bfloat16 head fsdp dp pp tp experts bitwise documents "
        f"save gpu; on request {' '.join(_ON_REQUEST)}"
    )
    parser.add_argument("names", nargs="*", help=f"comparisons: {known}")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, for `loss`")
    parser.add_argument("--nanogpt", type=Path, help="a checkout with its data folders prepared")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--json", type=Path, help="also write every run's figures here")
    args = parser.parse_args()
    table = _comparisons(args)
    names = args.names or [name for name in table if name not in _ON_REQUEST]
    if args.rounds < 1 or not set(names) <= set(table):
        raise UsageError(f"give at least one round, and comparisons among: {' '.join(table)}")

    about: dict = getattr(torch.cpu, "get_capabilities", dict)()
    cpu = about.get("cpu_name", os.uname().machine)
    print(f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("the quickest step (to that of the slowest run), and speed against the first of a group")
    everything: dict[str, dict[str, list[_Result]]] = {}
    for name in names:
        print(name if table[name] else f"{name}: needs --text or --nanogpt", flush=True)
        for number in range(args.rounds):
            for who, contend in table[name].items():
                everything.setdefault(name, {}).setdefault(who, []).append(contend(number))
        if name in everything:
            _summarise(everything[name])
        if args.json:
            cli.write_json(args.json, everything)


def main() -> NoReturn:
    cli.run(_bench)
