"""The data's files: which there are, what each is for, and the formats that hold tokens."""

import functools
import io
import json
import os
import pickle
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from checkpoint import read_bytes
from support.errors import UsageError
from support.tokenizer import GPT2, UNKNOWN, Tokenizer

USE_PREPARE = "turn it into tokens with `python -m tools.prepare`"


def marked(dtype: str, first: bool = True) -> np.dtype:
    """The dtype of chat data: a token, its loss mask, and whether it begins a conversation, which
    older folders do not say. It cannot be mistaken for plain tokens."""
    return np.dtype([("token", dtype), ("scored", "?"), *[("first", "?")] * first])


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Source(NamedTuple):
    """One file's tokens."""

    path: Path
    dtype: np.dtype
    length: int
    tokenizer: Tokenizer = UNKNOWN
    offset: int = 0
    bare: bool = False  # no header says what it holds
    seq_len: int | None = None  # if it is packed into windows of this length
    stamp: tuple[int, ...] = ()
    checksum: int = 0  # as tools.prepare has recorded it
    skip: int = 0  # tokens of the file that come before these
    content: np.ndarray | None = None  # if it is in memory

    def read(self, at: int, count: int) -> np.ndarray:
        """The file is opened anew each time. So threads share nothing, thousands of shards hold no
        descriptors, and a file that is no longer the one that the run started on is noticed."""
        if self.content is not None:
            return self.content[self.skip + at :][:count]
        size = self.dtype.itemsize
        content = read_bytes(self.path, self.offset + (self.skip + at) * size, count * size)
        if _stamp(self.path.stat()) != self.stamp:
            raise UsageError(f"{self.path} was changed during the run: put it back, and resume")
        return np.frombuffer(content, self.dtype, count)


# --- Tokens --------------------------------------------------------------------------------------


def is_tokens(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def _by_header(path: Path, file: io.BufferedReader) -> Source | None:
    """A .npy, Megatron or llm.c file says its dtype and its length, each in its own way."""
    head = file.read(12).ljust(12)
    magic, version, count = struct.unpack("<2iI", head)
    index = path.with_suffix(".IDX" if path.suffix.isupper() else ".idx")
    if head.startswith(b"\x93NUMPY"):
        array = np.load(path, mmap_mode="r")
        chat = [marked(dtype, first) for dtype in ("<u2", "<u4") for first in (False, True)]
        if array.ndim != 1 or (array.dtype.kind not in "iu" and array.dtype not in chat):
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}")
        return Source(path, array.dtype, len(array), offset=array.offset)
    if path.suffix.lower() == ".bin" and index.exists():
        # After its header, Megatron's index has each sequence's length, and then each one's offset.
        table = np.memmap(index, mode="r")
        name, version, code, n = struct.unpack_from("<9sQBQ", table.data)
        if (name, version) != (b"MMIDIDX\0\0", 1):
            raise ValueError(f"{index.name} is no Megatron index of version 1")
        dtype = np.dtype({1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}[code])
        (last_length,) = struct.unpack_from("<i", table.data, 34 + 4 * n - 4)
        (last_offset,) = struct.unpack_from("<q", table.data, 34 + 12 * n - 8)
        return Source(path, dtype, last_offset // dtype.itemsize + last_length)
    if magic in (20240520, 20240801):  # llm.c
        name, tokenizer = {1: ("<u2", GPT2), 7: ("<u4", UNKNOWN)}[version]
        return Source(path, np.dtype(name), count, tokenizer, 1024)
    if head.startswith(b"PK\3\4"):
        raise UsageError(f"{path} is an archive, as of torch.save: save its tokens with numpy.save")
    return None


def _without_header(path: Path, file: io.BufferedReader, size: int, dtype: str | None) -> Source:
    """By --token-dtype, or else by nanoGPT's convention."""
    meta = path.with_name("meta.pkl")
    nanogpt = path.name.lower() in ("train.bin", "val.bin")
    nanogpt |= path.suffix.lower() == ".bin" and meta.exists()
    # Read as uint16, the upper words of wider tokens are almost zero.
    places = [size * quarter // 32 * 8 for quarter in range(4)]
    blocks = [os.pread(file.fileno(), min(4096, (size - at) // 8 * 8), at) for at in places]
    largest = np.frombuffer(b"".join(blocks), "<u2").reshape(-1, 4).max(0, initial=0).tolist()
    is_wide = size >= 32 and 8 * max(largest[1::2]) < min(512, max(largest[::2]))
    bits = 16 if not is_wide else 32 if any(largest[2:]) else 64
    if not dtype and (is_wide or not nanogpt):
        remedy = "save them with numpy.save" if bits == 64 else f"give --token-dtype uint{bits}"
        raise UsageError(f"{path} has no header. Its tokens look {bits} bits wide: if so, {remedy}")
    kind = np.dtype(dtype or "uint16").newbyteorder("<")
    tokenizer = GPT2 if nanogpt and kind.itemsize == 2 else UNKNOWN
    tokenizer = _read_meta(meta) if meta.exists() else tokenizer
    return Source(path, kind, -(-size // kind.itemsize), tokenizer, bare=True)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:  # a pickle's only way to run code
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


@functools.cache
def _read_meta(path: Path) -> Tokenizer:
    try:
        meta = _PlainUnpickler(io.BytesIO(path.read_bytes())).load()
        alphabet = [str(meta["itos"][token]) for token in range(len(meta.get("itos", [])))]
        kind = {"kind": "characters", "alphabet": alphabet} if alphabet else UNKNOWN.about
        return Tokenizer(kind | {"size": int(meta["vocab_size"])})
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is broken ({error}): remove it, and give --vocab-size") from None


@functools.cache
def _read_record(path: Path) -> dict[str, Any]:
    """What tools.prepare says of its shards; nothing if this is some other program's file."""
    try:
        dataset = json.loads(read_bytes(path))
        for name in dataset["shards"]:
            (path.parent / name).stat()  # a missing shard is an error, not less data
        return dataset | {"tokenizer": Tokenizer(dict(dataset["tokenizer"]))}
    except (ValueError, KeyError, TypeError):
        return {}


def open_tokens(path: Path, token_dtype: str | None) -> Source:
    again, record = "copy or prepare it again", path.with_name("dataset.json")
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        try:
            source = _by_header(path, file)
        except (ValueError, KeyError, EOFError, struct.error) as error:
            problem = f"is cut short, or its header is not of flat integers ({str(error)[:80]!r})"
            raise UsageError(f"{path} {problem}: {again}") from None
        source = source or _without_header(path, file, status.st_size, token_dtype)
    dtype = source.dtype["token"] if source.dtype.names else source.dtype
    if token_dtype and np.dtype(token_dtype).itemsize != dtype.itemsize:
        raise UsageError(f"{path} holds {dtype.name} by its header: leave out --token-dtype")
    if status.st_size != (end := source.offset + source.length * source.dtype.itemsize):
        again += ", or check --token-dtype" if source.bare else ""
        raise UsageError(f"{path} has {status.st_size} bytes, and its tokens need {end}: {again}")
    prepared = _read_record(record) if record.exists() else {}
    if source.dtype.names and not prepared:
        raise UsageError(f"{path} is chat data without its dataset.json: {again}")
    known = {name: prepared[name] for name in prepared.keys() & {"tokenizer", "seq_len"}}
    checksum = prepared.get("checksums", {}).get(path.name, 0)
    return source._replace(stamp=_stamp(status), checksum=checksum, **known)
