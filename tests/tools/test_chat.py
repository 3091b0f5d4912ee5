"""Chat data, scored on the answers only. transformers is the oracle."""

import itertools
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import checkpoint
import support
from harness import (
    ROOT,
    TEXT,
    TINY,
    WITHOUT_DATA,
    Share,
    assert_same_run,
    metrics,
    plan,
    prepare_here,
    quick,
    run,
    scored_of,
    start,
    starts_of,
    windows_of,
    words,
)
from support.config import Config
from support.data import open_data
from tools import evaluate, hf
from tools._common import tokenizing

SPECIAL = ["<end>", "<s>", "<turn>", "</turn>", "<think>", "</think>"]
OPEN = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
# Each has the habits of one family's template. None has generation tags.
TEMPLATES = {
    # SmolLM2: a system prompt by default, and a line end after the end of the turn.
    "chatml": "{% if messages[0].role != 'system' %}<turn>system\nBe kind.</turn>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>\n{% endfor %}" + OPEN,
    # Llama 3: a start token, trimmed contents, tool calls, and a prompt whether asked for or not.
    "llama": "<s>{% for m in messages %}<turn>{{ m.role }}\n{% if 'tool_calls' in m %}"
    "{{ m.tool_calls | tojson }}{% else %}{{ m.content | trim }}{% endif %}</turn>{% endfor %}"
    "{{ '<turn>assistant\n' }}",
    # Mistral: no prompt for an answer, and the system prompt moves to the last question.
    "mistral": "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} "
    "{% endif %}{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}<end>"
    "{% elif m.role != 'system' %}{{ raise_exception('Unknown role') }}{% endif %}{% endfor %}",
    # Qwen3: earlier answers lose their reasoning, the last gains some, other roles are passed over.
    "qwen": "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "<turn>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif '</think>' in m.content %}{{ m.content }}"
    "{% else %}<think></think>{{ m.content }}{% endif %}</turn>\n{% endfor %}" + OPEN,
    "no prompt": "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>{% endfor %}",
    "no end": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    "twice": "{% for m in messages %}{{ m.content }}</turn>{{ m.content }}</turn>{% endfor %}",
    "short": "{% for m in messages %}<turn>{{ m.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}",
    "none": None,
}


def chat_tokenizer(folder, family):
    built = tokenizers.ByteLevelBPETokenizer()
    built.train_from_iterator([TEXT], 290, special_tokens=SPECIAL, show_progress=False)
    folder.mkdir()
    built.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": TEMPLATES[family]})
    )
    return transformers.AutoTokenizer.from_pretrained(folder)


def talk(*contents, system=None):
    roles = itertools.cycle(["user", "assistant"])
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": next(roles), "content": content} for content in contents]


def prepared(folder, conversations, *flags, out="tokens"):
    lines = (json.dumps({"messages": messages}) + "\n" for messages in conversations)
    (folder / "chat.jsonl").write_text("".join(lines))
    return prepare_here(folder, [folder / "chat.jsonl"], *flags, out=out)


def opened(path, seq_len, inherited=None, **flags):
    return open_data(Config(data=str(path), seq_len=seq_len, **flags), inherited)


def everything(split, seq_len):
    numbers = range(len(split.windows))
    return windows_of(split, numbers, seq_len), scored_of(split, numbers, seq_len)


def answers(tokenizer, window, scored):
    runs = itertools.groupby(zip(window[1:].tolist(), scored, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in pairs]) for mark, pairs in runs if mark]


ECHO = talk("Say is", "is", "And 🌍?", "42 é🌍 ", "Thanks", system="is")
THOUGHT = talk("a", "<think>why</think>b", "c", "d")
CALL = [*talk("a"), {"role": "assistant", "content": None, "tool_calls": [{"f": 1}]}]
WEIGHTS = [m | {"weight": 0} if m["content"] == "b" else m for m in talk("a", "b", "c", "d")]


