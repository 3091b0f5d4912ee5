"""The cases of what replicas do together: the loss, the mesh and data parallelism."""

from itertools import chain
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

import checkpoint
import parallel
from parallel import Bucket, Group
from tools._common import tensor_counter
from tools.exercise._judging import (
    Wrong,
    budget,
    budget_of_bytes,
    case,
    expect,
    expect_all_waited,
    expect_calls_in,
    randn,
    state,
    trying,
)
from tools.exercise._steps import (
    before_each_pass,
    expect_a_right_step,
    expect_gradients,
    new_trainer,
    plain_step,
)


def _number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


# --- The loss ------------------------------------------------------------------------------------

# By the number of ranks. On 3 a replica has dummy sequences, and the others have several ranks.
_LAYOUTS = {1: "--pp 1", 2: "--tp 2", 3: "--global-batch-size 8", 4: "--pp 2"}


@case("loss", *_LAYOUTS)
def check_count(me: Group) -> None:
    trainer = new_trainer(_LAYOUTS[me.size])
    size = trainer.cfg.global_batch_size
    everything = trainer.loader.training(np.arange(size))
    wanted = torch.stack([everything.scored.sum(), (everything.windows[:, :-1] >= 0).sum()])
    mine = trainer._my_sequences(size)
    got = trainer._count(trainer.loader.training(mine % size), mine < size, size)
    own = everything.scored[mine[mine < size]].sum(1).tolist()
    advice = f"This rank's own sequences have {own} scored tokens. Each sequence counts once."
    expect("The result of _count", torch.as_tensor(got), wanted, advice)


@case("loss", 1)
def check_add_loss(_: Group) -> None:
    net = new_trainer("").model
    windows = torch.tensor([[1, 2, 3, 4, 5, 6, -1, -1, -1]])
    for scored, weight, total in (True, 1.0, 21 / 10), (False, 0.5, 21 / 30):
        trying(
            f"add_loss with scored={scored}: the values are 1 to 6, and 7 and 8 are of padding. "
            "The global batch has 10 scored tokens, and 30 in all."
        )
        batch = net.batch(windows, windows[:, 1:] >= 0)
        batch.per_target = 1 / 10
        batch.per_position = 1 / 30
        batch.add_loss("x", torch.arange(1.0, 9).double()[None], weight, scored=scored)
        if [(entry[0], entry[2]) for entry in batch.entries] != [("x", weight)]:
            raise Wrong(f"Expected one report('x', part, {weight}), and got {batch.entries}.")
        advice = "It is this micro-batch's part of the global batch's mean, and no mean of its own."
        expect("The reported part", batch.entries[0][1], _number(total), advice)


@case("loss", 3, 4)
def check_loss_step(me: Group) -> None:
    expect_a_right_step(new_trainer(_LAYOUTS[me.size]))


# --- The mesh ------------------------------------------------------------------------------------

_MESHES: list[tuple[int, dict[str, int], dict[str, str]]] = [  # each word is a group's ranks
    (4, {"tp": 2}, dict(tp="01 23", dp="02 13", pp="0 1 2 3", cp="0 1 2 3", world="0123")),
    (4, {"pp": 2}, dict(dp="01 23", pp="02 13", ep="0 1 2 3", etp="0 1 2 3")),
    (6, {"cp": 3, "ep": 2}, dict(cp="012 345", dp="03 14 25", ep="01 23 45")),
    (8, {"tp": 2, "cp": 2}, dict(tp="01 23 45 67", cp="02 13 46 57", dp="04 15 26 37")),
    (8, {"pp": 2, "ep": 2, "etp": 2}, dict(ep="0123 4567", etp="01 23 45 67", pp="04 15 26 37")),
]


