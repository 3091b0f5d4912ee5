"""tools.trace shows what really happened."""

import functools
import html.parser
import json
import os
import shutil
import signal
import subprocess
import tempfile
import types
from collections import Counter
from pathlib import Path

import pytest
import torch

import parallel
from harness import (
    MOE,
    PATIENCE,
    SCRATCH,
    TEXT,
    TINY,
    Share,
    assert_same_run,
    calm,
    contents,
    n_parameters,
    plan,
    quick,
    soak,
    start,
    steps_logged,
    wait_until,
    words,
)
from tools._common import collectives
from tools.trace import _recorder, _views
from tools.trace._timeline import Rank, Timeline

SMALL = "--n-layer 2"
PIPELINE = "--pp 2 --micro-batch-size 2 --schedule"
HOSTILE = "<!--<script>/</script><img src=x onerror=alert(1)>&amp;__TRACE__ é.txt"


def trace(ranks, out, *flags, patch=None):
    return Share(ranks, words(TINY, ["--out-dir", out], *flags), patch, entry="tools.trace")


@functools.cache
def traced(ranks, flags, patch=None):
    out = Path(tempfile.mkdtemp(dir=SCRATCH))
    trace(ranks, out, flags, patch=patch).succeeds()
    return json.loads((out / "trace.json").read_text())


def events(file, **wanted):
    return [event for event in file["traceEvents"] if wanted.items() <= event.items()]


def end(event):
    return event["ts"] + event["dur"]


@pytest.mark.parametrize(
    "schedule", [pytest.param(x, marks=[soak] * (x == "gpipe")) for x in parallel.SCHEDULES]
)
def test_the_traced_order_is_the_schedules(schedule):
    file, virtual = traced(2, f"{PIPELINE} {schedule}"), 2 if schedule == "interleaved" else 1
    ran = {}
    for rank, actions in enumerate(parallel.make_schedule(schedule, 2, 4, virtual)):
        first, *passes, last = sorted(events(file, pid=rank, cat="pass"), key=end)
        assert (first["name"], last["name"]) == ("data", "update")
        assert [parallel.Action(**event["args"]) for event in passes] == actions
        ran |= dict(zip(actions, passes, strict=True))
    for action, event in ran.items():  # on one clock, nothing begins before its input is made
        if needed := parallel.waits_for(action, 2 * virtual):
            assert end(ran[needed]) <= event["ts"]

    sends = {event["id"]: event for event in events(file, ph="s")}
    receives = {event["id"]: event for event in events(file, ph="f")}
    assert sends.keys() == receives.keys() and len(sends) == 2 * 4 * (2 * virtual - 1)
    for number, send in sends.items():
        assert send["pid"] != receives[number]["pid"] and send["ts"] <= receives[number]["ts"]
    ideal = {"interleaved": 1 / 9, "zero-bubble": 1 / 13}.get(schedule, 1 / 5)
    assert file["otherData"]["ideal_idle_share"] == pytest.approx(ideal)


def test_the_file_obeys_chromes_format():
    file = traced(4, f"{SMALL} {MOE} --tp 2 --pp 2 --ep 2 --shard-weights --schedule zero-bubble")
    assert {event["pid"] for event in file["traceEvents"]} == {0, 1, 2, 3}
    for rank in range(4):
        still_open = []  # spans of one thread must nest
        for event in events(file, pid=rank, ph="X"):
            still_open = [stop for stop in still_open if stop > event["ts"]]
            assert event["dur"] >= 0 and all(end(event) <= stop for stop in still_open), event
            still_open.append(end(event))
        begun, ended = (
            [e["id2"]["local"] for e in events(file, pid=rank, ph=phase)] for phase in "be"
        )
        assert begun == ended and len(set(begun)) == len(begun)
        assert len(events(file, pid=rank, cat="wait")) == len(begun)  # each ends within the step
        sizes = [event["args"]["bytes"] for event in events(file, pid=rank, ph="C")]
        assert max(sizes) == file["otherData"]["ranks"][rank]["peak_bytes"] > min(sizes) > 0


