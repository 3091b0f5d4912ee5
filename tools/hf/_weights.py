"""Weights between safetensors and a checkpoint, in the memory of one file and one tensor."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

import checkpoint
import parallel
from model import ModelConfig
from support.errors import UsageError
from support.outline import outline
from tools._common import cli

if TYPE_CHECKING:
    import safetensors

FILES = ["model.safetensors*", "model-*.safetensors"]  # to fetch from the hub
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_FILE = 1 << 24  # float32 values in each file of an imported checkpoint: 64 MiB
_PIECE = 1 << 20  # values that are read from a checkpoint at a time


# --- The tensors' names --------------------------------------------------------------------------


class Weight(NamedTuple):
    ours: str  # its name in a checkpoint
    theirs: str
    shape: tuple[int, ...]  # ours
    transposed: bool  # transformers stores the transpose of our "output" matrices

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _block_names(shape: ModelConfig, model_type: str, layer: int) -> dict[str, str]:
    names = {
        "attention_norm": "input_layernorm.weight",
        "ffn_norm": "post_attention_layernorm.weight",
    }
    for part in "query", "key", "value", "out":
        names[f"attention.{part}"] = f"self_attn.{part[0]}_proj.weight"
        if shape.qkv_bias and part != "out":
            names[f"attention.{part}_bias"] = f"self_attn.{part[0]}_proj.bias"
        if shape.qk_norm and part in ("query", "key"):
            names[f"attention.{part}_norm"] = f"self_attn.{part[0]}_norm.weight"

    if model_type == "mixtral":
        ffn = "block_sparse_moe"
        matrices = {"gate": "w1", "up": "w3", "down": "w2"}
    else:
        ffn = "mlp"
        matrices = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    if layer not in shape.expert_layers:
        return names | {f"ffn.{ours}": f"{ffn}.{matrices[ours]}.weight" for ours in matrices}
    names["experts.router"] = f"{ffn}.gate.weight"
    for expert in range(shape.n_expert):
        for ours, theirs in matrices.items():
            names[f"experts.{expert}.{ours}"] = f"{ffn}.experts.{expert}.{theirs}.weight"
    return names


def _names(shape: ModelConfig, model_type: str) -> dict[str, str]:
    """For our name of each tensor that the family has at this shape, its name in transformers."""
    names = {"embedding": _EMBEDDING, "final_norm": "model.norm.weight"}
    if not shape.tie_embeddings:
        names["head"] = _HEAD
    for layer in range(shape.n_layer):
        for ours, theirs in _block_names(shape, model_type, layer).items():
            names[f"layers.{layer}.{ours}"] = f"model.layers.{layer}.{theirs}"
    return names


def list_weights(shape: ModelConfig, model_type: str) -> list[Weight]:
    """The weights that model.py builds. They must be the family's, no more and no fewer."""
    names = _names(shape, model_type)
    net = outline(shape, 1)
    shards = {shard.name: shard for shard in parallel.shards_of(net)}
    remedy = "only a model with that family's layers can be converted; tools.sample reads any"
    for name in [*shards, *net.saved_buffers()]:
        if name not in names:
            raise UsageError(f"{model_type} has no place for model.py's {name}: {remedy}")
    for name in names:
        if name not in shards:
            raise UsageError(f"{model_type} needs {name}, which model.py lacks: {remedy}")
    return [
        Weight(f"model.{name}", names[name], shard.shape, shard.role == "output")
        for name, shard in shards.items()
    ]


# --- Importing -----------------------------------------------------------------------------------


@contextlib.contextmanager
def _open(file: Path) -> Iterator["safetensors.safe_open"]:
    library = cli.need("safetensors")
    try:
        with library.safe_open(file, "pt") as opened:
            yield opened
    except (library.SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"cannot read {file} ({error}): get it again") from None


class _Stored(NamedTuple):
    """A tensor in a safetensors file."""

    file: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """What is read of a file stays in memory while it is open, so it is opened each time."""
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


def _read_headers(folder: Path) -> dict[str, _Stored]:
    """The folder's tensors, by their names in a model that has its head."""
    stored = {}
    for file in _files(folder):
        with _open(file) as opened:
            for name in opened.keys():  # noqa: SIM118  (it is no dict)
                header = opened.get_slice(name)
                dtype = header.get_dtype()
                if dtype not in ("F16", "BF16", "F32", "F64"):
                    raise UsageError(f"{name} is in {dtype}: choose an unquantized model")
                stored[name] = _Stored(file, name, tuple(header.get_shape()))
    if "norm.weight" in stored:  # AutoModel saves a model without its head, and without the prefix
        return {f"model.{name}": tensor for name, tensor in stored.items()}
    return stored


