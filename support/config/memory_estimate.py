"""What a run needs of memory, and what there is.

Start-up has only a moment, so it works from one layer of each kind. `tools.plan` takes longer, and
runs the real step.
"""

import contextlib
import dataclasses
import functools
import math
import os
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import parallel
from model import ModelConfig, Transformer
from support.config.constraints import divisors
from support.config.flags import Config
from support.config.gpu_specs import room_for_tensors
from support.errors import UsageError

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Need(NamedTuple):
    """Bytes on one rank. Each is a floor, so that no run which would fit is refused."""

    state: float  # weights, gradients and optimizer state
    activations: float
    batch: float  # this step's tokens and the next step's, on the host
    snapshot: float  # the copy that a save writes from, on the host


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


def least_need(cfg: Config, shape: ModelConfig, world: int, stage: int) -> Need:
    (master, matmul), ranks = _widths(cfg), world // cfg.pp
    state = snapshot = 0.0
    stage_of = cfg.stage_of
    n_layers, parameters = stage_contents(shape, stage_of, stage)
    for kind, count in parameters.items():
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

    # The backward pass needs each layer's input, and the two halves of its SwiGLU.
    per_token = shape.n_embd * master + (0 if cfg.recompute else 2 * shape.ffn_hidden * matmul)
    tokens = cfg.micro_batch_size * cfg.seq_len / (cfg.tp * cfg.cp)
    activations = tokens * per_token * n_layers if cfg.steps else 0
    sequences = cfg.global_batch_size * cfg.tp * cfg.cp / ranks if cfg.steps else 0
    return Need(state, activations, 16 * sequences * cfg.seq_len, snapshot)


# --- The default micro-batch ---------------------------------------------------------------------


def likely_peak(cfg: Config, shape: ModelConfig, world: int, old_gpu: bool = False) -> float:
    """An estimate of the tensors on the fullest GPU. A test holds it to `tools.plan`'s count."""
    master, matmul = _widths(cfg)
    width, attention = shape.n_embd, (shape.n_head + shape.n_kv_head) * shape.head_dim
    # Bytes for each of a rank's T/cp positions, in one block.
    block = (2 * width * master + 2 * attention * matmul) / cfg.tp + 2 * width * matmul
    block += attention * master / cfg.tp if shape.qk_norm else 0
    block += 2 * shape.n_kv_head * shape.head_dim * matmul * (cfg.cp - 1) / cfg.tp
    block += 3 * shape.ffn_hidden * matmul / cfg.tp * (shape.moe_top_k if shape.n_expert else 1)
    block += 4 * width * matmul * shape.moe_top_k * cfg.etp / cfg.tp if shape.n_expert else 0
    # A GPU has no fused attention in float64, nor in bfloat16 if it is older than Ampere.
    unfused = cfg.dtype == "float64" or (old_gpu and cfg.dtype == "bfloat16")
    scores = shape.n_head / cfg.tp * cfg.seq_len * master if unfused and cfg.device == "cuda" else 0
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
        if stage == stage_of[-1]:
            kept += 2 * rows * (alive - 1) if alive == n_micro and not cfg.recompute else 0
            moments.append(table + max(head * tokens, table_grad))
        peaks.append(least_need(cfg, shape, world, stage).state + kept * tokens + max(moments))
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


