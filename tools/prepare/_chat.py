"""Tokenize a conversation, and compute its loss mask: the tokens that the assistant has to write.

Few chat templates say where an answer is, and many render a turn differently once another follows
it. So each answer is found by an experiment: render the conversation again with a placeholder for
that answer. The text that differs is the answer, and the special token after it ends the turn.
"""

import bisect
import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from support.errors import UsageError
from support.token_files import marked
from support.tokenizer import Tokenizer
from tools._common import tokenizing
from tools.prepare import _conversations
from tools.prepare._conversations import BadRecord, Conversation, Message
from tools.prepare._documents import Document, whole_characters
from tools.prepare._template import Template, tagged

_PLACEHOLDER = "AnAnswerWouldStandHere"
_SHORT = 12  # a conversation with more messages than this is searched one excerpt at a time
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

Span = tuple[int, int]  # of characters in a rendered conversation


def _shared(a: str, b: str) -> int:
    """The length of the two strings' common prefix."""
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071 (not paths)


class _AnswerFinder:
    """Finds the characters of each answer, including the token that ends its turn."""

    def __init__(self, template: Template, specials: tuple[str, ...]) -> None:
        self._template, self._specials = template, specials

    def spans(self, messages: list[Message], answers: list[int], text: str) -> Iterator[Span]:
        """Rendering all of a long conversation for every answer would take quadratic time, so each
        answer is first searched for in an excerpt. The result counts only if the excerpt's text,
        from the previous answer to this one, is the same as the real text."""
        # A round is an assistant's message and all that follows it, up to the next one.
        firsts = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        rounds = dict(itertools.pairwise([*firsts, len(messages)]))
        # Templates treat two rounds specially: DeepSeek's the first with a tool call, and Qwen3's
        # the last with a user's message. So every excerpt has these, and the opening messages.
        calls = [i for i in rounds if "tool_calls" in messages[i]]
        asked = [i for i in rounds if any(m["role"] == "user" for m in messages[i : rounds[i]])]
        always = set(range(firsts[0])).union(*(range(i, rounds[i]) for i in calls[:1] + asked[-1:]))
        end = 0
        for previous, index in zip([None, *answers], answers, strict=False):
            span = None
            if previous is not None and len(messages) > _SHORT:
                kept = sorted(always.union(range(previous, rounds[index])))
                excerpt = [messages[i] for i in kept]
                with contextlib.suppress(BadRecord):
                    short = self._template.render(excerpt)
                    _, origin = self._find(excerpt, kept.index(previous), short)
                    first, last = self._find(excerpt, kept.index(index), short)
                    if text.startswith(short[origin:last], end):
                        span = end + first - origin, end + last - origin
            start, end = span or self._find(messages, index, text)
            yield start, end

    def _find(self, messages: list[Message], index: int, text: str) -> Span:
        try:
            return self._by_placeholder(messages, index, text)
        except BadRecord:
            if "tool_calls" not in messages[index]:
                raise
        # Some templates, such as Mistral's, accept a tool's result only after a call. So find the
        # call in a conversation that ends with it, and then find the same place in the real text.
        short = self._template.render(messages[: index + 1])
        start, end = self._by_placeholder(messages[: index + 1], index, short)
        calls = {"tool_calls": tagged(messages[index]["tool_calls"], _PLACEHOLDER)}
        renamed = [*messages[:index], messages[index] | calls, *messages[index + 1 :]]
        inside = _shared(self._template.probe(renamed) or "", text)
        found = text.find(short[start:end], max(0, inside - (end - start) + 1))
        if not 0 <= found <= inside:
            raise BadRecord(f"the chat template does not put message {index + 1} in one place")
        return found, found + end - start

    def _by_placeholder(self, messages: list[Message], index: int, text: str) -> Span:
        placeholder = _PLACEHOLDER
        while placeholder in text:
            placeholder += "Too"
        changed = list(messages)
        changed[index] = {"role": "assistant", "content": placeholder}
        before, *afters = (self._template.probe(changed) or "").split(placeholder)
        unclear = f"the answer in message {index + 1} cannot be found, as the chat template"
        if len(afters) != 1:
            raise BadRecord(f"{unclear} does not put it in one place")
        after = afters[0].lstrip()
        if not (closing := next(filter(after.startswith, self._specials), None)):
            raise BadRecord(f"{unclear} puts no special token after it to end the turn")
        # The real answer may end with another token, as Llama 3's calls do with <|eom_id|>.
        end = len(text) - len(after) + len(closing)
        if not text.endswith(after[len(closing) :]) or not text.endswith(self._specials, 0, end):
            raise BadRecord(f"{unclear} does not put it in one place")
        start = _shared(before, text[:end])
        return self._end_of_prompt(messages[:index], text[:start]) if index else start, end

    def _end_of_prompt(self, earlier: list[Message], before: str) -> int:
        """The model must write all that follows its prompt, which can be more than the answer."""
        prompt = self._template.probe(earlier, prompt=True)
        if prompt is None:
            return len(before)
        if before.startswith(prompt) and prompt != self._template.probe(earlier):
            return len(prompt)  # for example, before Qwen3's empty <think> block
        if space := re.search(re.escape(prompt[-6:]) + r"(\s*)\Z", before):
            return space.start(1)  # for example, after Mistral's [/INST]
        return len(before)


