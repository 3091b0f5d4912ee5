"""status.json: the one place that tells a stop from a failure."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any


class Status:
    def __init__(self) -> None:
        self.folder: Path | None = None  # set once the run's folder is ours to write in
        self.launch = ""

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            if self.folder:
                return json.loads((self.folder / "status.json").read_bytes())
        return {}

    def launch_has_failed(self) -> bool:
        status = self.read()
        return (status.get("state"), status.get("launch")) == ("failed", self.launch)

    def report(self, state: str, step: int, **more: Any) -> None:
        """Replace the file in one move. The first failure stands: it caused the others."""
        if self.folder is None or self.launch_has_failed():
            return
        text = json.dumps({"state": state, "step": step, "launch": self.launch} | more) + "\n"
        draft = self.folder / f".status_{os.environ.get('RANK', 0)}"
        try:
            draft.write_text(text)
            draft.replace(self.folder / "status.json")
        except OSError:  # a full disk has no room for a draft, but the old file has its block
            with contextlib.suppress(OSError), open(self.folder / "status.json", "r+") as file:
                file.write(text)
                file.truncate()
