"""Load a `Tokenizer` record from Hugging Face files, and encode and decode text with it."""

import codecs
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import checkpoint
from support.errors import UsageError
from support.tokenizer import Tokenizer
from tools._common.cli import fetch, first_words, json_object, need, warn

SETTINGS = ["tokenizer_config.json", "special_tokens_map.json"]
FILES = ["tokenizer.json", *SETTINGS, "chat_template.jinja", "generation_config.json"]
FILES += ["tokenizer.model"]  # only passed on: llama.cpp's converter reads SentencePiece's scores
GENERIC = "PreTrainedTokenizerFast"  # the class that uses tokenizer.json just as it is written
_USUAL_ENDS = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"]
# Text on which the usual ways to normalize and split differ.
_SAMPLE = (
    " It's  I'LL say: 1234567, or  89 (x_y=2.50)!\n\n\tCamelCase/a\r\n    e\u0301 \ufb01 世界🌍 "
)


def parse(tokenizer: Tokenizer) -> Any:
    """The `tokenizers` object of a Hugging Face record."""
    try:
        parsed = need("tokenizers").Tokenizer.from_buffer(tokenizer.files[FILES[0]])
    except ValueError as error:
        raise UsageError(f"{tokenizer}'s {FILES[0]} is broken ({error}): get it again") from None
    parsed.no_truncation()
    parsed.no_padding()
    return parsed


def settings(tokenizer: Tokenizer, name: str) -> dict[str, Any]:
    """The contents of one of the tokenizer's JSON files, or {} if it has no such file."""
    return json_object(tokenizer.files.get(name, b"{}"), f"{tokenizer}'s {name}")


def chat_template(tokenizer: Tokenizer) -> str:
    """The source of the chat template (of all, if there are several), or "" if there is none."""
    in_file = tokenizer.files.get("chat_template.jinja", b"").decode(errors="replace")
    return in_file or str(settings(tokenizer, "tokenizer_config.json").get("chat_template") or "")


def own_end(tokenizer: Tokenizer) -> int | None:
    """The EOS token that the files declare. about["end_of_text"] may differ after training."""
    declared = [settings(tokenizer, name).get("eos_token") for name in SETTINGS]
    ends = [end.get("content", end) if isinstance(end, dict) else end for end in declared if end]
    if wrong := [end for end in ends if not isinstance(end, str)]:
        raise UsageError(f"{tokenizer} has the eos_token {wrong[0]!r}: make it a token's text")
    numbers = map(parse(tokenizer).token_to_id, ends + _USUAL_ENDS)
    return next((number for number in numbers if number is not None), None)


