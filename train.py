"""Train a GPT, in one process or in any layout of many.

    python train.py
    torchrun --nproc-per-node 8 train.py --tp 2 --pp 2 --ep 2 --n-expert 4

Start at `Trainer.step` and `_Run.loop`, which are the algorithm. Parts 1, 2 and 4 look after the
user and the files, and can be left for later.

    1. Flags       what can be asked for, and what is refused
    2. Data        from files to the global batch of a step
    3. The update  AdamW, Muon, and one training step
    4. Logs        metrics.jsonl, TensorBoard, status.json, the console
    5. The run     resuming, the loop, stopping and failing
"""

import os
import signal

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_PARENT = os.getppid()
if __name__ == "__main__":  # importing torch takes seconds; signals wait until we can handle them
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

import argparse
import bisect
import codecs
import contextlib
import ctypes
import dataclasses
import difflib
import functools
import itertools
import json
import math
import pickle
import re
import resource
import shutil
import struct
import sys
import sysconfig
import threading
import time
import tomllib
import traceback
import typing
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.elastic.multiprocessing.errors import record
from torch.optim.adamw import adamw

import checkpoint
import parallel
from checkpoint import Box, CheckpointError, TrainState
from model import Batch, ModelConfig, Transformer, hash32

# --- 1. Flags ------------------------------------------------------------------------------------


class RunError(Exception):
    """A failure that needs no traceback. The message is one line: the cause, and a remedy."""


class UsageError(RunError):
    """Bad input."""


def _flag(default: Any, text: str, least: float = 0, below: float = 2**63, group: str = "") -> Any:
    about = {"help": text, "least": least, "below": below, "group": group}
    return dataclasses.field(default=default, metadata=about)


