"""tools.verify passes what is right, and names what is wrong."""

import json
import os
import re
import threading
import time

import pytest
import torch.distributed as dist

import support.memory
from harness import (
    MOE,
    TINY,
    Launch,
    Share,
    calm,
    plan,
    quick,
    words,
)
from tools._common import collectives, launcher


def verify(ranks, *flags, patch=None):
    return Share(ranks, words(TINY, "--n-layer 2", *flags), patch, entry="tools.verify")


def test_verify_runs_as_documented_under_a_launch_of_its_own():
    job = Launch(2, words(TINY, MOE, "--ep 2"), script="-m tools.verify").succeeds()
    assert "layers.1.attention.query" in job.output and not (job.folder / "out").exists()


# Each trap changes one thing in the layout under test. The reference is one process, whose groups
# have one rank, and is left as it is.
EDIT_MESH = """
import dataclasses
build = parallel.build_mesh
def edited(*args, **kwargs):
    mesh = build(*args, **kwargs)
    return dataclasses.replace(mesh, {})
parallel.build_mesh = edited
"""
TRAPS = {
    "loss divided by the micro-batch count": (
        "--pp 2",
        """
        def divide(pipeline, batches):
            for batch in batches:
                batch.per_target = batch.per_target / len(batches)
        before(parallel.Pipeline, "run", divide)
        """,
        "gradient of head",
    ),
    "expert gradients doubled": (
        f"{MOE} --ep 2",
        """
        def double(data_parallel):
            for share in data_parallel.shares:
                if ".experts." in share.shard.name and share.shard.replicas.sharers.name == "dp":
                    share.grad.mul_(1 if share.shard.role == "router" else 2)
        before(parallel.DataParallel, "finish_sums", double)
        """,
        "gradient of layers.1.experts.3.down.*so is the gradient of final_norm",
    ),
    "norm gradients not summed over tp": (
        "--tp 2",
        EDIT_MESH.format("of_whole=mesh.of_split"),
        "gradient of final_norm.*so is the gradient of head",
    ),
    "tied embeddings not summed over stages": (
        "--pp 2 --tie-embeddings",
        EDIT_MESH.format("of_tied=mesh.of_split"),
        "gradient of embedding",
    ),
    "clipping norm counts copies twice": (
        "--optimizer-instances 2",
        """
        def every_copy(data_parallel):
            return [bucket.my_grads.square().sum() for bucket in data_parallel.buckets]
        parallel.DataParallel.squared_norm = every_copy
        """,
        "updated embedding",
    ),
    "balance loss lost on an early stage": (
        f"{MOE} --pp 2",
        """
        call = model.Block.__call__
        def lossy(block, x, batch):
            y, loss = call(block, x, batch)
            return y, 0 if block.setup.mesh.pp.rank < block.setup.mesh.pp.size - 1 else loss
        model.Block.__call__ = lossy
        """,
        "gradient of layers.0.experts.router",
    ),
    "a layer on no stage": (
        "--pp 2 --n-layer 3",
        """
        split = parallel.split_evenly
        parallel.split_evenly = lambda n, parts: split(n // parts * parts if n == 3 else n, parts)
        """,
        "gradient of head",
    ),
    "updated weights not gathered": (
        "",
        """
        gather = parallel.Bucket.start_gather
        def only_once(bucket):
            gather(bucket)
            bucket.mark_stale = lambda: None
        parallel.Bucket.start_gather = only_once
        """,
        "updated embedding",
    ),
    "rotary angles from local positions": (
        "--cp 2",
        """
        angles = model._rotary_angles
        model._rotary_angles = lambda cfg, positions: angles(cfg, torch.arange(len(positions)))
        """,
        "gradient of head",
    ),
    "a sharded gradient that keeps only its last micro-batch": (
        "--shard-weights --micro-batch-size 2",
        'before(parallel.Bucket, "start_sum_over_sharers", lambda b: b.zero3 and b.zero_grad())',
        "gradient of head",
    ),
    "a crossed send": (
        "--pp 2",
        """
        program = parallel._program
        def sends_first(*args):
            events, stage = list(program(*args)), args[1]
            for i in range(len(events) - 1):
                pair = events[i : i + 2]
                if all(isinstance(event, parallel.Transfer) for event in pair):
                    events[i : i + 2] = sorted(pair, key=lambda transfer: transfer.source != stage)
            return events
        parallel._program = sends_first
        """,
        "rank 0 waits in send.*F of chunk 1, micro-batch 2.*rank 1 waits in send.*B of chunk 0",
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_verify_catches_a_planted_trap_and_names_it(trap):
    flags, patch, named = TRAPS[trap]
    job = verify(2, flags, patch=patch).wait()
    assert job.code == 1 and re.search(named, job.error), job.output


def op(kind, peers, size=8, group="g", dtype="float32"):
    sizes = dict.fromkeys(peers, size)
    return collectives.Op(
        kind, "axis", group, dtype, {} if kind == "recv" else sizes, {} if kind == "send" else sizes
    )


@quick
@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ([[op("send", [1]), op("recv", [1])]], [[op("send", [0]), op("recv", [0])]], "None"),
        (
            [[op("send", [1])], [op("recv", [1])]],
            [[op("send", [0])], [op("recv", [0])]],
            "deadlock",
        ),
        ([[op("send", [1])]], [[op("recv", [0], size=16)]], "mismatch"),
        ([[op("send", [1])]], [[op("recv", [0], dtype="int32")]], "mismatch"),
        ([[op("all_reduce", [0, 1])]], [[op("all_gather", [0, 1])]], "mismatch"),
        ([[op("all_reduce", [0, 1])]], [], "deadlock"),
        (
            [[op("all_reduce", [0, 1], group=group)] for group in "ab"],
            [[op("all_reduce", [0, 1], group=group)] for group in "ba"],
            "deadlock",
        ),
    ],
)
def test_the_replay_applies_nccls_rules(first, second, verdict):
    assert str(collectives.replay([first, second])).startswith(verdict)


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("dist.all_reduce(torch.zeros(4, 4)[:, :2])", "not contiguous"),
        ("(dist.recv if RANK else dist.send)(torch.zeros(1), 1 - RANK, tag=7)", "tag"),
        ("(t := threading.Thread(target=dist.barrier)).start(); t.join()", "second thread"),
        (
            "ops = [dist.P2POp(f, torch.zeros(1), 1 - RANK) for f in (dist.isend, dist.irecv)]; "
            "[work.wait() for work in dist.batch_isend_irecv(ops)]",
            None,
        ),
    ],
)
def test_the_recorder_sees_what_gloo_forgives(call, verdict):
    patch = f"def extra(*_):\n    {call}\nbefore(train.Trainer, 'step', extra, call=1)"
    job = verify(2, patch=patch).wait()
    assert (job.code, verdict in job.error) == (1, True) if verdict else job.code == 0, job.output


