"""Whether a launch may start, with which settings, and from which checkpoint."""

import contextlib
from typing import NamedTuple

import checkpoint
from checkpoint import Checkpoint, Json, Manifest, Ranks
from support import compiling, keeping, launches, parents, pruning, same_run, status
from support.errors import UsageError, on_every_rank, on_rank_0, require_same
from support.keeping import Request
from support.manifests import new_origin, origin_of
from support.run_folder import RunFolder
from support.settings import Plan, make_plan


class Start(NamedTuple):
    """What an admitted launch starts with."""

    plan: Plan
    request: Request
    about: Manifest  # what its checkpoints will say of the run
    newest: Checkpoint | None  # the run's own, which it goes on from
    parent: Checkpoint | None  # that of --init-from or --branch-from, if the run has none yet
    last: Json | None  # the line of the launch before it
    finished_at: int | None  # the step at which status.json says that the run has finished

    @property
    def old(self) -> Manifest | None:
        """The manifest of the run that goes on: this one, or its trunk."""
        if self.newest:
            return self.newest.manifest
        return self.parent.manifest if self.parent and self.plan.cfg.branch_from else None


def admit(
    flags: Json,
    folder: RunFolder,
    newest: Checkpoint | None,
    ranks: Ranks,
    held: contextlib.ExitStack,
) -> Start:
    """Decide how the launch starts, or refuse it. All ranks call this together, and all get the
    same answer or the same refusal. The parent checkpoint is safe from its own run's pruning until
    `held` is closed."""
    last, finished_at = on_rank_0(ranks, lambda: _read_records(folder, newest))
    told = keeping.after_launch(Request.of(flags), last, has_saved=newest is not None)
    parent = None
    if newest is None:
        parent = _open_parent(told.settings, last, ranks, held)
    request = keeping.after_trunk(told, parent)

    plan = on_every_rank(ranks, lambda: make_plan(request, ranks.size, newest, parent))
    if plan.cfg.compile:
        on_every_rank(ranks, lambda: compiling.check_compiler(plan.cfg))
    about = same_run.agree_on(plan, ranks)
    about["given"] = sorted(request.given)
    if newest and last:
        finished = _finished_with(newest, last, finished_at)
        on_every_rank(ranks, lambda: same_run.check_resume(newest, about, flags, finished))
        about["origin"] = origin_of(newest.manifest)
    elif parent:
        if plan.cfg.branch_from:
            on_every_rank(ranks, lambda: same_run.check_branch(parent, about, told.given))
        about["origin"] = new_origin(plan.cfg, parent.manifest)
    return Start(plan, request, about, newest, parent, last, finished_at)


def _read_records(folder: RunFolder, newest: Checkpoint | None) -> tuple[Json | None, int | None]:
    """The run's last launch, and the step at which it has finished."""
    report = status.read(folder)
    last = launches.last(folder.path)
    if last is None:
        last = launches.first_line(newest.manifest if newest else None, report)
    if newest is None:  # the run starts from nothing, which wipes its logs
        pruning.check_none_is_missing(folder, report)
        # With no record of an earlier launch, a metrics.jsonl here is not this run's to wipe.
        is_new = last is None and "launch" not in report
        if is_new and checkpoint.exists(folder.path / "metrics.jsonl"):
            raise UsageError(f"{folder.name} has another's metrics.jsonl: use a new --out-dir")
    finished_at = report.get("step") if report.get("state") == "finished" else None
    return last, finished_at


def _open_parent(
    settings: Json, last: Json | None, ranks: Ranks, held: contextlib.ExitStack
) -> Checkpoint | None:
    """The checkpoint that --init-from or --branch-from names, if any. `held` keeps it locked."""
    problem = "--init-from or --branch-from is not as on rank 0: give all nodes the same flags"
    require_same(ranks, ("init_from" in settings, "branch_from" in settings), problem)
    named = parents.named_by(settings)
    if named is None:
        return None
    earlier = last.get("parent") if last else None
    return held.enter_context(parents.reading(named, ranks, earlier))


def _finished_with(newest: Checkpoint, last: Json, finished_at: int | None) -> Json | None:
    """The settings with which the run has reached its end, if it has."""
    if finished_at == last["settings"]["steps"]:  # its last checkpoint may be damaged since
        return last["settings"]
    settings = newest.manifest["config"]
    return settings if newest.state.step >= settings["steps"] else None