@quick
@pytest.mark.parametrize(
    ("family", "messages", "expected"),
    [
        ("chatml", ECHO, ["is</turn>", "42 é🌍 </turn>"]),
        ("chatml", talk("</turn>", "a</turn>b", "c", ""), ["a</turn>b</turn>", "</turn>"]),
        ("chatml", WEIGHTS, ["d</turn>"]),
        ("llama", ECHO, ["is</turn>", "42 é🌍</turn>"]),
        ("llama", CALL, ['[{"f": 1}]</turn>']),
        ("mistral", ECHO, [" is<end>", " 42 é🌍 <end>"]),
        ("mistral", talk("a", "(b"), [" (b<end>"]),
        ("qwen", THOUGHT, ["b</turn>", "<think></think>d</turn>"]),
        ("qwen", THOUGHT[:2], ["<think>why</think>b</turn>"]),
        ("no prompt", talk("a", "An answer"), ["An answer</turn>"]),
    ],
)
def test_the_answers_and_their_ends_are_scored_and_nothing_else(
    tmp_path, capsys, family, messages, expected
):
    tokenizer = chat_tokenizer(tmp_path / "bpe", family)
    tokens = tokenizer.apply_chat_template(messages, return_dict=False)
    data = opened(prepared(tmp_path, [messages] * 2, ["--seq-len", len(tokens)]), len(tokens))
    for split in data.corpora[0].train, data.corpora[0].val:
        (window,), (scored,) = everything(split, len(tokens))
        assert window[:-1].tolist() == tokens and answers(tokenizer, window, scored) == expected
    assert expected[-1].endswith(tokenizer.decode(data.tokenizer.about["end_of_text"]))
    assert ("rewrote" in capsys.readouterr().out) == (messages == THOUGHT)


@quick
@pytest.mark.parametrize(
    ("family", "messages", "cause"),
    [
        ("chatml", talk("a"), "line 2: there is no answer"),
        ("chatml", talk("a", " "), "line 2: there is no answer"),
        ("chatml", None, "line 2: the value of 'messages' is null"),
        ("chatml", [{"speaker": "gpt", "value": "a"}], 'line 2: message 1 needs a "role"'),
        ("chatml", talk("a", [{"text": "b"}]), "line 2: message 2 needs"),
        ("chatml", talk([{"type": "image_url"}], "b"), "line 2: message 1 .*'image_url'"),
        ("chatml", [m | {"weight": 0.5} for m in talk("a", "b")], "line 2: .*weight 0.5"),
        ("chatml", CALL, "line 2: .*leaves out the tool calls of message 2"),
        ("mistral", [{"role": "cat", "content": "c"}, *talk("a", "b")], "line 2: .*Unknown role"),
        ("qwen", [{"role": "cat", "content": "purr"}, *talk("a", "b")], "line 2: .*role 'cat'"),
        ("no end", [], "line 1: .*no special token"),
        ("twice", [], "line 1: .*in one place"),
        ("none", [], "no chat template"),
    ],
)
def test_a_record_that_cannot_be_marked_is_named_by_its_line(tmp_path, family, messages, cause):
    chat_tokenizer(tmp_path / "bpe", family)
    with pytest.raises(support.errors.UsageError, match=cause):
        prepared(tmp_path, [talk("a", "b"), messages])
    assert not (tmp_path / "tokens").exists()


