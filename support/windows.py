"""windows."""

import bisect
import functools
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from support import token_files
from support.config import Config
from support.errors import UsageError
from support.token_files import Source
from support.tokenizer import BYTES


class Tokens:
    """Some sources laid end to end, and cut into windows. Several threads may read at once.

    `rules` is empty, or names those of release 1.0.0, which a run that it began goes on with."""

    def __init__(self, sources: list[Source], cfg: Config, rules: str = "") -> None:
        packed = next((source for source in sources if source.seq_len), None)
        for source in (source for source in sources if packed and source.seq_len != cfg.seq_len):
            problem = f"is packed for --seq-len {source.seq_len or 'none'}, not {cfg.seq_len}"
            raise UsageError(f"{source.path} {problem}: prepare and train with one length")
        self.sources, self._cfg, self._rules = sources, cfg, rules
        # A window shares its last token with the next, so the last one needs an unscored one.
        if packed and sum(source.length for source in sources) % cfg.seq_len == 0:
            last = packed._replace(length=1, skip=0, content=np.zeros(1, packed.dtype))
            sources = [*sources, last]
        self._parts, self._ends = sources, list(itertools.accumulate(s.length for s in sources))
        self.length = self._ends[-1]
        # Chat data has "scored" and "first".
        self.marks = max((source.dtype.names or () for source in sources), key=len)[1:]
        for source in (x for x in sources if self.marks and not (rules or "first" in str(x.dtype))):
            problem = f"{source.path} does not say where conversations begin"
            raise UsageError(f"{problem}, so they would see each other: run tools.prepare again")
        self.packs_itself = bool(self.marks and not packed and not rules)
        self.is_spread = len(self.sources) > 1 and not rules  # evaluated in all its files
        self.n_cut = 0  # conversations
        self.end_of_text: int | None = None  # under --mask-documents, what ends a document

    def read(self, start: int, count: int) -> np.ndarray:
        count = min(count, self.length - start)
        entries, done = np.full(count, np.array((0, True, False), token_files.marked("i8"))), 0
        while done < count:
            number = bisect.bisect_right(self._ends, start + done)
            source, left = self._parts[number], self._ends[number] - start - done
            part = source.read(at := source.length - left, min(left, count - done))
            place = entries[done : done + len(part)]
            for name in part.dtype.names or ["token"]:
                place[name] = part[name] if part.dtype.names else part
            for bad in np.flatnonzero(place["token"].view("u8") >= self._cfg.vocab_size):
                which = f"token {place['token'][bad]} at position {source.skip + at + bad}"
                remedy = "check it, the model's vocabulary" + " and --token-dtype" * source.bare
                raise UsageError(f"{source.path}: {which} is out of range; {remedy}")
            done += len(part)
        if self.end_of_text is not None and "first" not in self.marks:
            entries["first"][1:] = entries["token"][:-1] == self.end_of_text
        return entries

    @functools.cached_property
    def windows(self) -> Sequence[int]:
        """Where each begins. Unless tools.prepare has packed the conversations, that is done here:
        a window takes as many whole ones as fit, and only one that is too long for any is cut."""
        n, firsts, windows = self._cfg.seq_len, list[int](), [-self._cfg.seq_len]
        if not self.packs_itself:
            return range(0, self.length - n, n)
        for at in range(0, self.length, 1 << 20):
            firsts += (at + np.flatnonzero(self.read(at, 1 << 20)["first"])).tolist()
        edges = [*firsts, self.length]
        for start, stop in itertools.pairwise(edges):
            windows += [start] * (stop > windows[-1] + n)
        self.n_cut = check_cuts(self.sources[0].path, np.diff(edges), n)
        return windows[1:]

    def window(self, number: int) -> np.ndarray:
        """Its T + 1 entries, in which padding has the token -1."""
        n, start, row = self._cfg.seq_len, self.windows[number], padding(self._cfg.seq_len + 1)
        stop = [*self.windows[number + 1 : number + 2], self.length][0]
        count = min(n, stop - start) if self.packs_itself else n + 1
        row[:count] = self.read(start, count)
        if self.sources[0].seq_len:  # tools.prepare pads with an unscored end of turn
            count = np.flatnonzero((row[:n] != row[n - 1]) | row["scored"][:n]).max(initial=0) + 1
            if count < n - 1 or row["token"][n - 1] == self.sources[0].tokenizer.end_of_text:
                row["token"][count:] = -1
        return row

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of the tokens and their marks, and not of the paths. Above 16 M tokens, token
        files are sampled at 256 places, so that start-up is as quick for a terabyte, and the
        checksums that tools.prepare recorded stand in for the rest."""
        is_text = self.sources[0].tokenizer is BYTES
        brief = self._rules == "brief" and self.length > 1 << 14 and not is_text
        (block, places), checksum = (1 << 10, 16) if brief else (1 << 16, 256), 0
        starts: Sequence[int] = range(0, self.length, block)
        if len(starts) > places and not is_text:
            starts = [(self.length - block) * i // (places - 1) for i in range(places)]
            checksum = 0 if self._rules else sum(x.checksum for x in self.sources) % 2**32
        for entries in (self.read(start, block) for start in starts):
            for column in entries["token"].astype("<u4"), *(entries[name] for name in self.marks):
                checksum = zlib.crc32(column.tobytes(), checksum)
        kind = " with marks" * bool(self.marks) + " in brief" * brief
        return f"{self.length} tokens{kind}{' to pack' * self.packs_itself}, crc32 {checksum:08x}"


def padding(*shape: int) -> np.ndarray:
    return np.full(shape, np.array((-1, False, False), token_files.marked("i8")))


def check_cuts(path: Path, lengths: np.ndarray, seq_len: int) -> int:
    """How many conversations of these lengths are cut. More than a tenth of them is refused."""
    if 10 * (n_cut := int((lengths > seq_len).sum())) > len(lengths):
        problem = f"{n_cut:,} of {len(lengths):,} conversations in {path} are over {seq_len} tokens"
        raise UsageError(f"{problem}, and would be cut: use --seq-len {lengths.max()}")
    return n_cut
