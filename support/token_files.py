"""The file formats that hold tokens."""

import functools
import io
import json
import os
import pickle
import struct
import zlib
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from checkpoint import Json, read_bytes
from support.errors import UsageError
from support.tokenizer import GPT2, UNKNOWN, Tokenizer

USE_PREPARE = "turn it into tokens with `python -m tools.prepare`"
_AGAIN = "copy or prepare it again"
# The NumPy dtype for each integer dtype code in the header of a Megatron index.
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The dtype and the tokenizer for each version number in the header of an llm.c file.
_LLM_C_VERSIONS = {1: ("<u2", GPT2), 7: ("<u4", UNKNOWN)}


def marked(dtype: str, first: bool = True) -> np.dtype:
    """The dtype of chat data: a token, its loss mask, and whether it begins a conversation, which
    older folders do not say. It cannot be mistaken for plain tokens."""
    fields = [("token", dtype), ("scored", "?"), ("first", "?")]
    return np.dtype(fields if first else fields[:2])


class Source(NamedTuple):
    """One file's tokens, or a range of them."""

    path: Path
    dtype: np.dtype
    length: int
    tokenizer: Tokenizer = UNKNOWN
    offset: int = 0  # bytes of the header
    is_headerless: bool = False
    seq_len: int | None = None  # if it is packed into windows of this length
    checksum: int = 0  # as tools.prepare has recorded it
    skip: int = 0  # tokens of the file that come before these
    content: np.ndarray | None = None  # if it is in memory
    identity: str = ""  # of the whole file's tokens, whatever its name and format
    status: os.stat_result | None = None  # when it was opened

    @property
    def marks(self) -> tuple[str, ...]:
        """The fields that chat data has beside each token."""
        return (self.dtype.names or ())[1:]

    def read(self, at: int, count: int) -> np.ndarray:
        """`count` entries, from position `at` of this range.

        The file is opened anew each time. So threads share nothing, thousands of shards hold no
        descriptors, and a file that is no longer the one that the run started on is noticed."""
        if self.content is not None:
            return self.content[self.skip + at :][:count]
        size = self.dtype.itemsize
        content = read_bytes(self.path, self.offset + (self.skip + at) * size, count * size)
        if self.status and self._has_changed(self.status):
            raise UsageError(f"{self.path} was changed during the run: put it back, and resume")
        return np.frombuffer(content, self.dtype, count)

    def tokens(self, at: int, count: int) -> np.ndarray:
        """Up to `count` tokens, without their marks."""
        entries = self.read(at, min(count, self.length - at))
        return (entries["token"] if self.marks else entries).astype("<i8")

    def identified(self) -> "Source":
        """A whole file with its identity: the length, and a checksum of three places."""
        checksum = 0
        for start in 0, self.length // 2, max(0, self.length - 1024):
            checksum = zlib.crc32(self.tokens(start, 1024).tobytes(), checksum)
        return self._replace(identity=f"{self.length}-{checksum:08x}")

    def _has_changed(self, then: os.stat_result) -> bool:
        now = self.path.stat()
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        if now.st_ino == then.st_ino:
            return False
        # FUSE may give the same file another inode number, so the content has to tell.
        length = (now.st_size - self.offset) // self.dtype.itemsize
        whole = self._replace(skip=0, length=length, status=None)
        return whole.identified().identity != self.identity


def is_tokens(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def _open_npy(path: Path) -> Source:
    array = np.load(path, mmap_mode="r")
    chat = [marked(dtype, first) for dtype in ("<u2", "<u4") for first in (False, True)]
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.dtype not in chat):
        raise ValueError(f"it holds {array.dtype} of shape {array.shape}")
    return Source(path, array.dtype, len(array), offset=array.offset)


