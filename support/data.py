"""From a sample's number to its tokens: the splits, their order, and reading ahead."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import sysconfig
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from checkpoint import Manifest
from support import token_files
from support.config import Config, mix_entries
from support.errors import UsageError
from support.splits import find_splits
from support.text_files import open_text
from support.token_files import Source, open_tokens
from support.tokenizer import GPT2, UNKNOWN, Tokenizer
from support.windows import Tokens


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
    vocab_size: int  # --vocab-size, or else the tokenizer's

    def record(self, parent: Manifest) -> Manifest:
        """What a manifest says of the data. `parent` is that of the checkpoint which this launch
        starts from, by a resume, --branch-from or --init-from. It is empty in a new run."""
        return {"data": {key: x for each in self.corpora for key, x in each.fingerprints.items()}}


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
    splits = find_splits(paths[:1], val_path, Path(cfg.out_dir), True, bool(rules))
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
    """The order in which sources are given has no effect."""
    mix = parse_mix(cfg.mix) if cfg.mix else {"": (cfg.data, Fraction(1))}
    corpora = sorted((open_corpus(cfg, x, *mix[x], old or {}) for x in mix), key=lambda x: x.name)

    # The first source gives the tokenizer: chat data if there is any, as it brings its template.
    lists = [corpus.train.sources + corpus.val.sources for corpus in corpora]
    lists.sort(key=lambda s: (not s[0].dtype.names, s[0].tokenizer.about["kind"] == "unknown"))
    tokenizer = choose_tokenizer(cfg, list(itertools.chain(*lists)), models)
    # A model that is given may lack tokens that its data does not use.
    needed = 0 if models and cfg.vocab_size else tokenizer.about.get("size", 0)
    cfg = dataclasses.replace(cfg, vocab_size=cfg.vocab_size or needed)
    for corpus in corpora:
        corpus.train._cfg = corpus.val._cfg = cfg
    if cfg.vocab_size < max(1, needed):
        raise UsageError(f"for the tokens of {lists[0][0].path}, give --vocab-size {needed or 'N'}")

    for _, _, train, val, _ in corpora:
        if not (train.windows and val.windows):
            problem = f"a split of {train.sources[0].path} has {min(train.length, val.length)}"
            raise UsageError(f"{problem} tokens: use more data, or a --seq-len below that")
        if cfg.mask_documents:
            train.end_of_text = val.end_of_text = _end_of_text(train.sources[0], tokenizer)
    packed = cfg.mask_documents or any(x.train.marks for x in corpora)
    return Data(corpora, tokenizer, packed, cfg.vocab_size)
