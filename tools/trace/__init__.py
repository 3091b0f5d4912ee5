"""Show what every rank does during one step, and whom it waits for.

    torchrun --nproc-per-node 2 -m tools.trace --pp 2 --schedule zero-bubble --out-dir out

It takes train.py's flags, runs a few real steps, and prints a typical one. It also writes
trace.html and trace.json (for Perfetto) into --out-dir, and touches nothing else there.
"""

import os
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import parallel
import train
from support import one_line_errors
from support.config import parse_flags
from tools._common import cli, loading
from tools.plan import _step_time
from tools.trace import _recorder, _views
from tools.trace._timeline import Rank, Timeline

_WARM_UP, _TIMED = 2, 5  # steps; two more count the memory


def _typical_step(
    trainer: train.Trainer, clock: _recorder.Clock, ranks: checkpoint.Ranks
) -> _recorder.Step:
    """The one of median length."""
    steps = _recorder.take_steps(trainer, clock.mark, _WARM_UP - 1 + _TIMED)
    clock.set()
    steps = [step.timed(clock.seconds) for step in steps[-_TIMED:]]
    lengths = ranks.on_rank_0(lambda: [step.marks[-1] - step.marks[0] for step in steps])
    return steps[lengths.index(statistics.median_low(lengths))]


def _axes(mesh: parallel.Mesh) -> list[parallel.Group]:
    """Those with more than one rank. The mesh's ep includes etp."""
    ep = parallel.Group("ep", mesh.ep.rank // mesh.etp.size, mesh.ep.size // mesh.etp.size)
    return [axis for axis in (mesh.pp, mesh.dp, mesh.cp, mesh.tp, ep, mesh.etp) if axis.size > 1]


def _caveats(trainer: train.Trainer, clock: _recorder.Clock) -> list[str]:
    """What this rank knows against its own record."""
    caveats, ranks_here = [], int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if ranks_here > cores:
        caveats.append(
            f"{ranks_here} ranks share {cores} core(s), so the times and the waiting mean little. "
            "The order, the bytes and the memory hold."
        )
    if clock.doubt:
        caveats.append("The machines' clocks were matched over the network, to a round trip or so.")
    if trainer.state.skipped_train_samples:
        caveats.append("Some steps had no update, as their gradient was not finite.")
    if trainer.cfg.compile:
        caveats.append("The memory was counted without --compile.")
    return caveats


def _about(trainer: train.Trainer, argv: Sequence[str], caveats: list[str]) -> dict[str, Any]:
    cfg, mesh = trainer.cfg, trainer.mesh
    n_micro = cfg.micro_batches(mesh.world.size)
    idle = _step_time.idle_share(cfg, mesh.world.size)

    title = [f"{axis.name} {axis.size}" for axis in _axes(mesh)] or ["one process"]
    title += [cfg.schedule] if cfg.pp > 1 else []
    title += ["ZeRO-3"] if cfg.shard_weights else []
    subtitle = (
        f"The median of {_TIMED} steps on {cfg.device} in {cfg.dtype}: {cfg.n_layer} layers of "
        f"width {cfg.n_embd}, {n_micro} micro-batch{'es' if n_micro > 1 else ''} of "
        f"{cfg.micro_batch_size} x {cfg.seq_len} tokens"
    )
    ideal = f"With equal stages and free messages, this schedule would wait {idle:.0%} of the time."
    return {
        "title": ", ".join(title),
        "subtitle": subtitle,
        "flags": shlex.join(argv),
        "ideal_idle_share": idle,
        "notes": ([ideal] if cfg.pp > 1 else []) + caveats,
    }


def _check_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def _replace(path: Path, text: str) -> None:
    """A failure leaves the last trace whole."""
    draft = path.with_name(f".{path.name}.partial-{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _show(timeline: Timeline, about: dict[str, Any], folder: Path) -> None:
    about = about | _views.summary(timeline)
    _replace(folder / "trace.json", _views.as_json(timeline, about))
    _replace(folder / "trace.html", _views.as_page(timeline, about))
    print(_views.as_text(timeline, about, shutil.get_terminal_size((100, 24)).columns))
    print(f"Open {folder / 'trace.html'} in a browser, or trace.json in Perfetto.", flush=True)


@record
def _trace() -> None:
    argv = sys.argv[1:]
    if {"-h", "--help"} & set(argv):
        print(__doc__, "The rest is train.py's help.\n", sep="\n")
    with one_line_errors():
        plan, mesh = loading.join_ranks(parse_flags(argv))
        ranks, folder = checkpoint.Ranks(dist.group.WORLD), Path(plan.cfg.out_dir)
        ranks.on_rank_0(lambda: _check_folder(folder))  # it is not locked: a run may live there

        trainer = loading.new_trainer(plan, mesh)
        plan.cfg.steps = max(plan.cfg.steps, trainer.state.step + _WARM_UP + _TIMED + 2)
        clock = _recorder.Clock(trainer.mesh.device)
        step = _typical_step(trainer, clock, ranks)
        place = ", ".join(f"{axis.name} {axis.rank}" for axis in _axes(trainer.mesh))
        mine = Rank(place, step, _recorder.measure_memory(trainer))

        everyones = [mine] * ranks.size
        if ranks.size > 1:
            dist.gather_object(mine, everyones if ranks.rank == 0 else None)
        caveats = [
            text for some in ranks.together(lambda: _caveats(trainer, clock)) for text in some
        ]
        about = _about(trainer, argv, list(dict.fromkeys(caveats)))
        ranks.on_rank_0(lambda: _show(Timeline(everyones), about, folder))


def main() -> NoReturn:
    cli.run(_trace)
