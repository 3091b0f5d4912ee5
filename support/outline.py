"""outline."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import model
import parallel
from checkpoint import Manifest
from support.errors import UsageError, listed


@functools.lru_cache(maxsize=4)
def outline(shape: model.ModelConfig, seq_len: int) -> model.Transformer:
    """One process's model, without memory. What no layout could train or save is refused."""
    net = model.Transformer(shape, seq_len, parallel.Mesh(torch.device("meta")))
    strays = [name for name in net.state_dict() if not name.startswith("layers.")]
    for name in strays + [name for name, x in net.named_parameters() if not hasattr(x, "shard")]:
        remedy = "make it in the __init__ of Embedding, Block or Head"
        raise UsageError(f"{name} was made outside the layers, so no stage would own it: {remedy}")
    for name, count in Counter(shard.name for shard in parallel.shards_of(net)).items():
        if count > 1:
            raise UsageError(f"{count} parameters are named {name}: give each its own in model.py")
    return net


@functools.lru_cache(maxsize=4)
def count_parameters(shape: model.ModelConfig, seq_len: int) -> tuple[int, ...]:
    """All of them, those that are trained, and those that one token meets."""
    every = set((net := outline(shape, seq_len)).parameters())
    mixtures = list[Any](x for x in net.modules() if getattr(x, "run", 0) is parallel.run_experts)
    idle = {x for each in mixtures for x in each.experts[shape.moe_top_k :].parameters()}
    kinds = every, {x for x in every if x.requires_grad}, every - idle
    return tuple(sum(x.numel() for x in kind) for kind in kinds)


def check_tensors(path: Path, manifest: Manifest, net: Any, may_add: bool = False) -> list[str]:
    """Refuse a checkpoint whose weights and buffers are not those that model.py builds. Returns
    those that it may lack: any with `may_add`, and buffers if it has none."""
    net, stored = outline(net.cfg, net.seq_len), manifest["tensors"]  # of all ranks
    ours = {f"model.{x.shard.name}": list(x.shard.shape) for x in net.parameters()}
    ours |= {f"buffer.{name}": list(x.shape) for name, x in net.saved_buffers().items()}
    theirs = {n: stored[n]["shape"] for n in stored if n.startswith(("model.", "buffer."))}
    remedy = f"use the model.py that wrote it{f', {path}/model.py' * ('probe' in manifest)}"
    if other := [name for name in theirs if theirs[name] != ours.get(name)]:
        raise UsageError(f"this model has no place for {listed(other, 3)} of {path}: {remedy}")
    lacking = [name for name in ours if name not in theirs]
    kinds = tuple({name.split(".")[0] for name in theirs})
    if not may_add and (needed := [name for name in lacking if name.startswith(kinds)]):
        remedy += ", or start them fresh in a new run with --init-from"
        raise UsageError(f"{path} lacks {listed(needed, 3)}: {remedy}")
    return lacking
