"""Tokenize a conversation, and compute its loss mask: the tokens that the assistant writes."""

import bisect
from collections import Counter
from collections.abc import Iterator

import numpy as np

from support.errors import UsageError
from support.token_files import marked
from support.tokenizer import Tokenizer
from tools._common import tokenizing
from tools.prepare import _conversations
from tools.prepare._answers import AnswerFinder
from tools.prepare._conversations import BadRecord, Conversation, Message
from tools.prepare._documents import Document, whole_characters
from tools.prepare._template import Template, TemplateMismatch

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def _is_verbatim(message: Message, text: str) -> bool:
    return whole_characters(message["content"]).strip() in text


def _left_out(messages: list[Message], template: Template, key: str) -> Iterator[str]:
    """Describe each message whose `key` the template leaves out. To lose a whole message, other
    than a system prompt, is an error."""
    for index, count in template.left_out(messages, key).items():
        role = messages[index]["role"]
        calls = messages[index].get("tool_calls", [])
        if key == "tool_calls" and count == len(calls):
            raise TemplateMismatch(
                f"the chat template leaves out the tool calls of message {index + 1}"
            )
        if key == "content" and role != "system" and not calls:
            raise TemplateMismatch(
                f"the chat template leaves out the role {role!r} of message {index + 1}"
            )
        yield f"{role} messages whose {key!r} the template leaves out"


def _without_effect(conversation: Conversation, template: Template, text: str) -> Iterator[str]:
    """Describe each thing in the record that affects neither the tokens nor the loss mask."""
    messages = conversation.messages
    for name in conversation.unread:
        yield f"records whose field {name!r} is not read"
    for name in template.unused_options(messages, text):
        yield f"records whose {name!r} the template leaves out"
    keys: set[str] = set()
    for index, message in enumerate(messages):
        keys.update(message)
        if message["role"] not in _USUAL_ROLES:
            yield f"messages with the role {message['role']!r}, which are not scored"
        is_unscored = message["role"] == "assistant" and index not in conversation.answers
        if is_unscored and not _is_verbatim(message, text):
            yield "unscored answers that the template rewrote"
    for key in sorted(keys - {"role"}):
        yield from _left_out(messages, template, key)


class Marker:
    """Turns records into tokens with a loss mask, and counts whatever is lost on the way."""

    def __init__(self, tokenizer: Tokenizer, key: str | None, dtype: str) -> None:
        self.tokenizer = tokenizing.in_transformers(tokenizer)
        if not self.tokenizer.chat_template:
            raise UsageError(
                f"{tokenizer} has no chat template: give a chat model's --tokenizer, or a folder "
                "with this tokenizer's files and a chat_template.jinja"
            )
        self._key = key
        self._dtype = marked(dtype)
        added = [token for token in self.tokenizer.get_added_vocab() if token.strip()]
        self._specials = tuple(sorted(added, key=len, reverse=True))
        self.end_of_turn: int | None = None  # the token that ends an answer in words
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def remark(self, what: str, place: str) -> None:
        """Count something for the report, which also says where it was first seen."""
        self._counts[what] += 1
        self._first.setdefault(what, place)

    def remarks(self) -> list[str]:
        return [f"{what}: {n:,} (first at {self._first[what]})" for what, n in self._counts.items()]

    def mark(self, document: Document) -> np.ndarray:
        place = document.place
        if document.record is None:
            raise UsageError(f"{place} is plain text among chat data: move it away")
        try:
            return self._mark(_conversations.from_record(document.record, self._key), place)
        except TemplateMismatch as error:
            raise UsageError(
                f"{place}: {error}; fix or remove the record, or give another --tokenizer"
            ) from None
        except BadRecord as error:
            raise UsageError(f"{place}: {error}; fix or remove the record") from None

    def _mark(self, conversation: Conversation, place: str) -> np.ndarray:
        messages, answers, options, _ = conversation
        template = Template(self.tokenizer, options)
        text = template.convert_calls_and_render(messages)
        for what in _without_effect(conversation, template, text):
            self.remark(what, place)

        encoding = self.tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
        token_starts, token_ends = zip(*encoding.offsets, strict=True)  # in characters
        tokens = np.zeros(len(encoding), self._dtype)
        tokens["token"] = encoding.ids
        tokens["first"][0] = True

        spans = AnswerFinder(template, self._specials).spans(messages, answers, text)
        for index, (start, end) in zip(answers, spans, strict=True):
            first = bisect.bisect_right(token_ends, start)
            stop = bisect.bisect_left(token_starts, end)
            # The first token may lie across the edge between the prompt and the answer.
            of_prompt = text[token_starts[first] : start].strip()
            of_answer = text[start : token_ends[first]].strip()
            if of_prompt and of_answer:
                self.remark("answers whose first token holds some of the prompt", place)
            elif of_prompt:
                first += 1
            tokens["scored"][first:stop] = True

            if self.end_of_turn is None or "tool_calls" not in messages[index]:
                self.end_of_turn = int(tokens["token"][stop - 1])
            if not _is_verbatim(messages[index], text[start:end]):
                self.remark("answers that the template rewrote, scored as rewritten", place)
        tokens["scored"][0] = False  # the first token has no context to be predicted from
        return tokens
