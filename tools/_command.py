"""What the command-line tools share."""

import contextlib
import importlib
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import checkpoint
import train
from train import UsageError


def run(task: Callable[[], None]) -> NoReturn:
    """Run a tool: bad input gives one line, and SIGTERM cleans up as Ctrl-C does."""

    def guarded() -> int:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with train.user_errors(), contextlib.suppress(BrokenPipeError):  # as in `| head`
                task()
        except KeyboardInterrupt:
            print("\ninterrupted", file=sys.stderr)
            return 130
        return 0

    train.run_and_exit(guarded)


def need(package: str) -> Any:
    """Import one of the optional packages."""
    remedy = "pip install safetensors 'tokenizers<1' huggingface_hub"
    if package in ("transformers", "jinja2"):
        remedy = "pip install 'transformers>=5' jinja2"
    elif package.startswith("pyarrow"):
        remedy = "pip install pyarrow"
    try:
        module = importlib.import_module(package)
    except ImportError:
        raise UsageError(f"{package} is missing: {remedy}") from None
    if package == "tokenizers" and not hasattr(module.Tokenizer, "encode"):
        raise UsageError(f"tokenizers 1.0 and later have another interface: {remedy}")
    return module


def fetch(name: str, patterns: list[str]) -> Path:
    """A local folder as it is, or the matching files of a model on the Hugging Face hub."""
    if os.path.isdir(name):
        return Path(name)
    hub = need("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the hub's client has many kinds, and all mean the same here
        raise UsageError(
            f"{name} is not a folder, and the Hugging Face hub did not give it "
            f"({type(error).__name__}): check the name, the network and your login"
        ) from None


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill a hidden folder, and give it its name only when it is complete."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists already: name a new folder, or remove it")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.partial-{os.getpid()}")
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            checkpoint._fsync(file)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
