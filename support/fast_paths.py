"""Faster equivalents of some of the layers' methods, and the check that lets a run use them.

People edit those methods. So at start-up each equivalent is compared with the method that it would
replace, forward and backward, on the run's own device. Where it differs or fails on any rank, all
ranks keep the method.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

import model
import parallel
from checkpoint import Ranks
from support import head_blocks

# Of the largest error, against the largest value.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 5e-2}


@contextlib.contextmanager
def _random_state(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """The module has random weights and buffers meanwhile. Its own are not there yet, or may hide
    an edit, as the zeros of a new bias would."""
    tensors = [x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
    originals = [x.data for x in tensors]
    for x in tensors:
        is_matrix = hasattr(x, "shard") and x.shard.only_in_matmuls
        scale = x.shape[-1] ** -0.5 if x.ndim > 1 else 1.0
        x.data = _random(x.shape, dtype if is_matrix else x.dtype, x.device).mul_(scale)
    try:
        yield
    finally:
        for x, original in zip(tensors, originals, strict=True):
            x.data = original


def _random(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(sum(shape))
    return torch.randn(tuple(shape), generator=generator, dtype=dtype, device=device)


def _results(module: nn.Module, function: Callable, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The function's output, and the gradients of its inputs and of the module's weights."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    parallel.BackwardFrom.apply(y, _random(y.shape, y.dtype, y.device)).backward()
    grads = [x.grad for x in (*leaves, *module.parameters()) if x.grad is not None]
    module.zero_grad()
    return [y.detach(), *grads]


def _agree(module: nn.Module, plain: Callable, fast: Callable, *inputs: Tensor) -> bool:
    dtype = inputs[0].dtype
    with _random_state(module, dtype), torch.enable_grad():
        wanted = _results(module, plain, inputs)
        found = _results(module, fast, inputs)
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return False
    for ours, theirs in zip(found, wanted, strict=True):
        error = ours.sub(theirs).abs_().max()
        if not error <= _TOLERANCE[dtype] * theirs.abs().max() < torch.inf:
            return False
    return True


def _head_is_plain(head: model.Head, net: model.Transformer) -> bool:
    setup = head.setup
    windows = torch.arange(net.seq_len + 1, device=setup.mesh.device)[None] % setup.cfg.vocab_size
    batch = net.batch(windows, windows[:, 1:] >= 0)
    assert batch.targets is not None
    batch.tokens = batch.tokens[:, :8]
    batch.targets = batch.targets[:, :8]
    x = _random([*batch.tokens.shape, setup.cfg.n_embd], setup.master, setup.mesh.device)

    # The statistics of many logits would hide an edit of a few, and small logits a cap.
    logits = functools.partial(head.logits, batch=batch)
    if not _agree(head, logits, lambda x: x @ head.table.T, 100 * x):
        return False
    plain = functools.partial(head.stats, batch=batch)
    fast = functools.partial(head_blocks.HeadInBlocks(head), batch=batch)
    return _agree(head, plain, fast, x.to(setup.dtype)) and not batch.entries


def install(net: model.Transformer, compiled: bool, ranks: Ranks) -> list[str]:
    """Give the model the fast paths that suit it. Returns those that it could not take."""
    device = net.setup.mesh.device
    if net.cfg.vocab_size <= 512:  # its logits are no larger than other activations
        return []
    heads = [layer for layer in net.layers if isinstance(layer, model.Head)]
    try:
        is_same = device.type == "meta" or all(_head_is_plain(head, net) for head in heads)
    except Exception:  # an edit may need more than this check gives it
        is_same = False
    if any(ranks.vote(not is_same)):
        return ["Head.stats"]
    for head in heads:
        vars(head)["stats"] = head_blocks.HeadInBlocks(head, compiled)
    return []
