"""What a parameter is outside its layer.

Under ZeRO-3 or mixed precision, a layer computes with a gathered copy of its weights. Outside the
layer, a write to that copy would be lost, and a read could be stale or crash. So there the
parameter is the float32 original if this rank has all of it. Otherwise touching it is an error.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

import model
import parallel

_SHAPE_ONLY = Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.element_size
_HARMLESS = *_SHAPE_ONLY, Tensor.is_floating_point, Tensor.requires_grad_
# The getters of the attributes that expose a tensor's values, and so are not harmless.
_VIEWS = [getattr(Tensor, name).__get__ for name in ("data", "T", "mT")]


class _Unavailable(nn.Parameter):
    """The class of a parameter whose values are an outdated copy, or have no memory."""

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        is_attribute = func.__name__ in ("__get__", "__set__")  # such as its shape
        if func in _HARMLESS or (is_attribute and func not in _VIEWS):
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        raise RuntimeError(
            "in this layout a weight has values only in its layer: read or change "
            "`param.shard.share.weights` instead"
        )


class GatheredWeights:
    """Switches a layer's parameters when it begins and ends. `observe` is for a pipeline."""

    def __init__(self, net: model.Transformer, data_parallel: parallel.DataParallel) -> None:
        self._whole: list[parallel.Bucket] = []  # those of which this rank has the originals
        # The parameters of the `_whole` buckets hold the gathered copy inside their layer, and the
        # original outside it.
        self._gathered: dict[parallel.Shard, Tensor] = {}
        self._originals: dict[parallel.Shard, Tensor] = {}
        self._partial: set[parallel.Shard] = set()  # these are unavailable outside their layer
        for bucket in data_parallel.buckets:
            is_mixed = bucket.weights.dtype != bucket.my_weights.dtype
            if is_mixed and bucket.sharers.size == 1 and not bucket.zero3:
                self._whole.append(bucket)
                self._gathered |= bucket.views(bucket.weights)
                self._originals |= bucket.views(bucket.my_weights)
            elif is_mixed or bucket.zero3:
                self._partial |= {share.shard for share in bucket.shares}
        self._shards_of = {layer: parallel.shards_of(layer) for layer in net.layers}
        for layer in net.layers:
            self._switch(layer, is_running=False)

    @contextlib.contextmanager
    def observe(self, what: object, batch: object) -> Iterator[None]:
        if what is parallel.Phase.DATA:  # the originals may have been changed since the last pass
            for bucket in self._whole:
                bucket.mark_stale()
        self._switch(what, is_running=True)
        yield
        self._switch(what, is_running=False)

    def _switch(self, layer: object, is_running: bool) -> None:
        values = self._gathered if is_running else self._originals
        for shard in self._shards_of.get(layer, []):
            if shard in values:
                shard.param.data = values[shard]
            elif shard in self._partial:
                # Changing the class in place keeps the object, so all references to it follow.
                shard.param.__class__ = nn.Parameter if is_running else _Unavailable
