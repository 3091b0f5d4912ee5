"""What a run is: its settings resolved, a checkpoint's record of them, and what may change."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Container, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import checkpoint
import parallel
from checkpoint import CheckpointError, Manifest, Ranks
from model import ModelConfig
from support import UsageError, bitwise, config, devices, edit_checks
from support.config import FIELDS, SHAPE, Config, dashed
from support.data import Data, Order, open_data
from support.optimizers import torch_optimizer_name
from support.token_files import Tokenizer, listed


class Plan(NamedTuple):
    """Everything that is decided, and checked, before any rank talks to another."""

    cfg: Config
    shape: ModelConfig
    data: Data


def _newest(folder: str | None) -> Manifest:
    """The manifest of a run's newest checkpoint; empty if there is none."""
    if folder:
        with contextlib.suppress(CheckpointError), checkpoint.reading(folder) as path:
            return checkpoint.read_manifest(path)
    return {}


def read_shape(manifest: Manifest) -> ModelConfig:
    """A field that the checkpoint lacks has its default. JSON has made lists of any tuples."""
    if unknown := manifest["model"].keys() - {f.name for f in dataclasses.fields(ModelConfig)}:
        raise CheckpointError(f"ModelConfig lacks {min(unknown)}: use the checkpoint's model.py")
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest["model"].items()}
    return ModelConfig(**fields)


def inherit(cfg: Config, given: dict[str, Any], own: bool = False) -> tuple[ModelConfig, Tokenizer]:
    """The shape and the tokenizer of --branch-from or --init-from, which also go into `cfg`. A run
    that has its `own` checkpoint takes them from there, whatever those flags name today."""
    flag = "out_dir" if own else "branch_from" if cfg.branch_from else "init_from"
    with checkpoint.reading(getattr(cfg, flag)) as path:
        manifest = checkpoint.read_manifest(path)
        shape, tokenizer = read_shape(manifest), Tokenizer.load(manifest["tokenizer"], path)
    free = [] if own else ["rope_theta"]  # no weight depends on it
    if flag == "init_from":  # and fields that were added to model.py since, such as a LoRA's rank
        known = *manifest["model"], "head_dim", "moe_norm_gates", "qk_norm", "qkv_bias"
        free += [name for name in SHAPE if name not in known]
    shape = dataclasses.replace(shape, **{name: given[name] for name in free if name in given})
    for name in SHAPE:
        setattr(cfg, name, theirs := getattr(shape, name))
        if given.get(name, theirs) != theirs:
            problem = f"{dashed(flag)} has {dashed(name)} {theirs}, not {given[name]}"
            raise UsageError(f"{problem}: leave out {dashed(name)}")
    return shape, tokenizer


def settle(cfg: Config, shape: ModelConfig | None, world: int) -> tuple[Config, ModelConfig]:
    """Fill in the defaults, and check the flags. A run without an inherited `shape` gets one."""
    for problem in config.problems(cfg := config.fill_in(cfg), world):
        raise UsageError(problem)
    sizes = {name: getattr(cfg, name) for name in SHAPE if name != "head_dim"}
    is_usual = cfg.head_dim == cfg.n_embd / cfg.n_head
    shape = shape or ModelConfig(**sizes, head_width=None if is_usual else cfg.head_dim)
    cfg.head_dim = shape.head_dim
    cfg.micro_batch_size = cfg.micro_batch_size or config.default_micro_batch(cfg, world)
    return cfg, shape