@case("mesh", 1)
def check_lay_out(_: Group) -> None:
    for world, given, axes in _MESHES:
        trying(f"{world} ranks, with {given}.")
        cfg = SimpleNamespace(**dict(tp=1, cp=1, pp=1, ep=1, etp=1) | given)
        grids = parallel.lay_out(cfg, world)
        for name, words in axes.items():
            if name not in grids or grids[name].ndim < 2:
                raise Wrong(f"The dict needs a tensor of two or more dimensions under {name!r}.")
            wanted = [list(map(int, word)) for word in words.split()]
            got = sorted(grids[name].flatten(0, -2).tolist())
            if got != wanted:
                raise Wrong(f"The {name} groups should be {wanted}, and are {got}.")
        expect("The tp grid", grids["tp"], torch.arange(world).view(cfg.pp, -1, cfg.cp, cfg.tp))


@case("mesh", 1)
def check_my_group(_: Group) -> None:
    for rows in [[0, 1]], [[0], [1]], [[0, 2], [1, 3]], [[0, 1, 2], [3, 4, 5]]:
        trying(f"The grid is {[rows]}.")
        has_peers = len(rows[0]) > 1
        for ranks in rows:
            for place, rank in enumerate(ranks):
                new_group = mock.Mock(side_effect=tuple)
                got = parallel.my_group("dp", torch.tensor([rows]), rank, new_group)
                wanted = Group("dp", place, len(ranks), tuple(ranks) if has_peers else None)
                if got != wanted:
                    raise Wrong(f"Rank {rank} should get {wanted},\nand got {got}.")
                made = [call.args[0] for call in new_group.call_args_list]
                if rank == 0:
                    order = made
                if made != order or sorted(made) != (rows if has_peers else []):
                    raise Wrong(
                        f"Rank {rank} makes the groups {made}. torch needs all ranks to make all "
                        "groups, in one order, and a group of one rank needs none."
                    )


@case("mesh", 4)
def check_real_groups(me: Group) -> None:
    mesh = new_trainer("--tp 2").mesh
    for group, sums in (mesh.tp, [11, 11, 1100, 1100]), (mesh.dp, [101, 1010, 101, 1010]):
        got = group.all_reduce(_number(10**me.rank))
        expect(f"The sum of 10^rank over {group.name}", got, _number(sums[me.rank]))


# --- Summing gradients ---------------------------------------------------------------------------


def _new_bucket(lengths: list[int], replicas: parallel.Replicas, zero3: bool = False) -> Bucket:
    """Of shards of these lengths, each of which is the second half of its parameter."""
    shards = []
    for length in lengths:
        shard = parallel.Shard("x", (2 * length,), "", Group("tp", 1, 2), replicas)
        shard.attach(nn.Parameter(torch.zeros(length, dtype=torch.float64)))
        shards.append(shard)
    return Bucket(shards, torch.float64, zero3)


@case("gradient_sums", 1, 2, 3)
def check_sums(me: Group) -> None:
    trainer = new_trainer(f"--optimizer-instances {me.size}")
    _, grads = plain_step(trainer)
    trying(f"A real step of {6 // me.size} micro-batches on each rank.")
    trainer.step()
    expect_all_waited("The step went on while a sum was under way: wait for all at the end.")
    if me.size > 1:
        size = sum(bucket.grads.nbytes for bucket in trainer.data_parallel.buckets)
        most = 2 * size * (me.size - 1) / me.size + 1000  # with the loss, and some votes
        advice = "Gradients add up on each rank by themselves. Sum them after the last micro-batch."
        budget_of_bytes(most, advice)
    expect_gradients(trainer, grads, "The loss is divided already, so the ranks' gradients add up.")


@case("gradient_sums", 2)
def check_overlap(_: Group) -> None:
    trainer = new_trainer("--optimizer-instances 2")
    overlaps = []
    before_each_pass(trainer, lambda _: overlaps.append(bool(state.under_way)))
    trainer.step()
    alone = overlaps[-len(trainer.model.layers) :].count(False)
    advice = "Start a layer's sum at once, and do not wait for it until another layer has run."
    budget("last backward passes with no sum under way", alone, 1, advice)


