"""How a run gets to disk and back.

A checkpoint is a set of named tensors. Each rank writes the boxes of them that it holds, and any
rank of any later layout reads the parts of those that overlap its own. Nothing here knows about
networks or layouts, and nothing is pickled.

    OUT/checkpoints/step_00000100/
        rank_00000.bin ...   each rank's boxes end to end, as raw little-endian floats
        manifest.json        which box is where, a checksum of each file, counters, config

A save is all or nothing, because a folder gets its name only when everything in it is on disk:

    every rank:  copy to memory | write, fsync |
    rank 0:                                    | manifest, fsync, RENAME, fsync, delete old ones
                 training waits | training goes on; the ranks compare notes between steps

Read it in order: 1. what is stored, 2. reading, 3. writing, 4. `Checkpointer`, which does these on
all ranks together and decides what to resume from.
"""

import dataclasses
import fcntl
import json
import math
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

# --- 1. What is stored ---------------------------------------------------------------------------

FORMAT = 1
_DTYPES = {"float32": torch.float32, "float64": torch.float64}


class CheckpointError(Exception):
    """A checkpoint cannot be read or written. The message is one line for the user."""


class _Damaged(CheckpointError):
    """The files are not what was written. Only this is a reason to try an older checkpoint."""

    def __str__(self) -> str:
        return f"{self.args[0]}: use an older checkpoint, or a backup"


@dataclass
class TrainState:
    """Where the run is. All randomness is a function of these, so there is no generator state."""

    step: int = 0
    consumed_train_samples: int = 0  # the position in the data; skipped samples count too
    skipped_train_samples: int = 0  # those of steps whose gradient was not finite
    consumed_valid_samples: int = 0  # those of all evaluations due so far

    def __post_init__(self) -> None:
        self.state_dict()

    def state_dict(self) -> dict[str, Tensor]:
        """int64, because int32 overflows in a long run and uint64 cannot be broadcast."""
        counters = dataclasses.asdict(self)
        for name, value in counters.items():
            if type(value) is not int or not 0 <= value < 2**63:
                raise ValueError(f"{name} is {value!r}, but must be an integer in [0, 2^63)")
        return {name: torch.tensor(value, dtype=torch.int64) for name, value in counters.items()}

    @classmethod
    def from_state_dict(cls, counters: Mapping[str, Tensor]) -> "TrainState":
        values: dict[str, Any] = {name: value.item() for name, value in counters.items()}
        return cls(**values)