def test_the_peaks_show_what_a_technique_saves():
    def peak(flags):
        return traced(2, flags)["otherData"]["ranks"][0]["peak_bytes"]

    assert peak(f"{PIPELINE} 1f1b") < peak(f"{PIPELINE} gpipe")
    # Weights and gradients, and half of two moments: they were there before the step began.
    assert peak(f"{SMALL} ") > 3 * n_parameters(plan(TINY, SMALL).shape) * 8


@pytest.mark.parametrize(
    "where",
    ['model.Head, "forward"', pytest.param('support.optimizers.Optimizer, "step"', marks=soak)],
)
def test_a_slow_rank_is_the_one_that_the_others_wait_for(where):
    """Rank 0 shares neither dp nor tp with it, and rank 2 has the clock of another machine."""
    patch = f"""
        steps, now = [], time.perf_counter
        before(train.Trainer, "step", lambda *_: steps.append(None))
        if RANK == 3:
            before({where}, lambda *_: time.sleep(0.4 if 1 < len(steps) < 8 else 0))
        if RANK == 2:
            time.perf_counter = lambda: now() + 5000
    """
    file = traced(4, "--n-layer 1 --tp 2", patch)
    *others, slow = file["otherData"]["ranks"]
    assert slow["waited_for_ms"] > max(2 * 400, *(rank["waited_for_ms"] for rank in others))
    assert slow["waiting_share"] < min(rank["waiting_share"] for rank in others)
    assert max(event["ts"] for event in file["traceEvents"]) < PATIENCE * 1e6


def by_hand(*ranks):
    """Each rank is a list of (kind, start, stop), or of (send or recv, start, stop, peer)."""
    records = []
    for entries in ranks:
        step = _recorder.Step([0.0, 10.0])
        for kind, began, ended, *peer in entries:
            if peer:
                sizes = [{peer[0]: 8}, {}] if kind == "send" else [{}, {peer[0]: 8}]
                step.spans.append(_recorder.Span("wait", began, ended, call=len(step.ops)))
                step.ops.append(collectives.Op(kind, "pp", "group", "float32", *sizes))
            else:
                step.spans.append(_recorder.Span(kind, began, ended, parallel.Action(kind, 0, 7)))
        records.append(Rank("", step, [0, 0]))
    return Timeline(records)


@quick
def test_waiting_for_a_rank_that_waits_is_put_down_to_the_first_in_the_chain():
    timeline = by_hand(
        [("F", 0, 5), ("send", 5, 5, 1)],
        [("recv", 0, 6, 0), ("F", 6, 8), ("send", 8, 8, 2)],  # the message is 1 s under way
        [("recv", 1, 8, 1), ("B", 8, 10)],
    )
    assert timeline.waited_for == [5 + 4, 3, 0]
    assert [timeline.waiting_share(rank) for rank in range(3)] == [0, 0.6, 0.7]
    assert [_views._strip(timeline, rank, 20) for rank in range(3)] == [
        "F7--------++++++++++",
        "............F7--++++",
        "++..............B7==",
    ]


@quick
def test_a_pass_that_is_too_narrow_for_its_name_keeps_its_letter_in_the_terminal():
    timeline = by_hand([("F", 0, 2), ("W", 2, 3), ("B", 3, 10)])
    timeline.ranks[0].step.spans[0].action = parallel.Action("F", 0, 12)
    assert _views._strip(timeline, 0, 10) == "F-WB7====="  # and not F1, which is another pass


@quick
def test_on_a_gpu_the_times_are_the_devices(monkeypatch):
    device_ms = iter([100.0, 350.0, 1000.0])

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.ms = next(device_ms)

        def elapsed_time(self, later):
            assert synchronized
            return later.ms - self.ms

    synchronized = []
    gpu = types.SimpleNamespace(Event=Event, synchronize=lambda: synchronized.append(True))
    monkeypatch.setattr(torch, "get_device_module", lambda device: gpu)
    monkeypatch.setattr(_recorder, "time", types.SimpleNamespace(perf_counter=lambda: 50.0))
    clock = _recorder.Clock(torch.device("cuda"))
    marks = [clock.mark(), clock.mark()]
    assert not synchronized
    clock.set()
    assert [clock.seconds(mark) for mark in marks] == pytest.approx([49.1, 49.35])


