"""Files of tokens, laid end to end and cut into the windows that a model reads."""

import bisect
import functools
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from support.errors import UsageError
from support.token_files import Source, marked
from support.tokenizer import BYTES

# An entry is (token, scored, first). In NumPy, "i8" is an integer of 8 bytes, not of 8 bits.
_ENTRY = marked("i8")


def padding(count: int) -> np.ndarray:
    return np.full(count, np.array((-1, False, False), _ENTRY))


def check_cuts(path: Path, lengths: np.ndarray, seq_len: int) -> int:
    """How many conversations of these lengths are longer than `seq_len`, and so are cut. The data
    is refused if more than a tenth of them are."""
    n_cut = int((lengths > seq_len).sum())
    if 10 * n_cut > len(lengths):
        raise UsageError(
            f"{n_cut:,} of {len(lengths):,} conversations in {path} are over {seq_len} tokens, "
            f"and would be cut: use --seq-len {lengths.max()}"
        )
    return n_cut


class Tokens:
    """One split of a corpus. Several threads may read it at once.

    With `as_one_text`, windows take no notice of where a file or a conversation begins. That is how
    Python's source is read, and all data of a run that release 1.0.0 began. The earliest runs also
    have a `brief` fingerprint."""

    def __init__(
        self, sources: list[Source], seq_len: int, as_one_text: bool = False, brief: bool = False
    ) -> None:
        self.sources = sources
        self.seq_len = seq_len
        self.marks = max((source.marks for source in sources), key=len)
        is_packed = any(source.seq_len for source in sources)
        for source in sources:
            if is_packed and source.seq_len != seq_len:
                raise UsageError(
                    f"{source.path} is packed for --seq-len {source.seq_len or 'none'}, "
                    f"not {seq_len}: prepare and train with one length"
                )
            if self.marks and "first" not in source.marks and not as_one_text:
                raise UsageError(
                    f"{source.path} does not say where conversations begin, "
                    "so they would see each other: run tools.prepare again"
                )

        # A window shares its last token with the next window. The last window of packed data has no
        # next one, so an unscored token is appended for it.
        self._parts = list(sources)
        if is_packed and sum(source.length for source in sources) % seq_len == 0:
            unscored = np.zeros(1, sources[0].dtype)
            self._parts.append(Source(sources[0].path, unscored.dtype, 1, content=unscored))
        self._ends = list(itertools.accumulate(part.length for part in self._parts))
        self.length = self._ends[-1]

        self._as_one_text = as_one_text
        self._brief = brief
        self.packs_itself = bool(self.marks) and not is_packed and not as_one_text
        self.is_spread = len(sources) > 1 and not as_one_text  # an evaluation draws on all files
        self.n_cut = 0  # conversations that `windows` has cut
        self.vocab_size: int | None = None  # once that is known, other tokens are refused
        self.end_of_text: int | None = None  # under --mask-documents, what ends a document

    def read(self, start: int, count: int) -> np.ndarray:
        """Up to `count` entries, with the fields token, scored and first."""
        count = min(count, self.length - start)
        entries = np.full(count, np.array((0, True, False), _ENTRY))
        done = 0
        while done < count:  # each turn copies what one file has of them
            number = bisect.bisect_right(self._ends, start + done)
            source = self._parts[number]
            left = self._ends[number] - start - done  # from here to the end of that file
            at = source.length - left
            part = source.read(at, min(left, count - done))
            place = entries[done : done + len(part)]
            place["token"] = part["token"] if source.marks else part
            for name in source.marks:
                place[name] = part[name]
            self._check_range(place["token"], source, at)
            done += len(part)
        if self.end_of_text is not None and "first" not in self.marks:
            entries["first"][1:] = entries["token"][:-1] == self.end_of_text
        return entries

    def _check_range(self, tokens: np.ndarray, source: Source, at: int) -> None:
        bad = np.flatnonzero((tokens < 0) | (tokens >= (self.vocab_size or np.inf)))
        if len(bad):
            suspects = "the model's vocabulary"
            if source.is_headerless:
                suspects += " and --token-dtype"
            raise UsageError(
                f"{source.path}: token {tokens[bad[0]]} at position {source.skip + at + bad[0]} "
                f"is out of range; check it, {suspects}"
            )

    @functools.cached_property
    def windows(self) -> Sequence[int]:
        """Where each window begins. Unless tools.prepare has packed the conversations, that is done
        here: a window takes as many whole ones as fit, and only one too long for any is cut."""
        if not self.packs_itself:
            return range(0, self.length - self.seq_len, self.seq_len)
        edges = []  # where each conversation begins, and where the last one ends
        for at in range(0, self.length, 1 << 20):
            edges += (at + np.flatnonzero(self.read(at, 1 << 20)["first"])).tolist()
        edges.append(self.length)
        self.n_cut = check_cuts(self.sources[0].path, np.diff(edges), self.seq_len)
        windows: list[int] = []
        for start, stop in itertools.pairwise(edges):
            if not windows or stop > windows[-1] + self.seq_len:
                windows.append(start)
        return windows

    def window(self, number: int) -> np.ndarray:
        """The seq_len + 1 entries of the window with this number. Padding has the token -1."""
        start = self.windows[number]
        count = self.seq_len + 1
        if self.packs_itself:
            is_last = number + 1 == len(self.windows)
            stop = self.length if is_last else self.windows[number + 1]
            count = min(self.seq_len, stop - start)
        row = padding(self.seq_len + 1)
        row[:count] = self.read(start, count)
        if self.sources[0].seq_len:
            self._mark_padding(row)
        return row

    def _mark_padding(self, row: np.ndarray) -> None:
        """Give the padding of a packed window the token -1. tools.prepare fills a window up by
        repeating an unscored end of turn."""
        inputs = row[:-1]
        last = inputs[-1]
        # The real tokens end with the last entry that is scored or differs from the final one.
        n_real = np.flatnonzero((inputs != last) | inputs["scored"]).max(initial=0) + 1
        is_repeated = n_real < len(inputs) - 1
        # One such token alone is padding only if it is the end of a turn.
        if is_repeated or last["token"] == self.sources[0].tokenizer.end_of_text:
            row["token"][n_real:] = -1

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of the tokens and their marks, and not of the paths. Above 16 M tokens, token
        files are sampled at 256 places, so that start-up is as quick for a terabyte, and the
        checksums that tools.prepare recorded stand in for the rest."""
        is_text = self.sources[0].tokenizer is BYTES
        is_brief = self._brief and self.length > 1 << 14 and not is_text
        # The tokens in each block that is checksummed, and the most blocks that are sampled.
        block, places = (1 << 10, 16) if is_brief else (1 << 16, 256)
        starts: Sequence[int] = range(0, self.length, block)
        checksum = 0
        if len(starts) > places and not is_text:
            starts = [(self.length - block) * i // (places - 1) for i in range(places)]
            if not self._as_one_text:
                checksum = sum(source.checksum for source in self.sources) % 2**32
        for start in starts:
            entries = self.read(start, block)
            checksum = zlib.crc32(entries["token"].astype("<u4").tobytes(), checksum)
            for name in self.marks:
                checksum = zlib.crc32(entries[name].tobytes(), checksum)

        what = f"{self.length} tokens"
        if self.marks:
            what += " with marks"
        if is_brief:
            what += " in brief"
        if self.packs_itself:
            what += " to pack"
        return f"{what}, crc32 {checksum:08x}"
