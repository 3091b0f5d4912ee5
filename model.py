"""The network: a Llama-style decoder, optionally with Mixtral-style experts.

    tokens -> Embedding -> Block -> ... -> Block -> Head -> loss

    Block:  x = x + dropout(Attention(norm(x)))
            x = x + dropout(FeedForward or MixtureOfExperts(norm(x)))

Start at `Block`. On a first reading, take every `all_gather` and `reduce_scatter` to return its
input, as they do in one process, and `column_linear` and `row_linear` to be matmuls. The last
section only saves time and memory, and can be skipped. Five things are special about this model:

  - A matrix that ranks should split is declared with `Setup.matrix`. Anything else that you put in
    a layer (`nn.Linear`, `nn.LayerNorm`, `nn.Parameter`) is held whole by every rank of its stage.
  - Layers do not return losses. `batch.add_loss` and `batch.log` take them where they arise.
  - Layers pass on only x. Any other tensor for a later layer goes in the dict `batch.carry`.
  - Each weight and dropout mask is a hash of which one it is, so a run has no random state.
  - `Transformer` builds only the layers, and the rows of them, that this rank holds.

Shapes: B sequences, T positions, D model width, H hidden width, V vocabulary, E experts. Between
layers a rank holds (B, T/tp, D), and under context parallelism T stands for its T/cp positions.
Every matrix is stored as (rows, D), and ranks split its rows; so `out` and `down` are the
transposes of what `nn.Linear` would store.
"""

import copy
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parallel
from parallel import Group, Mesh, Replicas, all_gather, column_linear, reduce_scatter, row_linear


@dataclass(frozen=True)
class ModelConfig:
    """The model's shape: two runs need the same one to use each other's weights. Give a new field
    the default that keeps the model as it was, and older checkpoints go on loading. A flag of the
    same name in support/config.py sets it."""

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
    moe_norm_gates: bool = True  # scale a token's gates to sum to 1
    head_width: int | None = None  # --head-dim, where it is not n_embd / n_head
    qk_norm: bool = False
    qkv_bias: bool = False
    rope_factor: float = 1.0  # this and the next three are Llama 3's scaling; see `_rotary_angles`
    rope_context: int = 8192
    rope_low_turns: float = 1.0
    rope_high_turns: float = 4.0

    @property
    def head_dim(self) -> int:
        return self.head_width or self.n_embd // self.n_head

    @property
    def expert_layers(self) -> range:
        return range(self.moe_every - 1, self.n_layer if self.n_expert else 0, self.moe_every)


# The trainer's own keys in metrics.jsonl, which no layer may report.
_RESERVED = "step lr grad_norm skipped val_loss expert_load tokens_per_s memory_mb mfu squared_norm"


@dataclass
class Batch:
    """One micro-batch: what the layers need besides x, and what they report."""

    # The data.
    tokens: Tensor  # (B, T)
    targets: Tensor | None  # (B, T); negative ones are not scored. With None the head gives logits

    # What depends on a token's place in the whole sequence.
    positions: Tensor  # (T/tp,)
    cos: Tensor  # (T, 1, head_dim), for rotary positions
    sin: Tensor
    real: Tensor  # (B, T/tp): False for padding, which counts in no mean
    all_real: Tensor  # (B, T)
    noise: Tensor | None = None  # (B, T/tp) dropout keys; None turns dropout off
    document_starts: Sequence[list[int]] = ()  # in each sequence; attention stops at them
    cache: dict[nn.Module, tuple[Tensor, Tensor]] | None = None  # the KV cache, for sampling

    # What a token weighs.
    per_target: float | Tensor = 1.0  # 1 / the global batch's scored targets: the one division
    per_position: float = 1.0  # 1 / its tokens but padding, for a mean that ignores the loss mask
    spare: bool = False  # it only keeps this rank in step with others, and counts for nothing

    # Tensors for later layers, such as the skips of a U-net. They travel with x, across stages too,
    # and their gradients come back with x's. Pop one that no later layer needs.
    carry: dict[str, Tensor] = field(default_factory=dict)

    # `report` collects in `entries`, and `Layer.__call__` files them in `reports` under the layer.
    # A layer that runs again under --recompute replaces its own, and so does not count twice.
    entries: list[tuple[str, Tensor, float | None]] = field(default_factory=list)
    reports: dict[nn.Module, list[tuple[str, Tensor]]] = field(default_factory=dict)

    def report(self, name: str, part: Tensor, weight: float | None = None) -> None:
        """The one way in which a number leaves a layer. The step adds up all parts with this name,
        from all layers, micro-batches and ranks, and logs the total if it is a scalar. With a
        `weight`, the total times that weight is a term of the loss."""
        if name.split("/")[0] in _RESERVED.split() or (name == "loss" and weight is None):
            raise parallel.EditError(f"the trainer logs {name} itself: choose another name")
        self.entries.append((name, 0 * part if self.spare else part, weight))

    def add_loss(
        self, name: str, values: Tensor, weight: float | None = 1.0, *, scored: bool = False
    ) -> None:
        """`report` the mean of `values` over the global batch, as a term of the loss.

        Give one value for each of this rank's (B, T/tp) tokens, never their mean: only the global
        batch's size is the same in every layout. With `scored` the mean is over the tokens in the
        loss mask, and the other values must be zero.
        """
        real = (self.real if values.numel() == self.real.numel() else self.all_real).flatten()
        if values.ndim not in (1, 2) or values.numel() != len(real):
            raise parallel.EditError(f"{name} needs a value for each position, not {values.shape}")
        dtype = torch.promote_types(values.dtype, torch.float32)
        total = values.flatten().where(real, 0).sum(dtype=dtype)
        self.report(name, total * (self.per_target if scored else self.per_position), weight)

    def log(self, name: str, values: Tensor) -> None:
        """The same mean, only for the logs. Layers that use one name add up, so put the layer's
        number in the name, or divide by the number of layers."""
        self.add_loss(name, values.detach(), weight=None)


