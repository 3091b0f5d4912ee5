"""tools.sample."""

import itertools
import pickle

import pytest

import support
from harness import DENSE, MOE, calm, prepare, quick, run, tool, write_tokens
from tools import _tokenizer, sample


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
    for tokenizer in _tokenizer.find(str(tmp_path / "bpe")), support.tokenizer.BYTES:
        codec = _tokenizer.Codec(tokenizer)
        pieces = list(codec.decode(codec.encode("so"), codec.encode(" 世界 is 🌍")))
        assert "".join(pieces) == " 世界 is 🌍" and len(pieces) > 4


def test_a_record_keeps_its_chat_template_and_generation_settings(tmp_path, bpe):
    (tmp_path / "bpe/chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "bpe/generation_config.json").write_text("{}")
    record = _tokenizer.find(str(tmp_path / "bpe"))
    assert {"chat_template.jinja", "generation_config.json"} < set(record.about["files"])
    chat = _tokenizer.chat_tokenizer(record).apply_chat_template([{"role": "user", "content": "7"}])
    assert chat["input_ids"] == bpe.encode("7<|endoftext|>").ids