@pytest.mark.parametrize("cores", [1, 2])
def test_it_says_when_ranks_outnumber_cores(cores):
    patch = f"os.sched_getaffinity = lambda _: range({cores})\nos.cpu_count = lambda: {cores}"
    notes = traced(2, "--n-layer 1", patch)["otherData"]["notes"]
    assert ["core" in note for note in notes] == ([True] if cores == 1 else [])


def test_a_run_that_lives_in_the_folder_is_not_disturbed(out):
    patch = 'before(train.Trainer, "step", send(signal.SIGSTOP), call=3)'
    run = start(0, out, MOE, patch=patch)
    wait_until(lambda: steps_logged(out) == 2)
    before = contents(out)
    trace(0, out, SMALL, "--steps 2").succeeds()  # which is also the end of the warm-up
    after = contents(out)
    assert {path.name for path in after.keys() - before.keys()} == {"trace.json", "trace.html"}
    assert before.items() <= after.items()
    os.kill(run.pids()[0], signal.SIGCONT)
    run.succeeds()
    assert_same_run(out, calm(0, MOE))


def test_a_folder_that_cannot_be_written_is_refused_before_any_step(out):
    out.write_text("a file")
    patch = 'before(train.Trainer, "step", fail(AssertionError("too late")))'
    (line,) = trace(2, out, patch=patch).fails().error.splitlines()
    assert str(out) in line and out.read_text() == "a file"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.attributes, self._id = Counter(), {}, {}, None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self._id = dict(attributes).get("id")
        self.attributes[self._id] = dict(attributes)

    def handle_data(self, data):
        self.text.setdefault(self._id, data)


@pytest.fixture(scope="module")
def hostile_page(tmp_path_factory):
    out = tmp_path_factory.mktemp("page")
    (out / HOSTILE).parent.mkdir(parents=True)
    (out / HOSTILE).write_text(TEXT)
    trace(2, out, SMALL, "--pp 2", ["--data", out / HOSTILE]).succeeds()
    return out / "trace.html"


def test_the_page_is_one_file_in_which_a_users_text_stays_text(hostile_page):
    page = Page(hostile_page.read_text())
    assert (page.tags["script"], page.tags["img"], page.tags["link"]) == (2, 0, 0)
    assert "://" not in hostile_page.read_text()
    data = json.loads(page.text["trace"])
    assert HOSTILE in data["flags"] and len(data["lanes"]) == 2


def in_a_browser(page, tmp_path):
    flags = words(
        "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-sync",
        "--disable-background-networking --disable-component-update --window-size=1280,800",
        "--no-sandbox" if os.geteuid() == 0 else "",
        [f"--user-data-dir={tmp_path}", "--dump-dom", page.as_uri()],
    )
    return Page(subprocess.check_output(flags, text=True, timeout=PATIENCE))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_draws_itself_in_a_browser(hostile_page, tmp_path):
    page = in_a_browser(hostile_page, tmp_path)
    assert HOSTILE in page.text["flags"] and page.tags["img"] == 0
    assert page.text["flags"].startswith("python -m tools.trace --ranks 2 ")
    assert int(page.attributes["overlay"]["width"]) > 0  # the last thing that drawing does


