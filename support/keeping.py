"""What a launch keeps of earlier settings: those of its run's last launch, or of its trunk."""

from typing import NamedTuple

from checkpoint import Checkpoint, Json
from support import bitwise, launches
from support.config import (
    FIELDS,
    FOLLOWERS,
    OF_A_LAUNCH,
    PARENTS,
    SHAPE,
    dashed,
    mix_entries,
    override,
)
from support.errors import UsageError


class Request(NamedTuple):
    """What a launch has been told, by its own flags and through the launches before it."""

    settings: Json  # those that are not left to their defaults
    given: frozenset[str]  # the flags that the user has ever given to this run
    threads: int | None = None  # of a --bitwise run

    @classmethod
    def of(cls, flags: Json) -> "Request":
        return cls(flags, frozenset(flags))


def after_launch(request: Request, last: Json | None, has_saved: bool) -> Request:
    """The request, completed from the `last` line of launches.jsonl."""
    if last is None:
        return request
    if has_saved:
        _check_flags_exist(last, "go on with --branch-from in a new --out-dir")
        return _keep(request, last, _of_a_saved_run(last))

    # With nothing saved the run starts again, so defaults follow their flags as they did at first.
    if request.settings.keys() & {"data", "mix"}:  # a whole command, which means what it says
        return request
    _check_flags_exist(last, "give the whole command again, with its --data")
    names = {*last["given"], "dtype"}
    if request.settings.keys() & PARENTS:  # a new parent takes the place of the earlier one
        names -= {*PARENTS}
    return _keep(request, last, names)


def after_trunk(request: Request, trunk: Checkpoint | None) -> Request:
    """The request of a branch that has no checkpoint of its own, completed from its trunk's."""
    if trunk is None or "branch_from" not in request.settings:
        return request
    line = launches.line_of(trunk.manifest)
    names = _of_a_saved_run(line) - {*PARENTS}
    old, new = _sources(line["settings"]), _sources(request.settings)
    if new and old.isdisjoint(new):  # these flags described the old data
        names -= {"val_data", "token_dtype"}
    return _keep(request, line, names)


def _of_a_saved_run(line: Json) -> set[str]:
    """The settings that stay as they were. The model's shape comes from the checkpoint."""
    # A default that follows another flag, as --min-lr does --lr, is worked out again.
    following = {*FOLLOWERS} - {*line["given"]}
    return FIELDS.keys() - {*SHAPE} - following


def _keep(request: Request, line: Json, names: set[str]) -> Request:
    """Add the named settings from a launch's line to the request, except those that apply only to a
    single launch. The request's own settings take precedence."""
    earlier = line["settings"]
    not_kept = OF_A_LAUNCH
    if earlier.get("bitwise") and request.settings.get("bitwise", True):
        not_kept = not_kept - {*bitwise.FLAGS}  # the bits depend on these, so they have to stay
    names = names & (FIELDS.keys() - not_kept)
    kept = {name: earlier[name] for name in names if name in earlier}
    kept = {name: value for name, value in kept.items() if value is not None}

    asked = dict(request.settings)
    if asked.get("dtype") == "auto":  # that leaves the choice to us, and we have made it
        del asked["dtype"]
    given = request.given | {name for name in line["given"] if name in FIELDS}
    threads = request.threads or line.get("bitwise", {}).get("threads")
    return Request(override(kept, asked), given, threads)


def _sources(settings: Json) -> set[str]:
    """The paths that --data or --mix names."""
    if settings.get("mix"):
        return {entry.rpartition("=")[0] for entry in mix_entries(settings["mix"])}
    return {settings["data"]} if settings.get("data") else set()


def _check_flags_exist(line: Json, remedy: str) -> None:
    """Refuse a run that uses a flag which Config no longer has. A flag that the user added to the
    code may have gone with a `git checkout`."""
    for name in line["given"]:
        if name not in FIELDS and line["settings"].get(name):
            raise UsageError(
                f"the run uses {dashed(name)}, which support/config.py no longer has: put that "
                f"edit back, or {remedy}"
            )
