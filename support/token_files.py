"""The data's files: which there are, what each is for, and the formats that hold tokens."""

import codecs
import functools
import io
import json
import os
import pickle
import re
import struct
import unicodedata
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from checkpoint import read_bytes
from support import UsageError

USE_PREPARE = "turn it into tokens with `python -m tools.prepare`"


class Tokenizer(NamedTuple):
    """A tokenizer's metadata and files. Training only passes them on to the tools that decode."""

    about: dict[str, Any]  # "kind" is bytes, characters, huggingface or unknown
    files: dict[str, bytes] = {}

    @classmethod
    def load(cls, about: dict[str, Any], folder: Path) -> "Tokenizer":
        names = [Path(name).name for name in about.get("files", [])]  # never outside the folder
        return cls(about, {name: read_bytes(folder / name) for name in names})

    @property
    def end_of_text(self) -> int | None:
        return self.about.get("end_of_text", 50256 if self.about.get("digest") == _GPT2 else None)

    def conflicts_with(self, other: "Tokenizer") -> bool:
        a, b = self.about, other.about
        known = "unknown" not in (a["kind"], b["kind"])
        return known and any(a.get(key) != b.get(key) for key in ("kind", "alphabet", "digest"))

    def taught_by(self, data: "Tokenizer", chat: bool) -> "Tokenizer":
        """The model's tokenizer after training on data with the same vocabulary. It takes the
        data's EOS token and rules for splitting text and, from chat data, the chat template."""
        about, files = self.about | {"end_of_text": data.about.get("end_of_text")}, self.files
        about |= {"chat": True} if chat else {}  # so an export has to stop at the end of a turn
        if chat or not files:
            kept = files.keys() & {"generation_config.json", "tokenizer.model"}
            files = data.files | {name: files[name] for name in kept}
        files = files | {name: data.files[name] for name in data.files.keys() & {"tokenizer.json"}}
        return Tokenizer(about | {"files": sorted(files)}, files) if data.files else self

    def __str__(self) -> str:
        return self.about.get("name", self.about["kind"])


BYTES, UNKNOWN = Tokenizer({"kind": "bytes", "size": 256}), Tokenizer({"kind": "unknown"})
_GPT2 = "71cca498f566a6fc"  # the digest of its vocabulary, as tools/_common/tokenizing.py takes it
GPT2 = Tokenizer(dict(kind="huggingface", name="openai-community/gpt2", size=50257, digest=_GPT2))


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


# --- Text ----------------------------------------------------------------------------------------

codecs.register_error("as NUL", lambda error: ("\0", error.end))


def decode(path: Path, file: Any) -> Iterator[str]:
    """Whole lines of UTF-8, or of what a BOM names, many at a time and ending in \\n. NULs mark
    binary data, so they are refused, and no encoding is guessed from them."""
    encoding, line = json.detect_encoding(file.peek(4)[:4].replace(b"\0", b"?")), 1
    text = io.TextIOWrapper(file, encoding, "as NUL")
    while piece := text.read(1 << 16) + text.readline():
        line += piece.partition("\0")[0].count("\n")
        if "\0" in piece:
            remedy = "fix that line, or convert the file with `iconv -f ITS_ENCODING -t utf-8`"
            raise UsageError(f"{path}, line {line}: not UTF-8 text; {remedy}")
        yield piece


def container(path: Path, head: bytes) -> str | None:
    """Whether a file is gzip or Parquet, by its name and first bytes. Archives are refused."""
    name = path.name.lower().removesuffix(".gz")
    if re.search(r"\.(zstd?|bz2|xz|zip|7z|tar|tgz|lz4|arrow)$", name):
        raise UsageError(f"{path} is an archive or Arrow: unpack it, or save it as Parquet")
    is_parquet = head.startswith(b"PAR1\x15") or name.endswith(".parquet")
    return "gzip" if head.startswith(b"\x1f\x8b") else "Parquet" if is_parquet else None