@case("gradient_sums", 2)
def check_start_sum_over_copies(me: Group) -> None:
    trying("start_sum_over_copies is called on its own, and then the bucket's `wait`.")
    bucket = _new_bucket([2], parallel.Replicas(copies=me))
    bucket.my_grads.fill_(1 + me.rank)
    bucket.start_sum_over_copies()
    if not state.under_way:
        raise Wrong("No sum is under way when it returns. It only starts one.")
    bucket.wait()
    expect_all_waited("The bucket cannot wait for a handle that is not in its `_pending`.")
    expect_calls_in(me)
    expect("my_grads", bucket.my_grads, torch.full_like(bucket.my_grads, 3))


# --- ZeRO-1 --------------------------------------------------------------------------------------


def _numbered_shares(lengths: list[int], sharers: Group) -> list[parallel.Share]:
    """Each weight is its own place in the whole parameter, and its gradient is minus that."""
    bucket = _new_bucket(lengths, parallel.Replicas(sharers))
    for whole, sign in (bucket.weights, 1), (bucket.grads, -1):
        for shard, view in bucket.views(whole).items():
            view.copy_(sign * (shard.start + torch.arange(len(view))))
    return bucket.shares


@case("zero1", 1)
def check_shares(_: Group) -> None:
    for lengths, n in ([3, 5], 2), ([1, 12, 2], 3), ([2], 4), ([7, 1, 9, 30], 5):
        trying(f"Shards of {lengths} elements, for {n} sharers. Each value is its own place.")
        by_rank = [_numbered_shares(lengths, Group("dp", rank, n)) for rank in range(n)]
        for length, *shares in zip(lengths, *by_rank, strict=True):
            places = [range(share.start, share.start + len(share.weights)) for share in shares]
            if list(chain(*places)) != list(range(length, 2 * length)):
                raise Wrong(
                    f"The shard is elements {length} to {2 * length - 1} of its parameter. "
                    f"The shares should cover it once, and have {places}."
                )
            for its_places, share in zip(places, shares, strict=True):
                expect("A share's weights", share.weights, torch.tensor(its_places))
                expect("A share's grad, negated,", -share.grad, torch.tensor(its_places))


@case("zero1", 1)
def check_squares(_: Group) -> None:
    trying("A bucket of 8 elements, for the second of two sharers.")
    bucket = _new_bucket([3, 5], parallel.Replicas(Group("dp", 1, 2)))
    bucket.grads[0] = 9
    bucket.shares[1].grad.fill_(3)
    wanted = bucket.my_grads.square().sum()
    expect("The sum of its squares", sum(bucket.squares()), wanted, "Only `my_grads` are mine.")


@case("zero1", 1, 3, 4)
def check_clipping(me: Group) -> None:
    n_copies = 2 if me.size == 4 else 1
    for limit in 0.01, 100, 0:
        trainer = new_trainer(f"--n-layer 1 --grad-clip {limit} --optimizer-instances {n_copies}")
        _, grads = plain_step(trainer)
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        advice = "It is the root of the sum of all ranks' terms. Each square belongs in one term."
        expect("The gradient's norm", _number(trainer.step()["grad_norm"]), norm, advice)
        factor = min(1, limit / (norm + 1e-6)) if limit else 1
        advice = f"The whole gradient's norm is {norm:.4f}, so every rank scales by {factor:.4g}."
        expect_gradients(trainer, {name: grad * factor for name, grad in grads.items()}, advice)


# --- ZeRO-3 --------------------------------------------------------------------------------------


def _has_memory(x: Tensor) -> bool:
    return x.untyped_storage().nbytes() > 0


