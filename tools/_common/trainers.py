"""A trainer, for a tool that takes train.py's flags and leaves --out-dir alone."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torch.distributed.elastic.multiprocessing.errors import record

import parallel
import train
from support import hardware, rendezvous, same_run
from support.config import Config
from support.errors import UsageError, one_line_errors
from support.flags import parse_flags
from support.settings import Plan, resolve
from tools._common import cli, launcher


def new_trainer(plan: Plan, mesh: parallel.Mesh) -> train.Trainer:
    """One that starts as the flags say, with new weights or with another run's."""
    trainer, cfg = train.Trainer(*plan, mesh), plan.cfg
    if named := cfg.branch_from or cfg.init_from:
        same_run.start_from(trainer, named)
    else:
        trainer.model.initialize(cfg.seed, cfg.init_std)
    return trainer


def join_ranks(given: dict[str, Any]) -> tuple[Plan, parallel.Mesh]:
    plan = resolve(given, rendezvous.from_launcher("WORLD_SIZE"))
    rendezvous.connect(plan.cfg.timeout)
    return plan, hardware.start_mesh(plan.cfg)


def run(task: Callable[[list[str]], None], about: str | None) -> NoReturn:
    """Run the tool on its arguments: as one rank or, with --ranks, on ranks of its own."""

    def start() -> None:
        parser = cli.Parser(add_help=False)
        parser.add_argument("--ranks", type=cli.within(int, 1, 1025))
        args, argv = parser.parse_known_args(sys.argv[1:])
        if {"-h", "--help"} & set(argv):
            print(about, "The rest is train.py's help.\n", sep="\n")
            parse_flags(argv)
        if not args.ranks:
            return task(argv)
        if "WORLD_SIZE" in os.environ or "--all" in argv:
            raise UsageError("torchrun and --all start the ranks themselves: leave out --ranks")
        timeout = parse_flags(argv).get("timeout", Config.timeout)
        launcher.run(functools.partial(task, argv), args.ranks, timeout)

    cli.run(record(one_line_errors()(start)))
