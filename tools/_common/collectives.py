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
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import parallel

KINDS = {name: name for name in ("all_reduce", "all_gather", "broadcast", "barrier")}
KINDS |= {"all_to_all_single": "all_to_all", "isend": "send", "send": "send"}
KINDS |= {"irecv": "recv", "recv": "recv"}
KINDS |= dict.fromkeys(["all_gather_single", "all_gather_into_tensor"], "all_gather")
KINDS |= dict.fromkeys(["reduce_scatter_single", "reduce_scatter_tensor"], "reduce_scatter")
# A call's frames on the stack tell its axis, since axes with the same ranks share a communicator.
# They also tell what was asked for: on a CPU, an all-to-all stands in for two other collectives.
_METHODS = {
    getattr(parallel.Group, f"start_{name}").__code__: name
    for name in ("all_reduce", "all_to_all", "all_gather", "reduce_scatter")
}
_LIBRARIES = __file__, str(Path(torch.__file__).parent), contextlib.__file__, threading.__file__


class Op(NamedTuple):
    kind: str
    axis: str
    group: str  # the communicator's name, the same on all its members
    dtype: str
    sends: dict[int, int]  # bytes by global rank; for a collective, every member is listed
    receives: dict[int, int]
    flaw: str = ""  # a rule that the call breaks on its own
    where: str = ""
    meaning: str = ""  # what the caller asked for: on a CPU, all_to_all stands in for two others

    def bytes_to(self, rank: int) -> dict[int, float]:
        """What `rank`, whose operation this is, sends to each of the others. An all-reduce counts
        as a reduce-scatter and an all-gather, which is what a ring moves."""
        n_members = len(self.sends) or 1
        share = {"all_reduce": 2 / n_members, "broadcast": 1 / n_members}.get(self.kind, 1)
        return {peer: size * share for peer, size in self.sends.items() if peer != rank}

    def channel(self, rank: int) -> tuple:
        """Calls match by their order in a channel: a group, or the way from one rank to another."""
        ends = {"send": (rank, *self.sends), "recv": (*self.receives, rank)}
        return self.group, ends.get(self.kind)

    def __str__(self) -> str:
        ranks = sorted(self.sends | self.receives)
        peers = {"send": f"to rank {ranks[0]}", "recv": f"from rank {ranks[0]}"}
        whom = peers.get(self.kind, f"of ranks {ranks}")
        return f"{self.meaning or self.kind} {whom} on {self.axis} {self.where}"


Record = list[list[Op]]  # one entry for each call; only batch_isend_irecv has several operations
# Gives a context to stand around each part of a call: "start" and "wait" for an asynchronous one,
# and "call" for one that blocks.
Watch = Callable[[str, Op], AbstractContextManager]


