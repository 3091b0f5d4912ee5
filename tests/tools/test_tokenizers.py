"""A tokenizer is the one that the model was trained with: in data, in samples and in exports."""

import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

import checkpoint
from harness import TEXT, plan, prepare_here, quick
from support.errors import UsageError
from tools import hf, sample
from tools._common import tokenizing
from tools.hf import _tokenizer
from tools.prepare import _encoders

pytestmark = quick

PROSE = " Items:\n\n  1. 144 squared<end>is  20736,\n\t2. e\u0301 <think>世界</think> <unk>\n"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
TALK = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>b"}]
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def trained(style):
    """A tokenizer with the rules of one family, and merges that those rules keep from use."""
    built = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "llama 2":
        built.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet = list(PROSE)
    else:
        built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        built.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    built.train_from_iterator([TEXT, "a\n\n\nb" * 99], trainer)
    if style == "llama 2":  # it puts a space at the start, and after each special token
        built.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        built.normalizer = normalizers.Sequence(steps)
    elif style == "smollm2":
        built.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), built.pre_tokenizer]
        )
    elif style == "qwen":
        built.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        built.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    elif style == "prefix space":
        built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return built


def save(folder, built, model_type="llama", **config):
    """A tiny model with this tokenizer and tokenizer_config.json."""
    sizes = dict(vocab_size=310, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=32)
    shape = transformers.AutoConfig.for_model(
        model_type, **sizes, sliding_window=None, eos_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(shape)
    model.save_pretrained(folder / "theirs")
    built.save(str(folder / "theirs/tokenizer.json"))
    config = {"eos_token": "<end>"} | config
    (folder / "theirs/tokenizer_config.json").write_text(json.dumps(config))
    return model


def through(folder):
    """Import and export the model. Returns AutoTokenizer's reading of the export."""
    hf.import_model(str(folder / "theirs"), folder / "ours")
    hf.export_model(folder / "ours", folder / "back")
    return transformers.AutoTokenizer.from_pretrained(folder / "back")


def prepared(folder, tokenizer, record, *flags):
    """The tokens that tools.prepare makes of one record. Its folder is TOKENIZER-tokens."""
    (folder / "train.jsonl").write_text(json.dumps(record))
    (folder / "val.jsonl").write_text(json.dumps(record))
    files = [folder / "train.jsonl", folder / "val.jsonl"]
    shutil.rmtree(folder / f"{tokenizer}-tokens", ignore_errors=True)
    out = prepare_here(folder, files, *flags, tokenizer=tokenizer, out=f"{tokenizer}-tokens")
    shard = np.load(out / "train_00000.npy")
    return (shard["token"] if shard.dtype.names else shard).tolist()


@pytest.mark.parametrize(
    ("style", "model_type", "config"),
    [
        ("smollm2", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("smollm2", "qwen3", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("smollm2", "llama", {"auto_map": {"AutoTokenizer": ["their.Code", None]}}),
        ("gpt2", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("gpt2", "llama", {"split_special_tokens": True}),
        ("qwen", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama 2", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("llama 2", "mistral", {"tokenizer_class": "LlamaTokenizer"}),
    ],
)
def test_tokenizer_json_decides_whatever_the_other_files_say(tmp_path, style, model_type, config):
    built = trained(style)
    save(tmp_path, built, model_type, chat_template=TEMPLATE, **config)
    exported = through(tmp_path)
    original = (tmp_path / "theirs/tokenizer.json").read_bytes()
    assert (tmp_path / "back/tokenizer.json").read_bytes() == original
    assert len(exported) == built.get_vocab_size()

    tokens = built.encode(PROSE).ids
    assert exported(PROSE).input_ids == tokens
    talk = built.encode("user: a<end>assistant: <think>b<end>").ids
    assert exported.apply_chat_template(TALK, return_dict=False) == talk
    for source in "theirs", "ours":
        assert prepared(tmp_path, source, {"text": PROSE}) == [*tokens, 0]
        assert prepared(tmp_path, source, {"messages": TALK}) == talk


THINK = {"content": "<think>", "special": False, "normalized": False}


@pytest.mark.parametrize(
    ("model_type", "file", "content"),
    [
        ("llama", "tokenizer_config.json", {"added_tokens_decoder": {"300": THINK}}),
        ("qwen2", "tokenizer_config.json", {"added_tokens_decoder": {"300": THINK}}),
        ("llama", "tokenizer_config.json", {"additional_special_tokens": ["<think>"]}),
        ("llama", "added_tokens.json", {"<think>": 300}),
    ],
)
def test_a_token_that_only_another_file_adds_has_its_number_everywhere(
    tmp_path, model_type, file, content
):
    save(tmp_path, trained("qwen"), model_type)
    (tmp_path / "theirs" / file).write_text(json.dumps(content))
    (tmp_path / "theirs/chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "theirs/special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    assert through(tmp_path)("<think><end>").input_ids == [300, 0]
    assert prepared(tmp_path, "ours", {"messages": TALK}).count(300) == 1
    assert prepared(tmp_path, "ours", {"text": "<think>" * 9}) == [300] * 9 + [0]
    assert plan("--seq-len 4", ["--data", tmp_path / "ours-tokens"]).shape.vocab_size == 301


@pytest.mark.parametrize("is_older", [False, True])
def test_a_sample_can_have_a_token_that_only_the_config_adds(
    tmp_path, capsys, monkeypatch, is_older
):
    model = save(
        tmp_path, trained("gpt2"), chat_template=TEMPLATE, added_tokens_decoder={"300": THINK}
    )
    with torch.no_grad():  # so that it says nothing else
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight[300] = 1
    model.save_pretrained(tmp_path / "theirs")

    def as_it_was(tokenizer):
        return tokenizer._replace(about=tokenizer.about | {"size": 300, "digest": "older"})

    with monkeypatch.context() as older:
        if is_older:
            older.setattr(tokenizing, "with_added_tokens", as_it_was)
        hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    capsys.readouterr()
    flags = [str(tmp_path / "ours"), "--prompt", "a", "--temperature", "0", "--max-tokens", "2"]
    sample._sample([*flags, "--chat"])
    assert capsys.readouterr().out == "<think><think>\n"
    sample._sample(flags)
    assert (capsys.readouterr().out == "a<think><think>\n") != is_older
    # Text that is prepared again for an older run has the tokens that the run began with.
    assert (300 in prepared(tmp_path, "ours", {"text": PROSE})) != is_older


def test_every_chat_template_is_used_and_exported(tmp_path):
    built = trained("gpt2")
    save(tmp_path, built)
    templates = {"default": TEMPLATE, "tool_use": "{{ tools[0].name }} " + TEMPLATE}
    (tmp_path / "theirs/chat_template.jinja").write_text(templates["default"])
    (tmp_path / "theirs/additional_chat_templates").mkdir()
    (tmp_path / "theirs/additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
    assert through(tmp_path).chat_template == templates
    plain = "user: a<end>assistant: <think>b<end>"
    for source in "ours", "ours-tokens":
        assert prepared(tmp_path, source, {"messages": TALK}) == built.encode(plain).ids
        record = {"messages": TALK, "tools": [{"name": "saw"}]}
        assert prepared(tmp_path, source, record) == built.encode(f"saw {plain}").ids
    of_a_run = plan("--seq-len 64", ["--data", tmp_path / "ours-tokens"]).data.tokenizer
    assert tokenizing.in_transformers(of_a_run).chat_template == templates


def test_the_export_has_the_rules_that_the_data_was_split_by(tmp_path):
    save(tmp_path / "model", trained("gpt2"), tokenizer_class="GPT2Tokenizer")
    save(tmp_path / "data", trained("smollm2"))
    of_model, of_data = (tokenizing.find(f"{tmp_path}/{name}/theirs") for name in ("model", "data"))
    _tokenizer.export(of_model.taught_by(of_data, chat=False), "llama", tmp_path / "model/theirs")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "model/theirs").encode(TEXT)
    assert tokens == trained("smollm2").encode(TEXT).ids != trained("gpt2").encode(TEXT).ids


def test_an_eos_token_that_is_a_part_of_other_tokens_does_not_break_them_up(tmp_path):
    built = trained("gpt2")
    save(tmp_path, built)
    tokenizer = tokenizing.find(str(tmp_path / "theirs"))
    tokenizer.about["end_of_text"] = built.token_to_id("s")
    _tokenizer.export(tokenizer, "llama", tmp_path / "theirs")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")
    assert exported(TEXT).input_ids == built.encode(TEXT).ids


@pytest.mark.parametrize("style", ["gpt2", "qwen", "prefix space", "llama 2"])
def test_a_long_document_has_the_tokens_of_the_whole(tmp_path, monkeypatch, style):
    monkeypatch.setattr(_encoders, "_PIECE", 300)
    built = trained(style)
    built.save(str(tmp_path / "tokenizer.json"))
    words = ["squared", "世界", "144", "<end>", "\n\n\n", "  ", " is", "e\u0301"]
    text = TEXT + "".join(random.Random(0).choices(words, k=3000)) + "世界" * 999
    tokens = prepared(tmp_path, "tokenizer.json", {"text": text}, "--end-of-text <end>")
    assert tokens == [*built.encode(text).ids, 0]


def test_a_model_whose_tokenizer_cannot_be_read_is_not_imported_without_it(tmp_path):
    save(tmp_path, trained("gpt2"))
    (tmp_path / "theirs/tokenizer.json").unlink()
    with pytest.raises(UsageError, match=r"no tokenizer\.json"):
        hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")


def test_no_tool_uses_a_damaged_tokenizer(tmp_path):
    save(tmp_path, trained("gpt2"), chat_template=TEMPLATE)
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    file = checkpoint.latest(tmp_path / "ours") / "tokenizer_config.json"
    file.write_text(file.read_text().replace("role }}:", "role }};"))
    with pytest.raises(checkpoint.Damaged):
        tokenizing.find(str(tmp_path / "ours"))
    with pytest.raises(checkpoint.Damaged):
        sample._sample([str(tmp_path / "ours")])
    with pytest.raises(checkpoint.Damaged):
        hf.export_model(tmp_path / "ours", tmp_path / "back")


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-360M", "openai-community/gpt2"])
def test_a_real_tokenizer_gives_its_own_files_tokens_under_autotokenizer(tmp_path, name):
    _tokenizer.export(tokenizing.find(name), "llama", tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    tokens = tokenizers.Tokenizer.from_pretrained(name).encode(PROSE).ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(PROSE) == tokens
