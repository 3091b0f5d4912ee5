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
    n_micro = cfg.micro_batches(world)
    schedule = parallel.make_schedule(cfg.schedule, cfg.pp, n_micro, cfg.virtual_stages)
    ticks = parallel.timeline(schedule).values()
    end = max(when.stop for when in ticks)
    return 1 - sum(map(len, ticks)) / (cfg.pp * end)


def floor(cfg: Config, world: int, loads: list[Load], idle: float) -> tuple[float, float]:
    """The seconds of a step, and to break ties the busiest rank's on its links, hidden or not."""
    # ZeRO-1 talks only during the first forward pass and the last backward pass.
    quiet_share = 0 if cfg.shard_weights else 1 - 1 / cfg.micro_batches(world)
    all_busy = 0.0
    bounds = []  # the step is no shorter than any of these
    for computing, talking in loads:
        busy = computing + sum(talking[axis] for axis in talking if axis not in _OVERLAPPED)
        bounds += [busy, busy * quiet_share + talking.get("dp", 0), talking.get("pp", 0)]
        all_busy += busy
    bounds.append(all_busy / len(loads) / (1 - idle))
    return round(max(bounds), 9), max(sum(load.talking.values()) for load in loads)


def seconds_to_send(gpu: Gpu, near: float, far: float, ring_ranks_here: int = 1) -> float:
    """To send so many bytes within the node and beyond it. A ring passes everything through every
    member, and leaves the node by the network adapters of all its ranks there."""
    return max(near / gpu.link, far / (gpu.network * ring_ranks_here)) / 1e9


def counted_load(cfg: Config, gpu: Gpu, rank: Rank) -> Load:
    talking: dict[str, float] = defaultdict(float)
    node = rank.rank // gpu.linked
    for call, times in rank.calls.items():
        near = [size for peer, size in call.sent if peer // gpu.linked == node]
        is_ring = call.kind not in ("send", "all_to_all")
        if is_ring and len(near) < len(call.sent):
            seconds = seconds_to_send(gpu, call.bytes, call.bytes, ring_ranks_here=len(near) + 1)
        else:
            seconds = seconds_to_send(gpu, sum(near), call.bytes - sum(near))
        talking[call.axis] += times * seconds
    return Load(rank.flops / peak_flops(cfg, gpu), dict(talking))
