"""Resuming, in the same layout and in others."""

import json
import os
import shutil

import pytest
import torch

import checkpoint
import support
from harness import (
    DENSE,
    MOE,
    ROOT,
    SCRATCH,
    TEXT,
    TINY,
    assert_one_history,
    assert_same_run,
    calm,
    contents,
    flip_a_bit,
    metrics,
    plan,
    quick,
    run,
    saved,
    soak,
    start,
    status,
    steps_logged,
    wait_until,
)
from test_e2e import write_counters


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(2, f"{MOE} --pp 2 --dtype float32", marks=quick),
        (0, f"{MOE} --optimizer muon --dtype bfloat16"),
        pytest.param(
            4, "--n-layer 2 --tp 2 --optimizer-instances 2 --n-expert 8 --ep 2", marks=soak
        ),
        (4, f"{DENSE} --n-layer 2 --cp 2 --shard-weights --dtype bfloat16"),
        pytest.param(
            4, f"{MOE} --n-layer 2 --micro-batch-size 4 --tp 2 --pp 2 --etp 2", marks=soak
        ),
    ],
)
def test_resuming_in_the_same_layout_is_exact_to_the_bit(out, ranks, flags):
    flags += " --steps 5 --eval-tokens 40"
    run(ranks, out, flags, "--stop-after 3")
    assert (status(out), saved(out)) == (("stopped", 3), [3])
    assert "val_loss" not in metrics(out)[-1]
    assert_same_run(run(ranks, out, flags), calm(ranks, flags))
    assert_one_history(out, launches=2)


@pytest.mark.parametrize(
    "optimizer", [pytest.param("adamw", marks=quick), pytest.param("muon", marks=soak)]
)
def test_a_run_can_change_its_layout_at_every_step(out, optimizer):
    flags = f"{MOE} --moe-every 2 --tie-embeddings --optimizer {optimizer}"
    layouts = [
        (4, "--tp 2 --pp 2 --ep 2 --schedule interleaved"),
        (0, "--micro-batch-size 2"),
        (3, "--pp 3 --schedule zero-bubble --recompute"),
        (4, "--ep 2 --cp 2 --optimizer-instances 2 --shard-weights"),
        (4, "--tp 4 --etp 4"),
        (2, "--shard-weights"),
    ]
    for step, (ranks, layout) in enumerate(layouts, 1):
        run(ranks, out, flags, layout, f"--stop-after {step}")
    assert_same_run(out, calm(0, flags), 1e-9)


@quick
def test_counters_past_32_bits_survive_a_broadcast_a_save_and_a_resume(out, tmp_path):
    old = shutil.copytree(checkpoint.latest(calm(0)), out / "checkpoints" / f"step_{2**32 + 1}")
    write_counters(old / "manifest.json", checkpoint.TrainState(2**32 + 1, 2**40, 2**33, 2**62))
    alone, steps = shutil.copytree(out, tmp_path / "alone"), f"--steps {2**32 + 5} --eval-every 0"
    run(2, out, steps, f"--stop-after {2**32 + 3}")
    run(4, out, steps, "--pp 2")
    state = checkpoint.read_state(checkpoint.latest(out))
    assert state == checkpoint.TrainState(2**32 + 5, 2**40 + 32, 2**33, 2**62 + 11)
    assert {counter.dtype for counter in state.state_dict().values()} == {torch.int64}
    assert_same_run(out, run(0, alone, steps), 1e-9)


@quick
@pytest.mark.parametrize("value", [-1, 2**63, 1.5, True])
def test_a_counter_out_of_range_is_refused(value):
    with pytest.raises(ValueError, match="consumed_train_samples"):
        checkpoint.TrainState(consumed_train_samples=value)
    state = checkpoint.TrainState()
    state.step = value
    with pytest.raises(ValueError, match="step"):
        state.state_dict()


@quick
def test_a_finished_run_is_left_untouched_and_more_steps_extend_it(out, tmp_path):
    flat = "--lr-schedule constant"
    before = contents(run(0, out, flat, "--steps 4"))
    assert contents(run(2, out, flat, "--steps 4")) == before
    moved = shutil.copy(SCRATCH / "text.txt", tmp_path / "elsewhere.txt")
    assert_same_run(run(0, out, flat, ["--data", moved]), calm(0, flat))


@quick
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--n-layer 2", "--n-layer 4"),
        ("--seq-len 16", "--seq-len 8"),
        ("--seed 1", "--seed 0"),
        ("--optimizer muon", "--optimizer adamw"),
        ("--data CHANGED", "train data"),
    ],
)
def test_another_model_or_other_data_is_refused_and_nothing_is_touched(out, change, named):
    shutil.copytree(calm(0, MOE), out)
    (changed := out.with_name("changed.txt")).write_text(TEXT.replace("10 squared", "01 squared"))
    before = contents(out)
    job = start(0, out, MOE, change.replace("CHANGED", str(changed)), "--steps 9").fails()
    assert named in job.error and "a new --out-dir" in job.error
    assert contents(out) == before


