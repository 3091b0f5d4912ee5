"""Reading the sequences that one rank needs, a step ahead."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from checkpoint import Manifest, Ranks
from support.config import Config
from support.corpus import Corpus
from support.data import Data
from support.errors import on_every_rank
from support.order import Order
from support.windows import Tokens, padding


class Sequences(NamedTuple):
    windows: torch.Tensor  # (B, T + 1) tokens; -1 is padding
    scored: torch.Tensor  # (B, T): the loss mask
    starts: list[list[int]]  # for each sequence, where documents begin within it
    masked: bool  # whether the data has a loss mask of its own, as chat data does

    @classmethod
    def of(cls, rows: list[np.ndarray], masked: bool) -> "Sequences":
        """From B rows of T + 1 entries of `Tokens.read`."""
        windows = np.stack([row["token"] for row in rows])
        scored = np.stack([row["scored"][1:] for row in rows])
        starts = [(np.flatnonzero(row["first"][1:-1]) + 1).tolist() for row in rows]
        return cls(torch.from_numpy(windows), torch.from_numpy(scored), starts, masked)


class Loader:
    """All ranks make the same calls. If one cannot read its windows, all raise its error."""

    def __init__(self, cfg: Config, data: Data, ranks: Ranks) -> None:
        self._cfg = cfg
        self._corpora = data.corpora
        self._ranks = ranks
        self._masked = any(each.train.marks or each.val.marks for each in data.corpora)
        self.n_validation = sum(map(self._n_evaluated, data.corpora))
        self._reader = ThreadPoolExecutor(1, "data-reader")
        self.go_on_from(None)

    def go_on_from(self, manifest: Manifest | None) -> None:
        """Set up the order of the data, continuing from a checkpoint's manifest if there is one. If
        a branch has other data than its trunk, each source that stays keeps its place."""
        self.order = Order(self._corpora, self._cfg.seq_len, manifest)
        # The cache holds the futures of this step's read and of the next step's. Asking for the
        # same samples again returns the read that has already been started.
        self._read_ahead = functools.lru_cache(2)(self._start_reading)

    def training(self, samples: np.ndarray) -> Sequences:
        """The sequences with these numbers in the run. The next step's are read meanwhile."""
        reading = self._read_ahead(*samples)
        self._read_ahead(*(samples + self._cfg.global_batch_size))
        return on_every_rank(self._ranks, reading.result)

    def validation_batches(self) -> Iterator[tuple[Corpus, int, int]]:
        """The source, the first window and the size of each global batch of an evaluation."""
        size = self._cfg.global_batch_size
        for corpus in self._corpora:
            stop = self._n_evaluated(corpus)
            for first in range(0, stop, size):
                yield corpus, first, min(size, stop - first)

    def validation(self, source: Corpus, numbers: np.ndarray, stop: int) -> Sequences:
        """The windows with these numbers in an evaluation. Those from `stop` on are padding."""
        splits = [source.val if number < stop else None for number in numbers]
        if source.val.is_spread:  # stretch the numbers evenly over all of its windows
            numbers = numbers * len(source.val.windows) // self._n_evaluated(source)
        return on_every_rank(self._ranks, lambda: self._read(splits, numbers))

    def _n_evaluated(self, corpus: Corpus) -> int:
        """How many of its windows an evaluation reads."""
        if not self._cfg.eval_tokens:
            return len(corpus.val.windows)
        wanted = max(1, self._cfg.eval_tokens // self._cfg.seq_len)
        return min(wanted, len(corpus.val.windows))

    def _start_reading(self, *samples: int) -> Future[Sequences]:
        sources, windows = self.order.locate(np.array(samples, np.int64), self._cfg.seed)
        splits = [self._corpora[source].train for source in sources]
        return self._reader.submit(self._read, splits, windows)

    def _read(self, splits: Sequence[Tokens | None], windows: np.ndarray) -> Sequences:
        """One window from each split. In place of a split, None gives padding."""
        rows = [
            split.window(number) if split else padding(self._cfg.seq_len + 1)
            for split, number in zip(splits, windows.tolist(), strict=True)
        ]
        return Sequences.of(rows, self._masked)
