"""How a run gets to disk and back.

A checkpoint is a set of named tensors. Each rank writes the boxes of them that it holds, and any
rank of any later layout reads the parts of those that overlap its own. Nothing here knows about
layers or layouts, and nothing is pickled.

    OUT/checkpoints/step_00000100/
        rank_00000.bin ...   each rank's boxes end to end, as raw little-endian numbers
        manifest.json        which box is where, a checksum of each file, counters, config

A save is all or nothing, because a folder gets its name only when everything in it is on disk:

    every rank:  copy to memory | write, fsync |
    rank 0:                                    | manifest, fsync, RENAME, fsync, delete old ones
                 training waits | training goes on, and a thread of each rank does this

Read it in order: 1. what is stored, 2. reading, 3. writing, 4. how ranks agree, on a signal too,
5. resuming and saving on all ranks together.
"""

import contextlib
import dataclasses
import errno
import fcntl
import json
import math
import os
import re
import shutil
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

# --- 1. What is stored ---------------------------------------------------------------------------

FORMAT = 5  # the one that this code writes; it reads all earlier ones too
Json = dict[str, Any]
Manifest = Json
Files = Mapping[str, bytes] | None  # small ones to keep in a checkpoint, such as the tokenizer's
Result = TypeVar("Result")


class CheckpointError(Exception):
    """A checkpoint cannot be read or written. The message is one line for the user."""


class Damaged(CheckpointError):
    """The files are not what was written. Only this is a reason to try an older checkpoint."""

    def __str__(self) -> str:
        return f"{self.args[0]}: use an older checkpoint, or a backup"


@dataclasses.dataclass
class TrainState:
    """Where the run is. All randomness is a function of these, so there is no generator state."""

    step: int = 0
    consumed_train_samples: int = 0  # the position in the data; skipped samples count too
    skipped_train_samples: int = 0  # those of steps whose gradient was not finite
    consumed_valid_samples: int = 0  # those of all evaluations due so far

    def __post_init__(self) -> None:
        self.state_dict()  # which checks the counters

    def state_dict(self) -> dict[str, Tensor]:
        """int64, because int32 overflows in a long run and uint64 cannot be broadcast."""
        counters = dataclasses.asdict(self)
        for name, value in counters.items():
            if type(value) is not int or not 0 <= value < 2**63:
                raise ValueError(f"{name} is {value!r}, but must be an integer in [0, 2^63)")
        return {name: torch.tensor(value, dtype=torch.int64) for name, value in counters.items()}