@quick
def test_packing_keeps_each_conversation_in_one_window_and_counts_what_it_cuts(tmp_path, capsys):
    tokenizer = chat_tokenizer(tmp_path / "bpe", "short")
    # Under this template each letter is a token, and a conversation has four more.
    talks = [("A", "B"), ("C", "DDDDD"), ("E", "F" * 11), ("G", "H" * 12), ("I" * 13, "J")]
    talks += [("K", "L"), ("M", "N" * 6), ("O", "P")]
    flags = "--seq-len 16 --shard-tokens 40 --val-tokens 16"
    with pytest.raises(support.errors.UsageError, match=r"2 of 8 conversations.*use --seq-len 18"):
        prepared(tmp_path, [talk(*pair) for pair in talks], flags)
    talks[5:5] = [("Q", "R" * 11)] * 12  # so that a tenth is cut
    folder = prepared(tmp_path, [talk(*pair) for pair in talks], flags)
    report = capsys.readouterr().out
    assert "cut to 16 tokens: 1 (first at " in report and "chat.jsonl, line 4" in report
    assert "no answer begins within --seq-len: 1" in report and "chat.jsonl, line 5" in report
    expected = [
        ["B.", "DDDDD."],
        ["F" * 11 + "."],
        ["H" * 12],
        *[["R" * 11 + "."]] * 12,
        ["L."],
        ["NNNNNN."],
        ["P."],
    ]

    def found(*splits):
        pairs = [pair for split in splits for pair in zip(*everything(split, 16), strict=True)]
        assert {window[0] for window, _ in pairs} == {SPECIAL.index("<turn>")}
        return [[a.replace("</turn>", ".") for a in answers(tokenizer, *pair)] for pair in pairs]

    data = opened(folder, 16)
    assert (found(data.corpora[0].train), found(data.corpora[0].val)) == (
        expected[:-1],
        expected[-1:],
    )
    assert found(*opened(folder / "train_00000.npy", 16).corpora[0][2:4]) == expected[:2]
    for name in "ab":
        shutil.copytree(folder, tmp_path / "both" / name)
    assert found(opened(tmp_path / "both", 16).corpora[0].train) == expected[:-1] * 2
    for other in 8, 17, 32:
        with pytest.raises(support.errors.UsageError, match=f"--seq-len 16, not {other}"):
            opened(folder, other)
    prepared(tmp_path, [talk(*pair) for pair in talks], out="both/c")
    with pytest.raises(support.errors.UsageError, match="none, not 16"):
        opened(tmp_path / "both", 16)


@quick
def test_without_a_length_conversations_lie_end_to_end_and_parquet_gives_the_same(tmp_path):
    tokenizer = chat_tokenizer(tmp_path / "bpe", "llama")
    conversations = [CALL, ECHO, talk("a", "b")] * 5
    data = opened(prepared(tmp_path, conversations), 99)
    tokens = [tokenizer.apply_chat_template(c, return_dict=False) for c in conversations]
    assert (
        data.corpora[0].train.read(0, data.corpora[0].train.length)["token"].tolist()
        == np.hstack(tokens[:-2]).tolist()
    )
    assert (
        data.corpora[0].val.read(0, data.corpora[0].val.length)["token"].tolist()
        == tokens[-2] + tokens[-1]
    )
    table = pyarrow.Table.from_pylist([{"messages": c, "text": "x"} for c in conversations])
    pyarrow.parquet.write_table(table, tmp_path / "chat.parquet")
    again = prepare_here(tmp_path, [tmp_path / "chat.parquet"], "--text-key messages", out="again")
    assert opened(again, 99).corpora[0].fingerprints == data.corpora[0].fingerprints


@quick
def test_the_marks_are_part_of_the_fingerprint_and_cannot_pass_for_tokens(tmp_path):
    chat_tokenizer(tmp_path / "bpe", "short")
    first = opened(prepared(tmp_path, [talk("a", "b", "c", "d")] * 9), 12)
    second = opened(prepared(tmp_path, [WEIGHTS] * 9, out="other"), 12)
    assert (
        everything(first.corpora[0].train, 12)[0] == everything(second.corpora[0].train, 12)[0]
    ).all()
    assert first.corpora[0].train.fingerprint != second.corpora[0].train.fingerprint
    assert np.load(tmp_path / "tokens/train_00000.npy").dtype.kind not in "iu"
    (tmp_path / "a.txt").write_text(TEXT)
    with pytest.raises(support.errors.UsageError, match="--seq-len packs conversations"):
        prepare_here(tmp_path, [tmp_path / "a.txt"], "--seq-len 8", out="text")


