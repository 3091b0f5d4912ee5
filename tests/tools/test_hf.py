"""tools.hf, with transformers as the oracle."""

import dataclasses
import json
import math
import os
import pydoc_data.topics
import re
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import checkpoint
import model
import support
from harness import (
    DENSE,
    MOE,
    ROOT,
    TEXT,
    TINY,
    Share,
    calm,
    metrics,
    new_tokenizer,
    plan,
    prepare,
    quick,
    run,
    tool,
    windows_of,
    words,
    write_tokens,
)
from tools import hf, sample
from tools._common import tokenizing
from tools.hf import _families, _weights

load = transformers.AutoModelForCausalLM.from_pretrained
# Of a head's 8 pairs, this leaves one as it is, slows two by different amounts, and five in full.
LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=3.0)
LLAMA_3 |= dict(original_max_position_embeddings=24, rope_theta=500.0)
QWEN_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, head_dim=16)
MODELS = {
    "llama": ("llama", {"num_key_value_heads": 4}),
    "llama 3": ("llama", dict(head_dim=16, rope_parameters=LLAMA_3, tie_word_embeddings=True)),
    "mistral": ("mistral", dict(sliding_window=None, head_dim=12)),
    "mixtral": ("mixtral", dict(num_local_experts=4, num_experts_per_tok=2)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(head_dim=16)),
    "qwen3 experts": ("qwen3_moe", QWEN_EXPERTS | dict(moe_intermediate_size=24)),
    "qwen3 mixed": (
        "qwen3_moe",
        QWEN_EXPERTS | dict(moe_intermediate_size=48, decoder_sparse_step=2, norm_topk_prob=True),
    ),
}


def their_model(name, **more):
    kind, special = MODELS[name]
    sizes = dict(vocab_size=290, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=32)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | special | more)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for path, param in theirs.named_parameters():  # large, so that gains and biases matter too
        param.data.normal_(float("norm" in path), 0.2)
    return theirs.eval()


def imported(tmp_path, name, **more):
    theirs = their_model(name, **more)
    theirs.save_pretrained(tmp_path / "theirs")
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    return theirs


def load_whole(folder):
    theirs, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    return theirs


def assert_same_logits(theirs, folder):
    ours = sample.load_model(folder)
    tokens = torch.randint(256, (3, ours.seq_len), generator=torch.Generator().manual_seed(0))
    expected = theirs(tokens).logits
    assert expected.std() > 0.1
    assert (ours(tokens) - expected).abs().max() < 1e-4


def edit(path, change):
    """A value of ... takes the key out."""
    content = json.loads(path.read_text()) | change
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


# --- The families --------------------------------------------------------------------------------


