"""Faults of an edited model or schedule that would otherwise change a run in silence."""

import contextlib
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import model
import parallel
from checkpoint import Ranks
from support import RunError, UsageError
from support.config import Config

_USE_CARRY = "put it in the dict batch.carry, or detach it if no gradient should flow through it"


@functools.lru_cache(maxsize=4)
def outline(shape: model.ModelConfig, seq_len: int) -> model.Transformer:
    """One process's model, without memory. What no layout could train or save is refused."""
    net = model.Transformer(shape, seq_len, parallel.Mesh(torch.device("meta")))
    strays = [name for name in net.state_dict() if not name.startswith("layers.")]
    for name in strays + [name for name, x in net.named_parameters() if not hasattr(x, "shard")]:
        remedy = "make it in the __init__ of Embedding, Block or Head"
        raise UsageError(f"{name} was made outside the layers, so no stage would own it: {remedy}")
    for name, count in Counter(shard.name for shard in parallel.shards_of(net)).items():
        if count > 1:
            raise UsageError(f"{count} parameters are named {name}: give each its own in model.py")
    return net


@functools.lru_cache(maxsize=4)
def count_parameters(shape: model.ModelConfig, seq_len: int) -> tuple[int, ...]:
    """All of them, those that are trained, and those that one token meets."""
    every = set((net := outline(shape, seq_len)).parameters())
    mixtures = (each for each in net.modules() if isinstance(each, model.MixtureOfExperts))
    idle = {x for each in mixtures for x in each.experts[shape.moe_top_k :].parameters()}
    kinds = every, {x for x in every if x.requires_grad}, every - idle
    return tuple(sum(x.numel() for x in kind) for kind in kinds)


def check_experts(cfg: Config, shape: model.ModelConfig) -> None:
    """Every rank of a stage holds a plain module or a buffer, and only some hold an expert."""
    net = outline(shape, cfg.seq_len)
    plain = [shard.name for shard in parallel.shards_of(net) if shard.role == "plain"]
    for name in [*plain, *net.saved_buffers()] if cfg.ep * cfg.etp > 1 else []:
        if ".ffn.experts." in name:
            remedy = "use setup.parameter, put it in MixtureOfExperts, or use --ep 1 --etp 1"
            raise UsageError(f"{name} is inside an expert, which only some ranks hold: {remedy}")


def observers(net: model.Transformer, data_parallel: parallel.DataParallel) -> list[Callable]:
    """For `Pipeline.observers`."""
    return [StrayTensors(net).observe, GatheredWeights(net, data_parallel).observe]


def checked_schedule(cfg: Config, n_micro: int) -> parallel.Schedule:
    """`parallel.make_schedule`, if it has each pass once, on its stage, in a possible order."""
    schedule = parallel.make_schedule(cfg.schedule, cfg.pp, n_micro, cfg.virtual_stages)
    found = Counter((stage, action) for stage, its in enumerate(schedule) for action in its)
    passes = itertools.product("FBW", enumerate(cfg.stage_of), range(n_micro))
    wanted = {(stage, parallel.Action(kind, chunk, m)): 1 for kind, (chunk, stage), m in passes}
    for stage, action in [*wanted, *found]:
        count, right = found[stage, action], wanted.get((stage, action), 0)
        if count != right and (count or action.kind != "W"):
            problem = f"with {n_micro} micro-batches, stage {stage} has {action} {count} times"
            raise RunError(f"{problem}: make_schedule has to list it {right} times")
    try:
        parallel.timeline(schedule)
    except ValueError as error:
        raise RunError(f"{error}. Change their order in make_schedule") from None
    return schedule


class _Unavailable(nn.Parameter):
    """The class of a parameter whose values are an outdated copy, or have no memory."""

    _HARMLESS = "dim element_size is_floating_point numel requires_grad_ size __len__ __set__"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_metadata = func.__name__ == "__get__" and func.__self__.__name__ not in ("data", "T")
        if is_metadata or func.__name__ in cls._HARMLESS.split():
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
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
                originals = bucket.views(bucket.my_weights)
                for shard, gathered in bucket.views(bucket.weights).items():
                    self._states[shard] = "data", gathered, originals[shard]
            elif is_mixed or bucket.zero3:
                for share in bucket.shares:
                    self._states[share.shard] = "__class__", nn.Parameter, _Unavailable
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


def attributes(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """A value, or what is in it if it is a list, a tuple or a dict, each with a name."""
    if not isinstance(value, dict | list | tuple):
        yield name, value
    elif depth:
        for number, item in enumerate(value.items() if isinstance(value, dict) else value):
            key, item = item if isinstance(value, dict) else (number, item)
            label = repr(key) if isinstance(key, str | int) else f"entry {number}"
            yield from attributes(f"{name}[{label}]", item, depth - 1)


def _with_graphs(name: str, owner: Any) -> Iterator[tuple[str, Tensor]]:
    for key, held in list(vars(owner).items()):
        if key not in ("carry", "entries") and not key.startswith("__"):
            for path, x in attributes(f"{name}.{key}", held):
                if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and x.requires_grad:
                    yield path, x


class StrayTensors:
    """The pipeline cuts the autograd graph between layers, so a tensor that goes around the cut
    gets a wrong gradient. This watches the layers during a launch's first step. A tensor with a
    graph may not stay on the batch. One that stays on a module, a class or a global of model.py
    may be used by its own layer alone."""

    def __init__(self, net: model.Transformer) -> None:
        self._names: dict = {layer: name for name, layer in net.named_layers.items()}
        self._running, self._done = object(), False

    @contextlib.contextmanager
    def observe(self, what: Any, batch: Any) -> Iterator[None]:
        self._done |= what == "update"
        self._running = what
        yield
        if self._done or batch is None:  # not a layer's forward or backward pass
            return
        name = self._names[what]
        for path, _ in _with_graphs("batch", batch):
            raise RunError(f"{name} leaves a tensor with an autograd graph in {path}: {_USE_CARRY}")
        classes = (kind for kind in vars(model).values() if isinstance(kind, type))
        owners = [("model", model), ("setup", what.setup), *what.named_modules(prefix=name)]
        owners += [(kind.__name__, kind) for kind in classes if kind.__module__ == model.__name__]
        for path, x in (found for owner in owners for found in _with_graphs(*owner)):
            if not vars(x).get("is_watched"):
                vars(x)["is_watched"] = True
                x.register_hook(functools.partial(self._check_reader, path, what))

    def _check_reader(self, path: str, maker: nn.Module, _: Tensor) -> None:
        if self._running is not maker and not self._done:
            reader, owner = self._names[self._running], self._names[maker]
            raise RunError(f"{reader} uses {path}, which has the graph of {owner}: {_USE_CARRY}")


def check_buffers_agree(net: model.Transformer, ranks: Ranks) -> None:
    """A checkpoint has one copy of each buffer. All ranks call this together."""
    buffers = {name: x.view(-1).view(torch.uint8) for name, x in net.saved_buffers().items()}
    mine = {name: zlib.crc32(x.cpu().numpy().data) for name, x in buffers.items()}
    first: dict[str, int] = {}
    for name, checksum in (item for its in ranks.together(lambda: mine) for item in its.items()):
        if checksum != first.setdefault(name, checksum):
            remedy = "update it only from the step's totals, or register it with persistent=False"
            raise RunError(f"the buffer {name} differs between ranks, and one is saved: {remedy}")
