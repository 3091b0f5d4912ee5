"""text_files."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support.errors import UsageError
from support.token_files import USE_PREPARE, Source
from support.tokenizer import BYTES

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