def is_records(path: Path, head: str = "", keys: Sequence[str] = ("text",)) -> bool:
    """Whether a file that begins with `head` holds records. Most names prove nothing: .jl is also
    Julia, and `split` gives no suffix at all."""
    name = path.name.lower().removesuffix(".gz")
    if re.search(r"\.(json|parquet)$|\.(jsonl|ndjson)(?![a-z])", name):
        return True
    lines = re.match(r'\s*\{ *".*\n[\s\ufeff]*\{', head)
    looks_so = lines or re.match(r'\s*\[\s*\{\s*"|\s*\{ *".*\s*\Z', head)  # an array, or one line
    has_key = re.search(f'"({"|".join(map(re.escape, [*keys, "messages"]))})" *:', head)
    return bool((looks_so and has_key) or (lines and not name.endswith(".txt")))


def open_text(path: Path) -> Source:
    content = bytearray()
    with open(path, "rb") as file:
        if packing := container(path, file.peek(8)):
            raise UsageError(f"{path} is a {packing} file: {USE_PREPARE}")
        for piece in decode(path, file):
            if not content and is_records(path, piece):
                raise UsageError(f"{path} is JSON: {USE_PREPARE}")
            content += piece.encode()
    return Source(path, np.dtype("u1"), len(content), BYTES, content=np.frombuffer(content, "u1"))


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


# --- Finding the files, for --data and for tools.prepare -----------------------------------------

_LITTER = r"\..*|thumbs\.db|desktop\.ini|__macosx|lost\+found"
_MEGATRON_CACHE = r".*((document|sample|shuffle|dataset)_index|(doc|sample|shuffle)_idx)\.npy"
_PAPERS = r"(readme|license|licence|dataset_infos?)(\.(md|txt|json))?"
_CODE = r".*\.(py[iwx]?|ipynb|[ch](pp|xx|c|s|h)?|cuh?|[cm]?[jt]sx?|java|kt|scala|go|rs|rb|php|pl"
_CODE += r"|lua|r|mm?|ml|swift|zig|dart|exs?|erl|sql|(ba|z)?sh|css|vue|toml|ya?ml|cfg|ini|cmake)"
_ROLES = {"train": "train|training", "val": "val|valid|validation", "test": "test"}
_SPLITS = _ROLES | {"val": f"{_ROLES['val']}|dev|eval", "test": "test|testing"}
_WHOLE = r"^({})(set|data|split|of|[^a-z.])*(\.|$)"  # a name that says nothing but its split


def _named(file: Path, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, file.name.lower(), re.DOTALL))


def _walk(path: Path) -> list[Path]:
    """Each folder is listed once. Symlinks are followed last, so a folder's real name counts."""
    files, folders, seen = [], deque([path]), set(path.resolve().parents)
    while folders:
        if (folder := folders.popleft()).resolve() not in seen:
            seen.add(folder.resolve())
            for entry in sorted(each for each in folder.iterdir() if not _named(each, _LITTER)):
                if entry.is_dir():
                    folders.insert(len(folders) if entry.is_symlink() else 0, entry)
                elif entry.is_file() or not entry.exists():  # a broken link is an error, if needed
                    files.append(entry)
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", str(file)))


def find_files(path: Path, out_dir: Path, tokens: bool) -> tuple[list[Path], list[Path]]:
    """A path's files that are data, and all its files. Of token files and others, `tokens` says
    which are data."""
    if path.suffix.lower() == ".idx":
        path = path.with_suffix(".BIN" if path.suffix.isupper() else ".bin")
    elif tokens and not path.is_file() and Path(f"{path}.idx").exists():
        # Megatron calls X.bin and X.idx just X, and keeps its cache in a folder of that name.
        inside = _walk(path) if path.exists() else []
        inside = [file for file in inside if "cache" not in str(file.parent.relative_to(path))]
        if all(_named(file, _MEGATRON_CACHE + r"|.*description\.txt") for file in inside):
            path = Path(f"{path}.bin")
    if not path.is_dir():
        return [path], [path]
    files, own = _walk(path), out_dir.resolve()
    if path.resolve() in own.parents:  # the run's own files are not data
        files = [file for file in files if own not in file.resolve().parents]
    if not files:
        raise UsageError(f"{path} is empty: name a file, or a folder with files in it")
    fit = [file for file in files if is_tokens(file) == tokens] or files
    unfit = _MEGATRON_CACHE + f"|{_PAPERS}" * any(map(is_records, fit))
    return [file for file in fit if not _named(file, unfit)] or fit, files


