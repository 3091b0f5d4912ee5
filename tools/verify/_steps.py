"""Take a real step, and copy all that can be compared afterwards."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

import checkpoint
import parallel
import train
from support.settings import Plan
from tools._common import trainers

Piece = tuple[str, int, Tensor]  # a name, the start in the flattened whole, and the values


class Kind(enum.Enum):
    """Of a tensor. In a message, the value stands before the tensor's name."""

    GRADS = "the gradient of"  # between their sum and their clipping; in backward order
    WEIGHTS = "the updated"
    BUFFERS = "the buffer"
    OPTIMIZER = "the optimizer's"


class Step(NamedTuple):
    """On one rank."""

    metrics: dict[str, float]
    tensors: dict[Kind, list[Piece]]


def new_trainer(plan: Plan, mesh: parallel.Mesh, saved: Path | None = None) -> train.Trainer:
    """One that resumes what has been `saved`, or else starts as the flags say."""
    cfg = plan.cfg
    most = (cfg.global_batch_size + 1) * cfg.seq_len  # so an evaluation's last batch has padding
    plan = plan._replace(
        cfg=dataclasses.replace(cfg, eval_tokens=min(cfg.eval_tokens or most, most))
    )
    if not saved:
        return trainers.new_trainer(plan, mesh)
    trainer = train.Trainer(*plan, mesh)
    if newest := checkpoint.find_newest(saved, trainer.ranks):
        trainer.resume(*newest)
    return trainer


def _copies(pieces: Iterable[Piece]) -> list[Piece]:
    return [(name, start, x.to("cpu", copy=True)) for name, start, x in pieces if len(x)]


def _weights(trainer: train.Trainer) -> Iterator[Piece]:
    """All that the next step would compute with, where that is exact; else this rank's shares."""
    for bucket in trainer.data_parallel.buckets:
        if bucket.zero3 or bucket.weights.dtype != bucket.my_weights.dtype:
            for share in bucket.shares:
                yield share.shard.name, share.start, share.weights
        else:
            bucket.start_gather()
            bucket.wait()
            for shard, values in bucket.views(bucket.weights).items():
                yield shard.name, shard.start, values.flatten()


def _optimizer_state(trainer: train.Trainer) -> Iterator[Piece]:
    for share in trainer.optimizer.shares:
        for box in trainer.optimizer.boxes(share, once=False):
            yield box.name, box.start, box.data


@contextlib.contextmanager
def _copying_grads(trainer: train.Trainer) -> Iterator[list[Piece]]:
    """Around a step. Afterwards the list has its gradients."""
    shares = trainer.data_parallel.shares
    grads: list[Piece] = []
    arrivals: list[str] = []  # a name for each gradient that autograd delivers

    def note(param: Tensor) -> None:
        arrivals.append(vars(param)["shard"].name)

    @contextlib.contextmanager
    def observe(what: object, _: object) -> Iterator[None]:
        if what is parallel.Phase.UPDATE:
            grads.extend(_copies((share.shard.name, share.start, share.grad) for share in shares))
        yield

    trainer.pipeline.observers.append(observe)
    with contextlib.ExitStack() as hooks:
        for share in shares:
            param = share.shard.param
            if type(param) is Parameter and param.requires_grad:
                hooks.enter_context(param.register_post_accumulate_grad_hook(note))
        yield grads
    trainer.pipeline.observers.remove(observe)
    # A gradient is complete at its last arrival, which for a tied table is the embedding's.
    last_arrival = {name: place for place, name in enumerate(arrivals)}
    grads.sort(key=lambda piece: last_arrival.get(piece[0], len(arrivals)))


def take_step(trainer: train.Trainer, evaluate: bool) -> Step:
    with _copying_grads(trainer) as grads:
        metrics = trainer.step()
    if evaluate:
        losses = trainer.evaluate() or {}
        for source, loss in losses.items():
            metrics[f"val_loss/{source}" if source else "val_loss"] = loss
    buffers = trainer.model.saved_buffers()
    tensors = {
        Kind.GRADS: grads,
        Kind.WEIGHTS: _copies(_weights(trainer)),
        Kind.BUFFERS: _copies((name, 0, x.view(-1)) for name, x in buffers.items()),
        Kind.OPTIMIZER: _copies(_optimizer_state(trainer)),
    }
    return Step(metrics, tensors)


def joined(ranks: list[Step]) -> Step:
    """The ranks' pieces, put together."""
    tensors = {}
    for kind in Kind:
        pieces = [piece for rank in ranks for piece in rank.tensors[kind]]
        wholes: dict[str, Tensor] = {}
        for name, start, values in sorted(pieces, key=lambda piece: piece[1]):
            whole = wholes.get(name, values[:0])
            wholes[name] = torch.cat([whole, values[len(whole) - start :]])  # they may overlap
        tensors[kind] = [(name, 0, whole) for name, whole in wholes.items()]
    return Step(ranks[0].metrics, tensors)


def _numbers_in(name: str, value: object, depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """The numbers and the tensors but parameters in a value, each with a name. It may be a list, a
    tuple, a dict or a torch.optim optimizer, and they may nest."""
    if isinstance(value, torch.optim.Optimizer):
        value = value.state
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, int | float):
        yield name, torch.tensor([value], dtype=torch.float64)
    elif isinstance(value, Tensor) and not isinstance(value, Parameter):
        yield name, value.detach().flatten().to("cpu", copy=True)
    elif isinstance(value, dict) and depth > 0:
        for number, (key, item) in enumerate(value.items()):
            label = repr(key) if isinstance(key, str | int) else f"entry {number}"
            yield from _numbers_in(f"{name}[{label}]", item, depth - 1)


def loose_state(trainer: train.Trainer) -> dict[str, Tensor]:
    """The numbers and tensors in the attributes of the trainer, its optimizer and its modules.
    Some, such as an average of the weights, never show in a step, and would be lost in silence if
    no checkpoint had them."""
    owners = {"trainer": trainer, "optimizer": trainer.optimizer, "model": trainer.model}
    for name, layer in trainer.model.named_layers.items():
        owners.update(layer.named_modules(prefix=name))
    found: dict[str, Tensor] = {}
    for name, owner in owners.items():
        attributes = vars(owner) | vars(owner).get("_buffers", {})
        for key in attributes.keys() - {"_parameters", "_buffers", "state", "shares"}:
            found.update(_numbers_in(f"{name}.{key}", attributes[key]))
    return found