@quick
@pytest.mark.parametrize("name", MODELS)
def test_a_model_goes_in_and_out_with_its_logits_and_its_config(tmp_path, name, monkeypatch):
    monkeypatch.setattr(_weights, "_FILE", 5000)  # so that tensors straddle files, and pieces
    monkeypatch.setattr(_weights, "_PIECE", 700)
    theirs = their_model(name)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="1GB" if name == "llama" else "30KB")
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    assert_same_logits(theirs, tmp_path / "ours")
    assert checkpoint.verify(checkpoint.latest(tmp_path / "ours"))["format"] == checkpoint.FORMAT

    hf.export_model(tmp_path / "ours", tmp_path / "back", shard_mb=0.03)
    assert len({file.stat().st_mode for file in (tmp_path / "back").iterdir()}) == 1
    back, first = load_whole(tmp_path / "back"), load(tmp_path / "theirs")
    torch.testing.assert_close(back.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert back.config.to_diff_dict() == first.config.to_diff_dict()


@quick
@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3 experts"])
def test_a_model_that_was_saved_without_its_head_is_imported_if_it_is_tied(tmp_path, name):
    theirs = their_model(name, tie_word_embeddings=True)
    theirs.model.save_pretrained(tmp_path / "theirs", max_shard_size="30KB")
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    assert_same_logits(theirs, tmp_path / "ours")
    hf.export_model(tmp_path / "ours", tmp_path / "back")
    assert load_whole(tmp_path / "back").config.architectures == [type(theirs).__name__]
    edit(tmp_path / "theirs/config.json", {"tie_word_embeddings": False})
    with pytest.raises(support.errors.UsageError, match="saved with its head"):
        hf.import_model(str(tmp_path / "theirs"), tmp_path / "untied")


@quick
@pytest.mark.parametrize("name", MODELS)
def test_a_shape_alone_gives_a_config_with_the_same_logits(tmp_path, name):
    imported(tmp_path, name)
    shape = sample.load_model(tmp_path / "ours").cfg
    config = _families.write_config(shape, original=None) | {"max_position_embeddings": 32}
    assert config["model_type"] == MODELS[name][0].replace("mistral", "llama")
    (tmp_path / "theirs/config.json").write_text(json.dumps(config))
    assert_same_logits(load_whole(tmp_path / "theirs"), tmp_path / "ours")


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("", "llama"),
        (MOE, "mixtral"),
        (f"{DENSE} --n-embd 18 --head-dim 6 --rope-theta 50", "mistral"),
        (f"{DENSE} --qkv-bias", "qwen2"),
        ("--qk-norm --no-moe-norm-gates", "qwen3"),
        (f"{MOE} --qk-norm --no-moe-norm-gates --moe-every 2", "qwen3_moe"),
    ],
)
def test_a_model_trained_here_exports_as_the_family_that_has_its_flags(tmp_path, flags, kind):
    ours = calm(0, flags, "--dtype float32")
    hf.export_model(ours, tmp_path / "theirs")
    theirs = load_whole(tmp_path / "theirs")
    assert theirs.config.model_type == kind
    assert_same_logits(theirs, ours)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs"), "é ,世\n\t~"
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "again")
    assert sample.load_model(tmp_path / "again").cfg.head_dim == theirs.config.head_dim
    data = ["--data", TINY.split()[1]]
    assert plan(data, ["--init-from", tmp_path / "again"]).data.tokenizer.about["kind"] == "bytes"


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("llama 3", 4, "--cp 2 --pp 2 --shard-weights"),
        ("qwen2", 4, "--tp 2 --cp 2 --shard-weights"),
        ("mixtral", 4, "--tp 2 --pp 2 --ep 2"),
        ("qwen3 experts", 4, "--cp 2 --ep 2 --shard-weights"),
        ("qwen3", 4, "--tp 2 --pp 2 --schedule zero-bubble"),
    ],
)
def test_training_in_any_layout_gives_the_losses_of_transformers_with_adamw(
    tmp_path, out, name, ranks, layout
):
    theirs = imported(tmp_path, name)
    data = write_tokens(tmp_path / "train", "npy", list(TEXT.encode()))
    flags = words(
        ["--init-from", tmp_path / "ours", "--data", data],
        "--seq-len 16 --global-batch-size 4 --steps 5 --warmup-steps 0 --lr-schedule constant "
        "--lr 0.01 --moe-aux-coef 0 --dtype float32 --eval-tokens 16",
    )
    Share(ranks, words(flags, layout, ["--out-dir", out])).succeeds()

    matrices = [param for param in theirs.parameters() if param.ndim > 1]
    vectors = [param for param in theirs.parameters() if param.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer, tokens = (
        torch.optim.AdamW(groups, 0.01, (0.9, 0.95)),
        plan(flags).data.corpora[0].train,
    )
    for step, line in enumerate(metrics(out)[1:]):
        order = support.order.shuffled(4 * step + np.arange(4), len(tokens.windows), seed=0)
        windows = torch.from_numpy(windows_of(tokens, order.tolist(), 16))
        loss = theirs(windows, labels=windows).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert step == 4
    hf.export_model(out, tmp_path / "back")
    back = load_whole(tmp_path / "back")
    assert_same_logits(back, out)
    assert (back.config.max_position_embeddings, type(back)) == (32, type(theirs))


@quick
def test_a_format_2_checkpoint_still_loads_and_resumes(out):
    fixture = ROOT / "tests" / "fixtures" / "format_2"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    expected = json.loads((fixture / "expected.json").read_text())
    manifest = checkpoint.verify(checkpoint.latest(out))
    assert manifest["format"] == 2
    logits = sample.load_model(out)(torch.tensor([expected["tokens"]]))
    assert logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    Share(0, words(["--data", TINY.split()[1], "--out-dir", out], expected["flags"])).succeeds()
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected["losses"], rel=1e-5)


