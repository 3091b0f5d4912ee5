"""The answers to the two exercises that start from nothing, and so are not in the book."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn


def join_group() -> None:
    dist.init_process_group("gloo")  # which reads the four variables itself


class Replica:
    def __init__(self, model: nn.Module, bucket_bytes: int) -> None:
        self.bucket_bytes = bucket_bytes
        self.bucket: list[Tensor] = []  # gradients that are ready, and not on their way yet
        self.sums: list[tuple] = []  # those that are on their way
        for tensor in model.state_dict().values():  # the parameters and the buffers
            dist.broadcast(tensor, src=0)
        for param in model.parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(self._take_grad)

    def backward(self, losses: Tensor) -> None:
        n_examples = torch.tensor(len(losses))
        dist.all_reduce(n_examples)
        (losses.sum() / n_examples).backward()  # divided once, so from here on it is all sums
        if self.bucket:
            self._start_sum()
        while self.sums:
            work, flat, grads = self.sums.pop(0)
            work.wait()
            for grad, total in zip(grads, flat.split([x.numel() for x in grads]), strict=True):
                grad.copy_(total.view_as(grad))

    def _take_grad(self, param: nn.Parameter) -> None:
        """Every rank's hooks run in the same order, so all of them fill the same buckets."""
        assert param.grad is not None
        self.bucket.append(param.grad)
        if sum(grad.nbytes for grad in self.bucket) >= self.bucket_bytes:
            self._start_sum()

    def _start_sum(self) -> None:
        flat = torch.cat([grad.flatten() for grad in self.bucket])
        self.sums.append((dist.all_reduce(flat, async_op=True), flat, self.bucket))
        self.bucket = []


def run_stage(
    layers: nn.Module,
    actions: list[tuple[str, int]],
    shape: tuple[int, ...],
    input_of: Callable[[int], Tensor],
    loss_of: Callable[[Tensor, int], Tensor],
) -> None:
    stage = dist.get_rank()
    is_first = stage == 0
    is_last = stage == dist.get_world_size() - 1
    saved = {}  # from F for B, by micro-batch
    calls: list[dist.P2POp] = []  # an action's send goes with the next action's receive
    for kind, micro in actions:
        if kind == "F":
            x = input_of(micro) if is_first else torch.empty(shape)
            if not is_first:
                calls.append(dist.P2POp(dist.irecv, x, stage - 1))
            _exchange(calls)
            y = layers(x.requires_grad_(not is_first))
            saved[micro] = x, y
            if not is_last:
                calls.append(dist.P2POp(dist.isend, y.detach(), stage + 1))
        else:
            x, y = saved.pop(micro)
            dy = torch.empty(shape)
            if not is_last:
                calls.append(dist.P2POp(dist.irecv, dy, stage + 1))
            _exchange(calls)
            if is_last:
                loss_of(y, micro).backward()
            else:
                y.backward(dy)
            if x.grad is not None:
                calls.append(dist.P2POp(dist.isend, x.grad, stage - 1))
    _exchange(calls)


def _exchange(calls: list[dist.P2POp]) -> None:
    """Make these calls as one batch, and empty the list."""
    if calls:
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        calls.clear()
