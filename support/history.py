"""What a run and its ancestors trained on and held out, so that no loss is of trained tokens.

Every checkpoint carries this. A file is known by its content, wherever it is and whatever its name.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from checkpoint import CheckpointError, Manifest
from model import hash32
from support.corpus import Corpus, CorpusFiles, named_paths
from support.errors import UsageError
from support.manifests import newest_manifest, old_config, origin_of
from support.token_files import Source, is_tokens

PASSAGE = 256  # tokens
# A passage's hash is the sum of its tokens, each times one of these fixed 24-bit numbers.
_WEIGHTS = hash32(np.arange(PASSAGE)) >> 8
_PASSAGES_OF_A_CORPUS = 256


def passage_hashes(tokens: np.ndarray) -> np.ndarray:
    """A hash of the PASSAGE tokens from each position on. `tokens` must be at least that long."""
    return np.correlate(tokens, _WEIGHTS, "valid")


def _sample_passages(source: Source, corpus_length: int) -> list[int]:
    """The hashes of some passages that lie evenly within a file."""
    # A file gets its share of the corpus's passages, or as many as it has room for.
    wanted = max(2, _PASSAGES_OF_A_CORPUS * source.length // corpus_length)
    count = min(wanted, source.length // PASSAGE - 1)
    starts = [source.length * (number + 1) // (count + 1) for number in range(count)]
    if count > 0 and is_tokens(source.path):  # prepared again, these may fall into validation
        starts += [source.length - 2 * PASSAGE, source.length - PASSAGE]
    return [int(passage_hashes(source.tokens(start, PASSAGE))[0]) for start in starts]


class History(NamedTuple):
    """The files that a run and its ancestors used. A file's key is its `Source.identity`."""

    trained: dict[str, int]  # each file that was read, and how many of its first tokens trained
    held_out: list[str]  # the files that validated, as a whole or with their ends
    passages: dict[str, list[int]]  # of what was trained on: they find it within other files
    lost: list[str]  # paths that runs of older formats read, and whose content is not known

    def after(self, corpora: Sequence[Corpus]) -> "History":
        """This history, with what a run on these corpora trains on and holds out."""
        trained = dict(self.trained)
        passages = dict(self.passages)
        held_out = set(self.held_out)
        for corpus in corpora:
            # Packed data trains on one token more than it keeps from validation, unscored.
            cuts = {source.path: source.skip for source in corpus.val.sources if source.skip}
            for source in corpus.sources:
                trained.setdefault(source.identity, 0)
            held_out.update(source.identity for source in corpus.val.sources if source.length)
            for source in corpus.train.sources:
                count = cuts.get(source.path, source.length)
                if corpus.share and count > trained[source.identity]:
                    trained[source.identity] = count
                    passages[source.identity] = _sample_passages(source, corpus.train.length)
        return History(trained, sorted(held_out), passages, self.lost)

    def untrained(self, source: Source) -> Source:
        """What is left of these tokens without those that were trained on."""
        stop = source.skip + source.length
        skip = min(stop, max(source.skip, self.trained.get(source.identity, 0)))
        return source._replace(skip=skip, length=stop - skip)


def history_of(manifest: Manifest, paths: Sequence[str | None] = ()) -> History:
    """A checkpoint's history. Formats 1 to 4 have none, so it is worked out from their data. That
    is looked for where it was then, and at `paths`."""
    if "history" in manifest:
        return History(**manifest["history"])
    history = History({}, [], {}, [])
    for ancestor in _lineage(manifest):
        cfg = old_config(ancestor)
        own = [path for path, _ in named_paths(cfg).values()]
        for path in dict.fromkeys([*own, *paths]):
            found = None
            with contextlib.suppress(UsageError, OSError):
                found = CorpusFiles(cfg, path).open_as_before(ancestor)
            if found:
                history = history.after([found[0]])
            elif path and path in own:
                history.lost.append(path)
    return history


def _lineage(manifest: Manifest) -> Iterator[Manifest]:
    """This manifest and those of its ancestors that are still there, if they read any data."""
    waiting = [manifest]
    visited = set()
    while waiting:
        ancestor = waiting.pop()
        if not ancestor.get("data"):  # an imported model, or a run that is gone
            continue
        yield ancestor
        for flag in "branch_from", "init_from":
            path = origin_of(ancestor).get(flag, {}).get("path")
            if path and path not in visited:
                visited.add(path)
                with contextlib.suppress(CheckpointError, OSError):
                    waiting.append(newest_manifest(path))
