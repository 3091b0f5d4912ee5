"""The machine: choosing a device, checking that a run fits, and joining the other ranks."""

import contextlib
import ctypes
import dataclasses
import itertools
import os
import resource
import shutil
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import parallel
from checkpoint import Ranks
from model import Attention, Block, Head, ModelConfig, Norm, SwiGLU, Transformer
from support import UsageError, edit_checks
from support.config import Config
from support.data import Data


def from_launcher(name: str) -> int:
    """One of torchrun's RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE."""
    return int(os.environ.get(name, name.endswith("SIZE")))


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
    device = cfg.device
    if device in ("auto", "cuda"):
        if (obstacle := why_not_the_gpus()) and device == "cuda":
            raise UsageError(f"{obstacle}: use --device cpu")
        device = "cpu" if obstacle else "cuda"
    suits_mps = from_launcher("LOCAL_WORLD_SIZE") == 1 and cfg.dtype != "float64"
    if device == "mps" and not (torch.backends.mps.is_available() and suits_mps):
        raise UsageError("mps needs Apple's GPU, one rank and no float64: use --device cpu")
    # Elsewhere bfloat16 is emulated, and on a GPU attention then stores all its scores.
    is_fast = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    if device == "cuda":
        is_fast = torch.cuda.get_device_capability(from_launcher("LOCAL_RANK")) >= (8, 0)
    dtype = cfg.dtype.replace("auto", "bfloat16" if is_fast else "float32")
    return dataclasses.replace(cfg, device=device, dtype=dtype)


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """What Linux gives all the ranks here together. Other systems swap without a fixed end."""
    with contextlib.suppress(OSError):
        lines = map(str.split, (root / "proc/meminfo").read_text().splitlines())
        size = {words[0]: 1024 * int(words[1]) for words in lines}
        yield size["MemTotal:"] + size["SwapTotal:"]
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in Path(f".{group}"), *Path(f".{group}").parents:
                with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
                    limit = (root / "sys/fs/cgroup" / controller / folder / name).read_text()
                    yield int(limit) + size["SwapTotal:"]


def check_machine(cfg: Config, shape: ModelConfig, world: int) -> None:
    """Refuse a run that lacks its compiler, or whose ranks need on average more memory than there
    is. The need is a lower bound, so no run that would fit is refused; tools.plan counts it all."""
    # Inductor builds C++ for a CPU, and Triton builds a Python extension in C for a GPU.
    variable, names = ("CC", "gcc clang") if cfg.device == "cuda" else ("CXX", "g++ clang++")
    headers = (Path(sysconfig.get_path("include", s)) for s in sysconfig.get_scheme_names())
    if cfg.compile and not any(map(shutil.which, (names := os.getenv(variable, names)).split())):
        raise UsageError(f"--compile needs a compiler ({names}): install one, or use --no-compile")
    if cfg.compile and not any((folder / "Python.h").exists() for folder in headers):
        raise UsageError("--compile needs Python.h: install python3-dev, or use --no-compile")

    n, trained, _ = edit_checks.count_parameters(shape, cfg.seq_len)
    matmul = getattr(torch, cfg.dtype).itemsize
    master, moments = max(4, matmul), trained * (1 if cfg.optimizer == "muon" else 2)
    holders = world if cfg.shard_weights else cfg.pp * max(cfg.tp, cfg.ep * cfg.etp)
    state = (n * matmul + trained * master) / holders + moments * master / world
    # The backward pass needs each layer's input, and the two halves of its SwiGLU.
    per_token = shape.n_embd * master + (0 if cfg.recompute else 2 * shape.ffn_hidden * matmul)
    tokens = cfg.seq_len * bool(cfg.steps) / (cfg.tp * cfg.cp)
    on_device = state + cfg.micro_batch_size * tokens * per_token * (cfg.n_layer // cfg.pp)
    # The host has the copy that a save writes from, and the tokens of two steps.
    on_host = (n + moments) * master / world + 16 * cfg.global_batch_size * tokens / cfg.dp(world)
    on_host += 0 if cfg.device == "cuda" else on_device
    ulimits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    limits = [(on_host, limit, "ulimit") for limit in ulimits if limit != resource.RLIM_INFINITY]
    here = min(world, from_launcher("LOCAL_WORLD_SIZE"))
    limits += [(on_host * here, limit, "this machine or its cgroup") for limit in memory_limits()]
    if cfg.device == "cuda":
        gpu = torch.cuda.get_device_properties(from_launcher("LOCAL_RANK"))
        limits.append((on_device, gpu.total_memory, "a rank's GPU"))
    for need, limit, what in (each for each in limits if each[0] > each[1]):
        problem = f"the run needs at least {need / 1e9:,.1f} GB where {what} has {limit / 1e9:,.1f}"
        remedy = "lower --n-embd, --n-layer, --global-batch-size or --micro-batch-size"
        raise UsageError(f"{problem}: {remedy}, or use --recompute or --shard-weights")


def connect(timeout: timedelta) -> str:
    """Join the ranks that torchrun started, and return a name that is unique to this launch.

    The default group is gloo on every device: it carries only votes and other small things.
    """
    launch = uuid.uuid4().hex[:12]
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        return launch
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    # After a restart the store still holds the dead workers' addresses, so each launch needs its
    # own key prefix. Launchers do not agree on the restart count; instead every rank posts a
    # fresh random question, and rank 0 answers all that it sees with its own name.
    deadline = time.monotonic() + timeout.total_seconds()
    while rank == 0 and store.add(f"{launch}/answered", 0) < world - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("some ranks did not join within --timeout")
        for peer in range(1, world):
            store.set(f"answer/{store.get(f'question/{peer}').decode()}", launch)
        time.sleep(0.01)
    if rank > 0:
        store.set(f"question/{rank}", launch)
        launch = store.get(f"answer/{launch}").decode()
        store.add(f"{launch}/answered", 1)
    store = dist.PrefixStore(launch, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    return launch


def _use_the_cpu_well(cfg: Config) -> None:
    ranks_here, asked = from_launcher("LOCAL_WORLD_SIZE"), os.environ.get("OMP_NUM_THREADS", "")
    is_torchruns = ranks_here > 1 and asked == "1"  # its blanket default
    if cfg.bitwise:  # a kernel's sums depend on its threads, so the ranks must not decide those
        is_chosen = asked.isdigit() and not is_torchruns
        torch.set_num_threads(int(asked) if is_chosen else cfg.threads or 1)
    elif is_torchruns:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ranks_here))
    if cfg.device == "cpu" and sys.platform == "linux":
        with contextlib.suppress(OSError):
            if ranks_here > 1:  # or gloo's threads interrupt the one that they wait for
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        # glibc hands large freed blocks back to the kernel, and the next step faults them in again.
        # Under ZeRO-3 it still has to, or gathered layers would fragment the heap.
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL("libc.so.6").mallopt
            mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            mallopt(-3, 10**7) if cfg.shard_weights else mallopt(-4, 0)  # M_MMAP_THRESHOLD, _MAX


