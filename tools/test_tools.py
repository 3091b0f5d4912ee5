"""The tools' promises, as tests. They share test_e2e.py's harness."""

import gzip
import itertools
import json
import os
import pickle
import re
import signal
import threading

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import train
from test_e2e import (  # noqa: F401  (the fixtures are used by name)
    DENSE,
    MOE,
    TEXT,
    TINY,
    Launch,
    Share,
    calm,
    metrics,
    no_process_outlives_its_test,
    out,
    plan,
    quick,
    run,
    status,
    steps_logged,
    tokens_of,
    wait_until,
    words,
    write_tokens,
)
from tools import _tokenizer, _traffic, hf, sample


def tool(name, *argv, patch=None):
    return Share(0, words(*argv), patch, entry=f"tools.{name}")


# --- tools.verify --------------------------------------------------------------------------------


def verify(ranks, *flags, patch=None):
    return Share(ranks, words(TINY, "--n-layer 2", *flags), patch, entry="tools.verify")


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(2, f"{DENSE} --tp 2 --optimizer muon", marks=quick),
        (0, "--micro-batch-size 2 --recompute"),
        (
            8,
            f"{MOE} --n-layer 4 --tp 2 --pp 2 --ep 2 --etp 2 --schedule interleaved "
            "--tie-embeddings --micro-batch-size 2",
        ),
        (8, f"{MOE} --pp 2 --ep 2 --optimizer-instances 2 --schedule zero-bubble --recompute"),
        (6, "--n-expert 3 --moe-top-k 1 --moe-aux-coef 0 --tp 2 --ep 3 --global-batch-size 3"),
    ],
)
def test_verify_passes_a_correct_layout_with_the_collectives_of_a_gpu(ranks, flags):
    job = verify(ranks, flags, patch="parallel._has_fast_collectives = lambda x: True").succeeds()
    assert "layers.1.attention.query" in job.output


def test_verify_runs_as_documented_under_a_launch_of_its_own():
    job = Launch(2, words(TINY, MOE, "--ep 2"), script="-m tools.verify").succeeds()
    assert not (job.folder / "out").exists()


