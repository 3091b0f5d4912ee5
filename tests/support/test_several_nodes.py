"""Ranks prove that they are one job, and no error from a shared disk costs anything."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import checkpoint
from harness import (
    SCRATCH,
    TEXT,
    assert_same_run,
    calm,
    contents,
    quick,
    run,
    saved,
    soak,
    start,
    status,
)


@pytest.mark.parametrize(
    ("on_rank_1", "named"),
    [
        pytest.param("sys.argv += ['--lr', '0.02']", "--lr", marks=quick),
        ("sys.argv += ['--steps', '9']", "--steps"),
        ("sys.argv += ['--n-embd', '32']", "--n-embd"),
        ("sys.argv += ['--save-every', '1']", "--save-every"),
        ("sys.argv += ['--micro-batch-size', '1']", "--micro-batch-size"),
        ("sys.argv += ['--no-such-flag']", "--no-such-flag"),
        ("sys.argv[sys.argv.index('--data') + 1] = OTHER", "train data"),
        ("model.SwiGLU.activation = lambda _, gate, up: gate.relu() * up", "model.py"),
    ],
)
def test_a_node_that_differs_is_named_before_anything_is_written(out, on_rank_1, named):
    (other := out.with_name("other.txt")).write_text(TEXT.replace("10 squared", "01 squared"))
    job = start(2, out, patch=f"OTHER = {str(other)!r}\nif RANK == 1: {on_rank_1}").fails()
    (line,) = job.output.splitlines()
    assert named in line and f"{os.uname().nodename} (rank 1)" in line
    assert {*job.codes.values()} == {2} and not out.exists()


@quick
def test_an_out_dir_that_is_not_shared_is_refused(tmp_path):
    patch = f"os.makedirs(f'{tmp_path}/{{RANK}}/out'); os.chdir(f'{tmp_path}/{{RANK}}')"
    assert "shared disk" in start(2, "out", patch=patch).fails().error
    assert not [*tmp_path.rglob("*.json*")]


@pytest.mark.parametrize("times", [2, 10**9])
def test_a_node_that_does_not_see_the_newest_checkpoint_waits_and_touches_nothing(out, times):
    before = contents(run(0, out, "--save-every 1 --stop-after 2"))
    patch = f"""
        listdir, calls, time.sleep = os.listdir, [], lambda _, sleep=time.sleep: sleep(0.001)
        def stale(path):
            calls.extend([1] * str(path).endswith("checkpoints"))
            return [x for x in listdir(path) if x != "step_00000002" or len(calls) > {times}]
        os.listdir = stale if RANK else listdir
    """
    job = start(2, out, patch=patch).wait()
    if times == 2:
        assert job.code == 0
        assert_same_run(out, calm(0), 1e-9)
    else:
        assert (
            job.code == 2 and {**contents(out), **before} == contents(out) and saved(out) == [1, 2]
        )


@quick
def test_a_rename_that_reports_an_error_and_a_folder_that_cannot_be_synced_still_commit(out):
    patch = """
        import stat
        def rename(old, new, real=os.rename):
            real(old, new)
            raise OSError(errno.EIO if "step_" in str(new) else errno.ENOENT, "lost reply")
        def refuse_folders(file):
            if stat.S_ISDIR(os.fstat(file).st_mode):
                raise OSError(errno.EINVAL, "Invalid argument")
        before(os, "fsync", refuse_folders)
        before(train.Trainer, "step", lambda *_: setattr(os, "rename", rename))
    """
    assert_same_run(run(0, out, patch=patch), calm(0))


@quick
def test_a_replaced_launchs_write_and_rename_that_land_late_change_nothing(out):
    run(0, out, "--stop-after 2")
    draft = shutil.copytree(checkpoint.latest(out), out / "checkpoints/.tmp_step_00000003_old")
    with open(out / "metrics.jsonl", "r+b") as old_log:
        run(0, out)
        old_log.write(b"late" * 999)
    assert not draft.exists()
    assert_same_run(out, calm(0))


def test_a_milestone_whose_first_write_fails_is_saved(out):
    patch = """
        errors = [OSError(errno.EIO, "Input/output error")]
        def once(path, *_):
            if "step_" in str(path) and errors:
                raise errors.pop()
        before(builtins, "open", once)
    """
    assert saved(run(2, out, "--keep-every 2", patch=patch)) == [2, 4, 6]


def test_a_log_that_can_no_longer_be_written_does_not_stop_the_saves(out):
    stale = "setattr(os, 'pwrite', fail(OSError(errno.ESTALE, 'Stale file handle')))"
    run(0, out, "--save-every 2", patch=f"before(train.Trainer, 'step', lambda *_: {stale})")
    assert saved(out) == [2, 4, 6]


def test_a_save_that_outlasts_the_timeout_blames_the_disk(out):
    patch = """
        def slow(_):
            if RANK == 1 and threading.current_thread() is not threading.main_thread():
                threading.Event().wait()
        before(os, "fsync", slow)
    """
    job = start(2, out, "--timeout 2", patch=patch).fails()
    assert "disk is slow" in (out / "status.json").read_text(), job.output


# Counts every call that touches the run's folder, and fails one of them.
FAIL_ONE = """
import fcntl, io, itertools
counter = itertools.count()
def watch(owner, name):
    def call(target, *_):
        named = [os.fspath(target)] if isinstance(target, os.PathLike | str) else []
        is_ours = not named or named[0].startswith((OUT, "/proc/self/fd/"))
        if is_ours and next(counter) == NUMBER:
            print("<fired>", flush=True)
            raise OSError(ERRNO, os.strerror(ERRNO), *named)
    before(owner, name, call)
