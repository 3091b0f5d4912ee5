"""A step's speed and memory, for the logs."""

import re
import resource
import sys
import time
from typing import TypeVar

import torch

from model import ModelConfig
from support.config import Config
from support.outline import count_parameters

Entry = TypeVar("Entry")

# Each GPU's peak in bfloat16 without sparsity. tools/plan/_gpus.py names the sources.
TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "A6000": 155,
    "RTX 4090": 165,
}


def find_gpu(name: str, table: dict[str, Entry]) -> Entry | None:
    """The first entry whose whole words are in the name: an RTX A1000 is no A100."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    if "laptop" in words:  # such a GPU shares only its name with the desktop's
        return None
    return next((table[key] for key in table if words.issuperset(key.lower().split())), None)


def _flops_per_token(shape: ModelConfig, seq_len: int) -> int:
    """The operations to train on one token, as in PaLM's appendix B. Each active weight costs 6: a
    multiplication and an addition in the forward pass, and twice that in the backward pass. An
    untied embedding table is left out, because a lookup is not a matmul."""
    _, _, active = count_parameters(shape, seq_len)
    lookup = 0 if shape.tie_embeddings else shape.vocab_size * shape.n_embd
    # Attention has two more matmuls, for the scores and for the values, so 12 is 2 x 6.
    attention = 12 * shape.n_layer * shape.n_head * shape.head_dim * seq_len
    return 6 * (active - lookup) + attention


def measure(cfg: Config, shape: ModelConfig, world: int, began: float) -> dict[str, float]:
    """Speed and this rank's peak memory, and on a known GPU the share of its peak FLOP/s."""
    speed = cfg.global_batch_size * cfg.seq_len / (time.perf_counter() - began)
    if cfg.device != "cuda":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # a Mac's is in bytes, not kB
        return {
            "tokens_per_s": speed,
            "memory_mb": peak / (1e6 if sys.platform == "darwin" else 1e3),
        }

    metrics = {"tokens_per_s": speed, "memory_mb": torch.cuda.max_memory_allocated() / 1e6}
    tflops = find_gpu(torch.cuda.get_device_name(), TFLOPS)
    if tflops and cfg.dtype == "bfloat16":
        metrics["mfu"] = speed * _flops_per_token(shape, cfg.seq_len) / (tflops * 1e12 * world)
    return metrics
