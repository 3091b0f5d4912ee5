"""`model.Head.stats` of an unedited head, for a block of the vocabulary at a time.

The head goes through its rows as if each block were a smaller rank. float32 copies and gradients of
the logits then exist for only one block, which also fits in a cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import model
import parallel


class HeadInBlocks:
    """Called as `Head.stats` is."""

    def __init__(self, head: model.Head) -> None:
        self.head = head
        self.stats: Callable = parallel.softmax_stats
        self.grad: Callable = _logits_grad
        self._rows_on_a_gpu = 8192

    def block_size(self, x: Tensor) -> int:
        """How many rows of the vocabulary a block has."""
        return 4096 // x.itemsize if x.is_cpu else self._rows_on_a_gpu

    def compile(self) -> None:
        """Compile the two kernels. Each is compiled for up to two sizes, as the last block may be
        smaller than the others."""
        self.stats = torch.compile(self.stats, dynamic=False)
        self.grad = torch.compile(self.grad, dynamic=False)
        self._rows_on_a_gpu *= 4  # in the same memory, as these make no float32 copies

    def __call__(self, x: Tensor, batch: model.Batch) -> Tensor:
        assert batch.targets is not None
        targets = batch.targets - self.head.first
        blocks = _BlockStats.apply(x, self.head.table, targets, self, torch.is_grad_enabled())
        return parallel.merge_stats(blocks)


def _logits_grad(logits: Tensor, targets: Tensor, logsumexp: Tensor, d_stats: Tensor) -> Tensor:
    """The backward pass of `parallel.softmax_stats`. The gradient of a logsumexp is the softmax,
    and that of picking one logit is one-hot."""
    d_logsumexp, d_target = d_stats[..., None]
    targets = targets[..., None]
    grad = (logits - logsumexp[..., None]).exp_().mul_(d_logsumexp)
    if torch.compiler.is_compiling():  # the same as below, in a form that fuses into one pass
        tokens = torch.arange(logits.shape[-1], dtype=torch.int32, device=logits.device)
        return torch.where(tokens == targets.int(), grad + d_target, grad).to(logits.dtype)
    index = targets.clamp(0, logits.shape[-1] - 1)
    # A target outside this block was clamped to a valid index, and adds zero there.
    return grad.scatter_add_(-1, index, d_target * (index == targets)).to(logits.dtype)


class _BlockStats(torch.autograd.Function):
    """(B, T, D) x (V, D) -> (blocks, 2, B, T)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, table: Tensor, targets: Tensor, kernels: HeadInBlocks, keep: bool
    ) -> Tensor:
        size = kernels.block_size(x)
        ctx.kernels = kernels
        ctx.logits = {}
        blocks = []
        for number, rows in enumerate(table.split(size)):
            logits = x @ rows.to(x.dtype).T
            blocks.append(kernels.stats(logits, targets - number * size))
            # The budget is two bytes for each logit. So a run in bfloat16 keeps every block for
            # the backward pass, and one in float32 computes every second block again.
            # `x.itemsize // 2` is 1 for bfloat16, 2 for float32 and 4 for float64.
            if keep and number % (x.itemsize // 2) == 0:
                ctx.logits[number] = logits
        result = torch.stack(blocks)
        ctx.save_for_backward(x, table, targets, result)
        return result

    @staticmethod
    def backward(ctx: Any, d_blocks: Tensor) -> tuple:
        x, table, targets, blocks = ctx.saved_tensors
        size = ctx.kernels.block_size(x)
        dx = torch.zeros_like(x, dtype=blocks.dtype)  # the blocks' terms add up in float32
        d_rows: list[Tensor] = []  # these take the place of the logits, as those are freed
        for number in reversed(range(len(blocks))):
            some = slice(number * size, (number + 1) * size)
            rows = table[some].to(x.dtype)
            logits = ctx.logits.pop(number) if number in ctx.logits else x @ rows.T
            logsumexp = blocks[number, 0]
            grad = ctx.kernels.grad(logits, targets - some.start, logsumexp, d_blocks[number])
            dx += grad @ rows
            if ctx.needs_input_grad[1]:
                d_rows.append(grad.flatten(0, 1).T @ x.flatten(0, 1))
        d_table = torch.cat(d_rows[::-1]) if d_rows else None
        return dx, d_table, None, None, None
