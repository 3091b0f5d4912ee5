"""Tell from a rank's stack which line of the project it is at, and what that line asked for."""

import contextlib
import inspect
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

import checkpoint
import parallel
from support import errors


def _code_of(things: Iterable[object]) -> set[CodeType]:
    return {inspect.unwrap(thing).__code__ for thing in things if inspect.isfunction(thing)}


# These only pass a call on, so their lines would be the same for calls with different purposes.
_PASS_CALLS_ON = (
    parallel.__file__,
    checkpoint.__file__,
    errors.__file__,
    contextlib.__file__,
    threading.__file__,
    str(Path(torch.__file__).parent),
    str(Path(__file__).with_name("collectives.py")),
)
# Within parallel.py, these decide what is sent and when.
_DECIDE = _code_of(
    [
        *vars(parallel.Pipeline).values(),
        *vars(parallel.DataParallel).values(),
        parallel.visit_experts,
    ]
)
_GROUP_METHODS = {
    parallel.Group.start_all_reduce.__code__: "all_reduce",
    parallel.Group.start_all_to_all.__code__: "all_to_all",
    parallel.Group.start_all_gather.__code__: "all_gather",
    parallel.Group.start_reduce_scatter.__code__: "reduce_scatter",
}


class Request(NamedTuple):
    """What torch.distributed's own arguments do not tell of a call. Axes with the same ranks share
    a process group, and on a CPU an all-to-all stands in for two other collectives."""

    line: str
    collective: str  # these two are empty for a call that no `parallel.Group` made
    axis: str


def line_of(frame: FrameType | None) -> str:
    """The innermost line of a stack that does more than pass a call on."""
    for outer, number in traceback.walk_stack(frame):
        code = outer.f_code
        if code in _DECIDE or not code.co_filename.startswith(_PASS_CALLS_ON):
            return f"{Path(code.co_filename).name}:{number}, {code.co_qualname}"
    return ""


def request_of(frame: FrameType | None) -> Request:
    """Autograd makes every backward collective from the same line. So a forward one leaves its
    line in its node of the graph, and the backward one is named after that."""
    line = line_of(frame)
    collective = axis = ""
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_code in _GROUP_METHODS:
            collective = _GROUP_METHODS[outer.f_code]
            axis = outer.f_locals["self"].name
        elif outer.f_code is parallel._Collective.forward.__code__:
            outer.f_locals["ctx"].backward_line = f"{line}, backward"
        elif outer.f_code is parallel._Collective.backward.__code__:
            line = getattr(outer.f_locals["ctx"], "backward_line", line)
    return Request(line, collective, axis)
