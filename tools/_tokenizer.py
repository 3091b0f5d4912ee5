"""From a `train.Tokenizer` record to something that encodes and decodes, and back."""

import codecs
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import checkpoint
from tools._command import fetch, need
from train import Tokenizer, UsageError

_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json"]
FILES = ["tokenizer.json", *_SETTINGS, "chat_template.jinja", "generation_config.json"]
_USUAL_ENDS = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"]


def parse(tokenizer: Tokenizer) -> Any:
    """The `tokenizers` object of a Hugging Face record."""
    library = need("tokenizers")
    try:
        parsed = library.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
    except ValueError as error:
        raise UsageError(
            f"{tokenizer}'s tokenizer.json is broken ({error}): get it again"
        ) from None
    parsed.no_truncation()
    parsed.no_padding()
    return parsed


def chat_tokenizer(tokenizer: Tokenizer) -> Any:
    """The transformers object of a Hugging Face record, which knows its chat template. It is of
    the generic class, so it splits text just as `parse` does, and runs no model's own code."""
    parse(tokenizer)  # for its one-line errors
    need("jinja2")  # which transformers asks for only when it renders
    generic = need("transformers").PreTrainedTokenizerFast
    with tempfile.TemporaryDirectory() as folder:
        for name, content in tokenizer.files.items():
            Path(folder, name).write_bytes(content)
        return generic.from_pretrained(folder)


def from_folder(folder: Path, name: str) -> Tokenizer:
    files = {file: (folder / file).read_bytes() for file in FILES if (folder / file).exists()}
    return _describe(files, name)


def _describe(files: dict[str, bytes], name: str) -> Tokenizer:
    if "tokenizer.json" not in files:
        raise UsageError(f"{name} has no tokenizer.json: save one with transformers' AutoTokenizer")
    vocabulary = parse(Tokenizer({"kind": "huggingface", "name": name}, files)).get_vocab()
    declared = [json.loads(files[file]).get("eos_token") for file in _SETTINGS if file in files]
    ends = [end["content"] if isinstance(end, dict) else end for end in declared] + _USUAL_ENDS
    about = {
        "kind": "huggingface",
        "name": name,
        "size": max(vocabulary.values()) + 1,
        # Two tokenizers are the same to a model if each token has the same number in both.
        "digest": hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16],
        "end_of_text": next((vocabulary[end] for end in ends if end in vocabulary), None),
        "files": sorted(files),
    }
    return Tokenizer(about, files)


def of_checkpoint(path: Path) -> Tokenizer:
    """With its files, which a run on GPT-2's tokens knows only by name."""
    tokenizer = Tokenizer.load(checkpoint.read_manifest(path)["tokenizer"], path)
    if tokenizer.about["kind"] == "huggingface" and not tokenizer.files:
        return find(tokenizer.about["name"])
    return tokenizer


def find(name: str) -> Tokenizer:
    """The tokenizer of a run, a checkpoint, a folder, a tokenizer.json or a name on the hub."""
    if Path(name, "manifest.json").exists() or Path(name, "checkpoints").is_dir():
        return of_checkpoint(checkpoint.locate(name))
    if os.path.isfile(name) and Path(name).name != FILES[0]:
        return _describe({FILES[0]: Path(name).read_bytes()}, name)
    return from_folder(Path(name).parent if os.path.isfile(name) else fetch(name, FILES), name)


class Codec:
    """Text to tokens, and a stream of tokens to a stream of text, for any kind of tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._kind, self._alphabet = tokenizer.about["kind"], tokenizer.about.get("alphabet", [])
        if self._kind == "unknown":
            raise UsageError("the run's data did not name its tokenizer: give --tokenizer")
        self._parsed: Any = parse(tokenizer) if self._kind == "huggingface" else None
        self.size = len(self._alphabet) or tokenizer.about["size"]
        self.end_of_text = tokenizer.about.get("end_of_text")

    def encode(self, text: str) -> list[int]:
        """Never empty: with no prompt, start as a document or a line does."""
        if self._kind == "bytes":
            return list(os.fsencode(text) or b"\n")
        if self._kind == "huggingface":
            tokens = self._parsed.encode(os.fsencode(text).decode(errors="replace")).ids
            if tokens[-1:] == self._parsed.encode("").ids[-1:] == [self.end_of_text]:
                tokens.pop()  # added by the tokenizer, but the text is to go on
            return tokens or [self.end_of_text or 0]
        numbers = {character: token for token, character in enumerate(self._alphabet)}
        if strange := sorted(set(text) - set(numbers)):
            print(f"warning: leaving out {strange}, which the model never saw", file=sys.stderr)
        return [numbers[c] for c in text if c in numbers] or [numbers.get("\n", 0)]

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """A character can take several tokens, and is held back until it is whole."""
        if self._kind == "bytes":
            yield from codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", "replace")
        elif self._kind == "huggingface":  # a token's text can depend on those before it
            context, pending = prompt[-4:], []
            for token in tokens:
                pending.append(token)
                text = self._parsed.decode(context + pending)[len(self._parsed.decode(context)) :]
                if not text.endswith("\ufffd") or len(pending) > 8:
                    yield text
                    context, pending = (context + pending)[-8:], []
            yield self._parsed.decode(pending)
        else:
            yield from (self._alphabet[token] for token in tokens)


def as_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Files for transformers. Bytes and characters become a BPE that has no merges."""
    if tokenizer.about["kind"] in ("huggingface", "unknown"):
        return tokenizer.files
    library = need("tokenizers")
    alphabet = tokenizer.about.get("alphabet")
    if alphabet is None:  # a byte-level BPE spells each unprintable byte with a letter past 255
        stand_ins = iter(range(256, 512))
        printable = set(library.pre_tokenizers.ByteLevel.alphabet())
        alphabet = [chr(b) if chr(b) in printable else chr(next(stand_ins)) for b in range(256)]
    built = library.Tokenizer(library.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    built.decoder = library.decoders.Fuse()
    if tokenizer.about["kind"] == "bytes":
        built.pre_tokenizer = library.pre_tokenizers.ByteLevel(False, use_regex=False)
        built.decoder = library.decoders.ByteLevel()
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    return {FILES[0]: built.to_str().encode(), FILES[1]: json.dumps(config).encode()}
