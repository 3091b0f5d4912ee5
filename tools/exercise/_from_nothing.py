"""The cases of the two exercises that use only torch.distributed and a plain module."""

import math
import os
import socket
import sys
import weakref
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parallel import Group, make_schedule
from tools.exercise import _solutions
from tools.exercise._judging import (
    Wrong,
    budget,
    budget_of_bytes,
    case,
    expect,
    expect_all_waited,
    randn,
    state,
    trying,
)

_WIDTH = 8
_LAYER_BYTES = 8 * (_WIDTH + 1) * _WIDTH  # a weight and a bias, in float64
_STORES: list[dist.Store] = []  # keeps rank 0's server alive


def _new_model(n_layers: int, seed: int = 0) -> nn.Sequential:
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    layers = []
    for _ in range(n_layers):
        linear = nn.Linear(_WIDTH, _WIDTH)
        nn.init.orthogonal_(linear.weight, gain=1.4)  # so that no gradient fades to nothing
        layers.append(nn.Sequential(linear, nn.Mish()))
    return nn.Sequential(*layers)


def _expect_gradients(mine: nn.Module, plain: nn.Module, advice: str) -> None:
    for name, param in reversed(list(plain.named_parameters())):
        got = mine.get_parameter(name).grad
        if param.grad is not None:
            expect(f"The gradient of {name}", got, param.grad, advice)
        elif got is not None:
            raise Wrong("A frozen parameter has got a gradient.")


# --- Data parallelism ----------------------------------------------------------------------------


def _join_again(me: Group) -> None:
    """Leave the grader's group, and let the answer join one that is prepared as torchrun does."""
    trying("join_group is called.")
    server = socket.create_server(("127.0.0.1", 0))
    ports = [0] * me.size
    dist.all_gather_object(ports, server.getsockname()[1])
    dist.destroy_process_group()
    if me.rank == 0:
        listening = server.detach()
        _STORES.append(dist.TCPStore("127.0.0.1", ports[0], None, True, master_listen_fd=listening))
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["MASTER_PORT"] = str(ports[0])
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"

    def connect(host_name: str, port: int, *args: Any, **kwargs: Any) -> dist.Store:
        if port != ports[0]:
            raise Wrong(
                f"It looks for the others at port {port}, and not at the given MASTER_PORT."
            )
        return dist.TCPStore(host_name, port, *args, **kwargs)

    with mock.patch.object(sys.modules["torch.distributed.rendezvous"], "TCPStore", connect):
        _solutions.join_group()
    if not dist.is_initialized():
        raise Wrong("It returned, and torch.distributed has no default group.")
    if (dist.get_rank(), dist.get_world_size()) != (me.rank, me.size):
        raise Wrong(f"It joined as rank {dist.get_rank()} of {dist.get_world_size()}.")


def _model_of(rank: int) -> nn.Sequential:
    model = _new_model(12, seed=rank)
    model.scale = nn.Buffer(torch.randn(2))
    model.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
    return model


@case("data_parallel", 1, 2)
def check_joining(me: Group) -> None:
    _join_again(me)


@case("data_parallel", 3)
def check_equal_weights(me: Group) -> None:
    _join_again(me)
    trying("Each rank has built the model from a seed of its own.")
    mine = _model_of(me.rank)
    _solutions.Replica(mine, 1200)
    for name, wanted in _model_of(0).state_dict().items():
        advice = "Every parameter, frozen or not, and every buffer has to become rank 0's."
        expect(f"The model's {name}", mine.state_dict()[name], wanted, advice)


def _take_steps(me: Group, steps: list[list[int]], bucket_bytes: int, advice: str) -> list[bool]:
    """A step is each rank's number of examples. Returns, for each layer's backward pass in the
    last step, whether gradients were on their way when it began."""
    mine, plain = _model_of(me.rank), _model_of(0)
    replica = _solutions.Replica(mine, bucket_bytes)
    overlaps = []

    def note(_: Tensor) -> None:
        sizes = [op.sends[me.rank] for op in state.under_way.values()]
        overlaps.append(sum(sizes) > 32)  # more than a count of examples

    for number, sizes in enumerate(steps, 1):
        trying(
            f"In step {number} the ranks have {sizes} examples, and bucket_bytes is {bucket_bytes}."
        )
        x = randn(sum(sizes), _WIDTH, seed=number)
        plain(x).square().sum(1).mean().backward()
        x = x.split(sizes)[me.rank]
        for layer in mine:
            x = layer(x)
            x.register_hook(note)
        replica.backward(x.square().sum(1))
        expect_all_waited()
        _expect_gradients(mine, plain, advice)
        mine.zero_grad()
        plain.zero_grad()
    return overlaps[-len(mine) :]


@case("data_parallel", 1, 2)
def check_even_batches(me: Group) -> None:
    _join_again(me)
    advice = "It should be that of the mean over all examples. Does each sum get into .grad?"
    for bucket_bytes in 1200, 100, 10**6:
        _take_steps(me, [[4] * me.size], bucket_bytes, advice)


