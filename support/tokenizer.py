"""What a run knows of its tokenizer.

Training never turns text into tokens. It checks that the data and the model mean the same by a
token, and copies the tokenizer's files into each checkpoint for the tools that need them.
"""

from pathlib import Path
from typing import NamedTuple

from checkpoint import Json, read_bytes

# Two tokenizers are the same to a model if these keys of `about` agree. The digest is a hash of the
# vocabulary.
_IDENTITY = ("kind", "alphabet", "digest")
_GPT2_DIGEST = "71cca498f566a6fc"
_GPT2_END_OF_TEXT = 50256
_FILES_OF_THE_MODEL = ("generation_config.json", "tokenizer.model")  # no data replaces these


class Tokenizer(NamedTuple):
    """A tokenizer's entry in a manifest or a dataset.json, and the files that the entry lists."""

    about: Json  # its "kind" is bytes, characters, huggingface or unknown
    files: dict[str, bytes] = {}

    @classmethod
    def load(cls, about: Json, folder: Path) -> "Tokenizer":
        names = [Path(name).name for name in about.get("files", [])]  # never outside the folder
        return cls(about, {name: read_bytes(folder / name) for name in names})

    @property
    def end_of_text(self) -> int | None:
        if self.about.get("digest") == _GPT2_DIGEST:  # token files may give only its name
            return self.about.get("end_of_text", _GPT2_END_OF_TEXT)
        return self.about.get("end_of_text")

    def conflicts_with(self, other: "Tokenizer") -> bool:
        if "unknown" in (self.about["kind"], other.about["kind"]):
            return False
        return any(self.about.get(key) != other.about.get(key) for key in _IDENTITY)

    def taught_by(self, data: "Tokenizer", chat: bool) -> "Tokenizer":
        """The model's tokenizer after training on data with the same vocabulary. It takes the
        data's EOS token and rules for splitting text and, from chat data, the chat templates."""
        if not data.files:
            return self
        if chat or not self.files:
            kept = {name: self.files[name] for name in _FILES_OF_THE_MODEL if name in self.files}
            files = data.files | kept
        else:
            files = self.files | {"tokenizer.json": data.files["tokenizer.json"]}
        about = self.about | {"end_of_text": data.about.get("end_of_text"), "files": sorted(files)}
        if chat:
            about["chat"] = True  # so an export has to stop at the end of a turn
        return Tokenizer(about, files)

    def __str__(self) -> str:
        return self.about.get("name") or self.about["kind"]


BYTES = Tokenizer({"kind": "bytes", "size": 256})
UNKNOWN = Tokenizer({"kind": "unknown"})
GPT2 = Tokenizer(
    dict(kind="huggingface", name="openai-community/gpt2", size=50257, digest=_GPT2_DIGEST)
)