@dataclass(frozen=True)
class Config:
    """One field for each flag and TOML key. `prepare` fills in those that are None."""

    data: str | None = _flag(None, "text or tokens (default: Python's own source)", group="data")
    val_data: str | None = _flag(None, "(default: --data's validation files, else its last 10%)")
    vocab_size: int | None = _flag(None, "(default: the data's)", 1)

    n_layer: int = _flag(4, "layers", 1, group="model")
    n_head: int = _flag(4, "query heads", 1)
    n_kv_head: int | None = _flag(None, "key and value heads (default: --n-head)", 1)
    n_embd: int = _flag(128, "model width", 1)
    ffn_hidden: int | None = _flag(None, "feed-forward width (default: 8/3 x --n-embd)", 1)
    seq_len: int = _flag(64, "tokens in a sequence", 1)
    tie_embeddings: bool = _flag(False, "one table for the input and the output")
    dropout: float = _flag(0.0, "on the residual branches", below=1)
    init_std: float | None = _flag(None, "of new weights (default: 1/sqrt(3 x --n-embd))")

    n_expert: int = _flag(0, "experts in a layer; 0 is dense", group="experts")
    moe_top_k: int = _flag(2, "experts for each token", 1)
    moe_every: int = _flag(1, "experts in every Nth layer", 1)
    moe_aux_coef: float = _flag(0.01, "weight of the balance loss")

    steps: int = _flag(600, "updates in the whole run", group="batch")
    global_batch_size: int = _flag(16, "sequences in a step", 1)
    micro_batch_size: int | None = _flag(None, "sequences at a time (default: chosen to fit)", 1)
    seed: int = _flag(0, "of weights, data order and dropout")

    optimizer: Literal["adamw", "muon"] = _flag("adamw", "the update rule", group="update")
    lr: float = _flag(3e-3, "peak learning rate")
    min_lr: float | None = _flag(None, "at the last step (default: --lr / 10)")
    warmup_steps: int = _flag(50, "steps of linear warm-up")
    lr_schedule: Literal["cosine", "wsd", "constant"] = _flag("cosine", "wsd: flat, then linear")
    beta1: float = _flag(0.9, "AdamW's first moment, and Muon's momentum", below=1)
    beta2: float = _flag(0.95, "AdamW's second moment", below=1)
    weight_decay: float = _flag(0.1, "on matrices only")
    grad_clip: float = _flag(1.0, "largest global gradient norm; 0 is no clipping")

    tp: int = _flag(1, "ranks that split each matrix", 1, group="layout (dp = ranks / tp / pp)")
    pp: int = _flag(1, "pipeline stages", 1)
    ep: int = _flag(1, "ranks that split the experts", 1)
    etp: int = _flag(1, "ranks that split each expert's matrices", 1)
    schedule: Literal["1f1b", "gpipe", "interleaved", "zero-bubble"] = _flag("1f1b", "for --pp")
    virtual_stages: int | None = _flag(None, "chunks on a rank, if interleaved (default: 2)", 1)
    optimizer_instances: int = _flag(1, "copies of the optimizer state; 1 is ZeRO-1", 1)
    recompute: bool = _flag(False, "run each layer twice, and keep only its input in between")

    device: Literal["auto", "cpu", "cuda", "mps"] = _flag(
        "auto", "auto: cuda if any", group="system"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float64"] = _flag("auto", "auto: the fastest")
    compile: bool = _flag(False, "fuse the element-wise functions with torch.compile")
    timeout: float = _flag(600.0, "seconds that a rank waits for the others", 1, 1e9)

    config: str | None = _flag(None, "a TOML file of flags, which flags override", group="run")
    out_dir: str = _flag("out", "the run's folder; a run that is there is resumed")
    init_from: str | None = _flag(None, "take this checkpoint's shape, tokenizer and weights")
    log_every: int = _flag(50, "steps between console lines", 1)
    eval_every: int = _flag(200, "steps between evaluations; 0 is only at the end")
    eval_tokens: int = _flag(32768, "validation tokens to read; 0 is the whole split")

    save_every: int = _flag(0, "steps between checkpoints; 0 is never", group="saving")
    save_minutes: float = _flag(5.0, "minutes between checkpoints; 0 is never")
    keep_last: int = _flag(3, "checkpoints to keep; 0 is all")
    stop_after: int | None = _flag(None, "save and stop at this step")
    time_limit: float | None = _flag(None, "save and stop after this many seconds")


_FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_SHAPE = [field.name for field in dataclasses.fields(ModelConfig) if field.name in _FIELDS]
_TORCHRUN = ("nproc", "nnodes", "node_rank", "rdzv", "standalone", "max_restarts", "master_")


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(name: str) -> tuple[Any, tuple[str, ...] | None]:
    """A flag's type, and its choices if it has any."""
    hint = _FIELDS[name].type
    parts = typing.get_args(hint) or (hint,)
    return (str, parts) if typing.get_origin(hint) is Literal else (parts[0], None)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:  # argparse's own exit would skip the error file
        raise UsageError(f"{message}; see --help")


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The settings that the user gave, on the command line or in --config."""
    parser = Parser(description=__doc__.splitlines()[0], usage="%(prog)s [flags]")
    for name, field in _FIELDS.items():
        if field.metadata["group"]:
            group = parser.add_argument_group(field.metadata["group"])
        kind, choices = _kind(name)
        how: dict[str, Any] = {"type": kind, "choices": choices}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif not choices:
            how["metavar"] = {int: "N", float: "X", str: "PATH"}[kind]
        text = field.metadata["help"].replace("%", "%%")
        text += "" if field.default is None else f" (default: {field.default})"
        group.add_argument(_dashed(name), help=text, default=argparse.SUPPRESS, **how)

    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        raise UsageError(_explain_unknown(unknown[0].split("=")[0]))
    given = vars(namespace)
    if "config" in given:
        given = _read_toml(Path(given["config"])) | given
    for name, value in given.items():
        least, below = _FIELDS[name].metadata["least"], _FIELDS[name].metadata["below"]
        if not isinstance(value, str) and not least <= value < below:
            limit = f"below {below}" if value >= below else f"at least {least}"
            raise UsageError(f"{_dashed(name)} is {value}, but must be {limit}")
        if value == "":
            raise UsageError(f"{_dashed(name)} is empty: give a path, or leave the flag out")
    return given


def _explain_unknown(word: str) -> str:
    name = word.lstrip("-").replace("-", "_")
    if name.startswith(_TORCHRUN):
        return f"{word} is torchrun's flag: put it before the script (torchrun {word} ... train.py)"
    if word.endswith(".toml"):
        return f"unexpected argument {word}: use --config {word}"
    close = difflib.get_close_matches(name, _FIELDS, n=1)
    hint = f"did you mean {_dashed(close[0])}?" if close else "see --help"
    return f"unknown flag {word}: {hint}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not TOML: {error}; write lines like n_layer = 4") from None
    given = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise UsageError(f"{path}: move the keys of [{key}] to the top level")
        if name not in _FIELDS or name == "config":
            raise UsageError(f"{path}: {_explain_unknown(key)}")
        kind, choices = _kind(name)
        given[name] = value = float(value) if (kind, type(value)) == (float, int) else value
        if type(value) is not kind or (choices and value not in choices):
            wanted = f"one of {', '.join(choices)}" if choices else f"of type {kind.__name__}"
            raise UsageError(f"{path}: {key} is {value!r}, but must be {wanted}")
    return given


def _must_divide(part: str, n: int, whole: str, total: int) -> None:
    if total % n:
        divisor = max(d for d in range(1, min(n, total) + 1) if total % d == 0)
        raise UsageError(
            f"{part} ({n}) does not divide {whole} ({total}): make {part} {divisor}, "
            f"or {whole} {math.ceil(total / n) * n}"
        )


def _check_shape(shape: ModelConfig) -> None:
    _must_divide("--n-head", shape.n_head, "--n-embd", shape.n_embd)
    _must_divide("--n-kv-head", shape.n_kv_head, "--n-head", shape.n_head)
    if shape.head_dim % 2:
        raise UsageError(
            f"rotary positions need an even head width, and --n-embd / --n-head is "
            f"{shape.head_dim}: use --n-embd {shape.n_embd + shape.n_head}"
        )
    if 0 < shape.n_expert < shape.moe_top_k:
        raise UsageError(
            f"--moe-top-k {shape.moe_top_k} exceeds the experts: use --moe-top-k {shape.n_expert}"
        )
    if shape.n_expert and not shape.expert_layers:
        raise UsageError(
            f"--moe-every {shape.moe_every} exceeds the layers: use --moe-every {shape.n_layer}"
        )


def _fit_layout(cfg: Config, shape: ModelConfig, world: int) -> Config:
    """Refuse a layout that cannot be built, and choose what the user left open."""
    if world % (cfg.tp * cfg.pp):
        raise UsageError(
            f"--tp {cfg.tp} x --pp {cfg.pp} does not divide the number of ranks ({world}): "
            f"launch with torchrun --nproc-per-node {cfg.tp * cfg.pp}"
        )
    dp = world // (cfg.tp * cfg.pp)
    _must_divide("--tp", cfg.tp, "--n-head", shape.n_head)
    _must_divide("--tp", cfg.tp, "--n-kv-head", shape.n_kv_head)
    _must_divide("--tp", cfg.tp, "--seq-len", cfg.seq_len)
    if len(shape.expert_layers) < shape.n_layer:
        _must_divide("--tp", cfg.tp, "--ffn-hidden", shape.ffn_hidden)
    if shape.vocab_size < cfg.tp:
        raise UsageError(f"--tp {cfg.tp} exceeds the vocabulary: use --vocab-size {cfg.tp}")
    if cfg.ep * cfg.etp > 1 and not shape.n_expert:
        raise UsageError(f"--ep and --etp split experts: add --n-expert {max(2, 2 * cfg.ep)}")
    _must_divide("--ep x --etp", cfg.ep * cfg.etp, "the ranks of a stage", dp * cfg.tp)
    _must_divide("--ep", cfg.ep, "--n-expert", shape.n_expert)
    _must_divide("--etp", cfg.etp, "--ffn-hidden", shape.ffn_hidden)
    _must_divide("--optimizer-instances", cfg.optimizer_instances, "dp", dp)

    virtual = cfg.virtual_stages or (2 if cfg.schedule == "interleaved" else 1)
    if virtual > 1 and cfg.schedule != "interleaved":
        raise UsageError(f"--virtual-stages {virtual} needs --schedule interleaved")
    if cfg.pp * virtual > shape.n_layer:
        raise UsageError(
            f"--pp {cfg.pp} with {virtual} chunk(s) each leaves some of them none of the "
            f"{shape.n_layer} layers: use fewer, or --n-layer {cfg.pp * virtual}"
        )

    _must_divide("dp", dp, "--global-batch-size", cfg.global_batch_size)
    mine = cfg.global_batch_size // dp
    # By default: as large as sits well in a CPU's cache or a GPU's memory, yet enough of them to
    # fill a pipeline.
    limit = (16384 if cfg.device == "cuda" else 2048) // cfg.seq_len
    limit = max(1, min(limit, mine if cfg.pp == 1 else mine // (2 * cfg.pp)))
    micro = cfg.micro_batch_size or max(n for n in range(1, limit + 1) if mine % n == 0)
    _must_divide("--micro-batch-size", micro, "--global-batch-size / dp", mine)
    return dataclasses.replace(cfg, virtual_stages=virtual, micro_batch_size=micro)


def _fit_hardware(cfg: Config) -> Config:
    ranks_here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    device = ("cuda" if gpus else "cpu") if cfg.device == "auto" else cfg.device
    if device == "cuda" and gpus < ranks_here:
        raise UsageError(
            f"{ranks_here} rank(s) here need as many GPUs, not {gpus}: use --device cpu"
        )
    if device == "mps" and not (
        torch.backends.mps.is_available() and ranks_here == 1 and cfg.dtype != "float64"
    ):
        raise UsageError(
            "--device mps needs Apple's GPU, one rank and no float64: use --device cpu"
        )
    if device == "cuda":
        fast_bfloat16 = torch.cuda.get_device_capability(int(os.getenv("LOCAL_RANK", 0))) >= (8, 0)
    else:  # without these instructions bfloat16 is emulated, and ten times slower
        fast_bfloat16 = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    dtype = ("bfloat16" if fast_bfloat16 else "float32") if cfg.dtype == "auto" else cfg.dtype
    return dataclasses.replace(cfg, device=device, dtype=dtype)


class Plan(NamedTuple):
    """Everything that is decided, and checked, before any rank talks to another."""

    cfg: Config
    shape: ModelConfig
    data: "Data"


def prepare(given: dict[str, Any], world: int) -> Plan:
    """From the user's settings to a run that can start on `world` ranks, or a UsageError."""
    cfg, inherited = _fit_hardware(Config(**given)), None
    if cfg.init_from:  # once the run has a checkpoint of its own, the original may be gone
        gone = not os.path.exists(cfg.init_from) and checkpoint.latest(cfg.out_dir)
        source = gone or checkpoint.locate(cfg.init_from)
        manifest = checkpoint.read_manifest(source)
        shape = ModelConfig(**manifest["model"])
        for name in _SHAPE:
            if given.get(name, getattr(shape, name)) != getattr(shape, name):
                raise UsageError(
                    f"--init-from has {_dashed(name)} {getattr(shape, name)}, not {given[name]}: "
                    "leave the flag out"
                )
        cfg = dataclasses.replace(cfg, vocab_size=shape.vocab_size)
        inherited = Tokenizer.load(manifest["tokenizer"], source)
    data = _open_data(cfg, inherited)
    if not cfg.init_from:
        sizes = {name: getattr(cfg, name) for name in _SHAPE}
        sizes["vocab_size"] = data.train.vocab_size
        sizes["n_kv_head"] = cfg.n_kv_head or cfg.n_head
        sizes["ffn_hidden"] = cfg.ffn_hidden or 32 * math.ceil(cfg.n_embd / 12)
        shape = ModelConfig(**sizes)
    _check_shape(shape)
    cfg = dataclasses.replace(
        cfg,
        **{name: getattr(shape, name) for name in _SHAPE},
        min_lr=cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr,
        init_std=(3 * shape.n_embd) ** -0.5 if cfg.init_std is None else cfg.init_std,
    )
    return Plan(_fit_layout(cfg, shape, world), shape, data)


# --- 2. Data -------------------------------------------------------------------------------------

_MAX_TEXT = 256 << 20  # every rank holds all of the text in memory
_USE_PREPARE = "turn it into tokens with `python -m tools.prepare`"
_NOT_TEXT = {
    ".jsonl .ndjson .json": f"is JSON: {_USE_PREPARE}",
    ".parquet .arrow": f"is a table: export it as JSON Lines, and {_USE_PREPARE}",
    ".gz": f"is compressed: unpack it, or {_USE_PREPARE}",
    ".zst .bz2 .xz .zip .7z .tar .tgz .lz4": "is compressed or an archive: unpack it first",
}


class Tokenizer(NamedTuple):
    """What the tokens mean. Training only passes this on, for the tools that turn them to text."""

    about: dict[str, Any]  # "kind" is bytes, characters, huggingface or unknown
    files: dict[str, bytes] = {}

    @classmethod
    def load(cls, about: dict[str, Any], folder: Path) -> "Tokenizer":
        names = [Path(name).name for name in about.get("files", [])]  # never outside the folder
        return cls(about, {name: (folder / name).read_bytes() for name in names})

    def conflicts_with(self, other: "Tokenizer") -> bool:
        a, b = self.about, other.about
        known = "unknown" not in (a["kind"], b["kind"])
        return known and any(a.get(key) != b.get(key) for key in ("kind", "alphabet", "digest"))

    def __str__(self) -> str:
        return self.about.get("name", self.about["kind"])


_BYTES = Tokenizer({"kind": "bytes", "size": 256})
_UNKNOWN = Tokenizer({"kind": "unknown"})
_GPT2 = Tokenizer(  # the digest is of its vocabulary, as tools/_tokenizer.py takes it
    dict(kind="huggingface", name="openai-community/gpt2", size=50257, digest="71cca498f566a6fc")
)


def _read_text(path: Path) -> str:
    """The same text, however an editor saved it: BOM or not, and any line ends."""
    raw = path.read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8")
        offset = text.find("\0")  # the mark of binary data, UTF-32, or UTF-16 with no BOM
        if offset < 0:
            return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        offset = len(text[:offset].encode("utf-16" if utf16 else "utf-8"))
    except UnicodeDecodeError as error:
        offset = error.start
    raise UsageError(
        f"{path} is not UTF-8 text (see byte offset {offset}): convert it with "
        "`iconv -f ITS_ENCODING -t utf-8`, or move it away if it is not text"
    )


class _Source(NamedTuple):
    """One file's tokens."""

    path: Path
    length: int
    array: Callable[[], np.ndarray]
    tokenizer: Tokenizer


def _open_text(path: Path) -> _Source:
    for suffixes, problem in _NOT_TEXT.items():
        if path.suffix.lower() in suffixes.split():
            raise UsageError(f"{path} {problem}")
    tokens = np.frombuffer(_read_text(path).encode(), np.uint8)
    return _Source(path, len(tokens), lambda: tokens, _BYTES)


@functools.lru_cache(maxsize=128)  # each map holds a file descriptor
def _map(path: Path, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,)))


