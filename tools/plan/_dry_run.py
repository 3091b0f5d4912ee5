"""Take `Trainer.step` on the meta device, and count its memory, traffic and operations.

A pipeline soon repeats itself. So each stage takes only as many micro-batches as bring it into its
steady state, and the passes of one in that state count for all that were left out.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import parallel
import train
from model import ModelConfig
from support.config import Config
from support.data import Corpus, Data
from support.hardware import groups_of_a_step
from support.loader import Sequences
from support.outline import outline
from support.token_files import Source
from support.tokenizer import UNKNOWN
from support.windows import Tokens
from tools._common import collectives
from tools._common.tensor_counter import bytes_of, counting
from tools.plan import _fake_device

_FEW_LAYERS = 64  # on all ranks together
_schedule = functools.lru_cache(maxsize=256)(parallel.make_schedule)


class Rank(NamedTuple):
    """One rank's step. Sizes are in bytes."""

    rank: int
    stands_for: int  # so many ranks of its stage
    memory: dict[str, int]  # weights, gradients, optimizer, activations (all else) and their peak
    saved: int  # the copy that a save writes from
    flops: float
    calls: Counter[tuple[str, str, tuple]]  # how often: (axis, kind, the bytes to each peer)
    communicators: int  # one for each set of ranks, and one for each neighbouring stage


class _NoData(Data):
    def sequences(self, splits: Any, windows: Any, n: int) -> Sequences:
        tokens = torch.zeros((), dtype=torch.int64).expand(len(windows), n + 1)
        scored = torch.ones((), dtype=torch.bool).expand_as(tokens[:, 1:])
        return Sequences(tokens, scored, [], False)  # documents would only need less


def most_alive(cfg: Config, n_micro: int, stage: int) -> float:
    """How many micro-batches at most have had their first pass on this stage, and not the last."""
    actions = _schedule(cfg.schedule, cfg.pp, n_micro, cfg.virtual_stages)[stage]
    change = {"F": 1, "W" if cfg.has_weight_passes() else "B": -1}
    return max(itertools.accumulate(change.get(a.kind, 0) for a in actions)) / cfg.stage_of.count(0)


def _shortened(cfg: Config, n_micro: int, stage: int) -> int:
    """The fewest micro-batches with a steady state like that of the whole step."""
    alive = most_alive(cfg, n_micro, stage)
    if alive == n_micro > 4 * cfg.pp:  # as under GPipe: its memory never repeats, but grows evenly
        return 4
    enough = range(int(alive) + 2, n_micro)
    return next((n for n in enough if most_alive(cfg, n, stage) == alive), n_micro)


def _at_rest(trainer: train.Trainer) -> dict[str, int]:
    buckets, states = trainer.data_parallel.buckets, trainer.optimizer.state.values()
    return {
        "weights": bytes_of(x for bucket in buckets for x in (bucket.weights, bucket.my_weights)),
        "gradients": bytes_of(x for bucket in buckets for x in (bucket.grads, bucket.my_grads)),
        "optimizer": bytes_of(x for state in states for x in state.values()),
    }


def _rehearse(cfg: Config, shape: ModelConfig, mesh: parallel.Mesh, peers: Any, alike: int) -> Rank:
    world, n_micro = mesh.world, cfg.micro_batches(mesh.world.size)
    n = _shortened(cfg, n_micro, mesh.pp.rank)
    size = n * cfg.micro_batch_size * mesh.dp.size
    cfg = dataclasses.replace(cfg, global_batch_size=size, compile=False)
    zeros = np.zeros(cfg.seq_len + 1, "u1")
    nothing = Tokens([Source(Path(), zeros.dtype, len(zeros), content=zeros)], cfg)
    data = _NoData([Corpus("", Fraction(1), nothing, nothing)], UNKNOWN, False, shape.vocab_size)
    batches, again, growth, filling = {}, list[Any](), 0, 0

    @contextlib.contextmanager
    def observe(what: Any, batch: Any) -> Iterator[None]:
        nonlocal growth, filling
        batches[id(batch)], (live, flops, n_calls) = batch, (memory.live, memory.flops, len(record))
        yield
        if isinstance(action := getattr(what, "needed_by", what), parallel.Action):
            if action.micro == (n - 2 if action.kind == "F" else 1):  # in the steady state
                again.append((memory.flops - flops, record[n_calls:]))
                growth += memory.live - live if action.kind == "F" else 0
            if action.kind == "F" or action.micro == 0:
                filling = memory.peak

    outline(shape, cfg.seq_len)  # now, as its tensors are no rank's
    with counting(_fake_device.META, kind=_fake_device.Counters) as memory:
        trainer = train.Trainer(cfg, shape, data, mesh)
        sizes, saved = _at_rest(trainer), sum(box.data.nbytes for box in trainer.boxes())
        for bucket in trainer.data_parallel.buckets:
            if bucket.frozen and not bucket.zero3:  # the first step has gathered these for good
                bucket.start_gather()
        trainer.pipeline.observers += observe, peers.observe
        with collectives.recording(trainer.pipeline) as record:
            trainer.step()
        with_batches = memory.live
        batches.clear()  # their tokens, and whatever else they keep until the step ends

    more_alive = most_alive(cfg, n_micro, mesh.pp.rank) - most_alive(cfg, n, mesh.pp.rank)
    peak = max(memory.peak, round(filling + growth * more_alive))
    peak += (with_batches - memory.live) * (n_micro - n) // n
    flops, calls = 0, Counter[tuple]()
    for times, stretches in (1, [(memory.flops, record)]), (n_micro - n, again):
        flops += times * sum(count for count, _ in stretches)
        for op in (op for _, its_calls in stretches for call in its_calls for op in call):
            calls[op.axis, op.kind, tuple(op.bytes_to(world.rank).items())] += times
    neighbours = {sent[0][0] for _, kind, sent in calls if kind == "send"}
    sizes |= {"activations": peak - sum(sizes.values()), "peak": peak}
    n_groups = len(groups_of_a_step(mesh, cfg)) + len(neighbours)
    return Rank(world.rank, alike, sizes, saved, flops, calls, n_groups)


def rehearse(cfg: Config, shape: ModelConfig, world: int) -> Iterator[Rank]:
    """The ranks of a stage are alike, and its last one stands for them. With Muon or an uneven
    split of the vocabulary they differ a little, so a small job runs them all."""
    per_stage, peers = world // cfg.pp, _fake_device.Peers(cfg)
    differ = cfg.optimizer == "muon" or shape.vocab_size % cfg.tp
    alike = 1 if differ and per_stage * cfg.n_layer <= _FEW_LAYERS else per_stage
    for rank in range(alike - 1, world, alike):
        with _fake_device.as_rank(cfg, rank, world, peers) as mesh:
            counted = _rehearse(cfg, shape, mesh, peers, alike)
        yield counted


def bytes_by_axis(ranks: list[Rank]) -> dict[str, int]:
    """What all ranks together send in a step. The step's sum over the world has a place for each
    name that any stage logs, and only the last rehearsal has heard of them all."""
    total: Any = Counter()
    for rank in ranks:
        for (axis, _, sizes), times in rank.calls.items():
            how_many = (rank is ranks[-1]) * (rank.rank + 1) if axis == "world" else rank.stands_for
            total[axis] += how_many * times * sum(size for _, size in sizes)
    return {axis: round(size) for axis, size in sorted(total.items())}