# --- The layers ----------------------------------------------------------------------------------


@dataclass(frozen=True)
class Setup:
    """What every layer needs to build itself."""

    cfg: ModelConfig
    seq_len: int
    mesh: Mesh
    dtype: torch.dtype  # of matmuls: bfloat16 under mixed precision
    master: torch.dtype  # of weights, gradients and the residual stream: at least float32
    dropout: float
    balance_coef: float

    def parameter(
        self, name: str, shape: tuple[int, ...], role: str, split: Group, replicas: Replicas
    ) -> nn.Parameter:
        """Create this rank's rows of a parameter. `split` is the ranks that divide the rows among
        them, and `replicas` is the ranks that hold the same rows. For one that --tp splits they are
        `mesh.tp, mesh.of_split`, and for one that every rank holds whole, `Group(), mesh.of_whole`.

        `name` is its name in checkpoints. `role` decides how it starts: "gain" at 1, "bias" at 0,
        "output" (a matrix that writes to the residual stream) small, and any other normal.
        Muon updates the "input" and "output" matrices. Whatever has two or more dimensions gets
        weight decay, as in nanoGPT.
        """
        shard = parallel.Shard(name, shape, role, split, replicas)
        shard.only_in_matmuls = role in ("input", "output") or name == "head"
        values = torch.empty(shard.my_shape, dtype=self.master, device=self.mesh.device)
        return shard.attach(nn.Parameter(values))

    def matrix(
        self, name: str, rows: int, role: str, split: Group, replicas: Replicas
    ) -> nn.Parameter:
        return self.parameter(name, (rows, self.cfg.n_embd), role, split, replicas)

    def autocast(self, enabled: bool = True) -> torch.autocast:
        """Inside this, plain `nn` modules multiply in bfloat16 if the model does."""
        device = self.mesh.device.type.replace("meta", "cpu")  # meta has no autocast
        return torch.autocast(device, torch.bfloat16, enabled and self.dtype == torch.bfloat16)


class Norm(nn.Module):
    """RMSNorm (Zhang and Sennrich 2019): x / rms(x) * gain, in at least float32."""

    def __init__(self, setup: Setup, name: str, width: int | None = None) -> None:
        super().__init__()
        self.eps, self.dtype = setup.cfg.norm_eps, setup.dtype
        # Tensor-parallel ranks apply the gain to different positions or heads: they are replicas.
        shape = (width or setup.cfg.n_embd,)
        self.gain = setup.parameter(name, shape, "gain", Group(), setup.mesh.of_whole)

    def normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.eps).to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:  # where torch has no fused kernel, and would keep a second copy of x
            return recomputed(self.normalize, x, self.gain)
        return self.normalize(x, self.gain)