@pytest.mark.parametrize("broken", [False, True])
def test_verify_in_bfloat16_catches_what_float64_cannot_reach(broken):
    patch = """
        def sloppy(bucket, gather=parallel.Bucket.start_gather):
            if not bucket.is_gathered and bucket.weights.dtype == torch.bfloat16:
                gather(bucket), bucket.wait(), bucket.weights.mul_(1.2)
            gather(bucket)
        parallel.Bucket.start_gather = sloppy
    """
    job = verify(2, "--shard-weights --dtype bfloat16", patch=patch if broken else None).wait()
    assert (job.code, "bfloat16" in job.error) == (broken, broken), job.output


def test_verify_runs_from_the_end_of_a_warm_up():
    trunk = calm(0, "--n-layer 2 --steps 4 --warmup-steps 4")
    verify(0, ["--branch-from", trunk], "--steps 4 --warmup-steps 4").succeeds()


def test_a_batch_in_which_nothing_is_scored_raises_no_false_alarm():
    patch = """
        before(support.loader.Sequences, "of", lambda rows, _: [x["scored"].fill(0) for x in rows])
    """
    verify(2, "--n-expert 2 --ep 2", patch=patch).succeeds()


@quick
def test_the_reference_counts_as_one_rank_in_the_machines_memory(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(support.memory, "memory_limits", lambda: [3e6])
    assert plan(TINY, world=1).cfg.tp == 1


RING = """
    def ring(attention, x, batch):
        cp, theirs = attention.setup.mesh.cp, torch.empty(1000)
        ways = (dist.isend, torch.zeros(1000), 1), (dist.irecv, theirs, -1)
        if cp.size == 1:
            return
        ops = [dist.P2POp(f, y, group=cp.handle, group_peer=(cp.rank + n) % 2) for f, y, n in ways]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
    before(model.Attention, "forward", ring)
"""


def test_a_ring_of_sends_counts_on_its_own_axis_in_verify_and_in_the_trace(out):
    def sent(patch):
        output = verify(0, "--ranks 2 --cp 2", patch=patch).succeeds().output
        argv = words(TINY, "--n-layer 2 --ranks 2 --cp 2 --out-dir", [out])
        Share(0, argv, patch, entry="tools.trace").succeeds()
        axes = json.loads((out / "trace.json").read_text())["otherData"]["axes"]
        assert "pp" not in axes and " pp " not in output
        return int(re.search(r" cp ([\d,]+),", output)[1].replace(",", "")), axes["cp"]["bytes"]

    assert [a - b for a, b in zip(sent(RING), sent(None), strict=True)] == [2 * 2 * 4000] * 2


def test_with_ranks_a_crash_is_one_traceback_and_a_hang_says_who_waits():
    crash = 'before(train.Trainer, "step", lambda *_: dist.get_rank() and 1 / 0)'
    job = verify(0, "--ranks 2", patch=crash).fails()
    assert job.output.count("Traceback") == 1 and "ZeroDivisionError" in job.output
    hang = """
        from tools._common import launcher
        launcher.run.__defaults__ = 600, 1
        launcher.PATIENCE_ELSEWHERE = 1
        before(train.Trainer, "step", lambda *_: dist.get_rank() and threading.Event().wait())
    """
    (line,) = verify(0, "--ranks 2", patch=hang).fails().output.splitlines()
    assert re.search(r"rank 0 waits at .*; rank 1 waits at patched\.py", line)
    assert verify(0, "--ranks 3 --tp 2").wait().code == 2


def test_a_rank_that_waits_long_for_a_busy_one_is_no_hang():
    def task():
        while dist.get_rank() == 0 and time.process_time() < 2:
            pass
        dist.barrier()
        time.sleep(0.2 * dist.get_rank())  # so it ends second, and still seems idle
        return "ended"

    assert launcher.run(task, 2, patience=0.5) == "ended"


def test_a_slow_disk_is_no_hang_even_while_the_same_rank_waits_for_its_peer():
    def task():
        savers = dist.new_group()

        def save():
            time.sleep(2.5 if dist.get_rank() == 0 else 0)
            dist.barrier(savers)

        writer = threading.Thread(target=save)
        writer.start()
        if dist.get_rank() == 1:
            writer.join()
        dist.barrier()
        return "saved"

    assert launcher.run(task, 2, patience=0.1) == "saved"


def test_ranks_in_different_collectives_are_a_hang_and_a_dead_rank_is_a_crash(monkeypatch):
    def crossed():
        groups = [dist.new_group(), dist.new_group()]
        dist.barrier(groups[dist.get_rank()])

    def dying():
        if dist.get_rank() == 1:
            os._exit(1)
        dist.barrier()

    monkeypatch.setattr(launcher, "PATIENCE_ELSEWHERE", 10**6)
    with pytest.raises(launcher.Stuck):
        launcher.run(crossed, 2, timeout=60, patience=0.1)
    with pytest.raises(launcher.Crashed) as crash:
        launcher.run(dying, 2)
    assert crash.value.rank == 1


@quick
def test_records_that_a_crash_cut_short_show_a_mismatch_but_no_deadlock():
    send = [[op("send", [1])]]
    assert collectives.replay([send, []], complete=False) is None
    assert collectives.replay([send, [[op("recv", [0], size=16)]]], complete=False)
