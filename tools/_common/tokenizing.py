"""Find a Hugging Face tokenizer, and read its files.

Its tokenizer.json alone decides how text is split, since that is what the model was trained with.
A class of transformers, such as GPT2Tokenizer, takes only the vocabulary from that file and puts
its own rules in place of the file's. So the class that tokenizer_config.json names is never used.
"""

import codecs
import hashlib
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import checkpoint
from checkpoint import Json
from support.errors import UsageError
from support.tokenizer import Tokenizer
from tools._common.cli import fetch, first_words, json_object, need

if TYPE_CHECKING:
    import tokenizers
    import transformers

RULES = "tokenizer.json"  # the vocabulary, and how text is split
CONFIG = "tokenizer_config.json"
OLD_CONFIG = "special_tokens_map.json"
GENERATION = "generation_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the one that uses tokenizer.json as it is written

# Checkpoints and prepared data have no subfolders, so there a dot stands for this folder's slash.
_TEMPLATES = "additional_chat_templates"
FILES = [
    RULES,
    CONFIG,
    OLD_CONFIG,
    GENERATION,
    "added_tokens.json",
    "chat_template.jinja",
    f"{_TEMPLATES}/*.jinja",
    f"{_TEMPLATES}.*.jinja",
    "tokenizer.model",  # only passed on: llama.cpp's converter reads SentencePiece's scores
]
_USUAL_EOS_TOKENS = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"]


# --- Reading the files ---------------------------------------------------------------------------


def parse(tokenizer: Tokenizer) -> "tokenizers.Tokenizer":
    """The object that turns text into tokens."""
    try:
        parsed = need("tokenizers").Tokenizer.from_buffer(tokenizer.files[RULES])
    except ValueError as error:
        raise UsageError(f"{tokenizer}'s {RULES} is broken ({error}): get it again") from None
    parsed.no_truncation()
    parsed.no_padding()
    return parsed


def settings(tokenizer: Tokenizer, name: str) -> Json:
    """The contents of one of the tokenizer's JSON files, or {} if it has no such file."""
    return json_object(tokenizer.files.get(name, b"{}"), f"{tokenizer}'s {name}")


def chat_templates(tokenizer: Tokenizer) -> str:
    """The text of all of its chat templates, or "" if it has none."""
    sources = [content for name, content in tokenizer.files.items() if name.endswith(".jinja")]
    if sources:
        return b"".join(sources).decode(errors="replace")
    return str(settings(tokenizer, CONFIG).get("chat_template") or "")


def named_eos(tokenizer: Tokenizer) -> str | None:
    """The text of the EOS token, if the files name one."""
    token = settings(tokenizer, CONFIG).get("eos_token")
    token = token or settings(tokenizer, OLD_CONFIG).get("eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    if not isinstance(token, str | None):
        raise UsageError(f"{tokenizer} has the eos_token {token!r}: make it a token's text")
    return token


def own_eos(tokenizer: Tokenizer) -> int | None:
    """The EOS token by the files. After training, about["end_of_text"] may be another."""
    parsed = parse(tokenizer)
    for token in [named_eos(tokenizer) or "", *_USUAL_EOS_TOKENS]:
        if (number := parsed.token_to_id(token)) is not None:
            return number
    return None


def write_files(files: dict[str, bytes], folder: Path) -> None:
    """Write a tokenizer's files where transformers looks for them."""
    for name, content in files.items():
        path = folder / name.replace(f"{_TEMPLATES}.", f"{_TEMPLATES}/", 1)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def in_transformers(tokenizer: Tokenizer) -> "transformers.PreTrainedTokenizerFast":
    """transformers' reading of all the files, which has the chat templates too."""
    parse(tokenizer)  # for its one-line errors
    need("jinja2")  # transformers asks for it only when it renders
    generic = need("transformers").PreTrainedTokenizerFast
    with tempfile.TemporaryDirectory() as folder:
        write_files(tokenizer.files, Path(folder))
        try:
            return generic.from_pretrained(folder, split_special_tokens=False)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise UsageError(
                f"transformers cannot load {tokenizer} ({first_words(error)}): fix its files"
            ) from None


def with_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """The other files may add tokens that tokenizer.json lacks, such as <think>. This puts them
    into it, with the numbers that transformers gives them. If there are none, it stays as it is."""
    loaded = in_transformers(tokenizer).backend_tokenizer
    added = json.loads(loaded.to_str())["added_tokens"]
    rules = settings(tokenizer, RULES)
    files = dict(tokenizer.files)
    if added != rules.get("added_tokens"):
        files[RULES] = json.dumps(rules | {"added_tokens": added}, ensure_ascii=False).encode()

    # Two tokenizers are the same to a model if each token has the same number in both.
    vocabulary = loaded.get_vocab()
    digest = hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]
    about = tokenizer.about | {"size": max(vocabulary.values()) + 1, "digest": digest}
    return Tokenizer(about, files)


# --- Finding them --------------------------------------------------------------------------------


def _without_boms(files: dict[str, bytes]) -> dict[str, bytes]:
    return {name: content.removeprefix(codecs.BOM_UTF8) for name, content in files.items()}


def _from_files(files: dict[str, bytes], name: str) -> Tokenizer:
    if RULES not in files:
        raise UsageError(f"{name} has no {RULES}: save one with transformers' AutoTokenizer")
    about = {"kind": "huggingface", "name": name, "files": sorted(files)}
    tokenizer = with_added_tokens(Tokenizer(about, _without_boms(files)))
    tokenizer.about["end_of_text"] = own_eos(tokenizer)
    settings(tokenizer, GENERATION)  # if it is broken, say so now and not at the export
    return tokenizer


def from_folder(folder: Path, name: str) -> Tokenizer:
    """The tokenizer whose files are in this folder. Messages will call it `name`."""
    files = {}
    for pattern in FILES:
        for path in folder.glob(pattern):
            files[".".join(path.relative_to(folder).parts)] = path.read_bytes()
    return _from_files(files, name)


def of_checkpoint(path: Path) -> Tokenizer:
    """A checkpoint's tokenizer. Its files are verified here, without the time that it would take
    to verify the weights. A run on GPT-2's tokens saves only a name, so that is fetched."""
    manifest = checkpoint.read_manifest(path)
    tokenizer = Tokenizer.load(manifest["tokenizer"], path)
    for name, content in tokenizer.files.items():
        if zlib.crc32(content) != manifest["files"][name]["crc32"]:
            raise checkpoint.Damaged(f"{path / name} does not match its checksum")
    if tokenizer.about["kind"] == "huggingface" and not tokenizer.files:
        return find(tokenizer.about["name"])
    return Tokenizer(tokenizer.about, _without_boms(tokenizer.files))


def find(name: str) -> Tokenizer:
    """The tokenizer of a run, a checkpoint, a folder, a tokenizer.json or a name on the hub."""
    path = Path(name)
    if (path / "manifest.json").exists() or (path / "checkpoints").is_dir():
        with checkpoint.reading(name) as newest:
            return of_checkpoint(newest)
    if not os.path.isfile(name):
        return from_folder(fetch(name, FILES), name)
    if path.name == RULES:  # the files beside it belong to it
        return from_folder(path.parent, name)
    return _from_files({RULES: path.read_bytes()}, name)
