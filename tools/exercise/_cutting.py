"""Cut an exercise's file from the book: the signatures alone, or the whole answer."""

import ast
import importlib
import inspect
import re
from collections import defaultdict

from tools.exercise._course import SOLUTIONS, Exercise, parts_of

_MENTION = r"(?<![.\w])(\w+(?=[.(])|[A-Z]{4,})"  # in a task: a call, a module or a constant
_Definition = ast.FunctionDef | ast.ClassDef


def _source(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


def _find(word: str, body: list[ast.stmt]) -> _Definition:
    return next(node for node in body if isinstance(node, _Definition) and node.name == word)


def cut(name: str, solved: bool) -> str:
    """A function or a class. If not `solved`, only its signature: docstrings give answers away."""
    module, kind, word = parts_of(name)
    source = _source(module)
    body = ast.parse(source).body
    if kind:
        body = _find(kind, body).body
    node = _find(word, body)
    first = min(each.lineno for each in [node, *node.decorator_list])
    lines = source.splitlines()
    if isinstance(node, ast.FunctionDef) and node.returns and not solved:
        blank = " " * (node.col_offset + 4) + "raise NotImplementedError"
        lines = [*lines[first - 1 : node.returns.end_lineno], blank]
    else:
        lines = lines[first - 1 : node.end_lineno]
    return re.sub(r" +# type: ignore.*", "", "\n".join(lines))


def _imports(module: str, names: set[str]) -> set[str]:
    """A line for each of these names that the module has, which imports it as the module does."""
    lines = {name: f"from {module} import {name}" for name in vars(importlib.import_module(module))}
    for node in ast.parse(_source(module)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                lines[alias.asname or alias.name] = f"{origin}import {ast.unparse(alias)}"
    return {lines[name] for name in names if name in lines}


def _joined(imports: set[str]) -> str:
    """With one line for all that comes from one module."""
    names_from = defaultdict(list)
    lines = []
    for line in sorted(imports):
        origin, name = line.split("import ")
        if origin:
            names_from[origin].append(name)
        else:
            lines.append(line)
    lines += [f"{origin}import {', '.join(names)}" for origin, names in names_from.items()]
    return "\n".join(lines)


def write_out(exercise: Exercise, solved: bool) -> str:
    """The file. A blank one imports what its signatures and its task mention."""
    names = exercise.functions + exercise.helpers if solved else exercise.functions
    cuts = defaultdict(list)  # by module and class
    defined = set()
    for name in names:
        module, kind, word = parts_of(name)
        cuts[module, kind].append(cut(name, solved))
        defined.add(kind or word)

    parts = []
    imports = {"import torch"}
    for (module, kind), functions in cuts.items():
        code = "\n\n\n".join(functions)
        if kind:
            remark = f"  # these take the place of the methods of {module}.{kind}"
            if module == SOLUTIONS:
                remark = ""
            code = f"class {kind}:{remark}\n" + "\n\n".join(functions)
        parts.append(code)
        used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
        if not solved:
            used.update(re.findall(_MENTION, exercise.task))
        imports |= _imports(module, used - defined)

    head = (
        f'"""{exercise.task}\n\nCheck it with: python -m tools.exercise check {exercise.name}\n"""'
        f"\n\nfrom __future__ import annotations\n\n{_joined(imports)}"
    )
    return "\n\n\n".join([head, *parts]) + "\n"
