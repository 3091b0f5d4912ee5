"""Rough formulas for the model as it is shipped. They are quick enough to sort the thousands of
layouts of a search, and decide only which of those are rehearsed."""

import math
from typing import NamedTuple

import torch

from model import ModelConfig
from support.config import Config
from support.outline import count_parameters
from tools.plan._dry_run import most_alive
from tools.plan._gpus import Gpu
from tools.plan._step_time import Load, floor, peak_flops, seconds_to_send


class _Parameters(NamedTuple):
    """Those of the first pipeline stage, or of the last."""

    dense: float  # all but the experts'
    sparse: float
    n_tables: int  # the embedding and the head


def _parameters(cfg: Config, shape: ModelConfig) -> _Parameters:
    table = shape.vocab_size * shape.n_embd
    n_tables = 1 if shape.tie_embeddings else 2
    sparse = 3 * shape.n_embd * shape.ffn_hidden * shape.n_expert * len(shape.expert_layers)
    dense = count_parameters(shape, cfg.seq_len)[0] - sparse - n_tables * table
    if cfg.pp > 1:
        n_tables = 1
    return _Parameters(dense / cfg.pp + n_tables * table, sparse / cfg.pp, n_tables)


def _itemsizes(cfg: Config) -> tuple[int, int]:
    """The bytes of a number in a matmul, and of a master weight."""
    matmul = getattr(torch, cfg.dtype).itemsize
    return matmul, max(4, matmul)


# --- Memory --------------------------------------------------------------------------------------


