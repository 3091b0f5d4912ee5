"""How work and tensors are split over ranks.

    1. Collectives            how ranks talk, and how gradients flow back through that
    2. Tensor parallelism     splitting each matrix, and the vocabulary
    3. Pipeline parallelism   splitting the layers: a schedule is a list of things to do
    4. Expert parallelism     sending tokens to the ranks that hold their experts
    5. Context parallelism    splitting each sequence
    6. The mesh               all of these at once: who talks to whom, and who holds what
    7. Data parallelism       splitting the batch: DDP, ZeRO-1 and ZeRO-3 (FSDP)
    8. Running a schedule     the forward and backward passes of a step, in any layout

Parts 2 to 5 need only part 1. Each of the last three builds on those before it.

One rule makes every layout agree with one process: each rank computes a part of the loss,
already divided by the global token count, and the loss is the sum of all parts. From there on
everything is a sum. Nothing in this file averages.

Shapes: B sequences, T positions, D model width, H hidden width, V vocabulary, E experts.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class EditError(ValueError):
    """A mistake in an edit of the model or of a schedule. The message is one line for the user."""


# --- 1. Collectives ------------------------------------------------------------------------------


class Work(NamedTuple):
    """A transfer that is under way. Its result is there after `wait()`."""

    handle: dist.Work | None = None  # torch's own, or None where nothing has to travel
    then: Callable[[], object] | None = None  # what is left to do once it has arrived

    def wait(self) -> None:
        if self.handle is not None:
            self.handle.wait()
        if self.then is not None:
            self.then()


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

    name: str = "alone"  # only a label, for the tools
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
        if self.size == 1:
            return Work()
        return Work(dist.all_reduce(x, group=self.handle, async_op=True))

    def start_all_to_all(
        self, out: Tensor, x: Tensor, receive: list | None = None, send: list | None = None
    ) -> Work:
        """Send `send[r]` rows of x to rank r, and get `receive[r]` rows from it. Without these
        lists, every rank gets the same number."""
        return Work(dist.all_to_all_single(out, x, receive, send, self.handle, async_op=True))

    # The next two work in place on `parts`, which has one part for each rank. On a CPU they are
    # written as an all-to-all, since gloo's own are several times slower. On a GPU they are torch's
    # calls, which end in `_single` from torch 2.13 on, and in `_tensor` before.

    def start_all_gather(self, parts: Tensor) -> Work:
        """Rank r brings parts[r], and everyone ends with all the parts."""
        if self.size == 1:
            return Work()
        mine = parts[self.rank]
        if parts.is_cuda:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return Work(gather(parts.view(-1), mine.view(-1), self.handle, async_op=True))
        return self.start_all_to_all(parts, torch.stack([mine] * self.size))

    def start_reduce_scatter(self, parts: Tensor, in_order: bool = False) -> Work:
        """Everyone brings all the parts, and rank r ends with the sum of everyone's parts[r].
        NCCL adds the terms in an order that depends on the hardware, unless we do so `in_order`."""
        if self.size == 1:
            return Work()
        mine = parts[self.rank]
        if parts.is_cuda and not in_order:
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return Work(scatter(mine.view(-1), parts.view(-1), group=self.handle, async_op=True))
        terms = torch.empty_like(parts)
        exchange = self.start_all_to_all(terms, parts)
        return exchange._replace(then=lambda: torch.sum(terms, dim=0, out=mine))


# Inside a model, a collective needs a backward pass. It only copies and adds, so that is its mirror
# image: what was copied to many ranks gets the sum of their gradients, and what was summed gets a
# copy of the gradient.


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Callable, mirror_image: Callable) -> Tensor:
        ctx.mirror_image = mirror_image
        return collective(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return ctx.mirror_image(grad), None, None


def _gather(group: Group, dim: int, x: Tensor) -> Tensor:
    parts = x.new_empty(group.size, *x.shape)
    parts[group.rank] = x
    group.start_all_gather(parts).wait()
    return parts.movedim(0, dim).flatten(dim, dim + 1)  # torch.cat(parts, dim), often with no copy


def _scatter(group: Group, dim: int, x: Tensor) -> Tensor:
    parts = torch.stack(x.chunk(group.size, dim))
    # Under --bitwise the sum has to repeat, and with more than two terms their order matters.
    in_order = torch.are_deterministic_algorithms_enabled() and group.size > 2
    group.start_reduce_scatter(parts, in_order).wait()
    return parts[group.rank]


def all_gather(x: Tensor, group: Group, dim: int) -> Tensor:
    """Join the ranks' tensors along `dim`. Backward: reduce-scatter."""
    if group.size == 1:
        return x
    gather = functools.partial(_gather, group, dim % x.ndim)
    scatter = functools.partial(_scatter, group, dim % x.ndim)
    return _Collective.apply(x, gather, scatter)


