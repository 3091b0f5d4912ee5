"""The cases of what happens inside a layer. Each rank also works out the whole, in plain torch."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import model
import parallel
from parallel import Group
from tools.exercise._judging import (
    Wrong,
    backward,
    budget,
    budget_of_bytes,
    case,
    expect,
    expect_all_waited,
    expect_calls_in,
    expect_shape,
    leaf,
    randn,
    state,
    trying,
)


def _my_part(x: Tensor, me: Group, dim: int) -> Tensor:
    return x.chunk(me.size, dim)[me.rank]


def _expect_traffic(me: Group, most: float, advice: str) -> None:
    expect_calls_in(me)
    budget_of_bytes(most, advice)


# --- Collectives ---------------------------------------------------------------------------------


def _try_collective(me: Group, name: str) -> None:
    for shape, dim in ((1,), 0), ((2, 3), 0), ((2, 3), -1), ((2, 3, 4), -2), ((2, 3, 4), 2):
        parts = randn(me.size, *shape, seed=1)  # one for each rank
        wholes = randn(me.size, *torch.cat([*parts], dim).shape, seed=2)
        if shape == (1,):  # numbers that one can add in one's head
            parts[:, 0] = 1 + torch.arange(me.size)
            wholes[:] = 10 + 10 * torch.arange(me.size**2).view_as(wholes)
        joined = torch.cat([*parts], dim)
        summed = _my_part(wholes.sum(0), me, dim)
        # Each of the two is the other's backward pass.
        gather, scatter = (parts, joined), (wholes, summed)
        xs, y = gather if name == "all_gather" else scatter
        dys, dx = scatter if name == "all_gather" else gather

        given = f"x is {xs.tolist()} by rank, and the result's gradient {dys.tolist()}"
        trying(f"{name} along dim {dim}: {given if shape == (1,) else f'x is {xs[0].shape}'}.")
        x = leaf(xs[me.rank])
        got = getattr(parallel, name)(x, me, dim)
        expect("The result", got, y)
        expect("x, after the call,", x, xs[me.rank], "Leave the input as it is.")
        backward(got, dys[me.rank])
        advice = "It has to get something from every rank that x has reached."
        expect("The gradient of x", x.grad, dx, advice)
        advice = "An all-reduce moves twice what a reduce-scatter does."
        _expect_traffic(me, 2 * (me.size - 1) * parts[0].nbytes, advice)


@case("collectives", 1, 3)
def check_all_gather(me: Group) -> None:
    _try_collective(me, "all_gather")


@case("collectives", 1, 3)
def check_reduce_scatter(me: Group) -> None:
    _try_collective(me, "reduce_scatter")


# --- Tensor parallelism --------------------------------------------------------------------------


def _feed_forward(me: Group, matrices: Tensor) -> model.FeedForward:
    """With this rank's rows of the three matrices."""
    _, hidden, width = matrices.shape
    cfg = model.ModelConfig(1, 1, 1, 1, width, hidden)
    setup = model.Setup(cfg, me.size, parallel.Mesh(tp=me), torch.float64, torch.float64, 0, 0)
    layer = model.FeedForward(setup, "ffn")
    for param, whole in zip(layer.parameters(), matrices, strict=True):
        param.data.copy_(_my_part(whole, me, 0))
    return layer


def _swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down


@case("feed_forward", 2)
def check_the_pieces(me: Group) -> None:
    trying("Each piece on its own, with D = 2 and three hidden units on each rank.")
    layer = _feed_forward(me, randn(3, 6, 2))
    x = randn(1, 4, 2, seed=1)
    gate, up = randn(2, 1, 4, 3, seed=2)
    expect("column_linear(x, gate)", parallel.column_linear(x, layer.gate), x @ layer.gate.T)
    expect("row_linear(hidden, down)", parallel.row_linear(up, layer.down), up @ layer.down)
    expect("activation(gate, up)", layer.activation(gate, up), F.silu(gate) * up)
    got = model.SwiGLU.forward(layer, x)
    if state.calls:
        raise Wrong("SwiGLU.forward talks to other ranks. Leave that to FeedForward.forward.")
    expect("The result of SwiGLU.forward", got, _swiglu(x, *layer.parameters()))


