"""From the command line and a TOML file to the settings that the user gave."""

import argparse
import dataclasses
import difflib
import os
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args

from checkpoint import Json
from support import VERSION
from support.config import FIELDS, PATHS, RIVALS, dashed, mix_entries, override
from support.errors import UsageError
from support.text_files import decode


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags are never abbreviated, and may have underscores for dashes."""
        self.allow_abbrev = False
        words = [_with_dashes(word) for word in (sys.argv[1:] if args is None else args)]
        names = [word.partition("=")[0] for word in words]
        for flag in "--data", "--val-data", "--mix":
            if names.count(flag) > 1:
                self.error(f"only the last {flag} would be read: give it once, with all the data")
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:  # argparse's own exit would skip the error file
        raise UsageError(f"{message}; see --help")


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    if not flag.startswith("--") or " " in flag:  # a value
        return word
    return flag.replace("_", "-") + equals + value


def type_of(field: dataclasses.Field) -> Any:
    """`int` for both `int` and `int | None`."""
    return (get_args(field.type) or [field.type])[0]


def _make_parser() -> Parser:
    about = "Train a GPT, in one process or on many. The data-parallel degree is what is left over."
    parser = Parser(description=about, usage="%(prog)s [flags]", argument_default=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"nanoshard {VERSION}")
    for name, field in FIELDS.items():
        flag = field.metadata["flag"]
        if flag.group:  # the first flag of a group names it, and those after it join it
            group = parser.add_argument_group(flag.group)
        # argparse treats a help text as a %-format, so a literal % has to be doubled.
        text = flag.text.replace("%", "%%")
        if field.default is not None:
            text += f" (default: {field.default})"
        if type_of(field) is bool:
            group.add_argument(dashed(name), help=text, action=argparse.BooleanOptionalAction)
        elif flag.choices:
            group.add_argument(dashed(name), help=text, choices=flag.choices)
        else:
            group.add_argument(dashed(name), help=text, type=type_of(field), metavar="X")
    return parser


def _parse(words: Sequence[str]) -> Json:
    given, unknown = _make_parser().parse_known_args(words)
    if not unknown:
        return vars(given)
    word = unknown[0].partition("=")[0]
    if close := difflib.get_close_matches(word, map(dashed, FIELDS), n=1, cutoff=0.75):
        hint = f"did you mean {close[0]}?"
    elif word.endswith(".toml"):
        hint = "use --config"
    else:
        hint = "torchrun's go before the script, and docs/flags.md has other trainers'"
    raise UsageError(f"unknown flag {word}: {hint}")


def _as_word(key: str, value: object) -> str:
    """A line of a TOML file, as the command line would have it."""
    if isinstance(value, dict | list) or key == "config":
        raise UsageError(f'write {key} as a top-level line, such as mix = "a=70,b=30"')
    if isinstance(value, bool):
        return dashed(key if value else f"no_{key}")
    return f"{dashed(key)}={value}"


def _read_toml(path: Path) -> Json:
    with open(path, "rb") as file:
        text = "".join(decode(path, file))
    try:
        return _parse([_as_word(key, value) for key, value in tomllib.loads(text).items()])
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is deeply nested: write each flag as a top-level line") from None
    # Python raises this when it refuses to convert an integer with too many digits.
    except ValueError:
        raise UsageError(
            f"{path} has a number of thousands of digits: give a smaller one"
        ) from None


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def parse_flags(argv: Sequence[str]) -> Json:
    """The settings that the user gave, on the command line or in --config."""
    given = _parse(argv)
    if given.get("config"):
        given = override(_read_toml(Path(given["config"]).expanduser()), given)
    for name, value in given.items():
        flag = FIELDS[name].metadata["flag"]
        for rival in RIVALS.get(name, []):
            if rival in given:
                raise UsageError(f"{dashed(name)} and {dashed(rival)} exclude each other: give one")
        if value == "":
            raise UsageError(f"{dashed(name)} is empty: give a path, or leave the flag out")
        if not isinstance(value, str) and not flag.least <= value <= flag.most:
            raise UsageError(
                f"{dashed(name)} is {value}, but must be from {flag.least} to {flag.most:,}"
            )
        # Paths are made absolute, since the next launch may start in another folder.
        if name == "mix":
            given[name] = ",".join(map(_absolute, mix_entries(value)))
        elif name in PATHS:
            given[name] = _absolute(value)
    return given
