"""Reading the sequences that a rank asks for, one step ahead."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from checkpoint import Ranks
from support.config.flags import Config
from support.data.dataset import Corpus, Data, Tokens
from support.data.order import Order
from support.errors import UsageError, user_errors


class Sequences(NamedTuple):
    windows: Tensor  # (B, T + 1) tokens; a row of -1 is padding
    scored: Tensor  # (B, T): the loss mask
    starts: list[list[int]]  # for each sequence, where documents begin within it
    masked: bool  # whether the data has a loss mask of its own, as chat data does


class Loader:
    """All ranks make the same calls. If one cannot read its windows, all raise its error."""

    def __init__(self, cfg: Config, data: Data, ranks: Ranks) -> None:
        self._cfg, self._corpora, self._ranks = cfg, data.corpora, ranks
        self.order = Order(self._corpora, cfg.seq_len, None)
        self._masked = any(corpus.train.masked for corpus in self._corpora)
        # How many windows an evaluation reads of each source, and of all of them.
        wanted = max(1, cfg.eval_tokens // cfg.seq_len) if cfg.eval_tokens else 2**63
        self.val_windows = [min(wanted, each.val.n_windows(cfg.seq_len)) for each in self._corpora]
        self.n_validation = sum(self.val_windows)
        self._reader = ThreadPoolExecutor(1, "data-reader")
        self._ahead: dict[bytes, Future] = {}  # by the samples that it reads

    def go_on_from(self, manifest: dict[str, Any]) -> None:
        """If a branch has other data than its trunk, each source that stays keeps its place."""
        self.order, self._ahead = Order(self._corpora, self._cfg.seq_len, manifest), {}

    def training(self, samples: np.ndarray) -> Sequences:
        """The sequences with these numbers, which count from the start of the run."""
        ahead = self._ahead.get(samples.tobytes())
        sequences, error = ahead.result() if ahead else self._read_training(samples)
        following = samples + self._cfg.global_batch_size
        self._ahead = {following.tobytes(): self._reader.submit(self._read_training, following)}
        return self._if_all_have_read(sequences, error)

    def _read_training(self, samples: np.ndarray) -> tuple[Sequences, UsageError | None]:
        sources, windows = self.order.locate(samples, self._cfg.seed)
        rows = {source: np.flatnonzero(sources == source) for source in set(sources.tolist())}
        wanted = [(self._corpora[s].train, some, windows[some]) for s, some in rows.items()]
        return self._read(wanted, len(samples), self._masked)

    def validation_batches(self) -> Iterator[tuple[Corpus, int, int]]:
        """The source, the first window and the size of each global batch of an evaluation."""
        size = self._cfg.global_batch_size
        for corpus, stop in zip(self._corpora, self.val_windows, strict=True):
            yield from ((corpus, first, min(size, stop - first)) for first in range(0, stop, size))

    def validation(self, source: Corpus, numbers: np.ndarray, stop: int) -> Sequences:
        """The windows with these numbers. Those from `stop` on are padding."""
        real = np.flatnonzero(numbers < stop)
        wanted = [(source.val, real, numbers[real])]
        return self._if_all_have_read(*self._read(wanted, len(numbers), source.val.masked))

    def _read(
        self, wanted: list[tuple[Tokens, np.ndarray, np.ndarray]], n_rows: int, masked: bool
    ) -> tuple[Sequences, UsageError | None]:
        """`wanted` has, for each source, some rows and the windows that go in them."""
        seq_len, error = self._cfg.seq_len, None
        windows = np.full((n_rows, seq_len + 1), -1)
        scored = np.zeros((n_rows, seq_len), bool)
        starts: dict[int, list[int]] = {}
        try:
            for tokens, rows, numbers in wanted:
                with user_errors():
                    windows[rows] = tokens.windows(numbers.tolist(), seq_len)
                    scored[rows] = tokens.scored(numbers.tolist(), seq_len)
                    found = tokens.document_starts(numbers.tolist(), seq_len)
                starts |= zip(rows.tolist(), found, strict=True)
        except UsageError as refusal:
            error = refusal
        tensors = torch.from_numpy(windows), torch.from_numpy(scored)
        return Sequences(*tensors, [starts.get(row, []) for row in range(n_rows)], masked), error

    def _if_all_have_read(self, sequences: Sequences, error: UsageError | None) -> Sequences:
        if any(self._ranks.vote(error is not None)):
            raise next(filter(None, self._ranks.together(lambda: error)))
        return sequences
