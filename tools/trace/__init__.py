"""Show what every rank does during one step, and whom it waits for.

    python -m tools.trace --ranks 2 --pp 2 --schedule zero-bubble --out-dir out

--ranks starts so many ranks on this machine. On several machines, use torchrun in its place.

It takes train.py's flags, runs a few real steps, and prints a typical one. It also writes
trace.html and trace.json (for Perfetto) into --out-dir, and touches nothing else there.
"""

import dataclasses
import itertools
import os
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import parallel
import train
from support import rendezvous
from support.flags import parse_flags
from tools._common import trainers
from tools.plan import _step_time
from tools.trace import _recorder, _views
from tools.trace._timeline import Rank, Timeline

_WARM_UP, _TIMED = 2, 5  # steps; two more count the memory


def _typical_step(trainer: train.Trainer, clock: _recorder.Clock) -> _recorder.Step:
    """The one of median length."""
    steps = _recorder.take_steps(trainer, clock.mark, _WARM_UP - 1 + _TIMED)
    clock.set()
    steps = [step.timed(clock.seconds) for step in steps[-_TIMED:]]
    lengths = trainer.ranks.on_rank_0(lambda: [step.marks[-1] - step.marks[0] for step in steps])
    return steps[lengths.index(statistics.median_low(lengths))]


def _axes(mesh: parallel.Mesh) -> list[parallel.Group]:
    """Those with more than one rank. The mesh's ep includes etp."""
    ep = parallel.Group("ep", mesh.ep.rank // mesh.etp.size, mesh.ep.size // mesh.etp.size)
    return [axis for axis in (mesh.pp, mesh.dp, mesh.cp, mesh.tp, ep, mesh.etp) if axis.size > 1]


def _caveats(trainer: train.Trainer, clock: _recorder.Clock) -> Iterator[str]:
    """What this rank knows against its own record."""
    ranks_here = rendezvous.from_launcher("LOCAL_WORLD_SIZE")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if ranks_here > cores:
        yield (
            f"{ranks_here} ranks share {cores} core(s), so the times mean little. "
            "The order, the bytes and the memory hold."
        )
    if clock.doubt:
        yield "The machines' clocks were matched over the network, to a round trip or so."
    if trainer.state.skipped_train_samples:
        yield "Some steps had no update, as their gradient was not finite."
    if trainer.cfg.compile:
        yield "The memory was counted without --compile."


def _about(trainer: train.Trainer, argv: list[str], notes: list[str]) -> _views.About:
    cfg = trainer.cfg
    world = trainer.mesh.world.size
    idle = _step_time.idle_share(cfg, world)
    title = [f"{axis.name} {axis.size}" for axis in _axes(trainer.mesh)] or ["one process"]
    ideal = ""
    if cfg.pp > 1:
        title.append(cfg.schedule)
        ideal = (
            f"With equal stages and free messages, this schedule would wait {idle:.0%} of the time."
        )
    if cfg.shard_weights:
        title.append("ZeRO-3")
    subtitle = (
        f"The median of {_TIMED} steps on {cfg.device} in {cfg.dtype}: "
        f"{cfg.n_layer} layers of width {cfg.n_embd}, "
        f"on {cfg.micro_batches(world)} x {cfg.micro_batch_size} sequences of {cfg.seq_len} tokens"
    )
    flags = f"--ranks {world} {shlex.join(argv)}"
    return _views.About(", ".join(title), subtitle, flags, notes, ideal, idle)


def _check_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def _show(timeline: Timeline, about: _views.About, folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as drafts:  # so the last stays whole
        for name, view in ("trace.json", _views.as_json), ("trace.html", _views.as_page):
            draft = Path(drafts, name)
            draft.write_text(view(timeline, about), encoding="utf-8")
            draft.replace(folder / name)
    print(_views.as_text(timeline, about, shutil.get_terminal_size((100, 24)).columns))
    print(f"Open {folder / 'trace.html'} in a browser, or trace.json in Perfetto.", flush=True)


def _trace(argv: list[str]) -> None:
    plan, mesh = trainers.join_ranks(parse_flags(argv))
    ranks = rendezvous.all_ranks(mesh)
    folder = Path(plan.cfg.out_dir)
    ranks.on_rank_0(lambda: _check_folder(folder))  # it is not locked: a run may live there

    trainer = trainers.new_trainer(plan, mesh)
    last_step = trainer.state.step + _WARM_UP + _TIMED + 2
    trainer.cfg = dataclasses.replace(plan.cfg, steps=max(plan.cfg.steps, last_step))
    clock = _recorder.Clock(mesh.device)
    step = _typical_step(trainer, clock)
    place = ", ".join(f"{axis.name} {axis.rank}" for axis in _axes(mesh))
    mine = Rank(place, step, _recorder.measure_memory(trainer))

    caveats = itertools.chain(*ranks.together(lambda: list(_caveats(trainer, clock))))
    about = _about(trainer, argv, notes=list(dict.fromkeys(caveats)))
    ranks.together(lambda: mine, lambda everyones: _show(Timeline(everyones), about, folder))


def main() -> NoReturn:
    trainers.run(_trace, __doc__)
