import torch

from parallel import all_to_all


def visit_experts(x, chosen, gates, experts, ep, run):
    order = chosen.flatten().argsort()
    rows = order // chosen.shape[1]
    leaving = chosen.flatten().bincount(minlength=ep.size * len(experts)).view(ep.size, -1)
    arriving = all_to_all(leaving, ep, [1] * ep.size, [1] * ep.size)
    send, receive = leaving.sum(1).tolist(), arriving.sum(1).tolist()
    results = run(experts, all_to_all(x[rows], ep, receive, send), arriving.tolist())
    results = all_to_all(results, ep, send, receive) * gates.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, rows, results)
