"""splits."""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from support.errors import UsageError, listed
from support.text_files import is_records
from support.token_files import USE_PREPARE, is_tokens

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
