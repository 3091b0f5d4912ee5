"""tools.prepare."""

import gzip
import json
import os

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

import support
from harness import TEXT, plan, prepare, prepare_here, quick, tokens_of
from support.config import Config
from support.data import open_data
from tools._common import tokenizing

DOCUMENTS = ["Déjà vu\n", 'a "[quoted]" \\ {brace},\u2028🌍', TEXT * 20, "last"]
RECORDS = [{"id": [n, None], "text": text} for n, text in enumerate(DOCUMENTS)]
LINES = [json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS]


def documents_of(tmp_path, bpe):
    """Each split's documents."""
    splits = tokens_of(["--data", tmp_path / "tokens"])
    return [bpe.decode(split, False).split("<|endoftext|>")[:-1] for split in splits]


def write_splits(folder):
    folder.mkdir()
    for name, word in {"train": "apple", "validation": "lemon", "test": "stone"}.items():
        (folder / f"{name}.jsonl").write_text((json.dumps({"text": word}) + "\n") * 3)
    (folder / "README.md").write_text("About the data.")
    return folder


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
    support.token_files._read_record.cache_clear()
    with pytest.raises(support.errors.UsageError, match="train_00001"):
        tokens_of(["--data", tmp_path / "tokens"])


@quick
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("docs.jsonl.00", "".join(LINES).encode()),
        ("docs.jl", "".join(LINES).replace("}\n", "}\r\n").encode("utf-16")),
        ("xaa", gzip.compress("".join(LINES).strip().encode())),
        ("joined.txt", b"".join(line.encode("utf-8-sig") for line in LINES)),
        ("array.json", json.dumps(RECORDS, indent=1).encode()),
        ("array", json.dumps(RECORDS).encode()),
        ("from_jq.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode()),
        ("docs.parquet", None),
        ("part-0", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_give_the_same_tokens_however_they_were_saved(tmp_path, bpe, name, content):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / name, 3)
    if content:
        (tmp_path / name).write_bytes(content)
    first, second = tokens_of(["--data", prepare_here(tmp_path, [tmp_path / name])])
    assert first + second == [token for text in DOCUMENTS for token in [*bpe.encode(text).ids, 0]]


@quick
@pytest.mark.parametrize("indent", [None, 1])
def test_a_bad_record_far_into_a_file_is_named_by_its_line(tmp_path, bpe, indent):
    text = (json.dumps({"text": "é", "n": [1]}, indent=indent) + "\n") * 9000
    (tmp_path / "a.json").write_text(text + '{"text": 3}')
    with pytest.raises(support.errors.UsageError, match=f"line {text.count(chr(10)) + 1}:"):
        prepare_here(tmp_path, [tmp_path / "a.json"])


@quick
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "x"}\n{"text": null}', "line 2: the value of 'text' is null"),
        ("a.jsonl", '{"text": "x"\n{"text": "y"}', "line 1: .*not JSON"),
        ("a.jsonl", '{"text": "x"}\n{"text": "y', "line 2: .*not JSON"),
        ("a.jsonl", '{"text": "x"}\n"y"', "line 2: a record must be"),
        ("a.jsonl", '{"text": "x"}\n{"messages": []}', "line 2: .*prepared apart"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "line 1: .*nested"),
        ("a.jsonl", "\n", "no records"),
        ("a.jl", '{"body": "x"}\n{"body": "y"}', "line 1: .*'body'.*--text-key"),
        ("a.json", '[{"text": "x"},\n{"text": "y"}', "truncated"),
        ("a.parquet", "PAR1", "not whole Parquet"),
        ("a.parquet", [{"text": "x"}, {"text": None}], "row 2: the value of 'text' is null"),
        ("a.parquet", [{"body": "x"}], "row 1: .*'body'.*--text-key"),
        ("a.jsonl.zst", "", "unpack"),
        ("train.bin", "12", "tokens already"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named_with_its_cause(tmp_path, bpe, name, content, cause):
    if isinstance(content, str):
        (tmp_path / name).write_text(content)
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), tmp_path / name)
    with pytest.raises(support.errors.UsageError, match=f"{name}.*{cause}"):
        prepare_here(tmp_path, [tmp_path / name])


@quick
@pytest.mark.parametrize("as_folder", [True, False])
def test_names_split_the_files_as_they_do_for_data(tmp_path, bpe, capsys, as_folder):
    folder = write_splits(tmp_path / "splits")
    prepare_here(tmp_path, [folder] if as_folder else sorted(folder.glob("*.jsonl")))
    assert documents_of(tmp_path, bpe) == [["apple"] * 3, ["lemon"] * 3]
    assert "test.jsonl" in capsys.readouterr().out.split("left out")[1]


@quick
def test_val_data_and_val_tokens_choose_what_validates(tmp_path, bpe, capsys):
    folder, size = write_splits(tmp_path / "splits"), len(bpe.encode("stone").ids) + 1
    prepare_here(tmp_path, [folder, "--val-data", folder / "test.jsonl", "--val-tokens", 2 * size])
    assert documents_of(tmp_path, bpe) == [["apple"] * 3, ["stone"] * 2]
    assert "validation.jsonl" in capsys.readouterr().out.split("left out")[1]


@quick
def test_a_run_from_a_model_ends_its_texts_as_its_data_does(tmp_path, bpe):
    (tmp_path / "a.txt").write_text(TEXT)
    cfg = Config(data=str(prepare_here(tmp_path, [tmp_path / "a.txt"], "--end-of-text x")))
    inherited = tokenizing.find(str(tmp_path / "bpe"))
    tokenizer = open_data(cfg, inherited).tokenizer
    assert tokenizer.about["end_of_text"] == bpe.token_to_id("x") != inherited.about["end_of_text"]
    assert tokenizer.files == inherited.files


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
    patch = f"before(os, 'truncate', send(signal.SIG{name}))"
    prepare(tmp_path, [tmp_path / "a.txt"], patch=patch).fails()
    assert not (tmp_path / "tokens").exists()
    for leftover in tmp_path.glob(".*"):
        assert name == "KILL"
        with pytest.raises(support.errors.UsageError):
            tokens_of(["--data", leftover])
