"""How work and tensors are split over ranks.

Read it in order; each part uses only those above it.

    1. Groups and the mesh    who talks to whom
    2. Shards                 which piece of each parameter a rank holds
    3. Data parallelism       summing gradients, and the sharded optimizer (ZeRO-1)
    4. Tensor parallelism     splitting each matrix, the sequence and the vocabulary
    5. Expert parallelism     sending tokens to the ranks that hold their experts
    6. Pipeline parallelism   splitting the layers: four schedules and one executor

One rule makes every layout agree with one process: each rank computes a part of the loss,
already divided by the global token count, and the loss is the sum of all parts. From there on
everything is a sum. Nothing in this file averages.

Shapes: B sequences, T positions, D model width, V vocabulary, E experts.
"""

import functools
import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

# --- 1. Groups and the mesh ----------------------------------------------------------------------

_Wait = Callable[[], object]  # a collective that has started; call it to wait for its result


def _done() -> None:
    """The wait of a collective that had nothing to do."""


@dataclass(frozen=True)
class Group:
    """Ranks that talk to each other. In a group of one every collective does nothing, which is
    why a single process needs no code of its own."""

    name: str = "alone"
    rank: int = 0  # my place in this group
    size: int = 1
    handle: Any = None  # torch's process group

    def all_reduce(self, x: Tensor) -> _Wait:
        """Replace x by its sum over the group."""
        if self.size == 1:
            return _done
        return dist.all_reduce(x, group=self.handle, async_op=True).wait

    def all_to_all(self, out: Tensor, x: Tensor, receive: Any = None, send: Any = None) -> _Wait:
        """Send `send[r]` rows of x to rank r and get `receive[r]` rows from it (default: even)."""
        return dist.all_to_all_single(out, x, receive, send, self.handle, async_op=True).wait

    # The next two work in place on `rows`, which has one row for each rank. gloo's own versions
    # are several times slower than its all-to-all, so on the CPU they are spelled out with that.

    def all_gather(self, rows: Tensor) -> _Wait:
        """Rank r brings rows[r]; everyone ends with all the rows."""
        if self.size == 1:
            return _done
        if _has_fast_collectives(rows):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return gather(rows.view(-1), rows[self.rank].view(-1), self.handle, True).wait
        return self.all_to_all(rows, torch.stack([rows[self.rank]] * self.size))

    def reduce_scatter(self, rows: Tensor) -> _Wait:
        """Everyone brings all the rows; rank r ends with their sum in rows[r]."""
        if self.size == 1:
            return _done
        if _has_fast_collectives(rows):
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            mine = rows[self.rank].view(-1)
            return scatter(mine, rows.view(-1), group=self.handle, async_op=True).wait
        terms = torch.empty_like(rows)
        arrived = self.all_to_all(terms, rows)
        return lambda: (arrived(), torch.sum(terms, dim=0, out=rows[self.rank]))

    def span(self, n: int) -> range:
        """My part of n things, dealt out as evenly as possible."""
        return range(n * self.rank // self.size, n * (self.rank + 1) // self.size)


def _has_fast_collectives(x: Tensor) -> bool:
    return x.is_cuda


class Replicas(NamedTuple):
    """The ranks that hold the same piece of a parameter, as a grid with two axes."""

    sharers: Group = Group()  # these divide one copy of its optimizer state among them
    copies: Group = Group()  # these hold the same share of it (--optimizer-instances)
    across_stages: bool = False


@dataclass(frozen=True)
class Mesh:
    """Every group that this rank belongs to. `Mesh()` is one process."""

    device: torch.device = torch.device("cpu")
    world: Group = Group()
    dp: Group = Group()  # same weights, different sequences
    tp: Group = Group()  # same layers, different rows of each matrix
    pp: Group = Group()  # different layers
    ep: Group = Group()  # different experts or slices of experts: ep x etp ranks
    etp: Group = Group()  # same experts, different rows of each matrix
    of_split: Replicas = Replicas()  # who holds my rows of a matrix: dp
    of_whole: Replicas = Replicas()  # who holds a norm or a router: dp x tp
    of_tied: Replicas = Replicas()  # who holds my rows of a tied embedding: dp x both end stages
    of_expert: Replicas = Replicas()  # who holds my slice of an expert: dp x tp / (ep x etp)


def build_mesh(
    rank: int,
    world: int,
    device: torch.device,
    new_group: Callable[[list[int]], Any],
    *,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    etp: int = 1,
    optimizer_instances: int = 1,
) -> Mesh:
    """Lay the ranks out as a grid, and make a group along each of its axes.

    tp varies fastest, because it talks most and neighbouring ranks share a machine. The experts'
    grid is the same ranks folded another way ("parallel folding", Liu et al. 2025).
    """
    dense = torch.arange(world).view(pp, -1, tp)  # (pp, dp, tp)
    sparse = torch.arange(world).view(pp, -1, ep * etp)  # (pp, expert-dp, ep x etp)

    def along_last_axis(name: str, grid: Tensor) -> Group:
        mine = Group(name)
        if grid.shape[-1] > 1:
            for ranks in grid.reshape(-1, grid.shape[-1]).tolist():
                handle = new_group(ranks)  # every rank must call this for every group
                if rank in ranks:
                    mine = Group(name, ranks.index(rank), len(ranks), handle)
        return mine

    made: dict[str, Replicas] = {}  # two names for the same ranks get one set of groups

    def replicas(name: str, grid: Tensor, across_stages: bool = False) -> Replicas:
        key = str(grid.flatten(0, -2).tolist())
        if key not in made:
            grid = grid.unflatten(-1, (math.gcd(optimizer_instances, grid.shape[-1]), -1))
            groups = along_last_axis(name, grid), along_last_axis(name, grid.mT)
            made[key] = Replicas(*groups, across_stages)
        return made[key]

    ends = dense[sorted({0, pp - 1})]  # the first and the last stage
    return Mesh(
        device,
        world=along_last_axis("world", dense.flatten()),
        dp=along_last_axis("dp", dense.mT),
        tp=along_last_axis("tp", dense),
        pp=along_last_axis("pp", dense.movedim(0, -1)),
        ep=along_last_axis("ep", sparse),
        etp=along_last_axis("etp", sparse.view(-1, etp)),
        of_split=replicas("dp", dense.mT),
        of_whole=replicas("dp", dense.flatten(1)),
        of_tied=replicas("tied", ends.flatten(0, 1).T, across_stages=pp > 1),
        of_expert=replicas("dp", sparse.mT),
    )


def connect(timeout: timedelta) -> str:
    """Join the ranks that torchrun started, and return a name that is unique to this launch.

    The default group is gloo on every device: it carries only small Python objects.
    """
    launch = uuid.uuid4().hex[:12]
    if "WORLD_SIZE" not in os.environ:
        return launch
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    # After a restart the store still holds the dead workers' addresses, so each launch needs its
    # own key prefix. Launchers do not agree on the restart count; instead every rank posts a
    # fresh random question, and rank 0 answers all that it sees with its own name.
    if rank == 0:
        deadline = time.monotonic() + timeout.total_seconds()
        while store.add(f"{launch}/answered", 0) < world - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("some ranks did not join within --timeout")
            for peer in range(1, world):
                store.set(f"answer/{store.get(f'question/{peer}').decode()}", launch)
            time.sleep(0.01)
    else:
        store.set(f"question/{rank}", launch)
        launch = store.get(f"answer/{launch}").decode()
        store.add(f"{launch}/answered", 1)
    store = dist.PrefixStore(launch, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    return launch


# --- 2. Shards -----------------------------------------------------------------------------------


class Shard:
    """A rank's piece of one parameter, and all that anyone needs to know about it.

    Parameters are only ever cut between rows. So a piece is a box of the simplest kind, the range
    [start, stop) of the flattened whole, and moving between layouts is intersecting ranges.
    """

    param: nn.Parameter  # the piece itself, from `allocate`
    grad: Tensor  # its gradient, from `Bucket`

    def __init__(
        self, name: str, shape: tuple[int, ...], role: str, split: Group, replicas: Replicas
    ) -> None:
        self.name, self.shape = name, shape  # of the whole parameter, the same in every layout
        self.role = role  # what the model uses it for
        self.split = split  # who holds the other rows
        self.replicas = replicas  # who holds these rows too
        self.rows = split.span(shape[0])
        self.start = self.rows.start * math.prod(shape[1:])
        self.stop = self.rows.stop * math.prod(shape[1:])

    def allocate(self, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
        shape = (len(self.rows), *self.shape[1:])
        self.param = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
        vars(self.param)["shard"] = self
        return self.param


def shards_of(module: nn.Module) -> list[Shard]:
    return [vars(param)["shard"] for param in module.parameters()]


# --- 3. Data parallelism and the sharded optimizer -----------------------------------------------
#
# Replicas see different tokens, so a parameter's gradient is the sum of theirs. An all-reduce is
# a reduce-scatter followed by an all-gather, and ZeRO-1 (Rajbhandari et al. 2020) puts the update
# between the two halves. The traffic is the same, and each rank keeps 1/n of the optimizer state:
#
#     gradients --reduce-scatter--> my share --update--> my share --all-gather--> weights


class Share(NamedTuple):
    """The part of a shard that this rank updates and saves. It may be empty."""

    shard: Shard
    start: int  # in the flattened whole parameter
    weights: Tensor  # flat views into the bucket
    grad: Tensor


class Bucket:
    """Parameters with the same replicas, laid end to end so that one collective serves them all."""

    def __init__(self, shards: list[Shard]) -> None:
        self.replicas = shards[0].replicas
        sharers = self.replicas.sharers
        width = math.ceil(sum(shard.param.numel() for shard in shards) / sharers.size)
        self.weights = shards[0].param.new_zeros(sharers.size, width)  # row r is rank r's share
        self.grads = torch.zeros_like(self.weights)
        self.my_grads = self.grads[sharers.rank]
        self.shares: list[Share] = []
        self._pending: _Wait = _done

        weights, grads, begin = self.weights.view(-1), self.grads.view(-1), 0
        for shard in shards:
            param, end = shard.param, begin + shard.param.numel()
            param.data = weights[begin:end].view_as(param)
            param.grad = shard.grad = grads[begin:end].view_as(param)
            low, high = (min(max(r * width, begin), end) for r in (sharers.rank, sharers.rank + 1))
            start = shard.start + low - begin
            self.shares.append(Share(shard, start, weights[low:high], grads[low:high]))
            begin = end

    def start_sum(self) -> None:
        """Start summing the gradients; after `wait`, `my_grads` is complete."""
        sharers, copies, _ = self.replicas
        if sharers.size == 1:  # plain data parallelism
            self._pending = copies.all_reduce(self.my_grads)
        else:
            scattered = sharers.reduce_scatter(self.grads)
            self._pending = lambda: (scattered(), copies.all_reduce(self.my_grads)())

    def start_gather(self) -> None:
        """Start fetching the other ranks' updated shares; after `wait`, `weights` is complete."""
        self._pending = self.replicas.sharers.all_gather(self.weights)

    def wait(self) -> None:
        pending, self._pending = self._pending, _done
        pending()


class DataParallel:
    """All of a rank's buckets, a few for each layer, so that talking can overlap computing: a
    layer's gradients travel during the backward pass of the layer before it, and its new weights
    during the forward pass of those before it."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._of_layer: dict[nn.Module, list[Bucket]] = {}
        self._summing: list[Bucket] = []
        seen: set[Shard] = set()  # a tied weight goes with its first layer, the last in backward
        for layer in layers:
            by_replicas: dict[Replicas, list[Shard]] = {}
            for shard in shards_of(layer):
                if shard not in seen:
                    seen.add(shard)
                    by_replicas.setdefault(shard.replicas, []).append(shard)
            self._of_layer[layer] = [Bucket(shards) for shards in by_replicas.values()]
        self.buckets = [bucket for buckets in self._of_layer.values() for bucket in buckets]
        self.shares = [share for bucket in self.buckets for share in bucket.shares]

    def before_forward(self, layer: nn.Module) -> None:
        for bucket in self._of_layer[layer]:
            bucket.wait()

    def after_last_backward(self, layer: nn.Module) -> None:
        # The two ends of a pipeline finish at different times, so what they share has to wait.
        self._sum([b for b in self._of_layer[layer] if not b.replicas.across_stages])

    def finish_sums(self) -> None:
        self._sum([bucket for bucket in self.buckets if bucket.replicas.across_stages])
        self._sum([])

    def _sum(self, buckets: list[Bucket]) -> None:
        for bucket in self._summing:  # one layer in flight at a time bounds the scratch memory
            bucket.wait()
        for bucket in buckets:
            bucket.start_sum()
        self._summing = buckets

    def start_gathers(self) -> None:
        for bucket in self.buckets:
            bucket.start_gather()

    def squared_norm(self) -> Tensor:
        """This rank's part of the squared gradient norm. The shares of one optimizer copy cover
        the model exactly once, whatever is split, tied or replicated."""
        mine = [b.my_grads for b in self.buckets if b.replicas.copies.rank == 0]
        return sum((torch.dot(grads, grads) for grads in mine), self.buckets[0].grads.new_zeros(()))


# --- 4. Tensor parallelism -----------------------------------------------------------------------
#
# Megatron's split (Shoeybi et al. 2019): in `down(f(up(x)))` each rank computes some of the hidden
# units, from its rows of `up`, and multiplies them by its rows of `down`. The results add up to
# the answer. With sequence parallelism (Korthikanti et al. 2022) a rank holds only T/tp positions
# in between such blocks, so that no activation and no norm is computed twice:
#
#     (B, T/tp, D) --all-gather--> (B, T, D) --up, f, down--> (B, T, D) --reduce-scatter--> ...


class _Collective(torch.autograd.Function):
    """A collective only copies and adds, so its backward pass is its mirror image: what was copied
    to many ranks gets the sum of their gradients, and what was summed gets a copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable, back: Callable) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None, None


def _gather(group: Group, dim: int, x: Tensor) -> Tensor:
    rows = x.new_empty(group.size, *x.shape)
    rows[group.rank] = x
    group.all_gather(rows)()
    return rows.movedim(0, dim).flatten(dim, dim + 1)


def _scatter(group: Group, dim: int, x: Tensor) -> Tensor:
    rows = torch.stack(x.chunk(group.size, dim))
    group.reduce_scatter(rows)()
    return rows[group.rank]


def all_gather(x: Tensor, group: Group, dim: int) -> Tensor:
    """Join the ranks' tensors along `dim`. Backward: reduce-scatter."""
    there, back = functools.partial(_gather, group, dim), functools.partial(_scatter, group, dim)
    return x if group.size == 1 else _Collective.apply(x, there, back)


def reduce_scatter(x: Tensor, group: Group, dim: int) -> Tensor:
    """Sum the ranks' tensors, and keep my part of `dim`. Backward: all-gather."""
    there, back = functools.partial(_scatter, group, dim), functools.partial(_gather, group, dim)
    return x if group.size == 1 else _Collective.apply(x, there, back)


@dataclass(kw_only=True)
class MicroBatch:
    """What travels with a micro-batch through the layers. The model adds its own fields."""

    weight_grads: list[Callable[[], object]] = field(default_factory=list)  # yet to be computed


class _Linear(torch.autograd.Function):
    """x @ weight, with the two halves of its backward pass taken apart. The layer before waits
    only for the input's gradient. The weight's is left in `batch.weight_grads`, for the schedule
    to run when it likes, and is added straight into the bucket."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transpose: bool, batch: MicroBatch) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.transpose, ctx.batch = weight, transpose, batch
        return x @ (weight.T if transpose else weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x,), weight = ctx.saved_tensors, ctx.weight
        a, b = (dy, x.detach()) if ctx.transpose else (x.detach(), dy)
        a, b = a.flatten(0, -2).T, b.flatten(0, -2)  # the weight's gradient is a @ b
        ctx.batch.weight_grads.append(functools.partial(_add_product, weight.grad, a, b))
        return dy @ (weight if ctx.transpose else weight.T).to(dy.dtype), None, None, None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)


def column_linear(x: Tensor, weight: Tensor, batch: MicroBatch) -> Tensor:
    """(..., D) x (H/tp, D) -> (..., H/tp): my columns of the output, each complete."""
    return _Linear.apply(x, weight, True, batch)


def row_linear(x: Tensor, weight: Tensor, batch: MicroBatch) -> Tensor:
    """(..., H/tp) x (H/tp, D) -> (..., D): all of the output, but only my term of its sum."""
    return _Linear.apply(x, weight, False, batch)


def vocab_parallel_embedding(tokens: Tensor, table: Tensor, rows: range, tp: Group) -> Tensor:
    """Each rank looks up the tokens in its `rows` of the table, and gives zero for the others.
    Ranks may hold different numbers of rows, so no vocabulary needs padding."""
    index = (tokens - rows.start).clamp(0, len(rows) - 1)  # (B, T)
    x = F.embedding(index, table) * (index + rows.start == tokens)[..., None]  # (B, T, D)
    return reduce_scatter(x, tp, dim=1)  # (B, T/tp, D)


class _SoftmaxTerms(torch.autograd.Function):
    """The gradient of a log-sum-exp is the softmax, and that of picking one logit is one-hot.
    Written out, the two share one tensor as large as the logits; autograd would make five."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, index)
        wide = torch.promote_types(logits.dtype, torch.float32)
        picked = logits.gather(-1, index).to(wide)
        return picked - logits.log_softmax(-1, dtype=wide).gather(-1, index), picked

    @staticmethod
    def backward(ctx: Any, d_logsumexp: Tensor, d_picked: Tensor) -> Any:
        logits, index = ctx.saved_tensors
        grad = logits.softmax(-1, dtype=d_picked.dtype).mul_(d_logsumexp)
        return grad.scatter_add_(-1, index, d_picked).to(logits.dtype), None


def softmax_terms(logits: Tensor, targets: Tensor, first: int) -> Tensor:
    """All that cross-entropy needs from my (B, T, V/tp) logits, which start at token `first`:
    their log-sum-exp, and the target's logit if I hold it."""
    index = (targets - first).clamp(0, logits.shape[-1] - 1)
    logsumexp, picked = _SoftmaxTerms.apply(logits, index[..., None])
    mine = index + first == targets
    return torch.stack([logsumexp[..., 0], picked[..., 0] * mine])  # (2, B, T)


def vocab_parallel_cross_entropy(terms: Tensor, tp: Group) -> Tensor:
    """The loss at my T/tp positions. Two numbers for each token travel, never the logits."""
    terms = all_gather(terms[None], tp, dim=0).chunk(tp.size, dim=-1)[tp.rank]  # (tp, 2, B, T/tp)
    return terms[:, 0].logsumexp(0) - terms[:, 1].sum(0)  # (B, T/tp)


# --- 5. Expert parallelism -----------------------------------------------------------------------
#
# Each rank holds E/ep experts, and tokens travel to them and back (GShard, Lepikhin et al. 2020).
# Expert tensor parallelism needs nothing new. An expert is a sum over its hidden units, so its
# etp slices are just smaller experts: a token visits all of them, and the results are added.


def all_to_all(x: Tensor, group: Group, receive: list[int], send: list[int]) -> Tensor:
    """Send `send[r]` rows to rank r. Backward: every row's gradient goes back the way it came."""

    def exchange(receive: list[int], send: list[int], x: Tensor) -> Tensor:
        out = x.new_empty(sum(receive), *x.shape[1:])
        group.all_to_all(out, x.contiguous(), receive, send)()
        return out

    there = functools.partial(exchange, receive, send)
    return _Collective.apply(x, there, functools.partial(exchange, send, receive))


def visit_experts(
    x: Tensor,  # (N, D): my tokens
    chosen: Tensor,  # (N, k): each token's experts, by global number
    gates: Tensor,  # (N, k): the weight of each choice
    experts: Callable[[Tensor, list[int]], Tensor],  # rows sorted by my experts, and how many each
    n_local: int,
    mesh: Mesh,
) -> Tensor:
    """Sort, all-to-all, compute, all-to-all, add up. No token is dropped, and a rank that gets
    none goes through the same motions with empty tensors, forward and backward."""
    ep, etp = mesh.ep, mesh.etp.size
    ranks = (chosen // n_local)[..., None] * etp + torch.arange(etp, device=x.device)  # (N, k, etp)
    slots = (ranks * n_local + (chosen % n_local)[..., None]).flatten()  # (rank, its expert)
    order = slots.argsort(stable=True)
    tokens = order // (chosen.shape[1] * etp)
    sending = slots.bincount(minlength=ep.size * n_local).view(ep.size, n_local)
    rows = x.index_select(0, tokens)  # (N k etp, D)
    if ep.size == 1:
        rows = experts(rows, sending[0].tolist())
    else:
        arriving = torch.empty_like(sending)  # arriving[r, e] rows come from rank r for expert e
        ep.all_to_all(arriving, sending)()
        send, receive = sending.sum(1).tolist(), arriving.sum(1).tolist()
        expert_of_row = torch.arange(n_local, device=x.device).repeat(ep.size)
        by_expert = expert_of_row.repeat_interleave(arriving.flatten()).argsort(stable=True)
        rows = all_to_all(rows, ep, receive, send).index_select(0, by_expert)
        rows = experts(rows, arriving.sum(0).tolist())
        rows = all_to_all(rows.index_select(0, by_expert.argsort()), ep, send, receive)
    rows = rows * gates.flatten().index_select(0, order // etp)[:, None]
    return rows.new_zeros(x.shape).index_add_(0, tokens, rows)  # (N, D)


class _GroupedLinear(torch.autograd.Function):
    """`_Linear` for all of a rank's experts in one kernel: the first `counts[0]` rows of x meet
    the first weight, and so on. It needs bfloat16, and widths that are multiples of 8."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, transpose: bool, batch: MicroBatch, counts: list[int], *weights: Tensor
    ) -> Tensor:
        ends = torch.tensor(counts).cumsum(0, dtype=torch.int32).to(x.device, non_blocking=True)
        stack = torch.stack(weights).to(x.dtype)
        ctx.save_for_backward(x, ends, stack)
        ctx.weights, ctx.transpose, ctx.batch, ctx.counts = weights, transpose, batch, counts
        return F.grouped_mm(x, stack.mT if transpose else stack, offs=ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, ends, stack), dy = ctx.saved_tensors, dy.contiguous()
        a, b = (dy, x.detach()) if ctx.transpose else (x.detach(), dy)
        weights, counts = ctx.weights, ctx.counts

        def add_weight_grads() -> None:
            grads = F.grouped_mm(a.T, b, offs=ends)
            for weight, grad, count in zip(weights, grads, counts, strict=True):
                if count:
                    weight.grad += grad

        ctx.batch.weight_grads.append(add_weight_grads)
        dx = F.grouped_mm(dy, stack if ctx.transpose else stack.mT, offs=ends)
        return dx, None, None, None, *[None] * len(weights)


def grouped_linear(
    x: Tensor, weights: Sequence[Tensor], counts: list[int], batch: MicroBatch, *, column: bool
) -> Tensor:
    """`column_linear` or `row_linear`, with a weight for each run of `counts` rows."""
    return _GroupedLinear.apply(x, column, batch, counts, *weights)


# --- 6. Pipeline parallelism ---------------------------------------------------------------------
#
# The layers are cut into chunks, and chunk c lives on stage c % pp. A schedule is data: for each
# stage, the list of what it does. With 2 stages and 3 micro-batches, 1F1B is
#
#     stage 0:  F0 F1 .. .. B0--- F2 B1--- .. B2---
#     stage 1:  .. F0 B0--- F1 B1--- F2 B2---

SCHEDULES = ("1f1b", "gpipe", "interleaved", "zero-bubble")


class Action(NamedTuple):
    kind: str  # "F" forward, "B" backward, "W" weight gradients (part of B in a list with no W)
    chunk: int
    micro: int


class _Transfer(NamedTuple):
    source: int
    target: int
    needed_by: Action


def split_layers(n_layer: int, n_chunks: int) -> list[range]:
    """Every layer exactly once. The last chunk, which also has the head, gets no spare one."""
    edges = [math.ceil(n_layer * chunk / n_chunks) for chunk in range(n_chunks + 1)]
    return [range(edges[chunk], edges[chunk + 1]) for chunk in range(n_chunks)]


def make_schedule(name: str, pp: int, n_micro: int, virtual: int = 1) -> list[list[Action]]:
    """Each stage runs some forward passes to fill the pipe, then alternates one forward and one
    backward, then drains. With pp = 1 that is gradient accumulation. The schedules differ little:

    gpipe        all forwards first: simple, but every micro-batch is alive at once (Huang 2019).
    1f1b         only as many as there are later stages: the same idle time, less memory.
    interleaved  1F1B over `virtual` smaller chunks for each stage, so the pipe fills and drains
                 `virtual` times sooner (both in Narayanan et al. 2021).
    zero-bubble  1F1B, but stage s runs each W s micro-batches late. Gradients get upstream
                 sooner, and the Ws fill the wait at the end (ZB-H1, Qi et al. 2023).
    """
    # A stage takes a round of at least pp micro-batches through one chunk, then through its next.
    rounds = split_layers(n_micro, max(1, n_micro // pp))
    schedule = []
    for stage in range(pp):
        chunks = range(stage, pp * virtual, pp)
        forwards = [Action("F", c, m) for micros in rounds for c in chunks for m in micros]
        backwards = [Action("B", c, m) for micros in rounds for c in chunks[::-1] for m in micros]
        ahead = pp - 1 - stage + (virtual - 1) * len(rounds[0])
        if name == "gpipe":
            ahead = len(forwards)
        weights = [b._replace(kind="W") for b in backwards] if name == "zero-bubble" else []
        actions = forwards[:ahead]
        for i in range(len(backwards) + stage):  # a slice past a list's end is empty
            actions += forwards[ahead + i : ahead + i + 1] + backwards[i : i + 1]
            if i >= stage:
                actions += weights[i - stage : i - stage + 1]
        schedule.append(actions)
    return schedule


def _waits_for(action: Action, n_chunks: int) -> Action | None:
    """The action of a neighbouring chunk whose result this one needs."""
    neighbour = {"F": action.chunk - 1, "B": action.chunk + 1, "W": -1}[action.kind]
    return action._replace(chunk=neighbour) if 0 <= neighbour < n_chunks else None


def timeline(schedule: list[list[Action]]) -> dict[Action, range]:
    """When each action runs, if a forward, an input gradient and a weight gradient take a tick."""
    everything = [action for actions in schedule for action in actions]
    n_chunks = 1 + max(action.chunk for action in everything)
    cost = {"F": 1, "B": 1 if any(action.kind == "W" for action in everything) else 2, "W": 1}
    ticks: dict[Action, range] = {}
    clock, position = [0] * len(schedule), [0] * len(schedule)
    while len(ticks) < len(everything):
        placed = len(ticks)
        for stage, actions in enumerate(schedule):
            for action in actions[position[stage] : position[stage] + 1]:
                needed = _waits_for(action, n_chunks)
                if needed is None or needed in ticks:
                    start = max(clock[stage], ticks[needed].stop if needed else 0)
                    clock[stage], position[stage] = start + cost[action.kind], position[stage] + 1
                    ticks[action] = range(start, clock[stage])
        if len(ticks) == placed:
            raise ValueError("the schedule's stages wait for each other in a circle")
    return ticks


@functools.cache
def _program(
    name: str, pp: int, n_micro: int, virtual: int, stage: int, train: bool
) -> list[Action | _Transfer]:
    """A stage's actions with its sends and receives put in.

    On NCCL a send blocks until it is received, so two stages that both send first hang. Here all
    actions and transfers stand in one list, in the timeline's order, and every stage follows its
    part of it. The earliest unfinished entry can then always go ahead: no deadlock is possible.
    """
    schedule = make_schedule(name, pp, n_micro, virtual)
    ticks = timeline([[a for a in actions if train or a.kind == "F"] for actions in schedule])
    events: list[tuple[int, int, Any]] = []
    for action, when in ticks.items():
        if action.chunk % pp == stage:
            events.append((when.start, 1, action))
        needed = _waits_for(action, pp * virtual)
        if needed and pp > 1 and stage in (needed.chunk % pp, action.chunk % pp):
            transfer = _Transfer(needed.chunk % pp, action.chunk % pp, action)
            events.append((ticks[needed].stop, 0, transfer))
    return [event for _, _, event in sorted(events)]


class Pipeline:
    """Runs any schedule. A layer is `layer(x, batch) -> (y, loss)`: the first has no x, the last
    has no y, and any may have a loss. The autograd graph is cut between layers, so that we decide
    when each goes backward, and know when its gradients are ready."""

    def __init__(
        self,
        chunks: Mapping[int, Sequence[nn.Module]],  # this stage's layers, by chunk number
        mesh: Mesh,
        data_parallel: DataParallel,
        schedule: str,
        recompute: bool,
        new_activation: Callable[[], Tensor],  # an empty tensor like those between layers
    ) -> None:
        self.chunks, self.pp, self.data_parallel = chunks, mesh.pp, data_parallel
        self.schedule, self.recompute, self.new_activation = schedule, recompute, new_activation
        self._mail: dict[Action, tuple[Tensor, _Wait]] = {}  # inputs, by the action they are for
        self._sent: _Wait = _done
        self._saved: dict[tuple[nn.Module, int], tuple[Any, Any]] = {}  # from F for B
        self._postponed: dict[tuple[nn.Module, int], list[Callable]] = {}  # from B for W

    def run(self, batches: Sequence[MicroBatch], train: bool) -> None:
        """Run the micro-batches forward and, in training, leave the summed gradients in shares."""
        pp, virtual = self.pp, len(self.chunks)
        self._last_micro = len(batches) - 1
        for event in _program(self.schedule, pp.size, len(batches), virtual, pp.rank, train):
            if isinstance(event, _Transfer):
                self._transfer(event)
            elif event.kind == "F":
                self._forward(event, batches[event.micro], train)
            elif event.kind == "B":
                self._backward(event, batches[event.micro])
            else:
                for layer in reversed(self.chunks[event.chunk]):
                    self._weight_grads(layer, event.micro)
        self._wait_for_send()
        if train:
            self.data_parallel.finish_sums()

    def _forward(self, action: Action, batch: MicroBatch, train: bool) -> None:
        x = self._collect(action)
        for layer in self.chunks[action.chunk]:
            self.data_parallel.before_forward(layer)
            x = None if x is None else x.detach().requires_grad_(train)
            # Recomputation (Chen et al. 2016) keeps only x now, and runs the layer again later.
            with torch.set_grad_enabled(train and not self.recompute):
                outputs = layer(x, batch)
            if train:
                self._saved[layer, action.micro] = x, None if self.recompute else outputs
            x = outputs[0]
        if x is not None:
            self._mail[action._replace(chunk=action.chunk + 1)] = x.detach(), _done

    def _backward(self, action: Action, batch: MicroBatch) -> None:
        grad = self._collect(action)
        for layer in reversed(self.chunks[action.chunk]):
            x, outputs = self._saved.pop((layer, action.micro))
            y, loss = outputs or layer(x, batch)
            # The gradient of y . grad with respect to y is grad, which is the chain rule's next
            # link. A balance loss joins in right here, on whichever stage it arose.
            objective: Any = 0.0 if grad is None else torch.dot(y.flatten(), grad.flatten())
            (objective if loss is None else objective + loss).backward()
            grad = None if x is None else x.grad
            self._postponed[layer, action.micro], batch.weight_grads = batch.weight_grads, []
            if self.schedule != "zero-bubble":
                self._weight_grads(layer, action.micro)
        if grad is not None:
            self._mail[action._replace(chunk=action.chunk - 1)] = grad, _done

    @torch.no_grad()
    def _weight_grads(self, layer: nn.Module, micro: int) -> None:
        for add_weight_grad in self._postponed.pop((layer, micro)):
            add_weight_grad()
        if micro == self._last_micro:
            self.data_parallel.after_last_backward(layer)

    def _transfer(self, transfer: _Transfer) -> None:
        work: Any
        if transfer.source == self.pp.rank:
            self._wait_for_send()  # one in flight at a time, so that sent tensors are freed
            x = self._mail.pop(transfer.needed_by)[0].contiguous()
            work = dist.isend(x, group=self.pp.handle, group_dst=transfer.target)
            self._sent = work.wait
        else:
            x = self.new_activation()
            work = dist.irecv(x, group=self.pp.handle, group_src=transfer.source)
            self._mail[transfer.needed_by] = x, work.wait

    def _wait_for_send(self) -> None:
        sent, self._sent = self._sent, _done
        sent()

    def _collect(self, action: Action) -> Tensor | None:
        """The action's input, once it is here. Those at the two ends of the model have none."""
        if _waits_for(action, self.pp.size * len(self.chunks)) is None:
            return None
        x, arrived = self._mail.pop(action)
        arrived()
        return x
