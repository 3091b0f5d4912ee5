"""Files of text: how they are decoded, and how they are told from records and archives."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from support.errors import UsageError
from support.token_files import USE_PREPARE, Source
from support.tokenizer import BYTES

PIECE = 1 << 16  # characters that are decoded at a time

# Bytes that cannot be decoded become a NUL, so that `decode` can say in which line they are.
codecs.register_error("as NUL", lambda error: ("\0", error.end))


def decode(path: Path, file: io.BufferedReader | gzip.GzipFile) -> Iterator[str]:
    """The text in pieces, from UTF-8 or from what a BOM names, with \\n for every line end.
    NULs mark binary data, so they are refused, and no encoding is guessed from them."""
    # No JSON is parsed here: only json's detection of encodings is borrowed. With the NULs
    # replaced, it goes by the byte order mark (BOM) alone.
    encoding = json.detect_encoding(file.peek(4)[:4].replace(b"\0", b"?"))
    text = io.TextIOWrapper(file, encoding, "as NUL")
    line = 1
    while piece := text.read(PIECE):
        line += piece.partition("\0")[0].count("\n")
        if "\0" in piece:
            raise UsageError(
                f"{path}, line {line}: not UTF-8 text; "
                "fix that line, or convert the file with `iconv -f ITS_ENCODING -t utf-8`"
            )
        yield piece


def _plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def container(path: Path, head: bytes) -> str | None:
    """Whether a file is "gzip" or "Parquet", by its name and first bytes. Archives are refused."""
    name = _plain_name(path)
    if re.search(r"\.(zstd?|bz2|xz|zip|7z|tar|tgz|lz4|arrow)$", name):
        raise UsageError(f"{path} is an archive or Arrow: unpack it, or save it as Parquet")
    # Every gzip file begins with these two bytes.
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if head.startswith(b"PAR1\x15") or name.endswith(".parquet"):
        return "Parquet"
    return None


def refuse_table(path: Path) -> None:
    """Refuse a CSV or TSV file. If it were read as text, its ids and labels would be trained on."""
    if _plain_name(path).endswith((".csv", ".tsv")):
        raise UsageError(f"{path} is a table: save its text as JSON Lines, and {USE_PREPARE}")


def is_named_as_records(path: Path) -> bool:
    return bool(re.search(r"\.(json|parquet)$|\.(jsonl|ndjson)(?![a-z])", _plain_name(path)))


def is_records(path: Path, head: str, keys: Sequence[str] = ("text",)) -> bool:
    """Whether a file that begins with `head` holds records. Most names prove nothing: .jl is also
    Julia, and `split` gives no suffix at all."""
    name = _plain_name(path)
    if is_named_as_records(path):
        return True
    if re.match(r'\s*\[\s*"', head):  # an array of strings
        return "." not in name
    begins_with_object = re.match(r'\s*(\[\s*)?\{\s*"', head)
    prose_follows = re.match(r"\s*\{.*\}\s*\n\s*\w", head)
    if not begins_with_object or prose_follows or name.endswith(".ipynb"):
        return False
    # One object may be any JSON. Records have a key of text or chat, or more objects follow.
    has_key = any(re.search(f'"{re.escape(key)}" *:', head) for key in (*keys, "messages"))
    has_more_objects = bool(re.search(r"\n\ufeff?\{", head.lstrip()))
    return has_key or (has_more_objects and not name.endswith(".txt"))


def open_text(path: Path) -> Source:
    """Each byte of the text's UTF-8 is a token."""
    content = bytearray()
    with open(path, "rb") as file:
        if packing := container(path, file.peek(8)):
            raise UsageError(f"{path} is a {packing} file: {USE_PREPARE}")
        for piece in decode(path, file):
            content += piece.encode()
    tokens = np.frombuffer(content, "u1")
    return Source(path, tokens.dtype, len(tokens), BYTES, content=tokens).identified()


def refuse_other_formats(text: Source) -> None:
    """Refuse tables and JSON. They can be read as text, but nobody means to train on their
    syntax."""
    refuse_table(text.path)
    head = text.read(0, PIECE).tobytes().decode(errors="ignore")
    if head and is_records(text.path, head):
        raise UsageError(f"{text.path} is JSON: {USE_PREPARE}")
