"""From the user's settings to a run that can start."""

import contextlib
import dataclasses
import math
import os
from fractions import Fraction
from typing import Any, NamedTuple

import torch

import checkpoint
from model import ModelConfig
from support.config.constraints import Freedom, check_settings, past_limits, with_defaults
from support.config.flags import SHAPE, Config, dashed
from support.config.memory_estimate import check_memory, default_micro_batch
from support.config.meta_model import check_experts_can_be_split, outline
from support.config.saved_shape import is_new_field, read_shape
from support.data.dataset import Data, open_data
from support.data.order import Order
from support.data.tokenizer import Tokenizer
from support.errors import UsageError
from support.runtime.devices import check_compiler, fit_hardware, gpu_memory, has_fast_bfloat16


class Plan(NamedTuple):
    """Everything that is decided, and checked, before any rank talks to another."""

    cfg: Config
    shape: ModelConfig
    data: Data


def newest_manifest(folder: str | None) -> dict[str, Any]:
    """Empty if there is none."""
    if folder:
        with contextlib.suppress(checkpoint.CheckpointError), checkpoint.reading(folder) as path:
            return checkpoint.read_manifest(path)
    return {}


def _steps_for_epochs(cfg: Config, data: Data, manifest: dict[str, Any]) -> int:
    """The step at which the data has been passed over --epochs times, counting earlier launches."""
    state = manifest["state"] if "updates" in manifest else vars(checkpoint.TrainState())
    order = Order(data.corpora, cfg.seq_len, manifest if "updates" in manifest else None)
    left = Fraction(str(cfg.epochs)) - order.epochs(0, state["consumed_train_samples"])
    windows = left * data.train.n_windows(cfg.seq_len)
    return state["step"] + max(0, math.ceil(windows / cfg.global_batch_size))


def inherit(cfg: Config, given: dict[str, Any], own: bool = False) -> tuple[ModelConfig, Tokenizer]:
    """The shape and the tokenizer of --branch-from or --init-from. A run that has its `own`
    checkpoint takes them from there, whatever those flags name today."""
    flag = "out_dir" if own else "branch_from" if cfg.branch_from else "init_from"
    with contextlib.ExitStack() as held:
        try:
            path = held.enter_context(checkpoint.reading(getattr(cfg, flag)))
        except checkpoint.CheckpointError:
            if checkpoint.latest(cfg.out_dir) is None:
                raise
            path = held.enter_context(checkpoint.reading(cfg.out_dir))
        manifest = checkpoint.read_manifest(path)
        shape, tokenizer = read_shape(manifest), Tokenizer.load(manifest["tokenizer"], path)
    free = [] if own else ["rope_theta"]  # no weight depends on it
    if flag == "init_from":  # and fields that were added to model.py since, such as a LoRA's rank
        free += [name for name in SHAPE if is_new_field(name, manifest)]
    shape = dataclasses.replace(shape, **{name: given[name] for name in free if name in given})
    held_to = {name: getattr(shape, name) for name in SHAPE}
    if wrong := [name for name in SHAPE if given.get(name, held_to[name]) != held_to[name]]:
        theirs = ", ".join(f"{dashed(name)} {held_to[name]}, not {given[name]}" for name in wrong)
        raise UsageError(f"{dashed(flag)} has {theirs}: leave out {' '.join(map(dashed, wrong))}")
    return shape, tokenizer


def _new_shape(cfg: Config) -> ModelConfig:
    sizes = {name: getattr(cfg, name) for name in SHAPE}
    head_dim = sizes.pop("head_dim")
    sizes["head_width"] = None if head_dim == cfg.n_embd / cfg.n_head else head_dim
    return ModelConfig(**sizes)


def with_shape(cfg: Config, shape: ModelConfig) -> Config:
    return dataclasses.replace(cfg, **{name: getattr(shape, name) for name in SHAPE})


def settle(
    cfg: Config, inherited: ModelConfig | None, world: int, gpu: float | None, old_gpu: bool = False
) -> tuple[Config, ModelConfig]:
    """Choose all that is left open in settings which can be built. A GPU has `gpu` bytes."""
    cfg = with_defaults(cfg)
    shape = inherited or _new_shape(cfg)
    cfg = dataclasses.replace(
        with_shape(cfg, shape),
        min_lr=cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr,
        init_std=(3 * shape.n_embd) ** -0.5 if cfg.init_std is None else cfg.init_std,
    )
    micro = cfg.micro_batch_size or default_micro_batch(cfg, shape, world, gpu, old_gpu)
    return dataclasses.replace(cfg, micro_batch_size=micro), shape


def check_model(cfg: Config, shape: ModelConfig) -> None:
    """Refuse what an edit of model.py has made impossible."""
    whole = outline(shape, cfg.seq_len)
    if cfg.ep * cfg.etp > 1:
        check_experts_can_be_split(whole)


def _freedoms(cfg: Config, data: Data, world: int) -> list[Freedom]:
    """What a remedy may change without being refused by the data, the GPUs or a checkpoint."""
    fixed = list(SHAPE) if cfg.init_from or cfg.branch_from else []
    splits = [split for corpus in data.corpora for split in (corpus.train, corpus.val)]
    fixed += ["seq_len"] if cfg.branch_from or any(split.masked for split in splits) else []
    most = {"seq_len": min(split.length for split in splits) - 1}
    freedom = Freedom(fixed, most)
    if int(os.environ.get("LOCAL_WORLD_SIZE", world)) < world:
        freedom = freedom._replace(ranks_as="{} ranks in all")
    elif cfg.device != "cpu":
        most["ranks"] = torch.cuda.device_count() if cfg.device == "cuda" else 1
    if os.path.isdir(os.path.join(cfg.out_dir, "checkpoints")):  # it is to stay the same run
        return [freedom._replace(fixed=[*SHAPE, "seq_len"]), freedom]
    return [freedom]


def resolve(given: dict[str, Any], world: int, resuming: bool = False) -> Plan:
    """From the user's settings to a run that can start on `world` ranks, or a UsageError. Only when
    `resuming` does a run that is in --out-dir have a say."""
    cfg, inherited, tokenizer = fit_hardware(Config(**given)), None, None
    saved = newest_manifest(cfg.out_dir) if resuming else {}
    own = bool(saved and (saved.get("origin") or saved["config"].get("init_from")))
    if own or cfg.init_from or cfg.branch_from:
        inherited, tokenizer = inherit(cfg, given, own)
        cfg = with_shape(cfg, inherited)
    if refusal := past_limits(cfg):
        raise UsageError(refusal)
    data = open_data(cfg, tokenizer)
    cfg = dataclasses.replace(cfg, vocab_size=data.train.vocab_size)
    if cfg.epochs is not None:
        steps = _steps_for_epochs(cfg, data, saved or newest_manifest(cfg.branch_from))
        cfg = dataclasses.replace(cfg, steps=steps)
    check_settings(cfg, world, *_freedoms(cfg, data, world))
    if cfg.compile:
        check_compiler(cfg)
    gpu = gpu_memory(cfg)
    old_gpu = gpu is not None and not has_fast_bfloat16("cuda")
    settings, shape = settle(cfg, inherited, world, gpu, old_gpu)
    check_memory(settings, shape, world, gpu)
    check_model(settings, shape)
    return Plan(settings, shape, data)
