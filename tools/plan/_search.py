"""What a layout costs, and the search for good ones.

There are thousands of layouts, and a rehearsal takes seconds. So formulas put them in order, and
rehearsals go down that list. Every number that is shown comes from a rehearsal.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from model import ModelConfig
from support.config import Config
from support.errors import UsageError
from support.settings import settle
from tools._common.trainers import Settings
from tools.plan import _guess, _step_time
from tools.plan._dry_run import Memory, Rank, rehearse
from tools.plan._gpus import COMMUNICATOR, Gpu

# A grid is how the ranks are laid out, and a way is how a step runs on them.
_GRID = "tp", "cp", "pp", "ep", "etp"
_WAY = "schedule", "virtual_stages", "shard_weights", "optimizer_instances", "recompute"
CHOICES = *_GRID, *_WAY, "micro_batch_size"
MOST_RANKS = 2**14
_MOST_PASSES = 2**18  # micro-batches x chunks, in a step
_WANTED, _MISSES = 3, 10  # a search ends after so many layouts that fit, or that do not
_DOUBT = 1.02  # a layout is tried if the formula has it over the memory by no more than this

_Candidate = tuple[Config, ModelConfig]


class Job(NamedTuple):
    """What the user asks about."""

    cfg: Config  # with what the user left open still open
    given: Settings
    inherited: ModelConfig | None
    world: int
    gpu: Gpu

    def room(self, ranks: list[Rank]) -> float:
        """For a rank's tensors, after 10% for the gaps in the allocator's blocks. On a GPU, CUDA's
        context and NCCL's first communicator take 1 GB. On a CPU, a save's copy needs room."""
        if self.cfg.device == "cuda":
            communicators = max([1, *(rank.communicators for rank in ranks)])
            taken = 1e9 + COMMUNICATOR * (communicators - 1)
        else:
            taken = max((rank.saved for rank in ranks), default=0)
        return 0.9 * self.gpu.gigabytes * 1e9 - taken

    def settle(self, choices: Settings | None = None) -> _Candidate:
        """The settings with these choices, and defaults for all that is still open."""
        cfg = dataclasses.replace(self.cfg, **(choices or {}))
        cfg, shape = settle(cfg, self.inherited, self.world)
        n_micro = cfg.micro_batches(self.world)
        if n_micro * len(cfg.stage_of) > _MOST_PASSES:
            raise UsageError(
                f"{n_micro:,} micro-batches in a step are too many to plan: "
                "lower --global-batch-size, or raise --micro-batch-size"
            )
        return cfg, shape


class Layout:
    """The figures of a layout whose ranks have been rehearsed."""

    def __init__(self, job: Job, cfg: Config, shape: ModelConfig, ranks: list[Rank]) -> None:
        self.cfg = cfg
        self.shape = shape
        self.world = job.world
        self.ranks = ranks
        self.peak = max(rank.memory.peak for rank in ranks)
        self.saved = max(rank.saved for rank in ranks)
        self.room = job.room(ranks)
        self.fits = self.peak <= self.room
        self.idle = _step_time.idle_share(cfg, job.world)
        loads = [_step_time.counted_load(cfg, job.gpu, rank) for rank in ranks]
        self.floor, self.talking = _step_time.floor(cfg, job.world, loads, self.idle)

    def stages(self) -> list[Memory]:
        """That of the fullest rank of each."""
        fullest = {}
        for rank in sorted(self.ranks, key=lambda rank: rank.memory.peak):
            fullest[rank.stage] = rank.memory
        return [fullest[stage] for stage in range(self.cfg.pp)]


def rehearsed(job: Job, cfg: Config, shape: ModelConfig) -> Layout:
    return Layout(job, cfg, shape, list(rehearse(cfg, shape, job.world)))


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _grids(job: Job) -> Iterator[Settings]:
    def sizes(name: str, ranks: int) -> list[int]:
        is_fixed = name in job.given or (name in ("ep", "etp") and not job.cfg.n_expert)
        return [getattr(job.cfg, name)] if is_fixed else divisors(ranks)

    for pp in sizes("pp", job.world):
        ranks = job.world // pp
        for tp, ep in itertools.product(sizes("tp", ranks), sizes("ep", ranks)):
            for cp in sizes("cp", ranks // tp):
                for etp in sizes("etp", min(ranks // ep, job.gpu.linked)):
                    yield {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "etp": etp}


def _ways(job: Job, tp: int, pp: int) -> list[Settings]:
    """Those of one grid. GPipe is left out, as it is 1F1B with more memory."""
    schedules = [("1f1b", 1)]  # with the virtual stages
    if pp > 1 or "virtual_stages" in job.given:
        schedules += [("zero-bubble", 1), ("interleaved", 2), ("interleaved", 4)]

    # Hybrid sharding pays when the ranks that share weights fill one node, or a few.
    replicas = job.world // (tp * pp)
    hybrids = [tp * replicas // (job.gpu.linked * nodes) for nodes in (1, 4, 16)]
    shardings = [(False, 1)]  # with the optimizer's instances
    shardings += [(True, copies) for copies in (1, *hybrids) if 0 < copies < replicas]

    ways = set()  # what the user has given makes some of them the same
    for schedule, sharding, recompute in itertools.product(schedules, shardings, (False, True)):
        way = zip(_WAY, (*schedule, *sharding, recompute), strict=True)
        ways.add(tuple((name, job.given.get(name, value)) for name, value in way))
    return [dict(way) for way in sorted(ways)]


def _candidates(job: Job) -> Iterator[_Candidate]:
    """All that can be built, with each micro-batch size up to the default."""
    for grid in _grids(job):
        for way in _ways(job, grid["tp"], grid["pp"]):
            try:
                cfg, shape = job.settle(grid | way)
            except UsageError:
                continue
            # Under --bitwise the size is a part of the run, so it keeps its default.
            if cfg.bitwise or job.cfg.micro_batch_size:
                yield cfg, shape
                continue
            for size in reversed(divisors(cfg.micro_batch_size)):
                yield dataclasses.replace(cfg, micro_batch_size=size), shape


def search(job: Job, wanted: int = _WANTED) -> list[Layout]:
    """The best layouts that fit, each on another grid."""
    queue = sorted(_candidates(job), key=lambda x: _guess.seconds(x[0], x[1], job.world, job.gpu))
    found: dict[tuple, Layout] = {}  # by grid
    corrections: dict[tuple, float] = {}  # by way: the factor by which the formula has fallen short
    misses = 0
    for cfg, shape in queue:
        if len(found) == wanted or misses == _MISSES:
            break
        grid = tuple(getattr(cfg, name) for name in _GRID)
        way = tuple(getattr(cfg, name) for name in _WAY)
        guess = _guess.peak(cfg, shape, job.world)
        correction = corrections.get(way, 1 / _DOUBT)
        if grid in found or guess * correction > job.room([]):
            continue
        ranks = []
        for rank in rehearse(cfg, shape, job.world):
            ranks.append(rank)
            peak = max(each.memory.peak for each in ranks)
            if peak > job.room(ranks):  # so the later stages need no rehearsal
                corrections[way] = max(correction, peak / guess)
                misses += 1
                break
        else:
            found[grid] = Layout(job, cfg, shape, ranks)
    return sorted(found.values(), key=lambda layout: (layout.floor, layout.talking))


def nearest(job: Job) -> Layout:
    """Where nothing fits. If nothing can even be built, `settle` says why."""
    candidates = list(_candidates(job)) or [job.settle()]
    cfg, shape = min(candidates, key=lambda x: _guess.peak(x[0], x[1], job.world))
    return rehearsed(job, cfg, shape)


def on_more_ranks(job: Job) -> Layout | None:
    """The best on the fewest ranks that have room, doubling from the next power of two."""
    for power in range(job.world.bit_length(), MOST_RANKS.bit_length()):
        if found := search(job._replace(world=2**power), wanted=1):
            return found[0]
    return None