# Each trap changes one thing in the layout under test. The reference is one process, whose groups
# have one rank, and is left as it is.
EDIT_MESH = """
import dataclasses
build = parallel.build_mesh
def edited(*args, **kwargs):
    mesh = build(*args, **kwargs)
    return dataclasses.replace(mesh, {})
parallel.build_mesh = edited
"""
TRAPS = {
    "loss divided by the micro-batch count": (
        "--pp 2",
        """
        def divide(pipeline, batches):
            for batch in batches:
                batch.scale /= len(batches)
        before(parallel.Pipeline, "run", divide)
        """,
        "gradient of embedding",
    ),
    "expert gradients doubled": (
        f"{MOE} --ep 2",
        """
        def double(data_parallel):
            for share in data_parallel.shares:
                if ".experts." in share.shard.name and share.shard.replicas.sharers.name == "dp":
                    share.grad.mul_(1 if share.shard.role == "router" else 2)
        before(parallel.DataParallel, "finish_sums", double)
        """,
        "gradient of layers.0.experts.0.gate",
    ),
    "norm gradients not summed over tp": (
        "--tp 2",
        EDIT_MESH.format("of_whole=mesh.of_split"),
        "gradient of layers.0.attention_norm",
    ),
    "tied embeddings not summed over stages": (
        "--pp 2 --tie-embeddings",
        EDIT_MESH.format("of_tied=mesh.of_split"),
        "gradient of embedding",
    ),
    "clipping norm counts copies twice": (
        "--optimizer-instances 2",
        """
        def every_copy(data_parallel):
            return sum(bucket.my_grads.square().sum() for bucket in data_parallel.buckets)
        parallel.DataParallel.squared_norm = every_copy
        """,
        "updated embedding",
    ),
    "balance loss lost on an early stage": (
        f"{MOE} --pp 2",
        """
        forward = model._Block.forward
        def lossy(block, x, batch):
            y, loss = forward(block, x, batch)
            return y, None if block.setup.mesh.pp.rank < block.setup.mesh.pp.size - 1 else loss
        model._Block.forward = lossy
        """,
        "gradient of embedding",
    ),
    "a layer on no stage": (
        "--pp 2 --n-layer 3",
        """
        split = parallel.split_layers
        parallel.split_layers = lambda n, chunks: split(n // chunks * chunks, chunks)
        """,
        "gradient of embedding",
    ),
    "updated weights not gathered": (
        "",
        "parallel.Bucket.start_gather = lambda bucket: None",
        "updated embedding",
    ),
    "a crossed send": (
        "--pp 2",
        """
        program = parallel._program
        def sends_first(*args):
            events, stage = list(program(*args)), args[4]
            for i in range(len(events) - 1):
                pair = events[i : i + 2]
                if all(isinstance(event, parallel._Transfer) for event in pair):
                    events[i : i + 2] = sorted(pair, key=lambda transfer: transfer.source != stage)
            return events
        parallel._program = sends_first
        """,
        "deadlock: rank 0 waits in send to rank 1.*rank 1 waits in send to rank 0",
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_verify_catches_a_planted_trap_and_names_it(trap):
    flags, patch, named = TRAPS[trap]
    job = verify(2, flags, patch=patch).wait()
    assert job.code == 1 and re.search(named, job.error), job.output


def op(kind, peers, size=8, group="g", dtype="float32"):
    sizes = dict.fromkeys(peers, size)
    return _traffic.Op(
        kind, "axis", group, dtype, {} if kind == "recv" else sizes, {} if kind == "send" else sizes
    )


@quick
@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ([[op("send", [1]), op("recv", [1])]], [[op("send", [0]), op("recv", [0])]], "None"),
        (
            [[op("send", [1])], [op("recv", [1])]],
            [[op("send", [0])], [op("recv", [0])]],
            "deadlock",
        ),
        ([[op("send", [1])]], [[op("recv", [0], size=16)]], "mismatch"),
        ([[op("send", [1])]], [[op("recv", [0], dtype="int32")]], "mismatch"),
        ([[op("all_reduce", [0, 1])]], [[op("all_gather", [0, 1])]], "mismatch"),
        ([[op("all_reduce", [0, 1])]], [], "deadlock"),
        (
            [[op("all_reduce", [0, 1], group=group)] for group in "ab"],
            [[op("all_reduce", [0, 1], group=group)] for group in "ba"],
            "deadlock",
        ),
    ],
)
def test_the_replay_applies_nccls_rules(first, second, verdict):
    assert str(_traffic.replay([first, second])).startswith(verdict)


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("dist.all_reduce(torch.zeros(4, 4)[:, :2])", "not contiguous"),
        ("(dist.recv if RANK else dist.send)(torch.zeros(1), 1 - RANK, tag=7)", "tag"),
        ("(t := threading.Thread(target=dist.barrier)).start(); t.join()", "second thread"),
        (
            "ops = [dist.P2POp(f, torch.zeros(1), 1 - RANK) for f in (dist.isend, dist.irecv)]; "
            "[work.wait() for work in dist.batch_isend_irecv(ops)]",
            None,
        ),
    ],
)
def test_the_recorder_sees_what_gloo_forgives(call, verdict):
    patch = f"def extra(*_):\n    {call}\nbefore(train.Trainer, 'step', extra, call=1)"
    job = verify(2, patch=patch).wait()
    assert (job.code, verdict in job.error) == (1, True) if verdict else job.code == 0, job.output


