"""Find the assistant's answers in a rendered conversation.

Few chat templates say where an answer is, and many render a turn differently once another follows
it. So each answer is found by an experiment: render the conversation again with a placeholder for
that answer. The text that differs is the answer, and the special token after it ends the turn.
"""

import itertools
import os
import re
from collections.abc import Iterator

from tools.prepare._conversations import Message
from tools.prepare._template import Template, TemplateMismatch, tagged

_PLACEHOLDER = "AnAnswerWouldStandHere"
_SHORT = 12  # a conversation with more messages than this is searched one excerpt at a time

Span = tuple[int, int]  # of characters in a rendered conversation


def _common_length(a: str, b: str) -> int:
    """The length of the two strings' common prefix."""
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071 (not paths)


def _replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]


def _rounds(messages: list[Message]) -> dict[int, range]:
    """A round is an assistant's message and all that follows it, up to the next one. This gives
    the indices of each round, by the first of them."""
    firsts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    edges = itertools.pairwise([*firsts, len(messages)])
    return {first: range(first, stop) for first, stop in edges}


def _in_every_excerpt(messages: list[Message], rounds: dict[int, range]) -> list[int]:
    """The opening messages, and two rounds that templates treat specially: DeepSeek's the first
    with a tool call, and Qwen3's the last with a user's message."""
    first_call = last_question = range(0)
    for first, indices in rounds.items():
        if "tool_calls" in messages[first] and not first_call:
            first_call = indices
        if any(messages[index]["role"] == "user" for index in indices):
            last_question = indices
    return [*range(min(rounds)), *first_call, *last_question]


class AnswerFinder:
    """Finds the characters of each answer, including the special token that ends its turn."""

    def __init__(self, template: Template, specials: tuple[str, ...]) -> None:
        self._template = template
        self._specials = specials  # the longest first

    def spans(self, messages: list[Message], answers: list[int], text: str) -> Iterator[Span]:
        """The span in `text` of each message whose index is in `answers`.

        Rendering all of a long conversation for every answer would take quadratic time, so each
        answer is first searched for in an excerpt. The result counts only if the excerpt's text,
        from the previous answer to this one, is the same as the real text.
        """
        rounds = _rounds(messages)
        always = _in_every_excerpt(messages, rounds)
        start, end = self._find(messages, answers[0], text)
        yield start, end
        for previous, index in itertools.pairwise(answers):
            kept = sorted({*always, *range(previous, rounds[index].stop)})
            gap, answer = self._in_excerpt(messages, kept, previous, index)
            if answer and text.startswith(gap + answer, end):
                start = end + len(gap)
                end = start + len(answer)
            else:
                start, end = self._find(messages, index, text)
            yield start, end

    def _in_excerpt(
        self, messages: list[Message], kept: list[int], previous: int, index: int
    ) -> tuple[str, str]:
        """Render only the `kept` messages. Returns the text between the previous answer and this
        one, and this answer. Both are empty if an excerpt is of no use."""
        if len(messages) <= _SHORT:
            return "", ""
        excerpt = [messages[i] for i in kept]
        try:
            text = self._template.render(excerpt)
            _, previous_end = self._find(excerpt, kept.index(previous), text)
            start, end = self._find(excerpt, kept.index(index), text)
        except TemplateMismatch:
            return "", ""
        return text[previous_end:start], text[start:end]

    def _find(self, messages: list[Message], index: int, text: str) -> Span:
        try:
            return self._by_placeholder(messages, index, text)
        except TemplateMismatch:
            if "tool_calls" not in messages[index]:
                raise
        return self._find_call(messages, index, text)

    def _find_call(self, messages: list[Message], index: int, text: str) -> Span:
        """Some templates, such as Mistral's, accept a tool's result only after a call, so no
        placeholder can stand for the call."""
        # Find the call's text in a conversation that ends with it.
        shorter = messages[: index + 1]
        short_text = self._template.render(shorter)
        start, end = self._by_placeholder(shorter, index, short_text)
        call = short_text[start:end]

        # The same call may be made twice. Altering this one shows a character that is inside it.
        message = messages[index]
        altered = message | {"tool_calls": tagged(message["tool_calls"], _PLACEHOLDER)}
        altered_text = self._template.try_render(_replaced(messages, index, altered)) or ""
        inside = _common_length(altered_text, text)
        start = text.find(call, max(0, inside - len(call) + 1))
        if not 0 <= start <= inside:
            raise _not_in_one_place(index)
        return start, start + len(call)

    def _by_placeholder(self, messages: list[Message], index: int, text: str) -> Span:
        placeholder = _PLACEHOLDER
        while placeholder in text:
            placeholder += "Too"
        changed = _replaced(messages, index, {"role": "assistant", "content": placeholder})
        changed_text = self._template.try_render(changed) or ""
        if changed_text.count(placeholder) != 1:
            raise _not_in_one_place(index)
        before, after = changed_text.split(placeholder)

        after = after.lstrip()
        closing = next(filter(after.startswith, self._specials), None)
        if closing is None:
            raise TemplateMismatch(
                f"the chat template puts no special token after message {index + 1} to end the turn"
            )
        # The real answer may end with another token, as Llama 3's calls do with <|eom_id|>.
        later_turns = after.removeprefix(closing)
        end = len(text) - len(later_turns)
        if not text.endswith(later_turns) or not text.endswith(self._specials, 0, end):
            raise _not_in_one_place(index)
        start = _common_length(before, text[:end])
        if index > 0:
            start = self._end_of_prompt(messages[:index], text[:start])
        return start, end

    def _end_of_prompt(self, earlier: list[Message], before: str) -> int:
        """The model must write all that follows its prompt, which can be more than the answer."""
        prompt = self._template.try_render(earlier, prompt=True)
        if prompt is None:
            return len(before)
        if before.startswith(prompt) and prompt != self._template.try_render(earlier):
            return len(prompt)  # for example, before Qwen3's empty <think> block
        # The model writes the spaces after the prompt's last characters, such as Mistral's [/INST].
        if spaces := re.search(re.escape(prompt[-6:]) + r"(\s*)\Z", before):
            return spaces.start(1)
        return len(before)


def _not_in_one_place(index: int) -> TemplateMismatch:
    return TemplateMismatch(f"the chat template does not put message {index + 1} in one place")