class Box(NamedTuple):
    """Elements [start, start + len(data)) of the flattened tensor `name`."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    data: Tensor  # flat


# --- 2. Reading ----------------------------------------------------------------------------------


def _checksum_of_manifest(manifest: dict[str, Any]) -> int:
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def read_manifest(path: str | Path) -> dict[str, Any]:
    """The manifest of a checkpoint whose files are all there, at their full size."""
    path = Path(path)
    try:
        manifest = json.loads((path / "manifest.json").read_bytes())
        if manifest["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has checkpoint format {manifest['format']}, and this nanoshard reads up "
                f"to format {FORMAT}: upgrade nanoshard"
            )
        if manifest["crc32"] != _checksum_of_manifest(manifest):
            raise _Damaged(f"{path / 'manifest.json'} does not match its checksum")
        for name, file in manifest["files"].items():
            if (size := (path / name).stat().st_size) != file["bytes"]:
                raise _Damaged(f"{path / name} has {size} bytes instead of {file['bytes']}")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise _Damaged(f"{error.filename} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise _Damaged(f"{path / 'manifest.json'} is not a valid manifest") from None
    return manifest


def verify(path: str | Path, rank: int = 0, world: int = 1) -> dict[str, Any]:
    """`read_manifest`, and check every byte too. Several ranks each check their own few files."""
    manifest = read_manifest(path)
    for name in sorted(manifest["files"])[rank::world]:
        checksum = 0
        with open(Path(path) / name, "rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
        if checksum != manifest["files"][name]["crc32"]:
            raise _Damaged(f"{Path(path) / name} does not match its checksum")
    return manifest


def load(path: str | Path, manifest: dict[str, Any], boxes: Sequence[Box]) -> None:
    """Fill the boxes, reading only the stored ranges that overlap them. This is all there is to
    changing the layout."""
    dtype = np.dtype(manifest["dtype"]).newbyteorder("<")
    for box in boxes:
        stored = manifest["tensors"].get(box.name)
        if stored is None or tuple(stored["shape"]) != box.shape:
            raise CheckpointError(f"{path} holds no tensor {box.name} of shape {box.shape}")
        filled = 0
        for name, offset, start, stop in stored["boxes"]:
            low, high = max(start, box.start), min(stop, box.start + len(box.data))
            if low < high:
                skip = (offset + low - start) * dtype.itemsize
                values = np.fromfile(Path(path) / name, dtype, high - low, offset=skip)
                box.data[low - box.start : high - box.start] = torch.from_numpy(values)
                filled += high - low
        if filled != len(box.data):  # or a moment might silently start again from zero
            raise CheckpointError(f"{path} holds only a part of {box.name}")


def _by_age(out_dir: str | Path) -> list[Path]:
    """Every folder that was committed as a checkpoint, newest first."""
    folders = Path(out_dir, "checkpoints").glob("step_*")
    named = [path for path in folders if re.fullmatch(r"step_\d+", path.name)]
    return sorted(named, key=lambda path: int(path.name.removeprefix("step_")), reverse=True)


def latest(out_dir: str | Path) -> Path | None:
    """The run's newest complete checkpoint."""
    for path in _by_age(out_dir):
        try:
            read_manifest(path)
        except _Damaged:
            continue
        return path
    return None


def locate(path: str | Path) -> Path:
    """The checkpoint that a user means by a checkpoint's folder or by a run's."""
    found = Path(path) if Path(path, "manifest.json").exists() else latest(path)
    if found is None:
        raise CheckpointError(
            f"there is no complete checkpoint in {path}: name a run's folder, a checkpoint's, or "
            "one made by `python -m tools.hf import`"
        )
    return found


def read_state(path: str | Path) -> TrainState:
    return TrainState(**read_manifest(path)["state"])


def read_tensors(path: str | Path, prefix: str = "") -> dict[str, Tensor]:
    """The whole tensors (those whose names start with `prefix`), whatever layout wrote them."""
    manifest = verify(path)
    tensors = {
        name: torch.empty(stored["shape"], dtype=_DTYPES[manifest["dtype"]])
        for name, stored in manifest["tensors"].items()
        if name.startswith(prefix)
    }
    load(path, manifest, [Box(name, tuple(t.shape), 0, t.view(-1)) for name, t in tensors.items()])
    return tensors


# --- 3. Writing ----------------------------------------------------------------------------------


def _write_file(path: Path, content: bytes | memoryview) -> dict[str, int]:
    """Return only when the content is on the disk itself, and not just in the kernel's cache."""
    checksum, size = 0, 1 << 23
    with open(path, "wb") as file:
        for start in range(0, len(content), size):
            checksum = zlib.crc32(content[start : start + size], checksum)
            file.write(content[start : start + size])
            if sys.platform == "linux":  # sets the disk to work now, and spares the page cache
                os.posix_fadvise(file.fileno(), 0, start + size, os.POSIX_FADV_DONTNEED)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(content), "crc32": checksum}


def _fsync(path: Path) -> None:
    """Sync a file or a folder. A file's name lives in its folder, which needs its own fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_shard(folder: Path, rank: int, snapshot: Tensor, index: list[tuple]) -> dict[str, Any]:
    """Write one rank's file, and return what the manifest must say about it."""
    name, content = f"rank_{rank:05d}.bin", snapshot.numpy().view(np.uint8).data
    if not snapshot.sum().isfinite():
        raise CheckpointError("the weights or the optimizer state are not finite; lower --lr")
    folder.mkdir(parents=True, exist_ok=True)
    return {"name": name, "file": _write_file(folder / name, content), "index": index}


