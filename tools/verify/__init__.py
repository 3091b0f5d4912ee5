"""Prove that a layout gives the same run as one process, and that a resume does not change it.

    python -m tools.verify --all                  after an edit: layouts that cover every technique
    python -m tools.verify --ranks 8 --tp 2 --pp 2 --ep 2 --n-expert 4

--ranks starts so many ranks on this machine. On several machines, use torchrun in its place.

It takes train.py's flags, and runs a few real steps in float64, in the layout and in one process.
It compares every gradient, weight, buffer and optimizer state on every rank, and checks that the
collectives would not hang on NCCL. It also saves, loads that into new trainers, and compares their
next step. It exits 1 if anything differs, and leaves no files behind.

float64 never reaches a GPU's flash attention, bfloat16 gathers or autocast. With --dtype bfloat16
it also takes the first step in that, and compares its gradients with one process's in float64.

With --bitwise it runs in the run's own dtype, and every bit has to be the same.
"""

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import torch.distributed as dist

import checkpoint
import parallel
import train
from support import bitwise, same_run
from support.config import EXECUTION, LAYOUT, Config
from support.errors import RunError
from support.flags import parse_flags
from support.hardware import start_mesh
from support.rendezvous import all_ranks, from_launcher
from support.settings import Plan, resolve
from tools._common import collectives, trainers
from tools._common.trainers import Settings
from tools.verify._all import verify_all
from tools.verify._comparison import TOLERANCE, Comparison, all_state, what_a_resume_lost
from tools.verify._steps import Step, joined, loose_state, new_trainer, take_step

_STEPS = 3
_Value = TypeVar("_Value")
_Layout = tuple[Plan, parallel.Mesh]


def _gather(value: _Value) -> list[_Value]:
    """Every rank's, on rank 0. The others get an empty list."""
    everyones: list[_Value] = []
    checkpoint.Ranks(dist.group.WORLD).together(lambda: value, then=everyones.extend)
    return everyones


def _from_rank_0(value: _Value) -> _Value:
    return checkpoint.Ranks(dist.group.WORLD).on_rank_0(lambda: value)


@contextlib.contextmanager
def _scratch(plan: Plan, mesh: parallel.Mesh) -> Iterator[checkpoint.Checkpointer]:
    """A saver in a temporary folder. Several nodes share only the file system of --out-dir."""
    ranks = all_ranks(mesh)
    shared = None
    if from_launcher("LOCAL_WORLD_SIZE") < mesh.world.size:
        shared = next(path for path in Path(plan.cfg.out_dir).absolute().parents if path.exists())
    with contextlib.ExitStack() as cleanup:
        make = functools.partial(tempfile.TemporaryDirectory, prefix=".", dir=shared)
        folder = ranks.on_rank_0(lambda: cleanup.enter_context(make()))
        yield checkpoint.Checkpointer(Path(folder), ranks)
        ranks.vote(False)  # the folder stays until all have read it


def _save(saver: checkpoint.Checkpointer, plan: Plan, trainer: train.Trainer) -> None:
    info = same_run.describe(plan) | {"updates": trainer.optimizer.updates}
    info |= {"skips_in_a_row": trainer.skips, "stage": trainer.loader.order.stage}
    saver.emergency_save(trainer.state, trainer.boxes(once=True), info)


def _whole_step(reference: train.Trainer | None, evaluate: bool) -> Step | None:
    """A step with whole tensors, on rank 0."""
    if reference is None:
        return None
    step = take_step(reference, evaluate)
    if reference.mesh.world.size == 1:
        return step
    everyones = _gather(step)
    return joined(everyones) if everyones else None


def _plainest(given: Settings, plan: Plan, mesh: parallel.Mesh) -> _Layout | None:
    """The layout to compare with: one process on rank 0, and nothing on the others.

    The bits of --bitwise do depend on --tp, --cp and --etp. With any of those, the plainest layout
    that keeps them is to have all ranks do data parallelism."""
    cfg = plan.cfg
    plain = {name: value for name, value in given.items() if name not in LAYOUT + EXECUTION}
    plain["device"] = cfg.device
    if cfg.bitwise:
        plain |= {name: getattr(cfg, name) for name in bitwise.FLAGS}
        if cfg.tp * cfg.cp * cfg.etp > 1:
            plan = resolve(plain, mesh.world.size)
            return plan, start_mesh(plan.cfg)
    if mesh.world.rank > 0:
        return None
    return resolve(plain, 1), parallel.Mesh(mesh.device)


