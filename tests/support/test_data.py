"""People's own data."""

import json
import os
import pickle
import resource
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import support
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
    windows_of,
    write_tokens,
)
from support.config import Config
from support.data import open_data
from support.tokenizer import Tokenizer

MODELS = Tokenizer({"kind": "huggingface", "name": "its", "size": 301, "digest": "0"})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def bare(tokens, dtype="<u2"):
    return np.array(tokens, dtype).tobytes()


def opened(path, inherited=None, **flags):
    return open_data(Config(data=str(path), seq_len=4, **flags), inherited)


def letters(*flags):
    return ["".join(map(chr, dict.fromkeys(split))) for split in tokens_of(*flags)]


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
        with pytest.raises(support.errors.UsageError, match="--vocab-size"):
            tokens_of(flags[:2])
    with pytest.raises(support.errors.UsageError, match=f"{names[0]}.*token 907 at position 7"):
        tokens_of(flags, "--vocab-size 907")
    os.truncate(val, val.stat().st_size - (1 if kind == "nanogpt" else 4))
    with pytest.raises(
        support.errors.UsageError, match=f"{val.name} (has {val.stat().st_size} bytes|is cut short)"
    ):
        tokens_of(flags)


@quick
def test_nanogpts_meta_pkl_gives_the_alphabet_and_never_runs_code(tmp_path):
    write_tokens(tmp_path / "train", "nanogpt", [0, 1, 2] * 30)
    meta = {"vocab_size": 3, "itos": dict(enumerate("ab\n")), "stoi": {"a": 0, "b": 1, "\n": 2}}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    assert plan("--seq-len 4", ["--data", tmp_path]).data.tokenizer.about["alphabet"] == list(
        "ab\n"
    )
    support.token_files._read_meta.cache_clear()
    (tmp_path / "meta.pkl").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(support.errors.UsageError, match=r"meta\.pkl"):
        tokens_of(["--data", tmp_path])
    assert not (tmp_path / "ran").exists()


@quick
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("latin.txt", "0123456é".encode("latin-1"), "line 1.*iconv"),
        ("wide.txt", "no BOM".encode("utf-16-le"), "line 1.*iconv"),
        ("docs.JSONL", b'{"text": "x"}', "tools.prepare"),
        ("docs.jsonl.00", b'{"body": "x"}', "tools.prepare"),
        ("docs.jl", b'{"body": "x"}\n{"body": "y"}\n', "tools.prepare"),
        ("docs.txt", b'{"text": "x"}\n{"text": "y"}\n', "tools.prepare"),
        ("array", b'[\n {\n  "text": "x"\n }\n]', "tools.prepare"),
        ("from_jq", b'{\n  "text": "x"\n}\n{\n  "text": "y"\n}\n', "tools.prepare"),
        ("docs.parquet", b"PAR1", "tools.prepare"),
        ("docs.txt.gz", b"\x1f\x8b", "tools.prepare"),
        ("huge.txt", None, "256 MiB.*tools.prepare"),
        ("tokens.bin", b"\1\0" * 999, "dtype"),
        ("tokens.npy", b"\1\2" * 999, "no header.*--token-dtype uint16"),
        ("cut.npy", b"\x93NUMPY\1\0\x76\0{", "header"),
        ("train.bin", b"PK\3\4" * 99, "torch.save"),
        ("val.bin", bare(range(999), "<i8"), "64 bits"),
    ],
)
def test_what_is_not_text_or_tokens_is_never_trained_on(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content or b"")
    os.truncate(tmp_path / name, len(content) if content else 257 << 20)
    with pytest.raises(support.errors.UsageError, match=f"{name}.*{advice}"):
        tokens_of(["--data", tmp_path / name])


@quick
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("code.jl", 'f(x) = Dict("text" => x)\n'),
        ("events.txt", '{"time": 1}\n'),
        ("notes", '{"text": "an example"}\nand prose about it\n'),
    ],
    ids=["Julia", "JSON that is meant as text", "prose"],
)
def test_text_that_only_resembles_records_is_text(tmp_path, name, text):
    first, second = tokens_of(["--data", write(tmp_path, {name: text * 9})])
    assert bytes(first + second) == text.encode() * 9


@quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_character_or_a_line_end_may_lie_across_two_blocks(tmp_path, encoding):
    text = "🌍a\n" * 2**16  # an odd number of units, so that blocks end at each of them
    text = text if encoding == "utf-8" else text.replace("a", "")
    (tmp_path / "a.txt").write_text(text, encoding, newline="\r\n")
    assert support.text_files.open_text(tmp_path / "a.txt").content.tobytes() == text.encode()
    with open(tmp_path / "a.txt", "ab") as file:
        file.write(b"\xf0")
    with pytest.raises(support.errors.UsageError, match=f"line {2**16 + 1}:"):
        support.text_files.open_text(tmp_path / "a.txt")