def _state(cfg: Config, count: float, split: int, ranks: int) -> float:
    """A rank's bytes for the weights, gradients and moments of `count` parameters, where a stage
    has so many `ranks`, and `split` of those divide the parameters' rows."""
    matmul, master = _itemsizes(cfg)
    gradient = 8 if cfg.bitwise else master
    for_updates = master * (1 if cfg.optimizer == "muon" else 2)
    if cfg.shard_weights or matmul < master:  # the master weights are a copy of their own
        for_updates += master
    share = count / ranks * math.gcd(cfg.optimizer_instances, ranks // split)
    if cfg.shard_weights:
        return share * (for_updates + gradient)
    return share * for_updates + count / split * (matmul + gradient)


def _block(cfg: Config, shape: ModelConfig) -> float:
    """The bytes that one block keeps for its backward pass, for each of a rank's T/cp positions."""
    matmul, master = _itemsizes(cfg)
    top_k = shape.moe_top_k if shape.n_expert else 0
    attention = 2 * (shape.n_head + shape.n_kv_head * cfg.cp) * shape.head_dim
    feed_forward = 3 * shape.ffn_hidden * (top_k or 1)
    routed = 4 * shape.n_embd * top_k * cfg.etp
    split_up = 2 * shape.n_embd * master + (attention + feed_forward + routed) * matmul
    return split_up / cfg.tp + 2 * shape.n_embd * matmul


def peak(cfg: Config, shape: ModelConfig, world: int) -> float:
    """The bytes of the tensors on the fullest rank, which is at one end of the pipeline."""
    matmul, master = _itemsizes(cfg)
    ranks = world // cfg.pp
    dense, sparse, _ = _parameters(cfg, shape)
    state = _state(cfg, dense, cfg.tp, ranks) + _state(cfg, sparse, cfg.ep * cfg.etp, ranks)

    # The activations of one micro-batch: in a block that runs, and kept in all of a stage's blocks.
    n_micro = cfg.micro_batches(world)
    n_layers = shape.n_layer / cfg.pp
    tokens = cfg.micro_batch_size * cfg.seq_len / cfg.cp
    block = tokens * _block(cfg, shape)
    block_input = tokens * shape.n_embd * master / cfg.tp
    kept = n_layers * (block_input if cfg.recompute else block)
    first_stage = kept * most_alive(cfg, min(n_micro, 4 * cfg.pp), stage=0) + block

    rows = shape.vocab_size / cfg.tp
    logits = tokens * (2 * rows + 2 * min(rows, 8192) * master)
    table_grad = 2 * rows * shape.n_embd * (matmul + master if cfg.shard_weights else matmul)
    last_stage = kept + max(logits, table_grad)
    if cfg.has_weight_passes():  # the matmuls' inputs wait for their W
        last_stage += 0.8 * block * n_layers * min(cfg.pp, n_micro)
    return state + max(first_stage, last_stage)


# --- Time ----------------------------------------------------------------------------------------


def _ring(gpu: Gpu, size: int, stride: int, nbytes: float) -> float:
    """The seconds of an all-gather or a reduce-scatter, among ranks that are `stride` apart."""
    sent = nbytes * (size - 1) / size
    ranks_here = max(1, gpu.linked // stride)
    return seconds_to_send(gpu, sent, sent if size > ranks_here else 0, ranks_here)


def _among_replicas(cfg: Config, world: int, gpu: Gpu, count: float, split: int) -> float:
    """The seconds for summing the gradients of `count` parameters, and gathering their weights."""
    matmul, master = _itemsizes(cfg)
    replicas = world // cfg.pp // split
    copies = min(cfg.optimizer_instances, replicas)
    sharers = replicas // copies
    nbytes = count / split * master  # of the gradients. The weights travel in the matmuls' dtype
    times = 1 + matmul / master
    if cfg.shard_weights:
        times = cfg.micro_batches(world) * (1 + 2 * matmul / master)
    among_copies = 2 * _ring(gpu, copies, split * sharers, nbytes / sharers)
    return _ring(gpu, sharers, split, nbytes) * times + among_copies


def _talking(cfg: Config, shape: ModelConfig, world: int, gpu: Gpu) -> dict[str, float]:
    """A rank's seconds on each axis."""
    matmul, master = _itemsizes(cfg)
    dense, sparse, _ = _parameters(cfg, shape)
    passes = 3 if cfg.recompute else 2  # through a layer
    # The bytes of one number for each token, in each pass through each layer.
    crossings = passes * shape.n_layer / cfg.pp * _tokens(cfg, world) * matmul
    sparse_share = len(shape.expert_layers) / shape.n_layer
    experts = cfg.ep * cfg.etp  # ranks
    near = min(experts, gpu.linked)
    to_each = 2 * crossings * sparse_share * shape.moe_top_k * cfg.etp * shape.n_embd / experts
    gathered = (4 - 2 * sparse_share) * crossings * cfg.tp * shape.n_embd
    keys_and_values = crossings * cfg.cp * 2 * shape.n_kv_head * shape.head_dim
    handed_on = 4 * cfg.virtual_stages * _tokens(cfg, world) * shape.n_embd * master
    return {
        "tp": _ring(gpu, cfg.tp, 1, gathered),
        "cp": _ring(gpu, cfg.cp, cfg.tp, keys_and_values),
        "ep": seconds_to_send(gpu, to_each * (near - 1), to_each * (experts - near)),
        "dp": _among_replicas(cfg, world, gpu, dense, cfg.tp)
        + _among_replicas(cfg, world, gpu, sparse, experts),
        "pp": _ring(gpu, min(cfg.pp, 2), world // cfg.pp, handed_on),
    }


def _tokens(cfg: Config, world: int) -> float:
    """That a rank holds between two layers, in all of a step."""
    return cfg.micro_batches(world) * cfg.micro_batch_size * cfg.seq_len / (cfg.tp * cfg.cp)


def _computing(cfg: Config, shape: ModelConfig, world: int, gpu: Gpu, has_head: bool) -> float:
    """A rank's seconds of matmuls and attention."""
    dense, sparse, n_tables = _parameters(cfg, shape)
    only_looked_up = (n_tables - 1 if has_head else n_tables) * shape.vocab_size * shape.n_embd
    multiplied = dense - only_looked_up + sparse * shape.moe_top_k / (shape.n_expert or 1)
    attention = shape.n_layer / cfg.pp * shape.n_head * shape.head_dim * cfg.seq_len
    forwards = 4 if cfg.recompute else 3  # a backward pass costs two
    return 2 * forwards * _tokens(cfg, world) * (multiplied + attention) / peak_flops(cfg, gpu)


def seconds(cfg: Config, shape: ModelConfig, world: int, gpu: Gpu) -> tuple[float, float]:
    """As `floor` gives them."""
    n_micro = cfg.micro_batches(world)
    bubble = cfg.pp - 1.0  # in micro-batches
    if n_micro >= cfg.pp:  # or the pipe is never full, and no schedule helps
        bubble /= (3 if cfg.has_weight_passes() else 1) * cfg.stage_of.count(0)
    talking = _talking(cfg, shape, world, gpu)
    early = Load(_computing(cfg, shape, world, gpu, has_head=False), talking)
    last = Load(_computing(cfg, shape, world, gpu, has_head=True), talking)
    return floor(cfg, world, [early] * (cfg.pp - 1) + [last], bubble / (bubble + n_micro))