def _find(folder: Path, weights: list[Weight]) -> dict[str, _Stored]:
    """Where each weight is stored. All that the headers can tell is checked here."""
    stored = _read_headers(folder)
    wanted = {weight.theirs for weight in weights}
    if _HEAD in wanted and _HEAD not in stored:
        raise UsageError(f"{folder} has no {_HEAD}: choose a model that was saved with its head")
    if _HEAD in stored and _HEAD not in wanted:  # a tied table may be stored as either, or as both
        head = stored.pop(_HEAD)
        embedding = stored.setdefault(_EMBEDDING, head)
        if not head.read().equal(embedding.read()):
            raise UsageError("lm_head differs from embed_tokens: set tie_word_embeddings to false")

    for name in stored:
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            raise UsageError(
                f"{name} has all of a layer's experts in one tensor: save the model again with "
                "save_original_format=True, which is the default"
            )
        if name not in wanted and not name.endswith("rotary_emb.inv_freq"):
            raise UsageError(f"not implemented: the tensor {name}; choose a model without it")
    for _, name, our_shape, transposed in weights:
        shape = our_shape[::-1] if transposed else our_shape
        if name not in stored or stored[name].shape != shape:
            raise UsageError(f"{name} is missing or does not fit config.json: get the model again")
    return stored


def files_of_boxes(folder: Path, weights: list[Weight]) -> Iterator[list[checkpoint.Box]]:
    """The weights in float32, in lists of `_FILE` values. A tensor may be cut between two lists."""
    stored = _find(folder, weights)
    progress = cli.Progress(sum(weight.size for weight in weights), "parameters")
    boxes = []
    room = _FILE
    for weight in weights:
        tensor = stored[weight.theirs].read()
        if weight.transposed:
            tensor = tensor.T
        tensor = tensor.flatten()
        start = 0
        while start < weight.size:
            values = tensor[start : start + room].to(torch.float32, copy=True)
            if not values.sum().isfinite():
                raise UsageError(f"{weight.theirs} is not finite: get the model again")
            boxes.append(checkpoint.Box(weight.ours, weight.shape, start, values))
            start += len(values)
            room -= len(values)
            progress.add(len(values))
            if room == 0 or progress.done == progress.total:
                yield boxes
                boxes.clear()  # the writer still has this list, and it holds a file's memory
                room = _FILE


# --- Exporting -----------------------------------------------------------------------------------


def _read(path: Path, manifest: checkpoint.Manifest, weight: Weight, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(weight.shape, dtype=dtype)
    for number, piece in enumerate(tensor.view(-1).split(_PIECE)):
        box = checkpoint.Box(weight.ours, weight.shape, number * _PIECE, piece)
        checkpoint.load(path, manifest, [box])
    return tensor.T.contiguous() if weight.transposed else tensor


def to_safetensors(
    path: Path, weights: list[Weight], out: Path, dtype: torch.dtype, file_bytes: int
) -> None:
    """Write the weights of a checkpoint that has been verified, as files of at most that size."""
    manifest = checkpoint.read_manifest(path)
    progress = cli.Progress(sum(weight.size for weight in weights), "parameters")
    by_name = {weight.theirs: weight for weight in weights}
    empty = {w.theirs: torch.empty(w.shape, dtype=dtype, device="meta") for w in weights}
    hub = cli.need("huggingface_hub")
    split = hub.split_torch_state_dict_into_shards(empty, max_shard_size=file_bytes)
    for file, names in split.filename_to_tensors.items():
        tensors = {name: _read(path, manifest, by_name[name], dtype) for name in names}
        try:
            cli.need("safetensors.torch").save_file(tensors, out / file, {"format": "pt"})
        except cli.need("safetensors").SafetensorError as error:
            raise UsageError(f"cannot write {file} ({error}): make room on the disk") from None
        del tensors  # before the next file's are read
        os.chmod(out / file, out.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
        progress.add(sum(by_name[name].size for name in names))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (out / _INDEX).write_text(json.dumps(index, indent=2))
