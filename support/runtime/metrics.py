"""The numbers of a step: their places in its all-reduce, and what is logged of them."""

import math
import re
import resource
import sys

import torch
from torch import Tensor

import parallel
from checkpoint import Ranks
from model import Batch
from support.config.flags import Config
from support.config.gpu_specs import find_gpu
from support.config.meta_model import count_parameters
from support.config.resolve import Plan
from support.runtime.bitwise import exact_pieces


class Tally:
    """Sums named numbers over all ranks, as one vector. That needs the same layout on every rank,
    yet a pipeline stage knows only the names that its own layers report. So the ranks keep a common
    list, and exchange names only in a step in which a new one turns up. The sum is taken on the
    CPUs, which need the totals anyway; on GPUs it would take a communicator of its own."""

    def __init__(self, cfg: Config, mesh: parallel.Mesh, ranks: Ranks) -> None:
        self._mesh, self._ranks, self._exact = mesh, ranks, cfg.bitwise
        self._dtype = torch.float64 if cfg.bitwise or cfg.dtype == "float64" else torch.float32
        self._n_pieces = len(exact_pieces(torch.zeros(()))) if cfg.bitwise else 1
        self.shapes: dict[str, tuple[int, ...]] = {}

    def add_up(self, batches: list[Batch], **more: list[Tensor]) -> dict[str, Tensor]:
        """The totals of what the layers reported and of `more`, on the CPU. On a GPU, the host
        waits here for the step's work."""
        mine = {name: parts for name, parts in more.items() if parts}
        for reports in (reports for batch in batches for reports in batch.reports.values()):
            for name, part in reports:
                mine.setdefault(name, []).append(part)
        if any(self._ranks.vote(not mine.keys() <= self.shapes.keys())):
            known = {name: tuple(parts[0].shape) for name, parts in mine.items()}
            for shapes in self._ranks.together(lambda: known):
                self.shapes = dict(sorted((self.shapes | shapes).items()))
        on_cpu = torch.tensor(self._pack(mine).tolist(), dtype=self._dtype)
        return self._unpack(self._ranks.sum(on_cpu))

    def lengths(self) -> dict[str, int]:
        return {name: 1 + self._n_pieces * math.prod(shape) for name, shape in self.shapes.items()}

    def _pack(self, mine: dict[str, list[Tensor]]) -> Tensor:
        """For each name: 1 if this rank has it, and then the sum of this rank's parts."""
        lengths = list(self.lengths().values())
        vector = torch.zeros(sum(lengths), dtype=self._dtype, device=self._mesh.device)
        for name, slot in zip(self.shapes, vector.split(lengths), strict=True):
            if name in mine:
                slot[:1].fill_(1)
                terms = torch.stack(mine[name])[None]  # (pieces, parts, ...)
                terms = exact_pieces(terms[0]) if self._exact else terms
                slot[1:] = terms.sum(1, dtype=self._dtype).flatten()
        return vector

    def _unpack(self, vector: Tensor) -> dict[str, Tensor]:
        slots = vector.double().split([*self.lengths().values()])
        totals = {}
        for (name, shape), slot in zip(self.shapes.items(), slots, strict=True):
            if slot[0]:  # fsum rounds only once, so it does not matter how the pieces fell
                sums = map(math.fsum, slot[1:].view(self._n_pieces, -1).T.tolist())
                totals[name] = torch.tensor(list(sums), dtype=torch.float64).view(shape)
        return totals


def for_the_logs(totals: dict[str, Tensor]) -> dict[str, float]:
    """The scalars, with the loss first, and the busiest expert's load against an even share."""
    metrics = {"loss": float(totals["loss"])}
    metrics |= {name: float(total) for name, total in totals.items() if total.ndim == 0}
    loads = [x for name, x in totals.items() if re.fullmatch(r"load\.\d+", name) and x.ndim == 1]
    if loads:
        counts = torch.cat(loads).tolist()
        metrics["expert_load"] = max(counts) * len(counts) / sum(counts)
    return metrics


def measure(plan: Plan, mesh: parallel.Mesh, seconds: float) -> dict[str, float]:
    """Speed and this rank's peak memory, and on a known GPU the share of its peak FLOP/s."""
    cfg, shape, _ = plan
    speed = cfg.global_batch_size * cfg.seq_len / seconds
    if cfg.device != "cuda":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
        return {"tokens_per_s": speed, "memory_mb": megabytes}
    metrics = {"tokens_per_s": speed, "memory_mb": torch.cuda.max_memory_allocated() / 1e6}
    gpu = find_gpu(torch.cuda.get_device_name())
    if gpu and cfg.dtype == "bfloat16":  # as in PaLM's appendix B; a lookup is not a matmul
        lookup = 0 if cfg.tie_embeddings else shape.vocab_size * cfg.n_embd
        flops = 6 * (count_parameters(shape, cfg.seq_len, active=True) - lookup)
        flops += 12 * cfg.n_layer * shape.n_head * shape.head_dim * cfg.seq_len
        metrics["mfu"] = speed * flops / (gpu.tflops * 1e12 * mesh.world.size)
    return metrics
