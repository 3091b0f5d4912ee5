"""Count the memory, and the floating-point operations of matmuls and attention, on `meta`.

Many meta kernels are slow Python. So each runs only once for the same shapes, and is imitated from
then on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from support.errors import UsageError
from tools._common import tensor_counter

META = torch.device("meta")
_aten = torch.ops.aten
FLASH = _aten._scaled_dot_product_flash_attention_for_cpu  # it saves what a GPU's kernel does
_FLASH_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward

_Imitation = Callable[["Counters", tuple], object]  # from an operator's arguments to its result


class Counters(tensor_counter.Memory):
    _known: dict[tuple, tuple[_Imitation, int]] = {}  # and the operations, by the call's outline
    flops = 0

    def __torch_dispatch__(
        self, operator: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if operator.is_view and operator is not _aten.lift_fresh.default:
            return operator(*args, **kwargs)
        if operator is _aten._local_scalar_dense.default and args[0].is_meta:
            raise UsageError(
                "the model reads a tensor's value, as .item() does, and a plan has no values: "
                "skip that line where `tensor.is_meta`"
            )
        _alive_until_the_end = self._hidden_copy(operator, args)

        outline = _outline(args)
        key = operator, outline, _outline(tuple(kwargs.items()))
        if known := self._known.get(key):
            imitate, flops = known
            self.flops += flops
            return imitate(self, args)
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        flops = _flops(operator.overloadpacket, args, result)
        self.flops += flops
        imitation = _imitation(result, [*args, *kwargs.values()])
        if imitation and outline == _outline(args):  # or it has resized an argument
            self._known[key] = imitation, flops
        return result

    def _hidden_copy(self, operator: OpOverload, args: tuple) -> Tensor | None:
        """To add two dtypes, a CPU's kernel first casts the narrower one."""
        is_sum = operator in (_aten.add_.Tensor, _aten.sub.Tensor) and isinstance(args[1], Tensor)
        if is_sum and args[0].is_cpu and args[0].dtype != args[1].dtype:
            narrow, wide = sorted(args[:2], key=Tensor.element_size)
            return self.allocate(narrow.shape, narrow.stride(), wide.dtype)
        return None

    def allocate(self, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        x = torch.empty_strided(shape, strides, dtype=dtype, device=META)
        self._note(x.untyped_storage())
        return x


def _outline(value: object) -> tuple:
    """All of an argument that a meta kernel can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (list, tuple)):
        return tuple([_outline(part) for part in value])
    return type(value), value


def _imitation(result: object, arguments: list[object]) -> _Imitation | None:
    """A function that makes such a result again, if it is new or the first argument."""
    if isinstance(result, tuple):
        parts = [_imitation(part, arguments) for part in result]
        if not all(parts):
            return None
        return lambda counters, args: tuple(part(counters, args) for part in filter(None, parts))
    if result is None:  # such as the gradient of a bias that is not there
        return lambda *_: None
    if not isinstance(result, Tensor) or not result.is_meta:
        return None
    if result is arguments[0]:
        return lambda _, args: args[0]
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if any(x.untyped_storage() is result.untyped_storage() for x in tensors):
        return None
    layout = result.shape, result.stride(), result.dtype
    return lambda counters, _: counters.allocate(*layout)


def _flops(operator: object, args: tuple, result: Any) -> int:
    if operator in (_aten.mm, _aten.bmm):
        return 2 * result.numel() * args[0].shape[-1]
    if operator in (_aten.addmm, _aten.addmm_, _aten.baddbmm):
        return 2 * result.numel() * args[1].shape[-1]
    if operator is _aten._grouped_mm:  # each token meets the matrix of one expert
        return 2 * args[0].numel() * args[1].shape[-1]
    if operator is FLASH:  # two matmuls, and only their causal part
        q, k = args[:2]
        return 2 * q.numel() * (2 * k.shape[2] - q.shape[2])
    if operator is _FLASH_BACKWARD:
        return 2 * _flops(FLASH, args[1:], None)
    return 0
