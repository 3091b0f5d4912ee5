"""What a checkpoint says about its run, and what a later launch may change."""

import contextlib
import dataclasses
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import checkpoint
import parallel
from checkpoint import CheckpointError, Manifest, Ranks
from model import ModelConfig
from support.config.flags import FIELDS, SHAPE, Config, dashed
from support.config.meta_model import outline
from support.config.resolve import Plan, newest_manifest
from support.config.saved_shape import read_shape
from support.data.tokenizer import Tokenizer
from support.errors import UsageError
from support.optimizers import torch_optimizer_name

_SOURCES = ("init_from", "branch_from")


def describe(plan: Plan, updates: int, skips: int, stage: dict[str, Any]) -> Manifest:
    """The manifest's account of which run this is."""
    cfg, shape, data = plan
    about: Manifest = {
        "model": vars(shape),
        "config": vars(cfg),
        "data": data.fingerprint,
        "tokenizer": data.tokenizer.about,
    }
    about |= {"torch_optimizer": name} if (name := torch_optimizer_name()) else {}
    about |= {"stage": stage} if stage else {}
    return about | {"updates": updates, "skips_in_a_row": skips}


@contextlib.contextmanager
def source(
    cfg: Config, ranks: Ranks, earlier: Mapping[str, str] = {}
) -> Iterator[tuple[Path, Manifest] | None]:
    """The checkpoint of --branch-from or --init-from, if there is one: the same on all ranks,
    checked to the byte, and safe from its own run's pruning. A flag that names a live run means a
    later step each time, so a launch that starts again takes what the `earlier` launch took."""
    named = cfg.branch_from or cfg.init_from
    if not named:
        yield None
        return
    if earlier.get("named") == os.path.realpath(named):
        if not os.path.exists(earlier["checkpoint"]):
            raise UsageError(
                f"the run in {cfg.out_dir} began from {earlier['checkpoint']}, which is gone, and "
                "has no checkpoint of its own yet: start again in a new --out-dir"
            )
        named = earlier["checkpoint"]
    with contextlib.ExitStack() as held:
        path = ranks.on_rank_0(lambda: held.enter_context(checkpoint.reading(named)))
        ranks.verify(path)
        yield path, checkpoint.read_manifest(path)
        ranks.together(lambda: None)  # until the last rank has read it


def initialize(trainer: Any, found: tuple[Path, Manifest] | None) -> None:
    """Begin a `train.Trainer`'s run from what `source` has found, or else with new weights."""
    cfg = trainer.cfg
    if found is None:
        return trainer.model.initialize(cfg.seed, cfg.init_std)
    if cfg.branch_from:
        return trainer.resume(*found, checkpoint.read_state(found[0]))
    fresh = check_tensors(*found, trainer.model.cfg, cfg.seq_len, may_add=True)
    if fresh:  # such as an adapter's weights
        trainer.model.initialize(cfg.seed, cfg.init_std)
    boxes = [box for box in trainer.boxes() if box.name.startswith(("model.", "buffer."))]
    checkpoint.load(*found, [box for box in boxes if box.name not in fresh])


def check_tensors(
    path: Path, manifest: Manifest, shape: ModelConfig, seq_len: int, may_add: bool = False
) -> list[str]:
    """Refuse a checkpoint whose weights and buffers are not those that model.py builds. Returns
    those that it may lack: any with `may_add`, and buffers if it has none (formats 1 and 2)."""
    net = outline(shape, seq_len)
    ours = {f"model.{shard.name}": shard.shape for shard in parallel.shards_of(net)}
    ours |= {f"buffer.{name}": tuple(x.shape) for name, x in net.saved_buffers().items()}
    theirs = {
        name: tuple(tensor["shape"])
        for name, tensor in manifest["tensors"].items()
        if name.startswith(("model.", "buffer."))
    }
    remedy = "use the model.py that wrote it"
    if extra := [name for name in theirs if name not in ours]:
        raise CheckpointError(f"{path} has tensors that this model lacks ({_few(extra)}): {remedy}")
    if other := [name for name in theirs if theirs[name] != ours[name]]:
        raise CheckpointError(f"{path} has tensors in another shape ({_few(other)}): {remedy}")
    lacking = [name for name in ours if name not in theirs]
    has_buffers = any(name.startswith("buffer.") for name in theirs)
    needed = [name for name in lacking if has_buffers or name.startswith("model.")]
    if needed and not may_add:
        raise CheckpointError(
            f"{path} lacks tensors of this model ({_few(needed)}): {remedy}, or start them fresh "
            "in a new run with --init-from"
        )
    return lacking


