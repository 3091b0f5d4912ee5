"""tools.prepare."""

import gzip
import json
import os

import numpy as np
import pytest
import tokenizers

import support
import train
from harness import TEXT, plan, prepare, quick, tokens_of


@quick
def test_prepare_streams_documents_into_shards_with_end_of_text_between(tmp_path, bpe):
    documents = ["Déjà vu\n", "two\nlines", TEXT * 40]  # the last is cut into several pieces
    (inputs := tmp_path / "inputs").mkdir()
    lines = "\n\n".join(json.dumps({"body": text}) for text in documents[:2])
    (inputs / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (inputs / "b.txt").write_text(documents[2], "utf-16", newline="\r\n")
    prepare(tmp_path, [inputs], "--text-key body --shard-tokens 20000").succeeds()
    expected = [token for text in documents for token in [*bpe.encode(text).ids, 0]]
    first, second = tokens_of(["--data", tmp_path / "tokens"])
    assert first + second == expected and len(second) == len(expected) // 10
    assert plan(["--data", tmp_path / "tokens"]).shape.vocab_size == 280
    assert np.load(tmp_path / "tokens/train_00001.npy").dtype == np.uint16
    (tmp_path / "tokens/train_00001.npy").unlink()
    support.formats._read_dataset_record.cache_clear()
    with pytest.raises(train.UsageError, match="train_00001"):
        tokens_of(["--data", tmp_path / "tokens"])


@quick
def test_prepare_widens_its_dtype_for_a_large_vocabulary(tmp_path):
    vocabulary = {f"w{n}": n for n in range(70000)}
    built = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    built.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    built.save(str(tmp_path / "words.json"))
    (tmp_path / "a.txt").write_text("w69999 " * 99)
    assert (
        "--end-of-text"
        in prepare(tmp_path, [tmp_path / "a.txt"], tokenizer="words.json").fails().output
    )
    prepare(tmp_path, [tmp_path / "a.txt"], "--end-of-text w1", tokenizer="words.json").succeeds()
    assert tokens_of(["--data", tmp_path / "tokens"]) == [[69999] * 90, [69999] * 9 + [1]]


@quick
@pytest.mark.parametrize(
    "line", [b"{broken", b'{"title": "x"}', b'{"text": 3}', b'{"text": "\xe9"}']
)
def test_prepare_names_a_bad_line_and_leaves_nothing(tmp_path, bpe, line):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    job = prepare(tmp_path, [tmp_path / "a.jsonl"]).fails()
    assert "a.jsonl, line 3" in job.output and len(job.output.splitlines()) == 1
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl", "bpe"]


@quick
@pytest.mark.parametrize("stand_in", ["None", "type('Version1', (), {'Tokenizer': object})"])
def test_a_missing_or_unfit_tokenizers_package_gets_the_command_to_install(tmp_path, bpe, stand_in):
    (tmp_path / "a.txt").write_text(TEXT)
    patch = f"sys.modules['tokenizers'] = {stand_in}"
    job = prepare(tmp_path, [tmp_path / "a.txt"], patch=patch).fails()
    assert "'tokenizers<1'" in job.output and len(job.output.splitlines()) == 1


@pytest.mark.parametrize("name", ["TERM", "KILL"])
def test_an_interrupted_prepare_leaves_nothing_that_looks_complete(tmp_path, bpe, name):
    (tmp_path / "a.txt").write_text(TEXT)
    patch = f"import shutil\nbefore(shutil, 'copyfileobj', send(signal.SIG{name}), call=2)"
    prepare(tmp_path, [tmp_path / "a.txt"], patch=patch).fails()
    assert not (tmp_path / "tokens").exists()
    for leftover in tmp_path.glob(".*"):
        assert name == "KILL"
        with pytest.raises(train.UsageError):
            tokens_of(["--data", leftover])
