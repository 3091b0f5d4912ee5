"""What a layout costs, and the search for good ones.

There are thousands of layouts, and a rehearsal takes seconds. So formulas put them in order, and
rehearsals go down that list. Every number that is shown comes from a rehearsal.
"""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from model import ModelConfig
from support.config import Config
from support.errors import UsageError
from support.settings import settle
from tools.plan import _guess, _step_time
from tools.plan._dry_run import Rank, rehearse
from tools.plan._gpus import COMMUNICATOR, Gpu

_GRID = "tp", "cp", "pp", "ep", "etp"
_WAY = "schedule", "virtual_stages", "shard_weights", "optimizer_instances", "recompute"
CHOICES = *_GRID, *_WAY, "micro_batch_size"
MOST_RANKS = 2**14
_MOST_PASSES = 2**18  # micro-batches x chunks, in a step
_WANTED, _MISSES = 3, 10  # a search ends after so many layouts that fit, or that do not
_DOUBT = 1.02  # a layout is tried if the formula has it over the memory by no more than this


class Job(NamedTuple):
    cfg: Config  # with what the user left open still open
    given: dict[str, Any]
    inherited: ModelConfig | None
    world: int
    gpu: Gpu

    def room(self, ranks: list[Rank]) -> float:
        """For a rank's tensors, after 10% for the gaps in the allocator's blocks. On a GPU, CUDA's
        context and NCCL's first communicator take 1 GB. On a CPU, a save's copy needs room."""
        if self.cfg.device == "cuda":
            taken = 1e9 + COMMUNICATOR * max([0, *(rank.communicators - 1 for rank in ranks)])
        else:
            taken = max([0, *(rank.saved for rank in ranks)])
        return 0.9 * self.gpu.gigabytes * 1e9 - taken

    def settle(self, **choices: Any) -> tuple[Config, ModelConfig]:
        cfg = dataclasses.replace(self.cfg, **choices)
        cfg, shape = settle(cfg, self.inherited, self.world)
        if (n := cfg.micro_batches(self.world)) * len(cfg.stage_of) > _MOST_PASSES:
            remedy = "lower --global-batch-size, or raise --micro-batch-size"
            raise UsageError(f"{n:,} micro-batches in a step are too many to plan: {remedy}")
        return cfg, shape


class Layout:
    def __init__(self, job: Job, cfg: Config, shape: ModelConfig, ranks: Any = None) -> None:
        self.cfg, self.shape, self.world = cfg, shape, job.world
        self.ranks: list[Rank] = ranks or list(rehearse(cfg, shape, job.world))
        self.peak, self.room = max(rank.memory["peak"] for rank in self.ranks), job.room(self.ranks)
        self.fits, self.idle = self.peak <= self.room, _step_time.idle_share(cfg, job.world)
        loads = [_step_time.counted_load(cfg, job.gpu, rank) for rank in self.ranks]
        self.floor, self.talking = _step_time.floor(cfg, job.world, loads, self.idle)


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _grids(job: Job) -> Iterator[dict[str, Any]]:
    """The ways to lay out the ranks."""

    def sizes(name: str, ranks: int) -> list[int]:
        is_fixed = name in job.given or (name in ("ep", "etp") and not job.cfg.n_expert)
        return [getattr(job.cfg, name)] if is_fixed else divisors(ranks)

    for pp in sizes("pp", job.world):
        ranks, linked = job.world // pp, job.gpu.linked
        for tp, ep in itertools.product(sizes("tp", ranks), sizes("ep", ranks)):
            for cp in sizes("cp", ranks // tp):
                for etp in sizes("etp", min(ranks // ep, linked)):
                    yield {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "etp": etp}


def _ways(job: Job, tp: int, pp: int) -> set[tuple]:
    """The ways to run on one grid. GPipe is left out, as it is 1F1B with more memory."""
    schedules, replicas = [("1f1b", 1)], job.world // (tp * pp)
    if pp > 1 or "virtual_stages" in job.given:
        schedules += [("zero-bubble", 1), ("interleaved", 2), ("interleaved", 4)]
    # Hybrid sharding pays when the ranks that share weights fill one node, or a few.
    nodes = (tp * replicas // (job.gpu.linked * n) for n in (1, 4, 16))
    shardings = [(False, 1), *((True, n) for n in (1, *nodes) if 0 < n < replicas)]
    ways = ((*a, *b, c) for a, b, c in itertools.product(schedules, shardings, (False, True)))
    return {tuple(map(job.given.get, _WAY, way)) for way in ways}


def _candidates(job: Job) -> Iterator[tuple[Config, ModelConfig]]:
    """All that can be built, with each micro-batch size up to the default."""
    for grid in _grids(job):
        for way in sorted(_ways(job, grid["tp"], grid["pp"])):
            with contextlib.suppress(UsageError):
                cfg, shape = job.settle(**grid, **dict(zip(_WAY, way, strict=True)))
                # Under --bitwise the size is a part of the run, so it keeps its default.
                sizes = divisors(cfg.micro_batch_size)[::-1]
                for size in sizes[:1] if cfg.bitwise or job.cfg.micro_batch_size else sizes:
                    yield dataclasses.replace(cfg, micro_batch_size=size), shape


def search(job: Job, wanted: int = _WANTED) -> list[Layout]:
    """The best layouts that fit, each on another grid."""
    queue = sorted(_candidates(job), key=lambda x: _guess.seconds(x[0], x[1], job.world, job.gpu))
    found, misses = dict[tuple, Layout](), 0  # by grid
    errors = defaultdict[tuple, float](lambda: 1 / _DOUBT)  # by way: how far the formula fell short
    for cfg, shape in queue:
        if len(found) == wanted or misses == _MISSES:
            break
        grid, way = (tuple(getattr(cfg, name) for name in names) for names in (_GRID, _WAY))
        guess, ranks = _guess.peak(cfg, shape, job.world), []
        if grid in found or guess * errors[way] > job.room([]):
            continue
        for rank in rehearse(cfg, shape, job.world):
            ranks.append(rank)
            if (peak := max(each.memory["peak"] for each in ranks)) > job.room(ranks):
                errors[way], misses = max(errors[way], peak / guess), misses + 1
                break
        else:
            found[grid] = Layout(job, cfg, shape, ranks)
    return sorted(found.values(), key=lambda layout: (layout.floor, layout.talking))


def nearest(job: Job) -> Layout:
    """Where nothing fits. If nothing can even be built, `settle` says why."""
    pairs = list(_candidates(job)) or [job.settle()]
    return Layout(job, *min(pairs, key=lambda pair: _guess.peak(pair[0], pair[1], job.world)))


def on_more_ranks(job: Job) -> Layout | None:
    """The best on the fewest ranks that have room, doubling from the next power of two."""
    powers = range(job.world.bit_length(), MOST_RANKS.bit_length())
    return next((x for n in powers for x in search(job._replace(world=2**n), wanted=1)), None)
