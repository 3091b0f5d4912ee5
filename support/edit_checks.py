"""Faults of an edited model or schedule that would otherwise change a run in silence."""

import ast
import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import model
import parallel
from support import RunError, UsageError

SOURCE = Path(model.__file__).read_bytes()  # now, since it may be edited while the run goes on
PARTS = "logits", "training"  # of a probe
# The layers, positions and gains of its miniatures: a deep one, a long one, and one whose values
# are large enough to meet a clamp.
MINIATURES = (32, 32, 1), (2, 2100, 1), (2, 32, 30)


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
    mixtures = list[Any](x for x in net.modules() if getattr(x, "run", 0) is parallel.run_experts)
    idle = {x for each in mixtures for x in each.experts[shape.moe_top_k :].parameters()}
    kinds = every, {x for x in every if x.requires_grad}, every - idle
    return tuple(sum(x.numel() for x in kind) for kind in kinds)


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


# --- What the model computes ---------------------------------------------------------------------


def miniature(shape: Any, n_layer: int, length: int, gain: float, dropout: float = 0.0) -> tuple:
    """A small float64 model with all the features of this shape, whose every number comes from its
    name, and (1, length + 1) tokens. RandomState's numbers are the same in every numpy."""
    most = dict(vocab_size=97, n_layer=n_layer, n_embd=64, n_head=2, ffn_hidden=24, n_expert=4)
    sizes: Any = {k: min(getattr(shape, k), x) for k, x in (most | {"moe_top_k": 3}).items()}
    sizes["n_kv_head"] = sizes["n_head"] if shape.n_kv_head == shape.n_head else 1
    shape = dataclasses.replace(shape, **sizes, head_width=min(shape.head_dim, 32))
    net = model.Transformer(shape, length, dtype=torch.float64, dropout=dropout, balance_coef=1.0)
    tensors = {shard.name: shard.param.requires_grad_() for shard in parallel.shards_of(net)}
    for name, x in (tensors | net.saved_buffers()).items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 1 / 6, x.shape)
        x.data.copy_(torch.as_tensor(noise + gain * (x.ndim < 2)) if x.is_floating_point() else x)
    return net, torch.arange(length + 1)[None] ** 3 // 5 % shape.vocab_size


def _check_cuts(net: model.Transformer, batch: model.Batch) -> None:
    """A pipeline cuts the autograd graph between layers, so a tensor that went around a cut would
    get a wrong gradient. No layer's result may depend on what went into an earlier one."""
    inputs, earlier = dict[str, torch.Tensor](), set[torch.Tensor]()
    for name, layer in net.named_layers.items():
        outputs, loss = parallel._call(layer, inputs, batch)
        result, own = sum((y.sum() for y in outputs.values()), loss), {*layer.parameters()}
        grads = torch.autograd.grad(result, [*own, *earlier - own], None, True, allow_unused=True)
        if any(grad is not None for grad in grads[len(own) :]):
            remedy = "put it in the dict batch.carry, or detach it if no gradient should flow there"
            raise UsageError(f"{name} uses a tensor with the graph of an earlier layer: {remedy}")
        earlier |= {x for x in (*inputs.values(), *own) if x.requires_grad}
        inputs = parallel._cut(outputs)


@functools.lru_cache(maxsize=4)
def probe(shape: model.ModelConfig, seq_len: int, dropout: float, packed: bool = False) -> dict:
    """A few numbers that only the behaviour of model.py decides: some logits of each miniature, and
    the deep one's loss and gradient. They are the same on any machine, up to float64's rounding,
    and take no longer for a larger model. For a run on `packed` data the deep one's tokens are one
    lower, which makes the first two padding, and two documents follow those."""
    try:
        nets = [miniature(shape, n, min(seq_len, t), gain, dropout) for n, t, gain in MINIATURES]
        deep, long, large = (net.eval()(tokens[:, 1:])[0] for net, tokens in nets)
        logits, (net, ids) = [*deep[-1, :4], *long[-1, :4], large.abs().mean() / 10], nets[0]
        batch, x, loss = net.train().batch(ids - 1 * packed, ids[:, 1:] != 1), None, torch.zeros(())
        batch.document_starts = [[2, 5] if packed else []]
        batch.noise = ids[:, 1:] * 44_444_444 if dropout else None
        batch.per_target = batch.per_position = 1 / batch.tokens.numel()
        _check_cuts(net, batch)
        for layer in net.layers:
            x, own = layer(x, batch)
            loss = loss + own
        grads = torch.autograd.grad(loss, [*net.parameters()], materialize_grads=True)
        numbers = [[*map(float, logits)], [loss.item(), sum(x.norm(1).item() for x in grads)]]
    except (RuntimeError, IndexError, AssertionError, ZeroDivisionError):
        # An edit with sizes of its own may not run in miniature. Then only its source can tell.
        numbers = [[zlib.crc32(ast.dump(ast.parse(SOURCE)).encode()) / 7]] * 2
    return {"inputs": [seq_len, dropout, packed], "logits": numbers[0], "training": numbers[1]}


def agree(a: dict[str, Any], b: dict[str, Any], parts: Sequence[str] = PARTS) -> bool:
    """Of two probes. An edit that only rounds to float32 on the way changes nothing."""
    return all(np.allclose(a[part], b[part], 2e-5, 2e-5, equal_nan=True) for part in parts)


def fits(shape: model.ModelConfig, old: Any, parts: Sequence[str] = PARTS) -> bool:
    """Whether model.py still gives a checkpoint's probe. Released ones have none."""
    return not old or agree(old, probe(shape, *old["inputs"]), parts)
