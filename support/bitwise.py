"""--bitwise: sums that do not depend on their order, what else the bits depend on, and the digest.

Floating-point addition rounds, so (a + b) + c is not a + (b + c). A micro-batch gives the same bits
on whichever rank it runs, but each layout adds the micro-batches up in another order. Apart from
tp, cp and etp, which cut up the micro-batch itself, that is all that differs. If no addition
rounds, the order does not matter. So each term of a gradient is first rounded to a multiple of
2^-40, and then added in float64, whose 53 bits hold every such multiple below 2^13 exactly.
"""

import functools
import math
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import parallel
from checkpoint import Box, Ranks
from model import Transformer, hash32
from support.config import Config

FLAGS = ("micro_batch_size", "tp", "cp", "etp", "dtype", "compile")
MACHINE = "threads", "processor", "torch"
MAX_USES = 16  # how often one forward pass may use the same weight


def make_sums_exact(net: Transformer, cfg: Config) -> Callable[..., parallel.Bucket]:
    """Prepare the model, and return what makes its buckets. This is the book's only call here."""
    for module in net.modules():
        if getattr(module, "run", None) is parallel.run_experts:
            vars(module)["run"] = _run_experts_by_sender
    # A gradient gets a term for each micro-batch, tp rank and cp rank, at each use of its weight.
    n_micro = cfg.global_batch_size // cfg.micro_batch_size
    return functools.partial(ExactBucket, max_terms=n_micro * cfg.tp * cfg.cp * MAX_USES)


class ExactBucket(parallel.Bucket):
    """During a step `my_grads` is the float64 sum, and after `finish_sum` it is that, rounded."""

    # Kernels may round a tensor's last few elements otherwise, so shares are cut in whole blocks.
    ALIGNMENT = 64

    def __init__(self, shards: list[parallel.Shard], *args: Any, max_terms: int) -> None:
        super().__init__(shards, *args)
        self._max_terms, self.grads = max_terms, self.grads.to(torch.float64)
        self._sums = self.grads[0 if self.zero3 else self.sharers.rank]
        self._rounded = self.my_grads = self._sums.to(self.my_weights.dtype)
        self.shares = [self._share_of(shard) for shard in shards]
        for share in self.shares:
            # Each use of a matrix gives a term of its own, as it does where there are W passes.
            share.shard.share, share.shard.postpone = share, lambda weight_grad: weight_grad()

    def zero_grad(self) -> None:
        super().zero_grad()
        self.my_grads = self._sums

    def add(self, shard: parallel.Shard, term: torch.Tensor) -> None:
        """A term that could take the sum out of the exact range makes it NaN, and so every layout
        skips that step, and says so."""
        multiples = term.contiguous().mul_(2.0**40).round_()  # no dtype loses more than that
        lowest, highest = multiples.aminmax()
        fits = torch.maximum(-lowest, highest).double() < 2.0**53 / self._max_terms
        multiples.view(-1)[:1].masked_fill_(~fits, math.nan)
        super().add(shard, multiples.mul_(2.0**-40))

    def finish_sum(self) -> None:
        super().finish_sum()
        self.my_grads = self._rounded.copy_(self._sums)

    def squares(self) -> list[torch.Tensor]:
        """No layout cuts a block, so within one a fixed order is enough."""
        terms: list[torch.Tensor] = []
        for piece in self.my_grads.split(1 << 22):
            sums = piece.view(-1, self.ALIGNMENT).square()
            while sums.shape[1] > 1:
                sums = torch.add(*sums.chunk(2, dim=1))
            terms += exact_pieces(sums).sum((1, 2))
        return terms


def exact_pieces(x: torch.Tensor) -> torch.Tensor:
    """For the loss and the norm, which have no fixed range: (...) -> (6, ...) pieces that add up to
    x. Each has 20 bits of it, so up to 2^33 of the same piece add up exactly."""
    pieces, rest = [], x.double()
    for exponent in range(40, -61, -20):
        pieces.append((rest / 2.0**exponent).round() * 2.0**exponent)
        rest = rest - pieces[-1]
    return torch.stack(pieces)


def _run_experts_by_sender(experts: Sequence, tokens: torch.Tensor, counts: list) -> torch.Tensor:
    """Each sender's tokens on their own, as they would run without --ep."""
    runs = (functools.partial(parallel.run_experts, experts, counts=[its]) for its in counts)
    return torch.cat([*map(_in_own_graph, runs, tokens.split([*map(sum, counts)]))])


def _in_own_graph(function: Callable, x: torch.Tensor) -> torch.Tensor:
    """`function(x)` with a backward pass of its own. Within one backward pass, autograd adds up all
    that reaches a parameter before we could round any of it."""
    leaf = x.detach().requires_grad_(x.requires_grad)
    y = function(leaf)

    def backward(dy: torch.Tensor) -> torch.Tensor | None:
        with torch.enable_grad():
            (y * dy).sum().backward()
        return leaf.grad

    return parallel._Collective.apply(x, lambda _: y.detach(), backward)


# --- What the bits depend on, and the digest -----------------------------------------------------


def choose_threads(so_far: int | None) -> int:
    """A kernel's sums depend on its threads, so the number of ranks must not decide those."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    is_torchruns = asked == "1" and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
    return int(asked) if asked.isdigit() and not is_torchruns else so_far or 1


def conditions(cfg: Config) -> dict[str, Any]:
    """On this rank. The manifest records rank 0's under "bitwise"."""
    name = getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", os.uname()[4])
    threads, processor = cfg.threads, f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    if cfg.device == "cuda":
        threads, processor = None, torch.cuda.get_device_name(int(os.environ.get("LOCAL_RANK", 0)))
    machine = {"threads": threads, "processor": processor, "torch": str(torch.__version__)}
    return {name: getattr(cfg, name) for name in FLAGS} | machine


def _hash_of(box: Box) -> int:
    key, total, size = zlib.crc32(box.name.encode()), 0, 1 << 20
    for number, piece in enumerate(box.data.split(size)):
        bits = piece.cpu().view(torch.uint8).numpy().view(f"i{piece.itemsize}").astype(np.int64)
        total += int(hash32(key, np.arange(len(piece)) + box.start + number * size, bits).sum())
    return total


def digest(boxes: list[Box], ranks: Ranks) -> str:
    """The sum of a hash of each element's name, place and bits. It is a sum of integers, so it does
    not matter which rank has which element. All ranks call this together."""
    total = sum(ranks.together(lambda: sum(map(_hash_of, boxes))))
    return f"{total * 0xD6E8FEB86659FD93 % 2**64:016x}"  # the odd factor spreads it over all digits
