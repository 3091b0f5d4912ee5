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
from tools._common import collectives
from tools.plan._counters import FLASH, META


class Peers:
    """A stage tells the next the shapes of what it sends, and all others the names that it logs.
    Here the dry runs of the stages come one after another, and leave those for each other."""

    def __init__(self, cfg: Config) -> None:
        number = exact_pieces(torch.zeros(())) if cfg.bitwise else torch.zeros(())
        self._shape_of_a_number = number.shape
        self._shapes: dict[int, list] = {}  # of each chunk's input
        self._logged: list[dict] = []

    def observe(self, what: object, _: object) -> contextlib.AbstractContextManager:
        if isinstance(what, parallel.Transfer):
            self._action = what.needed_by
        return contextlib.nullcontext()

    def send(self, objects: list, **_: object) -> None:
        if self._action.kind == "F":
            self._shapes[self._action.chunk] = objects[0]

    def receive(self, objects: list, **_: object) -> None:
        """Where the sender's dry run is still to come, the nearest chunk before it stands in."""
        is_backward = self._action.kind == "B"  # it gets the gradients of the next chunk's input
        chunk = self._action.chunk + 1 if is_backward else self._action.chunk
        nearest = max(known for known in self._shapes if known <= chunk)
        objects[0] = [
            (name, shape, dtype)
            for name, shape, dtype in self._shapes[nearest]
            if dtype.is_floating_point or not is_backward
        ]

    def gather(self, names: dict, *_: object) -> None:
        self._logged.append(names)

    def broadcast(self, objects: list, *_: object) -> None:
        """Some rank has a part of the norm and of the loss, whether it is rehearsed or not."""
        objects[0] = [
            dict.fromkeys(["loss", "squared_norm"], self._shape_of_a_number),
            *self._logged,
        ]


def _stand_ins(cfg: Config, peers: Peers) -> Iterator[tuple[object, str, object]]:
    """Each with the owner and the name of what it replaces."""
    yield Tensor, "is_cpu", _on_meta(Tensor.is_cpu, cfg.device == "cpu")
    yield Tensor, "is_cuda", _on_meta(Tensor.is_cuda, cfg.device == "cuda")
    yield Tensor, "tolist", functools.partialmethod(_to_list, Tensor.tolist)
    yield torch, "searchsorted", _even_edges
    yield F, "linear", functools.partial(_autocast, F.linear)
    if cfg.device == "cpu" or cfg.dtype != "float64":  # a GPU has no fused kernel for that
        yield F, "scaled_dot_product_attention", _fused_attention
    if cfg.device == "cuda":  # there it is one kernel, which saves only what a layer norm's does
        yield F, "rms_norm", lambda x, shape, weight=None, eps=0: F.layer_norm(x, shape, weight)
    yield bias, "causal_lower_right", mock.MagicMock()  # the mask is never built

    for name in collectives.KINDS.keys() & vars(dist):
        yield dist, name, _without_peers(name)
    yield dist, "send_object_list", peers.send
    yield dist, "recv_object_list", peers.receive
    yield dist, "gather_object", peers.gather
    yield dist, "broadcast_object_list", peers.broadcast


@contextlib.contextmanager
def as_rank(cfg: Config, rank: int, world: int, peers: Peers) -> Iterator[parallel.Mesh]:
    """Inside this, meta tensors take the paths of `cfg.device`."""

    def new_group(ranks: tuple[int, ...]) -> object:
        return dist.new_group(ranks) if rank in ranks else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("sys.excepthook"))  # each new group would add a prefix
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
        stack.callback(dist.destroy_process_group)
        for owner, name, stand_in in _stand_ins(cfg, peers):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield parallel.build_mesh(cfg, rank, world, META, new_group)


def _on_meta(real: Any, answer: bool) -> property:
    """A tensor's property, which gives this answer for one on the meta device."""
    return property(lambda x: answer if x.is_meta else real.__get__(x))


def _to_list(x: Tensor, real: Callable[[Tensor], list]) -> list:
    """Every total of the step is 1, which is enough for the gradient to be clipped."""
    return real(torch.ones(x.shape, dtype=x.dtype) if x.is_meta else x)


def _even_edges(x: Tensor, edges: Tensor) -> Tensor:
    """Each expert gets its share of the tokens. These numbers are real, as sizes depend on them."""
    return torch.arange(len(edges)) * len(x) // (len(edges) - 1)


def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: object = None, is_causal: bool = False, **_: object
) -> Tensor:
    """On meta, torch would choose the kernel that stores all the scores."""
    mask = attn_mask if isinstance(attn_mask, Tensor) else None
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.to(q.dtype)
    return FLASH(q, k, v, is_causal=is_causal, attn_mask=mask)[0]


def _autocast(function: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """Meta has no autocast, so `Setup.autocast` has turned on the CPU's."""
    if torch.is_autocast_enabled("cpu"):
        args = tuple(x.bfloat16() if isinstance(x, Tensor) else x for x in args)
    return function(*args, **kwargs)


def _without_peers(name: str) -> Callable:
    """One of torch.distributed's calls, which sends nothing."""

    @functools.wraps(getattr(dist, name))
    def call(*args: Tensor, **kwargs: object) -> parallel.Work:
        if collectives.KINDS[name] == "all_to_all" and not args[0].is_meta:
            args[0].copy_(args[1])  # the experts' counts: every rank sends the same
        return parallel.Work(then=lambda: (args, kwargs))  # a real one keeps its tensors alive too

    return call
