"""rules."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from parallel import make_schedule
from support.config import Config, dashed


def fill_in(cfg: Config) -> Config:
    """The defaults that follow from other flags."""
    lr = (1e-4 if cfg.init_from else 3e-3) if cfg.lr is None else cfg.lr
    derived: Any = dict(n_kv_head=cfg.n_head, ffn_hidden=32 * math.ceil(cfg.n_embd / 12))
    derived |= dict(lr=lr, min_lr=lr / 10, warmup_steps=min(50, cfg.steps // 10))
    # A single gate that is scaled to 1 would give the router no gradient.
    derived |= dict(moe_norm_gates=cfg.moe_top_k > 1, init_std=(3 * cfg.n_embd) ** -0.5)
    derived |= dict(virtual_stages=2 if cfg.schedule == "interleaved" else 1)
    return dataclasses.replace(cfg, **{k: v for k, v in derived.items() if vars(cfg)[k] is None})


def default_micro_batch(cfg: Config, world: int) -> int:
    """The largest that sits well in a CPU's cache or on a GPU, leaves enough micro-batches to fill
    a pipeline, and wastes little when the batch is dealt out."""
    batch, dp = cfg.global_batch_size, 1 if cfg.bitwise else cfg.dp(world)
    mine = math.ceil(batch / dp)
    # Under --bitwise it is the same on any number of ranks, and leaves something to deal out.
    most = batch // 8 if cfg.bitwise else mine if cfg.pp == 1 else mine // (2 * cfg.pp)
    for size in range(min(most, (16384 if cfg.device == "cuda" else 2048) // cfg.seq_len), 0, -1):
        run = math.ceil(batch / size / dp) * size  # sequences, with the spare ones
        if batch % size == 0 and run <= mine * (1.05 if batch % dp else 1):
            return size
    return 1


def problems(cfg: Config, world: int) -> Iterator[str]:
    """Why filled-in settings cannot be built. Take only the first: later rules rely on it."""
    size, name = vars(cfg) | {"ranks": world}, cfg.schedule
    if cfg.n_layer // cfg.moe_every * cfg.n_expert > 2**17:  # start-up builds every one
        yield f"all layers' experts are past the limit of {2**17:,}: lower --n-expert"
    if cfg.ep * cfg.etp > 1 and not cfg.n_expert:
        yield "--ep and --etp split experts, and the model has none: give --n-expert"

    # In each rule, the product of the other flags has to divide the last one.
    rules = ["n_head n_embd"] * (not cfg.head_dim) + ["n_kv_head n_head", "tp cp pp ranks"]
    rules += ["tp n_head", "tp n_kv_head", "tp cp seq_len", "ep n_expert", "etp ffn_hidden"]
    rules += ["tp ffn_hidden"] * (not cfg.n_expert or cfg.moe_every > 1)
    rules += ["ep etp pp ranks", "optimizer_instances tp pp ranks"]
    rules += ["micro_batch_size global_batch_size"] * bool(cfg.micro_batch_size)
    for *parts, whole in map(str.split, rules):
        if size[whole] % (product := math.prod(size[name] for name in parts)):
            factors = " x ".join(f"{dashed(name)} {size[name]}" for name in parts if size[name] > 1)
            what = "the number of ranks that torchrun starts" if whole == "ranks" else dashed(whole)
            remedy = f"choose a divisor of that, or make it a multiple of {product}"
            yield f"{factors} does not divide {what} ({size[whole]}): {remedy}"

    if (cfg.head_dim or cfg.n_embd // cfg.n_head) % 2:
        yield "rotary positions need an even head width: give an even --head-dim"
    if cfg.cp > 1 and cfg.seq_len % (2 * cfg.cp):
        yield f"--cp cuts a sequence into {2 * cfg.cp} pieces: make --seq-len a multiple of that"
    if cfg.tp > (cfg.vocab_size or cfg.tp):
        yield f"--tp {cfg.tp} exceeds the vocabulary: use --vocab-size {cfg.tp}"
    for part, whole in ("moe_top_k", "n_expert"), ("moe_every", "n_layer"):
        if cfg.n_expert and size[part] > size[whole]:
            yield f"{dashed(part)} exceeds {dashed(whole)}: use {dashed(part)} {size[whole]}"
    if cfg.virtual_stages > 1 and make_schedule(name, 1, 1, 2) == make_schedule(name, 1, 1):
        yield f"--virtual-stages is not for --schedule {cfg.schedule}: use --schedule interleaved"
    if (n := cfg.pp * cfg.virtual_stages) > cfg.n_layer or (n := len(cfg.stage_of)) > cfg.n_layer:
        yield f"the pipeline has {n} chunks, and each needs a layer: lower --pp, or raise --n-layer"
    if cfg.decay_steps and cfg.lr_schedule != "wsd":
        yield f"--decay-steps is not for --lr-schedule {cfg.lr_schedule}: use --lr-schedule wsd"
    if cfg.decay_steps and 0 < cfg.steps < (needed := cfg.warmup_steps + cfg.decay_steps):
        yield f"--decay-steps and the warm-up take {needed} steps: lower them, or raise --steps"
    if cfg.lr < cfg.min_lr and cfg.lr_schedule != "constant":
        yield f"--min-lr {cfg.min_lr:g} is above --lr: use --min-lr {cfg.lr / 10:g}"
