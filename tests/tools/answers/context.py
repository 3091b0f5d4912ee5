import torch
import torch.nn.functional as F

from parallel import all_gather


def zigzag(seq_len, cp):
    """Single positions, dealt out back and forth."""
    return [range(first, seq_len, 2 * cp.size) for first in (cp.rank, 2 * cp.size - 1 - cp.rank)]


def context_parallel_attention(q, k, v, cp, attend):
    def positions(rank):
        group = type(cp)("cp", rank, cp.size)
        return torch.tensor([p for piece in zigzag(q.shape[2] * cp.size, group) for p in piece])

    mask = positions(cp.rank)[:, None] >= torch.cat([*map(positions, range(cp.size))])
    k, v = all_gather(k, cp, 2), all_gather(v, cp, 2)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
