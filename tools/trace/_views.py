"""Three views of one timeline: text for the terminal, JSON for Perfetto, and an HTML page."""

import bisect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from parallel import Phase
from tools._common.tensor_counter import in_units
from tools.trace._recorder import Span
from tools.trace._timeline import PASSES, Call, Timeline

_Json = dict[str, object]


class About(NamedTuple):
    """The words around a timeline."""

    title: str
    subtitle: str
    flags: str  # that repeat the trace
    notes: list[str]  # what to know before reading it
    ideal: str  # a sentence about the next field, if there is a pipeline
    ideal_idle_share: float


def _name(span: Span) -> str:
    return f"{span.kind}{span.action.micro}" if span.action else span.kind


def _summary(timeline: Timeline, about: About) -> _Json:
    ranks = [
        {
            "place": rank.place,
            "waiting_share": timeline.waiting_share(number),
            "waited_for_ms": 1000 * timeline.waited_for[number],
            "peak_bytes": max(rank.memory),
        }
        for number, rank in enumerate(timeline.ranks)
    ]
    axes = {axis: traffic._asdict() for axis, traffic in timeline.by_axis().items()}
    return about._asdict() | {"ranks": ranks, "axes": axes}


# --- The terminal --------------------------------------------------------------------------------

_FILL = {"F": "-", "B": "=", "W": "~"}
_KEY = "F0-- forward of micro-batch 0   B0== backward   {}U update   +++ other work   ... waiting"


def _span_at(spans: list[Span], moment: float) -> Span | None:
    place = bisect.bisect(spans, moment, key=lambda span: span.start)
    if place > 0 and moment < spans[place - 1].stop:
        return spans[place - 1]
    return None


def _labelled(cells: str, span: Span) -> str:
    """A pass's cells, with its name where it first computes. If that does not fit, its letter."""
    computing = cells.lstrip(".")
    if not computing or span.kind == Phase.DATA:
        return cells
    label = _name(span)
    if span.kind == Phase.UPDATE or len(label) > len(computing):
        label = label[0].upper()
    return cells.removesuffix(computing) + label + computing[len(label) :]


def _strip(timeline: Timeline, rank: int, width: int) -> str:
    """Each character shows the moment at its middle."""
    passes = timeline.spans(rank, *PASSES)
    waits = timeline.spans(rank, "wait")
    marks = timeline.ranks[rank].step.marks

    def cell(moment: float, span: Span | None) -> str:
        if _span_at(waits, moment):
            return "."
        if span:
            return _FILL.get(span.kind, "+")
        return "+" if marks[0] <= moment < marks[-1] else " "

    seconds = (timeline.stop - timeline.start) / width
    moments = [timeline.start + seconds * (column + 0.5) for column in range(width)]
    strip = ""
    for span, its_moments in itertools.groupby(moments, lambda moment: _span_at(passes, moment)):
        cells = "".join(cell(moment, span) for moment in its_moments)
        strip += _labelled(cells, span) if span else cells
    return strip


def as_text(timeline: Timeline, about: About, columns: int) -> str:
    width = max(columns - 6, 40)
    lines = [about.title, about.subtitle, *about.notes, ""]
    for number in range(len(timeline.ranks)):
        lines.append(f"{number:4} {_strip(timeline, number, width)}".rstrip())
    lines.append(f"     0{1000 * (timeline.stop - timeline.start):>{width - 4}.1f} ms")
    key = _KEY.format("W0~~ weight gradients   " if timeline.spans(0, "W") else "")
    lines += [f"     {key}", ""]

    lines.append("rank  computing  waiting  others wait for it  peak tensors")
    for number, rank in enumerate(timeline.ranks):
        waiting = timeline.waiting_share(number)
        waited_for = 1000 * timeline.waited_for[number]
        row = f"{number:4}{1 - waiting:11.0%}{waiting:9.0%}{waited_for:17.1f} ms"
        lines.append(f"{row}{in_units(max(rank.memory)):>14}  {rank.place}".rstrip())
    if axes := timeline.by_axis():
        lines += ["", "axis   all ranks send  a rank's calls  a rank waits"]
    for axis, (calls, waited, sent) in axes.items():
        lines.append(f"{axis:7}{in_units(sent):>14}{calls:16.3g}{1000 * waited:11.1f} ms")
    lines.append("")
    if about.ideal:
        lines.append(about.ideal)
    return "\n".join(lines)


