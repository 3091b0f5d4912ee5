"""What a checkpoint's manifest says about its run: the model's shape, the settings and the origin.

A manifest may be of any release, or of code with a user's own fields. What it lacks has its
default."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import Manifest
from model import ModelConfig
from support.config import FIELDS, Config
from support.errors import UsageError

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(ModelConfig)}
# Even at its default, each of these says how trained weights are used.
_NEVER_OFF = {"tie_embeddings", "n_expert", "moe_top_k", "moe_every", "moe_norm_gates"}


def newest_manifest(folder: str | None) -> Manifest:
    """The manifest of a checkpoint, or of a run's newest; empty if there is none."""
    if folder and (checkpoint.exists(Path(folder, "manifest.json")) or checkpoint.latest(folder)):
        with checkpoint.reading(folder) as path:
            return checkpoint.read_manifest(path)
    return {}


# --- The model -----------------------------------------------------------------------------------


def read_shape(manifest: Manifest) -> ModelConfig:
    """The checkpoint's shape. A field that ModelConfig no longer has is left out if the run did not
    use it, and refused if it did. The probe lists the fields in use; without a probe, all count.
    One of format 4 has no list, so nothing is refused here, and its numbers show a difference."""
    stored = manifest["model"]
    in_use = manifest["probe"].get("fields_in_use", []) if "probe" in manifest else stored
    for name in in_use:
        if name not in _DEFAULTS:
            raise UsageError(
                f"the checkpoint was trained with {name} = {stored[name]}, which ModelConfig "
                "lacks: use the model.py that wrote it"
            )
    return ModelConfig(**{name: _with_tuples(stored[name]) for name in stored if name in _DEFAULTS})


def _with_tuples(value: Any) -> Any:
    """The value with tuples again, where JSON has made lists of them."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def fields_in_use(shape: ModelConfig) -> list[str]:
    """The fields of the shape that are not at their defaults."""
    return [name for name, default in _DEFAULTS.items() if getattr(shape, name) != default]


def fields_left_off(shape: ModelConfig) -> set[str]:
    """The features that this model does not use, and that a fine-tune of it may switch on."""
    return _DEFAULTS.keys() - fields_in_use(shape) - _NEVER_OFF


# --- The run -------------------------------------------------------------------------------------


def old_config(manifest: Manifest) -> Config:
    """The settings of the checkpoint's run. A flag that did not exist then has its default."""
    return Config(**{name: value for name, value in manifest["config"].items() if name in FIELDS})


def origin_of(manifest: Manifest) -> Manifest:
    """By flag, the checkpoint that a run began from. Format 1 has only the flag itself."""
    if "origin" in manifest:
        return manifest["origin"]
    named = manifest["config"].get("init_from")
    return {"init_from": {"path": os.path.realpath(named)}} if named else {}


def new_origin(cfg: Config, manifest: Manifest) -> Manifest:
    """The origin of a run that begins from this checkpoint. A branch also keeps its trunk's."""
    flag = "branch_from" if cfg.branch_from else "init_from"
    inherited = origin_of(manifest)
    origin = {
        flag: {"path": os.path.realpath(getattr(cfg, flag)), "crc32": manifest["crc32"]},
        "context": longest_context(manifest),
        "imported": inherited.get("imported", {}),  # which an export gives back
    }
    return inherited | origin if cfg.branch_from else origin


def longest_context(manifest: Manifest) -> int:
    """The longest --seq-len of this run and of those that it descends from."""
    return max(manifest["config"]["seq_len"], origin_of(manifest).get("context", 0))
