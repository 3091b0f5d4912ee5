"""What the command-line tools share."""

import argparse
import contextlib
import errno
import importlib
import io
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import checkpoint
from support import config, flags
from support.errors import UsageError, one_line_errors, run_and_exit


class Parser(flags.Parser):
    def __init__(self, **options: Any) -> None:
        script = Path(sys.argv[0])
        if script.name == "__main__.py":  # a tool that is a package
            options.setdefault("prog", f"python -m tools.{script.parent.name}")
        super().__init__(**options)


def within(kind: type, least: float, below: float = 2**63) -> Callable[[str], float]:
    """For `type=`: a number in this range."""

    def number(word: str) -> float:
        if not least <= kind(word) < below:
            raise argparse.ArgumentTypeError(f"it must be at least {least} and below {below}")
        return kind(word)

    return number


def path(word: str) -> Path:
    """For `type=`. A shell leaves a ~ as it is after a `=`, and in quotes."""
    return Path(word).expanduser()


def new_file(word: str) -> Path:
    """For `type=`: a file that is written at the end, when a refusal would waste the work."""
    if path(word).is_dir() or not path(word).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{word} is no file in a folder that exists")
    return path(word)


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """The words that would give these settings on a command line."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(config.dashed(name if value else f"no_{name}"))
        else:
            words += [config.dashed(name), str(value)]
    return words


def run(task: Callable[[], None]) -> NoReturn:
    """Run a tool: bad input gives one line, and SIGTERM cleans up as Ctrl-C does."""

    def guarded() -> int:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if isinstance(sys.stdout, io.TextIOWrapper):  # we quote data, which it may not encode
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with one_line_errors(), contextlib.suppress(BrokenPipeError):  # as in `| head`
                task()
        except KeyboardInterrupt:
            print("\ninterrupted", file=sys.stderr)
            return 130
        return 0

    run_and_exit(guarded)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


class Progress:
    """A bar on a terminal. Anywhere else, a line every ten seconds and one at the end."""

    def __init__(self, total: int, unit: str) -> None:
        self.total = total
        self.done = 0
        self._unit = unit
        self._last_shown = time.monotonic()

    def add(self, count: int, share: float = 0.0) -> None:
        """Where the total is 0, for not known, `share` says how much of the work is done."""
        self.done += count
        if self.total:
            share = self.done / self.total
        is_terminal = sys.stderr.isatty()
        interval = 0.1 if is_terminal else 10
        if share == 1 or time.monotonic() > self._last_shown + interval:
            self._last_shown = time.monotonic()
            bar = "#" * int(30 * share)
            end = "\r" if is_terminal and share < 1 else "\n"
            print(
                f"[{bar:.<30}] {share:4.0%}  {self.done:,} {self._unit}", end=end, file=sys.stderr
            )


def first_words(error: BaseException) -> str:
    """A library's message, as part of one of ours."""
    return " ".join(str(error).split())[:300]


def json_object(content: bytes, name: str) -> checkpoint.Json:
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is broken ({error}): get it again") from None
    if not isinstance(parsed, dict):
        raise UsageError(f"{name} is no JSON object: get it again")
    return parsed


def write_json(path: Path, value: object) -> None:
    """For --json. Python's error for a full disk has no file name, so this adds it."""
    try:
        path.write_text(json.dumps(value) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}): give another --json") from None


def need(package: str) -> ModuleType:
    """Import one of the optional packages."""
    remedy = "pip install 'transformers>=5' 'tokenizers<1' jinja2 pyarrow"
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
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client has many kinds, and all mean the same here
        raise UsageError(
            f"{name} is no folder, and the Hugging Face hub says: {first_words(error)}; "
            "check the name, the network and your login"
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
        for file in draft.rglob("*"):
            checkpoint.fsync(file)
        draft.rename(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(f"cannot write {path} ({error.strerror}): choose another disk") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
