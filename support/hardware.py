"""hardware."""

import contextlib
import ctypes
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import parallel
from checkpoint import Ranks
from support.config import Config
from support.errors import UsageError
from support.rendezvous import from_launcher


def why_not_the_gpus() -> str | None:
    ranks_here, gpus = from_launcher("LOCAL_WORLD_SIZE"), torch.cuda.device_count()
    if gpus < ranks_here:
        return f"each of the {ranks_here} ranks here needs a GPU, and torch finds {gpus}"
    try:  # the count includes those whose driver or design is too old for this torch
        torch.ones(1, device=torch.device("cuda", from_launcher("LOCAL_RANK"))).item()
    except RuntimeError as error:
        return f"the GPU cannot be used ({' '.join(str(error).splitlines()[:1])})"
    return None


def fit_hardware(cfg: Config) -> Config:
    """Decide --device auto and --dtype auto, in place."""
    if cfg.device in ("auto", "cuda"):
        if (obstacle := why_not_the_gpus()) and cfg.device == "cuda":
            raise UsageError(f"{obstacle}: use --device cpu")
        cfg.device = "cpu" if obstacle else "cuda"
    unfit = cfg.dtype == "float64", cfg.bitwise, cfg.shard_weights, from_launcher("WORLD_SIZE") > 1
    if cfg.device == "mps" and (any(unfit) or not torch.backends.mps.is_available()):
        needs = "Apple's GPU and one rank, and no float64, --bitwise or --shard-weights"
        raise UsageError(f"mps needs {needs}: use --device cpu")
    # Elsewhere bfloat16 is emulated, and on a GPU attention then stores all its scores.
    is_fast = cfg.device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    if cfg.device == "cuda":
        is_fast = torch.cuda.get_device_capability(from_launcher("LOCAL_RANK")) >= (8, 0)
    cfg.dtype = cfg.dtype.replace("auto", "bfloat16" if is_fast else "float32")
    return cfg


def _use_the_cpu_well(cfg: Config) -> None:
    ranks_here = from_launcher("LOCAL_WORLD_SIZE")
    if cfg.bitwise:
        torch.set_num_threads(cfg.threads or 1)
    elif ranks_here > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's blanket default
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ranks_here))
    if cfg.device == "cpu" and sys.platform == "linux":
        # glibc hands large freed blocks back to the kernel, and the next step faults them in again.
        # Under ZeRO-3 it still has to, or gathered layers would fragment the heap.
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL("libc.so.6").mallopt
            mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            mallopt(-3, 10**7) if cfg.shard_weights else mallopt(-4, 0)  # M_MMAP_THRESHOLD, _MAX
            if ranks_here > 1:  # or gloo's threads interrupt the one that they wait for
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def start_mesh(cfg: Config) -> parallel.Mesh:
    """Set this process up for its device, and join its groups. Call `connect` first."""
    me, device = Ranks(dist.group.WORLD), torch.device(cfg.device)
    _use_the_cpu_well(cfg)
    how: Any = dict(timeout=timedelta(seconds=cfg.timeout), backend="gloo")
    if cfg.device == "cuda":  # NCCL's time-out aborts the process, so the watchdog's comes first
        how = dict(timeout=timedelta(seconds=cfg.timeout + 60), backend="nccl")
        # Without this, NCCL may run two groups' collectives in another order than we issue them.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        torch.cuda.set_device(device := torch.device("cuda", from_launcher("LOCAL_RANK")))
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each document's length
        if cfg.bitwise:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS may not repeat
            torch.use_deterministic_algorithms(True)
            torch._C._set_deterministic_fill_uninitialized_memory(False)  # which only costs time
    mesh = parallel.build_mesh(cfg, me.rank, me.size, device, lambda xs: dist.new_group(xs, **how))
    if cfg.device == "cuda":
        open_communicators(mesh, cfg)
    return mesh


def groups_of_a_step(mesh: parallel.Mesh, cfg: Config) -> list[parallel.Group]:
    """One for each communicator on which a step calls a collective."""
    groups = [mesh.tp, mesh.cp, mesh.ep, *[mesh.etp] * (cfg.optimizer == "muon")]
    groups += [*mesh.of_split, *mesh.of_whole, *mesh.of_tied * cfg.tie_embeddings]
    groups += mesh.of_expert if cfg.n_expert else []
    return list({group.handle: group for group in groups if group.size > 1}.values())


def open_communicators(mesh: parallel.Mesh, cfg: Config, large: int = 1 << 24) -> None:
    """NCCL takes its buffers at the first call of each kind, when torch's cache may hold all the
    memory. So make those calls now, with a small and a large message, whose algorithms differ.
    A pipeline's first send comes before the cache has grown."""
    for group, size in ((x, size) for x in groups_of_a_step(mesh, cfg) for size in (0, large)):
        rows = torch.zeros(group.size, max(1, size // group.size), device=mesh.device)
        for start in group.start_all_reduce, group.start_all_gather, group.start_reduce_scatter:
            start(rows).wait()
        if group.handle is mesh.ep.handle:
            group.start_all_to_all(torch.empty_like(rows), rows, None, None).wait()


def send(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy does not wait for the GPU."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)
