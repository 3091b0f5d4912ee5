"""Rough formulas for the model as it is shipped. They are quick enough to sort the thousands of
layouts of a search, and decide only which of those are rehearsed."""

import math

import torch

from model import ModelConfig
from support.config import Config
from support.outline import count_parameters
from tools.plan._dry_run import most_alive
from tools.plan._gpus import Gpu
from tools.plan._step_time import Load, floor, peak_flops, seconds_to_send


def _parameters(cfg: Config, shape: ModelConfig, stage: int) -> tuple[float, float, int]:
    """A stage's parameters outside its experts and inside them, and its number of tables."""
    table, n_tables = shape.vocab_size * shape.n_embd, 2 - shape.tie_embeddings
    sparse = 3 * shape.n_embd * shape.ffn_hidden * shape.n_expert * len(shape.expert_layers)
    dense = count_parameters(shape, cfg.seq_len)[0] - sparse - n_tables * table
    mine = n_tables if cfg.pp == 1 else int(stage in (0, cfg.pp - 1))
    return dense / cfg.pp + mine * table, sparse / cfg.pp, mine


def peak(cfg: Config, shape: ModelConfig, world: int) -> float:
    """The bytes of the tensors on the fullest rank, which is at one end of the pipeline."""
    matmul, ranks = getattr(torch, cfg.dtype).itemsize, world // cfg.pp
    master, moments = max(4, matmul), 1 if cfg.optimizer == "muon" else 2
    gradient, state = 8 if cfg.bitwise else master, 0.0
    for count, split in zip(_parameters(cfg, shape, 0), (cfg.tp, cfg.ep * cfg.etp), strict=False):
        share = count / ranks * math.gcd(cfg.optimizer_instances, ranks // split)
        state += share * master * (moments + (cfg.shard_weights or matmul < master))
        state += share * gradient if cfg.shard_weights else count / split * (matmul + gradient)

    # Bytes for each of a rank's T/cp positions, in one block.
    width, top_k = shape.n_embd, shape.moe_top_k if shape.n_expert else 0
    heads = shape.n_head + shape.n_kv_head * cfg.cp
    split_up = 2 * heads * shape.head_dim + 3 * shape.ffn_hidden * (top_k or 1)
    block = (2 * width * master + (split_up + 4 * width * top_k * cfg.etp) * matmul) / cfg.tp
    block += 2 * width * matmul
    layer = width * master / cfg.tp if cfg.recompute else block
    tokens, rows = cfg.micro_batch_size * cfg.seq_len / cfg.cp, shape.vocab_size / cfg.tp
    kept = tokens * layer * shape.n_layer / cfg.pp
    first = kept * most_alive(cfg, min(cfg.micro_batches(world), 4 * cfg.pp), 0) + block * tokens
    table_grad = rows * width * 2 * (matmul + master * cfg.shard_weights)
    last = kept + max(tokens * (2 * rows + 2 * min(rows, 8192) * master), table_grad)
    if cfg.has_weight_passes():  # on the last stage, the matmuls' inputs wait for their W
        last += (
            0.8 * block * tokens * shape.n_layer / cfg.pp * min(cfg.pp, cfg.micro_batches(world))
        )
    return state + max(first, last)


def _load(cfg: Config, shape: ModelConfig, world: int, gpu: Gpu, stage: int) -> Load:
    ranks, n_micro, n_layers = world // cfg.pp, cfg.micro_batches(world), shape.n_layer / cfg.pp
    tokens = n_micro * cfg.micro_batch_size * cfg.seq_len / (cfg.tp * cfg.cp)  # between two layers
    forwards, matmul = 1 + cfg.recompute, getattr(torch, cfg.dtype).itemsize
    master, (dense, sparse, n_tables) = max(4, matmul), _parameters(cfg, shape, stage)

    def ring(size: int, stride: int, nbytes: float) -> float:
        sent, here = nbytes * (size - 1) / size, max(1, gpu.linked // stride)
        return seconds_to_send(gpu, sent, sent if size > here else 0, here)

    def replicas(count: float, split: int) -> float:
        copies = min(cfg.optimizer_instances, ranks // split)
        sharers, nbytes = ranks // split // copies, count / split * master
        times = n_micro * (1 + 2 * matmul / master) if cfg.shard_weights else 1 + matmul / master
        among_copies = 2 * ring(copies, split * sharers, nbytes / sharers)
        return ring(sharers, split, nbytes) * times + among_copies

    looked_up = (n_tables - (stage == cfg.pp - 1)) * shape.vocab_size * shape.n_embd
    multiplied = dense - looked_up + sparse * shape.moe_top_k / (shape.n_expert or 1)
    attention = n_layers * shape.n_head * shape.head_dim * cfg.seq_len
    crossings = (forwards + 1) * n_layers * tokens * matmul
    experts, share = cfg.ep * cfg.etp, len(shape.expert_layers) / shape.n_layer
    trips = 2 * crossings * share * shape.moe_top_k * cfg.etp * shape.n_embd / experts
    near, handed_on = min(experts, gpu.linked), 4 * cfg.virtual_stages * tokens * shape.n_embd
    talking = {
        "tp": ring(cfg.tp, 1, (4 - 2 * share) * crossings * cfg.tp * shape.n_embd),
        "cp": ring(cfg.cp, cfg.tp, crossings * cfg.cp * 2 * shape.n_kv_head * shape.head_dim),
        "ep": seconds_to_send(gpu, trips * (near - 1), trips * (experts - near)),
        "dp": replicas(dense, cfg.tp) + replicas(sparse, experts),
        "pp": ring(min(cfg.pp, 2), ranks, handed_on * master),
    }
    flops = 2 * (forwards + 2) * tokens * (multiplied + attention)
    return Load(flops / peak_flops(cfg, gpu), talking)


def seconds(cfg: Config, shape: ModelConfig, world: int, gpu: Gpu) -> tuple[float, float]:
    """As `floor` gives them."""
    bubble, n_micro = cfg.pp - 1.0, cfg.micro_batches(world)
    if n_micro >= cfg.pp:  # or the pipe is never full, and no schedule helps
        bubble /= (3 if cfg.has_weight_passes() else 1) * cfg.stage_of.count(0)
    first, last = (_load(cfg, shape, world, gpu, stage) for stage in (0, cfg.pp - 1))
    return floor(cfg, world, [first] * (cfg.pp - 1) + [last], bubble / (bubble + n_micro))
