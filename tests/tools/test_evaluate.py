"""tools.evaluate."""

import dataclasses
import json
import math
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import checkpoint
import model
import support
from harness import MOE, TEXT, calm, contents, metrics, quick, run, tool, words, write_tokens
from support.errors import UsageError
from support.token_files import marked
from tools import evaluate, sample

TOKENS = list(TEXT.encode())


def result_of(tmp_path, *flags, of=None):
    evaluate._evaluate(words([of or calm(2, MOE), "--json", tmp_path / ".result"], *flags))
    return json.loads((tmp_path / ".result").read_text())


def mean_loss(tokens, seq_len, scored=None):
    """From the logits, one window at a time."""
    net = sample.load_model(calm(2, MOE), seq_len=seq_len)
    tokens, losses = torch.tensor(tokens), []
    for inputs, targets in zip(tokens[:-1].split(seq_len), tokens[1:].split(seq_len), strict=True):
        losses.append(F.cross_entropy(net(inputs[None])[0], targets, reduction="none"))
    losses = torch.cat(losses)
    return (losses if scored is None else losses[scored[1:]]).mean().item()


@quick
@pytest.mark.parametrize(("length", "seq_len"), [(2, 8), (81, 8), (82, 8), (88, 8), (70, 32)])
def test_every_token_but_the_first_is_scored_once(tmp_path, monkeypatch, length, seq_len):
    monkeypatch.setattr(evaluate, "_BATCH", 24)
    monkeypatch.setattr(evaluate, "_LOGITS", 259 * 9)
    (tmp_path / "a.txt").write_text(TEXT[:length])
    flags = "" if seq_len == 8 else f"--seq-len {seq_len}"  # 8 is the run's
    result = result_of(tmp_path, ["--data", tmp_path / "a.txt"], flags)
    expected = mean_loss(TOKENS[:length], seq_len)
    assert result["tokens"] == length - 1
    assert (result["loss"], result["perplexity"]) == pytest.approx(
        (expected, math.exp(expected)), rel=1e-9
    )