@quick
def test_init_from_takes_the_shape_and_weights_and_starts_at_step_0(out, tmp_path):
    source = shutil.copytree(calm(0, MOE), tmp_path / "source")
    flags = ["--init-from", source, "--tp", 2]  # and no --n-expert
    run(2, out, flags, "--stop-after 1")
    assert metrics(out)[0] == pytest.approx(
        {"step": 0, "val_loss": metrics(source)[-1]["val_loss"]}
    )
    with pytest.raises(support.errors.UsageError, match="--n-layer 4, not 3"):
        plan(TINY, flags, "--n-layer 3", world=2)
    shutil.rmtree(source)  # the same command still resumes
    assert [line["step"] for line in metrics(run(2, out, flags))] == list(range(7))


@quick
def test_a_format_1_checkpoint_still_loads_and_resumes(out):
    fixture = ROOT / "tests" / "fixtures" / "format_1"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    expected = json.loads((fixture / "expected.json").read_text())
    path = checkpoint.latest(out)
    assert vars(checkpoint.read_state(path)) == expected["state"]
    tensors = checkpoint.read_tensors(path)
    sums = {name: float(tensor.double().abs().sum()) for name, tensor in tensors.items()}
    assert sums == pytest.approx(expected["sums"], rel=1e-12)
    run(0, out, expected["flags"])
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected["losses"], rel=1e-5)


@quick
def test_a_newer_format_is_refused_by_name(out):
    manifest = checkpoint.latest(shutil.copytree(calm(0, MOE), out)) / "manifest.json"
    newer = json.loads(manifest.read_text()) | {"format": 99}
    manifest.write_text(json.dumps(newer | {"crc32": checkpoint._checksum_of_manifest(newer)}))
    assert "format 99" in start(0, out, MOE).fails().error
    assert saved(out) == [6]


@quick
def test_loading_notices_a_tensor_that_is_absent_or_only_partly_there():
    path = checkpoint.latest(calm(2, MOE))
    manifest, name = checkpoint.read_manifest(path), "exp_avg.embedding"
    manifest["tensors"][name]["boxes"].pop()
    for wanted in name, "exp_avg.nothing":
        with pytest.raises(checkpoint.CheckpointError, match=wanted):
            checkpoint.load(
                path, manifest, [checkpoint.Box(wanted, (259, 16), 0, torch.empty(259 * 16))]
            )


DAMAGE = {
    "flipped byte": lambda path: flip_a_bit(path / "rank_00001.bin", 999),
    "truncated shard": lambda path: os.truncate(path / "rank_00000.bin", 100),
    "missing shard": lambda path: (path / "rank_00001.bin").unlink(),
    "broken manifest": lambda path: os.truncate(path / "manifest.json", 100),
    "missing manifest": lambda path: (path / "manifest.json").unlink(),
    "changed format": lambda path: (path / "manifest.json").write_text(
        (path / "manifest.json").read_text().replace('"format": 5', '"format": 1')
    ),
    "changed counter": lambda path: flip_a_bit(
        path / "manifest.json", (path / "manifest.json").read_text().index('"step": ') + 8
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(out, damage):
    shutil.copytree(calm(2, MOE, "--save-every 2"), out)
    DAMAGE[damage](checkpoint.latest(out))
    job = start(2, out, MOE, "--save-every 2").succeeds()
    assert "step_00000006" in job.output.split("\n")[0]  # loudly, and first
    assert_same_run(out, calm(2, MOE))
    assert len(list((out / "checkpoints").glob("damaged_step_00000006*"))) == 1
    assert_one_history(out, launches=2)


@quick
def test_with_no_good_checkpoint_a_run_never_starts_again_from_step_0(out):
    DAMAGE["flipped byte"](checkpoint.latest(shutil.copytree(calm(2, MOE), out)))
    before = contents(out)
    for _ in range(2):
        assert "damaged" in start(2, out, MOE).fails().error
    assert contents(out) == before


@quick
def test_a_second_job_is_refused_and_a_dead_jobs_lock_does_not_block(out):
    first = start(0, out, MOE, patch='before(train.Trainer, "step", send(signal.SIGSTOP), call=3)')
    wait_until(lambda: steps_logged(out) == 2)
    assert "another job" in start(2, out, MOE).fails().error
    assert status(out)[0] == "running"
    first.kill()
    first.wait()
    assert_same_run(run(0, out, MOE), calm(0, MOE))
    assert_one_history(out, launches=2)
