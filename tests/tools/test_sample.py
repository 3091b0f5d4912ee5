"""tools.sample."""

import itertools
import json
import pickle

import pytest
import tokenizers
import torch

import support
from harness import (
    DENSE,
    MOE,
    TINY,
    calm,
    prepare,
    quick,
    run,
    saved,
    start,
    tool,
    wait_until,
    write_tokens,
)
from support.errors import UsageError
from tools import sample
from tools._common import tokenizing
from tools._common.codec import codec_of
from tools._common.eos_tokens import EosTokens
from tools.hf import _tokenizer


@quick
@pytest.mark.parametrize("smear", [0, 1])
def test_the_cache_is_used_unless_an_edit_needs_the_whole_context(smear):
    net = sample.load_model(calm(2, DENSE))
    lengths = []

    def add_previous(_, args):
        x, batch = args
        lengths.append(x.shape[1])
        return x + smear * torch.nn.functional.pad(x, (0, 0, 1, -1)), batch

    net.layers[1].register_forward_pre_hook(add_previous)
    greedy = list(itertools.islice(sample.generate(net, [1, 2], 259, 0, 0, 0), 6))
    assert lengths[-1] == (7 if smear else 1)
    assert net(torch.tensor([[1, 2, *greedy[:5]]]))[0, 1:].argmax(-1).tolist() == greedy


@pytest.mark.parametrize("flags", [DENSE, pytest.param(MOE, marks=quick)])
def test_sampling_is_what_the_whole_context_gives_and_follows_its_seed(flags):
    model = sample.load_model(calm(2, flags))
    assert not any(module.training for module in model.modules())

    def text(prompt=(1, 2, 3), size=259, temperature=1, top_k=0, seed=0):
        tokens = sample.generate(model, list(prompt), size, temperature, top_k, seed)
        return list(itertools.islice(tokens, 30))

    greedy = text(temperature=0)
    assert model(torch.tensor([[1, 2, 3, *greedy[:5]]]))[0, 2:].argmax(-1).tolist() == greedy[:6]
    assert greedy == text(top_k=1) and text(seed=1) == text(seed=1) != text(seed=2)
    assert text(range(50)) == text(range(42, 50))  # a long prompt is cut to the context
    assert max(text(temperature=9, size=5)) == 4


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
@pytest.mark.parametrize("end", ["", "--end-of-text ~"])
def test_sample_stops_at_the_datas_end_of_text(tmp_path, out, bpe, end):
    (tmp_path / "a.jsonl").write_text('{"text": "7 squared"}\n' * 99)
    prepare(tmp_path, [tmp_path / "a.jsonl"], end).succeeds()
    run(0, out, ["--data", tmp_path / "tokens"], "--vocab-size 280 --steps 40 --eval-every 0")
    assert tool("sample", [out], "--temperature 0").succeeds().output == "7 squared\n"


def test_chat_answers_through_the_template_and_stops_at_any_end(tmp_path, out, bpe, capsys):
    """The model recites `[S]<U>ab!cd?`, and only the template's text leads it to the `a`."""
    (tmp_path / "a.txt").write_text("[S]<U>ab!cd?" * 99)
    prepare(tmp_path, [tmp_path / "a.txt"]).succeeds()
    run(0, out, ["--data", tmp_path / "tokens"], "--vocab-size 280 --steps 60 --eval-every 0")

    def say(*flags):
        flags = [
            out,
            "--tokenizer",
            tmp_path / "bpe",
            "--temperature",
            0,
            "--max-tokens",
            8,
            *flags,
        ]
        sample._sample([str(flag) for flag in flags])
        return capsys.readouterr().out

    with pytest.raises(UsageError, match="no chat template"):
        say("--chat", "--prompt", "U")
    (tmp_path / "bpe/chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.content == 'no' %}{{ raise_exception('Not that') }}"
        "{% elif m.role == 'system' %}[{{ m.content }}]{% else %}<{{ m.content }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    for ends, answer in ("#?", "ab!cd"), ("?!", "ab"):
        settings = {"eos_token_id": [bpe.token_to_id(end) for end in ends]}
        (tmp_path / "bpe/generation_config.json").write_text(json.dumps(settings))
        assert say("--chat", "--system", "S", "--prompt", "U") == answer + "\n"
    with pytest.raises(UsageError, match="Not that"):
        say("--chat", "--system", "no", "--prompt", "U")


@quick
@pytest.mark.parametrize(
    ("learned", "template", "declared", "expected", "named"),
    [
        (0, None, [5, 6], [5, 6], "<|endoftext|>"),
        (1, None, 0, 1, "!"),
        (1, None, [0, 5], [1, 0, 5], "!"),
        (1, None, [0, 1], [0, 1], "!"),
        (1, "<|endoftext|>", 0, [1, 0], "!"),
        (1, "{{ eos_token }}", 0, [1, 0], "<|endoftext|>"),
    ],
)
def test_a_learned_end_is_declared_and_a_templates_stays(
    tmp_path, bpe, learned, template, declared, expected, named
):
    (tmp_path / "bpe/generation_config.json").write_text(json.dumps({"eos_token_id": declared}))
    if template:
        (tmp_path / "bpe/chat_template.jinja").write_text(template)
    record = tokenizing.find(str(tmp_path / "bpe"))
    record.about["end_of_text"] = learned
    ends = EosTokens(record, {})
    assert ends.generation_config() == {"eos_token_id": expected}
    (tmp_path / "back").mkdir()
    _tokenizer.export(record, "llama", tmp_path / "back")
    assert json.loads((tmp_path / "back/tokenizer_config.json").read_text())["eos_token"] == named


@quick
def test_an_end_that_chat_data_or_a_first_tokenizer_brings_is_declared(tmp_path, bpe):
    record = tokenizing.find(str(tmp_path / "bpe"))
    came_with = {"config": {"eos_token_id": [5]}, "end_of_text": 0}
    assert EosTokens(record.taught_by(record, chat=False), came_with).for_config() == [5]
    assert EosTokens(record.taught_by(record, chat=True), came_with).for_config() == [0, 5]
    assert EosTokens(record, came_with | {"end_of_text": None}).for_config() == [0, 5]


def test_a_token_that_the_model_lacks_is_an_error_only_in_the_prompt(tmp_path, bpe, capsys):
    bpe.add_special_tokens(["<pad>"])
    bpe.save(str(tmp_path / "bpe/tokenizer.json"))
    flags = [str(calm(0, "--vocab-size 280 --steps 0")), "--tokenizer", str(tmp_path / "bpe")]
    sample._sample([*flags, "--prompt", "7 squared", "--max-tokens", "9"])
    assert capsys.readouterr().out.startswith("7 squared")
    with pytest.raises(UsageError, match="token 280"):
        sample._sample([*flags, "--prompt", "7<pad>"])


def test_a_gpu_that_cannot_be_used_is_passed_over(monkeypatch, capsys):
    flags = [str(calm(2, MOE)), "--max-tokens", "9"]
    sample._sample([*flags, "--device", "cpu"])
    expected, ones = capsys.readouterr().out, torch.ones

    def ones_but_not_on_the_gpu(*size, device=None, **options):
        if "cuda" in str(device):
            raise RuntimeError("no kernel image is available")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones_but_not_on_the_gpu)
    sample._sample(flags)
    assert capsys.readouterr().out == expected
    with pytest.raises(UsageError, match="--device cpu"):
        sample._sample([*flags, "--device", "cuda"])