def uses_nccl(cfg: Config) -> bool:
    return cfg.device == "cuda"


def start_mesh(cfg: Config) -> parallel.Mesh:
    """Set this process up for its device, and join its groups. Call `connect` first."""
    ranks, device = Ranks(dist.group.WORLD), torch.device(cfg.device)
    # Each rank has filled in these three from its own hardware.
    mine = f"--device {cfg.device} --dtype {cfg.dtype} --micro-batch-size {cfg.micro_batch_size}"
    if len(choices := sorted({*ranks.together(lambda: mine)})) > 1:
        raise UsageError(f"some ranks chose {choices[1]}, and others not: use {choices[0]}")
    _use_the_cpu_well(cfg)
    if cfg.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", from_launcher("LOCAL_RANK")))
        torch.set_float32_matmul_precision("high")  # TF32
        if cfg.bitwise:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS may not repeat
            torch.use_deterministic_algorithms(True)
            torch._C._set_deterministic_fill_uninitialized_memory(False)  # which only costs time
    how: Any = dict(timeout=timedelta(seconds=cfg.timeout), backend="gloo")
    if uses_nccl(cfg):  # its time-out aborts the process, so the watchdog's has to come first
        how = dict(timeout=timedelta(seconds=cfg.timeout + 60), backend="nccl")
        # Without this, NCCL may run two groups' collectives in another order than we issue them.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    mesh = parallel.build_mesh(cfg, ranks.rank, ranks.size, device, partial(dist.new_group, **how))
    if uses_nccl(cfg):
        open_communicators(mesh, cfg)
    return mesh


def all_ranks(mesh: parallel.Mesh) -> Ranks:
    return Ranks(dist.group.WORLD if mesh.world.size > 1 else None)


def groups_of_a_step(mesh: parallel.Mesh, cfg: Config) -> list[parallel.Group]:
    """One for each communicator on which a step calls a collective."""
    groups = [mesh.tp, mesh.cp, mesh.ep, *[mesh.etp] * (cfg.optimizer == "muon")]
    groups += [*mesh.of_split, *mesh.of_whole, *mesh.of_tied * cfg.tie_embeddings]
    groups += mesh.of_expert if cfg.n_expert else []
    return list({group.handle: group for group in groups if group.size > 1}.values())


def open_communicators(mesh: parallel.Mesh, cfg: Config, large: int = 1 << 24) -> None:
    """NCCL takes its buffers at the first call of each kind, when torch's cache may hold all the
    memory. So make those calls now, with a small and a large message, whose algorithms differ."""
    for group, size in itertools.product(groups_of_a_step(mesh, cfg), (0, large)):
        rows = torch.zeros(group.size, max(1, size // group.size), device=mesh.device)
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


def send(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy does not wait for the GPU."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def compile_layers(net: Transformer, cfg: Config, data: Data) -> None:
    """Compile each block that is one static graph as a whole; they use the same compilation. Our
    collectives, postponed gradients and the varying sizes of documents and of experts' batches
    would break the graph, and there only the element-wise functions are compiled."""
    import torch._dynamo  # takes a second, so only on demand

    torch._dynamo.config.recompile_limit = 64  # training or not, and the experts' sizes
    varies = cfg.mask_documents or any("first" in corpus.train.marks for corpus in data.corpora)
    is_static = cfg.tp == cfg.cp == 1 and not (cfg.has_weight_passes or cfg.bitwise or varies)

    def visit(module: Any) -> None:
        is_dense = isinstance(module, Block) and isinstance(module.ffn, SwiGLU)
        if isinstance(module, Norm) or (is_static and (is_dense or isinstance(module, Attention))):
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
