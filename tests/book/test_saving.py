"""A save is all or nothing."""

import functools
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest

import checkpoint
from harness import (
    MOE,
    assert_one_history,
    assert_same_run,
    calm,
    quick,
    run,
    saved,
    start,
    status,
    steps_logged,
)
from tools.exercise import _power_cuts

# Calls `hook(name, arguments)` before each call of the writer's thread that syncs or changes names.
WATCH_WRITER = """
def watch(name):
    def call(*args):
        if threading.current_thread() is not threading.main_thread():
            hook(name, args)
    before(os, name, call)
for name in "fsync", "fdatasync", "rename", "replace", "unlink", "rmdir":
    watch(name)
"""


@quick
def test_a_power_cut_at_any_call_leaves_whole_checkpoints_and_never_loses_the_newest(out, tmp_path):
    patch = f"""
        import pathlib, pickle
        from tools.exercise import _power_cuts
        (out := pathlib.Path({str(out)!r})).mkdir()
        moments = (watching := _power_cuts.watching(out)).__enter__()
        def end():
            watching.__exit__(None, None, None)
            out.with_name("moments").write_bytes(pickle.dumps(moments))
        at_exit(end)
    """
    run(0, out, "--n-layer 1 --save-every 3 --keep-last 1", patch=patch)

    @functools.cache
    def newest(outcome):
        disk = _power_cuts.restore(outcome, Path(tempfile.mkdtemp(dir=tmp_path)))
        for path in checkpoint.newest_first(disk):
            checkpoint.verify(path)
        assert steps_logged(disk) >= max(saved(disk), default=0)
        return max(saved(disk), default=0)

    moments = pickle.loads((tmp_path / "moments").read_bytes())
    certain = [min(map(newest, moment.survivors())) for moment in moments]
    assert certain == sorted(certain) and {*certain} == {0, 3, 6}
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step_00000006"]


@pytest.mark.parametrize(("rank", "call"), [(0, n) for n in range(0, 12, 2)] + [(1, 0)])
def test_a_kill_in_the_middle_of_a_save_loses_nothing_that_was_saved(out, rank, call):
    flags = f"{MOE} --save-every 2 --keep-last 1"
    hook = f"""
calls, drafts = [], set()
before(os, "mkdir", lambda path, *_: "step_" in str(path) and drafts.add(str(path)))
def hook(*_):
    calls.extend([1] * (len(drafts) == 2))
    if (RANK, len(calls)) == {rank, call + 1}:
        send(signal.SIGKILL)()
"""
    start(2, out, flags, patch=hook + WATCH_WRITER).fails()
    assert saved(out)[-1] in (2, 4)
    for step in saved(out):
        checkpoint.verify(out / "checkpoints" / f"step_{step:08d}")
    assert_same_run(run(2, out, flags), calm(2, MOE))
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step_00000006"]
    assert_one_history(out, launches=2)


@quick
def test_training_goes_on_while_a_snapshot_is_written(out):
    patch = """
        later = threading.Event()
        before(os, "mkdir", lambda path, *_: "step_" in str(path) and later.wait())
        before(train.Trainer, "step", lambda *_: later.set(), call=6)
    """
    run(2, out, MOE, "--save-every 3", patch=patch)
    shutil.rmtree(checkpoint.latest(out))  # what is left must be the state of step 3
    assert_same_run(run(2, out, MOE), calm(2, MOE))


@quick
def test_saves_come_by_the_clock_too_and_keep_last_counts_them(out):
    patch = 'before(train.Trainer, "step", lambda *_: setattr(time, "monotonic", lambda: 1e12), 4)'
    assert saved(run(2, out, "--save-minutes 60", patch=f"if RANK == 1: {patch}")) == [4, 6]
    assert saved(run(0, out, "--steps 11 --save-every 1 --keep-last 2")) == [
        6,
        10,
        11,
    ]  # it once finished at 6


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_costs_a_periodic_save_but_fails_the_run_only_at_the_last(out, rank):
    patch = f"""
        def full(path, *_):
            if RANK == {rank} and any(f"step_{{n:08d}}" in str(path) for n in (2, 6)):
                os.close(os.open(path, os.O_CREAT))
                raise OSError(errno.ENOSPC, "No space left on device")
        before(builtins, "open", full)
    """
    job = start(2, out, MOE, "--save-every 2", patch=patch).fails()
    assert "No space left" in job.error and job.output.count("No space left") > 1  # a warning too
    assert status(out) == ("failed", 6)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step_00000004"]
    assert_same_run(run(2, out, MOE), calm(2, MOE))


@quick
def test_logs_that_a_full_disk_refused_are_written_when_there_is_room(out):
    patch = """
        real = os.pwrite
        def half(file, content, at):
            os.pwrite = fail(OSError(errno.ENOSPC, "No space left on device"))
            return real(file, content[:9], at)
        before(train.Trainer, "step", lambda *_: setattr(os, "pwrite", half), call=2)
        before(train.Trainer, "step", lambda *_: setattr(os, "pwrite", real), call=5)
    """
    assert_same_run(run(0, out, MOE, patch=patch), calm(0, MOE))
    assert_one_history(out, launches=1)


@quick
def test_a_bug_in_the_writer_is_not_swallowed(out):
    patch = 'before(os, "rename", lambda old, *_: "step_" in str(old) and 1 / 0)'
    assert "ZeroDivisionError" in start(0, out, "--save-every 1", patch=patch).fails().error
    assert status(out)[0] == "failed"
