"""The least time that a step can take: matmuls at the GPU's peak, links at their full speed, and
everything else free. Nobody has compared it with a GPU."""

from collections import defaultdict
from typing import NamedTuple

import parallel
from support.config import Config
from tools.plan._dry_run import Rank
from tools.plan._gpus import Gpu

_OVERLAPPED = ("dp", "pp")  # the step computes while these talk; it waits for all others


class Load(NamedTuple):
    """The seconds of one rank's step, if nothing else held it up."""

    computing: float
    talking: dict[str, float]  # by axis


def peak_flops(cfg: Config, gpu: Gpu) -> float:
    slower = 16 if cfg.device == "cuda" and cfg.dtype != "bfloat16" else 1  # without TF32
    return gpu.tflops * 1e12 / slower


def idle_share(cfg: Config, world: int) -> float:
    """Of the schedule, if all stages take equally long."""
    if cfg.pp == 1:
        return 0.0
    n_micro, virtual = cfg.micro_batches(world), cfg.virtual_stages
    ticks = parallel.timeline(parallel.make_schedule(cfg.schedule, cfg.pp, n_micro, virtual))
    return 1 - sum(map(len, ticks.values())) / (cfg.pp * max(t.stop for t in ticks.values()))


def floor(cfg: Config, world: int, loads: list[Load], idle: float) -> tuple[float, float]:
    """The seconds of a step, and to break ties the busiest rank's on its links, hidden or not."""
    # ZeRO-1 talks only during the first forward pass and the last backward pass.
    quiet, busy, bounds = 0 if cfg.shard_weights else 1 - 1 / cfg.micro_batches(world), [], []
    for computing, talking in loads:
        busy.append(computing + sum(talking[axis] for axis in talking if axis not in _OVERLAPPED))
        bounds += [busy[-1], busy[-1] * quiet + talking.get("dp", 0), talking.get("pp", 0)]
    least = max(*bounds, sum(busy) / len(busy) / (1 - idle))
    return round(least, 9), max(sum(load.talking.values()) for load in loads)


def seconds_to_send(gpu: Gpu, near: float, far: float, ring_ranks_here: int = 1) -> float:
    """To send so many bytes within the node and beyond it. A ring passes everything through every
    member, and leaves the node by the network adapters of all its ranks there."""
    return max(near / gpu.link, far / (gpu.network * ring_ranks_here)) / 1e9


def counted_load(cfg: Config, gpu: Gpu, rank: Rank) -> Load:
    talking: dict[str, float] = defaultdict(float)
    for (axis, kind, sizes), times in rank.calls.items():
        here = [size for peer, size in sizes if peer // gpu.linked == rank.rank // gpu.linked]
        total = sum(size for _, size in sizes)
        if kind in ("send", "all_to_all") or len(here) == len(sizes):
            talking[axis] += times * seconds_to_send(gpu, sum(here), total - sum(here))
        else:
            talking[axis] += times * seconds_to_send(gpu, total, total, len(here) + 1)
    return Load(rank.flops / peak_flops(cfg, gpu), dict(talking))
