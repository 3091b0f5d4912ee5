"""The checks of checkpoints: the commit, resharding, and the emergency save."""

import itertools
import random
import signal
import tempfile
import time
import tracemalloc
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import checkpoint
import train
from checkpoint import Box, CheckpointError
from parallel import Group
from tools.exercise import _power_cuts
from tools.exercise._judging import Wrong, budget, expect, state, trying
from tools.exercise._steps import new_trainer


def _what_is_wrong(out: Path, is_due: bool) -> str | None:
    """With a run's folder, in which the checkpoint may or may not have come to exist."""
    for path in checkpoint.newest_first(out):
        try:
            checkpoint.verify(path)
        except CheckpointError as error:
            return f"{path.name}, but {error.args[0].replace(f'{path}/', '')}"
        names = checkpoint.read_manifest(path)["files"]
        return None if "notes.txt" in names else "a manifest that does not list notes.txt"
    left = [f"{path.relative_to(out)}/" for path in out.rglob("*") if path.is_dir()] or "nothing"
    return f"{left} in out/, although the function has returned" if is_due else None


def check_commit(_: Group) -> Iterator[str]:
    (out := state.folder / "out").mkdir()
    trying("The first checkpoint of the run in out/, with the attachment notes.txt.")
    with _power_cuts.watching(out) as moments:
        checkpoint.write(out, [[Box("model.x", (4,), 0, torch.ones(4))]], {}, {"notes.txt": b"hi"})
    if problem := _what_is_wrong(out, is_due=True):
        raise Wrong(f"Even without a power cut, the disk has {problem}.")
    for number, moment in enumerate(moments):
        for outcome in moment.survivors():
            disk = _power_cuts.restore(outcome, Path(tempfile.mkdtemp(dir=state.folder)))
            if problem := _what_is_wrong(disk, is_due=moment is moments[-1]):
                calls = "".join(f"\n    {earlier.call}" for earlier in moments[:number])
                raise Wrong(f"The power fails after{calls}\nThe disk may then have {problem}.")
    n_outcomes = sum(len({*moment.survivors()}) for moment in moments)
    yield f"power cuts: at {len(moments)} moments, and all {n_outcomes} outcomes are all or nothing"
    trying("Another checkpoint, for which `attachments` is None.")
    checkpoint.write(state.folder / "other", [[Box("model.x", (4,), 0, torch.ones(4))]], {})
    syncs = sum("sync" in moment.call for moment in moments)
    yield budget("syncs", syncs, 8, "Each one waits for the disk. Sync a thing only once.")


def _stored(whole: torch.Tensor, edges: list[int]) -> tuple[Path, Any]:
    """A checkpoint with a file for each piece, in which another tensor comes first."""
    out, shape = Path(tempfile.mkdtemp(dir=state.folder)), tuple(whole.shape)
    files = [[Box("model.x", shape, a, whole.flatten()[a:b])] for a, b in itertools.pairwise(edges)]
    for number, boxes in enumerate(files):
        boxes.insert(0, Box(f"model.other{number}", (2,), 0, -torch.ones(2, dtype=whole.dtype)))
    checkpoint.write(out, files[::-1], {})
    path = checkpoint.newest_first(out)[0]
    return path, checkpoint.read_manifest(path)


def check_resharding(_: Group) -> Iterator[str]:
    rng = random.Random(0)
    cases = [([0, 4], 0, 4), ([0, 4], 1, 3), ([0, 2, 4], 1, 4), ([0, 2, 4], 2, 4)]
    for size in range(6, 46, 2):
        edges = [0, *sorted(rng.sample(range(1, size), rng.randint(0, 4))), size]
        cases.append((edges, *sorted(rng.sample(range(size + 1), 2))))  # type: ignore[arg-type]
    for number, (edges, start, stop) in enumerate(cases):
        dtype = (torch.float32, torch.float64, torch.bfloat16)[number % 3]
        whole = torch.arange(edges[-1], dtype=dtype).view(2, -1)
        saved = f"A tensor of {dtype} was saved in pieces with the edges {edges}"
        trying(f"{saved}, and each value is its own place. This rank wants [{start}, {stop}).")
        unfilled = torch.full([stop - start], -9, dtype=torch.float64)
        boxes = [Box("model.x", tuple(whole.shape), start, unfilled)]
        boxes.append(Box("model.other0", (2,), 1, torch.zeros(1, dtype=dtype)))
        checkpoint.load(*_stored(whole, edges), boxes)
        advice = "(The box began full of -9, and the tensor before this one in the file is all -1.)"
        expect("The box", boxes[0].data, whole.flatten()[start:stop], advice)
        expect("A second box of the same call", boxes[1].data, -torch.ones(1))
    yield f"cuts: all {len(cases)} load rightly"

    path, manifest = _stored(torch.zeros(1 << 20), [0, 1 << 19, 1 << 20])
    trying("This rank wants 1,000 float32 numbers of a million.")
    tracemalloc.start()
    checkpoint.load(path, manifest, [Box("model.x", (1 << 20,), 5, torch.empty(1000))])
    advice = "Read only the overlap, or every rank of a large run reads the whole model."
    yield budget("bytes in memory to load 4,000", tracemalloc.get_traced_memory()[1], 1e5, advice)
    manifest["tensors"]["model.x"]["boxes"].pop()
    for name, shape in ("model.x", (1 << 20,)), ("model.other0", (1, 2)), ("model.y", (8,)):
        trying(f"There is half of model.x, and model.other0 is (2,). We want {name} as {shape}.")
        try:
            checkpoint.load(path, manifest, [Box(name, shape, 0, torch.empty(shape).view(-1))])
        except CheckpointError:
            continue
        raise Wrong("Expected a CheckpointError. Without one the run goes on with made-up numbers.")


