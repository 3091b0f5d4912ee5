"""Finding the data's files, and telling training from validation, for --data and tools.prepare."""

import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from support.data.text import named_as_records
from support.errors import UsageError

_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "lost+found")
_MEGATRON_CACHE = r".*((document|sample|shuffle|dataset)_index|(doc|sample|shuffle)_idx)\.npy"
_PAPERS = r"(readme|license|licence|dataset_infos?)(\.(md|txt|json))?"
_ABOUT_TOKENS = r".*\.(idx|pkl|json|jinja)|tokenizer\.model"
_WORDS = {"train": "train|training", "val": "val|valid|validation", "test": "test"}


class Splits(NamedTuple):
    train: list[Path]
    val: list[Path]  # if it is empty, the end of the training files is used for validation
    notes: list[str]  # which files went where, and how to change that


def is_tokens(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def _walk(path: Path) -> list[Path]:
    """List each folder once. Symlinks are followed last, so a folder's real name is preferred."""
    if not path.is_dir():
        path.stat()
        return [path]
    files, folders, seen = [], deque([path]), set(path.resolve().parents)
    while folders:
        folder = folders.popleft()
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                continue
            if entry.is_file() or not entry.exists():  # a broken link is an error if it is needed
                files.append(entry)
            elif entry.is_dir() and entry.is_symlink():
                folders.append(entry)
            elif entry.is_dir():
                folders.appendleft(entry)
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", str(file)))


def _once(files: list[Path]) -> list[Path]:
    """Drop the symlinks that point to another file in the list."""
    links = {file: os.path.realpath(file) for file in files if file.is_symlink()}
    if not links:
        return files
    owners = {os.path.realpath(file): file for file in files if file not in links}
    for link, target in links.items():
        owners.setdefault(target, link)
    return [file for file in files if file not in links or owners[links[file]] == file]


def _require(path: Path, files: list[Path]) -> list[Path]:
    if not files:
        raise UsageError(f"{path} is empty: name a file, or a folder with files in it")
    return files


def _named(file: Path, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, file.name.lower()))


def _has_word(name: str, words: str) -> bool:
    return bool(re.search(f"(?<![a-z])({words})(?![a-z])", name.lower()))


def _role(name: str) -> str | None:
    return next((role for role, words in _WORDS.items() if _has_word(name, words)), None)


