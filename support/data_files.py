"""Which files a path stands for, as --data or as an input of a tool."""

import re
import unicodedata
from collections import deque
from pathlib import Path

from support.errors import UsageError
from support.text_files import is_named_as_records
from support.token_files import is_tokens

# These patterns match a whole name in lower case. _LITTER is hidden files and what operating
# systems leave in folders. The _MEGATRON ones are the files that Megatron caches beside its data.
# PAPERS is the files that describe a dataset, such as its README and its licence.
_LITTER = r"\..*|thumbs\.db|desktop\.ini|__macosx|lost\+found"
_MEGATRON_INDEX = r".*((document|sample|shuffle|dataset)_index|(doc|sample|shuffle)_idx)\.npy"
_MEGATRON_CACHE = _MEGATRON_INDEX + r"|.*description\.txt"
PAPERS = r"(readme|license|licence|dataset_infos?)(\.(md|txt|json))?"


def is_named(file: Path | str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, Path(file).name.lower(), re.DOTALL))


def _walk(top: Path) -> list[Path]:
    """All files under a folder, in order of name."""
    files = []
    folders = deque([top])
    seen = set(top.resolve().parents)  # so that a link to a folder above is not followed
    while folders:
        folder = folders.popleft()
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        for entry in sorted(folder.iterdir()):
            if is_named(entry, _LITTER):
                continue
            if entry.is_dir() and entry.is_symlink():
                folders.append(entry)  # links come last, so that a folder's real name counts
            elif entry.is_dir():
                folders.appendleft(entry)
            elif entry.is_file() or not entry.exists():  # a broken link fails if it is read
                files.append(entry)
    # NFC makes the order the same whether a name has its accents composed or decomposed.
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", str(file)))


def _is_megatron_prefix(path: Path) -> bool:
    """Whether `path` stands for the pair of files `path`.bin and `path`.idx. Megatron calls X.bin
    and X.idx just X, and may keep its cache in a folder that is also named X."""
    if path.is_file() or not Path(f"{path}.idx").exists():
        return False
    inside = _walk(path) if path.exists() else []
    return all(
        "cache" in str(file.parent.relative_to(path)) or is_named(file, _MEGATRON_CACHE)
        for file in inside
    )


def find_files(path: Path, out_dir: Path, tokens: bool) -> tuple[list[Path], list[Path]]:
    """The files of `path` that are data, and all its files. Where a folder has both token files
    and others, `tokens` says which kind is the data."""
    if path.suffix.lower() == ".idx":
        path = path.with_suffix(".BIN" if path.suffix.isupper() else ".bin")
    elif tokens and _is_megatron_prefix(path):
        path = Path(f"{path}.bin")
    if not path.is_dir():
        return [path], [path]

    files = _walk(path)
    own = out_dir.resolve()
    if path.resolve() in own.parents:  # the run's own files are not data
        files = [file for file in files if own not in file.resolve().parents]
    if not files:
        raise UsageError(f"{path} is empty: name a file, or a folder with files in it")

    of_kind = [file for file in files if is_tokens(file) == tokens] or files
    skipped = _MEGATRON_INDEX
    if any(map(is_named_as_records, of_kind)):
        skipped += f"|{PAPERS}"
    data = [file for file in of_kind if not is_named(file, skipped)]
    return data or of_kind, files


def names_within(top: Path, files: list[Path]) -> dict[Path, str]:
    """Each file's path from `top`. That is empty for `top` itself."""
    return {file: str(file.relative_to(top)) if top in file.parents else "" for file in files}


def without_links(files: list[Path]) -> list[Path]:
    """Of a file and the links to it only one is kept, which is the file if it is among them."""
    kept: dict[Path, Path] = {}
    for file in sorted(files, key=Path.is_symlink):  # real files come first
        kept.setdefault(file.resolve(), file)
    return [file for file in dict.fromkeys(files) if kept[file.resolve()] == file]
