"""Record a rank's communication, and replay all ranks' records under NCCL's rules.

gloo buffers sends, matches by tag and accepts the wrong size, so a run that passes on a CPU can
still hang on GPUs. The replay is stricter than NCCL itself: every operation, asynchronous or not,
blocks its rank until all its partners have reached it.

The recorder needs no peers and no values, so it also works under the `fake` backend on `meta`.
"""

import contextlib
import functools
import inspect
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import parallel
from tools._common import call_sites

KINDS = {  # by the function of torch.distributed. No version of torch has all of them
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "all_gather_single": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "send": "send",
    "isend": "send",
    "recv": "recv",
    "irecv": "recv",
}

Sizes = dict[int, int]  # bytes, by global rank
_Arguments = dict[str, Any]  # of a call to torch.distributed, by name


class Op(NamedTuple):
    """One rank's part in a collective, or a send, or a receive."""

    kind: str
    axis: str
    group: str  # the communicator's name, the same on all its members
    dtype: str
    sends: Sizes  # for a collective, every member is listed
    receives: Sizes
    flaw: str = ""  # a rule that the call breaks on its own
    where: str = ""
    meaning: str = ""  # what the caller asked for: on a CPU, all_to_all stands in for two others

    def bytes_to(self, rank: int) -> dict[int, float]:
        """What `rank`, whose operation this is, sends to each of the others. An all-reduce counts
        as a reduce-scatter and an all-gather, which is what a ring moves."""
        fraction = 1.0
        if self.kind == "all_reduce":
            fraction = 2 / len(self.sends)
        elif self.kind == "broadcast":
            fraction = 1 / len(self.sends)
        return {peer: size * fraction for peer, size in self.sends.items() if peer != rank}

    def channel(self, rank: int) -> tuple:
        """Calls match by their order in a channel: a group, or the way from one rank to another."""
        if self.kind == "send":
            return self.group, rank, *self.sends
        if self.kind == "recv":
            return self.group, *self.receives, rank
        return (self.group,)

    def __str__(self) -> str:
        ranks = sorted(self.sends | self.receives)
        peers = {"send": f"to rank {ranks[0]}", "recv": f"from rank {ranks[0]}"}
        whom = peers.get(self.kind, f"of ranks {ranks}")
        return f"{self.meaning or self.kind} {whom} on {self.axis} ({self.where})"


Record = list[list[Op]]  # one entry for each call; only batch_isend_irecv has several operations
# Gives a context to stand around each part of a call: "start" and "wait" for an asynchronous one,
# and "call" for one that blocks.
Watch = Callable[[str, Op], AbstractContextManager]


def action_of(event: object) -> parallel.Action | None:
    """The pass that an event of the pipeline is, or is for."""
    if isinstance(event, parallel.Transfer):
        return event.needed_by
    return event if isinstance(event, parallel.Action) else None


# --- Recording -----------------------------------------------------------------------------------


def _peer(call: _Arguments, side: str, members: list[int]) -> int:
    """A send or a receive names it by its global rank, or by its place in the group."""
    if call.get(side) is None:
        return members[call[f"group_{side}"]]
    return call[side]


