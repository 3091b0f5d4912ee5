"""Put a student's functions in the place of the book's, in this process only."""

import importlib
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path

from support import data, loader
from tools.exercise._course import Exercise, parts_of
from tools.exercise._judging import Wrong

# What Python puts in every class, and which says nothing about its behaviour.
_BOOKKEEPING = "__dict__", "__weakref__", "__module__"


def _replace(name: str, new: object) -> None:
    """A function may have been imported by its name, so it is replaced in every module."""
    module, kind, word = parts_of(name)
    owner = importlib.import_module(module)
    if kind:
        setattr(getattr(owner, kind), word, new)
        return
    old = getattr(owner, word)
    for each in list(sys.modules.values()):
        if getattr(each, "__dict__", {}).get(word) is old:
            setattr(each, word, new)


def _taken_out(name: str) -> Callable:
    def refuse(*args: object, **kwargs: object) -> None:
        raise Wrong(f"{name.replace(':', '.')} is taken out for this exercise: write it yourself.")

    return refuse


def _move_members(theirs: type, ours: type) -> None:
    """All that the student's class has: methods, attributes, and those of their own bases."""
    for base in reversed(theirs.__mro__):
        if base.__module__ == theirs.__module__:
            for word, member in vars(base).items():
                if word not in _BOOKKEEPING:
                    setattr(ours, word, member)
    for member in vars(theirs).values():
        # `super()` finds its class in a cell of the method's closure.
        function = inspect.unwrap(member)
        if inspect.isfunction(function) and "__class__" in function.__code__.co_freevars:
            place = function.__code__.co_freevars.index("__class__")
            function.__closure__[place].cell_contents = ours  # type: ignore[index]


def put_in(exercise: Exercise, path: Path) -> None:
    for name in exercise.taken_out:  # first, so that the file cannot import them
        _replace(name, _taken_out(name))
    vars(data)["Sequences"] = loader.Sequences  # where a loss.py that 2.0 started imports it from
    answer = sys.modules["answer"] = types.ModuleType("answer")
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(answer))

    for name in exercise.functions:
        module, kind, word = parts_of(name)
        theirs = getattr(answer, kind, None) if kind else answer
        if theirs is None or not hasattr(theirs, word):
            raise Wrong(f"{path.name} has no {name.partition(':')[2]}: keep the names as given.")
        if kind:
            _move_members(getattr(answer, kind), getattr(sys.modules[module], kind))
        else:
            _replace(name, getattr(answer, word))
