"""Odd files, odd disks and odd launchers cost nothing, and never blend into a run."""

import errno
import os
import shutil
import sys
import time

import pytest
import torch

import checkpoint
import support
from harness import (
    TEXT,
    assert_same_run,
    bare,
    calm,
    flip_a_bit,
    plan,
    prepare_here,
    quick,
    run,
    saved,
    start,
    status,
    steps_logged,
    torchrun,
    wait_until,
)

SMALL = "--n-layer 1"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# --- What a launch starts from -------------------------------------------------------------------

TWO_NODES = """
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    os.chdir(f"{FOLDER}/node{RANK}")
"""


@pytest.mark.parametrize("flag", ["--init-from", "--branch-from"])
@pytest.mark.parametrize("fault", [None, "other", "rank_00000.bin", "model.py", "no flag"])
def test_nodes_start_from_equal_copies_of_a_checkpoint_or_not_at_all(out, tmp_path, flag, fault):
    base = calm(0, SMALL, "--stop-after 2")
    other = calm(0, SMALL, "--stop-after 2 --lr 0.02")
    shutil.copytree(base, tmp_path / "node0/base")
    copy = shutil.copytree(other if fault == "other" else base, tmp_path / "node1/base")
    patch = f"    FOLDER = {str(tmp_path)!r}{TWO_NODES}"
    if fault == "no flag":
        patch += "    if RANK == 1: del sys.argv[-2:]"
    elif fault and fault != "other":
        flip_a_bit(checkpoint.latest(copy) / fault, 99)
    job = start(2, out, SMALL, flag, "base", patch=patch).wait()
    if fault is None:
        assert_same_run(out, calm(0, SMALL, f"{flag} {base}"), 1e-9)
    else:
        assert {*job.codes.values()} == {2} and "(rank 1)" in job.error and not out.exists()


def test_nothing_of_a_damaged_checkpoint_reaches_a_later_one(out, tmp_path, bpe):
    (tmp_path / "a.txt").write_text(TEXT)
    flags = ["--data", prepare_here(tmp_path, [tmp_path / "a.txt"])], "--vocab-size 280"
    run(0, out, SMALL, *flags, "--save-every 2 --stop-after 4")
    file = checkpoint.latest(out) / "tokenizer_config.json"
    good = file.read_bytes()
    file.write_bytes(bytes(len(good)))
    bare(out).succeeds()
    assert saved(out) == [2, 4, 6]
    assert {x.read_bytes() for x in out.glob(f"checkpoints/step_*/{file.name}")} == {good}


def test_a_damaged_checkpoint_that_cannot_be_set_aside_is_never_called_saved(out):
    whole = calm(0, SMALL, "--save-every 3")
    flip_a_bit(checkpoint.latest(shutil.copytree(whole, out)) / "rank_00000.bin", 99)
    patch = """
        refuse = fail(OSError(errno.EIO, "Input/output error"))
        before(os, "rename", lambda _, new: "damaged_" in str(new) and refuse())
    """
    bare(out, patch=patch).fails()
    bare(out).succeeds()
    assert_same_run(out, whole)


@quick
def test_an_equal_manifest_is_no_proof_of_a_commit(out):
    def save():
        box = checkpoint.Box("x", (9,), 0, torch.ones(9))
        checkpoint.Checkpointer(out).emergency_save(checkpoint.TrainState(1), [box], {}, {})

    save()
    flip_a_bit(checkpoint.latest(out) / "rank_00000.bin", 9)
    with pytest.raises(checkpoint.CheckpointError):
        save()


# --- The folder ----------------------------------------------------------------------------------


@quick
def test_only_our_own_drafts_are_deleted(out):
    run(0, out, SMALL, "--stop-after 1")
    ours = [".tmp_0123456789ab", "checkpoints/.tmp_step_00000002_0123456789ab"]
    ours += ["checkpoints/.tmp_old_step_00000001"]
    theirs = [".tmp_dir", ".tmp_", ".tmp_0123456789ab.txt", "checkpoints/.tmp_steps"]
    for name in ours + theirs:
        (out / name).mkdir()
    bare(out).succeeds()
    assert {str(path.relative_to(out)) for path in out.rglob(".tmp_*")} == {*theirs}