def _role(parts: list[str], words: dict[str, str], pattern: str = "(?<![a-z])({})(?![a-z])") -> str:
    found = (role for x in parts for role in words if re.search(pattern.format(words[role]), x))
    return next(found, "")


def roles_of(names: dict[Path, str], released: bool) -> dict[Path, str]:
    """Which files are for "train", "val" and "test", by their paths within the data. docs/data.md
    has the rules. A run that release 1.0.0 began keeps that one's, which looked only for words."""
    n_code = 0 if released else sum(_named(file, _CODE) for file in names)
    has_folders, parts, stems = any(x.startswith("train/") for x in names.values()), {}, {}
    for file, name in names.items():
        parts[file] = [name] if released else name.split("/")[::-1]  # the innermost counts first
        if n_code and (2 * n_code >= len(names) or _named(file, _CODE)):  # only the top may tell
            tells, top = has_folders if "/" in name else not _named(file, _CODE), parts[file][-1:]
            parts[file] = top if tells and _role(top, _SPLITS, _WHOLE) else []
        stem = re.sub(f"(?<![a-z])({'|'.join(_SPLITS.values())})(?![a-z])|[^a-z]", "", name)
        stems[file] = stem, _role(parts[file], _SPLITS)
    # Twins, such as a_train.txt and a_test.txt, differ only in the word for their split.
    twins = Counter(stem for stem, _ in {*stems.values()})
    has_train = any(_role(its, _ROLES) == "train" for its in parts.values())
    words, roles = _ROLES if has_train else {"val": _ROLES["val"]}, {}
    for file, (stem, role) in stems.items():
        clear = _role(parts[file], _SPLITS, _WHOLE) or role * (twins[stem] > 1)
        roles[file] = clear * (not released) or _role(parts[file], words) or "train"
    return roles


def refuse_tables(files: list[Path]) -> None:
    for file in (file for file in files if _named(file, r".*\.[ct]sv(\.gz)?")):
        raise UsageError(f"{file} is a table: save its text as JSON Lines, and {USE_PREPARE}")


def find_splits(paths: list, val_path: Any, out_dir: Path, tokens: bool, released: bool) -> tuple:
    """The training files, the validation files if there are any, and lines that say so."""
    everything: set[Path] = set()

    def split(paths: Sequence[Path]) -> Iterator[list[Path]]:
        names: dict[Path, str] = {}
        for path in paths:
            files, all_files = find_files(path, out_dir, tokens)
            everything.update(all_files)
            top = path.parent if len(paths) > 1 else path  # one path's own name says nothing
            names |= {x: str(x.relative_to(top)).lower() if top in x.parents else "" for x in files}
        roles = roles_of(names, released)
        # Of a file and the links to it, one is read for each role.
        once = {(roles[f], f.resolve()): f for f in sorted(names, key=Path.is_symlink)[::-1]}
        for role in _ROLES:
            yield [file for file in names if once.get((role, file.resolve())) == file]

    train, val, _ = split(paths)
    if val_path:
        others, chosen, tests = split([val_path])
        val = chosen or others or tests
        held_out = {file.resolve() for file in val}
        train = [file for file in train if file.resolve() not in held_out] or train
    if not train:
        raise UsageError(f"{paths[0]} has no training files: add one with train in its name")
    refuse_tables([] if released else train + val)
    rest = [f for f in everything - {*train, *val} if not _named(f, r".*\.(idx|pkl|json|jinja)")]
    notes = [f"training: {listed(train)}", f"validation: {listed(val) or 'the end of that'}"]
    why = "no data, links, or held out by their names: rename a file to use it"
    return train, val, notes + [f"left out: {listed(sorted(rest))} ({why})"] * bool(rest)


def listed(things: Sequence[Any], most: int = 5) -> str:
    names = [thing.name if isinstance(thing, Path) else thing for thing in things[:most]]
    more = f" and {len(things) - most:,} more" if len(things) > most else ""
    return os.fsencode(", ".join(names)).decode(errors="replace") + more  # a name can be any bytes
