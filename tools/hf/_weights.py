"""Weights between safetensors and a checkpoint, in the memory of one file and one tensor."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import checkpoint
import parallel
from model import ModelConfig
from support import UsageError
from support.edit_checks import outline
from tools._common import cli
from tools.hf import _families

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FILE = 1 << 24  # float32 values in each file of an imported checkpoint: 64 MiB
_PIECE = 1 << 20  # values that are read from a checkpoint at a time


class Weight(NamedTuple):
    ours: str  # its name in a checkpoint
    theirs: str
    shape: tuple[int, ...]  # ours
    transposed: bool  # transformers stores the transpose of our "output" matrices

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def list_weights(shape: ModelConfig, kind: str) -> list[Weight]:
    """Those that model.py builds, if they are just the family's."""
    names = _families.tensor_names(shape, kind)
    shards = {shard.name: shard for shard in parallel.shards_of(outline(shape, 1))}
    remedy = "only a model with that family's layers can be converted; tools.sample reads any"
    if extra := [name for name in shards if name not in names]:
        raise UsageError(f"{kind} has no place for model.py's weight {extra[0]}: {remedy}")
    if lacking := [name for name in names if name not in shards]:
        raise UsageError(f"{kind} needs the weight {lacking[0]}, which model.py lacks: {remedy}")
    return [
        Weight(f"model.{name}", names[name], shard.shape, shard.role == "output")
        for name, shard in shards.items()
    ]


# --- Importing -----------------------------------------------------------------------------------


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    """What is read of a file stays in memory while it is open, so open it for each tensor."""
    safetensors = cli.need("safetensors")
    try:
        with safetensors.safe_open(file, "pt") as opened:
            yield opened
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"cannot read {file} ({error}): get it again") from None


class _Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        with _open(self.file) as opened:
            return opened.get_tensor(self.name)


def _files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():  # transformers too prefers it to an index
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise UsageError(f"{folder} has no {_SINGLE}: save the model again as safetensors")
    try:
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / _INDEX} is broken: get it again") from None


def _find(folder: Path, weights: list[Weight]) -> dict[str, _Stored]:
    """Where each weight is. All that the files' headers can tell is checked here, at the start."""
    stored = {}
    for file in _files(folder):
        with _open(file) as opened:
            for name in opened.keys():  # noqa: SIM118  (it is no dict)
                header = opened.get_slice(name)
                stored[name] = _Stored(file, name, tuple(header.get_shape()), header.get_dtype())
    wanted = {weight.theirs for weight in weights}
    if _HEAD in stored and _HEAD not in wanted:  # a tied table may be stored as either, or as both
        head = stored.pop(_HEAD)
        if not torch.equal(head.read(), stored.setdefault(_EMBEDDING, head).read()):
            raise UsageError("lm_head differs from embed_tokens: set tie_word_embeddings to false")
    for weight in weights:
        found = stored.get(weight.theirs)
        if not found or found.shape != (weight.shape[::-1] if weight.transposed else weight.shape):
            raise UsageError(
                f"{weight.theirs} is missing or does not fit config.json: get the model again"
            )
        if found.dtype not in ("F16", "BF16", "F32", "F64"):
            raise UsageError(
                f"not implemented: {weight.theirs} in {found.dtype}; choose an unquantized model"
            )
    for name in stored:
        if name not in wanted and not name.endswith("rotary_emb.inv_freq"):
            raise UsageError(f"not implemented: the tensor {name}; choose a model without it")
    return stored


def _files_of_boxes(folder: Path, weights: list[Weight]) -> Iterator[list[checkpoint.Box]]:
    """The weights in float32, in lists of `_FILE` values. A tensor may be cut between two lists."""
    stored = _find(folder, weights)
    progress = cli.Progress(sum(weight.size for weight in weights), "parameters")
    boxes, room = [], _FILE
    for weight in weights:
        tensor, start = stored[weight.theirs].read(), 0
        tensor = (tensor.T if weight.transposed else tensor).flatten()
        while start < weight.size:
            values = tensor[start : start + room].to(torch.float32, copy=True)
            if not values.sum().isfinite():
                raise UsageError(f"{weight.theirs} is not finite: get the model again")
            boxes.append(checkpoint.Box(weight.ours, weight.shape, start, values))
            start, room = start + len(values), room - len(values)
            progress.add(len(values))
            if room == 0 or progress.done == progress.total:
                yield boxes
                boxes.clear()  # the writer still has this list, and it holds a file's memory
                room = _FILE


def to_checkpoint(
    folder: Path,
    weights: list[Weight],
    out: Path,
    info: dict[str, Any],
    attachments: Mapping[str, bytes],
) -> None:
    checkpoint.write(out, _files_of_boxes(folder, weights), info, attachments)


# --- Exporting -----------------------------------------------------------------------------------


def _read(path: Path, manifest: dict[str, Any], weight: Weight, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(weight.shape, dtype=dtype)
    for number, piece in enumerate(tensor.view(-1).split(_PIECE)):
        box = checkpoint.Box(weight.ours, weight.shape, number * _PIECE, piece)
        checkpoint.load(path, manifest, [box])
    return tensor.T.contiguous() if weight.transposed else tensor


def _group(weights: list[Weight], limit: float) -> dict[str, list[Weight]]:
    """By file name: up to `limit` values in each, or one larger tensor."""
    groups: list[list[Weight]] = [[]]
    size = 0
    for weight in weights:
        if groups[-1] and size + weight.size > limit:
            groups.append([])
            size = 0
        groups[-1].append(weight)
        size += weight.size
    if len(groups) == 1:
        return {_SINGLE: weights}
    return {
        f"model-{number:05d}-of-{len(groups):05d}.safetensors": group
        for number, group in enumerate(groups, 1)
    }


def to_safetensors(
    path: Path,
    manifest: dict[str, Any],
    weights: list[Weight],
    out: Path,
    dtype: torch.dtype,
    file_bytes: float,
) -> None:
    if buffers := [name for name in manifest["tensors"] if name.startswith("buffer.")]:
        raise UsageError(
            f"transformers has no place for model.py's buffer {buffers[0].removeprefix('buffer.')}:"
            " only a model with a family's own layers can be converted; tools.sample reads any"
        )
    save_file = cli.need("safetensors.torch").save_file
    progress = cli.Progress(sum(weight.size for weight in weights), "parameters")
    files = _group(weights, file_bytes / dtype.itemsize)
    for name, group in files.items():
        tensors = {}
        for weight in group:
            tensors[weight.theirs] = _read(path, manifest, weight, dtype)
            progress.add(weight.size)
        try:
            save_file(tensors, out / name, {"format": "pt"})
        except cli.need("safetensors").SafetensorError as error:
            raise UsageError(f"cannot write {name} ({error}): make room on the disk") from None
        os.chmod(out / name, out.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
    if len(files) > 1:
        index = {
            "metadata": {"total_size": progress.total * dtype.itemsize},
            "weight_map": {weight.theirs: name for name in files for weight in files[name]},
        }
        (out / _INDEX).write_text(json.dumps(index, indent=2))
