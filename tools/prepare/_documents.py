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

from checkpoint import Json
from support.errors import UsageError
from support.text_files import PIECE, container, decode, is_records, refuse_table
from support.token_files import is_tokens
from tools._common.cli import first_words, need
from tools.prepare._conversations import FIELDS, FORMATS, format_of

_VALUE = re.compile(r"[^\s,\[\]\ufeff]")  # its first character; `cat` leaves BOMs between records
_LONGEST_RECORD = 1 << 25  # characters


class Document(NamedTuple):
    """Either one record of a JSON or Parquet file, or a whole text file as blocks of text."""

    place: str  # for error messages: the file, and the line or row
    record: Json | None = None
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


class _JsonReader:
    """Streams JSON values, which may be one to a line, spread over lines, or in an array."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path = path
        self._blocks = blocks
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = 0  # where the part of the text begins that is not yet parsed
        self._line = 1
        self._open_arrays = 0

    def documents(self, key: str) -> Iterator[Document]:
        while self._skip_to_value():
            place = f"{self._path}, line {self._line}"
            record = self._parse_value(place)
            if isinstance(record, str) and self._open_arrays:
                record = {key: record}
            if not isinstance(record, dict):
                raise UsageError(f'{place}: a record must be like {{"text": "..."}}')
            yield Document(place, record)
        if self._open_arrays:
            raise UsageError(
                f"{self._path} is truncated or damaged (its [ and ] do not pair): get it again"
            )

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long record is not tried too often. False at the
        end of the file."""
        rest = self._text[self._at :]
        more = list(itertools.islice(self._blocks, 1 + len(rest) // PIECE))
        self._text = "".join([rest, *more])
        self._at = 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _skip_to_value(self) -> bool:
        """False if there is no further value."""
        while True:
            value = _VALUE.search(self._text, self._at)
            gap = self._text[self._at : value.start() if value else None]
            self._open_arrays += gap.count("[") - gap.count("]")
            self._advance(self._at + len(gap))
            if value or not self._read_more():
                return bool(value)

    def _parse_value(self, place: str) -> object:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error in the last line so far may only mean that the record goes on.
                is_final = self._text.find("\n", error.pos) >= 0
                if not is_final and len(self._text) - self._at >= _LONGEST_RECORD:
                    raise UsageError(
                        f"{place}: this record is broken, or over the limit of {_LONGEST_RECORD:,} "
                        "characters; save the data as JSON Lines, with one document to a line"
                    ) from None
                if is_final or not self._read_more():
                    raise UsageError(
                        f"{place}: this record is not JSON ({error.msg}); fix it or remove it"
                    ) from None
            except (ValueError, RecursionError):
                raise UsageError(
                    f"{place}: this record is nested too deeply, or has a huge number; remove it"
                ) from None
            else:
                self._advance(end)
                return value


class Reader:
    """Reads the documents of files, and tracks its progress through their bytes."""

    def __init__(self, files: list[Path], key: str | None) -> None:
        for file in files:  # refuse a file by its name now, and not after hours of work
            container(file, b"")
            refuse_table(file)
            if is_tokens(file):
                raise UsageError(f"{file} holds tokens already: give it to train.py as --data")
        self._key = key or "text"
        self._total = sum(file.stat().st_size for file in files) or 1
        self._done = 0  # the bytes of earlier files
        self.share = 0.0  # of all bytes, how many are read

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
            yield from _JsonReader(path, blocks).documents(self._key)
        else:
            yield Document(str(path), blocks=blocks)

    def _blocks(self, path: Path, file: io.BufferedReader, is_gzip: bool) -> Iterator[str]:
        stream = gzip.GzipFile(fileobj=file) if is_gzip else file
        try:
            for block in decode(path, stream):
                if file.seekable():
                    self.share = (self._done + file.tell()) / self._total
                yield block
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{path} is truncated or damaged ({error}): get it again") from None

    def _rows(self, path: Path) -> Iterator[Document]:
        arrow = need("pyarrow")
        parquet = need("pyarrow.parquet")
        size = path.stat().st_size
        number = 0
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
            raise UsageError(
                f"{path} is not whole Parquet ({first_words(error)}): get it again"
            ) from None


def text_of(document: Document, key: str) -> str:
    """The text that a record has under `key`."""
    record = document.record or {}
    value = record.get(key)
    if isinstance(value, str):
        return whole_characters(value)
    if key in record:
        raise UsageError(
            f"{document.place}: the value of {key!r} is {json.dumps(value, default=repr)[:40]}, "
            "which is not text; fix or remove the record"
        )
    if format_of(record):
        raise UsageError(
            f"{document.place}: this is a conversation, and chat and text are prepared apart; "
            "move it away"
        )
    raise UsageError(
        f"{document.place}: there is no {key!r} among {list(record)[:20]}; for plain text, "
        f"name its field with --text-key; for chat data, rename the fields to {FORMATS}"
    )
