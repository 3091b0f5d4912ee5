import torch
import torch.distributed as dist


def run_stage(layers, actions, shape, input_of, loss_of):
    """Only a send and a receive with the same peer go in one batch."""
    stage, last = dist.get_rank(), dist.get_world_size() - 1
    saved, unsent = {}, None
    for kind, micro in actions:
        step = 1 if kind == "F" else -1
        source, target, received = stage - step, stage + step, torch.empty(shape)
        if unsent and unsent[1] == source:
            both = [dist.P2POp(dist.isend, *unsent), dist.P2POp(dist.irecv, received, source)]
            for handle in dist.batch_isend_irecv(both):
                handle.wait()
        else:
            if unsent:
                dist.send(*unsent)
            if 0 <= source <= last:
                dist.recv(received, source)
        if kind == "F":
            x = (input_of(micro) if stage == 0 else received).requires_grad_()
            y = layers(x)
            saved[micro] = x, loss_of(y, micro) if stage == last else y
            result = y.detach()
        else:
            x, y = saved.pop(micro)
            y.backward(None if stage == last else received)
            result = x.grad
        unsent = (result, target) if 0 <= target <= last else None
    if unsent:
        dist.send(*unsent)
