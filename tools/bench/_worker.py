"""One timed contender of tools.bench, in one process or under torchrun.

    python -m tools.bench._worker CONTENDER [train.py's flags]

Rank 0 prints one line of JSON. PyTorch's own parallelism runs on `_plain`, which is nanoshard's
network written with plain `nn` modules, under torch.optim's fused AdamW with clipping.
"""

import dataclasses
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import checkpoint
import parallel
from model import Transformer, softmax_stats_in_blocks
from support import rendezvous
from support.errors import run_and_exit
from support.flags import parse_flags
from support.settings import Plan
from tools._common import tensor_counter, trainers

_WARM_UP = 2  # steps, of seven or of --stop-after


class _PlainBlock(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        width, hidden, self.head_dim = plan.shape.n_embd, plan.shape.ffn_hidden, plan.shape.head_dim
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        speeds = 1e4 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = (torch.arange(plan.cfg.seq_len)[:, None] * speeds).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def _rotate(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * self.cos + torch.cat([-high, low], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        q, k, v = self.q(h), self.k(h), self.v(h)
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(self._rotate(q), self._rotate(k), v, is_causal=True)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def _plain(plan: Plan) -> nn.Sequential:
    width, vocabulary = plan.shape.n_embd, plan.shape.vocab_size
    blocks = [_PlainBlock(plan) for _ in range(plan.shape.n_layer)]
    head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head)


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _pytorch_step(kind: str, plan: Plan, mesh: parallel.Mesh) -> Callable[[], object]:
    cfg, rank, world = plan.cfg, mesh.world.rank, mesh.world.size
    net: Any = _plain(plan)
    tokens = plan.data.corpora[0].train.read(0, cfg.global_batch_size * (cfg.seq_len + 1))
    windows = torch.from_numpy(tokens["token"].copy()).view(cfg.global_batch_size, -1)
    windows = windows.chunk(world)[rank] if kind in ("ddp", "fsdp") else windows
    x, y = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
    if kind == "ddp":
        net = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    elif kind == "fsdp":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        how: Any = {"mesh": init_device_mesh("cpu", (world,))}
        if cfg.dtype == "bfloat16":
            how["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        for module in *net[1:-2], net:
            fully_shard(module, **how)
    elif kind == "dtensor":
        from torch.distributed.tensor import parallel as styles

        ranks = init_device_mesh("cpu", (world,))
        for block in net[1:-2]:
            style: dict = {name: styles.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
            style |= {name: styles.RowwiseParallel() for name in ("o", "down")}
            styles.parallelize_module(block, ranks, style)
    else:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        cut = 1 + cfg.n_layer // 2
        net = net[cut:] if rank else net[:cut]
        stage = PipelineStage(net, rank, world, mesh.device)
        schedule = Schedule1F1B(stage, len(x) // cfg.micro_batch_size, _loss)

    by_type: dict[type, list] = {}  # a fused update cannot mix DTensors and tensors
    for param in net.parameters():
        by_type.setdefault(type(param), []).append(param)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_type.values()], fused=True)

    def step() -> None:
        with torch.autocast("cpu", enabled=cfg.dtype == "bfloat16"):
            if kind == "pipelining":
                schedule.step(target=y) if rank else schedule.step(x)
            else:
                _loss(net(x), y).backward()
        for group in by_type.values():
            nn.utils.clip_grad_norm_(group, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _head(kind: str, plan: Plan) -> Callable[[], object]:
    """The head and the loss, forward and backward; or their three matmuls and nothing else."""
    cfg, dtype = plan.cfg, getattr(torch, plan.cfg.dtype)
    net = Transformer(dataclasses.replace(plan.shape, n_layer=0), cfg.seq_len, dtype=dtype)
    head, size = net.layers[-1], (cfg.global_batch_size, cfg.seq_len + 1)
    table = head.table.detach().normal_(std=0.02).to(dtype)
    batch = net.batch(torch.randint(len(table), size), torch.tensor(True))
    x = torch.randn(*batch.tokens.shape, cfg.n_embd, dtype=dtype, requires_grad=True)
    if kind == "head":
        return lambda: softmax_stats_in_blocks(head, x, batch.tokens, batch).mean().backward()
    rows = x.detach().flatten(0, 1)
    logits, dx, d_table = rows @ table.T, torch.empty_like(rows), torch.empty_like(table)
    products = (rows, table.T, logits), (logits, table, dx), (logits.T, rows, d_table)
    return lambda: [torch.mm(a, b, out=out) for a, b, out in products]


def _save(kind: str, folder: Path, mesh: parallel.Mesh) -> Callable[[], float]:
    """1 GB in all, as 64 tensors on each rank. A save returns how long training would pause."""
    rank, size = mesh.world.rank, 10**9 // 4 // 64 // mesh.world.size
    tensors = {f"rank{rank}.{number}": torch.rand(size) for number in range(64)}
    saver, state = (
        checkpoint.Checkpointer(folder, rendezvous.all_ranks(mesh)),
        checkpoint.TrainState(),
    )
    folder.mkdir(exist_ok=True)

    def save() -> float:
        state.step, began = state.step + 1, time.perf_counter()
        if kind == "save":
            saver.save(state, [checkpoint.Box(n, (size,), 0, t) for n, t in tensors.items()], {})
        elif kind == "save-dcp":
            from torch.distributed.checkpoint.state_dict_saver import save

            save(tensors, checkpoint_id=folder / str(state.step))
        else:
            with open(folder / f"{state.step}-{rank}", "wb", buffering=0) as file:
                file.writelines(tensor.numpy().data for tensor in tensors.values())
                os.fsync(file.fileno())
        pause = time.perf_counter() - began
        if error := saver.wait():
            raise error
        return pause

    return save


def _work() -> None:
    kind = sys.argv[1]
    # Peers get the same threads and allocator settings.
    plan, mesh = trainers.join_ranks(parse_flags(sys.argv[2:]))
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step: Callable[[], Any]
    if kind == "documents":  # the text is bytes, and about one in 256 of them is this
        plan.data.corpora[0].train.end_of_text = ord("#")
    if kind in ("ours", "documents"):
        step = trainers.new_trainer(plan, mesh).step
    elif kind.startswith("head"):
        step = _head(kind, plan)
    elif kind.startswith("save"):
        step = _save(kind, Path(plan.cfg.out_dir), mesh)
    else:
        step = _pytorch_step(kind, plan, mesh)

    seconds, results, ranks = [], list[Any](), rendezvous.all_ranks(mesh)
    for _ in range(plan.cfg.stop_after or 7):
        began = time.perf_counter()
        results.append(step())
        ranks.vote(False)  # a barrier
        seconds.append(time.perf_counter() - began)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle
    sizes = {"memory_mb": grown / (1e6 if sys.platform == "darwin" else 1e3)}
    if not plan.cfg.compile and not kind.startswith("save"):
        with tensor_counter.counting(mesh.device, existing=True) as memory:
            step()
        sizes["tensors_mb"] = memory.peak / 1e6
    report = {"seconds": min(seconds[_WARM_UP:]), "dtype": plan.cfg.dtype}
    everyones = ranks.together(lambda: sizes)
    report |= {name: max(each[name] for each in everyones) for name in sizes}
    if kind == "save":
        report["pause"] = statistics.median(results[_WARM_UP:])
    if ranks.rank == 0:
        print(json.dumps(report))


if __name__ == "__main__":
    run_and_exit(_work)
