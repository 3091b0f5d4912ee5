"""Make an asynchronous call's result arrive only at its `wait`.

An answer that reads the buffer sooner is in a race, which it might win. Here the call fills a copy,
and the answer's own buffer holds NaN until then.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor
from torch.distributed import P2POp, irecv  # the real ones, which the recorder replaces in dist


class _Late:
    """The handle of a call into `buffer`."""

    def __init__(self, work: dist.Work, buffer: Tensor, result: Tensor) -> None:
        self._work = work
        self._buffer = buffer.data
        self._results = [result]  # until the first wait
        self._buffer.fill_(math.nan if buffer.is_floating_point() else 0)

    def wait(self, *args: Any) -> bool:
        self._work.wait(*args)
        if self._results:
            self._buffer.copy_(self._results.pop())
        return True

    def __getattr__(self, name: str) -> object:
        return getattr(self._work, name)


def _late(function: Callable) -> Callable:
    @functools.wraps(function)
    def call(tensor: Tensor, *args: object, **kwargs: object) -> _Late | None:
        result = tensor.detach().clone()
        work = function(result, *args, **kwargs)
        if work is not None:
            return _Late(work, tensor, result)
        tensor.data.copy_(result)  # the call has waited by itself
        return None

    return call


def _late_batch(real_batch: Callable, messages: list[P2POp]) -> list:
    copies = [
        P2POp(message.op, message.tensor.detach().clone(), message.peer, message.group)
        for message in messages
    ]
    handles = real_batch(copies)  # gloo has one for each message
    for number, message in enumerate(messages):
        if message.op is irecv:
            handles[number] = _Late(handles[number], message.tensor, copies[number].tensor)
    return handles


def late_results() -> contextlib.AbstractContextManager:
    return mock.patch.multiple(
        dist,
        all_reduce=_late(dist.all_reduce),
        broadcast=_late(dist.broadcast),
        irecv=_late(dist.irecv),
        batch_isend_irecv=functools.partial(_late_batch, dist.batch_isend_irecv),
    )
