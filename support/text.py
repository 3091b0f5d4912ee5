"""Reading text, however an editor saved it."""

import codecs
from pathlib import Path

from support.errors import UsageError

MAX_TEXT = 256 << 20  # every rank holds all of the text in memory
USE_PREPARE = "turn it into tokens with `python -m tools.prepare`"
NOT_TEXT = {
    ".jsonl .ndjson .json": f"is JSON: {USE_PREPARE}",
    ".parquet .arrow": f"is a table: export it as JSON Lines, and {USE_PREPARE}",
    ".gz": f"is compressed: unpack it, or {USE_PREPARE}",
    ".zst .bz2 .xz .zip .7z .tar .tgz .lz4": "is compressed or an archive: unpack it first",
}


def read_text(path: Path) -> str:
    """The same text, however an editor saved it: BOM or not, and any line ends."""
    raw = path.read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8")
        offset = text.find("\0")  # the mark of binary data, UTF-32, or UTF-16 with no BOM
        if offset < 0:
            return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        offset = len(text[:offset].encode("utf-16" if utf16 else "utf-8"))
    except UnicodeDecodeError as error:
        offset = error.start
    raise UsageError(
        f"{path} is not UTF-8 text (see byte offset {offset}): convert it with "
        "`iconv -f ITS_ENCODING -t utf-8`, or move it away if it is not text"
    )
