"""Bad flags get one line, with remedies that work. Doubtful ones get a warning."""

import random
import re

import pytest

import support
from harness import ROOT, TEXT, TINY, calm, plan, quick, start, torchrun
from support.config.constraints import EXPERTS, LIMITS
from support.config.warnings import warnings_for

LONGEST = len(TEXT) - len(TEXT) * 9 // 10 - 1  # window that the validation split has room for


def refusal(*flags, world=1):
    with pytest.raises(support.errors.UsageError) as refused:
        plan(*flags, world=world)
    assert "\n" not in str(refused.value)
    return str(refused.value)


def follow(*flags, world=1):
    """Do as the refusal says, in each of its ways. Every one has to give a run that can start."""
    message = refusal(*flags, world=world)
    remedies = message.split(": use ")[1].split(", or ")
    for remedy in remedies:
        ranks, changes = re.fullmatch(
            r"(?:torchrun --nproc-per-node (\d+)(?: with )?)?(.*)", remedy
        ).groups()
        plan(*flags, changes, world=int(ranks or world))
    return remedies


@quick
@pytest.mark.parametrize(
    ("world", "flags", "remedy"),
    [
        (1, "--tp 2", "torchrun --nproc-per-node 2"),
        (3, "--tp 3", "--tp 1"),
        (4, "--tp 4 --n-kv-head 2", "--tp 2"),
        (2, "--tp 2 --seq-len 7", "--seq-len 8"),
        (2, "--tp 2 --ffn-hidden 33", "--ffn-hidden 34"),
        (2, "--cp 2 --seq-len 6", "--seq-len 8"),
        (8, "--cp 2 --tp 4 --seq-len 12", "--seq-len 16"),
        (8, "--cp 8", "--cp 4"),
        (3, f"--cp 3 --seq-len {LONGEST}", f"--seq-len {LONGEST // 6 * 6}"),
        (5, "--pp 5", "--n-layer 5"),
        (4, "--pp 4 --schedule interleaved", "--n-layer 8"),
        (2, "--pp 2 --virtual-stages 2", "--schedule interleaved"),
        (2, "--ep 2", "--n-expert 4"),
        (2, "--ep 2 --n-expert 3", "--n-expert 4"),
        (2, "--ep 2 --etp 2 --n-expert 4", "--etp 1"),
        (4, "--optimizer-instances 3", "--optimizer-instances 2"),
        (1, "--micro-batch-size 3", "--micro-batch-size 2"),
        (1, "--n-embd 18", "--n-embd 24"),
        (1, "--n-embd 20", "--n-embd 24"),
        (1, "--n-embd 18 --head-dim 5", "--head-dim 6"),
        (1, "--n-expert 1", "--moe-top-k 1"),
        (1, "--n-expert 2 --moe-every 5", "--moe-every 4"),
        (1, "--decay-steps 2", "--lr-schedule wsd"),
        (1, "--decay-steps 5 --lr-schedule wsd", "--decay-steps 4"),
        (1, "--decay-steps 5", "--lr-schedule wsd --decay-steps 4"),
        (1, "--vocab-size 100", "--vocab-size 256"),
    ],
)
def test_an_impossible_run_is_refused_with_values_that_work(world, flags, remedy):
    assert remedy in follow(TINY, flags, world=world)


def random_flags(rng, names):
    sizes = [1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 18]
    flags = [f"--{name} {rng.choice(sizes)}" for name in rng.sample(names, rng.randint(1, 6))]
    return " ".join(flags) + rng.choice(["", "", " --schedule interleaved"])


LAYOUT = "tp cp pp ep etp optimizer-instances virtual-stages micro-batch-size global-batch-size"
LAYOUT += " seq-len decay-steps"
MODEL = "n-layer n-head n-kv-head n-embd ffn-hidden head-dim n-expert moe-top-k moe-every"


def test_every_remedy_works_for_random_settings():
    rng, followed = random.Random(0), 0
    for _ in range(80):
        flags, world = random_flags(rng, f"{LAYOUT} {MODEL}".split()), rng.randint(1, 12)
        try:
            plan(TINY, flags, world=world)
        except support.errors.UsageError:
            followed += len(follow(TINY, flags, world=world))
    assert followed > 100


@pytest.mark.parametrize("source", ["--init-from", "--branch-from"])
def test_no_remedy_changes_what_a_checkpoint_fixes(source):
    rng, base = random.Random(1), f"{TINY} {source} {calm(0)}"
    for _ in range(15):
        flags = random_flags(rng, LAYOUT.split()) + " --ep 2"
        remedies = " ".join(follow(base, flags, world=rng.randint(1, 12)))
        assert source == "--init-from" or "--seq-len" not in remedies
    message = refusal(base, "--n-layer 2 --n-embd 32")
    left = re.sub(f"({message.split('leave out ')[1].replace(' ', '|')}) \\d+", "", base)
    assert plan(left).shape == plan(TINY).shape


@quick
def test_a_sequence_longer_than_the_data_is_cut_to_a_length_that_the_layout_can_split():
    flags = f"{TINY} --cp 3 --tp 2 --seq-len 100000"
    plan(flags, refusal(flags, world=6).split(", or ")[1], world=6)