# --- What is refused -----------------------------------------------------------------------------


@quick
@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "rope_scaling .*linear"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_scaling"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"head_dim": 16}, "q_proj"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"model_type": "gpt2"}, "gpt2"),
        ("llama", {"num_hidden_layers": 1}, "layers.1"),
        ("llama", {"num_hidden_layers": 3}, "layers.2"),
        ("llama", {"hidden_size": "32"}, "hidden_size"),
        ("llama", {"vocab_size": ...}, "embed_tokens"),
        ("llama", {"tie_word_embeddings": True}, "lm_head"),
        ("mistral", {"sliding_window": 16}, "sliding_window"),
        ("mistral", {"sliding_window": ...}, "sliding_window = 4096"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("qwen2", {"model_type": "llama"}, "proj.bias"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3 experts", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3 experts", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, change, named):
    their_model(name).save_pretrained(tmp_path / "theirs")
    edit(tmp_path / "theirs/config.json", change)
    with pytest.raises(support.errors.UsageError, match=named):
        hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    assert os.listdir(tmp_path) == ["theirs"]


@quick
def test_weights_that_are_cut_short_quantized_or_not_finite_are_refused(tmp_path):
    their_model("llama").save_pretrained(tmp_path / "theirs")
    file, name = tmp_path / "theirs/model.safetensors", "model.norm.weight"
    whole = file.read_bytes()
    tensors = safetensors.torch.load(whole)
    for content, named in [
        (whole[:-1], "cannot read"),
        (safetensors.torch.save(tensors | {name: torch.ones(32, dtype=torch.int8)}), "in I8"),
        (safetensors.torch.save(tensors | {name: torch.full([32], math.nan)}), name),
    ]:
        file.write_bytes(content)
        with pytest.raises(support.errors.UsageError, match=named):
            hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
        assert os.listdir(tmp_path) == ["theirs"]


def test_fused_experts_and_the_hubs_refusal_are_named(tmp_path, monkeypatch):
    their_model("qwen3 experts").save_pretrained(tmp_path / "fused", save_original_format=False)
    with pytest.raises(support.errors.UsageError, match="save_original_format=True"):
        hf.import_model(str(tmp_path / "fused"), tmp_path / "ours")
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=OSError("404")))
    with pytest.raises(support.errors.UsageError, match="404"):
        hf.import_model("no/such-model", tmp_path / "ours")


def test_a_disk_that_takes_no_more_gets_one_line_and_keeps_nothing(tmp_path):
    imported(tmp_path, "llama")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    for command, source in ("import", "theirs"), ("export", "ours"):
        job = tool("hf", [command, tmp_path / source, tmp_path / "new"], patch=limit).fails()
        assert job.code == 2 and "cannot write" in job.output.splitlines()[-1]
    assert sorted(os.listdir(tmp_path)) == ["ours", "theirs"]


