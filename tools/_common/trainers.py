"""A trainer, for a tool that takes train.py's flags and leaves --out-dir alone."""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from torch.distributed.elastic.multiprocessing.errors import record

import parallel
import train
from support import devices, one_line_errors, run_record
from tools._common import cli


def new_trainer(plan: run_record.Plan, mesh: parallel.Mesh) -> train.Trainer:
    """One that starts as the flags say, with new weights or with another run's."""
    trainer, cfg = train.Trainer(*plan, mesh), plan.cfg
    if named := cfg.branch_from or cfg.init_from:
        with run_record.source(named, trainer.ranks) as source:
            run_record.start_from(trainer, *source)
    else:
        trainer.model.initialize(cfg.seed, cfg.init_std)
    return trainer


def join_ranks(given: dict[str, Any]) -> tuple[run_record.Plan, parallel.Mesh]:
    plan = run_record.resolve(given, devices.from_launcher("WORLD_SIZE"))
    devices.connect(timedelta(seconds=plan.cfg.timeout))
    return plan, devices.start_mesh(plan.cfg)


def run(task: Callable[[list[str]], None], about: str | None) -> NoReturn:
    """Run the tool on its arguments, as one rank."""
    if {"-h", "--help"} & set(argv := sys.argv[1:]):
        print(about, "The rest is train.py's help.\n", sep="\n")
    cli.run(functools.partial(record(one_line_errors()(task)), argv))