def reduce_scatter(x: Tensor, group: Group, dim: int) -> Tensor:
    """Sum the ranks' tensors, and keep my part of `dim`. Backward: all-gather."""
    if group.size == 1:
        return x
    gather = functools.partial(_gather, group, dim % x.ndim)
    scatter = functools.partial(_scatter, group, dim % x.ndim)
    return _Collective.apply(x, scatter, gather)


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
    is_mine = index + rows.start == tokens
    x = F.embedding(index, table) * is_mine[..., None]  # (B, T, D)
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
# F0 is the forward pass of micro-batch 0. A backward pass (B) takes twice as long, and .. is idle.
# Everything else is read from those lists: where a chunk lives, what is sent when, and whether a
# backward pass is split in two. So a new schedule is an edit of `make_schedule` alone. This part
# has no tensors. The class that carries the lists out is in part 8.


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
    n_chunks = pp * virtual if name == "interleaved" else pp
    schedule = []
    for stage in range(pp):
        chunks = range(stage, n_chunks, pp)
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

        if name == "zero-bubble":
            actions = _add_weight_passes(actions, delay=stage)
        schedule.append(actions)
    return schedule


def _add_weight_passes(actions: list[Action], delay: int) -> list[Action]:
    """Give each B its W, `delay` Bs later."""
    result = []
    owed = []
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
    n_chunks = len(placement(schedule))
    everything = {action for actions in schedule for action in actions}
    queues = [deque(actions) for actions in schedule]
    clocks = [0] * len(schedule)
    ticks: dict[Action, range] = {}
    while any(queues):
        n_placed = len(ticks)
        for stage, queue in enumerate(queues):
            if not queue:
                continue
            needed = waits_for(queue[0], n_chunks)
            if needed and needed not in ticks:  # this stage has to wait for another
                continue
            action = queue.popleft()
            start = max(clocks[stage], ticks[needed].stop if needed else 0)
            includes_w = action.kind == "B" and action._replace(kind="W") not in everything
            clocks[stage] = start + (2 if includes_w else 1)
            ticks[action] = range(start, clocks[stage])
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
    if not train:
        schedule = [[action for action in actions if action.kind == "F"] for actions in schedule]
    ticks = timeline(schedule)
    events: list[tuple[int, int, Action | Transfer]] = []  # within a tick, transfers (0) go first
    for action, when in ticks.items():
        needed = waits_for(action, len(stage_of)) or action
        source = stage_of[needed.chunk]
        target = stage_of[action.chunk]
        if source != target and stage in (source, target):
            events.append((ticks[needed].stop, 0, Transfer(source, target, action)))
        if stage == target:
            events.append((when.start, 1, action))
    return [event for _, _, event in sorted(events)]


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
    if group.size == 1:
        return x

    def exchange(receive: list[int], send: list[int], x: Tensor) -> Tensor:
        out = x.new_empty(sum(receive), *x.shape[1:])
        group.start_all_to_all(out, x.contiguous(), receive, send).wait()
        return out

    there = functools.partial(exchange, receive, send)
    back = functools.partial(exchange, send, receive)
    return _Collective.apply(x, there, back)


