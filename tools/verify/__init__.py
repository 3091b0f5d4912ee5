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
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

import checkpoint
import parallel
import train
from support import same_run
from support.bitwise import FLAGS
from support.config import EXECUTION, LAYOUT, Config
from support.errors import RunError
from support.flags import parse_flags
from support.hardware import start_mesh
from support.rendezvous import all_ranks
from support.settings import Plan, resolve
from tools._common import collectives, trainers
from tools.verify._all import verify_all
from tools.verify._comparison import TOLERANCE, Comparison, what_a_resume_lost
from tools.verify._steps import Step, joined, loose_state, new_trainer, take_step

_STEPS = 3


def _gather(value: Any) -> list[Any]:
    """Every rank's, on rank 0. The others get an empty list."""
    everyones: list[Any] = []
    checkpoint.Ranks(dist.group.WORLD).together(lambda: value, then=everyones.extend)
    return everyones


def _from_rank_0(value: Any) -> Any:
    return checkpoint.Ranks(dist.group.WORLD).on_rank_0(lambda: value)


@contextlib.contextmanager
def _scratch(plan: Plan, mesh: parallel.Mesh) -> Iterator[checkpoint.Checkpointer]:
    """A saver in a temporary folder. Several nodes share only the file system of --out-dir."""
    shared, ranks = None, all_ranks(mesh)
    if int(os.environ.get("LOCAL_WORLD_SIZE", mesh.world.size)) < mesh.world.size:
        shared = next(path for path in Path(plan.cfg.out_dir).absolute().parents if path.exists())
    with contextlib.ExitStack() as cleanup:
        make = functools.partial(tempfile.TemporaryDirectory, prefix=".", dir=shared)
        folder = ranks.on_rank_0(lambda: cleanup.enter_context(make()))
        yield checkpoint.Checkpointer(Path(folder), ranks)
        ranks.vote(False)  # the folder stays until all have read it


def _step_of(reference: train.Trainer, evaluate: bool) -> Step | None:
    """A step with whole tensors, on rank 0."""
    step = take_step(reference, evaluate)
    return step if reference.mesh.world.size == 1 else joined(_gather(step))


def _plainest(given: dict[str, Any], plan: Plan, mesh: parallel.Mesh) -> tuple | None:
    """The plan and the mesh to compare with: one process on rank 0, and nothing on the others.

    The bits of --bitwise do depend on --tp, --cp and --etp. With any of those, the plainest layout
    that keeps them is to have all ranks do data parallelism."""
    cfg = plan.cfg
    plain = {name: value for name, value in given.items() if name not in LAYOUT + EXECUTION}
    plain |= {name: getattr(cfg, name) for name in FLAGS} if cfg.bitwise else {}
    plain["device"] = cfg.device
    if cfg.bitwise and cfg.tp * cfg.cp * cfg.etp > 1:
        plan = resolve(plain, mesh.world.size)
        return plan, start_mesh(plan.cfg)
    return (resolve(plain, 1), parallel.Mesh(mesh.device)) if mesh.world.rank == 0 else None


def compare(argv: Sequence[str]) -> Comparison:
    """Run the comparison on every rank of the job; only rank 0 gets the details. It reports the
    first step that is wrong, as an error soon spreads to every parameter."""
    asked = parse_flags(argv)
    given = asked if asked.get("bitwise") else asked | {"dtype": "float64"}
    given["steps"] = max(_STEPS, given.get("steps", Config.steps))
    plan, mesh = trainers.join_ranks(given)
    trainer, plain = new_trainer(plan, mesh), _plainest(given, plan, mesh)
    reference, tolerance = plain and new_trainer(*plain), 0.0 if plan.cfg.bitwise else TOLERANCE
    found, calls, expected = Comparison(tolerance), [], list[Any]()

    with _scratch(plan, mesh) as saver:
        for step in range(1, _STEPS + 1):
            if last := step == _STEPS:
                info = same_run.describe(plan) | {"updates": trainer.optimizer.updates}
                info |= {"skips_in_a_row": trainer.skips, "stage": trainer.loader.order.stage}
                saver.emergency_save(trainer.state, trainer.boxes(once=True), info)
            with collectives.recording(trainer.pipeline) as record:
                mine = take_step(trainer, evaluate=last)
            calls.append(record)
            ranks = _gather(mine)
            expected = [*expected[:1], _step_of(reference, last) if reference else None]
            if ranks and not found.failure:
                found.add(step, expected[-1], ranks)
            # No resume is to blame for the first step, and so broken a layout may not even save.
            if step == 1 and _from_rank_0(found.failure):
                return found

        # The last step again, from the checkpoint: in this layout, and then in one process.
        held = loose_state(trainer)
        del trainer, reference
        resumed = new_trainer(plan, mesh, saver.out_dir)
        again = take_step(resumed, evaluate=True)
        lost = _gather(what_a_resume_lost(mine, held, again, loose_state(resumed), tolerance))
        del resumed
        if plain and (theirs := _step_of(new_trainer(plain[0], plain[1], saver.out_dir), True)):
            (resharded := Comparison(tolerance)).add(_STEPS, expected[-1], [theirs])
            if resharded.failure and not found.failure:
                lost.append(f"after resharding, {resharded.failure}")

    records = _gather(calls)
    hang = collectives.replay([[*itertools.chain(*steps)] for steps in records])
    failures = next(filter(None, lost), None), found.failure, hang
    found.failure = "\n".join(filter(None, failures)) or None
    found.bytes_per_step = collectives.bytes_by_axis([steps[1] for steps in records])
    if asked.get("dtype") == "bfloat16" and tolerance and not _from_rank_0(found.failure):
        plan = plan._replace(cfg=dataclasses.replace(plan.cfg, dtype="bfloat16"))
        if ranks := _gather(take_step(new_trainer(plan, mesh), evaluate=False)):
            found.add_bfloat16(expected[0], ranks, bool(plan.shape.n_expert))
    return found


def _show(found: Comparison) -> None:
    def cell(error: float) -> str:
        return f"{error:10.1e}{' !' if error > found.tolerance else '  '}"

    width = max(map(len, found.errors))
    print(f"{'relative error of':{width}}{'gradient':>10}  {'weight':>10}")
    for name, errors in found.errors.items():
        print(f"{name:{width}}{''.join(map(cell, errors))}".rstrip())
    if sizes := ", ".join(f"{axis} {size:,}" for axis, size in found.bytes_per_step.items()):
        print(
            f"\nbytes sent per step by all ranks{', in float64' * bool(found.tolerance)}: {sizes}"
        )
    if found.in_bfloat16:
        print(f"\n{found.in_bfloat16}")
    if not found.failure:
        to = found.tolerance or "the bit"
        rest = "and obey NCCL's rules" if sizes else "in one process: --all compares layouts"
        print(f"\nOK: {_STEPS} steps and a resume agree to {to}, {rest}")
    sys.stdout.flush()


def _verify(argv: list[str]) -> None:
    if "--all" in argv:
        return verify_all([word for word in argv if word != "--all"], compare)
    found = compare(argv)
    if found.errors and not (found.failure and multiprocessing.parent_process()):  # with --ranks
        _show(found)
    if failure := _from_rank_0(found.failure):  # torchrun ends rank 0 as soon as another rank fails
        raise RunError(failure)


def main() -> NoReturn:
    trainers.run(_verify, __doc__)
