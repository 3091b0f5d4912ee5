"""A run remembers its settings."""

import re
import shutil

import pytest

import checkpoint
from harness import (
    MOE,
    TEXT,
    assert_same_run,
    bare,
    calm,
    contents,
    metrics,
    plan,
    quick,
    run,
    saved,
    start,
    status,
)

UNUSUAL = (
    f"{MOE} --lr-schedule wsd --decay-steps 3 --beta2 0.9 --seed 5 --keep-every 2 --keep-last 1"
)


@quick
def test_a_launch_keeps_what_it_is_not_given_but_the_layout_and_its_own_stop(out):
    run(2, out, UNUSUAL, "--pp 2 --stop-after 1 --time-limit 999")
    branch = out.with_name("branch")
    bare(branch, ["--branch-from", out], ranks=2).succeeds()
    bare(out).succeeds()
    assert_same_run(out, calm(0, UNUSUAL), 1e-9)
    assert saved(out) == saved(branch) == [2, 4, 6]
    assert metrics(branch) == [pytest.approx(line, rel=1e-9) for line in metrics(out)[1:]]


@quick
def test_a_run_that_was_killed_before_its_first_save_keeps_its_settings_too(out):
    kill = 'before(train.Trainer, "step", send(signal.SIGKILL), call=3)'
    start(0, out, MOE, patch=kill).fails()
    bare(out).succeeds()
    assert_same_run(out, calm(0, MOE))


@quick
def test_a_derived_default_follows_its_flag_and_a_given_value_does_not(out):
    def rates(folder, *flags):
        run(0, folder, "--stop-after 1", *flags)
        bare(folder, "--lr 0.1 --stop-after 2").succeeds()
        return checkpoint.read_manifest(checkpoint.latest(folder))["config"]["min_lr"]

    assert (rates(out), rates(out.with_name("given"), "--min-lr 0.002")) == (0.01, 0.002)
    assert [plan("--steps", str(n)).cfg.warmup_steps for n in (30, 600)] == [3, 50]


@quick
@pytest.mark.parametrize(
    "change", ["--lr 0.02", "--global-batch-size 4", "--steps 5", "--dropout 0"]
)
def test_other_settings_in_a_finished_runs_folder_are_refused(out, change):
    before = contents(shutil.copytree(calm(0), out))
    error = start(0, out, change).fails().error
    assert "--branch-from" in error and "new --out-dir" in error and contents(out) == before
    assert status(run(0, out)) == ("finished", 6)


@quick
def test_the_checkpoint_at_which_a_run_finished_is_never_pruned(out):
    run(0, shutil.copytree(calm(0), out), "--steps 9 --save-every 1 --keep-last 1")
    assert saved(out) == [6, 9]


@quick
@pytest.mark.parametrize("is_link", [False, True])
def test_a_run_whose_checkpoints_are_gone_is_refused_and_keeps_its_logs(out, is_link):
    shutil.rmtree(run(0, out, "--stop-after 2") / "checkpoints")
    if is_link:
        (out / "checkpoints").symlink_to(out.with_name("away"))
    before = contents(out)
    assert start(0, out).wait().code == 2 and contents(out) == before


@quick
def test_a_tilde_is_the_home_folder_and_the_command_line_wins_over_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text(TEXT)
    lines = 'out_dir = "~/x"', 'val_data = "~/a.txt"', 'lr_schedule = "wsd"', "decay_steps = 9"
    (tmp_path / "a.toml").write_text("\n".join(lines))
    cfg = plan("--config=~/a.toml --mix=~/a.txt=1 --lr-schedule cosine").cfg
    assert (cfg.out_dir, cfg.val_data, cfg.decay_steps) == (str(tmp_path / "x"), None, None)


@pytest.mark.parametrize("change", ["--epochs 0.01", "--lr 0.5"])
def test_a_branch_that_would_take_no_step_with_its_settings_is_refused(out, change):
    assert "raise --steps" in bare(out, ["--branch-from", calm(0)], change).fails().error


@pytest.mark.parametrize("change", ["--seed 1", "--seq-len 4", "--optimizer muon", "--lr 0.5"])
def test_each_way_out_that_a_refused_resume_names_works(out, change):
    error = start(0, shutil.copytree(calm(0), out), change).fails().error
    for flag in re.findall(r"--\w+-from", error):
        run(0, out.with_name(flag), [flag, out], change, "--steps 7")
    assert out.with_name("--init-from").exists()
