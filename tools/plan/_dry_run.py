"""Take `Trainer.step` on the meta device, and count its memory, traffic and operations.

A pipeline soon repeats itself. So each stage takes only as many micro-batches as bring it into its
steady state, and the passes of one in that state count for all that were left out.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import parallel
import train
from checkpoint import Ranks
from model import ModelConfig, Transformer
from support import fast_paths
from support.communicators import groups_of_a_step
from support.config import Config
from support.corpus import Corpus
from support.data import Data
from support.loader import Sequences
from support.outline import outline
from support.token_files import Source
from support.tokenizer import UNKNOWN
from support.windows import Tokens
from tools._common import collectives
from tools._common.tensor_counter import bytes_of, counting
from tools.plan import _fake_device
from tools.plan._counters import META, Counters

_FEW_LAYERS = 64  # on all ranks together
_schedule = functools.lru_cache(maxsize=256)(parallel.make_schedule)


class Memory(NamedTuple):
    """A rank's bytes, at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # and all else
    peak: int


class Call(NamedTuple):
    axis: str
    kind: str
    sent: tuple[tuple[int, float], ...]  # each peer, with the bytes that go to it

    @property
    def bytes(self) -> float:
        return sum(size for _, size in self.sent)


class Rank(NamedTuple):
    """One rank's step."""

    rank: int
    stage: int
    stands_for: int  # so many ranks of its stage
    memory: Memory
    saved: int  # the bytes of the copy that a save writes from
    flops: float
    calls: Counter[Call]
    communicators: int  # one for each set of ranks, and one for each neighbouring stage


class _NoData(Data):
    def sequences(self, splits: object, windows: Sequence, n: int) -> Sequences:
        tokens = torch.zeros((), dtype=torch.int64).expand(len(windows), n + 1)
        scored = torch.ones((), dtype=torch.bool).expand_as(tokens[:, 1:])
        return Sequences(tokens, scored, [], False)  # documents would only need less


def _no_data(cfg: Config, shape: ModelConfig) -> Data:
    zeros = np.zeros(cfg.seq_len + 1, "u1")
    nothing = Tokens([Source(Path(), zeros.dtype, len(zeros), content=zeros)], cfg.seq_len)
    return _NoData([Corpus("", Fraction(1), nothing, nothing)], UNKNOWN, False, shape.vocab_size)


def _has_fast_head(shape: ModelConfig) -> bool:
    """A run takes the head's fast path only if that gives the head's own values, and the plain one
    needs far more memory. Meta tensors have no values, so a small head on the CPU is asked."""
    small = dataclasses.replace(shape, n_layer=0, vocab_size=min(shape.vocab_size, 1024))
    try:
        net = Transformer(small, seq_len=8)
    except Exception:  # an edit may need the real sizes, so count the worse case
        return False
    fast_paths.FastPaths(net, Config(vocab_size=small.vocab_size, device="cpu"), False, Ranks())
    return "stats" in vars(net.layers[-1])


def most_alive(cfg: Config, n_micro: int, stage: int) -> float:
    """How many micro-batches at most have had their first pass on this stage, and not the last."""
    actions = _schedule(cfg.schedule, cfg.pp, n_micro, cfg.virtual_stages)[stage]
    last_pass = "W" if cfg.has_weight_passes() else "B"
    change = {"F": 1, last_pass: -1}
    alive = itertools.accumulate(change.get(action.kind, 0) for action in actions)
    return max(alive) / cfg.stage_of.count(0)  # each counted once for each of the stage's chunks


def _shortened(cfg: Config, n_micro: int, stage: int) -> int:
    """The fewest micro-batches with a steady state like that of the whole step."""
    alive = most_alive(cfg, n_micro, stage)
    if alive == n_micro > 4 * cfg.pp:  # as under GPipe: its memory never repeats, but grows evenly
        return 4
    for fewer in range(int(alive) + 2, n_micro):
        if most_alive(cfg, fewer, stage) == alive:
            return fewer
    return n_micro


class _SteadyState:
    """Observes a shortened step, for what each further micro-batch would add to it."""

    def __init__(self, counters: Counters, record: collectives.Record, n_micro: int) -> None:
        self._counters = counters
        self._record = record
        self._n_micro = n_micro
        self.flops = 0  # of a micro-batch
        self.record: collectives.Record = []  # its calls
        self.kept = 0  # the bytes that its forward pass leaves behind
        self.filling_peak = 0  # until the last forward pass and the first backward pass are over
        self.batches: list[object] = []  # held, so that their bytes can be told afterwards

    @contextlib.contextmanager
    def observe(self, what: object, batch: object) -> Iterator[None]:
        self.batches.append(batch)
        counters = self._counters
        live, flops = counters.live, counters.flops
        n_calls = len(self._record)
        yield
        action = collectives.action_of(what)
        if action is None:
            return
        is_forward = action.kind == "F"
        steady_micro = self._n_micro - 2 if is_forward else 1
        if action.micro == steady_micro:
            self.flops += counters.flops - flops
            self.record += self._record[n_calls:]
            if is_forward:
                self.kept += counters.live - live
        if is_forward or action.micro == 0:
            self.filling_peak = counters.peak


