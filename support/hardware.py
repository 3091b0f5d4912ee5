"""Choosing the device, and setting this process up for it."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

import parallel
from model import Block, MixtureOfExperts, Transformer
from support.errors import UsageError
from support.flags import Config


def fit_hardware(cfg: Config) -> Config:
    ranks_here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    device = ("cuda" if gpus else "cpu") if cfg.device == "auto" else cfg.device
    if device == "cuda" and gpus < ranks_here:
        raise UsageError(
            f"{ranks_here} rank(s) here need as many GPUs, not {gpus}: use --device cpu"
        )
    if device == "mps" and not (
        torch.backends.mps.is_available() and ranks_here == 1 and cfg.dtype != "float64"
    ):
        raise UsageError(
            "--device mps needs Apple's GPU, one rank and no float64: use --device cpu"
        )
    if device == "cuda":
        fast_bfloat16 = torch.cuda.get_device_capability(int(os.getenv("LOCAL_RANK", 0))) >= (8, 0)
    else:  # without these instructions bfloat16 is emulated, and ten times slower
        fast_bfloat16 = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    dtype = ("bfloat16" if fast_bfloat16 else "float32") if cfg.dtype == "auto" else cfg.dtype
    return dataclasses.replace(cfg, device=device, dtype=dtype)


def _use_the_cpu_well(cfg: Config) -> None:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks_here > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's blanket default
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ranks_here))
    if ranks_here > 1 and cfg.device == "cpu" and sys.platform == "linux":
        with contextlib.suppress(OSError):  # or gloo's threads interrupt the one that they wait for
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(OSError, AttributeError):
        # glibc hands large freed blocks back to the kernel, and the next step faults them in again.
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def uses_nccl(cfg: Config) -> bool:
    return cfg.device == "cuda"


def start_mesh(cfg: Config) -> parallel.Mesh:
    """Set this process up for its device, and join its groups. Call `parallel.connect` first."""
    _use_the_cpu_well(cfg)
    device = torch.device(cfg.device)
    if cfg.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    backend, timeout = "gloo", timedelta(seconds=cfg.timeout)
    if uses_nccl(cfg):  # its time-out aborts the process, so the watchdog's has to come first
        backend, timeout = "nccl", timeout + timedelta(seconds=60)
    return parallel.build_mesh(
        *((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)),
        device,
        lambda ranks: dist.new_group(ranks, timeout, backend),
        tp=cfg.tp,
        cp=cfg.cp,
        pp=cfg.pp,
        ep=cfg.ep,
        etp=cfg.etp,
        optimizer_instances=cfg.optimizer_instances,
        shard_weights=cfg.shard_weights,
    )


def send(x: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":  # from pinned memory, the copy does not wait for the GPU
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


@functools.cache
def fuse(function: Callable) -> Callable:
    """torch.compile, with room for a function's variants: training or not, and experts' sizes."""
    import torch._dynamo  # takes a second, so only on demand

    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function)


def compile_blocks(net: Transformer, cfg: Config) -> None:
    """Compile each block that is one static graph as a whole; they share one compilation. Our
    collectives, the experts' varying sizes and postponed gradients would break the graph."""
    if cfg.tp == cfg.cp == 1 and cfg.schedule != "zero-bubble":
        for layer in net.layers:
            if isinstance(layer, Block) and isinstance(layer.ffn, MixtureOfExperts):
                layer.attention.compile()
            elif isinstance(layer, Block):
                layer.compile()