@quick
def test_an_emoji_and_a_crlf_do_not_multiply_the_memory_for_text(tmp_path):
    write(tmp_path, {"a.txt": "🌍\r\n" + "plain text\n" * 10**6})
    tracemalloc.start()
    opened(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * (tmp_path / "a.txt").stat().st_size


@quick
def test_the_opening_lines_say_which_files_went_where_and_the_remedies_work(tmp_path):
    titles = {"A Night Train": "a", "The Acid Test": "b", "Val d'Isere": "c", "Devon": "d"}
    books = write(tmp_path / "books", {f"{title}.txt": c * 99 for title, c in titles.items()})
    assert letters(["--data", books]) == ["ad", "c"]
    notes = dict(line.split(": ", 1) for line in opened(books).corpora[0].notes)
    assert notes["training"] == "A Night Train.txt, Devon.txt"
    assert "Val d'Isere.txt" in notes["validation"]
    assert "The Acid Test.txt" in notes["left out"] and "rename" in notes["left out"]
    job = start(0, tmp_path / "out", "--seq-len 4 --steps 0", ["--data", books]).succeeds()
    assert "The Acid Test.txt" in job.output
    other = write(tmp_path, {"other.txt": "e" * 99}) / "other.txt"
    assert letters(["--data", books, "--val-data", other]) == ["ad", "e"]
    assert (
        "left out: The Acid Test.txt, Val d'Isere"
        in opened(books, val_data=other).corpora[0].notes[2]
    )
    (books / "The Acid Test.txt").rename(books / "Acid.txt")
    assert letters(["--data", books]) == ["abd", "c"]


@quick
@pytest.mark.parametrize("name", ["C compiler notes", "out of memory"])
def test_an_empty_folder_is_called_empty_whatever_its_name(tmp_path, name):
    (tmp_path / name).mkdir()
    with pytest.raises(support.errors.UsageError, match="is empty"):
        tokens_of(["--data", tmp_path / name])


@quick
def test_links_give_each_file_once(tmp_path):
    data = write(tmp_path / "data", {"m/a.txt": "a" * 50, "z.txt": "z" * 40})
    write(tmp_path, {"elsewhere/b.txt": "b" * 10, "unrelated.txt": "?"})
    links = {"again": ".", "more": ".", "up": "..", "m/back": "..", "b": "m", "c.txt": "z.txt"}
    for name, target in (links | {"zz": "../elsewhere", "zzz": "../elsewhere"}).items():
        (data / name).symlink_to(target)
    os.mkfifo(data / "pipe")
    assert [bytes(split) for split in tokens_of(["--data", data])] == [
        b"a" * 45 + b"z" * 36 + b"b" * 9,
        b"a" * 5 + b"z" * 4 + b"b",
    ]


@quick
@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("size", [3, 65, 50257, 100278])
def test_tokens_of_32_bits_are_never_read_as_twice_as_many(tmp_path, size, meta):
    tokens = np.random.default_rng(0).integers(size, size=200).tolist()
    write(tmp_path, {"train.bin": bare(tokens[:150], "<u4"), "val.bin": bare(tokens[150:], "<u4")})
    flags = ["--data", tmp_path] + ([] if meta else ["--vocab-size", size])
    write(tmp_path, {"meta.pkl": pickle.dumps({"vocab_size": size})} if meta else {})
    with pytest.raises(support.errors.UsageError, match="--token-dtype uint32"):
        tokens_of(flags)
    assert tokens_of(flags, "--token-dtype uint32") == [tokens[:150], tokens[150:]]


@quick
def test_token_dtype_reads_files_without_a_header_and_contradicts_none(tmp_path):
    tokens, flags = list(range(900, 1000)), ["--vocab-size", 1000, "--data"]
    write(tmp_path, {"raw.npy": bare(tokens), "raw.bin": bare(tokens), "a.txt": TEXT})
    for name in "raw.npy", "raw.bin":
        read = tokens_of(flags, [tmp_path / name], "--token-dtype uint16")
        assert read == [tokens[:90], tokens[90:]]
    named = write_tokens(tmp_path / "train", "npy", tokens).rename(tmp_path / "train.bin")
    assert tokens_of(flags, [named]) == tokens_of(flags, [named], "--token-dtype uint32") == read
    headed = [write_tokens(tmp_path / kind[:3], kind, tokens) for kind in ("llm.c 7", "megatron")]
    for path in named, *headed, tmp_path / "a.txt":
        with pytest.raises(support.errors.UsageError, match=f"(?=.*{path.name}).*--token-dtype"):
            tokens_of(flags, [path], "--token-dtype uint16")
    with pytest.raises(support.errors.UsageError, match="--token-dtype"):
        tokens_of(flags, [tmp_path / "raw.bin"], "--token-dtype uint32")


@quick
@pytest.mark.parametrize("name", ["X", "X.bin", "X.idx", "."])
def test_a_megatron_pair_is_read_and_its_cache_is_not(tmp_path, name):
    write_tokens(tmp_path / "X", "megatron", range(100))
    write(tmp_path, {"X/cache/GPTDataset_indices/0a-GPTDataset-train-description.txt": "{}"})
    for cache in "X/cache/GPTDataset_indices/0a-train-document_index", "X_indexmap_1s_doc_idx":
        np.save(tmp_path / cache, np.zeros(99, np.int32))
    first, second = tokens_of(["--data", tmp_path / name], "--vocab-size 100")
    assert first + second == list(range(100))


@quick
def test_a_folder_of_text_is_not_taken_for_the_cache_of_the_pair_beside_it(tmp_path):
    write_tokens(tmp_path / "X", "megatron", range(100))
    data = opened(write(tmp_path / "X", {"a.txt": TEXT}))
    assert data.corpora[0].train.length + data.corpora[0].val.length == len(TEXT)


@quick
def test_a_model_takes_files_that_name_no_tokenizer_and_refuses_only_tokens_that_it_lacks(tmp_path):
    write_tokens(tmp_path / "train", "nanogpt", range(300))
    data = opened(tmp_path, MODELS, vocab_size=300)  # one token fewer than its tokenizer has
    assert data.tokenizer == MODELS
    write_tokens(tmp_path / "train", "nanogpt", range(301))
    with pytest.raises(support.errors.UsageError, match="token 300 at position 300") as refusal:
        assert opened(tmp_path, MODELS, vocab_size=300).corpora[0].fingerprints
    assert "--vocab-size" not in str(refusal.value)
    write_tokens(tmp_path / "train", "llm.c 1", range(300))
    with pytest.raises(support.errors.UsageError, match="gpt2"):
        opened(tmp_path, MODELS, vocab_size=300)


@quick
def test_files_that_name_two_tokenizers_are_refused_whichever_comes_first(tmp_path):
    write(tmp_path, {"c/dataset.json": json.dumps({"tokenizer": MODELS.about, "shards": []})})
    for name, kind in ("a", "npy"), ("b", "llm.c 1"), ("c/c", "npy"):
        write_tokens(tmp_path / name, kind, range(99))
    with pytest.raises(support.errors.UsageError, match="another tokenizer"):
        opened(tmp_path, vocab_size=50257)


@quick
def test_the_fingerprint_is_the_one_that_older_runs_recorded(tmp_path):
    text = opened(write(tmp_path / "text", {"a.txt": TEXT}))
    tokens = opened(write(tmp_path / "tokens", {"train.bin": bare(range(50000))}))
    assert [text.corpora[0].fingerprints, tokens.corpora[0].fingerprints] == [
        {"train": "4697 tokens, crc32 46d5252d", "val": "522 tokens, crc32 c974b3a5"},
        {"train": "45000 tokens, crc32 1e0b24f1", "val": "5000 tokens, crc32 75c0c711"},
    ]


@quick
@pytest.mark.parametrize("change", ["overwritten", "replaced", "truncated", "extended", "deleted"])
def test_a_token_file_that_changes_under_a_run_is_named(tmp_path, change):
    path = write(tmp_path, {"train.bin": bare(range(1000)), "new": bare([7] * 1000)}) / "train.bin"
    for file in tmp_path.iterdir():
        os.utime(file, (1, 1))
    split = opened(tmp_path).corpora[0].train
    path.chmod(0o600)
    assert windows_of(split, [2], 4).tolist() == [[8, 9, 10, 11, 12]]
    {
        "overwritten": lambda: path.write_bytes(bare([7] * 1000)),
        "replaced": lambda: (tmp_path / "new").replace(path),
        "truncated": lambda: os.truncate(path, 500),
        "extended": lambda: os.truncate(path, 4000),
        "deleted": path.unlink,
    }[change]()
    for number in 2, 200:
        with (
            pytest.raises(support.errors.UsageError, match=r"train\.bin"),
            support.errors.one_line_errors(),
        ):
            windows_of(split, [number], 4)


@quick
def test_a_token_file_may_get_another_inode_number_as_on_fuse(tmp_path):
    path = write(tmp_path, {"train.bin": bare(range(1000))}) / "train.bin"
    corpus = opened(path).corpora[0]
    inode = path.stat().st_ino
    os.replace(shutil.copy2(path, tmp_path / "copy"), path)
    assert path.stat().st_ino != inode
    assert windows_of(corpus.train, [2], 4).tolist() == [[8, 9, 10, 11, 12]]
    assert windows_of(corpus.val, [0], 4).tolist() == [[900, 901, 902, 903, 904]]


@quick
@pytest.mark.parametrize(
    ("about", "kind"),
    [
        ({"kind": "bytes", "size": 256}, "nanogpt"),
        ({"kind": "bytes", "size": 256}, "npy"),
        ({"kind": "characters", "size": 80, "alphabet": ["x"] * 80}, "nanogpt"),
        (MODELS.about | {"size": 50257}, "nanogpt"),
    ],
)
def test_characters_without_their_alphabet_are_not_taken_for_a_models_tokens(tmp_path, about, kind):
    alphabet = sorted(set(TEXT))
    path = write_tokens(tmp_path / "val", kind, [alphabet.index(letter) for letter in TEXT])
    with pytest.raises(support.errors.UsageError, match=r"names no tokenizer.*meta\.pkl"):
        opened(path, Tokenizer(about), vocab_size=about["size"])


@quick
def test_threads_read_thousands_of_shards_with_few_descriptors(tmp_path):
    shards = {f"{n:04d}.bin": bare(range(3 * n, 3 * n + 3)) for n in range(2000)}
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, hard))
    try:
        corpus = opened(
            write(tmp_path, shards | {"val.bin": bare(range(9))}),
            vocab_size=6000,
            token_dtype="uint16",
        ).corpora[0]
        split = corpus.train
        orders = [np.random.default_rng(seed).permutation(1349) for seed in range(4)]
        with ThreadPoolExecutor(4) as pool:
            batches = list(pool.map(lambda order: windows_of(split, order.tolist(), 4), orders))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    for order, windows in zip(orders, batches, strict=True):
        assert (windows == 4 * order[:, None] + np.arange(5)).all()
    assert len("".join(corpus.notes)) < 200 and "1,995 more" in corpus.notes[0]