def _at_rest(trainer: train.Trainer) -> tuple[int, int, int]:
    """The bytes of the weights, of the gradients and of the optimizer's state."""
    buckets = trainer.data_parallel.buckets
    states = trainer.optimizer.state.values()
    return (
        bytes_of(x for bucket in buckets for x in (bucket.weights, bucket.my_weights)),
        bytes_of(x for bucket in buckets for x in (bucket.grads, bucket.my_grads)),
        bytes_of(x for state in states for x in state.values()),
    )


def _count_calls(record: collectives.Record, rank: int) -> Counter[Call]:
    ops = itertools.chain(*record)
    return Counter(Call(op.axis, op.kind, tuple(op.bytes_to(rank).items())) for op in ops)


def _rehearse(
    cfg: Config, shape: ModelConfig, mesh: parallel.Mesh, peers: _fake_device.Peers, alike: int
) -> Rank:
    rank, stage = mesh.world.rank, mesh.pp.rank
    n_micro = cfg.micro_batches(mesh.world.size)
    n_run = _shortened(cfg, n_micro, stage)
    batch_size = n_run * cfg.micro_batch_size * mesh.dp.size
    cfg = dataclasses.replace(cfg, global_batch_size=batch_size, compile=False)
    data = _no_data(cfg, shape)

    outline(shape, cfg.seq_len)  # now, as its tensors are no rank's
    has_fast_head = _has_fast_head(shape)
    with counting(META, kind=Counters) as counters:
        trainer = train.Trainer(cfg, shape, data, mesh)
        if not has_fast_head:
            vars(trainer.model.layers[-1]).pop("stats", None)
        at_rest = _at_rest(trainer)
        saved = sum(box.data.nbytes for box in trainer.boxes())
        for bucket in trainer.data_parallel.buckets:
            if bucket.frozen and not bucket.zero3:  # the first step has gathered these for good
                bucket.start_gather()
        with collectives.recording(trainer.pipeline) as record:
            steady = _SteadyState(counters, record, n_run)
            trainer.pipeline.observers += [steady.observe, peers.observe]
            trainer.step()
        with_batches = counters.live
        steady.batches.clear()  # their tokens, and whatever else they keep until the step ends

    # Now add the micro-batches that were left out.
    left_out = n_micro - n_run
    more_alive = most_alive(cfg, n_micro, stage) - most_alive(cfg, n_run, stage)
    peak = max(counters.peak, round(steady.filling_peak + steady.kept * more_alive))
    peak += (with_batches - counters.live) * left_out // n_run
    memory = Memory(*at_rest, peak - sum(at_rest), peak)
    flops = counters.flops + left_out * steady.flops
    calls = _count_calls(record, rank)
    for call, times in _count_calls(steady.record, rank).items():
        calls[call] += left_out * times

    neighbours = {peer for call in calls if call.kind == "send" for peer, _ in call.sent}
    communicators = len(groups_of_a_step(mesh, cfg)) + len(neighbours)
    return Rank(rank, stage, alike, memory, saved, flops, calls, communicators)


def rehearse(cfg: Config, shape: ModelConfig, world: int) -> Iterator[Rank]:
    """The ranks of a stage are alike, and its last one stands for them. With Muon or an uneven
    split of the vocabulary they differ a little, so a small job runs them all."""
    peers = _fake_device.Peers(cfg)
    alike = world // cfg.pp
    differ = cfg.optimizer == "muon" or shape.vocab_size % cfg.tp
    if differ and alike * cfg.n_layer <= _FEW_LAYERS:
        alike = 1
    for rank in range(alike - 1, world, alike):
        with _fake_device.as_rank(cfg, rank, world, peers) as mesh:
            counted = _rehearse(cfg, shape, mesh, peers, alike)
        yield counted


def bytes_by_axis(ranks: list[Rank]) -> dict[str, int]:
    """What all ranks together send in a step. The step's sum over the world has a place for each
    name that any stage logs, and only the last rehearsal has heard of them all."""
    total: dict[str, float] = defaultdict(float)
    for rank in ranks:
        for call, times in rank.calls.items():
            if call.axis != "world":
                total[call.axis] += rank.stands_for * times * call.bytes
            elif rank is ranks[-1]:
                total[call.axis] += (rank.rank + 1) * times * call.bytes
    return {axis: round(size) for axis, size in sorted(total.items())}