@quick
def test_a_base_model_takes_on_the_template_and_the_end_of_turn_of_its_chat_data(tmp_path):
    chat_tokenizer(tmp_path / "bpe", "chatml")
    chat_tokenizer(tmp_path / "base", "none")
    (tmp_path / "base/chat_template.jinja").write_text(TEMPLATES["no end"])
    base = tokenizing.find(str(tmp_path / "base"))
    record = opened(prepared(tmp_path, [ECHO] * 9), 99, base).tokenizer
    assert tokenizing.in_transformers(record).chat_template == TEMPLATES["chatml"]
    assert record.about["end_of_text"] == SPECIAL.index("</turn>")


# --- Training ------------------------------------------------------------------------------------

LENGTH = 16
SHAPE = f"--vocab-size 290 --seq-len {LENGTH}"


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Questions and answers of many lengths, prepared without --seq-len. Step 3 has no scored
    token."""
    folder = tmp_path_factory.mktemp("chat")
    chat_tokenizer(folder / "bpe", "short")
    talks = [talk("ABCD"[: 1 + n % 4], "KLMNOPQR"[n % 3 :][: 1 + n * n % 7]) for n in range(99)]
    data = prepared(folder, talks, "--val-tokens 100")
    shard, starts = np.load(data / "train_00000.npy"), opened(data, LENGTH).corpora[0].train.windows
    for number in support.order.shuffled(np.arange(16, 24), len(starts), seed=0):
        shard["scored"][starts[number] : [*starts, None][number + 1]] = False
    np.save(data / "train_00000.npy", shard)
    counts = batch(opened(data, LENGTH).corpora[0].train, range(48))[1].sum(1).reshape(6, 8)
    assert not counts[2].any() and counts[0].min() < counts[0].max()
    return data


def batch(split, samples):
    order = support.order.shuffled(np.array(samples), len(split.windows), seed=0).tolist()
    return (
        windows_of(split, order, LENGTH),
        scored_of(split, order, LENGTH),
        starts_of(split, order, LENGTH),
    )


def test_the_losses_are_those_of_transformers_on_each_conversation_alone(uneven, tmp_path, out):
    sizes = dict(vocab_size=290, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.2)
    theirs = transformers.LlamaForCausalLM(config)
    theirs.save_pretrained(tmp_path / "theirs")
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "ours")
    flags = words(
        ["--init-from", tmp_path / "ours", "--data", uneven, "--seq-len", LENGTH],
        "--global-batch-size 8 --steps 5 --warmup-steps 0 --lr-schedule constant --lr 0.01 "
        "--weight-decay 0 --dtype float32 --eval-tokens 0",
    )
    Share(4, words(flags, "--tp 2 --cp 2 --micro-batch-size 2", ["--out-dir", out])).succeeds()

    def their_loss(windows, scored, starts):
        total = 0
        for tokens, mask, edges in zip(torch.from_numpy(windows), scored, starts, strict=True):
            for low, high in itertools.pairwise([0, *edges, len(mask)]):
                logits = theirs(tokens[None, low:high].relu()).logits[0]
                losses = F.cross_entropy(
                    logits, tokens[low + 1 : high + 1].relu(), reduction="none"
                )
                total = total + losses[mask[low:high].copy()].sum()
        return total / max(1, scored.sum())

    optimizer = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.95), weight_decay=0)
    data, lines = plan(flags).data, [line for line in metrics(out) if "loss" in line]
    for step, line in zip(range(5), lines, strict=True):
        loss = their_loss(*batch(data.corpora[0].train, range(8 * step, 8 * step + 8)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)  # float32, after Adam
        optimizer.step()
        optimizer.zero_grad()
    starts = starts_of(data.corpora[0].val, range(len(data.corpora[0].val.windows)), LENGTH)
    expected = their_loss(*everything(data.corpora[0].val, LENGTH), starts).item()
    evaluate._evaluate(
        words([out, "--data", uneven / "val_00000.npy", "--json", tmp_path / "loss.json"])
    )
    whole = np.load(uneven / "val_00000.npy")
    edges = (np.flatnonzero(whole["first"][1:]) + 1).tolist()
    of_all = their_loss(whole["token"][None].astype(int), whole["scored"][None, 1:], [edges]).item()
    assert json.loads((tmp_path / "loss.json").read_text())["loss"] == pytest.approx(
        of_all, abs=1e-4
    )
    assert any(starts)
    assert lines[-1]["val_loss"] == pytest.approx(expected, abs=1e-4)


MEAN_FOR_EACH_MICRO_BATCH = """
def average(pipeline, batches, *_):
    for batch in batches:
        batch.per_target = 1 / (len(batches) * (batch.targets >= 0).sum().clamp(min=1).item())
