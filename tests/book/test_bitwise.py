"""What --bitwise remembers, refuses and costs. Its layouts are in test_layouts.py."""

import os
import random
import re
import signal
import time
from collections import Counter

import pytest
import torch

import checkpoint
import parallel
import support
from harness import (
    MOE,
    ODD_BFLOAT16,
    ODD_FLOAT32,
    TINY,
    Share,
    assert_same_run,
    bare,
    calm,
    digest,
    launches,
    metrics,
    n_parameters,
    on_meta,
    plan,
    quick,
    run,
    saved,
    start,
    steps_logged,
    wait_until,
    words,
)
from support.config import Config
from support.flags import parse_flags
from support.opening import describe_layout
from support.rules import fill_in, problems

# --- Any number of replicas ----------------------------------------------------------------------


@quick
def test_the_default_micro_batch_wastes_little_and_the_rest_is_stated():
    def settings(flags, world):
        return plan(TINY, flags, world=world).cfg

    assert "%" not in describe_layout(settings("", 4), 4)
    assert "11%" in describe_layout(settings("--global-batch-size 16", 3), 3)
    assert settings("--global-batch-size 16", 3).micro_batch_size == 2
    assert settings("--global-batch-size 512", 3).micro_batch_size == 16
    sizes = {
        settings(f"--bitwise --global-batch-size 32 --pp {pp}", n).micro_batch_size
        for n, pp in [(1, 1), (3, 1), (4, 4), (32, 1)]
    }
    assert sizes == {4}


# --- The same bits -------------------------------------------------------------------------------


def test_what_cuts_up_a_micro_batch_is_remembered_and_all_else_may_change(out):
    cuts = "--tp 2 --etp 2 --micro-batch-size 2"
    left_open = re.sub(r"--bitwise|--dtype \w+", "", f"{TINY} {ODD_FLOAT32}")
    run(2, out, ODD_FLOAT32, cuts, "--stop-after 2")
    job = Share(4, words(left_open, ["--out-dir", out], "--ep 2")).succeeds()
    assert_same_run(out, calm(2, ODD_FLOAT32, cuts))
    assert "WARNING" not in job.output

    other = ODD_FLOAT32, "--steps 5 --tp 1 --etp 1"
    assert "--no-bitwise" in start(0, out, *other).fails().error and saved(out)[-1] == 4
    assert digest(run(0, out, *other, "--no-bitwise")) is None


def test_a_resume_keeps_the_threads_and_refuses_others(out):
    def launch(step, choice):
        return start(0, out, f"--n-layer 1 --bitwise --stop-after {step}", patch=choice)

    launch(1, "os.environ['OMP_NUM_THREADS'] = '2'").succeeds()
    launch(2, "del os.environ['OMP_NUM_THREADS']").succeeds()
    assert "--no-bitwise" in launch(3, "os.environ['OMP_NUM_THREADS'] = '1'").fails().error
    assert checkpoint.read_manifest(checkpoint.latest(out))["bitwise"]["threads"] == 2
    assert saved(out) == [1, 2]


@quick
def test_it_trains_as_it_does_without_the_flag():
    flags = f"{MOE} --n-layer 2"
    assert_same_run(calm(0, flags, "--bitwise"), calm(0, flags), 1e-6)


@quick
def test_the_digest_changes_with_any_bit_place_or_name_and_not_with_the_cut():
    def of(*boxes):
        return support.digest.digest([checkpoint.Box(*box) for box in boxes], checkpoint.Ranks())

    x = torch.arange(1.0, 9.0)
    whole = of(("a", (8,), 0, x))
    assert of(("a", (8,), 3, x[3:]), ("a", (8,), 0, x[:3])) == whole
    nudged = torch.cat([x[:7], x[7:].nextafter(x[:1])])
    others = [of(("b", (8,), 0, x)), of(("a", (8,), 0, x.flip(0))), of(("a", (8,), 0, nudged))]
    assert len({whole, *others}) == 4

    saved = checkpoint.read_tensors(checkpoint.latest(calm(0, ODD_BFLOAT16)))
    assert of(*((name, x.shape, 0, x.flatten()) for name, x in saved.items())) == digest(
        calm(0, ODD_BFLOAT16)
    )


def test_a_gradient_past_the_exact_range_is_skipped_alike_in_every_layout(out):
    patch = """
        def spike(trainer):
            trainer.model.layers[-1].spike = trainer.state.step == 1
        def add_spike(head, x, batch):
            if head.training and getattr(head, "spike", False):
                batch.add_loss("spike", x[..., 0], weight=1e7)
        before(train.Trainer, "step", spike)
        before(model.Head, "forward", add_spike)
    """
    run(3, out, ODD_FLOAT32, patch=patch)
    assert [line.get("skipped") for line in metrics(out)] == [None, True, None, None]
    assert_same_run(out, run(0, out.with_name("alone"), ODD_FLOAT32, patch=patch))


EXPERT_BIAS = """
    def build(expert, setup, name, split, replicas, plain=model.SwiGLU.__init__):
        plain(expert, setup, name, split, replicas)
        expert.bias = setup.parameter(f"{name}.bias", (24,), "bias", split, replicas)
    model.SwiGLU.__init__ = build
    model.SwiGLU.forward = lambda e, x, f=model.SwiGLU.forward: f(e, x + e.bias)
"""