def _open_tokens(path: Path) -> _Source:
    """A .npy, Megatron, llm.c or nanoGPT file. Each says its dtype in its own way."""
    size, offset, count, tokenizer = path.stat().st_size, 0, None, _UNKNOWN
    index = path.with_suffix(".IDX" if path.suffix.isupper() else ".idx")
    try:
        with open(path, "rb") as file:
            head = file.read(12).ljust(12)
            if path.suffix.lower() == ".npy":
                file.seek(8)
                read = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
                (count,), _, dtype = read[head[6] != 1](file)
                offset = file.tell()
            elif index.exists():
                dtype, count = _read_megatron_index(index)
            elif (magic := struct.unpack("<2i", head[:8]))[0] in (20240520, 20240801):
                formats = {(20240520, 1): ("<u2", _GPT2), (20240801, 7): ("<u4", _UNKNOWN)}
                dtype, tokenizer = np.dtype(formats[magic][0]), formats[magic][1]
                offset, count = 1024, int.from_bytes(head[8:], "little")
            elif path.stem.lower() in ("train", "val") or path.with_name("meta.pkl").exists():
                dtype, tokenizer = np.dtype("<u2"), _read_meta(path.with_name("meta.pkl"))
            else:
                raise UsageError(
                    f"{path} has no header or .idx to give its dtype: save it as .npy, or name it "
                    "train.bin or val.bin if it is nanoGPT's uint16"
                )
        if dtype.kind not in "iu":
            raise ValueError(f"it holds {dtype}")
    except (ValueError, KeyError, struct.error) as error:
        raise UsageError(
            f"{path} is not a flat array of integers with a whole, known header "
            f"({str(error).splitlines()[0][:80]}): copy or prepare it again"
        ) from None
    count = math.ceil(size / dtype.itemsize) if count is None else count
    if size != (end := offset + count * dtype.itemsize):
        raise UsageError(
            f"{path} ends at byte {size}, but its {count} tokens end at byte {end}: it is "
            "truncated or damaged; copy or prepare it again"
        )
    if (record := path.with_name("dataset.json")).exists():  # written by tools.prepare
        tokenizer = _read_dataset_record(record) or tokenizer
    return _Source(path, count, functools.partial(_map, path, dtype, offset, count), tokenizer)


def _read_megatron_index(path: Path) -> tuple[np.dtype, int]:
    """After its header, the index has every sequence's length and then every one's byte offset."""
    with open(path, "rb") as file:
        magic, version, code, n, _ = struct.unpack("<9sQBQQ", file.read(34))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or not 0 < 12 * n < path.stat().st_size:
            raise ValueError(f"{path.name} is not a whole Megatron index of version 1")
        dtype = np.dtype({1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}[code])
        (last_length,) = struct.unpack("<i", os.pread(file.fileno(), 4, 34 + 4 * n - 4))
        (last_offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, 34 + 12 * n - 8))
    return dtype, last_offset // dtype.itemsize + last_length


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:  # a pickle's only way to run code
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


@functools.cache
def _read_meta(path: Path) -> Tokenizer:
    if not path.exists():
        return _GPT2
    try:
        with open(path, "rb") as file:
            meta = _PlainUnpickler(file).load()
        size = int(meta["vocab_size"])
        if "itos" not in meta:
            return Tokenizer({"kind": "unknown", "size": size})
        alphabet = [str(meta["itos"][token]) for token in range(len(meta["itos"]))]
        return Tokenizer({"kind": "characters", "size": size, "alphabet": alphabet})
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is not a plain dict with vocab_size ({error}): remove it and give --vocab-size"
        ) from None


@functools.cache
def _read_dataset_record(path: Path) -> Tokenizer | None:
    try:
        dataset = json.loads(path.read_bytes())
        for name in dataset["shards"]:
            (path.parent / name).stat()  # a missing shard is an error, not less data
        return Tokenizer.load(dataset["tokenizer"], path.parent)
    except (ValueError, KeyError, TypeError):
        return None  # some other program's file


