"""--all: a few layouts that between them cover every technique, each in processes of its own."""

import contextlib
import dataclasses
import importlib
import multiprocessing
import multiprocessing.connection
import os
import shlex
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import parallel
from support import RunError, UsageError, optimizers
from support.config import Config, dashed, fill_in, parse_flags, problems
from support.run_record import resolve
from tools._common import cli

LAYOUT = ("tp", "cp", "pp", "ep", "etp", "optimizer_instances", "shard_weights")
_Flags = dict[str, Any]
_EXPERTS: _Flags = {"n_expert": 4, "moe_every": 2}  # for a model that may have them, and has none
_LAYOUTS: list[tuple[int, _Flags]] = [  # dp, and the flags
    (1, {}),
    (1, _EXPERTS | {"tp": 2, "cp": 2, "dropout": 0.1}),
    (4, _EXPERTS | {"ep": 2, "etp": 2, "optimizer_instances": 2}),
    (2, {"pp": 2, "schedule": "zero-bubble", "recompute": True, "shard_weights": True}),
    (1, {"pp": 2, "schedule": "interleaved"}),
    (1, {"pp": 2, "dtype": "bfloat16"}),
    (3, {"bitwise": True, "shard_weights": True}),  # an uneven split, for most batches
    (2, _EXPERTS | {"bitwise": True, "ep": 2, "pp": 2, "schedule": "gpipe"}),
]


def _fit(cfg: Config, dp: int, wanted: _Flags) -> tuple[int, _Flags, list[str]]:
    """The ranks, the flags that this model can take, and those that it cannot. Where an axis does
    not divide it by 2, as with 9 heads, 3 is tried."""

    def ranks(flags: _Flags) -> int:
        return dp * flags.get("tp", 1) * flags.get("cp", 1) * flags.get("pp", 1)

    flags: _Flags = {}
    for name, value in wanted.items():
        for size in [2, 3] if name == "tp" else [value]:
            trial: _Flags = flags | {name: size}
            if not any(problems(fill_in(dataclasses.replace(cfg, **trial)), ranks(trial))):
                flags = trial
                break
    return ranks(flags), flags, [dashed(name) for name in wanted if name not in flags]


def _one_rank(compare: Callable, argv: list[str], rank: int, world: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    tempfile.tempdir = str(folder)  # so that a killed rank leaves nothing either
    try:
        timeout = timedelta(seconds=parse_flags(argv).get("timeout", Config.timeout))
        store = dist.FileStore(str(folder / "store"), world)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
        failure = compare(argv).failure
        dist.barrier()
    except Exception as error:
        failure = traceback.format_exception_only(error)[-1].strip()
    with contextlib.suppress(FileExistsError):  # the first failure stands: it caused the others
        if failure:
            with open(folder / "failure", "x") as file:
                file.write(failure)
            os._exit(1)
    if failure:
        signal.pause()  # until the first has finished writing, and the parent ends us
    os._exit(0)


def _run(compare: Callable, argv: list[str], world: int) -> str | None:
    """The layout's failure, if any. Forked ranks need no launcher, and have torch imported."""
    with tempfile.TemporaryDirectory() as name:
        fork, folder = multiprocessing.get_context("fork"), Path(name)
        jobs = [(compare, argv, rank, world, folder) for rank in range(world)]
        ranks = [fork.Process(target=_one_rank, args=job) for job in jobs]
        try:
            for process in ranks:
                process.start()
            while not any(codes := [process.exitcode for process in ranks]) and None in codes:
                running = [p for p, code in zip(ranks, codes, strict=True) if code is None]
                multiprocessing.connection.wait([process.sentinel for process in running])
        finally:
            for process in ranks:
                if process.pid:
                    process.kill()
                    process.join()
        if (folder / "failure").exists():
            return (folder / "failure").read_text()
    return next((f"a rank ended with the code {code}" for code in codes if code), None)


def verify_all(argv: list[str], compare: Callable) -> None:
    if "WORLD_SIZE" in os.environ:
        raise UsageError("--all starts its own ranks: run `python -m tools.verify --all`")
    given = parse_flags(argv)
    ours = (*LAYOUT, "schedule", "virtual_stages", "recompute")
    if chosen := [dashed(name) for name in ours if name in given]:
        raise UsageError(f"--all chooses the layouts itself: leave out {' '.join(chosen)}")
    torch.set_num_threads(1)  # a process that has started threads, or CUDA, cannot be forked
    if optimizers.TORCH_OPTIMIZER:  # or each rank would spend seconds on this import
        importlib.import_module("torch._dynamo")
    cfg: Config = resolve(given | {"device": "cpu"}, 1).cfg
    open_sizes: Any = {"virtual_stages": None, "micro_batch_size": given.get("micro_batch_size")}
    cfg = dataclasses.replace(cfg, **open_sizes)
    keeps_shape = "n_expert" in given or cfg.init_from or cfg.branch_from

    failed = 0
    for dp, wanted in _LAYOUTS:
        wanted = {n: v for n, v in wanted.items() if not (keeps_shape and n in _EXPERTS)}
        world, flags, left_out = _fit(cfg, dp, wanted)
        words = cli.as_flags(flags)
        failure = _run(compare, [*argv, *words], world)
        line = f"{'FAILED' if failure else 'ok':7} {world} rank{'s' if world > 1 else ' '}  "
        line += " ".join(words) or "(only a resume)"
        line += f"  (this model cannot take {' or '.join(left_out)})" if left_out else ""
        if failure:
            failed += 1
            launcher = f"torchrun --nproc-per-node {world}" if world > 1 else "python"
            line += "".join(f"\n        {part}" for part in failure.splitlines())
            line += f"\n        repeat: {launcher} -m tools.verify {shlex.join([*argv, *words])}"
        print(line, flush=True)
    for name in set(parallel.SCHEDULES) - {flags.get("schedule", "1f1b") for _, flags in _LAYOUTS}:
        print(f"not run torchrun --nproc-per-node 2 -m tools.verify --pp 2 --schedule {name}")
    if failed:
        raise RunError(f"{failed} of {len(_LAYOUTS)} layouts failed: repeat the first for details")
