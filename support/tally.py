"""Adding up a step's named numbers over all ranks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import parallel
from model import Batch

_LOAD, _SQUARED_NORM = "tokens for each expert of layer ", "squared norm"


class Tally:
    """One all-reduce, which is also the step's one wait for the GPU. It needs the same layout on
    every rank, yet a pipeline stage knows only the names that its own layers report. So the ranks
    keep a common list of names, and exchange names only in a step in which a new one turns up."""

    def __init__(self, mesh: parallel.Mesh, dtype: torch.dtype) -> None:
        self._mesh, self._dtype = mesh, dtype
        self._sizes: dict[str, int] = {}
        self.rounds = 0  # how often all ranks have been here

    def metrics(
        self, batches: Sequence[Batch], squared_norm: Tensor | None = None
    ) -> dict[str, Any]:
        """The loss, the gradient's norm, and all else that the model reported."""
        parts = [part for batch in batches for parts in batch.reports.values() for part in parts]
        parts += [(f"{_LOAD}{n}", load) for batch in batches for n, load in batch.load.items()]
        if squared_norm is not None:
            parts.append((_SQUARED_NORM, squared_norm))
        sums = self.sum(parts)
        self.rounds += 1

        metrics = {"loss": sums.pop("loss")[0]}
        if squared_norm is not None:
            metrics["grad_norm"] = math.sqrt(sums.pop(_SQUARED_NORM)[0])
        loads = [n for name in list(sums) if name.startswith(_LOAD) for n in sums.pop(name)]
        metrics |= {name: value for name, (value,) in sums.items()}
        if loads:  # the busiest expert of any layer, against an even share
            metrics["expert_load"] = max(loads) * len(loads) / sum(loads)
        return metrics

    def sum(self, parts: Iterable[tuple[str, Tensor]]) -> dict[str, list[float]]:
        """The sum under each name that any rank has given, on every rank."""
        mine: dict[str, list[Tensor]] = {}
        for name, value in parts:
            mine.setdefault(name, []).append(value)
        while (sums := self._sum_known(mine)) is None:
            self._learn_names({name: values[0].numel() for name, values in mine.items()})
        return sums

    def _sum_known(self, mine: dict[str, list[Tensor]]) -> dict[str, list[float]] | None:
        """None if some rank has a name that is not on the list."""
        sizes = self._sizes
        # For each name, how many ranks have it and then its numbers; last, how many have news.
        lengths = [1 + size for size in sizes.values()]
        vector = torch.zeros(sum(lengths) + 1, dtype=self._dtype, device=self._mesh.device)
        *slots, news = vector.split([*lengths, 1])
        news.fill_(not mine.keys() <= sizes.keys())
        for name, slot in zip(sizes, slots, strict=True):
            if name in mine:
                slot[:1].fill_(1)
                slot[1:] = torch.stack(mine[name]).sum(0)
        self._mesh.world.all_reduce(vector)()

        *slots, news = vector.cpu().split([*lengths, 1])
        if news:
            return None
        return {name: slot[1:].tolist() for name, slot in zip(sizes, slots, strict=True) if slot[0]}

    def _learn_names(self, mine: dict[str, int]) -> None:
        everyones = [mine] * self._mesh.world.size
        if self._mesh.world.size > 1:
            dist.all_gather_object(everyones, mine)
        for sizes in everyones:
            self._sizes |= sizes
        self._sizes = dict(sorted(self._sizes.items()))