def resolve(given: dict[str, Any], world: int, resuming: bool = False) -> Plan:
    """From the user's settings to a run that can start on `world` ranks, or a UsageError. Only when
    `resuming` does a run that is in --out-dir have a say."""
    own = _newest(given.get("out_dir", Config.out_dir)) if resuming else {}
    continued = own or _newest(given.get("branch_from"))
    if "bitwise" in continued and given.get("bitwise", True):  # what is left open stays as it was
        kept = {name: continued["bitwise"][name] for name in bitwise.FLAGS}
        given = {"bitwise": True} | kept | given
    if "updates" in own:  # or a launch that forgets it would delete what the last one kept
        given = {name: vars(old_config(own))[name] for name in ("keep_last", "keep_every")} | given
    cfg, shape, tokenizer = devices.fit_hardware(Config(**given)), None, None
    has_own_shape = bool(own and (origin_of(own) or cfg.init_from or cfg.branch_from))
    if has_own_shape or cfg.init_from or cfg.branch_from:
        shape, tokenizer = inherit(cfg, given, has_own_shape)
    settle(dataclasses.replace(cfg, steps=0), shape, world)  # before any reading
    data = open_data(cfg, tokenizer)
    if cfg.epochs is not None:  # the step at which the data has been passed over so many times
        state = continued["state"] if "updates" in continued else vars(checkpoint.TrainState())
        order = Order(data.corpora, cfg.seq_len, continued if "updates" in continued else None)
        left = Fraction(str(cfg.epochs)) - order.epochs(0, state["consumed_train_samples"])
        windows = left * data.corpora[0].train.n_windows(cfg.seq_len)
        cfg.steps = state["step"] + max(0, math.ceil(windows / cfg.global_batch_size))
    cfg, shape = settle(cfg, shape, world)
    cfg.threads = continued.get("bitwise", {}).get("threads")
    devices.check_machine(cfg, shape, world)
    edit_checks.check_experts(cfg, shape)
    return Plan(cfg, shape, data)


def describe(trainer: Any, data: Data, origin: dict[str, Any]) -> Manifest:
    """The manifest's account of which run a `train.Trainer` is in."""
    about = {"model": vars(trainer.model.cfg), "config": dataclasses.asdict(trainer.cfg)}
    about |= {"data": data.fingerprint, "tokenizer": data.tokenizer.about, "origin": origin}
    about |= {"updates": trainer.optimizer.updates, "skips_in_a_row": trainer.skips}
    optional = {"torch_optimizer": torch_optimizer_name(), "stage": trainer.loader.order.stage}
    optional["bitwise"] = trainer.cfg.bitwise and bitwise.conditions(trainer.cfg)
    return about | {key: value for key, value in optional.items() if value}


@contextlib.contextmanager
def source(named: str, ranks: Ranks) -> Iterator[tuple[Path, Manifest]]:
    """Another run's checkpoint: the same on all ranks, checked, and safe from its pruning."""
    with contextlib.ExitStack() as held:
        path = ranks.on_rank_0(lambda: held.enter_context(checkpoint.reading(named)))
        ranks.verify(path)
        yield path, checkpoint.read_manifest(path)
        ranks.together(lambda: None)  # until the last rank has read it


def start_from(trainer: Any, path: Path, manifest: Manifest) -> list[str] | None:
    """Begin a `train.Trainer`'s run with the checkpoint of --branch-from or --init-from. Returns
    the weights that start fresh."""
    if trainer.cfg.branch_from:
        return trainer.resume(path, manifest, checkpoint.read_state(path))
    if fresh := check_tensors(path, manifest, trainer.model, may_add=True):
        trainer.model.initialize(trainer.cfg.seed, trainer.cfg.init_std)  # such as an adapter's
    boxes = [box for box in trainer.boxes() if box.name.startswith(("model.", "buffer."))]
    checkpoint.load(path, manifest, [box for box in boxes if box.name not in fresh])
    return fresh


def check_tensors(path: Path, manifest: Manifest, net: Any, may_add: bool = False) -> list[str]:
    """Refuse a checkpoint whose weights and buffers are not those that model.py builds. Returns
    those that it may lack: any with `may_add`, and buffers if it has none."""
    net, stored = edit_checks.outline(net.cfg, net.seq_len), manifest["tensors"]  # of all ranks
    ours = {f"model.{shard.name}": list(shard.shape) for shard in parallel.shards_of(net)}
    ours |= {f"buffer.{name}": list(x.shape) for name, x in net.saved_buffers().items()}
    theirs = {n: stored[n]["shape"] for n in stored if n.startswith(("model.", "buffer."))}
    remedy = "use the model.py that wrote it"
    if other := [name for name in theirs if theirs[name] != ours.get(name)]:
        raise CheckpointError(f"this model has no place for {listed(other, 3)} of {path}: {remedy}")
    lacking = [name for name in ours if name not in theirs]
    kinds = tuple({name.split(".")[0] for name in theirs})
    if not may_add and (needed := [name for name in lacking if name.startswith(kinds)]):
        remedy += ", or start them fresh in a new run with --init-from"
        raise CheckpointError(f"{path} lacks {listed(needed, 3)}: {remedy}")
    return lacking


