"""What a layout costs, and the search for good ones.

There are thousands of layouts, and a rehearsal takes seconds. So formulas put them in order, and
rehearsals go down that list. Every number that is shown comes from a rehearsal.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from model import ModelConfig
from support import UsageError, config
from support.config import Config
from support.run_record import new_shape
from tools.plan import _step_time
from tools.plan._dry_run import Rank, bytes_by_axis, rehearse
from tools.plan._estimate import at_rest, likely_peak
from tools.plan._gpus import COMMUNICATOR, Gpu, room_for_tensors

_GRID = "tp", "cp", "pp", "ep", "etp"
_WAY = "schedule", "virtual_stages", "shard_weights", "optimizer_instances", "recompute"
CHOICES = *_GRID, *_WAY, "micro_batch_size"
MOST_RANKS = 2**14
_MOST_PASSES = 2**18  # micro-batches x chunks, in a step
_WANTED, _MISSES = 3, 8  # a search ends after so many layouts that fit, or that do not
_DOUBT = 1.02  # a layout is tried if the formula has it over the memory by no more than this


class Job(NamedTuple):
    cfg: Config  # with what the user left open still open
    given: dict[str, Any]
    inherited: ModelConfig | None
    world: int
    gpu: Gpu

    def room(self, cfg: Config, shape: ModelConfig) -> float:
        """For a rank's tensors. On a CPU, the copy that a save writes from is among them."""
        memory = self.gpu.gigabytes * 1e9
        if cfg.device == "cuda":
            return room_for_tensors(memory)
        return 0.9 * memory - at_rest(cfg, shape, self.world, 0)[1]

    def settle(self, **choices: Any) -> tuple[Config, ModelConfig]:
        cfg = config.fill_in(dataclasses.replace(self.cfg, **choices))
        for problem in config.problems(cfg, self.world):
            raise UsageError(problem)
        cfg.micro_batch_size = cfg.micro_batch_size or config.default_micro_batch(cfg, self.world)
        return cfg, self.inherited or new_shape(cfg)


