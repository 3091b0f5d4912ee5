"""`Norm.forward` on a CPU, where torch makes RMSNorm of a dozen passes over x, and fuses none."""

from typing import Any

import torch
from torch import Tensor

import model


def forward(norm: "model.Norm", x: Tensor) -> Tensor:  # in quotes, as an edit may rename the class
    return _Normalized.apply(x, norm.gain, norm.eps).to(norm.dtype)


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=gain.dtype)
        scale = (length.square() / len(gain) + eps).rsqrt()  # 1 / rms(x)
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        """A layer norm has a fused kernel, and with a mean of zero it is this norm. The kernel
        also takes off the gradient that would flow through the mean, so we put that back."""
        x, gain, scale = ctx.saved_tensors
        dy, scale = (t.contiguous() for t in (dy, scale))  # the kernel may not look at strides
        mean = torch.zeros_like(scale)
        # The last two arguments say that there is no bias, and ask for the gradients of x and of
        # the gain, but not of a bias.
        dx, d_gain, _ = torch.ops.aten.native_layer_norm_backward(
            dy, x.to(gain.dtype), gain.shape, mean, scale, gain, None, [True, True, False]
        )
        through_mean = (dy @ gain)[..., None] * scale / len(gain)
        return dx.add_(through_mean), d_gain, None