def test_the_tools_read_a_whole_checkpoint_of_a_live_run(tmp_path, out):
    """Each tool stalls at its first look at the manifest and at the weights, until the run has
    saved twice more, and so has pruned whatever nobody holds."""
    stall = f"""
    def outlast_two_saves(*_):
        def newest():
            return max(os.listdir("{out}/checkpoints"), default="")
        for _ in range(2):
            seen = newest()
            while newest() <= seen:
                time.sleep(0.005)
    before(support.tokenizer.Tokenizer, "load", outlast_two_saves, call=1)
    before(checkpoint, "load", outlast_two_saves, call=1)
    """
    start(0, out, "--n-layer 1 --steps 1000000 --save-every 1 --keep-last 1 --eval-every 0")
    wait_until(lambda: saved(out))
    jobs = [
        tool("sample", [out], "--max-tokens 1", patch=stall),
        tool("evaluate", [out, "--data", TINY.split()[1]], patch=stall),
        tool("hf", ["export", out, tmp_path / "theirs"], patch=stall),
    ]
    for job in jobs:
        job.succeeds()
    assert (tmp_path / "theirs/model.safetensors").exists()


def byte_fallback_codec(folder):
    """Llama 2's kind: a character that it lacks becomes a token for each byte."""
    names = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "世", *(f"<0x{b:02X}>" for b in range(256))]
    vocabulary = {name: number for number, name in enumerate(names)}
    built = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    built.add_special_tokens(names[:3])
    built.pre_tokenizer, steps = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders
    built.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    built.save(str(folder / "tokenizer.json"))
    return built, codec_of(tokenizing.find(str(folder)))


@quick
@pytest.mark.parametrize("prompt", ["a", "你好", "a🌍"])
def test_byte_fallback_streams_the_text_that_it_decodes_whole(tmp_path, prompt):
    built, codec = byte_fallback_codec(tmp_path)
    head = codec.encode(prompt)
    tail = built.encode(prompt + "春眠不觉晓。世界 a 处处闻啼鸟🌍\n<s> a夜来").ids[len(head) :]
    pieces = list(codec.decode(head, tail))
    assert prompt + "".join(pieces) == built.decode(head + tail) and len(pieces) > 15
    stray = [built.token_to_id(name) for name in ("<0xE4>", "▁a", "<0xE4>")]
    assert "".join(codec.decode(head, tail + stray)) == "".join(pieces) + "\ufffd a\ufffd"


@quick
def test_characters_of_several_tokens_are_streamed_whole(tmp_path, bpe):
    for tokenizer in tokenizing.find(str(tmp_path / "bpe")), support.tokenizer.BYTES:
        codec = codec_of(tokenizer)
        pieces = list(codec.decode(codec.encode("so"), codec.encode(" 世界 is 🌍")))
        assert "".join(pieces) == " 世界 is 🌍" and len(pieces) > 4


def test_a_record_keeps_its_chat_template_and_generation_settings(tmp_path, bpe):
    (tmp_path / "bpe/chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "bpe/generation_config.json").write_text("{}")
    record = tokenizing.find(str(tmp_path / "bpe"))
    assert {"chat_template.jinja", "generation_config.json"} < set(record.about["files"])
    chat = tokenizing.in_transformers(record).apply_chat_template(
        [{"role": "user", "content": "7"}]
    )
    assert chat["input_ids"] == bpe.encode("7<|endoftext|>").ids
