"""Turn documents into a stream of tokens, with one encoder for text and one for conversations."""

import bisect
import itertools
import re
import textwrap
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from support.errors import UsageError
from support.token_files import marked
from support.tokenizer import Tokenizer
from tools._common import tokenizing
from tools.prepare._chat import Marker
from tools.prepare._documents import Document, text_of

_PIECE = 1 << 16  # characters that the tokenizer gets at a time; this bounds the memory
_SHOWN_PARTS = 8  # the report's example shows this many prompts and answers


class _Piece(NamedTuple):
    text: str
    first: bool  # of its document
    last: bool


def _cut(text: str) -> int:
    """A place near the end of the text where tokenizers split anyway."""
    for boundary in (r"(?s).*\S\n(?=\S)", r"(?s).*\S(?= \S)"):
        if match := re.match(boundary, text):
            return match.end()
    return len(text)


def _pieces(blocks: Iterable[str]) -> Iterator[_Piece]:
    """Cut a document into pieces, at places that do not depend on the file's encoding."""
    text, start, stop, first = "", 0, _PIECE, True
    for block in blocks:
        text, start, stop = text[start:] + block, 0, stop - start
        while len(text) > stop:
            end = start + _cut(text[start:stop])
            yield _Piece(text[start:end], first, last=False)
            start, stop, first = end, stop + _PIECE, False
    if text:
        yield _Piece(text[start:], first, last=True)


class TextEncoder:
    """Concatenates documents into one stream of tokens, which may be split anywhere."""

    def __init__(self, tokenizer: Tokenizer, key: str, dtype: str) -> None:
        self._parsed, self._key, self.dtype = tokenizing.parse(tokenizer), key, np.dtype(dtype)
        self.end_of_text = tokenizer.about["end_of_text"]
        if self.end_of_text is None:
            raise UsageError(f"found no end-of-text token in {tokenizer}: give --end-of-text")
        opening = self._parsed.encode("").ids  # a start-of-text token, if this tokenizer adds one
        self._opening = opening[:-1] if opening[-1:] == [self.end_of_text] else opening

    def tokenize(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        texts = (d.blocks if d.record is None else [text_of(d, self._key)] for d in documents)
        pieces = itertools.chain.from_iterable(map(_pieces, texts))
        while batch := list(itertools.islice(pieces, 64)):  # to keep the tokenizer's threads busy
            encodings = self._parsed.encode_batch([x.text for x in batch], add_special_tokens=False)
            tokens: list[int] = []
            for (_, first, last), encoding in zip(batch, encodings, strict=True):
                tokens += self._opening * first + encoding.ids + [self.end_of_text] * last
            yield np.array(tokens, self.dtype)

    def boundary(self, position: int) -> int:
        return position

    def report(self) -> list[str]:
        return []


class ChatEncoder:
    """Concatenates conversations or, given `seq_len`, packs them in order into padded windows.

    Training reads a window together with the first token of the next, as its last target. That
    token is the first of a conversation, which is never scored.
    """

    def __init__(self, tokenizer: Tokenizer, key: Any, dtype: str, seq_len: int | None) -> None:
        self._marker, self._seq_len = Marker(tokenizer, key, dtype), seq_len
        self.dtype = marked(dtype)
        self._boundaries = array("q", [0])  # where each window or conversation ends
        self._conversations = self._scored = self._padding = 0
        self._example = np.zeros(0, self.dtype)  # the first conversation, for the report
        self.lengths = array("q")  # of each conversation, before any is cut

    @property
    def end_of_text(self) -> int | None:
        return self._marker.end_of_turn

    def _marked(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        for document in documents:
            whole, place = self._marker.mark(document), document.place
            tokens = whole[: self._seq_len]
            self.lengths.append(len(whole))
            if not tokens["scored"].any():
                self._marker.remark("left out, as no answer begins within --seq-len", place)
                continue
            if len(tokens) < len(whole):
                self._marker.remark(f"conversations cut to {len(tokens)} tokens", place)
            if not self._conversations:
                self._example = tokens
            self._conversations += 1
            self._scored += int(tokens["scored"].sum())
            yield tokens

    def _packed(self, conversations: Iterable[np.ndarray], seq_len: int) -> Iterator[np.ndarray]:
        held: list[np.ndarray] = []
        room = seq_len
        for tokens in conversations:
            if len(tokens) > room:
                yield self._padded(held, room)
                held, room = [], seq_len
            held.append(tokens)
            room -= len(tokens)
        if held:
            yield self._padded(held, room)

    def _padded(self, conversations: list[np.ndarray], room: int) -> np.ndarray:
        self._padding += room
        padding = np.array([(self.end_of_text, False, False)], self.dtype).repeat(room)
        return np.concatenate([*conversations, padding])

    def tokenize(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        units = self._marked(documents)
        for tokens in self._packed(units, self._seq_len) if self._seq_len else units:
            self._boundaries.append(self._boundaries[-1] + len(tokens))
            yield tokens

    def boundary(self, position: int) -> int:
        """The last position, up to `position`, that is between two conversations or windows."""
        return self._boundaries[bisect.bisect_right(self._boundaries, max(0, position)) - 1]

    def _show_example(self) -> str:
        """The first conversation, decoded, with [[ and ]] around the scored tokens."""
        tokens, scored = self._example["token"].tolist(), self._example["scored"]
        stops = [*np.flatnonzero(np.diff(scored)) + 1, len(tokens)]
        shown = done = ""
        for stop in stops[:_SHOWN_PARTS]:
            # Decoding a part alone would lose its leading space under a SentencePiece tokenizer.
            text = self._marker.tokenizer.decode(tokens[:stop])
            part, done = text[len(done) :], text
            if len(part) > 600:
                part = f"{part[:300]} ... {part[-300:]}"
            shown += f"[[{part}]]" if scored[stop - 1] else part
        return shown + (" ..." if len(stops) > _SHOWN_PARTS else "")

    def report(self) -> list[str]:
        total = f"{self._conversations:,} conversations with {self._scored:,} scored tokens"
        if self._seq_len:
            total += f", and {self._padding:,} of padding"
        else:
            total += f"; the longest has {max(self.lengths, default=0):,} tokens, for --seq-len"
        lines = [total, *self._marker.remarks()]
        if self._conversations:
            heading = "the first conversation, with the tokens that are trained on in [[ ]]:"
            lines = [heading, textwrap.indent(self._show_example(), "    "), *lines]
        return lines


Encoder = TextEncoder | ChatEncoder
