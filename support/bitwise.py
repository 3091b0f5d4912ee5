"""--bitwise: sums that do not depend on their order, and what else the bits depend on.

Floating-point addition rounds, so (a + b) + c is not a + (b + c). A micro-batch gives the same bits
on whichever rank it runs, but each layout adds the micro-batches up in another order. Apart from
tp, cp and etp, which cut up the micro-batch itself, that is all that differs. If no addition
rounds, the order does not matter. So each term of a gradient is first rounded to a multiple of
2^-40, and then added in float64, whose 53 bits hold every such multiple below 2^13 exactly.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import parallel
from checkpoint import Json
from model import Transformer
from support.config import Config
from support.hardware import device_of
from support.rendezvous import from_launcher

# The bits depend on these, besides the settings that any run's numbers depend on.
FLAGS = ("micro_batch_size", "tp", "cp", "etp", "dtype", "compile")
MACHINE = "threads", "processor", "torch"
MAX_USES = 16  # how often one forward pass may use the same weight


def make_sums_exact(net: Transformer, cfg: Config) -> Callable[..., parallel.Bucket]:
    """Prepare the model, and return what makes its buckets."""
    for module in net.modules():
        if getattr(module, "run", None) is parallel.run_experts:
            vars(module)["run"] = _run_experts_by_sender
    # A gradient gets a term for each micro-batch, tp rank and cp rank, at each use of its weight.
    n_micro = cfg.global_batch_size // cfg.micro_batch_size
    return functools.partial(ExactBucket, max_terms=n_micro * cfg.tp * cfg.cp * MAX_USES)


class ExactBucket(parallel.Bucket):
    """A bucket whose gradients add up exactly. During a step `my_grads` is the float64 sum, and
    after `finish_sum` it is that sum rounded to the dtype of `my_weights`."""

    BLOCK = 64  # elements

    def __init__(
        self, shards: list[parallel.Shard], dtype: torch.dtype, zero3: bool, max_terms: int
    ) -> None:
        super().__init__(shards, dtype, zero3)
        self._max_terms = max_terms
        self._extremes: list[Tensor] = []  # of each term since the last sum
        self.grads = self.grads.to(torch.float64)
        self._sums = self.grads[0 if zero3 else self.sharers.rank]
        self._rounded = self._sums.to(self.my_weights.dtype)
        self.my_grads = self._rounded
        self.shares = [self._share_of(shard) for shard in shards]
        for share in self.shares:
            share.shard.share = share
        # Each use of a matrix gives a term of its own, as it does where there are W passes.
        self.splits_backward = True

    def _aligned(self, n: int, dtype: torch.dtype) -> int:
        """Round n up to a multiple of BLOCK. Kernels may round a tensor's last few elements
        differently from the rest, so each rank's share is made of whole blocks."""
        return n + -n % self.BLOCK

    def zero_grad(self) -> None:
        super().zero_grad()
        self.my_grads = self._sums

    def add(self, shard: parallel.Shard, term: Tensor) -> None:
        # Count the term in whole units of 2^-40. `_add_into` scales it back as it adds it.
        multiples = term.contiguous().mul_(2.0**40).round_()  # no dtype loses more than that
        # `aminmax` returns a pair, so this appends the smallest and the largest element.
        self._extremes += multiples.aminmax()
        super().add(shard, multiples)

    def _add_into(self, parts: Tensor, shard: parallel.Shard, term: Tensor) -> None:
        parts.view(-1)[self._places[shard]].view(term.shape).add_(term, alpha=2.0**-40)

    def start_sum_over_sharers(self) -> None:
        """Check the range of the terms, then start the sum. A term that could take the sum out of
        the exact range makes the sum NaN, and so every layout skips that step, and says so."""
        if self._extremes:
            largest = torch.stack(self._extremes).abs().max().double()
            # float64 holds every integer below 2^53, and at most `_max_terms` terms are added.
            fits = largest < 2.0**53 / self._max_terms
            self.grads.view(-1)[:1].masked_fill_(~fits, math.nan)
            self._extremes.clear()
        super().start_sum_over_sharers()

    def finish_sum(self) -> None:
        super().finish_sum()
        self.my_grads = self._rounded.copy_(self._sums)

    def squares(self) -> list[Tensor]:
        """Terms that add up exactly to the squared norm of this rank's gradients. No layout cuts a
        block, so within one a fixed order is enough: its halves are added until one is left."""
        terms: list[Tensor] = []
        # Pieces of 2^22 elements bound the scratch memory, and 2^22 is a multiple of BLOCK.
        for piece in self.my_grads.split(1 << 22):
            sums = piece.view(-1, self.BLOCK).square()
            while sums.shape[1] > 1:
                sums = torch.add(*sums.chunk(2, dim=1))
            # `sums` is (blocks, 1), its pieces are (6, blocks, 1), and their sum is (6,). `+=` on a
            # list iterates over that tensor, so it appends six scalars.
            terms += exact_pieces(sums).sum((1, 2))
        return terms


