"""Shapes and layouts that cannot be built are refused, each with a value that works."""

import dataclasses
import math

from model import ModelConfig
from support.errors import UsageError
from support.flags import Config


def _must_divide(part: str, n: int, whole: str, total: int) -> None:
    if total % n:
        divisor = max(d for d in range(1, min(n, total) + 1) if total % d == 0)
        raise UsageError(
            f"{part} ({n}) does not divide {whole} ({total}): make {part} {divisor}, "
            f"or {whole} {math.ceil(total / n) * n}"
        )


def check_shape(shape: ModelConfig) -> None:
    if shape.head_width is None:
        _must_divide("--n-head", shape.n_head, "--n-embd", shape.n_embd)
    _must_divide("--n-kv-head", shape.n_kv_head, "--n-head", shape.n_head)
    if shape.head_dim % 2:
        raise UsageError(
            f"rotary positions need an even head width, and --n-embd / --n-head is "
            f"{shape.head_dim}: use --n-embd {shape.n_embd + shape.n_head}"
        )
    if 0 < shape.n_expert < shape.moe_top_k:
        raise UsageError(
            f"--moe-top-k {shape.moe_top_k} exceeds the experts: use --moe-top-k {shape.n_expert}"
        )
    if shape.n_expert and not shape.expert_layers:
        raise UsageError(
            f"--moe-every {shape.moe_every} exceeds the layers: use --moe-every {shape.n_layer}"
        )


def fit_layout(cfg: Config, shape: ModelConfig, world: int) -> Config:
    """Refuse a layout that cannot be built, and choose what the user left open."""
    if world % (cfg.tp * cfg.cp * cfg.pp):
        raise UsageError(
            f"--tp {cfg.tp} x --cp {cfg.cp} x --pp {cfg.pp} does not divide "
            f"the number of ranks ({world}): launch with "
            f"torchrun --nproc-per-node {cfg.tp * cfg.cp * cfg.pp}"
        )
    dp = world // (cfg.tp * cfg.cp * cfg.pp)
    _must_divide("--tp", cfg.tp, "--n-head", shape.n_head)
    _must_divide("--tp", cfg.tp, "--n-kv-head", shape.n_kv_head)
    _must_divide("--tp", cfg.tp, "--seq-len", cfg.seq_len)
    if cfg.cp > 1:
        _must_divide("2 x --cp", 2 * cfg.cp, "--seq-len", cfg.seq_len)
        _must_divide("--tp x --cp", cfg.tp * cfg.cp, "--seq-len", cfg.seq_len)
    if len(shape.expert_layers) < shape.n_layer:
        _must_divide("--tp", cfg.tp, "--ffn-hidden", shape.ffn_hidden)
    if shape.vocab_size < cfg.tp:
        raise UsageError(f"--tp {cfg.tp} exceeds the vocabulary: use --vocab-size {cfg.tp}")
    if cfg.ep * cfg.etp > 1 and not shape.n_expert:
        raise UsageError(f"--ep and --etp split experts: add --n-expert {max(2, 2 * cfg.ep)}")
    _must_divide("--ep x --etp", cfg.ep * cfg.etp, "the ranks of a stage", world // cfg.pp)
    _must_divide("--ep", cfg.ep, "--n-expert", shape.n_expert)
    _must_divide("--etp", cfg.etp, "--ffn-hidden", shape.ffn_hidden)
    _must_divide("--optimizer-instances", cfg.optimizer_instances, "dp x cp", dp * cfg.cp)

    virtual = cfg.virtual_stages or (2 if cfg.schedule == "interleaved" else 1)
    if virtual > 1 and cfg.schedule != "interleaved":
        raise UsageError(f"--virtual-stages {virtual} needs --schedule interleaved")
    if cfg.pp * virtual > shape.n_layer:
        raise UsageError(
            f"--pp {cfg.pp} with {virtual} chunk(s) each leaves some of them none of the "
            f"{shape.n_layer} layers: use fewer, or --n-layer {cfg.pp * virtual}"
        )

    _must_divide("dp", dp, "--global-batch-size", cfg.global_batch_size)
    mine = cfg.global_batch_size // dp
    # By default: as large as sits well in a CPU's cache or a GPU's memory, yet enough of them to
    # fill a pipeline.
    limit = (16384 if cfg.device == "cuda" else 2048) // cfg.seq_len
    limit = max(1, min(limit, mine if cfg.pp == 1 else mine // (2 * cfg.pp)))
    micro = cfg.micro_batch_size or max(n for n in range(1, limit + 1) if mine % n == 0)
    _must_divide("--micro-batch-size", micro, "--global-batch-size / dp", mine)
    return dataclasses.replace(cfg, virtual_stages=virtual, micro_batch_size=micro)
