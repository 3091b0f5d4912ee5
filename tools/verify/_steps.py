"""Take a real step, and copy all that can be compared afterwards."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

import checkpoint
import parallel
import train
from support.settings import Plan
from tools._common import trainers

Piece = tuple[str, int, Tensor]  # a name, the start in the flattened whole, and the values


class Step(NamedTuple):
    """On one rank."""

    metrics: dict[str, Any]
    grads: list[Piece]  # between their sum and their clipping; in backward order
    weights: list[Piece]
    buffers: list[Piece]
    optimizer: list[Piece]


def new_trainer(plan: Plan, mesh: parallel.Mesh, saved: Path | None = None) -> train.Trainer:
    """One that resumes what has been `saved`, or else starts as the flags say."""
    most = (plan.cfg.global_batch_size + 1) * plan.cfg.seq_len  # a last batch with padding
    plan.cfg.eval_tokens = min(plan.cfg.eval_tokens or most, most)
    trainer = train.Trainer(*plan, mesh) if saved else trainers.new_trainer(plan, mesh)
    if saved and (newest := checkpoint.Checkpointer(saved, trainer.ranks).find()):
        trainer.resume(*newest)
    return trainer


def _copies(pieces: Iterator[Piece]) -> list[Piece]:
    return [(name, start, x.to("cpu", copy=True)) for name, start, x in pieces if len(x)]


def _weights(bucket: parallel.Bucket) -> list[Piece]:
    """All that the next step would compute with, where that is exact; else this rank's shares."""
    if bucket.zero3 or bucket.weights.dtype != bucket.my_weights.dtype:
        return [(share.shard.name, share.start, share.weights) for share in bucket.shares]
    bucket.start_gather()
    bucket.wait()
    whole = bucket.views(bucket.weights)
    return [(shard.name, shard.start, values.flatten()) for shard, values in whole.items()]


def take_step(trainer: train.Trainer, evaluate: bool) -> Step:
    grads, order = list[Piece](), dict[str, None]()

    def note(param: Any) -> None:  # a tied table's gradient is complete when it comes again
        order[param.shard.name] = order.pop(param.shard.name, None)

    trained = [x.shard for x in trainer.data_parallel.shares if type(x.shard.param) is Parameter]

    @contextlib.contextmanager
    def observe(what: Any, _: object) -> Iterator[None]:
        if what == "update":
            shares = trainer.data_parallel.shares
            grads.extend(_copies((share.shard.name, share.start, share.grad) for share in shares))
        yield

    trainer.pipeline.observers.append(observe)
    with contextlib.ExitStack() as hooks:
        for shard in (shard for shard in trained if shard.param.requires_grad):
            hooks.enter_context(shard.param.register_post_accumulate_grad_hook(note))
        metrics = trainer.step()
    trainer.pipeline.observers.remove(observe)
    places = {name: place for place, name in enumerate(order)}
    grads.sort(key=lambda piece: places.get(piece[0], len(places)))
    for name, loss in ((evaluate and trainer.evaluate()) or {}).items():
        metrics[f"val_loss/{name}".removesuffix("/")] = loss
    boxes = [box for box in trainer.boxes() if not box.name.startswith(("model.", "buffer."))]
    return Step(
        metrics,
        grads,
        _copies(piece for bucket in trainer.data_parallel.buckets for piece in _weights(bucket)),
        _copies((name, 0, x.view(-1)) for name, x in trainer.model.saved_buffers().items()),
        _copies((box.name, box.start, box.data) for box in boxes),
    )


def joined(ranks: list[Step]) -> Step | None:
    """The ranks' pieces, put together, if we were given any."""

    def wholes(pieces: list[Piece]) -> list[Piece]:
        found: dict[str, Tensor] = {}
        for name, start, values in sorted(pieces, key=lambda piece: piece[1]):
            whole = found.get(name, values[:0])
            found[name] = torch.cat([whole, values[len(whole) - start :]])  # they may overlap
        return [(name, 0, whole) for name, whole in found.items()]

    kinds = zip(*(rank[1:] for rank in ranks), strict=True)
    tensors = [wholes([*itertools.chain(*kind)]) for kind in kinds]
    return Step(ranks[0].metrics, *tensors) if ranks else None


def _attributes(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """A value, or what is in it if it is a list, a tuple or a dict, each with a name."""
    if not isinstance(value, dict | list | tuple):
        yield name, value
    elif depth:
        for number, item in enumerate(value.items() if isinstance(value, dict) else value):
            key, item = item if isinstance(value, dict) else (number, item)
            label = repr(key) if isinstance(key, str | int) else f"entry {number}"
            yield from _attributes(f"{name}[{label}]", item, depth - 1)


def loose_state(trainer: train.Trainer) -> dict[str, Tensor]:
    """The numbers and tensors in the attributes of the trainer, its optimizer and its modules, and
    in any torch.optim optimizer among those. Some, such as an average of the weights, never show
    in a step, and would be lost in silence if no checkpoint had them."""
    owners: list[tuple[str, Any]] = [("trainer", trainer), ("optimizer", trainer.optimizer)]
    for name, layer in trainer.model.named_layers.items():
        owners += layer.named_modules(prefix=name)
    found = {}
    for name, owner in [*owners, ("model", trainer.model)]:
        held = vars(owner) | vars(owner).get("_buffers", {})
        for key in held.keys() - {"_parameters", "_buffers", "state", "shares"}:
            is_optimizer = isinstance(held[key], torch.optim.Optimizer)
            inside = held[key].state if is_optimizer else held[key]
            for path, value in _attributes(f"{name}.{key}", inside):
                if isinstance(value, int | float):
                    value = torch.tensor(value, dtype=torch.float64)
                if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter):
                    found[path] = value.detach().flatten().to("cpu", copy=True)
    return found
