"""Tokens per second, peak memory and MFU."""

import resource
import sys

import torch

import parallel
from support.cards import find_card
from support.outline import active_parameters
from support.plan import Plan


def measure(plan: Plan, mesh: parallel.Mesh, seconds: float) -> dict[str, float]:
    """Speed and this rank's peak memory, and on a known GPU the share of its peak FLOP/s."""
    cfg, shape, _ = plan
    speed = cfg.global_batch_size * cfg.seq_len / seconds
    if cfg.device != "cuda":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
        return {"tokens_per_s": speed, "memory_mb": megabytes}
    metrics = {"tokens_per_s": speed, "memory_mb": torch.cuda.max_memory_allocated() / 1e6}
    card = find_card(torch.cuda.get_device_name())
    if card and cfg.dtype == "bfloat16":  # as in PaLM's appendix B; a lookup is not a product
        lookup = 0 if cfg.tie_embeddings else shape.vocab_size * cfg.n_embd
        flops = 6 * (active_parameters(shape, cfg.seq_len) - lookup)
        flops += 12 * cfg.n_layer * shape.n_head * shape.head_dim * cfg.seq_len
        metrics["mfu"] = speed * flops / (card.tflops * 1e12 * mesh.world.size)
    return metrics