@case("feed_forward", 1, 2, 3)
def check_the_layer(me: Group) -> None:
    for shape in (1, me.size, 2), (2, 4 * me.size, 6):
        x = leaf(randn(*shape))
        matrices = leaf(randn(3, 16 * me.size, shape[2], seed=1))
        dy = randn(*shape, seed=2)
        y = _swiglu(x, *matrices)
        backward(y, dy)

        trying(f"(B, T, D) is {shape}, and H is {16 * me.size}.")
        layer = _feed_forward(me, matrices.detach())
        my_x = leaf(_my_part(x, me, 1))
        got = layer(my_x, None)
        advice = "Each rank has only its hidden units' term of the output."
        expect("The output", got, _my_part(y, me, 1), advice)
        backward(got, _my_part(dy, me, 1))
        expect("The gradient of x", my_x.grad, _my_part(x.grad, me, 1))
        for (name, param), grad in zip(layer.named_parameters(), matrices.grad, strict=True):
            expect(f"The gradient of {name}", param.grad, _my_part(grad, me, 0))
        advice = "Only the (B, T, D) input and output have to travel, once each in each pass."
        _expect_traffic(me, 4 * (me.size - 1) * my_x.nbytes, advice)


def _stats(logits: Tensor, targets: Tensor) -> Tensor:
    is_target = torch.arange(logits.shape[-1]) == targets[..., None]
    return torch.stack([logits.logsumexp(-1), (logits * is_target).sum(-1)])


@case("vocab_loss", 1)
def check_softmax_stats(_: Group) -> None:
    targets = torch.tensor([[0, 2, 3, -1]])
    for scale, advice in (1, ""), (1000, "Is exp() taken of large numbers?"):
        trying(f"There are 3 logits near {scale}, and the targets are {targets.tolist()}.")
        logits = scale * randn(1, 4, 3)
        got = parallel.softmax_stats(logits, targets)
        wanted = _stats(logits, targets)
        expect_shape("The result", got, wanted.shape, "The logits stay where they are.")
        expect("The logsumexp", got[0], wanted[0], advice)
        expect("The target's logit", got[1], wanted[1], "It is 0 if another part has the target.")


@case("vocab_loss", 1)
def check_merge_stats(_: Group) -> None:
    targets = torch.tensor([[0, 5, 3, 2]])
    for scale in 1, 1000:
        trying(f"The statistics of three parts of the vocabulary, whose logits are near {scale}.")
        logits = scale * randn(1, 4, 6)
        parts = [_stats(logits[..., at : at + 2], targets - at) for at in (0, 2, 4)]
        expect("The result", parallel.merge_stats(torch.stack(parts)), _stats(logits, targets))


@case("vocab_loss", 1, 2, 3)
def check_the_loss(me: Group) -> None:
    for batch, vocab, scale in (1, 7, 1), (2, 101, 1), (2, 101, 1000):
        logits = leaf(scale * randn(batch, 6, vocab))
        targets = (torch.arange(6 * batch).view(batch, 6) * 37 - 1) % vocab
        dy = randn(batch, 6, seed=1)
        losses = F.cross_entropy(logits.mT, targets, reduction="none")
        backward(losses, dy)

        rows = me.span(vocab)
        trying(f"This rank has {rows} of {vocab} tokens, and the logits are near {scale}.")
        mine = leaf(logits[..., rows])
        stats = parallel.softmax_stats(mine, targets - rows.start)
        got = parallel.vocab_parallel_stats(stats, me)
        expect("The result of vocab_parallel_stats", got, _my_part(_stats(logits, targets), me, 2))
        backward(got[0] - got[1], _my_part(dy, me, 1))
        expect("The gradient of my logits", mine.grad, logits.grad[..., rows])
        _expect_traffic(me, 8 * (me.size - 1) * losses.nbytes, "Two numbers a token are enough.")


# --- Experts -------------------------------------------------------------------------------------


def _checked_run(experts: list[Callable], tokens: Tensor, counts: list[list[int]]) -> Tensor:
    if sum(map(sum, counts)) != len(tokens):
        raise Wrong(f"`run` gets {len(tokens)} rows, and the counts {counts}. Count what arrived.")
    return parallel.run_experts(experts, tokens, counts)


