"""The whole model as its code builds it, without memory: what start-up counts and checks."""

import functools
from collections import Counter

import torch

import parallel
from model import MixtureOfExperts, ModelConfig, Transformer
from support.errors import UsageError


@functools.lru_cache(maxsize=4)
def outline(shape: ModelConfig, seq_len: int) -> Transformer:
    """One process's model on the meta device. Parameters that no layout could train are refused."""
    net = Transformer(shape, seq_len, parallel.Mesh(torch.device("meta")))
    in_layers = set(net.layers.parameters())
    for name, param in net.named_parameters():
        if param not in in_layers or not hasattr(param, "shard"):
            raise UsageError(
                f"the parameter {name} was made outside the layers, so no pipeline stage would "
                "own it: make it in the __init__ of Embedding, Block or Head"
            )
    for name in net.state_dict().keys() - net.layers.state_dict(prefix="layers.").keys():
        raise UsageError(
            f"the buffer {name} was made outside the layers, so no pipeline stage would save it: "
            "register it in Embedding, Block or Head, or with persistent=False"
        )
    for name, count in Counter(shard.name for shard in parallel.shards_of(net)).items():
        if count > 1:
            raise UsageError(
                f"{count} parameters are named {name}: give each its own name in model.py, with "
                "its layer's number in it"
            )
    return net


@functools.lru_cache(maxsize=4)
def count_parameters(shape: ModelConfig, seq_len: int, active: bool = False) -> int:
    """All of them, or with `active` only those that one token meets."""
    net = outline(shape, seq_len)
    parameters = set(net.parameters())
    for module in net.modules():
        if active and isinstance(module, MixtureOfExperts):
            parameters -= set(module.experts[shape.moe_top_k :].parameters())
    return sum(param.numel() for param in parameters)


def check_experts_can_be_split(net: Transformer) -> None:
    """Every rank of a stage holds a plain `nn` module, and under --ep only some hold an expert."""
    for module in net.modules():
        if isinstance(module, MixtureOfExperts):
            for shard in parallel.shards_of(module.experts):
                if shard.role == "plain":
                    raise UsageError(
                        f"{shard.name} is inside an expert, which only some ranks hold: declare "
                        "it with setup.parameter, like the expert's matrices, or use --ep 1 --etp 1"
                    )
    for name in net.saved_buffers():
        if ".ffn.experts." in name:
            raise UsageError(
                f"the buffer {name} is inside an expert, which only some ranks hold: register it "
                "in MixtureOfExperts, with a row for each expert, or use --ep 1 --etp 1"
            )
