"""Finding the data's files, and telling training from validation."""

import os
import re
import sysconfig
import unicodedata
from pathlib import Path

from support.errors import UsageError
from support.flags import Config


def is_tokens(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def list_files(path: Path) -> list[Path]:
    """A file, or a folder's files that are not hidden, in an order that every system agrees on."""
    if not path.is_dir():
        path.stat()
        return [path]
    files = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    files = [file for file in files if file.name.lower() not in ("thumbs.db", "desktop.ini")]
    if not files:
        raise UsageError(f"{path} is empty: name a file, or a folder with files in it")
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", str(file)))


def _find_splits(path: Path, out_dir: str) -> tuple[list[Path], list[Path]]:
    """The training files and the validation files, told apart by the words in their names."""
    if path.suffix == ".idx" or (not path.exists() and Path(f"{path}.idx").exists()):
        path = Path(str(path).removesuffix(".idx") + ".bin")  # Megatron names the pair by a prefix
    files = list_files(path)
    if path.resolve() in Path(out_dir).resolve().parents:  # the run's own files are not data
        files = [file for file in files if Path(out_dir).resolve() not in file.resolve().parents]
    files = [file for file in files if is_tokens(file)] or files  # scripts lie beside tokens

    def named(*words: str) -> set[Path]:
        pattern = re.compile(f"(?<![a-z])({'|'.join(words)})(?![a-z])")
        return {file for file in files if pattern.search(str(file.relative_to(path)).lower())}

    train = named("train", "training")
    val, test = named("val", "valid", "validation") - train, named("test") - train
    held_out = val | test if train else val
    return [file for file in files if file not in held_out], [file for file in files if file in val]


def choose_files(cfg: Config) -> tuple[list[Path], list[Path]]:
    if cfg.data:
        train_files, val_files = _find_splits(Path(cfg.data), cfg.out_dir)
    else:
        train_files, val_files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), []
    if cfg.val_data:
        others, val_files = _find_splits(Path(cfg.val_data), cfg.out_dir)
        val_files = val_files or others
        held_out = {file.resolve() for file in val_files}
        rest = [file for file in train_files if file.resolve() not in held_out]
        train_files = rest or train_files
    if not train_files:
        raise UsageError(f"{cfg.data} has no training files: add one with train in its name")
    return train_files, val_files