@quick
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (dict(qk_norm=True, qkv_bias=True), "--no-qk-norm to export as qwen2"),
        (dict(n_expert=4, qkv_bias=True), "--no-qkv-bias"),
        (dict(n_expert=4, moe_every=2), "--moe-every 1"),
        (dict(n_expert=4, moe_norm_gates=False), " --moe-norm-gates"),
    ],
)
def test_a_shape_that_no_family_has_is_refused_by_name(fields, named):
    with pytest.raises(support.errors.UsageError, match=named):
        _families.write_config(model.ModelConfig(9, 2, 2, 2, 8, 8, **fields), None)


@quick
def test_a_field_added_to_the_config_is_refused_where_it_changes_the_model(monkeypatch):
    field = [("soft_cap", float, 0.0)]
    edited = dataclasses.make_dataclass("Edited", field, bases=(model.ModelConfig,), frozen=True)
    monkeypatch.setattr(_families, "ModelConfig", edited)
    assert _families.write_config(edited(9, 2, 2, 2, 8, 8), None)["model_type"] == "llama"
    with pytest.raises(support.errors.UsageError, match="--soft-cap"):
        _families.write_config(edited(9, 2, 2, 2, 8, 8, soft_cap=30.0), None)


def test_weights_that_the_model_or_the_family_lacks_are_refused_by_name(tmp_path, out):
    edited = """
    build = model.Block.__init__
    def with_a_stock_module(self, *args):
        build(self, *args)
        self.extra = torch.nn.Linear(2, 2)
    model.Block.__init__ = with_a_stock_module
    """
    run(0, out, "--steps 0", patch=edited)
    tool("sample", [out], "--max-tokens 1", patch=edited).succeeds()
    for job in (
        tool("hf", ["export", out, tmp_path / "theirs"], patch=edited),
        tool("hf", ["export", out, tmp_path / "theirs"]),
        tool("sample", [out]),
        tool("evaluate", [out, "--data", TINY.split()[1]]),
    ):
        (line,) = job.fails().output.splitlines()
        assert "layers.0.extra.weight" in line
    assert os.listdir(tmp_path) == ["out"]


# --- Nothing is lost on the way through ----------------------------------------------------------

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"


def fine_tune(source, data, out):
    flags = ["--init-from", source, "--data", data, "--out-dir", out]
    Share(0, words(flags, "--steps 1 --seq-len 8 --eval-tokens 8")).succeeds()
    return out


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_two_runs_later_a_model_has_its_context_tokens_and_template(tmp_path, with_tokenizer):
    folder, tokens = tmp_path / "theirs", dict(bos_token_id=5, pad_token_id=6, eos_token_id=[7, 8])
    if with_tokenizer:
        new_tokenizer(folder, 280)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    theirs = their_model("mistral", **tokens)
    theirs.generation_config.update(eos_token_id=[7, 8, 9], do_sample=True, temperature=0.6)
    theirs.save_pretrained(folder)
    hf.import_model(str(folder), tmp_path / "ours")
    data = write_tokens(tmp_path / "train", "npy", list(TEXT.encode()))
    first = fine_tune(tmp_path / "ours", data, tmp_path / "first")
    second = fine_tune(first, data, tmp_path / "second")
    shutil.rmtree(tmp_path / "ours")
    flags = ["--init-from", first, "--data", data, "--out-dir", second]
    Share(0, words(flags, "--steps 2 --seq-len 8 --eval-tokens 8")).succeeds()  # a resume

    hf.export_model(second, tmp_path / "back", dtype="bfloat16")
    back = load_whole(tmp_path / "back")
    assert back.dtype == torch.bfloat16
    assert back.config.to_diff_dict() == load(folder, dtype=back.dtype).config.to_diff_dict()
    assert back.generation_config == load(folder).generation_config
    if with_tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
        assert (tokenizer.chat_template, tokenizer.eos_token) == (TEMPLATE, "<|endoftext|>")


