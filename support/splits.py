"""Which files are trained on and which are held out, by their names. docs/data.md has the rule."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from support.data_files import PAPERS, is_named, without_links
from support.errors import UsageError, listed

# What each file is used for, by its path within the data: "train", "val", "test" or "unclear".
Uses = dict[str, str]

# In a name that has words of several splits, the first of these wins.
_WORDS = {
    "test": {"test", "testing"},
    "val": {"val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"},
    "train": {"train", "training"},
}
_SPLIT_WORDS = set().union(*_WORDS.values())
_PLAIN_WORDS = {"val", "valid", "validation", "heldout", "holdout"}  # they seldom mean other things
# The name of a file of data has no suffix, or one of these, which .gz or a number may follow.
_DATA_NAME = (
    r"[^.]*|.*\.(te?xt|md|raw|tokens|jsonl?|ndjson|parquet|bin|npy|train|val|valid|dev|test)"
    r"(\.gz|\.\d+)*"
)
_COMPANIONS = r".*\.(idx|pkl|json|jinja)"  # of token files


def _words(name: str) -> list[str]:
    """The lower-case words of a name. For example, chatTest gives "chat" and "test", held-out gives
    "heldout", and devset gives "dev"."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(held|hold)[-_ ]out", "heldout", name)
    name = re.sub(r"(?<=[a-z])(set|data|split)(?![a-z])", "", name)
    return re.findall("[a-z]+", name)


def _use_named_by(words: Iterable[str]) -> str:
    """The first split in `_WORDS` that has one of these words, or else "unclear"."""
    said = set(words)
    return next((use for use in _WORDS if said & _WORDS[use]), "unclear")


def _telling_parts(names: Collection[str]) -> dict[str, list[str]]:
    """The parts of each path that may name a split. Source code has such words for other reasons,
    as in train.py, so only the name of a file of data counts, and in a source tree only the top."""
    tops = {name: name.split("/")[0] for name in names}
    content = [name for name in names if not is_named(name, PAPERS)]
    n_data = sum(is_named(name, _DATA_NAME) for name in content)
    is_source_tree = 2 * n_data <= len(content)
    all_name_a_split = all(_use_named_by(_words(tops[name])) != "unclear" for name in content)

    parts = {}
    for name, top in tops.items():
        is_data = is_named(name, _DATA_NAME)
        is_data_at_top = is_data and top == name
        is_in_plain_folder = "".join(_words(top)) in {"train", *_PLAIN_WORDS}
        if not is_source_tree:  # all folders count, and so does the name of a file of data
            parts[name] = name.split("/") if is_data else name.split("/")[:-1]
        elif all_name_a_split or is_data_at_top or is_in_plain_folder:
            parts[name] = [top]
        else:
            parts[name] = []
    return parts


def _use_without_train(parts: list[str], others: set[tuple[str, ...]]) -> str:
    """The use of one file, where no file is named for training. Only some of its words tell then,
    so that a title such as the_turing_test.txt is no split. `others` has the words of every part
    of every path."""
    telling = []
    for words in map(_words, parts):
        telling += words[:1]  # test_1.txt
        telling += _PLAIN_WORDS.intersection(words)  # my_heldout_books.txt
        rest = tuple(word for word in words if word not in _SPLIT_WORDS)
        if rest in others:  # corpus_test.txt beside corpus.txt
            telling += words
    use = _use_named_by(telling)
    return "train" if use == "unclear" else use


def uses_of(names: Collection[str]) -> Uses:
    """The use of each file. If some are named for training, one that names no split is "unclear".
    Otherwise every file is trained on unless its name clearly holds it out."""
    parts = _telling_parts(names)
    uses = {name: _use_named_by(_words("/".join(parts[name]))) for name in names}
    begin_with_train = {
        name for name in names for part in parts[name] if part.lower().startswith("train")
    }
    if begin_with_train:  # as in train.txt, or trainval.txt
        return _training_if_unclear(uses, begin_with_train)

    have_train = [name for name in names if uses[name] == "train"]
    if have_train and {"val", "test"}.intersection(uses.values()):  # as in wiki.train.txt
        are_titles = all(" " in name for name in have_train)  # as in "A Night Train.txt"
        return _training_if_unclear(uses, names) if are_titles else uses

    others = {tuple(_words(part)) for name in names for part in parts[name]}
    return {name: _use_without_train(parts[name], others) for name in names}


def _training_if_unclear(uses: Uses, names: Iterable[str]) -> Uses:
    """`uses`, with "train" in place of "unclear" for these names."""
    return uses | {name: "train" for name in names if uses[name] == "unclear"}


class Files(NamedTuple):
    """The files of one flag, such as --data."""

    names: dict[Path, str]  # each file's path within the data
    uses: Uses

    def having(self, *uses: str) -> list[Path]:
        """The files that have one of these uses, such as "val"."""
        files = [file for file, name in self.names.items() if self.uses[name] in uses]
        return without_links(files)


def choose_files(data: Files, val_data: Files) -> tuple[list[Path], list[Path]]:
    """The training files, and the validation files if there are any."""
    train = data.having("train")
    unclear = [file for file in data.having("unclear") if not is_named(file, PAPERS)]
    if not train:
        raise UsageError(
            f"the names of {listed([*data.names.values()])} hold out every file: "
            "rename those to train on, or name one file as the data"
        )
    if unclear:
        raise UsageError(
            f"{unclear[0]} names no split, and {data.names[train[0]]} is named for training: "
            "put train, val or test in the name of every file, or take the word train out"
        )
    if not val_data.names:
        return train, data.having("val")

    # Files of --val-data whose names say nothing have the use "train", and are the second choice.
    val = val_data.having("val") or val_data.having("train") or val_data.having("test")
    held_out = {file.resolve() for file in val}
    rest = [file for file in train if file.resolve() not in held_out]
    return rest or train, val  # the caller judges data that is its own validation


def describe_split(train: list[Path], val: list[Path], everything: list[Path]) -> list[str]:
    """Lines that say which files went where."""
    lines = [f"training: {listed(train)}", f"validation: {listed(val) or 'the end of that'}"]
    unused = set(everything) - {*train, *val}
    left_out = sorted(file for file in unused if not is_named(file, _COMPANIONS))
    if left_out:
        why = "no data, links, or held out by their names: rename a file to use it"
        lines.append(f"left out: {listed(left_out)} ({why})")
    return lines