class Tokens:
    """Tokens [start, stop) of some files laid end to end."""

    def __init__(
        self, sources: Sequence[_Source], vocab_size: int, start: int = 0, stop: int | None = None
    ) -> None:
        self._sources, self.vocab_size, self._start = sources, vocab_size, start
        self._ends = list(itertools.accumulate(source.length for source in sources))
        self.length = (self._ends[-1] if stop is None else stop) - start

    def read(self, start: int, count: int) -> np.ndarray:
        start, parts = self._start + start, []
        while count:
            number = bisect.bisect_right(self._ends, start)
            source = self._sources[number]
            at = start - (self._ends[number] - source.length)
            part = source.array()[at : at + count].astype(np.int64)
            if part.view(np.uint64).max() >= self.vocab_size:  # negative ones look huge
                bad = int(np.argmax(part.view(np.uint64) >= self.vocab_size))
                raise UsageError(
                    f"{source.path}: token {part[bad]} at position {at + bad} is outside the "
                    f"vocabulary of {self.vocab_size}: repair the file, or raise --vocab-size"
                )
            parts.append(part)
            start, count = start + len(part), count - len(part)
        return np.concatenate(parts)

    def n_windows(self, seq_len: int) -> int:
        return max(0, self.length - 1) // seq_len

    def windows(self, numbers: Sequence[int], seq_len: int) -> np.ndarray:
        """(len(numbers), seq_len + 1): each window's inputs and, one later, its targets."""
        return np.stack([self.read(number * seq_len, seq_len + 1) for number in numbers])

    def fingerprint(self) -> str:
        """Of the tokens, not the paths. Past 16 M tokens, token files are sampled at 256 places,
        so that start-up takes no longer for a terabyte."""
        block, checksum = 1 << 16, 0
        starts: Sequence[int] = range(0, self.length, block)
        if len(starts) > 256 and self._sources[0].tokenizer is not _BYTES:
            starts = [(self.length - block) * i // 255 for i in range(256)]
        for start in starts:
            tokens = self.read(start, min(block, self.length - start))
            checksum = zlib.crc32(tokens.astype("<u4").data, checksum)
        return f"{self.length} tokens, crc32 {checksum:08x}"


class Data(NamedTuple):
    train: Tokens
    val: Tokens
    tokenizer: Tokenizer
    fingerprint: dict[str, str]


def _is_tokens(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def list_files(path: Path) -> list[Path]:
    """A file, or a folder's files that are not hidden, in an order that every system agrees on."""
    if not path.is_dir():
        path.stat()
        return [path]
    files = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    files = [file for file in files if file.name.lower() not in ("thumbs.db", "desktop.ini")]
    if not files:
        raise UsageError(f"{path} is empty: name a file, or a folder with files in it")
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", str(file)))


def _find_splits(path: Path, out_dir: str) -> tuple[list[Path], list[Path]]:
    """The training files and the validation files, told apart by the words in their names."""
    if path.suffix == ".idx" or (not path.exists() and Path(f"{path}.idx").exists()):
        path = Path(str(path).removesuffix(".idx") + ".bin")  # Megatron names the pair by a prefix
    files = list_files(path)
    if path.resolve() in Path(out_dir).resolve().parents:  # the run's own files are not data
        files = [file for file in files if Path(out_dir).resolve() not in file.resolve().parents]
    files = [file for file in files if _is_tokens(file)] or files  # scripts lie beside tokens

    def named(*words: str) -> set[Path]:
        pattern = re.compile(f"(?<![a-z])({'|'.join(words)})(?![a-z])")
        return {file for file in files if pattern.search(str(file.relative_to(path)).lower())}

    train = named("train", "training")
    val, test = named("val", "valid", "validation") - train, named("test") - train
    held_out = val | test if train else val
    return [file for file in files if file not in held_out], [file for file in files if file in val]


def _choose_files(cfg: Config) -> tuple[list[Path], list[Path]]:
    if cfg.data:
        train_files, val_files = _find_splits(Path(cfg.data), cfg.out_dir)
    else:
        train_files, val_files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), []
    if cfg.val_data:
        others, val_files = _find_splits(Path(cfg.val_data), cfg.out_dir)
        val_files = val_files or others
        held_out = {file.resolve() for file in val_files}
        rest = [file for file in train_files if file.resolve() not in held_out]
        train_files = rest or train_files
    if not train_files:
        raise UsageError(f"{cfg.data} has no training files: add one with train in its name")
    return train_files, val_files


def _choose_vocabulary(
    cfg: Config, sources: list[_Source], inherited: Tokenizer | None
) -> tuple[Tokenizer, int]:
    """The files, --vocab-size and the model of --init-from must all agree on what a token is."""
    tokenizer = sources[0].tokenizer
    for source in sources:
        if source.tokenizer.conflicts_with(tokenizer):
            raise UsageError(
                f"{source.path} has another tokenizer ({source.tokenizer}) than {sources[0].path} "
                f"({tokenizer}): prepare them with the same one"
            )
    if tokenizer is _GPT2 and (cfg.vocab_size or 50257) < 50257 and not inherited:
        tokenizer = _UNKNOWN  # GPT-2's is only the custom, and the user knows better
    if inherited and inherited.conflicts_with(tokenizer):
        raise UsageError(
            f"the data's tokenizer ({tokenizer}) is not the model's ({inherited}): use the model's "
            f"data, or `python -m tools.prepare --tokenizer {cfg.init_from}`"
        )
    if inherited and inherited.about["kind"] != "unknown":
        tokenizer = inherited
    vocab_size = cfg.vocab_size or tokenizer.about.get("size")
    if vocab_size is None:
        raise UsageError(
            f"{sources[0].path} does not say how large its vocabulary is: give --vocab-size"
        )
    if vocab_size < tokenizer.about.get("size", 0):
        needed = tokenizer.about["size"]
        raise UsageError(
            f"{tokenizer} has {needed} tokens, not {vocab_size}: use --vocab-size {needed}"
        )
    return tokenizer, vocab_size


def _open_data(cfg: Config, inherited: Tokenizer | None) -> Data:
    train_files, val_files = _choose_files(cfg)
    files = train_files + val_files
    if (size := sum(file.stat().st_size for file in files if not _is_tokens(file))) > _MAX_TEXT:
        raise UsageError(f"{cfg.data} is {size >> 20} MiB, and text may be 256 MiB: {_USE_PREPARE}")
    sources = [_open_tokens(file) if _is_tokens(file) else _open_text(file) for file in files]
    tokenizer, vocab_size = _choose_vocabulary(cfg, sources, inherited)

    if val_files:
        train = Tokens(sources[: len(train_files)], vocab_size)
        val = Tokens(sources[len(train_files) :], vocab_size)
    else:
        cut = sum(source.length for source in sources) * 9 // 10
        train, val = Tokens(sources, vocab_size, stop=cut), Tokens(sources, vocab_size, start=cut)
    for name, split in ("training", train), ("validation", val):
        if not split.n_windows(cfg.seq_len):
            shorter = f", or --seq-len {split.length - 1}" if split.length > 1 else ""
            raise UsageError(
                f"the {name} split has {split.length} tokens, and one window needs "
                f"{cfg.seq_len + 1}: use more data{shorter}"
            )
    return Data(train, val, tokenizer, {"train": train.fingerprint(), "val": val.fingerprint()})


def shuffled(samples: np.ndarray, n_windows: int, seed: int) -> np.ndarray:
    """The window for each sample number. Each epoch is a permutation that is never written out: a
    Feistel network permutes the cells of a square, and a number that lands in one of its few spare
    cells goes through again."""
    epochs, windows = np.divmod(samples, n_windows)
    side, keys = math.isqrt(n_windows - 1) + 1, hash32(seed, epochs, np.arange(4)[:, None])
    pending = np.arange(len(samples))
    while len(pending):
        row, column = np.divmod(windows[pending], side)
        for key in keys[:, pending]:  # each round can be undone, so no two numbers ever meet
            row, column = column, (row + hash32(key ^ column)) % side
        windows[pending] = row * side + column
        pending = pending[windows[pending] >= n_windows]
    return windows


# --- 3. The update -------------------------------------------------------------------------------


def learning_rate(cfg: Config, step: int) -> float:
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    done = (step - cfg.warmup_steps) / (cfg.steps - cfg.warmup_steps)
    height = {
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / 0.4),  # warm-up, stable, and decay over the last 40%
        "constant": 1.0,
    }[cfg.lr_schedule]
    return cfg.lr * height + (cfg.min_lr or 0.0) * (1 - height)


