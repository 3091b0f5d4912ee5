"""A model from a checkpoint, in one process."""

from pathlib import Path
from typing import Any, Literal

import torch

import checkpoint
import parallel
from model import ModelConfig, Transformer
from support import hardware
from support.config import Config
from support.manifests import longest_context, origin_of, read_shape
from support.outline import check_tensors, outline
from support.probe import check_code
from tools._common import cli


def checked_shape(path: Path, manifest: dict[str, Any]) -> ModelConfig:
    """The shape of a checkpoint whose weights are just those that model.py builds, and whose logits
    are those that it computes."""
    shape = read_shape(manifest)
    check_tensors(path, manifest, outline(shape, 1))
    check_code(path, manifest, parts=["logits"])
    return shape


def imported(manifest: dict[str, Any]) -> dict[str, Any]:
    """What `tools.hf import` noted of the model that this one descends from, if there is one."""
    return origin_of(manifest).get("imported", {})


def load_model(path: str | Path, device: str = "cpu", seq_len: int | None = None) -> Transformer:
    """The model of a run or a checkpoint. Call it on (B, T) tokens to get logits. By default, T
    may be the longest context that it has been trained on."""
    with checkpoint.reading(path) as path:
        manifest = checkpoint.verify(path)
        shape, mesh = checked_shape(path, manifest), parallel.Mesh(torch.device(device))
        seq_len = seq_len or longest_context(manifest)
        model = Transformer(shape, seq_len, mesh, getattr(torch, manifest["dtype"]))
        tensors = {f"model.{shard.name}": shard.param.data for shard in parallel.shards_of(model)}
        tensors |= {f"buffer.{name}": x for name, x in model.saved_buffers().items()}
        for name in tensors.keys() & manifest["tensors"]:  # formats 1 and 2 have no buffers
            box = checkpoint.Box(name, tensors[name].shape, 0, tensors[name].view(-1))
            checkpoint.load(path, manifest, [box])
    return model.eval()


def choose_device(wanted: Literal["auto", "cpu", "cuda"]) -> str:
    """As train.py does: a GPU that is there but does not work is passed over."""
    device = hardware.fit_hardware(Config(device=wanted)).device
    if (wanted, device) == ("auto", "cpu") and torch.cuda.device_count():
        cli.warn(f"using the CPU, as {hardware.why_not_the_gpus()}")
    return device
