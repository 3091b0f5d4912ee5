"""memory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from model import ModelConfig
from support.config import Config
from support.errors import SMALLER, UsageError
from support.outline import count_parameters
from support.rendezvous import from_launcher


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
    n, trained, _ = count_parameters(shape, cfg.seq_len)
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
