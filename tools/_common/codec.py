"""A prompt to tokens, and a stream of tokens to a stream of text, for each kind of tokenizer.

`encode` never returns an empty list, as a model needs a token to go on from. `decode` holds a
character of several tokens back until it is whole.
"""

import codecs
from collections.abc import Iterable, Iterator

from support.errors import UsageError
from support.tokenizer import Tokenizer
from tools._common import tokenizing
from tools._common.cli import need, warn


class ByteCodec:
    size = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode() or b"\n")

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        return codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", "replace")


class CharacterCodec:
    def __init__(self, alphabet: list[str]) -> None:
        self._alphabet = alphabet
        self.size = len(alphabet)

    def encode(self, text: str) -> list[int]:
        numbers = {character: token for token, character in enumerate(self._alphabet)}
        if strange := sorted(set(text) - set(numbers)):
            warn(f"leaving out {strange}, which the model never saw")
        tokens = [numbers[character] for character in text if character in numbers]
        return tokens or [numbers.get("\n", 0)]

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        return (self._alphabet[token] for token in tokens)


class HuggingFaceCodec:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._parsed = tokenizing.parse(tokenizer)
        self._eos = tokenizer.end_of_text
        self.size: int = tokenizer.about["size"]

    def encode(self, text: str) -> list[int]:
        tokens = self._parsed.encode(text).ids
        appends_eos = self._parsed.encode("").ids[-1:] == [self._eos]
        if appends_eos and tokens[-1] == self._eos:
            tokens.pop()  # the text is to go on
        return tokens or [self._eos or 0]

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        new_stream = need("tokenizers.decoders").DecodeStream
        stream = new_stream(prompt, skip_special_tokens=True)
        held: list[int] = []
        for token in tokens:
            held.append(token)
            try:
                text = stream.step(self._parsed, token)
            except Exception:  # its only kind: a stray byte would change text that is out already
                text = self._parsed.decode(held)
                stream = new_stream(held, skip_special_tokens=True)
            if text is not None:
                yield text
                held = []
        yield self._parsed.decode(held)


def codec_of(tokenizer: Tokenizer) -> ByteCodec | CharacterCodec | HuggingFaceCodec:
    match tokenizer.about["kind"]:
        case "bytes":
            return ByteCodec()
        case "characters":
            return CharacterCodec(tokenizer.about["alphabet"])
        case "huggingface":
            return HuggingFaceCodec(tokenizer)
    raise UsageError("the run's data did not name its tokenizer: give --tokenizer")
