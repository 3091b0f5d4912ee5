"""Every format of chat record gives the same tokens and loss mask, and nothing is lost silently."""

import codecs
import datetime
import itertools
import json
import re
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from transformers.utils import chat_template_utils

import support
from harness import prepare_here, quick
from tools.prepare import _template

pytestmark = quick

# Like real templates, this has a date, tools, calls, and reasoning for the last turn alone.
TEMPLATE = (
    "{{ day }}{% if 'dated' in messages[0].content %}{{ strftime_now('%-d %B %Y') }}{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<t>{{ m.role }}:{% if 'tool_calls' in m %}"
    "{% set f = m.tool_calls[0].function %}{{ f.name }}{{ f.arguments | tojson }}{% else %}"
    "{% if loop.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}{% endif %}</t>"
    "{% endfor %}{% if add_generation_prompt %}<t>assistant:{% endif %}"
)
# Like Mistral's, this accepts a tool's result only right after a call.
STRICT = (
    "{% for m in messages[1:] %}{% if m.role == 'tool' and not messages[loop.index0].tool_calls %}"
    "{{ raise_exception('no call') }}{% endif %}{% endfor %}" + TEMPLATE
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, times=1):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}] * times
    return say("assistant", None, tool_calls=calls)


ASK, ANSWER, RESULT = say("user", "Q"), say("assistant", "A"), say("tool", "R")
PLAIN = "<t>user:Q</t><t>assistant:[A</t>]"
CALLED = '<t>user:Q</t><t>assistant:[f{"x": "é"}</t>]<t>tool:R</t><t>assistant:[A</t>]'


