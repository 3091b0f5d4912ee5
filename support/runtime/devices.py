"""Choosing the device, and setting this process up for it."""

import contextlib
import ctypes
import dataclasses
import itertools
import os
import shutil
import sys
import sysconfig
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import parallel
from checkpoint import Ranks
from model import Attention, Block, Head, Norm, SwiGLU, Transformer
from support.config.flags import Config
from support.data.dataset import Data
from support.errors import UsageError

_LARGE_MESSAGE = 1 << 24  # elements


def why_not_the_gpus() -> str | None:
    """If there are GPUs, what keeps this launch from using them."""
    ranks_here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if not gpus:
        return None
    if gpus < ranks_here:
        return f"the {ranks_here} ranks here need a GPU each, and there are only {gpus}"
    try:  # the count includes those whose driver or design is too old for this torch
        _try_gpu(int(os.environ.get("LOCAL_RANK", 0)))
    except RuntimeError as error:
        return f"the GPU cannot be used ({' '.join(str(error).splitlines()[:1])})"
    return None


def _try_gpu(index: int) -> None:
    torch.ones(1, device=torch.device("cuda", index)).item()


def gpu_memory(cfg: Config) -> int | None:
    """The bytes of the smallest GPU that this machine's ranks use."""
    if cfg.device != "cuda":
        return None
    gpus = range(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return min(torch.cuda.get_device_properties(index).total_memory for index in gpus)


def has_fast_bfloat16(device: str) -> bool:
    """Without it bfloat16 is emulated, and on a GPU attention then stores all its scores."""
    if device == "cuda":
        return torch.cuda.get_device_capability(int(os.getenv("LOCAL_RANK", 0))) >= (8, 0)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def check_compiler(cfg: Config) -> None:
    """Inductor builds C++ for a CPU, and Triton builds a Python extension in C for a GPU."""
    variable, names = ("CC", ["gcc", "clang"]) if cfg.device == "cuda" else ("CXX", ["g++"])
    if sys.platform == "darwin":
        names = ["clang++"]
    names = [os.environ[variable]] if variable in os.environ else names
    if not any(map(shutil.which, names)):
        raise UsageError(f"--compile needs {' or '.join(names)}: install that, or use --no-compile")
    schemes = sysconfig.get_scheme_names()
    if not any(Path(sysconfig.get_path("include", s), "Python.h").exists() for s in schemes):
        raise UsageError("--compile needs Python.h: install python3-dev, or use --no-compile")


def fit_hardware(cfg: Config) -> Config:
    ranks_here, device = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), cfg.device
    if device in ("auto", "cuda"):
        obstacle = why_not_the_gpus() if torch.cuda.device_count() else "torch finds no GPU"
        if obstacle and device == "cuda":
            raise UsageError(f"{obstacle}: use --device cpu")
        device = "cpu" if obstacle else "cuda"
    if device == "mps" and not (
        torch.backends.mps.is_available() and ranks_here == 1 and cfg.dtype != "float64"
    ):
        raise UsageError(
            "--device mps needs Apple's GPU, one rank and no float64: use --device cpu"
        )
    fastest: Any = "bfloat16" if has_fast_bfloat16(device) else "float32"
    dtype = fastest if cfg.dtype == "auto" else cfg.dtype
    return dataclasses.replace(cfg, device=device, dtype=dtype)