for name in "stat listdir scandir open mkdir rename replace unlink rmdir fsync pwrite".split():
    watch(os, name)
watch(builtins, "open"), watch(io, "open"), watch(fcntl, "flock")
at_exit(lambda: print("<calls>", next(counter), flush=True))
"""
SAVING = "--n-layer 1 --bitwise --save-every 1 --keep-last 1 --keep-every 2"
N_PARTS = 36  # each takes every 36th call


def launch_with_fault(is_resumed, number):
    """A start or a resume, with three saves and their pruning."""
    out = Path(tempfile.mkdtemp(dir=SCRATCH), "out")
    if is_resumed:
        shutil.copytree(calm(0, SAVING, "--stop-after 3"), out)
    patch = f"OUT, NUMBER, ERRNO = {str(out)!r}, {number}, {(5, 13, 116)[number % 3]}{FAIL_ONE}"
    return out, start(0, out, SAVING, "" if is_resumed else "--stop-after 3", patch=patch).wait()


@functools.cache
def count_calls(is_resumed):
    _, job = launch_with_fault(is_resumed, -1)
    return int(job.succeeds().output.split("<calls> ")[1])


def fail_each_call(is_resumed, parts):
    numbers = [number for number in range(count_calls(is_resumed)) if number % N_PARTS in parts]
    assert numbers
    for number in numbers:
        out, job = launch_with_fault(is_resumed, number)
        assert "<fired>" in job.output and "Traceback" not in job.output, (number, job.output)
        assert_same_run(run(0, out, SAVING), calm(0, SAVING))
        assert {2, 4, 6} <= {*saved(out)} and not [*out.glob("checkpoints/damaged*")], number
        assert status(out) == ("finished", 6)
    print(f"{len(numbers)} of {count_calls(is_resumed)} calls")


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_sample_of_the_calls_to_the_disk_may_fail(is_resumed):
    fail_each_call(is_resumed, [17])


@soak
@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("third", range(3))
def test_any_one_call_to_the_disk_may_fail(is_resumed, third):
    fail_each_call(is_resumed, range(third, N_PARTS, 3))
