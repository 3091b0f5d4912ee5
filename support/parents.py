"""A run's parent: the checkpoint that --init-from or --branch-from names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import checkpoint
from checkpoint import Checkpoint, Json, Ranks, TrainState
from support.errors import on_every_rank, require_same
from support.rendezvous import from_launcher


def named_by(settings: Json) -> str | None:
    return settings.get("branch_from") or settings.get("init_from")


def note_of(parent: Checkpoint, settings: Json) -> Json:
    """For launches.jsonl: what the flag named, and which checkpoint that meant."""
    flag = str(named_by(settings))
    named = os.path.realpath(flag)
    return {"named": named, "checkpoint": str(Path(named, os.path.relpath(parent.path, flag)))}


def peek(named: str) -> Checkpoint:
    """The named checkpoint with its tensors unverified, for a tool that may not need them."""
    with checkpoint.reading(named) as path:
        return Checkpoint(path, checkpoint.read_manifest(path), checkpoint.read_state(path))


@contextlib.contextmanager
def reading(named: str, ranks: Ranks, earlier: Json | None = None) -> Iterator[Checkpoint]:
    """The same checkpoint on all ranks, verified, and safe from its run's pruning until they leave.

    A flag that names a live run means a later step each time. So a launch that starts again takes
    the checkpoint of the `earlier` launch's note."""
    within = "."  # the checkpoint's path from `named`, where "." leaves the choice open
    if earlier and earlier["named"] == os.path.realpath(named):
        within = os.path.relpath(earlier["checkpoint"], earlier["named"])

    with contextlib.ExitStack() as held:

        def choose() -> str:
            path = held.enter_context(checkpoint.reading(Path(named, within)))
            return os.path.relpath(path, named)

        # Each node may have its own copy of the checkpoint, so the ranks of each node divide the
        # checking of all the files among themselves.
        path = Path(named, ranks.on_rank_0(choose))
        n_here = min(ranks.size, from_launcher("LOCAL_WORLD_SIZE"))
        me = from_launcher("LOCAL_RANK") % n_here
        manifest = on_every_rank(ranks, lambda: checkpoint.verify(path, me, n_here))
        problem = f"{path} is another checkpoint than rank 0's: give all nodes the same copy"
        require_same(ranks, manifest["crc32"], problem)

        yield Checkpoint(path, manifest, TrainState(**manifest["state"]))
        # This call computes nothing: it is a barrier.
        ranks.together(lambda: None)  # rank 0 holds the lock until all have read it
