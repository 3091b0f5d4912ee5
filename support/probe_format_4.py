"""The probe that checkpoints of format 4 carry. Its miniatures have two heads, and fewer sizes of
the real model than today's. Those checkpoints are held to these very numbers, so change nothing."""

import zlib

import numpy as np
import torch
from torch import Tensor

import parallel
from model import ModelConfig, Transformer
from support.miniatures import loss_and_gradient, resized

# The upper limits on a miniature's sizes.
_LARGEST = dict(vocab_size=97, n_embd=64, n_head=2, ffn_hidden=24, n_expert=4, moe_top_k=3)


def numbers(shape: ModelConfig, seq_len: int, dropout: float, packed: bool) -> dict[str, list]:
    """Some logits of a deep, a long and a large-valued miniature, and the deep one's training."""
    deep = _build(shape, 32, min(seq_len, 32), 1, dropout)
    long = _build(shape, 2, min(seq_len, 2100), 1, dropout)
    large = _build(shape, 2, min(seq_len, 32), 30, dropout)
    logits = _logits(deep)[-1, :4].tolist() + _logits(long)[-1, :4].tolist()
    logits.append(_logits(large).abs().mean().item() / 10)

    window = _window(deep)  # it begins with two zeros, which `window - 1` turns into padding
    batch = deep.batch(window - 1 if packed else window, window[:, 1:] != 1)
    batch.document_starts = [[2, 5] if packed else []]
    batch.noise = window[:, 1:] * 44_444_444 if dropout else None
    batch.per_target = 1 / deep.seq_len
    batch.per_position = 1 / deep.seq_len
    return {"logits": logits, "training": loss_and_gradient(deep, batch)}


def _build(shape: ModelConfig, n_layer: int, length: int, gain: int, dropout: float) -> Transformer:
    """A float64 miniature of at most `n_layer` layers. Each tensor gets random values that are
    seeded by its name, with the mean `gain` for vectors and scalars, and 0 for matrices."""
    sizes = {name: min(getattr(shape, name), most) for name, most in _LARGEST.items()}
    sizes["n_layer"] = min(shape.n_layer, n_layer)
    sizes["n_kv_head"] = sizes["n_head"] if shape.n_kv_head == shape.n_head else 1
    small = resized(shape, **sizes, head_width=min(shape.head_dim, 32))
    net = Transformer(small, length, dtype=torch.float64, dropout=dropout, balance_coef=1.0)
    weights = {shard.name: shard.param.requires_grad_() for shard in parallel.shards_of(net)}
    for name, x in (weights | net.saved_buffers()).items():
        if x.is_floating_point():
            mean = gain if x.ndim < 2 else 0
            values = np.random.RandomState(zlib.crc32(name.encode())).normal(mean, 1 / 6, x.shape)
            x.data.copy_(torch.as_tensor(values))
    return net


def _window(net: Transformer) -> Tensor:  # (1, T + 1)
    """A fixed, irregular sequence of tokens."""
    return torch.arange(net.seq_len + 1)[None] ** 3 // 5 % net.cfg.vocab_size


def _logits(net: Transformer) -> Tensor:  # (T, V)
    return net.eval()(_window(net)[:, 1:])[0]
