"""Cut an exercise's file from the book, and put a student's functions in the place of its own."""

import ast
import functools
import importlib
import inspect
import itertools
import re
import sys
import types
from pathlib import Path
from typing import Any

from tools.exercise._course import Exercise
from tools.exercise._judging import Wrong

_MENTION = r"(?<![.\w])(\w+(?=[.(])|[A-Z]{4,})"  # a call, a module or a constant


@functools.cache
def _source(module: str) -> tuple[list[str], ast.Module]:
    text = inspect.getsource(importlib.import_module(module))
    return text.splitlines(), ast.parse(text)


def _cut(name: str, solved: bool) -> str:
    """A function or a class. If not `solved`, only its signature: docstrings give answers away."""
    module, *path = name.split(".")
    node: Any = _source(module)[1]
    for word in path:
        node = next(child for child in node.body if getattr(child, "name", None) == word)
    first = min(each.lineno for each in [node, *node.decorator_list])
    last = node if solved else node.returns
    lines = _source(module)[0][first - 1 : last.end_lineno]
    lines += [] if solved else [" " * (node.col_offset + 4) + "raise NotImplementedError"]
    return re.sub(r" +# type: ignore.*", "", "\n".join(lines))


def _imports(module: str, wanted: set[str]) -> set[str]:
    """A line for each of these names that the module has, which imports it as the module does."""
    lines = {name: f"from {module} import {name}" for name in vars(sys.modules[module])}
    for node in _source(module)[1].body:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            lines[alias.asname or alias.name] = f"{origin}import {ast.unparse(alias)}"
    return {lines[name] for name in wanted & lines.keys()}


def write_out(exercise: Exercise, solved: bool) -> str:
    """The file. A blank one imports what its signatures and its task mention."""
    names, parts, imports = exercise.helpers * solved + exercise.functions, [], {"import torch"}
    defined = {name.split(".")[1] for name in names}
    for owner, its in itertools.groupby(names, lambda name: name.rpartition(".")[0]):
        (module, _, kind), cuts = owner.partition("."), [_cut(name, solved) for name in its]
        opening = f"class {kind}:  # these take the place of the methods of {owner}\n" * bool(kind)
        parts.append(opening + ("\n\n" if kind else "\n\n\n").join(cuts))
        used = {node.id for node in ast.walk(ast.parse(parts[-1])) if isinstance(node, ast.Name)}
        used |= set() if solved else {*re.findall(_MENTION, exercise.task)}
        imports |= _imports(module, used - defined)

    lines = sorted(line for line in imports if line.startswith("import"))
    for origin, its in itertools.groupby(sorted(imports - {*lines}), lambda x: x.split()[1]):
        lines.append(f"from {origin} import {', '.join(line.split(' import ')[1] for line in its)}")
    check = f"Check it with: python -m tools.exercise check {exercise.name}"
    head = f'"""{exercise.task}\n\n{check}\n"""\n\nfrom __future__ import annotations\n\n'
    return "\n\n\n".join([head + "\n".join(lines), *parts]) + "\n"


def _replace(name: str, new: Any) -> None:
    """In the book, and wherever it has been imported by its name."""
    module, *kind, word = name.split(".")
    owner = functools.reduce(getattr, kind, importlib.import_module(module))
    old = vars(owner).get(word)
    for each in [owner] if kind else list(sys.modules.values()):
        if getattr(each, "__dict__", {}).get(word) is old:
            setattr(each, word, new)
    function = inspect.unwrap(new) if callable(new) else None
    if inspect.isfunction(function) and function.__closure__:  # so that `super()` works
        for cell, free in zip(function.__closure__, function.__code__.co_freevars, strict=True):
            cell.cell_contents = owner if free == "__class__" else cell.cell_contents


def put_in(exercise: Exercise, path: Path) -> None:
    """For this process. The book's answers go first, so that the file cannot import them."""
    for name in exercise.functions:

        def gone(*_: Any, name: str = name, **__: Any) -> None:
            raise Wrong(f"The book's own {name} is taken out for this exercise: write it yourself.")

        _replace(name, gone)
    answer = sys.modules["answer"] = types.ModuleType("answer")
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(answer))
    for name in exercise.functions:
        _, *kind, word = name.split(".")
        theirs = getattr(vars(answer).get(kind[0]), "__dict__", {}) if kind else vars(answer)
        if word not in theirs:
            raise Wrong(f"{path.name} has no {'.'.join([*kind, word])}: keep the names as given.")
        added = [key for key in theirs if kind and not key.startswith("__")]  # its own methods
        for key in {word, *added}:
            _replace(f"{name.rpartition('.')[0]}.{key}", theirs[key])
