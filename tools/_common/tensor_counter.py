"""Count the bytes of live tensors, and their peak, on any device: `meta` too.

    with counting(device, existing=True) as memory:
        trainer.step()
    memory.peak

What is counted is storage, so views cost nothing, and a tensor that only autograd holds costs all
of its bytes. A kernel's own scratch space and the allocator's waste are not seen. Every operator
goes through Python meanwhile, which is slow and turns torch.compile off: never time such a step.
"""

import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class Memory(TorchDispatchMode):
    """`live` and `peak` are bytes. To find the peak of a part, set `peak = live` before it."""

    def __init__(self, device: torch.device | str) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._device_type = torch.device(device).type
        self._sizes: dict[int, int] = {}  # by the id of the storage
        self._lock = threading.RLock()  # gloo's threads let go of tensors too

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, for seconds; `counting` turns it off instead

    def __torch_dispatch__(
        self, operator: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        before = _sizes_of([*args, *kwargs.values()])
        result = operator(*args, **kwargs)
        is_fresh = operator is torch.ops.aten.lift_fresh.default  # torch.tensor made its input
        for storage in _storages([result]):
            if is_fresh or before.get(id(storage)) != storage.nbytes():  # not a view, nor in place
                self._note(storage)
        return result

    def note_all(self, tensors: Iterable[Tensor]) -> None:
        for storage in _storages(tensors):
            self._note(storage)

    def _note(self, storage: UntypedStorage) -> None:
        """A storage is new, or has a new size."""
        if storage.device.type != self._device_type:
            return
        key = id(storage)
        size = storage.nbytes()
        with self._lock:
            if key not in self._sizes:  # its Python object lives exactly as long as it does
                weakref.finalize(storage, self._forget, key)
            growth = size - self._sizes.get(key, 0)
            self._sizes[key] = size
            self.live += growth
            self.peak = max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        with self._lock:
            self.live -= self._sizes.pop(key)


def _storages(values: Iterable[object]) -> Iterator[UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages(value)
        elif isinstance(value, Tensor) and torch._C._has_storage(value):
            yield value.untyped_storage()


def _sizes_of(values: Iterable[object]) -> dict[int, int]:
    return {id(storage): storage.nbytes() for storage in _storages(values)}


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """What these tensors hold now, with each storage counted once."""
    return sum(_sizes_of(tensors).values())


def in_units(n: float) -> str:
    for unit, name in (1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"):
        if n >= unit:
            return f"{n / unit:.1f} {name}"
    return f"{n:.0f} B"


def _all_tensors() -> list[Tensor]:
    """Those that Python can see, and their gradients."""
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if type(thing) in (Tensor, torch.nn.Parameter)]
    return tensors + [x.grad for x in tensors if x.is_leaf and x.grad is not None]


@contextlib.contextmanager
def counting(device: torch.device | str, existing: bool = False, kind: type = Memory) -> Iterator:
    """Count what is made on this kind of device from now on, and with `existing` all the tensors
    that the process has already."""
    memory = kind(device)
    if existing:
        memory.note_all(_all_tensors())
    real_resize = UntypedStorage.resize_

    def resize(storage: UntypedStorage, size: int) -> object:  # --shard-weights; it is no operator
        result = real_resize(storage, size)
        memory._note(storage)
        return result

    with contextlib.ExitStack() as patches:
        if "torch._dynamo" in sys.modules:
            patches.enter_context(torch.compiler.set_stance("force_eager"))
        # Earlier steps have imported this if they need it. A mode keeps torch from making it.
        if bias := sys.modules.get("torch.nn.attention.bias"):
            unseen = _disable_current_modes()(bias.causal_lower_right)
            patches.enter_context(mock.patch.object(bias, "causal_lower_right", unseen))
        with mock.patch.object(UntypedStorage, "resize_", resize), memory:
            yield memory