class Marker:
    """Turns records into tokens with a loss mask, and counts whatever is lost on the way."""

    def __init__(self, tokenizer: Tokenizer, key: str | None, dtype: str) -> None:
        self.tokenizer, self._key, self._dtype = tokenizing.chat_tokenizer(tokenizer), key, dtype
        if not self.tokenizer.chat_template:
            remedy = "give a chat model's --tokenizer, or put a chat_template.jinja beside this one"
            raise UsageError(f"{tokenizer} has no chat template: {remedy}")
        added = (token for token in self.tokenizer.get_added_vocab() if token.strip())
        self._specials = tuple(sorted(added, key=len, reverse=True))
        self.end_of_turn: int | None = None  # the token that ends an answer in words
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def remark(self, what: str, place: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, place)

    def remarks(self) -> list[str]:
        return [f"{what}: {n:,} (first at {self._first[what]})" for what, n in self._counts.items()]

    def mark(self, document: Document) -> np.ndarray:
        place, record, _ = document
        if record is None:
            raise UsageError(f"{place} is plain text among chat data: move it away")
        try:
            return self._mark(_conversations.from_record(record, self._key), place)
        except BadRecord as error:
            other = ", or give another --tokenizer" if "template" in str(error) else ""
            raise UsageError(f"{place}: {error}; fix or remove the record{other}") from None

    def _mark(self, conversation: Conversation, place: str) -> np.ndarray:
        messages, answers, options, _ = conversation
        template = Template(self.tokenizer, options)
        text = template.render_calls(messages)
        for loss in _losses(conversation, template, text):
            self.remark(loss, place)
        encoding = self.tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
        starts, ends = zip(*encoding.offsets, strict=True)
        tokens = np.zeros(len(starts), marked(self._dtype))
        tokens["token"], tokens["first"][0] = encoding.ids, True
        spans = _AnswerFinder(template, self._specials).spans(messages, answers, text)
        for index, (start, end) in zip(answers, spans, strict=True):
            first, stop = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            if text[starts[first] : start].strip():  # a token that begins in the prompt
                if text[start : ends[first]].strip():
                    self.remark("answers whose first token holds some of the prompt", place)
                else:
                    first += 1
            tokens["scored"][first:stop] = True
            if self.end_of_turn is None or "tool_calls" not in messages[index]:
                self.end_of_turn = int(tokens["token"][stop - 1])
            if whole_characters(messages[index]["content"]).strip() not in text[start:end]:
                self.remark("answers that the template rewrote, scored as rewritten", place)
        tokens["scored"][0] = False  # the first token has no context to be predicted from
        return tokens


def _losses(conversation: Conversation, template: Template, text: str) -> Iterator[str]:
    """Describe each thing in the record that affects neither the tokens nor the loss mask. To lose
    a whole message, other than a system prompt, is an error."""
    messages = conversation.messages
    for name in conversation.unread:
        yield f"records whose field {name!r} is not read"
    for name in template.unused_options(messages, text):
        yield f"records whose {name!r} the template leaves out"
    for index, message in enumerate(messages):
        if message["role"] not in _USUAL_ROLES:
            yield f"messages with the role {message['role']!r}, which are not scored"
        unscored = message["role"] == "assistant" and index not in conversation.answers
        if unscored and whole_characters(message["content"]).strip() not in text:
            yield "unscored answers that the template rewrote"
    for key in dict.fromkeys(key for message in messages for key in message if key != "role"):
        for index, count in template.left_out(messages, key).items():
            role, calls = messages[index]["role"], messages[index].get("tool_calls")
            problem = "the chat template leaves out the"
            if key == "tool_calls" and count == len(calls or []):
                raise BadRecord(f"{problem} tool calls of message {index + 1}")
            if key == "content" and role != "system" and not calls:
                raise BadRecord(f"{problem} role {role!r} of message {index + 1}")
            yield f"{role} messages whose {key!r} the template leaves out"
