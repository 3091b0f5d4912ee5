"""The machine: choosing a device, checking that a run fits, and joining the other ranks."""

import contextlib
import ctypes
import os
import socket
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import parallel
from checkpoint import Ranks
from model import Block, ModelConfig, Transformer
from support import SMALLER, UsageError, edit_checks
from support.config import Config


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


def check_memory(cfg: Config, shape: ModelConfig, world: int) -> None:
    """Refuse a run whose ranks need more memory than this machine has, as the kernel would kill it
    without a word. A full GPU raises an error by itself. The need is a lower bound, so no run that
    would fit is refused; tools.plan counts it all."""
    n, trained, _ = edit_checks.count_parameters(shape, cfg.seq_len)
    matmul = getattr(torch, cfg.dtype).itemsize
    master, moments = max(4, matmul), trained * (1 if cfg.optimizer == "muon" else 2)
    tokens = cfg.seq_len * bool(cfg.steps) / (cfg.tp * cfg.cp)
    # A rank has the copy that a save writes from, and the tokens of two steps.
    need = (n + moments) * master / world + 16 * cfg.global_batch_size * tokens / cfg.dp(world)
    if cfg.device != "cuda":
        holders = world if cfg.shard_weights else cfg.pp * max(cfg.tp, cfg.ep * cfg.etp)
        need += (n * matmul + trained * master) / holders + moments * master / world
        # The backward pass needs each layer's input, and the two halves of its SwiGLU.
        per_token = shape.n_embd * master + (0 if cfg.recompute else 2 * shape.ffn_hidden * matmul)
        need += cfg.micro_batch_size * tokens * per_token * (cfg.n_layer // cfg.pp)
    need *= min(world, from_launcher("LOCAL_WORLD_SIZE"))
    if need > (limit := min(memory_limits(), default=need)):
        problem = f"the run needs {need / 1e9:,.1f} GB or more, and there are {limit / 1e9:,.1f}"
        raise UsageError(f"{problem}: lower --n-embd, --n-layer, --global-batch-size or {SMALLER}")


def _choose_interface() -> None:
    """gloo listens at the address of the host's name. One machine needs no name, and on Debian and
    Ubuntu that address is 127.0.1.1, which no other node can reach. Take the first route's then."""
    if from_launcher("WORLD_SIZE") == from_launcher("LOCAL_WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with contextlib.suppress(OSError):
        if "GLOO_SOCKET_IFNAME" in os.environ or socket.gethostbyname(os.uname()[1])[:4] != "127.":
            return
    with contextlib.suppress(OSError, IndexError):
        os.environ["GLOO_SOCKET_IFNAME"] = Path("/proc/net/route").read_text().split()[11]


def connect(seconds: float) -> tuple[str, Ranks, Ranks]:
    """Join the ranks that torchrun started. Returns a name that is unique to this launch, all the
    ranks, and the same in a group of their own, for the threads that save.

    The default group is gloo on every device: it carries only votes and other small things.
    """
    launch, timeout = os.urandom(6).hex(), timedelta(seconds=seconds)
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        return launch, Ranks(), Ranks()
    _choose_interface()
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    # After a restart the store still holds the dead workers' addresses, so each launch needs its
    # own key prefix. Launchers do not agree on the restart count; instead every rank posts a
    # fresh random question, and rank 0 answers all that it sees with its own name.
    deadline = time.monotonic() + seconds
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
    return launch, Ranks(dist.group.WORLD), Ranks(dist.new_group(None, timeout, "gloo"))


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


def compile_layers(net: Transformer, cfg: Config, packed: bool) -> None:
    """Compile each block that is one static graph as a whole; they use the same compilation. Our
    collectives, postponed gradients and the varying sizes of documents and of experts' batches
    would break the graph, and there only the element-wise functions are compiled."""
    import torch._dynamo  # takes a second, so only on demand

    torch._dynamo.config.recompile_limit = 64  # training or not, and the experts' sizes
    is_static = cfg.tp == cfg.cp == 1 and not (cfg.has_weight_passes() or cfg.bitwise or packed)
    # A norm, attention and a SwiGLU are known by their methods, as an edit may rename the classes.
    for module in list[Any](net.modules()):
        is_dense = isinstance(module, Block) and hasattr(module.ffn, "activation")
        if hasattr(module, "normalize") or (is_static and (is_dense or hasattr(module, "rotate"))):
            module.compile()
        for name in "rotate", "activation", "dropout":
            if hasattr(type(module), name):
                setattr(module, name, torch.compile(getattr(module, name)))
        if f := getattr(module, "softmax_stats", None):  # the head's last block has its own size
            module.softmax_stats = torch.compile(lambda *xs, f=f: f(*xs), dynamic=False)
