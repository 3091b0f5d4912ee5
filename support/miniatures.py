"""Miniatures: copies of a model that are cheap enough to run at every start, with made-up weights.

An edit may act only on a late layer, a high channel or one token, so a miniature is cut no further
than it has to be. Its heads are always the real ones, and each size in `SIZES` is the real one in
at least one miniature. A model as small as the default one is its own miniature.
"""

import dataclasses
import functools
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import parallel
from model import Batch, ModelConfig, Transformer

SIZES = "n_layer", "n_embd", "ffn_hidden", "n_expert", "vocab_size"  # those that may be cut
# The weights in a miniature. The second budget is for an edit that needs the real sizes, and leaves
# those of a 124 M model uncut.
BUDGETS = 2**24, 2**27
SHORT, LONG = 64, 2100  # positions
_PERIOD = 100_003  # of `noise`. It is a prime, so the rows of a matrix do not repeat


class Miniature(NamedTuple):
    shape: ModelConfig
    length: int  # positions
    gain: float = 1.0  # of its norms. A large one makes values that are large enough to be clamped
    trains: bool = False  # whether it is cheap enough for a backward pass


# --- Their sizes ---------------------------------------------------------------------------------


def resized(shape: ModelConfig, **sizes: int) -> ModelConfig:
    """The shape with other sizes. A head keeps its width, whatever becomes of the model's."""
    fields: dict[str, Any] = {"head_width": shape.head_dim, **sizes}
    return dataclasses.replace(shape, **fields)


def _count_weights(shape: ModelConfig) -> int:
    """About how many weights the unedited model has."""
    attention = 2 * (shape.n_head + shape.n_kv_head) * shape.head_dim
    feed_forward = 3 * shape.ffn_hidden * max(1, shape.n_expert)
    return shape.n_embd * (2 * shape.vocab_size + shape.n_layer * (attention + feed_forward))


def _cut(shape: ModelConfig, budget: int, keep: str | None = None) -> ModelConfig:
    """Cut one size after another, apart from `keep`, until the weights are within the budget."""
    # Each entry is a size and the value that it is cut to, in the order in which they are tried.
    cuts = [
        ("n_layer", max(2, shape.moe_every)),
        ("vocab_size", 1024),
        ("n_embd", 128),
        ("ffn_hidden", 512),
        ("n_expert", max(8, 2 * shape.moe_top_k)),
        ("n_embd", 32),
        ("n_embd", 8),
    ]
    for name, most in cuts:
        if name != keep and _count_weights(shape) > budget and getattr(shape, name) > most:
            shape = resized(shape, **{name: most})
    return shape


def keeping(size: str, shape: ModelConfig, seq_len: int, budget: int) -> Miniature:
    """The short miniature in which this size is the real one."""
    small = _cut(resized(shape), budget, keep=size)
    return Miniature(small, min(seq_len, SHORT), trains=_count_weights(small) <= budget)


def miniatures_of(shape: ModelConfig, seq_len: int, budget: int) -> list[Miniature]:
    """One for each size, one with large values and a long one. Equal ones are listed once."""
    found = [keeping(size, shape, seq_len, budget) for size in SIZES]
    two_layers = _cut(resized(shape, n_layer=min(shape.n_layer, 2)), budget // 8)
    found.append(Miniature(two_layers, min(seq_len, SHORT), gain=30.0))
    if seq_len > SHORT:
        found.append(Miniature(two_layers, min(seq_len, LONG)))
    return list(dict.fromkeys(found))


# --- Their weights and their data ----------------------------------------------------------------


@functools.cache
def _one_period() -> np.ndarray:
    return np.random.RandomState(0).standard_normal(_PERIOD)  # the same in every numpy


def noise(n: int) -> Tensor:
    """n normal numbers, which are the same on every machine."""
    return torch.from_numpy(np.resize(_one_period(), n))


def build(
    miniature: Miniature, dropout: float = 0.0, device: str = "cpu", dtype: str = "float64"
) -> Transformer:
    """The miniature as a model, in which each weight follows from its name. All matrices are views
    of one vector, so even a real model needs only the memory of its largest."""
    shape, length, gain, _ = miniature
    mesh = parallel.Mesh(torch.device(device), shard_weights=True)  # which allocates no weights
    net = Transformer(shape, length, mesh, getattr(torch, dtype), dropout, balance_coef=1.0)
    weights = {shard.name: shard.param.requires_grad_() for shard in parallel.shards_of(net)}
    largest = max(x.numel() for x in [*weights.values(), *net.buffers()])
    pool = noise(_PERIOD + largest).div_(0.75 * shape.n_embd**0.5).to(device, net.setup.master)

    def values_for(name: str, x: Tensor) -> Tensor:
        start = zlib.crc32(name.encode()) % _PERIOD
        values = pool[start : start + x.numel()].view(x.shape)
        # Weights with fewer than two dimensions, such as those of norms, are centred on the gain.
        return values + gain if x.ndim < 2 else values

    for name, weight in weights.items():
        weight.data = values_for(name, weight)
    for name, buffer in net.saved_buffers().items():
        if buffer.is_floating_point():
            buffer.copy_(values_for(name, buffer))
    return net


def window_for(net: Transformer, end_of_text: int | None = None) -> Tensor:
    """(1, T + 1) tokens from all over the vocabulary. Among them are those that edits tend to
    single out: the first, the last and the one that ends a text."""
    size = net.cfg.vocab_size
    window = torch.arange(net.seq_len + 1) ** 2 * 7919  # squares times a prime scatter widely
    # Each of the three special tokens comes once in every 16 positions.
    window[3::16] = end_of_text or 0
    window[5::16] = size - 1
    window[7::16] = 0
    return (window[None] % size).to(net.setup.mesh.device)


def training_batch(net: Transformer, window: Tensor, packed: bool) -> Batch:
    """The window as the trainer would give it, with a loss mask and keys for dropout. If the data
    is `packed`, two tokens of padding and two documents make up the sequence."""
    if packed:
        window = window.clone()
        # A token of -1 is padding.
        window[:, :2] = -1
    scored = window[:, 1:] >= 0
    scored[:, 1::8] = False
    batch = net.batch(window, scored)
    batch.document_starts = [[2, 5] if packed else []]
    batch.per_target = 1 / net.seq_len
    batch.per_position = 1 / net.seq_len
    if net.setup.dropout:  # any fixed keys will do that differ from position to position
        batch.noise = (batch.positions[None] + 1) * 44_444_443 % 2**32
    return batch


def loss_and_gradient(net: Transformer, batch: Batch) -> list[float]:
    """The loss of a training pass, and the L1 norm of its gradient."""
    net.train()
    x = None
    loss = torch.zeros(())
    for layer in net.layers:
        x, its_loss = layer(x, batch)
        loss = loss + its_loss
    grads = torch.autograd.grad(loss, list(net.parameters()), materialize_grads=True)
    return [loss.item(), sum(grad.norm(1).item() for grad in grads)]