def visit_experts(
    x: Tensor, chosen: Tensor, gates: Tensor, experts: Sequence, ep: Group, run: Callable
) -> Tensor:
    """Take each of my (N, D) tokens through its (N, k) `chosen` experts, and add up the results,
    weighted by the (N, k) `gates`. Every rank has n `experts`, and rank r has numbers r n and up.
    `run` is `run_experts`, or a function like it."""
    # Make a copy of a token for each of its choices, in the order of the experts.
    destinations, order = chosen.flatten().sort(stable=True)
    tokens = x.repeat_interleave(chosen.shape[1], dim=0).index_select(0, order)  # (N k, D)

    # Tell each rank how much is coming: sent[r][e] tokens for expert e of rank r.
    edges = torch.arange(ep.size * len(experts) + 1, device=x.device)
    counts = torch.searchsorted(destinations, edges).diff().view(ep.size, -1)  # (ep, n)
    their_counts = all_to_all(counts, ep, [1] * ep.size, [1] * ep.size)
    sent, received = torch.stack([counts, their_counts]).tolist()  # this waits for the GPU
    send = [sum(row) for row in sent]
    receive = [sum(row) for row in received]

    tokens = all_to_all(tokens, ep, receive, send)
    results = run(experts, tokens, received)
    results = all_to_all(results, ep, send, receive)

    results = results.index_select(0, order.argsort()).view(*chosen.shape, -1)  # (N, k, D)
    return (results * gates.to(results.dtype)[..., None]).sum(1)  # (N, D)


def run_experts(experts: Sequence[Callable], tokens: Tensor, counts: list[list[int]]) -> Tensor:
    """The tokens arrive by sender: counts[r][e] of them from rank r for my expert e. Each expert
    takes all of its own in one batch, and the results go back into the order of arrival."""
    parts = list(tokens.split([n for of_sender in counts for n in of_sender]))
    for number, expert in enumerate(experts):
        its_own = slice(number, None, len(experts))  # one part from each sender
        sizes = [len(part) for part in parts[its_own]]
        parts[its_own] = expert(torch.cat(parts[its_own])).split(sizes)
    return torch.cat(parts)


def choose_slices(chosen: Tensor, gates: Tensor, n_local: int, etp: int) -> tuple[Tensor, Tensor]:
    """Expert tensor parallelism needs nothing new. An expert is a sum over its hidden units, so its
    etp slices, on neighbouring ranks, are just smaller experts. A token chooses all of them.

    With 4 experts under --ep 2 --etp 2, each rank has n_local = 2 slices. Expert 3 has its halves
    in place 1 of ranks 2 and 3, so they are the slices 2 x 2 + 1 = 5 and 3 x 2 + 1 = 7.
    """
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


def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, cp: Group, attend: Callable
) -> Tensor:
    """Attention of my (B, heads, T/cp, head_dim) positions to all that come before them.
    `attend(q, k, v)` is causal attention in which the queries are the keys' last positions."""
    if cp.size == 1:
        return attend(q, k, v)
    keys_and_values = all_gather(torch.stack([k, v]), cp, dim=3)
    pieces = keys_and_values.chunk(2 * cp.size, dim=3)  # 0 5 1 4 2 3
    k, v = torch.cat(pieces[0::2] + pieces[1::2][::-1], dim=3)  # 0 1 2 3 4 5
    results = []
    for queries, where in zip(q.chunk(2, dim=2), zigzag(k.shape[2], cp), strict=True):
        results.append(attend(queries, k[:, :, : where.stop], v[:, :, : where.stop]))
    return torch.cat(results, dim=2)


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
    spans_stages: bool = False  # whether the copies are on different pipeline stages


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
    ranks = torch.arange(world)
    grid = ranks.view(cfg.pp, -1, cfg.cp, cfg.tp)  # (pp, dp, cp, tp)
    return {
        "world": ranks.view(1, world),
        "pp": grid.movedim(0, -1),
        "dp": grid.movedim(1, -1),
        "cp": grid.movedim(2, -1),
        "tp": grid,
        "ep": ranks.view(-1, cfg.ep * cfg.etp),
        "etp": ranks.view(-1, cfg.etp),
    }


def my_group(name: str, grid: Tensor, rank: int, new_group: Callable) -> Group:
    """The row of the grid that this rank is in."""
    mine = Group(name)
    if grid.shape[-1] == 1:  # a rank that is alone needs no process group
        return mine
    for ranks in grid.flatten(0, -2).tolist():
        handle = new_group(ranks)  # every rank must call this for every group
        if rank in ranks:
            mine = Group(name, ranks.index(rank), len(ranks), handle)
    return mine