def _few(names: list[str]) -> str:
    names = [name.split(".", 1)[1] for name in names]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_same_run(
    plan: Plan, path: Path, manifest: Manifest, branching: bool, given: Container[str] = ()
) -> None:
    """The layout and the hyper-parameters may change. These would make it another run. A branch may
    change the data and the context too, but only by a flag that is `given`."""
    cfg, shape, data = plan
    if "updates" not in manifest:
        raise UsageError(
            f"{path} is an imported model, with no optimizer state: use --init-from {path} with "
            "a new --out-dir"
        )

    def fixed(shape: ModelConfig, config: dict[str, Any], data: dict[str, str]) -> dict[str, Any]:
        flags = vars(shape) | {name: config[name] for name in ("seq_len", "seed", "optimizer")}
        flags["head_dim"] = flags.pop("head_width")
        for name in "seq_len", "rope_theta":
            if branching and name in given:
                del flags[name]
        if branching and ("data" in given or "mix" in given):
            data = {}
        splits = {
            f"{key} {'of' if key.endswith('share') else 'data of'}": data[key] for key in data
        }
        return {dashed(name): value for name, value in flags.items()} | splits

    old = fixed(read_shape(manifest), manifest["config"], manifest["data"])
    new = fixed(shape, vars(cfg), data.fingerprint)
    differing = [key for key in old | new if old.get(key) != new.get(key)]
    changes = [
        f"{key} {old.get(key, 'none')} (now {new.get(key, 'none')})" for key in differing[:4]
    ]
    if Tokenizer(manifest["tokenizer"]).conflicts_with(data.tokenizer):
        changes.append(f"another tokenizer ({Tokenizer(manifest['tokenizer'])})")
    if (rule := manifest.get("torch_optimizer")) != torch_optimizer_name():
        changes.append(f"the optimizer {rule or 'AdamW'} (see support/optimizers.py)")
    if changes and branching:
        raise UsageError(
            f"{cfg.branch_from} holds a run with {'; '.join(changes)}: give that run's flags, or "
            "use --init-from instead of --branch-from to take only its weights"
        )
    if changes:
        raise UsageError(
            f"{cfg.out_dir} holds a run with {'; '.join(changes)}: use a new --out-dir, "
            f"with --init-from {cfg.out_dir} to start from its weights, or --branch-from to go on "
            "with other data or another context"
        )
    step, steps = manifest["state"]["step"], manifest["config"]["steps"]
    if cfg.steps < step and (branching or step < steps):
        raise UsageError(
            f"--steps {cfg.steps} lies behind {path}, which is at step {step} of {steps}: "
            f"use --steps {max(step, steps)}, or at least {step}"
        )


def changed_settings(cfg: Config, manifest: Manifest) -> dict[str, tuple[Any, Any]]:
    """Each flag that differs from the checkpoint's, old and new. A flag that did not exist then
    had its default."""
    old = vars(Config()) | manifest["config"]
    names = [name for name in FIELDS if name not in (*SHAPE, *_SOURCES, "out_dir")]
    names.append("rope_theta")
    old["rope_theta"] = manifest["model"]["rope_theta"]
    new = vars(cfg)
    return {name: (old[name], new[name]) for name in names if old[name] != new[name]}


def old_config(manifest: Manifest) -> Config:
    known = {name: value for name, value in manifest["config"].items() if name in FIELDS}
    return dataclasses.replace(Config(), **known)


# --- Where a run came from -----------------------------------------------------------------------


def new_origin(cfg: Config, found: tuple[Path, Manifest] | None) -> dict[str, Any]:
    """By flag, the checkpoint that a run began from. A branch also has its trunk's --init-from."""
    if found is None:
        return {}
    flag, manifest = "branch_from" if cfg.branch_from else "init_from", found[1]
    record = {"path": os.path.realpath(getattr(cfg, flag)), "crc32": manifest["crc32"]}
    old = origin_of(manifest)  # an export gives back what the first of the line came with
    passed_on = {"context": longest_context(manifest), "imported": old.get("imported", {})}
    return (old if cfg.branch_from else {}) | passed_on | {flag: record}


def longest_context(manifest: Manifest) -> int:
    """Of this run, and of those that it descends from."""
    return max(manifest["config"]["seq_len"], origin_of(manifest).get("context", 0))


def origin_of(manifest: Manifest) -> dict[str, Any]:
    if "origin" in manifest:
        return manifest["origin"]
    named = manifest["config"].get("init_from")  # all that the first release recorded
    return {"init_from": {"path": os.path.realpath(named)}} if named else {}


def check_origin(cfg: Config, manifest: Manifest, branching: bool) -> None:
    """--init-from and --branch-from only matter to a run's first launch. Later ones may repeat
    them, but must not claim another beginning."""
    for flag in ["init_from"] if branching else _SOURCES:
        named, record = getattr(cfg, flag), origin_of(manifest).get(flag)
        if named is None or (record and _is_same(named, record, manifest["config"].get(flag))):
            continue
        began = f"from {record['path']}" if record else "without it"
        raise UsageError(
            f"the run in {cfg.branch_from if branching else cfg.out_dir} did not start from "
            f"{dashed(flag)} {named}, but {began}: leave the flag out to go on with that run, "
            f"or use {'no --branch-from' if branching else 'a new --out-dir'}"
        )


def _is_same(named: str, record: dict[str, Any], as_typed: str | None) -> bool:
    """The same place, whatever is left there; or the same checkpoint, wherever it has moved."""
    if named == as_typed or os.path.realpath(named) == record["path"]:
        return True
    with contextlib.suppress(CheckpointError), checkpoint.reading(named) as path:
        return checkpoint.read_manifest(path)["crc32"] == record.get("crc32")
    return False


def bitwise_conditions(given: dict[str, Any]) -> dict[str, Any]:
    """What the bits depend on, if this launch continues a --bitwise run; else nothing."""
    own = newest_manifest(given.get("out_dir", Config.out_dir))
    manifest = own or newest_manifest(given.get("branch_from"))
    return manifest.get("bitwise", {}) if given.get("bitwise", True) else {}
