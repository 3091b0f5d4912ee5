"""A run remembers its held-out data."""

import json
import re
import shutil
import zlib

import numpy as np
import pytest

import checkpoint
import support
import support.probe
from harness import (
    SCRATCH,
    WITHOUT_DATA,
    Share,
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
from support.config import Config
from support.data import open_data
from support.errors import UsageError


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
        ("train-00000-of-00001-3fa1c09b.txt eval-00000-of-00001-9b2e77c0.txt", "a", "b"),
        ("train.txt dev_matched.txt evaluation.txt held-out.txt chatTest.txt", "a", "bcd"),
        ("train.txt README.md LICENSE", "a", "a"),
        ("trainset.txt trainingB.txt devset.txt", "ab", "c"),
        ("train/a.txt eval/task/train.txt", "a", "b"),
        ("training_data/wiki.train.txt training_data/wiki.test.txt", "a", "a"),
        ("emma.txt heldout.txt the_turing_test.txt", "ac", "b"),
        ("emma.md holdout/persuasion.md", "a", "b"),
        ("emma.html holdout/persuasion.html", "a", "b"),
        ("corpus.txt corpus_test.txt dev_matched.txt", "a", "c"),
        ("emma.txt persuasion.txt train.py", "abc", "abc"),
        ("train.rs eval.rs main.rs train.sh test/a.rs docs/training.md", "abcdef", "abcdef"),
        ("train/a.py train/test_a.py test/b.py", "ab", "ab"),
        ("train.en valid.en test.en", "a", "b"),
        ("main.py model.py val.txt", "ab", "c"),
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


@quick
@pytest.mark.parametrize(
    "names",
    ["train.txt unseen.txt", "a_train.txt a_test.txt unseen.txt", "train/a.txt unseen/b.txt"],
)
def test_a_name_that_says_nothing_beside_train_is_refused_until_it_says_something(tmp_path, names):
    data = folder_of(tmp_path, names)
    with pytest.raises(UsageError, match=r"unseen.* names no split"):
        tokens_of(["--data", data])
    unseen = next(data.glob("unseen*"))
    unseen.rename(data / f"val_{unseen.name}")
    assert [{*split} for split in tokens_of(["--data", data])] == [
        {ord("a")},
        {ord("a") + len(names.split()) - 1},
    ]


@quick
@pytest.mark.parametrize("val", ["data", "data/a.txt", "copy.txt", "link.txt"])
def test_training_data_does_not_validate_under_any_name(tmp_path, val):
    data = folder_of(tmp_path, "a.txt")
    shutil.copy(data / "a.txt", tmp_path / "copy.txt")
    (tmp_path / "link.txt").symlink_to(data / "a.txt")
    with pytest.raises(UsageError, match="both trained on and validated on"):
        tokens_of(["--data", data, "--val-data", tmp_path / val])


def opened(path, old=None, base=None, **flags):
    cfg = Config(data=path and str(path), seq_len=4, **flags)
    return open_data(cfg, None, old, base)


def manifest_of(data):
    return json.loads(json.dumps(data.record))


@quick
def test_one_source_of_a_mixture_does_not_train_on_what_another_validates_on(tmp_path):
    data = folder_of(tmp_path, "x/train.txt x/val.txt")
    mix = f"{data / 'x'}=1,{data / 'x/val.txt'}="
    with pytest.raises(UsageError, match="both trained on and validated on"):
        opened(None, mix=f"{mix}1")
    assert len(opened(None, mix=f"{mix}0").corpora) == 2


@quick
@pytest.mark.parametrize("parent", ["old", "base"])
def test_a_descendant_does_not_validate_on_what_an_ancestor_trained_on(tmp_path, parent):
    data = folder_of(tmp_path, "prose/a.txt other.txt books/b.txt")
    trunk = opened(data / "prose", val_data=str(data / "other.txt"))
    child = {parent: manifest_of(opened(data / "books", **{parent: manifest_of(trunk)}))}
    with pytest.raises(UsageError, match=r"has been trained on .*a\.txt"):
        opened(data / "prose", **child)
    assert opened(data / "prose", **child, val_data=str(data / "other.txt")).corpora


@quick
def test_a_later_rule_does_not_move_a_recorded_split(tmp_path, monkeypatch):
    data = folder_of(tmp_path, "a.txt b.txt test.txt")
    manifest = manifest_of(opened(data))
    monkeypatch.setattr(support.corpus, "uses_of", lambda names: dict.fromkeys(names, "train"))
    for name in "uses_in_release_1", "uses_in_release_2":
        monkeypatch.setattr(support.corpus, name, support.corpus.uses_of)
    assert manifest_of(opened(data))["data"] != manifest["data"]
    assert manifest_of(opened(data, manifest)) == manifest


@quick
def test_a_branch_trains_on_what_was_added_to_a_file(tmp_path):
    data = folder_of(tmp_path, "a.txt")
    manifest = manifest_of(opened(data))
    (data / "a.txt").write_text("a" * 100 + "b" * 900)
    assert opened(data, manifest).corpora[0].train.length == 900


def fingerprint(text):
    tokens = np.frombuffer(text.encode(), "u1").astype("<u4")
    return f"{len(tokens)} tokens, crc32 {zlib.crc32(tokens):08x}"


@quick
@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        ("corpus.txt dev.txt test.txt", "a" * 100 + "b" * 100 + "c" * 70, "c" * 30),  # 1.0.0
        ("a.csv b.txt", "a" * 100 + "b" * 80, "b" * 20),  # 1.0.0
        ("chatTest.txt train.txt val.txt", "a" * 100 + "b" * 100, "c" * 100),  # 2.0.0
        ("a.txt heldout.txt x_dev.txt x_test.txt", "a" * 100 + "b" * 100, "c" * 100),  # 2.0.0
    ],
    ids=range(4),
)
def test_a_run_that_a_release_began_keeps_its_split_and_records_it(tmp_path, names, train, val):
    data = folder_of(tmp_path, names)
    then = {"train": fingerprint(train), "val": fingerprint(val)}
    old = {"data": then, "config": {"data": str(data), "seq_len": 4}}
    resumed = manifest_of(opened(data, old))
    assert resumed["data"] == then
    assert sum(resumed["history"]["trained"].values()) == len(train)
    assert manifest_of(opened(data, resumed)) == resumed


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