class Box(NamedTuple):
    """Elements [start, start + len(data)) of the flattened tensor `name`."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    data: Tensor  # flat


class Checkpoint(NamedTuple):
    """One that a launch starts from."""

    path: Path
    manifest: Manifest
    state: TrainState


# --- 2. Reading ----------------------------------------------------------------------------------
#
# An error from the disk must never be read as "there is nothing there", or a run would start again
# from nothing. `Path.glob` hides such errors, and from Python 3.14 on so does `Path.exists`.


def exists(path: Path) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def listing(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_bytes(path: Path, start: int = 0, size: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(size)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None  # a failed read names no file


def _checksum_of_manifest(manifest: Manifest) -> int:
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _content(manifest: Manifest) -> Json:
    """The files by name. A `keep*` marker may come and go, even where a manifest lists it."""
    return {name: file for name, file in manifest["files"].items() if not name.startswith("keep")}


def read_manifest(path: str | Path) -> Manifest:
    """The manifest of a checkpoint whose files are all there, at their full size."""
    path = Path(path)
    try:
        manifest = json.loads(read_bytes(path / "manifest.json"))
        if manifest["crc32"] != _checksum_of_manifest(manifest):
            raise Damaged(f"{path / 'manifest.json'} does not match its checksum")
        if manifest["format"] > FORMAT:
            raise CheckpointError(f"{path} has the newer format {manifest['format']}: upgrade")
        for name, file in _content(manifest).items():
            size = (path / name).stat().st_size
            if size != file["bytes"]:
                raise Damaged(f"{path / name} has {size} bytes instead of {file['bytes']}")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"{error.filename} is missing") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{path / 'manifest.json'} is not a valid manifest") from None
    return manifest


def verify(path: str | Path, rank: int = 0, world: int = 1) -> Manifest:
    """`read_manifest`, and check every byte too. Several ranks each check their own few files."""
    manifest = read_manifest(path)
    for name in sorted(_content(manifest))[rank::world]:
        checksum = 0
        for start in range(0, manifest["files"][name]["bytes"], 1 << 22):
            checksum = zlib.crc32(read_bytes(Path(path, name), start, 1 << 22), checksum)
        if checksum != manifest["files"][name]["crc32"]:
            raise Damaged(f"{Path(path) / name} does not match its checksum")
    return manifest


def dtype_of(name: str, manifest: Manifest) -> torch.dtype:
    """A tensor that names no dtype has that of the weights."""
    return getattr(torch, manifest["tensors"][name].get("dtype", manifest["dtype"]))


def load(path: str | Path, manifest: Manifest, boxes: Sequence[Box]) -> None:
    """Fill the boxes, reading only the stored ranges that overlap them. This is all there is to
    resharding, which is loading in another layout than the one that saved."""
    for box in boxes:
        stored = manifest["tensors"].get(box.name)
        if stored is None or tuple(stored["shape"]) != box.shape:
            raise CheckpointError(f"{path} holds no tensor {box.name} of shape {box.shape}")
        dtype = dtype_of(box.name, manifest)
        filled = 0
        for name, offset, start, stop in stored["boxes"]:
            low = max(start, box.start)
            high = min(stop, box.start + len(box.data))
            if low < high:
                skip = (offset + low - start) * dtype.itemsize
                data = bytearray(read_bytes(Path(path, name), skip, (high - low) * dtype.itemsize))
                box.data[low - box.start : high - box.start] = torch.frombuffer(data, dtype=dtype)
                filled += high - low
        if filled != len(box.data):  # or a moment might silently start again from zero
            raise CheckpointError(f"{path} holds only a part of {box.name}")


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def newest_first(out_dir: str | Path) -> list[Path]:
    """Every folder that was committed as a checkpoint, newest first."""
    folder = Path(out_dir, "checkpoints")
    paths = [folder / name for name in listing(folder) if re.fullmatch(r"step_\d+", name)]
    return sorted(paths, key=step_of, reverse=True)


def latest(out_dir: str | Path) -> Path | None:
    """The run's newest complete checkpoint."""
    listed = newest_first(out_dir)
    for path in listed:
        with contextlib.suppress(Damaged):
            read_manifest(path)
            return path
    # A live run may have replaced them all since we listed them.
    return None if newest_first(out_dir) == listed else latest(out_dir)


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[Path]:
    """The checkpoint that a user means by a checkpoint's folder or by a run's. A live run does not
    prune it while we hold a lock on its manifest."""
    while True:
        found = Path(path) if exists(Path(path, "manifest.json")) else latest(path)
        if found is None:
            remedy = "name a run, or an import"
            raise CheckpointError(f"there is no complete checkpoint in {path}: {remedy}")
        with contextlib.ExitStack() as files:
            with contextlib.suppress(OSError):  # some file systems have no locks
                manifest = files.enter_context(open(found / "manifest.json"))
                fcntl.flock(manifest, fcntl.LOCK_SH)
            if exists(found):  # or it was pruned just now, and we look again
                yield found
                return


def read_state(path: str | Path) -> TrainState:
    return TrainState(**read_manifest(path)["state"])


def read_tensors(path: str | Path, prefix: str = "") -> dict[str, Tensor]:
    """The whole tensors (those whose names start with `prefix`), whatever layout wrote them."""
    with reading(path) as path:
        manifest = verify(path)
        tensors = {}
        for name, stored in manifest["tensors"].items():
            if name.startswith(prefix):
                whole = torch.empty(stored["shape"], dtype=dtype_of(name, manifest))
                load(path, manifest, [Box(name, tuple(whole.shape), 0, whole.view(-1))])
                tensors[name] = whole
    return tensors


