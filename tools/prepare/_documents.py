"""Stream the documents of text, JSON and Parquet files, one at a time."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from support.errors import UsageError
from support.text_files import container, decode, is_records
from support.token_files import is_tokens
from tools._common.cli import first_words, need
from tools.prepare._conversations import FIELDS, FORMATS, format_of

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")  # `cat` leaves BOMs in the middle


class Document(NamedTuple):
    """Either one record of a JSON or Parquet file, or a whole text file as blocks of text."""

    place: str  # for error messages: the file, and the line or row
    record: dict[str, Any] | None = None
    blocks: Iterable[str] = ()


def whole_characters(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)  # JSON allows unpaired surrogates


def _from_arrow(value: Any, kind: Any) -> Any:
    """A Parquet value of the Arrow type `kind`, as the same record would read in JSON."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":  # `datasets` writes mixed types so
        return json.loads(value)
    if isinstance(value, dict):  # a struct has every key that occurs in its column, most as null
        return {k: _from_arrow(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if hasattr(kind, "item_type"):  # a map
        return {k: _from_arrow(v, kind.item_type) for k, v in value}
    if isinstance(value, list):
        return [_from_arrow(item, getattr(kind, "value_type", None)) for item in value]
    return value


def _json_records(path: Path, blocks: Iterator[str], head: str) -> Iterator[Document]:
    """JSON Lines are read a block of lines at a time. An array, or objects that are spread over
    several lines, are read whole."""
    is_lines = re.match(r"\s*\{.*\}\s*?$", head, re.MULTILINE)
    decode_one, line, open_arrays = json.JSONDecoder().raw_decode, 1, 0
    for text in blocks if is_lines else ["".join(blocks)]:
        end = 0
        while gap := _BETWEEN_RECORDS.match(text, end):
            line += gap[0].count("\n")
            open_arrays += gap[0].count("[") - gap[0].count("]")
            if gap.end() == len(text):
                break
            try:
                record, end = decode_one(text, gap.end())
            except (ValueError, RecursionError) as error:
                problem = f"this record is not JSON ({getattr(error, 'msg', 'nested or huge')})"
                raise UsageError(f"{path}, line {line}: {problem}; fix it or remove it") from None
            if not isinstance(record, dict):
                raise UsageError(f'{path}, line {line}: a record must be like {{"text": "..."}}')
            yield Document(f"{path}, line {line}", record)
            line += text.count("\n", gap.end(), end)
    if open_arrays:
        raise UsageError(f"{path} is truncated or damaged (its [ and ] do not pair): get it again")


class Reader:
    """Reads the documents of files, and tracks its progress through their bytes."""

    def __init__(self, files: list[Path], key: str | None) -> None:
        for file in files:  # refuse a file by its name now, and not after hours of work
            container(file, b"")
            if is_tokens(file):
                raise UsageError(f"{file} holds tokens already: give it to train.py as --data")
        self._key = key or "text"
        self._total = sum(file.stat().st_size for file in files) or 1
        self._done, self.share = 0, 0.0  # the bytes of earlier files, and the part of all bytes

    def documents(self, files: list[Path]) -> Iterator[Document]:
        for path in files:
            with open(path, "rb") as file:
                yield from self._documents_of(path, file)
            self._done += path.stat().st_size

    def _documents_of(self, path: Path, file: io.BufferedReader) -> Iterator[Document]:
        packing = container(path, file.peek(8))
        if packing == "Parquet":
            yield from self._rows(path)
            return
        blocks = self._blocks(path, file, packing == "gzip")
        head = next(blocks, "")
        blocks = itertools.chain([head], blocks)
        if is_records(path, head, (self._key, "conversations", "prompt", "instruction")):
            yield from _json_records(path, blocks, head)
        else:
            yield Document(str(path), blocks=blocks)

    def _blocks(self, path: Path, file: io.BufferedReader, packed: bool) -> Iterator[str]:
        stream: Any = gzip.GzipFile(fileobj=file) if packed else file
        try:
            for block in decode(path, stream):
                self.share = (self._done + file.tell()) / self._total if file.seekable() else 0
                yield block
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{path} is truncated or damaged ({error}): get it again") from None

    def _rows(self, path: Path) -> Iterator[Document]:
        arrow, parquet = need("pyarrow"), need("pyarrow.parquet")
        size, number = path.stat().st_size, 0
        try:
            table = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            kinds = {column.name: column.type for column in table.schema_arrow}
            wanted = [name for name in kinds if name in (self._key, *FIELDS)]
            n_rows = table.metadata.num_rows
            for batch in table.iter_batches(batch_size=256, columns=wanted):
                for row in batch.to_pylist():
                    number += 1
                    self.share = (self._done + size * number / n_rows) / self._total
                    record = {name: _from_arrow(row[name], kinds[name]) for name in wanted}
                    # Other columns can be large, so they are not loaded. `...` stands for them.
                    yield Document(f"{path}, row {number}", dict.fromkeys(kinds, ...) | record)
        except (arrow.ArrowException, OSError, ValueError) as error:
            problem = f"{path} is not whole Parquet ({first_words(error)})"
            raise UsageError(f"{problem}: get it again") from None


def text_of(document: Document, key: str) -> str:
    """The text that a record has under `key`."""
    record = document.record or {}
    if isinstance(value := record.get(key), str):
        return whole_characters(value)
    if key in record:
        shown = json.dumps(value, default=repr)[:40]
        problem = f"the value of {key!r} is {shown}, which is not text; fix or remove the record"
    elif format_of(record):
        problem = "this is a conversation, and chat and text are prepared apart; move it away"
    else:
        problem = f"there is no {key!r} among {list(record)[:20]}; for plain text, name its field"
        problem += f" with --text-key; for chat data, rename the fields to {FORMATS}"
    raise UsageError(f"{document.place}: {problem}")
