"""What a run is: its settings resolved, a checkpoint's record of them, and what may change."""

import contextlib
import dataclasses
import os
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import checkpoint
from checkpoint import Manifest, Ranks
from model import ModelConfig
from support import UsageError, bitwise, config, devices, edit_checks, on_every_rank, optimizers
from support.config import FIELDS, SHAPE, Config, dashed
from support.data import Data, Order, open_data
from support.token_files import Tokenizer, listed

_IDLE = "log_every", "save_every", "save_minutes", "keep_last", "keep_every"  # in a finished run


class Plan(NamedTuple):
    """Everything that is decided, and checked, before a model is built."""

    cfg: Config
    shape: ModelConfig
    data: Data


def _newest(folder: str | None) -> Manifest:
    """The manifest of a checkpoint, or of a run's newest; empty if there is none."""
    if folder and (Path(folder, "manifest.json").exists() or checkpoint.latest(folder)):
        with checkpoint.reading(folder) as path:
            return checkpoint.read_manifest(path)
    return {}


def read_shape(manifest: Manifest) -> ModelConfig:
    """A field that the checkpoint lacks has its default. JSON has made lists of any tuples."""
    if unknown := manifest["model"].keys() - {f.name for f in dataclasses.fields(ModelConfig)}:
        raise UsageError(f"ModelConfig lacks {min(unknown)}: use the checkpoint's model.py")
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
            raise UsageError(f"{problem}: {'use a new --out-dir, or ' * own}leave that flag out")
    imported = origin_of(manifest).get("imported", {}).get("config", {})
    if "router_aux_loss_coef" in imported and "moe_aux_coef" not in given:
        cfg.moe_aux_coef = imported["router_aux_loss_coef"] * shape.moe_top_k  # theirs is k x ours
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
    cfg, shape, tokenizer = devices.fit_hardware(Config(**given)), None, None
    if old or cfg.init_from or cfg.branch_from:
        shape, tokenizer = inherit(cfg, given, bool(own))
    if cfg.init_from and not (old or cfg.data or cfg.mix):
        flags = _newest(cfg.init_from)["config"]
        if flags.get("data", "imported") or flags.get("mix"):  # or it knows only Python's source
            raise UsageError("--init-from needs the data to fine-tune on: give --data")
    settle(dataclasses.replace(cfg, steps=0), shape, world)  # before any reading
    data, state = open_data(cfg, tokenizer, old), checkpoint.TrainState(**old.get("state", {}))
    if cfg.epochs is not None:  # the step at which the data has been passed over so many times
        done = Order(data.corpora, cfg.seq_len, old).epochs(0, state.consumed_train_samples)
        windows = (Fraction(str(cfg.epochs)) - done) * len(data.corpora[0].train.windows)
        cfg.steps = max(0, state.step - -windows // cfg.global_batch_size)  # rounded up
    if state.consumed_train_samples + (cfg.steps - state.step) * cfg.global_batch_size >= 2**63:
        raise UsageError("the run would count past 2^63 samples: lower --steps")
    cfg, shape = settle(cfg, shape, world)
    cfg.derived = [name for name in ("min_lr", "warmup_steps") if name not in given]
    cfg.threads = bitwise.choose_threads(old.get("bitwise", {}).get("threads"))
    devices.check_memory(cfg, shape, world)
    return Plan(cfg, shape, data)


def describe(plan: Plan) -> Manifest:
    """Which run this is: its settings, its data and what its model computes. Every rank, every
    later launch and every tool is held to this record."""
    cfg, shape, data = plan
    about: Any = {"model": vars(shape), "config": dataclasses.asdict(cfg), "derived": cfg.derived}
    about["data"] = {key: x for each in data.corpora for key, x in each.fingerprints.items()}
    about |= {"probe": edit_checks.probe(shape, cfg.seq_len, cfg.dropout, data.packed)}
    if theirs := optimizers.TORCH_OPTIMIZER:
        about["torch_optimizer"] = getattr(theirs, "func", theirs).__name__
    about |= {"bitwise": bitwise.conditions(cfg)} if cfg.bitwise else {}
    return about | {"tokenizer": data.tokenizer.about}


def differences(old: Manifest, new: Manifest) -> dict[str, tuple]:
    """Both values of all in which two records differ, but the probe. Data counts by its content."""

    def facts(record: Manifest) -> dict[str, Any]:
        found = vars(old_config(record)) | vars(shape := read_shape(record))
        found |= dict.fromkeys([*config.PATHS, "head_width"]) | {"head_dim": shape.head_dim}
        found |= {f"the {key} data": value for key, value in record["data"].items()}
        found["the optimizer"] = record.get("torch_optimizer", "the book's")
        return found | {f"the {key}": record.get("bitwise", {}).get(key) for key in bitwise.MACHINE}

    a, b = facts(old), facts(new)
    return {name: (a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)}


def in_words(changes: dict[str, tuple], form: str = "{} -> {}") -> str:
    short = {k: [f"{x:.9g}" if isinstance(x, float) else x for x in changes[k]] for k in changes}
    return ", ".join(f"{k if ' ' in k else dashed(k)} {form.format(*short[k])}" for k in short)


def agree_on(plan: Plan, ranks: Ranks) -> Manifest:
    """The record of this run, if every rank has the same as rank 0."""
    mine = on_every_rank(ranks, lambda: describe(plan))
    first, host = ranks.on_rank_0(lambda: (mine, os.uname().nodename))

    def check() -> None:
        changes = [x for x in differences(first, mine).items() if not x[0].startswith("time")]
        problem = in_words(dict(changes[:1]), "is {1}, but {0}")
        if problem or not edit_checks.agree(first["probe"], mine["probe"]):
            problem = f"{problem or 'model.py computes something else than'} on {host}"
            raise UsageError(f"{problem}: give all nodes the same flags, data and code")

    return on_every_rank(ranks, check) or mine


def start_from(trainer: Any, named: str, check: Any = lambda *_: None) -> list[str]:
    """Begin a `train.Trainer`'s run with the checkpoint of --branch-from or --init-from, if that
    passes `check(path, manifest)`. Returns what the opening lines have to say about it."""
    with contextlib.ExitStack() as held:  # the same one on all ranks, and safe from its pruning
        path = trainer.ranks.on_rank_0(lambda: held.enter_context(checkpoint.reading(named)))
        trainer.ranks.verify(path)
        check(path, manifest := checkpoint.read_manifest(path))
        if trainer.cfg.branch_from:
            fresh = trainer.resume(path, manifest, checkpoint.read_state(path))
        else:
            if fresh := check_tensors(path, manifest, trainer.model, may_add=True):  # an adapter's
                trainer.model.initialize(trainer.cfg.seed, trainer.cfg.init_std)
            boxes = [box for box in trainer.boxes() if box.name.startswith(("model.", "buffer."))]
            checkpoint.load(path, manifest, [box for box in boxes if box.name not in fresh])
        trainer.ranks.together(lambda: None)  # until the last rank has read it
    is_same = edit_checks.fits(read_shape(manifest), manifest.get("probe"))
    notes = [f"changed model.py, from {path / 'model.py'}"] * (not is_same)
    return notes + ([f"new     these start fresh: {listed(fresh)}"] if fresh else [])


def check_tensors(path: Path, manifest: Manifest, net: Any, may_add: bool = False) -> list[str]:
    """Refuse a checkpoint whose weights and buffers are not those that model.py builds. Returns
    those that it may lack: any with `may_add`, and buffers if it has none."""
    net, stored = edit_checks.outline(net.cfg, net.seq_len), manifest["tensors"]  # of all ranks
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


def check_code(path: Path, manifest: Manifest, parts: Any = edit_checks.PARTS) -> None:
    """Refuse a checkpoint that model.py, as it is now, would turn into another model."""
    if not edit_checks.fits(read_shape(manifest), manifest.get("probe"), parts):
        problem = f"an edit has changed the model that was saved with {path.resolve() / 'model.py'}"
        raise UsageError(f"{problem}: undo it (see parallel.py too), or use --init-from")


def check_same_run(path: Path, old: Manifest, new: Manifest, given: Any, finished: int) -> None:
    """Refuse to go on from `old` as the run `new`. The hyper-parameters may change, except in a run
    that has `finished` at some step and is not extended. A branch, of which we get the flags that
    were `given`, may change its code, and by those flags its data and its context."""
    changes, cfg, step = differences(old, new), old_config(new), old["state"]["step"]
    # --init-from and --branch-from matter only at first. Later launches may repeat them.
    for flag in ["init_from"] if given else ["init_from", "branch_from"]:
        named, was = getattr(cfg, flag), origin_of(old).get(flag, {})
        # It is the same place, whatever is left there, or the same checkpoint, wherever it is now.
        is_elsewhere = named and os.path.realpath(named) != os.path.realpath(was.get("path", "/"))
        if is_elsewhere and _newest(named).get("crc32", "none") != was.get("crc32"):
            remedy = "leave that flag out to go on with it, or use a new --out-dir"
            raise UsageError(f"the run of {path} did not have {dashed(flag)} {named}: {remedy}")

    fixed = ["seed", "optimizer", "the optimizer", *["seq_len"] * ("seq_len" not in given)]
    if not {"data", "val_data", "mix"} & {*given}:
        fixed += [name for name in changes if name.endswith(" data")]
    if is_over := cfg.steps <= finished:
        fixed += [x for x in FIELDS if x not in config.OF_A_LAUNCH and x not in _IDLE]
    if refused := {name: changes[name] for name in fixed if name in changes}:
        problem = f"a {'finished ' * is_over}run with {in_words(refused, '{} (now {})')}"
        fix = "give --data, or " if given and "data " in problem else "raise --steps, or " * is_over
        how = "with --init-from" + " or --branch-from" * (not (given or {*fixed[:3]} & {*refused}))
        raise UsageError(f"{path} is of {problem}: {fix}use a new --out-dir, {how}")
    bits = {n: x for n, x in changes.items() if n.removeprefix("the ") in old.get("bitwise", {})}
    if bits and cfg.bitwise and not is_over:
        raise UsageError(f"the bits depend on {in_words(bits)}: undo that, or use --no-bitwise")
    if cfg.steps < step:
        raise UsageError(f"{path} is past the run's end: raise --steps above {step}")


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
