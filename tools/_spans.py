"""Record what one rank does during a step, and when, on a clock that all ranks share.

The book has no hooks for this. The trainer's own methods are wrapped while a step runs.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import train
from parallel import Action
from tools import _memory, _traffic

_CLOCK_ROUNDS = 25


@dataclass
class Span:
    """Passes hold layers, and anything may hold the start of a call or the wait for one."""

    kind: str  # "F", "B", "W", "data", "update"; "layer"; "start", "wait"
    start: Any  # seconds; until `Step.timed`, the number of a mark
    stop: Any
    action: Action | None = None  # of a pass
    layer: str = ""
    call: int | None = None  # of a start or a wait: its place in `Step.ops`


@dataclass
class Step:
    """One rank's step. It begins with the gathering of the weights that the last update changed,
    and ends with the next update, so that every call in it is also waited for in it."""

    marks: list[Any] = field(default_factory=list)  # one for each end of it, and of each span
    spans: list[Span] = field(default_factory=list)  # in the order in which they began
    ops: list[_traffic.Op] = field(default_factory=list)

    def timed(self, seconds: Callable[[Any], float]) -> "Step":
        times = [seconds(mark) for mark in self.marks]
        spans = [replace(s, start=times[s.start], stop=times[s.stop]) for s in self.spans]
        return Step(times, spans, self.ops)


class _Notebook:
    def __init__(self, trainer: train.Trainer, mark: Callable[[], Any]) -> None:
        self.step, self._trainer, self._mark = Step(), trainer, mark
        self._open: list[Span] = []
        self._calls: dict[int, int] = {}  # by the id of the operation
        net = trainer.model
        self._names = dict(zip(net.layers, net._builders, strict=True))
        self._chunks = {layer: chunk for chunk, layers in net.chunks.items() for layer in layers}

    def mark(self) -> int:
        self.step.marks.append(self._mark())
        return len(self.step.marks) - 1

    @contextlib.contextmanager
    def span(self, kind: str, **about: Any) -> Iterator[Span]:
        span = Span(kind, self.mark(), None, **about)
        self.step.spans.append(span)
        self._open.append(span)
        yield span
        self._open.pop().stop = self.mark()

    @contextlib.contextmanager
    def watch(self, phase: str, op: _traffic.Op) -> Iterator[None]:
        if phase != "wait":
            self._calls[id(op)] = len(self.step.ops)
            self.step.ops.append(op)
        with self.span("start" if phase == "start" else "wait", call=self._calls[id(op)]) as span:
            yield
        if phase == "wait" and op.kind == "recv" and self._open:
            self._open[-1].start = span.stop  # a pass begins when its input is here

    def whole(self, kind: str, method: Callable, *args: Any) -> Any:
        with self.span(kind):
            return method(*args)

    def one_pass(self, method: Callable, action: Action, *args: Any) -> None:
        with self.span(action.kind, action=action):
            method(action, *args)

    @contextlib.contextmanager
    def layer(self, method: Callable, layer: torch.nn.Module) -> Iterator[None]:
        with self.span("layer", layer=self._names[layer]), method(layer):
            yield

    def weight_grads(self, method: Callable, layer: torch.nn.Module, micro: int) -> None:
        """The pipeline runs a W pass as one of these for each layer, last layer first."""
        if self._open and self._open[0].kind == "B":  # this schedule has no W
            return method(layer, micro)
        action = Action("W", self._chunks[layer], micro)
        layers = self._trainer.model.chunks[action.chunk]
        if layer is layers[-1]:
            self._weight_pass = contextlib.ExitStack()
            self._weight_pass.enter_context(self.span("W", action=action))
        with self.span("layer", layer=self._names[layer]):
            method(layer, micro)
        if layer is layers[0]:
            self._weight_pass.close()


def take_step(trainer: train.Trainer, mark: Callable[[], Any]) -> Step:
    """A real step, with `mark()` noted at both ends of everything in it."""
    notes, pipeline, data_parallel = (
        _Notebook(trainer, mark),
        trainer.pipeline,
        trainer.data_parallel,
    )
    wrappers: list[tuple[Any, str, Callable]] = [
        (trainer.loader, "training", functools.partial(notes.whole, "data")),
        (pipeline, "_forward", notes.one_pass),
        (pipeline, "_backward", notes.one_pass),
        (pipeline, "_weight_grads", notes.weight_grads),
        (data_parallel, "weights_of", notes.layer),
        (trainer.optimizer, "step", functools.partial(notes.whole, "update")),
        (data_parallel, "start_gathers", lambda method: None),  # the next step begins with it
    ]
    start_gathers = data_parallel.start_gathers
    with contextlib.ExitStack() as patches:
        for owner, name, wrapper in wrappers:
            wrapped = functools.partial(wrapper, getattr(owner, name))
            patches.enter_context(mock.patch.object(owner, name, wrapped))
        patches.enter_context(_traffic.recording(trainer.mesh, notes.watch))
        notes.mark()
        start_gathers()
        trainer.step()
        notes.mark()
    return notes.step


def measure_memory(trainer: train.Trainer) -> list[int]:
    """One more step, with the counter for a clock: the peak between each mark and the last."""

    def peak_since_last_mark() -> int:
        peak, memory.peak = memory.peak, memory.live
        return peak

    with _memory.counting(trainer.mesh.device, existing=True) as memory:
        return take_step(trainer, peak_since_last_mark).marks


class Clock:
    """Marks cost little, and become seconds afterwards. On a GPU they are events in its stream:
    the host runs ahead of the device, and does not even stop at a wait."""

    def __init__(self, device: torch.device) -> None:
        self._gpu: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self.doubt = 0.0  # how many seconds it may be off rank 0's

    def mark(self) -> Any:
        if self._gpu is None:
            return time.perf_counter()
        event = self._gpu.Event(enable_timing=True)
        event.record()
        return event

    def set(self) -> None:
        """After the last mark, on all ranks together."""
        self._last = self.mark()
        if self._gpu:
            self._gpu.synchronize()
        self._then = time.perf_counter()
        self._offset, self.doubt = _offset_from_rank_0()

    def seconds(self, mark: Any) -> float:
        if self._gpu:
            mark = self._then - mark.elapsed_time(self._last) / 1000
        return mark + self._offset


def _offset_from_rank_0() -> tuple[float, float]:
    """Rank 0 reads its clock between two readings of ours, which bounds the difference. On one
    machine it is the same clock, and the bounds admit that."""
    low, high = -math.inf, math.inf
    for _ in range(_CLOCK_ROUNDS if dist.is_initialized() else 0):
        before = time.perf_counter()
        dist.barrier()
        theirs = torch.tensor(time.perf_counter(), dtype=torch.float64)
        dist.broadcast(theirs, src=0)
        after = time.perf_counter()
        low, high = max(low, theirs.item() - after), min(high, theirs.item() - before)
    if low <= 0 <= high:
        return 0.0, 0.0
    return (low + high) / 2, abs(high - low) / 2
