"""--all: a few layouts that between them cover every technique, each in processes of its own."""

import dataclasses
import importlib
import os
import shlex
from collections.abc import Callable
from typing import Any

import torch

import parallel
from support import optimizers
from support.config import LAYOUT, Config, dashed
from support.errors import RunError, UsageError
from support.flags import parse_flags
from support.rules import fill_in, problems
from support.settings import resolve
from tools._common import cli, launcher

_COMMAND = "python -m tools.verify --ranks"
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


def _run(compare: Callable, argv: list[str], world: int) -> str | None:
    """The layout's failure, if any. Of a traceback, that is its last line."""
    timeout = parse_flags(argv).get("timeout", Config.timeout)
    try:
        return launcher.run(lambda: compare(argv).failure, world, timeout)
    except RunError as error:
        return str(error).splitlines()[-1]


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
            line += "".join(f"\n        {part}" for part in failure.splitlines())
            line += f"\n        repeat: {_COMMAND} {world} {shlex.join([*argv, *words])}"
        print(line, flush=True)
    for name in set(parallel.SCHEDULES) - {flags.get("schedule", "1f1b") for _, flags in _LAYOUTS}:
        print(f"not run {_COMMAND} 2 --pp 2 --schedule {name}")
    if failed:
        raise RunError(f"{failed} of {len(_LAYOUTS)} layouts failed: repeat the first for details")