def exact_pieces(x: Tensor) -> Tensor:
    """Cut x of shape (...) into pieces of shape (6, ...) that add up to x. Each piece has 20 bits
    of x, so up to 2^33 pieces with the same index add up exactly in float64's 53 bits. This is for
    the loss and the norm, which have no fixed range."""
    units = _units(x.device).view(-1, *[1] * x.ndim)
    rounded = (x / units).round_().mul_(units)  # x, ever more finely
    return torch.cat([rounded[:1], rounded.diff(dim=0)])


@functools.cache
def _units(device: torch.device) -> Tensor:
    # The unit of each of the six pieces: 2^40, 2^20, 1, 2^-20, 2^-40 and 2^-60.
    units = [2.0**exponent for exponent in range(40, -61, -20)]
    return torch.tensor(units, dtype=torch.float64, device=device)


def add_up_exactly(parts: dict[str, Tensor], all_reduce: Callable) -> dict[str, Tensor]:
    """For each name, the sum of all ranks' (n, ...) parts. It is rounded only once, at the end, so
    it does not matter which rank has which part."""
    mine = {name: exact_pieces(stack).sum(1) for name, stack in parts.items()}
    totals = {}
    for name, pieces in all_reduce(mine).items():
        by_element = pieces.view(len(pieces), -1).T.tolist()
        sums = [math.fsum(its_pieces) for its_pieces in by_element]
        totals[name] = torch.tensor(sums, dtype=torch.float64).view(pieces.shape[1:])
    return totals


def _run_experts_by_sender(experts: Sequence, tokens: Tensor, counts: list[list[int]]) -> Tensor:
    """Run the experts on each sender's tokens separately, as they would run without --ep."""
    by_sender = tokens.split([sum(of_sender) for of_sender in counts])
    results = []
    for its_tokens, its_counts in zip(by_sender, counts, strict=True):
        run = functools.partial(parallel.run_experts, experts, counts=[its_counts])
        results.append(_in_own_graph(run, its_tokens))
    return torch.cat(results)


def _in_own_graph(function: Callable, x: Tensor) -> Tensor:
    """`function(x)` with a backward pass of its own. Within one backward pass, autograd adds up all
    that reaches a parameter before we could round any of it."""
    leaf = x.detach().requires_grad_(x.requires_grad)
    y = function(leaf)

    def backward(dy: Tensor) -> Tensor | None:
        with torch.enable_grad():
            parallel.BackwardFrom.apply(y, dy).backward()
        return leaf.grad

    # Nothing is communicated here. `_Collective` only pairs a forward and a backward function.
    return parallel._Collective.apply(x, lambda _: y.detach(), backward)


def choose_threads(so_far: int | None) -> int:
    """OMP_NUM_THREADS if the user has set it, or else the number that the run has used `so_far`.
    A kernel's sums depend on its threads, so the number of ranks must not decide those."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets OMP_NUM_THREADS=1 by itself when it starts several processes on a node.
    is_torchruns_default = asked == "1" and from_launcher("LOCAL_WORLD_SIZE") > 1
    if asked.isdigit() and not is_torchruns_default:
        return int(asked) or 1
    return so_far or 1


def conditions(cfg: Config) -> Json:
    """What the bits depend on, on this rank. The manifest records rank 0's under "bitwise"."""
    if cfg.device == "cuda":
        threads = None
        processor = torch.cuda.get_device_name(device_of(cfg))
    else:
        threads = cfg.threads
        about = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        name = about.get("cpu_name", os.uname().machine)
        processor = f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    machine = {"threads": threads, "processor": processor, "torch": str(torch.__version__)}
    return {name: getattr(cfg, name) for name in FLAGS} | machine
