"""Record what one rank does during a step, and when, on a clock that all ranks share."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import train
from parallel import Action, Phase
from tools._common import collectives, tensor_counter

_CLOCK_ROUNDS = 25
Mark = Any  # what is noted of a moment: a time, a GPU's event, or the memory's peak


@dataclass
class Span:
    """Passes hold layers, and anything may hold the start of a call or the wait for one."""

    kind: str  # "F", "B", "W" or a `Phase`; "layer"; "start" or "wait"
    start: float  # seconds; until `Step.timed`, the number of a mark
    stop: float
    action: Action | None = None  # of a pass
    layer: str = ""
    call: int = -1  # of a start or a wait: its place in `Step.ops`


@dataclass
class Step:
    """One rank's step. Every call in it is also waited for in it."""

    marks: list[Mark] = field(default_factory=list)  # one for each end of it, and of each span
    spans: list[Span] = field(default_factory=list)  # in the order in which they began
    ops: list[collectives.Op] = field(default_factory=list)

    def timed(self, seconds: Callable[[Mark], float]) -> "Step":
        times = [seconds(mark) for mark in self.marks]
        spans = [
            replace(span, start=times[int(span.start)], stop=times[int(span.stop)])
            for span in self.spans
        ]
        return Step(times, spans, self.ops)


class _Recorder:
    """Observes a pipeline and its calls. Whenever an update ends, a new `Step` begins."""

    def __init__(self, trainer: train.Trainer, mark: Callable[[], Mark]) -> None:
        self.steps = [Step()]
        self._mark = mark
        self._open: list[Span] = []
        self._calls: dict[int, int] = {}  # by the id of the operation
        self._names = {layer: name for name, layer in trainer.model.named_layers.items()}

    def mark(self) -> int:
        self.steps[-1].marks.append(self._mark())
        return len(self.steps[-1].marks) - 1

    @contextlib.contextmanager
    def span(
        self, kind: str, action: Action | None = None, layer: str = "", call: int = -1
    ) -> Iterator[Span]:
        span = Span(kind, self.mark(), -1, action, layer, call)
        self.steps[-1].spans.append(span)
        self._open.append(span)
        yield span
        self._open.pop()
        span.stop = self.mark()

    @contextlib.contextmanager
    def observe_call(self, phase: str, op: collectives.Op) -> Iterator[None]:
        if phase != "wait":
            self._calls[id(op)] = len(self.steps[-1].ops)
            self.steps[-1].ops.append(op)
        kind = "start" if phase == "start" else "wait"  # a call that blocks is all waiting
        with self.span(kind, call=self._calls[id(op)]) as span:
            yield
        is_between_layers = self._open and self._open[-1].action
        if op.kind == "recv" and phase == "wait" and is_between_layers:
            self._open[-1].start = span.stop  # a pass begins when its input is here

    @contextlib.contextmanager
    def observe(self, what: object, _: object) -> Iterator[None]:
        with contextlib.ExitStack() as spans:  # a transfer gets none, as its call has them
            if isinstance(what, Action):
                spans.enter_context(self.span(what.kind, action=what))
            elif isinstance(what, nn.Module):
                spans.enter_context(self.span("layer", layer=self._names[what]))
            elif isinstance(what, Phase):
                spans.enter_context(self.span(what))
            yield
        if what is Phase.UPDATE:
            self.mark()
            self.steps.append(Step())
            self.mark()


def take_steps(trainer: train.Trainer, mark: Callable[[], Mark], count: int) -> list[Step]:
    """Real steps, with `mark()` noted at both ends of everything in them. One more is taken first,
    and left out, because it has no mark at its beginning."""
    recorder = _Recorder(trainer, mark)
    trainer.pipeline.observers.append(recorder.observe)
    with collectives.recording(trainer.pipeline, recorder.observe_call):
        for _ in range(1 + count):
            trainer.step()
    trainer.pipeline.observers.remove(recorder.observe)
    return recorder.steps[1:-1]


def measure_memory(trainer: train.Trainer) -> list[int]:
    """One more step, with the counter for a clock: the peak between each mark and the last."""

    def peak_since_last_mark() -> int:
        peak = memory.peak
        memory.peak = memory.live
        return peak

    with tensor_counter.counting(trainer.mesh.device, existing=True) as memory:
        return take_steps(trainer, peak_since_last_mark, 1)[0].marks


class Clock:
    """Marks cost little, and become seconds afterwards. On a GPU they are events in its stream:
    the host runs ahead of the device, and does not even stop at a wait."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = None if device.type == "cpu" else torch.get_device_module(device)
        self.doubt = 0.0  # how many seconds it may be off rank 0's

    def mark(self) -> Mark:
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

    def seconds(self, mark: Mark) -> float:
        if self._gpu:
            mark = self._then - mark.elapsed_time(self._last) / 1000
        return mark + self._offset


def _offset_from_rank_0() -> tuple[float, float]:
    """The seconds to add to our clock, and the doubt in them. Rank 0 reads its clock between two
    readings of ours, which bounds the difference. On one machine the bounds admit that it is 0."""
    if not dist.is_initialized():
        return 0.0, 0.0
    low, high = -math.inf, math.inf
    for _ in range(_CLOCK_ROUNDS):
        before = time.perf_counter()
        dist.barrier()
        theirs = torch.tensor(time.perf_counter(), dtype=torch.float64)
        dist.broadcast(theirs, src=0)
        after = time.perf_counter()
        low = max(low, theirs.item() - after)
        high = min(high, theirs.item() - before)
    if low <= 0 <= high:
        return 0.0, 0.0
    return (low + high) / 2, abs(high - low) / 2
