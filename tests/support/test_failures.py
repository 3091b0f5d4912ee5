"""No stop and no failure loses or changes a run."""

import math
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import checkpoint
from harness import (
    MOE,
    TEXT,
    assert_one_history,
    assert_same_run,
    calm,
    free_port,
    metrics,
    quick,
    run,
    saved,
    soak,
    start,
    status,
    steps_logged,
    torchrun,
    wait_until,
    write_tokens,
)


def assert_stopped_and_resumable(ranks, out, flags, step=None):
    state, stopped_at = status(out)
    assert (state, saved(out)[-1], steps_logged(out)) == ("stopped", stopped_at, stopped_at)
    assert step in (None, stopped_at)
    assert_same_run(run(ranks, out, flags), calm(ranks, flags))
    assert_one_history(out, launches=2)


@pytest.mark.parametrize("name", [pytest.param("TERM", marks=quick), "INT", "HUP", "USR1"])
def test_signals_to_one_rank_make_all_finish_the_step_and_save(out, name):
    patch = f"""
        def again_and_again(*_):
            before(dist, "irecv", send(signal.SIG{name}))
            before(os, "fsync", send(signal.SIG{name}))
        if RANK == 1:
            before(train.Trainer, "step", again_and_again, call=3)
    """
    run(2, out, MOE, "--pp 2", patch=patch)
    assert_stopped_and_resumable(2, out, f"{MOE} --pp 2", step=3)


@pytest.mark.parametrize(
    ("moment", "step"),
    [
        ('dist, "init_process_group", stop', 0),
        ('train.Trainer, "evaluate", stop, 1', 2),
        ('train.Trainer, "evaluate", stop, 3', 6),  # the last: it is caught up without a step
        ('os, "fsync", stop', None),
    ],
)
def test_a_signal_during_start_up_an_evaluation_or_a_save_is_safe(out, moment, step):
    patch = f"stop = send(signal.SIGTERM)\nif RANK == 1: before({moment})"
    run(2, out, MOE, "--save-every 1", patch=patch)
    assert_stopped_and_resumable(2, out, MOE, step)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_signal_while_torch_is_still_being_imported_is_safe(out):
    job = torchrun(2, out, MOE)
    worker = wait_until(job.workers)[0]
    wait_until(lambda: "torch.distributed.run" not in Path(f"/proc/{worker}/cmdline").read_text())
    wait_until(lambda: "libtorch" in Path(f"/proc/{worker}/maps").read_text())
    os.kill(worker, signal.SIGTERM)
    job.succeeds()
    assert_stopped_and_resumable(2, out, MOE, step=0)


@quick
def test_a_time_limit_saves_and_stops(out):
    patch = 'before(train.Trainer, "step", lambda *_: setattr(time, "monotonic", lambda: 1e12), 3)'
    run(2, out, MOE, "--time-limit 3600", patch=f"if RANK == 1: {patch}")
    assert_stopped_and_resumable(2, out, MOE, step=3)


@pytest.mark.parametrize("name", ["TERM", pytest.param("USR1", marks=soak), "KILL"])
def test_a_signal_to_the_launcher_or_its_death_saves_and_leaves_no_orphan(out, name):
    patch = 'before(train.Trainer, "step", wait_for_a_stop, call=3)'
    job = torchrun(2, out, MOE, patch=patch)
    wait_until(lambda: steps_logged(out) == 2)
    assert len(job.workers()) == 2
    job.launcher.send_signal(getattr(signal, f"SIG{name}"))
    job.wait()  # for the workers too
    assert_stopped_and_resumable(2, out, MOE, step=3)


def test_a_hung_rank_ends_the_job_at_the_timeout_and_is_shown_where_it_hangs(out):
    patch = """
        def hang_for_ever(*_):
            threading.Event().wait()
        if RANK == 1:
            before(train.Trainer, "step", hang_for_ever, call=3)
    """
    job = torchrun(2, out, "--timeout 5", patch=patch)
    wait_until(lambda: steps_logged(out) == 2)
    began = time.monotonic()
    assert "hang_for_ever" in job.fails().error
    assert time.monotonic() - began < 25  # torchrun alone would wait 30 s more
    assert status(out) == ("failed", 2)


def test_a_rank_that_waits_for_a_frozen_peer_says_so(out):
    job = start(
        2,
        out,
        "--timeout 3",
        patch='RANK and before(train.Trainer, "step", send(signal.SIGSTOP), 2)',
    )
    wait_until(lambda: job.finished() or 0 in job.codes)
    assert "rank 0 hangs, or a peer of it did not answer" in job.error
    assert "rank 0 hangs, or a peer of it did not answer" in (out / "status.json").read_text()


