"""The package `nanoshard`. In a wheel this file is its __init__.py, and the project lies below it.

The project's modules import each other by plain names, such as `model`, which a user's project may
have too. So a command puts ours first on the path of its own process, and after
`from nanoshard import model` our modules' imports are sent to `nanoshard.NAME`.
"""

import builtins
import importlib.machinery
import importlib.metadata
import json
import runpy
import sys
import urllib.parse
from pathlib import Path
from typing import Any

_BOOK = ("train", "model", "parallel", "checkpoint")


def _home() -> Path:
    """After `pip install --editable`, the checkout."""
    record = importlib.metadata.distribution("nanoshard").read_text("direct_url.json")
    if (origin := json.loads(record or "{}")).get("dir_info", {}).get("editable"):
        return Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))
    return Path(__file__).parent


def _import(name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    if level or (top := name.partition(".")[0]) not in (*_BOOK, "support", "tools"):
        return __import__(name, scope, None, fromlist, level)
    module = __import__(f"nanoshard.{name}", fromlist=fromlist)
    return module if fromlist else sys.modules[f"nanoshard.{top}"]


class _Importer(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        spec = name.startswith("nanoshard.") and importlib.machinery.PathFinder.find_spec(
            name, path
        )
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec or None

    def exec_module(self, module: Any) -> None:
        module.__builtins__ = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


def main() -> None:
    """`nanoshard` and `nanoshard-TOOL`. In a checkout, or below one, they run that one's code."""
    sys.path.insert(0, __path__[0])
    for folder in Path.cwd(), *Path.cwd().parents:
        files = [*(folder / f"{name}.py" for name in _BOOK), folder / "support/same_run.py"]
        if all(file.exists() for file in files):
            if not (folder / "tools/_installed.py").exists():
                importlib.import_module("tools")  # ours, before one of the user's could hide it
            sys.path.insert(0, str(folder))
            break
    if tool := Path(sys.argv[0]).stem.partition("nanoshard-")[2]:
        importlib.import_module(f"tools.{tool}").main()
    runpy.run_module("train", run_name="__main__")  # as a script, so that it holds back signals


__path__ = [str(_home())]
sys.meta_path.insert(0, _Importer)
