"""A run remembers its settings, its code and its held-out data."""

import json
import re
import shutil

import numpy as np
import pytest

import checkpoint
import model
import support
from harness import (
    MOE,
    ROOT,
    SCRATCH,
    TEXT,
    TINY,
    WITHOUT_DATA,
    Share,
    assert_same_run,
    calm,
    contents,
    edited,
    metrics,
    plan,
    quick,
    run,
    saved,
    start,
    status,
    tokens_of,
    tool,
    words,
    write_chat,
    write_tokens,
)
from support import edit_checks
from tools.hf import _oracle


def bare(out, *flags, ranks=0):
    """A launch that has forgotten TINY."""
    return Share(ranks, words(["--out-dir", out], *flags))


# --- Settings ------------------------------------------------------------------------------------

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


# --- Code ----------------------------------------------------------------------------------------

GELU = "-        return F.silu(gate) * up\n+        return F.gelu(gate) * up\n"
REFACTORED = """\
-        return F.silu(gate) * up
+        # The same function.
+        return up * gate / (1 + (-gate).exp())
@@
-        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.eps).to(self.dtype)
+        return (x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * gain).to(self.dtype)
@@
-        stats = softmax_stats_in_blocks(self, x, batch.targets - self.first, batch)
+        batch.log("size", x.square().mean(-1))
+        stats = parallel.softmax_stats(self.logits(x, batch), batch.targets - self.first)
"""


def users_of(out, source):
    """All that reads a run with the code at `source`, each as it ended."""
    commands = [
        ("train", [*TINY.split(), "--steps", 7, "--out-dir", out]),
        ("tools.sample", [out, "--max-tokens", 1]),
        ("tools.evaluate", [out, "--data", SCRATCH / "text.txt"]),
    ]
    return [Share(0, words(argv), entry=entry, source=source).wait() for entry, argv in commands]


def test_other_code_is_refused_with_the_copy_that_fits_and_a_branch_may_change_it(out, tmp_path):
    before = contents(shutil.copytree(calm(0), out))
    (source := edited(tmp_path, diff=GELU), copy := checkpoint.latest(out) / "model.py")
    for job in users_of(out, source):
        assert job.code == 2 and str(copy) in job.output
    assert contents(out) == before and copy.read_bytes() == (ROOT / "model.py").read_bytes()
    for flag in "--branch-from", "--init-from":
        start(0, tmp_path / flag, [flag, out], "--steps 7", source=source).succeeds()
    export = words(["export", tmp_path / "--init-from", tmp_path / "theirs"])
    job = Share(0, export, entry="tools.hf", source=source).fails()
    assert "transformers" in job.output and not (tmp_path / "theirs").exists()


@quick
@pytest.mark.parametrize(
    ("owner", "name", "limit"), [(model.Head, "logits", 50), (model.SwiGLU, "activation", 100)]
)
def test_a_clamp_that_only_large_values_meet_is_noticed(monkeypatch, owner, name, limit):
    manifest, plain = checkpoint.read_manifest(checkpoint.latest(calm(0))), getattr(owner, name)
    shape = model.ModelConfig(**manifest["model"] | {"n_embd": 64})
    before = edit_checks.probe.__wrapped__(shape, 8, 0.0)
    monkeypatch.setattr(owner, name, lambda *args: plain(*args).clamp(-limit, limit))
    assert not edit_checks.fits(shape, before)
    with pytest.raises(support.UsageError, match="transformers"):
        _oracle.check_same_computation(shape, "llama")


@quick
def test_rounding_to_float32_on_the_way_is_not_noticed(monkeypatch):
    shape, plain = model.ModelConfig(256, 32, 4, 2, 64, 64, n_expert=4), model.causal_attention
    before = edit_checks.probe.__wrapped__(shape, 64, 0.0)
    rounded = lambda *qkv: plain(*(x.float() for x in qkv)).double()  # noqa: E731
    monkeypatch.setattr(model, "causal_attention", rounded)
    assert edit_checks.fits(shape, before)