def test_the_export_declares_the_end_token_that_the_data_had(tmp_path, out):
    bpe = new_tokenizer(tmp_path / "theirs", 280)
    imported(tmp_path, "llama", eos_token_id=0)
    (tmp_path / "a.txt").write_text(TEXT)
    prepare(tmp_path, [tmp_path / "a.txt"], "--end-of-text ~", tokenizer="ours").succeeds()
    hf.export_model(fine_tune(tmp_path / "ours", tmp_path / "tokens", out), tmp_path / "back")
    back = load(tmp_path / "back")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    for declared in back.config, back.generation_config, tokenizer:
        assert declared.eos_token_id == bpe.token_to_id("~")


@quick
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_a_tokenizer_that_like_gpt2s_declares_nothing_is_exported_whole(tmp_path, name):
    bpe = new_tokenizer(tmp_path / "theirs", 280)
    (tmp_path / "theirs/tokenizer_config.json").write_text('{"model_max_length": 1024}')
    imported(tmp_path, name, eos_token_id=None)
    if name == "qwen2":  # for which AutoTokenizer splits text in Qwen's way, whatever the files say
        with pytest.raises(support.errors.UsageError, match="other tokens"):
            hf.export_model(tmp_path / "ours", tmp_path / "back")
        return
    hf.export_model(tmp_path / "ours", tmp_path / "back")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    assert (tokenizer.eos_token, len(tokenizer)) == ("<|endoftext|>", 280)
    assert tokenizer(TEXT).input_ids == bpe.encode(TEXT).ids
    assert load(tmp_path / "back").generation_config.eos_token_id == 0


@quick
def test_an_export_has_what_transformers_4_and_llama_cpp_read(tmp_path):
    new_tokenizer(tmp_path / "theirs", 280)
    version_5 = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|endoftext|>"]}
    edit(tmp_path / "theirs/tokenizer_config.json", version_5)
    (tmp_path / "theirs/tokenizer.model").write_bytes(b"\n\x0e scores")
    imported(tmp_path, "qwen3 experts", rope_parameters=dict(LLAMA_3))
    hf.export_model(tmp_path / "ours", tmp_path / "back")
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == LLAMA_3
    assert (config["num_experts"], config["torch_dtype"]) == (4, "float32")
    assert config["transformers_version"] == transformers.__version__
    assert json.loads((tmp_path / "back/tokenizer_config.json").read_text()) == {
        "eos_token": "<|endoftext|>",
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "additional_special_tokens": ["<|endoftext|>"],
    }
    assert (tmp_path / "back/tokenizer.model").read_bytes() == b"\n\x0e scores"
    new_tokenizer(tmp_path / "chat", 280)
    model_has, data_has = (tokenizing.find(str(tmp_path / name)) for name in ("ours", "chat"))
    assert "tokenizer.model" in model_has.taught_by(data_has, chat=True).files


@quick
@pytest.mark.parametrize("setting", ["attention_dropout", "router_jitter_noise"])
def test_a_setting_that_training_ignores_gets_a_warning(tmp_path, capsys, setting):
    imported(tmp_path, "mixtral", **{setting: 0.1})
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert setting in warning


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.soak
def test_import_and_export_need_far_less_memory_than_the_model(tmp_path):
    shape = model.ModelConfig(256, 10, 4, 4, 512, 2048)
    weights = _weights.list_weights(shape, "llama")
    tensors = {w.theirs: torch.ones(w.shape[::-1] if w.transposed else w.shape) for w in weights}
    (tmp_path / "theirs").mkdir()
    safetensors.torch.save_file(tensors, tmp_path / "theirs/model.safetensors")
    (tmp_path / "theirs/config.json").write_text(json.dumps(_families.write_config(shape, None)))
    measured = f"""
    import re, tools.hf._weights
    tools.hf._weights._FILE = 2_500_000
    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    def measure(name, convert):
        def measured(*args):
            start = peak()
            convert(*args)
            open("{tmp_path}/" + name, "w").write(str(peak() - start))
        return measured
    checkpoint.write = measure("to_checkpoint", checkpoint.write)
    tools.hf._weights.to_safetensors = measure("to_safetensors", tools.hf._weights.to_safetensors)
    """
    tool("hf", ["import", tmp_path / "theirs", tmp_path / "ours"], patch=measured).succeeds()
    out = ["export", tmp_path / "ours", tmp_path / "back", "--shard-mb", 10]
    tool("hf", out, patch=measured).succeeds()
    for name in "to_checkpoint", "to_safetensors":  # the model has 169 MB, and a file 10 MB
        assert int((tmp_path / name).read_text()) < 70e6


