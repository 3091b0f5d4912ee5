"""A run's launches say what it was told, so no interruption turns it into another run."""

import hashlib
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import checkpoint
import support
from harness import (
    ENV,
    KILL,
    PATIENCE,
    ROOT,
    TEXT,
    TINY,
    WITHOUT_DATA,
    assert_same_run,
    bare,
    calm,
    contents,
    edited,
    flip_a_bit,
    launches,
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
from tools.exercise import _power_cuts

SMALL = "--n-layer 1"
FULL_DISK = """
    def full(path, *_):
        if "step_" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
    before(builtins, "open", full)
"""


def killed(job):
    assert job.wait().code == -signal.SIGKILL, job.output
    return job


def line_that_says(word, job):
    (line,) = [line for line in job.output.splitlines() if line.startswith(word)]
    return line


# --- The record ----------------------------------------------------------------------------------


@quick
def test_each_accepted_launch_adds_a_line_and_earlier_ones_never_change(out):
    run(2, out, SMALL, "--stop-after 2")
    before = (out / "launches.jsonl").read_bytes()
    bare(out, "--seed 1").fails()
    bare(out, "--lr 0.02").succeeds()
    bare(out).succeeds()  # it has finished
    assert (out / "launches.jsonl").read_bytes().startswith(before)

    first, second = launches(out)
    assert [(line["step"], line["ranks"]) for line in (first, second)] == [(0, 2), (2, 1)]
    assert second["command"] == ["--out-dir", str(out), "--lr", "0.02"]
    assert second["settings"] == checkpoint.read_manifest(checkpoint.latest(out))["config"]
    assert second["settings"].keys() == support.config.FIELDS.keys()
    assert second["versions"]["torch"] == torch.__version__
    assert second["versions"].keys() == {"nanoshard", "torch", "python"}
    book = [ROOT / f"{name}.py" for name in ("train", "model", "parallel", "checkpoint")]
    for file in *book, *ROOT.glob("support/*.py"):
        checksum = second["sources"].pop(str(file.relative_to(ROOT)))
        assert checksum == hashlib.sha256(file.read_bytes()).hexdigest()
    assert not second["sources"]


@quick
def test_the_line_is_on_the_disk_before_the_first_step(out, tmp_path):
    patch = f"""
        import pathlib, pickle
        from tools.exercise import _power_cuts
        (out := pathlib.Path({str(out)!r})).mkdir()
        moments = (watching := _power_cuts.watching(out)).__enter__()
        def cut(_):
            out.with_name("moment").write_bytes(pickle.dumps(moments[-1]))
            send(signal.SIGKILL)()
        before(train.Trainer, "step", cut)
    """
    killed(start(0, out, SMALL, patch=patch))
    moment = pickle.loads((tmp_path / "moment").read_bytes())
    for number, outcome in enumerate(moment.survivors()):
        (folder := tmp_path / str(number)).mkdir()
        assert launches(_power_cuts.restore(outcome, folder)) == launches(out)


@quick
@pytest.mark.parametrize("torn", [b'{"settings": {"lr": 0.5, "ste', b"\0" * 99])
def test_a_torn_last_line_is_a_launch_that_never_began(out, torn):
    with open(run(0, out, SMALL, "--stop-after 2") / "launches.jsonl", "ab") as file:
        file.write(torn)
    bare(out).succeeds()
    assert_same_run(out, calm(0, SMALL))
    assert len(launches(out)) == 2


@quick
def test_the_record_may_be_saved_by_an_editor_and_a_damaged_line_is_named(out):
    run(0, out, SMALL, "--stop-after 2")
    killed(bare(out, "--lr 0.02", patch=KILL))
    path = out / "launches.jsonl"
    first, second = path.read_bytes().splitlines()
    for damaged in second[:-9], b"[1]", second.replace(b'"lr": 0.02', b'"lr": "fast"'):
        path.write_bytes(first + b"\n" + damaged + b"\n")
        before = contents(out)
        assert "line 2 of" in bare(out).fails().error and contents(out) == before
    path.write_bytes(b"\xef\xbb\xbf" + first + b"\r\n\r\n" + second)
    bare(out, "--stop-after 3").succeeds()
    assert json.loads(path.read_bytes().splitlines()[-1])["settings"]["lr"] == 0.02


@pytest.mark.parametrize("moment", ['train.Trainer, "__init__"', 'os, "replace"'])
def test_a_launch_that_has_been_replaced_cannot_add_a_line(out, moment):
    one_launcher = f"""
        os.environ["TORCHELASTIC_MAX_RESTARTS"] = "3"
        os.environ["TORCHELASTIC_ERROR_FILE"] = "{out.parent / "ours"}"
    """
    freeze = f"""
        def freeze(*_):
            print("<frozen>", flush=True)
            send(signal.SIGSTOP)()
        before({moment}, freeze, call=1)
    """
    run(0, out, SMALL, "--stop-after 2")
    frozen = bare(out, "--lr 0.5", patch=one_launcher + freeze)
    wait_until(lambda: "<frozen>" in frozen.output)
    bare(out, "--stop-after 4", patch=one_launcher).succeeds()
    before = contents(out)
    wait_until(lambda: frozen.finished() or os.kill(*frozen.pids(), signal.SIGCONT))
    assert frozen.code != 0 and contents(out) == before and len(launches(out)) == 2
    assert "refused" not in (out / "status.json").read_text()


# --- A launch that dies before it saves ----------------------------------------------------------


@quick
def test_a_killed_bitwise_run_ends_on_the_undisturbed_digest(out):
    flags = SMALL, "--bitwise --dtype float32 --micro-batch-size 4"
    killed(start(0, out, *flags, patch=KILL))
    bare(out, ranks=2).succeeds()
    assert_same_run(out, calm(0, *flags))


@quick
@pytest.mark.parametrize(
    ("first", "change"),
    [
        ("--steps 3", "--steps 9"),
        ("--stop-after 3", "--lr 0.001"),
        ("--stop-after 3", "--epochs 0.1 --global-batch-size 4 --bitwise --micro-batch-size 2"),
    ],
)
def test_a_change_outlives_the_launch_that_made_it(out, first, change):
    undisturbed = shutil.copytree(run(0, out, SMALL, first), out.with_name("undisturbed"))
    bare(undisturbed, change).succeeds()
    killed(bare(out, change, patch=KILL))
    bare(out).succeeds()
    assert_same_run(out, undisturbed)
    assert status(out)[1] > 3 and metrics(out) != metrics(calm(0, SMALL))


@quick
def test_an_extension_that_is_taken_back_stays_so(out):
    killed(bare(shutil.copytree(calm(0, SMALL), out), "--steps 99", patch=KILL))
    bare(out, "--steps 6").succeeds()
    bare(out).succeeds()
    assert_same_run(out, calm(0, SMALL))


@quick
@pytest.mark.parametrize(("flags", "patch"), [("--lr 1e12 --dtype float32", None), ("", FULL_DISK)])
def test_a_run_that_failed_before_it_saved_goes_on_as_its_user_says(out, flags, patch):
    start(0, out, SMALL, flags, patch=patch).fails()
    bare(out, "--lr 0.01 --dtype float64").succeeds()
    assert_same_run(out, calm(0, SMALL))


@quick
def test_where_nothing_was_saved_a_launch_that_names_its_data_starts_as_it_says(out):
    killed(start(0, out, SMALL, "--qk-norm --beta2 0.5", patch=KILL))
    assert_same_run(run(0, out, SMALL), calm(0, SMALL))


@quick
def test_where_nothing_was_saved_defaults_follow_a_changed_flag(out):
    killed(start(0, out, SMALL, patch=KILL))
    bare(out, "--n-embd 32 --n-head 2").succeeds()
    assert_same_run(out, calm(0, SMALL, "--n-embd 32 --n-head 2"))


@pytest.mark.parametrize("flag", ["--init-from", "--branch-from"])
def test_a_killed_fine_tune_or_branch_starts_from_its_parent_again(out, flag):
    flags = SMALL, f"{flag} {calm(0, SMALL, '--stop-after 2')} --lr 0.005"
    killed(start(0, out, *flags, patch=KILL))
    bare(out).succeeds()
    assert_same_run(out, calm(0, *flags))


def test_a_fine_tune_that_is_stopped_in_its_first_evaluation_makes_up_for_it(out):
    flags = SMALL, f"--init-from {calm(0, SMALL)}"
    start(0, out, *flags, patch='before(train.Trainer, "evaluate", send(signal.SIGTERM))').wait()
    assert (status(out), steps_logged(out)) == (("stopped", 0), 0)
    bare(out).succeeds()
    assert_same_run(out, calm(0, *flags))


@quick
def test_a_killed_run_whose_checkpoints_are_gone_is_refused(out):
    patch = """
        before(train.Trainer, "step", lambda _: savers[0].wait() or send(signal.SIGKILL)(), call=3)
        before(checkpoint.Checkpointer, "save", lambda saver, *_: savers.append(saver))
        savers = []
    """
    killed(start(0, out, SMALL, "--save-every 1", patch=patch))
    shutil.rmtree(out / "checkpoints")
    assert "are gone" in bare(out).fails().error and steps_logged(out) == 2


# --- Damage --------------------------------------------------------------------------------------


@quick
def test_a_damaged_extension_is_replayed(out):
    run(0, out, SMALL, "--bitwise --steps 3")
    whole = shutil.copytree(run(0, out, SMALL, "--bitwise"), out.with_name("whole"))
    flip_a_bit(checkpoint.latest(out) / "rank_00000.bin", 99)
    assert_same_run(run(0, out, SMALL, "--bitwise"), whole)


@pytest.mark.parametrize("change", ["--micro-batch-size 4", "--lr 0.5"])
def test_a_finished_run_whose_last_checkpoint_is_damaged_cannot_become_another(out, change):
    whole = calm(0, SMALL, "--bitwise --save-every 3")
    flip_a_bit(checkpoint.latest(shutil.copytree(whole, out)) / "rank_00000.bin", 99)
    assert change.split()[0] in bare(out, change).fails().error
    bare(out).succeeds()
    assert_same_run(out, whole)


# --- What the opening lines name -----------------------------------------------------------------


@quick
def test_a_resume_names_every_kept_setting_that_is_not_a_default(out):
    flags = "--qk-norm --n-expert 2 --no-moe-norm-gates --head-dim 6 --n-kv-head 2 --init-std 0.5"
    run(0, out, SMALL, flags, "--min-lr 0.002 --beta1 0.9 --stop-after 1")
    job = bare(out, "--stop-after 2").succeeds()
    named = set(re.findall(r"--[\w-]+", line_that_says("kept", job)))
    told = {word for word in words(TINY, flags, "--min-lr") if word.startswith("--")}
    assert named == told - {"--device", "--n-head"}  # the launch's own, and one at its default


def test_a_jump_of_the_learning_rate_is_named_with_both_rates(out):
    extended = bare(shutil.copytree(calm(0, SMALL), out), "--steps 600 --stop-after 7")
    trunk = calm(0, SMALL, "--stop-after 5")
    branch = out.with_name("branch")
    cooled = bare(branch, ["--branch-from", trunk], "--lr-schedule wsd --steps 20 --stop-after 6")
    for job, folder, before in (extended, out, calm(0, SMALL)), (cooled, branch, trunk):
        rates = re.findall(r"\d[\d.e-]*", line_that_says("rate", job.succeeds()))
        wanted = [metrics(before)[-1]["lr"], metrics(folder)[-1]["lr"]]
        assert [*map(float, rates)] == pytest.approx(wanted, rel=0.01)
    assert "rate" not in bare(out, "--stop-after 8").succeeds().output


OWN_FLAG = """\
--- support/config.py
     weight_decay: float = _flag(0.1, "weight decay, on matrices only")
+    sign_grad: bool = _flag(False, "update by the gradient's sign")
"""


def test_a_run_that_used_a_flag_of_the_users_own_needs_it_and_other_edits_are_named(tmp_path, out):
    source, unused = edited(tmp_path, diff=OWN_FLAG), tmp_path / "unused"
    start(0, out, SMALL, "--sign-grad --stop-after 2", source=source).succeeds()
    start(0, unused, SMALL, "--stop-after 2", source=source).succeeds()
    bare(out, "--stop-after 3", source=source).succeeds()
    before = contents(out)
    assert "--sign-grad" in bare(out).fails().error and contents(out) == before
    bare(tmp_path / "branch", ["--branch-from", out]).succeeds()  # as the refusal advises

    output = bare(unused).succeeds().output
    assert re.findall(r"[\w/]+\.py", output) == ["support/config.py"]
    assert_same_run(unused, calm(0, SMALL))


# --- A stop by a signal is no success ------------------------------------------------------------


@pytest.mark.parametrize("name", ["SIGINT", pytest.param("SIGTERM", marks=quick), "SIGUSR1"])
def test_without_a_launcher_a_run_saves_and_then_ends_by_its_signal(out, name):
    job = start(0, out, SMALL, patch=f'before(train.Trainer, "step", send(signal.{name}), call=3)')
    assert job.wait().code == -getattr(signal, name)
    assert (status(out), saved(out)) == (("stopped", 3), [3])


def test_ctrl_c_ends_a_shells_loop(out, tmp_path):
    command = words([sys.executable, ROOT / "train.py", "--out-dir", out], TINY, "--steps 999999")
    script = f'for seed in 0 1; do "$@"; touch {tmp_path}/scored; done'
    shell = subprocess.Popen(
        ["bash", "-c", script, "bash", *command],
        env=ENV,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    )
    try:
        wait_until(lambda: steps_logged(out) or shell.poll() is not None)
        os.killpg(shell.pid, signal.SIGINT)
        wait_until(lambda: shell.poll() is not None or (tmp_path / "scored").exists())
        assert status(out)[0] == "stopped" and not (tmp_path / "scored").exists()
    finally:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait(PATIENCE)


# --- Branches and fine-tunes ---------------------------------------------------------------------


def test_new_data_drops_the_flags_that_described_the_old(out, tmp_path):
    for name in "old", "held":
        np.arange(999, dtype="<u4").clip(max=len(name) * 50).tofile(tmp_path / f"{name}.bin")
    (new := tmp_path / "new").mkdir()
    (new / "train.txt").write_text(TEXT[:3000])
    (new / "val.txt").write_text(TEXT[3000:])
    held = tmp_path / "held.bin"
    old = "--token-dtype uint32", ["--data", tmp_path / "old.bin", "--val-data", held]
    run(0, out, SMALL, *old, "--stop-after 2")

    def settings(*flags):
        cfg = plan(["--branch-from", out], *flags).cfg
        return cfg.token_dtype, cfg.val_data

    assert settings(["--data", new]) == (None, None)
    assert settings() == settings(["--data", tmp_path / "old.bin"]) == ("uint32", str(held))
    moved = shutil.copy(tmp_path / "old.bin", tmp_path / "moved.bin")
    bare(out, ["--data", moved]).succeeds()  # a resume has no new data


@quick
def test_a_fine_tune_stops_by_default_before_its_fourth_epoch(tmp_path):
    def steps(text, *flags):
        (tmp_path / "a.txt").write_text(text)
        the_plan = plan(["--init-from", calm(0, SMALL), "--data", tmp_path / "a.txt"], *flags)
        return the_plan.cfg.steps, len(the_plan.data.corpora[0].train.windows)

    few, n_windows = steps(TEXT)
    assert few * 16 <= 3 * n_windows < (few + 1) * 16
    assert steps(TEXT * 99)[0] == steps(TEXT, "--steps 600")[0] == 600
    assert plan(["--data", tmp_path / "a.txt"]).cfg.steps == 600  # from nothing


# --- Folders of other kinds ----------------------------------------------------------------------


@quick
def test_a_checkpoint_that_is_copied_out_branches_and_resumes_by_itself(out, tmp_path):
    flags = SMALL, "--min-lr 0.002"
    trunk = shutil.copytree(calm(0, *flags, "--stop-after 3"), tmp_path / "trunk")
    alone = shutil.copytree(checkpoint.latest(trunk), tmp_path / "alone")
    shutil.copytree(alone, out / "checkpoints/step_00000003")
    shutil.rmtree(trunk)
    bare(tmp_path / "branch", ["--branch-from", alone]).succeeds()
    bare(out).succeeds()
    assert metrics(out) == metrics(tmp_path / "branch") == metrics(calm(0, *flags))[3:]
    assert [line["step"] for line in launches(out)] == [0, 3]


def test_a_run_that_release_2_began_and_never_saved_keeps_its_flags(out):
    """This is the status.json that it leaves."""
    flags = support.flags.parse_flags(words(TINY, SMALL))
    del flags["device"]
    out.mkdir()
    report = {"state": "running", "step": 0, "launch": "0123456789ab", "flags": flags}
    (out / "status.json").write_text(json.dumps(report))
    (out / "metrics.jsonl").write_text('{"step": 1, "loss": 5.0}\n')
    bare(out).succeeds()
    assert_same_run(out, calm(0, SMALL))

    report = {"state": "running", "step": 4, "launch": "0123456789ab", "saved": True}
    (lost := out.with_name("lost")).mkdir()
    (lost / "status.json").write_text(json.dumps(report))
    assert "are gone" in bare(lost, WITHOUT_DATA).fails().error