@soak
def test_a_hang_is_reported_where_collectives_never_time_out_in_python(out):
    """As on NCCL, whose own time-out aborts the process from C++."""
    patch = """
        import datetime
        new_group = dist.new_group
        dist.new_group = lambda r, *_, **__: new_group(r, datetime.timedelta(hours=1), "gloo")
        def hang_for_ever(*_):
            threading.Event().wait()
        if RANK == 1:
            before(train.Trainer, "step", hang_for_ever, call=3)
    """
    job = torchrun(2, out, "--timeout 5", patch=patch)
    assert "hang_for_ever" in job.fails().error and status(out) == ("failed", 2)


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=soak)])
def test_max_restarts_recovers_from_a_killed_worker_unaided(out, nodes):
    patch = f"""
        def die_once(*_):
            if RANK == 1 and not os.path.exists({str(out / "died")!r}):
                open({str(out / "died")!r}, "w").close()
                send(signal.SIGKILL)()
        before(train.Trainer, "step", die_once, call=6)
    """
    how = {"patch": patch, "options": f"--max-restarts 2 --nnodes {nodes}", "port": free_port()}
    for job in [torchrun(2 // nodes, out, MOE, "--save-every 2", **how) for _ in range(nodes)]:
        job.succeeds()
    assert_same_run(out, calm(2, MOE))
    assert_one_history(out, launches=2)


@soak
def test_a_storm_of_kills_at_random_moments_changes_nothing(out):
    rng, survivors = random.Random(0), set()
    flags = (
        f"{MOE} --n-layer 2 --steps 30 --eval-every 10 --pp 2 --ep 2 --micro-batch-size 2 "
        "--save-every 1 --keep-last 2"
    )

    def launches():
        return len(list(out.glob("tensorboard/*")))

    def kill_a_rank(after_step):
        earlier, job = launches(), start(4, out, flags)
        if after_step:  # else during start-up
            wait_until(
                lambda: job.finished() or (launches() > earlier and steps_logged(out) >= after_step)
            )
        time.sleep(rng.random() * 0.05)  # the random moment within a step
        if not job.finished():
            os.kill(rng.choice(job.pids()), signal.SIGKILL)
        assert job.wait().code in (0, -signal.SIGKILL), job.output

    for step in [0, *sorted(rng.choices(range(1, 26), k=11)), 0]:
        kill_a_rank(step)
        survivors.add(checkpoint.latest(out))
    assert len(survivors) > 4
    assert_same_run(run(4, out, flags), calm(4, flags))
    assert_one_history(out, launches())


POISON = """
    def poison(head, x, batch):
        if head.training and trainers and trainers[0].state.step + 1 in {steps}:
            batch.add_loss("poison", (x[..., 0] * 0).sqrt())  # 0, with an infinite gradient
    trainers = []
    before(train.Trainer, "step", trainers.append, call=1)
    before(model.Head, "forward", poison)
"""


@quick
def test_a_non_finite_gradient_on_one_rank_skips_the_update_on_all(out, tmp_path):
    patch = POISON.format(steps=(3, 4))
    before = checkpoint.read_tensors(checkpoint.latest(run(2, out, "--pp 2 --stop-after 2")))
    path = checkpoint.latest(run(2, out, "--pp 2 --stop-after 4", patch=patch))
    assert checkpoint.read_state(path) == checkpoint.TrainState(4, 32, 16, 22)
    assert all(torch.equal(t, before[name]) for name, t in checkpoint.read_tensors(path).items())
    assert ["grad_norm" not in line for line in metrics(out)] == [False, False, True, True]
    assert_same_run(run(2, out, "--pp 2"), run(1, tmp_path / "alone", patch=patch), 1e-9)


@quick
def test_three_non_finite_gradients_in_a_row_fail_the_run(out):
    job = start(2, out, "--save-every 1", patch=POISON.format(steps=(3, 4, 5))).fails()
    assert "--lr" in job.error
    assert (status(out), saved(out)) == (("failed", 5), [1, 2])


@quick
def test_weights_that_are_not_finite_are_never_saved(out):
    start(0, out, "--dtype float32 --lr 1e18 --weight-decay 1e18 --save-every 1").fails()
    for step in saved(out):
        tensors = checkpoint.read_tensors(out / "checkpoints" / f"step_{step:08d}")
        assert all(tensor.isfinite().all() for tensor in tensors.values())
    saver, box = (
        checkpoint.Checkpointer(out),
        checkpoint.Box("x", (1,), 0, torch.tensor([math.inf])),
    )
    with pytest.raises(checkpoint.CheckpointError, match="not finite"):
        saver.emergency_save(checkpoint.TrainState(step=99), [box], {}, {})
    assert status(out)[0] == "failed" and 99 not in saved(out)


def test_data_that_one_rank_cannot_read_stops_all_of_them_with_a_save(out, tmp_path):
    data = ["--data", write_tokens(tmp_path / "shard_7", "npy", list(TEXT.encode()))]
    patch = """
        def spoil(*_):
            error = OSError(errno.EIO, "Input/output error")
            before(builtins, "open", lambda path, *_: "shard_7" in str(path) and fail(error)())
        RANK == 3 and before(train.Trainer, "step", spoil, call=3)
    """
    job = start(4, out, MOE, data, "--pp 2 --ep 2", patch=patch).fails()
    assert set(job.codes.values()) == {2} and "shard_7.npy" in job.error
    assert status(out)[0] == "failed" and saved(out) in ([2], [3])  # it reads one step ahead
    assert_same_run(run(0, out, MOE, data), calm(0, MOE), 1e-9)
