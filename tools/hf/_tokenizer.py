"""Export a tokenizer so that `AutoTokenizer` gives the tokens that the model was trained on."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from checkpoint import Json
from support.errors import UsageError
from support.tokenizer import Tokenizer
from tools._common import cli, tokenizing
from tools._common.tokenizing import CONFIG, GENERIC_CLASS, OLD_CONFIG, RULES

if TYPE_CHECKING:
    import tokenizers

# Text on which the usual ways to normalize and to split differ.
_SAMPLE = (
    " It's  I'LL say: 1234567, or  89 (x_y=2.50)!\n\n\tCamelCase/a\r\n    e\u0301 \ufb01 世界🌍 "
)


def _give_same_tokens(ours: "tokenizers.Tokenizer", theirs: "tokenizers.Tokenizer") -> bool:
    """Tried on the sample, on the text of the whole vocabulary, and around each added token."""
    texts = [_SAMPLE, ours.decode(list(range(ours.get_vocab_size())))]
    for parsed in ours, theirs:
        for token in parsed.get_added_tokens_decoder().values():
            texts.append(f"{token}a{token} a  {token}\n{token}{token}")
    return all(ours.encode(text).ids == theirs.encode(text).ids for text in texts)


def _as_bpe(tokenizer: Tokenizer) -> Tokenizer:
    """A tokenizer of bytes or of characters, as a BPE that has no merges."""
    library = cli.need("tokenizers")
    is_bytes = tokenizer.about["kind"] == "bytes"
    if is_bytes:  # a byte-level BPE spells each unprintable byte with a letter past 255
        printable = library.pre_tokenizers.ByteLevel.alphabet()
        stand_ins = map(chr, range(256, 512))
        alphabet = [byte if byte in printable else next(stand_ins) for byte in map(chr, range(256))]
    else:
        alphabet = tokenizer.about["alphabet"]
    vocabulary = {character: token for token, character in enumerate(alphabet)}
    built = library.Tokenizer(library.models.BPE(vocabulary, merges=[]))
    if is_bytes:
        built.pre_tokenizer = library.pre_tokenizers.ByteLevel(False, use_regex=False)
        built.decoder = library.decoders.ByteLevel()
    else:
        built.decoder = library.decoders.Fuse()
    config = b'{"clean_up_tokenization_spaces": false}'
    return Tokenizer(tokenizer.about, {RULES: built.to_str().encode(), CONFIG: config})


def _new_eos_token(tokenizer: Tokenizer) -> str | None:
    """The text of the data's EOS token, if the files should name it and do not yet."""
    eos = tokenizer.end_of_text
    if eos is None:
        return None
    # A template that writes eos_token must go on rendering what the model was trained on.
    is_in_template = "eos_token" in tokenizing.chat_templates(tokenizer)
    if tokenizing.named_eos(tokenizer) and (is_in_template or eos == tokenizing.own_eos(tokenizer)):
        return None
    parsed = tokenizing.parse(tokenizer)
    token = parsed.id_to_token(eos)
    if eos in parsed.get_added_tokens_decoder():
        return token
    # transformers cuts text at every token that the files name. That may break up other tokens.
    cutting = tokenizing.parse(tokenizer)
    cutting.add_special_tokens([token])
    return token if _give_same_tokens(parsed, cutting) else None


def _portable_config(tokenizer: Tokenizer, model_type: str) -> Json:
    """A tokenizer_config.json under which every version of transformers uses tokenizer.json."""
    config = tokenizing.settings(tokenizer, CONFIG)
    config["tokenizer_class"] = GENERIC_CLASS
    config.pop("auto_map", None)  # it names code that the export lacks
    config.pop("split_special_tokens", None)
    if "added_tokens_decoder" in config:  # a class would take these in place of tokenizer.json's
        added = tokenizing.settings(tokenizer, RULES)["added_tokens"]
        config["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    if model_type == "qwen2":  # its class would make up a new token for each that is not named
        config = dict.fromkeys(["eos_token", "pad_token", "unk_token"]) | config

    # Version 4 would add token_type_ids, which these models refuse, and would fail on the list.
    config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):
        extra = config.pop("extra_special_tokens")
        config["additional_special_tokens"] = extra or config.get("additional_special_tokens", [])
    return config


def _check(tokenizer: Tokenizer, model_type: str, folder: Path) -> None:
    """Load the export as its user will. For a qwen2 model, newer versions of AutoTokenizer take
    Qwen's class whatever the files say, so that class is tried even under an older version."""
    transformers = cli.need("transformers")
    ours = tokenizing.parse(tokenizer)
    if model_type == "qwen2":
        theirs = transformers.Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
        if tokenizer.about["kind"] == "bytes":  # it reads bytes rightly, after composing accents
            theirs.normalizer = None
        remedy = "train with a tokenizer of Qwen's, or without --qkv-bias"
    else:
        theirs = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
        remedy = "install another version of transformers"
    theirs.no_truncation()
    theirs.no_padding()
    if not _give_same_tokens(ours, theirs):
        raise UsageError(
            f"for a {model_type} model AutoTokenizer gives other tokens than training had: {remedy}"
        )


def export(tokenizer: Tokenizer, model_type: str, folder: Path) -> None:
    """Write the tokenizer's files into a folder that has the model's config.json."""
    if tokenizer.about["kind"] == "unknown":
        return
    if tokenizer.about["kind"] == "huggingface":
        tokenizer = tokenizing.with_added_tokens(tokenizer)  # an older checkpoint's may lack some
    else:
        tokenizer = _as_bpe(tokenizer)
    configs = {CONFIG: _portable_config(tokenizer, model_type)}
    if OLD_CONFIG in tokenizer.files:
        configs[OLD_CONFIG] = tokenizing.settings(tokenizer, OLD_CONFIG)
    eos_token = _new_eos_token(tokenizer)

    tokenizing.write_files(tokenizer.files, folder)
    for name, config in configs.items():
        if eos_token:
            config["eos_token"] = eos_token
        (folder / name).write_text(json.dumps(config, indent=2))
    _check(tokenizer, model_type, folder)
