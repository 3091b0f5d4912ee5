"""People's own data."""

import os
import pickle

import numpy as np
import pytest

import support
import train
from harness import (
    MOE,
    TEXT,
    assert_same_run,
    calm,
    plan,
    quick,
    run,
    saved,
    start,
    status,
    tokens_of,
    trainer,
    write_tokens,
)


@quick
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_gives_the_same_tokens_however_it_was_saved(tmp_path, encoding, newline):
    text = "Déjà vu, 世界 🌍\n" * 10
    content = ("\ufeff" if encoding == "utf-16-be" else "") + text.replace("\n", newline)
    (tmp_path / "Mon Résumé.TXT").write_bytes(content.encode(encoding))
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    first, second = tokens_of(["--data", tmp_path])
    assert bytes(first + second) == text.encode() and len(first) == 9 * len(second)


@quick
def test_a_runs_own_folder_inside_the_data_folder_is_not_data(tmp_path, out):
    (tmp_path / "text.txt").write_text(TEXT)
    run(0, out, MOE, ["--data", tmp_path], "--stop-after 3")
    assert_same_run(run(0, out, MOE, ["--data", tmp_path]), calm(0, MOE))


@quick
@pytest.mark.parametrize("kind", ["nanogpt", "llm.c 1", "llm.c 7", "megatron", "npy"])
def test_token_files_are_read_in_order_and_a_damaged_one_is_named(tmp_path, kind):
    names = ["train"] if kind == "nanogpt" else ["web_train_000001", "web_train_000002"]
    for name, part in zip(names, np.split(np.arange(900, 1000), len(names)), strict=True):
        write_tokens(tmp_path / name, kind, part)
    val = write_tokens(tmp_path / ("val" if kind == "nanogpt" else "web_val_0"), kind, range(20))
    (tmp_path / "prepare.py").write_text("# not data")
    flags = ["--data", tmp_path, "--vocab-size", 1000]
    assert tokens_of(flags) == [list(range(900, 1000)), list(range(20))]
    if kind in ("nanogpt", "llm.c 1"):
        assert plan("--seq-len 4", flags[:2]).shape.vocab_size == 50257
    else:
        with pytest.raises(train.UsageError, match="--vocab-size"):
            tokens_of(flags[:2])
    with pytest.raises(train.UsageError, match=f"{names[0]}.*token 907 at position 7"):
        tokens_of(flags, "--vocab-size 907")
    os.truncate(val, val.stat().st_size - (1 if kind == "nanogpt" else 4))
    with pytest.raises(train.UsageError, match=f"{val.name} ends at byte {val.stat().st_size}"):
        tokens_of(flags)


@quick
def test_nanogpts_meta_pkl_gives_the_alphabet_and_never_runs_code(tmp_path):
    write_tokens(tmp_path / "train", "nanogpt", [0, 1, 2] * 30)
    meta = {"vocab_size": 3, "itos": dict(enumerate("ab\n")), "stoi": {"a": 0, "b": 1, "\n": 2}}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    assert plan("--seq-len 4", ["--data", tmp_path]).data.tokenizer.about["alphabet"] == list(
        "ab\n"
    )
    support.formats._read_meta.cache_clear()
    (tmp_path / "meta.pkl").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(train.UsageError, match=r"meta\.pkl"):
        tokens_of(["--data", tmp_path])
    assert not (tmp_path / "ran").exists()


@quick
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("latin.txt", "0123456é".encode("latin-1"), "offset 7.*iconv"),
        ("wide.txt", "no BOM".encode("utf-16-le"), "offset 1.*iconv"),
        ("docs.JSONL", b'{"text": "x"}', "tools.prepare"),
        ("docs.parquet", b"PAR1", "tools.prepare"),
        ("docs.txt.gz", b"\x1f\x8b", "tools.prepare"),
        ("huge.txt", None, "256 MiB.*tools.prepare"),
        ("tokens.bin", b"\1\0" * 999, "dtype"),
        ("tokens.npy", b"not numpy", "header"),
    ],
)
def test_what_is_not_text_or_tokens_is_never_trained_on(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content or b"")
    os.truncate(tmp_path / name, len(content) if content else 257 << 20)
    with pytest.raises(train.UsageError, match=f"{name}.*{advice}"):
        tokens_of(["--data", tmp_path / name])


@quick
def test_start_up_reads_no_more_of_ten_billion_tokens_than_of_a_hundred_million(
    tmp_path, monkeypatch
):
    read, real = [], train.Tokens.read
    monkeypatch.setattr(train.Tokens, "read", lambda *args: read.append(args[2]) or real(*args))
    totals = []
    for size in 10**8, 10**10:
        (path := tmp_path / str(size) / "train.bin").parent.mkdir()
        path.touch()
        os.truncate(path, 2 * size)
        read.clear()
        assert trainer(["--data", path]).step()[0]["loss"] > 0
        totals.append(sum(read))
        path.unlink()
    assert totals[1] < 1.3 * totals[0] < 5e7


@quick
def test_a_bad_token_met_in_training_is_named_and_the_work_so_far_is_saved(out, tmp_path):
    path = write_tokens(tmp_path / "train", "npy", np.zeros(1000))
    patch = f"""
        import numpy
        def spoil(*_):
            numpy.load({str(path)!r}, mmap_mode="r+")[:900] = 7777
        before(train.Trainer, "step", spoil, call=4)
    """
    job = start(0, out, ["--data", path], patch=patch).fails()
    assert "train.npy: token 7777 at position" in job.error
    assert (status(out), saved(out)) == (("failed", 3), [3])
