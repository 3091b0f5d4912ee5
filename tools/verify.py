"""Prove that a layout gives the same run as one process, and would not hang on NCCL.

    torchrun --nproc-per-node 8 -m tools.verify --tp 2 --pp 2 --ep 2 --n-expert 4

It takes train.py's flags, runs a few real steps in float64 both ways, and compares every gradient
and every updated weight on every rank. It exits 1 if anything differs, and writes no files.
"""

import math
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import parallel
import train
from support import resume
from tools import _traffic

_STEPS, _TOLERANCE = 3, 1e-9
_LAYOUT = ("tp", "cp", "pp", "ep", "etp", "optimizer_instances", "shard_weights")
_EXECUTION = ("schedule", "virtual_stages", "micro_batch_size", "recompute", "compile")


class Report(NamedTuple):
    """What `compare` found. Only rank 0 has the details."""

    failure: str | None
    errors: dict[str, tuple[float, float]]  # by parameter: of the gradient, of the weight
    numbers: dict[str, float]  # errors of the loss, the gradient norm and the like
    bytes_per_step: dict[str, int]


class _Step(NamedTuple):
    metrics: dict[str, Any]
    grads: list[tuple[str, int, Tensor]]  # name, start in the flattened whole, values
    weights: list[tuple[str, int, Tensor]]


def _new_trainer(plan: train.Plan, mesh: parallel.Mesh) -> train.Trainer:
    trainer = train.Trainer(plan, mesh)
    trainer.n_val = min(trainer.n_val, plan.cfg.global_batch_size + 1)  # a last batch with padding
    readers = dist.group.WORLD if mesh.world.size > 1 else None
    with resume.source(plan.cfg, checkpoint.Checkpointer(plan.cfg.out_dir, readers)) as source:
        trainer.initialize(source)
    return trainer


def _observe_step(trainer: train.Trainer) -> _Step:
    """Take a step, and copy the gradients between their sum and their clipping."""
    grads: list[tuple[str, int, Tensor]] = []
    shares, run = trainer.data_parallel.shares, trainer.pipeline.run

    def run_and_look(*args: Any, **kwargs: Any) -> None:
        run(*args, **kwargs)
        grads.extend((s.shard.name, s.start, s.grad.cpu().clone()) for s in shares if len(s.grad))

    vars(trainer.pipeline)["run"] = run_and_look
    metrics, _ = trainer.step()
    del vars(trainer.pipeline)["run"]
    for bucket in trainer.data_parallel.buckets:
        bucket.wait()
    weights = []  # all that the rank stores, not just what it updates
    for shard in parallel.shards_of(trainer.model):
        values, where = shard.stored()
        if len(values):
            weights.append((shard.name, where.start, values.cpu().clone()))
    return _Step(metrics, grads, weights)


def _errors(expected: list[tuple], ranks: list[list[tuple]]) -> dict[str, float]:
    """For each parameter, the largest difference on any rank over the largest true value. It is
    infinite if a piece is on no rank."""
    wholes = {name: values for name, _, values in expected}
    # A gradient that is zero in theory is rounding noise in practice, and has no relative error.
    floor = 1e-6 * max(float(values.abs().max()) for values in wholes.values()) or 1.0
    errors = dict.fromkeys(wholes, 0.0)
    unseen = {name: whole.new_ones(len(whole), dtype=bool) for name, whole in wholes.items()}
    for name, start, values in (piece for pieces in ranks for piece in pieces):
        if name not in wholes or start + len(values) > len(wholes[name]):
            errors[name] = math.inf
            continue
        unseen[name][start : start + len(values)] = False
        difference = (values - wholes[name][start : start + len(values)]).abs().max()
        error = float(difference) / max(float(wholes[name].abs().max()), floor)
        errors[name] = max(errors[name], error if math.isfinite(error) else math.inf)
    return errors | {name: math.inf for name in wholes if unseen[name].any()}


def _relative(value: float, expected: float) -> float:
    error = abs(value - expected) / (abs(expected) or 1.0)
    return error if math.isfinite(error) else math.inf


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