@pytest.mark.parametrize(
    ("layout", "patch", "passes"),
    [
        ("--ep 2", EXPERT_BIAS, True),
        (
            "--ep 2",
            f"{EXPERT_BIAS}\n    support.bitwise._in_own_graph = lambda f, x: f(x)",
            False,
        ),
        (
            "",
            "support.bitwise.add_up_exactly = lambda parts, all_reduce: "
            "all_reduce({name: x.float().sum(0) for name, x in parts.items()})",
            False,
        ),
    ],
    ids=["a plain parameter in an expert", "senders in one graph", "the loss in float32"],
)
def test_verify_compares_bits_and_catches_one_sum_that_is_not_exact(layout, patch, passes):
    job = Share(2, words(TINY, ODD_FLOAT32, layout), patch, "tools.verify").wait()
    assert (job.code, "is wrong at step" in job.error) == (not passes, not passes), job.output


@quick
@pytest.mark.parametrize("shard_weights", [False, True])
def test_the_gradients_take_the_memory_that_the_formula_says(shard_weights):
    flags = "--bitwise --dtype float32 --n-embd 128 --ffn-hidden 128"
    the_plan = plan(TINY, flags, "--shard-weights" * shard_weights, world=4)
    one = on_meta(the_plan, 0, 4)
    held = sum(b.grads.nbytes + b.my_grads.nbytes for b in one.data_parallel.buckets)
    per_parameter = (8 / 4 if shard_weights else 8) + 4 / 4
    assert held == pytest.approx(per_parameter * n_parameters(the_plan.shape), rel=0.005)
    assert all(s.start % 64 == 0 for s in one.optimizer.shares)


# --- A thousand interruptions --------------------------------------------------------------------


def random_layout(rng, flags):
    while True:
        ranks, layout = rng.randint(1, 6), f"--schedule {rng.choice(parallel.SCHEDULES)}"
        layout += "".join(f" --{axis} {rng.choice([1, 1, 2, 3, 4])}" for axis in ("pp", "ep"))
        layout += f" --optimizer-instances {rng.choice([1, 1, 2, 3])}"
        layout += "".join(rng.choice(["", flag]) for flag in (" --shard-weights", " --recompute"))
        if not any(problems(fill_in(Config(**parse_flags(words(flags, layout)))), ranks)):
            return ranks, layout


def random_change(rng, steps):
    """Flags that change the run from the step at which it stands. The first extends it."""
    return rng.choice(
        [
            f"--steps {steps + 100}",
            f"--lr {rng.choice([0.001, 0.002, 0.003])}",
            f"--global-batch-size {rng.choice([4, 8, 12])}",
            f"--beta2 {rng.choice([0.9, 0.99])} --dropout {rng.choice([0, 0.1])}",
            f"--lr-schedule {rng.choice(['cosine', 'wsd', 'constant'])}",
        ]
    )


def interrupt(job, out, rng, n_launches):
    """With a kill or a stop of one rank, at a random moment after the launch has its line."""
    wait_until(lambda: job.finished() or count_launches(out) > n_launches)
    goal = launches(out)[-1]["step"] + rng.choice([0, 1, 1, 2])
    wait_until(lambda: job.finished() or steps_logged(out) >= goal)
    time.sleep(rng.random() * 0.05)  # the random moment within a step or a save
    assert not job.finished(), job.output
    number = rng.choice([signal.SIGKILL, signal.SIGTERM])
    os.kill(rng.choice(job.pids()), number)
    assert job.wait().code == 0 or -signal.SIGKILL in job.codes.values(), job.output
    return number


def count_launches(out):
    path = out / "launches.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.soak
def test_a_thousand_kills_and_stops_in_random_layouts_end_on_the_same_digest(out):
    """Only the first launch has the run's flags. One in ten changes a setting or extends the run,
    and the others are given only a layout. The first few, and half of those that change something,
    are killed before they have saved."""
    count, rng = int(os.environ.get("NANOSHARD_INTERRUPTIONS", 1000)), random.Random(0)
    steps = 9 * count
    flags = f"{TINY} {MOE} --moe-every 2 --dtype bfloat16 --bitwise --micro-batch-size 2 --lr 0.003"
    flags += f" --steps {steps} --eval-every 10 --eval-tokens 40 --save-every 1"
    never_saves = "checkpoint.Checkpointer.save = lambda *_: send(signal.SIGKILL)()"
    changes, seen, ends = [], set(), Counter()
    for number in range(count):
        ranks, layout = random_layout(rng, flags)
        seen.add((ranks, layout))
        change = random_change(rng, steps + number) if number % 10 == 9 else ""
        told = flags if number == 0 else change
        if number < 3 or (change and rng.random() < 0.5):
            job = bare(out, told, layout, ranks=ranks, patch=never_saves).wait()
            assert -signal.SIGKILL in job.codes.values(), job.output
            ends["before a save"] += 1
        else:
            ends[interrupt(bare(out, told, layout, ranks=ranks), out, rng, number).name] += 1
        assert count_launches(out) == number + 1
        if change:
            changes.append((launches(out)[-1]["step"], change))
        print(number, ranks, layout, change, steps_logged(out), flush=True)
    last = steps_logged(out) + 2
    bare(out, f"--stop-after {last}", ranks=2).succeeds()

    # The same changes at the same steps, in one process, each after a clean stop.
    undisturbed, told = out.with_name("undisturbed"), f"{flags} --save-every 0"
    for step, change in [*changes, (last, "")]:
        bare(undisturbed, told, f"--stop-after {step}").succeeds()
        told = change
    assert_same_run(out, undisturbed)
    assert digest(out) == digest(undisturbed) and last > count / 4
    print(f"{len(seen)} layouts, {last} steps, {len(changes)} changes, {ends}, {digest(out)}")
