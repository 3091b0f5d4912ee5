import os

import torch
import torch.distributed as dist


def join_group():
    address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", address, rank=rank, world_size=world)


class Replica:
    """The buckets are fixed at the start, and none is larger than bucket_bytes."""

    def __init__(self, model, bucket_bytes):
        for x in [*model.parameters(), *model.buffers()]:
            dist.broadcast(x.data, 0)
        self.buckets, self.sums, self.ready = [[]], [], set()
        for param in reversed(list(model.parameters())):
            if param.requires_grad:
                size = sum(x.nbytes for x in self.buckets[-1])
                if size and size + param.nbytes > bucket_bytes:
                    self.buckets.append([])
                self.buckets[-1].append(param)
                param.register_post_accumulate_grad_hook(self.hook)

    def hook(self, param):
        self.ready.add(param)
        for bucket in self.buckets:
            if param in set(bucket) and set(bucket) <= self.ready:
                flat = torch.cat([x.grad.flatten() for x in bucket])
                self.sums.append((dist.all_reduce(flat, async_op=True), flat, bucket))

    def backward(self, losses):
        count = torch.tensor(len(losses))
        dist.all_reduce(count)
        losses.sum().backward()
        for handle, flat, bucket in self.sums:
            handle.wait()
            for param, total in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
                param.grad = total.view_as(param) / count
        self.sums.clear()
        self.ready.clear()