before(parallel.Pipeline, "run", average)
"""


def test_verify_catches_a_mean_for_each_micro_batch(uneven):
    def verify(patch, *flags):
        argv = words(TINY, SHAPE, "--n-layer 2", ["--data", uneven], *flags)
        return Share(0, argv, patch, entry="tools.verify")

    verify(None, "--micro-batch-size 2").succeeds()
    verify(MEAN_FOR_EACH_MICRO_BATCH, "--micro-batch-size 8").succeeds()  # one mean is the mean
    job = verify(MEAN_FOR_EACH_MICRO_BATCH, "--micro-batch-size 2").fails()
    assert job.code == 1 and "the gradient of" in job.output


@quick
def test_a_conversation_begins_where_the_record_says_and_not_after_each_turn(tmp_path):
    tokenizer, messages = chat_tokenizer(tmp_path / "bpe", "short"), talk("a", "b", "c", "d")
    n = len(tokenizer.apply_chat_template(messages, return_dict=False))
    data = opened(
        prepared(tmp_path, [messages] * 6, ["--seq-len", 3 * n + 2]), 3 * n + 2, mask_documents=True
    )
    assert starts_of(data.corpora[0].train, [0], 3 * n + 2) == [[n, 2 * n]]


def test_an_older_folder_serves_its_own_run_and_no_other(out):
    """Release c44b20c prepared it, and recorded these losses."""
    fixture = ROOT / "tests/fixtures/release_2"
    expected = json.loads((fixture / "chat.json").read_text())
    flags = words(expected["flags"], ["--data", fixture / "chat"])
    assert "tools.prepare again" in start(0, out, flags).fails().error
    as_then = f"""
        open_data, old = support.settings.open_data, {{"data": {expected["data"]}}}
        old["config"] = {{"seq_len": 32}}
        support.settings.open_data = lambda *args: open_data(*args[:2], old)
    """
    run(0, out, flags, "--stop-after 1", patch=as_then)
    assert metrics(run(0, out, flags)) == [pytest.approx(x, rel=1e-9) for x in expected["metrics"]]
    assert checkpoint.read_manifest(checkpoint.latest(out))["data"] == expected["data"]


def test_text_and_chat_mix_and_give_the_same_bits_in_another_layout(uneven, tmp_path, out):
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": x[:9]}) + "\n" for x in TEXT.splitlines())
    )
    text = prepare_here(
        tmp_path, [tmp_path / "a.jsonl"], tokenizer=uneven.with_name("bpe"), out="a_text"
    )
    flags = words(
        WITHOUT_DATA,
        SHAPE,
        f"--mix {text}=1,{uneven}=2 --n-layer 2 --steps 3 --bitwise --dtype float32",
    )
    for ranks, folder, more in (
        (0, "alone", "--mask-documents"),
        (0, "leaky", ""),
        (4, "out", "--mask-documents --pp 2"),
    ):
        Share(ranks, words(flags, more, ["--out-dir", tmp_path / folder])).succeeds()
    assert_same_run(out, tmp_path / "alone")
    assert metrics(out)[0]["loss"] != metrics(tmp_path / "leaky")[0]["loss"]
    assert (
        plan(flags).data.tokenizer.about
        == plan(TINY, SHAPE, ["--data", uneven]).data.tokenizer.about
    )
    assert checkpoint.read_manifest(checkpoint.latest(out))["format"] == checkpoint.FORMAT
