"""One source of data, such as a folder, opened and divided into training and validation tokens."""

import contextlib
import functools
import os
import re
import sysconfig
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from checkpoint import Manifest
from support.config import Config, mix_entries
from support.data_files import find_files, names_within
from support.errors import UsageError
from support.older_runs import uses_in_release_1, uses_in_release_2
from support.splits import Files, Uses, choose_files, describe_split, uses_of
from support.text_files import open_text
from support.token_files import USE_PREPARE, Source, is_tokens, open_tokens
from support.windows import Tokens


class Split(NamedTuple):
    """How a corpus is divided. A manifest records it, so that no later rule can move it."""

    # These names are keys in manifests, so they must stay as they are.
    roles: Uses  # of the corpus's files
    val_roles: Uses  # of those of --val-data
    lengths: list[int] = []  # without validation files: each file's tokens,
    cuts: list[int] = []  # and where its held-out end begins
    as_one_text: bool = False  # see `Tokens`
    brief: bool = False


UNDECIDED = Split({}, {})


class Corpus(NamedTuple):
    name: str  # empty without --mix
    share: Fraction  # of the sequences
    train: Tokens
    val: Tokens
    notes: tuple[str, ...] = ()  # for the opening lines: which files went where

    @property
    def sources(self) -> list[Source]:
        return self.train.sources + self.val.sources

    @property
    def val_fingerprint(self) -> str:
        return self.val.fingerprint + (", spread" if self.val.is_spread else "")

    @property
    def fingerprints(self) -> dict[str, str]:
        """All that a resume must find unchanged."""
        own = {"train": self.train.fingerprint, "val": self.val_fingerprint}
        if not self.name:
            return own
        own["share"] = str(self.share)
        return {f"{self.name}/{key}": value for key, value in own.items()}


def recorded_corpora(manifest: Manifest) -> dict[str, tuple[str, Fraction]]:
    """Each corpus's training fingerprint and its share, by name. This reads back what
    `Corpus.fingerprints` wrote."""
    data = manifest.get("data", {})
    corpora = {}
    for key, fingerprint in data.items():
        name, _, what = key.rpartition("/")
        if what == "train":
            corpora[name] = fingerprint, Fraction(data.get(f"{name}/share", 1))
    return corpora


def named_paths(cfg: Config) -> dict[str, tuple[str | None, Fraction]]:
    """Each corpus's path and share, by name. The path None stands for Python's own source."""
    if not cfg.mix:
        return {"": (cfg.data, Fraction(1))}
    mix = {}
    for entry in mix_entries(cfg.mix):
        path, _, weight = map(str.strip, entry.rpartition("="))
        # A weight is a number without a sign, such as 70, 0.7, .7 or 7e-1.
        if not path or not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", weight):
            raise UsageError(f"--mix has {entry}, with no weight: write it as prose=70,code=30")
        name = os.path.basename(os.path.abspath(path))
        if name in mix:
            raise UsageError(f"--mix has two sources named {name}: rename one, or link to it")
        mix[name] = os.path.expanduser(path), Fraction(weight)
    total = sum(weight for _, weight in mix.values())
    if not total:
        raise UsageError("--mix has no weight above 0: write it as prose=70,code=30")
    return {name: (path, weight / total) for name, (path, weight) in mix.items()}


def open_files(files: list[Path], token_dtype: str | None) -> list[Source]:
    texts = [file for file in files if not is_tokens(file)]
    if sum(file.stat().st_size for file in texts) > 256 << 20:  # every rank holds all of it
        raise UsageError(f"{files[0]}: the text is over 256 MiB, so {USE_PREPARE}")
    if token_dtype and texts == files:
        raise UsageError(f"--token-dtype is not for {files[0]}: name it .bin if it holds tokens")
    return [open_tokens(x, token_dtype) if is_tokens(x) else open_text(x) for x in files]


