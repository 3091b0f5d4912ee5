"""The checks of what replicas do together: the loss, the mesh and data parallelism."""

import contextlib
import itertools
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import checkpoint
import parallel
from parallel import Group
from tools._common import tensor_counter
from tools.exercise._judging import Wrong, budget, expect, state, trying
from tools.exercise._steps import expect_gradients, new_trainer, plain_step


def _number(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64)


def check_loss(me: Group) -> Iterator[str]:
    trainer = new_trainer({1: "", 3: "--global-batch-size 8", 4: "--pp 2"}[me.size])
    (loss, grads), size = plain_step(trainer), trainer.cfg.global_batch_size
    everything = trainer.loader.training(torch.arange(size).numpy())
    mine = trainer._my_sequences(size)
    counts = trainer._count(trainer.loader.training(mine % size), mine < size, size)
    wanted = torch.stack([everything.scored.sum(), (everything.windows[:, :-1] >= 0).sum()])
    own = everything.scored[mine[mine < size]].sum(1).tolist()
    advice = f"This rank's own sequences have {own} scored tokens. Each sequence counts once."
    expect("The result of _count", torch.as_tensor(counts), wanted, advice)

    case, windows = state.case, torch.tensor([[1, 2, 3, 4, 5, 6, -1, -1, -1]])
    for scored, weight, total in (True, 1.0, 21 / 10), (False, 0.5, 21 / 30):
        given = "values 1 to 6 and two of padding; the batch has 10 scored tokens, and 30 in all"
        trying(f"add_loss with scored={scored}: {given}.")
        batch = trainer.model.batch(windows, windows[:, 1:] >= 0)
        batch.per_target, batch.per_position = 1 / 10, 1 / 30
        values = torch.arange(1.0, 9).double()[None]
        batch.add_loss("x", values * batch.real if scored else values, weight, scored=scored)
        if [(entry[0], entry[2]) for entry in batch.entries] != [("x", weight)]:
            raise Wrong(f"Expected one report('x', part, {weight}), and got {batch.entries}.")
        advice = "It is this micro-batch's part of the global batch's mean, and no mean of its own."
        expect("The reported part", batch.entries[0][1], _number(total), advice)

    trying(case)
    expect("The loss", _number(trainer.step()["loss"]), loss)
    expect_gradients(trainer, grads)
    yield f"the loss: {loss:.6f} on {me.size} ranks, as of one large batch, with its gradients"


_MESHES: list[tuple[int, dict[str, int], dict[str, str]]] = [  # each word is a group's ranks
    (4, {"tp": 2}, dict(tp="01 23", dp="02 13", pp="0 1 2 3", cp="0 1 2 3", world="0123")),
    (4, {"pp": 2}, dict(dp="01 23", pp="02 13", ep="0 1 2 3", etp="0 1 2 3")),
    (6, {"cp": 3, "ep": 2}, dict(cp="012 345", dp="03 14 25", ep="01 23 45")),
    (8, {"tp": 2, "cp": 2}, dict(tp="01 23 45 67", cp="02 13 46 57", dp="04 15 26 37")),
    (8, {"pp": 2, "ep": 2, "etp": 2}, dict(ep="0123 4567", etp="01 23 45 67", pp="04 15 26 37")),
]


