"""The model without its values: which weights and buffers model.py builds, and how large."""

import functools
from collections import Counter
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import nn

import parallel
from checkpoint import Manifest
from model import ModelConfig, Transformer
from support.errors import UsageError, listed


@functools.lru_cache(maxsize=4)
def outline(shape: ModelConfig, seq_len: int) -> Transformer:
    """Build the whole model on the "meta" device, where tensors have shapes but no memory. Refuse a
    model that no layout could train or save."""
    net = Transformer(shape, seq_len, parallel.Mesh(torch.device("meta")))
    strays = [name for name in net.state_dict() if not name.startswith("layers.")]
    strays += [name for name, x in net.named_parameters() if not hasattr(x, "shard")]
    if strays:
        raise UsageError(
            f"{strays[0]} was made outside the layers, so no stage would own it: "
            "make it in the __init__ of Embedding, Block or Head"
        )
    for name, count in Counter(shard.name for shard in parallel.shards_of(net)).items():
        if count > 1:
            raise UsageError(f"{count} parameters are named {name}: give each its own in model.py")
    return net


class ParameterCounts(NamedTuple):
    total: int
    trained: int  # those that are not frozen
    active: int  # those that one token meets


@functools.lru_cache(maxsize=4)
def count_parameters(shape: ModelConfig, seq_len: int) -> ParameterCounts:
    net = outline(shape, seq_len)
    total = sum(x.numel() for x in net.parameters())
    trained = sum(x.numel() for x in net.parameters() if x.requires_grad)
    idle = 0  # those of the experts that a token is not sent to
    for module in net.modules():
        if getattr(module, "run", None) is parallel.run_experts:  # a mixture of experts
            experts = cast(nn.ModuleList, module.experts)
            # The slice only counts: it leaves out as many experts as a token is sent to.
            idle += sum(x.numel() for x in experts[shape.moe_top_k :].parameters())
    return ParameterCounts(total, trained, total - idle)


def check_tensors(
    path: Path, manifest: Manifest, net: Transformer, may_add: bool = False
) -> list[str]:
    """Refuse a checkpoint whose weights and buffers are not those that model.py builds.

    Two kinds of gap are allowed. A checkpoint without any buffers may lack them all, and with
    `may_add` it may lack anything. Returns the names of the tensors that it lacks."""
    whole = outline(net.cfg, net.seq_len)  # `net` may be only one rank's part
    weights = {f"model.{shard.name}": list(shard.shape) for shard in parallel.shards_of(whole)}
    buffers = {f"buffer.{name}": list(x.shape) for name, x in whole.saved_buffers().items()}
    built = weights | buffers
    stored = [name for name in manifest["tensors"] if name.startswith(("model.", "buffer."))]
    its_source = path / "model.py" if "model.py" in manifest["files"] else "the model.py of its run"

    misfits = [name for name in stored if manifest["tensors"][name]["shape"] != built.get(name)]
    if misfits:
        raise UsageError(
            f"this model has no place for {listed(misfits, 3)} of {path}: use {its_source}"
        )

    has_buffers = any(name in buffers for name in stored)
    required = built if has_buffers else weights
    missing = [name for name in required if name not in manifest["tensors"]]
    if missing and not may_add:
        raise UsageError(
            f"{path} lacks {listed(missing, 3)}: use {its_source}, "
            f"or start them fresh by --init-from {path} with a new --out-dir"
        )
    return [name for name in built if name not in manifest["tensors"]]