def _check_vote(ranks: checkpoint.Ranks) -> None:
    for answers, wanted in ([ranks.rank == 1], [True]), ([False, True, ranks.rank < 2], [0, 1, 1]):
        trying("A vote in which only rank 1 says yes." if len(answers) == 1 else "Three questions.")
        if (got := ranks.vote(*answers)) != wanted:
            problem = f"It answered {answers}, should get {[*map(bool, wanted)]}, and got {got}"
            raise Wrong(f"{problem}.\nEvery rank has to join the sum, or one stops alone.")


def check_emergency(me: Group) -> Iterator[str]:
    _check_vote(checkpoint.Ranks(dist.group.WORLD))
    trainer, emergency = new_trainer("--steps 6 --eval-every 0"), checkpoint.Emergency()
    saver = checkpoint.Checkpointer(state.folder, checkpoint.Ranks(dist.new_group()), warn=len)  # type: ignore[arg-type]
    saver.before_commit = commit = mock.Mock(side_effect=lambda: time.sleep(0.2))  # a slow disk
    trying("Rank 1 alone gets SIGTERM, in the middle of step 3.")
    if not callable(signal.getsignal(signal.SIGTERM)):
        raise Wrong("SIGTERM has no handler, so it would kill the rank.")

    def too_soon(*_: Any) -> None:
        raise Wrong("The handler saves. The step is half done, and no other rank has been told.")

    def interrupt(*_: Any) -> None:
        if (me.rank, trainer.state.step) == (1, 2):
            vars(saver)["save"] = too_soon
            try:
                signal.raise_signal(signal.SIGTERM)
            except (SystemExit, KeyboardInterrupt):
                raise Wrong("The handler ends the rank, and the others wait for it.") from None
            del vars(saver)["save"]
            emergency.declare("another reason")

    trainer.model.layers[1].register_forward_pre_hook(interrupt)
    plan = trainer.cfg, trainer.model.cfg, None
    job: Any = types.SimpleNamespace(plan=plan, log=lambda *_: None, saver=saver)
    job.checkpoint_of = lambda trainer: (trainer.boxes(once=True), {})
    train.loop(trainer, job, emergency, evaluate_first=False)
    if trainer.state.step != 3:
        raise Wrong(f"The loop should end after step 3, and ended after {trainer.state.step}.")
    if emergency.reason == "another reason":
        raise Wrong("A second call of declare has replaced the first reason.")
    for step, when in (3, "with no save"), (4, "while a periodic save of that step is"):
        trying(f"emergency_save is called after step {step}, {when} under way.")
        trainer.state.step = step
        if step == 4:
            saver.save(trainer.state, *job.checkpoint_of(trainer))
        saver.emergency_save(trainer.state, *job.checkpoint_of(trainer))
        if not (path := checkpoint.latest(state.folder)) or int(path.name[5:]) != step:
            raise Wrong("It returned before the checkpoint was there. The process would end now.")
    if commit.call_count > 2:
        raise Wrong("It saved that step a second time, and a scheduler gives little time.")
    yield f"a signal to one rank: all {me.size} stop after step 3, and it is saved"

    def full_disk() -> None:
        raise CheckpointError("the disk is full")

    trying("The disk is full at the last save.")
    trainer.state.step, saver.before_commit = 5, full_disk
    try:
        saver.emergency_save(trainer.state, *job.checkpoint_of(trainer))
    except CheckpointError:
        return
    raise Wrong("Expected the save's CheckpointError. Without it, the run would report success.")
