"""A run's two splits, and the order in which training reads its own."""

import bisect
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model import hash32
from support.errors import UsageError
from support.files import choose_files, is_tokens
from support.flags import Config
from support.formats import Source, open_text, open_tokens
from support.text import MAX_TEXT, USE_PREPARE
from support.tokenizer import BYTES, GPT2, UNKNOWN, Tokenizer


class Tokens:
    """Tokens [start, stop) of some files laid end to end."""

    def __init__(
        self, sources: Sequence[Source], vocab_size: int, start: int = 0, stop: int | None = None
    ) -> None:
        self._sources, self.vocab_size, self._start = sources, vocab_size, start
        self._ends = list(itertools.accumulate(source.length for source in sources))
        self.length = (self._ends[-1] if stop is None else stop) - start
        self.masked = False  # whether some targets are left out of the loss

    def read(self, start: int, count: int) -> np.ndarray:
        start, parts = self._start + start, []
        while count:
            number = bisect.bisect_right(self._ends, start)
            source = self._sources[number]
            at = start - (self._ends[number] - source.length)
            part = source.array()[at : at + count].astype(np.int64)
            if part.view(np.uint64).max() >= self.vocab_size:  # negative ones look huge
                bad = int(np.argmax(part.view(np.uint64) >= self.vocab_size))
                raise UsageError(
                    f"{source.path}: token {part[bad]} at position {at + bad} is outside the "
                    f"vocabulary of {self.vocab_size}: repair the file, or raise --vocab-size"
                )
            parts.append(part)
            start, count = start + len(part), count - len(part)
        return np.concatenate(parts)

    def n_windows(self, seq_len: int) -> int:
        return max(0, self.length - 1) // seq_len

    def windows(self, numbers: Sequence[int], seq_len: int) -> np.ndarray:
        """(len(numbers), seq_len + 1): each window's inputs and, one later, its targets."""
        return np.stack([self.read(number * seq_len, seq_len + 1) for number in numbers])

    def scored(self, numbers: Sequence[int], seq_len: int) -> np.ndarray:
        """(len(numbers), seq_len): whether each of a window's targets counts in the loss."""
        return np.ones((len(numbers), seq_len), bool)

    def fingerprint(self) -> str:
        """Of the tokens, not the paths. Past 16 M tokens, token files are sampled at 256 places,
        so that start-up takes no longer for a terabyte."""
        block, checksum = 1 << 16, 0
        starts: Sequence[int] = range(0, self.length, block)
        if len(starts) > 256 and self._sources[0].tokenizer is not BYTES:
            starts = [(self.length - block) * i // 255 for i in range(256)]
        for start in starts:
            tokens = self.read(start, min(block, self.length - start))
            checksum = zlib.crc32(tokens.astype("<u4").data, checksum)
        return f"{self.length} tokens, crc32 {checksum:08x}"


class Data(NamedTuple):
    train: Tokens
    val: Tokens
    tokenizer: Tokenizer
    fingerprint: dict[str, str]


def _choose_vocabulary(
    cfg: Config, sources: list[Source], inherited: Tokenizer | None
) -> tuple[Tokenizer, int]:
    """The files, --vocab-size and the model of --init-from must all agree on what a token is."""
    tokenizer = sources[0].tokenizer
    for source in sources:
        if source.tokenizer.conflicts_with(tokenizer):
            raise UsageError(
                f"{source.path} has another tokenizer ({source.tokenizer}) than {sources[0].path} "
                f"({tokenizer}): prepare them with the same one"
            )
    if tokenizer is GPT2 and (cfg.vocab_size or 50257) < 50257 and not inherited:
        tokenizer = UNKNOWN  # GPT-2's is only the custom, and the user knows better
    if inherited and inherited.conflicts_with(tokenizer):
        raise UsageError(
            f"the data's tokenizer ({tokenizer}) is not the model's ({inherited}): use the model's "
            f"data, or `python -m tools.prepare --tokenizer {cfg.init_from}`"
        )
    if inherited and inherited.about["kind"] != "unknown":
        tokenizer = inherited
    vocab_size = cfg.vocab_size or tokenizer.about.get("size")
    if vocab_size is None:
        raise UsageError(
            f"{sources[0].path} does not say how large its vocabulary is: give --vocab-size"
        )
    if vocab_size < tokenizer.about.get("size", 0):
        needed = tokenizer.about["size"]
        raise UsageError(
            f"{tokenizer} has {needed} tokens, not {vocab_size}: use --vocab-size {needed}"
        )
    return tokenizer, vocab_size


def open_data(cfg: Config, inherited: Tokenizer | None) -> Data:
    train_files, val_files = choose_files(cfg)
    files = train_files + val_files
    if (size := sum(file.stat().st_size for file in files if not is_tokens(file))) > MAX_TEXT:
        raise UsageError(f"{cfg.data} is {size >> 20} MiB, and text may be 256 MiB: {USE_PREPARE}")
    sources = [open_tokens(file) if is_tokens(file) else open_text(file) for file in files]
    tokenizer, vocab_size = _choose_vocabulary(cfg, sources, inherited)

    if val_files:
        train = Tokens(sources[: len(train_files)], vocab_size)
        val = Tokens(sources[len(train_files) :], vocab_size)
    else:
        cut = sum(source.length for source in sources) * 9 // 10
        train, val = Tokens(sources, vocab_size, stop=cut), Tokens(sources, vocab_size, start=cut)
    for name, split in ("training", train), ("validation", val):
        if not split.n_windows(cfg.seq_len):
            shorter = f", or --seq-len {split.length - 1}" if split.length > 1 else ""
            raise UsageError(
                f"the {name} split has {split.length} tokens, and one window needs "
                f"{cfg.seq_len + 1}: use more data{shorter}"
            )
    return Data(train, val, tokenizer, {"train": train.fingerprint(), "val": val.fingerprint()})


def shuffled(samples: np.ndarray, n_windows: int, seed: int) -> np.ndarray:
    """The window for each sample number. Each epoch is a permutation that is never written out: a
    Feistel network permutes the cells of a square, and a number that lands in one of its few spare
    cells goes through again."""
    epochs, windows = np.divmod(samples, n_windows)
    side, keys = math.isqrt(n_windows - 1) + 1, hash32(seed, epochs, np.arange(4)[:, None])
    pending = np.arange(len(samples))
    while len(pending):
        row, column = np.divmod(windows[pending], side)
        for key in keys[:, pending]:  # each round can be undone, so no two numbers ever meet
            row, column = column, (row + hash32(key ^ column)) % side
        windows[pending] = row * side + column
        pending = pending[windows[pending] >= n_windows]
    return windows
