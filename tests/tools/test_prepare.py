"""tools.prepare."""

import gzip
import json
import os
import tracemalloc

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
from tools.prepare import _documents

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
    one, two, other = ([*bpe.encode(text).ids, 0] for text in documents)
    cut = len(one + two) - len(one + two) // 10
    first, second = tokens_of(["--data", tmp_path / "tokens"])
    assert first == (one + two)[:cut] + other[: len(first) - cut]
    assert second == (one + two)[cut:] + other[len(first) - cut :]
    assert len(second) == len(first + second) // 10
    assert plan(["--data", tmp_path / "tokens"]).shape.vocab_size == 280
    assert np.load(tmp_path / "tokens/train_00001.npy").dtype == np.uint16
    (tmp_path / "tokens/train_00001.npy").unlink()
    support.token_files.read_prepared.cache_clear()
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
        ("from_jq", "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode()),
        ("mixed.json", (LINES[0] + "".join(json.dumps(x, indent=2) for x in RECORDS[1:])).encode()),
        ("strings.json", json.dumps(DOCUMENTS).encode()),
        ("strings", json.dumps(DOCUMENTS, indent=1).encode()),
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


def texts_in(path):
    return (
        document.record["text"] for document in _documents.Reader([path], None).documents([path])
    )


@quick
@pytest.mark.parametrize("indent", [None, 1])
def test_a_record_may_be_cut_by_the_end_of_a_block_at_any_place(tmp_path, monkeypatch, indent):
    records = [{"text": f'é🌍\n"{n}', "more": [True, None, -1.5e-7, {}]} for n in range(4)]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    for size in range(1, 90):
        monkeypatch.setattr(support.text_files, "PIECE", size)
        assert list(texts_in(tmp_path / "a.json")) == [record["text"] for record in records]


@quick
@pytest.mark.parametrize("kind", ["array", "torn", "zeros", "one record"])
def test_a_huge_input_is_streamed_or_refused_in_little_memory(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(_documents, "_LONGEST_RECORD", 200_000)
    path, records = tmp_path / "a.json", [{"text": "word " * 800}] * 4000  # 16 MB
    content, refusal = {
        "array": (json.dumps(records), None),
        "torn": ('{"text": "to\n' + "\n".join(map(json.dumps, records)), "line 1: .*not JSON"),
        "zeros": ("\0" * 16_000_000, "line 1: not UTF-8"),
        "one record": (json.dumps({"data": records}), "200,000 characters.*JSON Lines"),
    }[kind]
    path.write_text(content)
    tracemalloc.start()
    try:
        if refusal:
            with pytest.raises(support.errors.UsageError, match=refusal):
                next(texts_in(path))
        else:
            assert sum(1 for _ in texts_in(path)) == len(records)
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


@quick
@pytest.mark.parametrize("flags", ["", "--val-tokens 200"])
def test_each_input_gives_its_part_to_validation_and_an_evaluation_meets_both(tmp_path, bpe, flags):
    inputs = [tmp_path / "prose.txt", tmp_path / "tickets.txt"]
    inputs[0].write_text("x" * 2999)
    inputs[1].write_text("z" * 999)
    folder = prepare_here(tmp_path, inputs, flags)
    val = tokens_of(["--data", folder])[1]
    x, z = bpe.token_to_id("x"), bpe.token_to_id("z")
    part = 50 if flags else 100
    assert val == [x] * (3 * part - 1) + [0] + [z] * (part - 1) + [0]
    assert plan("--seq-len 4", ["--data", folder]).data.corpora[0].val.is_spread


@quick
def test_the_hubs_names_split_its_files_and_no_input_validates_itself(tmp_path, bpe):
    (hub := tmp_path / "hub/data").mkdir(parents=True)
    names = {"train-00000-of-00001-3fa1c09b": "apple", "eval-00000-of-00001-9b2e77c0": "lemon"}
    for name, word in names.items():
        table = pyarrow.Table.from_pylist([{"text": word}] * 3)
        pyarrow.parquet.write_table(table, file := hub / f"{name}.parquet")
    prepare_here(tmp_path, [hub.parent])
    assert documents_of(tmp_path, bpe) == [["apple"] * 3, ["lemon"] * 3]
    with pytest.raises(support.errors.UsageError, match="both trained on and validated on"):
        prepare_here(tmp_path, [file, "--val-data", file], out="again")


@quick
def test_the_advice_on_a_lack_of_memory_is_the_tools_own(tmp_path, bpe, monkeypatch):
    def exhaust(*_):
        raise MemoryError

    (tmp_path / "a.txt").write_text(TEXT)
    monkeypatch.setattr(_documents.Reader, "_documents_of", exhaust)
    with pytest.raises(support.errors.UsageError, match=r"out of memory.*JSON Lines$"):
        prepare_here(tmp_path, [tmp_path / "a.txt"])
