"""The file formats that hold tokens."""

import functools
import json
import math
import os
import pickle
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from support.errors import UsageError
from support.text import NOT_TEXT, read_text
from support.tokenizer import BYTES, GPT2, UNKNOWN, Tokenizer


class Source(NamedTuple):
    """One file's tokens."""

    path: Path
    length: int
    array: Callable[[], np.ndarray]
    tokenizer: Tokenizer


def open_text(path: Path) -> Source:
    for suffixes, problem in NOT_TEXT.items():
        if path.suffix.lower() in suffixes.split():
            raise UsageError(f"{path} {problem}")
    tokens = np.frombuffer(read_text(path).encode(), np.uint8)
    return Source(path, len(tokens), lambda: tokens, BYTES)


@functools.lru_cache(maxsize=128)  # each map holds a file descriptor
def _map(path: Path, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,)))


def open_tokens(path: Path) -> Source:
    """A .npy, Megatron, llm.c or nanoGPT file. Each says its dtype in its own way."""
    size, offset, count, tokenizer = path.stat().st_size, 0, None, UNKNOWN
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
                formats = {(20240520, 1): ("<u2", GPT2), (20240801, 7): ("<u4", UNKNOWN)}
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
    return Source(path, count, functools.partial(_map, path, dtype, offset, count), tokenizer)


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
        return GPT2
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
