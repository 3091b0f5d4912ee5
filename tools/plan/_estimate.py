"""Formulas for a layout's memory, from one layer of each kind. They are quick enough to sort the
thousands of layouts of a search."""

import dataclasses
import functools
import math
from collections import Counter
from typing import NamedTuple

import torch

import parallel
from model import ModelConfig, Transformer
from support.config import Config


class _Kind(NamedTuple):
    """What decides how a parameter is split, and what is kept for it."""

    of_expert: bool
    by_muon: bool
    frozen: bool
    only_in_matmuls: bool


@functools.lru_cache(maxsize=8)
def _sample(shape: ModelConfig) -> list[Counter[_Kind]]:
    """The parameters of the embedding, the block and the head of a model with one layer."""
    net = Transformer(shape, 1, parallel.Mesh(torch.device("meta")))
    counts: list[Counter[_Kind]] = [Counter() for _ in net.layers]
    for count, layer in zip(counts, net.layers, strict=True):
        for path, param in layer.named_parameters():
            shard = vars(param)["shard"]
            by_muon, frozen = shard.role in ("input", "output"), not param.requires_grad
            kind = _Kind(".experts." in path, by_muon, frozen, shard.only_in_matmuls)
            count[kind] += param.numel()
    return counts


@functools.lru_cache(maxsize=4096)
def stage_contents(
    shape: ModelConfig, stage_of: tuple[int, ...], stage: int
) -> tuple[int, Counter[_Kind]]:
    """The layers and the parameters of a whole pipeline stage."""
    chunks = zip(parallel.split_evenly(shape.n_layer, len(stage_of)), stage_of, strict=True)
    layers = [layer for chunk, its_stage in chunks if its_stage == stage for layer in chunk]
    total: Counter[_Kind] = Counter()
    for layer in layers:
        experts = shape.n_expert if layer in shape.expert_layers else 0
        one_layer = dataclasses.replace(shape, n_layer=1, moe_every=1, n_expert=experts)
        embedding, *blocks, head = _sample(one_layer)
        total = sum(blocks, total)
    if stage == stage_of[0]:
        total += embedding
    if stage == stage_of[-1] and not (stage == stage_of[0] and shape.tie_embeddings):
        total += head
    return len(layers), total


def _widths(cfg: Config) -> tuple[int, int]:
    """Bytes in a number: of the weights, and of the matmuls."""
    matmul = getattr(torch, cfg.dtype).itemsize
    return max(4, matmul), matmul