def _open_megatron(path: Path, index: Path) -> Source:
    """After a header of 34 bytes, the index has each sequence's length, and then its offset."""
    table = np.memmap(index, mode="r").data
    # The header begins with a 9-byte signature, the version, the dtype's code and the number of
    # sequences.
    name, version, code, n = struct.unpack_from("<9sQBQ", table)
    if (name, version) != (b"MMIDIDX\0\0", 1):
        raise ValueError(f"{index.name} is no Megatron index of version 1")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    # A length takes 4 bytes and an offset 8. The last entry of each table gives the end of the
    # data.
    (last_length,) = struct.unpack_from("<i", table, 34 + 4 * n - 4)
    (last_offset,) = struct.unpack_from("<q", table, 34 + 12 * n - 8)
    return Source(path, dtype, last_offset // dtype.itemsize + last_length)


def _open_by_header(path: Path, head: bytes) -> Source | None:
    """A .npy, Megatron or llm.c file says its dtype and its length, each in its own way."""
    if head.startswith(b"\x93NUMPY"):
        return _open_npy(path)
    index = path.with_suffix(".IDX" if path.suffix.isupper() else ".idx")
    if path.suffix.lower() == ".bin" and index.exists():
        return _open_megatron(path, index)
    # An llm.c file has a header of 1024 bytes, which begins with one of two magic numbers. `ljust`
    # pads the head of a shorter file so that it can be unpacked.
    magic, version, count = struct.unpack("<2iI", head.ljust(12))
    if magic in (20240520, 20240801):  # llm.c
        dtype, tokenizer = _LLM_C_VERSIONS[version]
        return Source(path, np.dtype(dtype), count, tokenizer, offset=1024)
    # This is the signature of a zip archive.
    if head.startswith(b"PK\3\4"):
        raise UsageError(f"{path} is an archive, as of torch.save: save its tokens with numpy.save")
    return None


def _apparent_bits(path: Path, size: int) -> int:
    """How wide a file's tokens look. Read as uint16, the upper words of wider ones are almost 0."""
    sample = b""
    for quarter in range(4):
        start = size * quarter // 32 * 8  # rounded down to a multiple of 8 bytes
        sample += read_bytes(path, start, min(4096, (size - start) // 8 * 8))
    largest = np.frombuffer(sample, "<u2").reshape(-1, 4).max(0, initial=0).tolist()
    # `largest` has a maximum for each of the four words in 8 bytes. In tokens of 32 bits, words 1
    # and 3 are the upper halves; in tokens of 64 bits, words 2 and 3 are both 0.
    # The tokens count as 16 bits wide if the file is tiny, or if the supposed upper halves are not
    # small: they reach 64, or an eighth of the largest lower half.
    if size < 32 or 8 * max(largest[1::2]) >= min(512, max(largest[::2])):
        return 16
    return 32 if any(largest[2:]) else 64


def _open_without_header(path: Path, size: int, token_dtype: str | None) -> Source:
    """Open a file of bare tokens, whose dtype comes from --token-dtype or else from nanoGPT's
    convention of uint16."""
    meta = path.with_name("meta.pkl")
    has_usual_name = path.name.lower() in ("train.bin", "val.bin")
    is_nanogpt = has_usual_name or (path.suffix.lower() == ".bin" and meta.exists())
    bits = _apparent_bits(path, size)
    if not token_dtype and (bits > 16 or not is_nanogpt):
        remedy = "save them with numpy.save" if bits == 64 else f"give --token-dtype uint{bits}"
        raise UsageError(f"{path} has no header. Its tokens look {bits} bits wide: if so, {remedy}")

    dtype = np.dtype(token_dtype or "uint16").newbyteorder("<")
    tokenizer = UNKNOWN
    if meta.exists():
        tokenizer = _read_meta(meta)
    elif is_nanogpt and dtype.itemsize == 2:
        tokenizer = GPT2
    # This rounds up, so that `open_tokens` notices a last token that is cut in two.
    length = (size + dtype.itemsize - 1) // dtype.itemsize
    return Source(path, dtype, length, tokenizer, is_headerless=True)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:  # a pickle's only way to run code
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


@functools.cache
def _read_meta(path: Path) -> Tokenizer:
    """The tokenizer in nanoGPT's meta.pkl, whose "itos" gives each token's character."""
    try:
        meta = _PlainUnpickler(io.BytesIO(path.read_bytes())).load()
        alphabet = [str(meta["itos"][token]) for token in range(len(meta.get("itos", [])))]
        about = {"kind": "characters", "alphabet": alphabet} if alphabet else UNKNOWN.about
        return Tokenizer(about | {"size": int(meta["vocab_size"])})
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is broken ({error}): remove it, and give --vocab-size") from None


@functools.cache
def read_prepared(folder: Path) -> Json:
    """What tools.prepare says of its shards; nothing if some other program wrote the folder."""
    path = folder / "dataset.json"
    if not path.exists():
        return {}
    try:
        dataset = json.loads(read_bytes(path))
        for name in dataset["shards"]:
            (folder / name).stat()  # a missing shard is an error, not less data
        return dataset | {"tokenizer": Tokenizer(dict(dataset["tokenizer"]))}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}


def open_tokens(path: Path, token_dtype: str | None) -> Source:
    status = path.stat()
    try:
        source = _open_by_header(path, read_bytes(path, 0, 12))
    except (ValueError, KeyError, EOFError, struct.error) as error:
        raise UsageError(
            f"{path} is cut short, or its header is not of flat integers "
            f"({str(error)[:80]!r}): {_AGAIN}"
        ) from None
    source = source or _open_without_header(path, status.st_size, token_dtype)

    dtype = source.dtype["token"] if source.marks else source.dtype
    if token_dtype and np.dtype(token_dtype).itemsize != dtype.itemsize:
        raise UsageError(f"{path} holds {dtype.name} by its header: leave out --token-dtype")
    needed = source.offset + source.length * source.dtype.itemsize
    if status.st_size != needed:
        remedy = f"{_AGAIN}, or check --token-dtype" if source.is_headerless else _AGAIN
        raise UsageError(
            f"{path} has {status.st_size} bytes, and its tokens need {needed}: {remedy}"
        )
    prepared = read_prepared(path.parent)
    if source.marks and not prepared:
        raise UsageError(f"{path} is chat data without its dataset.json: {_AGAIN}")
    return source.identified()._replace(
        tokenizer=prepared.get("tokenizer", source.tokenizer),
        seq_len=prepared.get("seq_len"),
        checksum=prepared.get("checksums", {}).get(path.name, 0),
        status=status,
    )
