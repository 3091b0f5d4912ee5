"""A real step of a tiny model, and the same step in plain PyTorch to compare it with."""

import json
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import model
import parallel
import train
from support import hardware, token_files
from support.flags import parse_flags
from support.settings import resolve
from tools._common import trainers
from tools.exercise._judging import expect, state, trying


def new_trainer(flags: str) -> train.Trainer:
    """Of a tiny model in float64, on conversations whose answers have very different lengths."""
    folder, rng = state.folder / f"data_{dist.get_rank()}", np.random.default_rng(0)
    windows = np.zeros((40, 8), token_files.marked("<u2"))
    for window in windows:
        length = rng.integers(3, 9)
        window["token"][:length], window["first"][0] = rng.integers(0, 11, length), True
        window["scored"][rng.integers(1, length) : length] = True
    folder.mkdir(exist_ok=True)
    np.save(folder / "chat.npy", windows.flatten())
    about = {"tokenizer": {"kind": "unknown", "size": 11, "end_of_text": 0}, "shards": []}
    (folder / "dataset.json").write_text(json.dumps(about | {"seq_len": 8}))
    tiny = "--n-layer 3 --n-embd 8 --n-head 2 --ffn-hidden 12 --seq-len 8 --global-batch-size 12"
    tiny += f" --micro-batch-size 2 --grad-clip 0 --dtype float64 --device cpu {flags}"
    given = parse_flags([*tiny.split(), "--data", str(folder)])
    plan = resolve(given, dist.get_world_size())
    trainer = trainers.new_trainer(plan, hardware.start_mesh(plan.cfg))
    trying(f"A real step with {flags}." if flags else "A real step.")
    return trainer


def plain_step(trainer: train.Trainer, weights: dict | None = None) -> tuple[Tensor, dict]:
    """The loss and the gradients of the trainer's next step, by plain PyTorch on one large batch.
    `weights` are by name, and by default those at the start."""
    cfg, first = trainer.cfg, trainer.state.consumed_train_samples
    windows, scored, *_ = trainer.loader.training(first + np.arange(cfg.global_batch_size))
    net = model.Transformer(trainer.model.cfg, cfg.seq_len, dtype=torch.float64)
    net.initialize(cfg.seed, cfg.init_std)
    for shard in parallel.shards_of(net) if weights else []:
        shard.param.data.copy_((weights or {})[shard.name])
    x: Any = None
    batch = net.batch(windows, scored)
    targets, batch.targets = windows[:, 1:].where(scored, -100), None  # so the head gives logits
    for layer in net.layers:
        x, _ = layer(x, batch)
    (loss := F.cross_entropy(x.flatten(0, 1), targets.flatten())).backward()
    return loss.detach(), {shard.name: shard.param.grad for shard in parallel.shards_of(net)}


def expect_gradients(trainer: train.Trainer, grads: dict, advice: str = "") -> None:
    """After a step, from the last layer to the first."""
    for shard, start, _, grad in reversed(trainer.data_parallel.shares):
        wanted = grads[shard.name].flatten()[start:][: len(grad)]
        expect(f"The gradient of {shard.name}", grad, wanted, advice)


def expect_a_right_step(flags: str) -> str:
    loss, grads = plain_step(trainer := new_trainer(flags))
    expect("The loss", torch.tensor(trainer.step()["loss"], dtype=torch.float64), loss)
    expect_gradients(trainer, grads)
    return f"a real step on {dist.get_world_size()} ranks: every gradient is that of one process"
