"""From the user's settings to a run that can start."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import checkpoint
from model import ModelConfig
from support.data import Data, open_data
from support.errors import UsageError
from support.flags import SHAPE, Config, dashed
from support.hardware import fit_hardware
from support.layout import check_shape, fit_layout
from support.outline import check_experts_can_be_split, outline
from support.shapes import read_shape
from support.tokenizer import Tokenizer


class Plan(NamedTuple):
    """Everything that is decided, and checked, before any rank talks to another."""

    cfg: Config
    shape: ModelConfig
    data: Data


def _inherit(cfg: Config, given: dict[str, Any]) -> tuple[ModelConfig, Tokenizer]:
    """The shape and the tokenizer of --branch-from or --init-from."""
    flag = "branch_from" if cfg.branch_from else "init_from"
    with contextlib.ExitStack() as held:
        try:
            path = held.enter_context(checkpoint.reading(getattr(cfg, flag)))
        except checkpoint.CheckpointError:
            # Once the run has a checkpoint of its own, the original may be gone.
            if checkpoint.latest(cfg.out_dir) is None:
                raise
            path = held.enter_context(checkpoint.reading(cfg.out_dir))
        manifest = checkpoint.read_manifest(path)
        shape, tokenizer = read_shape(manifest), Tokenizer.load(manifest["tokenizer"], path)
    for name in SHAPE:
        if given.get(name, getattr(shape, name)) != getattr(shape, name):
            raise UsageError(
                f"{dashed(flag)} has {dashed(name)} {getattr(shape, name)}, not {given[name]}: "
                "leave the flag out"
            )
    return shape, tokenizer


def _new_shape(cfg: Config, vocab_size: int) -> ModelConfig:
    sizes = {name: getattr(cfg, name) for name in SHAPE}
    sizes["vocab_size"] = vocab_size
    sizes["n_kv_head"] = cfg.n_kv_head or cfg.n_head
    sizes["ffn_hidden"] = cfg.ffn_hidden or 32 * math.ceil(cfg.n_embd / 12)
    head_dim = sizes.pop("head_dim")
    sizes["head_width"] = None if head_dim == cfg.n_embd / cfg.n_head else head_dim
    return ModelConfig(**sizes)


def prepare(given: dict[str, Any], world: int) -> Plan:
    """From the user's settings to a run that can start on `world` ranks, or a UsageError."""
    cfg = fit_hardware(Config(**given))
    if cfg.decay_steps and cfg.lr_schedule != "wsd":
        raise UsageError(f"--decay-steps is not for {cfg.lr_schedule}: use --lr-schedule wsd")
    if cfg.init_from or cfg.branch_from:
        shape, tokenizer = _inherit(cfg, given)
        data = open_data(dataclasses.replace(cfg, vocab_size=shape.vocab_size), tokenizer)
    else:
        data = open_data(cfg, None)
        shape = _new_shape(cfg, data.train.vocab_size)
    check_shape(shape)
    cfg = dataclasses.replace(
        cfg,
        **{name: getattr(shape, name) for name in SHAPE},
        min_lr=cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr,
        init_std=(3 * shape.n_embd) ** -0.5 if cfg.init_std is None else cfg.init_std,
    )
    cfg = fit_layout(cfg, shape, world)
    whole = outline(shape, cfg.seq_len)
    if cfg.ep * cfg.etp > 1:
        check_experts_can_be_split(whole)
    return Plan(cfg, shape, data)