@quick
def test_start_up_reads_no_more_of_ten_billion_tokens_than_of_a_hundred_million(
    tmp_path, monkeypatch
):
    read, real = [], support.windows.Tokens.read
    monkeypatch.setattr(
        support.windows.Tokens, "read", lambda *args: read.append(args[2]) or real(*args)
    )
    totals = []
    for size in 10**8, 10**10:
        (path := tmp_path / str(size) / "train.bin").parent.mkdir()
        path.touch()
        os.truncate(path, 2 * size)
        read.clear()
        assert trainer(["--data", path]).step()["loss"] > 0
        totals.append(sum(read))
        path.unlink()
    assert totals[1] < 1.3 * totals[0] < 5e7


def test_a_bad_token_met_in_training_is_named_and_the_work_so_far_is_saved(out, tmp_path):
    (path := tmp_path / "train.bin").touch()
    os.truncate(path, 2 * 10**9)  # so large that start-up reads only a sample
    (window,) = support.order.shuffled(np.array([3 * 8 + 7]), (9 * 10**8 - 1) // 8, seed=0)
    np.memmap(path, "<u2")[8 * window + 2] = 7777  # rank 1's, in step 4
    job = start(2, out, ["--data", path]).fails()
    assert f"train.bin: token 7777 at position {8 * window + 2} " in job.error
    assert (status(out), saved(out)) == (("failed", 3), [3])


@quick
def test_a_run_whose_token_file_is_cut_short_saves_and_goes_on_once_it_is_back(out, tmp_path):
    path = write_tokens(tmp_path / "train", "npy", list(TEXT.encode()))
    patch = f"before(train.Trainer, 'step', lambda *_: os.truncate({str(path)!r}, 200), call=3)"
    assert (
        "train.npy was changed" in start(0, out, MOE, ["--data", path], patch=patch).fails().error
    )
    assert status(out)[0] == "failed" and saved(out) in ([2], [3])  # it reads one step ahead
    write_tokens(path, "npy", list(TEXT.encode()))
    assert_same_run(run(0, out, MOE, ["--data", path]), calm(0, MOE))
