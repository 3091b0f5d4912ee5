"""How work and tensors are split over ranks. Part 1 is all that the others need at first.

    1. Collectives            how ranks talk, and how gradients flow back through that
    2. Tensor parallelism     splitting each matrix, and the vocabulary
    3. Pipeline parallelism   splitting the layers: a schedule is a list, and one class runs any
    4. Expert parallelism     sending tokens to the ranks that hold their experts
    5. Context parallelism    splitting each sequence
    6. The mesh               all of these at once: who talks to whom, and who holds what
    7. Data parallelism       splitting the batch: DDP, ZeRO-1 and ZeRO-3 (FSDP)

One rule makes every layout agree with one process: each rank computes a part of the loss,
already divided by the global token count, and the loss is the sum of all parts. From there on
everything is a sum. Nothing in this file averages.

Shapes: B sequences, T positions, D model width, H hidden width, V vocabulary, E experts.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class EditError(ValueError):
    """A mistake in an edit of the model or of a schedule. The message is one line for the user."""


# --- 1. Collectives ------------------------------------------------------------------------------


class Work(NamedTuple):
    """Like the handle of torch's asynchronous calls: the result is there after `wait()`."""

    wait: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Group:
    """Ranks that talk to each other. A collective is a call that all of them make together:

                     rank 0 has   rank 1 has       rank 0 gets   rank 1 gets
    all-reduce       1 2          10 20            11 22         11 22
    reduce-scatter   1 2          10 20            11            22
    all-gather       1            20               1 20          1 20
    all-to-all       1 2          10 20            1 10          2 20

    In a group of one rank a collective has nothing to do, which is why a single process needs no
    code of its own. The `start_` methods return at once, so that a rank can compute meanwhile.
    """

    name: str = "alone"
    rank: int = 0  # my place in this group
    size: int = 1
    handle: Any = None  # torch's process group

    def span(self, n: int) -> range:
        """My part of n things, dealt out as evenly as possible."""
        return range(n * self.rank // self.size, n * (self.rank + 1) // self.size)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Replace x by its sum over the group."""
        self.start_all_reduce(x).wait()
        return x

    def start_all_reduce(self, x: Tensor) -> Work:
        return Work() if self.size == 1 else dist.all_reduce(x, group=self.handle, async_op=True)

    def start_all_to_all(self, out: Tensor, x: Tensor, receive: Any, send: Any) -> Work:
        """Send `send[r]` rows of x to rank r, and get `receive[r]` rows from it (None: evenly)."""
        return dist.all_to_all_single(out, x, receive, send, self.handle, async_op=True)

    # The next two work in place on `parts`, which has one part for each rank. On a CPU they are
    # written as an all-to-all, since gloo's own are several times slower. torch 2.13 renamed them.

    def start_all_gather(self, parts: Tensor) -> Work:
        """Rank r brings parts[r], and everyone ends with all the parts."""
        if self.size == 1:
            return Work()
        if _has_fast_collectives(parts):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return gather(parts.view(-1), parts[self.rank].view(-1), self.handle, async_op=True)
        return self.start_all_to_all(parts, torch.stack([parts[self.rank]] * self.size), None, None)

    def start_reduce_scatter(self, parts: Tensor) -> Work:
        """Everyone brings all the parts, and rank r ends with the sum of everyone's parts[r]."""
        if self.size == 1:
            return Work()
        mine = parts[self.rank]
        # NCCL adds three or more terms in an order that depends on the hardware.
        must_repeat = torch.are_deterministic_algorithms_enabled() and self.name in ("tp", "cp")
        if _has_fast_collectives(parts) and not (must_repeat and self.size > 2):
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return scatter(mine.view(-1), parts.view(-1), group=self.handle, async_op=True)
        terms = torch.empty_like(parts)
        arriving = self.start_all_to_all(terms, parts, None, None)
        return Work(lambda: (arriving.wait(), torch.sum(terms, dim=0, out=mine)))


def _has_fast_collectives(x: Tensor) -> bool:
    return x.is_cuda


# Inside a model, a collective needs a backward pass. It only copies and adds, so that is its mirror
# image: what was copied to many ranks gets the sum of their gradients, and what was summed gets a
# copy of the gradient.


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Callable, mirror_image: Callable) -> Tensor:
        ctx.mirror_image = mirror_image
        return collective(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.mirror_image(grad), None, None


def _gather(group: Group, dim: int, x: Tensor) -> Tensor:
    parts = x.new_empty(group.size, *x.shape)
    parts[group.rank] = x
    group.start_all_gather(parts).wait()
    return parts.movedim(0, dim).flatten(dim, dim + 1)


def _scatter(group: Group, dim: int, x: Tensor) -> Tensor:
    parts = torch.stack(x.chunk(group.size, dim))
    group.start_reduce_scatter(parts).wait()
    return parts[group.rank]


def all_gather(x: Tensor, group: Group, dim: int) -> Tensor:
    """Join the ranks' tensors along `dim`. Backward: reduce-scatter."""
    gather, scatter = (functools.partial(f, group, dim % x.ndim) for f in (_gather, _scatter))
    return x if group.size == 1 else _Collective.apply(x, gather, scatter)


def reduce_scatter(x: Tensor, group: Group, dim: int) -> Tensor:
    """Sum the ranks' tensors, and keep my part of `dim`. Backward: all-gather."""
    gather, scatter = (functools.partial(f, group, dim % x.ndim) for f in (_gather, _scatter))
    return x if group.size == 1 else _Collective.apply(x, scatter, gather)


# --- 2. Tensor parallelism -----------------------------------------------------------------------
#
# Megatron's split (Shoeybi et al. 2019): in `down(f(up(x)))` each rank computes some of the hidden
# units, from its rows of `up`, and multiplies them by its rows of `down`. The results add up to
# the answer. With sequence parallelism (Korthikanti et al. 2022) a rank holds only T/tp positions
# in between such blocks, so that no activation and no norm is computed twice:
#
#     (B, T/tp, D) --all-gather--> (B, T, D) --up, f, down--> (B, T, D) --reduce-scatter--> ...
#
# `model.FeedForward` is that line as code. "Column" and "row" are Megatron's names for how the W
# of x @ W is cut. We store the first kind transposed, so that in memory both are cut between rows.


def column_linear(x: Tensor, weight: Tensor) -> Tensor:
    """(..., D) x (H/tp, D) -> (..., H/tp): my columns of the output, each complete."""
    return _matmul(x, weight, transpose=True)  # x @ weight.T


def row_linear(x: Tensor, weight: Tensor) -> Tensor:
    """(..., H/tp) x (H/tp, D) -> (..., D): all of the output, but only my term of its sum."""
    return _matmul(x, weight, transpose=False)  # x @ weight


def vocab_parallel_embedding(tokens: Tensor, table: Tensor, rows: range, tp: Group) -> Tensor:
    """Each rank looks up the tokens in its `rows` of the table, and gives zero for the others.
    Ranks may hold different numbers of rows, so no vocabulary needs padding."""
    index = (tokens - rows.start).clamp(0, len(rows) - 1)  # (B, T)
    x = F.embedding(index, table) * (index + rows.start == tokens)[..., None]  # (B, T, D)
    return reduce_scatter(x, tp, dim=1)  # (B, T/tp, D)


# Cross-entropy is logsumexp(logits) - the target's logit. Both statistics can be taken of any part
# of the vocabulary, and merged afterwards. So ranks exchange two numbers for each token, and never
# the logits.


def softmax_stats(logits: Tensor, targets: Tensor) -> Tensor:
    """The logsumexp of some (B, T, n) logits, and the target's logit if it is among them. The
    targets count from the first of these n tokens."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    index = targets.clamp(0, logits.shape[-1] - 1)
    target_logit = logits.gather(-1, index[..., None])[..., 0] * (index == targets)
    return torch.stack([logits.logsumexp(-1), target_logit])  # (2, B, T)


def merge_stats(parts: Tensor) -> Tensor:  # (parts, 2, B, T) -> (2, B, T)
    return torch.stack([parts[:, 0].logsumexp(0), parts[:, 1].sum(0)])


def vocab_parallel_stats(stats: Tensor, tp: Group) -> Tensor:
    """From the statistics of my part of the vocabulary, those of all of it at my positions."""
    everyones = all_gather(stats[None], tp, dim=0)  # (tp, 2, B, T)
    return merge_stats(everyones.chunk(tp.size, dim=-1)[tp.rank])  # (2, B, T/tp)


# --- 3. Pipeline parallelism ---------------------------------------------------------------------
#
# The layers are cut into chunks, and each stage holds some of the chunks. A schedule is data: for
# each stage, the list of what it does. With 2 stages and 3 micro-batches, 1F1B is
#
#     stage 0:  F0 F1 .. .. B0--- F2 B1--- .. B2---
#     stage 1:  .. F0 B0--- F1 B1--- F2 B2---
#
# Everything else is read from those lists: where a chunk lives, what is sent when, and whether a
# backward pass is split in two. So a new schedule is an edit of `make_schedule` alone. On a first
# reading, pass over the lines with `data_parallel` and `shard`, which belong to parts 6 and 7.


class Action(NamedTuple):
    kind: str  # "F" forward, "B" backward, "W" the weights' gradients (a B without a W does those)
    chunk: int
    micro: int  # the number of the micro-batch


Schedule = list[list[Action]]
SCHEDULES = ("1f1b", "gpipe", "interleaved", "zero-bubble")


def make_schedule(name: str, pp: int, n_micro: int, virtual: int = 1) -> Schedule:
    """Each stage runs some forward passes to fill the pipe, then alternates one forward and one
    backward, then drains. With pp = 1 that is gradient accumulation. The schedules differ little:

    gpipe        all forwards first: simple, but every micro-batch is alive at once (Huang 2019).
    1f1b         a warm-up of one forward for each later stage: the same idle time, less memory.
    interleaved  1F1B over `virtual` smaller chunks for each stage, so the pipe fills and drains
                 `virtual` times sooner (both in Narayanan et al. 2021).
    zero-bubble  1F1B, but stage k puts off each W by k micro-batches. Gradients get upstream
                 sooner, and the W passes fill the wait at the end (ZB-H1, Qi et al. 2023).
    """
    # A stage takes a round of at least pp micro-batches through one chunk, then through its next.
    rounds = split_evenly(n_micro, max(1, n_micro // pp))
    schedule = []
    for stage in range(pp):
        chunks = range(stage, pp * (virtual if name == "interleaved" else 1), pp)
        forwards = [Action("F", c, m) for micros in rounds for c in chunks for m in micros]
        backwards = [Action("B", c, m) for micros in rounds for c in chunks[::-1] for m in micros]
        # The warm-up has a forward for each later stage, and a round for each further chunk.
        ahead = pp - 1 - stage + (len(chunks) - 1) * len(rounds[0])
        n_warm_up = len(forwards) if name == "gpipe" else min(ahead, len(forwards))
        n_steady = len(forwards) - n_warm_up

        actions = forwards[:n_warm_up]  # 1. warm-up: forwards only
        for i in range(n_steady):  # 2. steady state: one forward, one backward
            actions += [forwards[n_warm_up + i], backwards[i]]
        actions += backwards[n_steady:]  # 3. drain: backwards only

        schedule.append(_add_weight_passes(actions, stage) if name == "zero-bubble" else actions)
    return schedule


def _add_weight_passes(actions: list[Action], delay: int) -> list[Action]:
    """Give each B its W, `delay` Bs later."""
    result, owed = [], []
    for action in actions:
        result.append(action)
        if action.kind == "B":
            owed.append(action._replace(kind="W"))
            if len(owed) > delay:
                result.append(owed.pop(0))
    return result + owed


def split_evenly(n: int, n_parts: int) -> list[range]:
    """Such as layers into chunks. Those left over go to earlier chunks: the last has the head."""
    edges = [math.ceil(n * part / n_parts) for part in range(n_parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(n_parts)]


def placement(schedule: Schedule) -> tuple[int, ...]:
    """The stage of each chunk. A chunk lives on the stage whose list names it."""
    stage_of = {action.chunk: stage for stage, actions in enumerate(schedule) for action in actions}
    return tuple(stage_of[chunk] for chunk in range(len(stage_of)))


def waits_for(action: Action, n_chunks: int) -> Action | None:
    """The action whose result this one needs. A micro-batch goes forward through the chunks, turns
    round at the last one, and goes backward through them."""
    kind, chunk, micro = action
    if kind == "F":
        return Action("F", chunk - 1, micro) if chunk > 0 else None
    if kind == "B":
        return Action("B", chunk + 1, micro) if chunk + 1 < n_chunks else Action("F", chunk, micro)
    return Action("B", chunk, micro)


def timeline(schedule: Schedule) -> dict[Action, range]:
    """When each action runs, if a forward, an input gradient and a weight gradient take a tick."""
    n_chunks, ticks = len(placement(schedule)), dict[Action, range]()
    everything = {action for actions in schedule for action in actions}
    queues, clock = [deque(actions) for actions in schedule], [0] * len(schedule)
    while any(queues):
        n_placed = len(ticks)
        for stage, queue in enumerate(queues):
            needed = waits_for(queue[0], n_chunks) if queue else None
            if queue and (needed is None or needed in ticks):  # its next action can start
                action = queue.popleft()
                does_both = action.kind == "B" and action._replace(kind="W") not in everything
                start = max(clock[stage], ticks[needed].stop if needed else 0)
                clock[stage] = start + (2 if does_both else 1)
                ticks[action] = range(start, clock[stage])
        if len(ticks) == n_placed:
            waits = [f"{q[0]} waits for {waits_for(q[0], n_chunks)}" for q in queues if q]
            raise EditError(f"make_schedule's order is stuck: {'; '.join(waits)}")
    return ticks


class Transfer(NamedTuple):
    source: int  # two stages
    target: int
    needed_by: Action


def _program(schedule: Schedule, stage: int, train: bool) -> list[Action | Transfer]:
    """A stage's actions with its sends and receives put in.

    On NCCL a send blocks until it is received, so two stages that both send first hang. Here all
    actions and transfers stand in one list, in the timeline's order, and every stage follows its
    part of it. The earliest unfinished entry can then always go ahead: no deadlock is possible.
    """
    stage_of = placement(schedule)
    ticks = timeline([[a for a in actions if train or a.kind == "F"] for actions in schedule])
    events: list[tuple[int, int, Any]] = []  # by tick; within one, transfers (0) come first
    for action, when in ticks.items():
        needed = waits_for(action, len(stage_of)) or action
        source, target = stage_of[needed.chunk], stage_of[action.chunk]
        if source != target and stage in (source, target):
            events.append((ticks[needed].stop, 0, Transfer(source, target, action)))
        if stage == target:
            events.append((when.start, 1, action))
    return [event for _, _, event in sorted(events)]


# What passes between two layers: x, under the name "", and the tensors of `batch.carry`. In the
# backward pass it is their gradients.
_Tensors = dict[str, Tensor]


def _cut(tensors: _Tensors) -> _Tensors:
    """The same values, as the leaves of a new autograd graph."""
    leaves = {name: x.detach().contiguous() for name, x in tensors.items()}
    return {name: x.requires_grad_(x.is_floating_point()) for name, x in leaves.items()}


def _grad_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad  # the layer may not have used it


def _call(layer: nn.Module, inputs: _Tensors, batch: Any) -> tuple[_Tensors, Any]:
    batch.carry = {name: x for name, x in inputs.items() if name}
    y, loss = layer(inputs.get(""), batch)
    if others := [name for name, x in batch.carry.items() if not torch.is_tensor(x)]:
        raise EditError(f"batch.carry[{others[0]!r}] is no tensor: give each tensor its own name")
    outputs, batch.carry = {} if y is None else {"": y, **batch.carry}, {}
    return outputs, loss


@dataclass
class Pipeline:
    """Runs any schedule. A layer is `layer(x, batch) -> (y, loss)`: the first has no x, the last
    has no y, and the loss is 0 in most. The autograd graph is cut between layers, so that we decide
    when each goes backward, and can tell `data_parallel` (part 7) when its gradients are ready."""

    chunks: Mapping[int, Sequence[nn.Module]]  # this stage's layers, by chunk
    mesh: Mesh
    data_parallel: DataParallel
    schedule: Callable[[int], Schedule]  # for so many micro-batches
    recompute: bool

    def __post_init__(self) -> None:
        schedule, stage = self.schedule, self.mesh.pp.rank
        self.observers: list[Callable[..., contextlib.AbstractContextManager]] = []
        self._program = functools.cache(lambda n, train: _program(schedule(n), stage, train))
        self._inputs: dict[Action, tuple[_Tensors, list]] = {}  # and the receives that fill them
        self._saved: dict[tuple[nn.Module, int], tuple] = {}  # from F for B, by layer and micro
        self._postponed: dict[tuple[nn.Module, int], list[Callable]] = {}  # from B for W
        self._just_postponed: list[Callable] = []
        self._sending: list[Any] = []
        self._shapes: dict[tuple, list] = {}

    def run(self, batches: Sequence[Any], train: bool) -> None:
        """Run the micro-batches forward and, in training, leave the summed gradients in shares."""
        program = self._program(len(batches), train)
        actions = dict.fromkeys(event for event in program if isinstance(event, Action))
        if any(action.kind == "W" for action in actions):
            for share in self.data_parallel.shares:
                share.shard.postpone = self._just_postponed.append  # see `_matmul`
        layers = [layer for a in actions if a.kind != "W" for layer in self._layers(a)]
        self.data_parallel.begin(layers, n_micro=len(batches))
        for event in program:
            with self.observed(event), torch.set_grad_enabled(train):
                if isinstance(event, Transfer):
                    is_mine = event.source == self.mesh.pp.rank
                    self._send(event, train) if is_mine else self._receive(event, train)
                elif event.kind == "F":
                    self._forward(event, batches[event.micro], train)
                elif event.kind == "B":
                    self._backward(event, batches[event.micro], event._replace(kind="W") in actions)
                else:
                    for layer in self._layers(event):
                        with self.observed(layer):
                            self._weight_grads(layer, event.micro)
        self._wait_for_send()
        if train:
            self.data_parallel.finish_sums()

    def _layers(self, action: Action) -> Sequence[nn.Module]:
        layers = self.chunks[action.chunk]
        return layers if action.kind == "F" else layers[::-1]

    def _forward(self, action: Action, batch: Any, train: bool) -> None:
        inputs = _cut(self._take_input(action))
        for layer in self._layers(action):
            with self.observed(layer, batch), self.data_parallel.weights_of(layer):
                outputs, loss = _call(layer, inputs, batch)
            if train:
                # Activation checkpointing (Chen et al. 2016) keeps only the layer's inputs.
                graph = None if self.recompute else (outputs, loss)
                self._saved[layer, action.micro] = inputs, graph
            inputs = _cut(outputs)
            del outputs, loss  # or their graph would live through the next layer
        if inputs:
            self._inputs[action._replace(chunk=action.chunk + 1)] = inputs, []

    def _backward(self, action: Action, batch: Any, has_w: bool) -> None:
        grads = self._take_input(action)
        for layer in self._layers(action):
            inputs, graph = self._saved.pop((layer, action.micro))
            with self.observed(layer, batch), self.data_parallel.weights_of(layer):
                outputs, loss = graph or _call(layer, inputs, batch)
                # The gradient of sum(y * dy) with respect to y is dy, so the chain rule goes on
                # from there. A layer's own loss joins in, on whichever stage it arose.
                objective = sum(((outputs[name] * dy).sum() for name, dy in grads.items()), loss)
                if torch.is_tensor(objective) and objective.requires_grad:  # it may be all frozen
                    objective.backward()
            grads = {name: _grad_of(x) for name, x in inputs.items() if x.requires_grad}
            self._postponed[layer, action.micro] = self._just_postponed.copy()
            self._just_postponed.clear()
            if not has_w:
                self._weight_grads(layer, action.micro)
        if grads:
            self._inputs[action._replace(chunk=action.chunk - 1)] = grads, []

    @torch.no_grad()
    def _weight_grads(self, layer: nn.Module, micro: int) -> None:
        for add_weight_grad in self._postponed.pop((layer, micro)):
            add_weight_grad()
        self.data_parallel.after_backward(layer)

    # Between two stages. A receiver has to allocate its tensors before they arrive. So the first
    # time that a chunk gets an input from another stage, the sender announces the shapes.

    def _send(self, transfer: Transfer, train: bool) -> None:
        self._wait_for_send()  # one in flight at a time, so that sent tensors are freed
        action, group, peer = transfer.needed_by, self.mesh.pp.handle, transfer.target
        tensors, key = self._take_input(action), (action.kind, action.chunk, train)
        shapes = [(name, x.shape, x.dtype) for name, x in tensors.items()]
        if key not in self._shapes:
            dist.send_object_list([shapes], group=group, group_dst=peer)
        if shapes != self._shapes.setdefault(key, shapes):
            raise EditError(f"carry the same tensors in every micro-batch, and not now {shapes}")
        for x in tensors.values():
            self._sending.append(dist.isend(x.detach().contiguous(), group=group, group_dst=peer))

    def _receive(self, transfer: Transfer, train: bool) -> None:
        action, group, peer = transfer.needed_by, self.mesh.pp.handle, transfer.source
        if (key := (action.kind, action.chunk, train)) not in self._shapes:
            dist.recv_object_list(message := [list[Any]()], group=group, group_src=peer)
            self._shapes[key] = message[0]
        empty = functools.partial(torch.empty, device=self.mesh.device)
        tensors = {name: empty(shape, dtype=dtype) for name, shape, dtype in self._shapes[key]}
        receives = [dist.irecv(x, group=group, group_src=peer) for x in tensors.values()]
        self._inputs[action] = tensors, receives

    def _take_input(self, action: Action) -> _Tensors:
        """The action's input, once it is here. Those at the two ends of the model have none."""
        tensors, receives = self._inputs.pop(action, ({}, []))
        for work in receives:
            work.wait()
        return tensors

    def _wait_for_send(self) -> None:
        while self._sending:
            self._sending.pop(0).wait()

    @contextlib.contextmanager
    def observed(self, what: Any, batch: Any = None) -> Iterator[None]:
        """Let tools such as the tracer see `what` begin and end: an action, a transfer, a layer,
        or the name of another part of the step. It changes nothing of what is computed."""
        with contextlib.ExitStack() as contexts:
            for observer in self.observers:
                contexts.enter_context(observer(what, batch))
            yield


# Zero-bubble schedules take a matmul's backward pass apart. The layer before waits only for the
# input's gradient (B), so the weight's gradient (W) can be left for a moment of idleness.


def _matmul(x: Tensor, weight: Any, transpose: bool) -> Tensor:
    if weight.requires_grad and hasattr(weight, "shard") and weight.shard.postpone:
        return _SplitBackward.apply(x, weight, transpose)
    return x @ (weight.T if transpose else weight).to(x.dtype)


class _SplitBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, transpose: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.shard, ctx.transpose = weight.shard, transpose
        return x @ (weight.T if transpose else weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x,), shard = ctx.saved_tensors, ctx.shard
        dx = dy @ (shard.param if ctx.transpose else shard.param.T).to(dy.dtype)
        x, dy = x.detach().flatten(0, -2).to(dy.dtype), dy.flatten(0, -2)
        a, b = (dy.T, x) if ctx.transpose else (x.T, dy)
        shard.postpone(lambda: shard.bucket.add(shard, a @ b))  # the weight's gradient
        return dx, None, None


# --- 4. Expert parallelism -----------------------------------------------------------------------
#
# Each rank holds E/ep experts, and tokens travel to them and back (GShard, Lepikhin et al. 2020):
#
#     sort by expert --all-to-all--> run my experts --all-to-all--> unsort, weigh by the gates
#
# No token is dropped. A rank that gets none goes through the same motions with empty tensors,
# forward and backward, or the others would wait for it.


def all_to_all(x: Tensor, group: Group, receive: list[int], send: list[int]) -> Tensor:
    """Send `send[r]` rows to rank r. Backward: every row's gradient goes back the way it came."""

    def exchange(receive: list[int], send: list[int], x: Tensor) -> Tensor:
        out = x.new_empty(sum(receive), *x.shape[1:])
        group.start_all_to_all(out, x.contiguous(), receive, send).wait()
        return out

    out, back = (functools.partial(exchange, *way) for way in ((receive, send), (send, receive)))
    return x if group.size == 1 else _Collective.apply(x, out, back)


def visit_experts(
    x: Tensor, chosen: Tensor, gates: Tensor, experts: Sequence, ep: Group, run: Callable
) -> Tensor:
    """Take each of my (N, D) tokens through its (N, k) `chosen` experts, and add up the results,
    weighted by the (N, k) `gates`. Every rank has n `experts`, and rank r has numbers r n and up.
    `run` is `run_experts`, or a function like it."""
    # Make a copy of a token for each of its choices, in the order of the experts.
    destinations, order = chosen.flatten().sort(stable=True)
    tokens = x.repeat_interleave(chosen.shape[1], dim=0).index_select(0, order)  # (N k, D)

    # Tell each rank how much is coming: leaving[r][e] tokens for expert e of rank r.
    edges = torch.arange(ep.size * len(experts) + 1, device=x.device)
    counts = torch.searchsorted(destinations, edges).diff().view(ep.size, -1)
    theirs = all_to_all(counts, ep, [1] * ep.size, [1] * ep.size)
    leaving, arriving = torch.stack([counts, theirs]).tolist()  # the one wait for the GPU
    send, receive = [*map(sum, leaving)], [*map(sum, arriving)]

    results = run(experts, all_to_all(tokens, ep, receive, send), arriving)
    results = all_to_all(results, ep, send, receive).index_select(0, order.argsort())
    return (results.view(*chosen.shape, -1) * gates.to(results.dtype)[..., None]).sum(1)  # (N, D)


def run_experts(experts: Sequence[Callable], tokens: Tensor, counts: list[list[int]]) -> Tensor:
    """The tokens arrive by sender: counts[r][e] of them from rank r for my expert e. Each expert
    takes all of its own in one batch, and the results go back into the order of arrival."""
    parts, results = tokens.split([n for of_sender in counts for n in of_sender]), []
    for number, expert in enumerate(experts):
        mine = parts[number :: len(experts)]
        results.append(expert(torch.cat(mine)).split([len(part) for part in mine]))
    return torch.cat([part for of_sender in zip(*results, strict=True) for part in of_sender])


def choose_slices(chosen: Tensor, gates: Tensor, n_local: int, etp: int) -> tuple[Tensor, Tensor]:
    """Expert tensor parallelism needs nothing new. An expert is a sum over its hidden units, so its
    etp slices, on neighbouring ranks, are just smaller experts. A token chooses all of them."""
    ranks = (chosen // n_local)[..., None] * etp + torch.arange(etp, device=chosen.device)
    slices = ranks * n_local + (chosen % n_local)[..., None]  # (N, k, etp)
    return slices.flatten(1), gates[..., None].expand(slices.shape).flatten(1)


# --- 5. Context parallelism ----------------------------------------------------------------------
#
# Each rank takes T/cp positions of every sequence through all the layers. Only attention looks at
# other positions, so there the keys and values are all-gathered (as in Llama 3, Meta 2024); with
# grouped queries they are small. A late position has more to attend to than an early one, so the
# sequence is cut into 2 cp pieces, dealt out zig-zag. Every rank then has the same work:
#
#     piece   0 1 2 3 4 5
#     rank    0 1 2 2 1 0


def zigzag(seq_len: int, cp: Group) -> list[range]:
    """My positions, in the order in which I hold them."""
    if cp.size == 1:
        return [range(seq_len)]
    n = seq_len // (2 * cp.size)
    return [range(piece * n, (piece + 1) * n) for piece in (cp.rank, 2 * cp.size - 1 - cp.rank)]


def context_parallel_attention(q: Tensor, k: Tensor, v: Tensor, cp: Group, attend: Any) -> Tensor:
    """Attention of my (B, heads, T/cp, head_dim) positions to all that come before them.
    `attend(q, k, v)` is causal attention in which the queries are the keys' last positions."""
    if cp.size == 1:
        return attend(q, k, v)
    pieces = all_gather(torch.stack([k, v]), cp, dim=3).chunk(2 * cp.size, dim=3)  # 0 5 1 4 2 3
    k, v = torch.cat(pieces[0::2] + pieces[1::2][::-1], dim=3)  # 0 1 2 3 4 5
    mine = zip(q.chunk(2, dim=2), zigzag(k.shape[2], cp), strict=True)
    return torch.cat([attend(x, k[:, :, : at.stop], v[:, :, : at.stop]) for x, at in mine], dim=2)


# --- 6. The mesh ---------------------------------------------------------------------------------
#
# Take one matrix under --tp 2, on four ranks:
#
#     the matrix   |--------------------------------|
#     shard        |---ranks 0, 2---|---ranks 1, 3--|   the rows that a rank computes with
#     share        |--- 0 --|-- 2 --|--- 1 --|-- 3 -|   the part of those that it updates and saves
#
# Ranks with the same shard, here 0 and 2, are its replicas. They sum their gradients.


class Replicas(NamedTuple):
    """The replicas of a shard, as a grid with two axes. Four of them in two copies are [[0, 1],
    [2, 3]]: ranks 0 and 1 have half of the optimizer state each, and 0 and 2 have the same half."""

    sharers: Group = Group()  # these divide the shard into shares (ZeRO)
    copies: Group = Group()  # these have the same share (DDP). With both axes it is called HSDP


@dataclass(frozen=True)
class Mesh:
    """Every group that this rank belongs to. `Mesh()` is one process."""

    device: torch.device = torch.device("cpu")
    world: Group = Group()
    dp: Group = Group()  # same weights, different sequences
    cp: Group = Group()  # same weights and sequences, different positions
    tp: Group = Group()  # same layers, different rows of each matrix
    pp: Group = Group()  # different layers
    ep: Group = Group()  # different experts or slices of experts: ep x etp ranks
    etp: Group = Group()  # same experts, different rows of each matrix
    of_split: Replicas = Replicas()  # who holds my rows of a matrix: dp x cp
    of_whole: Replicas = Replicas()  # who holds a norm, a router or an `nn.Linear`: dp x cp x tp
    of_tied: Replicas = Replicas()  # who holds my rows of a tied embedding: those of both ends
    of_expert: Replicas = Replicas()  # who holds my slice of an expert: dp x cp x tp / (ep x etp)
    stage_of: tuple[int, ...] = (0,)  # each chunk of layers
    shard_weights: bool = False  # ZeRO-3


def lay_out(cfg: Any, world: int) -> dict[str, Tensor]:
    """For each axis, a grid of all ranks whose rows along the last dimension are its groups.

    tp varies fastest, because it talks most and neighbouring ranks are on one machine. The experts'
    grid is the same ranks folded another way ("parallel folding", Liu et al. 2025). With 4 ranks:

        (dp, tp)   [[0, 1],     the tp groups        (tp, dp)   [[0, 2],     the dp groups
                    [2, 3]]                                      [1, 3]]
    """
    dense = torch.arange(world).view(cfg.pp, -1, cfg.cp, cfg.tp)  # (pp, dp, cp, tp)
    sparse = torch.arange(world).view(cfg.pp, -1, cfg.ep * cfg.etp)  # (pp, expert-dp, ep x etp)
    grids = {name: dense.movedim(axis, -1) for axis, name in enumerate(["pp", "dp", "cp", "tp"])}
    return grids | {"ep": sparse, "etp": sparse.view(-1, cfg.etp), "world": dense.view(1, -1)}


def my_group(name: str, grid: Tensor, rank: int, new_group: Callable) -> Group:
    """The row of the grid that this rank is in."""
    mine = Group(name)
    for ranks in grid.flatten(0, -2).tolist() if grid.shape[-1] > 1 else []:
        handle = new_group(ranks)  # every rank must call this for every group
        if rank in ranks:
            mine = Group(name, ranks.index(rank), len(ranks), handle)
    return mine


def build_mesh(cfg: Any, rank: int, world: int, device: torch.device, new_group: Callable) -> Mesh:
    """Make a group along each axis of the flags in `cfg`, and for each kind of replica."""
    # On a GPU each group's communicator takes memory, so axes with the same ranks use the same one.
    grids, handle_of = lay_out(cfg, world), functools.cache(lambda *ranks: new_group(list(ranks)))
    group = functools.partial(my_group, rank=rank, new_group=lambda ranks: handle_of(*ranks))

    def replicas(name: str, grid: Tensor, n_stages: int = 1) -> Replicas:
        """Fold the last axis into (copies, sharers). An expert may have too few replicas for
        --optimizer-instances, and then gets as many copies as divide them."""
        n_copies = math.gcd(cfg.optimizer_instances * n_stages, grid.shape[-1])
        grid = grid.unflatten(-1, (n_copies, -1))
        return Replicas(group(name, grid), group(name, grid.mT))

    axes: Any = {name: group(name, grids[name]) for name in sorted(grids)}
    stage_of = placement(make_schedule(cfg.schedule, cfg.pp, 1, cfg.virtual_stages))
    same_rows = grids["tp"].flatten(1, 2).mT  # (pp, tp, dp x cp)
    # The stages of the embedding and of the head each have their own copies of a tied table. If
    # those are two stages, its groups are named "tied", and `DataParallel` sums over them last.
    ends = same_rows[sorted({stage_of[0], stage_of[-1]})]
    return Mesh(
        device,
        **axes,
        of_split=replicas("dp", same_rows),
        of_whole=replicas("dp", grids["tp"].flatten(1)),
        of_tied=replicas(("dp", "tied")[len(ends) > 1], ends.movedim(0, 1).flatten(1), len(ends)),
        of_expert=replicas("dp", grids["ep"].mT),
        stage_of=stage_of,
        shard_weights=cfg.shard_weights,
    )


@dataclass(eq=False, repr=False)
class Shard:
    """A rank's rows of one parameter, and all that anyone needs to know about them.

    Parameters are only ever cut between rows. So a shard is one range of the flattened whole, and
    moving between layouts is intersecting ranges. `param` is the rows themselves, and `param.shard`
    leads back here.
    """

    name: str  # these two are of the whole parameter, and the same in every layout
    shape: tuple[int, ...]
    role: str  # what the model uses it for
    split: Group  # who holds the other rows
    replicas: Replicas  # who holds these rows too
    only_in_matmuls: bool = False  # so under mixed precision, it can be gathered in bfloat16
    share: Share | None = None  # its bucket (part 7) sets these two
    bucket: Any = None
    postpone: Callable | None = None  # takes the W half of its backward pass (part 3)

    def __post_init__(self) -> None:
        rows = self.split.span(self.shape[0] if self.shape else 1)
        self.start = rows.start * math.prod(self.shape[1:])  # in the flattened whole
        self.my_shape = (len(rows), *self.shape[1:]) if self.shape else ()

    def attach(self, param: nn.Parameter) -> nn.Parameter:
        self.param, vars(param)["shard"] = param, self
        return param


class Share(NamedTuple):
    """The part of a shard that this rank updates and saves. It is flat, and may be empty."""

    shard: Shard
    start: int  # in the flattened whole parameter
    weights: Tensor
    grad: Tensor


def shards_of(module: nn.Module) -> list[Shard]:
    return [vars(param)["shard"] for param in module.parameters()]


# --- 7. Data parallelism -------------------------------------------------------------------------
#
# Replicas see different tokens, so a parameter's gradient is the sum of theirs. Plain data
# parallelism (DDP) all-reduces the gradients, and every replica makes the same update.
#
# An all-reduce is a reduce-scatter followed by an all-gather, and ZeRO-1 (Rajbhandari et al. 2020)
# puts the update between the two. The traffic is the same, and a rank keeps 1/n of the optimizer:
#
#     gradients --reduce-scatter--> my share --update--> my share --all-gather--> weights
#
# ZeRO-3, which PyTorch calls FSDP, makes the same two calls at other times. A rank keeps only its
# shares, and a whole layer exists only while it runs:
#
#     forward:   all-gather, run, free
#     backward:  all-gather, run, free, reduce-scatter
#
# That is 1/n of the memory for three transfers in each micro-batch, where ZeRO-1 has two in a step.


class DataParallel:
    """When to sum gradients and to gather weights. Both go a layer at a time, so that talking
    overlaps computing: a layer's gradients travel during the next backward pass, and its weights
    during the pass before its own."""

    def __init__(
        self, layers: Sequence[nn.Module], dtype: torch.dtype, zero3: bool, new_bucket: Callable
    ) -> None:
        self.buckets: list[Bucket] = []
        self._buckets_of: dict[nn.Module, list[Bucket]] = {}
        for layer in layers:
            alike: dict[tuple, list[Shard]] = {}
            for shard in shards_of(layer):
                if shard.share is None:  # a tied table is in two layers, and in one bucket
                    gathered_as = dtype if shard.only_in_matmuls else shard.param.dtype
                    kind = gathered_as, shard.replicas, shard.param.requires_grad
                    alike.setdefault(kind, []).append(shard)
            self.buckets += [new_bucket(shards, kind[0], zero3) for kind, shards in alike.items()]
            self._buckets_of[layer] = [*dict.fromkeys(shard.bucket for shard in shards_of(layer))]
        self.shares = [share for bucket in self.buckets for share in bucket.shares]
        self._summing: list[Bucket] = []

    def begin(self, layers: list[nn.Module], n_micro: int) -> None:
        """A step or an evaluation begins. It will run these layers, forward or backward."""
        self._upcoming = deque(layers)
        uses = [bucket for buckets in self._buckets_of.values() for bucket in buckets]
        self._backwards_left = Counter(uses * n_micro)

    def after_backward(self, layer: nn.Module) -> None:
        """Gradients add up in their bucket, and are summed after its last backward pass."""
        for bucket in self._summing:  # one layer in flight at a time bounds the scratch memory
            bucket.wait()
        self._summing = [bucket for bucket in self._buckets_of[layer] if not bucket.frozen]
        for bucket in self._summing:
            self._backwards_left[bucket] -= 1
            is_last = self._backwards_left[bucket] == 0
            if is_last or bucket.zero3:
                bucket.start_sum_over_sharers()
            if is_last and bucket.copies.name != "tied":
                bucket.start_sum_over_copies()

    def finish_sums(self) -> None:
        for bucket in self.buckets:
            # A tied table's other copy is on another stage, which may have been busy until now.
            if bucket.copies.name == "tied" and not bucket.frozen:
                bucket.start_sum_over_copies()
            bucket.finish_sum()

    @contextlib.contextmanager
    def weights_of(self, layer: nn.Module) -> Iterator[None]:
        """A layer runs inside this, forward or backward."""
        self._upcoming.popleft()
        needed = self._buckets_of[layer]
        next_up = self._buckets_of[self._upcoming[0]] if self._upcoming else []
        for bucket in needed:  # on their way already, unless this is the first layer to run
            bucket.start_gather()
            bucket.wait()
        for bucket in next_up:  # these travel while this layer computes
            bucket.start_gather()
        yield
        for bucket in needed:
            if bucket.zero3 and bucket not in next_up:
                bucket.release()

    def squared_norm(self) -> list[Tensor]:
        """This rank's terms of the squared gradient norm. The shares of the first copy cover the
        model exactly once, whatever is split, tied or replicated."""
        first = [bucket for bucket in self.buckets if bucket.copies.rank == 0]
        return [term for bucket in first for term in bucket.squares()]

    def clip(self, norm: float, limit: float) -> None:
        """`norm` is the whole gradient's, so that every rank scales its shares alike."""
        for bucket in self.buckets if 0 < limit < norm + 1e-6 else []:
            bucket.my_grads.mul_(limit / (norm + 1e-6))


class Bucket:
    """Shards with the same replicas, laid end to end so that one collective serves them all. The
    whole is cut into a part for each sharer, and my shares are what lies in my part:

        shards    |--- query ---|-- key --|-- value --|---- out ----|
        parts     |--------- sharer 0 -----|-------- sharer 1 ------|

    The layers compute with views of `weights`. `my_weights` is what the optimizer updates, and
    under mixed precision it is the only float32 copy.
    """

    ALIGNMENT = 0  # in elements, where a subclass needs one of its own
    is_gathered: bool

    def __init__(self, shards: list[Shard], dtype: torch.dtype, zero3: bool) -> None:
        self.sharers, self.copies = shards[0].replicas
        self.zero3, self.frozen = zero3, not shards[0].param.requires_grad
        self._pending: list[Work] = []
        self._terms: list[tuple[Shard, Tensor]] = []
        # A GPU's fast matmuls, and NCCL, need each matrix and each part to start at 16 bytes.
        self._places, length, unit = dict[Shard, slice](), 0, self.ALIGNMENT or 16 // dtype.itemsize
        for shard in shards:
            start = _round_up(length, unit)
            length = start + shard.param.numel()
            self._places[shard] = slice(start, length)
        size = _round_up(math.ceil(length / self.sharers.size), unit)

        self.weights = shards[0].param.new_zeros(self.sharers.size, size, dtype=dtype)
        self.my_weights = self.weights[self.sharers.rank].to(shards[0].param.dtype, copy=zero3)
        n_parts = 1 if zero3 else self.sharers.size  # ZeRO-3 keeps only my part of the gradients
        self.grads = self.my_weights.new_zeros(n_parts, 0 if self.frozen else size)
        self.my_grads = self.grads[0 if zero3 else self.sharers.rank]

        self.shares = [self._share_of(shard) for shard in shards]
        for share, view in zip(self.shares, self.views(self.weights).values(), strict=True):
            share.shard.bucket, share.shard.share, share.shard.param.data = self, share, view
            if not self.frozen:
                share.shard.param.register_post_accumulate_grad_hook(self._take_grad)
        self.release()

    def views(self, parts: Tensor) -> dict[Shard, Tensor]:
        """Each shard's place in a tensor that is laid out like this bucket."""
        flat = parts.view(-1)
        return {shard: flat[place].view(shard.my_shape) for shard, place in self._places.items()}

    def _share_of(self, shard: Shard) -> Share:
        place, size = self._places[shard], len(self.my_weights)
        my_start = self.sharers.rank * size
        low, high = max(place.start, my_start), min(place.stop, my_start + size)
        mine = slice(low - my_start, high - my_start) if low < high else slice(0, 0)
        start = shard.start + low - place.start
        return Share(shard, start, self.my_weights[mine], self.my_grads[mine])

    # Gradients: from autograd into `grads`, and from there summed into `my_grads`.

    def zero_grad(self) -> None:
        self.grads.zero_()

    def _take_grad(self, param: Any) -> None:
        if param.grad is not None:
            self.add(param.shard, param.grad)
            param.grad = None

    def add(self, shard: Shard, term: Tensor) -> None:
        """Every term of every gradient comes through here."""
        if self.zero3:
            self._terms.append((shard, term))  # until the reduce-scatter, which is due at once
        else:
            self.grads.view(-1)[self._places[shard]].view(term.shape).add_(term)

    def start_sum_over_sharers(self) -> None:
        if not self.zero3:
            self._pending.append(self.sharers.start_reduce_scatter(self.grads))
            return
        parts = self.grads.new_zeros(self.weights.shape)  # one micro-batch's gradients
        while self._terms:
            shard, term = self._terms.pop()
            parts.view(-1)[self._places[shard]].view(term.shape).add_(term)
        self._pending.append(self.sharers.start_reduce_scatter(parts))
        self._pending.append(Work(lambda: self.my_grads.add_(parts[self.sharers.rank])))

    def start_sum_over_copies(self) -> None:
        if self.copies.size > 1:
            self.wait()  # for the sum over the sharers
            self._pending.append(self.copies.start_all_reduce(self.my_grads))

    def finish_sum(self) -> None:
        self.wait()

    def squares(self) -> list[Tensor]:
        """Terms that add up to the squared norm of `my_grads`, in little scratch memory."""
        return [piece.square().sum() for piece in self.my_grads.split(1 << 22)]

    # Weights: from everyone's `my_weights` into `weights`, whenever those are out of date.

    def start_gather(self) -> None:
        if not self.is_gathered:
            if self.zero3:
                self.weights.untyped_storage().resize_(self.weights.nbytes)
            self.weights[self.sharers.rank] = self.my_weights
            self._pending.append(self.sharers.start_all_gather(self.weights))
            self.is_gathered = True

    def release(self) -> None:
        """The weights have been updated or, under ZeRO-3, are not needed for now. Dropping our
        references would free nothing, as autograd holds them for the backward pass. So the tensors
        stay, and lose their memory until the next gather."""
        self.is_gathered = False
        if self.zero3:
            self.weights.untyped_storage().resize_(0)

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


def _round_up(n: int, unit: int) -> int:
    return n + -n % unit
