"""One timed contender of tools.bench, in one process or under torchrun.

    python -m tools.bench._worker CONTENDER [train.py's flags]

Rank 0 prints one line of JSON. PyTorch's own parallelism runs on `_plain`, which is nanoshard's
network written with plain `nn` modules, under torch.optim's fused AdamW with clipping.
"""

import dataclasses
import functools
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
from model import Transformer
from support import rendezvous
from support.errors import run_and_exit
from support.flags import parse_flags
from support.head_blocks import HeadInBlocks
from support.settings import Plan
from tools._common import tensor_counter, trainers

_WARM_UP = 2  # steps, of seven or of --stop-after
_SAVES = "save", "save-dcp", "save-bare"


class _PlainBlock(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        width, hidden = plan.shape.n_embd, plan.shape.ffn_hidden
        self.head_dim = plan.shape.head_dim
        linear = functools.partial(nn.Linear, bias=False)
        self.norm1 = nn.RMSNorm(width)
        self.norm2 = nn.RMSNorm(width)
        self.q = linear(width, width)
        self.k = linear(width, width)
        self.v = linear(width, width)
        self.o = linear(width, width)
        self.gate = linear(width, hidden)
        self.up = linear(width, hidden)
        self.down = linear(hidden, width)
        speeds = 1e4 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = (torch.arange(plan.cfg.seq_len)[:, None] * speeds).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def _rotate(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * self.cos + torch.cat([-high, low], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        projected = [linear(h) for linear in (self.q, self.k, self.v)]
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for t in projected)
        y = F.scaled_dot_product_attention(self._rotate(q), self._rotate(k), v, is_causal=True)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def _plain(plan: Plan) -> nn.Sequential:
    width, vocabulary = plan.shape.n_embd, plan.shape.vocab_size
    blocks = [_PlainBlock(plan) for _ in range(plan.shape.n_layer)]
    head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head)


def _blocks(plain: nn.Sequential) -> list[nn.Module]:
    return list(plain)[1:-2]


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _with_fsdp(net: nn.Sequential, dtype: str, world: int) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    ranks = init_device_mesh("cpu", (world,))
    policy = MixedPrecisionPolicy()
    if dtype == "bfloat16":
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for module in *_blocks(net), net:
        fully_shard(module, mesh=ranks, mp_policy=policy)


def _with_dtensor(net: nn.Sequential, world: int) -> None:
    from torch.distributed.tensor import parallel as styles

    ranks = init_device_mesh("cpu", (world,))
    for block in _blocks(net):
        style: dict = {name: styles.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        style |= {name: styles.RowwiseParallel() for name in ("o", "down")}
        styles.parallelize_module(block, ranks, style)


def _pytorch_step(kind: str, plan: Plan, mesh: parallel.Mesh) -> Callable[[], None]:
    cfg = plan.cfg
    rank, world = mesh.world.rank, mesh.world.size
    net: Any = _plain(plan)
    tokens = plan.data.corpora[0].train.read(0, cfg.global_batch_size * (cfg.seq_len + 1))
    windows = torch.from_numpy(tokens["token"].copy()).view(cfg.global_batch_size, -1)
    if kind in ("ddp", "fsdp"):
        windows = windows.chunk(world)[rank]
    x = windows[:, :-1].contiguous()
    y = windows[:, 1:].contiguous()
    if kind == "ddp":
        net = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    elif kind == "fsdp":
        _with_fsdp(net, cfg.dtype, world)
    elif kind == "dtensor":
        _with_dtensor(net, world)
    else:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        cut = 1 + cfg.n_layer // 2
        net = net[:cut] if rank == 0 else net[cut:]
        stage = PipelineStage(net, rank, world, mesh.device)
        schedule = Schedule1F1B(stage, len(x) // cfg.micro_batch_size, _loss)

    by_type: dict[type, list] = {}  # a fused update cannot mix DTensors and tensors
    for param in net.parameters():
        by_type.setdefault(type(param), []).append(param)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_type.values()], fused=True)

    def step() -> None:
        with torch.autocast("cpu", enabled=cfg.dtype == "bfloat16"):
            if kind != "pipelining":
                _loss(net(x), y).backward()
            elif rank == 0:
                schedule.step(x)
            else:
                schedule.step(target=y)
        for group in by_type.values():
            nn.utils.clip_grad_norm_(group, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _head(kind: str, plan: Plan) -> Callable[[], None]:
    """The head and the loss, forward and backward; or their three matmuls and nothing else."""
    cfg = plan.cfg
    dtype = getattr(torch, cfg.dtype)
    net = Transformer(dataclasses.replace(plan.shape, n_layer=0), cfg.seq_len, dtype=dtype)
    head = net.layers[-1]
    table = head.table.detach().normal_(std=0.02).to(dtype)
    windows = torch.randint(len(table), (cfg.global_batch_size, cfg.seq_len + 1))
    batch = net.batch(windows, torch.tensor(True))
    x = torch.randn(*batch.tokens.shape, cfg.n_embd, dtype=dtype, requires_grad=True)
    if kind == "head":
        return lambda: HeadInBlocks(head)(x, batch).mean().backward()
    rows = x.detach().flatten(0, 1)
    logits = rows @ table.T
    d_rows = torch.empty_like(rows)
    d_table = torch.empty_like(table)

    def matmuls() -> None:
        torch.mm(rows, table.T, out=logits)
        torch.mm(logits, table, out=d_rows)
        torch.mm(logits.T, rows, out=d_table)

    return matmuls


def _save(kind: str, folder: Path, mesh: parallel.Mesh) -> Callable[[], float]:
    """1 GB in all, as 64 tensors on each rank. A save returns how long training would pause."""
    rank = mesh.world.rank
    size = 10**9 // 4 // 64 // mesh.world.size
    tensors = {f"rank{rank}.{number}": torch.rand(size) for number in range(64)}
    saver = checkpoint.Checkpointer(folder, rendezvous.all_ranks(mesh))
    state = checkpoint.TrainState()
    folder.mkdir(exist_ok=True)

    def save() -> float:
        state.step += 1
        began = time.perf_counter()
        if kind == "save":
            boxes = [checkpoint.Box(name, (size,), 0, x) for name, x in tensors.items()]
            saver.save(state, boxes, {})
        elif kind == "save-dcp":
            from torch.distributed.checkpoint import state_dict_saver

            state_dict_saver.save(tensors, checkpoint_id=folder / str(state.step))
        else:
            with open(folder / f"{state.step}-{rank}", "wb", buffering=0) as file:
                file.writelines(tensor.numpy().data for tensor in tensors.values())
                os.fsync(file.fileno())
        pause = time.perf_counter() - began
        if error := saver.wait():
            raise error
        return pause

    return save


def _step_of(kind: str, plan: Plan, mesh: parallel.Mesh) -> Callable[[], Any]:
    if kind == "documents":  # the text is bytes, and about one in 256 of them is this
        plan.data.corpora[0].train.end_of_text = ord("#")
        plan = plan._replace(data=plan.data._replace(packed=True))
    if kind in ("ours", "documents"):
        return trainers.new_trainer(plan, mesh).step
    if kind in ("head", "head-bare"):
        return _head(kind, plan)
    if kind in _SAVES:
        return _save(kind, Path(plan.cfg.out_dir), mesh)
    return _pytorch_step(kind, plan, mesh)


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def _work() -> None:
    kind, *flags = sys.argv[1:]
    plan, mesh = trainers.join_ranks(parse_flags(flags))  # peers get our threads and allocator too
    ranks = rendezvous.all_ranks(mesh)
    idle = _peak_megabytes()
    step = _step_of(kind, plan, mesh)

    seconds = []
    results = []
    for _ in range(plan.cfg.stop_after or 7):
        began = time.perf_counter()
        results.append(step())
        ranks.vote(False)  # a barrier
        seconds.append(time.perf_counter() - began)
    sizes = {"memory_mb": _peak_megabytes() - idle}
    if not plan.cfg.compile and kind not in _SAVES:
        with tensor_counter.counting(mesh.device, existing=True) as memory:
            step()
        sizes["tensors_mb"] = memory.peak / 1e6

    report = {"seconds": min(seconds[_WARM_UP:]), "dtype": plan.cfg.dtype}
    everyones = ranks.together(lambda: sizes)
    for name in sizes:
        report[name] = max(each[name] for each in everyones)
    if mesh.device.type == "cuda":
        n_tokens = plan.cfg.global_batch_size * plan.cfg.seq_len
        report["tokens_per_s"] = n_tokens / min(seconds[_WARM_UP:])
    if kind == "save":
        report["pause"] = statistics.median(results[_WARM_UP:])
    if ranks.rank == 0:
        print(json.dumps(report))


if __name__ == "__main__":
    run_and_exit(_work)