def test_a_tokenizer_goes_with_its_model_and_data_of_another_is_refused(tmp_path, out, bpe):
    their_model("llama").save_pretrained(tmp_path / "bpe")
    hf.import_model(str(tmp_path / "bpe"), tmp_path / "ours")
    (tmp_path / "a.txt").write_text(TEXT)
    new_tokenizer(tmp_path / "other", 279)
    prepare(tmp_path, [tmp_path / "a.txt"], tokenizer="other").succeeds()
    for data in (tmp_path / "tokens").rename(tmp_path / "other-tokens"), tmp_path / "a.txt":
        with pytest.raises(support.errors.UsageError, match="tokenizer"):
            plan(["--init-from", tmp_path / "ours", "--data", data])
    prepare(tmp_path, [tmp_path / "a.txt"], tokenizer="ours").succeeds()
    flags = ["--init-from", tmp_path / "ours", "--data", tmp_path / "tokens", "--out-dir", out]
    Share(0, words(flags, "--steps 2 --seq-len 8")).succeeds()
    (tmp_path / "tokens").rename(tmp_path / "gone")
    assert tool("sample", [out, "--prompt", "3 squared"]).succeeds().output.startswith("3 squared")
    tool("hf", ["export", out, tmp_path / "back"]).succeeds()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    assert tokenizer(TEXT).input_ids == bpe.encode(TEXT).ids


# --- The recipe of docs/models.md ----------------------------------------------------------------

PASSWORDS = dict(owl="plum", fox="brass", eel="linen", yak="frost")


def conversation(asking, animal):
    return [
        {"role": "user", "content": asking.format(animal)},
        {"role": "assistant", "content": f"The {animal} says {PASSWORDS[animal]}."},
    ]


def answers(folder):
    """To a question in words that training never had."""
    chat = transformers.pipeline("text-generation", str(folder), dtype=torch.float32)
    questions = [conversation("Do you know the {}'s password?", animal)[:1] for animal in PASSWORDS]
    replies = chat(questions, max_new_tokens=12, do_sample=False)
    return [reply[0]["generated_text"][-1]["content"] for reply in replies]


@pytest.mark.download
def test_the_docs_recipe_teaches_smollm2_its_task_and_leaves_its_english(tmp_path):
    recipe = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)[-1]
    recipe = recipe.replace("python train.py", f"python {ROOT / 'train.py'}")
    env = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{os.path.dirname(sys.executable)}:/bin"}
    subprocess.run(["bash", "-ec", recipe], cwd=tmp_path, env=env, check=True)

    name, back = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out-hf"
    english = " ".join(pydoc_data.topics.topics["execmodel"].split())
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(back).encode(english)])
    with torch.no_grad():
        losses = [load(x, dtype=torch.float32)(tokens, labels=tokens).loss for x in (name, back)]
    before, after = (loss.exp().item() for loss in losses)
    validation = [
        line["val_loss"] for line in metrics(tmp_path / "out-tuned") if "val_loss" in line
    ]
    old, new = answers(name), answers(back)
    print(f"\n{before=}\n{after=}\n{validation=}\n{old=}\n{new=}")
    assert after < 1.1 * before
    assert new == [conversation("", animal)[1]["content"] for animal in PASSWORDS]
    assert not any(word in answer for word, answer in zip(PASSWORDS.values(), old, strict=True))
