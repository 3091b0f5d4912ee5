"""From a sample's number to its tokens: the splits, their order, and reading ahead."""

import bisect
import contextlib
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
from support import UsageError, on_every_rank, token_files
from support.config import Config, mix_entries
from support.token_files import BYTES, GPT2, UNKNOWN, Source, Tokenizer, open_text, open_tokens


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


class Corpus(NamedTuple):
    """One source of data."""

    name: str  # empty without --mix
    share: Fraction  # of the sequences
    train: Tokens
    val: Tokens
    notes: Sequence[str] = ()  # for the opening lines: which files went where

    @property
    def fingerprints(self) -> dict[str, str]:
        """All that a resume must find unchanged."""
        own = {"train": self.train.fingerprint}
        own["val"] = self.val.fingerprint + ", spread" * self.val.is_spread
        own |= {"share": str(self.share)} if self.name else {}
        return {f"{self.name}/{key}".removeprefix("/"): value for key, value in own.items()}


class Data(NamedTuple):
    corpora: list[Corpus]
    tokenizer: Tokenizer
    packed: bool  # whether a window has documents that are kept apart, as conversations are


def parse_mix(text: str) -> dict[str, tuple[str | None, Fraction]]:
    """Each source's path and share, by name."""
    sources: dict[str, tuple[str | None, Fraction]] = {}
    for entry in mix_entries(text):
        path, _, weight = map(str.strip, entry.rpartition("="))
        if not path or not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", weight):
            raise UsageError(f"--mix has {entry}, with no weight: write it as prose=70,code=30")
        if (name := os.path.basename(os.path.abspath(path))) in sources:
            raise UsageError(f"--mix has two sources named {name}: rename one, or link to it")
        sources[name] = os.path.expanduser(path), Fraction(weight)
    if not (total := sum(weight for _, weight in sources.values())):
        raise UsageError("--mix has no weight above 0: write it as prose=70,code=30")
    return {name: (path, weight / total) for name, (path, weight) in sources.items()}


def open_files(cfg: Config, files: list[Path]) -> list[Source]:
    texts = {file for file in files if not token_files.is_tokens(file)}
    if sum(file.stat().st_size for file in texts) > 256 << 20:  # every rank holds all of it
        raise UsageError(f"{files[0]}: the text is over 256 MiB, so {token_files.USE_PREPARE}")
    if cfg.token_dtype and texts.issuperset(files):
        raise UsageError(f"--token-dtype is not for {files[0]}: name it .bin if it holds tokens")
    return [open_text(f) if f in texts else open_tokens(f, cfg.token_dtype) for f in files]


def choose_tokenizer(cfg: Config, sources: list[Source], models: Tokenizer | None) -> Tokenizer:
    """The files, and the model if it has been trained, must agree on what a token is."""

    def claim(source: Source) -> Tokenizer:  # GPT-2's is only a guess, which flags overrule
        overruled = source.bare if models else (cfg.vocab_size or 50257) < 50257
        return UNKNOWN if source.tokenizer is GPT2 and overruled else source.tokenizer

    named = [source for source in sources if claim(source).about["kind"] != "unknown"]
    models = models if models and models.about["kind"] != "unknown" else None
    for source in named:
        if source.tokenizer.conflicts_with(other := models or named[0].tokenizer):
            problem = f"{source.path} has another tokenizer ({source.tokenizer}) than the run"
            raise UsageError(f"{problem} ({other}): give that one to `python -m tools.prepare`")
    own = Tokenizer.load(claim(sources[0]).about, sources[0].path.parent)
    return models.taught_by(own, chat=bool(sources[0].dtype.names)) if models else own


def _end_of_text(source: Source, tokenizer: Tokenizer) -> int | None:
    """For --mask-documents. Chat data needs none."""
    is_guess = source.bare and tokenizer.conflicts_with(source.tokenizer)
    own = None if is_guess else source.tokenizer.end_of_text
    if (token := tokenizer.end_of_text if own is None else own) is None and not source.dtype.names:
        raise UsageError(f"--mask-documents needs end-of-text in {source.path}: see tools.prepare")
    return token