@case("data_parallel", 2)
def check_later_steps(me: Group) -> None:
    _join_again(me)
    _take_steps(me, [[3, 3]] * 3, 1200, "Is anything left over from the step before?")


@case("data_parallel", 3)
def check_uneven_batches(me: Group) -> None:
    _join_again(me)
    advice = "Every example of this step weighs the same, so this is no mean of the ranks' means."
    _take_steps(me, [[1, 2, 5], [3, 0, 4]], 1200, advice)


@case("data_parallel", 2)
def check_buckets(me: Group) -> None:
    _join_again(me)
    total = 12 * _LAYER_BYTES
    for bucket_bytes in 4000, 1200:
        overlaps = _take_steps(me, [[3, 3]] * 2, bucket_bytes, "")
        budget_of_bytes(total + 100, "A gradient is summed once. Is a hook registered twice?")
        advice = "Each call has a fixed cost, so put a bucket's gradients into one tensor."
        budget("calls in a step", len(state.calls), math.ceil(total / bucket_bytes) + 2, advice)
        advice = (
            "Start a bucket's sum in a hook, once it is full, and wait after the backward pass."
        )
        most = math.ceil(bucket_bytes / _LAYER_BYTES) + 1
        budget("layers that go backward while nothing travels", overlaps.count(False), most, advice)


# --- A pipeline ----------------------------------------------------------------------------------


class _Stage(nn.Module):
    """Some layers, which note their passes, and how many of their activations are kept."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        self.passes: list[tuple[str, int]] = []
        self.inputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.outputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.most_alive = 0

    def forward(self, x: Tensor) -> Tensor:
        micro = sum(kind == "F" for kind, _ in self.passes)
        self.passes.append(("F", micro))
        y = self.layers(x)
        y.register_hook(lambda _: self.passes.append(("B", micro)))
        self.inputs.add(x.untyped_storage())
        self.outputs.add(y.untyped_storage())
        self.most_alive = max(self.most_alive, len(self.inputs), len(self.outputs))
        return y


def _as_text(actions: list[tuple[str, int]]) -> str:
    return " ".join(f"{kind}{micro}" for kind, micro in actions)


def _list_of(schedule: str, me: Group, n_micro: int) -> list[tuple[str, int]]:
    return [(x.kind, x.micro) for x in make_schedule(schedule, me.size, n_micro)[me.rank]]


def _run_stage(me: Group, actions: list[tuple[str, int]]) -> _Stage:
    trying(f"Its actions are {_as_text(actions)}.")
    n_micro, shape = len(actions) // 2, (16, _WIDTH)
    inputs, targets = randn(2, n_micro, *shape)
    plain = _new_model(me.size)
    (plain(inputs) - targets).square().sum().backward()

    def input_of(micro: int) -> Tensor:
        if me.rank > 0:
            raise Wrong("Only the first stage has the data, and may call input_of.")
        return inputs[micro].clone()

    def loss_of(y: Tensor, micro: int) -> Tensor:
        if me.rank < me.size - 1:
            raise Wrong("Only the last stage has the targets, and may call loss_of.")
        return (y - targets[micro]).square().sum()

    stage = _Stage(_new_model(me.size)[me.rank])
    _solutions.run_stage(stage, list(actions), shape, input_of, loss_of)
    expect_all_waited()
    if stage.passes != actions:
        raise Wrong(f"It ran {_as_text(stage.passes)}.")
    advice = (
        "A B takes the x and y of its own F, and the gradient that the next stage got for its x."
    )
    _expect_gradients(stage.layers, plain[me.rank], advice)
    n_neighbours = (me.rank > 0) + (me.rank < me.size - 1)
    advice = "Only each y has to go to the next stage, and each x's gradient to the one before."
    budget_of_bytes(n_neighbours * inputs.nbytes * 1.25, advice)
    return stage


@case("pipeline", 1, 2, 3)
def check_gpipe(me: Group) -> None:
    for n_micro in 1, 3:
        _run_stage(me, _list_of("gpipe", me, n_micro))


@case("pipeline", 3)
def check_last_in_first_out(me: Group) -> None:
    _run_stage(me, [("F", 0), ("F", 1), ("F", 2), ("B", 2), ("B", 1), ("B", 0)])


@case("pipeline", 2, 4)
def check_one_forward_one_backward(me: Group) -> None:
    for n_micro in 2, 5:
        _run_stage(me, _list_of("1f1b", me, n_micro))


@case("pipeline", 3)
def check_live_activations(me: Group) -> None:
    stage = _run_stage(me, _list_of("1f1b", me, 9))
    advice = "After its B, nothing may refer to a micro-batch's x or y: no dict, list or handle."
    budget("micro-batches alive on a stage", stage.most_alive, me.size - me.rank + 2, advice)