def _misrouted(me: Group, seen: dict[int, list[float]], x: Tensor, chosen: Tensor) -> str:
    """Names an expert, on any rank, that has run on other tokens than those that chose it."""
    problem = ""
    for number, names in seen.items():
        wanted = x[(chosen == number).any(-1)][:, 0].tolist()
        if sorted(names) != wanted:
            problem = (
                f"Expert {number} should run on the tokens {wanted[:8]}, and ran on {names[:8]}. "
                "Here 1.25 is token 25 of rank 1.\nAre the rows sorted by expert when they leave?"
            )
    problems = [""] * me.size
    dist.all_gather_object(problems, problem)
    return max(problems)


def _visit(me: Group, chosen: Tensor, gates: Tensor, advice: str) -> int:
    """`chosen` and `gates` are (ranks, N, k), and each rank has two experts. Returns the number of
    rows that mine have computed."""
    x = randn(*chosen.shape[:2], 32)
    x[..., 0] = torch.arange(me.size)[:, None] + torch.arange(x.shape[1]).double() / 100  # names
    x, gates = leaf(x), leaf(gates)
    weights = leaf(randn(2 * me.size, 32, 32, seed=2) / 6)
    results = torch.einsum("rnd,rnkde->rnke", x, weights[chosen]).tanh()
    y = (gates[..., None] * results).sum(2)
    dy = randn(*y.shape, seed=3)
    backward(y, dy)

    my_x = leaf(x[me.rank])
    my_gates = leaf(gates[me.rank])
    my_weights = leaf(_my_part(weights, me, 0))
    seen: dict[int, list[float]] = {number: [] for number in me.span(len(weights))}

    def expert(number: int, rows: Tensor) -> Tensor:
        seen[number] += rows[:, 0].tolist()
        return (rows @ my_weights[number % 2]).tanh()

    experts = [functools.partial(expert, number) for number in seen]
    try:
        got = parallel.visit_experts(my_x, chosen[me.rank], my_gates, experts, me, _checked_run)
    except RuntimeError:
        expect_all_waited(  # a call that torch has refused stays open
            "An all_to_all's `send` does not add up to the rows of its x. The arguments are "
            "`receive` and then `send`, and on the way back the two change places."
        )
        raise
    if (gates == 1).all():  # or the answer may have multiplied the tokens' names by them
        advice = _misrouted(me, seen, x, chosen) or advice
    expect("The result", got, y[me.rank], advice)
    backward(got, dy[me.rank])
    advice = "Was it detached, or turned into a list, on the way?"
    expect("The gradient of x", my_x.grad, x.grad[me.rank], advice)
    if gates.std() > 0:  # with equal gates, other mistakes would show here first
        expect("The gradient of the gates", my_gates.grad, gates.grad[me.rank], advice)
    grad = torch.zeros_like(my_weights) if my_weights.grad is None else my_weights.grad
    expect("The gradient of my experts", grad, _my_part(weights.grad, me, 0), advice)
    return sum(map(len, seen.values()))


def _choices(me: Group, n_tokens: int, k: int, n_expert: int) -> Tensor:
    chosen = randn(me.size, n_tokens, n_expert, seed=5).topk(k).indices
    trying(f"The ranks' tokens choose {chosen.tolist()}.")
    return chosen


@case("experts", 1, 2)
def check_routing(me: Group) -> None:
    """With gates of 1, so that each mistake shows on its own."""
    order = "The experts got the right tokens. Are their results put back in the tokens' order?"
    for k, advice in (1, order), (2, "A token's row is the sum of the results of all its choices."):
        chosen = _choices(me, 5, k, 2 * me.size)
        _visit(me, chosen, torch.ones_like(chosen).double(), advice)


@case("experts", 2)
def check_gates(me: Group) -> None:
    chosen = _choices(me, 3, 2, 4)
    halves = torch.full_like(chosen, 0.5, dtype=torch.float64)
    _visit(me, chosen, halves, "All gates are 0.5 here. A result is multiplied by its gate, once.")
    _visit(me, chosen, randn(*chosen.shape), "A result has got the gate of another choice.")