def default_micro_batch(
    cfg: Config, shape: ModelConfig, world: int, gpu: float | None, old_gpu: bool = False
) -> int:
    """Of the sizes that waste little when the batch is dealt out, the largest that sits well in a
    CPU's cache or on a GPU, leaves enough micro-batches to fill a pipeline, and fits a `gpu` of so
    many bytes. Free memory has no say: it would make one launch round otherwise than the next."""
    batch = cfg.global_batch_size
    limit = (16384 if cfg.device == "cuda" else 2048) // cfg.seq_len
    if cfg.bitwise:  # the same on any number of ranks, and with something to deal out
        limit, world = min(limit, batch // 8), cfg.tp * cfg.cp
        plain: Any = {"pp": 1, "ep": 1, "etp": 1, "virtual_stages": 1, "optimizer_instances": 1}
        cfg = dataclasses.replace(
            cfg, schedule="1f1b", recompute=False, shard_weights=False, **plain
        )
    mine = math.ceil(batch / cfg.dp(world))
    limit = min(limit, mine if cfg.pp == 1 else mine // (2 * cfg.pp))
    most = mine * (1.05 if batch % cfg.dp(world) else 1)  # sequences that a rank may run
    for size in reversed(divisors(batch)):
        trial = dataclasses.replace(cfg, micro_batch_size=size)
        if size > limit or trial.micro_batches(world) * size > most:
            continue
        if gpu is None or likely_peak(trial, shape, world, old_gpu) <= room_for_tensors(gpu):
            return size
    return 1


# --- What there is -------------------------------------------------------------------------------


def machine_limits() -> Iterator[tuple[float, str]]:
    """What Linux gives all the ranks here together. Other systems swap without a fixed end."""
    with contextlib.suppress(OSError):
        lines = map(str.split, (_PROC / "meminfo").read_text().splitlines())
        size = {words[0]: 1024 * int(words[1]) for words in lines}
        swap = size["SwapTotal:"]
        yield size["MemTotal:"] + swap, "this machine has"
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
                for folder in Path(group), *Path(group).parents:
                    file = _CGROUPS / controller / folder.relative_to("/") / name
                    with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
                        yield int(file.read_text()) + swap, "this job's cgroup allows"


def check_memory(cfg: Config, shape: ModelConfig, world: int, gpu: float | None) -> None:
    """Refuse a run that cannot fit on the `gpu`, in this process, or on this machine."""
    stages = [least_need(cfg, shape, world, stage) for stage in range(cfg.pp)]
    if gpu is not None:
        on_gpu = (need._replace(batch=0, snapshot=0) for need in stages)
        _refuse(cfg, world, max(on_gpu, key=sum), "a rank needs", gpu, "its GPU has")
        stages = [need._replace(state=0, activations=0) for need in stages]

    first = int(os.environ.get("RANK", 0)) - int(os.environ.get("LOCAL_RANK", 0))
    neighbours = range(first, first + min(world, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    here = [stages[rank % world * cfg.pp // world] for rank in neighbours]
    for kind, option in (resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            who = "a rank needs" if world > 1 else "the run needs"
            _refuse(cfg, world, max(here, key=sum), who, limit, f"ulimit {option} allows")
    who = f"the {len(here)} ranks here need" if len(here) > 1 else "the run needs"
    together = Need(*map(sum, zip(*here, strict=True)))
    for there_is, source in sorted(machine_limits())[:1]:
        _refuse(cfg, world, together, who, there_is, source)


def _refuse(cfg: Config, world: int, need: Need, who: str, there_is: float, source: str) -> None:
    if sum(need) <= there_is:
        return
    split = "--tp or --pp" + (" or --ep" if cfg.n_expert else "")
    if world > cfg.tp * cfg.pp and not cfg.shard_weights:
        split = f"--shard-weights, {split}"
    smaller = "lower --n-embd or --n-layer" + (" or --n-expert" if cfg.n_expert else "")
    if cfg.init_from or cfg.branch_from:
        smaller = "take a smaller model"
    recompute = "" if cfg.recompute else ", or use --recompute"
    _, largest, remedy = max(
        (
            need.state + need.snapshot,
            "weights, gradients and optimizer state" if need.state else "the copy that is saved",
            f"{smaller}, or spread it over more GPUs or machines with {split}",
        ),
        (need.activations, "activations", f"lower --micro-batch-size or --seq-len{recompute}"),
        (need.batch, "the batch", "lower --global-batch-size or --seq-len"),
    )
    raise UsageError(
        f"{who} at least {sum(need) / 1e9:,.1f} GB of memory, most of it for {largest}, and "
        f"{source} {there_is / 1e9:,.1f} GB: {remedy}"
    )