def test_a_remedy_keeps_the_run_that_is_in_the_folder():
    assert follow(TINY, ["--out-dir", calm(0)], "--pp 8", world=8) == ["--pp 4"]


@quick
def test_on_several_machines_a_remedy_counts_all_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert "or 8 ranks in all" in refusal(TINY, "--tp 4", world=6)


@quick
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nproc-per-node 4", "before the script"),
        ("--n-lay 2", "did you mean --n-layer"),
        ("--fsdp", "use --shard-weights"),
        ("--gradient-accumulation-steps 4", "use --global-batch-size"),
        ("--tensor_model_parallel_size=2", "use --tp"),
        ("--activation_checkpoint.mode full", "use --recompute"),
        ("--training.seq_len 8", "did you mean --seq-len"),
        ("--steps ten", "--steps"),
        ("--dropout 1", "below 1"),
        ("--lr nan", "at least 0"),
        ("--data /no/such/file", "/no/such/file"),
        ("--config /no/such.toml", "/no/such.toml"),
        ("--seq-len 1000", f"--seq-len {LONGEST}"),
        ("--n-layer 1000 --n-expert 1000", f"limit of {EXPERTS:,}"),
    ]
    + [(f"--{name} {limit + 1}", f"limit of {limit:,}") for name, limit in LIMITS.items()],
)
def test_a_bad_flag_is_named(flags, named):
    assert named in refusal(TINY, flags)


def warnings(*flags, world=1):
    given = support.config.flags.parse_flags(" ".join([TINY, *flags]).split())
    return list(warnings_for(support.config.resolve.resolve(given, world).cfg, given, world))


@quick
@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--steps 10 --warmup-steps 50", "--warmup-steps 1"),
        ("--min-lr 0.1", "--min-lr 0.001"),
        ("--n-expert 4 --moe-top-k 1", "--no-moe-norm-gates"),
        ("--init-from BASE", "--lr 1e-4"),
    ],
)
def test_a_doubtful_setting_gets_one_warning_whose_remedy_ends_it(flags, remedy):
    flags = flags.replace("BASE", str(calm(0))) if "BASE" in flags else flags
    (warning,) = warnings(flags)
    assert warning.endswith(remedy) and warnings(flags, remedy) == []


@quick
@pytest.mark.parametrize(
    ("flag", "idle_with", "used_with", "world"),
    [
        ("--moe-top-k 3", "", "--n-expert 4", 1),
        ("--no-moe-norm-gates", "", "--n-expert 4", 1),
        ("--min-lr 0.001", "--lr-schedule constant", "", 1),
        ("--keep-every 7", "", "--steps 7", 1),
        ("--stop-after 7", "", "--steps 8", 1),
        ("--schedule gpipe", "", "--pp 2", 2),
        ("--shard-weights", "--pp 2", "--cp 2", 2),
        ("--shard-weights", "--optimizer-instances 2", "--tp 2 --n-expert 2", 2),
    ],
)
def test_a_flag_without_effect_is_named(flag, idle_with, used_with, world):
    (warning,) = warnings(flag, idle_with, world=world)
    assert warning.startswith(flag.split()[0]) and warnings(flag, used_with, world=world) == []


def test_only_rank_0_warns(out):
    assert start(2, out, "--steps 1").succeeds().output.count("--warmup-steps 0") == 1


@quick
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("n_layers = 2", "--n-layer"),
        ('n_layer = "2"', "int"),
        ("n_layer = true", "int"),
        ('schedule = "fast"', "gpipe"),
        ("[model]\nn_layer = 2", "top level"),
        ("n_layer: 2", "line 1"),
    ],
)
def test_a_bad_config_file_is_refused_by_key(tmp_path, text, named):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(support.errors.UsageError, match=named):
        plan(["--config", tmp_path / "run.toml"])


@quick
def test_flags_override_the_config_file_and_may_use_underscores(tmp_path):
    (tmp_path / "run.toml").write_text(
        "n-layer = 3\nn_head = 2\nlr = 1\nrecompute = true", "utf-16"
    )
    cfg = plan(["--config", tmp_path / "run.toml"], "--n_head=8 --no-recompute").cfg
    assert (cfg.n_layer, cfg.n_head, cfg.lr, cfg.recompute) == (3, 8, 1.0, False)
    for preset in (ROOT / "configs").glob("*.toml"):
        assert support.config.flags.parse_flags(["--config", str(preset)])


@quick
def test_no_flag_collides_with_torchruns():
    from torch.distributed.run import get_args_parser

    for name in support.config.flags.FIELDS:
        for flag in f"--{name}", support.config.flags.dashed(name):
            assert get_args_parser().parse_args(["train.py", flag, "1"]).training_script_args == [
                flag,
                "1",
            ]


@quick
def test_a_refusal_is_one_line_on_the_console_and_in_torchruns_error_file(out):
    job = torchrun(2, out, "--micro-batch-size 3").fails()
    assert len(job.error.splitlines()) == 1 and "--micro-batch-size 2" in job.error
    assert sum(line.startswith("error: ") for line in job.output.splitlines()) == 1
    plain = start(0, out, "--nproc-per-node 4").fails()
    assert (plain.code, len(plain.output.splitlines()), out.exists()) == (2, 1, False)