def build_mesh(cfg: Any, rank: int, world: int, device: torch.device, new_group: Callable) -> Mesh:
    """Make this rank's group along each axis of the flags in `cfg`, and its groups of replicas."""
    # On a GPU each process group takes memory, so groups with the same ranks use the same one.
    handle_of = functools.cache(new_group)

    def group(name: str, grid: Tensor) -> Group:
        return my_group(name, grid, rank, lambda ranks: handle_of(tuple(ranks)))

    def replicas(stages: list[list[int]], n_shards: int, spans_stages: bool = False) -> Replicas:
        """If a parameter is cut into n shards, every nth rank of a stage holds the same one. Take
        one stage of 8 ranks, 2 shards, and 2 copies (--optimizer-instances 2):

            shard 0's replicas   [0, 2, 4, 6]  ->  [[0, 2],   each row is a group of sharers,
                                                    [4, 6]]   and each column one of copies
        """
        rows = [ranks[first::n_shards] for ranks in stages for first in range(n_shards)]
        wanted = cfg.optimizer_instances * (2 if spans_stages else 1)  # so many on each stage
        n_copies = math.gcd(wanted, len(rows[0]))  # an expert may have too few replicas for more
        grid = torch.tensor(rows).view(len(rows), n_copies, -1)  # (rows, copies, sharers)
        name = "tied" if spans_stages else "dp"
        return Replicas(group(name, grid), group(name, grid.transpose(1, 2)), spans_stages)

    axes = {name: group(name, grid) for name, grid in sorted(lay_out(cfg, world).items())}
    stages = torch.arange(world).view(cfg.pp, -1).tolist()  # the ranks of each
    stage_of = placement(make_schedule(cfg.schedule, cfg.pp, 1, cfg.virtual_stages))

    # The embedding is on the first chunk's stage, and the head on the last one's. If those are two
    # stages, each has its own copies of a tied table.
    first, last = sorted([stage_of[0], stage_of[-1]])
    ends = stages[first] if first == last else stages[first] + stages[last]
    return Mesh(
        device=device,
        of_split=replicas(stages, cfg.tp),
        of_whole=replicas(stages, 1),
        of_tied=replicas([ends], cfg.tp, spans_stages=first != last),
        of_expert=replicas(stages, cfg.ep * cfg.etp),
        stage_of=stage_of,
        shard_weights=cfg.shard_weights,
        **axes,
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

    def __post_init__(self) -> None:
        rows = self.split.span(self.shape[0] if self.shape else 1)
        self.start = rows.start * math.prod(self.shape[1:])  # in the flattened whole
        self.my_shape = (len(rows), *self.shape[1:]) if self.shape else ()
        self.bucket: Any = None  # in a trainer, its `Bucket` (part 7) sets these two
        self.share: Share | None = None

    def attach(self, param: nn.Parameter) -> nn.Parameter:
        self.param = param
        vars(param)["shard"] = self
        return param

    def postpone(self, weight_pass: Callable[[], None]) -> None:
        """Leave the computation of my gradient for a W action (part 8)."""
        self.bucket.postponed.append(weight_pass)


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
    during the pass before its own. The tensors themselves are in buckets, which come next."""

    def __init__(
        self, layers: Sequence[nn.Module], dtype: torch.dtype, zero3: bool, new_bucket: Callable
    ) -> None:
        self.buckets: list[Bucket] = []
        self._buckets_of: dict[nn.Module, list[Bucket]] = {}
        for layer in layers:
            # A layer has a bucket for each kind of parameter, so that one collective serves each.
            kinds: dict[tuple, list[Shard]] = {}
            for shard in shards_of(layer):
                if shard.bucket is None:  # a tied table is in two layers, and in one bucket
                    gathered_as = dtype if shard.only_in_matmuls else shard.param.dtype
                    kind = gathered_as, shard.replicas, shard.param.requires_grad
                    kinds.setdefault(kind, []).append(shard)
            for (gathered_as, _, _), shards in kinds.items():
                self.buckets.append(new_bucket(shards, gathered_as, zero3))
            self._buckets_of[layer] = list(dict.fromkeys(x.bucket for x in shards_of(layer)))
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
            if is_last and not bucket.spans_stages:
                bucket.start_sum_over_copies()

    def finish_sums(self) -> None:
        for bucket in self.buckets:
            # A tied table's other copy is on another stage, which may have been busy until now.
            if bucket.spans_stages and not bucket.frozen:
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

    def take_postponed(self, layer: nn.Module) -> list[Callable[[], None]]:
        """The weight gradients that the layer's backward pass has just left for a W action."""
        weight_passes = []
        for bucket in self._buckets_of[layer]:
            weight_passes += bucket.postponed
            bucket.postponed.clear()
        return weight_passes

    def squared_norm(self) -> list[Tensor]:
        """This rank's terms of the squared gradient norm. The shares of the first copy cover the
        model exactly once, whatever is split, tied or replicated."""
        first = [bucket for bucket in self.buckets if bucket.copies.rank == 0]
        return [term for bucket in first for term in bucket.squares()]

    def clip(self, norm: float, limit: float) -> None:
        """`norm` is the whole gradient's, so that every rank scales its shares alike."""
        if 0 < limit < norm + 1e-6:
            for bucket in self.buckets:
                bucket.my_grads.mul_(limit / (norm + 1e-6))


class Bucket:
    """Shards with the same replicas, laid end to end so that one collective serves them all. The
    whole is cut into a part for each sharer, and my shares are what lies in my part:

        shards    |--- query ---|-- key --|-- value --|---- out ----|
        parts     |--------- sharer 0 -----|-------- sharer 1 ------|

    The layers compute with views of `weights`. `my_weights` is what the optimizer updates, and
    under mixed precision it is the only float32 copy.
    """

    def __init__(self, shards: list[Shard], dtype: torch.dtype, zero3: bool) -> None:
        param = shards[0].param  # all of them are alike
        self.sharers, self.copies, self.spans_stages = shards[0].replicas
        self.zero3 = zero3
        self.frozen = not param.requires_grad
        self.is_gathered = False  # whether `weights` is up to date
        self.splits_backward = False  # into B and W, as part 8 explains
        self.postponed: list[Callable[[], None]] = []
        self._pending: list[Work] = []
        self._terms: list[tuple[Shard, Tensor]] = []

        # Where each shard lies, and how large a sharer's part is.
        self._places: dict[Shard, slice] = {}
        end = 0
        for shard in shards:
            start = self._aligned(end, dtype)
            end = start + shard.param.numel()
            self._places[shard] = slice(start, end)
        part_size = self._aligned(math.ceil(end / self.sharers.size), dtype)

        # `weights` and `grads` have a row for each part, and the `my_` tensors are my row.
        self.weights = param.new_zeros(self.sharers.size, part_size, dtype=dtype)
        self.my_weights = self.weights[self.sharers.rank].to(param.dtype, copy=zero3)
        n_rows = 1 if zero3 else self.sharers.size  # ZeRO-3 keeps only my part of the gradients
        self.grads = param.new_zeros(n_rows, 0 if self.frozen else part_size)
        self.my_grads = self.grads[0 if zero3 else self.sharers.rank]

        # From now on each parameter is a view of `weights`, and its gradients come to `add`.
        self.shares: list[Share] = []
        for shard, view in self.views(self.weights).items():
            shard.param.data = view
            shard.bucket = self
            shard.share = self._share_of(shard)
            self.shares.append(shard.share)
            if not self.frozen:
                shard.param.register_post_accumulate_grad_hook(self._take_grad)
        if zero3:
            self.release()

    def _aligned(self, n: int, dtype: torch.dtype) -> int:
        """n, rounded up: a GPU's fast matmuls, and NCCL, need a tensor to start at 16 bytes."""
        return n + -n % (16 // dtype.itemsize)

    def views(self, parts: Tensor) -> dict[Shard, Tensor]:
        """Each shard's place in a tensor that is laid out like this bucket."""
        flat = parts.view(-1)
        return {shard: flat[place].view(shard.my_shape) for shard, place in self._places.items()}

    def _share_of(self, shard: Shard) -> Share:
        """Where the shard's place overlaps my part."""
        place = self._places[shard]
        my_start = self.sharers.rank * len(self.my_weights)
        low = max(place.start, my_start)
        high = min(place.stop, my_start + len(self.my_weights))
        mine = slice(low - my_start, high - my_start) if low < high else slice(0, 0)
        start = shard.start + low - place.start
        return Share(shard, start, self.my_weights[mine], self.my_grads[mine])

    # Gradients: from autograd into `grads`, and from there summed into `my_grads`.

    def zero_grad(self) -> None:
        self.grads.zero_()

    def _take_grad(self, param: Tensor) -> None:
        if param.grad is not None:
            self.add(vars(param)["shard"], param.grad)
            param.grad = None

    def add(self, shard: Shard, term: Tensor) -> None:
        """Every term of every gradient comes through here."""
        if self.zero3:
            self._terms.append((shard, term))  # until the reduce-scatter, which is due at once
        else:
            self._add_into(self.grads, shard, term)

    def _add_into(self, parts: Tensor, shard: Shard, term: Tensor) -> None:
        parts.view(-1)[self._places[shard]].view(term.shape).add_(term)

    def start_sum_over_sharers(self) -> None:
        if not self.zero3:
            self._pending.append(self.sharers.start_reduce_scatter(self.grads))
            return
        parts = self.grads.new_zeros(self.weights.shape)  # one micro-batch's gradients
        while self._terms:
            self._add_into(parts, *self._terms.pop())
        self._pending.append(self.sharers.start_reduce_scatter(parts))
        self._pending.append(Work(then=lambda: self.my_grads.add_(parts[self.sharers.rank])))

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

    def mark_stale(self) -> None:
        """`my_weights` has changed, so the next pass has to gather everyone's again."""
        self.is_gathered = False

    def release(self) -> None:
        """Under ZeRO-3, free the gathered weights. Dropping our references would free nothing, as
        autograd holds them for the backward pass. So the tensors stay, and lose their memory until
        the next gather."""
        self.weights.untyped_storage().resize_(0)
        self.is_gathered = False

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


# --- 8. Running a schedule -----------------------------------------------------------------------
#
# Every step goes through here, in one process too. A layer is `layer(x, batch) -> (y, loss)`: the
# first has no x, the last has no y, and the loss is 0 in most. The autograd graph is cut between
# layers, so that we decide when each goes backward, and know when its gradients are ready.

# What passes between two layers: the activation x, and the tensors of `batch.carry`. In the
# backward pass it is their gradients.
Tensors = dict[str, Tensor]
ACTIVATION = "the activation"  # x's name among them


class MicroBatch(Protocol):
    """All that this file needs of `model.Batch`."""

    carry: Tensors


def run_layer(layer: nn.Module, inputs: Tensors, batch: MicroBatch) -> tuple[Tensors, Tensor | int]:
    """The inputs of the next layer, and the loss that arose in this one."""
    batch.carry = dict(inputs)
    y, loss = layer(batch.carry.pop(ACTIVATION, None), batch)
    outputs = {} if y is None else {ACTIVATION: y, **batch.carry}
    batch.carry = {}
    for name, x in outputs.items():
        if not torch.is_tensor(x):
            raise EditError(f"batch.carry[{name!r}] is no tensor: give each tensor its own name")
    return outputs, loss


def detached(tensors: Tensors) -> Tensors:
    """The same values, as the leaves of a new autograd graph."""
    leaves = {name: x.detach().contiguous() for name, x in tensors.items()}
    return {name: x.requires_grad_(x.is_floating_point()) for name, x in leaves.items()}


class BackwardFrom(torch.autograd.Function):
    """`BackwardFrom.apply(y, dy).backward()` is `y.backward(dy)`, without the import of sympy that
    this would cost every rank."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, dy: Tensor) -> Tensor:
        ctx.dy = dy
        return y.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple:
        return ctx.dy, None


class Phase(enum.StrEnum):
    """The parts of a step that are not in its schedule, for `Pipeline.observed`."""

    DATA = "data"
    UPDATE = "update"


@dataclass
class Pipeline:
    """Carries out this stage's part of any schedule."""

    chunks: Mapping[int, Sequence[nn.Module]]  # this stage's layers, by chunk
    mesh: Mesh
    data_parallel: DataParallel
    schedule: Callable[[int], Schedule]  # for so many micro-batches
    recompute: bool

    def __post_init__(self) -> None:
        self.observers: list[Callable[..., contextlib.AbstractContextManager]] = []
        self._programs: dict[tuple[int, bool], list[Action | Transfer]] = {}
        self._inputs: dict[Action, Tensors] = {}  # of actions that have yet to run
        self._saved: dict[tuple[nn.Module, int], tuple] = {}  # from F for B, by layer and micro
        self._postponed: dict[tuple[nn.Module, int], list[Callable]] = {}  # from B for W
        self._sending: list[Work] = []
        self._receiving: dict[Action, list[Work]] = {}
        self._shapes: dict[tuple, list] = {}

    def run(self, batches: Sequence[MicroBatch], train: bool) -> None:
        """Run the micro-batches forward and, in training, leave the summed gradients in shares."""
        program = self._begin(len(batches), train)
        events = set(program)
        for event in program:
            with self.observed(event), torch.set_grad_enabled(train):
                if isinstance(event, Transfer):
                    if event.source == self.mesh.pp.rank:
                        self._send(event, train)
                    else:
                        self._receive(event, train)
                elif event.kind == "F":
                    self._forward(event, batches[event.micro], train)
                elif event.kind == "B":
                    has_w = event._replace(kind="W") in events
                    self._backward(event, batches[event.micro], has_w)
                else:
                    for layer in self._layers(event):
                        with self.observed(layer):
                            self._weight_grads(layer, event.micro)
        self._wait_for_send()
        if train:
            self.data_parallel.finish_sums()

    def _begin(self, n_micro: int, train: bool) -> list[Action | Transfer]:
        """Returns this stage's program, and tells `data_parallel` what is coming."""
        key = n_micro, train
        if key not in self._programs:
            self._programs[key] = _program(self.schedule(n_micro), self.mesh.pp.rank, train)
        actions = [event for event in self._programs[key] if isinstance(event, Action)]
        if any(action.kind == "W" for action in actions):
            for bucket in self.data_parallel.buckets:
                bucket.splits_backward = True
        layers = [layer for a in actions if a.kind != "W" for layer in self._layers(a)]
        self.data_parallel.begin(layers, n_micro)
        return self._programs[key]

    def _layers(self, action: Action) -> Sequence[nn.Module]:
        layers = self.chunks[action.chunk]
        return layers if action.kind == "F" else layers[::-1]

    def _forward(self, action: Action, batch: MicroBatch, train: bool) -> None:
        inputs = detached(self._take_input(action))
        for layer in self._layers(action):
            with self.observed(layer, batch), self.data_parallel.weights_of(layer):
                outputs, loss = run_layer(layer, inputs, batch)
            if train:
                # Activation checkpointing (Chen et al. 2016) keeps only the layer's inputs.
                graph = None if self.recompute else (outputs, loss)
                self._saved[layer, action.micro] = inputs, graph
            inputs = detached(outputs)
            del outputs, loss  # or their graph would live through the next layer
        if inputs:
            self._inputs[action._replace(chunk=action.chunk + 1)] = inputs

    def _backward(self, action: Action, batch: MicroBatch, has_w: bool) -> None:
        grads = self._take_input(action)
        for layer in self._layers(action):
            inputs, graph = self._saved.pop((layer, action.micro))
            with self.observed(layer, batch), self.data_parallel.weights_of(layer):
                outputs, loss = graph or run_layer(layer, inputs, batch)
                _backward_through(outputs, grads, loss)
            grads = {name: _grad_of(x) for name, x in inputs.items() if x.requires_grad}
            self._postponed[layer, action.micro] = self.data_parallel.take_postponed(layer)
            if not has_w:
                self._weight_grads(layer, action.micro)
        if grads:
            self._inputs[action._replace(chunk=action.chunk - 1)] = grads

    @torch.no_grad()
    def _weight_grads(self, layer: nn.Module, micro: int) -> None:
        for weight_pass in self._postponed.pop((layer, micro)):
            weight_pass()
        self.data_parallel.after_backward(layer)

    # Between two stages. A receiver has to allocate its tensors before they arrive. So the first
    # time that a chunk gets an input from another stage, the sender announces the shapes.

    def _send(self, transfer: Transfer, train: bool) -> None:
        self._wait_for_send()  # one in flight at a time, so that sent tensors are freed
        _, peer, action = transfer
        group = self.mesh.pp.handle
        tensors = self._take_input(action)
        shapes = [(name, x.shape, x.dtype) for name, x in tensors.items()]
        key = action.kind, action.chunk, train
        if key not in self._shapes:
            dist.send_object_list([shapes], group=group, group_dst=peer)
            self._shapes[key] = shapes
        if shapes != self._shapes[key]:
            raise EditError(f"carry the same tensors in every micro-batch, and not now {shapes}")
        for x in tensors.values():
            handle = dist.isend(x.detach().contiguous(), group=group, group_dst=peer)
            self._sending.append(Work(handle))

    def _receive(self, transfer: Transfer, train: bool) -> None:
        peer, _, action = transfer
        group = self.mesh.pp.handle
        key = action.kind, action.chunk, train
        if key not in self._shapes:
            message: list[list] = [[]]
            dist.recv_object_list(message, group=group, group_src=peer)
            self._shapes[key] = message[0]
        self._inputs[action] = {}
        self._receiving[action] = []
        for name, shape, dtype in self._shapes[key]:
            x = torch.empty(shape, dtype=dtype, device=self.mesh.device)
            self._inputs[action][name] = x
            self._receiving[action].append(Work(dist.irecv(x, group=group, group_src=peer)))

    def _take_input(self, action: Action) -> Tensors:
        """The action's input, once it is here. Those at the two ends of the model have none."""
        for work in self._receiving.pop(action, []):
            work.wait()
        return self._inputs.pop(action, {})

    def _wait_for_send(self) -> None:
        while self._sending:
            self._sending.pop(0).wait()

    @contextlib.contextmanager
    def observed(
        self, what: Action | Transfer | nn.Module | Phase, batch: MicroBatch | None = None
    ) -> Iterator[None]:
        """Let tools such as the tracer see `what` begin and end. It changes nothing of what is
        computed."""
        with contextlib.ExitStack() as contexts:
            for observer in self.observers:
                contexts.enter_context(observer(what, batch))
            yield


def _backward_through(outputs: Tensors, grads: Tensors, loss: Tensor | int) -> None:
    """One layer's backward pass. The chain rule goes on from the gradients of its outputs, and the
    layer's own loss joins in, on whichever stage it arose."""
    roots = [BackwardFrom.apply(outputs[name], dy) for name, dy in grads.items()]
    roots = [x for x in (*roots, loss) if torch.is_tensor(x) and x.requires_grad]
    if roots:  # a frozen embedding has none
        torch.autograd.backward(roots)


def _grad_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad  # the layer may not have used it


# Zero-bubble schedules take a matmul's backward pass apart. The layer before waits only for the
# input's gradient (B), so the weight's gradient (W) can be left for a moment of idleness.


def _matmul(x: Tensor, weight: Tensor, transpose: bool) -> Tensor:
    shard = getattr(weight, "shard", None)
    # Not the head's table, whose W would have to keep the gradient of all the logits.
    is_split = shard and shard.bucket and shard.bucket.splits_backward and shard.role != "table"
    if is_split and weight.requires_grad:
        return _SplitBackward.apply(x, weight, transpose)
    return x @ (weight.T if transpose else weight).to(x.dtype)


class _SplitBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.shard = vars(weight)["shard"]
        ctx.transpose = transpose
        return x @ (weight.T if transpose else weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        shard = ctx.shard
        dx = dy @ (shard.param if ctx.transpose else shard.param.T).to(dy.dtype)  # B

        x = ctx.saved_tensors[0].detach().flatten(0, -2).to(dy.dtype)  # a row for each token
        dy = dy.flatten(0, -2)
        left, right = (dy.T, x) if ctx.transpose else (x.T, dy)
        shard.postpone(lambda: shard.bucket.add(shard, left @ right))  # W
        return dx, None, None