ACROSS_DOCUMENTS = """\
-        attend = functools.partial(attention_in_documents, starts=batch.document_starts)
+        attend = causal_attention
"""
WITH_PADDING = """\
-        total = values.flatten().where(real, 0).sum(dtype=dtype)
+        total = values.sum(dtype=dtype)
"""


@pytest.mark.parametrize("diff", [ACROSS_DOCUMENTS, WITH_PADDING], ids=["documents", "padding"])
def test_an_edit_that_only_packed_data_meets_is_refused_only_there(out, tmp_path, diff):
    source, chat = edited(tmp_path, diff=diff), write_chat(tmp_path / "chat/a.npy", [3, 4] * 40)
    start(0, shutil.copytree(calm(0, MOE), tmp_path / "text"), MOE, source=source).succeeds()
    bare(out, WITHOUT_DATA, MOE, ["--data", chat], "--stop-after 1").succeeds()
    for entry, argv in ("train", ["--out-dir", out]), ("tools.evaluate", [out, "--data", chat]):
        job = Share(0, words(argv), entry=entry, source=source).wait()
        assert job.code == 2 and str(checkpoint.latest(out) / "model.py") in job.output
    bare(out).succeeds()


def test_a_refactoring_is_not_refused(out, tmp_path):
    file = edited(tmp_path, diff=REFACTORED) / "model.py"
    classes = r"\b(Norm|Attention|SwiGLU|FeedForward|Expert|MixtureOfExperts|Embedding)\b"
    file.write_text(re.sub(classes, r"My\1", file.read_text()))
    jobs = users_of(shutil.copytree(calm(0), out), file.parent)
    assert [job.code for job in jobs] == [0, 0, 0], [job.output for job in jobs]


@pytest.mark.parametrize(
    "title",
    [
        "A plain `nn` module",
        "A shared expert",
        "A gate on attention, and another activation",
        "A value residual",
        "A sliding window",
        "A z-loss and a soft cap",
        "Balancing experts without a loss",
        "LoRA on an imported model",
    ],
)
def test_each_edit_of_the_docs_changes_the_probe(tmp_path, title):
    patch = f"""
        from support.edit_checks import agree, probe
        old = checkpoint.read_manifest({str(checkpoint.latest(calm(0, MOE)))!r})
        new, packed = (probe(model.ModelConfig(**old["model"]), 8, 0.1, x) for x in (False, True))
        have_run = len(new["logits"]) == len(packed["logits"]) > 1  # and not hashed the source
        os._exit(7 if have_run and not agree(old["probe"], new) else 0)
    """
    assert start(0, "unused", patch=patch, source=edited(tmp_path, title)).wait().code == 7


@quick
def test_the_probe_is_as_small_for_any_model_and_the_same_in_every_layout_and_dtype(monkeypatch):
    build, sizes = model.Transformer.__init__, []

    def measured(net, *args, **kwargs):
        build(net, *args, **kwargs)
        sizes.append(sum(x.numel() for x in net.parameters()))

    monkeypatch.setattr(model.Transformer, "__init__", measured)
    huge = model.ModelConfig(128256, 126, 128, 8, 16384, 53248, n_expert=256, moe_top_k=8)
    assert len(edit_checks.probe(huge, 2**17, 0.0)["logits"]) > 1 and max(sizes) < 2e6
    runs = calm(0, MOE), calm(2, f"{MOE} --pp 2 --dtype float32")
    first, second = (checkpoint.read_manifest(checkpoint.latest(x))["probe"] for x in runs)
    assert edit_checks.agree(first, second)


@quick
def test_a_format_4_checkpoint_resumes_with_its_settings_and_passes_its_probe(out):
    fixture = ROOT / "tests/fixtures/format_4"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    bare(out, ["--data", SCRATCH / "text.txt"]).succeeds()
    expected = json.loads((fixture / "expected.json").read_text())["losses"]
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected, rel=1e-5)


# --- Held-out data -------------------------------------------------------------------------------


