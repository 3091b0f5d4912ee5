"""Which window of which corpus a sample is, as a function of the sample's number."""

import bisect
import itertools
import math
from fractions import Fraction

import numpy as np

from checkpoint import Json, Manifest
from model import hash32
from support.corpus import Corpus, recorded_corpora
from support.older_runs import length_in


def shuffled(samples: np.ndarray, n_windows: int | np.ndarray, seed: int) -> np.ndarray:
    """The window for each sample number. Each epoch is a permutation that is never written out: a
    Feistel network permutes the cells of a square, and a number that lands in one of its few spare
    cells goes through again. `n_windows` may differ from sample to sample."""
    sizes = np.broadcast_to(n_windows, samples.shape)
    sides = np.array([math.isqrt(size - 1) + 1 for size in sizes.tolist()], np.int64)  # rounded up
    epochs, windows = np.divmod(samples, sizes)
    # The network has four rounds, and each epoch has its own key for each round.
    keys = hash32(seed, epochs, np.arange(4)[:, None])  # (rounds, samples)
    pending = np.arange(len(samples))
    while len(pending):
        side = sides[pending]
        row, column = np.divmod(windows[pending], side)
        for key in keys[:, pending]:  # each round can be undone, so no two numbers ever meet
            mixed = (row + hash32(key ^ column)) % side
            row, column = column, mixed
        windows[pending] = row * side + column
        pending = pending[windows[pending] >= sizes[pending]]
    return windows


class Dealer:
    """Deals samples out to sources. It splits the sources into two halves by weight, and gives the
    first half its rounded share of any number of samples; then it does the same within each half.
    So no source is ever more than a few samples off its share, and nothing has to be counted."""

    def __init__(self, shares: list[Fraction]) -> None:
        unit = math.lcm(*(share.denominator for share in shares))
        # The shares as whole numbers, end to end: 1/2, 1/3 and 1/6 give the edges 0, 3, 5 and 6.
        self._edges = [0, *itertools.accumulate(int(share * unit) for share in shares)]

    def deal(self, n: int) -> tuple[int, int]:
        """The source of sample n, and how many samples before n went to that source."""
        low, high = 0, len(self._edges) - 1
        while high - low > 1:  # n counts only the samples of the sources in range(low, high)
            middle, weight, total = self._halve(low, high)
            before = _rounded_share(n, weight, total)
            if _rounded_share(n + 1, weight, total) > before:  # this sample adds to the first half
                high, n = middle, before
            else:
                low, n = middle, n - before
        return low, n

    def count(self, n: int, source: int) -> int:
        """How many of the first n samples go to this source."""
        low, high = 0, len(self._edges) - 1
        while high - low > 1:
            middle, weight, total = self._halve(low, high)
            in_first_half = _rounded_share(n, weight, total)
            if source < middle:
                high, n = middle, in_first_half
            else:
                low, n = middle, n - in_first_half
        return n

    def _halve(self, low: int, high: int) -> tuple[int, int, int]:
        """Divide the sources in range(low, high). Returns the source that begins the second half,
        the weight of the first half, and the weight of both."""
        edges = self._edges
        total = edges[high] - edges[low]
        halfway = edges[low] + total // 2
        # Take the first edge at or past halfway, but leave each half at least one source.
        middle = bisect.bisect_left(edges, halfway, lo=low + 1, hi=high - 1)
        return middle, edges[middle] - edges[low], total


def _rounded_share(n: int, weight: int, total: int) -> int:
    """n * weight / total, rounded to the nearest integer. Sources without any weight get 0."""
    return (2 * n * weight + total) // (2 * total or 1)


class Order:
    """The order of a run that is new, or that goes on from the checkpoint of `manifest`.

    A stage is a stretch of a run with one mixture and one --seq-len. A branch that changes either
    begins a new one. Its manifests then have "stage": the number of its first sample, and for each
    source that has ever been read (by fingerprint) the windows read before, and how many it had.
    """

    def __init__(self, corpora: list[Corpus], seq_len: int, manifest: Manifest | None) -> None:
        self._dealer = Dealer([corpus.share for corpus in corpora])
        self._sizes = np.array([len(corpus.train.windows) for corpus in corpora])
        self.stage = _stage_after(manifest, corpora, seq_len) if manifest else {}
        self._first = self.stage.get("first_sample", 0)
        read = self.stage.get("read", {})  # {fingerprint: [windows read, windows in an epoch]}
        self._before = np.array([read.get(x.train.fingerprint, [0])[0] for x in corpora])

    def locate(self, samples: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's source, and its window in that source."""
        dealt = [self._dealer.deal(sample - self._first) for sample in samples.tolist()]
        sources, counts = np.array(dealt, np.int64).reshape(-1, 2).T
        return sources, shuffled(self._before[sources] + counts, self._sizes[sources], seed)

    def epochs(self, source: int, samples: int) -> Fraction:
        """How often the source has been passed over, once the run has had so many samples."""
        in_this_stage = self._dealer.count(max(0, samples - self._first), source)
        return Fraction(int(self._before[source]) + in_this_stage, int(self._sizes[source]))


def _stage_after(manifest: Manifest, corpora: list[Corpus], seq_len: int) -> Json:
    """The manifest's own stage, or a new one if the mixture or the length has changed."""
    stage = manifest.get("stage", {})
    old = list(recorded_corpora(manifest).values())
    new = [(corpus.train.fingerprint, corpus.share) for corpus in corpora]
    old_seq_len = manifest["config"]["seq_len"]
    if old == new and old_seq_len == seq_len:
        return stage

    # Add what each source gave in the stage that ends now to what it had given before.
    now = manifest["state"]["consumed_train_samples"]
    dealer = Dealer([share for _, share in old])
    earlier = stage.get("read", {})
    read = dict(earlier)
    for number, (fingerprint, _) in enumerate(old):
        in_last_stage = dealer.count(now - stage.get("first_sample", 0), number)
        count = earlier.get(fingerprint, [0])[0] + in_last_stage
        if "splits" in manifest:
            length = manifest["splits"][fingerprint]["length"]
        else:
            length = length_in(fingerprint)
        # The second number is the windows in an epoch. A window needs seq_len + 1 tokens, and
        # shares the last with the next window.
        read[fingerprint] = [count, max(1, (length - 1) // old_seq_len)]

    # Another --seq-len cuts a source into other windows. Rescale the count of windows read, so that
    # the source keeps its number of epochs.
    for corpus in corpora:
        if corpus.train.fingerprint in read:
            count, old_size = read[corpus.train.fingerprint]
            size = max(1, (corpus.train.length - 1) // seq_len)
            read[corpus.train.fingerprint] = [count * size // old_size, size]
    return {"first_sample": now, "read": read}