def _open_corpus(cfg: Config, path: str | None, rules: str) -> tuple[Tokens, Tokens, list[str]]:
    """Without validation files, each file gives its own last 10%. Release 1.0.0 took the last 10%
    of all files together, and so does Python's source, which is one text."""
    paths = [Path(path)] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    val_path, rules = Path(cfg.val_data) if cfg.val_data else None, rules if path else "one text"
    splits = token_files.find_splits(paths[:1], val_path, Path(cfg.out_dir), True, bool(rules))
    files, notes = (splits[0], splits[2]) if path else (paths, [])
    sources = open_files(cfg, files + splits[1])
    train, val, window = sources[: len(files)], sources[len(files) :], sources[0].seq_len or 1
    if not val:  # packed data is cut between two windows, which share a token
        cuts, shared = [source.length * 9 // 10 // window * window for source in train], 0
        if rules or len(train) == 1 or (train[0].dtype.names and window == 1):
            *starts, total = itertools.accumulate([0, *(source.length for source in train)])
            cuts, shared = [total * 9 // 10 // window * window - at for at in starts], window > 1
        for number, (source, cut) in enumerate(zip(sources, cuts, strict=True)):
            skip, stop = (min(max(0, at), source.length) for at in (cut, cut + shared))
            train[number] = source._replace(length=stop)
            val.append(source._replace(skip=skip, length=source.length - skip))
    return Tokens(train, cfg, rules), Tokens(val, cfg, rules), notes


def open_corpus(cfg: Config, name: str, path: Any, share: Fraction, old: Manifest) -> Corpus:
    """A source that the run of the manifest `old` has read keeps its split and its name."""
    opened = functools.cache(lambda rules: Corpus(name, share, *_open_corpus(cfg, path, rules)))
    recorded = old.get("data", {})
    names = {key.removesuffix("/train"): recorded[key] for key in recorded if "/train" in key}
    known = {*recorded.values(), *old.get("stage", {}).get("read", [])}
    for needed, rules in itertools.product((2, 1) if known else (), ("", "full", "brief")):
        with contextlib.suppress(UsageError):
            if known.issuperset([*opened(rules).fingerprints.values()][:needed]):
                was = [x for x in names if names[x] == opened(rules).train.fingerprint]
                free = [x for x in was if cfg.mix and x not in parse_mix(cfg.mix)]
                return opened(rules)._replace(name=free[0] if free and name not in was else name)
    return opened("")


def open_data(cfg: Config, models: Tokenizer | None, old: Manifest | None = None) -> Data:
    """This also fills in `cfg.vocab_size`. The order in which sources are given has no effect."""
    mix = parse_mix(cfg.mix) if cfg.mix else {"": (cfg.data, Fraction(1))}
    corpora = sorted((open_corpus(cfg, x, *mix[x], old or {}) for x in mix), key=lambda x: x.name)

    # The first source gives the tokenizer: chat data if there is any, as it brings its template.
    lists = [corpus.train.sources + corpus.val.sources for corpus in corpora]
    lists.sort(key=lambda s: (not s[0].dtype.names, s[0].tokenizer.about["kind"] == "unknown"))
    tokenizer = choose_tokenizer(cfg, list(itertools.chain(*lists)), models)
    # A model that is given may lack tokens that its data does not use.
    needed = 0 if models and cfg.vocab_size else tokenizer.about.get("size", 0)
    cfg.vocab_size = cfg.vocab_size or needed
    if cfg.vocab_size < max(1, needed):
        raise UsageError(f"for the tokens of {lists[0][0].path}, give --vocab-size {needed or 'N'}")

    for _, _, train, val, _ in corpora:
        if not (train.windows and val.windows):
            problem = f"a split of {train.sources[0].path} has {min(train.length, val.length)}"
            raise UsageError(f"{problem} tokens: use more data, or a --seq-len below that")
        if cfg.mask_documents:
            train.end_of_text = val.end_of_text = _end_of_text(train.sources[0], tokenizer)
    return Data(corpora, tokenizer, cfg.mask_documents or any(x.train.marks for x in corpora))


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
        self._sizes = np.array([len(corpus.train.windows) for corpus in corpora])
        self.stage: dict[str, Any] = manifest.get("stage", {}) if manifest else {}
        self._first, read = self.stage.get("first_sample", 0), dict(self.stage.get("read", {}))
        new = [(corpus.train.fingerprint, corpus.share) for corpus in corpora]
        if manifest:
            data, old_len = manifest["data"], manifest["config"]["seq_len"]
            prefixes = [key.removesuffix("train") for key in data if key.endswith("train")]
            old = [(data[f"{p}train"], Fraction(data.get(f"{p}share", 1))) for p in prefixes]
            if old_len != seq_len or old != new:
                now = manifest["state"]["consumed_train_samples"]
                dealer, earlier = Dealer([share for _, share in old]), read.copy()
                for number, (name, _) in enumerate(old):
                    count = earlier.get(name, [0])[0] + dealer.deal(now - self._first, number)[1]
                    read[name] = [count, max(1, (int(name.split()[0]) - 1) // old_len)]
                for name in read.keys() & dict(new):  # it keeps its number of epochs
                    size = max(1, (int(name.split()[0]) - 1) // seq_len)
                    read[name] = [read[name][0] * size // read[name][1], size]
                self._first, self.stage = now, {"first_sample": now, "read": read}
        self._before = np.array([read.get(name, [0])[0] for name, _ in new])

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
