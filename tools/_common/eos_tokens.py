"""The EOS tokens: those that sampling stops at, and that an export declares.

A model declares them in up to three places: config.json, generation_config.json and
tokenizer_config.json. These stay as they are, unless the training data ended its documents or chat
turns with another token. That learned token is then declared too.
"""

import json
from typing import Any

from support.tokenizer import Tokenizer
from tools._common import tokenizing

Declared = int | list[int] | None


def _listed(ends: Declared) -> list[int]:
    return [ends] if isinstance(ends, int) else ends or []


class Ends:
    """The EOS tokens of a checkpoint, given what `tools.hf import` recorded of its origin."""

    def __init__(self, tokenizer: Tokenizer, imported: dict[str, Any]) -> None:
        self._tokenizer, self._imported = tokenizer, imported
        self._config = imported.get("config", {})
        self._template = tokenizing.chat_template(tokenizer)
        self._end: Any = tokenizer.about.get("end_of_text")
        self._learned = self._end is not None and (
            tokenizer.about.get("chat", False)
            or self._end != imported.get("end_of_text", self._end)
            or self._end != tokenizing.own_end(tokenizer)
        )

    def _declare(self, ends: Declared) -> Declared:
        """A learned EOS token replaces a single declared token, or is added to a list."""
        if not _listed(ends):
            return self._end
        if not self._learned or self._end in _listed(ends):
            return ends
        return [self._end, *ends] if isinstance(ends, list) else self._end

    def for_config(self) -> Declared:
        return self._declare(self._config.get("eos_token_id"))

    def generation_config(self) -> dict[str, Any]:
        """The tokenizer's or else the imported model's generation config, with the current EOS."""
        config = self._config
        tokens = {key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config}
        settings = tokenizing.settings(self._tokenizer, "generation_config.json")
        settings = settings or self._imported.get("generation_config") or tokens
        ends = settings.get("eos_token_id", config.get("eos_token_id"))
        if self._learned and self._template and ends != self._end:
            ends = _listed(ends)  # the template may still end its turns with an old one
        return settings | {"eos_token_id": self._declare(ends)}

    def all(self) -> set[int]:
        in_generation = self.generation_config()["eos_token_id"]
        return {*_listed(self.for_config()), *_listed(in_generation), *_listed(self._end)}

    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer's files for an export. They are unchanged if they name the right EOS."""
        tokenizer, files = self._tokenizer, dict(tokenizing.as_files(self._tokenizer))
        if tokenizer.about["kind"] != "huggingface":
            return files
        main, legacy = (tokenizing.settings(tokenizer, name) for name in tokenizing.SETTINGS)
        named = main.get("eos_token") or legacy.get("eos_token")
        # A template that writes eos_token must go on rendering what the model was trained on.
        wrong = self._end != tokenizing.own_end(tokenizer) and "eos_token" not in self._template
        if self._end is not None and (wrong or not named):
            token = {"eos_token": tokenizing.parse(tokenizer).id_to_token(self._end)}
            files["tokenizer_config.json"] = json.dumps(main | token, indent=2).encode()
            if "eos_token" in legacy:
                files["special_tokens_map.json"] = json.dumps(legacy | token, indent=2).encode()
        return files
