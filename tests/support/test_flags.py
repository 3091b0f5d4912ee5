"""Bad flags get one line, with a remedy that works. Doubtful ones get a warning."""

import random

import pytest

import support
from harness import ROOT, TEXT, TINY, calm, on_meta, plan, quick, start, torchrun, words

SHORTEST = len(TEXT) - len(TEXT) * 9 // 10  # split


def refusal(*flags, world=1):
    with pytest.raises(support.errors.UsageError) as refused:
        plan(*flags, world=world)
    assert "\n" not in str(refused.value)
    return str(refused.value)


@quick
@pytest.mark.parametrize(
    ("world", "flags", "said", "done"),
    [
        (1, "--tp 2", "torchrun starts (1): choose a divisor", "--tp 1"),
        (3, "--tp 3", "--n-head (4): choose a divisor", "--tp 1"),
        (4, "--tp 4 --n-kv-head 2", "--n-kv-head (2): choose a divisor", "--tp 2"),
        (2, "--tp 2 --seq-len 7", "multiple of 2", "--seq-len 8"),
        (2, "--tp 2 --ffn-hidden 33", "multiple of 2", "--ffn-hidden 34"),
        (2, "--cp 2 --seq-len 6", "4 pieces", "--seq-len 8"),
        (8, "--cp 2 --tp 4 --seq-len 12", "multiple of 8", "--seq-len 16"),
        (5, "--pp 5", "raise --n-layer", "--n-layer 5"),
        (4, "--pp 4 --schedule interleaved", "8 chunks", "--n-layer 8"),
        (2, "--pp 2 --virtual-stages 2", "--schedule interleaved", "--schedule interleaved"),
        (2, "--ep 2", "give --n-expert", "--n-expert 4"),
        (2, "--ep 2 --n-expert 3", "multiple of 2", "--n-expert 4"),
        (2, "--ep 2 --etp 2 --n-expert 4", "--ep 2 x --etp 2", "--etp 1"),
        (4, "--optimizer-instances 3", "starts (4)", "--optimizer-instances 2"),
        (1, "--micro-batch-size 3", "--global-batch-size (8)", "--micro-batch-size 2"),
        (1, "--n-embd 18", "multiple of 4", "--n-embd 24"),
        (1, "--n-embd 20", "even --head-dim", "--head-dim 6"),
        (1, "--n-expert 1", "--moe-top-k 1", "--moe-top-k 1"),
        (1, "--n-expert 2 --moe-every 5", "--moe-every 4", "--moe-every 4"),
        (1, "--decay-steps 2", "--lr-schedule wsd", "--lr-schedule wsd"),
        (1, "--decay-steps 5 --lr-schedule wsd", "7 steps", "--steps 7"),
        (1, "--vocab-size 100", "--vocab-size 256", "--vocab-size 256"),
        (1, "--seq-len 1000", f"has {SHORTEST} tokens", f"--seq-len {SHORTEST - 1}"),
    ],
)
def test_an_impossible_run_is_refused_with_a_remedy_that_works(world, flags, said, done):
    assert said in refusal(TINY, flags, world=world)
    plan(TINY, flags, done, world=world)


NAMES = "tp cp pp ep etp optimizer-instances virtual-stages micro-batch-size global-batch-size "
NAMES += "seq-len n-layer n-head n-kv-head n-embd ffn-hidden head-dim n-expert moe-top-k moe-every"


@quick
def test_random_settings_are_refused_in_one_line_or_else_give_a_trainer():
    rng, built = random.Random(0), 0
    for _ in range(300):
        names, world = rng.sample(NAMES.split(), rng.randint(1, 4)), rng.choice([1, 2, 4, 6, 8])
        flags = " ".join(f"--{name} {rng.choice([1, 2, 2, 3, 4, 4, 6, 8])}" for name in names)
        try:
            accepted = plan(TINY, flags, world=world)
        except support.errors.UsageError as error:
            assert "\n" not in str(error)
        else:
            built += bool(on_meta(accepted, world - 1, world).model.layers)
    assert built > 50


@pytest.mark.parametrize("source", ["--init-from", "--branch-from"])
def test_a_flag_that_contradicts_a_checkpoints_model_is_to_be_left_out(source):
    assert refusal(TINY, source, [calm(0)], "--n-layer 2").endswith("not 2: leave that flag out")


@quick
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nproc-per-node 4", "before the script"),
        ("--n-lay 2", "did you mean --n-layer"),
        ("--fsdp", "docs/flags.md"),
        ("run.toml", "--config"),
        ("--steps ten", "--steps"),
        ("--dropout 1", "to 0.999999"),
        ("--lr nan", "from 0"),
        ("--data a --data b", "--data"),
        ("--min-lr 0.1", "--min-lr 0.001"),
        ("--steps 4000000000000000000", "lower --steps"),
        ("--data /no/such/file", "/no/such/file"),
        ("--config /no/such.toml", "/no/such.toml"),
        ("--n-layer 1000 --n-expert 1000", "limit of 131,072"),
        ("--n-layer 2049", "to 2,048"),
        ("--n-embd 2000000", "to 1,048,576"),
        ("--seq-len 20000000", "to 16,777,216"),
        ("--vocab-size 70000000", "to 67,108,864"),
    ],
)
def test_a_bad_flag_is_named(flags, named):
    assert named in refusal(TINY, flags)


@quick
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("n_layers = 2", "--n-layer"),
        ('n_layer = "two"', "int"),
        ("n_layer = 2.5", "int"),
        ("n_layer = true", "--n-layer"),
        ('recompute = "no"', "--recompute"),
        ('schedule = "fast"', "gpipe"),
        ("[model]\nn_layer = 2", "top-level"),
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
        flags = support.flags.parse_flags(words(["--config", preset], "--global-batch-size 12"))
        assert 12 % flags.get("micro_batch_size", 1) == 0


@quick
def test_no_flag_collides_with_torchruns():
    from torch.distributed.run import get_args_parser

    for name in support.config.FIELDS:
        for flag in f"--{name}", support.config.dashed(name):
            assert get_args_parser().parse_args(["train.py", flag, "1"]).training_script_args == [
                flag,
                "1",
            ]


@quick
def test_a_refusal_is_one_line_on_the_console_and_in_torchruns_error_file(out):
    job = torchrun(2, out, "--micro-batch-size 3").fails()
    assert len(job.error.splitlines()) == 1 and "--micro-batch-size 3" in job.error
    assert sum(line.startswith("error: ") for line in job.output.splitlines()) == 1
    plain = start(0, out, "--nproc-per-node 4").fails()
    assert (plain.code, len(plain.output.splitlines()), out.exists()) == (2, 1, False)