def folder_of(tmp_path, names):
    """The first file is all "a", the second all "b", and so on."""
    for letter, name in zip("abcdefg", names.split(), strict=False):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(letter * 100)
    return tmp_path / "data"


@quick
@pytest.mark.parametrize(
    ("names", "trained", "validated"),
    [
        ("corpus.txt val.txt test.txt", "a", "b"),
        ("corpus.txt test.txt", "a", "a"),
        ("alan.txt the_turing_test.txt", "ab", "ab"),
        ("train.txt dev.txt", "a", "b"),
        ("train.txt eval.txt", "a", "b"),
        ("wiki.train.txt wiki.dev.txt wiki.test.txt", "a", "b"),
        ("model.py train.py test_model.py", "abc", "abc"),
        ("input_validation.py main.py", "ab", "ab"),
        ("code.txt prose.txt", "ab", "ab"),
    ],
)
def test_what_is_held_out(tmp_path, names, trained, validated):
    splits = tokens_of(["--data", folder_of(tmp_path, names)])
    assert [{*map(chr, split)} for split in splits] == [{*trained}, {*validated}]


@quick
def test_a_file_keeps_its_split_when_another_is_added_and_an_evaluation_draws_on_all(tmp_path):
    data = folder_of(tmp_path, "a.txt b.txt c.txt")
    assert bytes(tokens_of(["--data", data])[1]) == b"a" * 10 + b"b" * 10 + b"c" * 10
    cfg, _, opened = plan("--seq-len 2 --eval-tokens 6", ["--data", data])
    loader = support.data.Loader(cfg, opened, checkpoint.Ranks())
    windows = loader.validation(opened.corpora[0], np.arange(3), 3).windows
    assert {*windows.flatten().tolist()} == {*b"abc"}


def test_a_run_that_a_release_began_keeps_its_split(out, tmp_path):
    data = ["--data", folder_of(tmp_path, "corpus.txt dev.txt test.txt")]
    as_then = """
        open_corpus = support.data._open_corpus
        support.data._open_corpus = lambda cfg, path, _: open_corpus(cfg, path, "full")
    """
    run(0, out, data, "--stop-after 2", patch=as_then)
    assert_same_run(run(0, out, data), run(0, tmp_path / "then", data, patch=as_then))
    assert checkpoint.read_manifest(checkpoint.latest(out))["data"]["train"].startswith("270 ")


def test_evaluate_counts_only_what_a_run_held_out_of_its_folder(out, tmp_path):
    run(0, out, ["--data", data := folder_of(tmp_path, "a.txt b.txt")])
    tool("evaluate", [out, "--data", data, "--json", tmp_path / "result.json"]).succeeds()
    assert json.loads((tmp_path / "result.json").read_text())["tokens"] == 19


def test_a_source_of_a_mixture_may_move_but_not_change(out, tmp_path):
    tokens = np.random.default_rng(0).integers(1, 256, 10**6)
    first = write_tokens(tmp_path / "first", "npy", tokens)
    bare(out, WITHOUT_DATA, f"--mix {first}=1,{SCRATCH}/text.txt=1 --stop-after 1").succeeds()
    mix = f"--mix {first.rename(tmp_path / 'z.npy')}=1,{SCRATCH}/text.txt=1"
    bare(out, mix, "--stop-after 2").succeeds()
    tokens[123_456] ^= 1
    write_tokens(tmp_path / "z", "npy", tokens)
    assert "train data" in bare(out).fails().error and saved(out) == [1, 2]


@quick
def test_a_table_is_not_trained_on_as_text(tmp_path, bpe):
    (table := tmp_path / "rows.csv").write_text("id,text\n" + "1,hello\n" * 99)
    prepare = ["--tokenizer", tmp_path / "bpe", "--out", tmp_path / "tokens", table]
    for job in start(0, "unused", ["--data", table]), tool("prepare", prepare):
        assert job.wait().code == 2 and re.search("rows.csv is a table", job.output)