def test_a_full_disk_leaves_no_drafts(out):
    patch = """
        import pathlib
        def full(path, *_):
            path.touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        before(train.Trainer, "step", lambda _: before(pathlib.Path, "write_text", full), call=1)
    """
    run(0, out, SMALL, "--log-every 1", patch=patch)
    assert status(out) == ("finished", 6) and not [*out.rglob(".tmp_*")]


@linux
@quick
def test_no_file_is_open_when_it_is_pruned_as_nfs_would_keep_its_folder(out):
    patch = """
        import shutil
        def check(path):
            files = [os.path.realpath(f"/proc/self/fd/{x}") for x in os.listdir("/proc/self/fd")]
            assert not any(file.startswith(os.path.realpath(path)) for file in files)
        before(shutil, "rmtree", check)
    """
    assert saved(run(0, out, SMALL, "--save-every 1 --keep-last 1", patch=patch)) == [6]


@quick
def test_a_save_looks_at_few_of_many_milestones_and_a_removed_marker_stays_away(out, monkeypatch):
    for step in range(1, 201):
        (folder := out / f"checkpoints/step_{step:08d}").mkdir(parents=True)
        (folder / "keep.milestone").touch()
    pruner = support.pruning.Pruner(support.run_folder.RunFolder(out, "", print), keep_last=1)
    pruner.after_commit()
    (out / "checkpoints/step_00000100/keep.milestone").unlink()
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    for _ in range(30):
        pruner.after_commit()
    assert len(listed) < 30 * 10 and saved(out) == [x for x in range(1, 201) if x != 100]


@quick
def test_a_later_launch_does_not_put_a_removed_marker_back(out):
    run(0, out, SMALL, "--keep-every 2 --keep-last 1 --stop-after 4")
    (out / "checkpoints/step_00000002/keep.milestone").unlink()
    bare(out).succeeds()
    assert saved(out) == [4, 6]


@linux
def test_the_last_line_names_a_moved_folder_by_its_new_path(out):
    moved = out.with_name("moved")
    patch = f'before(train.Trainer, "step", lambda _: os.rename({str(out)!r}, {str(moved)!r}), 2)'
    job = start(0, out, SMALL, patch=patch).succeeds()
    assert job.output.split()[-1] == str(checkpoint.latest(moved))


@quick
def test_a_log_that_lacks_the_checkpoints_line_takes_linear_time():
    def seconds(n):
        content = b"".join(b'{"step": %d, "note": "%s"}\n' % (x, b"x" * 200) for x in range(n))
        began = time.process_time()
        assert support.logs.cut_at_step(content, n) == (content, b"")
        return time.process_time() - began

    assert seconds(64_000) < 40 * seconds(8_000) + 0.1


@pytest.mark.parametrize("content", ["[1]", "null", "[" * 99_999], ids=len)
def test_a_status_that_is_not_ours_is_replaced(out, content):
    (shutil.copytree(calm(0, SMALL, "--stop-after 2"), out) / "status.json").write_text(content)
    bare(out).succeeds()
    assert_same_run(out, calm(0, SMALL))


@quick
def test_a_deeply_nested_manifest_is_damage(tmp_path):
    (tmp_path / "manifest.json").write_text("[" * 99_999)
    with pytest.raises(checkpoint.Damaged):
        checkpoint.read_manifest(tmp_path)


