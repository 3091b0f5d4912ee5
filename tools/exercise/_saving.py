"""The cases of checkpoints: the commit, resharding, and the emergency save."""

import contextlib
import math
import random
import signal
import tempfile
import time
import tracemalloc
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

import checkpoint
from checkpoint import Box, Checkpointer, CheckpointError, Manifest, Ranks, TrainState
from parallel import Group
from tools.exercise import _power_cuts
from tools.exercise._judging import Wrong, budget, case, expect, state, trying


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=state.folder))


# --- The commit ----------------------------------------------------------------------------------

_ATTACHMENTS = {"notes.txt": b"hi", "more.txt": b"ho"}


def _what_is_wrong(out: Path, is_due: bool, attachments: checkpoint.Files) -> str:
    """With a run's folder, in which the checkpoint may or may not have come to exist."""
    paths = checkpoint.newest_first(out)
    if not paths:
        return "no checkpoint in out/, although the function has returned" if is_due else ""
    try:
        manifest = checkpoint.verify(paths[0])
    except CheckpointError as error:
        return f"{paths[0].name}, but {error.args[0].replace(f'{paths[0]}/', '')}"
    if manifest["format"] != checkpoint.FORMAT:
        return "a manifest whose format is not FORMAT"
    if manifest["files"].keys() != {"rank_00000.bin", *(attachments or {})}:
        return f"a manifest that lists the files {list(manifest['files'])}"
    return ""


def _commit(attachments: checkpoint.Files) -> list[_power_cuts.Moment]:
    trying(f"The first checkpoint of the run in out/, for which `attachments` is {attachments}.")
    out = _new_folder().rename(state.folder / "out")
    with _power_cuts.watching(out) as moments:
        checkpoint.write(out, [[Box("model.x", (4,), 0, torch.ones(4))]], {}, attachments)
    if problem := _what_is_wrong(out, True, attachments):
        raise Wrong(f"Even without a power cut, the disk has {problem}.")
    return moments


@case("commit", 1)
def check_no_attachments(_: Group) -> None:
    _commit(None)


@case("commit", 1)
def check_attachments(_: Group) -> None:
    moments = _commit(_ATTACHMENTS)
    n_syncs = sum(moment.is_sync for moment in moments) - 1  # the first is of the rank's file
    budget("syncs", n_syncs, 8, "Each one waits for the disk. Sync a thing only once.")


@case("commit", 1)
def check_power_cuts(_: Group) -> None:
    moments = _commit(_ATTACHMENTS)
    calls = ""
    for moment in moments:
        for outcome in moment.survivors():
            disk = _power_cuts.restore(outcome, _new_folder())
            if problem := _what_is_wrong(disk, moment is moments[-1], _ATTACHMENTS):
                raise Wrong(f"The power fails after{calls}\nThe disk may then have {problem}.")
        calls += f"\n    {moment.call}"


# --- Resharding ----------------------------------------------------------------------------------


def _stored(whole: Tensor, edges: list[int]) -> tuple[Path, Manifest]:
    """A checkpoint with a file for each piece, the last first. In each, another tensor leads."""
    files: list[list[Box]] = []
    for number, (start, stop) in enumerate(pairwise(edges)):
        other = Box(f"model.other{number}", (2,), 0, -whole.new_ones(2))
        piece = Box("model.x", tuple(whole.shape), start, whole.flatten()[start:stop])
        files.insert(0, [other, piece])
    out = _new_folder()
    checkpoint.write(out, files, {})
    path = checkpoint.newest_first(out)[0]
    return path, checkpoint.read_manifest(path)


def _try_load(edges: list[int], start: int, stop: int, dtype: torch.dtype = torch.float32) -> None:
    trying(
        f"A tensor of {dtype} was saved in pieces with the edges {edges}, and each value is its "
        f"own place. This rank wants [{start}, {stop})."
    )
    whole = torch.arange(edges[-1], dtype=dtype).view(2, -1)
    first = torch.full([stop - start], -9, dtype=torch.float64)
    second = whole.new_zeros(1)
    boxes = [Box("model.x", tuple(whole.shape), start, first), Box("model.other0", (2,), 1, second)]
    checkpoint.load(*_stored(whole, edges), boxes)
    advice = "(The box began full of -9, and the tensor before this one in the file is all -1.)"
    expect("The box", first, whole.flatten()[start:stop], advice)
    expect("A second box of the same call", second, -torch.ones(1))


@case("resharding", 1)
def check_one_file(_: Group) -> None:
    for start, stop in (0, 4), (1, 3), (2, 2):
        _try_load([0, 4], start, stop)


@case("resharding", 1)
def check_several_files(_: Group) -> None:
    rng = random.Random(0)
    for size in range(6, 46, 2):
        cuts = sorted(rng.sample(range(1, size), rng.randint(1, 4)))
        start, stop = sorted(rng.sample(range(size + 1), 2))
        dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16])
        _try_load([0, *cuts, size], start, stop, dtype)


@case("resharding", 1)
def check_reading_little(_: Group) -> None:
    trying("This rank wants 1,000 float32 numbers of a million.")
    path, manifest = _stored(torch.zeros(10**6), [0, 10**6])
    tracemalloc.start()
    checkpoint.load(path, manifest, [Box("model.x", (10**6,), 500_000, torch.empty(1000))])
    peak = tracemalloc.get_traced_memory()[1]
    advice = "Read only the overlap, or every rank of a large run reads the whole model."
    budget("bytes in memory to load 4,000", peak, 100_000, advice)


