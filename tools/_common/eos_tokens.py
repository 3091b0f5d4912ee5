"""The EOS tokens: those that sampling stops at, and that an export declares.

A model declares them in config.json and in generation_config.json. These stay as they are, unless
the training data ended its documents or chat turns with another token. That learned token is then
declared too.
"""

from checkpoint import Json
from support.tokenizer import Tokenizer
from tools._common import tokenizing

Declared = int | list[int] | None


def _as_list(declared: Declared) -> list[int]:
    if isinstance(declared, int):
        return [declared]
    return declared or []


class EosTokens:
    """The EOS tokens of a checkpoint, given what `tools.hf import` recorded of its origin."""

    def __init__(self, tokenizer: Tokenizer, imported: Json) -> None:
        self._tokenizer = tokenizer
        self._imported = imported
        self._config = imported.get("config", {})
        self._eos = tokenizer.end_of_text  # the data's
        self._is_learned = self._eos is not None and (
            "chat" in tokenizer.about
            or self._eos != imported.get("end_of_text", self._eos)
            or self._eos != tokenizing.own_eos(tokenizer)
        )

    def _updated(self, declared: Declared) -> Declared:
        """A learned EOS token replaces a single declared token, or is added to a list."""
        if not _as_list(declared):
            return self._eos
        if not self._is_learned or self._eos in _as_list(declared):
            return declared
        if isinstance(declared, list):
            return _as_list(self._eos) + declared
        return self._eos

    def for_config(self) -> Declared:
        return self._updated(self._config.get("eos_token_id"))

    def generation_config(self) -> Json:
        """The tokenizer's generation config, or else the imported model's, with today's EOS."""
        settings = tokenizing.settings(self._tokenizer, tokenizing.GENERATION)
        settings = settings or self._imported.get("generation_config", {})
        if not settings:
            keys = ("bos_token_id", "pad_token_id")
            settings = {key: self._config[key] for key in keys if key in self._config}
        declared = settings.get("eos_token_id", self._config.get("eos_token_id"))
        has_template = tokenizing.chat_templates(self._tokenizer)
        if self._is_learned and has_template and declared != self._eos:
            declared = _as_list(declared)  # the template may still end its turns with an old one
        return settings | {"eos_token_id": self._updated(declared)}

    def all(self) -> set[int]:
        in_generation = self.generation_config()["eos_token_id"]
        return {*_as_list(self.for_config()), *_as_list(in_generation), *_as_list(self._eos)}
