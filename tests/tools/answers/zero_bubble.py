import torch

from parallel import Action


def _add_weight_passes(actions, delay):
    result, n_micro, chunk = [], len(actions) // 2, actions[0].chunk
    for action in actions:
        result.append(action)
        if action.kind == "B" and action.micro >= delay:
            result.append(Action("W", chunk, action.micro - delay))
    return result + [Action("W", chunk, m) for m in range(max(0, n_micro - delay), n_micro)]


class _SplitBackward:
    @staticmethod
    def backward(ctx, dy):
        x, shard, transpose = ctx.saved_tensors[0], ctx.shard, ctx.transpose

        def weight_pass():
            grad = torch.einsum("...i,...o->io", x, dy)
            shard.bucket.add(shard, grad.T if transpose else grad)

        shard.postpone(weight_pass)
        return dy @ (shard.param if transpose else shard.param.T), None, None
