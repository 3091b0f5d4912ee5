"""Join the ranks' records of a step: which calls belong together, and who waited for whom."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from parallel import Phase
from tools._common.collectives import Op
from tools.trace._recorder import Span, Step

PASSES = ("F", "B", "W", *Phase)


class Rank(NamedTuple):
    """What each rank sends to rank 0."""

    place: str  # in the mesh
    step: Step
    memory: list[int]  # the peak up to each mark of a step like this one, from the mark before


@dataclass
class Call:
    """One rank's part in a collective, or in a send and its receive."""

    rank: int
    op: Op
    start: float
    stop: float = 0.0  # when its wait was over; the data may have come sooner
    waited: float = 0.0
    party: list["Call"] = field(default_factory=list, repr=False)  # all the parts, this one too
    number: int = 0  # of the party

    @property
    def last(self) -> "Call":
        return max(self.party, key=lambda call: call.start)

    @property
    def bytes_sent(self) -> float:
        return sum(self.op.bytes_to(self.rank).values())


class Traffic(NamedTuple):
    """On one axis."""

    calls: float  # of the mean rank
    waited: float  # its seconds
    bytes: int  # that all ranks send


class _Delay(NamedTuple):
    start: float
    stop: float
    by: int  # the rank that had not come to the call yet


class Timeline:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.ranks = ranks
        self.start = min(rank.step.marks[0] for rank in ranks)
        self.stop = max(rank.step.marks[-1] for rank in ranks)
        self.calls = [_calls_of(number, rank.step) for number, rank in enumerate(ranks)]
        _join(self.calls)
        self._delays = [list(self._delays_of(rank)) for rank in range(len(ranks))]
        # For each rank, the seconds that the others waited for it, added up.
        self.waited_for = [0.0] * len(ranks)
        for rank, delays in enumerate(self._delays):
            for delay in delays:
                self._blame(delay, {rank})

    def spans(self, rank: int, *kinds: str) -> list[Span]:
        return [span for span in self.ranks[rank].step.spans if span.kind in kinds]

    def waiting_share(self, rank: int) -> float:
        marks = self.ranks[rank].step.marks
        return sum(call.waited for call in self.calls[rank]) / (marks[-1] - marks[0])

    def by_axis(self) -> dict[str, Traffic]:
        calls_on: dict[str, list[Call]] = defaultdict(list)
        for call in itertools.chain(*self.calls):
            calls_on[call.op.axis].append(call)
        return {
            axis: Traffic(
                calls=len(calls) / len(self.ranks),
                waited=sum(call.waited for call in calls) / len(self.ranks),
                bytes=round(sum(call.bytes_sent for call in calls)),
            )
            for axis, calls in sorted(calls_on.items())
        }

    def memory_curve(self, rank: int) -> list[tuple[float, int]]:
        """(from when, bytes). Empty if the counted step took another course than this one."""
        _, step, memory = self.ranks[rank]
        if len(memory) != len(step.marks):
            return []
        return list(zip(step.marks, memory[1:], strict=False))

    def _delays_of(self, rank: int) -> Iterator[_Delay]:
        """A wait is a peer's doing until the last peer has come. The rest of it is the transfer."""
        for span in self.spans(rank, "wait"):
            last = self.calls[rank][span.call].last
            if last.rank != rank and last.start > span.start:
                yield _Delay(span.start, min(span.stop, last.start), last.rank)

    def _blame(self, delay: _Delay, waiting: set[int]) -> None:
        """While the late rank was itself waiting for a third, the delay is that one's."""
        theirs = self._delays[delay.by]
        own = delay.stop - delay.start
        first = bisect.bisect(theirs, delay.start, key=lambda earlier: earlier.stop)
        after = bisect.bisect(theirs, delay.stop, key=lambda earlier: earlier.start)
        for cause in theirs[first:after]:
            if cause.by not in waiting:  # a circle, which only a clock's error can make
                part = _Delay(max(delay.start, cause.start), min(delay.stop, cause.stop), cause.by)
                self._blame(part, waiting | {delay.by})
                own -= part.stop - part.start
        self.waited_for[delay.by] += max(own, 0.0)


def _calls_of(rank: int, step: Step) -> list[Call]:
    calls: list[Call] = []
    for span in step.spans:
        if span.call < 0:
            continue
        if span.call == len(calls):  # its first span
            calls.append(Call(rank, step.ops[span.call], span.start))
        call = calls[span.call]
        call.stop = span.stop
        if span.kind == "wait":
            call.waited += span.stop - span.start
    return calls


def _join(calls: list[list[Call]]) -> None:
    """Tell each call the other ranks' parts of it."""
    parties: dict[tuple, list[Call]] = defaultdict(list)
    for its_calls in calls:
        seen: Counter[tuple] = Counter()
        for call in its_calls:
            channel = call.op.channel(call.rank)
            seen[channel] += 1
            parties[channel, seen[channel]].append(call)
    for number, party in enumerate(parties.values()):
        for call in party:
            call.party, call.number = party, number
