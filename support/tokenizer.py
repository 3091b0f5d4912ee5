"""tokenizer."""

from pathlib import Path
from typing import Any, NamedTuple

from checkpoint import read_bytes


class Tokenizer(NamedTuple):
    """A tokenizer's metadata and files. Training only passes them on to the tools that decode."""

    about: dict[str, Any]  # "kind" is bytes, characters, huggingface or unknown
    files: dict[str, bytes] = {}

    @classmethod
    def load(cls, about: dict[str, Any], folder: Path) -> "Tokenizer":
        names = [Path(name).name for name in about.get("files", [])]  # never outside the folder
        return cls(about, {name: read_bytes(folder / name) for name in names})

    @property
    def end_of_text(self) -> int | None:
        return self.about.get("end_of_text", 50256 if self.about.get("digest") == _GPT2 else None)

    def conflicts_with(self, other: "Tokenizer") -> bool:
        a, b = self.about, other.about
        known = "unknown" not in (a["kind"], b["kind"])
        return known and any(a.get(key) != b.get(key) for key in ("kind", "alphabet", "digest"))

    def taught_by(self, data: "Tokenizer", chat: bool) -> "Tokenizer":
        """The model's tokenizer after training on data with the same vocabulary. It takes the
        data's EOS token and rules for splitting text and, from chat data, the chat template."""
        about, files = self.about | {"end_of_text": data.about.get("end_of_text")}, self.files
        about |= {"chat": True} if chat else {}  # so an export has to stop at the end of a turn
        if chat or not files:
            kept = files.keys() & {"generation_config.json", "tokenizer.model"}
            files = data.files | {name: files[name] for name in kept}
        files = files | {name: data.files[name] for name in data.files.keys() & {"tokenizer.json"}}
        return Tokenizer(about | {"files": sorted(files)}, files) if data.files else self

    def __str__(self) -> str:
        return self.about.get("name", self.about["kind"])


BYTES, UNKNOWN = Tokenizer({"kind": "bytes", "size": 256}), Tokenizer({"kind": "unknown"})
_GPT2 = "71cca498f566a6fc"  # the digest of its vocabulary, as tools/_common/tokenizing.py takes it
GPT2 = Tokenizer(dict(kind="huggingface", name="openai-community/gpt2", size=50257, digest=_GPT2))