def _orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each (rows <= columns) matrix towards 1, by Newton-Schulz."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class _Optimizer:
    """AdamW, or Muon for the blocks' matrices and AdamW for the rest, on this rank's shares."""

    def __init__(self, cfg: Config, data_parallel: parallel.DataParallel) -> None:
        self.cfg, self.buckets = cfg, data_parallel.buckets
        self.updates = 0  # the steps that were not skipped
        self.shares = [share for share in data_parallel.shares if len(share.weights)]
        self.state: dict[parallel.Shard, dict[str, Tensor]] = {}
        for shard, _, weights, _ in self.shares:
            names = ["momentum"] if self._by_muon(shard) else ["exp_avg", "exp_avg_sq"]
            self.state[shard] = {name: torch.zeros_like(weights) for name in names}

    def _by_muon(self, shard: parallel.Shard) -> bool:
        return self.cfg.optimizer == "muon" and shard.role in ("input", "output")

    def step(self, lr: float) -> None:
        cfg, shares = self.cfg, [share for share in self.shares if not self._by_muon(share.shard)]
        for dimensions, decay in (2, cfg.weight_decay), (1, 0.0):
            alike = [share for share in shares if len(share.shard.shape) == dimensions]
            adamw(
                [share.weights for share in alike],
                [share.grad for share in alike],
                [self.state[share.shard]["exp_avg"] for share in alike],
                [self.state[share.shard]["exp_avg_sq"] for share in alike],
                [],
                list(self.buckets[0].grads.new_full([len(alike)], self.updates).float()),
                lr=lr,
                beta1=cfg.beta1,
                beta2=cfg.beta2,
                eps=1e-8,
                weight_decay=decay,
                fused=True,
                amsgrad=False,
                maximize=False,
            )
        self.updates += 1
        for bucket in self.buckets:
            if any(self._by_muon(share.shard) for share in bucket.shares):
                self._muon(bucket, lr)

    def _muon(self, bucket: parallel.Bucket, lr: float) -> None:
        """Muon (Jordan et al. 2024) orthogonalises each matrix's momentum. Doing that to a piece
        of a matrix would be another optimizer in every layout, so the pieces are put together."""
        mine = [s for s in bucket.shares if self._by_muon(s.shard) and len(s.weights)]
        for share in mine:
            momentum = self.state[share.shard]["momentum"].lerp_(share.grad, 1 - self.cfg.beta1)
            share.grad.lerp_(
                momentum, self.cfg.beta1
            )  # Nesterov; the direction replaces the gradient
        bucket.replicas.sharers.all_gather(bucket.grads)()
        for rows, columns in dict.fromkeys(share.shard.shape for share in mine):
            alike = [share for share in mine if share.shard.shape == (rows, columns)]
            whole = [parallel.all_gather(s.shard.grad, s.shard.split, dim=0) for s in alike]
            x = torch.stack(whole).to(getattr(torch, self.cfg.dtype))
            x = _orthogonalise(x) if rows <= columns else _orthogonalise(x.mT).mT
            scale = 0.2 * math.sqrt(max(rows, columns))  # as large as AdamW's updates (Liu 2025)
            for share, update in zip(alike, x.flatten(1), strict=True):
                share.weights.mul_(1 - lr * self.cfg.weight_decay)
                share.weights.add_(update[share.start :][: len(share.weights)], alpha=-lr * scale)


def _use_the_cpu_well(cfg: Config) -> None:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks_here > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's blanket default
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ranks_here))
    if ranks_here > 1 and cfg.device == "cpu" and sys.platform == "linux":
        with contextlib.suppress(OSError):  # or gloo's threads interrupt the one that they wait for
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(OSError, AttributeError):
        # glibc hands large freed blocks back to the kernel, and the next step faults them in again.
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def start_mesh(cfg: Config) -> parallel.Mesh:
    """Set this process up for its device, and join its groups. Call `parallel.connect` first."""
    _use_the_cpu_well(cfg)
    device = torch.device(cfg.device)
    if cfg.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    backend, timeout = "nccl" if cfg.device == "cuda" else "gloo", timedelta(seconds=cfg.timeout)
    return parallel.build_mesh(
        *((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)),
        device,
        lambda ranks: dist.new_group(ranks, timeout, backend),
        tp=cfg.tp,
        pp=cfg.pp,
        ep=cfg.ep,
        etp=cfg.etp,
        optimizer_instances=cfg.optimizer_instances,
    )


def _fuse(function: Callable) -> Callable:
    """torch.compile, with room for a function's variants: training or not, and experts' sizes."""
    import torch._dynamo  # takes a second, so only on demand

    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function)