POINTING = """<pre id="tips"></pre><script>
function tipAt(offsetX, offsetY) {
  point({offsetX, offsetY, clientX: 0, clientY: 0});
  return $("tip").innerText;
}
const row = rowTop(lanes[0].calls[0]) + 2, memory = laneTop(0) + CURVE_TOP + 20;
const [x0, y0, x1, y1] = lineOf(messages[0]);
const drawn = [];
CanvasRenderingContext2D.prototype.fillText = text => drawn.push(text);
draw();
const above = id => $(id).getBoundingClientRect().bottom <= $("lanes").getBoundingClientRect().top;
$("tips").textContent = JSON.stringify({
  solid: tipAt(x(5500), row),
  pale: tipAt(x(4000), row),
  late: tipAt(x(7500), laneTop(0) + 9),
  line: tipAt(x0 + (x1 - x0) * (memory - y0) / (y1 - y0), memory),
  peak: tipAt(x(8500), memory),
  pass: tipAt(x(500), laneTop(0) + 9),
  help: above("help"),
  warning: above("notes") && $("notes").innerText,
  drawn,
});
</script></body>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_tooltip_describes_what_is_drawn_under_the_pointer(hostile_page, tmp_path):
    def call(name, party, start, stop, peer, last):
        fixed = {"axis": "pp", "bytes": 1, "dtype": "float32", "where": f"party {party}"}
        varying = {"name": name, "party": party, "peers": [peer], "last_to_come": last}
        return fixed | varying | {"start": start, "stop": stop}

    # Rank 0 waits for its send while its receive, which began later, is open too.
    source = hostile_page.read_text()
    recorded = Page(source).text["trace"]
    lane = {"start": 0, "stop": 9000, "layers": [], "memory": [[0, 5], [8000, 9]]}
    lane["passes"] = [{"kind": "F", "micro": 0, "chunk": 0, "start": 0, "stop": 1000}]
    lane["passes"] += [{"kind": "W", "micro": 3, "chunk": 0, "start": 1000, "stop": 1170}]
    first = {"calls": [call("send", 0, 1000, 6000, 1, 0), call("recv", 1, 3000, 8000, 1, 1)]}
    first["waits"] = [dict(call=0, start=5000, stop=6000), dict(call=1, start=6900, stop=8000)]
    second = {"calls": [call("recv", 0, 500, 2000, 0, 0), call("send", 1, 7750, 7900, 0, 1)]}
    made = json.loads(recorded) | {"lanes": [lane | first, lane | second | {"waits": []}]}
    made |= {"flags": "", "notes": ["too few cores"], "axes": {"pp": made["axes"]["pp"]}}
    source = source.replace(recorded, json.dumps(made)).replace("</body>", POINTING)
    (tmp_path / "made.html").write_text(source)
    tips = json.loads(in_a_browser(tmp_path / "made.html", tmp_path).text["tips"])
    assert all(part in tips["solid"] for part in ("party 0", "5.000 to 6.000", "the transfer"))
    assert "party 1" in tips["pale"] and "3.000 to 8.000" in tips["pale"]
    assert "0.85 ms" in tips["late"] and "the transfer" not in tips["late"]
    assert "send" in tips["line"] and "party 0" in tips["line"]
    assert "peak" in tips["peak"] and "8.000 to 9.000" in tips["peak"]
    assert "0.000 to 1.000" in tips["pass"] and tips["help"]
    assert "0.85 ms for rank 1, 0.25 ms transfer" in tips["drawn"]  # of rank 0's longest wait
    assert "W" in tips["drawn"] and "3" not in tips["drawn"]
    assert tips["warning"] == "too few cores"


def test_a_calls_source_is_a_line_of_the_project_and_names_its_pass(out):
    argv = words(TINY, "--n-layer 1 --ranks 2 --shard-weights --out-dir", [out])
    Share(0, argv, entry="tools.trace").succeeds()
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    sources = {event["args"]["where"] for event in events if event["cat"] == "start"}
    assert {source.split(":")[0] for source in sources} == {"parallel.py"}
    assert any("weights_of, for the B of chunk 0" in source for source in sources)


def test_calls_with_different_purposes_have_different_lines():
    file = traced(4, f"{SMALL} {MOE} --tp 2 --pp 2 --ep 2 --shard-weights --schedule zero-bubble")
    calls = [event["args"] for event in events(file, pid=3, ph="b")]

    def lines(axis, during=""):
        places = [x["where"] for x in calls if x["axis"] == axis and during in x["where"]]
        return {place.split(",")[0] for place in places}

    votes_and_totals = [x for x in calls if x["axis"] == "world"]
    assert len(lines("world")) == len(votes_and_totals) > 1
    for axis in "tp", "ep":  # each backward call has the line of its own forward call
        backward = lines(axis, "for the B")
        assert len(backward) > 1 and backward <= lines(axis, "for the F")


@pytest.mark.parametrize("tool", ["trace", "verify"])
@pytest.mark.parametrize(
    ("flags", "remedy"), [("--pp 2", "--ranks 2"), ("--ranks 5 --tp 2 --pp 2", "--ranks 8")]
)
def test_a_layout_that_needs_other_ranks_is_told_how_many(tool, flags, remedy, out):
    job = Share(0, words(TINY, flags, ["--out-dir", out]), entry=f"tools.{tool}").wait()
    assert job.code == 2 and remedy in job.output and "torchrun" not in job.output
