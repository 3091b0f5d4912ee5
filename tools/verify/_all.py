"""--all: a few layouts that between them cover every technique, each in processes of its own."""

import dataclasses
import importlib
import os
import shlex
import textwrap
from collections.abc import Callable

import torch

import parallel
from support import optimizers
from support.config import LAYOUT, Config, dashed
from support.errors import RunError, UsageError
from support.flags import parse_flags
from support.rules import fill_in, problems
from support.settings import resolve
from tools._common import cli, launcher
from tools._common.trainers import Settings
from tools.verify._comparison import Comparison

_COMMAND = "python -m tools.verify --ranks"
_EXPERTS: Settings = {"n_expert": 4, "moe_every": 2}  # for a model that may have them but has none
_LAYOUTS: list[tuple[int, Settings]] = [  # dp, and the flags
    (1, {}),
    (1, _EXPERTS | {"tp": 2, "cp": 2, "dropout": 0.1}),
    (4, _EXPERTS | {"ep": 2, "etp": 2, "optimizer_instances": 2}),
    (2, {"pp": 2, "schedule": "zero-bubble", "recompute": True, "shard_weights": True}),
    (1, {"pp": 2, "schedule": "interleaved"}),
    (1, {"pp": 2, "dtype": "bfloat16"}),
    (3, {"bitwise": True, "shard_weights": True}),  # an uneven split, for most batches
    (2, _EXPERTS | {"bitwise": True, "ep": 2, "pp": 2, "schedule": "gpipe"}),
]


_Compare = Callable[[list[str]], Comparison]


def _ranks(dp: int, flags: Settings) -> int:
    return dp * flags.get("tp", 1) * flags.get("cp", 1) * flags.get("pp", 1)


def _fit(cfg: Config, dp: int, wanted: Settings) -> Settings:
    """Those of the wanted flags that this model can take. Where --tp 2 does not divide it, as with
    9 heads, 3 is tried."""
    flags: Settings = {}
    for name, value in wanted.items():
        choices = [value, 3] if name == "tp" else [value]
        for choice in choices:
            trial: Settings = flags | {name: choice}
            filled_in = fill_in(dataclasses.replace(cfg, **trial))
            if not any(problems(filled_in, _ranks(dp, trial))):
                flags = trial
                break
    return flags


def _failure(compare: _Compare, argv: list[str], world: int, timeout: float) -> str:
    """Empty if the layout passes. Of a traceback, it is the last line."""
    try:
        return launcher.run(lambda: compare(argv).failure, world, timeout)
    except RunError as error:
        return str(error).splitlines()[-1]


def _passes(compare: _Compare, argv: list[str], cfg: Config, dp: int, wanted: Settings) -> bool:
    """Run one layout, and print how it went."""
    flags = _fit(cfg, dp, wanted)
    world = _ranks(dp, flags)
    words = cli.as_flags(flags)
    failure = _failure(compare, argv + words, world, cfg.timeout)

    verdict = "FAILED" if failure else "ok"
    ranks = "1 rank " if world == 1 else f"{world} ranks"
    report = f"{verdict:7} {ranks}  {' '.join(words) or '(only a resume)'}"
    if left_out := [dashed(name) for name in wanted if name not in flags]:
        report += f"  (this model cannot take {' or '.join(left_out)})"
    if failure:
        details = f"{failure}\nrepeat: {_COMMAND} {world} {shlex.join(argv + words)}"
        report += "\n" + textwrap.indent(details, 8 * " ")
    print(report, flush=True)
    return not failure


def verify_all(argv: list[str], compare: _Compare) -> None:
    if "WORLD_SIZE" in os.environ:
        raise UsageError("--all starts its own ranks: run `python -m tools.verify --all`")
    given = parse_flags(argv)
    ours = (*LAYOUT, "schedule", "virtual_stages", "recompute")
    if chosen := [dashed(name) for name in ours if name in given]:
        raise UsageError(f"--all chooses the layouts itself: leave out {' '.join(chosen)}")
    torch.set_num_threads(1)  # a process that has started threads, or CUDA, cannot be forked
    if optimizers.TORCH_OPTIMIZER:  # or each rank would spend seconds on this import
        importlib.import_module("torch._dynamo")
    cfg = resolve(given | {"device": "cpu"}, 1).cfg
    left_open: Settings = {
        "virtual_stages": None,
        "micro_batch_size": given.get("micro_batch_size"),
    }
    cfg = dataclasses.replace(cfg, **left_open)
    keeps_shape = "n_expert" in given or cfg.init_from or cfg.branch_from

    failed = 0
    for dp, wanted in _LAYOUTS:
        if keeps_shape:
            wanted = {name: value for name, value in wanted.items() if name not in _EXPERTS}
        if not _passes(compare, argv, cfg, dp, wanted):
            failed += 1
    covered = {flags.get("schedule", "1f1b") for _, flags in _LAYOUTS}
    for name in set(parallel.SCHEDULES) - covered:  # those that an edit has added
        print(f"not run {_COMMAND} 2 --pp 2 --schedule {name}")
    if failed:
        raise RunError(f"{failed} of {len(_LAYOUTS)} layouts failed: repeat the first for details")
