"""probe."""

import ast
import dataclasses
import functools
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import model
import parallel
from checkpoint import Manifest
from support.errors import UsageError
from support.manifests import read_shape

SOURCE = Path(model.__file__).read_bytes()  # now, since it may be edited while the run goes on
PARTS = "logits", "training"  # of a probe
# The layers, positions and gains of its miniatures: a deep one, a long one, and one whose values
# are large enough to meet a clamp.
MINIATURES = (32, 32, 1), (2, 2100, 1), (2, 32, 30)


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


def check_code(path: Path, manifest: Manifest, parts: Any = PARTS) -> None:
    """Refuse a checkpoint that model.py, as it is now, would turn into another model."""
    if not fits(read_shape(manifest), manifest.get("probe"), parts):
        problem = f"an edit has changed the model that was saved with {path.resolve() / 'model.py'}"
        raise UsageError(f"{problem}: undo it (see parallel.py too), or use --init-from")


def is_same_model(path: Path, manifest: Manifest) -> bool:
    """Whether model.py computes what it did when the checkpoint was saved."""
    return fits(read_shape(manifest), manifest.get("probe"))