@case("experts", 3)
def check_ranks_without_tokens(me: Group) -> None:
    chosen = _choices(me, 3, 2, n_expert=2)
    state.trial += " Only rank 0 gets any, and all still make every call."
    _visit(me, chosen, randn(*chosen.shape), "")


@case("experts", 3)
def check_work_and_traffic(me: Group) -> None:
    chosen = _choices(me, 40, 2, 6)
    trying("Each rank has 40 tokens, and each of those chooses 2 of 6 experts.")
    n_computed = _visit(me, chosen, randn(*chosen.shape), "")
    goes_to_me = chosen // 2 == me.rank
    advice = "An expert runs only on the tokens that chose it."
    budget("rows that a rank's experts compute", n_computed, int(goes_to_me.sum()), advice)
    n_staying = int(goes_to_me[me.rank].sum())
    n_travelling = (80 - n_staying) + (int(goes_to_me.sum()) - n_staying)
    most = 2.4 * n_travelling * 32 * 8 + 400  # twice, with room for their gates and the counts
    _expect_traffic(me, most, "Send a token only to the experts that it chose.")


# --- Context parallelism -------------------------------------------------------------------------


class _Matmuls(TorchDispatchMode):
    """Counts the multiplications of all matrix products, whoever asks for them."""

    multiplications = 0
    _NAMES = "mm", "bmm", "addmm", "baddbmm", "mv", "dot"
    _OPERATORS = tuple(getattr(torch.ops.aten, name).default for name in _NAMES)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, for seconds

    def __torch_dispatch__(
        self, operator: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator in self._OPERATORS:
            self.multiplications += result.numel() * args[-2].shape[-1]
        return result


def _positions(length: int, rank: int, size: int) -> list[int]:
    return list(chain(*parallel.zigzag(length, Group("cp", rank, size))))


@case("context", 1)
def check_zigzag(_: Group) -> None:
    for size, length in (1, 2), (2, 4), (4, 8), (3, 24):
        trying(f"A sequence of {length} positions, on {size} rank(s).")
        held = [_positions(length, rank, size) for rank in range(size)]
        if sorted(chain(*held)) != list(range(length)) or len(set(map(len, held))) > 1:
            raise Wrong(f"The ranks hold {held}, and should have each position once, equally many.")
        keys = [sum(positions) + len(positions) for positions in held]
        advice = f"The ranks hold {held}, so their queries see {keys} keys. All wait for the last."
        budget("keys that the busiest rank's queries see", max(keys), sum(keys) / size, advice)


@case("context", 1, 2, 3)
def check_attention(me: Group) -> None:
    for length in 2 * me.size, 8 * me.size:
        trying(f"A sequence of {length} positions, with 4 heads of queries and 2 of keys.")
        wholes = [leaf(randn(2, heads, length, 4, seed=i)) for i, heads in enumerate((4, 2, 2))]
        q, k, v = wholes
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        dy = randn(*y.shape, seed=3)
        backward(y, dy)

        at = _positions(length, me.rank, me.size)
        q, k, v = (leaf(whole[:, :, at]) for whole in wholes)
        with sdpa_kernel(SDPBackend.MATH), _Matmuls() as matmuls:  # so attention is two matmuls
            got = parallel.context_parallel_attention(q, k, v, me, model.causal_attention)
        expect_shape("The result", got, q.shape)
        for place, position in enumerate(at):
            advice = f"It has to see the keys of positions 0 to {position}, and no others."
            expect(f"The result at {position}", got[:, :, place], y[:, :, position], advice)
        backward(got, dy[:, :, at])
        for name, part, whole in zip("qkv", (q, k, v), wholes, strict=True):
            expect(f"The gradient of {name}", part.grad, whole.grad[:, :, at])

        pairs = matmuls.multiplications / (2 * q[:, :, 0].numel())
        if not pairs:
            raise Wrong("The checker saw no matmul, so it cannot count the work: use `attend`.")
        advice = "Compute the attention of this rank's queries only."
        budget("query-key pairs that a rank computes", pairs, len(at) * length, advice)
        _expect_traffic(
            me, 4 * (me.size - 1) * k.nbytes, "Send k and v alone, with their own heads."
        )
