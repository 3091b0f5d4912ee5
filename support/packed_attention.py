"""`Attention.attend` for all the documents of a micro-batch in one kernel, which GPUs have."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import model
from support import hardware


class Documents(Sequence):
    """A batch's `document_starts`, and the same as a tensor. A compiled block may depend on a
    tensor's values, but it would be compiled again for each new list."""

    def __init__(self, batch: model.Batch) -> None:
        n_sequences, seq_len = batch.tokens.shape
        self._starts = batch.document_starts
        edges = {number * seq_len for number in range(n_sequences + 1)}
        for number, starts in enumerate(self._starts):
            edges.update(number * seq_len + start for start in starts)
        self.edges = sorted(edges)  # of the documents, with all the sequences laid end to end
        offsets = torch.tensor(self.edges, dtype=torch.int32)
        self.offsets = hardware.send(offsets, batch.tokens.device)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        return self._starts[index]


def attend(q: Tensor, k: Tensor, v: Tensor, batch: model.Batch) -> Tensor:
    """Causal attention within each document. q, k, v and the result are (B, heads, T, head_dim)."""
    from torch.nn.attention.varlen import varlen_attn  # a slow import

    documents = batch.document_starts
    if not isinstance(documents, Documents):  # the batch is not a trainer's
        return model.attention_in_documents(q, k, v, documents)
    n_sequences, n_heads, seq_len, _ = q.shape
    # The window has no limit to the left (-1), and includes no position to the right (0).
    options: dict = {"window_size": (-1, 0)}  # causal
    if k.shape[1] < n_heads:  # torch 2.11 does not know this option
        options["enable_gqa"] = True
    q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))  # (B T, heads, head_dim)
    y: Any = varlen_attn(q, k, v, documents.offsets, documents.offsets, seq_len, seq_len, **options)
    return y.unflatten(0, (n_sequences, seq_len)).transpose(1, 2)


def reference(q: Tensor, k: Tensor, v: Tensor, batch: Any) -> Tensor:
    """What `attend` computes, in any dtype, and with no function that a user may have edited."""
    group = q.shape[1] // k.shape[1]
    k, v = (t.repeat_interleave(group, dim=1) for t in (k, v))
    sizes = [stop - start for start, stop in itertools.pairwise(batch.document_starts.edges)]
    # Lay the sequences end to end, attend within each document, and part the sequences again.
    parts = [torch.cat(t.split(1), dim=2).split(sizes, dim=2) for t in (q, k, v)]
    documents = zip(*parts, strict=True)
    results = [F.scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in documents]
    return torch.cat(torch.cat(results, dim=2).chunk(len(q), dim=2))
