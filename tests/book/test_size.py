"""The book, support/ and tools/ stay small and plain."""

import ast
import re

import pytest

from harness import ROOT, quick

BOOK = ["train.py", "model.py", "parallel.py", "checkpoint.py"]


def lines_of_code(path):
    """All but blank lines, comments and docstrings."""
    source = path.read_text()
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Expr(ast.Constant(str()), lineno=first, end_lineno=last):
                lines[first - 1 : last] = [""] * (last + 1 - first)
    return sum(bool(re.match(r"\s*[^\s#]", line)) for line in lines)


@quick
def test_the_book_keeps_its_limits_and_the_readme_has_its_sizes():
    sizes = {name: lines_of_code(ROOT / name) for name in BOOK}
    assert sum(sizes.values()) <= 1550 and sizes["parallel.py"] <= 650
    rows = re.findall(r"(?m)^\| \[?`?(\w+\.py)\b.*?\| +(\d+) \|", (ROOT / "README.md").read_text())
    stated = {name: int(size) for name, size in rows if name in BOOK}
    assert stated == pytest.approx(sizes, rel=0.05)


@quick
def test_support_is_one_small_flat_folder():
    files = [path for path in (ROOT / "support").iterdir() if path.name != "__pycache__"]
    sizes = [lines_of_code(path) for path in files]  # a folder among them would raise
    assert len(files) <= 12 and max(sizes) <= 350 and sum(sizes) <= 2100


@quick
def test_the_tools_keep_their_limit():
    course = sum(map(lines_of_code, (ROOT / "tools/exercise").rglob("*.py")))
    assert course <= 1000
    assert sum(map(lines_of_code, (ROOT / "tools").rglob("*.py"))) - course <= 4200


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