class Attention(nn.Module):
    """Grouped-query attention. Heads do not interact, so each rank takes some whole heads."""

    def __init__(self, setup: Setup, name: str) -> None:
        super().__init__()
        self.setup, cfg = setup, setup.cfg
        by_head = setup.mesh.tp, setup.mesh.of_split  # who splits the rows, and their replicas
        q_rows, kv_rows = cfg.n_head * cfg.head_dim, cfg.n_kv_head * cfg.head_dim
        self.query = setup.matrix(f"{name}.query", q_rows, "input", *by_head)
        self.key = setup.matrix(f"{name}.key", kv_rows, "input", *by_head)
        self.value = setup.matrix(f"{name}.value", kv_rows, "input", *by_head)
        self.out = setup.matrix(f"{name}.out", q_rows, "output", *by_head)
        if cfg.qkv_bias:  # as in Qwen2
            self.query_bias = setup.parameter(f"{name}.query_bias", (q_rows,), "bias", *by_head)
            self.key_bias = setup.parameter(f"{name}.key_bias", (kv_rows,), "bias", *by_head)
            self.value_bias = setup.parameter(f"{name}.value_bias", (kv_rows,), "bias", *by_head)
        if cfg.qk_norm:  # as in Qwen3
            self.query_norm = Norm(setup, f"{name}.query_norm", cfg.head_dim)
            self.key_norm = Norm(setup, f"{name}.key_norm", cfg.head_dim)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # (B, T/tp, D)
        cfg, mesh, dtype = self.setup.cfg, self.setup.mesh, self.setup.dtype
        x = all_gather(x, mesh.tp, dim=1)  # (B, T, D)
        q, k, v = (column_linear(x, weight) for weight in (self.query, self.key, self.value))
        if cfg.qkv_bias:
            q, k, v = q + self.query_bias, k + self.key_bias, v + self.value_bias
        q, k, v = (t.unflatten(-1, (-1, cfg.head_dim)) for t in (q, k, v))  # (B, T, heads/tp, ...)
        if cfg.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        q, k = self.rotate(q, batch.cos, batch.sin), self.rotate(k, batch.cos, batch.sin)
        if batch.cache is not None:  # the KV cache: first the prompt, then a token at a time
            past_k, past_v = batch.cache.get(self, (k[:, :0], v[:, :0]))
            k, v = batch.cache[self] = torch.cat([past_k, k], 1), torch.cat([past_v, v], 1)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # (B, heads/tp, T, head_dim)
        attend = functools.partial(attention_in_documents, starts=batch.document_starts)
        y = parallel.context_parallel_attention(q, k, v, mesh.cp, attend)
        y = y.transpose(1, 2).flatten(2).to(dtype)  # (B, T, D/tp)
        return reduce_scatter(row_linear(y, self.out), mesh.tp, dim=1)  # (B, T/tp, D)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotary positions (Su et al. 2021): turn each pair (x[i], x[i + head_dim/2]) by an angle
        that grows with the position. The first half of `sin` is negated already."""
        partners = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)  # the two halves, swapped
        return torch.addcmul(x * cos, partners, sin).to(x.dtype)


def _rotary_angles(cfg: ModelConfig, positions: Tensor) -> Tensor:
    speeds = cfg.rope_theta ** -(np.arange(0, cfg.head_dim, 2) / cfg.head_dim)
    # Llama 3 lengthens its context by slowing down the pairs that turned few times in the old one.
    turns = cfg.rope_context * speeds / (2 * math.pi)
    speeds *= np.interp(turns, [cfg.rope_low_turns, cfg.rope_high_turns], [1 / cfg.rope_factor, 1])
    return positions[:, None, None] * torch.from_numpy(speeds)  # (T, 1, head_dim/2)


class SwiGLU(nn.Module):
    """SwiGLU (Shazeer 2020), or the term of it that comes from this rank's hidden units."""

    def __init__(self, setup: Setup, name: str, split: Group, replicas: Replicas) -> None:
        super().__init__()
        self.gate = setup.matrix(f"{name}.gate", setup.cfg.ffn_hidden, "input", split, replicas)
        self.up = setup.matrix(f"{name}.up", setup.cfg.ffn_hidden, "input", split, replicas)
        self.down = setup.matrix(f"{name}.down", setup.cfg.ffn_hidden, "output", split, replicas)

    def activation(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def forward(self, x: Tensor) -> Tensor:  # (..., D)
        gate, up = column_linear(x, self.gate), column_linear(x, self.up)  # (..., H/tp)
        return row_linear(recomputed(self.activation, gate, up), self.down)  # (..., D)


class FeedForward(SwiGLU):
    """A SwiGLU that all tokens go through, split over the tensor-parallel ranks."""

    def __init__(self, setup: Setup, name: str) -> None:
        super().__init__(setup, name, setup.mesh.tp, setup.mesh.of_split)
        self.tp = setup.mesh.tp

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        x = all_gather(x, self.tp, dim=1)  # (B, T/tp, D) -> (B, T, D)
        y = super().forward(x)  # my hidden units' term of the output
        return reduce_scatter(y, self.tp, dim=1)  # (B, T/tp, D): the ranks' terms, summed


class Expert(SwiGLU):
    def forward(self, x: Tensor) -> Tensor:  # (n, D)
        if x.is_cpu:  # which may cache a kernel for each n, so pad it to a multiple of 32
            return super().forward(F.pad(x, (0, 0, 0, -len(x) % 32)))[: len(x)]
        return super().forward(x)


class MixtureOfExperts(nn.Module):
    """Each token goes through its top k of E feed-forward networks (Mixtral, Jiang et al. 2024)."""

    def __init__(self, setup: Setup, name: str, layer: int) -> None:
        super().__init__()
        cfg, mesh = setup.cfg, setup.mesh
        self.setup, self.layer = setup, layer
        self.router = setup.matrix(f"{name}.router", cfg.n_expert, "router", Group(), mesh.of_whole)
        n_local = cfg.n_expert // (mesh.ep.size // mesh.etp.size)
        first = mesh.ep.rank // mesh.etp.size * n_local
        names = [f"{name}.{first + i}" for i in range(n_local)]  # the same in every layout
        self.experts: Any = nn.ModuleList(Expert(setup, x, mesh.etp, mesh.of_expert) for x in names)
        self.run: Callable = parallel.run_experts

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # (B, T/tp, D)
        cfg, mesh = self.setup.cfg, self.setup.mesh
        with self.setup.autocast(False):  # in bfloat16, many scores would tie
            scores = F.linear(x.to(self.router.dtype), self.router)  # (B, T/tp, E)
        probs = scores.softmax(-1)
        gates, chosen = probs.flatten(0, 1).topk(cfg.moe_top_k)  # (B T/tp, k)
        if cfg.moe_norm_gates:
            gates = gates / gates.sum(-1, keepdim=True)
        self._add_balance_loss(probs, chosen.view(len(x), -1), batch)

        chosen, gates = parallel.choose_slices(chosen, gates, len(self.experts), mesh.etp.size)
        y = parallel.visit_experts(x.flatten(0, 1), chosen, gates, self.experts, mesh.ep, self.run)
        return y.view(x.shape)

    def _add_balance_loss(self, probs: Tensor, chosen: Tensor, batch: Batch) -> None:
        """E x the sum over experts of (fraction of the choices) x (mean probability), which is 1
        when the load is even (Fedus et al. 2021). It is taken for each sequence: over a micro-batch
        it would depend on how the batch was cut."""
        cfg, mesh = self.setup.cfg, self.setup.mesh
        ones = batch.real.repeat_interleave(cfg.moe_top_k, dim=1).to(probs.dtype)  # padding has 0
        counts = torch.zeros_like(probs[:, 0]).scatter_add_(1, chosen, ones)  # (B, E)
        batch.report(f"load.{self.layer}", counts.sum(0))  # (E,): the tokens for each expert
        for group in mesh.tp, mesh.cp:  # they have the rest of each sequence
            group.all_reduce(counts)
        fractions = counts / counts.sum(1, keepdim=True).clamp(min=1)
        values = (fractions[:, None] * probs).sum(-1) * (cfg.n_expert / len(cfg.expert_layers))
        batch.add_loss("aux_loss", values, self.setup.balance_coef)


class Layer(nn.Module):
    """What a pipeline schedules: the embedding, a block or the head."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup

    def __call__(self, x: Tensor | None, batch: Batch) -> tuple[Any, Any]:
        """What `forward` returns, and beside it the loss that arose on the way, or 0. A pipeline
        runs each layer's backward pass on its own, so it needs each layer's own loss."""
        with self.setup.autocast():
            y = super().__call__(x, batch)
        if not isinstance(self, Head):  # under autocast, an `nn.Linear` at the end gives bfloat16
            y = y.to(self.setup.master)
        entries, batch.entries = batch.entries, []  # or their graph would outlive the backward pass
        batch.reports[self] = [(name, value.detach()) for name, value, _ in entries]
        return y, sum(weight * value for _, value, weight in entries if weight is not None)


class Block(Layer):
    def __init__(self, setup: Setup, layer: int) -> None:
        super().__init__(setup)
        name, cfg = f"layers.{layer}", setup.cfg
        self.attention_norm = Norm(setup, f"{name}.attention_norm")
        self.attention = Attention(setup, f"{name}.attention")
        self.ffn_norm = Norm(setup, f"{name}.ffn_norm")
        if layer in cfg.expert_layers:
            self.ffn: nn.Module = MixtureOfExperts(setup, f"{name}.experts", layer)
        else:
            self.ffn = FeedForward(setup, f"{name}.ffn")
        keys = hash32(layer, torch.arange(2)[:, None], torch.arange(cfg.n_embd))  # (2 sites, D)
        self.channel_keys = nn.Buffer(keys, persistent=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # (B, T/tp, D)
        x = x + self.dropout(self.attention(self.attention_norm(x), batch), batch, site=0)
        x = x + self.dropout(self.ffn(self.ffn_norm(x), batch), batch, site=1)
        return x

    def dropout(self, x: Tensor, batch: Batch, site: int) -> Tensor:
        if batch.noise is None:
            return x
        bits = _scramble(batch.noise[..., None] ^ self.channel_keys[site])  # (B, T/tp, D)
        return x * (bits >= int(self.setup.dropout * 2**32)) / (1 - self.setup.dropout)


class Embedding(Layer):
    def __init__(self, setup: Setup, table: nn.Parameter) -> None:
        super().__init__(setup)
        self.table, self.tp = table, setup.mesh.tp
        self.rows = self.tp.span(setup.cfg.vocab_size)

    def forward(self, _: None, batch: Batch) -> Tensor:  # (B, T/tp, D)
        return parallel.vocab_parallel_embedding(batch.tokens, self.table, self.rows, self.tp)


class Head(Layer):
    def __init__(self, setup: Setup, table: nn.Parameter) -> None:
        super().__init__(setup)
        self.norm, self.table, self.tp = Norm(setup, "final_norm"), table, setup.mesh.tp
        self.first = self.tp.span(setup.cfg.vocab_size).start  # the token of my first row
        self.softmax_stats: Callable = _SoftmaxStats.apply  # --compile replaces it

    def logits(self, x: Tensor, batch: Batch) -> Tensor:  # (B, T, D) -> (B, T, V/tp)
        """Training and sampling both call this. Training does so for a block of the vocabulary at
        a time, with `self.table` standing for that block's rows."""
        return column_linear(x, self.table)

    def forward(self, x: Tensor, batch: Batch) -> Tensor | None:  # (B, T/tp, D)
        x = all_gather(self.norm(x), self.tp, dim=1).to(self.setup.dtype)  # (B, T, D)
        if batch.targets is None:
            return self.logits(x, batch)
        # This is `parallel.softmax_stats(self.logits(x, batch), batch.targets - self.first)` in far
        # less memory. Use that line if your `logits` needs the whole vocabulary at once.
        stats = softmax_stats_in_blocks(self, x, batch.targets - self.first, batch)
        logsumexp, target_logit = parallel.vocab_parallel_stats(stats, self.tp)  # (B, T/tp) each
        scored = batch.targets.chunk(self.tp.size, dim=1)[self.tp.rank] >= 0
        batch.add_loss("loss", (logsumexp - target_logit) * scored, scored=True)
        return None


class Transformer(nn.Module):
    """The layers, and the pieces of their weights, that this rank holds. They hold no values
    until `initialize` or a checkpoint fills them. In one process it is an ordinary module:

        net = Transformer(ModelConfig(256, 2, 4, 4, 64, 192), seq_len=32)
        net.initialize(seed=0, std=0.02)
        net(tokens, targets=targets).backward()

    train.py never calls `forward`: `parallel.Pipeline` runs the layers one by one.

    `state_dict()` numbers the layers that this rank holds, and counts the embedding. So in one
    process its `layers.1.attention.query` is what a checkpoint calls `layers.0.attention.query`.
    A checkpoint uses `param.shard.name`, which is the same in every layout.
    """

    def __init__(
        self,
        cfg: ModelConfig,
        seq_len: int,
        mesh: Mesh = Mesh(),
        dtype: torch.dtype = torch.float32,
        dropout: float = 0.0,
        balance_coef: float = 0.0,
    ) -> None:
        super().__init__()
        self.cfg, self.seq_len = cfg, seq_len
        master = torch.promote_types(dtype, torch.float32)
        setup = self.setup = Setup(cfg, seq_len, mesh, dtype, master, dropout, balance_coef)

        # Tied tables are one parameter with one name, whose replicas are at both ends.
        @functools.cache
        def table(name: str) -> nn.Parameter:
            replicas = mesh.of_tied if cfg.tie_embeddings else mesh.of_split
            return setup.matrix(name, cfg.vocab_size, "table", mesh.tp, replicas)

        self._builders: dict[str, Callable[[], Layer]] = {}  # by the layer's global name
        self.chunks: dict[int, list[nn.Module]] = {}  # those of this pipeline stage
        spans = parallel.split_evenly(cfg.n_layer, len(mesh.stage_of))
        for chunk in (c for c, stage in enumerate(mesh.stage_of) if stage == mesh.pp.rank):
            layers = self.chunks[chunk] = []
            if chunk == 0:
                layers.append(self._build("embedding", Embedding, table("embedding")))
            layers += [self._build(f"layers.{number}", Block, number) for number in spans[chunk]]
            if chunk == len(spans) - 1:
                name = "embedding" if cfg.tie_embeddings else "head"
                layers.append(self._build("head", Head, table(name)))
        self.layers: Any = nn.ModuleList(itertools.chain(*self.chunks.values()))
        self.named_layers = dict(zip(self._builders, self.layers, strict=True))

        # Angles and dropout go by a token's place in the whole sequence, not in my part of it.
        pieces = parallel.zigzag(seq_len, mesh.cp)
        positions = torch.cat([torch.arange(piece.start, piece.stop) for piece in pieces])
        no_values = mesh.device.type == "meta"  # as in the planner, whose context may be huge
        angles = _rotary_angles(cfg, positions[:1] if no_values else positions)
        cos = torch.cat([angles.cos(), angles.cos()], -1).to(mesh.device, master)
        sin = torch.cat([-angles.sin(), angles.sin()], -1).to(mesh.device, master)
        self._cos = nn.Buffer(cos.expand(len(positions), 1, -1), persistent=False)
        self._sin = nn.Buffer(sin.expand(len(positions), 1, -1), persistent=False)
        self._positions = nn.Buffer(positions.to(mesh.device), persistent=False)

    def _build(self, name: str, kind: Callable[..., Layer], argument: Any) -> Layer:
        """A layer, in which every parameter that was not declared becomes a replicated one."""
        mesh = self.setup.mesh
        self._builders[name] = functools.partial(kind, self.setup, argument)
        layer = _seeded(0, name, self._builders[name]).to(mesh.device, self.setup.master)
        for path, param in layer.named_parameters(prefix=name):
            if not hasattr(param, "shard"):
                shard = parallel.Shard(path, tuple(param.shape), "plain", Group(), mesh.of_whole)
                shard.attach(param)
            if mesh.shard_weights:  # keep only the shape, until a bucket gives it a share
                param.data = param.new_empty(()).expand_as(param)
        return layer

    @torch.no_grad()
    def initialize(self, seed: int, std: float) -> None:
        """Every weight is a function of the seed, its parameter's name and its place in that. Under
        a trainer, a rank fills only its shares."""
        for name, layer in self.named_layers.items():
            rebuilt = functools.cache(functools.partial(_seeded, seed, name, self._builders[name]))
            for path, param in layer.named_parameters():
                shard = vars(param)["shard"]
                # Without a trainer there is no share, and this rank fills all of its shard.
                _, start, values, _ = shard.share or (shard, shard.start, param.view(-1), None)
                where = slice(start, start + len(values))
                if shard.role in ("gain", "bias"):
                    values.fill_(1.0 if shard.role == "gain" else 0.0)
                elif shard.role == "plain":  # it starts as its `nn` module's constructor says
                    values.copy_(rebuilt().get_parameter(path).flatten()[where])
                else:
                    # The branches that add into the residual stream start nearly silent, quieter
                    # than with GPT-2's std / sqrt(2 n_layer).
                    scale = std / (4 * self.cfg.n_layer) if shard.role == "output" else std
                    values.copy_(_normal(seed, shard.name, where) * scale)

    def saved_buffers(self) -> dict[str, Tensor]:
        """The layers' persistent buffers, by their global names. Every rank of a stage has them
        whole, so update one only from what all ranks know, such as the totals of a step."""
        buffers = {}
        for name, layer in self.named_layers.items():
            for path, x in layer.state_dict(prefix=f"{name}.", keep_vars=True).items():
                if not isinstance(x, nn.Parameter) and x.numel():
                    x.data = x.data.contiguous()  # so that a checkpoint can fill it
                    buffers[path] = x.data
        return buffers

    def batch(self, windows: Tensor, scored: Tensor) -> Batch:
        """My positions of (B, T + 1) tokens, of which negative ones are padding. `scored` (B, T)
        says which targets count."""
        tp, mine = self.setup.mesh.tp, self._positions
        tokens, targets = windows[:, mine], windows[:, 1:].where(scored, -1)[:, mine]
        positions, real = (x.chunk(tp.size, dim=-1)[tp.rank] for x in (mine, tokens >= 0))
        return Batch(tokens.relu(), targets, positions, self._cos, self._sin, real, tokens >= 0)

    def forward(
        self, tokens: Tensor, cache: dict | None = None, *, targets: Tensor | None = None
    ) -> Tensor:
        """(B, T) tokens -> the mean loss on `targets`, of which negative ones are not scored.
        Without them, (B, T, V) logits and no gradients; to go on from earlier calls, pass the same
        `cache` (at first an empty dict) and the new tokens."""
        start = next(iter(cache.values()))[0].shape[1] if cache else 0
        at, real = slice(start, start + tokens.shape[1]), tokens >= 0
        places = self._positions[at], self._cos[at], self._sin[at]
        batch = Batch(tokens, targets, *places, real, real, cache=cache)
        if targets is not None:
            batch.per_target = 1 / (targets >= 0).sum(dtype=self.setup.master).clamp(min=1)
            batch.per_position = 1 / tokens.numel()
            if self.training and self.setup.dropout:  # as any module does, from torch's generator
                batch.noise = torch.randint_like(tokens, 2**32, dtype=torch.int64)
        x: Any = None
        total: Any = 0
        with torch.set_grad_enabled(torch.is_grad_enabled() and targets is not None):
            for layer in self.layers:
                x, loss = layer(x, batch)
                total = total + loss
        return x if targets is None else total


# --- Randomness is a function of position --------------------------------------------------------
#
# A generator's next number depends on how many were drawn before it, and so on the layout and on
# where the run was resumed. A hash of "which number is this?" depends on nothing else.


def _scramble(x: Any) -> Any:
    """Shuffle the 32-bit integers. The results stay within int64."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def hash32(*numbers: Any) -> Any:
    """32 random-looking bits for non-negative integers, or for int64 arrays, which broadcast."""
    state = 0x9E3779B9
    for number in numbers:
        state = _scramble(_scramble(state ^ (number >> 32)) ^ (number & 0xFFFFFFFF))
    return state


def _normal(seed: int, name: str, where: slice) -> Tensor:
    """A slice of an endless normal vector. Each block of it has its own seed, so a rank draws
    little more than it keeps."""
    size, key = 1 << 14, zlib.crc32(name.encode())
    blocks = range(where.start // size, where.stop // size + 1)
    generators = (np.random.default_rng([seed, key, block]) for block in blocks)
    values = np.concatenate([each.standard_normal(size, dtype=np.float32) for each in generators])
    return torch.from_numpy(values[where.start % size :][: where.stop - where.start])


def _seeded(seed: int, name: str, build: Callable[[], Layer]) -> Layer:
    """Plain `nn` modules draw from torch's generator, so each layer gets one of its own."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash32(seed, zlib.crc32(name.encode())))
        return build()


# --- Faster equivalents --------------------------------------------------------------------------
#
# Each of these names the plain formula that it equals, and saves a tenth or more of a step's time
# or memory. Tests hold each to its formula.


def recomputed(function: Callable, *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which keeps only its inputs, and runs again in the backward pass.
    torch.compile does that by itself. torch.utils.checkpoint would cost every rank a second and
    75 MB, as it imports the compiler."""
    is_compiling = torch.compiler.is_compiling()
    return function(*inputs) if is_compiling else _Recomputed.apply(function, *inputs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable, *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        needed = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        leaves = [x.detach().requires_grad_(is_needed) for x, is_needed in needed]
        with torch.enable_grad():
            y = ctx.function(*leaves)
            y.register_hook(lambda _: dy)  # `y.backward(dy)`, which would import sympy
            y = y.sum()  # which frees the output
            y.backward()
        return None, *(leaf.grad for leaf in leaves)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q k' / sqrt(head_dim) + mask) v, for (B, heads, n, head_dim) queries that are the
    last n of m positions. Each branch avoids a slow kernel, or one that stores n x m numbers."""
    if q.is_cpu and q.dtype == torch.bfloat16:  # a CPU's kernel is faster in float32
        with torch.autocast("cpu", enabled=False):
            return causal_attention(q.float(), k.float(), v.float()).to(q.dtype)
    n, m, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    if group > 1 and q.dtype == torch.float32 and not q.is_cpu:  # no fused kernel has groups there
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=group > 1)
    if n in (1, m):  # the last position sees everything
        return attend(q, k, v, is_causal=n > 1)
    if not q.is_cpu:
        return attend(q, k, v, _lower_right_mask(n, m))
    # The CPU's kernel wants an (n, m) mask. With the queries in reverse, each row is the one above
    # it moved left, so the rows can be overlapping views of one vector.
    mask = F.pad(q.new_zeros(m), (0, n - 1), value=-math.inf).unfold(0, m, 1)
    return attend(q.flip(2), k, v, mask).flip(2)


def _lower_right_mask(n: int, m: int) -> Tensor:
    """Not a mask in memory: it tells the GPU's kernels where the diagonal ends."""
    from torch.nn.attention.bias import causal_lower_right  # a slow import

    mask = causal_lower_right(1, 1)  # with (n, m) it would reserve 8 n m bytes, and never use them
    mask.seq_len_q, mask.seq_len_kv = n, m
    return mask


def attention_in_documents(q: Tensor, k: Tensor, v: Tensor, starts: Sequence[list[int]]) -> Tensor:
    """`causal_attention` with a mask that also hides the keys of earlier documents. It needs no
    mask, since each document attends on its own."""
    first, m = k.shape[2] - q.shape[2], k.shape[2]  # the queries are at positions first to m

    def one_sequence(q: Tensor, k: Tensor, v: Tensor, starts: list[int]) -> Tensor:
        edges = np.array([0, *(start for start in starts if start < m), m])
        n_queries, n_keys = np.diff(edges.clip(min=first)).tolist(), np.diff(edges).tolist()
        documents = zip(q.split(n_queries, 2), k.split(n_keys, 2), v.split(n_keys, 2), strict=True)
        return torch.cat([causal_attention(*qkv) for qkv in documents if qkv[0].shape[2]], dim=2)

    def all_sequences(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.cat([*map(one_sequence, q.split(1), k.split(1), v.split(1), starts)])

    return recomputed(all_sequences, q, k, v) if any(starts) else causal_attention(q, k, v)


def softmax_stats_in_blocks(head: Head, x: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    """`parallel.softmax_stats(head.logits(x, batch), targets)`. The logits are a model's largest
    activation. So the head goes through its rows in blocks, as if each were a smaller rank, and
    float32 copies and gradients exist for only one block at a time, which also fits in a cache."""
    size, parts, is_bare = 4096 // x.itemsize if x.is_cpu else 8192, [], True
    wide_x = x.to(head.setup.master)  # so that the blocks' gradients add up in float32

    def stats_of(first: int, block_x: Tensor, rows: Tensor) -> Tensor:
        nonlocal is_bare
        smaller_head = copy.copy(head)
        vars(smaller_head)["table"] = rows
        with head.setup.autocast():  # the backward pass may call this again
            logits = smaller_head.logits(block_x, its_batch := replace(batch, entries=[]))
        if its_batch.entries:  # each block would count it again
            raise parallel.EditError("Head.logits sees only some logits: report from Head.forward")
        # That is torch's name for the last node of a matmul with several leading dimensions.
        if logits.grad_fn and logits.grad_fn.name() != "UnsafeViewBackward0":
            is_bare = False  # more than a matmul made them, such as a soft cap
        return head.softmax_stats(logits, targets - first)

    # The budget is two bytes for each logit. So a run in bfloat16 keeps the logits of every block,
    # and a run in float32 those of every second one. The backward pass computes the others again.
    for number, rows in enumerate(head.table.split(size)):
        block_x, stats = wide_x.to(x.dtype), functools.partial(stats_of, number * size)
        block_x.data = x.data  # the same values, so they need no memory of their own
        keep = is_bare and number % (x.itemsize // 2) == 0
        parts.append(stats(block_x, rows) if keep else recomputed(stats, block_x, rows))
    return parallel.merge_stats(torch.stack(parts))


class _SoftmaxStats(torch.autograd.Function):
    """`parallel.softmax_stats`, which keeps only the logits as they are. The gradient of a
    logsumexp is the softmax, and that of picking one logit is one-hot."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        stats = parallel.softmax_stats(logits, targets)
        ctx.save_for_backward(logits, targets[..., None], stats[0, ..., None].clone())
        return stats

    @staticmethod
    def backward(ctx: Any, d_stats: Tensor) -> Any:
        (logits, targets, logsumexp), (d_sum, d_target) = ctx.saved_tensors, d_stats[..., None]
        grad = (logits - logsumexp).exp_().mul_(d_sum)
        if torch.compiler.is_compiling():  # the same as below, in a form that fuses into one pass
            tokens = torch.arange(logits.shape[-1], dtype=torch.int32, device=logits.device)
            return torch.where(tokens == targets.int(), grad + d_target, grad), None
        index = targets.clamp(0, logits.shape[-1] - 1)
        return grad.scatter_add_(-1, index, d_target * (index == targets)), None
