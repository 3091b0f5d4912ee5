"""settings."""

import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

import checkpoint
from checkpoint import Manifest
from model import ModelConfig
from support import bitwise, config, hardware
from support.config import SHAPE, Config, dashed
from support.data import Data, open_data
from support.errors import UsageError
from support.manifests import _newest, fields_left_off, old_config, origin_of, read_shape
from support.memory import check_memory
from support.order import Order
from support.rules import default_micro_batch, fill_in, problems
from support.tokenizer import Tokenizer


class Plan(NamedTuple):
    """Everything that is decided, and checked, before a model is built."""

    cfg: Config
    shape: ModelConfig
    data: Data


def inherit(cfg: Config, given: dict[str, Any], own: bool = False) -> tuple[ModelConfig, Tokenizer]:
    """The shape and the tokenizer of --branch-from or --init-from, which also go into `cfg`. A run
    that has its `own` checkpoint takes them from there, whatever those flags name today."""
    flag = "out_dir" if own else "branch_from" if cfg.branch_from else "init_from"
    with checkpoint.reading(getattr(cfg, flag)) as path:
        manifest = checkpoint.read_manifest(path)
        shape, tokenizer = read_shape(manifest), Tokenizer.load(manifest["tokenizer"], path)
    free = [] if own else ["rope_theta"]  # no weight depends on it
    if flag == "init_from":  # and features that were off, such as a LoRA's rank
        free += fields_left_off(shape)
    shape = dataclasses.replace(shape, **{name: given[name] for name in free if name in given})
    for name in SHAPE:
        setattr(cfg, name, theirs := getattr(shape, name))
        if given.get(name, theirs) != theirs:
            problem = f"{dashed(flag)} has {dashed(name)} {theirs}, not {given[name]}"
            raise UsageError(f"{problem}: {'use a new --out-dir, or ' * own}leave that flag out")
    imported = origin_of(manifest).get("imported", {}).get("config", {})
    if "router_aux_loss_coef" in imported and "moe_aux_coef" not in given:
        cfg.moe_aux_coef = imported["router_aux_loss_coef"] * shape.moe_top_k  # theirs is k x ours
    return shape, tokenizer


def settle(cfg: Config, shape: ModelConfig | None, world: int) -> tuple[Config, ModelConfig]:
    """Fill in the defaults, and check the flags. A run without an inherited `shape` gets one."""
    for problem in problems(cfg := fill_in(cfg), world):
        raise UsageError(problem)
    sizes = {name: getattr(cfg, name) for name in SHAPE if name != "head_dim"}
    is_usual = cfg.head_dim == cfg.n_embd / cfg.n_head
    shape = shape or ModelConfig(**sizes, head_width=None if is_usual else cfg.head_dim)
    cfg.head_dim = shape.head_dim
    cfg.micro_batch_size = cfg.micro_batch_size or default_micro_batch(cfg, world)
    return cfg, shape


def kept_from(manifest: Manifest, keep_bits: bool = True) -> dict[str, Any]:
    """The settings that a launch takes from the checkpoint that it goes on from."""
    old = old_config(manifest)
    derived = manifest.get("derived", ["min_lr"] * (old.min_lr == old.lr / 10))
    lost = *config.OF_A_LAUNCH, *SHAPE, *derived  # `inherit` takes the shape
    kept = {name: x for name, x in vars(old).items() if name not in lost and x is not None}
    return kept | {name: vars(old)[name] for name in bitwise.FLAGS if old.bitwise and keep_bits}


def resolve(given: dict[str, Any], world: int, resuming: bool = False) -> Plan:
    """From the user's settings to a run that can start on `world` ranks, or a UsageError. Only when
    `resuming` does a run that is in --out-dir have a say."""
    own = _newest(given.get("out_dir", Config.out_dir)) if resuming else {}
    if (old := own or _newest(given.get("branch_from"))) and "updates" not in old:
        raise UsageError("that folder has an imported model: use it as --init-from, in a new run")
    if old:  # --dtype auto leaves the choice to us, and we have made it
        asked = {name: x for name, x in given.items() if (name, x) != ("dtype", "auto")}
        given = config.override(kept_from(old, asked.get("bitwise", True)), asked)
    cfg, shape, tokenizer = hardware.fit_hardware(Config(**given)), None, None
    if old or cfg.init_from or cfg.branch_from:
        shape, tokenizer = inherit(cfg, given, bool(own))
    if cfg.init_from and not (old or cfg.data or cfg.mix):
        flags = _newest(cfg.init_from)["config"]
        if flags.get("data", "imported") or flags.get("mix"):  # or it knows only Python's source
            raise UsageError("--init-from needs the data to fine-tune on: give --data")
    settle(dataclasses.replace(cfg, steps=0), shape, world)  # before any reading
    data = open_data(cfg, tokenizer, old, None if old else _newest(cfg.init_from))
    state = checkpoint.TrainState(**old.get("state", {}))
    cfg.vocab_size = data.vocab_size
    if cfg.epochs is not None:  # the step at which the data has been passed over so many times
        done = Order(data.corpora, cfg.seq_len, old).epochs(0, state.consumed_train_samples)
        windows = (Fraction(str(cfg.epochs)) - done) * len(data.corpora[0].train.windows)
        cfg.steps = max(0, state.step - -windows // cfg.global_batch_size)  # rounded up
    if state.consumed_train_samples + (cfg.steps - state.step) * cfg.global_batch_size >= 2**63:
        raise UsageError("the run would count past 2^63 samples: lower --steps")
    cfg, shape = settle(cfg, shape, world)
    cfg.derived = [name for name in ("min_lr", "warmup_steps") if name not in given]
    cfg.threads = bitwise.choose_threads(old.get("bitwise", {}).get("threads"))
    check_memory(cfg, shape, world)
    return Plan(cfg, shape, data)