def _after_resharding(plain: _Layout, saved: Path, expected: Step | None, limit: float) -> str:
    """What is wrong with the last step, if the plainest layout takes it from the checkpoint."""
    again = _whole_step(new_trainer(*plain, saved), evaluate=True)
    resharded = Comparison(limit)
    if expected and again:
        resharded.add(_STEPS, expected, [again])
    return f"after resharding, {resharded.failure}" if resharded.failure else ""


def compare(argv: Sequence[str]) -> Comparison:
    """Run the comparison on every rank of the job; only rank 0 gets the details. It reports the
    first step that is wrong, as an error soon spreads to every parameter."""
    asked = parse_flags(argv)
    given = asked | {"steps": max(_STEPS, asked.get("steps", Config.steps))}
    if not asked.get("bitwise"):
        given["dtype"] = "float64"
    plan, mesh = trainers.join_ranks(given)
    trainer = new_trainer(plan, mesh)
    plain = _plainest(given, plan, mesh)
    reference = new_trainer(*plain) if plain else None
    found = Comparison(0.0 if plan.cfg.bitwise else TOLERANCE)
    my_records = []  # one for each step

    with _scratch(plan, mesh) as saver:
        for step in range(1, _STEPS + 1):
            is_last = step == _STEPS
            if is_last:
                _save(saver, plan, trainer)
            with collectives.recording(trainer.pipeline) as record:
                mine = take_step(trainer, evaluate=is_last)
            my_records.append(record)
            everyones = _gather(mine)
            expected = _whole_step(reference, evaluate=is_last)
            if expected and not found.failure:
                found.add(step, expected, everyones)
            if step == 1:
                first_expected = expected
                # No resume is to blame for this step, and so broken a layout may not even save.
                if _from_rank_0(found.failure):
                    return found

        # The last step again, from the checkpoint: in this layout, and then in the plainest.
        calm = all_state(mine, loose_state(trainer))
        del trainer, reference
        resumed = new_trainer(plan, mesh, saver.out_dir)
        again = take_step(resumed, evaluate=True)
        state = all_state(again, loose_state(resumed))
        lost = _gather(what_a_resume_lost(calm, state, found.tolerance))
        del resumed
        if plain:
            resharded = _after_resharding(plain, saver.out_dir, expected, found.tolerance)
            if not found.failure:  # or the layout is to blame, and not its checkpoint
                lost.append(resharded)

    records = _gather(my_records)
    hang = collectives.replay([list(itertools.chain(*steps)) for steps in records])
    first_lost = next(filter(None, lost), "")
    found.failure = "\n".join(filter(None, [first_lost, found.failure, hang]))
    found.bytes_per_step = collectives.bytes_by_axis([steps[1] for steps in records])

    wants_bfloat16 = asked.get("dtype") == "bfloat16" and not plan.cfg.bitwise
    if wants_bfloat16 and not _from_rank_0(found.failure):
        plan = plan._replace(cfg=dataclasses.replace(plan.cfg, dtype="bfloat16"))
        everyones = _gather(take_step(new_trainer(plan, mesh), evaluate=False))
        if first_expected:
            found.add_bfloat16(first_expected, joined(everyones), plan.shape.n_expert > 0)
    return found


def _show(found: Comparison) -> None:
    width = max(map(len, found.errors))
    print(f"{'relative error of':{width}}  gradient      weight")
    for name, errors in found.errors.items():
        line = name.ljust(width)
        for error in errors:
            mark = "!" if error > found.tolerance else " "
            line += f"{error:10.1e} {mark}"
        print(line.rstrip())
    if found.bytes_per_step:
        sizes = ", ".join(f"{axis} {size:,}" for axis, size in found.bytes_per_step.items())
        dtype = ", in float64" if found.tolerance else ""
        print(f"\nbytes sent per step by all ranks{dtype}: {sizes}")
    if found.in_bfloat16:
        print(f"\n{found.in_bfloat16}")
    if not found.failure:
        verdict = f"OK: {_STEPS} steps and a resume agree to {found.tolerance or 'the bit'}"
        if found.bytes_per_step:
            print(f"\n{verdict}, and obey NCCL's rules")
        else:
            print(f"\n{verdict}, in one process: --all compares layouts")
    sys.stdout.flush()


def _verify(argv: list[str]) -> None:
    if "--all" in argv:
        verify_all([word for word in argv if word != "--all"], compare)
        return
    found = compare(argv)
    is_under_ranks = multiprocessing.parent_process() is not None  # of --ranks
    if found.errors and not (found.failure and is_under_ranks):
        _show(found)
    if failure := _from_rank_0(found.failure):  # torchrun ends rank 0 as soon as another rank fails
        raise RunError(failure)


def main() -> NoReturn:
    trainers.run(_verify, __doc__)
