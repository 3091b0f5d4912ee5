"""This rank's sequences of each global batch, read one step ahead."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import parallel
from support.data import Tokens, shuffled
from support.errors import UsageError, user_errors
from support.plan import Plan


class Sequences(NamedTuple):
    numbers: np.ndarray  # (B,): their places in the run, or in the validation split
    windows: Tensor  # (B, T + 1) tokens; a row of -1 is padding
    scored: Tensor  # (B, T): which targets count
    n_positions: int  # in the whole global batch, padding apart
    masked: bool  # some of those may not be scored


class Loader:
    """A rank that cannot read its windows gets padding and sets `error`. Raising it at once would
    leave the other ranks waiting."""

    def __init__(self, plan: Plan, mesh: parallel.Mesh) -> None:
        self._cfg, self._data, self._mesh = plan.cfg, plan.data, mesh
        self.error: UsageError | None = None
        self.n_val = plan.data.val.n_windows(plan.cfg.seq_len)
        if plan.cfg.eval_tokens:
            self.n_val = min(self.n_val, max(1, plan.cfg.eval_tokens // plan.cfg.seq_len))
        self._reader = ThreadPoolExecutor(1, "data-reader")
        self._ahead: dict[int, Future] = {}  # by the number of the batch's first sample

    def training(self, first: int) -> Sequences:
        """Mine of the global batch that starts at sample `first` of the run."""
        ahead = self._ahead.get(first)
        sequences, self.error = ahead.result() if ahead else self._read_training(first)
        following = first + self._cfg.global_batch_size
        self._ahead = {following: self._reader.submit(self._read_training, following)}
        return sequences

    def _read_training(self, first: int) -> tuple[Sequences, UsageError | None]:
        cfg, tokens = self._cfg, self._data.train
        samples = first + np.array(self._mesh.dp.span(cfg.global_batch_size))
        order = shuffled(samples, tokens.n_windows(cfg.seq_len), cfg.seed)
        return self._read(tokens, samples, order.tolist(), cfg.global_batch_size)

    def validation(self, first: int, stop: int) -> Sequences:
        """Mine of windows [first, stop), padded so that all ranks have whole micro-batches."""
        count = stop - first
        padding = -count % (self._mesh.dp.size * (self._cfg.micro_batch_size or 1))
        numbers = first + np.array(self._mesh.dp.span(count + padding))
        real = numbers[numbers < stop].tolist()
        sequences, self.error = self._read(self._data.val, numbers, real, count)
        return sequences

    def _read(
        self, tokens: Tokens, numbers: np.ndarray, wanted: list[int], n_sequences: int
    ) -> tuple[Sequences, UsageError | None]:
        seq_len, error = self._cfg.seq_len, None
        windows = np.full((len(numbers), seq_len + 1), -1)
        scored = np.zeros((len(numbers), seq_len), bool)
        try:
            if wanted:
                with user_errors():
                    windows[: len(wanted)] = tokens.windows(wanted, seq_len)
                    scored[: len(wanted)] = tokens.scored(wanted, seq_len)
        except UsageError as refusal:
            error = refusal
        tensors = torch.from_numpy(windows), torch.from_numpy(scored)
        return Sequences(numbers, *tensors, n_sequences * seq_len, tokens.masked), error

    def first_error(self) -> UsageError:
        """That of the lowest rank that has one. All ranks call this together."""
        errors: list[Any] = [self.error] * self._mesh.world.size
        if self._mesh.world.size > 1:
            dist.all_gather_object(errors, self.error)
        return next(error for error in errors if error)
