"""tools.hf, with transformers as the oracle."""

import itertools
import json
import os
import signal
import threading

import numpy as np
import pytest
import torch
import transformers

import train
from harness import (
    DENSE,
    MOE,
    TEXT,
    TINY,
    Launch,
    Share,
    calm,
    metrics,
    new_tokenizer,
    plan,
    prepare,
    quick,
    status,
    steps_logged,
    tool,
    wait_until,
    words,
    write_tokens,
)
from tools import hf, sample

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
