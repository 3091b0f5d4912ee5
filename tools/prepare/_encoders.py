"""Turn documents into a stream of tokens, with one encoder for text and one for conversations."""

import bisect
import itertools
import textwrap
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from support.errors import UsageError
from support.token_files import marked
from support.tokenizer import Tokenizer
from tools._common import tokenizing
from tools.prepare._chat import Marker
from tools.prepare._documents import Document, text_of

_PIECE = 1 << 16  # characters that the tokenizer gets at a time; this bounds the memory
_MARGIN = 256  # characters around a cut that are taken to decide the tokens there
_BATCH = 64  # pieces at a time, to keep the tokenizer's threads busy
_SHOWN_PARTS = 8  # the report's example shows this many prompts and answers


class _Piece(NamedTuple):
    """A part of a document. A tokenizer treats the start of a text specially, and may put a space
    there. So a later piece begins with the end of the one before, and those tokens are dropped."""

    text: str
    n_repeated: int  # the tokens to drop
    is_first: bool
    is_last: bool


class TextEncoder:
    """Concatenates documents into one stream of tokens, which may be split anywhere."""

    def __init__(self, tokenizer: Tokenizer, key: str, dtype: str) -> None:
        self._parsed = tokenizing.parse(tokenizer)
        self._key = key
        self.dtype = np.dtype(dtype)
        if tokenizer.end_of_text is None:
            raise UsageError(f"found no end-of-text token in {tokenizer}: give --end-of-text")
        self.end_of_text: int = tokenizer.end_of_text
        self._opening = self._parsed.encode("").ids  # a start-of-text token, if it adds one
        if self._opening[-1:] == [self.end_of_text]:
            self._opening.pop()

    def _encode(self, text: str) -> list[int]:
        return self._parsed.encode(text, add_special_tokens=False).ids

    def _cut(self, text: str) -> tuple[int, int]:
        """The last place in the text's first half at which a cut changes no token, and the number
        of tokens before it."""
        whole = self._encode(text)
        for place in range(_MARGIN, 0, -1):
            before = self._encode(text[:place])
            if whole[: len(before)] == before:
                return place, len(before)
        return 0, 0

    def _pieces(self, document: Document) -> Iterator[_Piece]:
        """Cut a document at places that do not depend on how its file was read in blocks."""
        blocks = document.blocks if document.record is None else [text_of(document, self._key)]
        text = ""
        n_repeated = 0
        is_first = True
        for block in blocks:
            text += block
            start = 0
            while len(text) > start + _PIECE + 2 * _MARGIN:
                overlap = start + _PIECE  # where the next piece begins
                length, n_tokens = self._cut(text[overlap : overlap + 2 * _MARGIN])
                yield _Piece(text[start : overlap + length], n_repeated, is_first, is_last=False)
                start = overlap
                n_repeated = n_tokens
                is_first = False
            text = text[start:]
        if text:
            yield _Piece(text, n_repeated, is_first, is_last=True)

    def tokenize(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        pieces = itertools.chain.from_iterable(map(self._pieces, documents))
        while batch := list(itertools.islice(pieces, _BATCH)):
            texts = [piece.text for piece in batch]
            encodings = self._parsed.encode_batch(texts, add_special_tokens=False)
            tokens = []
            for piece, encoding in zip(batch, encodings, strict=True):
                if piece.is_first:
                    tokens += self._opening
                tokens += encoding.ids[piece.n_repeated :]
                if piece.is_last:
                    tokens.append(self.end_of_text)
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

    def __init__(
        self, tokenizer: Tokenizer, key: str | None, dtype: str, seq_len: int | None
    ) -> None:
        self._marker = Marker(tokenizer, key, dtype)
        self._seq_len = seq_len
        self.dtype = marked(dtype)
        self.lengths = array("q")  # of each conversation, before any is cut
        self._boundaries = array("q", [0])  # where each window or conversation ends
        # For the report:
        self._example = np.zeros(0, self.dtype)  # the first conversation
        self._n_conversations = 0
        self._n_scored = 0
        self._n_padding = 0

    @property
    def end_of_text(self) -> int | None:
        return self._marker.end_of_turn

    def _conversations(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        """The tokens of each conversation, cut to the length of a window."""
        for document in documents:
            whole = self._marker.mark(document)
            self.lengths.append(len(whole))
            tokens = whole[: self._seq_len]
            n_scored = int(tokens["scored"].sum())
            if not n_scored:
                what = "left out, as no answer begins within --seq-len"
                self._marker.remark(what, document.place)
                continue
            if len(tokens) < len(whole):
                self._marker.remark(f"conversations cut to {len(tokens)} tokens", document.place)
            if not self._n_conversations:
                self._example = tokens
            self._n_conversations += 1
            self._n_scored += n_scored
            yield tokens

    def _packed(self, conversations: Iterable[np.ndarray], seq_len: int) -> Iterator[np.ndarray]:
        held: list[np.ndarray] = []
        room = seq_len
        for tokens in conversations:
            if len(tokens) > room:
                yield self._padded(held, room)
                held = []
                room = seq_len
            held.append(tokens)
            room -= len(tokens)
        if held:
            yield self._padded(held, room)

    def _padded(self, conversations: list[np.ndarray], room: int) -> np.ndarray:
        self._n_padding += room
        padding = np.zeros(room, self.dtype)
        padding["token"] = self.end_of_text
        return np.concatenate([*conversations, padding])

    def tokenize(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        units = self._conversations(documents)
        if self._seq_len:
            units = self._packed(units, self._seq_len)
        for tokens in units:
            self._boundaries.append(self._boundaries[-1] + len(tokens))
            yield tokens

    def boundary(self, position: int) -> int:
        """The last position, up to `position`, that is between two conversations or windows."""
        n_before = bisect.bisect_right(self._boundaries, max(0, position))
        return self._boundaries[n_before - 1]

    def _show_example(self) -> str:
        """The first conversation, decoded, with [[ and ]] around the scored tokens."""
        tokens = self._example["token"].tolist()
        scored = self._example["scored"]
        changes = np.flatnonzero(np.diff(scored)) + 1  # where a prompt or an answer begins
        stops = [*changes, len(tokens)]
        shown = ""
        n_decoded = 0  # characters
        for stop in stops[:_SHOWN_PARTS]:
            # Decoding a part alone would lose its leading space under a SentencePiece tokenizer.
            part = self._marker.tokenizer.decode(tokens[:stop])[n_decoded:]
            n_decoded += len(part)
            if len(part) > 600:
                part = f"{part[:300]} ... {part[-300:]}"
            shown += f"[[{part}]]" if scored[stop - 1] else part
        if len(stops) > _SHOWN_PARTS:
            shown += " ..."
        return shown

    def report(self) -> list[str]:
        lines = []
        if self._n_conversations:
            lines.append("the first conversation, with the tokens that are trained on in [[ ]]:")
            lines.append(textwrap.indent(self._show_example(), "    "))
        total = f"{self._n_conversations:,} conversations with {self._n_scored:,} scored tokens"
        if self._seq_len:
            lines.append(f"{total}, and {self._n_padding:,} of padding")
        else:
            longest = max(self.lengths, default=0)
            lines.append(f"{total}; the longest has {longest:,} tokens, for --seq-len")
        return lines + self._marker.remarks()


Encoder = TextEncoder | ChatEncoder
