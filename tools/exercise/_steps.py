"""A real step of a tiny model, and the same step in plain PyTorch to compare it with."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import model
import parallel
from support import hardware, token_files
from support.flags import parse_flags
from support.settings import resolve
from tools._common import trainers
from tools.exercise._judging import expect, state, trying
from train import Trainer

_TINY = """--n-layer 3 --n-embd 8 --n-head 2 --ffn-hidden 12 --seq-len 8 --global-batch-size 12
--micro-batch-size 2 --grad-clip 0 --dtype float64 --device cpu"""
Tensors = dict[str, Tensor]  # by a parameter's name


class _Twin(parallel.Group):
    """The same ranks as another group, and not equal to it."""


def _write_conversations(folder: Path) -> None:
    """Their answers have very different lengths."""
    rng = np.random.default_rng(0)
    windows = np.zeros((40, 8), token_files.marked("<u2"))
    for window in windows:
        length = rng.integers(3, 9)
        window["token"][:length] = rng.integers(0, 11, length)
        window["first"][0] = True
        window["scored"][rng.integers(1, length) : length] = True
    folder.mkdir(exist_ok=True)
    np.save(folder / "chat.npy", windows.flatten())
    tokenizer = {"kind": "unknown", "size": 11, "end_of_text": 0}
    about = {"tokenizer": tokenizer, "shards": [], "seq_len": 8}
    (folder / "dataset.json").write_text(json.dumps(about))


def new_trainer(flags: str) -> Trainer:
    """Of a tiny model in float64."""
    folder = state.folder / f"data_{dist.get_rank()}"
    _write_conversations(folder)
    given = parse_flags([*_TINY.split(), *flags.split(), "--data", str(folder)])
    plan = resolve(given, dist.get_world_size())
    mesh = hardware.start_mesh(plan.cfg)
    # So that a layer has two buckets, one of them for its norms, as it has in mixed precision.
    sharers, copies = (_Twin(**vars(group)) for group in mesh.of_whole[:2])
    mesh = dataclasses.replace(mesh, of_whole=parallel.Replicas(sharers, copies))
    trainer = trainers.new_trainer(plan, mesh)
    trying(f"A real step with {flags}.")
    return trainer


def before_each_pass(trainer: Trainer, look: Callable[[nn.Module], None]) -> None:
    """Call `look(layer)` just before a layer computes, forward or backward."""
    weights_of = trainer.data_parallel.weights_of

    @contextlib.contextmanager
    def watched(layer: nn.Module) -> Iterator[None]:
        with weights_of(layer):
            look(layer)
            yield

    vars(trainer.data_parallel)["weights_of"] = watched


def plain_step(trainer: Trainer, weights: Tensors | None = None) -> tuple[Tensor, Tensors]:
    """The loss and the gradients of the trainer's next step, by plain PyTorch on one large batch.
    The weights are by default those at the start."""
    cfg = trainer.cfg
    net = model.Transformer(trainer.model.cfg, cfg.seq_len, dtype=torch.float64)
    net.initialize(cfg.seed, cfg.init_std)
    params = {shard.name: shard.param for shard in parallel.shards_of(net)}
    for name, values in (weights or {}).items():
        params[name].data.copy_(values)

    samples = trainer.state.consumed_train_samples + np.arange(cfg.global_batch_size)
    windows, scored, *_ = trainer.loader.training(samples)
    batch = net.batch(windows, scored)
    batch.targets = None  # so that the head gives logits
    x, _ = net.layers[0](None, batch)
    for layer in net.layers[1:]:
        x, _ = layer(x, batch)
    loss = F.cross_entropy(x.mT, windows[:, 1:].where(scored, -100))
    grads = torch.autograd.grad(loss, list(params.values()))
    return loss, dict(zip(params, grads, strict=True))


def expect_gradients(trainer: Trainer, grads: Tensors, advice: str = "") -> None:
    """After a step, from the last layer to the first."""
    for shard, start, _, grad in reversed(trainer.data_parallel.shares):
        wanted = grads[shard.name].flatten()[start : start + len(grad)]
        expect(f"The gradient of {shard.name}", grad, wanted, advice)


def expect_a_right_step(trainer: Trainer, advice: str = "") -> None:
    loss, grads = plain_step(trainer)
    expect("The loss", loss.new_tensor(trainer.step()["loss"]), loss)
    expect_gradients(trainer, grads, advice)