def test_each_axis_moves_the_bytes_that_its_formula_says(tmp_path):
    def traffic(ranks, flags):
        patch = f"""
            import tools.verify
            def keep(report):
                with open({str(tmp_path / "bytes")!r}, "w") as file:
                    json.dump(report.bytes_per_step, file)
            tools.verify._show = keep
        """
        verify(ranks, flags, patch=patch).succeeds()
        return json.loads((tmp_path / "bytes").read_text())

    tokens, layers, width, word = 8 * 8, 2, 16, 8
    stream, weights = (
        tokens * width * word,
        plan(TINY, "--n-layer 2").shape.count_parameters() * word,
    )
    assert traffic(4, "")["dp"] == traffic(4, "--optimizer-instances 4")["dp"] == 2 * 3 * weights
    # Four collectives in a block and two at the ends, each forward and backward; and the softmax.
    assert traffic(4, "--tp 4")["tp"] == 3 * ((8 * layers + 4) * stream + 4 * 4 * tokens * word)
    moved = traffic(2, "--pp 2 --tie-embeddings")
    assert (moved["pp"], moved["tied"]) == (2 * stream, 2 * 259 * width * word)
    # With every expert chosen, exactly 1 - 1/ep of the k copies of a token leave their rank.
    rows = 4 * layers * 4 * stream // 2  # there and back, forward and backward
    counts = layers * 2 * 2 * 8  # each of 2 ranks sends an int64 for each of 2 remote experts
    assert traffic(2, f"{MOE} --moe-top-k 4 --ep 2")["ep"] == rows + counts


# --- tools.prepare -------------------------------------------------------------------------------


def new_tokenizer(folder, size):
    built = tokenizers.ByteLevelBPETokenizer()
    built.train_from_iterator([TEXT], size, special_tokens=["<|endoftext|>"], show_progress=False)
    folder.mkdir(exist_ok=True)
    built.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return built


@pytest.fixture
def bpe(tmp_path):
    return new_tokenizer(tmp_path / "bpe", 280)


def prepare(tmp_path, *argv, tokenizer="bpe", patch=None):
    flags = ["--tokenizer", tmp_path / tokenizer, "--out", tmp_path / "tokens"]
    return tool("prepare", flags, *argv, patch=patch)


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
    train._read_dataset_record.cache_clear()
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


# --- tools.hf: transformers as an oracle ---------------------------------------------------------

SHAPES = {
    "dense": {},
    "tied": {"tie_word_embeddings": True},
    "grouped-query": {"num_key_value_heads": 2},
    "experts": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def their_model(kind):
    family = transformers.MixtralConfig if kind == "experts" else transformers.LlamaConfig
    sizes = dict(vocab_size=290, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=4, max_position_embeddings=32)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(family(**sizes | SHAPES[kind]))
    for param in theirs.parameters():  # large, so that every part matters, the gains too
        param.data.normal_(float(param.ndim == 1), 0.2)
    return theirs.eval()


def assert_same_logits(theirs, folder):
    tokens = torch.randint(256, (3, 8), generator=torch.Generator().manual_seed(0))
    expected = theirs(tokens).logits
    assert (
        expected.std() > 0.1 and (sample.load_model(folder)(tokens) - expected).abs().max() < 1e-4
    )


@quick
@pytest.mark.parametrize("kind", SHAPES)
def test_an_imported_model_gives_transformers_logits(tmp_path, kind):
    theirs = their_model(kind)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="30KB" if kind != "dense" else "1GB")
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    assert_same_logits(theirs, tmp_path / "ours")


