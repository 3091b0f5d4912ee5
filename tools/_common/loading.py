"""A model from a checkpoint, in one process."""

from pathlib import Path
from typing import Literal

import torch

import checkpoint
import parallel
from checkpoint import Manifest
from model import ModelConfig, Transformer
from support import hardware, probe
from support.config import Config
from support.manifests import longest_context, origin_of, read_shape
from tools._common import cli


def checked_shape(path: Path, manifest: Manifest) -> ModelConfig:
    """The shape of a checkpoint whose weights are just those that model.py builds, and whose logits
    are those that it computes."""
    probe.check_code(path, manifest, parts=["logits"])
    if not probe.is_same_source(path, manifest):
        cli.warn(f"model.py differs from {path / 'model.py'}, though the probe's logits agree")
    return read_shape(manifest)


def imported(manifest: Manifest) -> Manifest:
    """What `tools.hf import` noted of the model that this one descends from, if there is one."""
    return origin_of(manifest).get("imported", {})


def load_model(path: str | Path, device: str = "cpu", seq_len: int | None = None) -> Transformer:
    """The model of a run or a checkpoint. Call it on (B, T) tokens to get logits. By default, T
    may be the longest context that it has been trained on."""
    with checkpoint.reading(path) as path:
        manifest = checkpoint.verify(path)
        shape = checked_shape(path, manifest)
        mesh = parallel.Mesh(torch.device(device))
        dtype = getattr(torch, manifest["dtype"])
        model = Transformer(shape, seq_len or longest_context(manifest), mesh, dtype)
        tensors = {f"model.{shard.name}": shard.param.data for shard in parallel.shards_of(model)}
        tensors |= {f"buffer.{name}": x for name, x in model.saved_buffers().items()}
        for name, x in tensors.items():
            if name in manifest["tensors"]:  # formats 1 and 2 have no buffers
                checkpoint.load(path, manifest, [checkpoint.Box(name, x.shape, 0, x.view(-1))])
    return model.eval()


def choose_device(wanted: Literal["auto", "cpu", "cuda"]) -> str:
    """As train.py does: a GPU that is there but does not work is passed over."""
    device = hardware.fit_hardware(Config(device=wanted)).device
    if wanted == "auto" and device == "cpu" and torch.cuda.device_count():
        cli.warn(f"using the CPU, as {hardware.why_not_the_gpus()}")
    return device
