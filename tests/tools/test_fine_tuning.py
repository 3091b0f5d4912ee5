"""Fine-tuning and experts, against transformers and torch.optim."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

import checkpoint
import model
import support
from harness import (
    ROOT,
    SCRATCH,
    TEXT,
    Share,
    assert_same_run,
    calm,
    edited,
    grad_of,
    metrics,
    plan,
    quick,
    run,
    start,
    trainer,
    words,
    write_chat,
)
from tools import hf

SIZES = dict(vocab_size=256, hidden_size=16, intermediate_size=24, num_hidden_layers=1)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=2, initializer_range=0.3)


def imported(folder, family, **more):
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(family(**SIZES, **more))
    theirs.save_pretrained(folder / "theirs")
    hf.import_model(str(folder / "theirs"), folder / "ours")
    return theirs


@quick
def test_a_fine_tune_has_a_gentle_rate_and_needs_its_data():
    source = ["--init-from", calm(0)]
    assert plan(source, ["--data", SCRATCH / "text.txt"]).cfg.lr == 1e-4
    with pytest.raises(support.errors.UsageError, match="give --data"):
        plan(source)


@quick
def test_chat_that_was_prepared_without_a_length_is_never_split_between_windows(tmp_path):
    lengths = np.random.default_rng(0).integers(3, 17, 200).tolist()
    data = ["--data", write_chat(tmp_path / "chat/train_0.npy", lengths)]
    write_chat(tmp_path / "chat/val_0.npy", [9])
    split, found = plan("--seq-len 16", data[0], [tmp_path / "chat"]).data.corpora[0].train, []
    for number in range(len(split.windows)):
        window = split.window(number)
        edges = [*np.flatnonzero(window["first"]), (window["token"] >= 0).sum()]
        found += np.diff(edges).tolist()
    assert found == lengths
    with pytest.raises(support.errors.UsageError, match="use --seq-len 16"):
        plan("--seq-len 12", data)


@pytest.mark.parametrize(
    ("ranks", "seq_len", "packed"), [(0, 48, True), (0, 256, False), (4, 96, True)]
)
def test_padding_is_in_no_balance_loss_or_load_or_mean(tmp_path, out, ranks, seq_len, packed):
    theirs = imported(tmp_path, transformers.MixtralConfig, num_local_experts=4)
    for name in "train_0", "val_0":
        path = write_chat(tmp_path / f"chat/{name}.npy", [38], seq_len if packed else None)
    entries = np.load(path)[:38]
    tokens = torch.tensor(entries["token"].astype(int))[None]
    labels = tokens.where(torch.tensor(entries["scored"].copy()), -100)
    result = theirs(tokens, labels=labels, output_router_logits=True)
    counts = result.router_logits[0].topk(2).indices.flatten().bincount(minlength=4)

    patch = """
        ones = lambda _, x, batch: batch.log("one", torch.ones(x.shape[:2]))
        before(model.Block, "forward", ones)
    """
    flags = ["--init-from", tmp_path / "ours", "--data", path.parent, "--seq-len", seq_len]
    layout = "--tp 2 --cp 2 --ep 4" if ranks else ""
    argv = words(flags, layout, "--steps 1 --global-batch-size 1 --dtype float32 --out-dir", [out])
    Share(ranks, argv, patch).succeeds()
    loss = result.loss - theirs.config.router_aux_loss_coef * result.aux_loss
    expected = dict(loss=loss.item(), aux_loss=result.aux_loss.item() / 2, one=1)
    expected["expert_load"] = (4 * counts.max() / counts.sum()).item()
    assert {name: metrics(out)[1][name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_the_balance_losss_weight_is_converted_on_the_way_in_and_out(tmp_path, out):
    imported(tmp_path, transformers.MixtralConfig, num_local_experts=4, router_aux_loss_coef=0.03)
    flags = ["--init-from", tmp_path / "ours", "--data", SCRATCH / "text.txt", "--out-dir", out]
    assert plan(flags).cfg.moe_aux_coef == 0.06
    Share(0, words(flags, "--steps 1 --moe-aux-coef 0.5")).succeeds()
    hf.export_model(out, tmp_path / "back")
    assert json.loads((tmp_path / "back/config.json").read_text())["router_aux_loss_coef"] == 0.25


def test_a_tied_table_that_is_frozen_at_one_end_gives_one_processs_run(out, tmp_path):
    freeze = 'before(model.Embedding, "__init__", lambda _, __, table: table.requires_grad_(False))'
    run(2, out, "--tie-embeddings --pp 2 --timeout 20", patch=freeze)
    assert_same_run(out, run(0, tmp_path / "alone", "--tie-embeddings", patch=freeze), 1e-9)


@quick
def test_a_weight_that_is_frozen_and_unfrozen_moves_as_under_torchs_adamw():
    one = trainer("--beta2 0.999 --grad-clip 0 --lr-schedule constant --warmup-steps 0")
    ours = one.model.layers[1].attention.query
    theirs = ours.detach().clone().requires_grad_()
    optimizer = torch.optim.AdamW([theirs], 0.01, (0.9, 0.999), weight_decay=0.1)
    for is_trained in False, False, True, True, False, True:
        ours.requires_grad_(is_trained)
        one.step()
        theirs.grad = grad_of(ours).clone() if is_trained else None
        optimizer.step()
        torch.testing.assert_close(ours.data, theirs.data, rtol=1e-7, atol=1e-9)


def test_a_weight_that_a_resume_unfreezes_takes_adams_first_step(out):
    freeze = 'before(model.Embedding, "__init__", lambda _, __, table: table.requires_grad_(False))'
    flags = "--beta2 0.999 --weight-decay 0 --lr-schedule constant"
    before = checkpoint.read_tensors(run(0, out, flags, "--stop-after 5", patch=freeze))
    moved = (
        checkpoint.read_tensors(run(2, out, flags))["model.embedding"] - before["model.embedding"]
    )
    assert moved.abs().max() == pytest.approx(0.01, rel=1e-3)  # which is the rate


@quick
@pytest.mark.parametrize("flags", ["", "--recompute", "--vocab-size 131072 --micro-batch-size 8"])
def test_a_report_from_the_heads_logits_counts_each_token_once(monkeypatch, flags):
    """The large vocabulary has its logits in blocks, which the backward pass computes again."""

    def logits(head, x, batch, plain=model.Head.logits):
        batch.log("one", torch.ones(x.shape[:2]))
        return plain(head, x, batch)

    monkeypatch.setattr(model.Head, "logits", logits)
    assert trainer(flags).step()["one"] == pytest.approx(1)


def test_the_docs_sliding_window_keeps_conversations_apart(tmp_path):
    """Conversations of 4 tokens fit into the window, so it has to give the plain model's run."""
    flags = "--n-layer 2 --steps 2", ["--data", write_chat(tmp_path / "chat/a.npy", [4, 3] * 99)]
    source = edited(tmp_path, "A sliding window")
    start(4, tmp_path / "edited", *flags, "--tp 2 --cp 2", source=source).succeeds()
    assert_same_run(tmp_path / "edited", run(0, tmp_path / "plain", *flags), 1e-9)


def test_the_docs_recipe_turns_a_lora_into_a_model_with_the_same_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = imported(tmp_path, transformers.LlamaConfig)
    (text := tmp_path / "a.txt").write_text(TEXT[:33])
    flags = ["--init-from", tmp_path / "ours", "--data", SCRATCH / "text.txt", "--val-data", text]
    argv = words(
        flags, "--seq-len 32 --steps 9 --lr 0.1 --dtype float32 --out-dir", [tmp_path / "out-lora"]
    )
    Share(2, [*argv, "--tp", "2"], source=edited(tmp_path, "LoRA on an imported model")).succeeds()
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/changing.md").read_text(), re.S)[1], {})
    hf.export_model(tmp_path / "out-merged", tmp_path / "merged")
    tokens = torch.tensor([[*text.read_bytes()]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    before, after = (each(tokens, labels=tokens).loss.item() for each in (base, theirs))
    logged = [line["val_loss"] for line in metrics(tmp_path / "out-lora") if "val_loss" in line]
    assert logged == pytest.approx([before, after], abs=1e-4) and abs(after - before) > 0.01
