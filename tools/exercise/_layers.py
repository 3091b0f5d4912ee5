"""The checks of what happens inside a layer. Each rank also works out the whole, in plain torch."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import model
import parallel
from parallel import Group
from tools.exercise._judging import Wrong, backward, budget, expect, leaf, random, state, trying

_SENT = "bytes that a rank sends, forward and backward"


def check_collectives(me: Group) -> Iterator[str]:
    n, mirror = me.size, "It has to get something from every rank that x has reached."
    for shape, dim in ((1,), 0), ((2, 3), 0), ((2, 3, 4), -2), ((2, 3, 4), 2):
        long = tuple(size * (n if axis == dim % 3 else 1) for axis, size in enumerate(shape))
        parts, wholes = random(n, *shape, seed=1), random(n, *long, seed=2)
        if shape == (1,):  # numbers that one can add in one's head
            parts[:, 0], wholes[:] = 1 + torch.arange(n), 10 + 10 * torch.arange(n * n).view(n, n)
        joined, summed = torch.cat([*parts], dim), wholes.sum(0).chunk(n, dim)[me.rank]
        ways = ("all_gather", parts, joined, wholes, summed), ("reduce_scatter", wholes, summed)
        for name, xs, wanted, dys, dx in ways[0], (*ways[1], parts, joined):
            given = f"x is {xs.tolist()} by rank, and the result's gradient {dys.tolist()}"
            trying(f"{name} along dim {dim}: {given if shape == (1,) else f'x is {xs[0].shape}'}.")
            y = getattr(parallel, name)(x := leaf(xs[me.rank]), me, dim)
            expect("The result", y, wanted)
            expect("x, after the call,", x, xs[me.rank], "Leave the input as it is.")
            backward(y, dys[me.rank])
            expect("The gradient of x", x.grad, dx, mirror)
            advice = "An all-reduce moves twice what a reduce-scatter does."
            line = budget(_SENT, state.sent(), 2 * (n - 1) * parts[0].nbytes, advice)
            # The backward pass of a linear map A is its adjoint: <A x, dy> = <x, A' dy>.
            sides = torch.stack([(y * dys[me.rank]).sum(), (x * x.grad).sum()]).detach()
            expect("<x, dx>, summed over the ranks,", me.all_reduce(sides)[1], sides[0])
    yield f"the adjoint identity: <A x, dy> = <x, dx> = {sides[0]:.6f} on {n} ranks"
    yield line


def check_feed_forward(me: Group) -> Iterator[str]:
    for batch, length, width in (1, me.size, 2), (2, 4 * me.size, 6):
        cfg = model.ModelConfig(1, 1, 1, 1, width, hidden := 16 * me.size)
        setup = model.Setup(cfg, length, parallel.Mesh(tp=me), torch.float64, torch.float64, 0, 0)
        layer, x = model.FeedForward(setup, "ffn"), leaf(random(batch, length, width))
        whole = {x: leaf(random(hidden, width, seed=ord(x[0]))) for x in ("gate", "up", "down")}
        for name in whole:
            getattr(layer, name).data.copy_(whole[name].chunk(me.size)[me.rank])
        y = (F.silu(x @ whole["gate"].T) * (x @ whole["up"].T)) @ whole["down"]
        backward(y, dy := random(*y.shape, seed=9))

        def mine(x: Any, dim: int = 1) -> Tensor:
            return x.chunk(me.size, dim)[me.rank]

        trying(f"B is {batch}, T is {length}, D is {width} and H is {hidden}.")
        advice = "Each rank has only its hidden units' term of the output." * (me.size > 1)
        expect("The output", got := layer(my_x := leaf(mine(x)), None), mine(y), advice)
        backward(got, mine(dy))
        expect("The gradient of x", my_x.grad, mine(x.grad))
        for name in whole:
            expect(f"The gradient of {name}", getattr(layer, name).grad, mine(whole[name].grad, 0))
        advice = "Only the (B, T, D) input and output have to travel, once each in each pass."
        yield budget(_SENT, state.sent(), 4 * (me.size - 1) * my_x.nbytes, advice)


def check_vocab_loss(me: Group) -> Iterator[str]:
    cases = (1, me.size, 2 * me.size + 1, 1), (2, 6, 101, 1), (2, 6, 101, 1000)
    for batch, length, vocab, scale in cases:
        logits, rows = leaf(scale * random(batch, length, vocab)), me.span(vocab)
        targets = torch.arange(batch * length).view(batch, length) * 37 % vocab
        targets[-1, -1] = vocab - 1
        losses = F.cross_entropy(logits.mT, targets, reduction="none")
        backward(losses, dy := random(batch, length, seed=1))
        given = f"the targets are {targets.tolist()}" if batch == 1 else f"logits are near {scale}"
        trying(f"This rank has tokens {rows.start} to {rows.stop - 1} of {vocab}, and {given}.")
        mine = leaf(logits[..., rows.start : rows.stop])
        stats = parallel.softmax_stats(mine, targets - rows.start)
        if getattr(stats, "shape", None) == (2, batch, length):
            of_target = (mine * (torch.tensor(rows) == targets[..., None])).sum(-1)
            advice = "Is exp() taken of large numbers?" * (scale > 1)
            expect("The logsumexp of softmax_stats", stats[0], mine.logsumexp(-1), advice)
            expect("The target's logit of softmax_stats", stats[1], of_target)
        logsumexp, target_logit = parallel.vocab_parallel_stats(stats, me)
        wanted, my_dy = (x.chunk(me.size, dim=1)[me.rank] for x in (losses, dy))
        expect("The loss from vocab_parallel_stats", logsumexp - target_logit, wanted)
        backward(logsumexp - target_logit, my_dy)
        expect("The gradient of my logits", mine.grad, logits.grad[..., rows.start : rows.stop])
        advice = "Two numbers for each token are enough. The logits stay where they are."
        yield budget(_SENT, state.sent(), 8 * (me.size - 1) * losses.nbytes, advice)

    trying("The statistics of two halves of the vocabulary, merged.")
    halves = [parallel.softmax_stats(logits[..., at : at + 60], targets - at) for at in (0, 60)]
    wanted = torch.stack([logits.logsumexp(-1), logits.logsumexp(-1) - losses])
    if me.size == 3:  # last of all
        expect("The result of merge_stats", parallel.merge_stats(torch.stack(halves)), wanted)


def check_experts(me: Group) -> Iterator[str]:
    n_expert = 2 * me.size  # two on each rank
    for n, k, among in (1, 1, 0), (3, 1, 0), (3, 2, 0), (40, 2, 0), (3, 2, 2):
        remark = " Only rank 0 gets any, and all still make every call." * bool(among)
        scores = random(me.size, n, among or n_expert, seed=n)
        chosen, gates = scores.topk(k).indices, leaf(random(me.size, n, k, seed=1).sigmoid())
        x, weights = leaf(random(me.size, n, 32)), leaf(random(n_expert, 32, 32, seed=2) / 6)
        y = torch.zeros_like(x)
        for rank, token, choice in itertools.product(range(me.size), range(n), range(k)):
            result = (x[rank, token] @ weights[chosen[rank, token, choice]]).tanh()
            y[rank, token] += gates[rank, token, choice] * result
        backward(y, dy := random(*y.shape, seed=3))

        mine, run = slice(2 * me.rank, 2 * me.rank + 2), parallel.run_experts
        my_x, my_gates = leaf(x[me.rank]), leaf(gates[me.rank])
        my_weights = leaf(weights[mine])
        experts = [functools.partial(lambda w, x: (x @ w).tanh(), w) for w in my_weights]
        trying(f"The ranks' tokens choose {chosen.tolist()}.{remark}" if n < 4 else f"{n} tokens.")
        got = parallel.visit_experts(my_x, chosen[me.rank], my_gates, experts, me, run)
        advice = "Row i is the sum of gate x expert(token i) over that token's choices."
        expect("The result", got, y[me.rank], advice)
        backward(got, dy[me.rank])
        pairs = ("x", my_x, x, me.rank), ("the gates", my_gates, gates, me.rank)
        for name, part, whole, place in *pairs, ("my experts", my_weights, weights, mine):
            grad = torch.zeros_like(part) if part.grad is None else part.grad
            expect(f"The gradient of {name}", grad, whole.grad[place])
        is_mine, is_here = torch.arange(me.size).view(-1, 1, 1) == me.rank, chosen // 2 == me.rank
        most = 2.4 * int((is_mine != is_here).sum()) * x[0, 0].nbytes + 200 * (me.size - 1)
        line = budget(_SENT, state.sent(), most, "Send a token only to the experts that it chose.")
        yield from [line] * (n > 4)


def check_context(me: Group) -> Iterator[str]:
    for length in 2 * me.size, 8 * me.size:
        trying(f"A sequence of {length} positions.")
        groups = (Group("cp", rank, me.size) for rank in range(me.size))
        held = [[*itertools.chain(*parallel.zigzag(length, group))] for group in groups]
        if sorted(itertools.chain(*held)) != [*range(length)] or len({*map(len, held)}) > 1:
            raise Wrong(f"The ranks hold {held}, and should have each position once, equally many.")
        at, work = held[me.rank], [sum(position + 1 for position in its) for its in held]
        advice = f"The ranks hold {held}, so their queries see {work} keys. All wait for the last."
        yield budget("query-key pairs on the busiest rank", max(work), sum(work) / me.size, advice)

        q, k, v = (leaf(random(2, heads, length, 4, seed=i)) for i, heads in enumerate((2, 1, 1)))
        hidden = torch.ones(length, length).triu(1).bool()
        y = (q @ k.mT / 2).masked_fill(hidden, -torch.inf).softmax(-1) @ v
        backward(y, dy := random(*y.shape, seed=3))
        my_q, my_k, my_v = mine = [leaf(x[:, :, at]) for x in (q, k, v)]
        got = parallel.context_parallel_attention(my_q, my_k, my_v, me, model.causal_attention)
        if getattr(got, "shape", None) != y[:, :, at].shape:
            expect("The result", got, y[:, :, at])
        for place, position in enumerate(at):
            advice = f"It has to see the keys of positions 0 to {position}, and no others."
            expect(f"The result at {position}", got[:, :, place], y[:, :, position], advice)
        backward(got, dy[:, :, at])
        for name, part, whole in zip("qkv", mine, (q, k, v), strict=True):
            expect(f"The gradient of {name}", part.grad, whole.grad[:, :, at])
        most = 4 * (me.size - 1) * mine[1].nbytes
        yield budget(_SENT, state.sent(), most, "Send k and v alone, with their own heads.")
