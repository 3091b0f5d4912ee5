"""A run remembers its held-out data."""

import json
import re

import numpy as np
import pytest

import checkpoint
import support
import support.probe
from harness import (
    SCRATCH,
    WITHOUT_DATA,
    Share,
    assert_same_run,
    plan,
    quick,
    run,
    saved,
    start,
    tokens_of,
    tool,
    words,
    write_tokens,
)


def bare(out, *flags, ranks=0):
    """A launch that has forgotten TINY."""
    return Share(ranks, words(["--out-dir", out], *flags))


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
    loader = support.loader.Loader(cfg, opened, checkpoint.Ranks())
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
