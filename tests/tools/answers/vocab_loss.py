import torch

from parallel import all_gather, reduce_scatter


def softmax_stats(logits, targets):
    is_target = torch.arange(logits.shape[-1]) == targets[..., None]
    return torch.stack([logits.logsumexp(-1), (logits * is_target).sum(-1)])


def merge_stats(parts):
    return torch.stack([parts[:, 0].logsumexp(0), parts[:, 1].sum(0)])


def vocab_parallel_stats(stats, tp):
    logsumexp = all_gather(stats[:1], tp, 0).logsumexp(0).chunk(tp.size, 1)[tp.rank]
    return torch.stack([logsumexp, reduce_scatter(stats[1], tp, 1)])
