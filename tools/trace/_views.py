"""Three views of one timeline: text for the terminal, JSON for Perfetto, and an HTML page."""

import bisect
import json
from pathlib import Path
from typing import Any

from tools._common.tensor_counter import in_units
from tools.trace._recorder import Span
from tools.trace._timeline import PASSES, Call, Timeline

_FILL = {"F": "-", "B": "=", "W": "~", "data": "+", "update": "+"}
_KEY = "F0-- forward of micro-batch 0   B0== backward   {}U update   +++ other work   ... waiting"


def _label(span: Span) -> str:
    return f"{span.kind}{span.action.micro}" if span.action else span.kind


def summary(timeline: Timeline) -> dict[str, Any]:
    ranks = []
    for number, (place, _, memory) in enumerate(timeline.ranks):
        times = timeline.waiting_share(number), 1000 * timeline.waited_for[number]
        ranks.append({"place": place, "waiting_share": times[0], "waited_for_ms": times[1]})
        ranks[-1]["peak_bytes"] = max(memory)
    return {"ranks": ranks, "axes": timeline.by_axis()}


# --- The terminal --------------------------------------------------------------------------------


def _span_at(spans: list[Span], moment: float) -> Span | None:
    place = bisect.bisect(spans, moment, key=lambda span: span.start)
    return spans[place - 1] if place and moment < spans[place - 1].stop else None


def _strip(timeline: Timeline, rank: int, width: int) -> str:
    """Each character shows the moment at its middle."""
    passes, waits = timeline.spans(rank, *PASSES), timeline.spans(rank, "wait")
    marks, cells = timeline.ranks[rank].step.marks, []
    named, unwritten = None, ""
    for column in range(width):
        moment = timeline.start + (timeline.stop - timeline.start) * (column + 0.5) / width
        span = _span_at(passes, moment)
        if unwritten and span is named:  # a short wait does not tear a label apart
            cells.append(unwritten[0])
            unwritten = unwritten[1:]
        elif _span_at(waits, moment):
            cells.append(".")
        elif span is None:
            cells.append("+" if marks[0] <= moment < marks[-1] else " ")
        else:
            if span is not named:
                named, unwritten = span, {"data": "", "update": "U"}.get(span.kind, _label(span))
            cells.append(unwritten[:1] or _FILL[span.kind])
            unwritten = unwritten[1:]
    return "".join(cells)


def as_text(timeline: Timeline, about: dict[str, Any], columns: int) -> str:
    lines, width = [about["title"], about["subtitle"], ""], max(columns - 6, 40)
    for rank in range(len(timeline.ranks)):
        lines.append(f"{rank:4} {_strip(timeline, rank, width)}".rstrip())
    lines.append(f"{'':5}0{1000 * (timeline.stop - timeline.start):>{width - 4}.1f} ms")
    has_w = timeline.spans(0, "W")
    lines += [f"{'':5}{_KEY.format('W0~~ weight gradients   ' if has_w else '')}", ""]

    lines.append("rank  computing  waiting  others wait for it  peak tensors")
    for number, rank in enumerate(about["ranks"]):
        waiting, peak = rank["waiting_share"], in_units(rank["peak_bytes"])
        row = f"{number:4}{1 - waiting:11.0%}{waiting:9.0%}{rank['waited_for_ms']:17.1f} ms"
        lines.append(f"{row}{peak:>14}  {rank['place']}".rstrip())
    if about["axes"]:
        lines += ["", "axis   all ranks send  a rank's calls  a rank waits"]
    for axis, its in about["axes"].items():
        sent, waited = in_units(its["bytes"]), 1000 * its["waited"]
        lines.append(f"{axis:7}{sent:>14}{its['calls']:16.3g}{waited:11.1f} ms")
    return "\n".join([*lines, "", *about["notes"]])


# --- Chrome's trace format, which Perfetto reads -------------------------------------------------


def _details(call: Call) -> dict[str, Any]:
    received = sum(size for peer, size in call.op.receives.items() if peer != call.rank)
    return {
        "axis": call.op.axis,
        "peers": [other.rank for other in call.party if other is not call],
        "bytes": received if call.op.kind == "recv" else call.bytes_sent,
        "dtype": call.op.dtype.removeprefix("torch."),
        "last_to_come": call.last.rank,
        "where": call.op.where,
    }