class Layout(NamedTuple):
    cfg: Config
    shape: ModelConfig
    world: int
    ranks: list[Rank]
    room: float
    traffic: dict[str, int]
    idle: float
    floor: float  # seconds
    talking: float  # seconds on the busiest rank's links, hidden or not

    @property
    def peak(self) -> int:
        return max(rank.peak for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.peak <= self.room


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _has_too_many_passes(cfg: Config, world: int) -> bool:
    return cfg.micro_batches(world) * len(cfg.stage_of) > _MOST_PASSES


def count(job: Job, cfg: Config, shape: ModelConfig) -> Layout:
    if _has_too_many_passes(cfg, job.world):
        raise UsageError(
            f"{cfg.micro_batches(job.world):,} micro-batches in a step are too many to plan: "
            "lower --global-batch-size, or raise --micro-batch-size"
        )
    return _add_up(job, cfg, shape, list(rehearse(cfg, shape, job.world)))


def _for_nccl(cfg: Config, rank: Rank) -> float:
    """Beyond the one communicator that is in the margin."""
    return COMMUNICATOR * max(0, rank.communicators - 1) if cfg.device == "cuda" else 0


def _add_up(job: Job, cfg: Config, shape: ModelConfig, ranks: list[Rank]) -> Layout:
    idle = _step_time.idle_share(cfg, job.world)
    loads = [_step_time.counted_load(cfg, job.gpu, rank) for rank in ranks]
    traffic, seconds = bytes_by_axis(cfg, job.world, ranks), _seconds(job, cfg, loads, idle)
    room = job.room(cfg, shape) - max(_for_nccl(cfg, rank) for rank in ranks)
    return Layout(cfg, shape, job.world, ranks, room, traffic, idle, *seconds)


def _seconds(
    job: Job, cfg: Config, loads: list[_step_time.Load], idle: float
) -> tuple[float, float]:
    """The floor, and to break its ties the time on the links."""
    talking = max(sum(load.talking.values()) for load in loads)
    return round(_step_time.floor(cfg, job.world, loads, idle), 9), talking


def _grids(job: Job) -> Iterator[dict[str, Any]]:
    """The ways to lay out the ranks."""

    def sizes(name: str, ranks: int, wanted: bool = True) -> list[int]:
        if name in job.given or not wanted:
            return [getattr(job.cfg, name)]
        return divisors(ranks) if ranks else []

    experts, world = bool(job.cfg.n_expert), job.world
    for pp in sizes("pp", world):
        for tp in sizes("tp", world // pp):
            for cp in sizes("cp", world // pp // tp):
                for ep in sizes("ep", world // pp, experts):
                    for etp in sizes("etp", min(world // pp // ep, job.gpu.linked), experts):
                        yield {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "etp": etp}


def _ways(job: Job, cfg: Config) -> Iterator[dict[str, Any]]:
    """The ways to run on one grid. GPipe is left out, as it is 1F1B with more memory."""
    schedules = [("1f1b", 1)]
    if cfg.pp > 1 or "virtual_stages" in job.given:
        schedules += [("zero-bubble", 1), ("interleaved", 2), ("interleaved", 4)]
    replicas = job.world // (cfg.tp * cfg.pp)
    # Hybrid sharding pays when the ranks that share weights fill one node, or a few.
    nodes = (cfg.tp * replicas // (job.gpu.linked * n) for n in (1, 4, 16))
    shardings = [(False, 1), *((True, n) for n in dict.fromkeys([1, *nodes]) if 0 < n < replicas)]
    seen = []
    for schedule, sharding, recompute in itertools.product(schedules, shardings, (False, True)):
        values = zip(_WAY, (*schedule, *sharding, recompute), strict=True)
        way = {name: job.given.get(name, value) for name, value in values}
        if way not in seen:
            seen.append(way)
            yield way


def _candidates(job: Job) -> Iterator[tuple[Config, ModelConfig]]:
    """All that can be built, with each micro-batch size up to the default."""
    for grid in _grids(job):
        on_grid = dataclasses.replace(job.cfg, **grid)
        for way in _ways(job, on_grid):
            try:
                cfg, shape = job.settle(**grid, **way)
            except UsageError:
                continue
            # Under --bitwise the size is a part of the run, so it keeps its default.
            is_fixed = cfg.bitwise or job.cfg.micro_batch_size
            sizes = [cfg.micro_batch_size] if is_fixed else divisors(cfg.micro_batch_size)
            for size in sizes:
                cfg = dataclasses.replace(cfg, micro_batch_size=size)
                if not _has_too_many_passes(cfg, job.world):
                    yield cfg, shape


def _guessed_rank(job: Job, cfg: Config, shape: ModelConfig) -> tuple:
    stages = [0, cfg.pp // 2, cfg.pp - 1]
    loads = {s: _step_time.guessed_load(cfg, shape, job.world, job.gpu, s) for s in set(stages)}
    every = [loads.get(stage, loads[stages[1]]) for stage in range(cfg.pp)]
    seconds = _seconds(job, cfg, every, _step_time.guessed_idle_share(cfg, job.world))
    return *seconds, -cfg.micro_batch_size


def search(job: Job, wanted: int = _WANTED) -> list[Layout]:
    """The best layouts that fit, each on another grid; or else the one that comes nearest."""
    queue = sorted(_candidates(job), key=lambda pair: _guessed_rank(job, *pair))
    found: dict[tuple, Layout] = {}  # by grid
    error, misses = 1 / _DOUBT, 0  # the most by which a miss has exceeded the formula
    for cfg, shape in queue:
        if len(found) == wanted or misses == _MISSES:
            break
        grid, room = tuple(getattr(cfg, name) for name in _GRID), job.room(cfg, shape)
        guess, ranks = likely_peak(cfg, shape, job.world), []
        if grid in found or guess * error > room:
            continue
        for rank in rehearse(cfg, shape, job.world):
            if rank.peak + _for_nccl(cfg, rank) > room:
                error, misses = max(error, rank.peak / guess), misses + 1
                break
            ranks.append(rank)
        else:
            found[grid] = _add_up(job, cfg, shape, ranks)
    if queue and not found:
        return [count(job, *min(queue, key=lambda pair: likely_peak(pair[0], pair[1], job.world)))]
    return sorted(found.values(), key=lambda layout: (layout.floor, layout.talking))


def on_more_ranks(job: Job) -> Layout | None:
    """The best on the fewest ranks that have room, doubling from the next power of two."""
    for power in range(job.world.bit_length(), MOST_RANKS.bit_length()):
        larger = job._replace(world=2**power)
        has_hope = any(
            likely_peak(cfg, shape, larger.world) <= _DOUBT * larger.room(cfg, shape)
            for cfg, shape in _candidates(larger)
        )
        if has_hope and (best := search(larger, wanted=1)[0]).fits:
            return best
    return None
