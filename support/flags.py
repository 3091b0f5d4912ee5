"""flags."""

import argparse
import difflib
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args

from support import VERSION
from support.config import _RIVALS, FIELDS, PATHS, dashed, mix_entries, override
from support.errors import UsageError
from support.text_files import decode


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags are never abbreviated, and may have underscores for dashes."""
        self.allow_abbrev = False
        words = args and [re.sub(r"^--([\w-]+)(?==|$)", lambda m: dashed(m[1]), w) for w in args]
        for flag in "--data", "--val-data", "--mix":
            if [word.split("=")[0] for word in words or []].count(flag) > 1:
                self.error(f"only the last {flag} would be read: give it once, with all the data")
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:  # argparse's own exit would skip the error file
        raise UsageError(f"{message}; see --help")


def _parse(words: Sequence[str]) -> dict[str, Any]:
    about = "Train a GPT, in one process or on many. The data-parallel degree is what is left over."
    parser = Parser(description=about, usage="%(prog)s [flags]", argument_default=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"nanoshard {VERSION}")
    for name, field in FIELDS.items():
        if field.metadata["group"]:
            group = parser.add_argument_group(field.metadata["group"])
        kind, some = (get_args(field.type) or [field.type])[0], field.metadata["default"]
        how: Any = {"choices": [*filter(None, some)]} if type(some) is tuple else {"metavar": "X"}
        how = {"action": argparse.BooleanOptionalAction} if kind is bool else how | {"type": kind}
        text = field.metadata["text"] + f" (default: {field.default})" * (field.default is not None)
        group.add_argument(dashed(name), help=text.replace("%", "%%"), **how)
    given, unknown = parser.parse_known_args(words)
    for word in (word.split("=")[0] for word in unknown):
        close = difflib.get_close_matches(word, map(dashed, FIELDS), n=1, cutoff=0.75)
        hint = "torchrun's go before the script, and docs/flags.md has other trainers'"
        hint = f"did you mean {close[0]}?" if close else "use --config" if ".toml" in word else hint
        raise UsageError(f"unknown flag {word}: {hint}")
    return vars(given)


def _read_toml(path: Path) -> dict[str, Any]:
    """Its keys and values are more words for the same parser."""
    words = []
    try:
        with open(path, "rb") as file:
            table = tomllib.loads("".join(decode(path, file)))
        for key, value in table.items():
            if isinstance(value, dict | list) or key == "config":
                raise UsageError(f'write {key} as a top-level line, such as mix = "a=70,b=30"')
            switch = dashed(key if value else f"no_{key}")
            words.append(switch if isinstance(value, bool) else f"{dashed(key)}={value}")
        return _parse(words)
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {str(error).removeprefix(f'{path}, ')}") from None


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The settings that the user gave, on the command line or in --config."""
    given = _parse(argv)
    if given.get("config"):
        given = override(_read_toml(Path(given["config"]).expanduser()), given)
    for pair in filter({*given}.issuperset, _RIVALS):
        raise UsageError(f"{' and '.join(map(dashed, pair))} exclude each other: give one")
    for name, value in given.items():
        least, most = FIELDS[name].metadata["least"], FIELDS[name].metadata["most"]
        if value == "":
            raise UsageError(f"{dashed(name)} is empty: give a path, or leave the flag out")
        if not isinstance(value, str) and not least <= value <= most:
            raise UsageError(f"{dashed(name)} is {value}, but must be from {least} to {most:,}")
        if name in PATHS:  # whole, since the next launch may start in another folder
            paths = mix_entries(value) if name == "mix" else [value]
            given[name] = ",".join(os.path.abspath(os.path.expanduser(path)) for path in paths)
    return given
