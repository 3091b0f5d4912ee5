"""The network: a Llama-style decoder, optionally with Mixtral-style experts.

    tokens -> Embedding -> Block -> ... -> Block -> Head -> loss

    Block:  x = x + dropout(Attention(norm(x)))
            x = x + dropout(FeedForward or MixtureOfExperts(norm(x)))

Read it in order: the config, randomness, the element-wise functions, the layers, and `Transformer`,
which builds the layers that one rank holds. On a first reading, take every `all_gather` and
`reduce_scatter` to return its input, as they do in one process; parallel.py explains them.

Shapes: B sequences, T positions, D model width, H hidden width, V vocabulary, E experts. Between
layers a rank holds (B, T/tp, D). Every matrix is stored as (rows, D), and ranks split its rows.
"""

import itertools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parallel
from parallel import Group, Mesh, Replicas, all_gather, column_linear, reduce_scatter, row_linear


@dataclass(frozen=True)
class ModelConfig:
    """The model's shape: what two runs must share to share weights."""

    vocab_size: int
    n_layer: int
    n_head: int
    n_kv_head: int
    n_embd: int
    ffn_hidden: int
    tie_embeddings: bool = False
    n_expert: int = 0
    moe_top_k: int = 2
    moe_every: int = 1
    rope_theta: float = 10000.0
    norm_eps: float = 1e-5

    @property
    def head_dim(self) -> int:
        return self.n_embd // self.n_head

    @property
    def expert_layers(self) -> range:
        return range(self.moe_every - 1, self.n_layer if self.n_expert else 0, self.moe_every)

    def count_parameters(self, active: bool = False) -> int:
        """All parameters, or with `active` only those that one token meets."""
        attention = 2 * (self.n_head + self.n_kv_head) * self.head_dim
        dense = 3 * self.ffn_hidden
        sparse = dense * (self.moe_top_k if active else self.n_expert) + self.n_expert
        rows = self.n_layer * (attention + dense + 2) + len(self.expert_layers) * (sparse - dense)
        return self.n_embd * (rows + self.vocab_size * (1 if self.tie_embeddings else 2) + 1)


@dataclass(kw_only=True)
class Batch(parallel.MicroBatch):
    """One micro-batch: what the layers need besides x, and what they report."""

    tokens: Tensor  # (B, T)
    targets: Tensor  # (B, T); negative where a position does not count
    cos: Tensor  # (T, 1, head_dim)
    sin: Tensor
    scale: float = 1.0  # 1 / the tokens of the global batch: the only division of the loss
    noise: Tensor | None = None  # (B, T/tp) dropout keys; None turns dropout off
    cache: dict[nn.Module, tuple[Tensor, Tensor]] | None = None  # earlier keys and values
    # Reports are assigned, not added up, so that a recomputed layer does not count twice.
    loss: Tensor | None = None
    balance: dict[int, Tensor] = field(default_factory=dict)  # by layer
    load: dict[int, Tensor] = field(default_factory=dict)  # by layer: (E,) tokens for each expert


# --- Randomness is a function of position --------------------------------------------------------
#
# A generator's next number depends on how many were drawn before it, and so on the layout and on
# where the run was resumed. A hash of "which number is this?" depends on nothing else.


