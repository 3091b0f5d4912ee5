"""The package `nanoshard`. In a wheel this file is its __init__.py, and the project lies below it.

The project's modules import each other by plain names, such as `model`, which a user's project may
have too. So a command puts ours first on the path of its own process, and after
`from nanoshard import model` our modules' imports are sent to `nanoshard.NAME`.
"""

import builtins
import importlib.metadata
import json
import runpy
import sys
import urllib.parse
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

_BOOK = ("train", "model", "parallel", "checkpoint")


def _home() -> Path:
    """The folder of the project's files. After `pip install --editable`, that is the checkout."""
    record = importlib.metadata.distribution("nanoshard").read_text("direct_url.json")
    origin = json.loads(record or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))
    return Path(__file__).parent


def _import(
    name: str,
    scope: dict | None = None,
    _: dict | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """What an import statement calls in one of our modules."""
    top = name.partition(".")[0]
    if level or top not in (*_BOOK, "support", "tools"):
        return __import__(name, scope, None, fromlist, level)
    module = __import__(f"nanoshard.{name}", fromlist=fromlist)
    return module if fromlist else sys.modules[f"nanoshard.{top}"]


class _Importer(SourceFileLoader):
    """Finds the modules below `nanoshard`, and runs them with `_import`."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("nanoshard."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


def _checkout() -> Path | None:
    """The working folder or one above it, if that has a copy of the book and of support/."""
    files = [f"{name}.py" for name in (*_BOOK, "support/same_run")]
    for folder in Path.cwd(), *Path.cwd().parents:
        if all((folder / file).exists() for file in files):
            return folder
    return None


def main() -> None:
    """`nanoshard` and `nanoshard-TOOL`. In a checkout, or below one, they run that one's code."""
    sys.path.insert(0, __path__[0])
    if checkout := _checkout():
        if not (checkout / "tools/_installed.py").exists():
            importlib.import_module("tools")  # ours, before one of the user's could hide it
        sys.path.insert(0, str(checkout))
    if tool := Path(sys.argv[0]).stem.partition("nanoshard-")[2]:
        importlib.import_module(f"tools.{tool}").main()
    else:
        runpy.run_module("train", run_name="__main__")  # as a script, so it holds back signals


__path__ = [str(_home())]
sys.meta_path.insert(0, _Importer)
