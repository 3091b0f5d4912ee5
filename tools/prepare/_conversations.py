"""Convert a record in any of the common chat formats to one `Conversation`.

The formats are OpenAI's `messages`, ShareGPT's `conversations`, a `prompt` with a `completion`, and
Alpaca's `instruction`, `input` and `output`. No other module knows which one a record used.
"""

import json
from typing import Any, NamedTuple

Message = dict[str, Any]
Record = dict[str, Any]

# The fields that identify each format. A record is read as the first format that it matches.
_FORMATS = [("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")]
_EXTRAS = ("input", "history", "system", "tools", "chat_template_kwargs")
FIELDS = (*(name for names in _FORMATS for name in names), *_EXTRAS)
FORMATS = "messages, conversations, prompt and completion, or instruction and output"

_ANSWERERS = "assistant", "gpt", "chatgpt", "model", "bot", "ai", "chatbot"
_ROLES = {"system": "system", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= dict.fromkeys(_ANSWERERS, "assistant")
_SHAREGPT_ROLES = {"function_call": "assistant", "observation": "tool"}  # from LLaMA-Factory


class BadRecord(Exception):
    """A record that cannot be used. The caller adds the file and the line to the message."""


class Conversation(NamedTuple):
    messages: list[Message]  # each has a "role" and a "content", and both are strings
    answers: list[int]  # the indices of the messages that the loss mask includes
    options: dict[str, Any]  # the chat template's other arguments, such as `tools`
    unread: list[str]  # the record's fields that are in none of the above


def decoded(value: Any) -> Any:
    """The list or object that a JSON string encodes. Any other value is returned unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _as_list(value: Any, name: str) -> list[Any]:
    """Datasets store a list as it is, as one JSON string, or as a JSON string for each item."""
    if not isinstance(items := decoded(value), list):
        shown = json.dumps(value, default=repr)[:40]
        raise BadRecord(f"the value of {name!r} is {shown}, which is not a list")
    return [decoded(item) for item in items]


def holds_messages(value: Any) -> bool:
    """Whether a field is a conversation and not plain text."""
    items = decoded(value)
    first = decoded(items[0]) if isinstance(items, list) and items else None
    has_speaker = isinstance(first, dict) and ("role" in first or "from" in first)
    return isinstance(value, list) or has_speaker


def format_of(record: Record) -> tuple[str, ...]:
    """The fields that hold the record's conversation, or () if it has none."""
    given = {name for name, value in record.items() if value is not None}
    empty = (names for names in _FORMATS if record.keys() >= set(names))  # for the error message
    return next((names for names in _FORMATS if given >= set(names)), next(empty, ()))


def is_conversation(record: Record) -> bool:
    """Also if it has a `text`, as Alpaca's do. Beside that, fields that are null make none."""
    names = format_of(record)
    return bool(names) and (record.get("text") is None or None not in map(record.get, names))


def _text(content: Any, number: int) -> str:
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


def _message(given: Any, number: int) -> Message:
    pairs = given.items() if isinstance(given, dict) else []
    message = {key: value for key, value in pairs if value is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
        message["content"] = message.pop("value", message.get("content"))
        if speaker == "function_call":
            calls = decoded(message.pop("content"))
            calls = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if not isinstance(role := message.get("role"), str):
        raise BadRecord(f'message {number} needs a "role" (or a "from") that is text')
    # Templates test `'tool_calls' in message`, so an empty list of calls has to be removed.
    if calls := _as_list(message.pop("tool_calls", None) or [], "tool_calls"):
        message |= {"content": message.get("content") or "", "tool_calls": calls}
    if "function_call" in message and "content" not in message:
        raise BadRecord(f'message {number} needs "tool_calls" in place of its "function_call"')
    role = _ROLES.get(role.strip().lower(), role)
    return message | {"role": role, "content": _text(message.get("content"), number)}


def _pop_weight(message: Message, number: int) -> bool:
    """Whether to train on an answer. OpenAI calls the switch "weight", and ms-swift "loss"."""
    switches = {key: message.pop(key) for key in ("weight", "loss") if key in message}
    for key, value in switches.items():
        if value not in (0, 1, "0", "1"):
            raise BadRecord(f"message {number} has the {key} {value!r}, which must be 0 or 1")
    return all(int(value) for value in switches.values())


def _turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is either the text of one message or a list of messages."""
    return _as_list(value, role) if holds_messages(value) else [{"role": role, "content": value}]


def _pop_turns(rest: Record, names: tuple[str, ...]) -> tuple[list[Any], list[Any]]:
    """The messages that are only context, and the messages whose answers are trained on."""
    values = [rest.pop(name) for name in names]
    if names == ("prompt", "completion"):
        return _turns(values[0], "user"), _turns(values[1], "assistant")
    if names != ("instruction", "output"):
        return [], _as_list(values[0], names[0])
    question = [values[0], rest.pop("input", None) or ""]
    if not all(isinstance(part, str) for part in question):
        raise BadRecord('its "instruction" and "input" must be text')
    history = _as_list(rest.pop("history", None) or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord('its "history" must be a list of [question, answer] pairs')
    pairs = [*history, ["\n\n".join(part for part in question if part.strip()), values[1]]]
    roles = "user", "assistant"
    return [], [{"role": roles[i], "content": pair[i]} for pair in pairs for i in range(2)]


def _pop_options(rest: Record) -> dict[str, Any]:
    options = decoded(rest.pop("chat_template_kwargs", None) or {})
    if not isinstance(options, dict):
        raise BadRecord('its "chat_template_kwargs" must be an object')
    options = {name: value for name, value in options.items() if value is not None}
    tools = _as_list(rest.pop("tools", None) or [], "tools")
    return options | {"tools": tools} if tools else options


def from_record(record: Record, key: str | None) -> Conversation:
    """`key` names the field that holds the messages. By default the record's format decides."""
    names = (key,) if key else format_of(record)
    if not names or names[0] not in record:
        wanted = repr(key) if key else FORMATS
        raise BadRecord(f"it needs the fields {wanted}, but has {list(record)[:20]}")
    rest = dict(record)
    context, turns = _pop_turns(rest, names)
    messages: list[Message] = []
    answers = []
    for number, given in enumerate(context + turns, 1):
        message = _message(given, number)
        is_answer = message["role"] == "assistant" and _pop_weight(message, number)
        if is_answer and number > len(context):
            answers.append(len(messages))
        messages.append(message)
    if not any(messages[i]["content"].strip() or "tool_calls" in messages[i] for i in answers):
        raise BadRecord("there is no answer by the role 'assistant' to learn from")
    if rest.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": rest.pop("system")}, 0))
        answers = [index + 1 for index in answers]
    options = _pop_options(rest)
    unread = [name for name, value in rest.items() if value not in (None, "", [], {})]
    return Conversation(messages, answers, options, unread)