class _Finder:
    """Finds files, and writes a note about those that it skips."""

    def __init__(self, out_dir: Path, tokens: bool) -> None:
        self._out_dir, self._tokens = out_dir.resolve(), tokens
        self.names: dict[Path, str] = {}  # each file's path below the folder that the user gave
        self.notes: list[str] = []

    def note(self, label: str, files: Sequence[Path], remark: str = "") -> None:
        if files:
            shown = ", ".join(self.names[file] for file in files[:5])
            shown = os.fsencode(shown).decode(errors="replace")  # a name can be any bytes
            more = f" and {len(files) - 5:,} more" if len(files) > 5 else ""
            self.notes.append(f"{label}: {shown}{more}" + (f" ({remark})" if remark else ""))

    def _without(self, files: list[Path], unfit: Callable[[Path], bool], why: str) -> list[Path]:
        """Drop the `unfit` files, unless that would leave none."""
        fit = [file for file in files if not unfit(file)]
        if fit:
            self.note("left out", [file for file in files if unfit(file)], why)
        return fit or files

    def megatron_pair(self, path: Path) -> Path:
        """Megatron calls X.bin and X.idx just X, and keeps its cache in a folder of that name."""
        if path.suffix.lower() == ".idx":
            return path.with_suffix(".BIN" if path.suffix.isupper() else ".bin")
        if not self._tokens or path.is_file() or not Path(f"{path}.idx").exists():
            return path
        for file in _walk(path) if path.exists() else []:
            in_cache = "cache" in str(file.parent.relative_to(path))
            if not in_cache and not _named(file, _MEGATRON_CACHE + r"|.*description\.txt"):
                self.notes.append(
                    f"left out: {path}.bin (give that name to read it, not the folder)"
                )
                return path
        return Path(f"{path}.bin")

    def files(self, path: Path) -> list[Path]:
        files = _walk(path)
        if path.resolve() in self._out_dir.parents:  # the run's own files are not data
            files = [file for file in files if self._out_dir not in file.resolve().parents]
        for file in _require(path, files):
            self.names[file] = file.name if file == path else str(file.relative_to(path))
        if self._tokens and any(is_tokens(file) for file in files):
            files = [file for file in files if not _named(file, _ABOUT_TOKENS)]
            files = self._without(files, lambda f: _named(f, _MEGATRON_CACHE), "Megatron's cache")
            why = "a folder with token files is read for those alone"
            return self._without(files, lambda file: not is_tokens(file), why)
        files = self._without(files, is_tokens, "tokens already")
        if any(named_as_records(file) for file in files):
            why = "about the data; give a file by name to read it"
            files = self._without(files, lambda file: _named(file, _PAPERS), why)
        return files

    def split(self, paths: Sequence[Path]) -> tuple[list[Path], list[Path], list[Path]]:
        """The training, validation and test files, told apart by the words in their names."""
        found: list[tuple[Path, str | None]] = []
        for path in map(self.megatron_pair, paths):
            own_role = _role(path.name) if len(paths) > 1 else None  # one path alone is all data
            by_role: dict[str | None, list[Path]] = {}
            files = self.files(path)
            for file in files:
                role = _role(self.names[file]) if file != path else None
                by_role.setdefault(role or own_role, []).append(file)
            roles = {file: role for role, group in by_role.items() for file in _once(group)}
            self.note("left out", [f for f in files if f not in roles], "a link to another of them")
            found += [(file, roles[file]) for file in files if file in roles]
        held_out = {"val", "test"} if any(role == "train" for _, role in found) else {"val"}
        train = [file for file, role in found if role not in held_out]
        val = [file for file, role in found if role == "val"]
        return train, val, [file for file, role in found if role in held_out - {"val"}]


def find_all(paths: Sequence[Path], out_dir: Path) -> tuple[list[Path], list[str]]:
    """The files that --data would find, with none held out, and the notes on them."""
    finder = _Finder(out_dir, tokens=True)
    found = [file for path in paths for file in finder.files(finder.megatron_pair(path))]
    found = _once(list(dict.fromkeys(found)))
    finder.note("evaluating", found)
    return found, finder.notes


def find_splits(
    paths: Sequence[Path], val_path: Path | None, out_dir: Path, tokens: bool
) -> Splits:
    """`tokens` says which to take from a folder that has both: token files, or the others."""
    finder = _Finder(out_dir, tokens)
    train, val, unused = finder.split(paths)
    why = "for val, valid or validation in the path; rename a file, or give --val-data"
    if val and is_tokens(val[0]):
        why = "or give --val-data"
    if val_path:
        others, chosen, tests = finder.split([val_path])
        unused += val + others + tests
        val = chosen or others
        held_out = {file.resolve() for file in val}
        rest = [file for file in train if file.resolve() not in held_out]
        why = "from --val-data" if rest else "from --val-data, which is the training data too"
        train = rest or train
        used = held_out | {file.resolve() for file in train}
        unused = [file for file in dict.fromkeys(unused) if file.resolve() not in used]
    if not train:
        names = ", ".join(map(str, paths[:5]))
        raise UsageError(f"{names} has no training files: add one with train in its name")

    passed_over, finder.notes = finder.notes, []
    finder.note("training", train)
    finder.note("validation", val, why)
    if not val:
        finder.notes.append("validation: the end of the training data (or give --val-data)")
    words = "test or val" if val_path else "test"
    finder.note("left out", unused, f"for the word {words} in a path; rename a file to use it")
    if len(train) > 1:
        words = "test|testing|dev|eval|evaluation|heldout|holdout"
        doubtful = [file for file in train if _has_word(finder.names[file], words)]
        finder.note("training too", doubtful, "whatever its name suggests; move it away if wrong")
    return Splits(train, val, finder.notes + passed_over[:10])
