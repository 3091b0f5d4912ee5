"""A model from a checkpoint, or a trainer from flags."""

from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch

import checkpoint
import parallel
import train
from model import ModelConfig, Transformer
from support import devices, run_record, user_errors
from support.config import Config
from support.edit_checks import outline
from support.run_record import read_shape
from tools._common import cli


def checked_shape(path: Path, manifest: dict[str, Any]) -> ModelConfig:
    """The shape of a checkpoint whose weights are just those that model.py builds."""
    shape = read_shape(manifest)
    run_record.check_tensors(path, manifest, outline(shape, 1))
    return shape


def imported(manifest: dict[str, Any]) -> dict[str, Any]:
    """What `tools.hf import` noted of the model that this one descends from, if there is one."""
    return run_record.origin_of(manifest).get("imported", {})


def load_model(path: str | Path, device: str = "cpu", seq_len: int | None = None) -> Transformer:
    """The model of a run or a checkpoint. Call it on (B, T) tokens to get logits. By default, T
    may be the longest context that it has been trained on."""
    with checkpoint.reading(path) as path:
        manifest = checkpoint.verify(path)
        model = Transformer(
            checked_shape(path, manifest),
            seq_len or run_record.longest_context(manifest),
            parallel.Mesh(torch.device(device)),
            dtype=getattr(torch, manifest["dtype"]),
        )
        boxes = [
            checkpoint.Box(f"model.{shard.name}", shard.shape, 0, shard.param.detach().view(-1))
            for shard in parallel.shards_of(model)
        ]
        for name, buffer in model.saved_buffers().items():
            if f"buffer.{name}" in manifest["tensors"]:  # formats 1 and 2 have none
                boxes.append(checkpoint.Box(f"buffer.{name}", buffer.shape, 0, buffer.view(-1)))
        checkpoint.load(path, manifest, boxes)
    return model.eval()


def new_trainer(plan: run_record.Plan, mesh: parallel.Mesh) -> train.Trainer:
    """One that starts as the flags say, with new weights or with another run's."""
    trainer, cfg = train.Trainer(*plan, mesh), plan.cfg
    if named := cfg.branch_from or cfg.init_from:
        with run_record.source(named, trainer.ranks) as source:
            run_record.start_from(trainer, *source)
    else:
        trainer.model.initialize(cfg.seed, cfg.init_std)
    return trainer


def join_ranks(given: dict[str, Any]) -> tuple[run_record.Plan, parallel.Mesh]:
    """For a tool that takes train.py's flags, and leaves --out-dir alone."""
    with user_errors():
        plan = run_record.resolve(given, devices.from_launcher("WORLD_SIZE"))
    devices.connect(timedelta(seconds=plan.cfg.timeout))
    return plan, devices.start_mesh(plan.cfg)


def choose_device(wanted: Literal["auto", "cpu", "cuda"]) -> str:
    """As train.py does: a GPU that is there but does not work is passed over."""
    device = devices.fit_hardware(Config(device=wanted)).device
    if (wanted, device) == ("auto", "cpu") and torch.cuda.device_count():
        cli.warn(f"using the CPU, as {devices.why_not_the_gpus()}")
    return device
