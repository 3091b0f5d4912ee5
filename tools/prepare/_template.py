"""Render conversations with a chat template, and find out what the template leaves out."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from checkpoint import Json
from tools._common.cli import first_words
from tools.prepare._conversations import BadRecord, Message, decoded
from tools.prepare._documents import whole_characters

if TYPE_CHECKING:
    import transformers

_TODAY = datetime(2024, 7, 26)  # the date that Llama 3's templates use when they have no clock
_TAG = "ZqTag{}qZ"


class TemplateMismatch(BadRecord):
    """A record that this chat template cannot express, though another might."""


@functools.cache
def _with_fixed_date(source: str) -> str:
    """Shadow transformers' `strftime_now`, so that the tokens do not depend on the day. This has to
    be a Jinja macro, because transformers does not pass Python functions on to a template."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace({code!r}, {_TODAY.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _functions(messages: list[Message]) -> Iterator[Json]:
    """The {"name": ..., "arguments": ...} object of every tool call."""
    for message in messages:
        for call in message.get("tool_calls", []):
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict) and "arguments" in function:
                yield function


def _as_object(arguments: object) -> object:
    return decoded(arguments or {})


def _as_string(arguments: object) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _is_misprinted(arguments: object, text: str, contents: str) -> bool:
    """Whether the text has a call's arguments as JSON encoded twice, or as a Python dict. It may
    have that anyway, if the `contents` of the messages do."""
    if isinstance(arguments, str):
        misprint = json.dumps(arguments, ensure_ascii=False)
    else:
        misprint = str(arguments)
    return misprint != _as_string(arguments) and misprint in text and misprint not in contents


def tagged(value: object, tag: str) -> object:
    """A copy with `tag` around every string, except those that templates validate or branch on."""
    if isinstance(value, dict):
        return {key: x if key in ("type", "id") else tagged(x, tag) for key, x in value.items()}
    if isinstance(value, list):
        return [tagged(item, tag) for item in value]
    return f"{tag}{value}{tag}"


class Template:
    """A tokenizer's chat template, together with one conversation's options for it."""

    def __init__(self, tokenizer: "transformers.PreTrainedTokenizerFast", options: Json) -> None:
        self._tokenizer = tokenizer
        self._options = options

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        """With `prompt`, the text goes on to where the assistant's next answer would begin."""
        try:
            source = self._tokenizer.get_chat_template(tools=self._options.get("tools"))
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=_with_fixed_date(source),
                add_generation_prompt=prompt,
                tokenize=False,
                **self._options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateMismatch(f"the chat template rejects it ({first_words(error)})") from None
        return whole_characters(text)

    def try_render(self, messages: list[Message], prompt: bool = False) -> str | None:
        """Render a conversation that we have altered. A rejection is not the record's fault."""
        try:
            return self.render(messages, prompt)
        except TemplateMismatch:
            return None

    def convert_calls_and_render(self, messages: list[Message]) -> str:
        """Render, after converting the tool calls' arguments in place to the template's form.

        Most templates apply `tojson` to an object, and would encode a JSON string twice. Others,
        such as DeepSeek's, need the string, and fail on an object or print it as a Python dict.
        """
        functions = list(_functions(messages))
        given = [function["arguments"] for function in functions]
        contents = "".join(message["content"] for message in messages)
        rejections = []
        for convert in _as_object, _as_string:
            for function, arguments in zip(functions, given, strict=True):
                function["arguments"] = convert(arguments)
            try:
                text = self.render(messages)
            except TemplateMismatch as rejection:
                rejections.append(rejection)
                continue
            if not any(_is_misprinted(each["arguments"], text, contents) for each in functions):
                return text
        if rejections:
            raise rejections[0]
        raise BadRecord("a tool call's arguments are not a JSON object")

    def unused_options(self, messages: list[Message], text: str) -> Iterator[str]:
        """The options without which the template gives the same text."""
        for name in self._options:
            others = {key: value for key, value in self._options.items() if key != name}
            without = Template(self._tokenizer, others)
            if without.try_render(messages) != text:
                continue
            # An option can also act on the generation prompt alone, like Qwen3's enable_thinking.
            if without.try_render(messages, prompt=True) == self.try_render(messages, prompt=True):
                yield name

    def left_out(self, messages: list[Message], key: str) -> Counter[int]:
        """For each message, how many of its values under `key` do not reach the text.

        Every value (for "tool_calls", every call) gets a tag of its own, so a single rendering
        shows which are missing.
        """
        owners: list[int] = []  # for each tag, the index of its message

        def tag(index: int, value: object) -> object:
            owners.append(index)
            return tagged(value, _TAG.format(len(owners) - 1))

        changed = [dict(message) for message in messages]
        for index, message in enumerate(changed):
            value = message.get(key, "")
            if key == "tool_calls" and value:
                message[key] = [tag(index, call) for call in value]
            elif str(value).strip() and value not in ([], {}):
                message[key] = tag(index, value)
        text = self.try_render(changed)
        if text is None:  # the template checks this field, so it reads it
            return Counter()
        shown = {int(number) for number in re.findall(_TAG.format(r"(\d+)"), text)}
        return Counter(index for number, index in enumerate(owners) if number not in shown)