# --- Chrome's trace format, which Perfetto reads -------------------------------------------------


def _details(call: Call) -> _Json:
    op = call.op
    return {
        "axis": op.axis,
        "peers": [other.rank for other in call.party if other is not call],
        "bytes": sum(op.receives.values()) if op.kind == "recv" else call.bytes_sent,
        "dtype": op.dtype.removeprefix("torch."),
        "last_to_come": call.last.rank,
        "where": op.where,
    }


def _microseconds(timeline: Timeline, moment: float) -> int:
    """An integer, since with fractions rounding could make a span stick out of its parent."""
    return round((moment - timeline.start) * 1e6)


def _events_of(timeline: Timeline, rank: int) -> Iterator[_Json]:
    def event(phase: str, category: str, name: str, moment: float, **more: object) -> _Json:
        ts = _microseconds(timeline, moment)
        return dict(ph=phase, cat=category, name=name, pid=rank, tid=rank, ts=ts, **more)

    place, step, _ = timeline.ranks[rank]
    name = f"rank {rank}: {place}" if place else f"rank {rank}"
    yield event("M", "", "process_name", timeline.start, args={"name": name})
    yield event("M", "", "process_sort_index", timeline.start, args={"sort_index": rank})
    for span in sorted(step.spans, key=lambda span: span.start):
        length = _microseconds(timeline, span.stop) - _microseconds(timeline, span.start)
        if span.kind in PASSES:
            args = span.action._asdict() if span.action else {}
            yield event("X", "pass", _name(span), span.start, dur=length, args=args)
        elif span.kind == "layer":
            yield event("X", "layer", span.layer, span.start, dur=length)
        else:
            call = timeline.calls[rank][span.call]
            name = f"{span.kind} {call.op.meaning}"
            yield event("X", span.kind, name, span.start, dur=length, args=_details(call))
            # Perfetto draws an arrow from the span that is open at "s" to the next span that
            # begins after "f", which is the pass. It would reverse an arrow to the wait, because
            # the wait may have begun before the send.
            if span.kind == "start" and call.op.kind == "send":
                yield event("s", "message", "send", span.start, id=call.number)
            elif span.kind == "wait" and call.op.kind == "recv":
                just_before = max(span.start, span.stop - 2e-6)
                yield event("f", "message", "send", just_before, id=call.number)
    for call in timeline.calls[rank]:
        name = f"{call.op.axis} {call.op.meaning}"
        key = {"local": hex(call.number)}
        yield event("b", "call", name, call.start, id2=key, args=_details(call))
        yield event("e", "call", name, call.stop, id2=key)
    for moment, size in timeline.memory_curve(rank):
        yield event("C", "memory", "tensors", moment, args={"bytes": size})


def as_json(timeline: Timeline, about: About) -> str:
    events = [event for rank in range(len(timeline.ranks)) for event in _events_of(timeline, rank)]
    summary = _summary(timeline, about)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": summary})


# --- The page ------------------------------------------------------------------------------------


def _lane(timeline: Timeline, rank: int) -> _Json:
    def during(start: float, stop: float, **more: object) -> _Json:
        return dict(
            start=_microseconds(timeline, start), stop=_microseconds(timeline, stop), **more
        )

    def spans(*kinds: str) -> list[_Json]:
        found = []
        for span in timeline.spans(rank, *kinds):
            about = span.action._asdict() if span.action else {"kind": span.kind}
            found.append(during(span.start, span.stop, name=span.layer, call=span.call, **about))
        return found

    calls = [
        during(call.start, call.stop, name=call.op.meaning, party=call.number, **_details(call))
        for call in timeline.calls[rank]
    ]
    curve = timeline.memory_curve(rank)
    marks = timeline.ranks[rank].step.marks
    return during(
        marks[0],
        marks[-1],
        passes=spans(*PASSES),
        layers=spans("layer"),
        waits=spans("wait"),
        calls=calls,
        memory=[(_microseconds(timeline, moment), size) for moment, size in curve],
    )


def as_page(timeline: Timeline, about: About) -> str:
    lanes = [_lane(timeline, rank) for rank in range(len(timeline.ranks))]
    data = json.dumps(_summary(timeline, about) | {"lanes": lanes}, separators=(",", ":"))
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return template.replace("__TRACE__", data.replace("<", "\\u003c"))  # no text can open a tag
