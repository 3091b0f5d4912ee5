"""The book, support/ and tools/ stay small and plain."""

import ast
import re

import pytest

from harness import ROOT, quick

BOOK = ["train.py", "model.py", "parallel.py", "checkpoint.py"]
EXERCISES = {*(ROOT / "tools/exercise").rglob("*.py")}
# The files, the size that they should stay within, and by how much they exceed it. The excess is
# there so that no safeguard had to go. Lower it whenever you can.
PARTS = {
    "the book": ([ROOT / name for name in BOOK], 11_800, 0),
    "support": ([*(ROOT / "support").rglob("*.py")], 19_000, 7_850),
    "the exercises": (EXERCISES, 10_500, 1_250),
    "other tools": ({*(ROOT / "tools").rglob("*.py")} - EXERCISES, 29_500, 1_200),
}


def size_of(source):
    """Statements and expressions. Layout, comments, docstrings, types and imports are free."""
    total, nodes = 0, [ast.parse(source)]
    while nodes:
        match node := nodes.pop():
            case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant(str())):
                continue
            case ast.stmt() | ast.expr() | ast.comprehension():
                total += 1
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns"):
                children = value if isinstance(value, list) else [value]
                nodes += [child for child in children if isinstance(child, ast.AST)]
    return total


@quick
def test_nothing_is_gained_by_packing_lines():
    packed = "def f(x): return g(x, 1)"
    plain = 'import g\ndef f(x: int) -> int:\n    "Why."\n    return g(\n        x, 1\n    )  # how'
    assert size_of(packed) == size_of(plain) == 6


@quick
@pytest.mark.parametrize("part", PARTS)
def test_no_part_grows_further_past_its_limit(part):
    files, limit, excess = PARTS[part]
    assert sum(size_of(path.read_text()) for path in files) <= limit + excess


@quick
def test_support_is_one_flat_folder():
    folders = [path.name for path in (ROOT / "support").iterdir() if path.is_dir()]
    assert folders in ([], ["__pycache__"])


@quick
@pytest.mark.parametrize("name", BOOK)
def test_the_book_uses_no_private_name_that_is_not_its_own(name):
    used, own = set(), set()
    for node in ast.walk(ast.parse((ROOT / name).read_text())):
        match node:
            case ast.FunctionDef(name=word) | ast.ClassDef(name=word):
                own.add(word)
            case ast.Attribute(ast.Name("self"), word, ast.Store()):
                own.add(word)
            case ast.Attribute(attr=path) | ast.alias(name=path) | ast.ImportFrom(module=path):
                used.update(path.split("."))
    assert {word for word in used - own if re.match("_[^_]", word)} <= {"_replace"}
