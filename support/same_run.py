"""same_run."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import Manifest, Ranks
from support import bitwise, config, model_checks, optimizers, probe
from support.config import FIELDS, dashed
from support.errors import UsageError, listed, on_every_rank
from support.manifests import _newest, old_config, origin_of, read_shape
from support.outline import check_tensors
from support.settings import Plan

_IDLE = "log_every", "save_every", "save_minutes", "keep_last", "keep_every"  # in a finished run


def describe(plan: Plan) -> Manifest:
    """Which run this is: its settings, its data and what its model computes. Every rank, every
    later launch and every tool is held to this record."""
    cfg, shape, data = plan
    about: Any = {"model": vars(shape), "config": dataclasses.asdict(cfg), "derived": cfg.derived}
    about |= data.record
    inputs = shape, cfg.seq_len, cfg.dropout, data.packed
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if cfg.device == "cuda" else cfg.device
    model_checks.check_model(*inputs, device, cfg.dtype)
    about |= {"probe": probe.probe(*inputs, data.tokenizer.end_of_text)}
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
        if problem or not probe.agree(first["probe"], mine["probe"]):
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
    is_same = probe.is_same_source(path, manifest) and probe.is_same_model(path, manifest)
    notes = [f"changed model.py, from {path / 'model.py'}"] * (not is_same)
    return notes + ([f"new     these start fresh: {listed(fresh)}"] if fresh else [])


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