def _microseconds(timeline: Timeline, moment: float) -> int:
    """An integer, since with fractions rounding could make a span stick out of its parent."""
    return round((moment - timeline.start) * 1e6)


def _events_of(timeline: Timeline, rank: int) -> list[dict[str, Any]]:
    def event(phase: str, category: str, name: str, moment: float, **more: Any) -> dict[str, Any]:
        where = {"pid": rank, "tid": rank, "ts": _microseconds(timeline, moment)}
        return {"ph": phase, "cat": category, "name": name} | where | more

    place, step, _ = timeline.ranks[rank]
    name = f"rank {rank}: {place}".removesuffix(": ")
    events = [event("M", "", "process_name", timeline.start, args={"name": name})]
    events += [event("M", "", "process_sort_index", timeline.start, args={"sort_index": rank})]
    for span in sorted(step.spans, key=lambda span: span.start):
        length = _microseconds(timeline, span.stop) - _microseconds(timeline, span.start)
        if span.kind in PASSES:
            args = span.action._asdict() if span.action else {}
            events.append(event("X", "pass", _label(span), span.start, dur=length, args=args))
        elif span.kind == "layer":
            events.append(event("X", "layer", span.layer, span.start, dur=length))
        else:
            call = timeline.calls[rank][span.call]
            name, args = f"{span.kind} {call.op.meaning}", _details(call)
            events.append(event("X", span.kind, name, span.start, dur=length, args=args))
            # Perfetto draws an arrow from the span that is open at "s" to the next span that
            # begins after "f", which is the pass. It would reverse an arrow to the wait, because
            # the wait may have begun before the send.
            if name == "start send":
                events.append(event("s", "message", "send", span.start, id=call.number))
            elif name == "wait recv":
                just_before = max(span.start, span.stop - 2e-6)
                events.append(event("f", "message", "send", just_before, id=call.number))
    for call in timeline.calls[rank]:
        name, key = f"{call.op.axis} {call.op.meaning}", {"local": hex(call.number)}
        events.append(event("b", "call", name, call.start, id2=key, args=_details(call)))
        events.append(event("e", "call", name, call.stop, id2=key))
    for moment, size in timeline.memory_curve(rank):
        events.append(event("C", "memory", "tensors", moment, args={"bytes": size}))
    return events


def as_json(timeline: Timeline, about: dict[str, Any]) -> str:
    events = [event for rank in range(len(timeline.ranks)) for event in _events_of(timeline, rank)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about})


# --- The page ------------------------------------------------------------------------------------


def _lane(timeline: Timeline, rank: int) -> dict[str, Any]:
    def during(start: float, stop: float) -> dict[str, Any]:
        return {"start": _microseconds(timeline, start), "stop": _microseconds(timeline, stop)}

    _, step, _ = timeline.ranks[rank]
    lane = during(step.marks[0], step.marks[-1])
    lane |= dict(passes=[], layers=[], waits=[], calls=[])
    for span in timeline.spans(rank, *PASSES, "layer", "wait"):
        about = during(span.start, span.stop) | (span.action._asdict() if span.action else {})
        about |= {"kind": span.kind, "name": span.layer, "call": span.call}
        lane["passes" if span.kind in PASSES else f"{span.kind}s"].append(about)
    for call in timeline.calls[rank]:
        about = {"name": call.op.meaning, "party": call.number}
        lane["calls"].append(during(call.start, call.stop) | _details(call) | about)
    curve = timeline.memory_curve(rank)
    return lane | {"memory": [(_microseconds(timeline, moment), size) for moment, size in curve]}


def as_page(timeline: Timeline, about: dict[str, Any]) -> str:
    lanes = [_lane(timeline, rank) for rank in range(len(timeline.ranks))]
    data = json.dumps(about | {"lanes": lanes}, separators=(",", ":"))
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return template.replace("__TRACE__", data.replace("<", "\\u003c"))  # no text can open a tag
