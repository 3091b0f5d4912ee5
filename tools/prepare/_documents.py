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

from support import UsageError
from support.token_files import container, decode, is_records, is_tokens
from tools._common.cli import need, warn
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


def _read_more(blocks: Iterator[str], at_least: int) -> str:
    taken, size = [], 0
    while size <= at_least and (block := next(blocks, None)) is not None:
        taken.append(block)
        size += len(block)
    return "".join(taken)


def _json_records(path: Path, blocks: Iterator[str]) -> Iterator[Document]:
    """Parse JSON objects that are one to a line, spread over several lines, or in an array."""
    decoder, text, at, line, open_arrays = json.JSONDecoder(), "", 0, 1, 0
    while True:
        gap = _BETWEEN_RECORDS.match(text, at)[0]  # type: ignore[index]
        at, line = at + len(gap), line + gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cut_short = "\n" not in text[error.pos :]  # no string spans lines
            if cut_short and (more := _read_more(blocks, len(text) - at)):
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                break
            raise UsageError(
                f"{path}, line {line}: this record is not JSON ({error.msg.removesuffix(' at')}); "
                "fix it or remove it"
            ) from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path}, line {line}: nested too deeply, or a huge number") from None
        if not isinstance(record, dict):
            raise UsageError(f'{path}, line {line}: a record must be like {{"text": "..."}}')
        yield Document(f"{path}, line {line}", record)
        at, line = end, line + text.count("\n", at, end)
    if open_arrays:
        raise UsageError(f"{path} is truncated or damaged (its [ and ] do not pair): get it again")


class Reader:
    """Reads the documents of files, and tracks its progress through their bytes."""

    def __init__(self, files: list[Path], key: str | None) -> None:
        for file in files:  # refuse a file by its name now, and not after hours of work
            container(file, b"")
            if is_tokens(file):
                raise UsageError(f"{file} holds tokens already: give it to train.py as --data")
            if re.search(r"\.[ct]sv(\.gz)?$", file.name.lower()):
                problem = f"{file} is a table, whose columns are not read"
                remedy = "save it as JSON Lines or Parquet"
                if key:
                    raise UsageError(f"{problem}: {remedy} to use --text-key")
                warn(f"{problem}, so all of it is one text: {remedy} to read records")
        self._key = key or "text"
        self._total = sum(file.stat().st_size for file in files) or 1
        self._done = self._of_this_file = 0

    @property
    def share(self) -> float:
        return min(1.0, (self._done + self._of_this_file) / self._total)

    def documents(self, files: list[Path]) -> Iterator[Document]:
        for path in files:
            with open(path, "rb") as file:
                yield from self._documents_of(path, file)
            self._done, self._of_this_file = self._done + path.stat().st_size, 0

    def _documents_of(self, path: Path, file: io.BufferedReader) -> Iterator[Document]:
        packing = container(path, file.peek(8))
        if packing == "Parquet":
            yield from self._rows(path)
            return
        blocks = self._blocks(path, file, packing == "gzip")
        head = next(blocks, "")
        blocks = itertools.chain([head], blocks)
        if is_records(path, head, (self._key, "conversations", "prompt", "instruction")):
            yield from _json_records(path, blocks)
        else:
            yield Document(str(path), blocks=blocks)

    def _blocks(self, path: Path, file: io.BufferedReader, packed: bool) -> Iterator[str]:
        stream: Any = gzip.GzipFile(fileobj=file) if packed else file
        try:
            for block in decode(path, stream):
                self._of_this_file = file.tell() if file.seekable() else 0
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
            for batch in table.iter_batches(batch_size=256, columns=wanted):
                for row in batch.to_pylist():
                    number += 1
                    self._of_this_file = size * number // table.metadata.num_rows
                    record = {name: _from_arrow(row[name], kinds[name]) for name in wanted}
                    # Other columns can be large, so they are not loaded. `...` stands for them.
                    yield Document(f"{path}, row {number}", dict.fromkeys(kinds, ...) | record)
        except (arrow.ArrowException, OSError, ValueError) as error:
            problem = str(error).splitlines()[0][:80]
            raise UsageError(f"{path} is not whole Parquet ({problem}): get it again") from None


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
        problem = (
            f"there is no {key!r} among {list(record)[:20]}; for plain text, name its field with "
            f"--text-key; for chat data, rename the fields to {FORMATS}"
        )
    raise UsageError(f"{document.place}: {problem}")
