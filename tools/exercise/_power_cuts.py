"""What a disk may hold if the power fails at some call.

A file has what it had when it was last synced. A folder's names are separate from the files that
they lead to: it has either those of its last sync, or all the changes since.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

_CALLS = "fsync", "fdatasync", "rename", "replace", "unlink", "rmdir"


class Moment(NamedTuple):
    call: str  # which is about to be made
    root: int
    synced: dict[int, Any]  # by inode: a file's bytes, or a folder's inodes by name
    folders: dict[int, Any]  # as they are now

    def survivors(self) -> Iterator[frozenset[tuple[str, bytes | None]]]:
        """Each outcome is the bytes by path, with None for a folder."""
        changed = {x: names for x, names in self.folders.items() if self.synced.get(x, {}) != names}
        for choice in itertools.product((False, True), repeat=len(changed)):
            disk = self.synced | dict(itertools.compress(changed.items(), choice))
            yield frozenset(self._walk(disk, self.root, "."))

    def _walk(self, disk: dict[int, Any], inode: int, path: str) -> Iterator[tuple]:
        content = disk.get(inode, {} if inode in self.folders else b"")
        yield path, content if isinstance(content, bytes) else None
        for name in content if isinstance(content, dict) else ():
            yield from self._walk(disk, content[name], f"{path}/{name}")


def restore(outcome: frozenset[tuple[str, bytes | None]], folder: Path) -> Path:
    for path, content in sorted(outcome, key=lambda entry: entry[0]):
        place = folder / path
        place.mkdir(exist_ok=True) if content is None else place.write_bytes(content)
    return folder


@contextlib.contextmanager
def watching(root: Path) -> Iterator[list[Moment]]:
    """Note a moment before each call that syncs or changes names below `root`, and at the end."""
    moments, synced, held = list[Moment](), dict[int, Any](), contextlib.ExitStack()

    def content(path: Path) -> Any:
        held.callback(os.close, os.open(path, os.O_RDONLY))  # so that no inode is used again
        return {x.name: x.inode() for x in os.scandir(path)} if path.is_dir() else path.read_bytes()

    def note(name: str, *args: Any) -> None:
        paths = {path.stat().st_ino: path for path in (root, *root.rglob("*"))}
        file = "sync" in name and os.fstat(args[0] if type(args[0]) is int else args[0].fileno())[1]
        named = [paths[file]] if file in paths else [x for x in args if not isinstance(x, int)]
        call = f"{name}({', '.join(Path(path).name for path in named)})"
        folders = {inode: content(path) for inode, path in paths.items() if path.is_dir()}
        moments.append(Moment(call, root.stat().st_ino, dict(synced), folders))
        synced.update({file: content(paths[file])} if file in paths else {})

    def spy(name: str, function: Any) -> Any:
        return lambda *args, **kwargs: note(name, *args) or function(*args, **kwargs)  # type: ignore[func-returns-value]

    spies = {name: spy(name, getattr(os, name)) for name in _CALLS if hasattr(os, name)}
    with held, mock.patch.multiple(os, **spies):
        yield moments
        note("the end")