def _scramble(x: Any) -> Any:
    """Shuffle the 32-bit integers. The products stay within int64."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def hash32(*numbers: Any) -> Any:
    """32 random-looking bits for non-negative integers, or for int64 arrays, which broadcast."""
    state = 0x9E3779B9
    for number in numbers:
        state = _scramble(_scramble(state ^ (number >> 32)) ^ (number & 0xFFFFFFFF))
    return state


def _normal(seed: int, name: str, start: int, stop: int) -> Tensor:
    """Elements [start, stop) of an endless normal vector. Each block of it has its own seed, so
    a rank draws little more than it keeps."""
    size, key = 1 << 14, zlib.crc32(name.encode())
    blocks = [
        np.random.default_rng([seed, key, block]).standard_normal(size, dtype=np.float32)
        for block in range(start // size, math.ceil(stop / size))
    ]
    return torch.from_numpy(np.concatenate(blocks)[start % size :][: stop - start])


# --- The element-wise functions ------------------------------------------------------------------
#
# These are what --compile fuses. Matrix products and collectives gain nothing from a compiler, and
# leaving them out makes compilation the same small job in every layout.


class _RMSNorm(torch.autograd.Function):
    """x / rms(x) * gain (Zhang and Sennrich 2019). Left to autograd, the backward pass would make
    twice as many passes over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        inverse = (x.norm(dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        unit = x * inverse
        ctx.save_for_backward(unit, inverse, gain)
        return unit * gain

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        unit, inverse, gain = ctx.saved_tensors
        product = dy * unit
        along = (product @ gain)[..., None] / len(gain)  # scaling x changes nothing: take that out
        dx = (dy * gain).addcmul_(unit, -along).mul_(inverse)
        return dx, product.flatten(0, -2).sum(0), None


def _rms_norm(x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return _RMSNorm.apply(x, gain, eps).to(dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions (Su et al. 2021): turn each pair (x[i], x[i + head_dim/2]) by an angle that
    grows with the position. The first half of `sin` is negated already."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _dropout(x: Tensor, token_keys: Tensor, channel_keys: Tensor, rate: float) -> Tensor:
    keep = _scramble(token_keys[..., None] ^ channel_keys) >= int(rate * 2**32)  # (B, T/tp, D)
    return x * keep / (1 - rate)


# --- The layers ----------------------------------------------------------------------------------


@dataclass(frozen=True)
class _Setup:
    """What every layer needs to build itself."""

    cfg: ModelConfig
    mesh: Mesh
    dtype: torch.dtype  # of matrix products
    master: torch.dtype  # of weights, gradients and the residual stream: at least float32
    dropout: float
    balance_coef: float
    fuse: Callable[[Callable], Callable]  # torch.compile, or nothing

    def matrix(
        self, name: str, rows: int, role: str, split: Group, replicas: Replicas
    ) -> nn.Parameter:
        shard = parallel.Shard(name, (rows, self.cfg.n_embd), role, split, replicas)
        return shard.allocate(self.master, self.mesh.device)


class _Norm(nn.Module):
    def __init__(self, setup: _Setup, name: str) -> None:
        super().__init__()
        self.eps, self.dtype = setup.cfg.norm_eps, setup.dtype
        self.rms_norm = setup.fuse(_rms_norm)
        # Tensor-parallel ranks apply the gain to different positions, so they are replicas too.
        shard = parallel.Shard(name, (setup.cfg.n_embd,), "gain", Group(), setup.mesh.of_whole)
        self.gain = shard.allocate(setup.master, setup.mesh.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.rms_norm(x, self.gain, self.eps, self.dtype)


class _Attention(nn.Module):
    """Grouped-query attention. Heads do not interact, so each rank takes some whole heads."""

    def __init__(self, setup: _Setup, name: str) -> None:
        super().__init__()
        cfg, held = setup.cfg, (setup.mesh.tp, setup.mesh.of_split)
        self.tp, self.head_dim, self.rotate = setup.mesh.tp, cfg.head_dim, setup.fuse(_rotate)
        self.query = setup.matrix(f"{name}.query", cfg.n_embd, "input", *held)
        self.key = setup.matrix(f"{name}.key", cfg.n_kv_head * cfg.head_dim, "input", *held)
        self.value = setup.matrix(f"{name}.value", cfg.n_kv_head * cfg.head_dim, "input", *held)
        self.out = setup.matrix(f"{name}.out", cfg.n_embd, "output", *held)
        # The CPU's fused attention is slow in bfloat16.
        self.dtype = setup.master if setup.mesh.device.type == "cpu" else setup.dtype

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # (B, T/tp, D)
        x = all_gather(x, self.tp, dim=1)  # (B, T, D)
        q, k, v = (
            column_linear(x, weight, batch).unflatten(-1, (-1, self.head_dim)).to(self.dtype)
            for weight in (self.query, self.key, self.value)
        )  # (B, T, heads/tp, head_dim)
        q, k = self.rotate(q, batch.cos, batch.sin), self.rotate(k, batch.cos, batch.sin)
        if batch.cache is not None:  # sampling: first the whole prompt, then one token at a time
            past_k, past_v = batch.cache.get(self, (k[:, :0], v[:, :0]))
            k, v = batch.cache[self] = torch.cat([past_k, k], 1), torch.cat([past_v, v], 1)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        y = F.scaled_dot_product_attention(
            q, k, v, is_causal=q.shape[2] > 1, enable_gqa=k.shape[1] < q.shape[1]
        )
        y = y.transpose(1, 2).flatten(2).to(x.dtype)  # (B, T, D/tp)
        return reduce_scatter(row_linear(y, self.out, batch), self.tp, dim=1)  # (B, T/tp, D)


class _FeedForward(nn.Module):
    """SwiGLU (Shazeer 2020), or the term of it that comes from this rank's hidden units."""

    def __init__(self, setup: _Setup, name: str, split: Group, replicas: Replicas) -> None:
        super().__init__()
        hidden, self.swiglu = setup.cfg.ffn_hidden, setup.fuse(_swiglu)
        self.gate = setup.matrix(f"{name}.gate", hidden, "input", split, replicas)
        self.up = setup.matrix(f"{name}.up", hidden, "input", split, replicas)
        self.down = setup.matrix(f"{name}.down", hidden, "output", split, replicas)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # (..., D)
        gate, up = column_linear(x, self.gate, batch), column_linear(x, self.up, batch)
        return row_linear(self.swiglu(gate, up), self.down, batch)  # (..., H/tp) -> (..., D)


class _MixtureOfExperts(nn.Module):
    """Each token goes through its top k of E feed-forward networks (Mixtral, Jiang et al. 2024)."""

    def __init__(self, setup: _Setup, name: str, layer: int) -> None:
        super().__init__()
        cfg, mesh = self.cfg, self.mesh = setup.cfg, setup.mesh
        self.layer = layer
        self.router = setup.matrix(f"{name}.router", cfg.n_expert, "router", Group(), mesh.of_whole)
        n_local = cfg.n_expert // (mesh.ep.size // mesh.etp.size)
        first = mesh.ep.rank // mesh.etp.size * n_local
        self.experts: Any = nn.ModuleList(
            _FeedForward(setup, f"{name}.{number}", mesh.etp, mesh.of_expert)
            for number in range(first, first + n_local)  # global numbers, in every layout
        )
        aligned = cfg.n_embd % 8 == 0 and cfg.ffn_hidden // mesh.etp.size % 8 == 0
        self.grouped = setup.dtype == torch.bfloat16 and aligned

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:  # (B, T/tp, D)
        probs = F.linear(x.to(self.router.dtype), self.router).softmax(-1)  # (B, T/tp, E)
        gates, chosen = probs.flatten(0, 1).topk(self.cfg.moe_top_k)  # (B T/tp, k)
        y = parallel.visit_experts(
            x.flatten(0, 1),
            chosen,
            gates / gates.sum(-1, keepdim=True),
            lambda rows, counts: self._run_experts(rows, counts, batch),
            len(self.experts),
            self.mesh,
        )
        return y.view(x.shape), self._balance_loss(probs, chosen.view(len(x), -1), batch)

    def _run_experts(self, rows: Tensor, counts: list[int], batch: Batch) -> Tensor:
        if not (self.grouped and len(rows)):
            pairs = zip(self.experts, rows.split(counts), strict=True)
            return torch.cat([expert(its_rows, batch) for expert, its_rows in pairs])

        def linear(x: Tensor, name: str) -> Tensor:
            weights = [getattr(expert, name) for expert in self.experts]
            return parallel.grouped_linear(x, weights, counts, batch, column=name != "down")

        return linear(self.experts[0].swiglu(linear(rows, "gate"), linear(rows, "up")), "down")

    def _balance_loss(self, probs: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        """E x the sum over experts of (share of the choices) x (mean probability), which is 1 when
        the load is even (Fedus et al. 2021). It is taken for each sequence: over a micro-batch it
        would depend on how the batch was cut."""
        ones = torch.ones_like(chosen, dtype=probs.dtype)
        counts = torch.zeros_like(probs[:, 0]).scatter_add_(1, chosen, ones)  # (B, E)
        batch.load[self.layer] = counts.sum(0)
        self.mesh.tp.all_reduce(counts)()  # the rest of each sequence is on the other tp ranks
        loss = self.cfg.n_expert * (counts / counts.sum(1, keepdim=True) * probs.sum(1)).sum()
        loss = loss * (batch.scale / len(self.cfg.expert_layers))
        batch.balance[self.layer] = loss.detach()
        return loss


class _Block(nn.Module):
    def __init__(self, setup: _Setup, layer: int) -> None:
        super().__init__()
        name, mesh = f"layers.{layer}", setup.mesh
        self.setup, self.dropout = setup, setup.fuse(_dropout)
        self.attention_norm = _Norm(setup, f"{name}.attention_norm")
        self.attention = _Attention(setup, f"{name}.attention")
        self.ffn_norm = _Norm(setup, f"{name}.ffn_norm")
        self.ffn = (
            _MixtureOfExperts(setup, f"{name}.experts", layer)
            if layer in setup.cfg.expert_layers
            else _FeedForward(setup, f"{name}.ffn", mesh.tp, mesh.of_split)
        )
        channels = torch.arange(setup.cfg.n_embd)
        self.channel_keys = [hash32(layer, site, channels).to(mesh.device) for site in range(2)]

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:  # (B, T/tp, D)
        x = x + self._drop(self.attention(self.attention_norm(x), batch), batch, site=0)
        if isinstance(self.ffn, _MixtureOfExperts):
            y, balance = self.ffn(self.ffn_norm(x), batch)
            loss = self.setup.balance_coef * balance
        else:
            tp, loss = self.setup.mesh.tp, None
            y = reduce_scatter(self.ffn(all_gather(self.ffn_norm(x), tp, dim=1), batch), tp, dim=1)
        return x + self._drop(y, batch, site=1), loss

    def _drop(self, x: Tensor, batch: Batch, site: int) -> Tensor:
        if batch.noise is None:
            return x
        return self.dropout(x, batch.noise, self.channel_keys[site], self.setup.dropout)


class _Embedding(nn.Module):
    def __init__(self, setup: _Setup, table: nn.Parameter) -> None:
        super().__init__()
        self.table, self.tp = table, setup.mesh.tp
        self.rows = self.tp.span(setup.cfg.vocab_size)

    def forward(self, _: None, batch: Batch) -> tuple[Tensor, None]:
        return parallel.vocab_parallel_embedding(batch.tokens, self.table, self.rows, self.tp), None


class _Head(nn.Module):
    def __init__(self, setup: _Setup, table: nn.Parameter) -> None:
        super().__init__()
        self.norm, self.table, self.tp = _Norm(setup, "final_norm"), table, setup.mesh.tp
        self.rows = self.tp.span(setup.cfg.vocab_size)
        self.softmax_terms = setup.fuse(parallel.softmax_terms)

    def logits(self, x: Tensor, batch: Batch) -> Tensor:  # (B, T/tp, D) -> (B, T, V/tp)
        return column_linear(all_gather(self.norm(x), self.tp, dim=1), self.table, batch)

    def forward(self, x: Tensor, batch: Batch) -> tuple[None, Tensor]:
        terms = self.softmax_terms(self.logits(x, batch), batch.targets, self.rows.start)
        losses = parallel.vocab_parallel_cross_entropy(terms, self.tp)  # (B, T/tp)
        counted = batch.targets.chunk(self.tp.size, dim=1)[self.tp.rank] >= 0
        loss = (losses * counted).sum() * batch.scale
        batch.loss = loss.detach()
        return None, loss


class Transformer(nn.Module):
    """The layers, and the pieces of their weights, that this rank holds. They hold no values
    until `initialize` or a checkpoint fills them. `parallel.Pipeline` trains them."""

    def __init__(
        self,
        cfg: ModelConfig,
        seq_len: int,
        mesh: Mesh = Mesh(),
        *,
        dtype: torch.dtype = torch.float32,
        virtual_stages: int = 1,
        dropout: float = 0.0,
        balance_coef: float = 0.0,
        fuse: Callable[[Callable], Callable] = lambda function: function,
    ) -> None:
        super().__init__()
        self.cfg, self.seq_len = cfg, seq_len
        self.master = torch.promote_types(dtype, torch.float32)
        setup = self._setup = _Setup(cfg, mesh, dtype, self.master, dropout, balance_coef, fuse)

        # Tied tables are one parameter with one name, whose replicas are on both end stages.
        tables: dict[str, nn.Parameter] = {}

        def table(name: str) -> nn.Parameter:
            name, held = (
                ("embedding", mesh.of_tied) if cfg.tie_embeddings else (name, mesh.of_split)
            )
            if name not in tables:
                tables[name] = setup.matrix(name, cfg.vocab_size, "table", mesh.tp, held)
            return tables[name]

        spans = parallel.split_layers(cfg.n_layer, mesh.pp.size * virtual_stages)
        self.chunks: dict[int, list[nn.Module]] = {}
        for chunk in range(mesh.pp.rank, len(spans), mesh.pp.size):
            layers = self.chunks[chunk] = [_Block(setup, layer) for layer in spans[chunk]]
            if chunk == 0:
                layers.insert(0, _Embedding(setup, table("embedding")))
            if chunk == len(spans) - 1:
                layers.append(_Head(setup, table("head")))
        self.layers: Any = nn.ModuleList(itertools.chain(*self.chunks.values()))

        speeds = cfg.rope_theta ** -(np.arange(0, cfg.head_dim, 2) / cfg.head_dim)
        angles = torch.from_numpy(np.arange(seq_len)[:, None, None] * speeds)  # (T, 1, head_dim/2)
        self._cos = torch.cat([angles.cos(), angles.cos()], -1).to(self.master).to(mesh.device)
        self._sin = torch.cat([-angles.sin(), angles.sin()], -1).to(self.master).to(mesh.device)

    @torch.no_grad()
    def initialize(self, seed: int, std: float) -> None:
        """Every weight is a function of the seed, its parameter's name and its place in that."""
        for shard in parallel.shards_of(self):
            if shard.role == "gain":
                shard.param.fill_(1.0)
                continue
            # The branches that add into the residual stream start nearly silent.
            scale = std / (4 * self.cfg.n_layer) if shard.role == "output" else std
            shard.param.view(-1).copy_(_normal(seed, shard.name, shard.start, shard.stop) * scale)

    def dropout_keys(self, seed: int, samples: np.ndarray) -> Tensor | None:
        """One key for each of my tokens, from the global numbers of their sequences."""
        if self._setup.dropout == 0:
            return None
        positions = np.array(self._setup.mesh.tp.span(self.seq_len))
        return torch.from_numpy(hash32(seed, samples[:, None], positions))  # (B, T/tp)

    def batch(self, windows: Tensor, scale: float, noise: Tensor | None = None) -> Batch:
        """A micro-batch from (B, T + 1) tokens. A row of -1 is padding, and adds no loss."""
        tokens, targets = windows[:, :-1], windows[:, 1:]
        return Batch(
            tokens=tokens, targets=targets, cos=self._cos, sin=self._sin, scale=scale, noise=noise
        )

    @torch.no_grad()
    def forward(self, tokens: Tensor, cache: dict | None = None) -> Tensor:
        """(B, T) tokens -> (B, T, V) logits, for using a model in one process. To go on from
        earlier calls, pass the same `cache` (at first an empty dict) and one new token."""
        start = next(iter(cache.values()))[0].shape[1] if cache else 0
        cos, sin = (table[start : start + tokens.shape[1]] for table in (self._cos, self._sin))
        batch, x = Batch(tokens=tokens, targets=tokens, cos=cos, sin=sin, cache=cache), None
        for layer in self.layers[:-1]:
            x, _ = layer(x, batch)
        return self.layers[-1].logits(x, batch)