@pytest.mark.parametrize(("flags", "shard_mb"), [("", 1000), (DENSE, 0.01), (MOE, 0.01)])
def test_an_exported_model_gives_transformers_logits_and_tokens(tmp_path, flags, shard_mb):
    ours = calm(2, flags, "--tp 2 --dtype float32")
    tool("hf", ["export", ours, tmp_path / "theirs", "--shard-mb", shard_mb]).succeeds()
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs, report = load(tmp_path / "theirs", output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(theirs, ours)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs"), "é ,世\n\t~"
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    tool("hf", ["import", tmp_path / "theirs", tmp_path / "again"]).succeeds()
    assert plan(TINY, ["--init-from", tmp_path / "again"]).data.tokenizer.about["kind"] == "bytes"


@pytest.mark.parametrize(
    ("kind", "layout"), [("tied", "--tp 2 --pp 2"), ("experts", "--tp 2 --pp 2 --ep 2")]
)
def test_training_under_tp_and_pp_gives_the_losses_of_transformers_with_adamw(
    tmp_path, out, kind, layout
):
    theirs = their_model(kind)
    theirs.save_pretrained(tmp_path / "theirs")
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    data = write_tokens(tmp_path / "train", "npy", list(TEXT.encode()))
    flags = words(
        ["--init-from", tmp_path / "ours", "--data", data],
        "--seq-len 16 --global-batch-size 4 --steps 5 --warmup-steps 0 --lr-schedule constant "
        "--lr 0.01 --moe-aux-coef 0 --dtype float32 --eval-tokens 16",
    )
    Share(4, words(flags, layout, ["--out-dir", out])).succeeds()

    matrices = [param for param in theirs.parameters() if param.ndim > 1]
    gains = [param for param in theirs.parameters() if param.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    optimizer, tokens = torch.optim.AdamW(groups, 0.01, (0.9, 0.95)), plan(flags).data.train
    for step, line in enumerate(metrics(out)[1:]):
        order = train.shuffled(4 * step + np.arange(4), tokens.n_windows(16), seed=0)
        windows = torch.from_numpy(tokens.windows(order.tolist(), 16))
        loss = theirs(windows, labels=windows).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), abs=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()
    assert step == 4


@quick
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"head_dim": 16}, "head_dim"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"tie_word_embeddings": True}, "lm_head"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, named):
    their_model("dense").save_pretrained(tmp_path / "theirs")
    config = tmp_path / "theirs/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(train.UsageError, match=named):
        hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    assert os.listdir(tmp_path) == ["theirs"]


def test_a_tokenizer_goes_with_its_model_and_data_of_another_is_refused(tmp_path, out, bpe):
    their_model("dense").save_pretrained(tmp_path / "bpe")
    tool("hf", ["import", tmp_path / "bpe", tmp_path / "ours"]).succeeds()
    (tmp_path / "a.txt").write_text(TEXT)
    new_tokenizer(tmp_path / "other", 279)
    prepare(tmp_path, [tmp_path / "a.txt"], tokenizer="other").succeeds()
    for data in (tmp_path / "tokens").rename(tmp_path / "other-tokens"), tmp_path / "a.txt":
        with pytest.raises(train.UsageError, match="tokenizer"):
            plan(["--init-from", tmp_path / "ours", "--data", data])
    prepare(tmp_path, [tmp_path / "a.txt"], tokenizer="ours").succeeds()
    flags = ["--init-from", tmp_path / "ours", "--data", tmp_path / "tokens", "--out-dir", out]
    Share(0, words(flags, "--steps 2 --seq-len 8")).succeeds()
    (tmp_path / "tokens").rename(tmp_path / "gone")
    assert tool("sample", [out, "--prompt", "3 squared"]).succeeds().output.startswith("3 squared")
    tool("hf", ["export", out, tmp_path / "back"]).succeeds()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    assert tokenizer(TEXT).input_ids == bpe.encode(TEXT).ids


