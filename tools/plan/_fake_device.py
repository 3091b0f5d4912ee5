"""One rank of a large job, with no hardware and no peers.

Tensors on the `meta` device have shapes and no values, and the `fake` backend makes groups without
meeting anyone. What is here fills the gaps between those and a real device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import bias
from torch.testing._internal.distributed.fake_pg import FakeStore

import parallel
from support.bitwise import exact_pieces
from support.config import Config
from support.errors import UsageError
from tools._common import collectives, tensor_counter

META, _aten = torch.device("meta"), torch.ops.aten
_FLASH = _aten._scaled_dot_product_flash_attention_for_cpu  # it saves what a GPU's kernel does
_FLASH_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward


class Peers:
    """A stage tells the next the shapes of what it sends, and all others the names that it logs.
    Here the dry runs of the stages come one after another, and leave those for each other."""

    def __init__(self, cfg: Config) -> None:
        self._number = (exact_pieces(torch.zeros(())) if cfg.bitwise else torch.zeros(1)).shape
        self._shapes: dict[int, list] = {}  # of each chunk's input
        self._logged: list[dict] = []

    def observe(self, what: Any, _: object) -> contextlib.AbstractContextManager:
        if isinstance(what, parallel.Transfer):
            self._action = what.needed_by
        return contextlib.nullcontext()

    def send(self, objects: list, **_: Any) -> None:
        if self._action.kind == "F":
            self._shapes[self._action.chunk] = objects[0]

    def receive(self, objects: list, **_: Any) -> None:
        """Where the sender's dry run is still to come, the nearest chunk before it stands in."""
        kind, chunk, _micro = self._action
        known = max(number for number in self._shapes if number <= chunk + (kind == "B"))
        objects[0] = [x for x in self._shapes[known] if kind == "F" or x[2].is_floating_point]

    def gather(self, names: dict, *_: Any) -> None:
        self._logged.append(names)

    def broadcast(self, objects: list, *_: Any) -> None:
        """Some rank has a part of the norm and of the loss, whether it is rehearsed or not."""
        objects[0] = [dict.fromkeys(["loss", "squared_norm"], self._number), *self._logged]


@contextlib.contextmanager
def as_rank(cfg: Config, rank: int, world: int, peers: Peers) -> Iterator[parallel.Mesh]:
    """Inside this, meta tensors take the paths of `cfg.device`."""
    of_tensor: Any = {f"is_{kind}": _claiming(kind, cfg.device) for kind in ("cpu", "cuda")}
    of_tensor["tolist"] = functools.partialmethod(_to_list, Tensor.tolist)
    functional: Any = {"linear": functools.partial(_autocast, F.linear)}
    if cfg.device == "cpu" or cfg.dtype != "float64":  # a GPU has no fused kernel for that
        functional["scaled_dot_product_attention"] = _fused_attention
    if cfg.device == "cuda":  # there it is one kernel, which saves only what a layer norm's does
        functional["rms_norm"] = lambda x, shape, weight=None, eps=0: F.layer_norm(x, shape, weight)
    calls: Any = {
        name: _holding(vars(dist)[name]) for name in collectives.KINDS & vars(dist).keys()
    }
    calls |= dict(send_object_list=peers.send, recv_object_list=peers.receive)
    calls |= dict(gather_object=peers.gather, broadcast_object_list=peers.broadcast)

    def new_group(ranks: list[int]) -> Any:
        return dist.new_group(ranks) if rank in ranks else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("sys.excepthook"))  # each new group would add a prefix
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
        stack.callback(dist.destroy_process_group)
        for owner, stand_ins in (Tensor, of_tensor), (F, functional), (dist, calls):
            stack.enter_context(mock.patch.multiple(owner, **stand_ins))
        stack.enter_context(mock.patch.object(torch, "searchsorted", _even_edges))
        stack.enter_context(mock.patch.object(bias, "causal_lower_right"))  # it is never built
        yield parallel.build_mesh(cfg, rank, world, META, new_group)


def _claiming(kind: str, device: str) -> property:
    real = getattr(Tensor, f"is_{kind}")
    return property(lambda x: kind == device if x.is_meta else real.__get__(x))


def _to_list(x: Tensor, real: Callable) -> Any:
    """Every total of the step is 1, which is enough for the gradient to be clipped."""
    return real(torch.ones(x.shape, dtype=x.dtype) if x.is_meta else x)


