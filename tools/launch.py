"""The installed `nanoshard` command."""

import runpy


def main() -> None:
    """Run train.py as a script, so that it holds back signals during its imports here too."""
    runpy.run_module("train", run_name="__main__")
