"""The pipeline's schedules, and what overlaps with what."""

import contextlib
import itertools
import random
import runpy
import textwrap
from collections import Counter

import pytest
import torch

import checkpoint
import parallel
from harness import (
    MOE,
    TINY,
    Share,
    assert_same_run,
    calm,
    edited,
    grad_of,
    quick,
    run,
    start,
    trainer,
    words,
)


def idle_over_busy(schedule):
    ticks = parallel.timeline(schedule)
    busy = sum(len(ticks[action]) for action in schedule[0])
    return max(when.stop for when in ticks.values()) / busy - 1


def peak_alive(schedule):
    last = "W" if any(action.kind == "W" for action in schedule[0]) else "B"
    changes = ([(a.kind == "F") - (a.kind == last) for a in actions] for actions in schedule)
    return max(max(itertools.accumulate(stage)) for stage in changes)


@quick
@pytest.mark.parametrize("p", [1, 2, 3, 4, 7, 16])
def test_schedules_idle_no_more_than_their_papers_say(p):
    for m in sorted({1, p, p + 1, 2 * p, 3 * p}):
        plain, zero = (parallel.make_schedule(name, p, m) for name in ("1f1b", "zero-bubble"))
        assert idle_over_busy(plain) == pytest.approx((p - 1) / m)
        assert idle_over_busy(parallel.make_schedule("gpipe", p, m)) == pytest.approx((p - 1) / m)
        assert peak_alive(zero) <= peak_alive(plain) == min(p, m)
        if m >= p:
            assert idle_over_busy(zero) == pytest.approx((p - 1) / (3 * m))
        for v in (2, 3) if m % p == 0 else ():
            interleaved = parallel.make_schedule("interleaved", p, m, v)
            assert idle_over_busy(interleaved) == pytest.approx((p - 1) / (v * m))


@pytest.mark.parametrize("name", [pytest.param("1f1b", marks=quick), *parallel.SCHEDULES[1:]])
def test_every_schedule_is_complete_and_cannot_deadlock_on_blocking_sends(monkeypatch, name):
    rng, timeline, known = random.Random(name), parallel.timeline, {}

    def once_for_all_stages(schedule):
        key = tuple(map(tuple, schedule))
        return known.get(key) or known.setdefault(key, timeline(schedule))

    monkeypatch.setattr(parallel, "timeline", once_for_all_stages)
    for p in range(1, 17):
        for m in {1, 2, p, rng.randint(1, p), rng.randint(p, 3 * p), 2 * p + 1}:
            v = rng.randint(2, 3) if name == "interleaved" else 1
            schedule = parallel.make_schedule(name, p, m, v)
            for kinds in ("FBW" if name == "zero-bubble" else "FB"), "F":
                queues = [parallel._program(schedule, s, kinds != "F") for s in range(p)]
                done = play(queues, p * v)
                assert sorted(done) == sorted(itertools.product(kinds, range(p * v), range(m)))


def play(queues, n_chunks):
    """Run the stages' programs, with transfers that go ahead only when both ends are there."""
    done, delivered, p = {}, set(), len(queues)
    while any(queues):
        left = sum(map(len, queues))
        for stage, queue in enumerate(queues):
            while queue and isinstance(queue[0], parallel.Action):
                kind, chunk, micro = action = queue.pop(0)
                assert chunk % p == stage and action not in done
                assert kind == "F" or ({"B": "F", "W": "B"}[kind], chunk, micro) in done
                source = parallel.waits_for(action, n_chunks)
                is_here = source is None or (source.chunk % p == stage and source in done)
                assert is_here or action in delivered
                done[action] = True
            if queue and queue[0].source == stage and queues[queue[0].target][:1] == queue[:1]:
                assert parallel.waits_for(queue[0].needed_by, n_chunks) in done
                delivered.add(queues[queue.pop(0).target].pop(0).needed_by)
        assert sum(map(len, queues)) < left, "deadlock"
    return done


@quick
def test_zero_bubble_postpones_each_weight_gradient_and_computes_it_once(monkeypatch):
    add, kinds, terms = parallel.Bucket.add, [], Counter()

    def count(bucket, shard, term):
        terms[kinds[-1]] += shard.role in ("input", "output")
        add(bucket, shard, term)

    @contextlib.contextmanager
    def observe(what, _):
        kinds.extend([what.kind] if isinstance(what, parallel.Action) else [])
        yield

    monkeypatch.setattr(parallel.Bucket, "add", count)
    for schedule, kind in ("1f1b", "B"), ("zero-bubble", "W"):
        terms.clear()
        one = trainer("--micro-batch-size 4 --schedule", schedule)
        one.pipeline.observers.append(observe)
        one.step()
        assert +terms == {kind: 2 * 4 * 7}  # micro-batches, blocks, matrices


