"""Choosing the device and the dtype, and setting this process up for them."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import parallel
from checkpoint import Ranks
from support.communicators import open_communicators
from support.config import Config
from support.errors import UsageError
from support.rendezvous import from_launcher

_M_TRIM_THRESHOLD = -1  # these three are options of glibc's `mallopt`
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def why_not_the_gpus() -> str | None:
    ranks_here = from_launcher("LOCAL_WORLD_SIZE")
    gpus = torch.cuda.device_count()
    if gpus < ranks_here:
        return f"each of the {ranks_here} ranks here needs a GPU, and torch finds {gpus}"
    try:  # the count includes those whose driver or design is too old for this torch
        torch.ones(1, device=torch.device("cuda", from_launcher("LOCAL_RANK"))).item()
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        return f"the GPU cannot be used ({first_line})"
    return None


def fit_hardware(cfg: Config) -> Config:
    """The same settings, with --device auto and --dtype auto decided."""
    device = _choose_device(cfg)
    dtype = cfg.dtype
    if dtype == "auto":
        dtype = "bfloat16" if _has_fast_bfloat16(device) else "float32"
    return dataclasses.replace(cfg, device=device, dtype=dtype)


def _choose_device(cfg: Config) -> str:
    if cfg.device == "mps":
        is_alone = from_launcher("WORLD_SIZE") == 1
        needs_more = cfg.dtype == "float64" or cfg.bitwise or cfg.shard_weights
        if needs_more or not is_alone or not torch.backends.mps.is_available():
            raise UsageError(
                "mps needs Apple's GPU and one rank, and no float64, --bitwise or "
                "--shard-weights: use --device cpu"
            )
    if cfg.device not in ("auto", "cuda"):
        return cfg.device
    obstacle = why_not_the_gpus()
    if obstacle and cfg.device == "cuda":
        raise UsageError(f"{obstacle}: use --device cpu")
    return "cpu" if obstacle else "cuda"


def _has_fast_bfloat16(device: str) -> bool:
    """Whether the hardware computes in bfloat16. Elsewhere it is emulated, and on a GPU attention
    then stores all its scores."""
    if device == "cuda":
        # Compute capability 8.0 is Ampere, the first generation with bfloat16 arithmetic.
        return torch.cuda.get_device_capability(from_launcher("LOCAL_RANK")) >= (8, 0)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def device_of(cfg: Config) -> torch.device:
    """This rank's device."""
    if cfg.device == "cuda":
        return torch.device("cuda", from_launcher("LOCAL_RANK"))
    return torch.device(cfg.device)


def _choose_threads(cfg: Config) -> None:
    ranks_here = from_launcher("LOCAL_WORLD_SIZE")
    if cfg.bitwise:
        torch.set_num_threads(cfg.threads)
    elif ranks_here > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's blanket default
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ranks_here))


def _tune_linux(cfg: Config) -> None:
    """Make glibc's allocator keep freed memory, and keep threads from interrupting each other. By
    default glibc hands large freed blocks back to the kernel, and the next step faults them in
    again. Under ZeRO-3 it still has to hand them back, or gathered layers would fragment the
    heap."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        # Shrink the heap only once 2 GiB at its end are free. The value is the largest C int.
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        if cfg.shard_weights:
            # A block of 10 MB or more may get its own mapping, which `free` returns to the kernel.
            mallopt(_M_MMAP_THRESHOLD, 10**7)
        else:
            # Allow no such mappings, so that even large blocks come from the heap and are reused.
            mallopt(_M_MMAP_MAX, 0)
        if from_launcher("LOCAL_WORLD_SIZE") > 1:
            # Under SCHED_BATCH, a thread that wakes up does not take the core from a running one.
            # Otherwise gloo's threads interrupt the very thread whose work they are waiting for.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _set_up_cuda(cfg: Config) -> None:
    torch.cuda.set_device(device_of(cfg))
    # Without this, NCCL may run two groups' collectives in another order than we issue them.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    torch.backends.cuda.enable_cudnn_sdp(False)  # until fast_paths.py has tried it
    if cfg.bitwise:
        # Eight workspaces of 4096 KiB: a setting with which cuBLAS gives the same bits every time.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS may not repeat
        os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"  # autograd's thread sees only this default
        torch.use_deterministic_algorithms(True)
        torch._C._set_deterministic_fill_uninitialized_memory(False)  # which only costs time


def start_mesh(cfg: Config) -> parallel.Mesh:
    """Set this process up for its device, and join its groups. Call `rendezvous.connect` first."""
    _choose_threads(cfg)
    backend, seconds = "gloo", cfg.timeout
    if cfg.device == "cuda":
        _set_up_cuda(cfg)
        backend = "nccl"
        seconds += 60  # NCCL's time-out aborts the process, so the watchdog's comes first
    elif cfg.device == "cpu" and sys.platform == "linux":
        _tune_linux(cfg)

    me = Ranks(dist.group.WORLD)
    new_group = functools.partial(
        dist.new_group, timeout=timedelta(seconds=seconds), backend=backend
    )
    mesh = parallel.build_mesh(cfg, me.rank, me.size, device_of(cfg), new_group)
    if cfg.device == "cuda":
        open_communicators(mesh, cfg)
    return mesh


def send(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to the device. From pinned memory, a copy does not wait for the GPU."""
    if device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)
