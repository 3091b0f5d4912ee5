"""A launch says what it changes, and keeps what is in its folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch

import checkpoint
import support
from harness import (
    ENV,
    MOE,
    PATIENCE,
    ROOT,
    TINY,
    assert_same_run,
    calm,
    contents,
    metrics,
    plan,
    quick,
    run,
    saved,
    start,
    status,
    steps_logged,
    wait_until,
    words,
)


@quick
def test_a_resume_names_each_changed_setting_with_both_values(out):
    run(0, out, "--lr 0.000125 --beta2 0.875 --stop-after 3")
    output = start(0, out, "--beta2 0.95").succeeds().output
    for flag, old, new in ("--lr", "0.000125", "0.01"), ("--beta2", "0.875", "0.95"):
        assert any({flag, old, new} <= set(line.split()) for line in output.splitlines())
    assert "--beta1" not in output


@quick
def test_what_an_earlier_launch_kept_goes_only_if_keep_last_is_given(out):
    flags = "--steps 20 --save-every 1"
    run(0, out, flags, "--keep-last 0 --stop-after 4")
    assert saved(run(0, out, flags, "--stop-after 9")) == [*range(1, 10)]
    assert saved(run(0, out, flags, "--stop-after 11")) == [*range(1, 12)]
    assert saved(run(0, out, flags, "--stop-after 12 --keep-last 2")) == [11, 12]


@quick
def test_milestones_are_saved_and_outlive_later_launches(out):
    assert saved(run(2, out, "--steps 12 --keep-every 2 --keep-last 1 --stop-after 5")) == [2, 4, 5]
    assert saved(run(0, out, "--steps 12 --keep-every 5 --keep-last 1")) == [2, 4, 5, 10, 12]


@quick
def test_fewer_steps_than_a_stopped_run_has_taken_are_refused(out):
    before = contents(run(0, out, "--stop-after 4"))
    assert "--steps above 4" in start(0, out, "--steps 3").fails().error
    assert contents(out) == before and status(out) == ("stopped", 4)


@quick
def test_init_from_must_name_what_the_run_began_from(out, tmp_path):
    base = shutil.copytree(calm(0, MOE), tmp_path / "base")
    other = calm(0, MOE, "--lr 0.02")
    scratch = run(0, tmp_path / "scratch", MOE, "--stop-after 1")
    run(0, out, ["--init-from", base], "--stop-after 1")
    run(0, out, MOE, "--stop-after 2")  # the flag may be left out, and the run remembers
    for folder, flag in (scratch, "--init-from"), (out, "--init-from"), (out, "--branch-from"):
        before = contents(folder)
        assert flag in start(0, folder, [flag, other]).fails().error
        assert contents(folder) == before
    moved = base.rename(tmp_path / "moved")
    run(0, out, ["--init-from", moved], "--stop-after 3")
    shutil.rmtree(moved.rename(base) / "checkpoints")
    assert status(run(0, out, ["--init-from", base])) == ("finished", 6)


def test_a_branch_equals_its_trunk_bit_for_bit_and_leaves_it_alone(out):
    trunk = calm(2, MOE, "--keep-every 3")
    before, flags = contents(trunk), ["--branch-from", trunk / "checkpoints/step_00000003"]
    run(2, out, flags, "--stop-after 4")
    run(2, out, flags)
    assert metrics(out) == metrics(trunk)[3:] and contents(trunk) == before
    ours, theirs = checkpoint.latest(out), checkpoint.latest(trunk)
    assert checkpoint.read_state(ours) == checkpoint.read_state(theirs)
    torch.testing.assert_close(*map(checkpoint.read_tensors, (ours, theirs)), rtol=0, atol=0)
    assert "--seed 0" in start(0, out.with_name("new"), flags, "--seed 1").fails().error


@quick
def test_a_cool_down_starts_at_the_rate_where_the_trunk_stood(out, tmp_path):
    base = ["--init-from", calm(0, MOE), "--lr-schedule", "wsd"]
    trunk = run(0, tmp_path / "trunk", base, "--steps 100 --stop-after 20 --eval-every 0")
    run(0, out, base, ["--branch-from", trunk], "--steps 24 --decay-steps 4 --min-lr 0")
    assert metrics(trunk)[-1]["lr"] == 0.01
    rates = [line["lr"] for line in metrics(out) if "lr" in line]
    assert rates == pytest.approx([0.0075, 0.005, 0.0025, 0])


@quick
def test_top_1_routing_learns_from_the_language_loss_by_default(out):
    flags = f"{MOE} --moe-top-k 1 --moe-aux-coef 0 --steps 1"
    for folder, more, learns in (out, "", True), (out / "normed", "--moe-norm-gates", False):
        tensors = checkpoint.read_tensors(checkpoint.latest(run(0, folder, flags, more)))
        assert (tensors["exp_avg.layers.0.experts.router"].abs().max() > 1e-12) == learns


def test_a_fine_tune_takes_its_shape_and_tokenizer_from_its_own_checkpoint(out, tmp_path):
    base = shutil.copytree(calm(0, MOE, "--n-kv-head 1"), tmp_path / "base")
    path = checkpoint.latest(base) / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["model"]["norm_eps"], manifest["tokenizer"]["name"] = 1e-3, "its own"
    path.write_text(json.dumps(manifest | {"crc32": checkpoint._checksum_of_manifest(manifest)}))
    expected = run(0, tmp_path / "calm", ["--init-from", base])

    run(0, out, ["--init-from", base], "--stop-after 2")
    run(0, out, "--stop-after 4")
    shutil.rmtree(base)
    shutil.copytree(calm(0), base)  # another model
    assert_same_run(run(0, out, ["--init-from", base]), expected)
    assert checkpoint.read_manifest(checkpoint.latest(out))["tokenizer"]["name"] == "its own"


def test_a_branch_that_starts_again_takes_the_same_step_of_a_live_trunk(out, tmp_path):
    trunk, flags = (
        run(0, tmp_path / "trunk", "--stop-after 3"),
        ["--branch-from", tmp_path / "trunk"],
    )
    die = 'before(train.Trainer, "step", send(signal.SIGKILL), call=2)'
    start(0, out, flags, patch=die).fails()
    orphan = shutil.copytree(out, tmp_path / "orphan")
    run(0, trunk, "--stop-after 4")
    assert metrics(run(0, out, flags)) == metrics(calm(0))[3:]
    shutil.rmtree(trunk / "checkpoints/step_00000003")
    assert "step_00000003" in start(0, orphan, flags).fails().error


@quick
def test_an_out_dir_inside_a_checkpoint_is_refused_with_advice_that_works(out):
    inside = checkpoint.latest(calm(0, "--stop-after 3"))
    before, error = contents(inside), start(0, inside).fails().error
    run(0, out, error.split(": use ")[1].split(" with ")[0])
    assert metrics(out) == metrics(calm(0))[3:] and contents(inside) == before


@pytest.mark.parametrize("flags", ["--seed 1", "--tp 2"])  # after the lock, and before it
def test_a_refused_resume_is_noted_beside_the_runs_own_status(out, flags):
    def report():
        return json.loads((out / "status.json").read_text())

    shutil.copytree(calm(0), out)
    before = report()
    start(0, out, flags).fails()
    assert flags.split()[0] in report()["refused"] and before.items() <= report().items()
    assert "refused" not in (run(0, out) and report())


# --- Housekeeping never fails a run --------------------------------------------------------------


@quick
def test_a_marker_is_no_part_of_a_checkpoint_even_where_a_release_listed_it(out):
    run(0, out, "--keep-every 4 --stop-after 4")
    path = checkpoint.latest(out) / "manifest.json"
    manifest = json.loads(path.read_text())
    assert "keep.milestone" not in manifest["files"]
    manifest["files"]["keep.milestone"] = {"bytes": 0, "crc32": 0}
    path.write_text(json.dumps(manifest | {"crc32": checkpoint._checksum_of_manifest(manifest)}))
    path.with_name("keep.milestone").unlink()
    assert_same_run(run(0, out, "--keep-last 1 --keep-every 0"), calm(0))
    assert saved(out) == [6]


def test_old_checkpoints_that_are_dangling_links_or_read_only_only_warn(out, tmp_path):
    patch = """
        def refuse(path, *_):
            if "step_00000002" in str(path):
                raise OSError(errno.EROFS, "Read-only file system")
        import pathlib
        before(os, "rename", refuse)
        before(pathlib.Path, "touch", refuse)
    """
    run(0, out, "--save-every 1 --stop-after 4 --keep-last 0")
    shutil.rmtree(first := out / "checkpoints/step_00000001")
    first.symlink_to(tmp_path / "nowhere")
    (third := out / "checkpoints/step_00000003").rename(tmp_path / "archive")
    third.symlink_to(tmp_path / "archive")
    start(0, out, "--stop-after 5", patch=patch).succeeds()
    job = start(0, out, "--keep-last 1", patch=patch).succeeds()
    assert_same_run(out, calm(0))
    assert sorted(os.listdir(out / "checkpoints")) == [f"step_0000000{n}" for n in (1, 2, 6)]
    assert "step_00000002" in job.output and checkpoint.verify(tmp_path / "archive")


@pytest.mark.parametrize("step", [2, 5])  # the second is still under way when the last save begins
def test_a_milestone_that_a_full_disk_loses_is_named(out, step):
    patch = f"""
        def full(path, *_):
            if "step_0000000{step}" in str(path):
                raise OSError(errno.ENOSPC, "No space left on device")
        before(builtins, "open", full)
    """
    job = start(0, out, f"--keep-every {step}", patch=patch).succeeds()
    assert f"step {step} was not saved" in job.output and step not in saved(out)


@quick
def test_a_log_that_cannot_be_written_is_one_line_with_its_real_path(out):
    (run(0, out, "--stop-after 1") / "tensorboard").rename(out / "moved")
    (out / "tensorboard").touch()
    (line,) = start(2, out).fails().error.splitlines()
    assert str(out / "tensorboard") in line and "/proc/" not in line


# --- metrics.jsonl -------------------------------------------------------------------------------


def history(path, resumed):
    folder = support.run_folder.RunFolder(path, "", print)
    return support.logs.History(folder, resumed, support.config.Config())


def line(step):
    return json.dumps({"step": step, "loss": 1.0}) + "\n"


@quick
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([1, "\n", 2, "oops\n", 3, 4, '{"step": 5, "lo'], [1, "\n", 2, "oops\n", 3]),
        ([1, 2, 3, "\n", "my note\n", 4, "\0\0\0"], [1, 2, "my note\n", 3]),
        ([1, 2, '{"step": 3, "l\n', 4, "[]"], [1, 2, "[]\n"]),
        (["\ufeff", 1, 2, line(3).strip()], ["\ufeff", 1, 2, 3]),
    ],
)
def test_a_resume_takes_back_later_steps_and_keeps_every_other_line(tmp_path, before, after):
    def text(parts):
        return "".join(line(part) if isinstance(part, int) else part for part in parts)

    (tmp_path / "metrics.jsonl").write_text(text(before))
    history(tmp_path, 3).add({"step": 4, "loss": 1.0})
    assert (tmp_path / "metrics.jsonl").read_text() == text([*after, 4])


@quick
def test_a_resume_parses_only_the_end_of_the_history(tmp_path, monkeypatch):
    (tmp_path / "metrics.jsonl").write_text("".join(map(line, range(1, 10_001))))
    parsed, real = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or real(text))
    history(tmp_path, 9_995)
    assert len(parsed) < 20 and steps_logged(tmp_path) == 9_995


@quick
def test_another_programs_metrics_are_never_wiped(out):
    out.mkdir()
    (out / "metrics.jsonl").write_text(line(1))
    for _ in range(2):
        assert "metrics.jsonl" in start(0, out).fails().error
    assert (out / "metrics.jsonl").read_text() == line(1)


@quick
def test_a_failure_on_a_full_disk_still_reaches_the_status(out):
    patch = """
        import pathlib
        full = OSError(errno.ENOSPC, "No space left on device")
        def fill(*_):
            before(pathlib.Path, "write_text", fail(full))
            before(os, "fsync", fail(full))
        before(train.Trainer, "step", fill, call=2)
    """
    start(0, out, patch=patch).fails()
    assert status(out) == ("failed", 6)


# --- When the ground moves -----------------------------------------------------------------------

PAUSE = """
    def pause(*_):
        while not os.path.exists({go!r}):
            time.sleep(0.01)
    before(train.Trainer, "step", pause, call=3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere such a run stops")
def test_a_run_follows_its_moved_folder_and_leaves_the_old_name_alone(out, tmp_path):
    patch = PAUSE.format(go=str(tmp_path / "go"))
    first = start(2, out, MOE, "--save-every 1 --keep-last 1", patch=patch)
    wait_until(lambda: steps_logged(out) == 2)
    moved = out.rename(tmp_path / "moved")
    before = contents(run(0, out, "--steps 3 --save-every 1"))
    (tmp_path / "go").touch()
    first.succeeds()
    assert contents(out) == before and saved(moved) == [6]
    assert_same_run(moved, calm(2, MOE))


def test_a_run_whose_folder_is_deleted_stops_and_says_so(out, tmp_path):
    first = start(2, out, "--steps 1000000", patch=PAUSE.format(go=str(tmp_path / "go")))
    wait_until(lambda: steps_logged(out) == 2)
    shutil.rmtree(out)
    before = contents(run(0, out, "--steps 3"))
    (tmp_path / "go").touch()
    assert "deleted" in first.fails().error and contents(out) == before


def save(out, step):
    """And keep only this one."""
    prune = support.pruning.Pruner(support.run_folder.RunFolder(out, "", print), 1).after_commit
    saver, box = checkpoint.Checkpointer(out, after_commit=prune), ("x", (9,), 0, torch.ones(9))
    saver.emergency_save(checkpoint.TrainState(step), [checkpoint.Box(*box)], {}, {})


@quick
def test_a_checkpoint_is_not_pruned_under_its_reader(out):
    save(out, 1)
    with checkpoint.reading(out) as path:
        save(out, 2)
        assert saved(out) == [1, 2] and checkpoint.verify(path)
    save(out, 3)
    assert saved(out) == [3]


@quick
@pytest.mark.parametrize("function", ["newest_first", "latest", "verify"])
def test_a_reader_that_is_overtaken_at_any_point_gets_a_whole_checkpoint(
    out, monkeypatch, function
):
    real, steps = getattr(checkpoint, function), [2]
    save(out, 1)

    def overtaken(*args):
        result = real(*args)
        if steps and threading.current_thread() is threading.main_thread():
            save(out, steps.pop())
        return result

    monkeypatch.setattr(checkpoint, function, overtaken)
    assert checkpoint.read_tensors(out)["x"].tolist() == [1] * 9 and not steps


# --- Cost grows only as the job needs ------------------------------------------------------------


def test_only_rank_0_receives_the_index(out, tmp_path):
    patch = f"""
        import pathlib, pickle
        def note(what):
            print(what, file=open({str(tmp_path / "notes")!r}, "a"))
        def look_at(name, get):
            real = getattr(dist, name)
            def spy(*args, **kwargs):
                real(*args, **kwargs)
                if b"attention.query" in pickle.dumps(get(*args)):
                    note(f"index@{{RANK}}")
            setattr(dist, name, spy)
        look_at("all_gather_object", lambda received, *_: received)
        look_at("broadcast_object_list", lambda received, *_: received)
        look_at("gather_object", lambda _, received, *__: received)
    """
    run(2, out, patch=patch)
    assert {*(tmp_path / "notes").read_text().split()} == {"index@0"}


# --- The keyboard, and closed streams ------------------------------------------------------------


def test_ctrl_c_is_answered_inside_a_long_step_and_a_later_one_quits(out):
    patch = """
        support.watchdog.Watchdog.SECOND_CTRL_C = 0.0
        def endless(*_):  # deaf to Python's handlers, as a long kernel is
            signal.signal(signal.SIGINT, lambda *_: None)
            print("<busy>", flush=True)
            threading.Event().wait()
        before(train.Trainer, "step", endless, call=3)
    """
    job = start(0, out, patch=patch)
    wait_until(lambda: "<busy>" in job.output)
    printed = job.output
    os.kill(*job.pids(), signal.SIGINT)
    wait_until(lambda: job.output != printed)
    assert not job.finished()
    os.kill(*job.pids(), signal.SIGINT)
    assert job.wait().code == 130 and status(out) == ("failed", 2)


def test_closed_standard_streams_change_nothing(out):
    command = words([sys.executable, ROOT / "train.py", "--out-dir", out], TINY, MOE)
    script = 'exec "$@" <&- >&- 2>&-'
    subprocess.run(["sh", "-c", script, "sh", *command], env=ENV, check=True, timeout=PATIENCE)
    assert_same_run(out, calm(0, MOE))


@quick
def test_decay_steps_are_refused_where_they_would_be_ignored():
    with pytest.raises(support.errors.UsageError, match="wsd"):
        plan(TINY, "--decay-steps 2")