def _describe(kind: str, call: dict[str, Any], mesh: parallel.Mesh, event: Any) -> Op:
    """`event` is the action or the transfer that the pipeline is at, if any."""
    group: Any = call.get("group") or dist.group.WORLD
    members = dist.get_process_group_ranks(group)
    tensors = [value for value in call.values() if isinstance(value, torch.Tensor)]
    smallest = min((tensor.nbytes for tensor in tensors), default=0)
    sends = receives = dict.fromkeys(members, smallest)
    if kind in ("send", "recv"):
        side = "dst" if kind == "send" else "src"
        peer = members[call[f"group_{side}"]] if call.get(side) is None else call[side]
        sends, receives = ({peer: smallest}, {}) if kind == "send" else ({}, {peer: smallest})
    elif kind == "all_to_all":

        def sizes(side: str) -> dict[int, int]:
            x = call[side]
            rows = call.get(f"{side}_split_sizes") or [len(x) // len(members)] * len(members)
            row = math.prod(x.shape[1:]) * x.itemsize
            return {rank: count * row for rank, count in zip(members, rows, strict=True)}

        sends, receives = sizes("input"), sizes("output")

    # On a GPU autograd has a thread of its own, but the training thread waits for it.
    in_backward = torch._C._current_graph_task_id() != -1
    is_main = in_backward or threading.current_thread() is threading.main_thread()
    flaws = ["uses a tag"] * bool(call.get("tag")) + ["comes from a second thread"] * (not is_main)
    flaws += ["has a buffer that is not contiguous"] * any(not x.is_contiguous() for x in tensors)
    meaning, axis, where = origin(inspect.currentframe())
    axes = (x for x in (mesh.pp, mesh.cp, mesh.tp, mesh.dp, mesh.ep) if x.handle is group)
    axis = axis or next((each.name for each in axes), "world")  # for a direct call to torch
    if action := getattr(event, "needed_by", event):
        where += f", for the {action.kind} of chunk {action.chunk}, micro-batch {action.micro}"
    flaw, dtype = " and ".join(flaws), str(tensors[0].dtype) if tensors else ""
    about = flaw, f"({where})", meaning or kind
    return Op(kind, axis, group.group_name, dtype, sends, receives, *about)


def origin(frame: Any) -> tuple[str, str, str]:
    """Of a stack: the collective and the axis that a `Group` was asked for, if one was, and the
    innermost line of the project that is more than a collective's own code."""
    kind = axis = ""
    for outer, line in traceback.walk_stack(frame):
        code, is_ours = outer.f_code, outer.f_code.co_filename == parallel.__file__
        if code in _METHODS:
            kind, axis = _METHODS[code], outer.f_locals["self"].name
        is_plumbing = is_ours and not code.co_qualname.startswith(("Pipeline", "DataParallel"))
        if not (is_plumbing or code.co_filename.startswith(_LIBRARIES)):
            return kind, axis, f"{Path(code.co_filename).name}:{line}, {code.co_qualname}"
    return kind, axis, ""


class _Watched:
    """An asynchronous call's handle, whose `wait` is watched."""

    def __init__(self, work: Any, ops: list[Op], watch: Watch) -> None:
        self._work, self._ops, self._watch = work, ops, watch

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        with self._watch("wait", self._ops[0]):
            result = self._work.wait(*args, **kwargs)
        for op in self._ops[1:]:  # NCCL has one handle for a whole batch
            with self._watch("wait", op):
                pass
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _unwatched(*_: object) -> AbstractContextManager:
    return contextlib.nullcontext()


@contextlib.contextmanager
def recording(pipeline: Any = None, watch: Watch = _unwatched) -> Iterator[Record]:
    """Note every call that this rank makes to torch.distributed, and pass it on. Those that carry
    Python objects are left out: they use gloo on every device. With a trainer's `pipeline`, a call
    also gets the pass that it is for, and the axis of a process group."""
    record, events = Record(), list[Any]([None])
    real_batch, real_op = dist.batch_isend_irecv, dist.P2POp
    mesh, observers = (pipeline.mesh, pipeline.observers) if pipeline else (parallel.Mesh(), [])

    @contextlib.contextmanager
    def observe(what: Any, _: object) -> Iterator[None]:
        events.append(what if isinstance(what, tuple) else events[-1])
        yield
        events.pop()

    def spy(name: str) -> Callable:
        function = getattr(dist, name)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            op = _describe(KINDS[name], arguments, mesh, events[-1])
            record.append([op])
            blocks = not (arguments.get("async_op") or name in ("isend", "irecv"))
            with watch("call" if blocks else "start", op):
                result = function(*args, **kwargs)
            return result if blocks else _Watched(result, [op], watch)

        return call

    def batch(ops: list[Any]) -> Any:
        calls = [vars(op) | {"src": op.peer, "dst": op.peer} for op in ops]
        where = mesh, events[-1]
        record.append(ours := [_describe(KINDS[x["op"].__name__], x, *where) for x in calls])
        for op in ours:
            with watch("start", op):
                works = real_batch(ops) if op is ours[-1] else []
        parts = [[op] for op in ours] if len(works) == len(ours) else [ours]
        return [_Watched(work, part, watch) for work, part in zip(works, parts, strict=True)]

    def p2p_op(function: Any, *args: Any, **kwargs: Any) -> Any:  # it insists on the real isend
        return real_op(function.__wrapped__, *args, **kwargs)

    spies: Any = {name: spy(name) for name in KINDS if hasattr(dist, name)}
    with mock.patch.multiple(dist, batch_isend_irecv=batch, P2POp=p2p_op, **spies):
        observers.append(observe)
        yield record
        observers.remove(observe)


def replay(records: Sequence[Record]) -> str | None:
    """What NCCL would refuse or hang on, or None."""
    for rank, record in enumerate(records):
        for op in (op for call in record for op in call if op.flaw):
            return f"rank {rank}: {op} {op.flaw}"
    queues = [deque(list(call) for call in record) for record in records]

    def partner(rank: int, op: Op, peer: int) -> Op | None:
        """The operation at which `peer` stands, if it answers this one."""
        others = queues[peer][0] if queues[peer] else []
        return next((other for other in others if other.channel(peer) == op.channel(rank)), None)

    progressed = True
    while progressed:
        progressed = False
        for rank, queue in enumerate(queues):
            for op in queue[0] if queue else []:
                found = {peer: partner(rank, op, peer) for peer in op.sends | op.receives}
                party = {peer: other for peer, other in found.items() if other} | {rank: op}
                if not all(found.values()):
                    continue
                if mismatch := _mismatch(party):
                    return mismatch
                for peer, other in party.items():
                    queues[peer][0].remove(other)
                    if not queues[peer][0]:
                        queues[peer].popleft()
                progressed = True
                break
    stuck = [f"rank {rank} waits in {queue[0][0]}" for rank, queue in enumerate(queues) if queue]
    return "deadlock: " + "; ".join(stuck) if stuck else None


def _mismatch(party: dict[int, Op]) -> str | None:
    for rank, op in party.items():
        for peer, size in op.sends.items():
            other = party[peer]
            kind = "recv" if op.kind == "send" else op.kind
            if (other.kind, other.dtype, other.receives[rank]) != (kind, op.dtype, size):
                return (
                    f"mismatch: rank {rank} brings {size} bytes of {op.dtype} to {op}, but rank "
                    f"{peer} expects {other.receives[rank]} bytes of {other.dtype} in {other}"
                )
    return None


def bytes_by_axis(records: Sequence[Record]) -> dict[str, int]:
    """The bytes that all ranks together send."""
    total: Any = Counter()
    for rank, record in enumerate(records):
        for op in (op for call in record for op in call):
            total[op.axis] += sum(op.bytes_to(rank).values())
    return {axis: round(size) for axis, size in sorted(total.items())}