def _describe(shards: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the ranks' reports, and check that they cover every element exactly once."""
    tensors: dict[str, Any] = {}
    for shard in shards:
        offset = 0  # in elements
        for name, shape, start, count in shard["index"]:
            boxes = tensors.setdefault(name, {"shape": list(shape), "boxes": []})["boxes"]
            boxes.append([shard["name"], offset, start, start + count])
            offset += count
    for name, tensor in tensors.items():
        starts, stops = zip(*sorted(box[2:] for box in tensor["boxes"]), strict=True)
        if (*starts, math.prod(tensor["shape"])) != (0, *stops):
            raise RuntimeError(f"the ranks' boxes of {name} overlap or leave a gap")
    return {"files": {shard["name"]: shard["file"] for shard in shards}, "tensors": tensors}


def _commit(folder: Path, final: Path, manifest: dict, attachments: Mapping[str, bytes]) -> None:
    for name, content in attachments.items():
        manifest["files"][name] = _write_file(folder / name, content)
    manifest["crc32"] = _checksum_of_manifest(manifest)
    _write_file(folder / "manifest.json", json.dumps(manifest).encode())
    _fsync(folder)
    os.rename(folder, final)  # the moment at which the checkpoint comes to exist
    _fsync(final.parent)
    _fsync(final.parent.parent)  # checkpoints/ itself may be new


def _prune(out_dir: Path, keep_last: int) -> None:
    for path in _by_age(out_dir)[keep_last:] if keep_last else []:
        doomed = path.with_name(f".tmp_old_{path.name}")
        os.rename(path, doomed)  # first, so that a half-deleted folder never has a valid name
        shutil.rmtree(doomed, ignore_errors=True)


# --- 4. All ranks together -----------------------------------------------------------------------


class Checkpointer:
    """Saves and resumes one run. Every rank of `group` (None: one process) makes the same calls.

    No rank acts on an error alone, which would leave the others waiting in a collective. Results
    and errors are gathered first, and then all ranks return or all raise. Only the training thread
    communicates, as NCCL demands; the writer thread only touches files.
    """

    def __init__(
        self, out_dir: str | Path, group: Any = None, keep_last: int = 0, launch: str = ""
    ) -> None:
        self.out_dir, self.group, self.keep_last = Path(out_dir), group, keep_last
        self.rank: int = group.rank() if group else 0
        self.world: int = group.size() if group else 1
        self.saved_step: int | None = None  # of the newest checkpoint that is known to be good
        self._launch = launch  # keeps stragglers of a dead launch out of our temporary folders
        self._damaged: list[Path] = []
        self._writer = ThreadPoolExecutor(1, "checkpoint-writer")
        self._snapshot = torch.empty(0)
        # The save under way: the writer's job, and what to do with all the ranks' results.
        self._job: tuple[Future, Callable[[list], None]] | None = None

    def together(self, task: Callable[[], Any]) -> list[Any]:
        """Run `task` on every rank, and return all their results or raise one rank's error."""
        try:
            outcome = task()
        except CheckpointError as error:
            outcome = error
        except OSError as error:
            outcome = CheckpointError(f"rank {self.rank} cannot use {self.out_dir}: {error}")
        outcomes = [outcome] * self.world
        if self.world > 1:
            dist.all_gather_object(outcomes, outcome, self.group)
        for outcome in outcomes:
            if isinstance(outcome, CheckpointError):
                raise outcome
        return outcomes

    def on_rank_0(self, task: Callable[[], Any]) -> Any:
        return self.together(task if self.rank == 0 else lambda: None)[0]

    def lock(self, warn: Callable[[str], None]) -> None:
        """Claim the folder. The kernel drops an flock with its process, so none is ever stale."""

        def claim() -> None:
            self.out_dir.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.out_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(
                    f"another job is running in {self.out_dir}: stop it, or use a new --out-dir"
                ) from None
            except OSError as error:  # some cluster file systems have no locks
                warn(f"cannot lock {self.out_dir} ({error.strerror}): run only one job in it")

        self.on_rank_0(claim)

    def verify(self, path: Path) -> dict[str, Any]:
        self.together(lambda: bool(verify(path, self.rank, self.world)))
        return read_manifest(path)

    def find(self, warn: Callable[[str], None]) -> tuple[Path, dict[str, Any], TrainState] | None:
        """The newest checkpoint that all ranks find whole, or None in a run that has none yet."""
        for path in self.on_rank_0(lambda: _by_age(self.out_dir)):
            try:
                manifest = self.verify(path)
            except _Damaged as damage:
                warn(f"{path.name} is damaged ({damage.args[0]}); looking for an older one")
                self._damaged.append(path)
                continue
            counters = [TrainState(**manifest["state"]).state_dict() if self.rank == 0 else {}]
            if self.world > 1:
                dist.broadcast_object_list(counters, group=self.group, group_src=0)
            self.saved_step = manifest["state"]["step"]
            return path, manifest, TrainState.from_state_dict(counters[0])
        if self._damaged:  # they stay where they are, so that the next launch stops here too
            raise CheckpointError(
                f"every checkpoint in {self.out_dir} is damaged: restore one from a backup, or "
                "start again in a new --out-dir"
            )
        return None

    def tidy(self) -> None:
        """Set aside the damaged checkpoints that `find` passed, and delete unfinished ones."""

        def tidy() -> None:
            for path in self._damaged:
                os.rename(path, path.with_name(f"damaged_{path.name}_{self._launch}"))
            for path in (self.out_dir / "checkpoints").glob(".tmp_*"):
                shutil.rmtree(path, ignore_errors=True)

        self.on_rank_0(tidy)

    def save(
        self,
        state: TrainState,
        boxes: Sequence[Box],  # over all ranks, every element exactly once
        info: dict[str, Any],  # goes into the manifest
        attachments: Mapping[str, bytes] = {},  # small files to keep beside it
        before_commit: Callable[[], None] = lambda: None,  # runs on rank 0's writer
    ) -> None:
        """Copy the boxes and start writing them. Call `poll` until the save is over."""
        self.poll(wait=True)
        counters = {name: int(value) for name, value in state.state_dict().items()}
        final = self.out_dir / "checkpoints" / f"step_{state.step:08d}"
        folder = self._folder = final.with_name(f".tmp_{final.name}_{self._launch}")
        index = [(box.name, box.shape, box.start, len(box.data)) for box in boxes if len(box.data)]
        snapshot = self._take_snapshot([box.data for box in boxes])
        dtype = str(snapshot.dtype).removeprefix("torch.")

        def commit(shards: list[dict[str, Any]]) -> None:
            if self.rank == 0:
                before_commit()
                manifest = {"format": FORMAT, "state": counters, "dtype": dtype, **info}
                _commit(folder, final, manifest | _describe(shards), attachments)
                _prune(self.out_dir, self.keep_last)

        def all_written(shards: list) -> None:
            self._job = self._writer.submit(commit, shards), committed

        def committed(_: list) -> None:
            self.saved_step = counters["step"]

        write = self._writer.submit(_write_shard, folder, self.rank, snapshot, index)
        self._job = write, all_written

    def _take_snapshot(self, tensors: list[Tensor]) -> Tensor:
        """The only part of a save that training waits for. The buffer is kept for the next."""
        sizes, like = [len(tensor) for tensor in tensors], tensors[0] if tensors else self._snapshot
        if (len(self._snapshot), self._snapshot.dtype) != (sum(sizes), like.dtype):
            self._snapshot = torch.empty(sum(sizes), dtype=like.dtype, pin_memory=like.is_cuda)
        for place, tensor in zip(self._snapshot.split(sizes), tensors, strict=True):
            place.copy_(tensor)
        return self._snapshot

    def poll(self, wait: bool = False) -> None:
        """Take the save under way as far as it can go now, or with `wait` to its end. If any
        rank's writer failed, raise on all; the earlier checkpoints are untouched."""
        while self._job and (wait or all(self.together(self._job[0].done))):
            (job, then), self._job = self._job, None
            try:
                then(self.together(job.result))
            except CheckpointError:
                self.on_rank_0(lambda: shutil.rmtree(self._folder, ignore_errors=True))
                raise
