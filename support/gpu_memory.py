"""What to tell a user whose GPU turns out to be too small for the micro-batch."""

import torch

from model import ModelConfig
from support.config import Config
from support.errors import SMALLER, RankError
from support.rendezvous import from_launcher


def bytes_of_a_pass(cfg: Config, shape: ModelConfig, n_sequences: int) -> float:
    """What a micro-batch needs beside the weights, their gradients and the optimizer's state. It is
    rough, and errs on the high side; tools.plan counts it all."""
    matmul = getattr(torch, cfg.dtype).itemsize  # the bytes of a number in a matmul,
    master = max(4, matmul)  # and of a weight or a gradient
    top_k = shape.moe_top_k if shape.n_expert else 0
    # How many numbers a block keeps for each token.
    attention = 3 * (shape.n_head + shape.n_kv_head * cfg.cp) * shape.head_dim
    feed_forward = 3 * shape.ffn_hidden * (top_k or 1) + 4 * shape.n_embd * top_k * cfg.etp
    # Bytes for each token: of one block, of all that is kept for backward, and of the head.
    block_input = shape.n_embd * master
    block = 2 * block_input + (attention + feed_forward + 2 * shape.n_embd * cfg.tp) * matmul
    kept = shape.n_layer * (block_input if cfg.recompute else block)
    logits = 2 * shape.vocab_size + 3 * min(shape.vocab_size, 8192 * cfg.tp) * master
    tokens = n_sequences * cfg.seq_len / cfg.cp
    table_grads = shape.vocab_size * shape.n_embd * (matmul + master)
    return (tokens * (kept + block + logits) + table_grads) / cfg.tp


def too_small(cfg: Config, shape: ModelConfig) -> RankError:
    """The error for a step that runs out of memory. Ask for it while no step is under way."""
    remedy = f"lower {SMALLER}"
    if cfg.device == "cuda":
        free, _ = torch.cuda.mem_get_info()
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        room = 0.9 * (free + cached)  # the rest is for the gaps in the allocator's blocks
        # Each size that fits overwrites the remedy, so the remedy names the largest.
        for size in range(1, cfg.micro_batch_size):
            if cfg.global_batch_size % size == 0 and bytes_of_a_pass(cfg, shape, size) <= room:
                remedy = f"use --micro-batch-size {size}"
    return RankError(f"rank {from_launcher('RANK')} ran out of memory: {remedy}")
