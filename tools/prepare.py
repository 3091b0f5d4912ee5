"""Turn text and JSON Lines, plain or gzip, into token shards for `train.py --data`.

A text file is one document, and so is each line of a JSON Lines file. Every document is followed
by the tokenizer's end-of-text token.
"""

import codecs
import gzip
import io
import json
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np

import train
from tools import _command, _tokenizer
from train import UsageError

_PIECE = 1 << 16  # characters that the tokenizer gets at a time; this bounds the memory
_JSON = (".jsonl", ".ndjson", ".json")
_UNREADABLE = (".parquet", ".arrow", ".zst", ".bz2", ".xz", ".zip", ".7z", ".tar", ".tgz", ".lz4")


class _Piece(NamedTuple):
    text: str
    first: bool  # of its document
    last: bool


def _cut(text: str) -> int:
    """A place near the end of the text where tokenizers split anyway."""
    for boundary in (r"(?s).*\S\n(?=\S)", r"(?s).*\S(?= \S)"):
        if match := re.match(boundary, text):
            return match.end()
    return len(text)


def _pieces(file: IO[str]) -> Iterator[_Piece]:
    text, first = file.read(_PIECE), True
    while text:
        more = file.read(_PIECE)
        end = _cut(text) if more else len(text)
        yield _Piece(text[:end], first, last=not more)
        text, first = text[end:] + more, False


def _check_text(text: str, path: Path, line: int) -> None:
    """Bytes that are not UTF-8 were read as surrogates, which no real text has."""
    if bad := re.search("[\0\ud800-\udfff]", text):
        line += text.count("\n", 0, bad.start())
        raise UsageError(f"{path}, line {line}: not UTF-8 text; convert the file with iconv")


def _json_text(line: str, key: str, path: Path, number: int) -> str:
    _check_text(line, path, number)
    try:
        record = json.loads(line)
    except ValueError as error:
        problem = str(error).split(":")[0]
        raise UsageError(
            f"{path}, line {number}: not JSON ({problem}); each line must be one object"
        ) from None
    if not isinstance(record, dict) or not isinstance(record.get(key), str):
        keys = f" among {list(record)}" if isinstance(record, dict) else ""
        raise UsageError(
            f"{path}, line {number}: no text under {key!r}{keys}; mend it, or give --text-key"
        )
    return re.sub("[\ud800-\udfff]", "\ufffd", record[key])  # JSON can spell half a character


def _read(path: Path, raw: io.BufferedReader, key: str) -> Iterator[_Piece]:
    stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    try:
        utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file = io.TextIOWrapper(stream, "utf-16" if utf16 else "utf-8-sig", "surrogateescape")
        if path.name.lower().removesuffix(".gz").endswith(_JSON):
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield from _pieces(io.StringIO(_json_text(line, key, path, number)))
        else:
            number = 1
            for piece in _pieces(file):
                _check_text(piece.text, path, number)
                number += piece.text.count("\n")
                yield piece
        file.detach()
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
        raise UsageError(f"{path} is truncated or damaged ({error}): get it again") from None


def _batches(files: list[Path], key: str) -> Iterator[tuple[list[_Piece], float]]:
    """Enough pieces to keep the tokenizer's threads busy, and how much of the input is read."""
    total, done = sum(file.stat().st_size for file in files) or 1, 0
    batch: list[_Piece] = []
    size = 0
    for path in files:
        with open(path, "rb") as raw:
            for piece in _read(path, raw, key):
                batch.append(piece)
                size += len(piece.text) + 100
                if size > 8 * _PIECE:
                    yield batch, (done + raw.tell()) / total
                    batch, size = [], 0
        done += path.stat().st_size
    yield batch, 1.0


