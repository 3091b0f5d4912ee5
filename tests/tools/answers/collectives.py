import torch


def gather(x, group, dim):
    parts = torch.stack([x] * group.size)
    group.start_all_gather(parts).wait()
    return torch.cat(list(parts), dim)


def scatter(x, group, dim):
    parts = torch.stack(x.chunk(group.size, dim))
    group.start_reduce_scatter(parts).wait()
    return parts[group.rank].clone()


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, dim, there, back):
        ctx.back = lambda dy: back(dy, group, dim)
        return there(x, group, dim)

    @staticmethod
    def backward(ctx, dy):
        return ctx.back(dy), None, None, None, None


def all_gather(x, group, dim):
    return Pair.apply(x, group, dim, gather, scatter)


def reduce_scatter(x, group, dim):
    return Pair.apply(x, group, dim, scatter, gather)