def at_rest(cfg: Config, shape: ModelConfig, world: int, stage: int) -> tuple[float, float]:
    """The bytes of a rank's weights, gradients and optimizer state, and those that it saves."""
    (master, matmul), ranks = _widths(cfg), world // cfg.pp
    state = snapshot = 0.0
    stage_of = cfg.stage_of
    for kind, count in stage_contents(shape, stage_of, stage)[1].items():
        split = cfg.ep * cfg.etp if kind.of_expert else cfg.tp
        share = count / ranks * math.gcd(cfg.optimizer_instances, ranks // split)
        moments = 1 if kind.by_muon and cfg.optimizer == "muon" else 2
        gradients, moments = (0, 0) if kind.frozen else (1, moments)
        # --bitwise adds gradients up in float64, and keeps a rounded share of them beside that.
        summed, rounded = (8, master % 8) if cfg.bitwise else (master, 0)
        state += share * (gradients * rounded + moments * master)
        if cfg.shard_weights:
            state += share * (master + gradients * summed)
        elif kind.only_in_matmuls and matmul < master:  # only the share is in float32
            state += share * master + count / split * (matmul + gradients * summed)
        else:
            state += count / split * (master + gradients * summed)
        snapshot += count / ranks * (1 + moments) * master
    ends = sorted({stage_of[0], stage_of[-1]})
    if shape.tie_embeddings and stage in ends[1:]:  # the other end saves the table
        one_layer = dataclasses.replace(shape, n_layer=1, moe_every=1, n_expert=0)
        moments = 0 if any(kind.frozen for kind in _sample(one_layer)[0]) else 2
        snapshot -= (1 + moments) * shape.vocab_size * shape.n_embd / ranks * master
    return state, snapshot


def likely_peak(cfg: Config, shape: ModelConfig, world: int) -> float:
    """An estimate of the tensors on the fullest GPU. A test holds it to `tools.plan`'s count."""
    master, matmul = _widths(cfg)
    width, attention = shape.n_embd, (shape.n_head + shape.n_kv_head) * shape.head_dim
    # Bytes for each of a rank's T/cp positions, in one block.
    block = (2 * width * master + 2 * attention * matmul) / cfg.tp + 2 * width * matmul
    block += attention * master / cfg.tp if shape.qk_norm else 0
    block += 2 * shape.n_kv_head * shape.head_dim * matmul * (cfg.cp - 1) / cfg.tp
    block += 3 * shape.ffn_hidden * matmul / cfg.tp * (shape.moe_top_k if shape.n_expert else 1)
    block += 4 * width * matmul * shape.moe_top_k * cfg.etp / cfg.tp if shape.n_expert else 0
    unfused = cfg.dtype == "float64" and cfg.device == "cuda"  # there attention stores its scores
    scores = shape.n_head / cfg.tp * cfg.seq_len * master if unfused else 0
    block += scores
    rows = shape.vocab_size / cfg.tp
    head = 2 * rows + 2 * min(rows, 8192) * master + 3 * width * master
    # The table's gradient comes in blocks while the logits go, and is then joined. The rows are
    # cast if they are looked up too, and ZeRO-3 gathers them and sums their gradient at once.
    gathered = master if shape.tie_embeddings else matmul
    table = rows * width * (gathered * cfg.shard_weights + matmul * (gathered > matmul))
    table_grad = rows * width * (gathered + (master if cfg.shard_weights else gathered))

    n_micro, stage_of = cfg.micro_batches(world), cfg.stage_of
    tokens, peaks = cfg.micro_batch_size * cfg.seq_len / cfg.cp, []
    few = min(n_micro, 2 * cfg.pp + 2)  # a pipeline repeats itself, unless it keeps them all alive
    for stage, (alive, waiting) in enumerate(_held(cfg.schedule, cfg.pp, few, cfg.virtual_stages)):
        alive = n_micro if alive == few else alive
        n_layers, _ = stage_contents(shape, stage_of, stage)
        kept = alive * n_layers * (width * master / cfg.tp if cfg.recompute else block)
        in_backward = block * (1.5 if cfg.recompute else 0.5) + 2 * scores
        if cfg.has_weight_passes:  # the matmuls' inputs and gradients wait for their W
            kept += 0.8 * block * n_layers * waiting
            in_backward += 0.8 * block * n_layers if cfg.recompute else 0
        moments = [in_backward * tokens]
        if stage == stage_of[0]:  # the embedding's gradient, and under ZeRO-3 its rows and its sum
            moments.append(rows * width * master * (3 if cfg.shard_weights else 1) - kept * tokens)
        if stage == stage_of[-1]:
            kept += 2 * rows * (alive - 1) if alive == n_micro and not cfg.recompute else 0
            moments.append(table + max(head * tokens, table_grad))
        peaks.append(at_rest(cfg, shape, world, stage)[0] + kept * tokens + max(moments))
    return max(peaks)


@functools.lru_cache(maxsize=1024)
def _held(name: str, pp: int, n_micro: int, virtual: int) -> list[tuple[float, float]]:
    """At each stage's fullest moment, the micro-batches that wait for their B, and for their W."""
    stages = []
    for actions in parallel.make_schedule(name, pp, n_micro, virtual):
        has_w, n_chunks = any(a.kind == "W" for a in actions), len({a.chunk for a in actions})
        done, moments = Counter[str](), []
        for action in actions:
            done[action.kind] += 1
            if action.kind == "F":
                moments.append((done["F"] - done["B"], done["B"] - done["W"] if has_w else 0))
        alive, waiting = max(moments, key=sum)
        stages.append((alive / n_chunks, waiting / n_chunks))
    return stages