@case("zero3", 2)
def check_gather_and_release(me: Group) -> None:
    trying("A new bucket of 8 numbers in float64, which has called `release`.")
    bucket = _new_bucket([8], parallel.Replicas(me), zero3=True)
    param = bucket.shares[0].shard.param
    if _has_memory(param) or bucket.is_gathered:
        raise Wrong("Its parameter still has memory, or `is_gathered` is not False.")
    resize = torch.UntypedStorage.resize_

    def checked_resize(storage: torch.UntypedStorage, size: int) -> object:
        if size not in (0, 64):
            raise Wrong(f"`resize_` is given {size}. It counts bytes, and all rows need 64.")
        if state.under_way:
            raise Wrong("It resizes weights that are still arriving, which can crash the rank.")
        return resize(storage, size)

    for seed in 1, 2:
        trying("A bucket of 8 numbers in float64: `start_gather` twice, `wait` and `release`.")
        wanted = randn(2, 4, seed=seed)
        bucket.my_weights.copy_(wanted[me.rank])
        with mock.patch.object(torch.UntypedStorage, "resize_", checked_resize):
            bucket.start_gather()
            bucket.start_gather()
        bucket.wait()
        expect_all_waited(
            "The bucket cannot wait for a handle that is not in its `_pending`. In a step the "
            "weights would be freed while they are still arriving, and the rank would crash."
        )
        if len(state.calls) != 1 or not bucket.is_gathered:
            raise Wrong(f"Expected one gather and `is_gathered`, and saw {len(state.calls)}.")
        if not _has_memory(param):
            raise Wrong("The parameter has no memory. `self.weights` has to stay the same tensor.")
        expect("The parameter", param, wanted.flatten(), "Is my part in my row when it leaves?")
        bucket.release()


@case("zero3", 3)
def check_two_steps(me: Group) -> None:
    trainer = new_trainer("--shard-weights")

    def look(layer: nn.Module) -> None:
        if not all(map(_has_memory, layer.parameters())):
            raise Wrong("A layer began to run while its weights had no memory: gather them again.")
        if any(shard.bucket._pending for shard in parallel.shards_of(layer)):
            raise Wrong("A layer began to run while its weights were on their way.")

    before_each_pass(trainer, look)
    expect_a_right_step(trainer)
    saver = checkpoint.Checkpointer(state.folder, trainer.ranks)
    saver.emergency_save(trainer.state, trainer.boxes(once=True), {})
    saved = checkpoint.read_tensors(state.folder, "model.")
    _, grads = plain_step(trainer, {name.removeprefix("model."): x for name, x in saved.items()})
    trying("A second step, after an update.")
    trainer.step()
    expect_gradients(trainer, grads, "The layers may have run with the weights of the step before.")


@case("zero3", 2)
def check_memory_and_traffic(_: Group) -> None:
    large = "--n-layer 12 --n-embd 64 --ffn-hidden 256 --global-batch-size 8"
    trainer = new_trainer(f"--shard-weights {large}")
    model_bytes = sum(bucket.weights.nbytes for bucket in trainer.data_parallel.buckets)
    n_whole = []  # at each pass, the layers whose weights have memory
    overlapped: set[int] = set()  # the calls that have been under way during a pass

    def look(_: nn.Module) -> None:
        by_layer = trainer.data_parallel._buckets_of.values()
        n_whole.append(sum(any(_has_memory(x.weights) for x in its) for its in by_layer))
        overlapped.update(state.under_way)

    before_each_pass(trainer, look)
    with tensor_counter.counting("cpu") as memory:
        trainer.step()
    advice = "A layer's weights need memory only while it runs, or is the next to run."
    budget("layers that have memory at once", max(n_whole), 2, advice)
    budget("bytes of a step's peak memory", memory.peak, 1.1 * model_bytes, advice)
    gathers = {id(op) for op in state.calls if op.meaning == "all_gather"}
    advice = "In both passes, gather the next layer while this one runs, or keep it if it is this."
    budget("gathers during which no layer runs", len(gathers - overlapped), 1, advice)
    advice = "Each of 2 micro-batches needs two gathers of each layer, and one reduce-scatter."
    budget_of_bytes(3 * model_bytes + 1000, advice)