@quick
@pytest.mark.parametrize(
    "text", ["a = " + "[" * 9999, "steps = " + "9" * 5000, "steps = 0x" + "f" * 5000], ids=len
)
def test_an_absurd_config_file_gets_one_short_line(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(support.errors.UsageError, match=r"a\.toml.{,200}$"):
        plan(["--config", tmp_path / "a.toml"])


@quick
def test_no_word_in_a_path_decides_which_error_it_gets(tmp_path):
    for name in "C compiler notes", "out of memory", "gloo":
        (tmp_path / name).mkdir()
        with pytest.raises(support.errors.UsageError, match=name) as refusal:
            plan(["--data", tmp_path / name])
        assert "--" not in str(refusal.value).replace("--data", "")


@quick
def test_compiling_without_pythons_headers_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(support.compiling.sysconfig, "get_path", lambda _: tmp_path)
    with pytest.raises(support.errors.UsageError, match=r"Python\.h.*--no-compile"):
        support.compiling.check_compiler(support.config.Config(device="cuda"))


@quick
def test_a_mac_is_told_to_flush_its_drive(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(checkpoint.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(checkpoint.fcntl, "fcntl", lambda _, command: calls.append(command))
    checkpoint._write_file(tmp_path / "a", [b"a"])
    checkpoint.fsync(tmp_path)
    assert calls == [51, 51]


def test_a_run_needs_no_path_exists_which_hides_errors_from_python_3_14_on(out):
    patch = """
        import pathlib
        def check(*_):
            caller = sys._getframe(2).f_globals["__name__"]
            assert caller != "checkpoint" and not caller.endswith(ON_THE_FOLDER), caller
        ON_THE_FOLDER = "run_folder", "launches", "pruning", "logs", "admission", "manifests"
        before(pathlib.Path, "exists", check)
    """
    run(0, out, SMALL, ["--init-from", calm(0, SMALL)], "--stop-after 2", patch=patch)
    bare(out, patch=patch).succeeds()


# --- Locks and launchers -------------------------------------------------------------------------

RESTARTS = 'os.environ["TORCHELASTIC_MAX_RESTARTS"] = "3"\n'
FREEZE = 'before(train.Trainer, "step", send(signal.SIGSTOP), call=3)\n'


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_a_file_system_without_locks_is_used_with_a_warning(out, number):
    patch = f'import fcntl; before(fcntl, "flock", fail(OSError({number}, "Unknown error")))'
    job = start(0, out, SMALL, "--save-every 1 --keep-last 1", patch=patch).succeeds()
    assert "WARNING" in job.output and saved(out) == [6]


def test_restarts_work_where_nobody_else_can_touch_a_locked_file(out):
    """As on SMB."""
    patch = f"""{RESTARTS}
import fcntl, io
locked = []
before(fcntl, "flock", lambda file, how: how & fcntl.LOCK_EX and locked.append(file))
def refuse(path, *_):
    for file in (file for file in locked if not file.closed):
        if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno())):
            raise OSError(errno.EACCES, "Permission denied")
before(builtins, "open", refuse), before(io, "open", refuse)
"""
    assert_same_run(run(0, out, SMALL, "--save-every 1", patch=patch), calm(0, SMALL))


def test_two_jobs_whose_launchers_keep_no_logs_do_not_share_a_folder(out):
    nameless = RESTARTS + 'os.environ["TORCHELASTIC_ERROR_FILE"] = ""\n'
    start(0, out, SMALL, patch=nameless + FREEZE)
    wait_until(lambda: steps_logged(out) == 2)
    assert "another job" in start(0, out, SMALL, patch=nameless).fails().output


def test_an_earlier_jobs_launcher_cannot_take_the_lock_from_a_later_job(out):
    earlier = RESTARTS + f'os.environ["TORCHELASTIC_ERROR_FILE"] = "{out.parent / "earlier"}"\n'
    run(0, out, SMALL, "--stop-after 1", patch=earlier)
    bare(out, patch=FREEZE)
    wait_until(lambda: steps_logged(out) == 3)
    assert "another job" in bare(out, patch=earlier).fails().output


@linux
def test_ranks_whose_launcher_died_before_they_ran_leave_and_touch_nothing(out, tmp_path):
    wait = "import os, runpy, sys, time\nfirst = os.getppid()\n"
    wait += f"open({str(tmp_path)!r} + '/up' + os.environ['RANK'], 'w')\n"
    wait += "while os.getppid() == first: time.sleep(0.01)\n"
    wait += "import train; train.main()"
    (tmp_path / "late.py").write_text(wait)
    job = torchrun(2, out, script=[tmp_path / "late.py"])
    wait_until(lambda: len([*tmp_path.glob("up*")]) == 2)
    assert len(job.workers()) == 2
    job.launcher.kill()
    job.wait()
    assert not out.exists()


def test_a_rank_whose_peers_never_come_can_be_stopped(out):
    patch = """
        support.watchdog.Watchdog.JOINING = 0.0
        def never(*_):
            send(signal.SIGTERM)()
            threading.Event().wait()
        before(support.rendezvous, "connect", never)
    """
    assert start(0, out, patch=patch).wait().code == 1 and not out.exists()