def check_same_run(plan: Plan, path: Path, manifest: Manifest, free: Container[str] | None) -> None:
    """The layout and the hyper-parameters may change. These would make it another run. A branch may
    change the data and the context too, but only by the flags that are `free`."""
    (cfg, shape, data), is_branch, free = plan, free is not None, free or ()
    if "updates" not in manifest:
        raise UsageError(f"{path} is an imported model: use it as --init-from, in a new --out-dir")
    # --init-from and --branch-from matter only at first. Later launches may repeat them.
    for flag in ["init_from"] if is_branch else ["init_from", "branch_from"]:
        named, record = getattr(cfg, flag), origin_of(manifest).get(flag)
        if named and not (record and _is_same(named, record, manifest["config"].get(flag))):
            remedy = "leave that flag out to go on with it, or use a new --out-dir"
            raise UsageError(f"the run of {path} did not have {dashed(flag)} {named}: {remedy}")

    def fixed(shape: ModelConfig, flags: dict[str, Any], data: dict[str, str]) -> dict[str, Any]:
        flags = vars(shape) | {name: flags[name] for name in ("seq_len", "seed", "optimizer")}
        flags["head_dim"] = flags.pop("head_width")
        changing = [name for name in ("seq_len", "rope_theta") if name in free]
        data = {} if "data" in free or "mix" in free else data
        kept = {dashed(name): value for name, value in flags.items() if name not in changing}
        return kept | {key if "share" in key else f"{key} data of": data[key] for key in data}

    old = fixed(read_shape(manifest), manifest["config"], manifest["data"])
    new = fixed(shape, vars(cfg), data.fingerprint)
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    changes = [f"{key} {old.get(key)} (now {new.get(key)})" for key in keys]
    if (tokenizer := Tokenizer(manifest["tokenizer"])).conflicts_with(data.tokenizer):
        changes.append(f"another tokenizer ({tokenizer})")
    if (rule := manifest.get("torch_optimizer")) != torch_optimizer_name():
        changes.append(f"the optimizer {rule or 'AdamW'} (see support/optimizers.py)")
    if changes:
        remedy = "give that run's flags, or use a new --out-dir with --init-from or --branch-from"
        raise UsageError(f"{path} is of a run with {listed(changes, 4)}: {remedy}")
    step, steps = manifest["state"]["step"], manifest["config"]["steps"]
    if cfg.steps < step and (is_branch or step < steps):
        raise UsageError(f"{path} is past --steps {cfg.steps}: use --steps {max(step, steps)}")


def _is_same(named: str, record: dict[str, Any], as_typed: str | None) -> bool:
    """The same place, whatever is left there; or the same checkpoint, wherever it has moved."""
    is_there = named == as_typed or os.path.realpath(named) == record["path"]
    return is_there or _newest(named).get("crc32", "none") == record.get("crc32")


def old_config(manifest: Manifest) -> Config:
    """A flag that did not exist then had its default."""
    return Config(**{name: value for name, value in manifest["config"].items() if name in FIELDS})


def origin_of(manifest: Manifest) -> dict[str, Any]:
    """By flag, the checkpoint that a run began from. Format 1 has only the flag itself."""
    named = manifest["config"].get("init_from")
    return manifest.get("origin", {"init_from": {"path": os.path.realpath(named)}} if named else {})


def new_origin(cfg: Config, manifest: Manifest) -> dict[str, Any]:
    """A branch also has its trunk's. An export gives back what the first of the line came with."""
    flag, old = "branch_from" if cfg.branch_from else "init_from", origin_of(manifest)
    record = {"path": os.path.realpath(getattr(cfg, flag)), "crc32": manifest["crc32"]}
    passed_on = {"context": longest_context(manifest), "imported": old.get("imported", {})}
    return (old if cfg.branch_from else {}) | passed_on | {flag: record}


def longest_context(manifest: Manifest) -> int:
    """Of this run, and of those that it descends from."""
    return max(manifest["config"]["seq_len"], origin_of(manifest).get("context", 0))