def _even_edges(x: Tensor, edges: Tensor) -> Tensor:
    """Each expert gets its share of the tokens. These numbers are real, as sizes depend on them."""
    return torch.arange(len(edges)) * len(x) // (len(edges) - 1)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, **how: Any) -> Tensor:
    """On meta, torch would choose the kernel that stores all the scores."""
    attn_mask = attn_mask if isinstance(attn_mask, Tensor) else None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(q.dtype)
    return _FLASH(q, k, v, is_causal=how.get("is_causal", False), attn_mask=attn_mask)[0]


def _autocast(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Meta has no autocast, so `Setup.autocast` has turned on the CPU's."""
    if torch.is_autocast_enabled("cpu"):
        args = tuple(x.bfloat16() if isinstance(x, Tensor) else x for x in args)
    return function(*args, **kwargs)


def _holding(collective: Callable) -> Callable:
    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> parallel.Work:
        if collective.__name__ == "all_to_all_single" and not args[0].is_meta:
            args[0].copy_(args[1])  # the experts' counts: every rank sends the same
        return parallel.Work(lambda: (args, kwargs))  # a real one keeps its tensors alive too

    return call


class Counters(tensor_counter.Memory):
    """Memory, and the floating-point operations of matmuls and attention. Many meta
    kernels are slow Python, so each runs only once for the same shapes."""

    _known: dict[Any, tuple[Callable, int]] = {}
    flops = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and operator is not _aten.lift_fresh.default:
            return operator(*args, **kwargs)
        is_sum = operator in (_aten.add_.Tensor, _aten.sub.Tensor) and isinstance(args[1], Tensor)
        if is_sum and args[0].is_cpu and args[1].dtype != args[0].dtype:
            narrow, wide = sorted(args[:2], key=Tensor.element_size)  # a CPU casts it first
            _until_the_end = self.allocate(narrow.shape, narrow.stride(), wide.dtype)
        key = operator, _outline(args), _outline(tuple(kwargs.items()))
        if known := self._known.get(key):
            self.flops += known[1]
            return known[0](self, args)
        if operator is _aten._local_scalar_dense.default and args[0].is_meta:
            problem = "the model reads a tensor's value, as .item() does, and a plan has no values"
            raise UsageError(f"{problem}: skip that line where `tensor.is_meta`")
        result = super().__torch_dispatch__(operator, _, args, kwargs)
        flops = _flops(operator.overloadpacket, args, result)
        self.flops += flops
        if key[1] == _outline(args) and (again := _imitate(result, [*args, *kwargs.values()])):
            self._known[key] = again, flops
        return result

    def allocate(self, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        x = torch.empty_strided(shape, strides, dtype=dtype, device=META)
        self._note(x.untyped_storage())
        return x


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (list, tuple)):
        return tuple([_outline(part) for part in value])
    return type(value), value


def _imitate(result: Any, arguments: list[Any]) -> Callable | None:
    """A function that makes such a result again, if it is new or the first argument."""
    if isinstance(result, tuple):
        parts: list[Any] = [_imitate(part, arguments) for part in result]
        return (lambda *call: tuple(part(*call) for part in parts)) if all(parts) else None
    if result is None:  # such as the gradient of a bias that is not there
        return lambda *_: None
    if not isinstance(result, Tensor) or not result.is_meta:
        return None
    if result is arguments[0]:
        return lambda _, args: args[0]
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if any(x.untyped_storage() is result.untyped_storage() for x in tensors):
        return None
    layout = result.shape, result.stride(), result.dtype
    return lambda counters, _: counters.allocate(*layout)


def _flops(operator: Any, args: Any, result: Any) -> int:
    if operator in (_aten.mm, _aten.bmm):
        return 2 * result.numel() * args[0].shape[-1]
    if operator in (_aten.addmm, _aten.addmm_, _aten.baddbmm):
        return 2 * result.numel() * args[1].shape[-1]
    if operator is _FLASH:  # two matmuls, and only their causal part
        q, k = args[:2]
        return 2 * q.numel() * (2 * k.shape[2] - q.shape[2])
    if operator is _FLASH_BACKWARD:
        return 2 * _flops(_FLASH, args[1:], None)
    return 0
