"""One matmul where the model has several: for q, k and v, for gate and up, and for all experts.

A GPU waits for the host to launch each kernel, so a few large ones beat many small ones. A bucket
lays a layer's matrices end to end, so together they already are one matrix, and nothing is copied.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model
import parallel
from support import hardware


def join(weights: Sequence[Tensor]) -> nn.Parameter:
    """`torch.cat(weights)` as a view of their bucket, to which its gradient goes as one term. No
    module, optimizer or checkpoint knows of it. It is an error if they do not lie end to end."""
    shards = [vars(weight)["shard"] for weight in weights]
    bucket = shards[0].bucket
    places = [bucket._places[shard] for shard in shards]
    if any(left.stop != right.start for left, right in itertools.pairwise(places)):
        raise ValueError("other weights or padding lie between these")
    place = slice(places[0].start, places[-1].stop)
    shape = sum(map(len, weights)), weights[0].shape[1]

    joined = nn.Parameter(bucket.weights.new_empty(0), requires_grad=not bucket.frozen)
    bucket.weights.untyped_storage().resize_(bucket.weights.nbytes)  # a view needs its memory
    joined.data = bucket.weights.view(-1)[place].view(shape)
    if bucket.zero3:
        bucket.release()
    # A shard of its own tells the bucket where the gradient of the joined matrix goes.
    shard = parallel.Shard(shards[0].name, shape, "input", parallel.Group(), shards[0].replicas)
    shard.bucket = bucket
    bucket._places[shard] = place
    if not bucket.frozen:
        joined.register_post_accumulate_grad_hook(bucket._take_grad)
    return shard.attach(joined)


def project(rows: list[int], joined: Tensor, x: Tensor) -> Sequence[Tensor]:
    """`Attention.project` or `SwiGLU.project`, whose matrices have so many rows. Unlike those of
    `split`, these parts may be changed in place."""
    return parallel.column_linear(x, joined).unsafe_split_with_sizes(rows, -1)


def visit(
    moe: "model.MixtureOfExperts", joined: Tensor, x: Tensor, chosen: Tensor, gates: Tensor
) -> Tensor:
    """`MixtureOfExperts.visit` on a rank that has all the experts. It never waits for the GPU."""
    tokens = x.repeat_interleave(chosen.shape[1], dim=0)  # (N k, D)
    results = _through_experts(moe.experts, joined, tokens, chosen.flatten())
    return (results.view(*chosen.shape, -1) * gates.to(results.dtype)[..., None]).sum(1)


def run_experts(
    joined: Tensor, experts: nn.ModuleList, tokens: Tensor, counts: list[list[int]]
) -> Tensor:
    """`parallel.run_experts` with all experts at once. The tokens are in the order of `counts`,
    which says how many each sender has for each expert."""
    if len(tokens) == 0:
        return parallel.run_experts(list(experts), tokens, counts)
    numbers = torch.arange(len(experts)).repeat(len(counts))  # the expert of each count
    destinations = numbers.repeat_interleave(torch.tensor(counts).flatten())
    return _through_experts(experts, joined, tokens, hardware.send(destinations, tokens.device))


def _through_experts(experts: Any, joined: Tensor, tokens: Tensor, destinations: Tensor) -> Tensor:
    """Each of the (n, D) tokens through the expert whose number it has in `destinations`."""
    # Each expert has three matrices in `joined`, of `hidden_size` rows each: gate, up and down.
    hidden_size = len(joined) // len(experts) // 3
    by_expert = joined.view(len(experts), 3 * hidden_size, -1)
    gate_and_up, down = by_expert.split([2 * hidden_size, hidden_size], dim=1)

    # grouped_mm needs the tokens sorted by expert, and the index at which each expert's tokens end.
    narrow = torch.uint8 if len(experts) < 256 else torch.int32  # a GPU sorts a byte at a time
    in_order, order = destinations.to(narrow).sort(stable=True)
    places = torch.empty_like(order)  # of each token in that order
    places[order] = torch.arange(len(order), device=order.device)
    edges = torch.arange(len(experts) + 1, dtype=narrow, device=order.device)
    ends = torch.searchsorted(in_order, edges)[1:].int()  # of each expert's tokens

    tokens = _Reordered.apply(tokens, order, places)
    projected = F.grouped_mm(tokens, gate_and_up.mT, offs=ends)  # (n, 2 H)
    hidden = model.recomputed(experts[0].activation, *projected.chunk(2, dim=1))
    return _Reordered.apply(F.grouped_mm(hidden, down, offs=ends), places, order)


class _Reordered(torch.autograd.Function):
    """`x[order]`. No row is taken twice, so the backward pass has nothing to add up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        return dy.index_select(0, *ctx.saved_tensors), None, None
