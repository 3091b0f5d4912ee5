"""Faults of an edited model or schedule that would otherwise change a run in silence."""

import contextlib
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

import model
import parallel
from support.errors import RunError, UsageError
from support.outline import outline


def match_one_process(net: model.Transformer) -> None:
    """Freeze on this rank what one process would. An edit that freezes by a layer's place, or at
    one end of a tied table, would otherwise do so on some pipeline stages and not on others."""
    whole = {shard.name: shard.param for shard in parallel.shards_of(outline(net.cfg, net.seq_len))}
    for shard in parallel.shards_of(net):
        shard.param.requires_grad_(whole.get(shard.name, shard.param).requires_grad)
    # Every rank of a stage holds a plain module or a buffer, and only some hold an expert.
    for name in [*whole, *net.saved_buffers()] if net.setup.mesh.ep.size > 1 else []:
        if ".ffn.experts." in name:
            remedy = "use setup.parameter, put it in MixtureOfExperts, or use --ep 1 --etp 1"
            raise UsageError(f"{name} is inside an expert, which only some ranks hold: {remedy}")


def checked_schedule(cfg: Any, n_micro: int) -> parallel.Schedule:
    """`parallel.make_schedule`, if it has each pass once, and on its stage."""
    schedule = parallel.make_schedule(cfg.schedule, cfg.pp, n_micro, cfg.virtual_stages)
    found = Counter((stage, action) for stage, its in enumerate(schedule) for action in its)
    passes = itertools.product("FBW", enumerate(cfg.stage_of), range(n_micro))
    wanted = Counter((stage, parallel.Action(kind, chunk, m)) for kind, (chunk, stage), m in passes)
    for stage, action in (wanted - found) + (found - wanted):
        if (count := found[stage, action]) or action.kind != "W":
            problem = f"with {n_micro} micro-batches, stage {stage} has {action} {count} times"
            raise RunError(f"{problem}: make_schedule has to list it {wanted[stage, action]} times")
    return schedule


class _Unavailable(torch.nn.Parameter):
    """The class of a parameter whose values are an outdated copy, or have no memory."""

    _HARMLESS = "dim element_size is_floating_point numel requires_grad_ size __len__ __set__"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_metadata = func.__name__ == "__get__" and func.__self__.__name__ not in ("data", "T")
        if is_metadata or func.__name__ in cls._HARMLESS.split():
            return torch.nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        remedy = "read or change `param.shard.share.weights` instead"
        raise RuntimeError(f"in this layout a weight has values only in its layer: {remedy}")


class GatheredWeights:
    """Under ZeRO-3 or mixed precision, a layer computes with a gathered copy of its weights.
    Outside the layer, a write to that copy would be lost and a read could be stale or crash. So
    there the parameter is the float32 original if this rank has all of it. If it does not, touching
    the parameter is an error."""

    def __init__(self, net: model.Transformer, data_parallel: parallel.DataParallel) -> None:
        self._whole: list[parallel.Bucket] = []
        self._states: dict[parallel.Shard, tuple[str, Any, Any]] = {}  # what, inside, outside
        for bucket in data_parallel.buckets:
            is_mixed = bucket.weights.dtype != bucket.my_weights.dtype
            if is_mixed and bucket.sharers.size == 1 and not bucket.zero3:
                self._whole.append(bucket)
                gathered, originals = bucket.views(bucket.weights), bucket.views(bucket.my_weights)
                self._states |= {x: ("data", gathered[x], originals[x]) for x in gathered}
            elif is_mixed or bucket.zero3:
                classes = "__class__", torch.nn.Parameter, _Unavailable
                self._states |= {share.shard: classes for share in bucket.shares}
        self._shards_of = {layer: parallel.shards_of(layer) for layer in net.layers}
        for layer in net.layers:
            self._switch(layer, is_running=False)

    @contextlib.contextmanager
    def observe(self, what: Any, batch: Any) -> Iterator[None]:
        for bucket in self._whole if what == "data" else []:
            bucket.release()  # the originals may have been changed since the last pass
        self._switch(what, is_running=True)
        yield
        self._switch(what, is_running=False)

    def _switch(self, layer: Any, is_running: bool) -> None:
        for shard in filter(self._states.__contains__, self._shards_of.get(layer, [])):
            attribute, inside, outside = self._states[shard]
            setattr(shard.param, attribute, inside if is_running else outside)


def check_replicas_agree(net: model.Transformer, ranks: Any) -> None:
    """On each buffer, of which a checkpoint has one copy, and on which weights are frozen."""
    buffers = {name: x.view(-1).view(torch.uint8) for name, x in net.saved_buffers().items()}
    mine = {f"the buffer {name}": zlib.crc32(x.cpu().numpy().data) for name, x in buffers.items()}
    mine |= {f"{x.name}.requires_grad": x.param.requires_grad for x in parallel.shards_of(net)}

    def find_odd(everyones: list[dict]) -> list[str]:
        some = {name: value for its in everyones for name, value in its.items()}
        return [name for its in everyones for name in its if its[name] != some[name]]

    for name in ranks.together(lambda: mine, find_odd):
        remedy = "change it alike on all, as from the step's totals, or use persistent=False"
        raise RunError(f"{name} differs between ranks: {remedy}")
