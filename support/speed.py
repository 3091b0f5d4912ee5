"""Tokens per second, peak memory and MFU."""

import resource
import sys

import torch

import parallel
from support.outline import active_parameters
from support.plan import Plan

_BFLOAT16_TFLOPS = {  # each card's peak without sparsity; the first name that matches counts
    **{"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "B200": 2250},
    **{"A100": 312, "L40S": 362, "RTX 4090": 165},
}


def measure(plan: Plan, mesh: parallel.Mesh, seconds: float) -> dict[str, float]:
    """Speed and this rank's peak memory, and on a known GPU the share of its peak FLOP/s."""
    cfg, shape, _ = plan
    speed = cfg.global_batch_size * cfg.seq_len / seconds
    if cfg.device != "cuda":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
        return {"tokens_per_s": speed, "memory_mb": megabytes}
    metrics = {"tokens_per_s": speed, "memory_mb": torch.cuda.max_memory_allocated() / 1e6}
    card = torch.cuda.get_device_name()
    peaks = [peak for name, peak in _BFLOAT16_TFLOPS.items() if name in card]
    if peaks and cfg.dtype == "bfloat16":  # as in PaLM's appendix B; a lookup is not a product
        lookup = 0 if cfg.tie_embeddings else shape.vocab_size * cfg.n_embd
        flops = 6 * (active_parameters(shape, cfg.seq_len) - lookup)
        flops += 12 * cfg.n_layer * shape.n_head * shape.head_dim * cfg.seq_len
        metrics["mfu"] = speed * flops / (peaks[0] * 1e12 * mesh.world.size)
    return metrics
