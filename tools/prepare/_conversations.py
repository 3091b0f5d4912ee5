"""Convert a record in any of the common chat formats to one `Conversation`.

The formats are OpenAI's `messages`, ShareGPT's `conversations`, a `prompt` with a `completion`, and
Alpaca's `instruction`, `input` and `output`. No other module knows which one a record used.
"""

import itertools
import json
from typing import Any, NamedTuple

from checkpoint import Json

Message = Json

# The fields that identify each format. A record is read as the first format that it matches.
_PROMPTED = ("prompt", "completion")
_ALPACA = ("instruction", "output")
_FORMATS = [("messages",), ("conversations",), _PROMPTED, _ALPACA]
FORMATS = "messages, conversations, prompt and completion, or instruction and output"
FIELDS = (
    *itertools.chain(*_FORMATS),
    "input",
    "history",
    "system",
    "tools",
    "chat_template_kwargs",
)

_NAMES_OF_THE_ASSISTANT = ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "chatbot")
_ROLES = {"system": "system", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= dict.fromkeys(_NAMES_OF_THE_ASSISTANT, "assistant")
_SHAREGPT_ROLES = {"function_call": "assistant", "observation": "tool"}  # from LLaMA-Factory


class BadRecord(Exception):
    """A record that cannot be used. The caller adds the file and the line to the message."""


class Conversation(NamedTuple):
    messages: list[Message]  # each has a "role" and a "content", and both are strings
    answers: list[int]  # the indices of the messages that the loss mask includes
    options: Json  # the chat template's other arguments, such as `tools`
    unread: list[str]  # the record's fields that are in none of the above


def decoded(value: object) -> Any:
    """The list or object that a JSON string encodes. Any other value is returned unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _as_list(value: object, name: str) -> list:
    """Datasets store a list as it is, as one JSON string, or as a JSON string for each item."""
    items = decoded(value)
    if not isinstance(items, list):
        shown = json.dumps(value, default=repr)[:40]
        raise BadRecord(f"the value of {name!r} is {shown}, which is not a list")
    return [decoded(item) for item in items]


def _pop_list(fields: Json, name: str) -> list:
    """Take out a list that may be missing."""
    return _as_list(fields.pop(name, None) or [], name)


# --- Telling the formats apart -------------------------------------------------------------------


def holds_messages(value: object) -> bool:
    """Whether a field is a conversation and not plain text."""
    if isinstance(value, list):
        return True
    items = decoded(value)
    if not isinstance(items, list) or not items:
        return False
    first = decoded(items[0])
    return isinstance(first, dict) and ("role" in first or "from" in first)


def format_of(record: Json) -> tuple[str, ...]:
    """The fields that hold the record's conversation, or () if it has none. Fields that are null
    count only if no format is complete without them, so that the error can name them."""
    for fields in _without_nulls(record), record:
        for names in _FORMATS:
            if fields.keys() >= set(names):
                return names
    return ()


def is_conversation(record: Json) -> bool:
    """A record may have a `text` too, as Alpaca's do. Then only a complete format counts."""
    if record.get("text") is not None:
        record = _without_nulls(record)
    return bool(format_of(record))


# --- One message. Its `number` in the record, from 1, is for the errors --------------------------


def _text(content: object, number: int) -> str:
    """Content is a string, or a list of parts such as {"type": "text", "text": "Hi"}."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRecord(f'message {number} needs a "content" that is text')
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text") or type(part.get("text")) is not str:
            raise BadRecord(f"message {number} needs text, but its part of type {kind!r} has none")
    return "".join(part["text"] for part in content)


def _rename_sharegpt_fields(message: Message) -> None:
    speaker = message.pop("from")
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    message["content"] = message.pop("value", message.get("content"))
    if speaker == "function_call":
        calls = decoded(message.pop("content"))
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]


def _message(given: object, number: int) -> Message:
    """A message of any format, in OpenAI's."""
    message = _without_nulls(given) if isinstance(given, dict) else {}
    if "role" not in message and isinstance(message.get("from"), str):
        _rename_sharegpt_fields(message)
    role = message.get("role")
    if not isinstance(role, str):
        raise BadRecord(f'message {number} needs a "role" (or a "from") that is text')
    message["role"] = _ROLES.get(role.strip().lower(), role)

    # Templates test `'tool_calls' in message`, so an empty list of calls has to be removed.
    if calls := _pop_list(message, "tool_calls"):
        message["content"] = message.get("content") or ""
        message["tool_calls"] = calls
    if "function_call" in message and "content" not in message:
        raise BadRecord(f'message {number} needs "tool_calls" in place of its "function_call"')
    message["content"] = _text(message.get("content"), number)
    return message


def _pop_weight(message: Message, number: int) -> bool:
    """Whether to train on an answer. OpenAI calls the switch "weight", and ms-swift "loss"."""
    is_scored = True
    for key in "weight", "loss":
        value = message.pop(key, 1)
        if value in (0, "0"):
            is_scored = False
        elif value not in (1, "1"):
            raise BadRecord(f"message {number} has the {key} {value!r}, which must be 0 or 1")
    return is_scored


# --- One record. Each field is taken out of `rest` as it is read ---------------------------------


def _as_messages(value: object, role: str) -> list:
    """A prompt or a completion is either the text of one message or a list of messages."""
    if holds_messages(value):
        return _as_list(value, role)
    return [{"role": role, "content": value}]


def _pop_alpaca_messages(rest: Json) -> list[Message]:
    parts = [rest.pop("instruction"), rest.pop("input", None) or ""]
    if not all(isinstance(part, str) for part in parts):
        raise BadRecord('its "instruction" and "input" must be text')
    question = "\n\n".join(part for part in parts if part.strip())
    messages = []
    for pair in [*_pop_list(rest, "history"), [question, rest.pop("output")]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord('its "history" must be a list of [question, answer] pairs')
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})
    return messages


def _pop_options(rest: Json) -> Json:
    options = decoded(rest.pop("chat_template_kwargs", None) or {})
    if not isinstance(options, dict):
        raise BadRecord('its "chat_template_kwargs" must be an object')
    options = _without_nulls(options)
    if tools := _pop_list(rest, "tools"):
        options["tools"] = tools
    return options


def from_record(record: Json, key: str | None) -> Conversation:
    """`key` names the field that holds the messages. By default the record's format decides."""
    names = (key,) if key else format_of(record)
    if not names or names[0] not in record:
        wanted = repr(key) if key else FORMATS
        raise BadRecord(f"it needs the fields {wanted}, but has {list(record)[:20]}")
    rest = dict(record)
    prompt = []  # the answers among these messages are not trained on
    if names == _PROMPTED:
        prompt = _as_messages(rest.pop("prompt"), "user")
        turns = _as_messages(rest.pop("completion"), "assistant")
    elif names == _ALPACA:
        turns = _pop_alpaca_messages(rest)
    else:
        turns = _as_list(rest.pop(names[0]), names[0])

    messages = []
    answers = []
    for index, given in enumerate(prompt + turns):
        message = _message(given, index + 1)
        messages.append(message)
        is_scored = message["role"] == "assistant" and _pop_weight(message, index + 1)
        if is_scored and index >= len(prompt):
            answers.append(index)
    if not any(messages[i]["content"].strip() or "tool_calls" in messages[i] for i in answers):
        raise BadRecord("there is no answer by the role 'assistant' to learn from")
    if rest.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(rest.pop("system"), 0)})
        answers = [index + 1 for index in answers]
    options = _pop_options(rest)
    unread = [name for name, value in rest.items() if value not in (None, "", [], {})]
    return Conversation(messages, answers, options, unread)
