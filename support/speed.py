"""speed."""

import re
import resource
import sys
import time
from typing import Any

import torch

from support.outline import count_parameters
from support.settings import Plan

# Each GPU's peak in bfloat16 without sparsity. tools/plan/_gpus.py names the sources.
TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "GH200": 989, "H200 NVL": 835}
TFLOPS |= {"H200": 989, "GB200": 2500, "B200": 2250, "A100": 312, "L40S": 362, "A6000": 155}
TFLOPS |= {"RTX 4090": 165}


def find_gpu(name: str, table: dict[str, Any]) -> Any:
    """The first entry whose whole words are in the name: an RTX A1000 is no A100. A laptop's GPU
    shares only its name with the desktop's."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    found = (table[key] for key in table if {*key.lower().split()} <= words)
    return None if "laptop" in words else next(found, None)


def measure(plan: Plan, world: int, began: float) -> dict[str, float]:
    """Speed and this rank's peak memory, and on a known GPU the share of its peak FLOP/s."""
    (cfg, shape, _), peak = plan, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    metrics = {"tokens_per_s": cfg.global_batch_size * cfg.seq_len / (time.perf_counter() - began)}
    metrics["memory_mb"] = peak / (1e6 if sys.platform == "darwin" else 1e3)
    if cfg.device == "cuda":
        metrics["memory_mb"] = torch.cuda.max_memory_allocated() / 1e6
        if (tflops := find_gpu(torch.cuda.get_device_name(), TFLOPS)) and cfg.dtype == "bfloat16":
            # As in PaLM's appendix B. A lookup is not a matmul.
            lookup = 0 if cfg.tie_embeddings else shape.vocab_size * cfg.n_embd
            flops = 6 * (count_parameters(shape, cfg.seq_len)[2] - lookup)
            flops += 12 * cfg.n_layer * shape.n_head * shape.head_dim * cfg.seq_len
            metrics["mfu"] = metrics["tokens_per_s"] * flops / (tflops * 1e12 * world)
    return metrics
