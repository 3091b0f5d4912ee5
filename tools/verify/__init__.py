"""Prove that a layout gives the same run as one process, and that a resume does not change it.

    python -m tools.verify --all                  after an edit: layouts that cover every technique
    torchrun --nproc-per-node 8 -m tools.verify --tp 2 --pp 2 --ep 2 --n-expert 4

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
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import parallel
import train
from support import RunError, one_line_errors, run_record
from support.bitwise import FLAGS
from support.config import Config, parse_flags
from support.devices import all_ranks, start_mesh
from support.run_record import Plan, resolve
from tools._common import cli, collectives, loading
from tools.verify._all import LAYOUT, verify_all
from tools.verify._comparison import TOLERANCE, Comparison, judge_bfloat16, what_a_resume_lost
from tools.verify._steps import Step, evaluated, joined, loose_state, new_trainer, take_step

_STEPS = 3
_EXECUTION = ("schedule", "virtual_stages", "micro_batch_size", "recompute", "compile")


class Report(NamedTuple):
    """What `compare` found. Only rank 0 has the details."""

    failure: str | None
    errors: dict[str, tuple[float, float]]  # by parameter: of the gradient, of the weight
    numbers: dict[str, float]  # errors of the loss, the gradient norm and the like
    bytes_per_step: dict[str, int]
    bfloat16: str | None = None  # the worst error of the comparison in bfloat16, if there was one
    tolerance: float = TOLERANCE


def _gather(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.gather_object(value, values if dist.get_rank() == 0 else None)
    return values


def _from_rank_0(value: Any) -> Any:
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


@contextlib.contextmanager
def _scratch(plan: Plan, mesh: parallel.Mesh) -> Iterator[checkpoint.Checkpointer]:
    """A saver in a temporary folder. Several nodes share only the file system of --out-dir."""
    shared = None
    if int(os.environ.get("LOCAL_WORLD_SIZE", mesh.world.size)) < mesh.world.size:
        shared = next(path for path in Path(plan.cfg.out_dir).absolute().parents if path.exists())
    with contextlib.ExitStack() as cleanup:
        folder = None
        if mesh.world.rank == 0:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=shared))
        yield checkpoint.Checkpointer(Path(_from_rank_0(folder)), all_ranks(mesh))


def _step_of(reference: train.Trainer, evaluate: bool) -> Step | None:
    """A step with whole tensors, on rank 0."""
    step = take_step(reference)
    step = evaluated(step, reference) if evaluate else step
    if reference.mesh.world.size == 1:
        return step
    ranks = _gather(step)
    return joined(ranks) if reference.mesh.world.rank == 0 else None


def _plainest(
    given: dict[str, Any], plan: Plan, mesh: parallel.Mesh
) -> tuple[Plan, parallel.Mesh] | None:
    """The plan and the mesh to compare with: one process on rank 0, and nothing on the others.

    The bits of --bitwise do depend on --tp, --cp and --etp. With any of those, the plainest layout
    that keeps them is to have all ranks do data parallelism."""
    cfg = plan.cfg
    plain = {name: value for name, value in given.items() if name not in LAYOUT + _EXECUTION}
    plain |= {name: getattr(cfg, name) for name in FLAGS} if cfg.bitwise else {}
    plain["device"] = cfg.device
    if cfg.bitwise and cfg.tp * cfg.cp * cfg.etp > 1:
        plan = resolve(plain, mesh.world.size)
        return plan, start_mesh(plan.cfg)
    return (resolve(plain, 1), parallel.Mesh(mesh.device)) if mesh.world.rank == 0 else None


def compare(argv: Sequence[str]) -> Report:
    """Run the comparison on every rank of the job. It reports the first step that is wrong, as an
    error soon spreads to every parameter."""
    asked = parse_flags(argv)
    bitwise = asked.get("bitwise", False)
    given = asked if bitwise else asked | {"dtype": "float64"}
    given["steps"] = max(_STEPS, given.get("steps", Config.steps))
    plan, mesh = loading.join_ranks(given)
    trainer, reference = new_trainer(plan, mesh), None
    plain_layout = _plainest(given, plan, mesh)
    if plain_layout:
        reference = new_trainer(*plain_layout)

    tolerance = 0.0 if bitwise else TOLERANCE
    found, calls = Comparison(tolerance), []
    first: Any = None
    failures: list[str | None] = []
    with _scratch(plan, mesh) as saver:
        for step in range(1, _STEPS + 1):
            last = step == _STEPS
            if last:
                info = run_record.describe(trainer, plan.data, {})
                saver.emergency_save(trainer.state, trainer.boxes(once=True), info)
            with collectives.recording() as training:
                mine = take_step(trainer)
            with collectives.recording() as evaluating:
                mine = evaluated(mine, trainer) if last else mine
            calls += training + evaluating
            ranks = _gather(mine)
            if reference:
                expected = _step_of(reference, last)
                first = expected if step == 1 else first
                if expected and not found.failure:
                    found.add(step, expected, ranks)
            # No resume is to blame for the first step, and so broken a layout may not even save.
            if step == 1 and _from_rank_0(found.failure):
                return Report(
                    _from_rank_0(found.failure), found.errors, found.numbers, {}, None, tolerance
                )

        # The last step again, from the checkpoint: in this layout, and then in one process.
        held = loose_state(trainer)
        del trainer, reference
        resumed = new_trainer(plan, mesh, saver.out_dir)
        again = evaluated(take_step(resumed), resumed)
        failures += _gather(what_a_resume_lost(mine, held, again, loose_state(resumed), tolerance))
        del resumed
        if plain_layout:
            resumed = new_trainer(*plain_layout, saver.out_dir)
            resharded, theirs = Comparison(tolerance), _step_of(resumed, True)
            if theirs and expected and not found.failure:
                resharded.add(_STEPS, expected, [theirs])
                failures.append(resharded.failure and f"after resharding, {resharded.failure}")
        _from_rank_0(None)  # the folder stays until all have read it

    records, last_step, traffic = _gather(calls), _gather(training), {}
    failures = [next(filter(None, failures), None), found.failure]
    if mesh.world.rank == 0:
        failures.append(collectives.replay(records))
        traffic = collectives.bytes_by_axis(last_step)
    failure, rounded = _from_rank_0("\n".join(filter(None, failures)) or None), None
    if asked.get("dtype") == "bfloat16" and not bitwise and not failure:
        plan = plan._replace(cfg=dataclasses.replace(plan.cfg, dtype="bfloat16"))
        ranks = _gather(take_step(new_trainer(plan, mesh)))
        if mesh.world.rank == 0:
            rounded, failure = judge_bfloat16(first, ranks, bool(plan.shape.n_expert))
    return Report(_from_rank_0(failure), found.errors, found.numbers, traffic, rounded, tolerance)


def _show(report: Report) -> None:
    def cell(error: float) -> str:
        return f"{error:10.1e}{' !' if error > report.tolerance else '  '}"

    width = max(map(len, [*report.errors, *report.numbers]))
    print(f"{'relative error of':{width}}{'gradient':>10}  {'weight':>10}")
    for name, (grad, weight) in report.errors.items():
        print(f"{name:{width}}{cell(grad)}{cell(weight)}".rstrip())
    for name, error in report.numbers.items():
        print(f"{name:{width}}{cell(error)}".rstrip())
    if report.bytes_per_step:
        sizes = ", ".join(f"{axis} {size:,}" for axis, size in report.bytes_per_step.items())
        dtype = ", in float64" if report.tolerance else ""
        print(f"\nbytes sent per step by all ranks{dtype}: {sizes}")
    if report.bfloat16:
        print(f"\n{report.bfloat16}")
    if not report.failure:
        to = report.tolerance or "the bit"
        print(f"\nOK: {_STEPS} steps and a resume agree to {to}, and obey NCCL's rules")
    sys.stdout.flush()


@record
def _verify() -> None:
    with one_line_errors():
        report = compare(sys.argv[1:])
        if report.errors:
            _show(report)
        _from_rank_0(None)  # torchrun ends rank 0 as soon as another rank fails
        if report.failure:
            raise RunError(report.failure)


def main() -> NoReturn:
    argv = sys.argv[1:]
    if {"-h", "--help"} & set(argv):
        print(__doc__, "The rest is train.py's help.\n", sep="\n")
    if "--all" in argv:
        cli.run(lambda: verify_all([word for word in argv if word != "--all"], compare))
    cli.run(_verify)