def check_mesh(me: Group) -> Iterator[str]:
    for world, sizes, axes in _MESHES if me.size == 1 else []:
        trying(f"{world} ranks, with {', '.join(f'{name} {sizes[name]}' for name in sizes)}.")
        cfg = types.SimpleNamespace(**dict(tp=1, cp=1, pp=1, ep=1, etp=1) | sizes)
        for name, words in axes.items():
            wanted = [[*map(int, word)] for word in words.split()]
            grid = parallel.lay_out(cfg, world)[name]
            if (got := sorted(grid.reshape(-1, grid.shape[-1]).tolist())) != wanted:
                raise Wrong(f"The {name} groups should be {wanted}, and are {got}.")
            if name == "tp" and grid.ndim != 4:
                raise Wrong(f"The tp grid should be (pp, dp, cp, tp), and is {[*grid.shape]}.")
            made = [mock.Mock(side_effect=list) for _ in range(world)]  # each rank's new_group
            for rank, ranks in ((rank, row) for row in wanted for rank in row):
                group = parallel.my_group(name, grid, rank, made[rank])
                right = Group(name, ranks.index(rank), len(ranks), ranks if ranks[1:] else None)
                if group != right:
                    raise Wrong(f"Rank {rank} should get {right},\nand got {group}.")
            calls = [[call.args[0] for call in its.call_args_list] for its in made]
            for other in (rank for rank in range(world) if calls[rank] != calls[0]):
                problem = f"Rank 0 makes the groups {calls[0]}, and rank {other} {calls[other]}"
                raise Wrong(f"{problem}.\ntorch needs all ranks to make all groups, in one order.")
    if me.size > 1:
        mesh = new_trainer("--tp 2").mesh
        sums = torch.cat([x.all_reduce(torch.tensor([10.0**me.rank])) for x in (mesh.tp, mesh.dp)])
        wanted_sums = torch.tensor([(11, 1100)[me.rank // 2], (101, 1010)[me.rank % 2]])
        expect("The sum of 10^rank over tp, and over dp,", sums, wanted_sums)
        yield f"groups: as listed in {len(_MESHES)} layouts, and real sums on {me.size} ranks agree"


def check_gradient_sums(me: Group) -> Iterator[str]:
    trainer = new_trainer(f"--optimizer-instances {me.size}")
    (_, grads), layers = plain_step(trainer), trainer.model.layers
    for layer in layers:  # note each backward pass among the calls and the waits
        next(layer.parameters()).register_hook(lambda _: state.events.append(("backward", None)))
    trying(f"A real step of {6 // me.size} micro-batches on each rank.")
    trainer.step()
    size = sum(bucket.grads.nbytes for bucket in trainer.data_parallel.buckets)
    advice = "Gradients add up on each rank by themselves. Sum them after the last micro-batch."
    most = 2 * size * (me.size - 1) / me.size + 1000 * (me.size > 1)  # and the loss, and some votes
    yield budget("bytes that a rank sends in a step", state.sent(), most, advice)
    expect_gradients(trainer, grads, "The loss is divided already, so the ranks' gradients add up.")

    open_calls, alone = set[int](), 0  # backward passes during which nothing travels
    events = [(phase, op) for phase, op in state.events if not op or op.axis == "dp"]
    for number, (phase, op) in enumerate(events):
        open_calls = open_calls - {id(op)} | ({id(op)} if phase == "start" else set())
        is_late = sum(later == "backward" for later, _ in events[number:]) <= len(layers)
        alone += phase == "backward" and is_late and not open_calls
    if open_calls:
        raise Wrong("The step went on while a sum was still under way: wait for all at the end.")
    if me.size > 1:
        advice = "Start a layer's sum at once, and do not wait for it until another layer has run."
        yield budget("last backward passes with no sum under way", alone, 1, advice)


def check_zero1(me: Group) -> Iterator[str]:
    for lengths, n in ([3, 5], 2), ([1, 12, 2], 3), ([2], 4), ([7, 1, 9, 30], 5):
        trying(f"Shards of {lengths} elements, for {n} sharers. Each value is its own place.")
        shares: list[list] = []
        for rank in range(n):
            replicas, half = parallel.Replicas(Group("dp", rank, n)), Group("tp", 1, 2)
            shards = [parallel.Shard("x", (2 * length,), "", half, replicas) for length in lengths]
            for shard in shards:  # each element's value is its place in the whole parameter
                shard.attach(torch.nn.Parameter(torch.zeros(shard.my_shape, dtype=torch.float64)))
            bucket = parallel.Bucket(shards, torch.float64, zero3=False)
            for whole, sign in (bucket.weights, 1), (bucket.grads, -1):
                for shard, view in bucket.views(whole).items():
                    view.copy_(sign * (shard.start + torch.arange(len(view))))
            shares.append(bucket.shares)
        for length, its in zip(lengths, zip(*shares, strict=True), strict=True):
            found = [[*range(x.start, x.start + len(x.weights))] for x in its]
            if [*itertools.chain(*found)] != [*range(length, 2 * length)]:
                problem = f"The shard is elements {length} to {2 * length - 1} of its parameter"
                raise Wrong(f"{problem}. The shares should cover it once, and have {found}.")
            for places, share in zip(found, its, strict=True):
                expect("A share's weights", share.weights, torch.tensor(places))
                expect("A share's grad, negated,", -share.grad, torch.tensor(places))
    yield "shares: they cover each shard exactly once"

    for limit in 0.01, 100, 0:
        trainer = new_trainer(f"--grad-clip {limit}" + " --optimizer-instances 2" * (me.size == 4))
        _, grads = plain_step(trainer)
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        advice = "It is the root of the sum of all ranks' terms. Each square belongs in one term."
        expect("The gradient's norm", _number(trainer.step()["grad_norm"]), norm, advice)
        factor = min(1, limit / (norm + 1e-6)) if limit else 1
        advice = f"The whole gradient's norm is {norm:.4f}, so every rank scales by {factor:.4g}."
        expect_gradients(trainer, {name: grad * factor for name, grad in grads.items()}, advice)
    yield f"the norm: {norm:.6f} on {me.size} ranks, as in one process, and so is the clipping"


def check_zero3(me: Group) -> Iterator[str]:
    trainer = new_trainer("--shard-weights --n-layer 12 --n-embd 64 --ffn-hidden 256 --seq-len 8")
    block = sum(bucket.weights.nbytes for bucket in trainer.data_parallel.buckets) / 12

    def note(layer: Any, _: Any) -> None:
        if not all(x.untyped_storage().nbytes() for x in layer.parameters()):
            raise Wrong("A layer began to run while its weights had no memory: gather them again.")
        if any(x.shard.bucket._pending for x in layer.parameters()):
            raise Wrong("A layer began to run while its weights were on their way.")

    @contextlib.contextmanager
    def observe(what: Any, _: Any) -> Iterator[None]:
        yield
        state.events += [("layer", None)] * isinstance(what, torch.nn.Module)

    for layer in trainer.model.layers:
        layer.register_forward_pre_hook(note)
    trainer.pipeline.observers.append(observe)
    _, grads = plain_step(trainer)
    with tensor_counter.counting("cpu") as memory:
        trainer.step()
    expect_gradients(trainer, grads, "Were the weights all there when the layer ran?")
    advice = "A layer's weights need memory only while it runs, or is the next to run."
    yield budget("the step's peak memory, in bytes", memory.peak, 13 * block, advice)
    n_layers = itertools.accumulate(phase == "layer" for phase, _ in state.events)  # so far
    gathers = zip(n_layers, state.events, strict=True)
    moments = Counter((n, id(op)) for n, (_, op) in gathers if op and op.meaning == "all_gather")
    advice = "In both passes, gather the next layer while this one runs, or keep it if it is this."
    yield budget("gathers during which no layer runs", [*moments.values()].count(2), 1, advice)

    saver = checkpoint.Checkpointer(state.folder, trainer.ranks)
    saver.emergency_save(trainer.state, trainer.boxes(once=True), {})
    weights = checkpoint.read_tensors(state.folder, "model.")
    _, grads = plain_step(trainer, {name[6:]: x for name, x in weights.items()})
    trying("A second step, after an update.")
    trainer.step()
    expect_gradients(trainer, grads, "The layers may have run with the weights of the step before.")
    most = 6 // me.size * 3 * 12 * block * (me.size - 1) / me.size + 1000
    advice = "Each micro-batch needs two gathers of each layer, and one reduce-scatter."
    yield budget("bytes that a rank sends in a step", state.sent(), most, advice)
