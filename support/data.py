"""From a sample's number to its tokens: the splits, their order, and reading ahead."""

import bisect
import functools
import itertools
import math
import os
import re
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from checkpoint import Manifest, Ranks
from model import hash32
from support import UsageError, token_files
from support.config import Config
from support.token_files import BYTES, GPT2, UNKNOWN, Source, Tokenizer


class Tokens:
    """Tokens [start, stop) of some files laid end to end. Several threads may read at once."""

    def __init__(self, sources: list[Source], cfg: Config, start: int = 0, stop: int = -1) -> None:
        if packed := next((source for source in sources if source.seq_len), None):
            for source in (source for source in sources if source.seq_len != cfg.seq_len):
                problem = f"is packed for --seq-len {source.seq_len or 'none'}, not {cfg.seq_len}"
                raise UsageError(f"{source.path} {problem}: prepare and train with one length")
            # A window shares its last token with the next, so the last one needs an unscored one.
            sources = [*sources, packed._replace(length=1, content=np.zeros(1, packed.dtype))]
        self._sources, self._cfg, self._start = sources, cfg, start
        self._ends = list(itertools.accumulate(source.length for source in sources))
        self.length = (self._ends[-1] if stop < 0 else stop) - start
        # Chat data has "scored" and "first".
        self.marks = max((source.dtype.names or () for source in sources), key=len)[1:]
        self.end_of_text: int | None = None  # under --mask-documents, what ends a document

    def read(self, start: int, count: int) -> np.ndarray:
        entries, done = np.zeros(count, token_files.marked("i8")), 0
        entries["scored"] = True
        while done < count:
            number = bisect.bisect_right(self._ends, self._start + start + done)
            source, left = self._sources[number], self._ends[number] - self._start - start - done
            part = source.read(source.length - left, min(left, count - done))
            place = entries[done : done + len(part)]
            for name in part.dtype.names or ["token"]:
                place[name] = part[name] if part.dtype.names else part
            for bad in np.flatnonzero(place["token"].view("u8") >= self._cfg.vocab_size):
                which = f"token {place['token'][bad]} at position {source.length - left + bad}"
                remedy = "check it, the model's vocabulary" + " and --token-dtype" * source.bare
                raise UsageError(f"{source.path}: {which} is out of range; {remedy}")
            done += len(part)
        if self.end_of_text is not None and "first" not in self.marks:
            entries["first"][1:] = entries["token"][:-1] == self.end_of_text
        return entries

    def n_windows(self, seq_len: int) -> int:
        return max(0, self.length - 1) // seq_len

    def fingerprint(self, brief: bool = False) -> str:
        """A checksum of the tokens and their marks, and not of the paths. Above 16 M tokens, token
        files are sampled at 256 places, so that start-up is as quick for a terabyte. A mixture has
        many sources, so theirs are `brief`: 16 k tokens, from 16 places."""
        block, places = (1 << 10, 16) if brief else (1 << 16, 256)
        starts: Sequence[int] = range(0, self.length, block)
        if len(starts) > places and self._sources[0].tokenizer is not BYTES:
            starts = [(self.length - block) * i // (places - 1) for i in range(places)]
        elif brief:  # all of it is read anyway
            return self.fingerprint()
        checksum = 0
        for entries in (self.read(start, min(block, self.length - start)) for start in starts):
            for column in entries["token"].astype("<u4"), *(entries[name] for name in self.marks):
                checksum = zlib.crc32(column.tobytes(), checksum)
        kind = " with marks" * bool(self.marks) + " in brief" * brief
        return f"{self.length} tokens{kind}, crc32 {checksum:08x}"


class Corpus(NamedTuple):
    """One source of data."""

    name: str  # empty without --mix
    share: Fraction  # of the sequences
    train: Tokens
    val: Tokens
    fingerprint: str = ""  # of `train`
    notes: Sequence[str] = ()  # for the opening lines: which files went where


class Data(NamedTuple):
    corpora: list[Corpus]
    tokenizer: Tokenizer
    fingerprint: dict[str, str]  # all that a resume must find unchanged

    def sequences(self, splits: Sequence[Tokens | None], windows: Any, n: int) -> "Sequences":
        """One window of n tokens from each split. In place of a split, None gives padding."""
        rows = np.zeros((len(windows), n + 1), token_files.marked("i8"))
        rows["token"] = -1
        for row, tokens, window in zip(rows, splits, windows.tolist(), strict=True):
            row[:] = tokens.read(window * n, n + 1) if tokens else row
        return Sequences.of(rows, any(each.train.marks or each.val.marks for each in self.corpora))


def parse_mix(text: str) -> dict[str, tuple[str | None, Fraction]]:
    """Each source's path and share, by name. The order in which they are given has no effect."""
    sources: dict[str, tuple[str | None, Fraction]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        path, _, weight = map(str.strip, entry.rpartition("="))
        if not path or not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", weight):
            raise UsageError(f"--mix has {entry}, with no weight: write it as prose=70,code=30")
        if (name := os.path.basename(os.path.abspath(path))) in sources:
            raise UsageError(f"--mix has two sources named {name}: rename one, or link to it")
        sources[name] = os.path.expanduser(path), Fraction(weight)
    if not (total := sum(weight for _, weight in sources.values())):
        raise UsageError("--mix has no weight above 0: write it as prose=70,code=30")
    return {name: (path, weight / total) for name, (path, weight) in sorted(sources.items())}


def open_files(cfg: Config, files: list[Path]) -> list[Source]:
    texts = {file for file in files if not token_files.is_tokens(file)}
    if sum(file.stat().st_size for file in texts) > 256 << 20:  # every rank holds all of it
        raise UsageError(f"{files[0]}: the text is over 256 MiB, so {token_files.USE_PREPARE}")
    if cfg.token_dtype and texts.issuperset(files):
        raise UsageError(f"--token-dtype is not for {files[0]}: name it .bin if it holds tokens")
    as_text, as_tokens = token_files.open_text, token_files.open_tokens
    return [as_text(f) if f in texts else as_tokens(f, cfg.token_dtype) for f in files]


def choose_tokenizer(cfg: Config, sources: list[Source], models: Tokenizer | None) -> Tokenizer:
    """The files, and the model if it has been trained, must agree on what a token is."""

    def claim(source: Source) -> Tokenizer:  # GPT-2's is only a guess, which flags overrule
        overruled = source.bare if models else (cfg.vocab_size or 50257) < 50257
        return UNKNOWN if source.tokenizer is GPT2 and overruled else source.tokenizer

    named = [source for source in sources if claim(source).about["kind"] != "unknown"]
    models = models if models and models.about["kind"] != "unknown" else None
    for source in named:
        if source.tokenizer.conflicts_with(other := models or named[0].tokenizer):
            whose = f"{'the model' if models else named[0].path} ({other})"
            problem = f"{source.path} has another tokenizer ({source.tokenizer}) than {whose}"
            raise UsageError(f"{problem}: give that one to `python -m tools.prepare`")
    own = Tokenizer.load(claim(sources[0]).about, sources[0].path.parent)
    return models.taught_by(own, chat=bool(sources[0].dtype.names)) if models else own


def _end_of_text(source: Source, tokenizer: Tokenizer) -> int | None:
    """For --mask-documents. Chat data needs none."""
    is_guess = source.bare and tokenizer.conflicts_with(source.tokenizer)
    own, marks = None if is_guess else source.tokenizer.end_of_text, source.dtype.names or ()
    token = tokenizer.end_of_text if own is None else own
    if "first" not in marks and (token is None or marks):
        raise UsageError(f"--mask-documents needs end-of-text in {source.path}: see tools.prepare")
    return token


def open_data(cfg: Config, models: Tokenizer | None) -> Data:
    """This also fills in `cfg.vocab_size`."""
    mix = parse_mix(cfg.mix) if cfg.mix else {"": (cfg.data, Fraction(1))}
    val_path, found = Path(cfg.val_data) if cfg.val_data else None, {}
    for name, (path, _) in mix.items():
        paths = [Path(path)] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        splits: Any = paths, [], []
        if path or val_path:
            splits = token_files.find_splits(paths, val_path, Path(cfg.out_dir), tokens=True)
        found[name] = open_files(cfg, splits[0] + splits[1]), len(splits[0]), splits[2]

    # The first source gives the tokenizer: chat data if there is any, as it brings its template.
    lists = [sources for sources, _, _ in found.values()]
    lists.sort(key=lambda s: (not s[0].dtype.names, s[0].tokenizer.about["kind"] == "unknown"))
    tokenizer = choose_tokenizer(cfg, list(itertools.chain(*lists)), models)
    # A model that is given may lack tokens that its data does not use.
    needed = 0 if models and cfg.vocab_size else tokenizer.about.get("size", 0)
    cfg.vocab_size = cfg.vocab_size or needed
    if cfg.vocab_size < max(1, needed):
        raise UsageError(f"for the tokens of {lists[0][0].path}, give --vocab-size {needed or 'N'}")

    data = Data([], tokenizer, {})
    for name, (sources, n_train, notes) in found.items():
        if n_train < len(sources):
            train, val = Tokens(sources[:n_train], cfg), Tokens(sources[n_train:], cfg)
        else:  # packed data is cut between two windows, which share a token
            cut = sum(source.length for source in sources) * 9 // 10
            cut, shared = (cut - cut % cfg.seq_len, 1) if sources[0].seq_len else (cut, 0)
            train, val = Tokens(sources, cfg, stop=cut + shared), Tokens(sources, cfg, start=cut)
        if (least := min(train.length, val.length)) <= cfg.seq_len:
            remedy = f"use more data, or a --seq-len below {least}"
            raise UsageError(f"a split of {sources[0].path} has only {least} tokens: {remedy}")
        if cfg.mask_documents:
            train.end_of_text = val.end_of_text = _end_of_text(sources[0], tokenizer)
        if train.marks == ("scored",):
            notes.append("WARNING: these conversations see each other: run tools.prepare again")
        own = {"train": train.fingerprint(bool(name)), "val": val.fingerprint(bool(name))}
        own |= {"share": str(mix[name][1])} if name else {}
        data.fingerprint.update({f"{name}/{key}".removeprefix("/"): own[key] for key in own})
        data.corpora.append(Corpus(name, mix[name][1], train, val, own["train"], notes))
    return data


# --- Which window of which source a sample is, as a function of its number -----------------------


def shuffled(samples: np.ndarray, n_windows: int | np.ndarray, seed: int) -> np.ndarray:
    """The window for each sample number. Each epoch is a permutation that is never written out: a
    Feistel network permutes the cells of a square, and a number that lands in one of its few spare
    cells goes through again. `n_windows` may differ from sample to sample."""
    sizes = np.broadcast_to(n_windows, samples.shape)
    sides = np.array([math.isqrt(size - 1) + 1 for size in sizes.tolist()], np.int64)
    epochs, windows = np.divmod(samples, sizes)
    keys, pending = hash32(seed, epochs, np.arange(4)[:, None]), np.arange(len(samples))
    while len(pending):
        row, column = np.divmod(windows[pending], sides[pending])
        for key in keys[:, pending]:  # each round can be undone, so no two numbers ever meet
            row, column = column, (row + hash32(key ^ column)) % sides[pending]
        windows[pending] = row * sides[pending] + column
        pending = pending[windows[pending] >= sizes[pending]]
    return windows


class Dealer:
    """Deals samples out to sources. It splits the sources into two halves by weight, and gives the
    first half its rounded share of any number of samples; then it does the same within each half.
    So no source is ever more than a few samples off its share, and nothing has to be counted."""

    def __init__(self, shares: list[Fraction]) -> None:
        unit = math.lcm(*(share.denominator for share in shares))
        self._edges = [0, *itertools.accumulate(int(share * unit) for share in shares)]

    def deal(self, n: int, source: int | None = None) -> tuple[int, int]:
        """The source of sample n, or the one given, and how many samples before n went to it."""
        edges, low, high = self._edges, 0, len(self._edges) - 1
        while high - low > 1:
            start, total = edges[low], edges[high] - edges[low]
            middle = bisect.bisect_left(edges, start + total // 2, low + 1, high - 1)
            weight = 2 * (edges[middle] - start)
            before, after = ((k * weight + total) // (2 * total or 1) for k in (n, n + 1))
            is_first = after > before if source is None else source < middle
            low, high, n = (low, middle, before) if is_first else (middle, high, n - before)
        return low, n


class Order:
    """The order of a run that is new, or that goes on from the checkpoint of `manifest`.

    A stage is a stretch of a run with one mixture and one --seq-len. A branch that changes either
    begins a new one. Its manifests then have "stage": the number of its first sample, and for each
    source that has ever been read (by fingerprint) the windows read before, and how many it had.
    """

    def __init__(self, corpora: list[Corpus], seq_len: int, manifest: Manifest | None) -> None:
        self._dealer = Dealer([corpus.share for corpus in corpora])
        self._sizes = np.array([corpus.train.n_windows(seq_len) for corpus in corpora])
        self.stage: dict[str, Any] = manifest.get("stage", {}) if manifest else {}
        self._first, read = self.stage.get("first_sample", 0), dict(self.stage.get("read", {}))
        if manifest:
            data, old_len = manifest["data"], manifest["config"]["seq_len"]
            prefixes = [key.removesuffix("train") for key in data if key.endswith("train")]
            old = [(data[f"{p}train"], Fraction(data.get(f"{p}share", 1))) for p in prefixes]
            if old_len != seq_len or old != [(each.fingerprint, each.share) for each in corpora]:
                now = manifest["state"]["consumed_train_samples"]
                dealer, earlier = Dealer([share for _, share in old]), read.copy()
                for number, (name, _) in enumerate(old):
                    count = earlier.get(name, [0])[0] + dealer.deal(now - self._first, number)[1]
                    read[name] = [count, (int(name.split()[0]) - 1) // old_len]
                for corpus, size in zip(corpora, self._sizes.tolist(), strict=True):
                    # A mixture has brief fingerprints, and a single source has a full one.
                    alike = [name for name in read if int(name.split()[0]) == corpus.train.length]
                    for name in alike:
                        if corpus.train.fingerprint(" in brief" in name) == name:
                            count, old_size = read.pop(name)  # it keeps its number of epochs
                            read[corpus.fingerprint] = [count * size // old_size, size]
                self._first, self.stage = now, {"first_sample": now, "read": read}
        self._before = np.array([read.get(corpus.fingerprint, [0])[0] for corpus in corpora])

    def locate(self, samples: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's source, and its window in that source."""
        dealt = [self._dealer.deal(sample - self._first) for sample in samples.tolist()]
        sources, counts = np.array(dealt, np.int64).reshape(-1, 2).T
        return sources, shuffled(self._before[sources] + counts, self._sizes[sources], seed)

    def epochs(self, source: int, samples: int) -> Fraction:
        """How often the source has been passed over, once the run has had so many samples."""
        count = self._before[source] + self._dealer.deal(max(0, samples - self._first), source)[1]
        return Fraction(int(count), int(self._sizes[source]))


# --- Reading a rank's sequences ------------------------------------------------------------------


class Sequences(NamedTuple):
    windows: torch.Tensor  # (B, T + 1) tokens; a row of -1 is padding
    scored: torch.Tensor  # (B, T): the loss mask
    starts: list[list[int]]  # for each sequence, where documents begin within it
    masked: bool  # whether the data has a loss mask of its own, as chat data does

    @classmethod
    def of(cls, rows: np.ndarray, masked: bool) -> "Sequences":
        """From (B, T + 1) entries of `Tokens.read`."""
        starts = [(np.flatnonzero(row) + 1).tolist() for row in rows["first"][:, 1:-1]]
        windows, scored = rows["token"].copy(), rows["scored"][:, 1:].copy()
        return cls(torch.from_numpy(windows), torch.from_numpy(scored), starts, masked)


class Loader:
    """All ranks make the same calls. If one cannot read its windows, all raise its error."""

    def __init__(self, cfg: Config, data: Data, ranks: Ranks) -> None:
        self._cfg, self._corpora, self._ranks = cfg, data.corpora, ranks
        self._read = functools.partial(data.sequences, n=cfg.seq_len)
        # How many windows an evaluation reads of each source, and of all of them.
        wanted = max(1, cfg.eval_tokens // cfg.seq_len) if cfg.eval_tokens else 2**63
        self.val_windows = [min(wanted, each.val.n_windows(cfg.seq_len)) for each in data.corpora]
        self.n_validation = sum(self.val_windows)
        self._reader = ThreadPoolExecutor(1, "data-reader")
        self.go_on_from(None)

    def go_on_from(self, manifest: Manifest | None) -> None:
        """If a branch has other data than its trunk, each source that stays keeps its place."""
        self.order = Order(self._corpora, self._cfg.seq_len, manifest)
        self._ahead: dict[bytes, Future] = {}  # by the samples that it reads

    def training(self, samples: np.ndarray) -> Sequences:
        """The sequences with these numbers in the run. The next step's are read meanwhile."""

        def start(samples: np.ndarray) -> Future:
            sources, windows = self.order.locate(samples, self._cfg.seed)
            splits = [self._corpora[source].train for source in sources]
            return self._reader.submit(self._read, splits, windows)

        reading = self._ahead.get(samples.tobytes()) or start(samples)
        following = samples + self._cfg.global_batch_size
        self._ahead = {following.tobytes(): start(following)}
        return self._when_all_have_read(reading)

    def validation_batches(self) -> Iterator[tuple[Corpus, int, int]]:
        """The source, the first window and the size of each global batch of an evaluation."""
        size = self._cfg.global_batch_size
        for corpus, stop in zip(self._corpora, self.val_windows, strict=True):
            yield from ((corpus, first, min(size, stop - first)) for first in range(0, stop, size))

    def validation(self, source: Corpus, numbers: np.ndarray, stop: int) -> Sequences:
        """The windows with these numbers. Those from `stop` on are padding."""
        splits = [source.val if number < stop else None for number in numbers]
        return self._when_all_have_read(self._reader.submit(self._read, splits, numbers))

    def _when_all_have_read(self, reading: Future) -> Sequences:
        if any(self._ranks.vote(reading.exception() is not None)):
            raise next(filter(None, self._ranks.together(reading.exception)))
        return reading.result()
