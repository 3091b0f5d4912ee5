"""The network: a Llama-style decoder, optionally with Mixtral-style experts.

    tokens -> Embedding -> Block -> ... -> Block -> Head -> loss

    Block:  x = x + dropout(Attention(norm(x)))
            x = x + dropout(FeedForward or MixtureOfExperts(norm(x)))

Start at `Block`. On a first reading, take every `all_gather` and `reduce_scatter` to return its
input, as they do in one process, and `column_linear` and `row_linear` to be matmuls. The last
section only saves time and memory: its docstrings give the plain formulas.

Five things are special about this model:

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

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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
_RESERVED = {"step", "lr", "grad_norm", "squared_norm", "skipped", "val_loss", "expert_load"}
_RESERVED |= {"tokens_per_s", "memory_mb", "mfu"}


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
    is_dummy: bool = False  # it only keeps this rank in step with others, and counts for nothing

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
        if name.split("/")[0] in _RESERVED or (name == "loss" and weight is None):
            raise parallel.EditError(f"the trainer logs {name} itself: choose another name")
        self.entries.append((name, 0 * part if self.is_dummy else part, weight))

    def add_loss(
        self, name: str, values: Tensor, weight: float | None = 1.0, *, scored: bool = False
    ) -> None:
        """`report` the mean of `values` over the global batch, as a term of the loss.

        Give one value for each of this rank's (B, T/tp) tokens, never their mean: only the global
        batch's size is the same in every layout. With `scored` the mean is over the tokens in the
        loss mask, and the other values must be zero.
        """
        # Inside attention and the head, a rank has all T positions.
        real = self.real if values.numel() == self.real.numel() else self.all_real
        if values.ndim not in (1, 2) or values.numel() != real.numel():
            raise parallel.EditError(f"{name} needs a value for each position, not {values.shape}")
        dtype = torch.promote_types(values.dtype, torch.float32)
        total = values.flatten().where(real.flatten(), 0).sum(dtype=dtype)
        per_token = self.per_target if scored else self.per_position
        self.report(name, total * per_token, weight)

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
        device = self.mesh.device.type
        if device == "meta":  # the planner's, which has no autocast
            device = "cpu"
        return torch.autocast(device, torch.bfloat16, enabled and self.dtype == torch.bfloat16)


class Norm(nn.Module):
    """RMSNorm (Zhang and Sennrich 2019): x / rms(x) * gain, in at least float32."""

    def __init__(self, setup: Setup, name: str, width: int | None = None) -> None:
        super().__init__()
        self.eps = setup.cfg.norm_eps
        self.dtype = setup.dtype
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
        self.setup = setup
        cfg = setup.cfg
        by_head = setup.mesh.tp, setup.mesh.of_split  # who splits the rows, and their replicas
        q_rows = cfg.n_head * cfg.head_dim
        kv_rows = cfg.n_kv_head * cfg.head_dim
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
        cfg, mesh = self.setup.cfg, self.setup.mesh
        dtype = self.setup.dtype
        x = all_gather(x, mesh.tp, dim=1)  # (B, T, D)
        q, k, v = self.project(x)  # (B, T, D/tp), with less in k and v under grouped queries
        if cfg.qkv_bias:
            q = q + self.query_bias
            k = k + self.key_bias
            v = v + self.value_bias
        q, k, v = (t.unflatten(-1, (-1, cfg.head_dim)) for t in (q, k, v))  # (B, T, heads/tp, ...)
        if cfg.qk_norm:
            q = self.query_norm(q)
            k = self.key_norm(k)
        q, k, v = (t.to(dtype) for t in (q, k, v))
        q = self.rotate(q, batch.cos, batch.sin)
        k = self.rotate(k, batch.cos, batch.sin)
        if batch.cache is not None:  # the KV cache: first the prompt, then a token at a time
            if self in batch.cache:
                past_k, past_v = batch.cache[self]
                k = torch.cat([past_k, k], dim=1)
                v = torch.cat([past_v, v], dim=1)
            batch.cache[self] = k, v
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # (B, heads/tp, T, head_dim)
        attend = functools.partial(self.attend, batch=batch)
        y = parallel.context_parallel_attention(q, k, v, mesh.cp, attend)
        y = y.transpose(1, 2).flatten(2).to(dtype)  # (B, T, D/tp)
        return reduce_scatter(row_linear(y, self.out), mesh.tp, dim=1)  # (B, T/tp, D)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return [column_linear(x, weight) for weight in (self.query, self.key, self.value)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """softmax(q k' / sqrt(head_dim)) v, over the earlier positions of the same document. In
        plain text that is `F.scaled_dot_product_attention(q, k, v, is_causal=True)`."""
        return attention_in_documents(q, k, v, batch.document_starts)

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

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return column_linear(x, self.gate), column_linear(x, self.up)

    def activation(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def forward(self, x: Tensor) -> Tensor:  # (..., D)
        gate, up = self.project(x)  # (..., H/tp)
        hidden = recomputed(self.activation, gate, up)  # `self.activation(gate, up)`
        return row_linear(hidden, self.down)  # (..., D)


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
            padded = F.pad(x, (0, 0, 0, -len(x) % 32))
            return super().forward(padded)[: len(x)]
        return super().forward(x)


class MixtureOfExperts(nn.Module):
    """Each token goes through its top k of E feed-forward networks (Mixtral, Jiang et al. 2024)."""

    def __init__(self, setup: Setup, name: str, layer: int) -> None:
        super().__init__()
        cfg, mesh = setup.cfg, setup.mesh
        self.setup, self.layer = setup, layer
        self.router = setup.matrix(f"{name}.router", cfg.n_expert, "router", Group(), mesh.of_whole)
        # `mesh.ep` has ep x etp ranks. With 4 experts under --ep 2 --etp 2, its ranks 0 and 1 have
        # half of experts 0 and 1 each, and its ranks 2 and 3 half of experts 2 and 3.
        n_local = cfg.n_expert // (mesh.ep.size // mesh.etp.size)
        first = mesh.ep.rank // mesh.etp.size * n_local
        self.experts: Any = nn.ModuleList()
        for number in range(first, first + n_local):  # which is the same in every layout
            self.experts.append(Expert(setup, f"{name}.{number}", mesh.etp, mesh.of_expert))
        self.run: Callable = parallel.run_experts  # --bitwise has its own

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
        y = self.visit(x.flatten(0, 1), chosen, gates)
        return y.view(x.shape)

    def visit(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:  # (N, D)
        return parallel.visit_experts(x, chosen, gates, self.experts, self.setup.mesh.ep, self.run)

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

    def __call__(self, x: Tensor | None, batch: Batch) -> tuple[Any, Tensor | int]:
        """What `forward` returns, and beside it the loss that arose on the way, or 0. A pipeline
        runs each layer's backward pass on its own, so it needs each layer's own loss."""
        with self.setup.autocast():
            y = super().__call__(x, batch)
        if not isinstance(self, Head):  # under autocast, an `nn.Linear` at the end gives bfloat16
            y = y.to(self.setup.master)
        loss = sum(weight * value for _, value, weight in batch.entries if weight is not None)
        batch.reports[self] = [(name, value.detach()) for name, value, _ in batch.entries]
        batch.entries = []  # or their graph would outlive the backward pass
        return y, loss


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
        is_kept = bits >= int(self.setup.dropout * 2**32)
        return x * is_kept / (1 - self.setup.dropout)


class Embedding(Layer):
    def __init__(self, setup: Setup, table: nn.Parameter) -> None:
        super().__init__(setup)
        self.table = table
        self.tp = setup.mesh.tp
        self.rows = self.tp.span(setup.cfg.vocab_size)

    def forward(self, _: None, batch: Batch) -> Tensor:  # (B, T/tp, D)
        return parallel.vocab_parallel_embedding(batch.tokens, self.table, self.rows, self.tp)


class Head(Layer):
    def __init__(self, setup: Setup, table: nn.Parameter) -> None:
        super().__init__(setup)
        self.norm = Norm(setup, "final_norm")
        self.table = table
        self.tp = setup.mesh.tp
        self.first = self.tp.span(setup.cfg.vocab_size).start  # the token of my first row

    def logits(self, x: Tensor, batch: Batch) -> Tensor:  # (B, T, D) -> (B, T, V/tp)
        """Training and sampling both call this. Training may do so for a few positions at once."""
        return column_linear(x, self.table)

    def stats(self, x: Tensor, batch: Batch) -> Tensor:  # (2, B, T)
        """`parallel.softmax_stats` of my logits, which are a model's largest activation."""
        return stats_in_blocks(self, x, batch)

    def forward(self, x: Tensor, batch: Batch) -> Tensor | None:  # (B, T/tp, D)
        x = all_gather(self.norm(x), self.tp, dim=1).to(self.setup.dtype)  # (B, T, D)
        if batch.targets is None:
            return self.logits(x, batch)
        stats = self.stats(x, batch)
        logsumexp, target_logit = parallel.vocab_parallel_stats(stats, self.tp)  # (B, T/tp) each
        scored = batch.targets.chunk(self.tp.size, dim=1)[self.tp.rank] >= 0
        if not self.training:  # the validation loss stays this, whatever an edit trains on
            batch.report("cross_entropy", (logsumexp - target_logit).where(scored, 0).sum())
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
        self.cfg = cfg
        self.seq_len = seq_len
        master = torch.promote_types(dtype, torch.float32)
        self.setup = Setup(cfg, seq_len, mesh, dtype, master, dropout, balance_coef)

        # Tied tables are one parameter with one name, whose replicas are at both ends.
        @functools.cache
        def table(name: str) -> nn.Parameter:
            replicas = mesh.of_tied if cfg.tie_embeddings else mesh.of_split
            return self.setup.matrix(name, cfg.vocab_size, "table", mesh.tp, replicas)

        self._builders: dict[str, Callable[[], Layer]] = {}  # by the layer's global name
        self.chunks: dict[int, list[nn.Module]] = {}  # those of this pipeline stage
        spans = parallel.split_evenly(cfg.n_layer, len(mesh.stage_of))
        for chunk, stage in enumerate(mesh.stage_of):
            if stage != mesh.pp.rank:
                continue
            layers: list[nn.Module] = []
            if chunk == 0:
                layers.append(self._build("embedding", Embedding, table("embedding")))
            layers += [self._build(f"layers.{number}", Block, number) for number in spans[chunk]]
            if chunk == len(spans) - 1:
                name = "embedding" if cfg.tie_embeddings else "head"
                layers.append(self._build("head", Head, table(name)))
            self.chunks[chunk] = layers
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
            fresh = None
            for path, param in layer.named_parameters():
                shard = vars(param)["shard"]
                if shard.share:
                    start, values = shard.share.start, shard.share.weights
                else:  # without a trainer, this rank fills all of its shard
                    start, values = shard.start, param.view(-1)
                where = slice(start, start + len(values))
                if shard.role == "gain":
                    values.fill_(1.0)
                elif shard.role == "bias":
                    values.fill_(0.0)
                elif shard.role == "plain":  # it starts as its `nn` module's constructor says
                    fresh = fresh or _seeded(seed, name, self._builders[name])
                    values.copy_(fresh.get_parameter(path).flatten()[where])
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
        tp = self.setup.mesh.tp
        tokens = windows[:, self._positions]
        targets = windows[:, 1:].where(scored, -1)[:, self._positions]
        real = tokens >= 0
        return Batch(
            tokens=tokens.clamp(min=0),
            targets=targets,
            positions=self._positions.chunk(tp.size)[tp.rank],
            cos=self._cos,
            sin=self._sin,
            real=real.chunk(tp.size, dim=1)[tp.rank],
            all_real=real,
        )

    def forward(
        self, tokens: Tensor, cache: dict | None = None, *, targets: Tensor | None = None
    ) -> Tensor:
        """(B, T) tokens -> the mean loss on `targets`, of which negative ones are not scored.
        Without them, (B, T, V) logits and no gradients; to go on from earlier calls, pass the same
        `cache` (at first an empty dict) and the new tokens."""
        n_cached = max((keys.shape[1] for keys, _ in (cache or {}).values()), default=0)
        at = slice(n_cached, n_cached + tokens.shape[1])
        real = tokens >= 0
        batch = Batch(
            tokens, targets, self._positions[at], self._cos[at], self._sin[at], real, real
        )
        batch.cache = cache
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


Integers = TypeVar("Integers", int, np.ndarray, Tensor)


def _scramble(x: Integers) -> Integers:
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
    size = 1 << 14
    key = zlib.crc32(name.encode())
    blocks = range(where.start // size, where.stop // size + 1)
    generators = (np.random.default_rng([seed, key, block]) for block in blocks)
    values = np.concatenate([each.standard_normal(size, dtype=np.float32) for each in generators])
    skip = where.start % size
    return torch.from_numpy(values[skip : skip + where.stop - where.start])


def _seeded(seed: int, name: str, build: Callable[[], Layer]) -> Layer:
    """Plain `nn` modules draw from torch's generator, so each layer gets one of its own."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash32(seed, zlib.crc32(name.encode())))
        return build()


# --- Faster equivalents --------------------------------------------------------------------------
#
# Each of these names the plain formula that it equals, and saves a tenth or more of a step's time
# or memory. Tests hold each to its formula. Those that hold only as long as a layer is not edited
# are in support/fast_paths.py, which compares them with the layer at start-up.


def recomputed(function: Callable, *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which keeps only its inputs, and runs again in the backward pass.
    torch.compile does that by itself. torch.utils.checkpoint would cost every rank a second and
    75 MB, as it imports the compiler."""
    if torch.compiler.is_compiling():
        return function(*inputs)
    return _Recomputed.apply(function, *inputs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable, *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        needed = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        leaves = [x.detach().requires_grad_(is_needed) for x, is_needed in needed]
        with torch.enable_grad():
            parallel.BackwardFrom.apply(ctx.function(*leaves), dy).backward()
        return None, *(leaf.grad for leaf in leaves)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q k' / sqrt(head_dim) + mask) v, for (B, heads, n, head_dim) queries that are the
    last n of m positions. Each branch avoids a slow kernel, or one that stores n x m numbers."""
    if q.is_cpu and q.dtype == torch.bfloat16:
        with torch.autocast("cpu", enabled=False):
            return _attention_in_cpu_bfloat16(q, k, v)
    n, m = q.shape[2], k.shape[2]
    group = q.shape[1] // k.shape[1]  # of query heads, for each key head
    if group > 1 and q.dtype == torch.float32 and not q.is_cpu:  # no fused kernel has groups there
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=q.shape[1] > k.shape[1])
    if n in (1, m):  # the last position sees everything
        return attend(q, k, v, is_causal=n > 1)
    if not q.is_cpu:
        return attend(q, k, v, _lower_right_mask(n, m))
    # The CPU's kernel wants an (n, m) mask. With the queries in reverse, each row is the one above
    # it moved left, so the rows can be overlapping views of one vector.
    mask = F.pad(q.new_zeros(m), (0, n - 1), value=-math.inf).unfold(0, m, 1)
    return attend(q.flip(2), k, v, mask).flip(2)


def _attention_in_cpu_bfloat16(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A CPU's fused kernel is slower in bfloat16 than in float32, while its matmuls are faster. But
    those keep n x m numbers and cache a kernel for each size, so they get short, round lengths."""
    n, m = q.shape[2], k.shape[2]
    if m > 512 or n % 64:
        return causal_attention(q.float(), k.float(), v.float()).to(q.dtype)
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
    results = []
    stop = m - n
    for queries in q.split(128, dim=2):
        stop += queries.shape[2]  # these queries see no later key
        results.append(_AttentionFormula.apply(queries, k[:, :, :stop], v[:, :, :stop]))
    return torch.cat(results, dim=2)


class _AttentionFormula(torch.autograd.Function):
    """Attention as it is written. The scores need float32, and the other five matmuls do not."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        n, m = q.shape[2], k.shape[2]
        ctx.scale = q.shape[3] ** -0.5
        scores = (q.float() * ctx.scale) @ k.float().mT  # (B, heads, n, m)
        scores += scores.new_full((n, m), -math.inf).triu(m - n + 1)  # hide the future
        probs = scores.softmax(-1).to(q.dtype)
        ctx.save_for_backward(q, k, v, probs)
        return probs @ v

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        q, k, v, probs = ctx.saved_tensors
        d_scores = (dy @ v.mT).mul_(probs)
        d_scores.addcmul_(probs, d_scores.sum(-1, keepdim=True), value=-1)  # through the softmax
        return d_scores @ k * ctx.scale, d_scores.mT @ q * ctx.scale, probs.mT @ dy


def _lower_right_mask(n: int, m: int) -> Tensor:
    """Not a mask in memory: it tells the GPU's kernels where the diagonal ends."""
    from torch.nn.attention.bias import causal_lower_right  # a slow import

    mask = causal_lower_right(1, 1)  # with (n, m) it would reserve 8 n m bytes, and never use them
    mask.seq_len_q, mask.seq_len_kv = n, m
    return mask


def attention_in_documents(q: Tensor, k: Tensor, v: Tensor, starts: Sequence[list[int]]) -> Tensor:
    """`causal_attention` with a mask that also hides the keys of earlier documents. It needs no
    mask, since each document attends on its own."""
    if not any(starts):
        return causal_attention(q, k, v)
    m = k.shape[2]
    first = m - q.shape[2]  # the queries are at positions first to m

    def one_sequence(q: Tensor, k: Tensor, v: Tensor, starts: list[int]) -> Tensor:
        edges = np.array([0, *(start for start in starts if start < m), m])
        n_keys = np.diff(edges).tolist()  # in each document
        n_queries = np.diff(edges.clip(min=first)).tolist()
        documents = zip(q.split(n_queries, 2), k.split(n_keys, 2), v.split(n_keys, 2), strict=True)
        return torch.cat([causal_attention(q, k, v) for q, k, v in documents if q.numel()], dim=2)

    def all_sequences(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.cat(list(map(one_sequence, q.split(1), k.split(1), v.split(1), starts)))

    return recomputed(all_sequences, q, k, v)


def stats_in_blocks(head: Head, x: Tensor, batch: Batch) -> Tensor:
    """`parallel.softmax_stats(head.logits(x, batch), batch.targets - head.first)`. Where the logits
    are many, they exist for only a block of positions at a time, and the backward pass computes
    each block again. That takes torch's `checkpoint`, as `recomputed` knows only of inputs, and
    not of the head's weights."""

    def stats_of(x: Tensor, batch: Batch) -> Tensor:
        assert batch.targets is not None
        return parallel.softmax_stats(head.logits(x, batch), batch.targets - head.first)

    n_sequences, n_positions, _ = x.shape
    if n_sequences * n_positions * len(head.table) < 1 << 23:
        return stats_of(x, batch)
    assert batch.targets is not None
    # A block needs up to a dozen times its logits' bytes, which leaves two bytes for each logit.
    size = math.ceil(n_positions / (6 * x.itemsize))
    blocks = []
    for first in range(0, n_positions, size):
        some = slice(first, first + size)
        block = replace(batch, tokens=batch.tokens[:, some], targets=batch.targets[:, some])
        block.real = block.all_real = batch.all_real[:, some]
        blocks.append(checkpoint(stats_of, x[:, some], block, use_reentrant=False))
    return torch.cat(blocks, dim=-1)
