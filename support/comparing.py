"""Whether two functions of a module compute the same, forward and backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

import parallel

# The largest error that is allowed, as a fraction of the largest expected value.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 5e-2}
_MOST_WEIGHTS = 1 << 28  # a module with more, such as a layer of large experts, gets fewer rows


def random(shape: Sequence[int], device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, device=device)


def agree(
    module: nn.Module, plain: Callable, fast: Callable, args: Sequence, dtype: torch.dtype
) -> bool:
    """Call both with `args`, whose floating-point tensors are cast to `dtype`.

    Small inputs would hide a cap or a clamp, so there are large ones too, and an edit may act only
    in training or only outside it. Callers look for such edits in float32 or float64. In bfloat16,
    whose tolerance is wide, one trial only checks that the kernel runs and is roughly right.
    """
    # Each trial is (whether in training, the scale of the inputs, the tolerance).
    trials = [(True, 1, _TOLERANCE[dtype])]
    if dtype != torch.bfloat16:
        trials += [(training, 100, 10 * _TOLERANCE[dtype]) for training in (True, False)]
    with _random_state(module, dtype):
        for training, scale, tolerance in trials:
            module.train(training)
            before = _state(module)
            wanted = _results(module, plain, args, dtype, scale)
            if _state(module) != before:  # the fast one would not leave that behind
                return False
            found = _results(module, fast, args, dtype, scale)
            if len(found) != len(wanted):
                return False
            if not all(_is_close(*pair, tolerance) for pair in zip(found, wanted, strict=True)):
                return False
            del wanted, found  # they are as large as the weights
    return True


@contextlib.contextmanager
def _random_state(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Give the module random weights and buffers until the context ends. Its own values are not
    there yet, or may hide an edit, as the zeros of a new bias would."""
    is_large = sum(param.numel() for param in module.parameters()) > _MOST_WEIGHTS
    with contextlib.ExitStack() as undo:
        seed = 0
        for part in module.modules():
            # Work on copies of the dicts in which a module keeps its parameters and buffers, and
            # put the original attributes back at the end.
            undo.callback(vars(part).update, dict(vars(part)))
            vars(part).update(_parameters=dict(part._parameters), _buffers=dict(part._buffers))
            for name, param in list(part.named_parameters(recurse=False)):
                seed += 1
                part._parameters[name] = _random_weight(param, dtype, is_large, seed)
            for name, buffer in list(part.named_buffers(recurse=False)):
                if buffer.is_floating_point():
                    part._buffers[name] = random(buffer.shape, buffer.device).to(buffer.dtype)
        yield


def _random_weight(param: Tensor, dtype: torch.dtype, few_rows: bool, seed: int) -> nn.Parameter:
    shard = vars(param)["shard"]
    shape = list(param.shape)
    if few_rows and shard.role in ("input", "output"):
        shape[0] = 64 + shape[0] % 64  # which is no better aligned than the real number
    values = random(shape, param.device, seed)
    if len(shape) > 1:
        # Scale by 1 / sqrt(columns), so that a matmul keeps the size of its input.
        values *= shape[-1] ** -0.5
    if not shard.only_in_matmuls:
        dtype = torch.promote_types(dtype, torch.float32)
    return nn.Parameter(values.to(dtype), param.requires_grad)


def _state(module: nn.Module) -> list[int]:
    """A snapshot that changes when an attribute is set, or a buffer is written to."""
    attributes = [id(value) for part in module.modules() for value in vars(part).values()]
    buffers = [number for x in module.buffers() for number in (id(x), x._version)]
    return attributes + buffers


def _results(
    module: nn.Module, function: Callable, args: Sequence, dtype: torch.dtype, scale: float
) -> list[Tensor]:
    """The outputs and, in training, the gradients of the inputs and of the module's weights."""
    inputs = list(args)
    leaves: list[Tensor] = list(module.parameters())
    for place, x in enumerate(args):
        if torch.is_tensor(x) and x.is_floating_point():
            inputs[place] = (scale * x).to(dtype).requires_grad_()
            leaves.append(inputs[place])
    autocast = torch.autocast(leaves[-1].device.type, torch.bfloat16, dtype == torch.bfloat16)
    with torch.set_grad_enabled(module.training):
        with autocast:
            result = function(*inputs)
        outputs = [result] if torch.is_tensor(result) else list(result)
        if module.training:
            # The seeds are negative, so that they differ from those of the weights and inputs.
            grads = [random(y.shape, y.device, -n).to(y.dtype) for n, y in enumerate(outputs, 1)]
            torch.autograd.backward(list(map(parallel.BackwardFrom.apply, outputs, grads)))
    results = [y.detach() for y in outputs] + [x.grad for x in leaves if x.grad is not None]
    module.zero_grad()
    return results


def _is_close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return False
    largest = wanted.abs().max()
    # A NaN fails the first comparison, and an infinite `wanted` the second.
    return bool(found.sub(wanted).abs_().max() <= tolerance * largest < torch.inf)