def test_the_command_gives_the_runs_own_validation_loss_and_leaves_the_run_alone(tmp_path):
    run, result = calm(2, MOE), tmp_path / "result.json"
    data = write_tokens(tmp_path / "a", "npy", TOKENS[len(TOKENS) * 9 // 10 :][:89])
    untouched = contents(run)
    tool("evaluate", [run, "--data", data, "--json", result]).succeeds()
    expected = metrics(run)[-1]["val_loss"]
    assert json.loads(result.read_text())["loss"] == pytest.approx(expected, rel=1e-9)
    assert contents(run) == untouched


@quick
def test_of_a_folder_only_what_is_held_out_counts(tmp_path):
    for number, name in enumerate(["test", "train", "val"]):
        write_tokens(tmp_path / f"{name}_0", "npy", TOKENS[20 * number :][:20])
    loss = result_of(tmp_path, ["--data", tmp_path])["loss"]
    assert loss == pytest.approx(mean_loss(TOKENS[40:60], 8), rel=1e-9)
    twice = [tmp_path / "train_0.npy"] * 2
    assert result_of(tmp_path, ["--data", *twice])["tokens"] == 19


def write_chat(folder, scored, seq_len):
    """Conversations of six tokens."""
    entries = np.array([(TOKENS[i], x, i % 6 == 0) for i, x in enumerate(scored)], marked("<u2"))
    np.save(folder / "val_0.npy", entries)
    record = {"tokenizer": {"kind": "bytes", "size": 256}, "shards": [], "seq_len": seq_len}
    (folder / "dataset.json").write_text(json.dumps(record))


@quick
@pytest.mark.parametrize("packed", [None, 6])
def test_of_chat_data_only_the_answers_count(tmp_path, packed):
    scored = [position % 6 in (2, 3, 5) and position not in range(8, 24) for position in range(30)]
    write_chat(tmp_path, scored, packed)
    result = result_of(tmp_path, ["--data", tmp_path])
    assert result["tokens"] == sum(scored)
    assert result["loss"] == pytest.approx(mean_loss(TOKENS[:30], 6, scored), rel=1e-9)


@quick
def test_the_result_is_never_written_over_an_input(tmp_path):
    (data := tmp_path / "data").mkdir()
    write_chat(data, [False, *[True] * 5] * 2, None)
    (tmp_path / "link").symlink_to(data / "val_0.npy")
    run = shutil.copytree(calm(2, MOE), tmp_path / "run")
    manifest = checkpoint.latest(run) / "manifest.json"
    untouched = contents(tmp_path)
    for target in data / "val_0.npy", tmp_path / "link", data / "dataset.json", manifest:
        with pytest.raises(UsageError, match="overwrite"):
            evaluate._evaluate(words([run, "--data", data, "--json", target]))
    assert contents(tmp_path) == untouched
    (data / "result.json").write_text("an older result")
    evaluate._evaluate(words([run, "--data", data, "--json", data / "result.json"]))
    assert json.loads((data / "result.json").read_text())["tokens"] == 10


@quick
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_reported_with_the_name_of_the_file(tmp_path):
    write_chat(tmp_path, [True] * 12, None)
    (tmp_path / ".result").symlink_to("/dev/full")
    with pytest.raises(UsageError, match=r"\.result"):
        result_of(tmp_path, ["--data", tmp_path])


@quick
def test_bad_input_is_refused_by_its_cause(tmp_path):
    write_chat(tmp_path, [False] * 12, 6)
    (tmp_path / "other").mkdir()
    short = write_tokens(tmp_path / "other/short", "npy", [1])
    past = write_tokens(tmp_path / "other/past", "npy", [1, 2, 259])
    gpt2 = write_tokens(tmp_path / "other/gpt2", "llm.c 1", [1, 2, 3])
    for flags, cause in [
        ([tmp_path / "val_0.npy"], "no scored token"),
        ([tmp_path / "val_0.npy", "--seq-len", 8], "packed for --seq-len 6"),
        ([short], "1 token"),
        ([past], "token 259"),
        ([gpt2], "tokenizer"),
        ([past, "--seq-len", 0], "--seq-len"),
        ([past, "--json", tmp_path / "no/result.json"], "--json"),
    ]:
        with pytest.raises(UsageError, match=cause):
            result_of(tmp_path, ["--data", *flags])
    assert not (tmp_path / ".result").exists()


@quick
def test_the_loss_is_the_cross_entropy_whatever_the_head_trains_on(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT[:81])
    net, expected = sample.load_model(calm(2, MOE)), mean_loss(TOKENS[:81], 8)
    add_loss = model.Batch.add_loss

    def focal(batch, name, values, *args, **options):
        add_loss(batch, name, values * (1 - (-values).exp()) ** 2, *args, **options)

    monkeypatch.setattr(model.Batch, "add_loss", focal)
    monkeypatch.setattr(evaluate.loading, "load_model", lambda *_: net)
    result = result_of(tmp_path, ["--data", tmp_path / "a.txt"])
    assert result["loss"] == pytest.approx(expected, rel=1e-9)


# --- Only what was not trained on ----------------------------------------------------------------


def write_text(path, seed):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(np.random.default_rng(seed).integers(97, 123, 2000, "u1").tobytes())
    return path


def scored(tmp_path, of, *paths):
    data = result_of(tmp_path, ["--data", *paths], of=of)["data"]
    return [(os.path.basename(x["path"]), x["start"], x["stop"]) for x in data]


def test_a_copied_checkpoint_knows_what_its_ancestors_trained_on(tmp_path):
    names = "prose/a.txt", "prose/b.txt", "books/c.txt", "other.txt", "tuning.txt"
    a, _, c, other, tuning = (write_text(tmp_path / x, n) for n, x in enumerate(names))
    trunk = run(0, tmp_path / "trunk", ["--data", a.parent], "--steps 1")
    flags = ["--data", c.parent, "--val-data", other, "--branch-from", trunk]
    branch = run(0, tmp_path / "branch", flags, "--steps 2")
    tuned = run(0, tmp_path / "tuned", ["--data", tuning, "--init-from", branch], "--steps 1")
    copy = shutil.copytree(checkpoint.latest(tuned), tmp_path / "copy")
    for folder in trunk, branch, tuned:
        shutil.rmtree(folder)

    ends = [("a.txt", 1800, 2000), ("b.txt", 1800, 2000)]
    assert scored(tmp_path, copy, a.parent) == ends
    new = write_text(a.with_name("new.txt"), 9)
    assert scored(tmp_path, copy, a.parent) == ends
    assert scored(tmp_path, copy, new, c, other) == [("new.txt", 0, 2000), ("other.txt", 0, 2000)]
    assert scored(tmp_path, copy, a.rename(tmp_path / "moved.txt")) == [("moved.txt", 1800, 2000)]
    (edited := tmp_path / "edited.txt").write_text("A preface. " + c.read_text())
    for trained in c.parent, c, edited:
        with pytest.raises(UsageError, match="was trained on"):
            scored(tmp_path, copy, trained)


@quick
def test_of_a_checkpoint_without_a_history_the_data_tells_or_it_is_refused(tmp_path, monkeypatch):
    a = write_text(tmp_path / "prose/a.txt", 0)
    cfg = support.config.Config(data=str(a.parent), seq_len=8)
    old = checkpoint.read_manifest(checkpoint.latest(calm(2, MOE)))
    del old["history"], old["splits"]
    old["data"] = support.data.open_data(cfg, None).record["data"]
    old["config"]["data"] = cfg.data
    net = sample.load_model(calm(2, MOE))
    monkeypatch.setattr(evaluate.loading, "load_model", lambda *_: net)
    monkeypatch.setattr(checkpoint, "read_manifest", lambda _: old)

    assert scored(tmp_path, None, a.parent) == scored(tmp_path, None, a) == [("a.txt", 1800, 2000)]
    write_text(a.with_name("new.txt"), 1)
    with pytest.raises(UsageError, match="has changed since"):
        scored(tmp_path, None, a.parent)
    assert scored(tmp_path, None, write_text(tmp_path / "b.txt", 2)) == [("b.txt", 0, 2000)]


@quick
def test_tokens_that_are_split_anew_at_an_earlier_place_are_known(tmp_path):
    tokens = np.random.default_rng(0).integers(1, 256, 10**6)
    cfg = support.config.Config(data=str(write_tokens(tmp_path / "all", "npy", tokens)))
    data = support.data.open_data(dataclasses.replace(cfg, vocab_size=256), None)
    history = support.history.history_of(data.record)
    files = [write_tokens(tmp_path / f"from_{at}", "npy", tokens[at:]) for at in (899_000, 900_000)]
    parts = evaluate._untrained_parts(support.corpus.open_files(files, None), history)
    assert [part.path for part in parts] == files[1:]


@quick
@pytest.mark.parametrize("has_val_files", [False, True])
def test_a_prepared_folder_that_the_run_never_saw_counts_whole(tmp_path, has_val_files):
    write_tokens(tmp_path / "train_00000", "npy", TOKENS[:90])
    write_tokens(tmp_path / "val_00000", "npy", TOKENS[90:100])
    record = {"tokenizer": {"kind": "bytes"}, "shards": [], "has_val_files": has_val_files}
    (tmp_path / "dataset.json").write_text(json.dumps(record))
    assert result_of(tmp_path, ["--data", tmp_path])["tokens"] == (9 if has_val_files else 99)
