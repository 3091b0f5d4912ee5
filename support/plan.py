"""From the user's settings to a run that can start."""

import dataclasses
import math
import os
from typing import Any, NamedTuple

import checkpoint
from model import ModelConfig
from support.data import Data, open_data
from support.errors import UsageError
from support.flags import SHAPE, Config, dashed
from support.hardware import fit_hardware
from support.layout import check_shape, fit_layout
from support.tokenizer import Tokenizer


class Plan(NamedTuple):
    """Everything that is decided, and checked, before any rank talks to another."""

    cfg: Config
    shape: ModelConfig
    data: Data


def prepare(given: dict[str, Any], world: int) -> Plan:
    """From the user's settings to a run that can start on `world` ranks, or a UsageError."""
    cfg, inherited = fit_hardware(Config(**given)), None
    if cfg.init_from:  # once the run has a checkpoint of its own, the original may be gone
        gone = not os.path.exists(cfg.init_from) and checkpoint.latest(cfg.out_dir)
        source = gone or checkpoint.locate(cfg.init_from)
        manifest = checkpoint.read_manifest(source)
        shape = ModelConfig(**manifest["model"])
        for name in SHAPE:
            if given.get(name, getattr(shape, name)) != getattr(shape, name):
                raise UsageError(
                    f"--init-from has {dashed(name)} {getattr(shape, name)}, not {given[name]}: "
                    "leave the flag out"
                )
        cfg = dataclasses.replace(cfg, vocab_size=shape.vocab_size)
        inherited = Tokenizer.load(manifest["tokenizer"], source)
    data = open_data(cfg, inherited)
    if not cfg.init_from:
        sizes = {name: getattr(cfg, name) for name in SHAPE}
        sizes["vocab_size"] = data.train.vocab_size
        sizes["n_kv_head"] = cfg.n_kv_head or cfg.n_head
        sizes["ffn_hidden"] = cfg.ffn_hidden or 32 * math.ceil(cfg.n_embd / 12)
        shape = ModelConfig(**sizes)
    check_shape(shape)
    cfg = dataclasses.replace(
        cfg,
        **{name: getattr(shape, name) for name in SHAPE},
        min_lr=cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr,
        init_std=(3 * shape.n_embd) ** -0.5 if cfg.init_std is None else cfg.init_std,
    )
    return Plan(fit_layout(cfg, shape, world), shape, data)
