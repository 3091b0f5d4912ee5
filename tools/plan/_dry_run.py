"""Take `Trainer.step` on the meta device, and count its memory, traffic and operations.

A pipeline soon repeats itself. So each stage takes only as many micro-batches as bring it into
every situation of the whole step, and each pass counts as often as its situation comes up there.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import parallel
import train
from checkpoint import Ranks
from model import ModelConfig
from support.bitwise import exact_pieces
from support.config import Config
from support.data import Corpus, Data, Loader, Sequences, Tokens
from support.devices import groups_of_a_step
from support.logs import Tally
from support.token_files import UNKNOWN, Source
from tools._common import collectives, tensor_counter
from tools.plan import _fake_device

_FEW_LAYERS = 64  # on all ranks together


class Rank(NamedTuple):
    """One rank's step. Sizes are in bytes."""

    rank: int
    stands_for: int  # so many ranks of its stage
    weights: int
    gradients: int
    optimizer: int
    peak: int
    flops: float
    calls: dict[tuple[str, str, tuple], float]  # how often: (axis, kind, the bytes to each peer)
    logged: dict[str, int]  # how many places each of its names takes in the step's all-reduce

    communicators: int  # one for each set of ranks, and one for each neighbouring stage

    @property
    def activations(self) -> int:
        """At the peak, all else: gathered weights and the update's scratch space too."""
        return self.peak - self.weights - self.gradients - self.optimizer


class _NoData(Loader):
    def training(self, samples: np.ndarray) -> Sequences:
        windows = torch.zeros((), dtype=torch.int64).expand(len(samples), self._cfg.seq_len + 1)
        scored = torch.ones((), dtype=torch.bool).expand_as(windows[:, 1:])
        self._ranks.vote(False)  # as a real one does
        return Sequences(windows, scored, [], False)  # documents would only need less


class _NoPeers(Ranks):
    def together(self, task: Callable[[], Any], then: Callable[[list], Any] = list) -> Any:
        return then([task()])


class _Pass(NamedTuple):
    situation: tuple  # all that decides what it sends and computes
    held: tuple  # what waits for a backward pass, and for a weight-gradient pass, in each chunk


@functools.lru_cache(maxsize=64)
def _passes(name: str, pp: int, n_micro: int, virtual: int) -> list[list[_Pass]]:
    """Each stage's forward and backward passes. A W counts with the pass before it."""
    stages = []
    for actions in parallel.make_schedule(name, pp, n_micro, virtual):
        runs: list[list[tuple]] = []
        last = {(kind, chunk): micro for kind, chunk, micro in actions}
        helds, done = [], Counter[tuple[str, int]]()
        chunks = sorted({action.chunk for action in actions})
        for kind, chunk, micro in actions:
            if kind != "W":
                runs.append([])
                for_b = [done["F", c] - done["B", c] for c in chunks]
                for_w = [done["B", c] - done["W", c] for c in chunks if ("W", c) in last]
                helds.append((*for_b, *for_w))
            runs[-1].append((kind, chunk, micro == last[kind, chunk]))
            done[kind, chunk] += 1
        order = [None, *(run[0][:2] for run in runs), None]
        situations = zip(order, map(tuple, runs), order[2:], strict=False)
        stages.append(list(map(_Pass, situations, helds)))
    return stages


def _holds_every_micro_batch(cfg: Config, stage: int) -> bool:
    """As GPipe does. Then the stage's memory never repeats, but grows evenly."""
    many = 4 * cfg.pp
    passes = _passes(cfg.schedule, cfg.pp, many, cfg.virtual_stages)[stage]
    return any(each.held == (many,) for each in passes)


def _shortened(cfg: Config, n_micro: int, stage: int) -> tuple[int, list[_Pass], list[_Pass]]:
    """The fewest micro-batches that show everything, their passes, and the whole step's."""

    def passes(n: int) -> list[_Pass]:
        return _passes(cfg.schedule, cfg.pp, n, cfg.virtual_stages)[stage]

    whole, grows = passes(n_micro), _holds_every_micro_batch(cfg, stage)

    def seen(passes: list[_Pass]) -> set:
        return {each.situation if grows else each for each in passes}

    wanted, least = seen(whole), min(n_micro, 4 if grows else 1)
    n = next(n for n in itertools.count(least) if seen(passes(n)) >= wanted)
    return n, passes(n), whole


class _Mark(NamedTuple):
    """The counters between two passes."""

    live: int
    peak: int  # since the mark before
    flops: int
    n_calls: int


def _new_trainer(cfg: Config, shape: ModelConfig, mesh: parallel.Mesh) -> train.Trainer:
    nothing = Tokens([Source(Path(), np.dtype("u1"), 0)], cfg)
    data = Data([Corpus("", Fraction(1), nothing, nothing)], UNKNOWN, {})
    trainer = train.Trainer(dataclasses.replace(cfg, compile=False), shape, data, mesh)
    trainer.loader = _NoData(cfg, data, trainer.ranks)
    trainer.tally = Tally(cfg, mesh.device, _NoPeers(trainer.ranks.group))
    return trainer


