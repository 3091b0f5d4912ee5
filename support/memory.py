"""Refusing a run that cannot fit in this machine's memory, before the kernel kills it silently."""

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
        lines = [line.split() for line in (root / "proc/meminfo").read_text().splitlines()]
        # /proc/meminfo gives its sizes in KiB.
        size = {words[0]: 1024 * int(words[1]) for words in lines}
        swap = size["SwapTotal:"]
        yield size["MemTotal:"] + swap

        # Our control group may have a limit, and so may each group above it.
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"  # versions 1 and 2
            ours = Path(group.lstrip("/"))
            for folder in ours, *ours.parents:
                file = root / "sys/fs/cgroup" / controller / folder / name
                with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
                    yield int(file.read_text()) + swap


def _least_bytes(cfg: Config, shape: ModelConfig, world: int) -> float:
    """The bytes that one rank needs in the host's memory. This is a lower bound, so no run that
    would fit is refused; tools.plan counts it all. A GPU's memory is not counted, as a full GPU
    raises an error by itself."""
    n_weights, n_trained, _ = count_parameters(shape, cfg.seq_len)
    n_moments = n_trained if cfg.optimizer == "muon" else 2 * n_trained
    matmul = getattr(torch, cfg.dtype).itemsize  # the bytes of a number in a matmul,
    master = max(4, matmul)  # and of a weight or a gradient
    positions = cfg.seq_len / (cfg.tp * cfg.cp) if cfg.steps else 0  # of a sequence, on one rank

    copy_for_a_save = (n_weights + n_moments) * master / world
    # The 16 is 8 bytes for an int64 token, times two steps, as the loader reads a step ahead.
    tokens_of_two_steps = 16 * positions * cfg.global_batch_size / cfg.dp(world)
    if cfg.device == "cuda":
        return copy_for_a_save + tokens_of_two_steps

    # `n_holders` is the number of pieces that the weights are cut into. Within a pipeline stage,
    # experts are cut into ep * etp pieces and other weights into tp. Dividing all of them by the
    # larger number keeps the result a lower bound.
    n_holders = world if cfg.shard_weights else cfg.pp * max(cfg.tp, cfg.ep * cfg.etp)
    weights_and_grads = (n_weights * matmul + n_trained * master) / n_holders
    moments = n_moments * master / world
    # The backward pass needs each layer's input, and the two halves of its SwiGLU.
    per_token = shape.n_embd * master
    if not cfg.recompute:
        per_token += 2 * shape.ffn_hidden * matmul
    activations = cfg.micro_batch_size * positions * per_token * (cfg.n_layer // cfg.pp)
    return copy_for_a_save + tokens_of_two_steps + weights_and_grads + moments + activations


def check_memory(cfg: Config, shape: ModelConfig, world: int) -> None:
    need = _least_bytes(cfg, shape, world) * min(world, from_launcher("LOCAL_WORLD_SIZE"))
    limit = min(memory_limits(), default=need)
    if need > limit:
        raise UsageError(
            f"the run needs {need / 1e9:,.1f} GB or more, and there are {limit / 1e9:,.1f}: lower "
            f"--n-embd, --n-layer, --global-batch-size or {SMALLER}"
        )
