"""Render conversations with a chat template, and find out what the template leaves out."""

import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from tools._common.cli import first_words
from tools.prepare._conversations import BadRecord, Message, decoded
from tools.prepare._documents import whole_characters

_TODAY = datetime(2024, 7, 26)  # the date that Llama 3's templates use when they have no clock
_TAG = "ZqTag{}qZ"


@functools.cache
def _with_fixed_date(source: str) -> str:
    """Shadow transformers' `strftime_now`, so that the tokens do not depend on the day. This has to
    be a Jinja macro, because transformers does not pass Python functions on to a template."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace({code!r}, {_TODAY.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _functions(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """The {"name": ..., "arguments": ...} object of every tool call."""
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and "arguments" in function:
            yield function


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def tagged(value: Any, tag: str) -> Any:
    """A copy with `tag` around every string, except those that templates validate or branch on."""
    if isinstance(value, dict):
        return {k: v if k in ("type", "id") else tagged(v, tag) for k, v in value.items()}
    if isinstance(value, list):
        return [tagged(item, tag) for item in value]
    return f"{tag}{value}{tag}"


class Template:
    """A tokenizer's chat template, together with one conversation's options for it."""

    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            source = self._tokenizer.get_chat_template(tools=self._options.get("tools"))
            how = {"chat_template": _with_fixed_date(source), "add_generation_prompt": prompt}
            how["tokenize"] = False
            text = self._tokenizer.apply_chat_template(messages, **how, **self._options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(f"the chat template rejects it ({first_words(error)})") from None
        return whole_characters(text)

    def probe(self, messages: list[Message], prompt: bool = False) -> str | None:
        """Render a conversation that we have altered. A rejection is not the record's fault."""
        try:
            return self.render(messages, prompt)
        except BadRecord:
            return None

    def render_calls(self, messages: list[Message]) -> str:
        """Render, after converting the tool calls' arguments in place to the template's form.

        Most templates apply `tojson` to an object, and would encode a JSON string twice. Others,
        such as DeepSeek's, need the string, and fail on an object or print it as a Python dict.
        """
        given = [(function, function["arguments"]) for function in _functions(messages)]
        said = "".join(message["content"] for message in messages)
        errors = []
        converters: list[Callable[[Any], Any]] = [lambda value: decoded(value or {}), _as_json]
        for convert in converters:
            misprints = set()
            for function, arguments in given:
                value = function["arguments"] = convert(arguments)
                twice = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else None
                misprints |= {twice or str(value)} - {_as_json(value)}
            try:
                text = self.render(messages)
            except BadRecord as error:
                errors.append(error)
                continue
            if not any(wrong in text and wrong not in said for wrong in misprints):
                return text
        raise errors[0] if errors else BadRecord("a tool call's arguments are not a JSON object")

    def unused_options(self, messages: list[Message], text: str) -> Iterator[str]:
        """An option can also act on the generation prompt alone, like Qwen3's enable_thinking."""
        for name in self._options:
            others = {key: value for key, value in self._options.items() if key != name}
            without = Template(self._tokenizer, others)
            prompts = (each.probe(messages, prompt=True) for each in (self, without))
            if without.probe(messages) == text and next(prompts) == next(prompts):
                yield name

    def left_out(self, messages: list[Message], key: str) -> Counter[int]:
        """For each message, how many of its values under `key` do not reach the text.

        Every value (for "tool_calls", every call) gets a tag of its own, so a single rendering
        shows which are missing.
        """
        owners: list[int] = []  # for each tag, the index of its message

        def tag(index: int, value: Any) -> Any:
            owners.append(index)
            return tagged(value, _TAG.format(len(owners) - 1))

        changed = [dict(message) for message in messages]
        for index, message in enumerate(changed):
            value = message.get(key, "")
            if key == "tool_calls" and value:
                message[key] = [tag(index, call) for call in value]
            elif str(value).strip() and value not in ([], {}):
                message[key] = tag(index, value)
        if (text := self.probe(changed)) is None:  # the template checks this field, so it reads it
            return Counter()
        shown = {int(number) for number in re.findall(_TAG.format(r"(\d+)"), text)}
        return Counter(index for number, index in enumerate(owners) if number not in shown)