@pytest.fixture
def read(tmp_path):
    """Prepare a record or a file. Returns the text of the tokens, with the scored ones in [ ]."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bpe = tokenizers.ByteLevelBPETokenizer({c: i for i, c in enumerate(alphabet)}, [])
    bpe.add_special_tokens(["<t>", "</t>", "</call>"])
    (tmp_path / "bpe").mkdir()
    bpe.save(str(tmp_path / "bpe/tokenizer.json"))
    (tmp_path / "bpe/tokenizer_config.json").write_text('{"eos_token": "</t>"}')
    numbers = itertools.count()

    def read(record, flags="", template=TEMPLATE):
        (tmp_path / "bpe/chat_template.jinja").write_text(template, "utf-8")
        file = record
        if isinstance(record, dict):
            file = tmp_path / "a.jsonl"
            file.write_text(json.dumps(record))
        copy = shutil.copy(file, tmp_path / f"b{file.suffix}")
        out = prepare_here(tmp_path, [file, "--val-data", copy], flags, out=f"{next(numbers)}")
        shard = np.load(out / "train_00000.npy")
        if not shard.dtype.names:
            return bpe.decode(shard.tolist(), False)
        parts = [
            (scored, bpe.decode([token for token, *_ in pairs], False))
            for scored, pairs in itertools.groupby(shard.tolist(), lambda pair: pair[1])
        ]
        return "".join(f"[{text}]" if scored else text for scored, text in parts)

    return read


def sharegpt(*pairs):
    return {"conversations": [{"from": who, "value": text} for who, text in pairs]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": json.dumps([ASK, ANSWER])}, PLAIN),
        ({"messages": [json.dumps(ASK), json.dumps(ANSWER)]}, PLAIN),
        ({"messages": [say("Human", [{"type": "text", "text": "Q"}]), say("gpt", "A")]}, PLAIN),
        ({"messages": [ASK, ANSWER | {"tool_calls": []}], "tools": "[]"}, PLAIN),
        (sharegpt(("human", "Q"), ("gpt", "A")), PLAIN),
        ({"prompt": "Q", "completion": "A"}, PLAIN),
        ({"prompt": [ASK], "completion": [ANSWER], "messages": None}, PLAIN),
        ({"instruction": "Q", "input": "", "output": "A"}, PLAIN),
        ({"instruction": "Q", "input": "I", "output": "A"}, PLAIN.replace("Q", "Q\n\nI")),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, PLAIN * 2),
        ({"system": "S", "messages": [ASK, ANSWER]}, "<t>system:S</t>" + PLAIN),
        ({"messages": [ASK, ANSWER], "chat_template_kwargs": {"day": "May"}}, "May" + PLAIN),
        ({"messages": [ASK, ANSWER], "tools": '[{"f": 1}]'}, '[{"f": 1}]' + PLAIN),
        *(
            (record, "<t>user:Q</t><t>assistant:A</t>" + PLAIN)
            for record in [
                {"prompt": [ASK, ANSWER, ASK], "completion": "A"},
                {"messages": [ASK, ANSWER | {"weight": "0"}, ASK, ANSWER | {"weight": 1.0}]},
                {"messages": [ASK, ANSWER | {"loss": False}, ASK, ANSWER]},
            ]
        ),
        ({"messages": [ASK, call({"x": "é"}), RESULT, ANSWER]}, CALLED),
        ({"messages": [ASK, call('{"x":"\\u00e9"}'), RESULT, ANSWER]}, CALLED),
        (
            sharegpt(
                ("human", "Q"),
                ("function_call", '{"name": "f", "arguments": {"x": "é"}}'),
                ("observation", "R"),
                ("gpt", "A"),
            ),
            CALLED,
        ),
    ],
)
def test_each_format_gives_its_conversation_from_json_and_parquet(read, tmp_path, record, expected):
    assert read(record) == expected
    try:
        table = pyarrow.Table.from_pylist([record])
    except pyarrow.ArrowException:  # mixed types, which `datasets` stores as JSON
        texts = [json.dumps(message) for message in record["messages"]]
        table = pyarrow.table(
            {"messages": pyarrow.array([texts]).cast(pyarrow.list_(pyarrow.json_()))}
        )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == expected


def test_json_inside_a_parquet_struct_is_decoded(read, tmp_path):
    contents = pyarrow.array(['[{"type": "text", "text": "Q"}]', '"A"'], pyarrow.json_())
    messages = pyarrow.StructArray.from_arrays(
        [["user", "assistant"], contents], ["role", "content"]
    )
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], messages)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == PLAIN


@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x": "é"}'])
@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE.replace("f.arguments | tojson", "'' + f.arguments"),  # fails on an object
        TEMPLATE.replace("f.arguments | tojson", "f.arguments"),  # prints one as a Python dict
        STRICT,
    ],
    ids=["adds", "prints", "strict"],
)
def test_a_template_gets_tool_calls_in_the_form_that_it_needs(read, template, arguments):
    record = {"messages": [ASK, call(arguments), RESULT, ANSWER] * 2}
    assert read(record, template=template) == CALLED * 2


def test_a_call_may_end_with_a_token_of_its_own(read, tmp_path):
    template = TEMPLATE.replace("</t>", "{{ '</call>' if m.tool_calls else '</t>' }}")
    text = read({"messages": [ASK, ANSWER, ASK, call({})]}, template=template)
    assert text == PLAIN + "<t>user:Q</t><t>assistant:[f{}</call>]"
    about = json.loads((tmp_path / "0/dataset.json").read_text())["tokenizer"]
    assert about["end_of_text"] == 257  # </t>, which ends an answer


def test_arguments_that_are_not_json_are_refused(read):
    with pytest.raises(support.errors.UsageError, match=r"line 1: .*arguments"):
        read({"messages": [ASK, call('{"x": ')]})


def test_the_tokens_do_not_depend_on_the_day(read, monkeypatch):
    class Later(datetime.datetime):
        now = classmethod(lambda cls: cls(2040, 1, 1))

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    text = read({"messages": [say("user", "dated"), ANSWER]})
    assert text == "26 July 2024" + PLAIN.replace("Q", "dated")


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": [ASK, ANSWER | {"reasoning_content": "Hm."}] * 2}, "reasoning_content"),
        ({"messages": [ASK, ANSWER | {"function_call": {"name": "f"}}]}, "function_call"),
        ({"messages": [ASK | {"name": "Q"}, ANSWER]}, "name"),
        ({"messages": [ASK, call({}, times=2)]}, "tool_calls"),
        ({"messages": [ASK, call({}) | {"content": "Wait."}]}, "content"),
        ({"messages": [ASK, say("narrator", "N"), ANSWER]}, "narrator"),
        ({"messages": [ASK, ANSWER], "chat_template_kwargs": {"night": 1, "day": "1"}}, "night"),
        ({"messages": [say("system", "S"), ASK, ANSWER], "system": "T"}, "system"),
        ({"instruction": "Q", "output": "A", "context": "C", "notes": None}, "context"),
    ],
)
def test_what_reaches_neither_the_tokens_nor_the_mask_is_counted(read, capsys, record, name):
    read(record)
    # The record is read once for each split.
    assert re.findall(r"'(\w+)'.*: (\d+) \(first at", capsys.readouterr().out) == [(name, "2")]


def test_the_report_shows_the_first_conversation_with_its_loss_mask(read, capsys):
    read({"messages": [ASK, ANSWER] * 2})
    assert PLAIN.replace("[", "[[").replace("]", "]]") * 2 in capsys.readouterr().out


def test_text_key_reads_its_field_and_warns_if_that_drops_the_prompt(read, capsys):
    assert read({"messages": json.dumps([ASK, ANSWER])}, "--text-key messages") == PLAIN
    both = {"instruction": "Q", "output": "A", "text": "Q A"}
    assert (read(both), read(both, "--text-key text")) == (PLAIN, "Q A</t>")
    assert "warning" not in capsys.readouterr().err
    assert read({"instruction": "Q", "output": "A"}, "--text-key output") == "A</t>"
    assert "'instruction'" in capsys.readouterr().err
    text = read({"prompt": [ASK], "completion": [ANSWER]}, "--text-key completion")
    assert text.endswith("A</t>]") and "Q" not in text and "'prompt'" in capsys.readouterr().err


def test_text_key_is_not_ignored_for_a_table(read, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,Q\n")
    with pytest.raises(support.errors.UsageError, match=r"a\.csv.*JSON Lines"):
        read(tmp_path / "a.csv", "--text-key text")


def test_the_advised_seq_len_works(read):
    record = {"messages": [ASK, ANSWER]}
    with pytest.raises(support.errors.UsageError, match="use --seq-len") as error:
        read(record, "--seq-len 2")
    assert read(record, ["--seq-len", str(error.value).split()[-1]]) == PLAIN


def test_boms_in_the_tokenizers_files_change_nothing(read, tmp_path):
    for file in (tmp_path / "bpe").iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert read({"messages": [ASK, ANSWER]}, template="\ufeff" + TEMPLATE) == PLAIN


@pytest.mark.parametrize("config", [{"eos_token": 5}, {"eos_token": {}, "bos_token": 5}])
def test_a_special_token_that_is_not_text_gets_one_line(read, tmp_path, config):
    (tmp_path / "bpe/tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(support.errors.UsageError, match="os_token"):
        read({"messages": [ASK, ANSWER]})


@pytest.mark.parametrize("template", [TEMPLATE, STRICT], ids=["lenient", "strict"])
def test_the_work_grows_linearly_with_the_turns(read, monkeypatch, template):
    rendered, render = [], _template.Template.render

    def counting(self, messages, prompt=False):
        rendered[-1] += len(messages)
        return render(self, messages, prompt)

    monkeypatch.setattr(_template.Template, "render", counting)
    for turns in 6, 60:
        rendered.append(0)
        record = {"messages": [ASK, call({"x": "é"}), RESULT, ANSWER] * turns}
        assert read(record, template=template) == CALLED * turns
    assert rendered[1] < 15 * rendered[0]


def test_a_long_conversation_is_masked_right_if_the_template_numbers_its_turns(read):
    template = TEMPLATE.replace("<t>{{ m.role }}", "{{ '-' * loop.index }}<t>{{ m.role }}")
    text = read({"messages": [ASK, ANSWER] * 8}, template=template)
    assert text.replace("-", "") == PLAIN * 8