@case("resharding", 1)
def check_refusals(_: Group) -> None:
    path, manifest = _stored(torch.zeros(6), [0, 2, 4, 6])
    del manifest["tensors"]["model.x"]["boxes"][1]
    for name, shape in ("model.x", (6,)), ("model.other0", (1, 2)), ("model.y", (8,)):
        trying(f"model.x lacks its middle, and model.other0 is (2,). We want {name} as {shape}.")
        with contextlib.suppress(CheckpointError):
            checkpoint.load(path, manifest, [Box(name, shape, 0, torch.empty(shape).view(-1))])
            raise Wrong("Expected a CheckpointError, or the run goes on with made-up numbers.")


# --- The emergency save --------------------------------------------------------------------------


@case("emergency", 3)
def check_vote(me: Group) -> None:
    for answers, wanted in ([me.rank == 1], [True]), ([False, me.rank < 2], [False, True]):
        trying(f"A vote in which this rank answers {answers}.")
        got = Ranks(me.handle).vote(*answers)
        if not isinstance(got, list) or got != wanted or type(got[0]) is not bool:
            raise Wrong(
                f"It should get the list of bools {wanted}, and got {got}.\n"
                "Every rank has to join the sum, or one stops alone."
            )


@case("emergency", 1)
def check_declare(_: Group) -> None:
    emergency = checkpoint.Emergency()
    if emergency.reason is not None or emergency.deadline != math.inf:
        raise Wrong("A new Emergency's `reason` should be None, and its `deadline` math.inf.")
    emergency.declare("the first")
    emergency.declare("the second")
    if emergency.reason != "the first":
        raise Wrong(f"`reason` is {emergency.reason!r}, and should be the first reason declared.")


def _send_sigterm() -> None:
    if not callable(signal.getsignal(signal.SIGTERM)):
        raise Wrong("SIGTERM has no handler, so it would kill the rank.")
    too_soon = Wrong("The handler saves. The step is half done, and no other rank has been told.")
    try:
        with mock.patch.object(Checkpointer, "save", side_effect=too_soon):
            signal.raise_signal(signal.SIGTERM)
    except (SystemExit, KeyboardInterrupt):
        raise Wrong("The handler ends the rank, and the others wait for it.") from None


@case("emergency", 3)
def check_signal(me: Group) -> None:
    trying("Rank 1 alone gets SIGTERM, in the middle of step 3.")
    emergency = checkpoint.Emergency()
    saver = Checkpointer(state.folder, Ranks(me.handle))
    step = 0
    while step < 6 and not saver.ranks.vote(emergency.is_declared())[0]:
        step += 1
        if me.rank == 1 and step == 3:
            _send_sigterm()
    if step != 3:
        raise Wrong(f"The loop should end after step 3, and ended after {step}.")


def _try_saves(me: Group, periodic: int | None, failing: str = "") -> None:
    """An emergency save of step 4, while the periodic save of some step may be under way."""
    saver = Checkpointer(state.folder, Ranks(me.handle), warn=lambda _: None)
    boxes = [Box("model.x", (me.size,), me.rank, torch.ones(1))]
    real_commit = checkpoint._commit
    committed = []

    def slow_commit(draft: Path, final: Path, manifest: Manifest, files: checkpoint.Files) -> None:
        time.sleep(0.2)
        if manifest["kind"] == failing:
            raise CheckpointError(f"the disk was full at the {failing} save")
        committed.append(final)
        if not final.exists():
            real_commit(draft, final, manifest, files)

    with mock.patch.object(checkpoint, "_commit", slow_commit):
        if periodic:
            saver.save(TrainState(periodic), boxes, {"kind": "periodic"})
        saver.emergency_save(TrainState(4), boxes, {"kind": "last"})
    newest = checkpoint.latest(state.folder)
    if not newest or checkpoint.read_state(newest).step != 4:
        raise Wrong("It returned without the checkpoint or an error. The process would end now.")
    if committed.count(newest) > 1:
        raise Wrong("It saved that step a second time, and a scheduler gives little time.")


@case("emergency", 2)
def check_the_last_save(me: Group) -> None:
    trying("emergency_save is called after step 4, while the save of step 3 is under way.")
    _try_saves(me, periodic=3)


@case("emergency", 2)
def check_no_second_save(me: Group) -> None:
    trying("emergency_save is called while a periodic save of the same step is under way.")
    _try_saves(me, periodic=4)


@case("emergency", 2)
def check_after_a_failed_save(me: Group) -> None:
    trying("A periodic save of the same step fails, and the disk has room again afterwards.")
    try:
        _try_saves(me, periodic=4, failing="periodic")
    except CheckpointError:
        raise Wrong("It raised the earlier save's error, and so lost the checkpoint.") from None


@case("emergency", 2)
def check_a_failed_last_save(me: Group) -> None:
    trying("The disk is full at the last save, whose CheckpointError has to be raised.")
    with contextlib.suppress(CheckpointError):
        _try_saves(me, periodic=None, failing="last")