class Trainer:
    """One rank's part of the model and the optimizer, and the step that all ranks take together."""

    def __init__(self, plan: Plan, mesh: parallel.Mesh) -> None:
        cfg, self.data, self.mesh = plan.cfg, plan.data, mesh
        self.cfg, self.state, self._micro = cfg, TrainState(), cfg.micro_batch_size or 1
        self.model = model = Transformer(
            plan.shape,
            cfg.seq_len,
            mesh,
            dtype=getattr(torch, cfg.dtype),
            virtual_stages=cfg.virtual_stages or 1,
            dropout=cfg.dropout,
            balance_coef=cfg.moe_aux_coef,
            fuse=_fuse if cfg.compile else lambda function: function,
        )
        self._zeros = functools.partial(torch.zeros, dtype=model.master, device=mesh.device)
        self.data_parallel = parallel.DataParallel(model.layers)
        self.optimizer = _Optimizer(cfg, self.data_parallel)
        activation = functools.partial(self._zeros, self._micro, cfg.seq_len // cfg.tp, cfg.n_embd)
        self.pipeline = parallel.Pipeline(
            model.chunks, mesh, self.data_parallel, cfg.schedule, cfg.recompute, activation
        )
        wanted = max(1, cfg.eval_tokens // cfg.seq_len) if cfg.eval_tokens else math.inf
        self.n_val = int(min(self.data.val.n_windows(cfg.seq_len), wanted))

    def step(
        self, votes: Callable[[], Sequence[bool]] = tuple
    ) -> tuple[dict[str, Any], list[bool]]:
        """One update. Returns its metrics and, for each of `votes`, whether any rank said yes."""
        cfg, state = self.cfg, self.state
        # Every rank reads the whole global batch, so all of them notice a bad token together.
        samples = state.consumed_train_samples + np.arange(cfg.global_batch_size)
        order = shuffled(samples, self.data.train.n_windows(cfg.seq_len), cfg.seed)
        windows = self.data.train.windows(order.tolist(), cfg.seq_len)
        noise = self.model.dropout_keys(cfg.seed, samples)
        batches = self._my_batches(windows, len(samples), noise)

        for bucket in self.data_parallel.buckets:
            bucket.grads.zero_()
        self.pipeline.run(batches, train=True)  # forward, backward, and the sums over replicas
        metrics, agreed = self._sum_reports(batches, self.data_parallel.squared_norm(), votes())

        state.step += 1
        state.consumed_train_samples += len(samples)
        norm, lr = metrics["grad_norm"], learning_rate(cfg, state.step)
        if math.isfinite(norm):  # every rank has the same number, so all decide alike
            if 0 < cfg.grad_clip < norm + 1e-6:
                for bucket in self.data_parallel.buckets:
                    bucket.my_grads.mul_(cfg.grad_clip / (norm + 1e-6))
            self.optimizer.step(lr)  # my shares only
            self.data_parallel.start_gathers()  # the others' arrive during the next forward pass
        else:
            state.skipped_train_samples += len(samples)
            metrics["skipped"] = True
        return {"step": state.step, **metrics, "lr": lr}, agreed

    def evaluate(self, give_up: Callable[[], bool] = bool) -> float | None:
        """The mean loss of the first `n_val` validation windows; None if any rank gave up."""
        total, size = 0.0, self.cfg.global_batch_size
        for first in range(0, self.n_val, size):
            numbers = range(first, min(first + size, self.n_val))
            windows = self.data.val.windows(numbers, self.cfg.seq_len)
            padding = -len(windows) % (self.mesh.dp.size * self._micro)
            windows = np.pad(windows, [(0, padding), (0, 0)], constant_values=-1)
            batches = self._my_batches(windows, self.n_val, noise=None)
            self.pipeline.run(batches, train=False)
            metrics, (gave_up,) = self._sum_reports(batches, self._zeros(()), [give_up()])
            if gave_up and numbers.stop < self.n_val:
                return None
            total += metrics["loss"]
        return total

    def _my_batches(self, windows: np.ndarray, n_total: int, noise: Tensor | None) -> list[Batch]:
        """This data-parallel rank's sequences of a global batch, cut into micro-batches."""
        mine, device = self.mesh.dp.span(len(windows)), self.mesh.device

        def cut(x: Tensor) -> Sequence[Tensor]:
            x = x[mine.start : mine.stop]
            if device.type == "cuda":  # from pinned memory, the copy does not wait for the GPU
                x = x.pin_memory().to(device, non_blocking=True)
            return x.to(device).split(self._micro)

        scale = 1 / (n_total * self.cfg.seq_len)
        noises = itertools.repeat(None) if noise is None else cut(noise)
        pairs = zip(cut(torch.from_numpy(windows)), noises, strict=False)
        return [self.model.batch(tokens, scale, keys) for tokens, keys in pairs]

    def _sum_reports(
        self, batches: list[Batch], squared_norm: Tensor, votes: Sequence[bool]
    ) -> tuple[dict[str, Any], list[bool]]:
        """The step's one reduction of numbers, and its one wait for the GPU. It has the same shape
        on every rank, whichever layers that holds."""
        layers, n_expert = self.model.cfg.expert_layers, self.cfg.n_expert
        sums = self._zeros(3 + len(votes) + len(layers) * n_expert)
        numbers, ballots, load = sums.split([3, len(votes), len(layers) * n_expert])
        numbers[0] += squared_norm
        for batch in batches:
            numbers[1] += 0.0 if batch.loss is None else batch.loss
            for layer, balance in batch.balance.items():
                numbers[2] += balance
                load.view(len(layers), -1)[layers.index(layer)] += batch.load[layer]
        for ballot, vote in zip(ballots, votes, strict=True):
            ballot.fill_(vote)
        self.mesh.world.all_reduce(sums)()

        squared, loss, aux_loss, *rest = sums.tolist()
        metrics: dict[str, Any] = {"loss": loss, "grad_norm": math.sqrt(squared)}
        if layers:
            counts = np.reshape(rest[len(votes) :], (len(layers), n_expert))
            # The busiest expert of any layer, against an even share.
            metrics |= {"aux_loss": aux_loss, "expert_load": float(counts.max() / counts.mean())}
        return metrics, [count > 0 for count in rest[: len(votes)]]

    def boxes(self, optimizer: bool = True, once: bool = False) -> list[Box]:
        """My shares of the weights and the optimizer state; with `once`, not if they are copies."""
        boxes = []
        for shard, start, weights, _ in self.optimizer.shares:
            if not (once and shard.replicas.copies.rank):
                tensors = {"model": weights} | (self.optimizer.state[shard] if optimizer else {})
                for kind, tensor in tensors.items():
                    boxes.append(Box(f"{kind}.{shard.name}", shard.shape, start, tensor))
        return boxes

    def load(self, path: Path, manifest: dict[str, Any], optimizer: bool) -> None:
        checkpoint.load(path, manifest, self.boxes(optimizer))
        self.data_parallel.start_gathers()


# --- 4. Logs -------------------------------------------------------------------------------------

_BFLOAT16_TFLOPS = {  # each card's peak without sparsity; the first name that matches counts
    **{"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "B200": 2250},
    **{"A100": 312, "L40S": 362, "RTX 4090": 165},
}


class _Journal:
    """A file that only grows. What a full disk refuses is kept, and written when there is room."""

    def __init__(self, path: Path, keep: int = 0) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        os.ftruncate(self._file, keep)
        self.end, self._unwritten = keep, b""
        self._error: OSError | None = None

    def write(self, content: bytes) -> None:
        self._unwritten += content
        try:
            while self._unwritten:
                written = os.pwrite(self._file, self._unwritten, self.end)
                self.end, self._unwritten = self.end + written, self._unwritten[written:]
            self._error = None
        except OSError as error:
            self._error = error

    def sync(self) -> None:
        if self._error:
            raise self._error
        os.fsync(self._file)


def _read_history(out_dir: Path, step: int) -> tuple[int, bytes]:
    """The length of metrics.jsonl up to the end of `step`, and that step's line if it has one."""
    length, last = 0, b""
    unreadable = contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError)
    with unreadable, open(out_dir / "metrics.jsonl", "rb") as file:
        for line in file:
            if not line.endswith(b"\n") or (number := json.loads(line)["step"]) > step:
                break
            length, last = length + len(line), line if number == step else b""
    return length, last


class _History:
    """metrics.jsonl and TensorBoard, written by rank 0. A launch that resumes after step N first
    takes back whatever came after N, so that every step appears exactly once."""

    def __init__(self, out_dir: Path, resumed: int | None, cfg: Config) -> None:
        from tensorboard.compat.proto import event_pb2  # only this rank pays for the import
        from tensorboard.summary.writer.record_writer import RecordWriter

        first = 0 if resumed is None else resumed + 1
        length, self._resumed_line = _read_history(out_dir, first - 1)
        self._lines = _Journal(out_dir / "metrics.jsonl", keep=length)
        # TensorBoard reads files in the order of their names, which usually hold a clock's time.
        # Counting launches keeps them in order on any machine.
        folder = out_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        earlier = folder.glob("events.out.tfevents." + "[0-9]" * 6)
        number = 1 + max((int(path.suffix[1:]) for path in earlier), default=0)
        self._events = _Journal(folder / f"events.out.tfevents.{number:06d}")
        self._event_type, self._records = event_pb2.Event, RecordWriter(self._events)
        self._event(file_version="brain.Event:2")
        self._event(step=first, session_log={"status": "START"})  # hides earlier steps >= first
        text = "\n".join(f"    {name} = {value!r}" for name, value in vars(cfg).items())
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")]}
        as_text = {"plugin_data": {"plugin_name": "text"}}
        config = {"tag": "config", "tensor": tensor, "metadata": as_text}
        self._event(step=first, summary={"value": [config]})

    def _event(self, **fields: Any) -> None:
        self._records.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())

    def add(self, metrics: dict[str, Any]) -> None:
        values = [
            {"tag": "val/loss" if name == "val_loss" else f"train/{name}", "simple_value": value}
            for name, value in metrics.items()
            if name != "step"
        ]
        self._event(step=metrics["step"], summary={"value": values})
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        if self._resumed_line and line["step"] == json.loads(self._resumed_line)["step"]:
            self._lines.end -= len(self._resumed_line)  # a late evaluation extends its step's line
            line = json.loads(self._resumed_line) | line
        self._resumed_line = b""
        self._lines.write(json.dumps(line).encode() + b"\n")

    def sync(self) -> None:
        self._lines.sync()
        self._events.sync()


class _Console:
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, silent: bool) -> None:
        self._silent, self._terminal, self._drawn = silent, sys.stdout.isatty(), 0.0
        self._speeds: deque[float] = deque(maxlen=25)

    def say(self, text: str, end: str = "\n") -> None:
        if not self._silent:
            with contextlib.suppress(OSError):  # a closed terminal must not stop a save
                print(("\r\x1b[K" if self._terminal else "") + text, end=end, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"WARNING: {text}")

    def progress(self, metrics: dict[str, Any], cfg: Config) -> None:
        step = metrics["step"]
        parts = [f"step {step:>{len(str(cfg.steps))}}/{cfg.steps}"]
        if "skipped" in metrics:
            self.warn(f"step {step} is skipped: its gradient is not finite")
        if "loss" in metrics:
            self._speeds.append(metrics["tokens_per_s"])
            speed = sorted(self._speeds)[len(self._speeds) // 2]
            left = round((cfg.steps - step) * cfg.global_batch_size * cfg.seq_len / speed)
            parts += [f"loss {metrics['loss']:.4f}", f"{speed:,.0f} tokens/s"]
            parts += [f"MFU {metrics['mfu']:.0%}"] if "mfu" in metrics else []
            parts += [f"{timedelta(seconds=left)} left"]
        if "val_loss" in metrics:
            self.say("  ".join([*parts, f"val loss {metrics['val_loss']:.4f}"]))
        elif not self._terminal and (step % cfg.log_every == 0 or step == 1):
            self.say("  ".join(parts))
        elif self._terminal and time.monotonic() > self._drawn + 0.1:
            self._drawn, bar = time.monotonic(), ("#" * (20 * step // cfg.steps)).ljust(20, ".")
            self.say("  ".join([f"[{bar}]", *parts])[: shutil.get_terminal_size()[0] - 1], end="")


def _describe_run(plan: Plan, held: list[int]) -> str:
    cfg, shape, data = plan
    dp = len(held) // (cfg.tp * cfg.pp)
    epochs = cfg.steps * cfg.global_batch_size * cfg.seq_len / data.train.length
    experts = f", {cfg.n_expert} experts ({shape.count_parameters(active=True):,} active)"
    layout = f"dp {dp} x tp {cfg.tp} x pp {cfg.pp}" + (f" ({cfg.schedule})" if cfg.pp > 1 else "")
    layout += f", ep {cfg.ep} x etp {cfg.etp}" if cfg.n_expert else ""
    per_rank = " to ".join(f"{count:,}" for count in sorted({min(held), max(held)}))
    source = cfg.data or "Python's standard library"
    return (
        f"model   {shape.count_parameters():,} parameters: {cfg.n_layer} layers of width "
        f"{cfg.n_embd}, vocabulary {shape.vocab_size:,}{experts if cfg.n_expert else ''}\n"
        f"layout  {layout} on {cfg.device}, {cfg.dtype}; {per_rank} parameters per rank\n"
        f"data    {source} ({data.tokenizer}): {data.train.length:,} training and "
        f"{data.val.length:,} validation tokens\n"
        f"run     {cfg.steps:,} steps of {cfg.global_batch_size} x {cfg.seq_len} tokens "
        f"({epochs:.2f} epochs) with {cfg.optimizer}, in {cfg.out_dir}"
    )


def _measure(plan: Plan, mesh: parallel.Mesh, seconds: float) -> dict[str, float]:
    """Speed and this rank's peak memory, and on a known GPU the share of its peak FLOP/s."""
    cfg, shape, _ = plan
    speed = cfg.global_batch_size * cfg.seq_len / seconds
    if cfg.device != "cuda":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
        return {"tokens_per_s": speed, "memory_mb": megabytes}
    metrics = {"tokens_per_s": speed, "memory_mb": torch.cuda.max_memory_allocated() / 1e6}
    card = torch.cuda.get_device_name()
    peaks = [peak for name, peak in _BFLOAT16_TFLOPS.items() if name in card]
    if peaks and cfg.dtype == "bfloat16":  # as in PaLM's appendix B; a lookup is not a product
        lookup = 0 if cfg.tie_embeddings else shape.vocab_size * cfg.n_embd
        flops = 6 * (shape.count_parameters(active=True) - lookup)
        flops += 12 * cfg.n_layer * cfg.n_embd * cfg.seq_len
        metrics["mfu"] = speed * flops / (peaks[0] * 1e12 * mesh.world.size)
    return metrics


# --- 5. The run ----------------------------------------------------------------------------------

_MAX_SKIPS = 3  # steps in a row with a non-finite gradient that fail the run


class _Lifeline:
    """This rank's link to the outside: requests to stop, and status.json.

    A signal only leaves a note here. A rank that acted on it alone would leave the others waiting
    in a collective, so it becomes a vote, and all ranks stop after the same step.
    """

    def __init__(self) -> None:
        self.reason: str | None = None  # why this rank wants to stop
        self.deadline = math.inf
        self.out_dir: Path | None = None  # set once the folder is ours to write in
        self.launch, self.failing, self.born = "", False, time.monotonic()
        for number in _STOP_SIGNALS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                signal.signal(number, self._note_signal)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=self._watch, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _note_signal(self, number: int, _: object) -> None:
        self.reason = self.reason or signal.Signals(number).name

    def wants_to_stop(self) -> bool:
        if time.monotonic() > self.deadline:
            self.reason = self.reason or "--time-limit"
        return self.reason is not None

    def _watch(self) -> None:
        """Look out for two things that send no signal, or none that a stuck rank could handle."""
        while not self.failing:
            time.sleep(0.25)
            if os.getppid() != _PARENT:
                self.reason = self.reason or "the launcher died"
                if self.out_dir is None:  # nothing to save, and no launcher to connect through
                    os._exit(1)
            if self._launch_has_failed():  # a peer gave up, and we are still here
                time.sleep(0.75)
                if not self.failing:
                    self._exit_stuck()

    def _exit_stuck(self) -> None:
        @record
        def report() -> None:
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            raise TimeoutError("this rank is stuck at\n" + "".join(traceback.format_stack(frame)))

        with contextlib.suppress(TimeoutError):
            report()
        os._exit(1)

    def status(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            if self.out_dir:
                return json.loads((self.out_dir / "status.json").read_bytes())
        return {}

    def _launch_has_failed(self) -> bool:
        status = self.status()
        return (status.get("state"), status.get("launch")) == ("failed", self.launch)

    def report(self, state: str, step: int, **more: Any) -> None:
        """Replace status.json in one move. The first failure stands: it caused the others."""
        if self.out_dir and not self._launch_has_failed():
            status = {"state": state, "step": step, "launch": self.launch} | more
            draft = self.out_dir / f".status_{os.environ.get('RANK', 0)}"
            with contextlib.suppress(OSError):  # a full disk must not hide the real error
                draft.write_text(json.dumps(status) + "\n")
                draft.replace(self.out_dir / "status.json")


class _Run:
    """A `Trainer` tied to its folder."""

    def __init__(self, plan: Plan, lifeline: _Lifeline) -> None:
        self.plan, self.cfg, self.lifeline = plan, plan.cfg, lifeline
        self.out_dir = Path(self.cfg.out_dir)
        lifeline.launch = parallel.connect(timedelta(seconds=self.cfg.timeout))
        self.saver = checkpoint.Checkpointer(
            self.out_dir, dist.group.WORLD, self.cfg.keep_last, lifeline.launch
        )
        self.leader = self.saver.rank == 0
        self.console = _Console(silent=not self.leader)
        self.saver.lock(self.console.warn)
        self.trainer = Trainer(plan, start_mesh(self.cfg))
        self.history: _History | None = None
        self.skips = 0  # non-finite steps in a row
        self.last_save = time.monotonic()

    def loop(self, evaluation_owed: bool) -> bool:
        """Train until the last step (True) or until the ranks agree to stop (False)."""
        cfg, trainer, state = self.cfg, self.trainer, self.trainer.state
        last = cfg.steps if cfg.stop_after is None else min(cfg.steps, cfg.stop_after)
        stop = any(self.saver.together(self.lifeline.wants_to_stop))
        if evaluation_owed and not self._log({"step": state.step}, evaluate=True):
            return False

        while state.step < last and not stop:
            began = time.perf_counter()
            metrics, (stop, save_by_clock) = trainer.step(self._votes)
            metrics |= _measure(self.plan, trainer.mesh, time.perf_counter() - began)

            self.skips = self.skips + 1 if "skipped" in metrics else 0
            if self.skips >= _MAX_SKIPS:
                self._log(metrics, evaluate=False)
                self._diverged(f"the gradient was not finite {self.skips} steps in a row")

            if evaluate := self._evaluation_due(state.step):
                state.consumed_valid_samples += trainer.n_val
            if not self._log(metrics, evaluate):
                return False

            self._poll()  # the save in the background, if there is one
            save_by_step = cfg.save_every > 0 and state.step % cfg.save_every == 0
            if (save_by_step or save_by_clock) and not self.skips:
                self._save()
        return state.step >= cfg.steps

    def start(self) -> None:
        """Resume or begin, run the loop, and leave the folder in order."""
        cfg, lifeline, trainer = self.cfg, self.lifeline, self.trainer
        resumed = self._restore()
        state = trainer.state
        held = self.saver.together(lambda: sum(p.numel() for p in trainer.model.parameters()))
        self.console.say(_describe_run(self.plan, held))
        # An evaluation is owed before the first step, or if a stop cut the last one short.
        line = self.saver.on_rank_0(lambda: _read_history(self.out_dir, state.step)[1])
        owed = self._evaluation_due(state.step) and not (resumed and b"val_loss" in line)
        self.saver.tidy()
        lifeline.out_dir = self.out_dir
        if state.step >= cfg.steps and not owed:
            self.console.say(f"already finished at step {state.step}; raise --steps to go on")
            if self.leader and lifeline.status().get("state") != "finished":
                lifeline.report("finished", state.step)
            return

        if resumed:
            self.console.say(f"resumed from step {state.step}")
        elif owed:
            state.consumed_valid_samples += trainer.n_val
        if self.leader:
            if not resumed and lifeline.status():
                self.console.warn("the last launch left no checkpoint; starting again from step 0")
            lifeline.report("running", state.step)
            self.history = _History(self.out_dir, state.step if resumed else None, cfg)
        try:
            finished = self.loop(owed)
        except UsageError:  # a bad token: all ranks met it together, between two updates
            self._save_now()
            raise
        self._save_now()
        reason = next(filter(None, self.saver.together(lambda: lifeline.reason)), "--stop-after")
        if self.leader and finished:
            lifeline.report("finished", state.step)
            self.console.say(f"finished; saved {checkpoint.latest(self.out_dir)}")
        elif self.leader:
            lifeline.report("stopped", state.step, reason=reason)
            advice = "without it " if reason == "--stop-after" else ""
            self.console.say(f"saved at step {state.step} ({reason}); run again {advice}to go on")

    def _votes(self) -> list[bool]:
        """Stop? Save? Signals and clocks differ between ranks, so both are put to the vote."""
        minutes = (time.monotonic() - self.last_save) / 60
        return [self.lifeline.wants_to_stop(), 0 < self.cfg.save_minutes <= minutes]

    def _evaluation_due(self, step: int) -> bool:
        cfg = self.cfg
        if step == 0:  # worth knowing of a model that has been trained before
            return cfg.steps == 0 or cfg.init_from is not None
        return step == cfg.steps or (cfg.eval_every > 0 and step % cfg.eval_every == 0)

    def _log(self, metrics: dict[str, Any], evaluate: bool) -> bool:
        """Evaluate if asked, and record the step. False if a stop cut the evaluation short."""
        try:
            loss = self.trainer.evaluate(self.lifeline.wants_to_stop) if evaluate else None
            if loss is not None:
                metrics["val_loss"] = loss
        finally:  # the step itself happened, whatever became of its evaluation
            if self.history and len(metrics) > 1:
                self.history.add(metrics)
                self.console.progress(metrics, self.cfg)
                if metrics["step"] % self.cfg.log_every == 0:
                    self.lifeline.report("running", metrics["step"])
        if not math.isfinite(loss or 0.0):
            self._diverged("the validation loss is not finite")
        return loss is not None or not evaluate

    def _diverged(self, symptom: str) -> NoReturn:
        self._poll(wait=True)
        raise RunError(f"{symptom} at step {self.trainer.state.step}: lower --lr")

    def _restore(self) -> bool:
        """Load the folder's newest good checkpoint (True), or else the initial weights (False)."""
        cfg, trainer = self.cfg, self.trainer
        if found := self.saver.find(self.console.warn):
            path, manifest, trainer.state = found
            self._check_same_run(manifest)
            trainer.load(path, manifest, optimizer=True)
            trainer.optimizer.updates, self.skips = manifest["updates"], manifest["skips_in_a_row"]
        elif cfg.init_from:
            path = self.saver.on_rank_0(lambda: checkpoint.locate(cfg.init_from or ""))
            trainer.load(path, self.saver.verify(path), optimizer=False)
        else:
            trainer.model.initialize(cfg.seed, cfg.init_std or 0.0)
        return bool(found)

    def _identity(self) -> dict[str, Any]:
        cfg, shape, data = self.plan
        return {"model": vars(shape), "config": vars(cfg), "data": data.fingerprint}

    def _check_same_run(self, manifest: dict[str, Any]) -> None:
        """The layout and the hyper-parameters may change. These would make it another run."""

        def fixed(run: dict[str, Any]) -> dict[str, Any]:
            flags = {name: run["config"].get(name) for name in ("seq_len", "seed", "optimizer")}
            data = {f"{split} data of": text for split, text in run["data"].items()}
            return {_dashed(name): value for name, value in (run["model"] | flags).items()} | data

        old, new = fixed(manifest), fixed(self._identity())
        changes = [
            f"{name} {old.get(name)} (now {new[name]})"
            for name in new
            if old.get(name) != new[name]
        ]
        if Tokenizer(manifest["tokenizer"]).conflicts_with(self.plan.data.tokenizer):
            changes.append(f"another tokenizer ({Tokenizer(manifest['tokenizer'])})")
        if changes:
            raise UsageError(
                f"{self.cfg.out_dir} holds a run with {'; '.join(changes)}: use a new --out-dir, "
                f"with --init-from {self.cfg.out_dir} to start from its weights"
            )

    def _save(self) -> None:
        self._poll(wait=True)
        trainer, tokenizer = self.trainer, self.plan.data.tokenizer
        info = self._identity() | {"tokenizer": tokenizer.about}
        info |= {"updates": trainer.optimizer.updates, "skips_in_a_row": self.skips}
        sync = self.history.sync if self.history else lambda: None  # never ahead of the history
        self.saver.save(trainer.state, trainer.boxes(once=True), info, tokenizer.files, sync)
        self.last_save = time.monotonic()

    def _poll(self, wait: bool = False) -> None:
        try:
            self.saver.poll(wait)
        except CheckpointError as error:
            self.console.warn(f"a save failed, and the next will try again: {error}")

    def _save_now(self) -> None:
        """The last save of a launch. There is no next one, so its failure is the run's."""
        self._poll(wait=True)
        if self.saver.saved_step != self.trainer.state.step:
            self._save()
            self.saver.poll(wait=True)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Keep the traceback out of the error file where the message says it all."""
    try:
        yield
    except (RunError, CheckpointError):
        sys.tracebacklimit = 0
        raise


@record  # writes an exception to the error file from which torchrun names the root cause
@one_line_errors()
def _train(argv: Sequence[str]) -> None:
    lifeline, run = _Lifeline(), None
    try:
        with user_errors():
            plan = prepare(parse_flags(argv), int(os.environ.get("WORLD_SIZE", 1)))
        if plan.cfg.time_limit is not None:
            lifeline.deadline = lifeline.born + plan.cfg.time_limit
        run = _Run(plan, lifeline)
        run.start()
    except Exception as error:
        lifeline.failing = True
        step, rank = run.trainer.state.step if run else 0, int(os.environ.get("RANK", 0))
        lifeline.report("failed", step, rank=rank, error=f"{type(error).__name__}: {error}")
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            # We only lost a peer. torchrun blames the earliest failure, in whole seconds.
            time.sleep(2.5)
        raise


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """A file that the user named and that cannot be read is bad input, not a crash."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot use {error.filename}: {error.strerror}; check the path") from None


def run_and_exit(task: Callable[[], int | None]) -> NoReturn:
    """Run a command, and end the process without Python's slow tear-down, in which gloo can abort
    or the peers of a failed rank can overtake it."""
    try:
        code = task() or 0
    except (RunError, CheckpointError) as error:
        code = 2 if isinstance(error, UsageError) else 1
        if os.environ.get("LOCAL_RANK", "0") == "0":  # every rank has the same to say
            with contextlib.suppress(OSError):
                print(f"error: {error}", file=sys.stderr)
    except Exception:
        code = 1
        with contextlib.suppress(OSError):
            traceback.print_exc()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    run_and_exit(lambda: _train(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    main()