@quick
def test_gradient_sums_overlap_the_backward_pass_and_gathers_the_next_forward(monkeypatch):
    one, events = trainer("--micro-batch-size 4"), []

    def started(event):
        waited = parallel.Work(then=lambda: events.append(event))
        return lambda *_: events.append(event.upper()) or waited

    monkeypatch.setattr(parallel.Group, "start_all_gather", started("g"))
    monkeypatch.setattr(parallel.Group, "start_reduce_scatter", started("s"))
    for block in one.model.layers[1:-1]:
        block.attention.register_forward_hook(
            lambda _, __, y: (
                events.append("f") or (y.register_hook(lambda _: events.append("b")) and None)
            )
        )
    one.step()
    events.clear()
    one.step()
    # A capital starts a collective, and its small letter waits for it.
    first, last = "GgG" + "gGf" * 4 + "g" + "bbbb", "ffff" + "S" + "bsS" * 4 + "sSs"
    assert "".join(events) == first + last


# --- A schedule is data --------------------------------------------------------------------------

REWRITE = """
    make = parallel.make_schedule
    def rewritten(*args):
        return [{} for stage, actions in enumerate(make(*args))]
    parallel.make_schedule = rewritten
"""
REVERSED = "[a for a in actions if a.kind == 'F'] + [a for a in actions if a.kind == 'B'][::-1]"
W_AT_THE_END = "actions + [a._replace(kind='W') for a in actions if a.kind == 'B'][::-1]"
SOME_W = "actions + [a._replace(kind='W') for a in actions if a.kind == 'B' and a.micro % 2]"
ZB_V = "A new schedule: ZB-V"


def verify(ranks, flags, **how):
    return Share(ranks, words(TINY, "--micro-batch-size 1", flags), entry="tools.verify", **how)


@pytest.mark.parametrize(
    ("actions", "flags"),
    [
        pytest.param(REVERSED, "--schedule gpipe", marks=quick, id="reversed backward passes"),
        pytest.param(W_AT_THE_END, "--tie-embeddings", id="W passes under another name"),
        pytest.param(W_AT_THE_END, f"{MOE} --ep 2 --shard-weights", id="W passes and ZeRO-3"),
        pytest.param(SOME_W, "--schedule interleaved", id="W passes for some"),
    ],
)
def test_any_valid_list_gives_the_run_of_one_process_on_two_replicas(out, actions, flags):
    shape = " ".join(flag for flag in (MOE, "--tie-embeddings") if flag in flags)
    run(4, out, flags, "--pp 2 --micro-batch-size 1", patch=REWRITE.format(actions))
    assert_same_run(out, calm(0, shape), 1e-9)


@quick
@pytest.mark.parametrize("actions", [W_AT_THE_END, SOME_W])
def test_a_w_pass_does_the_work_under_any_name(monkeypatch, actions):
    monkeypatch.setattr(parallel, "make_schedule", parallel.make_schedule)  # so it is put back
    exec(textwrap.dedent(REWRITE.format(actions)), {"parallel": parallel})
    one, changed = trainer("--micro-batch-size 4"), []

    @contextlib.contextmanager
    def observe(what, _):
        before = grad_of(one.model.layers[1].ffn.up).clone()
        yield
        if isinstance(what, parallel.Action) and what.micro == 1:
            changed.append(not torch.equal(before, grad_of(one.model.layers[1].ffn.up)))

    one.pipeline.observers.append(observe)
    one.step()
    assert changed == [False, False, True]  # F, B, W


@pytest.mark.parametrize(
    ("actions", "named"),
    [
        ("actions[:-1]", "0 times"),
        ("actions + actions[-1:]", "2 times"),
        ("actions[::-1]", "stuck"),
    ],
)
def test_a_list_that_cannot_be_right_is_refused_in_one_line(out, actions, named):
    job = start(2, out, "--pp 2", patch=REWRITE.format(actions)).fails()
    (line,) = job.error.splitlines()
    assert named in line and not checkpoint.latest(out)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--pp 2 --tie-embeddings"),
        pytest.param(
            6,
            "--pp 3 --n-layer 6 --tie-embeddings --shard-weights --recompute",
            marks=pytest.mark.soak,
        ),
        (4, f"--pp 2 {MOE} --ep 2 --bitwise --micro-batch-size 2"),
    ],
)
def test_the_docs_zb_v_passes_verify(tmp_path, ranks, flags):
    verify(ranks, f"--schedule zb-v {flags}", source=edited(tmp_path, ZB_V)).succeeds()


@quick
def test_the_docs_zb_v_is_a_v_without_a_bubble_in_the_memory_of_1f1b(tmp_path):
    make_schedule = runpy.run_path(edited(tmp_path, ZB_V) / "parallel.py")["make_schedule"]
    for p in range(1, 7):
        for m in 2 * p - 1, 2 * p, 3 * p + 1:
            schedule = make_schedule("zb-v", p, m)
            assert parallel.placement(schedule) == (*range(p), *reversed(range(p)))
            ticks = parallel.timeline(schedule)
            for actions in schedule:
                assert ticks[actions[-1]].stop - ticks[actions[0]].start == len(actions) == 6 * m
            assert peak_alive(schedule) <= 2 * p  # of chunks that are half as large
