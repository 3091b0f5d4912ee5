"""Weights between safetensors and a checkpoint, in the memory of one file and one tensor."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import checkpoint
import parallel
from model import ModelConfig
from support.errors import UsageError
from support.outline import outline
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
    net = outline(shape, 1)
    shards = {shard.name: shard for shard in parallel.shards_of(net)}
    remedy = "only a model with that family's layers can be converted; tools.sample reads any"
    if extra := [name for name in [*shards, *net.saved_buffers()] if name not in names]:
        raise UsageError(f"{kind} has no place for model.py's {extra[0]}: {remedy}")
    if lacking := [name for name in names if name not in shards]:
        raise UsageError(f"{kind} needs the weight {lacking[0]}, which model.py lacks: {remedy}")
    return [Weight(f"model.{n}", names[n], x.shape, x.role == "output") for n, x in shards.items()]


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


def _read_stored(file: Path, name: str) -> Tensor:
    with _open(file) as opened:
        return opened.get_tensor(name)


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


def _find(folder: Path, weights: list[Weight]) -> dict[str, tuple[Path, str]]:
    """Each weight's file, and its name there. All that the headers can tell is checked here."""
    stored, shapes = {}, {}
    for file in _files(folder):
        with _open(file) as opened:
            for name in opened.keys():  # noqa: SIM118  (it is no dict)
                stored[name], shapes[name] = (file, name), opened.get_slice(name).get_shape()
                if (dtype := opened.get_slice(name).get_dtype()) not in "F16 BF16 F32 F64":
                    raise UsageError(f"{name} is in {dtype}: choose an unquantized model")
    wanted = {w.theirs: list(w.shape[::-1] if w.transposed else w.shape) for w in weights}
    if _HEAD in stored and _HEAD not in wanted:  # a tied table may be stored as either, or as both
        head, shapes[_EMBEDDING] = stored.pop(_HEAD), shapes[_HEAD]
        if not _read_stored(*head).equal(_read_stored(*stored.setdefault(_EMBEDDING, head))):
            raise UsageError("lm_head differs from embed_tokens: set tie_word_embeddings to false")
    for name in stored:
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            remedy = "save the model again with save_original_format=True, which is the default"
            raise UsageError(f"{name} has all of a layer's experts in one tensor: {remedy}")
        if name not in wanted and not name.endswith("rotary_emb.inv_freq"):
            raise UsageError(f"not implemented: the tensor {name}; choose a model without it")
    for name in (name for name in wanted if shapes.get(name) != wanted[name]):
        raise UsageError(f"{name} is missing or does not fit config.json: get the model again")
    return stored


def files_of_boxes(folder: Path, weights: list[Weight]) -> Iterator[list[checkpoint.Box]]:
    """The weights in float32, in lists of `_FILE` values. A tensor may be cut between two lists."""
    stored = _find(folder, weights)
    progress = cli.Progress(sum(weight.size for weight in weights), "parameters")
    boxes, room = [], _FILE
    for weight in weights:
        tensor, start = _read_stored(*stored[weight.theirs]), 0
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


# --- Exporting -----------------------------------------------------------------------------------


def _read(path: Path, manifest: dict[str, Any], weight: Weight, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(weight.shape, dtype=dtype)
    for number, piece in enumerate(tensor.view(-1).split(_PIECE)):
        box = checkpoint.Box(weight.ours, weight.shape, number * _PIECE, piece)
        checkpoint.load(path, manifest, [box])
    return tensor.T.contiguous() if weight.transposed else tensor


def to_safetensors(
    path: Path, weights: list[Weight], out: Path, dtype: torch.dtype, file_bytes: int
) -> None:
    manifest, library = checkpoint.verify(path), cli.need("safetensors")
    progress = cli.Progress(sum(weight.size for weight in weights), "parameters")
    by_name = {weight.theirs: weight for weight in weights}
    outlines = {w.theirs: torch.empty(w.shape, dtype=dtype, device="meta") for w in weights}
    split = cli.need("huggingface_hub").split_torch_state_dict_into_shards
    files = split(outlines, max_shard_size=file_bytes)
    for file, names in files.filename_to_tensors.items():
        tensors = {name: _read(path, manifest, by_name[name], dtype) for name in names}
        try:
            cli.need("safetensors.torch").save_file(tensors, out / file, {"format": "pt"})
        except library.SafetensorError as error:
            raise UsageError(f"cannot write {file} ({error}): make room on the disk") from None
        os.chmod(out / file, out.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
        progress.add(sum(tensors.pop(name).numel() for name in names))
    if files.is_sharded:
        index = {"metadata": files.metadata, "weight_map": files.tensor_to_filename}
        (out / _INDEX).write_text(json.dumps(index, indent=2))