def _split_sizes(call: _Arguments, side: str, members: list[int]) -> Sizes:
    """Of an all-to-all's input or output."""
    x = call[side]
    even = [len(x) // len(members)] * len(members)
    rows = call.get(f"{side}_split_sizes") or even
    row_bytes = math.prod(x.shape[1:]) * x.itemsize
    return {rank: count * row_bytes for rank, count in zip(members, rows, strict=True)}


def _sizes(kind: str, call: _Arguments, size: int, members: list[int]) -> tuple[Sizes, Sizes]:
    """What a call sends, and what it receives. `size` is that of its smallest tensor."""
    if kind == "send":
        return {_peer(call, "dst", members): size}, {}
    if kind == "recv":
        return {}, {_peer(call, "src", members): size}
    if kind == "all_to_all":
        return _split_sizes(call, "input", members), _split_sizes(call, "output", members)
    return dict.fromkeys(members, size), dict.fromkeys(members, size)


def _flaws(call: _Arguments, tensors: list[Tensor]) -> Iterator[str]:
    if call.get("tag"):
        yield "uses a tag"
    # On a GPU autograd has a thread of its own, but the training thread waits for it.
    in_backward = torch._C._current_graph_task_id() != -1
    if not in_backward and threading.current_thread() is not threading.main_thread():
        yield "comes from a second thread"
    if not all(x.is_contiguous() for x in tensors):
        yield "has a buffer that is not contiguous"


class _Watched:
    """An asynchronous call's handle, whose `wait` is watched."""

    def __init__(self, work: dist.Work, ops: list[Op], watch: Watch) -> None:
        self._work = work
        self._ops = ops
        self._watch = watch

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        with self._watch("wait", self._ops[0]):
            result = self._work.wait(*args, **kwargs)
        for op in self._ops[1:]:  # NCCL has one handle for a whole batch
            with self._watch("wait", op):
                pass
        return result

    def __getattr__(self, name: str) -> object:
        return getattr(self._work, name)


class _Recorder:
    """Makes stand-ins for torch.distributed's functions, which note a call and pass it on."""

    def __init__(self, mesh: parallel.Mesh, watch: Watch) -> None:
        self.record: Record = []
        self._axes = mesh.pp, mesh.cp, mesh.tp, mesh.dp, mesh.ep
        self._watch = watch
        self._action: parallel.Action | None = None  # that the pipeline is at

    @contextlib.contextmanager
    def observe(self, event: object, _: object) -> Iterator[None]:
        outer = self._action
        self._action = action_of(event) or outer
        yield
        self._action = outer

    def _describe(self, kind: str, call: _Arguments) -> Op:
        group: Any = call.get("group") or dist.group.WORLD
        tensors = [value for value in call.values() if isinstance(value, Tensor)]
        smallest = min((tensor.nbytes for tensor in tensors), default=0)
        sends, receives = _sizes(kind, call, smallest, dist.get_process_group_ranks(group))
        where, meaning, axis = call_sites.request_of(inspect.currentframe())
        if not axis:  # a direct call to torch
            axis = next((each.name for each in self._axes if each.handle is group), "world")
        if action := self._action:
            where += f", for the {action.kind} of chunk {action.chunk}, micro-batch {action.micro}"
        dtype = str(tensors[0].dtype) if tensors else ""
        flaw = " and ".join(_flaws(call, tensors))
        meaning = meaning or kind
        return Op(kind, axis, group.group_name, dtype, sends, receives, flaw, where, meaning)

    def stand_in(self, name: str) -> Callable:
        function = getattr(dist, name)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            arguments = signature.bind(*args, **kwargs).arguments
            op = self._describe(KINDS[name], arguments)
            self.record.append([op])
            is_async = arguments.get("async_op") or name in ("isend", "irecv")
            with self._watch("start" if is_async else "call", op):
                result = function(*args, **kwargs)
            return _Watched(result, [op], self._watch) if is_async else result

        return call

    def batch(self, real_batch: Callable, messages: list[dist.P2POp]) -> list[_Watched]:
        ops = []
        for message in messages:
            kind = "send" if message.op is inspect.unwrap(dist.isend) else "recv"
            arguments = vars(message) | {"src": message.peer, "dst": message.peer}
            ops.append(self._describe(kind, arguments))
        self.record.append(ops)
        for op in ops[:-1]:  # they all start in the one call below
            with self._watch("start", op):
                pass
        with self._watch("start", ops[-1]):
            works = real_batch(messages)
        if len(works) == 1:
            return [_Watched(works[0], ops, self._watch)]
        return [_Watched(work, [op], self._watch) for work, op in zip(works, ops, strict=True)]


def _unwatched(*_: object) -> AbstractContextManager:
    return contextlib.nullcontext()


@contextlib.contextmanager
def recording(
    pipeline: parallel.Pipeline | None = None, watch: Watch = _unwatched
) -> Iterator[Record]:
    """Note every call that this rank makes to torch.distributed, and pass it on. Those that carry
    Python objects are left out: they use gloo on every device. With a trainer's `pipeline`, a call
    also gets the pass that it is for, and the axis of a process group."""
    recorder = _Recorder(pipeline.mesh if pipeline else parallel.Mesh(), watch)
    observers = pipeline.observers if pipeline else []
    real_p2p_op = dist.P2POp

    def p2p_op(function: Callable, *args: Any, **kwargs: Any) -> dist.P2POp:
        return real_p2p_op(inspect.unwrap(function), *args, **kwargs)  # it wants the real isend

    stand_ins: Any = {name: recorder.stand_in(name) for name in KINDS if hasattr(dist, name)}
    batch = functools.partial(recorder.batch, dist.batch_isend_irecv)
    with mock.patch.multiple(dist, batch_isend_irecv=batch, P2POp=p2p_op, **stand_ins):
        observers.append(recorder.observe)
        yield recorder.record
        observers.remove(recorder.observe)


def bytes_by_axis(records: Sequence[Record]) -> dict[str, int]:
    """The bytes that all ranks together send."""
    total: dict[str, float] = defaultdict(float)
    for rank, record in enumerate(records):
        for op in chain(*record):
            total[op.axis] += sum(op.bytes_to(rank).values())
    return {axis: round(size) for axis, size in sorted(total.items())}


# --- The replay ----------------------------------------------------------------------------------

_Queue = deque[list[Op]]  # the calls that a rank has still to get through. It stands at the first
_Party = dict[int, Op]  # each rank's part in one collective, or in a send and its receive


def replay(records: Sequence[Record], complete: bool = True) -> str | None:
    """What NCCL would refuse or hang on, or None. Records that a crash has cut short are not
    `complete`, and can show no deadlock."""
    for rank, record in enumerate(records):
        for op in chain(*record):
            if op.flaw:
                return f"rank {rank}: {op} {op.flaw}"

    queues = [deque(list(call) for call in record) for record in records]
    while party := _complete_party(queues):
        if mismatch := _mismatch(party):
            return mismatch
        for rank, op in party.items():
            queues[rank][0].remove(op)
            if not queues[rank][0]:
                queues[rank].popleft()

    stuck = [f"rank {rank} waits in {queue[0][0]}" for rank, queue in enumerate(queues) if queue]
    return "deadlock: " + "; ".join(stuck) if stuck and complete else None


def _complete_party(queues: list[_Queue]) -> _Party | None:
    """An operation that all its partners have reached, if there is one."""
    waiting: dict[tuple, _Party] = defaultdict(dict)  # by channel
    for rank, queue in enumerate(queues):
        if not queue:
            continue
        for op in queue[0]:
            party = waiting[op.channel(rank)]
            party.setdefault(rank, op)
            if party.keys() == {rank, *op.sends, *op.receives}:
                return party
    return None


def _mismatch(party: _Party) -> str | None:
    for rank, op in party.items():
        kind = "recv" if op.kind == "send" else op.kind  # that its partners must have
        for peer, size in op.sends.items():
            other = party[peer]
            if (other.kind, other.dtype, other.receives[rank]) != (kind, op.dtype, size):
                return (
                    f"mismatch: rank {rank} brings {size} bytes of {op.dtype} to {op}, but rank "
                    f"{peer} expects {other.receives[rank]} bytes of {other.dtype} in {other}"
                )
    return None
