"""order."""

import bisect
import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from checkpoint import Manifest
from model import hash32
from support.data import Corpus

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
