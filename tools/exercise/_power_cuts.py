"""What a disk may hold if the power fails at some call.

A file has what it had when it was last synced. A folder's names are separate from the files that
they lead to: it has either those of its last sync, or all the changes since.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

_SYNCS = "fsync", "fdatasync"
_CALLS = *_SYNCS, "rename", "replace", "unlink", "rmdir"

_Content = bytes | dict[str, int]  # of a file, or a folder's inodes by name
_Disk = dict[int, _Content]  # by inode
Outcome = frozenset[tuple[str, bytes | None]]  # the bytes by path, with None for a folder


class Moment(NamedTuple):
    call: str  # which is about to be made
    is_sync: bool
    root: int
    synced: _Disk
    folders: _Disk  # as they are now

    def survivors(self) -> Iterator[Outcome]:
        changed = [x for x in self.folders if self.folders[x] != self.synced.get(x, {})]
        for choice in itertools.product((False, True), repeat=len(changed)):
            lucky = {inode: self.folders[inode] for inode in itertools.compress(changed, choice)}
            yield frozenset(self._walk(self.synced | lucky, self.root, "."))

    def _walk(self, disk: _Disk, inode: int, path: str) -> Iterator[tuple[str, bytes | None]]:
        content = disk.get(inode, {} if inode in self.folders else b"")
        if isinstance(content, bytes):
            yield path, content
            return
        yield path, None
        for name, child in content.items():
            yield from self._walk(disk, child, f"{path}/{name}")


def restore(outcome: Outcome, folder: Path) -> Path:
    for path, content in sorted(outcome, key=lambda entry: entry[0]):
        if content is None:
            (folder / path).mkdir(exist_ok=True)
        else:
            (folder / path).write_bytes(content)
    return folder


@contextlib.contextmanager
def watching(root: Path) -> Iterator[list[Moment]]:
    """Note a moment before each call that syncs or changes names below `root`, and at the end."""
    moments: list[Moment] = []
    synced: _Disk = {}
    kept_open = contextlib.ExitStack()  # so that no inode is used again

    def content(path: Path) -> _Content:
        kept_open.callback(os.close, os.open(path, os.O_RDONLY))
        if path.is_dir():
            return {entry.name: entry.inode() for entry in os.scandir(path)}
        return path.read_bytes()

    def note(name: str, *args: Any) -> None:
        paths = {path.stat().st_ino: path for path in (root, *root.rglob("*"))}
        folders = {inode: content(path) for inode, path in paths.items() if path.is_dir()}
        before = dict(synced)
        if name in _SYNCS:
            descriptor = args[0] if isinstance(args[0], int) else args[0].fileno()
            inode = os.fstat(descriptor).st_ino
            args = ()
            if inode in paths:
                args = (paths[inode],)
                synced[inode] = content(paths[inode])
        call = f"{name}({', '.join(Path(path).name for path in args)})"
        moments.append(Moment(call, name in _SYNCS, root.stat().st_ino, before, folders))

    def spy(name: str) -> Callable:
        function = getattr(os, name)

        def call(*args: object, **kwargs: object) -> object:
            note(name, *args)
            return function(*args, **kwargs)

        return call

    spies: Any = {name: spy(name) for name in _CALLS if hasattr(os, name)}
    with kept_open, mock.patch.multiple(os, **spies):
        yield moments
        note("the end")