def _load(class_name: str, files: dict[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        loader = getattr(need("transformers"), class_name)
        return loader.from_pretrained(folder, trust_remote_code=False)


def chat_tokenizer(tokenizer: Tokenizer) -> Any:
    """The transformers tokenizer, for its chat template. It splits text just as `parse` does."""
    parse(tokenizer)  # for its one-line errors
    need("jinja2")  # transformers asks for it only when it renders
    try:
        return _load(GENERIC, tokenizer.files)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        problem = f"transformers cannot load {tokenizer} ({first_words(error)})"
        raise UsageError(f"{problem}: fix its files") from None


def rebuilt_by_class(tokenizer: Tokenizer, model_type: str | None, always: bool = False) -> Any:
    """The tokenizer.json that `AutoTokenizer` uses in effect, if it gives other tokens than ours.

    A class such as LlamaTokenizer takes only the vocabulary from tokenizer.json, and has its own
    rules for splitting text. For example, Llama 2's file puts a space after every special token,
    and its class does not. Which class is used also depends on the model's `model_type`.
    """
    named = settings(tokenizer, SETTINGS[0]).get("tokenizer_class")
    if named in (None, GENERIC, "TokenizersBackend") and not always:
        return None
    config = {"config.json": json.dumps({"model_type": model_type}).encode()} if model_type else {}
    need("transformers")
    try:
        theirs = _load("AutoTokenizer", tokenizer.files | config).backend_tokenizer
    except Exception:  # such as a class in the model's own code, which is never run
        return None
    ours = parse(tokenizer)
    specials = [token.content for token in ours.get_added_tokens_decoder().values()][:20]
    texts = [_SAMPLE, *(f"{token}a{token} a {token}\n" for token in specials)]
    if all(theirs.encode(text).ids == ours.encode(text).ids for text in texts):
        return None
    # A class adds the default special tokens that it misses, but the model has no rows for them.
    rebuilt, vocabulary = json.loads(theirs.to_str()), ours.get_vocab()
    rebuilt["added_tokens"] = [t for t in rebuilt["added_tokens"] if t["content"] in vocabulary]
    return json.dumps(rebuilt, ensure_ascii=False).encode()


def _without_boms(files: dict[str, bytes]) -> dict[str, bytes]:
    return {name: content.removeprefix(codecs.BOM_UTF8) for name, content in files.items()}


def from_folder(folder: Path, name: str) -> Tokenizer:
    """The folder's tokenizer, with a tokenizer.json that gives the tokens of `AutoTokenizer`."""
    files = {file: (folder / file).read_bytes() for file in FILES if (folder / file).exists()}
    tokenizer, config = _describe(_without_boms(files), name), folder / "config.json"
    model = json_object(config.read_bytes(), str(config)) if config.exists() else {}
    if rebuilt := rebuilt_by_class(tokenizer, model.get("model_type")):
        return _describe(tokenizer.files | {FILES[0]: rebuilt}, name)
    return tokenizer


def _describe(files: dict[str, bytes], name: str) -> Tokenizer:
    if "tokenizer.json" not in files:
        raise UsageError(f"{name} has no tokenizer.json: save one with transformers' AutoTokenizer")
    record = Tokenizer({"kind": "huggingface", "name": name}, files)
    vocabulary = parse(record).get_vocab()
    settings(record, "generation_config.json")  # if it is broken, say so now and not at the export
    # Two tokenizers are the same to a model if each token has the same number in both.
    digest = hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]
    record.about.update(size=max(vocabulary.values()) + 1, digest=digest)
    record.about.update(end_of_text=own_end(record), files=sorted(files))
    return record


def of_checkpoint(path: Path) -> Tokenizer:
    """A checkpoint's tokenizer. A run on GPT-2's tokens saves only a name, so that is fetched."""
    tokenizer = Tokenizer.load(checkpoint.read_manifest(path)["tokenizer"], path)
    if tokenizer.about["kind"] == "huggingface" and not tokenizer.files:
        return find(tokenizer.about["name"])
    return Tokenizer(tokenizer.about, _without_boms(tokenizer.files))


def find(name: str) -> Tokenizer:
    """The tokenizer of a run, a checkpoint, a folder, a tokenizer.json or a name on the hub."""
    if Path(name, "manifest.json").exists() or Path(name, "checkpoints").is_dir():
        with checkpoint.reading(name) as path:
            return of_checkpoint(path)
    if os.path.isfile(name) and Path(name).name != FILES[0]:
        return _describe(_without_boms({FILES[0]: Path(name).read_bytes()}), name)
    folder = Path(name).parent if os.path.isfile(name) else fetch(name, [*FILES, "config.json"])
    return from_folder(folder, name)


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
        """The result is never empty: an empty prompt becomes the EOS token or a newline."""
        if self._kind == "bytes":
            return list(os.fsencode(text) or b"\n")
        if self._kind == "huggingface":
            tokens = self._parsed.encode(os.fsencode(text).decode(errors="replace")).ids
            if tokens[-1:] == self._parsed.encode("").ids[-1:] == [self.end_of_text]:
                tokens.pop()  # added by the tokenizer, but the text is to go on
            return tokens or [self.end_of_text or 0]
        numbers = {character: token for token, character in enumerate(self._alphabet)}
        if strange := sorted(set(text) - set(numbers)):
            warn(f"leaving out {strange}, which the model never saw")
        return [numbers[c] for c in text if c in numbers] or [numbers.get("\n", 0)]

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """A character can take several tokens, and is held back until it is whole."""
        if self._kind == "bytes":
            return codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", "replace")
        return self._stream(prompt, tokens) if self._parsed else (self._alphabet[t] for t in tokens)

    def _stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        start = need("tokenizers.decoders").DecodeStream
        stream = start(prompt, skip_special_tokens=True)
        held: list[int] = []
        for token in tokens:
            held.append(token)
            try:
                text = stream.step(self._parsed, token)
            except Exception:  # its only kind: a stray byte would change text that is out already
                text, stream = self._parsed.decode(held), start(held, skip_special_tokens=True)
            if text is not None:
                yield text
                held = []
        yield self._parsed.decode(held)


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
    config = {"tokenizer_class": GENERIC, "clean_up_tokenization_spaces": False}
    return {FILES[0]: built.to_str().encode(), FILES[1]: json.dumps(config).encode()}
