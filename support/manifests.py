"""manifests."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import Manifest
from model import ModelConfig
from support.config import FIELDS, Config
from support.errors import UsageError


def newest_manifest(folder: str | None) -> Manifest:
    """The manifest of a checkpoint, or of a run's newest; empty if there is none."""
    if folder and (Path(folder, "manifest.json").exists() or checkpoint.latest(folder)):
        with checkpoint.reading(folder) as path:
            return checkpoint.read_manifest(path)
    return {}


_newest = newest_manifest  # its earlier name, until its callers have switched


def read_shape(manifest: Manifest) -> ModelConfig:
    """A field that the checkpoint lacks has its default. JSON has made lists of any tuples."""
    if unknown := manifest["model"].keys() - {f.name for f in dataclasses.fields(ModelConfig)}:
        raise UsageError(f"ModelConfig lacks {min(unknown)}: use the checkpoint's model.py")
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest["model"].items()}
    return ModelConfig(**fields)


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