@pytest.mark.download
def test_smollm2_is_imported_fine_tuned_stopped_resumed_and_exported(tmp_path, out):
    """Set NANOSHARD_TEXT to use a text of your own, such as Tiny Shakespeare."""
    name, text = "HuggingFaceTB/SmolLM2-135M", os.environ.get("NANOSHARD_TEXT", threading.__file__)
    hf.import_model(name, tmp_path / "smol")
    prepare(tmp_path, [text], tokenizer="smol").succeeds()
    flags = words(
        ["--init-from", tmp_path / "smol", "--data", tmp_path / "tokens"],
        "--seq-len 96 --eval-tokens 768 --global-batch-size 4 --dtype float32",
    )
    windows = torch.from_numpy(plan(flags).data.val.windows(range(8), 96))
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        expected = load(name, dtype=torch.float32)(windows, labels=windows).loss.item()
    for ranks, layout in (0, ""), (3, "--tp 3"), (4, "--pp 4"):
        folder = tmp_path / f"ranks-{ranks}"
        Share(ranks, words(flags, layout, ["--steps", 0, "--out-dir", folder])).succeeds()
        print(ranks, layout, metrics(folder)[0]["val_loss"], "transformers", expected)
        assert metrics(folder)[0]["val_loss"] == pytest.approx(expected, abs=1e-4)

    flags += words("--steps 12 --warmup-steps 2 --lr 1e-4", ["--out-dir", out])
    job = Launch(3, [*flags, "--tp", 3])
    wait_until(lambda: steps_logged(out) > 3)
    job.launcher.send_signal(signal.SIGTERM)
    job.wait()
    assert status(out)[0] == "stopped"
    Share(2, words(flags, "--pp 2")).succeeds()
    print("fine-tuned", metrics(out)[-1]["val_loss"])
    assert metrics(out)[-1]["val_loss"] < expected - 0.02
    hf.export_model(out, tmp_path / "back")
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")(
        "KING", return_tensors="pt"
    )
    theirs = load(tmp_path / "back").generate(**prompt, max_new_tokens=12, do_sample=False)
    ours = sample.generate(sample.load_model(out), prompt.input_ids[0].tolist(), temperature=0)
    assert theirs[0, -12:].tolist() == list(itertools.islice(ours, 12))


# --- tools.sample --------------------------------------------------------------------------------


@pytest.mark.parametrize("flags", [DENSE, pytest.param(MOE, marks=quick)])
def test_sampling_is_the_same_with_and_without_the_cache_and_follows_its_seed(flags):
    model = sample.load_model(calm(2, flags))

    def text(prompt=(1, 2, 3), **how):
        return list(itertools.islice(sample.generate(model, list(prompt), **how), 30))

    assert text(temperature=0) == text(temperature=0, use_cache=False) == text(top_k=1)
    assert text(seed=1) == text(seed=1, use_cache=False) != text(seed=2)
    assert text(range(50)) == text(range(42, 50))  # a long prompt is cut to the context
    assert max(text(temperature=9, vocab_size=5)) == 4


def test_sample_speaks_nanogpts_alphabet_and_copes_with_any_prompt(tmp_path, out):
    write_tokens(tmp_path / "train", "nanogpt", [0, 1, 2] * 99)
    (tmp_path / "meta.pkl").write_bytes(
        pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("aéc"))})
    )
    run(2, out, ["--data", tmp_path], "--pp 2 --steps 40 --eval-every 0 --dropout 0")
    for prompt, expected in ("", "écaé"), ("Zé!", "Zé!caéc"), ("aéc" * 9, "aéc" * 10 + "a"):
        job = tool("sample", [out, "--prompt", prompt], "--max-tokens 4 --temperature 0").succeeds()
        assert job.output.splitlines()[-1] == expected
    assert len(tool("sample", [tmp_path]).fails().output.splitlines()) == 1


@quick
def test_sample_stops_at_end_of_text(tmp_path, out, bpe):
    (tmp_path / "a.jsonl").write_text('{"text": "7 squared"}\n' * 99)
    prepare(tmp_path, [tmp_path / "a.jsonl"]).succeeds()
    run(0, out, ["--data", tmp_path / "tokens"], "--vocab-size 280 --steps 40 --eval-every 0")
    assert tool("sample", [out], "--temperature 0").succeeds().output == "7 squared\n"


@quick
def test_characters_of_several_tokens_are_streamed_whole(tmp_path, bpe):
    for tokenizer in _tokenizer.find(str(tmp_path / "bpe")), train._BYTES:
        codec = _tokenizer.Codec(tokenizer)
        pieces = list(codec.decode(codec.encode("so"), codec.encode(" 世界 is 🌍")))
        assert "".join(pieces) == " 世界 is 🌍" and len(pieces) > 4