def _hold_out_ends(sources: list[Source], split: Split) -> tuple[list[Source], list[Source], Split]:
    """The training and the validation part of each file, and the split with its cuts. Each file
    gives its last 10%, unless the files are one stream, which then gives its last 10%."""
    window = sources[0].seq_len or 1  # packed data is cut between two windows
    is_unpacked_chat = bool(sources[0].marks) and window == 1
    is_one_stream = split.as_one_text or len(sources) == 1 or is_unpacked_chat
    lengths = [source.length for source in sources]
    if lengths != split.lengths:  # no cuts are recorded for these files
        cuts = []
        # `left` is how many training tokens remain, from this file on. In one stream, only one file
        # has the cut inside it. The earlier files get a cut beyond their end, and the later files
        # get one below 0.
        left = sum(lengths) * 9 // 10 // window * window
        for length in lengths:
            cuts.append(left if is_one_stream else length * 9 // 10 // window * window)
            left -= length
        split = split._replace(lengths=lengths, cuts=cuts)

    # The last packed window of training needs one token more, which validation begins with.
    shared = int(is_one_stream and window > 1)
    train, val = [], []
    for source, cut in zip(sources, split.cuts, strict=True):
        skip = min(max(0, cut), source.length)
        train.append(source._replace(length=min(max(0, cut + shared), source.length)))
        val.append(source._replace(skip=skip, length=source.length - skip))
    return train, val, split


class CorpusFiles:
    """The files of one corpus and of --val-data. They may be split in several ways."""

    def __init__(self, cfg: Config, path: str | None) -> None:
        self._cfg = cfg
        self._is_default = path is None
        self._everything: list[Path] = []
        if path:
            self._names = self._list(Path(path))
        else:
            library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
            # Names decide the splits, and an empty name holds no file out.
            self._names = dict.fromkeys(library, "")
        self._val_names = self._list(Path(cfg.val_data)) if cfg.val_data else {}
        # Trying several splits opens the same files again and again, so the result is kept.
        self._open_files = functools.cache(lambda *files: open_files([*files], cfg.token_dtype))

    def _list(self, path: Path) -> dict[Path, str]:
        """The data files of `path` with their names. All its files are added to `_everything`."""
        files, everything = find_files(path, Path(self._cfg.out_dir), tokens=True)
        self._everything += everything
        return names_within(path, files)

    def open(self, split: Split = UNDECIDED) -> tuple[Corpus, Split]:
        """The corpus, which has no name yet, and all of its split. Today's rule decides whatever
        `split` does not say of these files."""
        data = _with_uses(self._names, split.roles)
        val_data = _with_uses(self._val_names, split.val_roles)
        split = split._replace(roles=data.uses, val_roles=val_data.uses)
        train_files, val_files = choose_files(data, val_data)
        notes = describe_split(train_files, val_files, self._everything)
        if self._is_default:
            split = split._replace(as_one_text=True)
            notes = []

        sources = self._open_files(*train_files, *val_files)
        train = sources[: len(train_files)]
        val = sources[len(train_files) :]
        if not val:
            train, val, split = _hold_out_ends(train, split)
        how = self._cfg.seq_len, split.as_one_text, split.brief
        corpus = Corpus("", Fraction(1), Tokens(train, *how), Tokens(val, *how), tuple(notes))
        return corpus, split

    def open_as_before(self, manifest: Manifest, name: str = "") -> tuple[Corpus, Split] | None:
        """The corpus as the run of `manifest` read it, or None if neither that run nor its trunk
        did. Splits are tried until both fingerprints are among the manifest's. Failing that, the
        first split with the same training tokens is taken."""
        known = {*manifest.get("data", {}).values(), *manifest.get("stage", {}).get("read", [])}
        if not known:
            return None
        same_training = None
        for earlier in self._earlier_splits(manifest, name):
            with contextlib.suppress(UsageError):  # then that is not how it was read
                corpus, split = self.open(earlier)
                if corpus.train.fingerprint not in known:
                    continue
                if corpus.val_fingerprint in known:
                    return corpus, split
                same_training = same_training or (corpus, split)
        return same_training

    def _earlier_splits(self, manifest: Manifest, name: str) -> Iterator[Split]:
        """The splits that the run may have used. First come those that it recorded, beginning with
        that of the corpus of this name. Then come those that older releases would have made."""
        recorded = manifest.get("splits", {})
        likeliest, _ = recorded_corpora(manifest).get(name, ("", 0))
        # False sorts before True, so the split with the fingerprint `likeliest` comes first.
        for fingerprint in sorted(recorded, key=lambda each: each != likeliest):
            yield Split(**recorded[fingerprint]["split"])
        names = self._names.values()
        val_names = self._val_names.values()
        yield Split(uses_in_release_2(names), uses_in_release_2(val_names))
        first = Split(uses_in_release_1(names), uses_in_release_1(val_names), as_one_text=True)
        yield first
        yield first._replace(brief=True)


def _with_uses(names: dict[Path, str], recorded: Uses) -> Files:
    """The files with their recorded uses, or with today's if the record is of other names."""
    are_the_same = recorded.keys() == set(names.values())
    return Files(names, recorded if are_the_same else uses_of(names.values()))