def _rehearse(
    cfg: Config,
    shape: ModelConfig,
    world: int,
    rank: int,
    stands_for: int,
    told: _fake_device.Announcements,
) -> Rank:
    n_micro = cfg.micro_batches(world)
    stage = rank * cfg.pp // world
    n, passes, whole = _shortened(cfg, n_micro, stage)
    cfg = dataclasses.replace(cfg, global_batch_size=n * cfg.micro_batch_size * cfg.dp(world))
    memory: Any
    marks: list[_Mark] = []
    batches: dict[int, Any] = {}

    def mark() -> None:
        marks.append(_Mark(memory.live, memory.peak, memory.flops, len(record)))
        memory.peak = memory.live

    @contextlib.contextmanager
    def observe(what: Any, batch: Any) -> Iterator[None]:
        if isinstance(what, parallel.Action) and what.kind != "W":
            mark()
        batches[id(batch)] = batch
        yield

    counting = tensor_counter.counting(_fake_device.META, kind=_fake_device.Counters)
    with _fake_device.as_rank(cfg, rank, world, told) as mesh, counting as memory:
        trainer = _new_trainer(cfg, shape, mesh)
        at_rest = _at_rest(trainer)
        communicators = len(groups_of_a_step(mesh, cfg))
        for bucket in trainer.data_parallel.buckets:
            if bucket.frozen and not bucket.zero3:  # the first step has gathered these for good
                bucket.start_gather()
        trainer.pipeline.observers += observe, told.observe
        number = torch.Size([len(exact_pieces(torch.zeros(()))) if cfg.bitwise else 1])
        trainer.tally.shapes |= {
            "loss": number,
            "squared_norm": number,
        }  # as others would have said
        with collectives.recording() as record:
            trainer.step()
        mark()
        batches.clear()  # their tokens, and whatever else they keep until the step ends
        left_out = (marks[-1].live - memory.live) * (n_micro - n) // n

    ops = list(itertools.chain(*record))
    communicators += len({*(peer for op in ops if op.kind == "send" for peer in op.sends)})
    often, here = (Counter(each.situation for each in some) for some in (whole, passes))
    repeats = [1.0, *(often[each.situation] / here[each.situation] for each in passes)]
    flops, calls = 0.0, defaultdict[tuple[str, str, tuple], float](float)
    for start, end, times in zip([_Mark(0, 0, 0, 0), *marks], marks, repeats, strict=False):
        flops += (end.flops - start.flops) * times
        for op in itertools.chain(*record[start.n_calls : end.n_calls]):
            key = op.axis, op.kind, tuple(op.bytes_to(rank).items())
            if op.kind == "send":
                calls[key] += n_micro / n
            else:  # ZeRO-1 sums and gathers once, in whichever pass that falls
                calls[key] += 1 if op.axis in ("dp", "tied") and not cfg.shard_weights else times

    peaks = [each.peak for each in marks[1:]]
    if _holds_every_micro_batch(cfg, stage) and n < n_micro:
        peaks = _with_more_held(peaks, passes, whole, marks[2].live - marks[1].live)
    peak = max(marks[0].peak, max(peaks) + left_out)
    logged = {name: 1 + shape.numel() for name, shape in trainer.tally.shapes.items()}
    return Rank(rank, stands_for, *at_rest, peak, flops, calls, logged, communicators)


def _with_more_held(
    peaks: list[int], passes: list[_Pass], whole: list[_Pass], per_micro: int
) -> list[int]:
    most: Counter[tuple] = Counter()
    for each in whole:
        most[each.situation] = max(most[each.situation], each.held[0])
    return [
        peak + per_micro * (most[each.situation] - each.held[0])
        for peak, each in zip(peaks, passes, strict=True)
    ]


def _at_rest(trainer: train.Trainer) -> tuple[int, int, int]:
    """Weights, gradients and optimizer state."""
    buckets = trainer.data_parallel.buckets
    weights = [x for bucket in buckets for x in (bucket.weights, bucket.my_weights)]
    moments = [x for state in trainer.optimizer.state.values() for x in state.values()]
    sizes = (
        tensor_counter.bytes_of(weights),
        tensor_counter.bytes_of(x for bucket in buckets for x in (bucket.grads, bucket.my_grads)),
    )
    return *sizes, tensor_counter.bytes_of(moments)


def rehearse(cfg: Config, shape: ModelConfig, world: int) -> Iterator[Rank]:
    """The ranks of a stage are alike, and its last one stands for them. With Muon or an uneven
    split of the vocabulary they differ a little, so a small job runs them all."""
    per_stage = world // cfg.pp
    differ = cfg.optimizer == "muon" or shape.vocab_size % cfg.tp
    alike = 1 if differ and per_stage * cfg.n_layer <= _FEW_LAYERS else per_stage
    told = _fake_device.Announcements()
    for rank in range(alike - 1, world, alike):
        yield _rehearse(cfg, shape, world, rank, alike, told)


def bytes_by_axis(cfg: Config, world: int, ranks: list[Rank]) -> dict[str, int]:
    """What all ranks together send in a step."""
    total: Any = Counter()
    for rank in ranks:
        for (axis, _, sizes), times in rank.calls.items():
            total[axis] += rank.stands_for * times * sum(size for _, size in sizes)
    # A dry run knows only its own stage's names. The real all-reduce has places for all of them.
    places = sum({name: n for rank in ranks for name, n in rank.logged.items()}.values())
    itemsize = 8 if cfg.bitwise else max(4, getattr(torch, cfg.dtype).itemsize)
    for rank in ranks if world > 1 else []:
        missing = (places - sum(rank.logged.values())) * itemsize
        total["world"] += rank.stands_for * missing * 2 * (world - 1) / world
    return {axis: round(size) for axis, size in sorted(total.items())}
