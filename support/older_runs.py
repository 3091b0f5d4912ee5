"""How runs of formats 1 to 4 split their data, which they did not record.

These are the rules of releases 1.0.0 and 2.0.0, and they must never change. A new run follows
support/splits.py, and records the outcome."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from support.data_files import is_named
from support.splits import Uses

# The words that name each split, as regular expressions, in release 1 and in release 2.
_WORDS_1 = {"train": "train|training", "val": "val|valid|validation", "test": "test"}
_WORDS_2 = _WORDS_1 | {"val": "val|valid|validation|dev|eval", "test": "test|testing"}
# Templates for those words. The first matches a word with no letter beside it. The second matches a
# name that begins with the word and says little else, such as devset.txt or test_01.txt.
_AS_A_WORD = "(?<![a-z])({})(?![a-z])"
_AS_THE_NAME = r"^({})(set|data|split|of|[^a-z.])*(\.|$)"
# The names of source code and configuration files.
_CODE = (
    r".*\.(py[iwx]?|ipynb|[ch](pp|xx|c|s|h)?|cuh?|[cm]?[jt]sx?|java|kt|scala|go|rs|rb|php|pl"
    r"|lua|r|mm?|ml|swift|zig|dart|exs?|erl|sql|(ba|z)?sh|css|vue|toml|ya?ml|cfg|ini|cmake)"
)


def _said(parts: Iterable[str], words: dict[str, str], form: str = _AS_A_WORD) -> str:
    """The first split that any of these parts of a path names, or nothing."""
    for part in parts:
        for use, pattern in words.items():
            if re.search(form.format(pattern), part.lower()):
                return use
    return ""


def _by_any_word(parts: dict[str, list[str]]) -> Uses:
    """A split's word counts anywhere in a path, but "test" only if some path says "train"."""
    has_train = any(_said(its, _WORDS_1) == "train" for its in parts.values())
    words = _WORDS_1 if has_train else {"val": _WORDS_1["val"]}
    return {name: _said(its, words) or "train" for name, its in parts.items()}


def uses_in_release_1(names: Collection[str]) -> Uses:
    return _by_any_word({name: [name] for name in names})


def uses_in_release_2(names: Collection[str]) -> Uses:
    """As in release 1, with three changes. In source code only the top of a path tells. More words
    count where they are the whole name, as in devset.txt. They also count in the names of twins."""
    n_code = sum(is_named(name, _CODE) for name in names)
    has_train_folder = any(name.lower().startswith("train/") for name in names)
    parts = {}
    for name in names:
        parts[name] = name.split("/")[::-1]  # the innermost counts first
        is_code = is_named(name, _CODE)
        if is_code or 2 * n_code >= len(names):  # only the top may tell
            top = parts[name][-1:]
            tells = has_train_folder if "/" in name else not is_code
            parts[name] = top if tells and _said(top, _WORDS_2, _AS_THE_NAME) else []

    # Twins, such as a_train.txt and a_test.txt, differ only in the word for their split.
    any_split = _AS_A_WORD.format("|".join(_WORDS_2.values()))
    stems = {name: re.sub(f"{any_split}|[^a-z]", "", name.lower()) for name in names}
    kinds = {(stems[name], _said(parts[name], _WORDS_2)) for name in names}
    n_twins = Counter(stem for stem, _ in kinds)  # how many splits each stem occurs with
    uses = _by_any_word(parts)
    for name in names:
        use = _said(parts[name], _WORDS_2, _AS_THE_NAME)
        if not use and n_twins[stems[name]] > 1:
            use = _said(parts[name], _WORDS_2)
        uses[name] = use or uses[name]
    return uses


def length_in(fingerprint: str) -> int:
    """A split's number of tokens, from a fingerprint such as "1000 tokens, crc32 ...". Formats 1 to
    4 record the length nowhere else."""
    return int(fingerprint.split()[0])
