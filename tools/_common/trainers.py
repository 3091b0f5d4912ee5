"""A trainer, for a tool that takes train.py's flags and leaves --out-dir alone."""

import functools
import math
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import parallel
import train
from support import hardware, parents, rendezvous
from support.config import Config
from support.errors import UsageError, one_line_errors
from support.flags import parse_flags
from support.settings import Plan, resolve
from tools._common import cli, launcher

Settings = checkpoint.Json  # some of Config's fields, as `parse_flags` gives them


def new_trainer(plan: Plan, mesh: parallel.Mesh) -> train.Trainer:
    """One that starts as the flags say, with new weights or with another run's."""
    cfg = plan.cfg
    trainer = train.Trainer(*plan, mesh)
    if named := cfg.branch_from or cfg.init_from:
        with parents.reading(named, trainer.ranks) as parent:
            trainer.start(parent)
    else:
        trainer.start()
    return trainer


def join_ranks(given: Settings) -> tuple[Plan, parallel.Mesh]:
    plan = resolve(given, rendezvous.from_launcher("WORLD_SIZE"))
    rendezvous.connect(plan.cfg.timeout)
    return plan, hardware.start_mesh(plan.cfg)


def check_ranks(cfg: Config, ranks: int) -> None:
    """train.py refuses such a layout too, but its remedy is one for torchrun."""
    in_a_stage = math.lcm(cfg.tp * cfg.cp, cfg.ep * cfg.etp, cfg.tp * cfg.optimizer_instances)
    fewest = cfg.pp * in_a_stage
    if ranks % fewest:
        enough = math.ceil(ranks / fewest) * fewest
        raise UsageError(f"this layout needs a multiple of {fewest} ranks: give --ranks {enough}")


def run(task: Callable[[list[str]], None], about: str | None) -> NoReturn:
    """Run the tool on its arguments: as one rank or, with --ranks, on ranks of its own."""

    def start() -> None:
        parser = cli.Parser(add_help=False)
        parser.add_argument("--ranks", type=cli.within(int, 1, 1025))
        args, argv = parser.parse_known_args(sys.argv[1:])
        if {"-h", "--help"} & set(argv):
            print(about, "The rest is train.py's help.\n", sep="\n")
            parse_flags(argv)
        if "WORLD_SIZE" in os.environ or "--all" in argv:
            if args.ranks:
                raise UsageError("torchrun and --all start the ranks themselves: leave out --ranks")
            return task(argv)
        cfg = Config(**parse_flags(argv))
        check_ranks(cfg, args.ranks or 1)
        if args.ranks:
            launcher.run(functools.partial(task, argv), args.ranks, cfg.timeout)
        else:
            task(argv)

    cli.run(record(one_line_errors()(start)))