def threads_asked_for() -> int | None:
    """OMP_NUM_THREADS, unless it is the 1 that torchrun gives to several ranks."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    blanket = threads == "1" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    return int(threads) if threads.isdigit() and not blanket else None


def _use_the_cpu_well(cfg: Config, threads: int | None) -> None:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if cfg.bitwise:  # a kernel's sums depend on its threads, so the ranks must not decide those
        torch.set_num_threads(threads_asked_for() or threads or 1)
    elif ranks_here > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's blanket default
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ranks_here))
    if ranks_here > 1 and cfg.device == "cpu" and sys.platform == "linux":
        with contextlib.suppress(OSError):  # or gloo's threads interrupt the one that they wait for
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if cfg.device == "cpu":
        # glibc hands large freed blocks back to the kernel, and the next step faults them in again.
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL("libc.so.6").mallopt
            mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            if cfg.shard_weights:  # but gathered layers would fragment the heap, and undo ZeRO-3
                mallopt(-3, 10**7)  # M_MMAP_THRESHOLD
            else:
                mallopt(-4, 0)  # M_MMAP_MAX


def uses_nccl(cfg: Config) -> bool:
    return cfg.device == "cuda"


def start_mesh(cfg: Config, threads: int | None = None) -> parallel.Mesh:
    """Set this process up for its device, and join its groups. Call `joining.connect` first.
    `threads` is what a --bitwise run has used so far."""
    _check_ranks_chose_alike(cfg)
    _use_the_cpu_well(cfg, threads)
    device = torch.device(cfg.device)
    if cfg.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        if cfg.bitwise:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS may not repeat
            torch.use_deterministic_algorithms(True)
            torch._C._set_deterministic_fill_uninitialized_memory(False)  # which only costs time
    backend, timeout = "gloo", timedelta(seconds=cfg.timeout)
    if uses_nccl(cfg):  # its time-out aborts the process, so the watchdog's has to come first
        backend, timeout = "nccl", timeout + timedelta(seconds=60)
        # Without this, NCCL may run two groups' collectives in another order than we issue them.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    mesh = parallel.build_mesh(
        cfg, rank, world, device, lambda r: dist.new_group(r, timeout, backend)
    )
    if uses_nccl(cfg):
        open_communicators(mesh, cfg)
    return mesh


def all_ranks(mesh: parallel.Mesh) -> Ranks:
    """The default group, which is gloo on every device."""
    return Ranks(dist.group.WORLD if mesh.world.size > 1 else None)


def _check_ranks_chose_alike(cfg: Config) -> None:
    """Each rank has filled in these three from its own hardware."""
    if not dist.is_initialized():
        return
    choices: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(choices, (cfg.device, cfg.dtype, cfg.micro_batch_size))
    if len(set(choices)) > 1:
        devices, dtypes, sizes = map(set, zip(*choices, strict=True))
        device = cfg.device if len(devices) == 1 else "cpu"
        dtype = cfg.dtype if len(dtypes) == 1 else "float32"
        other = next(rank for rank, choice in enumerate(choices) if choice != choices[0])
        first, second = (", ".join(map(str, choices[rank])) for rank in (0, other))
        raise UsageError(
            f"ranks 0 and {other} have different hardware, and chose ({first}) and ({second}): "
            f"use --device {device} --dtype {dtype} --micro-batch-size {min(sizes)}"
        )


def groups_of_a_step(mesh: parallel.Mesh, cfg: Config) -> list[parallel.Group]:
    """One for each communicator on which a step calls a collective."""
    replicas = [mesh.of_split, mesh.of_whole]
    replicas += [mesh.of_tied] * cfg.tie_embeddings + [mesh.of_expert] * bool(cfg.n_expert)
    groups = [mesh.tp, mesh.cp, mesh.ep, *[mesh.etp] * (cfg.optimizer == "muon")]
    groups += [group for each in replicas for group in (each.sharers, each.copies)]
    return list({group.handle: group for group in groups if group.size > 1}.values())


def open_communicators(mesh: parallel.Mesh, cfg: Config) -> None:
    """NCCL takes its buffers at the first call of each kind, when torch's cache may hold all the
    memory. So make those calls now, with both a small and a large message, as the two use different
    algorithms."""
    for group in groups_of_a_step(mesh, cfg):
        for size in 1, _LARGE_MESSAGE // group.size:
            rows = torch.zeros(group.size, size, device=mesh.device)
            for start in group.start_all_reduce, group.start_all_gather, group.start_reduce_scatter:
                start(rows).wait()
            if group.handle is mesh.ep.handle:
                group.start_all_to_all(torch.empty_like(rows), rows, None, None).wait()
    pp, x = mesh.pp, torch.zeros(1, device=mesh.device)
    for one, other in dict.fromkeys(itertools.pairwise(mesh.stage_of)):
        for source, target in [(one, other), (other, one)] if one != other else []:
            if pp.rank == source:
                dist.send(x, group=pp.handle, group_dst=target)
            elif pp.rank == target:
                dist.recv(x, group=pp.handle, group_src=source)


def send(x: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":  # from pinned memory, the copy does not wait for the GPU
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def compile_layers(net: Transformer, cfg: Config, data: Data) -> None:
    """Compile each block that is one static graph as a whole; they use the same compilation. Our
    collectives, postponed gradients and the varying sizes of documents and of experts' batches
    would break the graph, and there only the element-wise functions are compiled."""
    import torch._dynamo  # takes a second, so only on demand

    torch._dynamo.config.recompile_limit = 64  # training or not, and the experts' sizes
    is_static = cfg.tp == cfg.cp == 1 and not (cfg.has_weight_passes or cfg.bitwise)
    is_static = is_static and not data.has_documents

    def visit(module: Any) -> None:
        is_dense_block = isinstance(module, Block) and isinstance(module.ffn, SwiGLU)
        if isinstance(module, Norm) or (
            is_static and (is_dense_block or isinstance(module, Attention))
        ):
            return module.compile()
        for kind, name in (Attention, "rotate"), (SwiGLU, "activation"), (Block, "dropout"):
            if isinstance(module, kind):
                setattr(module, name, torch.compile(getattr(module, name)))
        if isinstance(module, Head):  # its last block of the vocabulary has a size of its own
            stats = module.softmax_stats
            module.softmax_stats = torch.compile(lambda *inputs: stats(*inputs), dynamic=False)
        for child in module.children():
            visit(child)

    visit(net)
