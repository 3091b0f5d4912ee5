"""The least time that a step can take: matmuls at the GPU's peak, links at their full speed, and
everything else free. Nobody has compared it with a GPU."""

from collections import defaultdict
from typing import NamedTuple

import parallel
from model import ModelConfig
from support.config import Config
from tools.plan._dry_run import Rank
from tools.plan._estimate import stage_contents
from tools.plan._gpus import Gpu

_OVERLAPPED = ("dp", "pp")  # the step computes while these talk; it waits for all others


class Load(NamedTuple):
    """The seconds of one rank's step, if nothing else held it up."""

    computing: float
    talking: dict[str, float]  # by axis


def peak_flops(cfg: Config, gpu: Gpu) -> float:
    slower = {"float32": 2, "float64": 16}.get(cfg.dtype, 1) if cfg.device == "cuda" else 1
    return gpu.tflops * 1e12 / slower


def idle_share(cfg: Config, world: int) -> float:
    """Of the schedule, if all stages take equally long."""
    if cfg.pp == 1:
        return 0.0
    n_micro, virtual = cfg.micro_batches(world), cfg.virtual_stages
    ticks = parallel.timeline(parallel.make_schedule(cfg.schedule, cfg.pp, n_micro, virtual))
    return 1 - sum(map(len, ticks.values())) / (cfg.pp * max(t.stop for t in ticks.values()))


def floor(cfg: Config, world: int, loads: list[Load], idle: float) -> float:
    busy = [
        load.computing + sum(t for axis, t in load.talking.items() if axis not in _OVERLAPPED)
        for load in loads
    ]
    pipeline = max(*busy, sum(busy) / len(busy) / (1 - idle))
    # ZeRO-1 talks only during the first forward pass and the last backward pass.
    quiet = 0 if cfg.shard_weights else 1 - 1 / cfg.micro_batches(world)
    ends = [
        max(own * quiet + load.talking.get("dp", 0), load.talking.get("pp", 0))
        for own, load in zip(busy, loads, strict=True)
    ]
    return max(pipeline, *ends)


def _seconds(gpu: Gpu, near: float, far: float, ring_ranks_here: int = 1) -> float:
    """To send so many bytes within the node and beyond it. A ring passes everything through every
    member, and leaves the node by the network adapters of all its ranks there."""
    return max(near / gpu.link, far / (gpu.network * ring_ranks_here)) / 1e9


def counted_load(cfg: Config, gpu: Gpu, rank: Rank) -> Load:
    talking: dict[str, float] = defaultdict(float)
    for (axis, kind, sizes), times in rank.calls.items():
        here = [size for peer, size in sizes if peer // gpu.linked == rank.rank // gpu.linked]
        total = sum(size for _, size in sizes)
        if kind in ("send", "all_to_all") or len(here) == len(sizes):
            talking[axis] += times * _seconds(gpu, sum(here), total - sum(here))
        else:
            talking[axis] += times * _seconds(gpu, total, total, len(here) + 1)
    return Load(rank.flops / peak_flops(cfg, gpu), dict(talking))


def guessed_load(cfg: Config, shape: ModelConfig, world: int, gpu: Gpu, stage: int) -> Load:
    """By formulas for the model as it is shipped. They only decide what a search counts first."""
    ranks, stage_of, n_micro = world // cfg.pp, cfg.stage_of, cfg.micro_batches(world)
    n_layers, parameters = stage_contents(shape, stage_of, stage)
    virtual = stage_of.count(stage)
    sparse = sum(count for kind, count in parameters.items() if kind.of_expert)
    dense = parameters.total() - sparse
    tokens = n_micro * cfg.micro_batch_size * cfg.seq_len / (cfg.tp * cfg.cp)  # between two layers
    forwards = 2 if cfg.recompute else 1
    matmul = {"bfloat16": 2, "float64": 8}.get(cfg.dtype, 4)
    master = max(4, matmul)

    def ring(size: int, stride: int, nbytes: float) -> float:
        sent, here = nbytes * (size - 1) / size, max(1, gpu.linked // stride)
        return _seconds(gpu, sent, sent if size > here else 0, here)

    def replicas(count: float, split: int) -> float:
        copies = min(cfg.optimizer_instances, ranks // split)
        sharers, nbytes = ranks // split // copies, count / split * master
        transfers = (
            n_micro * (1 + 2 * matmul / master) if cfg.shard_weights else 1 + matmul / master
        )
        shared = ring(sharers, split, nbytes) * transfers
        return shared + 2 * ring(copies, split * sharers, nbytes / sharers)

    looked_up = stage == stage_of[0] and not (stage == stage_of[-1] and shape.tie_embeddings)
    multiplied: float = dense - (shape.vocab_size * shape.n_embd if looked_up else 0)
    multiplied += sparse * shape.moe_top_k / (shape.n_expert or 1)
    attention = n_layers * shape.n_head * shape.head_dim * cfg.seq_len
    if cfg.dtype == "float64" and cfg.device == "cuda":  # unfused, it does the masked half too
        attention *= 2
    flops = 2 * (forwards + 2) * tokens * (multiplied + attention)
    if stage == stage_of[-1]:  # the logits that the head does not keep
        flops += 2 * tokens * shape.vocab_size * shape.n_embd * (1 - 2 / matmul)

    crossings = (forwards + 1) * n_layers * tokens * matmul
    experts, share = cfg.ep * cfg.etp, len(shape.expert_layers) / shape.n_layer
    trips = 2 * crossings * share * shape.moe_top_k * cfg.etp * shape.n_embd / experts
    near = min(experts, gpu.linked)
    keys = 2 * shape.n_kv_head * shape.head_dim
    talking = {
        "tp": ring(cfg.tp, 1, (4 - 2 * share) * crossings * cfg.tp * shape.n_embd),
        "cp": ring(cfg.cp, cfg.tp, crossings * cfg.cp * keys),
        "ep": _seconds(gpu, trips * (near - 1), trips * (experts - near)),
        "dp": replicas(dense, cfg.tp) + replicas(sparse, experts),
        "pp": ring(min(cfg.pp, 2), ranks, 4 * virtual * tokens * shape.n_embd * master),
    }
    return Load(flops / peak_flops(cfg, gpu), talking)


def guessed_idle_share(cfg: Config, world: int) -> float:
    bubble = (cfg.pp - 1) / (3 if cfg.has_weight_passes else 1) / cfg.stage_of.count(0)
    n_micro = cfg.micro_batches(world)
    if n_micro < cfg.pp:  # the pipe is never full, and no schedule helps
        bubble = cfg.pp - 1
    return bubble / (bubble + n_micro)
