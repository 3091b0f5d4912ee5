"""Bad flags get one line, with a remedy."""

import pytest

import support
import train
from harness import ROOT, TEXT, TINY, plan, quick, start, torchrun


@quick
@pytest.mark.parametrize(
    ("world", "flags", "remedy"),
    [
        (1, "--tp 2", "--nproc-per-node 2"),
        (3, "--tp 3", "make --tp 2"),
        (4, "--tp 4 --n-kv-head 2", "make --tp 2"),
        (2, "--tp 2 --seq-len 7", "--seq-len 8"),
        (2, "--tp 2 --ffn-hidden 33", "--ffn-hidden 34"),
        (5, "--pp 5", "--n-layer 5"),
        (4, "--pp 4 --schedule interleaved", "--n-layer 8"),
        (2, "--pp 2 --virtual-stages 2", "--schedule interleaved"),
        (2, "--ep 2", "--n-expert 4"),
        (2, "--ep 2 --n-expert 3", "--n-expert 4"),
        (2, "--ep 2 --etp 2 --n-expert 4", "--ep x --etp 2"),
        (4, "--optimizer-instances 3", "--optimizer-instances 2"),
        (3, "", "--global-batch-size 9"),
        (1, "--micro-batch-size 3", "--micro-batch-size 2"),
        (1, "--n-embd 18", "--n-embd 20"),
        (1, "--n-embd 20", "--n-embd 24"),
        (1, "--n-expert 1", "--moe-top-k 1"),
        (1, "--nproc-per-node 4", "before the script"),
        (1, "--n-lay 2", "did you mean --n-layer"),
        (1, "--steps ten", "--steps"),
        (1, "--dropout 1", "below 1"),
        (1, "--lr nan", "at least 0"),
        (1, "--vocab-size 100", "--vocab-size 256"),
        (1, "--data /no/such/file", "/no/such/file"),
        (1, "--config /no/such.toml", "/no/such.toml"),
        (1, "--seq-len 1000", f"--seq-len {len(TEXT) - len(TEXT) * 9 // 10 - 1}"),
    ],
)
def test_an_impossible_run_is_refused_with_a_value_that_works(world, flags, remedy):
    with pytest.raises(train.UsageError) as refusal:
        plan(TINY, flags, world=world)
    assert remedy in str(refusal.value) and "\n" not in str(refusal.value)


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
    with pytest.raises(train.UsageError, match=named):
        plan(["--config", tmp_path / "run.toml"])


@quick
def test_flags_override_the_config_file_and_may_use_underscores(tmp_path):
    (tmp_path / "run.toml").write_text(
        "n-layer = 3\nn_head = 2\nlr = 1\nrecompute = true", "utf-16"
    )
    cfg = plan(["--config", tmp_path / "run.toml"], "--n_head=8 --no-recompute").cfg
    assert (cfg.n_layer, cfg.n_head, cfg.lr, cfg.recompute) == (3, 8, 1.0, False)
    for preset in (ROOT / "configs").glob("*.toml"):
        assert train.parse_flags(["--config", str(preset)])


@quick
def test_no_flag_collides_with_torchruns():
    from torch.distributed.run import get_args_parser

    for name in support.flags.FIELDS:
        for flag in f"--{name}", support.flags.dashed(name):
            assert get_args_parser().parse_args(["train.py", flag, "1"]).training_script_args == [
                flag,
                "1",
            ]


@quick
def test_a_refusal_is_one_line_on_the_console_and_in_torchruns_error_file(out):
    job = torchrun(2, out, "--global-batch-size 7").fails()
    assert len(job.error.splitlines()) == 1 and "--global-batch-size 8" in job.error
    assert sum(line.startswith("error: ") for line in job.output.splitlines()) == 1
    plain = start(0, out, "--nproc-per-node 4").fails()
    assert (plain.code, len(plain.output.splitlines()), out.exists()) == (2, 1, False)