def compare(argv: Sequence[str]) -> Report:
    """Run the comparison on every rank of the job. It stops at the first step that is wrong, as
    an error soon spreads to every parameter."""
    given = train.parse_flags(argv) | {"dtype": "float64"}
    given["steps"] = max(_STEPS, given.get("steps", train.Config.steps))
    with train.user_errors():
        plan = train.prepare(given, int(os.environ.get("WORLD_SIZE", 1)))
    if not dist.is_initialized():
        parallel.connect(timedelta(seconds=plan.cfg.timeout))
    mesh = train.start_mesh(plan.cfg)
    trainer, reference = _new_trainer(plan, mesh), None
    if mesh.world.rank == 0:
        plain = {name: value for name, value in given.items() if name not in _LAYOUT + _EXECUTION}
        reference = _new_trainer(train.prepare(plain, 1), parallel.Mesh(mesh.device))

    errors: dict[str, tuple[float, float]] = {}
    numbers: dict[str, float] = {}
    calls, failure = [], None
    for step in range(1, _STEPS + 1):
        with _traffic.recording(mesh) as training:
            mine = _observe_step(trainer)
        with _traffic.recording(mesh) as evaluating:
            if step == _STEPS:
                mine.metrics["val_loss"] = trainer.evaluate()
        calls += training + evaluating
        ranks = _gather(mine)
        if reference:
            expected = _observe_step(reference)
            if step == _STEPS:
                expected.metrics["val_loss"] = reference.evaluate()
            grads = _errors(expected.grads, [rank.grads for rank in ranks])
            weights = _errors(expected.weights, [rank.weights for rank in ranks])
            for name in weights:
                old = errors.get(name, (0.0, 0.0))
                errors[name] = max(old[0], grads.get(name, math.inf)), max(old[1], weights[name])
            for name in sorted(expected.metrics.keys() - {"step", "lr", "skipped"}):
                worst = max(_relative(r.metrics[name], expected.metrics[name]) for r in ranks)
                numbers[name] = max(numbers.get(name, 0.0), worst)
            suspects = [(f"the gradient of {name}", error) for name, error in grads.items()]
            suspects += [(f"the updated {name}", error) for name, error in weights.items()]
            wrong = [(what, e) for what, e in suspects + list(numbers.items()) if e > _TOLERANCE]
            if wrong:
                failure = f"{wrong[0][0]} is wrong at step {step}: relative error {wrong[0][1]:.1e}"
        if failure := _from_rank_0(failure):
            break

    records, last_step = _gather(calls), _gather(training)
    if reference:
        failure = "\n".join(filter(None, [failure, _traffic.replay(records)])) or None
    traffic = _traffic.bytes_by_axis(last_step) if reference else {}
    return Report(_from_rank_0(failure), errors, numbers, traffic)


def _show(report: Report) -> None:
    def cell(error: float) -> str:
        return f"{error:10.1e}{' !' if error > _TOLERANCE else '  '}"

    width = max(map(len, [*report.errors, *report.numbers]))
    print(f"{'relative error of':{width}}{'gradient':>10}  {'weight':>10}")
    for name, (grad, weight) in report.errors.items():
        print(f"{name:{width}}{cell(grad)}{cell(weight)}".rstrip())
    for name, error in report.numbers.items():
        print(f"{name:{width}}{cell(error)}".rstrip())
    if report.bytes_per_step:
        sizes = ", ".join(f"{axis} {size:,}" for axis, size in report.bytes_per_step.items())
        print(f"\nbytes sent per step by all ranks, in float64: {sizes}")
    if not report.failure:
        print(f"\nOK: {_STEPS} steps equal one process to {_TOLERANCE}, and obey NCCL's rules")
    sys.stdout.flush()


@record
def _verify() -> None:
    with train.one_line_errors():
        report = compare(sys.argv[1:])
        if report.errors:
            _show(report)
        _from_rank_0(None)  # torchrun ends rank 0 as soon as another rank fails
        if report.failure:
            raise train.RunError(report.failure)


def main() -> NoReturn:
    train.run_and_exit(_verify)


if __name__ == "__main__":
    main()