def _tokenize(files: list[Path], key: str, parsed: Any, end: int, out: IO, dtype: str) -> int:
    opening = parsed.encode("").ids  # a start-of-text token, if this tokenizer adds one
    opening = opening[:-1] if opening[-1:] == [end] else opening
    count, shown, terminal = 0, time.monotonic(), sys.stderr.isatty()
    for batch, share in _batches(files, key):
        encodings = parsed.encode_batch([piece.text for piece in batch], add_special_tokens=False)
        for piece, encoding in zip(batch, encodings, strict=True):
            tokens = opening * piece.first + encoding.ids + [end] * piece.last
            out.write(np.array(tokens, dtype).data)
            count += len(tokens)
        if terminal or share == 1 or time.monotonic() > shown + 10:
            shown, bar = time.monotonic(), ("#" * int(30 * share)).ljust(30, ".")
            line = f"[{bar}] {share:4.0%}  {count:,} tokens"
            print(line, end="\r" if terminal and share < 1 else "\n", file=sys.stderr)
    return count


def _carve(stream: Path, shards: dict[str, range], dtype: str) -> None:
    """Move the stream into .npy files from its end, so that the disk never holds it twice."""
    with open(stream, "r+b") as source:
        for name, span in reversed(shards.items()):
            with open(stream.with_name(name), "wb") as shard:
                header = {"descr": dtype, "fortran_order": False, "shape": (len(span),)}
                np.lib.format.write_array_header_1_0(shard, header)
                start = source.seek(span.start * np.dtype(dtype).itemsize)
                shutil.copyfileobj(source, shard)
            source.truncate(start)
    os.remove(stream)


def _prepare() -> None:
    parser = train.Parser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="files or folders")
    parser.add_argument("--tokenizer", required=True, help="a hub name, folder, file or run")
    parser.add_argument("--out", required=True, type=Path, help="the folder to create")
    parser.add_argument("--text-key", default="text", help="in JSON Lines (default: text)")
    parser.add_argument("--end-of-text", metavar="TOKEN", help="(default: the tokenizer's own)")
    parser.add_argument(
        "--val-tokens", type=int, help="taken from the end (default: 10%%, at most 10 million)"
    )
    parser.add_argument("--shard-tokens", type=int, default=10**8, help="(default: 100 million)")
    args = parser.parse_args()
    if args.shard_tokens < 1 or (args.val_tokens is not None and args.val_tokens < 1):
        raise UsageError("--shard-tokens and --val-tokens must be at least 1")
    files = [file for path in args.inputs for file in train.list_files(path)]
    for file in files:
        if file.name.lower().removesuffix(".gz").endswith(_UNREADABLE):
            raise UsageError(f"cannot read {file}: make it text or JSON Lines, plain or gzip")

    with _command.new_folder(args.out) as folder:
        about, attachments = tokenizer = _tokenizer.find(args.tokenizer)
        if about["kind"] != "huggingface":
            raise UsageError(
                f"{args.tokenizer} has no Hugging Face tokenizer ({tokenizer}): give train.py "
                "data of the kind that it was trained on"
            )
        parsed = _tokenizer.parse(tokenizer)
        if args.end_of_text:
            about["end_of_text"] = parsed.token_to_id(args.end_of_text)
        if about["end_of_text"] is None:
            raise UsageError(
                f"found no end-of-text token in {tokenizer}: give one as --end-of-text"
            )
        dtype, stream = "<u2" if about["size"] <= 1 << 16 else "<u4", folder / "tokens.partial"
        with open(stream, "wb") as out:
            count = _tokenize(files, args.text_key, parsed, about["end_of_text"], out, dtype)

        cut = count - (args.val_tokens or min(count // 10, 10**7))
        if not 0 < cut < count:
            raise UsageError(
                f"{count} tokens are too few to split: add text, or lower --val-tokens"
            )
        shards = {
            f"{split}_{number:05d}.npy": span[start : start + args.shard_tokens]
            for split, span in (("train", range(cut)), ("val", range(cut, count)))
            for number, start in enumerate(range(0, len(span), args.shard_tokens))
        }
        for name, content in attachments.items():
            (folder / name).write_bytes(content)
        # The list comes first: with it, train.py refuses a folder that lacks a shard.
        dataset = {"tokenizer": about, "shards": list(shards)}
        (folder / "dataset.json").write_text(json.dumps(dataset, indent=1))
        _carve(stream, shards, dtype)
    print(f"{cut:,} training and {count - cut:,} validation tokens; use --data {args.out}")


def main() -> NoReturn:
    _command.run(_prepare)


if __name__ == "__main__":
    main()
