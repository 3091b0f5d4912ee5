"""loader."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from checkpoint import Manifest, Ranks
from support.config import Config
from support.data import Corpus, Data
from support.errors import on_every_rank
from support.order import Order
from support.windows import Tokens, padding

# --- Reading a rank's sequences ------------------------------------------------------------------


class Sequences(NamedTuple):
    windows: torch.Tensor  # (B, T + 1) tokens; -1 is padding
    scored: torch.Tensor  # (B, T): the loss mask
    starts: list[list[int]]  # for each sequence, where documents begin within it
    masked: bool  # whether the data has a loss mask of its own, as chat data does

    @classmethod
    def of(cls, rows: list[np.ndarray], masked: bool) -> "Sequences":
        """From B rows of T + 1 entries of `Tokens.read`."""
        starts = [(np.flatnonzero(row["first"][1:-1]) + 1).tolist() for row in rows]
        windows, scored = (np.stack([row[name] for row in rows]) for name in ("token", "scored"))
        return cls(torch.from_numpy(windows), torch.tensor(scored[:, 1:]), starts, masked)


class Loader:
    """All ranks make the same calls. If one cannot read its windows, all raise its error."""

    def __init__(self, cfg: Config, data: Data, ranks: Ranks) -> None:
        self._cfg, self._corpora, self._ranks = cfg, data.corpora, ranks
        self._masked = any(each.train.marks or each.val.marks for each in data.corpora)
        # How many windows an evaluation reads of each source, and of all of them.
        self._wanted = max(1, cfg.eval_tokens // cfg.seq_len) if cfg.eval_tokens else 2**63
        self.val_windows = [min(self._wanted, len(each.val.windows)) for each in data.corpora]
        self.n_validation = sum(self.val_windows)
        self._reader = ThreadPoolExecutor(1, "data-reader")
        self.go_on_from(None)

    def go_on_from(self, manifest: Manifest | None) -> None:
        """If a branch has other data than its trunk, each source that stays keeps its place."""
        self.order = Order(self._corpora, self._cfg.seq_len, manifest)
        self._start = functools.lru_cache(2)(self._start_reading)

    def _read(self, splits: Sequence[Tokens | None], windows: np.ndarray) -> Sequences:
        """One window from each split. In place of a split, None gives padding."""
        pairs, empty = zip(splits, windows.tolist(), strict=True), padding(self._cfg.seq_len + 1)
        return Sequences.of([x.window(at) if x else empty for x, at in pairs], self._masked)

    def _start_reading(self, *samples: int) -> Future:
        sources, windows = self.order.locate(np.array(samples, np.int64), self._cfg.seed)
        return self._reader.submit(self._read, [self._corpora[x].train for x in sources], windows)

    def training(self, samples: np.ndarray) -> Sequences:
        """The sequences with these numbers in the run. The next step's are read meanwhile."""
        now, _ = (self._start(*samples + ahead) for ahead in (0, self._cfg.global_batch_size))
        return on_every_rank(self._ranks, now.result)

    def validation_batches(self) -> Iterator[tuple[Corpus, int, int]]:
        """The source, the first window and the size of each global batch of an evaluation."""
        size = self._cfg.global_batch_size
        for corpus, stop in zip(self._corpora, self.val_windows, strict=True):
            yield from ((corpus, first, min(size, stop - first)) for first in range(0, stop, size))

    def validation(self, source: Corpus, numbers: np.ndarray, stop: int) -> Sequences:
        """The windows with these numbers. Those from `stop` on are padding."""
        splits = [source.val if number < stop else None for number in numbers]
        if source.val.is_spread:
            numbers = numbers * (n := len(source.val.windows)) // min(self._wanted, n)
        return on_every_rank(self._ranks, lambda: self._read(splits, numbers))
