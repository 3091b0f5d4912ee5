"""The tokens that end a text: those that sampling stops at, and that an export declares.

A model comes with up to three opinions, in config.json, generation_config.json and the tokenizer's
settings. They are kept as they are, unless a run's data ended its texts or turns with another
token than the tokenizer's own. Then the model has learned that one, and it comes first.
"""

import json
from typing import Any

from support.tokenizer import Tokenizer
from tools import _tokenizer

Ends = int | list[int] | None


def _listed(ends: Ends) -> list[int]:
    return [ends] if isinstance(ends, int) else ends or []


def _is_learned(tokenizer: Tokenizer) -> bool:
    end = tokenizer.about.get("end_of_text")
    return end is not None and end != _tokenizer.own_end(tokenizer)


def declare(ends: Ends, tokenizer: Tokenizer) -> Ends:
    """A learned end takes the place of a single one, and joins a list."""
    end: Any = tokenizer.about.get("end_of_text")
    if not _listed(ends):
        return end
    if not _is_learned(tokenizer) or end in _listed(ends):
        return ends
    return [end, *ends] if isinstance(ends, list) else end


def generation_config(tokenizer: Tokenizer, imported: dict[str, Any]) -> dict[str, Any]:
    """The tokenizer's, or else the imported model's, with the ends that the model has now."""
    config = imported.get("config", {})
    tokens = {key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config}
    settings = _tokenizer.settings(tokenizer, "generation_config.json")
    settings = settings or imported.get("generation_config") or tokens
    ends = settings.get("eos_token_id", config.get("eos_token_id"))
    if _is_learned(tokenizer) and _tokenizer.chat_template(tokenizer):
        ends = _listed(ends)  # the template may still end its turns with an old one
    return settings | {"eos_token_id": declare(ends, tokenizer)}


def all_ends(tokenizer: Tokenizer, imported: dict[str, Any]) -> set[int]:
    in_config = declare(imported.get("config", {}).get("eos_token_id"), tokenizer)
    in_generation = generation_config(tokenizer, imported)["eos_token_id"]
    own = tokenizer.about.get("end_of_text")
    return {*_listed(in_config), *_listed(in_generation), *_listed(own)}


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """For transformers. A file is rewritten only if it would name the wrong end, or no class: the
    model's family would then choose one, with its own tokens and its own way to split a text."""
    files = dict(_tokenizer.as_files(tokenizer))
    if tokenizer.about["kind"] != "huggingface":
        return files
    main, legacy = (_tokenizer.settings(tokenizer, name) for name in _tokenizer.SETTINGS)
    changes = {} if main.get("tokenizer_class") else {"tokenizer_class": "PreTrainedTokenizerFast"}
    end, named = tokenizer.about.get("end_of_text"), main.get("eos_token", legacy.get("eos_token"))
    # A template that writes eos_token must go on rendering what the model was trained on.
    replace = _is_learned(tokenizer) and "eos_token" not in _tokenizer.chat_template(tokenizer)
    if end is not None and (replace or not named):
        token = {"eos_token": _tokenizer.parse(tokenizer).id_to_token(end)}
        changes |= token
        if "eos_token" in legacy:
            files["special_tokens_map.json"] = json.dumps(legacy | token, indent=2).encode()
    if changes:
        files["tokenizer_config.json"] = json.dumps(main | changes, indent=2).encode()
    return files