# --- 3. Writing ----------------------------------------------------------------------------------


def sync(descriptor: int) -> None:
    """Return only when the bytes are on the disk itself, and not just in the kernel's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync stops at the drive's own cache
        with contextlib.suppress(OSError):  # a network disk has no such call
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> dict[str, int]:
    """Write and sync a file. Returns what the manifest says about it."""
    checksum = 0
    with open(path, "wb") as file:
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
            if sys.platform == "linux" and len(piece) >= 1 << 20:  # set the disk to work now
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.flush()
        sync(file.fileno())
        return {"bytes": file.tell(), "crc32": checksum}


def fsync(folder: Path) -> None:
    """A file's name lives in its folder, which needs an fsync of its own."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have no use for it
            raise
    finally:
        os.close(descriptor)


def _write_rank_file(folder: Path, rank: int, boxes: Sequence[Box]) -> Manifest:
    """Returns this rank's part of the manifest: the file, and where each box lies in it."""
    file = f"rank_{rank:05d}.bin"
    tensors: dict[str, Json] = {}
    offset = 0
    boxes = sorted(boxes, key=lambda box: -box.data.itemsize)  # so that every dtype is aligned
    for name, shape, start, data in boxes:
        if not name.startswith("buffer.") and not data.sum().isfinite():  # a mask may hold -inf
            raise CheckpointError("the weights or the optimizer state are not finite; lower --lr")
        dtype = str(data.dtype).removeprefix("torch.")
        place = [file, offset // data.itemsize, start, start + len(data)]
        tensors.setdefault(name, {"shape": list(shape), "dtype": dtype, "boxes": []})
        tensors[name]["boxes"].append(place)
        offset += data.nbytes
    folder.mkdir(parents=True, exist_ok=True)
    as_bytes = (box.data.detach().cpu().contiguous().view(torch.uint8) for box in boxes)
    pieces = (piece.numpy().data for whole in as_bytes for piece in whole.split(1 << 23))
    return {"files": {file: _write_file(folder / file, pieces)}, "tensors": tensors}


def _join(parts: list[Manifest]) -> Manifest:
    """The ranks' parts of the manifest as one. Every element has to be in exactly one box."""
    files: Json = {}
    tensors: dict[str, Json] = {}
    for part in parts:
        files |= part["files"]
        for name, tensor in part["tensors"].items():
            tensors.setdefault(name, tensor | {"boxes": []})
            tensors[name]["boxes"] += tensor["boxes"]
    for name, tensor in tensors.items():
        ranges = sorted((start, stop) for _, _, start, stop in tensor["boxes"])
        starts, stops = zip(*ranges, strict=True)
        if (*starts, math.prod(tensor["shape"])) != (0, *stops):  # each begins where one ended
            raise RuntimeError(f"the ranks' boxes of {name} overlap or leave a gap")
    of_weights = (tensor["dtype"] for name, tensor in tensors.items() if name.startswith("model."))
    return {"dtype": next(of_weights, "float32"), "files": files, "tensors": tensors}


def _commit(draft: Path, final: Path, manifest: Manifest, attachments: Files) -> None:
    """Complete the temporary folder `draft`, which has every rank's file, and name it `final`."""
    for name, content in (attachments or {}).items():
        manifest["files"][name] = _write_file(draft / name, [content])
    manifest |= {"format": FORMAT, "files": _content(manifest)}
    manifest["crc32"] = _checksum_of_manifest(manifest)
    _write_file(draft / "manifest.json", [json.dumps(manifest).encode()])
    fsync(draft)
    read_manifest(draft)  # every rank's file is there, as this rank sees it
    try:
        os.rename(draft, final)  # the moment at which the checkpoint comes to exist
    except OSError:
        # NFS may report an error for a rename that it has made. An equal manifest alone does not
        # prove that: the folder may be a damaged one of an earlier launch.
        if not exists(final) or verify(final)["crc32"] != manifest["crc32"]:
            raise
    fsync(final.parent)
    fsync(final.parent.parent)  # checkpoints/ itself may be new


def write(
    out_dir: str | Path, files: Iterable[Sequence[Box]], info: Manifest, attachments: Files = None
) -> None:
    """Write the checkpoint of step 0 from one process. Each list of boxes becomes a file, and only
    one is in memory at a time. This is for converters; training saves with `Checkpointer`."""
    draft = Path(out_dir, "checkpoints", ".tmp_step_00000000")
    parts = [_write_rank_file(draft, number, boxes) for number, boxes in enumerate(files)]
    manifest = {"state": vars(TrainState())} | info | _join(parts)
    _commit(draft, draft.with_name("step_00000000"), manifest, attachments)


# --- 4. How ranks agree --------------------------------------------------------------------------


class Ranks:
    """The ranks of a gloo group (None: one process), for what they must decide together. A rank
    that acted alone, on a signal or an error, would leave the others waiting in a collective."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1

    def sum(self, x: Tensor) -> Tensor:
        """Of a small tensor on the CPU, over all ranks."""
        if self.size > 1:
            dist.all_reduce(x, group=self.group)
        return x

    def vote(self, *answers: bool) -> list[bool]:
        """For each question, whether any rank says yes."""
        return [ayes > 0 for ayes in self.sum(torch.tensor(answers, dtype=torch.int32)).tolist()]

    def together(self, task: Callable[[], object], then: Callable[[list], Any] = list) -> Any:
        """Run `task` on every rank, and `then` on rank 0 with the list of their results. All ranks
        return what that gave or, if either failed anywhere, all raise the same error."""
        results = self._gather(self._attempt(task))
        errors = [result for result in results if isinstance(result, CheckpointError)]
        outcome = None
        if self.rank == 0:
            outcome = errors[0] if errors else self._attempt(lambda: then(results))
        outcome = self._broadcast(outcome)
        if isinstance(outcome, CheckpointError):
            raise outcome
        return outcome

    def on_rank_0(self, task: Callable[[], Result]) -> Result:
        """Only rank 0 runs it, and all ranks get its result or its error."""
        return self.together(lambda: None, then=lambda _: task())

    def verify(self, path: Path) -> None:
        """Check every byte of a checkpoint. Each rank reads a few of its files."""
        self.together(lambda: bool(verify(path, self.rank, self.size)))

    def _attempt(self, task: Callable[[], object]) -> object:
        """The task's result, or its error as a value that can be sent to the other ranks."""
        try:
            return task()
        except CheckpointError as error:
            return error
        except OSError as error:
            what = os.path.realpath(error.filename) if error.filename else "the run's folder"
            return CheckpointError(f"rank {self.rank} cannot use {what}: {error.strerror or error}")

    def _gather(self, value: object) -> list:
        """On rank 0, the values of all ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, 0, self.group)
        return values

    def _broadcast(self, value: object) -> object:
        """Rank 0's value."""
        message = [value]
        if self.size > 1:
            dist.broadcast_object_list(message, 0, self.group)
        return message[0]


# The emergency save has three steps, which `train` and `loop` in train.py take.
#
#     signal   A scheduler or a user tells some ranks to stop. The handler only sets a flag: it
#              runs in the middle of a step, and the other ranks may not have been told at all.
#     vote     After each step, all ranks `vote`. If any has its flag set, all leave the loop.
#     save     `Checkpointer.emergency_save` writes that step, and waits for the commit.
#
# So it saves whatever leaves all ranks alive and between two updates: a signal, a time limit, the
# launcher's death, bad data. After a crash, a hang or SIGKILL, one rank's share is gone or half
# updated, and nothing can be saved: the next launch replays from the last checkpoint.


class Emergency:
    """Whether this rank wants to stop, and why. Making one installs the signal handlers."""

    received: signal.Signals | None = None  # the first signal that came

    def __init__(self) -> None:
        self.reason: str | None = None
        self.deadline = math.inf  # of --time-limit, on the monotonic clock
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
            signal.signal(number, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        self.received = self.received or signal.Signals(number)
        self.declare(self.received.name)

    def declare(self, reason: str) -> None:
        self.reason = self.reason or reason

    def is_declared(self) -> bool:
        if time.monotonic() > self.deadline:
            self.declare("--time-limit")
        return self.reason is not None


# --- 5. Resuming and saving a run ----------------------------------------------------------------


def find_newest(
    out_dir: Path, ranks: Ranks, warn: Callable[[str], object] = print
) -> Checkpoint | None:
    """The newest checkpoint that is whole to the last byte, or None in a run that has none yet."""
    names = ranks.on_rank_0(lambda: [path.name for path in newest_first(out_dir)])
    for name in names:
        path = out_dir / "checkpoints" / name
        try:
            ranks.verify(path)
        except Damaged as damage:
            warn(f"{name} is damaged ({damage.args[0]}); looking for an older one")
        else:
            # Every rank takes its counters from rank 0, as int64 tensors.
            counters = ranks.on_rank_0(read_state(path).state_dict)
            state = TrainState(**{name: int(x) for name, x in counters.items()})
            return Checkpoint(path, read_manifest(path), state)
    if names:  # they stay where they are, so that the next launch stops here too
        remedy = "restore one from a backup, or start again in a new --out-dir"
        raise CheckpointError(f"every checkpoint in {out_dir.resolve()} is damaged: {remedy}")
    return None


@dataclasses.dataclass
class Checkpointer:
    """Every rank has one, and makes the same calls. A thread writes while training goes on, so
    `ranks` is a group of its own: two threads must not mix their calls in one group."""

    out_dir: Path
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    launch: str = ""  # keeps the ranks of a dead launch out of our temporary folders
    saved_step: int | None = None  # of the newest checkpoint that is known to be good
    warn: Callable[[str], object] = print
    before_commit: Callable[[], None] = lambda: None  # these two run in rank 0's thread
    after_commit: Callable[[], None] = lambda: None  # it deletes old checkpoints

    def __post_init__(self) -> None:
        self._writer = ThreadPoolExecutor(1, "checkpoint-writer")
        self._writing: Future[CheckpointError | None] = self._writer.submit(lambda: None)

    def save(self, state: TrainState, boxes: list[Box], info: Json, files: Files = None) -> None:
        """Copy the boxes, which is all that training waits for, and start writing them. Over all
        ranks they hold every element exactly once. `info` goes into the manifest."""
        self.wait()
        copies = [box._replace(data=box.data.to("cpu", copy=True)) for box in boxes]
        info = info | {"state": {name: int(x) for name, x in state.state_dict().items()}}
        self._writing = self._writer.submit(self._write, copies, info, files)

    def _write(
        self, boxes: list[Box], info: Manifest, attachments: Files
    ) -> CheckpointError | None:
        """A save, from top to bottom. If it fails, the earlier checkpoints are untouched."""
        step = info["state"]["step"]
        final = self.out_dir / "checkpoints" / f"step_{step:08d}"
        draft = final.with_name(f".tmp_{final.name}_{self.launch}")

        def commit(parts: list[Manifest]) -> None:
            """On rank 0, once every rank's file is on the disk."""
            self.before_commit()
            _commit(draft, final, info | _join(parts), attachments)
            self.after_commit()

        for _ in range(2):  # a network disk may fail once, and this step will not come again
            try:
                self.ranks.together(lambda: _write_rank_file(draft, self.ranks.rank, boxes), commit)
                self.saved_step = step
                return None
            except CheckpointError as error:
                failure = CheckpointError(*error.args)  # without frames that keep the copies alive
        shutil.rmtree(draft, ignore_errors=True)
        self.warn(f"the checkpoint of step {step} was not saved: {failure}")
        return failure

    def wait(self) -> CheckpointError | None:
        """For the save under way. Returns why it failed, if it did."""
        return self._writing.result()

    def emergency_save(self, state: TrainState, *contents: Any) -> None:
        """The last save of a launch, whether it is cut short or at its end. The ranks have agreed
        to stop between two updates, so their state is consistent and an ordinary save will do. But
        there will be no next try: it waits for the commit, and a failure is the run's."""
        self.wait()
        if self.saved_step != state.step:
            self.save(state, *contents)
            if error := self.wait():
                raise error
